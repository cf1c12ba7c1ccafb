"""Encoded rows in memory. Cutting and joining them encodes nothing again."""

import base64
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, cast

import numpy as np

from collector._types import Array, Integers, Json, JsonObject
from collector.formats.frames.codec import LOSSY, MAX_SIDE, VIDEO
from collector.formats.frames.orientation import ORIENTATIONS, UPRIGHT, turned
from collector.schema.columns import concatenate_rows, size_of
from collector.storage.encodings import prefixed, unprefixed
from collector.storage.folder import Buffer

#: Frames that each stand alone share a block until it has this size.
_STILL_BLOCK_BYTES = 2**14
_MAX_EXTRADATA = 2**16
#: Stands for no error at all, which JSON cannot spell.
_MAX_PSNR = 100.0


class FrameFormat(NamedTuple):
    """What a decoder needs beside the packets. A video's `size` may exceed that of its rows."""

    codec: str
    size: tuple[int, int]
    extradata: bytes = b""
    #: FFmpeg's numbers, for a stream that does not state them. The defaults mean "unspecified".
    color_range: int = 0
    colorspace: int = 2
    #: How a decoded frame is turned to give its row. `size` is that before it is turned.
    orientation: int = UPRIGHT
    #: Whether an image file's red and blue change places in its row.
    bgr: bool = False
    #: For a depth video, FFmpeg's name for the grey format of its codes. No shard holds one.
    grey: str = ""

    @property
    def shown_size(self) -> tuple[int, ...]:
        return turned(self.size, self.orientation)

    def describe(self, psnr: float | None) -> JsonObject:
        """The field `frames` of a layout."""
        extradata = base64.b64encode(self.extradata).decode()
        colors = {"color_range": self.color_range, "colorspace": self.colorspace}
        frames = {"size": self.size, "extradata": extradata, **colors, "psnr": psnr}
        # A shard with one of these has a later version of the format.
        frames |= {"orientation": self.orientation} if self.orientation != UPRIGHT else {}
        return frames | ({"bgr": True} if self.bgr else {})


def parse_frames(codec: str, frames: Json) -> tuple[FrameFormat, float | None]:
    """The inverse of `FrameFormat.describe`. Raises ValueError for anything else."""
    try:
        (height, width), psnr = frames["size"], frames["psnr"]
        numbers = height, width, frames["color_range"], frames["colorspace"]
        limits = (MAX_SIDE, MAX_SIDE, 2, 32)
        extradata = base64.b64decode(frames["extradata"], validate=True)
        orientation, bgr = frames.get("orientation", UPRIGHT), frames.get("bgr", False)
        if (
            all(type(n) is int and 0 <= n <= most for n, most in zip(numbers, limits, strict=True))
            and len(extradata) <= _MAX_EXTRADATA
            and (psnr is None or (type(psnr) in (int, float) and 0 <= psnr <= _MAX_PSNR))
            and (type(orientation), type(bgr)) == (int, bool)
            and orientation in ORIENTATIONS
            and (not bgr or codec in ("jpeg", "png"))
        ):
            format = FrameFormat(codec, (height, width), extradata, *numbers[2:])
            return format._replace(orientation=orientation, bgr=bgr), psnr
    except (LookupError, TypeError) as error:
        raise ValueError(repr(error)) from error
    raise ValueError("a number is out of range")


def psnr_of(squared_error: float) -> float:
    """In dB, from the mean squared error of uint8 values. NaN stays NaN, and so meets no floor."""
    return min(round(10 * math.log10(255**2 / max(squared_error, 1e-12)), 2), _MAX_PSNR)


def mean_psnr(measured: Iterable[tuple[float | None, int]]) -> float | None:
    """The PSNR of all rows together, given that of some and their number."""
    errors = [(255**2 / 10 ** (psnr / 10), rows) for psnr, rows in measured if psnr is not None]
    rows = sum(count for _, count in errors)
    return psnr_of(sum(error * count for error, count in errors) / rows) if rows else None


class Group(NamedTuple):
    """The packets of one block. The first `skip` are no rows: later frames only depend on them."""

    packets: Sequence[Buffer]
    skip: int = 0

    @property
    def rows(self) -> int:
        return len(self.packets) - self.skip

    def values(self) -> Sequence[Buffer]:
        """What is stored for each row. The first holds the skipped packets too."""
        packets, first = self.packets, self.skip + 1
        return [prefixed(packets[:first]), *packets[first:]] if self.skip else packets

    @classmethod
    def parse(cls, data: memoryview, rows: int, skip: int) -> "Group":
        values = unprefixed(data, rows)
        return cls([*unprefixed(values[0], skip + 1), *values[1:]] if skip else values, skip)


class Packets:
    """Stands for the rows of a column wherever arrays are on their way to a shard."""

    def __init__(
        self, format: FrameFormat, groups: Sequence[Group], psnr: float | None = None
    ) -> None:
        self.format, self.groups = format, groups
        #: Measured on a sample when the rows were encoded; None if that is not known.
        self.psnr = psnr if format.codec in LOSSY else None
        self._starts = [0, *accumulate(group.rows for group in groups)]
        self.nbytes = sum(len(packet) + 4 for group in groups for packet in group.packets)

    @classmethod
    def of_stills(cls, format: FrameFormat, packets: Iterable[Buffer]) -> "Packets":
        groups: list[list[Buffer]] = []
        size = _STILL_BLOCK_BYTES
        for packet in packets:
            if size + len(packet) > _STILL_BLOCK_BYTES:
                groups.append([])
                size = 0
            groups[-1].append(packet)
            size += len(packet)
        return cls(format, list(map(Group, groups)))

    @classmethod
    def of_video(
        cls, format: FrameFormat, frames: Integers, keys: Integers, packet: Callable[[int], Buffer]
    ) -> "Packets":
        """These frames of a stream without B-frames, given the key frame that each one needs."""
        cuts = np.flatnonzero((np.diff(frames) != 1) | (np.diff(keys) != 0)) + 1
        groups = []
        for low, high in pairwise([0, *cuts.tolist(), len(frames)]):
            key, first, last = int(keys[low]), int(frames[low]), int(frames[high - 1])
            groups.append(Group(list(map(packet, range(key, last + 1))), first - key))
        return cls(format, groups)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, rows: slice) -> "Packets":
        start, stop, _ = rows.indices(len(self))
        return Packets(self.format, list(self._groups(start, stop)), self.psnr)

    def _groups(self, start: int, stop: int) -> Iterator[Group]:
        number = bisect_right(self._starts, start) - 1
        while start < stop:
            (packets, skip), first = self.groups[number], self._starts[number]
            low, high = skip + start - first, skip + stop - first
            is_video = self.format.codec in VIDEO
            yield Group(packets[:high], low) if is_video else Group(packets[low:high])
            number += 1
            start = self._starts[number]


def join_packets(pieces: Sequence[Packets | None]) -> Packets | None:
    """None unless all pieces are there, and have one format."""
    there = [piece for piece in pieces if piece is not None]
    if len(there) < len(pieces) or len({piece.format for piece in there}) != 1:
        return None
    groups = [group for piece in there for group in piece.groups]
    return Packets(there[0].format, groups, mean_psnr((p.psnr, len(p)) for p in there))


def join_rows(pieces: Sequence[Array | Packets]) -> Array | Packets:
    """The pieces are all arrays, or all packets of one format."""
    if isinstance(pieces[0], Packets):
        return cast(Packets, join_packets(cast(Sequence[Packets], pieces)))
    return concatenate_rows(cast(Sequence[Array], pieces))


def rows_size(rows: Array | Packets) -> int:
    return rows.nbytes if isinstance(rows, Packets) else size_of(rows)
