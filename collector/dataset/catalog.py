"""Catalog: keeps the index of some sources up to date. The views of a dataset share one."""

import contextlib
import gc
import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from collector import _fork
from collector.dataset import marker
from collector.dataset.column_changes import ChangedShards, ColumnChanges
from collector.dataset.index import Index
from collector.dataset.indexing import Indexed, reindex
from collector.dataset.listing import Scan, ShardSource, concurrently
from collector.dataset.resident import ResidentColumns
from collector.errors import CollectorWarning, CorruptShardError, SchemaError, StorageError
from collector.formats.shard import Shard
from collector.schema.columns import Column, merge_columns
from collector.storage.cache import BlockCache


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


class Catalog:
    """A refresh swaps the new index in with one assignment, so one that fails changes nothing."""

    def __init__(self, sources: Sequence[ShardSource], options: CatalogOptions) -> None:
        self.sources, self.options = sources, options
        self.where = ", ".join(map(str, sources))
        self.cache = BlockCache(options.cache_bytes)
        self.resident = ResidentColumns(self.cache, self.where)
        #: What is being passed over, by file or episode id, each warned of once.
        self.skipped: dict[str, str] = {}
        self._indexed = Indexed()
        self._known: list[dict[str, Shard]] = [{} for _ in sources]
        self._changed = options.changes and ChangedShards(options.changes)
        self._discarded: set[str] = set()
        self._failing: set[str] = set()
        self._opened = options.unfinished_ok
        self._after_fork()
        _fork.watch(self)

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
            listed = None if names is None else names[number]
            found = self.sources[number].scan(self._known[number], listed)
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
            if self.options.changes and self._changed and (stored := self._changed.stored_names()):
                self.options.changes.check(self.where, stored)
            self._known = [found.shards | found.replaced for found in scans]
            pruned = frozenset(hash(key) for found in scans for key in found.pruned)
            self._show([shard for found in scans for shard in found.shards.values()], pruned)
            self._opened = True

    def shard_names(self) -> list[list[str]]:
        """For each source, the shards in use."""
        used = set(self.index.stored.shards)
        return [[name for name, shard in known.items() if shard in used] for known in self._known]

    def discard(self, error: CorruptShardError) -> bool:
        """Leave out the shard that a read found damaged. False if that is not allowed."""
        if not self.options.skip or error.path is None:
            return False
        with self.lock:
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
        for name, failure in found.failures.items():
            if not self.options.skip or (isinstance(failure, StorageError) and not failure.errno):
                raise failure
            self._warn(source.folder.where(name), f"Skipping a shard: {failure}")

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
        before = self._indexed
        if pruned == before.pruned and set(shards) == set(before.index.stored.shards):
            return
        columns = self._merge_columns(shards) or before.index.columns
        self._indexed = reindex(before, shards, columns, pruned, self._warn)
        self.cache.demand = self.index.stored.rows * sum(c.row_bytes for c in columns.values())

    def _merge_columns(self, shards: Sequence[Shard]) -> Mapping[str, Column]:
        only = self.options.only
        distinct = {id(shard.columns): shard for shard in reversed(shards)}
        members = [(s.where, s.columns) for s in sorted(distinct.values(), key=lambda s: s.name)]
        columns = merge_columns(members, only)
        if only is None or not shards:
            return columns
        for name in only:
            if name not in columns:
                present = dict.fromkeys(column.name for _, own in members for column in own)
                raise unknown_column(self.where, name, present)
        return {name: columns[name] for name in only}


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
