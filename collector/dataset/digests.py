"""A hash of an episode's values, which does not depend on how they are stored."""

import hashlib

import numpy as np
import orjson

from collector._types import Array
from collector.dataset.index_view import StoredEpisode
from collector.schema.columns import FLAGS, Column, filler, row_ranges
from collector.schema.values import lossless
from collector.storage.cache import BlockCache, stream_cache
from collector.storage.codecs import as_bytes
from collector.storage.encodings import prefixed

_READ_BYTES = 2**23


def values_digest(episode: StoredEpisode, packets: bool = False) -> str:
    """With `packets`, encoded columns count by those, and no frame of them is decoded."""
    digest = hashlib.sha256()
    with stream_cache() as cache:
        for name, column in sorted(episode.index.columns.items()):
            if name not in FLAGS and (of_column := _column_digest(episode, column, packets, cache)):
                digest.update(of_column)
    return digest.hexdigest()[:32]


def _column_digest(
    episode: StoredEpisode, column: Column, packets: bool, cache: BlockCache
) -> bytes | None:
    """An optional column counts the same whatever other episodes make of its dtype and presence."""
    kind = "optional" if column.optional and not column.text else column.dtype_name
    digest = hashlib.sha256(orjson.dumps([column.name, kind, column.shape]))
    absent = column.optional
    for start, stop in row_ranges(0, episode.rows, [column], _READ_BYTES):
        if packets and (stored := episode.packets(column, start, stop)):
            digest.update(
                prefixed(p for group in stored.groups for p in group.packets[group.skip :])
            )
            absent = False
            continue
        rows = episode.read([column], start, stop, cache)[column.name]
        absent = absent and bool((rows == filler(column, 1)).all())
        digest.update(_as_hashed(column, rows))
    return None if absent else digest.digest()


def _as_hashed(column: Column, rows: Array) -> bytes | memoryview:
    if column.text:
        return prefixed(text.encode() for text in rows.flat)
    widest = lossless(rows, np.dtype(np.float64)) if column.optional else None
    return as_bytes(rows if widest is None else widest).data
