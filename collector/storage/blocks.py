"""The block reader: one column of a shard, the same for every format."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from collector._types import Array
from collector.errors import CorruptShardError
from collector.schema.columns import Column
from collector.schema.manifest import BLOCK_FIELDS, BlockTable
from collector.storage import codecs, encodings
from collector.storage.cache import BlockCache
from collector.storage.column_reader import ColumnReader, Wanted, copy_wanted, wanted_range
from collector.storage.folder import Folder

MAX_BLOCK_BYTES = 2**30
_FIELDS = len(BLOCK_FIELDS)
_OFFSET, _SIZE, _CRC, _ROWS, _DECODED, _SKIP = range(_FIELDS)


def damaged(where: str, problem: str) -> CorruptShardError:
    """The error for a file whose bytes are wrong. Its `path` says which file."""
    return CorruptShardError(
        f"{where} is damaged: {problem}. Restore it from a copy, or run `collector verify "
        f'--quarantine` on its folder to save what is intact; on_error="skip" reads past it.',
        path=where,
    )


class BlockReader(ColumnReader):
    """Building it checks the column's block table, and reads nothing."""

    def __init__(
        self, folder: Folder, name: str, size: int, rows: int, column: Column, layout: BlockTable
    ) -> None:
        self.file, self.layout, self._where = (folder, name), layout, folder.where(name)
        self._folder, self._name = folder, name
        super().__init__(column, [0, *accumulate(layout.blocks[_ROWS::_FIELDS])])
        problem = self._layout_problem() or self._table_problem(size, rows)
        if problem:
            raise self._damaged(problem)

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

    def block(self, block: int) -> Sequence[int]:
        """Its `BLOCK_FIELDS`."""
        return self.layout.blocks[block * _FIELDS : (block + 1) * _FIELDS]

    def stored_blocks(self, first: int, stop: int) -> Iterator[tuple[int, memoryview]]:
        """Yield the number and the unchecked bytes of blocks, with one read for adjacent ones."""
        ranges = [self.byte_range(block) for block in range(first, stop)]
        breaks = [at for at in range(1, len(ranges)) if ranges[at][0] != sum(ranges[at - 1])]
        for low, high in pairwise([0, *breaks, len(ranges)]):
            begin, end = ranges[low][0], sum(ranges[high - 1])
            data = memoryview(self._folder.read(self._name, begin, end - begin))
            for block, (offset, size) in enumerate(ranges[low:high], first + low):
                yield block, data[offset - begin : offset - begin + size]

    def byte_range(self, block: int) -> tuple[int, int]:
        blocks = self.layout.blocks
        return blocks[block * _FIELDS + _OFFSET], blocks[block * _FIELDS + _SIZE]

    def fill(
        self, block: int, data: memoryview, wanted: Sequence[Wanted], cache: BlockCache | None
    ) -> None:
        codec, encoding, blocks, width, _ = self.layout
        _, _, crc, count, decoded, skip = blocks[block * _FIELDS : (block + 1) * _FIELDS]
        keep = cache is not None and self.worth_keeping(block, decoded, wanted, cache)
        try:
            if codecs.crc32(data) != crc:
                raise ValueError("its checksum is wrong")
            if encoding == "raw" and not keep:
                return self._decode_wanted(data, decoded, skip, wanted)
            plain = codecs.decode(codec, data, decoded)[skip:]
            rows = encodings.to_rows(encoding, self.column, width, count, plain)
        except codecs.DECODE_ERRORS as error:
            raise self.bad_block(block, error) from error
        copy_wanted(rows, wanted)
        if keep:
            self.keep(block, rows, cache)

    def _decode_wanted(
        self, data: memoryview, decoded: int, skip: int, wanted: Sequence[Wanted]
    ) -> None:
        """Decode no further than the last wanted row, and if possible straight into the result."""
        column, codec = self.column, self.layout.codec
        first, step, out = wanted[0]
        if len(wanted) == 1 and (step == 1 or len(out) == 1):
            flat = out.reshape(-1).view(np.uint8)
            return codecs.decode_into(codec, data, decoded, skip + first * column.row_bytes, flat)
        first, stop = wanted_range(wanted)
        low, high = skip + first * column.row_bytes, skip + stop * column.row_bytes
        rows: Array = codecs.decode_range(codec, data, decoded, low, high).view(column.dtype)
        copy_wanted(rows.reshape(-1, *column.shape), wanted, first)

    def stored_bytes(self) -> int:
        return sum(self.layout.blocks[_SIZE::_FIELDS])

    def bad_block(self, block: int, problem: object) -> CorruptShardError:
        return self._damaged(f"has a bad block at row {self.starts[block]} ({problem})")

    def _damaged(self, problem: str) -> CorruptShardError:
        return damaged(self._where, f"column {self.column.name!r} {problem}")
