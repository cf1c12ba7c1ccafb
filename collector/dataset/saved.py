"""Saved views: the files in `_views`, which say exactly what was trained on."""

import contextlib
import hashlib
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from collector import _args
from collector._types import Array, Integers, JsonObject
from collector.dataset.derived import DerivedCatalog, cut_view, derived
from collector.dataset.digests import values_digest
from collector.dataset.index_view import IndexView, StoredEpisode
from collector.errors import CollectorWarning, NotFoundError, UsageError, VersionError
from collector.index.additions.files import (
    VIEWS,
    checked_name,
    invalid,
    json_names,
    read_object,
    write_object,
)
from collector.index.catalog import Catalog, CatalogOptions
from collector.index.clips import Cuts, cuts_of
from collector.index.column_changes import ColumnChanges
from collector.index.index import Index
from collector.index.listing import FolderSource
from collector.schema.values import as_json
from collector.storage.folder import Folder
from collector.storage.pool import Pool, computing_threads

_VERSION = 1
_DIGITS = 16
_LISTED = 3
#: The facts of the card without which the values would mean something else.
_FACTS = ("fps", "names")


class SavedView(NamedTuple):
    """A view's file, as it was read. It is a `Cutter` of the dataset that `opening` describes."""

    name: str
    #: How its episodes were opened, as `_described` gives it.
    opening: JsonObject
    ids: list[str]
    #: For each range: the place of its episode in `ids`, its start, its stop, and 1 if it is whole.
    ranges: Integers
    names: Mapping[str, str]
    clip_tags: list[str]
    #: The keys of the metadata that the digests cover, and the digests end to end.
    keys: list[str]
    digests: str
    facts: JsonObject
    fingerprint: str
    statistics: JsonObject | None
    #: Whether episodes that are missing are left out, where they would otherwise be an error.
    skips: bool = False

    def present(self, index: Index) -> tuple[Integers, Array]:
        """The position of each range's episode, and whether it is there with all those rows."""
        position = index.find(self.ids)[self.ranges[0]]
        return position, np.append(index.rows, 0)[position] >= self.ranges[2]

    def cuts(self, index: Index, where: str, is_first_look: bool) -> Cuts:
        position, is_there = self.present(index)
        if not is_there.all():
            lost = [self.ids[at] for at in np.unique(self.ranges[0, ~is_there]).tolist()]
            message = (
                f"{where} lacks {_args.counted(len(lost), 'episode')} of the view {self.name!r}, "
                f"or their layers: {', '.join(lost[:_LISTED])}{', ...' * (len(lost) > _LISTED)}."
            )
            if not self.skips:
                raise NotFoundError(
                    f'{message} Restore them, or go on without them with on_error="skip". '
                    f"`collector verify --view` lists them all."
                )
            if is_first_look:
                warnings.warn(message, CollectorWarning, stacklevel=7)
        names = np.empty(len(position), object)
        names[list(map(int, self.names))] = list(self.names.values())
        _, start, stop, is_whole = self.ranges
        cuts = Cuts(index, position, start, stop, is_whole > 0, names, tuple(self.clip_tags))
        return cuts if is_there.all() else cuts.select(is_there)


def view_names(home: Folder) -> list[str]:
    return sorted(name.removesuffix(".json") for name in json_names(home.child(VIEWS)))


def save_view(view: IndexView, home: Folder, name: str, statistics: JsonObject | None) -> str:
    """Return the fingerprint. A name is never given to another view."""
    folder, file = home.child(VIEWS), f"{checked_name('view', name)}.json"
    index = view.index
    if not len(index):
        raise UsageError(f"This view of {view.where} has no episodes to save.")
    opening, cuts = _opening(view, home), cuts_of(index)
    used, episode = np.unique(cuts.position, return_inverse=True)
    every_key = {key for metadata in index.field("metadata").tolist() for key in metadata}
    keys, facts = sorted(every_key - {*cuts.tags}), _facts(view)
    digests = "".join(_digests(view, keys))
    fingerprint = _fingerprint(index, digests, facts)
    if folder.is_file(file) and (earlier := read_view(home, name)).fingerprint != fingerprint:
        raise UsageError(
            f"{home.path} has another view named {name!r}, with the fingerprint "
            f"{earlier.fingerprint}. Choose a new name, or delete {folder.where(file)}."
        )
    if statistics is None and folder.is_file(file):
        statistics = read_view(home, name).statistics
    ranges = {"episode": episode, "start": cuts.start, "stop": cuts.stop, "whole": cuts.is_whole}
    described = {
        "version": _VERSION,
        "fingerprint": fingerprint,
        "opening": opening,
        "ids": cuts.source.subset(used).ids.tolist(),
        **{key: array.astype(np.int64).tolist() for key, array in ranges.items()},
        "names": {str(at): text for at, text in enumerate(cuts.names.tolist()) if text},
        "clip_tags": list(cuts.tags),
        "keys": keys,
        "digests": digests,
        "facts": facts,
        "statistics": statistics,
    }
    write_object(folder, file, described)
    return fingerprint


def read_view(home: Folder, name: str) -> SavedView:
    folder, file = home.child(VIEWS), f"{checked_name('view', name)}.json"
    try:
        stored = read_object(folder, file)
    except NotFoundError:
        present = ", ".join(view_names(home)) or "none"
        raise NotFoundError(
            f"{home.path} has no view {name!r}. It has: {present}. Dataset.save makes one, and "
            f"one that is in a sidecar needs sidecar= (--sidecar)."
        ) from None
    if type(version := stored.get("version")) is int and version > _VERSION:
        raise VersionError(f"{folder.where(file)} was saved by a newer release. Upgrade collector.")
    try:
        ranges = np.array([stored[k] for k in ("episode", "start", "stop", "whole")], np.int64)
        episode, start, stop, _ = ranges
        if not (0 <= episode.min() <= episode.max() < len(stored["ids"])):
            raise ValueError
        if start.min() < 0 or (stop <= start).any():
            raise ValueError
        fields = (stored[key] for key in SavedView._fields[4:11])
        return SavedView._make([name, stored["opening"], stored["ids"], ranges, *fields, False])
    except (LookupError, TypeError, ValueError, OverflowError):
        raise invalid(folder, file, "it does not describe a view") from None


def open_view(
    saved: SavedView,
    sources: Sequence[FolderSource],
    options: CatalogOptions,
    sidecars: Sequence[Folder | None] = (),
) -> IndexView:
    """`options` are the caller's. They give the cache, any further layers, and the sidecar.

    If the sources differ in that, `sidecars` has one for each.
    """
    where = ", ".join(map(str, sources))

    def opened(node: Mapping[str, Any]) -> IndexView:
        changes = ColumnChanges.chosen(*(node.get(key) for key in ColumnChanges._fields))
        only = None if node.get("columns") is None else tuple(node["columns"])
        chosen = options._replace(
            only=only, changes=changes, mixed_fps=node.get("mixed_fps", False)
        )
        if "members" in node:
            return derived(list(map(opened, node["members"])), chosen._replace(layers=()))
        layers = tuple(dict.fromkeys([*node.get("layers", ()), *options.layers]))
        stated = node.get("source_options", {})
        named = [sources[at]._replace(options=stated) for at in node["sources"]]
        chosen = chosen._replace(sidecar=sidecars[node["sources"][0]]) if sidecars else chosen
        view = IndexView(Catalog(named, chosen._replace(layers=layers, quiet=not options.skip)))
        view.refresh()
        return view

    if (count := len({at for leaf in leaves(saved.opening) for at in leaf["sources"]})) != len(
        sources
    ):
        raise UsageError(
            f"The view {saved.name!r} is of {_args.counted(count, 'folder')}, but it is opened on "
            f"{where}. Give the same folders as when it was saved, in the same order."
        )
    return cut_view(opened(saved.opening), saved._replace(skips=options.skip))


def leaves(node: JsonObject) -> Iterator[JsonObject]:
    """The parts of an `opening` that name folders."""
    if "members" not in node:
        yield node
    for member in node.get("members", ()):
        yield from leaves(member)


def saved_view_of(view: IndexView) -> SavedView | None:
    """The file that a view was opened from, if it has all of that view's episodes."""
    catalog = view.catalog
    if not isinstance(catalog, DerivedCatalog) or view.predicates or view.is_fixed:
        return None
    if isinstance(catalog.cutter, SavedView):
        return catalog.cutter
    is_plain = catalog.cutter is None and len(catalog.members) == 1 and not catalog.options.changes
    return saved_view_of(catalog.members[0]) if is_plain else None


def differences(view: IndexView, saved: SavedView) -> list[str]:
    """Sentences on how a view, opened from its file with `skip`, differs from what was saved."""
    index = view.index
    is_there = saved.present(cuts_of(index).source)[1]
    lost = np.unique(saved.ranges[0, ~is_there]).tolist()
    found = [f"Episode {saved.ids[at]} is missing, or one of its layers is." for at in lost]
    digests, changed = list(_digests(view, saved.keys)), dict[str, None]()
    for at, digest in zip(np.flatnonzero(is_there).tolist(), digests, strict=True):
        if digest != saved.digests[at * _DIGITS : (at + 1) * _DIGITS]:
            changed[saved.ids[saved.ranges[0, at]]] = None
    found += [
        f"Episode {key} has changed in its values, layers, record or tags." for key in changed
    ]
    facts = _facts(view)
    for key in _FACTS:
        if facts.get(key) != saved.facts.get(key):
            found.append(f"The card's {key} is {facts.get(key)}, but was {saved.facts.get(key)}.")
    if not found and _fingerprint(index, "".join(digests), facts) != saved.fingerprint:
        found.append("Its columns, or what they mean, have changed.")
    return found


def _facts(view: IndexView) -> JsonObject:
    card, columns = view.card(), view.index.columns
    names = {name: listed for name, listed in card.get("names", {}).items() if name in columns}
    return {"fps": card.get("fps"), "names": names}


def _fingerprint(index: Index, digests: str, facts: JsonObject) -> str:
    required = [column for column in index.columns.values() if not column.optional]
    meanings = {column.name: list(column.meaning) for column in required}
    described = orjson.dumps([facts, meanings], option=orjson.OPT_SORT_KEYS)
    return hashlib.sha256(described + " ".join(index.ids).encode() + digests.encode()).hexdigest()


def _digests(view: IndexView, keys: Collection[str]) -> Iterator[str]:
    """Over packets where a column has them, so that no frame is decoded."""
    index, wanted = view.index, set(keys)
    fields = [index.field(name) for name in ("terminated", "truncated", "group", "metadata")]

    def digest(at: int) -> str:
        *record, metadata = (field[at] for field in fields)
        record += [index.rows.item(at), {k: v for k, v in metadata.items() if k in wanted}]
        values = values_digest(StoredEpisode(view.catalog, index, at), packets=True)
        described = orjson.dumps([record, values], option=orjson.OPT_SORT_KEYS)
        return hashlib.sha256(described).hexdigest()[:_DIGITS]

    with contextlib.closing(Pool(computing_threads())) as pool:
        for start in range(0, len(index), 256):
            yield from pool.map(digest, range(len(index))[start : start + 256])


def _opening(view: IndexView, home: Folder) -> JsonObject:
    sources = [(source.folder.identity, source.name) for source in view.catalog.sources]
    opening = _described(view.catalog, sources.index)
    ways: dict[int, JsonObject] = {}
    for top in opening.get("members", ()):
        for at in (at for leaf in leaves(top) for at in leaf["sources"]):
            if ways.setdefault(at, top) != top:
                raise UsageError(
                    f"This view has {view.catalog.sources[at]} twice, with other layers or "
                    f"columns, and so cannot be saved as one. Save each part by itself."
                )
    return dict(as_json("The view", opening))


def _described(catalog: Catalog, number_of: Callable[[Any], int]) -> JsonObject:
    """All but the choice of episodes and rows. Folders are named by their place in the list."""
    options = catalog.options
    found: JsonObject = {"columns": options.only, "mixed_fps": options.mixed_fps}
    found |= options.changes._asdict() if options.changes else {}
    if isinstance(catalog, DerivedCatalog):
        members = [_described(member.catalog, number_of) for member in catalog.members]
        if catalog.cutter is not None:
            return members[0]
        found["members"] = [each for at, each in enumerate(members) if each not in members[:at]]
    else:
        found["sources"] = [number_of((s.folder.identity, s.name)) for s in catalog.sources]
        found["layers"] = options.layers
        found["source_options"] = getattr(catalog.sources[0], "options", None)
    return {key: value for key, value in found.items() if value}
