"""Which episodes a set of folders holds, and where. Views of a dataset share one catalog."""

import contextlib
import gc
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence

from collector import _fork
from collector.dataset import marker
from collector.dataset.entries import Entry, entries_of, gap_message, join
from collector.dataset.listing import Source, concurrently, scan, try_open_all
from collector.dataset.rows import RowSpace
from collector.errors import (
    CollectorWarning,
    CorruptShardError,
    SchemaError,
    StorageError,
)
from collector.formats.shard import Shard
from collector.schema.columns import Column, merge_columns
from collector.storage.cache import BlockCache


class Catalog:
    """`log` names the episodes that appeared or grew, in order, since `space` was last replaced.

    When a shard goes, everything is built again on a new `space`. A failed refresh changes nothing.
    """

    def __init__(
        self, sources: Sequence[Source], only: tuple[str, ...] | None, cache_bytes: int, skip: bool
    ) -> None:
        self.sources, self.only, self.skip = sources, only, skip
        self.cache = BlockCache(cache_bytes)
        self.space = RowSpace(self.cache)
        self.columns: dict[str, Column] = {}
        self.entries: dict[str, Entry] = {}
        self.log: list[str] = []
        #: What was passed over, by file or episode id, each warned of once.
        self.skipped: dict[str, str] = {}
        self._pieces: dict[str, list[Entry]] = {}
        self._known: list[dict[str, Shard]] = [{} for _ in sources]
        self._discarded: set[str | None] = set()
        self._pruned: frozenset[str] = frozenset()
        self._opened = False
        self._after_fork()
        _fork.watch(self)

    def _after_fork(self) -> None:
        self.lock = threading.RLock()

    def refresh(self) -> None:
        """Open the shards that are new, and forget those that have gone."""
        with self.lock, _without_garbage_collection():
            pairs = list(zip(self.sources, self._known, strict=True))
            # Each folder is opened on threads of its own; single shards need them here.
            singles = [source.folder for source in self.sources if source.name]
            scans = concurrently(singles, lambda pair: scan(*pair), pairs)
            for source, found in zip(self.sources, scans, strict=True):
                if marker.MARKER in found.names and not self._opened:
                    self._report_unfinished(source)
                for name, error in found.failures.items():
                    if not self.skip or (isinstance(error, StorageError) and not error.errno):
                        raise error
                    self.warn(source.folder.where(name), f"Skipping a shard: {error}")
            self._known = [found.shards | found.replaced for found in scans]
            shards = [shard for found in scans for shard in found.shards.values()]
            self._pruned = frozenset().union(*(found.pruned for found in scans))
            self._show(shards)
            self._opened = True

    def shard_names(self) -> list[list[str]]:
        """For each source, the shards in use."""
        used = self.space.bases
        return [[name for name, shard in known.items() if shard in used] for known in self._known]

    def restore(self, names: list[list[str]]) -> None:
        """Open exactly the shards that `shard_names` gave, or refresh if one has gone."""
        self._opened = True
        with self.lock, _without_garbage_collection():
            for source, known, listed in zip(self.sources, self._known, names, strict=True):
                opened = try_open_all(source.folder, listed)
                known.update((shard.name, shard) for shard in opened if isinstance(shard, Shard))
            if [len(known) for known in self._known] == [len(listed) for listed in names]:
                self._show([shard for known in self._known for shard in known.values()])
            else:
                self.refresh()

    def discard(self, error: CorruptShardError) -> bool:
        """Leave out the shard that a read found damaged. False if that is not allowed."""
        if not self.skip or error.path is None:
            return False
        with self.lock:
            self._discarded.add(error.path)
            self.warn(error.path, f"Skipping a shard: {error}")
            self._show(self.space.shards)
        return True

    def warn(self, key: str, message: str) -> None:
        if key not in self.skipped:
            self.skipped[key] = message
            warnings.warn(message, CollectorWarning, stacklevel=4)

    def _report_unfinished(self, source: Source) -> None:
        job = marker.read_marker(source.folder)
        if job is not None:
            error = marker.unfinished(source.folder)
            if not self.skip and not job.get("append"):
                raise error
            self.warn(source.folder.path, str(error))

    def _show(self, shards: Sequence[Shard]) -> None:
        if self._discarded:
            shards = [shard for shard in shards if shard.where not in self._discarded]
        new = [shard for shard in shards if shard not in self.space.bases]
        rebuild = len(shards) - len(new) != len(self.space.shards)
        rebuild |= any(key in self.entries for key in self._pruned)
        if not new and not rebuild:
            return
        columns = self._merge_columns(shards)
        try:
            changed, pieces = (
                self._join(shards, {}, {})
                if rebuild
                else self._join(new, self.entries, self._pieces)
            )
        except CorruptShardError as error:
            if not self.skip:
                raise
            self._discarded.add(error.path)
            self.warn(str(error.path), f"Skipping {error.path}: {error}")
            return self._show(shards)
        if rebuild:
            self.space, self.entries, self._pieces, self.log = RowSpace(self.cache), {}, {}, []
        self.space.extend(shards if rebuild else new)
        self.columns = columns or self.columns
        self.entries.update(changed)
        self._pieces.update(pieces)
        self.log += changed
        self.cache.demand = self.space.rows * sum(column.row_bytes for column in columns.values())

    def _merge_columns(self, shards: Sequence[Shard]) -> dict[str, Column]:
        distinct = {id(shard.columns): shard for shard in reversed(shards)}
        members = [(s.where, s.columns) for s in sorted(distinct.values(), key=lambda s: s.name)]
        columns = merge_columns(members, self.only)
        if self.only is None or not shards:
            return columns
        for name in self.only:
            if name not in columns:
                present = dict.fromkeys(column.name for _, own in members for column in own)
                raise unknown_column(", ".join(map(str, self.sources)), name, present)
        return {name: columns[name] for name in self.only}

    def _join(
        self, shards: Sequence[Shard], entries: dict[str, Entry], known: dict[str, list[Entry]]
    ) -> tuple[dict[str, Entry], dict[str, list[Entry]]]:
        """Return the episodes that `shards` add or extend, and the parts of those with several."""
        changed: dict[str, Entry] = {}
        pieces: dict[str, list[Entry]] = {}
        for shard in shards:
            for entry in entries_of(shard):
                key = entry.part.id
                if key in self._pruned:
                    continue
                if key in pieces:
                    pieces[key].append(entry)
                elif key in known:
                    pieces[key] = [*known[key], entry]
                elif (earlier := changed.get(key) or entries.get(key)) is not None:
                    pieces[key] = [earlier, entry]
                elif entry.part.start:
                    pieces[key] = [entry]
                else:
                    changed[key] = entry
        for key, listed in pieces.items():
            joined, gap = join(listed)
            if gap is not None:
                self.warn(key, gap_message(listed, gap))
            if joined is not None:
                changed[key] = joined
        return changed, pieces


def unknown_column(where: str, name: str, present: Iterable[str]) -> SchemaError:
    return SchemaError(f"{where} has no column {name!r}. Its columns are: {', '.join(present)}.")


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Opening makes millions of objects and no cycles; collecting would double its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
