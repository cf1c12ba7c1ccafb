"""The block reader: one column of a shard, the same for every format."""

import functools
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from collector._types import Array
from collector.errors import CorruptShardError
from collector.schema.columns import Column
from collector.schema.manifest import BLOCK_FIELDS, BlockTable
from collector.storage import codecs, encodings
from collector.storage.column_reader import (
    Block,
    Coding,
    ColumnReader,
    StoredColumn,
    Wanted,
    copy_wanted,
    wanted_range,
)
from collector.storage.folder import Folder
from collector.storage.joining import join_ranges

MAX_BLOCK_BYTES = 2**30
_FIELDS = len(BLOCK_FIELDS)
_OFFSET, _SIZE, _CRC, _ROWS, _DECODED, _SKIP = range(_FIELDS)
#: Shards with equal codings share one object, so that a pickled plan holds it once.
_shared: Callable[[Any], Coding] = functools.lru_cache(maxsize=256, typed=True)(
    lambda coding: coding
)


def damaged(where: str, problem: str) -> CorruptShardError:
    """The error for a file whose bytes are wrong. Its `path` says which file."""
    return CorruptShardError(
        f"{where} is damaged: {problem}. Restore it from a copy, or run `collector verify "
        f'--quarantine` on its folder to save what is intact; on_error="skip" reads past it.',
        path=where,
    )


def bad_block(where: str, column: str, row: int, problem: object) -> CorruptShardError:
    return damaged(where, f"column {column!r} has a bad block at row {row} ({problem})")


class ValueCoding(NamedTuple):
    """Blocks that hold a column's values, with the fields of its `BlockTable`."""

    column: Column
    codec: str
    encoding: str
    width: int

    def decode(self, where: str, block: Block, data: memoryview, wanted: Sequence[Wanted]) -> None:
        try:
            if codecs.crc32(data) != block.crc:
                raise ValueError("its checksum is wrong")
            if self.encoding == "raw":
                return self._decode_wanted(block, data, wanted)
            plain = codecs.decode(self.codec, data, block.decoded)[block.skip :]
            rows = encodings.to_rows(self.encoding, self.column, self.width, block.rows, plain)
        except codecs.DECODE_ERRORS as error:
            raise bad_block(where, self.column.name, block.row, error) from error
        copy_wanted(rows, wanted)

    def _decode_wanted(self, block: Block, data: memoryview, wanted: Sequence[Wanted]) -> None:
        """Decode no further than the last wanted row, and if possible straight into the result."""
        column, codec, decoded, skip = self.column, self.codec, block.decoded, block.skip
        first, step, out = wanted[0]
        if len(out) == block.rows or (len(wanted) == 1 and (step == 1 or len(out) == 1)):
            flat = out.reshape(-1).view(np.uint8)
            codecs.decode_into(codec, data, decoded, skip + first * column.row_bytes, flat)
            return copy_wanted(out, wanted[1:])
        first, stop = wanted_range(wanted)
        low, high = skip + first * column.row_bytes, skip + stop * column.row_bytes
        rows: Array = codecs.decode_range(codec, data, decoded, low, high).view(column.dtype)
        copy_wanted(rows.reshape(-1, *column.shape), wanted, first)


class BlockReader(ColumnReader):
    """Building it checks the column's block table, and reads nothing."""

    planned = True
    stored: StoredColumn

    def __init__(
        self, folder: Folder, name: str, size: int, rows: int, column: Column, layout: BlockTable
    ) -> None:
        self.layout, self._where = layout, folder.where(name)
        super().__init__(column, [0, *accumulate(layout.blocks[_ROWS::_FIELDS])])
        problem = self._layout_problem() or self._table_problem(size, rows)
        if problem:
            raise damaged(self._where, f"column {column.name!r} {problem}")
        self.table = np.frombuffer(layout.blocks, np.int64).reshape(-1, _FIELDS)
        self.stored = StoredColumn(folder, name, _shared(self._coding()))

    def _coding(self) -> Coding:
        return ValueCoding(self.column, self.layout.codec, self.layout.encoding, self.layout.width)

    def _layout_problem(self) -> str | None:
        codec, encoding, _, width, _ = self.layout
        if type(codec) is not str or codec not in codecs.MAX_RATIO:
            return f"has the unknown codec {codec!r}"
        if type(encoding) is not str or not encodings.suits(encoding, self.column):
            return f"has the unsuitable encoding {encoding!r}"
        if type(width) is not int or (width < 1 and encoding.startswith("utf")):
            return f"has the text width {width!r}"
        return None

    def _decoded_limits(self, size: int, rows: int, skip: int) -> tuple[int, int]:
        """The least and the most bytes that a block of `size` stored ones can claim."""
        codec, encoding, _, width, _ = self.layout
        needed = skip + encodings.least_bytes(encoding, self.column, width, rows)
        return needed, min(MAX_BLOCK_BYTES, size * codecs.MAX_RATIO[codec])

    def _table_problem(self, file_size: int, rows: int) -> str | None:
        blocks, end = self.layout.blocks, 0
        if len(blocks) % _FIELDS or self.starts[-1] != rows:
            return f"has blocks for {self.starts[-1]} rows, not {rows}"
        for at in range(0, len(blocks), _FIELDS):
            offset, size, _, count, decoded, skip = blocks[at : at + _FIELDS]
            if offset < end or size < 1 or offset + size > file_size or count < 1 or skip < 0:
                return "has a block out of order or outside the file"
            needed, most = self._decoded_limits(size, count, skip)
            if not needed <= decoded <= most:
                return f"claims {max(needed, decoded)} bytes, more than its block can hold"
            end = offset + size
        return None

    def block(self, block: int) -> Block:
        crc, rows, decoded, skip = self.table[block, _CRC:].tolist()
        return Block(crc, rows, decoded, skip, self.starts[block])

    def byte_range(self, block: int) -> tuple[int, int]:
        """The offset and the size of a block in the file."""
        blocks = self.layout.blocks
        return blocks[block * _FIELDS + _OFFSET], blocks[block * _FIELDS + _SIZE]

    def stored_blocks(self, first: int, stop: int) -> Iterator[tuple[int, memoryview]]:
        """Yield the number and the unchecked bytes of blocks, with one read for adjacent ones."""
        if first >= stop:
            return
        offsets, sizes = self.table[first:stop, :_CRC].T
        firsts, ends = join_ranges(offsets, offsets + sizes, 0, MAX_BLOCK_BYTES)
        requests = pairwise([*(firsts + first).tolist(), stop])
        for (low, high), end in zip(requests, ends.tolist(), strict=True):
            begin = self.byte_range(low)[0]
            data = memoryview(self.stored.folder.read(self.stored.name, begin, end - begin))
            for block in range(low, high):
                offset, size = self.byte_range(block)
                yield block, data[offset - begin : offset - begin + size]

    def decode(self, block: int, data: memoryview, wanted: Sequence[Wanted]) -> None:
        """Fill the wanted arrays from the bytes of a block, wherever those came from."""
        self.stored.coding.decode(self._where, self.block(block), data, wanted)

    def stored_bytes(self) -> int:
        return sum(self.layout.blocks[_SIZE::_FIELDS])

    def bad_block(self, block: int, problem: object) -> CorruptShardError:
        return bad_block(self._where, self.column.name, self.starts[block], problem)
