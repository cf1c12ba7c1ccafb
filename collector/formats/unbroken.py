"""Columns that npz and HDF5 hold as one unbroken run of bytes, with no compression of theirs.

These are packets, uncompressed numbers, and text that padding would make far larger.
"""

import math
from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from collector._types import Array
from collector.formats.base import (
    LIGHT_BLOCK_BYTES,
    UNCOMPRESSED,
    BuildOptions,
    row_slices,
)
from collector.formats.frames.packets import FrameFormat, Packets
from collector.schema.columns import Column, size_of
from collector.schema.manifest import BLOCK_FIELDS, BlockTable
from collector.storage.codecs import as_bytes, crc32
from collector.storage.encodings import prefixed
from collector.storage.folder import Buffer

#: A block's bytes, its rows, and its `skip`.
Block = tuple[Buffer, int, int]


class Unbroken(NamedTuple):
    """`values` is what the container's own library is to find: the rows, or else flat bytes."""

    values: Array
    layout: BlockTable

    def placed(self, offset: int) -> BlockTable:
        """The layout in a file that has the values at `offset`."""
        return self.layout._replace(blocks=moved(self.layout.blocks, offset))


def unbroken(column: Column, values: Array | Packets, options: BuildOptions) -> Unbroken | None:
    """None for a column that the container compresses."""
    if isinstance(values, Packets):
        blocks = packet_blocks(values)
        return Unbroken(
            _flat(blocks), packet_layout(values.format, values.psnr, block_table(blocks))
        )
    if values.dtype == object:
        slices = row_slices(len(values), flat_text_rows(len(values), size_of(values)))
        return flat_text(([t.encode() for t in values[rows].flat] for rows in slices), column.shape)
    if options.codec != UNCOMPRESSED or not column.row_bytes:
        return None
    values = np.ascontiguousarray(values)
    slices = row_slices(len(values), options.rows_per_block(column.row_bytes))
    blocks = [(as_bytes(values[rows]).data, rows.stop - rows.start, 0) for rows in slices]
    return Unbroken(values, BlockTable(UNCOMPRESSED, "raw", block_table(blocks)))


def flat_text_rows(rows: int, size: int) -> int:
    """The rows of a block, for `rows` rows of text that take `size` bytes."""
    return max(1, rows * LIGHT_BLOCK_BYTES // (size + 1))


def flat_text(runs: Iterable[Sequence[bytes]], shape: tuple[int, ...]) -> Unbroken:
    """Each run has the values of one block, whose rows have `shape`."""
    blocks = [(prefixed(run), len(run) // math.prod(shape), 0) for run in runs]
    return Unbroken(_flat(blocks), BlockTable(UNCOMPRESSED, "strings", block_table(blocks)))


def packet_blocks(packets: Packets) -> list[Block]:
    return [(prefixed(group.values()), group.rows, group.skip) for group in packets.groups]


def packet_layout(format: FrameFormat, psnr: float | None, blocks: "array[int]") -> BlockTable:
    return BlockTable(format.codec, "packets", blocks, 0, format.describe(psnr))


def moved(blocks: "array[int]", distance: int) -> "array[int]":
    copy = array("q", blocks)
    np.frombuffer(copy, np.int64)[:: len(BLOCK_FIELDS)] += distance
    return copy


def block_table(blocks: Iterable[Block], offset: int = 0) -> "array[int]":
    """For blocks that lie end to end from `offset` on."""
    table = array("q")
    for data, rows, skip in blocks:
        table.extend((offset, len(data), crc32(data), rows, len(data), skip))
        offset += len(data)
    return table


def _flat(blocks: Sequence[Block]) -> Array:
    return np.frombuffer(b"".join([block[0] for block in blocks]), np.uint8)


def is_flat(format: str, layout: BlockTable) -> bool:
    """Whether the stock reader gives the column's stored bytes, and not its rows."""
    return layout.encoding == "packets" or (layout.encoding == "strings" and format != "parquet")
