"""A camera's JPEG or PNG files: each is checked against the first, and none is changed."""

from collections.abc import Callable

import numpy as np

from collector._types import Array, Integers
from collector.errors import SchemaError
from collector.formats.containers.images import Header, decode_image, decode_images, header_of
from collector.formats.frames.codec import MAX_SIDE, suits
from collector.formats.frames.orientation import turned
from collector.formats.frames.packets import FrameFormat, Packets
from collector.schema.columns import Column
from collector.sources.sensors.columns import Values
from collector.storage.folder import Buffer

_JPEG_MODES = {"RGB": (3,), "L": ()}
_PNG_HEADER_BYTES = 33
_ENDS = {"jpeg": b"\xff\xd9", "png": b"IEND"}
#: The markers of the JPEG segments that hold the size.
_START_OF_FRAME = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


class Stills:
    """What all files of one camera are like. `label` names it in errors."""

    def __init__(self, label: str, first: bytes) -> None:
        self._label = label
        self._header = header = self._header_of(first)
        self._prefix = _prefix(first, header)
        self.check(first)
        self.format = FrameFormat(header.codec, header.size, orientation=header.orientation)
        if header.codec == "jpeg":
            self.dtype = np.dtype(np.uint8)
            self.shape = (*turned(header.size, header.orientation), *_JPEG_MODES[header.mode])
        else:
            pixels = self._decoded([first])
            self.dtype, self.shape = pixels.dtype, pixels.shape[1:]
        if not suits(header.codec, Column("frame", self.dtype, self.shape)):
            raise SchemaError(f"{label} gives {_described(header)}, which cannot be stored.")

    def check(self, data: bytes) -> None:
        """Raise unless `data` is a whole file like the first. Most begin with the same bytes."""
        if not data.startswith(self._prefix):
            if (header := self._header_of(data)) != self._header:
                raise SchemaError(
                    f"{self._label} gave {_described(header)} after {_described(self._header)}. A "
                    "column's frames must be alike: set the camera back, or use another name."
                )
            self._prefix = _prefix(data, header)
        if data.rfind(_ENDS[self._header.codec], len(self._prefix)) < 0:
            raise CutFrameError(f"{self._label} gave a {self._header.codec} file that is cut off.")

    def values(self, file: Callable[[int], Buffer]) -> Values:
        """`file` gives the bytes of a value by its number."""

        def read(numbers: Integers) -> Array:
            return self._decoded([bytes(file(number)) for number in numbers.tolist()])

        def packets(numbers: Integers) -> Packets:
            return Packets.of_stills(self.format, map(file, numbers.tolist()))

        return Values(self.shape, self.dtype, read, packets)

    def _decoded(self, files: list[bytes]) -> Array:
        try:
            return decode_images(files, decode_image)
        except (OSError, SyntaxError, ValueError) as error:
            raise SchemaError(f"{self._label} gave a damaged frame: {error}.") from error

    def _header_of(self, data: bytes) -> Header:
        from PIL import Image

        try:
            header = header_of(data)
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
            header = None
        if header is None or header.codec not in _ENDS:
            raise SchemaError(
                f"{self._label} gave {len(data):,} bytes that begin with {data[:8]!r}, which are "
                f"no JPEG or PNG file. Give other frames as arrays."
            )
        if max(header.size) > MAX_SIDE or (
            header.codec == "jpeg" and header.mode not in _JPEG_MODES
        ):
            raise SchemaError(
                f"{self._label} gave {_described(header)}, but a frame may have {MAX_SIDE:,} "
                "pixels a side, and a JPEG file must be RGB or grey."
            )
        return header


class CutFrameError(SchemaError):
    """A camera on a busy bus loses the end of a frame now and then."""


def _described(header: Header) -> str:
    return f"a {header.codec} frame of {header.size[1]}x{header.size[0]} ({header.mode})"


def _prefix(data: bytes, header: Header) -> bytes:
    """The start of a file, up to the end of its size."""
    if header.codec == "png":
        return data[:_PNG_HEADER_BYTES]
    at = 2
    while at + 4 <= len(data) and data[at] == 0xFF:
        marker = data[at + 1]
        at += 1 if marker == 0xFF else 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        if marker in _START_OF_FRAME:
            return data[:at]
    return data[: data.rfind(b"\xff\xda")]
