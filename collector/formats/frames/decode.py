"""Decoding packets into rows. Whatever is wrong with a packet is a ValueError."""

import io
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from collector._types import Array
from collector.formats.frames import delta
from collector.formats.frames.codec import BT601, FULL_RANGE, VIDEO, library, one_thread
from collector.formats.frames.orientation import UPRIGHT, shown, turned
from collector.formats.frames.packets import FrameFormat, Group
from collector.formats.frames.resize import resize_frame
from collector.storage.folder import Buffer

if TYPE_CHECKING:
    from PIL.Image import Image

#: By row of a block, the arrays that get its frame. They may have another height and width.
Targets: TypeAlias = Mapping[int, Sequence[Array]]
Shape: TypeAlias = tuple[int, ...]

_DECODERS = {"av1": "libdav1d"}
_DECODERS_KEPT = 8
#: NumPy lets go of the GIL for any copy. Getting it back takes longer than one of this size.
_QUICK_COPY_BYTES = 2**18
#: A second number for BT.601, which PyAV before 17 takes to mean: keep the last matrix.
_DEFAULT_MATRIX = 5
#: By a frame's matrix, that to convert it with: BT.709, FCC, SMPTE 240M, BT.2020 or BT.601.
_MATRICES = {1: 1, 4: 4, 7: 7, 9: 9, 10: 9} | dict.fromkeys((0, 2, 3, 5, 6), BT601)


class NoFrameError(ValueError):
    """The decoder took the packets, but gave no whole picture for a wanted row."""

    def __init__(self, message: str = "a packet gives no frame") -> None:
        super().__init__(message)


def decode_group(
    format: FrameFormat, shape: Shape, group: Group, targets: Targets, nearest: bool = False
) -> None:
    """Decode as far as the last wanted row. `shape` is that of a row before it is resized."""
    packets, skip = group
    if format.codec in VIDEO:
        timed = enumerate(packets[: skip + max(targets) + 1], -skip)
        return decode_video(format, shape, timed, targets, nearest)
    decode = {"jpeg": _decode_jpeg, "png": _decode_png, "delta": _decode_delta}[format.codec]
    for row, arrays in targets.items():
        _fill(partial(decode, format, packets[skip + row]), format, shape, arrays, nearest)


def _fill(
    decode: Callable[[Shape, Array], None],
    format: FrameFormat,
    shape: Shape,
    arrays: Sequence[Array],
    nearest: bool,
) -> None:
    """Give one frame to all its arrays. `decode` turns nothing, and resizes by averaging."""
    out, *others = arrays
    picks, orientation = nearest and out.shape != shape, format.orientation
    if picks or orientation != UPRIGHT:
        stored = np.empty(turned(shape if picks else out.shape, orientation), out.dtype)
        decode(turned(shape, orientation), stored)
        frame = shown(stored, orientation)
        out[...] = resize_frame(frame, out.shape, nearest) if picks else frame
    else:
        decode(shape, out)
    for other in others:
        other[...] = out


def _check_shape(found: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(found) != tuple(expected):
        raise ValueError(f"a frame has the size {tuple(found)}, not {tuple(expected)}")


def _store(frame: Array, out: Array) -> None:
    frame = frame.reshape(*frame.shape[:2], *out.shape[2:])
    frame = frame if frame.shape == out.shape else resize_frame(frame, out.shape[:2])
    is_plain = frame.dtype == out.dtype and frame.flags.c_contiguous and out.flags.c_contiguous
    if is_plain and out.nbytes <= _QUICK_COPY_BYTES:
        out.data.cast("B")[:] = frame.data.cast("B")
    else:
        out[...] = frame


def _decode_jpeg(format: FrameFormat, packet: Buffer, shape: Shape, out: Array) -> None:
    jpeg = library("jpeg")
    colors = "GRAY" if shape[2:] != (3,) else "BGR" if format.bgr else "RGB"
    if out.shape == shape:  # It refuses a frame that `out` cannot hold, before it decodes any.
        found = jpeg.decode_jpeg(packet, colors, buffer=out, strict=False)
        return _check_shape(found.shape[:2], shape[:2])
    _check_shape(jpeg.decode_jpeg_header(packet, strict=False)[:2], shape[:2])
    # JPEG can leave out the detail that a half, a quarter or an eighth of the size does not show.
    factor = max(n for n in (1, 2, 4, 8) if n == 1 or _divides(n, shape, out.shape))
    least = {"min_height": shape[0] // factor, "min_width": shape[1] // factor}
    _store(jpeg.decode_jpeg(packet, colors, **least, strict=False), out)


def _divides(factor: int, shape: Shape, wanted: Shape) -> bool:
    return all(n % factor == 0 and n // factor >= wanted[axis] for axis, n in enumerate(shape[:2]))


def image_pixels(image: "Image") -> Array:
    return np.asarray(image.convert("RGB") if image.mode == "P" else image)


def _decode_png(format: FrameFormat, packet: Buffer, shape: Shape, out: Array) -> None:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(packet), formats=["PNG"]) as image:
            _check_shape(image.size[::-1], shape[:2])
            frame = image_pixels(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(str(error)) from error
    if not np.can_cast(frame.dtype, out.dtype):
        raise ValueError(f"a frame is {frame.dtype}, not {out.dtype}")
    frame = frame.reshape(shape)
    _store(frame[..., ::-1] if format.bgr and shape[2:] == (3,) else frame, out)


def _decode_delta(format: FrameFormat, packet: Buffer, shape: Shape, out: Array) -> None:
    frame = out if out.shape == shape else np.empty(shape, out.dtype)
    delta.decode(packet, frame)
    if frame is not out:
        _store(frame, out)


class VideoDecoder:
    """Opening a decoder costs more than a frame, so each thread keeps its own."""

    def __init__(self, format: FrameFormat) -> None:
        self.av = av = library(format.codec)
        self._format, self._skips = format, False
        self._context = context = av.CodecContext.create(
            _DECODERS.get(format.codec, format.codec), "r"
        )
        context.thread_count, context.extradata = 1, format.extradata or None
        context.color_range, context.colorspace = format.color_range, format.colorspace
        height, width = format.size
        if format.extradata:  # It is from an mp4 file, whose size may crop the frames.
            context.height, context.width = height, width
        # Unless lines may start at any address, a crop of the left edge is rounded down.
        context.options = {"max_pixels": str((height + 320) * (width + 192)), "flags": "+unaligned"}
        self._threads = one_thread(av)
        self._converters = [av.video.reformatter.VideoReformatter() for _ in range(2)]

    def frames(
        self, packets: Iterable[tuple[int, Buffer]], wanted: Container[int] | None = None
    ) -> Iterator[Any]:
        """With `wanted` rows, other frames are passed over if no frame depends on them."""
        context = self._context
        # In H.265, a frame that is marked as no reference may still be one for a higher layer.
        wanted = wanted if self._format.codec == "h264" else None
        context.flush_buffers()
        for row, data in packets:
            if not len(data):
                raise ValueError("a packet is empty")
            packet = self.av.Packet(len(data))  # It has the padding that decoders read into.
            packet.update(data)
            packet.pts = row
            if (skips := wanted is not None and row not in wanted) != self._skips:
                context.skip_frame, self._skips = "NONREF" if skips else "DEFAULT", skips
            yield from context.decode(packet)
        yield from context.decode(None)

    def check(self, frame: Any) -> None:
        _check_shape((frame.height, frame.width), self._format.size)
        if frame.is_corrupt:
            raise ValueError("a frame is incomplete")

    def store(
        self, frame: Any, shape: Shape, arrays: Sequence[Array], nearest: bool = False
    ) -> None:
        _fill(partial(self._convert, frame), self._format, shape, arrays, nearest)

    def _convert(self, frame: Any, shape: Shape, out: Array) -> None:
        height, width = shape[:2]
        convert, scale = (converter.reformat for converter in self._converters)
        if out.dtype != np.uint8:  # Depth, as its codes.
            if (grey := self._format.grey) and grey != frame.format.name:
                # With one matrix on both sides, the luma is taken without a detour through RGB.
                same = {"src_colorspace": _DEFAULT_MATRIX, "dst_colorspace": BT601}
                frame = convert(frame, format=grey, **_colors(frame) | same, **self._threads)
            return _store(frame.to_ndarray()[:height, :width], out)
        colors = _colors(frame)
        if out.shape != shape and (frame.height, frame.width) == (height, width):
            height, width = out.shape[:2]
            shrinks = height <= shape[0] and width <= shape[1]
            scaling = {"interpolation": "AREA" if shrinks else "BILINEAR", **self._threads}
            # Into planes of green, blue and red: in most formats, two new pixels share a colour.
            frame, colors = scale(frame, width, height, "gbrp", **colors, **scaling), {}
        plane = convert(frame, format="rgb24", **colors, **self._threads).planes[0]
        pixels: Array = np.ndarray((height, width, 3), np.uint8, plane, 0, (plane.line_size, 3, 1))
        _store(pixels if shape[2:] == (3,) else pixels[..., 1], out)


def _colors(frame: Any) -> dict[str, int]:
    """The options that have a frame converted with its own matrix and range.

    Before 17, PyAV heeds them only if they are given, and differ from those of the result.
    """
    if frame.colorspace not in _MATRICES:
        raise ValueError(f"FFmpeg cannot convert its colour matrix, number {frame.colorspace}")
    is_full = frame.format.name.startswith(("gray", "yuvj"))
    return {
        "src_colorspace": _MATRICES[frame.colorspace],
        "dst_colorspace": _DEFAULT_MATRIX,
        "src_color_range": FULL_RANGE if is_full else frame.color_range,
        "dst_color_range": FULL_RANGE,
    }


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.decoders: dict[FrameFormat, VideoDecoder] = {}


_local = _PerThread()


def decode_video(
    format: FrameFormat,
    shape: Shape,
    packets: Iterable[tuple[int, Buffer]],
    targets: Targets,
    nearest: bool = False,
) -> None:
    """`packets` start at a key frame and come in decoding order, each after its frame's row."""
    decoders = _local.decoders
    if (decoder := decoders.get(format)) is None:
        if len(decoders) >= _DECODERS_KEPT:
            del decoders[next(iter(decoders))]
        decoder = decoders[format] = VideoDecoder(format)
    missing = set(targets)
    try:
        for frame in decoder.frames(packets, targets):
            decoder.check(frame)
            if frame.pts in missing:
                decoder.store(frame, shape, targets[frame.pts], nearest)
                missing.remove(frame.pts)
                if not missing:
                    return
    except decoder.av.FFmpegError as error:
        raise ValueError(error.strerror) from error
    raise NoFrameError
