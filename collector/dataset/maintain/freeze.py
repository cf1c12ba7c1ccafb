"""freeze: a fingerprint of a dataset's content, and the list that `verify` compares it with."""

import contextlib
import hashlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import orjson

from collector._types import Array, PathOrUrl, Progress, StorageOptions
from collector.dataset.additions.files import FROZEN, invalid, read_object
from collector.dataset.dataset import Dataset, view_of
from collector.dataset.index_view import StoredEpisode
from collector.dataset.maintain.target import Target, home_of, opened
from collector.dataset.read import row_ranges
from collector.errors import UsageError
from collector.schema.columns import FLAGS, Column, filler
from collector.schema.values import lossless
from collector.storage.cache import BlockCache, stream_cache
from collector.storage.codecs import as_bytes
from collector.storage.encodings import prefixed
from collector.storage.folder import Folder
from collector.storage.pool import Pool, computing_threads

_READ_BYTES = 2**23
_AT_A_TIME = 256


class Digests(NamedTuple):
    record: str
    values: str
    #: As `values`, but over the packets of encoded columns; None if it has none. Another machine's
    #: decoder may round a pixel differently, and these are quicker to compare.
    packets: str | None


def freeze(
    path: Target,
    *,
    progress: Progress | None = None,
    sidecar: PathOrUrl | None = None,
    storage_options: StorageOptions = None,
) -> str:
    """Return a fingerprint to cite, and note what each episode holds, for `verify`.

    It depends on the episodes' ids, records (with their tags) and values; not on format, sharding,
    order, layers or the card. Nothing is locked: freeze again after a change that you meant.
    """
    data = opened(path, sidecar, storage_options)
    view, home = view_of(data), home_of(data)
    options = view.catalog.options
    if view.predicates or options.layers or options.changes or options.only is not None:
        raise UsageError("freeze takes a whole dataset. Give its path, or convert this view first.")
    if not len(data):
        raise UsageError(f"{view.where} has no episodes to freeze. Check the path.")
    episodes: dict[str, Digests] = {}
    with contextlib.closing(Pool(computing_threads())) as pool:
        for some in _episodes(data, range(len(data))):
            episodes |= zip([own.part.id for own in some], pool.map(_digests, some), strict=True)
            if progress is not None:
                progress(len(episodes), len(data))
    lines = "".join(f"{key} {own.record} {own.values}\n" for key, own in sorted(episodes.items()))
    fingerprint = hashlib.sha256(lines.encode()).hexdigest()
    listed = {key: list(own) for key, own in episodes.items()}
    home.folder.create()
    home.folder.publish(FROZEN, orjson.dumps({"fingerprint": fingerprint, "episodes": listed}))
    return fingerprint


class Comparison(NamedTuple):
    """How a dataset differs from what was frozen. `changed` says what, by id."""

    fingerprint: str
    missing: list[str]
    changed: dict[str, str]
    new: list[str]


def compare_with_frozen(data: Dataset, home: Folder) -> Comparison:
    stored = read_object(home, FROZEN)
    try:
        frozen = {key: Digests(*own) for key, own in stored["episodes"].items()}
        fingerprint = str(stored["fingerprint"])
    except (LookupError, TypeError, AttributeError):
        raise invalid(home, FROZEN, "it has no fingerprint and list of episodes") from None

    def difference(episode: StoredEpisode) -> str | None:
        expected = frozen[episode.part.id]
        if _record_digest(episode) != expected.record:
            return "record or tags"
        if expected.packets and _values_digest(episode, packets=True) == expected.packets:
            return None
        return "values" if _values_digest(episode) != expected.values else None

    ids, changed = view_of(data).index.ids.tolist(), dict[str, str]()
    with contextlib.closing(Pool(computing_threads())) as pool:
        for some in _episodes(data, [at for at, key in enumerate(ids) if key in frozen]):
            found = zip(some, pool.map(difference, some), strict=True)
            changed |= {episode.part.id: what for episode, what in found if what}
    new = [key for key in ids if key not in frozen]
    return Comparison(fingerprint, sorted(frozen.keys() - set(ids)), changed, new)


def _episodes(data: Dataset, positions: Sequence[int]) -> Iterator[list[StoredEpisode]]:
    catalog, index = view_of(data).catalog, view_of(data).index
    for start in range(0, len(positions), _AT_A_TIME):
        yield [StoredEpisode(catalog, index, at) for at in positions[start : start + _AT_A_TIME]]


def _digests(episode: StoredEpisode) -> Digests:
    encoded = any(map(episode.frames, episode.index.columns.values()))
    packets = _values_digest(episode, packets=True) if encoded else None
    return Digests(_record_digest(episode), _values_digest(episode), packets)


def _record_digest(episode: StoredEpisode) -> str:
    """Without `total_reward`, whose last digits depend on how the episode was cut into parts."""
    part = episode.part
    fields = [part.created, part.stop, part.last, part.terminated, part.truncated]
    fields += [None if part.seed is None else str(part.seed), part.group, part.metadata]  # type: ignore[list-item]
    return hashlib.sha256(orjson.dumps(fields, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def _values_digest(episode: StoredEpisode, packets: bool = False) -> str:
    digest = hashlib.sha256()
    with stream_cache() as cache:
        for name, column in sorted(episode.index.columns.items()):
            if name not in FLAGS and (own := _column_digest(episode, column, packets, cache)):
                digest.update(own)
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
