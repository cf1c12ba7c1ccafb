"""The images of a TFDS feature: each file is converted to the declared channels and dtype."""

import io
from functools import partial

import numpy as np

from collector._optional import require
from collector._types import Array
from collector.formats.containers.images import decode_image, decoded, open_image, reformatted
from collector.formats.containers.lazy import Lazy, LazyColumn, length, packets_of, with_packets
from collector.formats.containers.path import SourcePath
from collector.formats.frames.orientation import UPRIGHT

#: libpng's weights of red, green and blue in grey, as parts of 2**15.
_GREY_WEIGHTS = (9797, 19234, 3737)
#: The bit depth and the colour type in the header of a PNG file that Pillow would cut to 8 bits.
_WIDE_PNG = (b"\x10\x02", b"\x10\x04", b"\x10\x06")


def frames(
    file: SourcePath, key: str, files: Array, dtype: np.dtype, shape: tuple[int, ...]
) -> LazyColumn:
    """As TensorFlow decodes them, which ignores EXIF. A size of -1 in `shape` is the file's."""
    if dtype == np.float32:  # A float's bytes are a PNG's four channels.
        octets = frames(file, key, files, np.dtype(np.uint8), (4,))
        size = (length(octets), *octets.shape[1:3], 1)
        return Lazy(size, dtype, lambda a, b: octets[a:b].view(dtype))
    if dtype not in (np.uint8, np.uint16):
        raise ValueError(f"its images should be uint8, uint16 or float32, but are declared {dtype}")
    rows = decoded(file, key, files, partial(_decode, dtype, max((0, *shape[-1:]))))
    if (packets := packets_of(rows)) is not None:
        stored = decode_image(files[0])
        if stored.dtype != dtype or (*stored.shape, 1)[2] != rows.shape[3]:
            packets = None
    return with_packets(
        rows, reformatted(packets, lambda format: format._replace(orientation=UPRIGHT))
    )


def _decode(dtype: np.dtype, channels: int, data: bytes) -> Array:
    pixels = _stored(data, dtype, channels)
    has_alpha = pixels.shape[2] in (2, 4)
    colors = pixels[..., :-1] if has_alpha else pixels
    channels = channels or pixels.shape[2]
    if channels < 3 and colors.shape[2] == 3:
        rounding = 2**14 if colors.dtype == np.uint16 else 0
        colors = ((colors @ _GREY_WEIGHTS + rounding) // 2**15).astype(colors.dtype)[..., None]
    elif channels >= 3 and colors.shape[2] == 1:
        colors = colors.repeat(3, 2)
    if channels in (2, 4):
        opaque = np.full_like(colors[..., :1], np.iinfo(colors.dtype).max)
        colors = np.dstack([colors, pixels[..., -1:] if has_alpha else opaque])
    if colors.dtype == dtype:
        return colors
    return colors.astype(dtype) * 257 if dtype == np.uint16 else (colors >> 8).astype(dtype)


def _stored(data: bytes, dtype: np.dtype, channels: int) -> Array:
    """uint8 or uint16 of shape (H, W, C): grey or RGB, with or without alpha."""
    with open_image(data) as image:
        if image.format == "PNG" and dtype == np.uint16 and data[24:26] in _WIDE_PNG:
            return _wide_png(data)
        if channels == 1:
            image.draft("L", None)  # A JPEG file holds its grey as a plane of its own.
        if image.mode.startswith("I"):
            return np.asarray(image, np.uint16)[..., None]
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        # A colour that is marked as transparent adds a channel only where one is asked for.
        mode += "A" * (image.has_transparency_data and (image.mode != mode or channels in (2, 4)))
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))


def _wide_png(data: bytes) -> Array:
    av = require("av", purpose="Reading PNG files of several 16-bit channels")
    with av.open(io.BytesIO(data), format="png_pipe") as file:
        frame = next(file.decode(video=0))
    plane, channels = frame.planes[0], len(frame.format.components)
    shape, steps = (frame.height, frame.width, channels), (plane.line_size, 2 * channels, 2)
    return np.ndarray(shape, ">u2", plane, 0, steps).astype(np.uint16)
