"""Reading a column of packets: as rows, at any size, or as the packets themselves."""

import copy
import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from collector._types import Array
from collector.formats.frames import codec as frame_codecs
from collector.formats.frames.decode import Shape, Targets, decode_group
from collector.formats.frames.packets import FrameFormat, Group, Packets, parse_frames
from collector.schema.columns import Column
from collector.storage import codecs
from collector.storage.blocks import BlockReader, bad_block
from collector.storage.column_reader import Block, Coding, ColumnReader, Wanted

#: What an encoder may add to a side.
_MOST_PADDING = 63


def targets_of(wanted: Sequence[Wanted]) -> Targets:
    targets: dict[int, list[Array]] = {}
    for first, step, out in wanted:
        for number, frame in enumerate(out):
            targets.setdefault(first + number * step, []).append(frame)
    return targets


class PacketCoding(NamedTuple):
    """Blocks of packets. Frames are scaled to the size of the arrays that they go to."""

    column_name: str
    format: FrameFormat
    #: These two are as in `FrameReader`.
    shape: Shape
    nearest: bool = False

    def decode(self, where: str, block: Block, data: memoryview, wanted: Sequence[Wanted]) -> None:
        try:
            group = _checked_group(block, data)
            decode_group(self.format, self.shape, group, targets_of(wanted), self.nearest)
        except codecs.DECODE_ERRORS as error:
            raise bad_block(where, self.column_name, block.row, error) from error


def _checked_group(block: Block, data: memoryview) -> Group:
    if codecs.crc32(data) != block.crc:
        raise ValueError("its checksum is wrong")
    return Group.parse(data, block.rows, block.skip)


class FrameReader(ColumnReader):
    """A column whose rows are decoded one by one."""

    planned = True

    format: FrameFormat
    #: The shape of a stored row. `column` has another once it is resized.
    shape: Shape
    #: As measured while writing; None if it was not.
    measured_psnr: float | None = None
    #: Whether resizing picks pixels, where it would otherwise average them.
    nearest = False

    @property
    def psnr(self) -> float | None:
        return self.measured_psnr if self.format.codec in frame_codecs.LOSSY else math.inf

    def resized(self, column: Column, nearest: bool = False) -> "FrameReader":
        """A reader that scales while it decodes."""
        other = copy.copy(self)
        other.column, other.nearest, other.kept = column, nearest, {}
        if self.stored is not None and isinstance(coding := self.stored.coding, PacketCoding):
            other.stored = self.stored._replace(coding=coding._replace(nearest=nearest))
        return other

    def packets(self, start: int, stop: int) -> Packets | None:
        """These rows as they are stored; None if no shard could hold them so."""
        return None


class PacketReader(FrameReader, BlockReader):
    """An encoded column of one of our shards."""

    def _layout_problem(self) -> str | None:
        codec, self.shape = self.layout.codec, self.column.shape
        if codec not in frame_codecs.STORED or not frame_codecs.suits(codec, self.column):
            return f"has the unsuitable codec {codec!r}"
        try:
            self.format, self.measured_psnr = parse_frames(codec, self.layout.frames)
        except ValueError as error:
            return f"has no valid description of its frames ({error})"
        most = _MOST_PADDING * (codec in frame_codecs.VIDEO)
        size = self.format.shown_size
        if not all(0 <= a - b <= most for a, b in zip(size, self.shape, strict=False)):
            return f"has frames of size {size}"
        return None

    def _decoded_limits(self, size: int, rows: int, skip: int) -> tuple[int, int]:
        return max(size, 4 * (rows + skip)), size

    def _coding(self) -> Coding:
        return PacketCoding(self.column.name, self.format, self.shape)

    def packets(self, start: int, stop: int) -> Packets | None:
        if self.column.shape != self.shape:
            return None
        first, last = (bisect_right(self.starts, row) - 1 for row in (start, stop - 1))
        groups = []
        for block, data in self.stored_blocks(first, last + 1):
            try:
                groups.append(_checked_group(self.block(block), data))
            except ValueError as error:
                raise self.bad_block(block, error) from error
        whole = Packets(self.format, groups, self.measured_psnr)
        return whole[start - self.starts[first] : stop - self.starts[first]]
