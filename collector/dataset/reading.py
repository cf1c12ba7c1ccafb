"""Reading consecutive rows of one episode."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from collector._types import Arrays
from collector.dataset.entries import Entry, Segment
from collector.formats.shard import Shard, empty_rows, finished_rows
from collector.schema.columns import Column
from collector.storage.blocks import joint_reads
from collector.storage.cache import BlockCache
from collector.storage.pool import Pool

#: Bounds the fetched bytes that one read holds before it has decoded them.
_MOST_REQUESTS = 12


def read_rows(
    entry: Entry, columns: Iterable[Column], start: int, stop: int, cache: BlockCache | None = None
) -> Arrays:
    """Return new arrays with the rows from `start` to `stop`, which must exist."""
    segments = [s for s in entry.segments if s.start < stop and start < s.start + s.rows]
    if segments and segments[0].shard.folder.concurrency > 1:
        return _read_remotely(segments, list(columns), start, stop, cache)
    arrays = {}
    for column in columns:
        for segment in segments:
            segment.shard.reader(column.name)  # Checks the block table before memory is taken.
        out = empty_rows(column, stop - start)
        for first, rows, shard, row in segments:
            low, high = max(start, first), min(stop, first + rows)
            shard.read_into(column, row + low - first, out[low - start : high - start], cache)
        arrays[column.name] = finished_rows(column, out)
    return arrays


def _read_remotely(
    segments: list[Segment], columns: list[Column], start: int, stop: int, cache: BlockCache | None
) -> Arrays:
    """All columns and parts at once, so that they wait for the server together."""
    for segment in segments:
        for column in columns:
            segment.shard.reader(column.name)
    outs = [(column, empty_rows(column, stop - start)) for column in columns]
    tasks = []
    for first, rows, shard, row in segments:
        low, high = max(start, first), min(stop, first + rows)
        targets = [(column, out[low - start : high - start]) for column, out in outs]
        tasks += read_tasks(shard, row + low - first, targets, cache)
    with contextlib.closing(
        Pool(min(_MOST_REQUESTS, segments[0].shard.folder.concurrency))
    ) as pool:
        pool.map(run_task, tasks)
    return {column.name: finished_rows(column, out) for column, out in outs}


def read_tasks(
    shard: Shard, start: int, targets: Sequence[tuple[Column, np.ndarray]], cache: BlockCache | None
) -> list[Callable[[], None]]:
    """Tasks that fill each column's array with rows from `start` on; remotely, one a request."""
    tasks: list[Callable[[], None]] = []
    joint = []
    for column, out in targets:
        if shard.folder.concurrency > 1 and (reader := shard.reader(column.name)) is not None:
            joint.append((reader, start, out))
        else:
            tasks.append(partial(shard.read_into, column, start, out, cache))
    return tasks + joint_reads(joint, cache)


def run_task(task: Callable[[], None]) -> None:
    task()


def row_ranges(
    start: int, stop: int, columns: Iterable[Column], max_bytes: int
) -> Iterator[tuple[int, int]]:
    """Cut rows into consecutive ranges that decode to at most `max_bytes`, or one row."""
    step = max(1, max_bytes // max(1, sum(column.row_bytes for column in columns)))
    return ((low, min(stop, low + step)) for low in range(start, stop, step))


@contextlib.contextmanager
def stream_cache() -> Iterator[BlockCache]:
    """A cache that keeps a pass from front to back from decoding a block twice."""
    cache = BlockCache(2**26 + 2**24, sequential=True)  # Holds the largest block of version 0.
    try:
        yield cache
    finally:
        cache.clear()
