"""Gathering rows by address, the read path of the loader.

The rows of all shards are numbered in one space. Address 0 is a row of zeros, for padding.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from collector import _fork
from collector._types import Arrays
from collector.dataset.reading import read_tasks, run_task
from collector.formats.shard import Shard, empty_rows, finished_rows
from collector.schema.columns import Column
from collector.storage.cache import BlockCache
from collector.storage.folder import Folder
from collector.storage.pool import Pool

#: Light columns may take this much even where `cache_bytes` is less.
LIGHT_FLOOR = 2**26
_RECYCLED_BYTES = 2**18
_SPARE_BUFFERS = 4


class BatchMemory:
    """Hands out arrays, and takes their memory back once the caller has dropped every view.

    Fresh memory would cost a page fault for every 4 KiB of every batch.
    """

    def __init__(self) -> None:
        self._spare: dict[int, list[np.ndarray]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BatchMemory, ()

    def rows(self, column: Column, count: int) -> np.ndarray:
        size = count * column.row_bytes
        if size < _RECYCLED_BYTES:
            return empty_rows(column, count)
        spare = self._spare.setdefault(size, [])
        try:
            memory = spare.pop()
        except IndexError:
            memory = np.empty(size, np.uint8)
        # Behind a memoryview, `base` is the array that every later view keeps alive.
        base = np.frombuffer(memory.data, column.dtype)
        weakref.finalize(base, _give_back, spare, memory).atexit = False
        return base.reshape(count, *column.shape)


def _give_back(spare: list[np.ndarray], memory: np.ndarray) -> None:
    if len(spare) < _SPARE_BUFFERS:
        spare.append(memory)


class _Resident(NamedTuple):
    """The light columns that are kept decoded, out of those `asked` for. Shards load on demand."""

    asked: dict[str, Column]
    arrays: Arrays
    loaded: np.ndarray
    capacity: int


class RowSpace:
    """Shards are only ever added, so an address stays valid for as long as its space."""

    def __init__(self, cache: BlockCache) -> None:
        self.cache = cache
        self.shards: list[Shard] = []
        self.bases: dict[Shard, int] = {}
        self.rows = 2
        self._remote = False
        #: Whether the caches held all of the last batch from a server.
        self._warm = False
        self._starts = np.zeros(0, np.int64)
        self._resident = _Resident({}, {}, np.zeros(0, bool), 0)
        self._after_fork()
        _fork.watch(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        #: For each shard whose light columns some thread is loading, what says that it has ended.
        self._loading: dict[int, threading.Event] = {}

    def extend(self, shards: Iterable[Shard]) -> None:
        with self._lock:
            for shard in shards:
                self.bases[shard] = self.rows
                self.shards.append(shard)
                self._remote |= shard.folder.concurrency > 1
                self.rows += shard.rows + 1  # The gap keeps a run of addresses within one shard.
            self._starts = np.fromiter(self.bases.values(), np.int64, len(self.bases))

    def gather(
        self, addresses: np.ndarray, columns: Sequence[Column], pool: Pool, memory: BatchMemory
    ) -> Arrays:
        """Return a new array of shape `addresses.shape + column.shape` for each column."""
        resident = self._resident
        if resident.capacity < self.rows or not all(c.name in resident.asked for c in columns):
            resident = self._plan(columns)
        arrays = resident.arrays
        if arrays and not resident.loaded.take(addresses).all():
            arrays = self._load(addresses, pool).arrays
        batch = {c.name: arrays[c.name].take(addresses, 0) for c in columns if c.name in arrays}
        if len(batch) < len(columns):
            rest = [column for column in columns if column.name not in batch]
            batch |= self._read_blocks(addresses, rest, pool, memory)
            batch = {column.name: batch[column.name] for column in columns}
        return batch

    def _read_blocks(
        self, addresses: np.ndarray, columns: Sequence[Column], pool: Pool, memory: BatchMemory
    ) -> Arrays:
        flat = addresses.reshape(-1)
        breaks = (np.diff(flat) != 1) & ((flat[1:] | flat[:-1]) != 0)
        firsts = np.concatenate([[0], np.flatnonzero(breaks) + 1]) if flat.size else flat
        starts, bounds = self._starts, [*firsts.tolist(), flat.size]
        owners = starts.searchsorted(flat[firsts], "right") - 1
        rows = flat[firsts] - starts[owners]
        runs = list(zip(owners.tolist(), rows.tolist(), bounds, bounds[1:], strict=False))
        outs = [memory.rows(column, flat.size) for column in columns]
        shards, cache = self.shards, self.cache if self.cache.limit else None

        def read(task: tuple[Column, np.ndarray, tuple[int, int, int, int]]) -> None:
            column, out, (owner, row, low, high) = task
            if owner < 0:
                out[low:high] = "" if column.text else 0
            else:
                shards[owner].read_into(column, row, out[low:high], cache)

        pairs = list(zip(columns, outs, strict=True))
        if self._remote:  # Light columns that are not resident lie together, and share a request.
            light = [(column, out) for column, out in pairs if not column.heavy]
            tasks: list[Callable[[], None]] = []
            for run in runs:
                owner, row, low, high = run
                tasks += [partial(read, (*p, run)) for p in pairs if p[0].heavy or owner < 0]
                if light and owner >= 0:
                    targets = [(column, out[low:high]) for column, out in light]
                    tasks += read_tasks(shards[owner], row, targets, cache)
            self._run_remotely(tasks, {shards[run[0]].folder for run in runs if run[0] >= 0}, pool)
        else:
            pool.map(read, [(c, out, run) for c, out in pairs for run in runs])
        return {
            column.name: finished_rows(column, out).reshape(*addresses.shape, *column.shape)
            for column, out in zip(columns, outs, strict=True)
        }

    def _run_remotely(
        self, tasks: list[Callable[[], None]], folders: set[Folder], pool: Pool
    ) -> None:
        """Many threads pay only while they wait for a server. Reading a cache, they halve speed."""

        def fetches() -> int:
            return sum(folder.fetches for folder in folders)

        before = fetches()
        if self._warm:
            left = pool.map_on_cores(lambda task: task() if fetches() == before else task, tasks)
            tasks = [task for task in left if task is not None]
        pool.map(run_task, tasks)
        self._warm = fetches() == before

    def _plan(self, columns: Sequence[Column]) -> _Resident:
        """Make room for the current rows, in as many light columns as fit, smallest first."""
        with self._lock:
            old = self._resident
            asked = old.asked | {column.name: column for column in columns}
            if len(asked) == len(old.asked) and old.capacity >= self.rows:
                return old
            budget = max(self.cache.limit, LIGHT_FLOOR)
            light = [column for column in asked.values() if not column.heavy and not column.text]
            kept, row_bytes = [], 1
            for column in sorted(light, key=lambda column: column.row_bytes):
                if (row_bytes + column.row_bytes) * self.rows <= budget:
                    kept.append(column)
                    row_bytes += column.row_bytes
            # A dataset that has grown once will grow again.
            wanted = math.ceil(self.rows * 1.5) if old.capacity else self.rows
            capacity = min(wanted, budget // row_bytes) if kept else wanted
            arrays = {c.name: np.zeros((capacity, *c.shape), c.dtype) for c in kept}
            loaded = np.zeros(capacity if kept else 1, bool)
            loaded[0] = True
            if arrays and arrays.keys() <= old.arrays.keys():
                count = min(capacity, old.capacity)
                loaded[:count] = old.loaded[:count]
                for name, array in arrays.items():
                    array[:count] = old.arrays[name][:count]
            self._resident = _Resident(asked, arrays, loaded, capacity)
            self.cache.reserve(capacity * row_bytes if kept else 0)
            return self._resident

    def _load(self, addresses: np.ndarray, pool: Pool) -> _Resident:
        """Load the shards under these addresses. Other threads load other shards meanwhile."""
        while True:
            with self._lock:
                resident = self._resident
                absent = addresses[~resident.loaded.take(addresses)] if resident.arrays else ()
                if not len(absent):
                    return resident
                owners = np.unique(self._starts.searchsorted(absent, "right") - 1).tolist()
                others = {self._loading[owner] for owner in owners if owner in self._loading}
                mine, done = [o for o in owners if o not in self._loading], threading.Event()
                self._loading.update(dict.fromkeys(mine, done))
            try:
                self._load_shards(resident, [self.shards[owner] for owner in mine], pool)
            finally:
                with self._lock:
                    for owner in mine:
                        self._loading.pop(owner, None)
                done.set()
            for other in others:
                other.wait()

    def _load_shards(self, resident: _Resident, shards: Sequence[Shard], pool: Pool) -> None:
        spans = [slice(self.bases[shard], self.bases[shard] + shard.rows) for shard in shards]
        tasks = []
        for shard, rows in zip(shards, spans, strict=True):
            targets = [(resident.asked[name], out[rows]) for name, out in resident.arrays.items()]
            tasks += read_tasks(shard, 0, targets, None)
        pool.map(run_task, tasks)
        with self._lock:
            current = self._resident
            # The arrays may have been replaced by larger ones, as the dataset grew.
            if not current.arrays.keys() <= resident.arrays.keys():
                return
            for rows in spans if current.arrays else ():
                if current is not resident:
                    for name, out in current.arrays.items():
                        out[rows] = resident.arrays[name][rows]
                current.loaded[rows] = True
