"""Catalog: keeps the index of some sources up to date. The views of a dataset share one."""

import threading
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from collector import _fork
from collector._garbage import without_garbage_collection
from collector._types import JsonObject
from collector.errors import (
    CollectorWarning,
    CorruptShardError,
    NotFoundError,
    SchemaError,
    StorageError,
    UsageError,
)
from collector.formats.scan import Scan
from collector.formats.shard import Shard
from collector.index import marker
from collector.index.additions import card
from collector.index.additions.agreement import Agreement, agree, check_rates
from collector.index.additions.files import ADDED, LAYERS, ROSTERS, layer_folder, layer_names
from collector.index.additions.homes import Home, Homes
from collector.index.additions.makers import check_makers
from collector.index.additions.matching import doubt, matched
from collector.index.additions.overlay import LayerSource, holders_of, overlaid, positions_in
from collector.index.additions.tag_files import Tags, tags_of
from collector.index.column_changes import ChangedShards, ColumnChanges, renamed
from collector.index.copies import copies_among
from collector.index.index import NO_ADDITIONS, Additions, Index, Layer
from collector.index.indexing import Indexed, reindex
from collector.index.listing import ShardSource
from collector.index.recoding import Recoded
from collector.schema.columns import (
    HAS_OBSERVATION,
    TASK,
    TASK_COLUMN,
    Column,
    merge_columns,
    with_flag,
)
from collector.schema.environment import Environment
from collector.storage.cache import BlockCache
from collector.storage.folder import Folder
from collector.storage.pool import concurrently

#: In `shard_names`, stands for all shards of another library's dataset, which do not open alone.
_WHOLE = "/"


class CatalogOptions(NamedTuple):
    """The arguments of `Dataset`, once they are checked."""

    only: tuple[str, ...] | None = None
    cache_bytes: int = 0
    #: Whether a damaged shard is passed over with a warning.
    skip: bool = False
    #: Whether the output of a conversion that has not finished opens without an error.
    unfinished_ok: bool = False
    #: Whether what is passed over is only listed in `skipped`, with no warning.
    quiet: bool = False
    changes: ColumnChanges | None = None
    layers: tuple[str, ...] = ()
    #: A folder with additions, beside those in the sources' own folders.
    sidecar: Folder | None = None
    #: Whether tags and the card are passed over.
    bare: bool = False
    #: Whether the sources may differ in their rates.
    mixed_fps: bool = False


class Catalog:
    """A refresh swaps the new index in with one assignment, so one that fails changes nothing."""

    def __init__(
        self,
        sources: Sequence[ShardSource],
        options: CatalogOptions,
        parent: "Catalog | None" = None,
    ) -> None:
        """The catalog of a layer has that of its dataset as `parent`, and shares its cache."""
        self.sources, self.options = sources, options
        self.where = ", ".join(map(str, sources))
        self.cache: BlockCache = parent.cache if parent else BlockCache(options.cache_bytes)
        self.homes = Homes(() if options.bare else sources, options.sidecar)
        #: How often additions were made through a view. The other views update when it grows.
        self.amendments = 0
        #: The `_state_of_additions` that the index was made with, and the tags that it has.
        self._added: list[object] = []
        self._tags: Mapping[str, JsonObject] = {}
        self._is_layer = parent is not None
        #: What is being passed over, by file or episode id, each warned of once.
        self.skipped: dict[str, str] = parent.skipped if parent else {}
        self._indexed = Indexed()
        self._known: list[dict[str, Shard]] = [{} for _ in sources]
        self._changed: ChangedShards | None = (
            parent._changed if parent else options.changes and ChangedShards(options.changes)
        )
        self._stored_columns: Mapping[str, Column] = {}
        self._layers = {name: self._layer_catalog(name) for name in options.layers}
        self._discarded: set[str] = set()
        self._failing: set[str] = set()
        self._opened = options.unfinished_ok
        self._after_fork()
        _fork.watch(self)

    def _layer_catalog(self, name: str) -> "Catalog":
        folders = [layer_folder(home.folder, name) for home in self.homes.all()]
        options = CatalogOptions(skip=self.options.skip, quiet=self.options.quiet, bare=True)
        return Catalog(list(map(LayerSource, folders)), options, self)

    def _after_fork(self) -> None:
        self.lock = threading.RLock()

    @property
    def index(self) -> Index:
        return self._indexed.index

    @property
    def is_root(self) -> bool:
        """Whether it opens folders, and is not made of other datasets."""
        return self.roots() == [self]

    def roots(self) -> list["Catalog"]:
        """The catalogs of folders that this one is made of."""
        return [self]

    def home(self) -> Home:
        """Where additions go."""
        homes = self.homes
        if homes.sidecar is not None:
            return homes.sidecar
        if homes.foreign or self.sources[0].name or len(self.sources) > 1:
            foreign = "another library's dataset, which is never changed"
            raise UsageError(
                f"{self.where} is {foreign if homes.foreign else 'not one folder'}. Name a folder "
                f"for what is added with sidecar= (--sidecar), and give the same when you open it."
            )
        return homes.all()[0]

    def environment(self, stored: Environment | None) -> Environment | None:
        """With spaces that describe the columns as they are shown."""
        changes = self.options.changes
        return changes.environment(stored) if changes else stored

    def refresh(self, names: Sequence[Sequence[str]] | None = None) -> None:
        """Open the shards that are new, and forget those that have gone.

        With `names` from `shard_names`, open exactly those shards, unless one of them has gone.
        """

        def scan(number: int) -> Scan:
            given = None if names is None or _WHOLE in names[number] else names[number]
            listed = None if given is None else [name for name in given if name not in ADDED]
            found = self.sources[number].scan(self._known[number], listed)
            if given is not None:
                found = found._replace(names=found.names | ADDED.intersection(given))
            if not self._changed:
                return found
            return found._replace(shards={n: self._changed.of(s) for n, s in found.shards.items()})

        with self.lock, without_garbage_collection():
            # Each folder is opened on threads of its own; single shards need them here.
            singles = [source.folder for source in self.sources if source.name]
            scans = concurrently(singles, scan, range(len(self.sources)))
            for source, found in zip(self.sources, scans, strict=True):
                self._report(source, found, first=not self._opened and names is None)
                for memo in found.memos:
                    memo.count_in(self.cache)
            self._forget_repaired(scans)
            self.homes.refresh(() if self.options.bare else scans, self._report_addition)
            for layer in self._layers.values():
                layer.refresh()
            if self.options.changes and self._changed and (stored := self._changed.stored_names()):
                self.options.changes.check(self.where, stored)
            self._known = [found.shards | found.replaced for found in scans]
            pruned = frozenset(key for found in scans for key in found.pruned)
            pruned |= copies_among([shards for found in scans for shards in found.by_dataset()])
            if not self._opened:
                self._check_sources()
            self._show([shard for found in scans for shard in found.shards.values()], pruned)
            self._opened = True

    def read_additions(self, home: Home) -> None:
        """Read what was just added to one folder, and look for no new shard."""
        with self.lock:
            home.refresh(set(home.folder.names_if_any()), self._report_addition)
            for layer in self._layers.values():
                layer.refresh()
            self._show(self._indexed.index.stored.shards, self._indexed.pruned)
            self.amendments += 1

    def rates(self) -> list[tuple[str, set[float | None]]]:
        """For each folder, the rate on its card, or else those that recorders noted."""
        found: dict[str, set[float | None]] = {}
        for number, source in enumerate(self.sources):
            rates = found.setdefault(source.folder.path, set())
            if stated := self.homes.card_of(number).get("fps"):
                rates.add(stated)
                continue
            shards = self._known[number].values()
            environments = {e for shard in shards for e in shard.parts.field("environment") if e}
            rates.update(environment.noted.get("fps") for environment in environments)
        return list(found.items())

    def _check_sources(self) -> None:
        if not (self.options.mixed_fps or self.options.bare) and len(self.sources) > 1:
            check_rates(self.rates(), "To mix them anyway, open them with Dataset(mixed_fps=True).")
        for name, layer in self._layers.items():
            held = [
                (s.folder, k.values()) for s, k in zip(layer.sources, layer._known, strict=True)
            ]
            check_makers(name, held if len(held) > 1 else ())

    def shard_names(self) -> list[list[str]]:
        """For each source, the shards in use and the additions beside them."""
        used = set(self.index.stored.shards)
        names = [[name for name, shard in known.items() if shard in used] for known in self._known]
        for number, listed in enumerate(() if self.options.bare else names):
            listed += ADDED.intersection(self.homes.of_source(number).names)
        foreign = self.homes.foreign
        return [[_WHOLE] if number in foreign else listed for number, listed in enumerate(names)]

    def discard(self, error: CorruptShardError) -> bool:
        """Leave out the shard that a read found damaged. False if that is not allowed."""
        if not self.options.skip or error.path is None:
            return False
        with self.lock:
            for layer in self._layers.values():
                layer.discard(error)
            self._discarded.add(error.path)
            self._warn(error.path, f"Skipping a shard: {error}")
            self._show(self._indexed.index.stored.shards, self._indexed.pruned)
        return True

    def _warn(self, key: str, message: str | None) -> None:
        if message is None:
            self.skipped.pop(key, None)
        elif key not in self.skipped:
            self.skipped[key] = message
            if not self.options.quiet:
                warnings.warn(message, CollectorWarning, stacklevel=4)

    def _report(self, source: ShardSource, found: Scan, first: bool) -> None:
        unfinished = first and marker.MARKER in found.names
        if unfinished and (job := marker.read_marker(source.folder)) is not None:
            if not self.options.skip and not job.get("append"):
                raise marker.unfinished(source.folder)
            self._warn(source.folder.path, str(marker.unfinished(source.folder)))
        if first or found.warning is None:
            self._warn(source.folder.where(""), found.warning)
        for name, failure in found.failures.items():
            if not self.options.skip or (isinstance(failure, StorageError) and not failure.errno):
                raise failure
            self._warn(source.folder.where(name), f"Skipping a shard: {failure}")

    def _report_addition(self, where: str, error: CorruptShardError | None) -> None:
        if error is not None and not self.options.skip:
            raise error
        self._warn(where, None if error is None else f"Skipping a file: {error}")

    def _forget_repaired(self, scans: Sequence[Scan]) -> None:
        pairs = list(zip(self.sources, scans, strict=True))
        failing = {s.folder.where(name) for s, found in pairs for name in found.failures}
        failing |= {s.folder.path for s, found in pairs if marker.MARKER in found.names}
        for key in self._failing - failing:
            self.skipped.pop(key, None)
        self._failing = failing

    def _show(self, shards: Sequence[Shard], pruned: frozenset[str]) -> None:
        if self._discarded:
            shards = [shard for shard in shards if shard.where not in self._discarded]
        before = indexed = self._indexed
        if pruned != before.pruned or set(shards) != set(before.index.stored.shards):
            self._stored_columns = self._merge_columns(shards) or self._stored_columns
            indexed = reindex(before, shards, self._stored_columns, pruned, self._warn)
        elif self._added == self._state_of_additions():
            return
        index = indexed.index
        added = self._state_of_additions()
        if (additions := self._additions(indexed, added)) is not NO_ADDITIONS or indexed is before:
            index = overlaid(index, before.index, additions, self._stored_columns)
        if self.options.only is not None and shards:
            index = replace(index, columns=self._chosen(index.columns, shards))
        self._indexed, self._added, self._tags = (
            replace(indexed, index=index),
            added,
            additions.tags,
        )
        if not self._is_layer:
            self.cache.demand = index.stored.rows * sum(c.row_bytes for c in index.columns.values())

    def _merge_columns(self, shards: Sequence[Shard]) -> Mapping[str, Column]:
        distinct = {id(shard.columns): shard for shard in reversed(shards)}
        members = [(s.where, s.columns) for s in sorted(distinct.values(), key=lambda s: s.name)]
        only = self.options.only
        return merge_columns(members, None if only is None else (*only, HAS_OBSERVATION))

    def _chosen(self, columns: Mapping[str, Column], shards: Sequence[Shard]) -> dict[str, Column]:
        if TASK in (self.options.only or ()):  # It may come from the episodes' metadata.
            columns = {TASK: TASK_COLUMN, **columns}
        for name in self.options.only or ():
            if name not in columns:
                present = [column.name for shard in shards for column in shard.columns]
                raise unknown_column(self.where, name, dict.fromkeys([*present, *columns]))
        return {name: columns[name] for name in with_flag(self.options.only or (), columns)}

    def _state_of_additions(self) -> list[object]:
        return [self.homes.state(), [layer.index for layer in self._layers.values()]]

    def _additions(self, indexed: Indexed, state: list[object]) -> Additions:
        index, agreed = indexed.index, self._agreement()
        unchanged = state[:1] == self._added[:1] and not index.stored.lazy
        tags = self._tags if unchanged else self._matched_tags(index)
        recoded = [
            Recoded(columns, np.array([known.get(s.name) is s for s in index.stored.shards], bool))
            for columns, known in zip(agreed.recodings, self._known, strict=False)
            if columns
        ]
        if not (tags or agreed.card or recoded or self._layers or self._tags):
            return NO_ADDITIONS
        layers = [
            Layer(
                name,
                catalog.index,
                positions_in(catalog.index, index, indexed.next_number),
                catalog.where,
            )
            for name, catalog in self._layers.items()
        ]
        for layer in layers:
            self._report_lacking(layer, index)
        holders = holders_of(layers)
        return Additions(tags, agreed.card, layers, holders, holders.get("reward"), recoded)

    def _agreement(self) -> Agreement:
        members, changes = [], self.options.changes
        layered = {name for layer in self._layers.values() for name in layer.index.columns}
        for number, source in enumerate(() if self.options.bare else self.sources):
            stated = self.homes.card_of(number)
            if changes is not None:
                stated = card.with_names(
                    stated, lambda n: renamed(n, changes.rename), changes.widen
                )
            shards = self._known[number].values() if len(self.sources) > 1 else ()
            kinds = {id(shard.columns): shard.columns for shard in shards}.values()
            held = {column.name for columns in kinds for column in columns}
            members.append((str(source), stated, held & self._stored_columns.keys() | layered))
        return agree(members)

    def _matched_tags(self, index: Index) -> Tags:
        if not any(home.tag_files.changes for home in self.homes.all()):
            return {}
        found = matched(self.homes, index)
        if (sidecar := self.options.sidecar) is not None:
            problem = doubt(self.where, sidecar.path, found.doubtful) if found.doubtful else None
            if problem and not self.options.skip:
                raise UsageError(problem)
            lost = (
                f"The sidecar {sidecar.path} has tags for {len(found.lost):,} ids that no episode "
                f"of {self.where} has. Ids from before they followed the content hold only while "
                f"no episode is deleted: see CHANGELOG.md."
            )
            self._warn(sidecar.where(ROSTERS), problem or (lost if found.lost else None))
        return tags_of(found.changes)

    def _report_lacking(self, layer: Layer, index: Index) -> None:
        if len(index) and not layer.index.stored.shards and not self._opened:
            present = {name for home in self.homes.all() for name in layer_names(home.folder)}
            raise NotFoundError(
                f"{self.where} has no layer {layer.name!r}. It has: "
                f"{', '.join(sorted(present - {layer.name})) or 'none'}. add_layer makes one."
            )
        lacking = int((layer.positions.take(index.table.number) < 0).sum())
        message = (
            f"Leaving out {lacking:,} of {len(index):,} episodes of {self.where}: they lack "
            f"the layer {layer.name!r}. Run add_layer again to compute it for finished ones."
        )
        self._warn(f"{LAYERS}/{layer.name}", message if lacking else None)


def unknown_column(where: str, name: str, present: Iterable[str]) -> SchemaError:
    return SchemaError(f"{where} has no column {name!r}. Its columns are: {', '.join(present)}.")
