"""Frames out of encoded images."""

import io
from collections.abc import Iterable

import numpy as np

from collector._types import Array
from collector.formats.containers.lazy import Lazy, LazyColumn, ReadPackets, length
from collector.formats.containers.path import SourcePath
from collector.formats.frames.codec import suits
from collector.formats.frames.packets import FrameFormat, Packets
from collector.schema.columns import Column

_FORMATS = ("JPEG", "PNG", "TIFF", "WEBP")


def is_image(data: bytes) -> bool:
    return (
        data.startswith((b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*")) or data[8:12] == b"WEBP"
    )


def decode_images(items: Iterable[bytes | np.ndarray]) -> Array:
    from PIL import Image

    frames = []
    for item in items:
        with Image.open(io.BytesIO(bytes(item)), formats=_FORMATS) as image:
            frames.append(np.asarray(image.convert("RGB") if image.mode == "P" else image))
    return np.stack(frames)


def decoded(file: SourcePath, name: str, encoded: LazyColumn) -> LazyColumn:
    """A column of encoded images as frames, in the shape of the first."""

    def read(start: int, stop: int) -> Array:
        with file.reading(f"the images {name!r}"):
            frames = decode_images(encoded[start:stop])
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
    from PIL import Image

    def kind(item: bytes) -> tuple[str | None, tuple[int, int], str]:
        with Image.open(io.BytesIO(item), formats=_FORMATS) as image:
            return image.format, image.size, image.mode

    def packets(start: int, stop: int) -> Packets | None:
        values = encoded[start:stop]
        if any(item is None for item in values):
            return None
        items = list(map(bytes, values))
        with file.reading(f"the images {name!r}"):
            alike = all(kind(item) == first for item in items)
        return Packets.of_stills(FrameFormat(codec, like.shape[:2]), items) if alike else None

    if (item := encoded[0:1][0]) is None:
        return None
    first = kind(bytes(item))
    codec = str(first[0]).lower()
    fits = codec in ("jpeg", "png") and suits(codec, Column(name, like.dtype, like.shape))
    return packets if fits else None
