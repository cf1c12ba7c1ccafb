"""Reading consecutive rows of one episode."""

import contextlib
from collections.abc import Iterable, Iterator

from collector.dataset.entries import Entry
from collector.formats.shard import empty_rows, finished_rows
from collector.schema.columns import Arrays, Column
from collector.storage.cache import BlockCache


def read_rows(
    entry: Entry, columns: Iterable[Column], start: int, stop: int, cache: BlockCache | None = None
) -> Arrays:
    """Return new arrays with the rows from `start` to `stop`, which must exist."""
    segments = [s for s in entry.segments if s.start < stop and start < s.start + s.rows]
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
