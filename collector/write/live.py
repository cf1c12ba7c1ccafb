"""Datasets over a writer that is still taking rows.

Its newest rows are copied into a `LiveStore`, under the ids that their files will have. Files are
only their durable copy, so publishing changes nothing that a reader sees.
"""

import math
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, cast

from collector import _fork
from collector.dataset.dataset import Dataset
from collector.dataset.index_view import IndexView, Predicate
from collector.index.index import Index
from collector.index.listing import FolderSource, ListingPace
from collector.schema.records import Part
from collector.storage.cache import DEFAULT_CACHE_BYTES
from collector.write.chunk import Chunk
from collector.write.live_catalog import LiveCatalog, Watched
from collector.write.live_store import LiveStore
from collector.write.publisher import Publisher

#: The share of `cache_bytes` in which published rows may stay. The rest is for reading files.
_KEPT_SHARE = 3 / 4


class Watchable:
    """A writer or a recorder, over which a loader sees the folder and every row taken so far."""

    _live: "Live | None" = None
    _cache_bytes = DEFAULT_CACHE_BYTES

    def live_view(self, cache_bytes: int | None = None) -> IndexView:
        """What `Dataset` and the loader call. All views of one writer share one cache."""
        live = self._live
        if live is None or not live.attached:
            live = Live(self._cache_bytes)
            self._attach(live)
            self._live = live
        if cache_bytes is not None:
            self._cache_bytes = live.cache_bytes = cache_bytes
        return live.view()

    def _attach(self, live: "Live") -> None:
        raise NotImplementedError


class WatchableWriter(Watchable):
    @property
    def dataset(self) -> Dataset:
        """The folder's episodes and every row taken so far. It needs no `refresh`."""
        view = self.live_view()
        cast(Live, self._live).kept = view
        return Dataset(view)


class Live:
    """The stores of a writer's publishers. A pickled or forked copy is no longer `attached`."""

    def __init__(self, cache_bytes: int) -> None:
        self.attached, self.cache_bytes = True, cache_bytes
        self.lock = threading.Lock()
        self.sources: list[FolderSource] = []
        self.watched: list[Watched] = []
        #: Each makes its buffer pass on the rows that it has taken since.
        self.updaters: list[Callable[[], None]] = []
        #: The shards that have been published and not yet opened, with the number of their source.
        self.published: list[tuple[int, str]] = []
        #: Counts the changes to the stores.
        self.changes = 0
        #: The `capacity` of each loader that draws from it.
        self.capacities = weakref.WeakKeyDictionary[object, int | None]()
        #: Keeps the view alive, so that asking a writer for it again lists no folder.
        self.kept: IndexView | None = None
        self._stores: dict[Publisher, LiveStore] = {}
        self._view: Callable[[], _LiveView | None] = lambda: None
        _fork.watch(self)

    def _after_fork(self) -> None:
        self.attached, self.lock, self.updaters = False, threading.Lock(), []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def view(self) -> IndexView:
        if (view := self._view()) is None:
            view = _LiveView(self)
            view.refresh()
            self._view = weakref.ref(view)
        view.catalog.cache.limit = self.cache_bytes
        return view

    def add(self, publisher: Publisher, whole_queue: bool = False) -> bool:
        """Show the publisher's folder and its queue. True if the rest needs a `flush`.

        With `whole_queue`, later chunks are shown too. Otherwise their owner must pass them on.
        """
        number, store = len(self.sources), LiveStore(publisher.folder.path)
        with self.lock:
            self._stores[publisher] = store
            self.sources.append(FolderSource(publisher.folder, options=None))
            self.watched.append(Watched(store, number, publisher.format))
            self.changes += 1
        return publisher.report_unpublished(
            lambda chunk: self.put(publisher, chunk),
            lambda name, parts: self._on_published(store, number, name, parts),
            whole_queue,
        )

    def store_of(self, publisher: Publisher) -> LiveStore:
        """Call it, and use the store, under `lock`."""
        self.changes += 1
        return self._stores[publisher]

    def put(self, publisher: Publisher, chunk: Chunk) -> None:
        with self.lock:
            self.store_of(publisher).put(chunk)

    def drop(self, publisher: Publisher, key: str) -> None:
        """Forget an episode that will not be stored."""
        with self.lock:
            self.store_of(publisher).drop(key)

    def look_again(self) -> None:
        """List the folders now, since episodes were deleted from one."""
        if (view := self._view()) is not None:
            view.refresh()

    def _on_published(self, store: LiveStore, source: int, name: str, parts: list[Part]) -> None:
        with self.lock:
            self.changes += 1
            self.published.append((source, name))
            store.note_published(parts)
            drawn = max([c or math.inf for c in self.capacities.values()], default=0)
            room = self.cache_bytes * _KEPT_SHARE / len(self.watched) / store.rows.row_bytes
            store.evict(int(min(drawn, room)))


class _LiveView(IndexView):
    """Its index is always current. It looks for what others add or prune about once a second."""

    live = True

    def __init__(self, live: Live) -> None:
        self._live, self._catalog = live, LiveCatalog(live, live.cache_bytes)
        self._changes = self._taken = -1
        self._pace = ListingPace(max([s.folder.commit_seconds for s in live.sources], default=0))
        super().__init__(self._catalog)

    def live_view(self, cache_bytes: int | None = None) -> IndexView:
        if cache_bytes is not None:
            self._live.cache_bytes = self.catalog.cache.limit = cache_bytes
        return self

    def refresh(self) -> int:
        with self._pace.listing():
            return super().refresh()

    def filtered(self, predicate: Predicate) -> IndexView:
        self._catch_up()
        return super().filtered(predicate)

    @property
    def index(self) -> Index:
        self._catch_up()
        if self._shown.index is not self._catalog.index:
            with self._catalog.lock:
                self._update()
        return self._shown.index

    def note_loader(self, loader: object, capacity: int | None) -> None:
        with self._live.lock:
            self._live.capacities[loader] = capacity

    def newest(self, capacity: int | None) -> Index:
        self._catch_up()
        return self._catalog.newest(capacity)

    def _catch_up(self) -> None:
        live, catalog = self._live, self._catalog
        for update in live.updaters:
            update()
        if time.monotonic() >= self._pace.due:
            with self._pace.listing():
                catalog.refresh()
        if (changes := live.changes) != self._changes or catalog.amendments != self._amendments:
            with catalog.lock:
                catalog.catch_up()
                taken = sum([each.store.taken for each in live.watched])
                self.refreshes += taken != self._taken
                self._changes, self._taken, self._amendments = changes, taken, catalog.amendments
