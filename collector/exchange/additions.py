"""Carrying the tags, layers, views and frozen lists of a conversion's sources to its target."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from collector.curate.freeze import (
    Digests,
    as_frozen,
    read_frozen,
    record_digest,
    write_frozen,
)
from collector.curate.layer_tasks import layer_catalog, layer_index, unlike
from collector.curate.layers import stored_layers
from collector.dataset.closeness import about_the_same
from collector.dataset.derived import DerivedCatalog
from collector.dataset.index_view import StoredEpisode
from collector.dataset.saved import leaves, read_view, view_names
from collector.exchange.destination import stored_index
from collector.exchange.native import Native
from collector.exchange.selection import Selection
from collector.formats.containers.arrays import left_out
from collector.index.additions.files import (
    FROZEN,
    LAYERS,
    VIEWS,
    layer_folder,
    read_object,
    write_object,
)
from collector.index.additions.makers import differ, makers_of, mixed
from collector.index.additions.matching import matched
from collector.index.additions.overlay import places_in
from collector.index.additions.tag_files import TagFiles, merged_changes, redirected
from collector.index.catalog import Catalog
from collector.index.column_changes import renamed
from collector.index.index import Index
from collector.index.recoding import Recoding
from collector.read.read import Run, read
from collector.read.shard_reads import stored_rows
from collector.schema.columns import FLAGS, Column
from collector.schema.records import sum_rewards
from collector.sources.source import Source
from collector.storage.cache import stream_cache
from collector.storage.folder import Folder
from collector.write.chunk import Chunk
from collector.write.publisher import Publisher
from collector.write.rewriting import codec_of


class _Layer(NamedTuple):
    name: str
    folder: Folder
    #: As they are stored, by their names in the target.
    columns: Mapping[str, Column]


class Additions:
    """Made before any episode is copied, so that layers which do not go together stop nothing."""

    def __init__(self, sources: Sequence[Source], selection: Selection) -> None:
        self._selection = selection
        self._natives = {
            n: source for n, source in enumerate(sources) if isinstance(source, Native)
        }
        self._of_clips: dict[str, None] = {}
        #: By the number of a source, the layers that it has and was not opened with.
        self._layers = {n: list(self._layers_of(native)) for n, native in self._natives.items()}

    def _layers_of(self, source: Native) -> Iterator[_Layer]:
        is_clipped = source.view.index.additions.clipped is not None
        for catalog, renames in _roots(source.view.catalog):
            for home in catalog.homes.all():
                for name in stored_layers(home.folder) if LAYERS in home.names else ():
                    if name in catalog.options.layers:
                        continue
                    if is_clipped:
                        self._of_clips[name] = None
                    else:
                        folder = layer_folder(home.folder, name)
                        yield _layer(name, folder, *renames, self._selection.rename)

    def column_names(self, number: int) -> list[str]:
        return [name for layer in self._layers.get(number, ()) for name in layer.columns]

    def check(self, target: Folder) -> None:
        """Raise if one layer of the target would get the results of two functions."""
        layers = {
            layer.folder.identity: layer for listed in self._layers.values() for layer in listed
        }
        for name in dict.fromkeys(layer.name for layer in layers.values()):
            held = _layer(name, layer_folder(target, name))
            same = [
                layer for layer in (held, *layers.values()) if layer.name == name and layer.columns
            ]
            for one, other in itertools.combinations(same, 2):
                if how := _difference(one, other):
                    raise mixed(name, one.folder, other.folder, how)

    def notes(self, *, exported: bool) -> list[str]:
        names = list(
            dict.fromkeys(layer.name for listed in self._layers.values() for layer in listed)
        )
        of_clips = left_out(
            list(self._of_clips), "layers of clips; --layer makes one's columns plain"
        )
        if not exported:
            return [f"Layers are carried as layers: {', '.join(names)}."] * bool(names) + of_clips
        frozen = ["the frozen list"] * any(map(_frozen_home, self._natives.values()))
        lost = left_out(names, "layers; --layer makes one's columns part of the export")
        return lost + of_clips + left_out(frozen, "an export has no place for it")

    def carry(
        self, target: Folder, former: Mapping[str, str], recodings: Sequence[Mapping[str, Recoding]]
    ) -> list[str]:
        """Running it again adds nothing twice. `former` has the target's ids where they differ."""
        return self._carry_rest(target, former, recodings) + self._carry_views(target, recodings)

    def _carry_views(
        self, target: Folder, recodings: Sequence[Mapping[str, Recoding]]
    ) -> list[str]:
        """A view goes along if it gives the same there as here."""
        carried, lost = list[str](), list[str]()
        for number, source in self._natives.items():
            changes = self._selection.changes_values or source.changes_values or recodings[number]
            for home in source.view.catalog.homes.all():
                for name in view_names(home.folder) if VIEWS in home.names else ():
                    is_copied = not changes and _copy_view(home.folder, name, target)
                    (carried if is_copied else lost).append(f"the view {name}")
        why = "the copy lacks some of its episodes or values, or has another view of that name"
        return [f"Carried: {', '.join(carried)}."] * bool(carried) + left_out(lost, why)

    def _carry_rest(
        self, target: Folder, former: Mapping[str, str], recodings: Sequence[Mapping[str, Recoding]]
    ) -> list[str]:
        catalogs = [root for each in self._natives.values() for root in each.view.catalog.roots()]
        changes = merged_changes(
            matched(catalog.homes, catalog.index).changes
            for catalog in catalogs
            if any(home.tag_files.changes for home in catalog.homes.all())
        )
        frozen = any(map(_frozen_home, self._natives.values()))
        if not (changes or frozen or any(self._layers.values())):
            return []
        stored = stored_index(target)
        if changes:
            changes = redirected(changes, {new: [old] for new, old in former.items()})
            TagFiles(target).copy_changes(changes, set(stored.ids.tolist()))
        #: For each source, its episodes that the target has, and the target's copies of them.
        pairs = {}
        for number, source in self._natives.items():
            index = source.view.catalog.index
            found = stored.find(former.get(key, key) for key in index.ids.tolist())
            pairs[number] = index.subset(found >= 0), stored.subset(found[found >= 0])
            for layer in self._layers[number]:
                _copy_layer(
                    layer, *pairs[number], layer_folder(target, layer.name), recodings[number]
                )
        return self._carry_frozen(target, pairs, recodings) if frozen else []

    def _carry_frozen(
        self,
        target: Folder,
        pairs: Mapping[int, tuple[Index, Index]],
        recodings: Sequence[Mapping[str, Recoding]],
    ) -> list[str]:
        entries: dict[str, Digests] = {}
        for number, source in self._natives.items():
            if (home := _frozen_home(source)) is None:
                continue
            if self._selection.changes_values or source.changes_values or recodings[number]:
                why = "the values were changed; `collector freeze` makes one for the copy"
                return left_out(["the frozen list"], why)
            whole = not (self._selection.filters or source.is_filtered)
            entries |= _frozen_copies(home, *pairs[number], whole)
        if not target.is_file(FROZEN):
            return [f"The copy is frozen, with the fingerprint {write_frozen(target, entries)}."]
        if read_frozen(target)[1] == entries:
            return []
        return left_out(
            ["the frozen list"], "the target keeps its own; `collector freeze` renews it"
        )


def _roots(catalog: Catalog) -> Iterator[tuple[Catalog, list[Mapping[str, str]]]]:
    """The catalogs of folders, each with the renamings that lie between it and this one."""
    own = [catalog.options.changes.rename] if catalog.options.changes else []
    if not isinstance(catalog, DerivedCatalog):
        yield catalog, own
        return
    found = (root for member in catalog.members for root in _roots(member.catalog))
    yield from {root: (root, renames + own) for root, renames in found}.values()


def _copy_view(home: Folder, name: str, target: Folder) -> bool:
    saved, file = read_view(home, name), f"{name}.json"
    if "members" in saved.opening and len(list(leaves(saved.opening))) > 1:
        return False
    if not saved.present(stored_index(target))[1].all():
        return False
    if target.child(VIEWS).is_file(file):
        return read_view(target, name).fingerprint == saved.fingerprint
    described = read_object(home.child(VIEWS), file)
    for leaf in leaves(described["opening"]):  # The copy is one folder of our own shards.
        leaf["sources"], leaf["source_options"] = [0], {}
    write_object(target.child(VIEWS), file, described)
    return True


def _layer(name: str, folder: Folder, *renames: Mapping[str, str]) -> _Layer:
    columns = {n: column for n, column in layer_index(folder).columns.items() if n not in FLAGS}
    for rename in renames:
        columns = {renamed(n, rename): column for n, column in columns.items()}
    return _Layer(name, folder, columns)


def _difference(one: _Layer, other: _Layer) -> str | None:
    """An episode that both have says more than their functions' code does."""
    if problem := unlike(one.columns, other.columns):
        return f"their columns differ. {problem[:-1]}"
    catalogs = layer_catalog(one.folder), layer_catalog(other.folder)
    finished = [catalog.index.subset(catalog.index.table.finished) for catalog in catalogs]
    shared = finished[0].ids[finished[1].find(finished[0].ids.tolist()) >= 0]
    if not len(shared):
        made = differ(*(makers_of(catalog.index.stored.shards) for catalog in catalogs))
        return "were made by different functions" if made else None
    ours, theirs = (StoredEpisode.find(catalog, shared[0]) for catalog in catalogs)
    if ours is None or theirs is None or ours.part.revision == theirs.part.revision:
        return None
    for name, column in one.columns.items():
        for start, rows in theirs.pieces([other.columns[name]], 0, min(ours.rows, theirs.rows)):
            if not about_the_same(ours, column, start, *rows.values()):
                return f"have other values of {name!r} for episode {shared[0]}"
    return None


def _frozen_home(source: Native) -> Folder | None:
    homes = source.view.catalog.homes.all()
    return next((home.folder for home in reversed(homes) if FROZEN in home.names), None)


def _frozen_copies(home: Folder, index: Index, copies: Index, whole: bool) -> dict[str, Digests]:
    """A whole copy also lists what its source has lost, so that `verify` tells of it there too."""
    frozen, entries = read_frozen(home)[1], dict[str, Digests]()
    for (key, entry), at in zip(frozen.items(), index.find(frozen).tolist(), strict=True):
        if at < 0:
            entries |= {key: entry} if whole else {}
            continue
        part, copy = index.part(at), copies.part(at)
        if record_digest(as_frozen(part, key)) == entry.record:
            moved = part._replace(created=copy.created, group=copy.group)
            entry = entry._replace(record=record_digest(moved))
        entries[copy.id] = entry
    return entries


def _copy_layer(
    source: _Layer,
    episodes: Index,
    copies: Index,
    folder: Folder,
    recodings: Mapping[str, Recoding],
) -> None:
    layer = layer_index(source.folder)
    places = places_in(layer, episodes)
    wanted = np.flatnonzero((places >= 0) & (places_in(layer_index(folder), copies) < 0)).tolist()
    if not wanted:
        return
    first = layer.shard(0)
    compression = {codec: name for name, codec in first.format.codecs.items()}.get(
        codec_of(first), "none"
    )
    publisher = Publisher(folder, first.format.name, compression=compression, flush_seconds=30)
    columns = publisher.admit([column.renamed(name) for name, column in source.columns.items()])
    with contextlib.closing(publisher), stream_cache() as cache:
        for at in wanted:
            position, copy = places.item(at), copies.stored_part(at)
            head = layer.stored_part(position)
            head = head._replace(id=copy.id, created=copy.created, group=copy.group)
            for start, rows, shard, row in layer.shard_runs(position):
                arrays = {
                    name: stored_rows(shard, column, row, row + rows, cache)
                    for name, column in source.columns.items()
                }
                for name in recodings.keys() & arrays.keys():
                    ends = layer.ends(position, np.arange(start, start + rows))
                    real = source.columns[name].meaning.is_real(*ends)
                    arrays[name] = recodings[name].apply(np.asarray(arrays[name]), real)
                part = head._replace(start=start, rows=rows)
                if part.stop < head.stop:
                    total = _total_so_far(layer, position, part.stop)
                    part = part._replace(
                        last=False, terminated=False, truncated=False, total_reward=total
                    )
                publisher.submit(Chunk(columns, arrays, [part]))


def _total_so_far(layer: Index, position: int, rows: int) -> float:
    if "reward" not in layer.columns:
        return 0.0
    return sum_rewards(read(layer, Run(position, 0, rows), [layer.columns["reward"]])["reward"])
