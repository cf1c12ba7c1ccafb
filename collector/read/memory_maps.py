"""Gathering uncompressed rows from memory maps, in one indexing step for all shards."""

import ctypes
import os
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from collector._types import Array, Arrays, Flags, Integers
from collector.formats.base import UNCOMPRESSED
from collector.formats.shard import Shard
from collector.index.index import ShardSet
from collector.schema.columns import Column
from collector.storage.blocks import BlockReader, damaged
from collector.storage.codecs import crc32
from collector.storage.local import LocalFolder
from collector.storage.mapping import map_file

#: Linux lets a process have 65,530 maps. A larger dataset is read block by block.
_MOST_SHARDS = 2**14


class _MappedFile:
    def __init__(self, folder: LocalFolder, name: str, size: int) -> None:
        with folder.open(name) as file:
            if os.fstat(file.fileno()).st_size < size:
                raise damaged(folder.where(name), "it is cut off")
            self.address = map_file(self, file.fileno(), size)
        self.columns: dict[str, _ShardColumn | None] = {}


class _ShardColumn(NamedTuple):
    """One column of one shard, in pieces: runs of adjacent blocks with equally many rows."""

    reader: BlockReader
    address: int
    #: For each piece its first row, that row's address, its first block, and the rows in a block.
    pieces: Integers
    #: Which blocks have had their checksum compared.
    checked: Flags


def _shard_column(reader: BlockReader, address: int) -> _ShardColumn | None:
    offset, size, _, rows, _, skip = reader.table.T
    if skip.any() or (size != rows * reader.column.row_bytes).any():
        return None
    # Only the last block of a piece may be shorter.
    follows = (offset[1:] == (offset + size)[:-1]) & (rows[1:] <= rows[:-1])
    follows[1:] &= ~follows[:-1] | (rows[1:-1] == rows[:-2])
    firsts = np.flatnonzero(np.append(True, ~follows))
    pieces = np.stack(
        [(rows.cumsum() - rows)[firsts], offset[firsts] + address, firsts, rows[firsts]]
    )
    return _ShardColumn(reader, address, pieces, np.zeros(len(rows), bool))


class _Gatherer:
    """One column of all shards. A position counts their rows end to end."""

    def __init__(self, column: Column, shards: Sequence[_ShardColumn], firsts: Integers) -> None:
        self.column, self._shards = column, shards
        counts = [mapped.pieces.shape[1] for mapped in shards]
        row, address, block, self._block_rows = np.concatenate(
            [mapped.pieces for mapped in shards], 1
        )
        self.begins: Integers = row + firsts.repeat(counts)
        self._first_blocks = np.cumsum([0, *(len(mapped.checked) for mapped in shards)])
        self._blocks = block + self._first_blocks[:-1].repeat(counts)
        self._checked = np.concatenate([mapped.checked for mapped in shards])
        self._all_checked = bool(self._checked.all())
        lowest = int(address.min())
        self._bases = address - lowest - self.begins * column.row_bytes
        span = max(
            mapped.address + sum(mapped.reader.byte_range(len(mapped.checked) - 1))
            for mapped in shards
        )
        if (span - lowest) * column.row_bytes > sys.maxsize:
            raise MemoryError
        # A row starts at each byte of this array. Only those that lie in a map are ever touched.
        described = {"data": (lowest, True), "shape": (span - lowest,), "strides": (1,)}
        described |= {"typestr": f"|V{column.row_bytes}", "version": 3}  # type: ignore[dict-item]
        self._memory = np.asarray(types.SimpleNamespace(__array_interface__=described))

    def gather(self, piece: Integers, position: Integers) -> Array:
        if not self._all_checked:
            within = (position - self.begins.take(piece)) // self._block_rows.take(piece)
            self._check(self._blocks.take(piece) + within)
        rows: Array = self._memory[self._bases.take(piece) + position * self.column.row_bytes]
        return rows.view(self.column.dtype)

    def _check(self, blocks: Integers) -> None:
        new = np.unique(blocks[~self._checked.take(blocks)])
        if not len(new):
            return
        numbers = self._first_blocks.searchsorted(new, "right") - 1
        for number, block in zip(
            numbers.tolist(), (new - self._first_blocks[numbers]).tolist(), strict=True
        ):
            reader, address, _, checked = self._shards[number]
            (offset, size), crc = reader.byte_range(block), reader.block(block).crc
            if crc32((ctypes.c_char * size).from_address(address + offset)) != crc:
                raise reader.bad_block(block, "its checksum is wrong")
            checked[block] = True
        self._checked[new] = True
        self._all_checked = bool(self._checked.all())


class MemoryMaps:
    """The maps of one catalog's shards. A map ends when nothing refers to its shard any more."""

    def __init__(self) -> None:
        self._files: weakref.WeakKeyDictionary[Shard, _MappedFile] = weakref.WeakKeyDictionary()

    def of(self, stored: ShardSet) -> "MappedShards | None":
        """None unless all shards may be uncompressed, and lie on a disk."""
        if stored.mapped is None:
            shards = stored.shards
            suitable = sys.platform != "win32" and 0 < len(shards) <= _MOST_SHARDS
            suitable &= all(s.version > 1 and isinstance(s.folder, LocalFolder) for s in shards)
            stored.mapped = suitable and MappedShards(self, shards)
        return stored.mapped or None

    def column(self, shard: Shard, column: Column) -> _ShardColumn | None:
        reader = shard.reader_as(column)
        if type(reader) is not BlockReader or reader.layout[:2] != (UNCOMPRESSED, "raw"):
            return None
        if (file := self._files.get(shard)) is None:
            folder: Any = shard.folder
            file = self._files.setdefault(shard, _MappedFile(folder, shard.name, shard.size))
        if column.name not in file.columns:
            file.columns[column.name] = _shard_column(reader, file.address)
        return file.columns[column.name]


class MappedShards:
    def __init__(self, maps: MemoryMaps, shards: Sequence[Shard]) -> None:
        self._maps, self._shards = maps, shards
        sizes = np.array([shard.rows for shard in shards])
        self._firsts = sizes.cumsum() - sizes
        self._gatherers: dict[Column, _Gatherer | None] = {}
        #: Columns whose pieces begin at the same positions share the search for them.
        self._begins = {self._firsts.tobytes(): self._firsts}
        self._last: tuple[Sequence[Column], list[_Gatherer], list[Column]] = ((), [], [])

    def divide(self, columns: Sequence[Column]) -> tuple[Sequence[_Gatherer], Sequence[Column]]:
        """The gatherers of the columns that can be mapped, and the other columns."""
        if (last := self._last)[0] is not columns:
            found = {column: self._gatherer(column) for column in columns}
            others = [column for column, gatherer in found.items() if gatherer is None]
            last = self._last = (
                columns,
                [gatherer for gatherer in found.values() if gatherer],
                others,
            )
        return last[1:]

    def gather(
        self, gatherers: Sequence[_Gatherer], shard: Array, row: Integers, real: Flags | None
    ) -> Arrays:
        shaped = self._firsts.take(shard) + row
        position, arrays, pieces = shaped.ravel(), {}, dict[int, Integers]()
        for gatherer in gatherers:
            if (piece := pieces.get(id(gatherer.begins))) is None:
                if gatherer.begins is self._firsts:
                    piece = np.broadcast_to(shard, shaped.shape).astype(np.int64).ravel()
                else:
                    piece = gatherer.begins.searchsorted(position, "right") - 1
                pieces[id(gatherer.begins)] = piece
            rows = gatherer.gather(piece, position).reshape(shaped.shape + gatherer.column.shape)
            if real is not None:
                rows[~real] = 0
            arrays[gatherer.column.name] = rows
        return arrays

    def _gatherer(self, column: Column) -> _Gatherer | None:
        if column not in self._gatherers:
            try:
                self._gatherers[column] = self._new_gatherer(column)
            except MemoryError:  # The system gives no more maps.
                self._gatherers[column] = None
        return self._gatherers[column]

    def _new_gatherer(self, column: Column) -> _Gatherer | None:
        shards = []
        for shard in self._shards:
            if (mapped := self._maps.column(shard, column)) is None:
                return None
            shards.append(mapped)
        gatherer = _Gatherer(column, shards, self._firsts)
        gatherer.begins = self._begins.setdefault(gatherer.begins.tobytes(), gatherer.begins)
        return gatherer
