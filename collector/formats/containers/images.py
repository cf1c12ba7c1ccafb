"""Frames out of encoded images."""

import io
import struct
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from collector._types import Array
from collector.formats.containers.lazy import Lazy, LazyColumn, ReadPackets, length
from collector.formats.containers.path import SourcePath
from collector.formats.frames.codec import suits
from collector.formats.frames.decode import image_pixels
from collector.formats.frames.orientation import ORIENTATIONS, UPRIGHT, shown
from collector.formats.frames.packets import FrameFormat, Packets
from collector.schema.columns import Column

if TYPE_CHECKING:
    from PIL.Image import Image

_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP", "BMP")
_ORIENTATION_TAG = 0x0112
#: The names of the chunks in which a PNG file may state an orientation.
_PNG_METADATA = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")


class Header(NamedTuple):
    """What an image file says of itself. `size` is the stored height and width."""

    codec: str
    size: tuple[int, int]
    mode: str
    orientation: int


def is_image(data: bytes) -> bool:
    return (
        data.startswith((b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*")) or data[8:12] == b"WEBP"
    )


def open_image(data: bytes) -> "Image":
    from PIL import Image

    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _orientation(image: "Image") -> int:
    try:
        found = image.getexif().get(_ORIENTATION_TAG, UPRIGHT)
    except (SyntaxError, ValueError, struct.error):  # The pixels are whole without it.
        return UPRIGHT
    return int(found) if found in ORIENTATIONS else UPRIGHT


def header_of(data: bytes) -> Header:
    with open_image(data) as image:
        # To look for a PNG file's orientation, Pillow decodes all of it.
        may_turn = image.format != "PNG" or any(name in data for name in _PNG_METADATA)
        orientation = _orientation(image) if may_turn else UPRIGHT
        return Header(str(image.format).lower(), image.size[::-1], image.mode, orientation)


def decode_image(data: bytes) -> Array:
    """Turned as its EXIF says, which Hugging Face's `datasets` and OpenCV do too."""
    with open_image(data) as image:
        return shown(image_pixels(image), _orientation(image))


def decode_images(
    items: Iterable[bytes | np.ndarray], decode: Callable[[bytes], Array] = decode_image
) -> Array:
    return np.ascontiguousarray(np.stack([decode(bytes(item)) for item in items]))


def decoded(
    file: SourcePath,
    name: str,
    encoded: LazyColumn,
    decode: Callable[[bytes], Array] = decode_image,
) -> LazyColumn:
    """A column of encoded images as frames, in the shape of the first."""

    def read(start: int, stop: int) -> Array:
        with file.reading(f"the images {name!r}"):
            frames = decode_images(encoded[start:stop], decode)
            if start and frames.shape[1:] != first.shape[1:]:
                raise ValueError(
                    f"their shape changes from {first.shape[1:]} to {frames.shape[1:]}"
                )
            return frames

    first = read(0, 1)
    packets = image_packets(file, name, encoded, first[0])
    return Lazy((length(encoded), *first.shape[1:]), first.dtype, read, packets)


def image_packets(
    file: SourcePath, name: str, encoded: LazyColumn, like: Array
) -> ReadPackets | None:
    """Takes image files as they are, if all are like the first, which decodes to `like`."""

    def packets(start: int, stop: int) -> Packets | None:
        values = encoded[start:stop]
        if any(item is None for item in values):
            return None
        items = list(map(bytes, values))
        with file.reading(f"the images {name!r}"):
            alike = all(header_of(item) == first for item in items)
        return Packets.of_stills(format, items) if alike else None

    if (item := encoded[0:1][0]) is None:
        return None
    first = header_of(bytes(item))
    format = FrameFormat(first.codec, first.size, orientation=first.orientation)
    column = Column(name, like.dtype, like.shape)
    return packets if first.codec in ("jpeg", "png") and suits(first.codec, column) else None


def reformatted(
    packets: ReadPackets | None, change: Callable[[FrameFormat], FrameFormat]
) -> ReadPackets | None:
    """The same files, for a source whose own reader shows them in another way."""
    if packets is None:
        return None

    def read(start: int, stop: int) -> Packets | None:
        found = packets(start, stop)
        return None if found is None else Packets(change(found.format), found.groups)

    return read
