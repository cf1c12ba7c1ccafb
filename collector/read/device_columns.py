"""Columns that stay on a device, so that a batch of them is gathered there."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from collector._types import Array, Flags, Integers
from collector.devices.device import Device
from collector.formats.shard import Shard
from collector.index.index import Layer, ShardSet
from collector.read.shard_reads import read_shard
from collector.schema.columns import Column, row_ranges
from collector.storage.cache import BlockCache
from collector.storage.paged import Changes, PagedRows
from collector.storage.pool import Pool

_PIECE_BYTES = 2**24
_NOT_LOADED = -(2**62)


class DeviceColumns:
    """Keeps the smallest columns that fit whole. A shard is loaded when it is first drawn.

    Address 0 is a row of zeros, for padding. `budget` holds nothing itself: it counts the bytes of
    all that share it. Call `gather` within `Device.working`.
    """

    def __init__(self, device: Device, budget: BlockCache) -> None:
        self._device, self._budget = device, budget
        self._lock = threading.Lock()
        self._of_layers: dict[str, DeviceColumns] = {}
        self._mirrors: dict[PagedRows, _Mirror] = {}
        self._asked: dict[str, Column] = {}
        self._arrays: dict[str, Any] = {}
        #: The first address of each loaded shard, how many addresses are used, and how many exist.
        self._firsts: dict[Shard, int] = {}
        self._used = self._room = 0
        #: The same first addresses, by the shards' numbers in the latest set.
        self._placement: tuple[ShardSet, Integers] | None = None

    def of_layer(self, layer: Layer) -> "DeviceColumns":
        return self._of_layers.setdefault(layer.name, DeviceColumns(self._device, self._budget))

    def names(self) -> set[str]:
        """The columns that are on the device."""
        layered = (name for each in self._of_layers.values() for name in each.names())
        return {*self._arrays, *layered, *(n for m in self._mirrors.values() for n in m.arrays)}

    def gather(
        self,
        stored: ShardSet,
        shard: Array,
        row: Integers,
        real: Flags | None,
        columns: Sequence[Column],
        pool: Pool,
    ) -> dict[str, Any]:
        """These rows of shards, in those of the columns that are kept."""
        with self._lock:
            if any(self._asked.get(column.name) != column for column in columns):
                self._allot(stored, self._asked | {column.name: column for column in columns})
            if not any(column.name in self._arrays for column in columns):
                return {}
            if (first := self._placed(stored).take(shard)).min(initial=0) < 0:
                self._load(stored, np.unique(shard).tolist(), pool)
                first = self._placed(stored).take(shard)
            names = [column.name for column in columns if column.name in self._arrays]
            addresses = first + row if real is None else (first + row) * real
            found = self._device.gathered([self._arrays[name] for name in names], addresses)
        return dict(zip(names, found, strict=True))

    def gather_held(
        self, rows: PagedRows, addresses: Integers, columns: Sequence[Column]
    ) -> dict[str, Any]:
        """As `gather`, for a writer's rows in memory. Only those that are new are copied."""
        with self._lock:
            if rows not in self._mirrors:
                self._mirrors[rows] = _Mirror(self._device, self._budget, rows)
            arrays = self._mirrors[rows].updated(columns)
            names = [column.name for column in columns if column.name in arrays]
            found = self._device.gathered([arrays[n] for n in names], addresses) if names else []
        return dict(zip(names, found, strict=True))

    def _placed(self, stored: ShardSet) -> Integers:
        if self._placement is None or self._placement[0] is not stored:
            firsts = [self._firsts.get(shard, _NOT_LOADED) for shard in stored.shards]
            self._placement = stored, np.array(firsts, np.int64)
        return self._placement[1]

    def _allot(self, stored: ShardSet, asked: dict[str, Column], growing: bool = False) -> None:
        """Start empty, with room for all of `stored`. A dataset that has grown will grow again."""
        self._asked, self._arrays, self._firsts, self._placement = {}, {}, {}, None
        rows = 1 + stored.rows
        wishes = asked.values(), rows, rows + growing * rows // 2
        self._arrays, self._room = _allotted(self._device, self._budget, self, *wishes)
        self._asked, self._used = asked, 1

    def _load(self, stored: ShardSet, numbers: list[int], pool: Pool) -> None:
        shards = [stored.shards[number] for number in numbers]
        if self._used + sum(s.rows for s in shards if s not in self._firsts) > self._room:
            self._allot(stored, self._asked, growing=True)
        firsts, used = {}, self._used
        for shard in shards if self._arrays else ():
            if shard not in self._firsts:
                firsts[shard], used = used, used + shard.rows
        pieces = [
            (shard, self._asked[name], *rows)
            for shard in firsts
            for name in self._arrays
            for rows in row_ranges(0, shard.rows, [self._asked[name]], _PIECE_BYTES)
        ]
        for at in range(0, len(pieces), pool.threads):
            some = pieces[at : at + pool.threads]
            found = pool.map(lambda piece: read_shard(*piece), some)
            for (shard, column, start, stop), values in zip(some, found, strict=True):
                name, rows = column.name, firsts[shard] + np.arange(start, stop)
                self._arrays[name] = self._device.written(name, self._arrays[name], rows, values)
            self._device.wait(list(self._arrays.values()))
        self._firsts, self._used, self._placement = self._firsts | firsts, used, None


class _Mirror:
    """A copy on the device of some arrays of `PagedRows`, with the same addresses."""

    def __init__(self, device: Device, budget: BlockCache, rows: PagedRows) -> None:
        self._device, self._budget, self._rows = device, budget, rows
        self._changes, self._room = Changes(), 0
        self._asked: dict[str, Column] = {}
        self.arrays: dict[str, Any] = {}
        rows.watchers.add(self._changes)

    def updated(self, columns: Sequence[Column]) -> dict[str, Any]:
        rows, changes = self._rows, self._changes
        noted, count = changes.addresses, len(changes.addresses or ())
        is_known = all(self._asked.get(column.name) == column for column in columns)
        is_whole = noted is None or not is_known or rows.used > self._room
        if noted is None or is_whole:
            asked = self._asked | {column.name: column for column in columns}
            self._asked, self.arrays, changes.addresses = {}, {}, []
            held = [column for column in rows.columns if column.name in asked]
            fitting = [asked[c.name] for c in held if c.dtype == asked[c.name].dtype]
            used = rows.used
            wishes = fitting, used, used + used // 2
            self.arrays, self._room = _allotted(self._device, self._budget, self, *wishes)
            for start, stop in row_ranges(0, used * bool(self.arrays), fitting, _PIECE_BYTES):
                self._copy(np.arange(start, stop))
            self._asked = asked
        elif count:
            addresses = np.concatenate(noted[:count])
            self._copy(addresses[addresses < self._room])
            del noted[:count]
        return self.arrays

    def _copy(self, addresses: Integers) -> None:
        for name, array in self.arrays.items() if len(addresses) else ():
            values = self._rows.arrays[name].take(addresses, 0)
            self.arrays[name] = self._device.written(name, array, addresses, values)


def _allotted(
    device: Device,
    budget: BlockCache,
    owner: object,
    columns: Iterable[Column],
    rows: int,
    wished: int,
) -> tuple[dict[str, Any], int]:
    """Arrays for the smallest columns of which `rows` fit, with room for up to `wished` rows."""
    left, size, chosen = budget.left_for(owner), 0, []
    for column in sorted(columns, key=lambda column: column.row_bytes):
        if not column.text and 0 < column.row_bytes <= left // rows - size:
            chosen.append(column)
            size += column.row_bytes
    room = min(left // size, wished) if size else wished
    budget.reserve(size * room, owner)
    return {column.name: device.zeros(column, room) for column in chosen}, room
