"""Reading rows of shards: from the cache, through a plan, or from readers that fill arrays."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import cast

import numpy as np

from collector._types import Array, Integers
from collector.formats.frames.packets import Packets
from collector.formats.shard import Shard
from collector.read.batch_memory import buffer_of
from collector.read.fetch import carry_out, run_tasks
from collector.read.helpers import Helpers
from collector.read.plan import DECODED, Pieces, cut_at_blocks, make_plan
from collector.read.resources import ReadResources
from collector.read.spans import Spans, spans_of_range
from collector.schema.columns import Column, blank, empty_rows, filler, finished_rows
from collector.storage.cache import BlockCache
from collector.storage.column_reader import ColumnReader, Task
from collector.storage.joining import group_bounds

#: A smaller copy is quicker than handing it to a thread.
_THREADED_COPY_BYTES = 2**16
#: A reader that has rows to read, with its spans and the number of its array.
_WantedSpans = tuple[ColumnReader, Integers, int]


def read_shard(
    shard: Shard, column: Column, start: int, stop: int, cache: BlockCache | None = None
) -> Array:
    reads, spans = ShardReads(ReadResources(cache)), spans_of_range(shard, start, stop - start)
    readers = readers_of(spans, column)
    reads.add(spans, readers, column, out := empty_rows(column, spans.rows))
    reads.run()
    return finished_rows(column, out)


def stored_rows(
    shard: Shard, column: Column, start: int, stop: int, cache: BlockCache | None = None
) -> Array | Packets:
    """As `read_shard`, but encoded frames stay encoded."""
    frames = shard.frames(column.name)
    packets = frames.packets(start, stop) if frames else None
    return packets or read_shard(shard, column, start, stop, cache)


def readers_of(spans: Spans, column: Column) -> list[ColumnReader | None]:
    """This checks the shards' block tables, so call it before taking memory for their rows."""
    return [None if shard is None else shard.reader_as(column) for shard in spans.shards]


class ShardReads:
    """Collects the rows that one read wants. `run` then fetches and decodes each block once."""

    def __init__(self, resources: ReadResources) -> None:
        cache, pool, helpers = resources.cache, resources.pool, resources.helpers
        self._memory, self._times = resources.memory, resources.times
        self._helpers = helpers if helpers is not None and helpers.are_ready() else None
        self._cache = cache if cache is not None and cache.limit else None
        self._pool = pool
        self._threaded = pool is not None and pool.threads > 1
        self._destinations: list[Array] = []
        self._wanted: list[_WantedSpans] = []
        #: What is done beside the plan: large copies from the cache, and readers' `fill`.
        self._tasks: list[Task] = []

    def new_rows(self, column: Column, count: int) -> Array:
        """An array for `add`, which helpers can fill if there are any."""
        if self._memory is None:
            return empty_rows(column, count)
        return self._memory.rows(column, count, shared=self._helpers is not None)

    def add(
        self, spans: Spans, readers: Sequence[ColumnReader | None], column: Column, out: Array
    ) -> None:
        """Have `out`, which is like one from `empty_rows`, filled with the rows of these spans."""
        self._destinations.append(out)
        listed: list[list[int]] = []
        for number, reader in enumerate(readers):
            low, high = spans.bounds[number], spans.bounds[number + 1]
            if reader is not None and reader.planned and not reader.kept:
                self._wanted.append((reader, spans.table[low:high], len(self._destinations) - 1))
                continue
            listed = listed or spans.table.tolist()
            if reader is None:
                value = blank(column) if spans.shards[number] is None else filler(column, 1)
                for _, _, count, at in listed[low:high]:
                    out[at : at + count] = value
            elif missed := self._serve_without_plan(reader, listed[low:high], out):
                self._wanted.append((reader, np.array(missed), len(self._destinations) - 1))

    def _serve_without_plan(
        self, reader: ColumnReader, spans: Sequence[Sequence[int]], out: Array
    ) -> list[tuple[int, int, int, int]]:
        """Copy what is cached, have a reader that is not planned fill the rest, or return that."""
        starts, kept = reader.starts, reader.kept
        missed, unplanned = [], dict[int, list[tuple[int, int, Array]]]()
        for row, step, left, at in spans:
            while left:
                block = bisect_right(starts, row) - 1
                count = min(left, (starts[block + 1] - row - 1) // step + 1)
                first = row - starts[block]
                if (rows := kept.get(block)) is not None:
                    target, source = out[at : at + count], rows[first : first + count * step : step]
                    if self._threaded and target.nbytes >= _THREADED_COPY_BYTES:
                        self._tasks.append(partial(np.copyto, target, source))
                    else:
                        target[...] = source
                elif reader.planned:
                    missed.append((row, step, count, at))
                else:
                    unplanned.setdefault(block, []).append((first, step, out[at : at + count]))
                row, left, at = row + count * step, left - count, at + count
        for block, wanted in unplanned.items():
            self._tasks.append(partial(reader.fill, block, wanted, self._cache))
        return missed

    def run(self) -> None:
        shared = [buffer_of(array) for array in self._destinations] if self._memory else []
        for_helpers = [each for each in self._wanted if self._helpers and shared[each[2]]]
        if for_helpers:
            self._wanted = [each for each in self._wanted if not shared[each[2]]]
            self._run_plan(for_helpers, self._helpers)
        else:
            self._run_here()
        for buffer in filter(None, shared):
            buffer.is_being_filled = False

    def _run_here(self) -> None:
        if self._wanted:
            self._run_plan(self._wanted, None)
        else:
            run_tasks(self._tasks, self._pool)

    def _run_plan(self, wanted: Sequence[_WantedSpans], helpers: Helpers | None) -> None:
        """Carry out the plan of these spans, and do all else that the read has to do here."""
        readers, spans, numbers = zip(*wanted, strict=True)
        pieces, destinations = cut_at_blocks(readers, spans, numbers), list(self._destinations)
        keep_blocks: Task = int
        if self._cache is not None:
            pieces, keep_blocks = self._with_blocks_to_cache(readers, pieces, destinations, helpers)
        opened = self._open_videos(readers, pieces)
        plan, tasks = make_plan(readers, pieces), self._tasks
        del opened
        if helpers is not None:
            plan, tasks = helpers.carry_out(plan, destinations, self._pool, self._run_here), []
        if len(plan.requests):
            carry_out(plan, destinations, self._pool, other_tasks=tasks, times=self._times)
        keep_blocks()

    def _open_videos(self, readers: Sequence[ColumnReader], pieces: Pieces) -> list[object]:
        """Read the tables of the video files that are not open, several at a time."""
        if all(reader.stored is not None for reader in readers):
            return []
        ranges = zip(readers, pairwise(group_bounds(pieces.reader).tolist()), strict=True)
        tasks = [task for reader, (a, b) in ranges for task in reader.openings(pieces.block[a:b])]
        return run_tasks(tasks, self._pool)

    def _with_blocks_to_cache(
        self,
        readers: Sequence[ColumnReader],
        pieces: Pieces,
        destinations: list[Array],
        helpers: Helpers | None,
    ) -> tuple[Pieces, Task]:
        """Add a piece with all rows of each block that the cache wants, and an array for it.

        The task gives those arrays to the cache once they are filled.
        """
        cache, firsts = (
            cast(BlockCache, self._cache),
            group_bounds(pieces.reader, pieces.block)[:-1],
        )
        fields = (field[firsts].tolist() for field in (pieces.reader, pieces.block, pieces.count))
        added, room = list[tuple[int, ...]](), cache.limit
        for number, block, wanted in zip(*fields, strict=True):
            reader = readers[number]
            column, count = reader.column, reader.starts[block + 1] - reader.starts[block]
            size = reader.table.item(block, DECODED) if column.text else count * column.row_bytes
            if size <= room and reader.worth_keeping(size, wanted == count, cache):
                room -= size
                added.append((number, block, 0, 1, count, len(destinations) + len(added), 0))
        if not added:
            return pieces, int
        sizes = [(readers[piece[0]].column, piece[4]) for piece in added]
        if helpers and self._memory:
            arrays = self._memory.shared_rows(sizes)
        else:
            arrays = [empty_rows(*size) for size in sizes]
        destinations += arrays

        def keep() -> None:
            for (number, block, *_), rows in zip(added, arrays, strict=True):
                readers[number].keep(block, rows.copy() if helpers else rows, cache)

        return Pieces._make(np.concatenate([np.array(added).T, pieces], 1)).in_order(), keep
