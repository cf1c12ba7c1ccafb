"""Catalog: keeps the index of some sources up to date. The views of a dataset share one."""

import contextlib
import gc
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from collector import _fork
from collector._types import JsonObject
from collector.dataset import marker
from collector.dataset.additions import card
from collector.dataset.additions.files import ADDED, LAYERS, layer_folder, layer_names
from collector.dataset.additions.overlay import (
    Home,
    LayerSource,
    all_tags,
    holders_of,
    overlaid,
    positions_in,
)
from collector.dataset.column_changes import ChangedShards, ColumnChanges, renamed
from collector.dataset.index import NO_ADDITIONS, Additions, Index, Layer
from collector.dataset.indexing import Indexed, reindex
from collector.dataset.listing import Scan, ShardSource, concurrently
from collector.dataset.resident import ResidentColumns
from collector.errors import (
    CollectorWarning,
    CorruptShardError,
    NotFoundError,
    SchemaError,
    StorageError,
)
from collector.formats.shard import Shard
from collector.schema.columns import HAS_OBSERVATION, Column, merge_columns, with_flag
from collector.storage.cache import BlockCache
from collector.storage.folder import Folder

#: In `shard_names`, stands for all shards of another library's dataset, which do not open alone.
_WHOLE = "/"


class CatalogOptions(NamedTuple):
    """What `Dataset` was told, checked."""

    only: tuple[str, ...] | None = None
    cache_bytes: int = 0
    #: Whether a damaged shard is passed over with a warning.
    skip: bool = False
    #: Whether the output of a conversion that has not finished opens without a word.
    unfinished_ok: bool = False
    #: Whether what is passed over is only listed in `skipped`, with no warning.
    quiet: bool = False
    changes: ColumnChanges | None = None
    layers: tuple[str, ...] = ()
    #: Where the additions are, if not beside the shards.
    sidecar: Folder | None = None
    #: Whether tags and the card are passed over.
    bare: bool = False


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
        self.resident = ResidentColumns(self.cache, self.where)
        self.homes = [] if options.bare else [Home(source, options.sidecar) for source in sources]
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
        folders = {home.folder.identity: layer_folder(home.folder, name) for home in self.homes}
        options = CatalogOptions(skip=self.options.skip, quiet=self.options.quiet, bare=True)
        return Catalog(list(map(LayerSource, folders.values())), options, self)

    def _after_fork(self) -> None:
        self.lock = threading.RLock()

    @property
    def index(self) -> Index:
        return self._indexed.index

    def refresh(self, names: Sequence[Sequence[str]] | None = None) -> None:
        """Open the shards that are new, and forget those that have gone.

        With `names` from `shard_names`, open exactly those shards, unless one of them has gone.
        """

        def scan(number: int) -> Scan:
            own = None if names is None or _WHOLE in names[number] else names[number]
            listed = None if own is None else [name for name in own if name not in ADDED]
            found = self.sources[number].scan(self._known[number], listed)
            if own is not None:
                found = found._replace(names=found.names | ADDED.intersection(own))
            if not self._changed:
                return found
            return found._replace(shards={n: self._changed.of(s) for n, s in found.shards.items()})

        with self.lock, _without_garbage_collection():
            # Each folder is opened on threads of its own; single shards need them here.
            singles = [source.folder for source in self.sources if source.name]
            scans = concurrently(singles, scan, range(len(self.sources)))
            for source, found in zip(self.sources, scans, strict=True):
                self._report(source, found, first=not self._opened and names is None)
            self._forget_mended(scans)
            for home, found in zip(self.homes, scans, strict=False):
                home.refresh(found, self._report_addition)
            for layer in self._layers.values():
                layer.refresh()
            if self.options.changes and self._changed and (stored := self._changed.stored_names()):
                self.options.changes.check(self.where, stored)
            self._known = [found.shards | found.replaced for found in scans]
            pruned = frozenset(hash(key) for found in scans for key in found.pruned)
            self._show([shard for found in scans for shard in found.shards.values()], pruned)
            self._opened = True

    def shard_names(self) -> list[list[str]]:
        """For each source, the shards in use and the additions beside them."""
        used = set(self.index.stored.shards)
        names = [[name for name, shard in known.items() if shard in used] for known in self._known]
        for listed, home in zip(names, self.homes, strict=False):
            listed += ADDED & home.names
        foreign = {number for number, home in enumerate(self.homes) if home.foreign}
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
            self._show(self.index.stored.shards, self._indexed.pruned)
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
        if found.card is not None and (first or found.warning is None):
            self._warn(source.folder.path, found.warning)
        for name, failure in found.failures.items():
            if not self.options.skip or (isinstance(failure, StorageError) and not failure.errno):
                raise failure
            self._warn(source.folder.where(name), f"Skipping a shard: {failure}")

    def _report_addition(self, where: str, error: CorruptShardError | None) -> None:
        if error is not None and not self.options.skip:
            raise error
        self._warn(where, None if error is None else f"Skipping a file: {error}")

    def _forget_mended(self, scans: Sequence[Scan]) -> None:
        pairs = list(zip(self.sources, scans, strict=True))
        failing = {s.folder.where(name) for s, found in pairs for name in found.failures}
        failing |= {s.folder.path for s, found in pairs if marker.MARKER in found.names}
        for key in self._failing - failing:
            self.skipped.pop(key, None)
        self._failing = failing

    def _show(self, shards: Sequence[Shard], pruned: frozenset[int]) -> None:
        if self._discarded:
            shards = [shard for shard in shards if shard.where not in self._discarded]
        before = indexed = self._indexed
        if pruned != before.pruned or set(shards) != set(before.index.stored.shards):
            self._stored_columns = self._merge_columns(shards) or self._stored_columns
            indexed = reindex(before, shards, self._stored_columns, pruned, self._warn)
        elif not self._additions_changed():
            return
        index = indexed.index
        if (additions := self._additions(indexed)) is not NO_ADDITIONS or indexed is before:
            index = overlaid(index, before.index, additions, self._stored_columns)
        if self.options.only is not None and shards:
            index = replace(index, columns=self._chosen(index.columns, shards))
        self._indexed = replace(indexed, index=index)
        if not self._is_layer:
            self.cache.demand = index.stored.rows * sum(c.row_bytes for c in index.columns.values())

    def _merge_columns(self, shards: Sequence[Shard]) -> Mapping[str, Column]:
        distinct = {id(shard.columns): shard for shard in reversed(shards)}
        members = [(s.where, s.columns) for s in sorted(distinct.values(), key=lambda s: s.name)]
        only = self.options.only
        return merge_columns(members, None if only is None else (*only, HAS_OBSERVATION))

    def _chosen(self, columns: Mapping[str, Column], shards: Sequence[Shard]) -> dict[str, Column]:
        for name in self.options.only or ():
            if name not in columns:
                present = [column.name for shard in shards for column in shard.columns]
                raise unknown_column(self.where, name, dict.fromkeys([*present, *columns]))
        return {name: columns[name] for name in with_flag(self.options.only or (), columns)}

    def _card(self) -> JsonObject:
        merged, changes = card.common([home.card for home in self.homes]), self.options.changes
        if changes is None:
            return merged
        return card.with_names(merged, lambda name: renamed(name, changes.rename), changes.widen)

    def _additions_changed(self) -> bool:
        old, tags = self.index.additions, all_tags(self.homes)
        return (
            (tags is not old.tags and tags != old.tags)
            or self._card() != old.card
            or [own.index for own in self._layers.values()] != [own.index for own in old.layers]
        )

    def _additions(self, indexed: Indexed) -> Additions:
        index, tags, own_card = indexed.index, all_tags(self.homes), self._card()
        if not (tags or own_card or self._layers or self.index.additions.tags):
            return NO_ADDITIONS
        layers = [
            Layer(
                name, own.index, positions_in(own.index, index, indexed.next_number), own.resident
            )
            for name, own in self._layers.items()
        ]
        for layer in layers:
            self._report_lacking(layer, index)
        holders = holders_of(layers)
        return Additions(tags, own_card, layers, holders, holders.get("reward"))

    def _report_lacking(self, layer: Layer, index: Index) -> None:
        if len(index) and not layer.index.stored.shards and not self._opened:
            present = {name for home in self.homes for name in layer_names(home.folder)}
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


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Opening makes millions of objects and no cycles; collecting would double its time."""
    enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if enabled:
            gc.enable()
