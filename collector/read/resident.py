"""Light columns that stay decoded in memory, so that a batch of one is a single gather.

A shard gets a range of addresses, and is loaded, when a row of it is first drawn. Each column has
an array for the addresses that it has room for. Address 0 is a row of zeros, for padding.
"""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from collector import _fork
from collector._types import Array, Arrays, Integers
from collector.errors import CollectorWarning
from collector.formats.shard import Shard
from collector.index.index import Layer, ShardSet
from collector.read.memory_maps import MemoryMaps
from collector.read.resources import ReadResources
from collector.read.shard_reads import ShardReads, readers_of
from collector.read.spans import spans_of_range
from collector.schema.columns import Column
from collector.storage.cache import BlockCache
from collector.storage.pool import Pool

#: Light columns may take this much even where `cache_bytes` is less.
LIGHT_FLOOR = 2**26
#: A column with room for a smaller share of the rows is not kept at all.
_LEAST_SHARE = 1 / 8
_NOT_LOADED = -(2**62)


class _Allotment:
    """The arrays for the columns `asked` for. It is replaced once `room` addresses are used."""

    def __init__(self, asked: Mapping[str, Column], sizes: Mapping[str, int], room: int) -> None:
        self.asked, self.room = asked, room
        self.arrays: Arrays = {
            name: np.zeros((rows, *asked[name].shape), asked[name].dtype)
            for name, rows in sizes.items()
        }
        self.shortest = min(sizes.values(), default=room)
        self.used = 1
        #: The columns of the last read, which need not be looked up again.
        self.checked: Sequence[Column] | None = None
        self.offsets: dict[Shard, int] = {}
        self.loaded: dict[Shard, int] = {}
        self.locks: dict[Shard, threading.Lock] = {}


class Addresses(NamedTuple):
    """All of `first` are below `limit`. A column has those that are below its array's length."""

    arrays: Arrays
    first: Integers
    limit: int


class ResidentColumns:
    """Keeps the smallest light columns whole, and of the next as many shards as still fit."""

    def __init__(self, cache: BlockCache, where: str) -> None:
        self._cache, self._where = cache, where
        self._allotment = _Allotment({}, {}, 0)
        self._warned = False
        self._of_layers: dict[str, ResidentColumns] = {}
        #: Uncompressed columns are gathered from these, and take no room here.
        self.maps = MemoryMaps()
        self._after_fork()
        _fork.watch(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._allotment.locks = {}

    def of_layer(self, layer: Layer) -> "ResidentColumns":
        """Those of one of the dataset's layers, which has other shards and the same cache."""
        if layer.name not in self._of_layers:
            self._of_layers.setdefault(layer.name, ResidentColumns(self._cache, layer.where))
        return self._of_layers[layer.name]

    def addresses(
        self, stored: ShardSet, shard: Array, row: Integers, columns: Sequence[Column], pool: Pool
    ) -> Addresses | None:
        """The addresses of these rows of shards, loaded. None if no column is resident."""
        allotment = self._allotment
        if columns is not allotment.checked:
            if not all(allotment.asked.get(column.name) == column for column in columns):
                with self._lock:
                    asked = {**self._allotment.asked, **{column.name: column for column in columns}}
                    allotment = self._allotment = self._allot_again(stored, asked)
            if not any(column.name in allotment.arrays for column in columns):
                return None
            allotment.checked = columns
        offsets = _offsets(allotment, stored)
        first = offsets.take(shard) + row
        if first.size and first.ravel()[first.argmin()] < 0:  # A third of the time of `min`.
            allotment = self._load(stored, sorted(set(shard.ravel().tolist())), pool)
            first = _offsets(allotment, stored).take(shard) + row
        return Addresses(allotment.arrays, first, allotment.used)

    def _load(self, stored: ShardSet, numbers: list[int], pool: Pool) -> _Allotment:
        """Load these shards. Other threads load other shards meanwhile."""
        shards = [stored.shards[number] for number in numbers]
        with self._lock:
            allotment = self._allotment
            needed = allotment.used + sum(
                shard.rows for shard in shards if shard not in allotment.offsets
            )
            if needed > allotment.room or (
                needed > allotment.shortest and _wasteful(allotment, stored)
            ):
                allotment = self._allotment = self._allot_again(stored, allotment.asked)
            for shard in shards:
                if shard not in allotment.offsets:
                    offset, allotment.used = allotment.used, allotment.used + shard.rows
                    allotment.offsets[shard] = offset
                allotment.locks.setdefault(shard, threading.Lock())
        self._warn_if_too_large(stored, allotment.asked)

        def load(shard: Shard) -> None:
            with allotment.locks.get(shard) or contextlib.nullcontext():
                if shard not in allotment.loaded:
                    reads, offset = ShardReads(ReadResources(pool=pool)), allotment.offsets[shard]
                    for name, array in allotment.arrays.items():
                        if len(out := array[offset : offset + shard.rows]):
                            spans, column = (
                                spans_of_range(shard, 0, len(out)),
                                allotment.asked[name],
                            )
                            reads.add(spans, readers_of(spans, column), column, out)
                    reads.run()
                    allotment.loaded[shard] = offset

        pool.map(load, [shard for shard in shards if shard not in allotment.loaded])
        _offsets(allotment, stored)[numbers] = [allotment.offsets[shard] for shard in shards]
        return allotment

    def _allot_again(self, stored: ShardSet, asked: Mapping[str, Column]) -> _Allotment:
        old = self._allotment
        keeps = asked is old.asked and old.used <= old.shortest and not _wasteful(old, stored)
        rows = 1 + stored.rows + (_dead_rows(old, stored) if keeps else 0)
        # A dataset that has grown once will grow again.
        room = rows + rows // 2 if asked is old.asked else rows
        sizes = self._sizes(_light(asked), rows, room)
        allotment = _Allotment(asked, sizes, room)
        if keeps and sizes.keys() <= old.arrays.keys():
            loaded = dict(old.loaded)
            for name, array in allotment.arrays.items():
                array[: old.used] = old.arrays[name][: min(old.used, len(array))]
            allotment.used, allotment.offsets, allotment.loaded = (
                old.used,
                dict(old.offsets),
                loaded,
            )
        self._cache.reserve(sum(array.nbytes for array in allotment.arrays.values()), self._where)
        return allotment

    def _sizes(self, light: Sequence[Column], rows: int, room: int) -> dict[str, int]:
        left = max(self._cache.left_for(self._where), LIGHT_FLOOR)
        fitting = left // max(1, sum(column.row_bytes for column in light))
        if fitting >= rows:
            return {column.name: min(fitting, room) for column in light}
        sizes = {}
        for column in sorted(light, key=lambda column: column.row_bytes):
            size = min(room, left // max(1, column.row_bytes))
            if size >= rows * _LEAST_SHARE:
                sizes[column.name] = size
                left -= size * column.row_bytes
        return sizes

    def _warn_if_too_large(self, stored: ShardSet, asked: Mapping[str, Column]) -> None:
        needed = (1 + stored.rows) * sum(column.row_bytes for column in _light(asked))
        if (
            needed > max(left := self._cache.left_for(self._where), LIGHT_FLOOR)
            and not self._warned
        ):
            needed += self._cache.limit - left
            self._warned = True
            warnings.warn(
                f"The state columns of {self._where} no longer fit in cache_bytes="
                f"{self._cache.limit:_}, so batches that draw the rest decode it and take longer. "
                f"Open the Dataset with cache_bytes={needed + needed // 4:_}, ask for fewer "
                f'columns, or store them with compression="none".',
                CollectorWarning,
                stacklevel=2,
            )


def _light(columns: Mapping[str, Column]) -> list[Column]:
    return [column for column in columns.values() if not column.heavy and not column.text]


def _offsets(allotment: _Allotment, stored: ShardSet) -> Integers:
    """The first address of each shard, by its number."""
    placement = stored.placement
    if placement is None or placement[0]() is not allotment:
        offsets = np.array([allotment.loaded.get(shard, _NOT_LOADED) for shard in stored.shards])
        placement = stored.placement = weakref.ref(allotment), offsets
    found: Integers = placement[1]
    return found


def _dead_rows(allotment: _Allotment, stored: ShardSet) -> int:
    """How many addresses belong to shards that have gone."""
    return (
        allotment.used
        - 1
        - sum(shard.rows for shard in stored.shards if shard in allotment.offsets)
    )


def _wasteful(allotment: _Allotment, stored: ShardSet) -> bool:
    return _dead_rows(allotment, stored) > allotment.used // 4
