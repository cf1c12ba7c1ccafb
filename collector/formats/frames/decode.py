"""Decoding packets into rows. Whatever is wrong with a packet is a ValueError."""

import io
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from collector._types import Array
from collector.formats.frames import delta
from collector.formats.frames.codec import VIDEO, library, one_thread
from collector.formats.frames.packets import FrameFormat, Group
from collector.formats.frames.resize import resize_frame
from collector.storage.folder import Buffer

#: By row of a block, the arrays that get its frame. They may have another height and width.
Targets: TypeAlias = Mapping[int, Sequence[Array]]
Shape: TypeAlias = tuple[int, ...]

_DECODERS = {"av1": "libdav1d"}
_DECODERS_KEPT = 8


def decode_group(
    format: FrameFormat, shape: Shape, group: Group, targets: Targets, nearest: bool = False
) -> None:
    """Decode as far as the last wanted row. `shape` is that of a stored row."""
    packets, skip = group
    if format.codec in VIDEO:
        timed = enumerate(packets[: skip + max(targets) + 1], -skip)
        return decode_video(format, shape, timed, targets, nearest)
    decode = {"jpeg": _decode_jpeg, "png": _decode_png, "delta": _decode_delta}[format.codec]
    for row, arrays in targets.items():
        _fill(partial(decode, packets[skip + row]), shape, arrays, nearest)


def _fill(
    decode: Callable[[Shape, Array], None], shape: Shape, arrays: Sequence[Array], nearest: bool
) -> None:
    """Give one frame to all its arrays. `decode` averages if its array has another size."""
    out, *others = arrays
    if nearest and out.shape != shape:
        decode(shape, whole := np.empty(shape, out.dtype))
        out[...] = resize_frame(whole, out.shape, nearest)
    else:
        decode(shape, out)
    for other in others:
        other[...] = out


def _check_shape(found: Sequence[int], expected: Sequence[int]) -> None:
    if tuple(found) != tuple(expected):
        raise ValueError(f"a frame has the size {tuple(found)}, not {tuple(expected)}")


def _store(frame: Array, out: Array) -> None:
    frame = frame.reshape(*frame.shape[:2], *out.shape[2:])
    out[...] = frame if frame.shape == out.shape else resize_frame(frame, out.shape[:2])


def _decode_jpeg(packet: Buffer, shape: Shape, out: Array) -> None:
    jpeg = library("jpeg")
    _check_shape(jpeg.decode_jpeg_header(packet, strict=False)[:2], shape[:2])
    colors = "RGB" if shape[2:] == (3,) else "GRAY"
    if out.shape == shape:
        jpeg.decode_jpeg(packet, colors, buffer=out, strict=False)
        return
    # JPEG can leave out the detail that a half, a quarter or an eighth of the size does not show.
    factor = max(n for n in (1, 2, 4, 8) if n == 1 or _divides(n, shape, out.shape))
    least = {"min_height": shape[0] // factor, "min_width": shape[1] // factor}
    _store(jpeg.decode_jpeg(packet, colors, **least, strict=False), out)


def _divides(factor: int, shape: Shape, wanted: Shape) -> bool:
    return all(n % factor == 0 and n // factor >= wanted[axis] for axis, n in enumerate(shape[:2]))


def _decode_png(packet: Buffer, shape: Shape, out: Array) -> None:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(packet), formats=["PNG"]) as image:
            _check_shape(image.size[::-1], shape[:2])
            frame = np.asarray(image.convert("RGB") if image.mode == "P" else image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(str(error)) from error
    if not np.can_cast(frame.dtype, out.dtype):
        raise ValueError(f"a frame is {frame.dtype}, not {out.dtype}")
    _store(frame.reshape(shape), out)


def _decode_delta(packet: Buffer, shape: Shape, out: Array) -> None:
    frame = out if out.shape == shape else np.empty(shape, out.dtype)
    delta.decode(packet, frame)
    if frame is not out:
        _store(frame, out)


class VideoDecoder:
    """Opening a decoder costs more than a frame, so each thread keeps its own."""

    def __init__(self, format: FrameFormat) -> None:
        self.av = av = library(format.codec)
        self._context = context = av.CodecContext.create(
            _DECODERS.get(format.codec, format.codec), "r"
        )
        context.thread_count, context.extradata = 1, format.extradata or None
        context.color_range, context.colorspace = format.color_range, format.colorspace
        height, width = format.size
        context.options = {"max_pixels": str((height + 320) * (width + 192))}
        self._threads = one_thread(av)
        self._converters = [av.video.reformatter.VideoReformatter() for _ in range(2)]

    def frames(self, packets: Iterable[tuple[int, Buffer]]) -> Iterator[Any]:
        context = self._context
        context.flush_buffers()
        for row, data in packets:
            if not len(data):
                raise ValueError("a packet is empty")
            packet = self.av.Packet(len(data))  # It has the padding that decoders read into.
            packet.update(data)
            packet.pts = row
            yield from context.decode(packet)
        yield from context.decode(None)

    def store(self, frame: Any, shape: Shape, out: Array) -> None:
        height, width = shape[:2]
        if out.dtype != np.uint8:  # Depth, as its codes.
            return _store(frame.to_ndarray()[:height, :width], out)
        if out.shape != shape and (frame.height, frame.width) == (height, width):
            height, width = out.shape[:2]
            shrinks = height <= shape[0] and width <= shape[1]
            scaling = {"interpolation": "AREA" if shrinks else "BILINEAR", **self._threads}
            frame = self._converters[1].reformat(frame, width, height, **scaling)
        plane = self._converters[0].reformat(frame, format="rgb24", **self._threads).planes[0]
        pixels: Array = np.ndarray((height, width, 3), np.uint8, plane, 0, (plane.line_size, 3, 1))
        _store(pixels if shape[2:] == (3,) else pixels[..., 1], out)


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
        for frame in decoder.frames(packets):
            _check_shape((frame.height, frame.width), format.size)
            if frame.is_corrupt:
                raise ValueError("a frame is incomplete")
            if frame.pts in missing:
                _fill(partial(decoder.store, frame), shape, targets[frame.pts], nearest)
                missing.remove(frame.pts)
                if not missing:
                    return
    except decoder.av.FFmpegError as error:
        raise ValueError(error.strerror) from error
    raise ValueError("a packet gives no frame")
