"""Reading a column of packets: as rows, at any size, or as the packets themselves."""

import copy
import math
from bisect import bisect_right
from collections.abc import Sequence

from collector._types import Array
from collector.formats.frames import codec as frame_codecs
from collector.formats.frames.decode import Shape, Targets, decode_group
from collector.formats.frames.packets import FrameFormat, Group, Packets, parse_frames
from collector.schema.columns import Column
from collector.storage import codecs
from collector.storage.blocks import BlockReader
from collector.storage.cache import BlockCache
from collector.storage.column_reader import ColumnReader, Wanted

#: What an encoder may add to a side.
_MOST_PADDING = 63


class FrameReader(ColumnReader):
    """A column whose rows are decoded one by one. A subclass gives `decode_into`."""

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
        return other

    def decode_into(self, block: int, data: memoryview, targets: Targets) -> None:
        raise NotImplementedError

    def packets(self, start: int, stop: int) -> Packets | None:
        """These rows as they are stored; None if no shard could hold them so."""
        return None

    def fill(
        self, block: int, data: memoryview, wanted: Sequence[Wanted], cache: BlockCache | None
    ) -> None:
        if self.filled_whole(block, data, wanted, cache):
            return
        targets: dict[int, list[Array]] = {}
        for first, step, out in wanted:
            for number, frame in enumerate(out):
                targets.setdefault(first + number * step, []).append(frame)
        self.decode_into(block, data, targets)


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

    def decode_into(self, block: int, data: memoryview, targets: Targets) -> None:
        try:
            decode_group(self.format, self.shape, self._group(block, data), targets, self.nearest)
        except codecs.DECODE_ERRORS as error:
            raise self.bad_block(block, error) from error

    def packets(self, start: int, stop: int) -> Packets | None:
        if self.column.shape != self.shape:
            return None
        first, last = (bisect_right(self.starts, row) - 1 for row in (start, stop - 1))
        groups = []
        for block, data in self.stored_blocks(first, last + 1):
            try:
                groups.append(self._group(block, data))
            except ValueError as error:
                raise self.bad_block(block, error) from error
        whole = Packets(self.format, groups, self.measured_psnr)
        return whole[start - self.starts[first] : stop - self.starts[first]]

    def _group(self, block: int, data: memoryview) -> Group:
        _, _, crc, rows, _, skip = self.block(block)
        if codecs.crc32(data) != crc:
            raise ValueError("its checksum is wrong")
        return Group.parse(data, rows, skip)
