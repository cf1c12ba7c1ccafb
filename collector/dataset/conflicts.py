"""Finding parts of one id and revision that hold different values for the same rows."""

from collections.abc import Sequence

import numpy as np

from collector._types import Array
from collector.index.joining import StoredPart
from collector.read.shard_reads import read_shard
from collector.schema.columns import FLAGS, is_text, merge_columns, row_ranges
from collector.storage.cache import stream_cache
from collector.storage.codecs import as_bytes

_READ_BYTES = 2**23


def same_values(one: Array, other: Array) -> bool:
    """Numbers are compared bit for bit, so NaN equals itself."""
    if is_text(one) or one.shape != other.shape:
        return np.array_equal(one, other)
    return one.dtype == other.dtype and np.array_equal(as_bytes(one), as_bytes(other))


def value_conflict(parts: Sequence[StoredPart]) -> tuple[StoredPart, StoredPart] | None:
    """Two of an episode's parts that should be copies where they overlap, and are not."""
    furthest: dict[int, StoredPart] = {}
    for stored in sorted(parts, key=lambda stored: stored.part.start):
        earlier = furthest.setdefault(stored.part.revision, stored)
        if earlier is not stored and not _agree(earlier, stored):
            return earlier, stored
        if stored.part.stop > earlier.part.stop:
            furthest[stored.part.revision] = stored
    return None


def _agree(one: StoredPart, other: StoredPart) -> bool:
    start, stop = max(one.part.start, other.part.start), min(one.part.stop, other.part.stop)
    if start >= stop:
        return True
    merged = merge_columns([(stored.shard.where, stored.shard.columns) for stored in (one, other)])
    with stream_cache() as cache:
        for column in [column for name, column in merged.items() if name not in FLAGS]:
            for low, high in row_ranges(start, stop, [column], _READ_BYTES):
                values = [
                    read_shard(
                        shard, column, row + low - part.start, row + high - part.start, cache
                    )
                    for part, shard, _, row in (one, other)
                ]
                if not same_values(*values):
                    return False
    return True
