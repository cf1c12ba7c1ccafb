"""Copying stored episodes exactly: every bit of every column, and the whole record."""

from collections.abc import Iterator, Sequence

from collector.dataset.dataset import Dataset
from collector.dataset.draft import Chunk
from collector.dataset.entries import Entry
from collector.dataset.publisher import DEFAULT_PART_BYTES
from collector.dataset.reading import row_ranges
from collector.schema.columns import FLAGS, Column
from collector.schema.records import sum_rewards
from collector.storage.cache import BlockCache


def stored_columns(data: Dataset) -> tuple[Column, ...]:
    """The columns of a dataset as a chunk has them: without the flags."""
    return tuple(column for column in data._columns(None) if column.name not in FLAGS)


def episode_chunks(
    data: Dataset,
    entry: Entry,
    columns: Sequence[Column],
    cache: BlockCache | None = None,
    part_bytes: int = DEFAULT_PART_BYTES,
) -> Iterator[Chunk]:
    """Yield an episode of `data` as chunks for a publisher, cut into parts afresh.

    `columns` must include the reward. `cache` is a `reading.stream_cache()`.
    """
    head, total = entry.part, 0.0
    for start, stop in row_ranges(0, entry.rows, columns, part_bytes):
        arrays = data._read(entry, columns, start, stop, cache)
        part = head._replace(start=start, rows=stop - start)
        if stop < entry.rows:
            total += sum_rewards(arrays["reward"])
            part = part._replace(last=False, total_reward=total, terminated=False, truncated=False)
        yield Chunk(columns if isinstance(columns, tuple) else tuple(columns), arrays, [part])
