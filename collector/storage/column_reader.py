"""What reads one column of one file, and the plan that fetches and decodes the blocks of many."""

import contextlib
import operator
from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from collector._types import Array
from collector.schema.columns import Column, empty_rows
from collector.storage.cache import BlockCache, KeptBlocks
from collector.storage.folder import Folder
from collector.storage.pool import SERIAL, Pool

#: Blocks of one column share a request if they are this close.
_MAX_GAP = 2**16
#: Between columns the gap is smaller, or light ones would bring the frames that lie among them.
_MAX_COLUMN_GAP = 2**14
_MAX_REQUEST = 2**22
#: On a disk a further read costs little, and small tasks divide evenly among threads.
_MAX_LOCAL_REQUEST = 2**18
#: A smaller copy is quicker than handing it to a thread.
_THREADED_COPY_BYTES = 2**16
#: Bounds the fetched bytes that a read without a pool holds before it has decoded them.
_MOST_REQUESTS = 12

#: The first wanted row of a block, the step to each next one, and the array that they go to.
Wanted: TypeAlias = tuple[int, int, Array]
Task: TypeAlias = Callable[[], object]


class ColumnReader:
    """Reads the blocks of one column. `starts` has the first row of each, then the row count.

    A subclass gives `decode`, or `fill` where it can do with less than a whole block.
    """

    #: The file that `byte_range` refers to. None for a reader that fetches what it needs itself.
    file: tuple[Folder, str] | None = None

    def __init__(self, column: Column, starts: Sequence[int]) -> None:
        self.column, self.starts = column, starts
        self.kept: KeptBlocks = {}

    def byte_range(self, block: int) -> tuple[int, int]:
        """The offset and the size of a block in `file`."""
        raise NotImplementedError

    def decode(self, block: int, data: memoryview) -> Array:
        """All rows of a block, given its stored bytes."""
        raise NotImplementedError

    def fill(
        self, block: int, data: memoryview, wanted: Sequence[Wanted], cache: BlockCache | None
    ) -> None:
        rows = self.decode(block, data)
        copy_wanted(rows, wanted)
        if self.worth_keeping(block, rows.nbytes, wanted, cache):
            self.keep(block, rows, cache)

    def worth_keeping(
        self, block: int, size: int, wanted: Sequence[Wanted], cache: BlockCache | None
    ) -> bool:
        rows = self.starts[block + 1] - self.starts[block]
        return cache is not None and cache.wants(size, len(wanted[0][2]) == rows)

    def filled_whole(
        self, block: int, data: memoryview, wanted: Sequence[Wanted], cache: BlockCache | None
    ) -> bool:
        """For a `fill` that decodes only wanted rows: decode and keep all, if that pays."""
        count = self.starts[block + 1] - self.starts[block]
        if not self.worth_keeping(block, count * self.column.row_bytes, wanted, cache):
            return False
        rows = empty_rows(self.column, count)
        self.fill(block, data, [(0, 1, rows)], None)
        copy_wanted(rows, wanted)
        self.keep(block, rows, cache)
        return True

    def keep(self, block: int, rows: Array, cache: BlockCache | None) -> None:
        if cache is not None and rows.dtype != object:
            cache.keep(self.kept, block, rows)


class ArrayReader(ColumnReader):
    """A column that is in memory."""

    def __init__(self, column: Column, values: Array) -> None:
        super().__init__(column, [0, len(values)])
        self.kept[0] = values


def copy_wanted(rows: Array, wanted: Sequence[Wanted], first: int = 0) -> None:
    """Fill the wanted arrays from `rows`, which begin at row `first` of their block."""
    for row, step, out in wanted:
        out[...] = rows[row - first : row - first + len(out) * step : step]


def wanted_range(wanted: Sequence[Wanted]) -> tuple[int, int]:
    """The first wanted row of a block, and the row after the last."""
    stop = max([row + (len(out) - 1) * step for row, step, out in wanted]) + 1
    return min([row for row, _, _ in wanted]), stop


_Fetch: TypeAlias = tuple[int, int, ColumnReader, int, list[Wanted]]
_NO_BYTES = memoryview(b"")


class BlockReads:
    """Collects the rows that one read wants. `run` then fetches and decodes each block once.

    Neighbouring blocks of a file share a request, whatever their columns.
    """

    def __init__(self, cache: BlockCache | None = None, pool: Pool | None = None) -> None:
        """Without `pool`, a disk is read on this thread and a server on a few new ones."""
        self._cache = cache if cache is not None and cache.limit else None
        self._pool = pool
        self._threaded = pool is not None and pool.threads > 1
        self._missed: dict[tuple[ColumnReader, int], list[Wanted]] = {}
        self._tasks: list[Task] = []

    def add(self, reader: ColumnReader, row: int, step: int, out: Array) -> None:
        """Have the contiguous array `out` filled with rows `row`, `row + step` and so on."""
        starts, kept = reader.starts, reader.kept
        done, count = 0, len(out)
        while done < count:
            block = bisect_right(starts, row) - 1
            taken = min(count - done, (starts[block + 1] - row - 1) // step + 1)
            first, target = row - starts[block], out[done : done + taken]
            if (rows := kept.get(block)) is None:
                self._missed.setdefault((reader, block), []).append((first, step, target))
            elif self._threaded and target.nbytes >= _THREADED_COPY_BYTES:
                source = rows[first : first + taken * step : step]
                self._tasks.append(partial(np.copyto, target, source))
            else:
                target[...] = rows[first : first + taken * step : step]
            done, row = done + taken, row + taken * step

    def run(self) -> None:
        tasks, files = self._tasks, dict[tuple[Folder, str], list[_Fetch]]()
        for (reader, block), wanted in self._missed.items():
            if reader.file is None:
                tasks.append(partial(reader.fill, block, _NO_BYTES, wanted, self._cache))
            else:
                fetch = (*reader.byte_range(block), reader, block, wanted)
                files.setdefault(reader.file, []).append(fetch)
        for (folder, name), fetches in files.items():
            self._join(folder, name, fetches)
        remote = {folder for folder, _ in files if folder.concurrency > 1}
        if not remote:
            (self._pool or SERIAL).map(_call, tasks)
        elif self._pool is not None:
            _run_remotely(tasks, remote, self._pool)
        else:
            with contextlib.closing(Pool(_MOST_REQUESTS)) as pool:
                pool.map(_call, tasks)

    def _join(self, folder: Folder, name: str, fetches: list[_Fetch]) -> None:
        """Add a task for each run of blocks that are worth one request."""
        most = _MAX_REQUEST if folder.concurrency > 1 else _MAX_LOCAL_REQUEST
        fetches.sort(key=_OFFSET)
        first, end = 0, 0
        for at, (offset, size, reader, _, _) in enumerate(fetches):
            gap = _MAX_GAP if reader is fetches[at - 1][2] else _MAX_COLUMN_GAP
            if at and (offset - end > gap or end - fetches[first][0] > most):
                self._tasks.append(
                    partial(_fetch, folder, name, fetches[first:at], end, self._cache)
                )
                first = at
            end = max(end, offset + size)
        self._tasks.append(partial(_fetch, folder, name, fetches[first:], end, self._cache))


_OFFSET = operator.itemgetter(0)


def _fetch(
    folder: Folder, name: str, fetches: list[_Fetch], end: int, cache: BlockCache | None
) -> None:
    begin = fetches[0][0]
    data = memoryview(folder.read(name, begin, end - begin))
    for offset, size, reader, block, wanted in fetches:
        reader.fill(block, data[offset - begin : offset - begin + size], wanted, cache)


def _call(task: Task) -> None:
    task()


def _run_remotely(tasks: list[Task], folders: set[Folder], pool: Pool) -> None:
    """Many threads help only while they wait for a server. Reading a cache, they halve speed."""

    def fetches() -> int:
        return sum(folder.fetches for folder in folders)

    def unless_fetching(task: Task) -> Any:
        return _call(task) if fetches() == before else task

    before = fetches()
    if all(folder.last_read_cached for folder in folders):
        tasks = [task for task in pool.map_on_cores(unless_fetching, tasks) if task is not None]
    pool.map(_call, tasks)
    for folder in folders:
        folder.last_read_cached = fetches() == before
