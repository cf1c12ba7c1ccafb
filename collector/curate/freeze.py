"""freeze: a fingerprint of a dataset's content, and the list that `verify` compares it with."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import orjson

from collector._types import PathOrUrl, Progress, StorageOptions
from collector.curate.target import Target, home_of, opened
from collector.dataset.dataset import Dataset, view_of
from collector.dataset.digests import values_digest
from collector.dataset.index_view import StoredEpisode
from collector.errors import UsageError
from collector.index.additions.files import FROZEN, invalid, read_object, write_object
from collector.schema.records import Part
from collector.storage.folder import Folder
from collector.storage.pool import Pool, computing_threads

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
    is_part = view.predicates or view.is_fixed or not view.catalog.is_root
    if is_part or options.layers or options.changes or options.only is not None:
        raise UsageError("freeze takes a whole dataset. Give its path, or call this view's save.")
    if not len(data):
        raise UsageError(f"{view.where} has no episodes to freeze. Check the path.")
    episodes: dict[str, Digests] = {}
    with contextlib.closing(Pool(computing_threads())) as pool:
        for some in _episodes(data, range(len(data))):
            episodes |= zip(
                [episode.part.id for episode in some], pool.map(_digests, some), strict=True
            )
            if progress is not None:
                progress(len(episodes), len(data))
    fingerprint = write_frozen(home.folder, episodes)
    view.catalog.read_additions(home)
    return fingerprint


def _fingerprint(episodes: Mapping[str, Digests]) -> str:
    lines = "".join(
        f"{key} {digests.record} {digests.values}\n" for key, digests in sorted(episodes.items())
    )
    return hashlib.sha256(lines.encode()).hexdigest()


def write_frozen(home: Folder, episodes: Mapping[str, Digests]) -> str:
    fingerprint, listed = (
        _fingerprint(episodes),
        {k: list(digests) for k, digests in episodes.items()},
    )
    write_object(home, FROZEN, {"fingerprint": fingerprint, "episodes": listed})
    return fingerprint


def read_frozen(home: Folder) -> tuple[str, dict[str, Digests]]:
    stored = read_object(home, FROZEN)
    try:
        frozen = {key: Digests(*listed) for key, listed in stored["episodes"].items()}
        fingerprint = stored["fingerprint"]
    except (LookupError, TypeError, AttributeError):
        raise invalid(home, FROZEN, "it has no fingerprint and list of episodes") from None
    if fingerprint != _fingerprint(frozen):
        raise invalid(home, FROZEN, "its list of episodes does not give its fingerprint")
    return fingerprint, frozen


class Comparison(NamedTuple):
    """How a dataset differs from what was frozen. `changed` says what, by id."""

    fingerprint: str
    missing: list[str]
    changed: dict[str, str]
    new: list[str]


def as_frozen(part: Part, key: str) -> Part:
    """The record that a list has under `key`. Under a former id, an episode had no group yet."""
    return part if part.id == key else part._replace(group=None)


def compare_with_frozen(data: Dataset, home: Folder) -> Comparison:
    fingerprint, frozen = read_frozen(home)
    index = view_of(data).index
    keys = dict(zip(index.find(frozen).tolist(), frozen, strict=True))
    keys.pop(-1, None)

    def difference(episode: StoredEpisode) -> str | None:
        key = keys[episode.position]
        expected = frozen[key]
        if record_digest(as_frozen(episode.part, key)) != expected.record:
            return "record or tags"
        if expected.packets and values_digest(episode, packets=True) == expected.packets:
            return None
        return "values" if values_digest(episode) != expected.values else None

    changed = dict[str, str]()
    with contextlib.closing(Pool(computing_threads())) as pool:
        for some in _episodes(data, sorted(keys)):
            found = zip(some, pool.map(difference, some), strict=True)
            changed |= {episode.part.id: what for episode, what in found if what}
    new = [key for at, key in enumerate(index.ids.tolist()) if at not in keys]
    return Comparison(fingerprint, sorted(frozen.keys() - set(keys.values())), changed, new)


def _episodes(data: Dataset, positions: Sequence[int]) -> Iterator[list[StoredEpisode]]:
    catalog, index = view_of(data).catalog, view_of(data).index
    for start in range(0, len(positions), _AT_A_TIME):
        yield [StoredEpisode(catalog, index, at) for at in positions[start : start + _AT_A_TIME]]


def _digests(episode: StoredEpisode) -> Digests:
    encoded = any(map(episode.frames, episode.index.columns.values()))
    packets = values_digest(episode, packets=True) if encoded else None
    return Digests(record_digest(episode.part), values_digest(episode), packets)


def record_digest(part: Part) -> str:
    """Without `total_reward`, whose last digits depend on how the episode was cut into parts."""
    fields = [part.created, part.stop, part.last, part.terminated, part.truncated]
    fields += [None if part.seed is None else str(part.seed), part.group, part.metadata]  # type: ignore[list-item]
    return hashlib.sha256(orjson.dumps(fields, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]
