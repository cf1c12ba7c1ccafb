"""Datasets over a writer that is still taking rows.

The episodes that are not yet wholly published are copied into shards that exist only in memory.
Each has the id that its files will have, so publishing changes nothing that a reader sees.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from collector import _fork
from collector._types import Arrays
from collector.dataset.dataset import Dataset
from collector.dataset.index_view import IndexView, Predicate
from collector.formats.opening import try_open_all
from collector.formats.shard import Shard
from collector.index.catalog import Catalog, CatalogOptions
from collector.index.index import Index
from collector.index.listing import FolderSource
from collector.schema.columns import FLAG_COLUMNS, FLAGS, Column, empty_rows, filler
from collector.schema.parts import Parts
from collector.schema.records import Part, sum_rewards
from collector.storage.cache import DEFAULT_CACHE_BYTES
from collector.storage.column_reader import ArrayReader, ColumnReader
from collector.write.chunk import Chunk
from collector.write.publisher import Publisher

#: Added to the revision of a part in memory, so that it holds where a published one overlaps it.
_IN_MEMORY = 2**40
#: Running episodes keep about this much of their published rows, which makes them quicker to index.
_PUBLISHED_BYTES = 2**26


class Watchable:
    """A writer or a recorder, over which a loader sees the folder and every row taken so far."""

    _live: "Live | None" = None

    def _watch(self) -> Dataset:
        live = self._live
        if live is None or not live.attached:
            live = Live()
            self._attach(live)
            self._live = live
        return live.dataset()

    def _attach(self, live: "Live") -> None:
        raise NotImplementedError


class WatchableWriter(Watchable):
    @property
    def dataset(self) -> Dataset:
        """The folder's episodes and every row taken so far. It needs no `refresh`."""
        data = self._watch()
        cast(Live, self._live).kept = data
        return data


def live_dataset(watched: Watchable) -> Dataset:
    """The rows of a writer or a recorder. It stops showing them once the result is dropped."""
    return watched._watch()


class _Episode:
    """Rows `part.start` to `part.stop` of an episode, in arrays that have room for more."""

    def __init__(self, publisher: Publisher, columns: tuple[Column, ...], part: Part) -> None:
        self.publisher, self.columns, self.part = publisher, columns, part
        self.arrays: Arrays = {}
        self.room = 0

    def moved(self, columns: tuple[Column, ...], start: int, room: int) -> "_Episode":
        """A copy of the rows from `start` on. Readers go on with the old arrays."""
        rows, skip = self.part.stop - start, start - self.part.start
        new = _Episode(self.publisher, columns, self.part._replace(start=start, rows=rows))
        for column in (*columns, *FLAG_COLUMNS):
            array = new.arrays[column.name] = empty_rows(column, room)
            old = self.arrays.get(column.name)
            array[:rows] = filler(column, 1) if old is None else old[skip : skip + rows]
        for name in FLAGS:
            new.arrays[name][rows:] = False
        new.room = room
        return new


class _MemoryShard(Shard):
    in_memory = True
    version = 0

    def __init__(self, episode: _Episode, columns: tuple[Column, ...]) -> None:
        own = episode.publisher
        super().__init__(own.folder, f"episode {episode.part.id}", own.format, 0, columns, ())
        self._arrays: Arrays = {}
        self.follow(episode)

    def follow(self, episode: _Episode) -> None:
        part = episode.part
        self.parts, self.rows = Parts([part]), part.rows
        if episode.arrays is not self._arrays:
            self._arrays, self._readers = episode.arrays, {}

    def stored_bytes(self, name: str) -> int:
        return 0

    def _open_column(self, index: int) -> ColumnReader:
        return ArrayReader(self.columns[index], self._arrays[self.columns[index].name])


class Live:
    """The unpublished episodes of a writer. A pickled or forked copy is no longer `attached`."""

    def __init__(self) -> None:
        self.attached = True
        self.lock = threading.Lock()
        self.sources: list[FolderSource] = []
        #: Each makes its buffer `put` the rows that it has taken since.
        self.updaters: list[Callable[[], None]] = []
        self.episodes: dict[str, _Episode] = {}
        #: The ids of the episodes that have only grown, and whether anything else has changed.
        self.grown: set[str] = set()
        self.rearranged = True
        #: The shards that have been published and not yet opened, with the number of their source.
        self.published: list[tuple[int, str]] = []
        #: Keeps the view alive, so that asking a writer for it again lists no folder.
        self.kept: Dataset | None = None
        self._view: Callable[[], _LiveView | None] = lambda: None
        _fork.watch(self)

    def _after_fork(self) -> None:
        self.attached, self.lock, self.updaters = False, threading.Lock(), []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def dataset(self) -> Dataset:
        if (view := self._view()) is None:
            view = _LiveView(self)
            view.refresh()
            self._view = weakref.ref(view)
        return Dataset(view)

    def add(self, publisher: Publisher, whole_queue: bool = False) -> bool:
        """Show the publisher's folder and its queue. True if the rest needs a `flush`.

        With `whole_queue`, later chunks are shown too. Otherwise their owner must `put` them.
        """
        number = len(self.sources)
        self.sources.append(FolderSource(publisher.folder))
        self.rearranged = True
        return publisher.report_unpublished(
            lambda chunk: self.put(publisher, chunk),
            lambda name, parts: self._on_published(number, name, parts),
            whole_queue,
        )

    def put(self, publisher: Publisher, chunk: Chunk) -> None:
        """Copy rows that follow or replace those so far. Doing it twice changes nothing.

        A part's `total_reward` is read only if its episode is not in memory.
        """
        row = 0
        with self.lock:
            for part in chunk.parts:
                self._put(publisher, chunk, part, row)
                row += part.rows

    def append(self, key: Any, columns: tuple[Column, ...], values: Arrays, row: int) -> bool:
        """Add one of these rows to a running episode. False if that takes a `put`."""
        with self.lock:
            episode = self.episodes.get(key)
            if episode is None or episode.columns is not columns or len(values) != len(columns):
                return False
            part = episode.part
            if part.rows == episode.room:
                episode = episode.moved(columns, part.start, part.rows + part.rows // 2 + 16)
            for name, rows in values.items():
                episode.arrays[name][part.rows] = rows[row]
            self.rearranged |= part.start > 0
            self.grown.add(key)
            total = part.total_reward + sum_rewards(values["reward"][row : row + 1])
            episode.part = Part._make((*part[:3], part.rows + 1, *part[4:6], total, *part[7:]))
            self.episodes[key] = episode
            return True

    def drop(self, key: str) -> None:
        """Forget an episode that will not be stored."""
        with self.lock:
            self.rearranged = True
            self.episodes.pop(key, None)

    def _put(self, publisher: Publisher, chunk: Chunk, part: Part, row: int) -> None:
        key, created, start, rows, last, revision, total, *others = part
        episode, columns = self.episodes.get(key), chunk.columns
        if episode is None or start < episode.part.start:
            episode = _Episode(publisher, columns, part._replace(rows=0))
        else:
            rewards = chunk.arrays["reward"][row + episode.part.stop - start : row + rows]
            total = episode.part.total_reward + sum_rewards(rewards)
        first = episode.part.start
        low, high = start - first, start + rows - first
        if first or episode.part.rows < 2 or columns is not episode.columns:
            self.rearranged = True
        self.grown.add(key)
        if high > episode.room or columns is not episode.columns:
            episode = episode.moved(columns, first, high if last else high + high // 2 + 16)
        arrays = episode.arrays
        for name, values in chunk.arrays.items():
            arrays[name][low:high] = values[row : row + rows]
        if not start:
            arrays["is_first"][0] = True
        if last:
            arrays["is_last"][high - 1] = True
            arrays["is_terminal"][high - 1] = bool(part.terminated)
        revision += _IN_MEMORY
        episode.part = Part._make((key, created, first, high, last, revision, total, *others))
        self.episodes[key] = episode

    def _on_published(self, source: int, name: str, parts: list[Part]) -> None:
        with self.lock:
            self.rearranged = True
            self.published.append((source, name))
            share = _PUBLISHED_BYTES // max(1, len(self.episodes))
            for part in parts:
                episode = self.episodes.get(part.id)
                if episode is None or part.revision + _IN_MEMORY < episode.part.revision:
                    continue
                own = episode.part
                start = min(part.stop, own.stop) - 1
                if part.last:
                    del self.episodes[part.id]
                elif (start - own.start) * sum(c.row_bytes for c in episode.columns) > share:
                    self.episodes[part.id] = episode.moved(episode.columns, start, own.stop - start)


class _LiveCatalog(Catalog):
    """Growth only changes three arrays of the index. Anything else is indexed as files are."""

    def __init__(self, live: Live) -> None:
        super().__init__(live.sources, CatalogOptions(cache_bytes=DEFAULT_CACHE_BYTES))
        self._live = live
        #: By id, each shard in memory and the position of its episode.
        self._places: dict[str, tuple[_MemoryShard, int]] = {}
        self._columns: dict[tuple[Column, ...], tuple[Column, ...]] = {}
        #: True from when changes are taken from `live` until the index has them.
        self._behind = True

    def refresh(self, names: Sequence[Sequence[str]] | None = None) -> None:
        with self.lock:
            self._add_sources()
            super().refresh(names)

    def catch_up(self) -> None:
        live = self._live
        with self.lock:
            if self._add_sources():
                return self.refresh()
            if not (live.rearranged or self._behind):
                self._grow()
            if live.rearranged or self._behind:
                self._show((), self._indexed.pruned)

    def _add_sources(self) -> int:
        """A recorder of several agents gains a folder with each new one."""
        if count := len(self.sources) - len(self._known):
            self._known += [{} for _ in range(count)]
        return count

    def _grow(self) -> None:
        live, index = self._live, self.index
        table, version = index.table, index.version + 1
        rows, finished, changed = table.rows.copy(), table.finished.copy(), table.changed.copy()
        with live.lock:
            if live.rearranged or not live.grown <= self._places.keys():
                live.rearranged = True
                return
            self._behind, grown, live.grown = True, live.grown, set()
            for key in grown:
                (shard, at), episode = self._places[key], live.episodes[key]
                shard.follow(episode)
                rows[at], finished[at], changed[at] = episode.part.rows, episode.part.last, version
        table = table._replace(rows=rows, finished=finished, changed=changed)
        grown_index = replace(index, table=table, version=version)
        self._indexed, self._behind = replace(self._indexed, index=grown_index), False

    def _show(self, shards: Sequence[Shard], pruned: frozenset[str]) -> None:
        """Show the known shards, those published since, and the episodes in memory."""
        live = self._live
        with live.lock:
            self._behind, live.rearranged, live.grown = True, False, set()
            published = list(live.published)
            episodes = [episode for episode in live.episodes.values() if episode.part.stop > 1]
            memory = [_MemoryShard(e, self._with_flags(e.columns)) for e in episodes]
        self._add_sources()
        for number in {number for number, _ in published}:
            known = self._known[number]
            names = [name for own, name in published if own == number and name not in known]
            opened = try_open_all(self.sources[number].folder, names)
            if all(isinstance(shard, Shard) for shard in opened):
                known.update((shard.name, shard) for shard in opened if isinstance(shard, Shard))
            else:  # Housekeeping has been quicker, or the listing will say what is wrong.
                found = self.sources[number].scan(known)
                self._report(self.sources[number], found, first=False)
                self._known[number] = found.shards | found.replaced
        del live.published[: len(published)]
        files = [shard for known in self._known for shard in known.values()]
        obsolete = {name for shard in files for name in shard.replaces if name != shard.name}
        files = [shard for shard in files if shard.name not in obsolete]
        super()._show([*files, *memory], pruned)
        keys = [shard.parts[0].id for shard in memory]
        places = zip(keys, memory, self.index.find(keys).tolist(), strict=True)
        self._places = {key: (shard, at) for key, shard, at in places if at >= 0}
        self._behind = False

    def _with_flags(self, columns: tuple[Column, ...]) -> tuple[Column, ...]:
        return self._columns.setdefault(columns, (*columns, *FLAG_COLUMNS))


class _LiveView(IndexView):
    """Its index is always current."""

    live = True

    def __init__(self, live: Live) -> None:
        self._live, self._catalog = live, _LiveCatalog(live)
        super().__init__(self._catalog)

    def filtered(self, predicate: Predicate) -> IndexView:
        self._catch_up()
        return super().filtered(predicate)

    @property
    def index(self) -> Index:
        self._catch_up()
        return self._shown.index

    def _catch_up(self) -> None:
        live, catalog = self._live, self._catalog
        for update in live.updaters:
            update()
        if (
            live.grown
            or live.rearranged
            or catalog._behind
            or self._shown.index is not catalog.index
        ):
            with catalog.lock:
                before = self._shown.index
                catalog.catch_up()
                self._update()
                self.refreshes += int(self._shown.index.rows.sum() != before.rows.sum())
