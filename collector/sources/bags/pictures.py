"""The frames of a topic: image files, the packets of a video, or raw pixels."""

import re
from typing import Any

import numpy as np
from xxhash import xxh3_128

from collector._types import Array, Integers
from collector.errors import SchemaError
from collector.formats.containers.lazy import LazyColumn, whole
from collector.formats.containers.spool import Spool
from collector.formats.frames.codec import MAX_SIDE
from collector.formats.frames.decode import VideoDecoder, decode_group
from collector.formats.frames.packets import FrameFormat, Packets
from collector.sources.bags.messages import at, data_of, field_names
from collector.sources.sensors.columns import Values
from collector.sources.sensors.stills import CutFrameError, Stills

_VIDEO = {"h264": "h264|x264", "hevc": "h265|hevc|x265"}
#: By ROS's encoding: the dtype, the channels of a pixel, and the order that gives RGB.
_RAW: dict[str, tuple[str, int, list[int] | int]] = {
    **{name: ("u1", 3, [0, 1, 2]) for name in ("rgb8", "8uc3")},
    "bgr8": ("u1", 3, [2, 1, 0]),
    "rgba8": ("u1", 4, [0, 1, 2, 3]),
    "bgra8": ("u1", 4, [2, 1, 0, 3]),
    **dict.fromkeys(("mono8", "8uc1"), ("u1", 1, 0)),
    **dict.fromkeys(("mono16", "16uc1"), ("u2", 1, 0)),
    "32fc1": ("f4", 1, 0),
}
#: What ROS's compressed_depth_image_transport puts before its PNG file.
_DEPTH_HEADER_BYTES = 12
_CHECKED_FRAMES = 16


def is_picture(message: Any) -> bool:
    names = set(field_names(message))
    return "data" in names and ("format" in names or {"encoding", "width", "height"} <= names)


class Pictures:
    """Keeps their bytes in a spool. `label` names the topic in errors."""

    def __init__(self, label: str, first: Any, spool: Spool) -> None:
        self._label, self._spool = label, spool
        self._field = "format" if "format" in field_names(first) else "encoding"
        self._kind = str(at(first, (self._field,))).lower()
        self._codec = next((c for c, name in _VIDEO.items() if re.search(name, self._kind)), None)
        self._is_raw = self._field == "encoding" and self._codec is None
        if self._kind not in _RAW if self._is_raw else re.match("32fc1.*depth|av1|vp9", self._kind):
            raise SchemaError(
                f"{label} has frames in {self._kind!r}. Those that can be read are JPEG, PNG, "
                f"H.264, H.265 and {', '.join(_RAW)}. Leave it out, or republish it as one of "
                f"those."
            )
        self._kept: list[LazyColumn] = []
        self._keys: list[int] = []
        self._stills: Stills | None = None
        self._digest = xxh3_128()
        #: Frames that are cut off, or that come before a video's first key frame.
        self.unusable = 0

    def add(self, message: Any) -> bool:
        """Return whether it is a frame."""
        data = data_of(message)
        if self._is_raw:
            values = self._pixels(message, data)[None]
        else:
            data = data[_DEPTH_HEADER_BYTES:] if "compresseddepth" in self._kind else data
            if not self._is_usable(data):
                self.unusable += 1
                return False
            values = np.frombuffer(data, np.uint8)
        self._digest.update(data)
        self._kept.append(self._spool.keep(values))
        return True

    def _is_usable(self, data: bytes) -> bool:
        if self._codec is not None:
            self._keys += [len(self._kept)] * _is_key(self._codec, data)
            return bool(self._keys and data)
        try:
            self._stills = self._stills or Stills(self._label, data)
            self._stills.check(data)
        except CutFrameError:
            return False
        return True

    def _pixels(self, message: Any, data: bytes) -> Array:
        height, width, step = (int(at(message, (name,))) for name in ("height", "width", "step"))
        kind, channels, order = _RAW[self._kind]
        is_big = "is_bigendian" in field_names(message) and at(message, ("is_bigendian",))
        dtype = np.dtype((">" if is_big else "<") + kind)
        encoding = str(at(message, ("encoding",))).lower()
        first = self._kept[0].shape[1:3] if self._kept else (height, width)
        if (encoding, (height, width)) != (self._kind, first):
            raise SchemaError(
                f"{self._label} gave a {encoding} frame of {width}x{height} after a {self._kind} "
                f"frame of {first[1]}x{first[0]}. A column's frames must be alike."
            )
        step = step or width * channels * dtype.itemsize
        strides = step, channels * dtype.itemsize, dtype.itemsize
        pixels: Array = np.ndarray((height, width, channels), dtype, data, 0, strides)
        return pixels[..., order].astype(kind)

    def __len__(self) -> int:
        return len(self._kept)

    def values(self) -> Values:
        if self._is_raw:
            like = self._kept[0]

            def read(numbers: Integers) -> Array:
                return np.concatenate([whole(self._kept[number]) for number in numbers.tolist()])

            found = Values(like.shape[1:], like.dtype, read)
        else:
            found = self._stills.values(self._bytes) if self._stills else self._video()
        return found._replace(digest=self._digest.digest())

    def _bytes(self, number: int) -> memoryview:
        return whole(self._kept[number]).data

    def _video(self) -> Values:
        format, keys = self._video_format(), np.array(self._keys)
        shape = (*format.size, 3)

        def packets(numbers: Integers) -> Packets:
            needed = keys[keys.searchsorted(numbers, "right") - 1]
            return Packets.of_video(format, numbers, needed, self._bytes)

        def read(numbers: Integers) -> Array:
            frames = iter(out := np.empty((len(numbers), *shape), np.uint8))
            for group in packets(numbers).groups:
                try:
                    decode_group(
                        format, shape, group, {n: [next(frames)] for n in range(group.rows)}
                    )
                except ValueError as error:
                    raise SchemaError(f"{self._label} has a damaged frame: {error}.") from error
            return out

        return Values(shape, np.dtype(np.uint8), read, packets)

    def _video_format(self) -> FrameFormat:
        """From the first frames, and from each key frame that has other settings than the last."""
        decoder = VideoDecoder(FrameFormat(str(self._codec), (MAX_SIDE // 2, MAX_SIDE // 2)))
        first = [(n, self._bytes(n)) for n in range(min(len(self._kept), _CHECKED_FRAMES))]
        starts = {bytes(self._bytes(key)[:32]): key for key in self._keys}.values()
        try:
            frames = list(decoder.frames(first))
            sizes = {
                (frame.height, frame.width)
                for key in starts
                for frame in decoder.frames([(key, self._bytes(key))])
            }
        except decoder.av.FFmpegError as error:
            raise SchemaError(f"{self._label} has a damaged frame: {error}.") from error
        if [frame.pts for frame in frames] != list(range(len(first))):
            raise SchemaError(
                f"{self._label} has B-frames, or messages that are no whole frames. Record it with "
                f"one frame a message, and without B-frames."
            )
        if len(sizes) > 1:
            listed = " and ".join(f"{width}x{height}" for height, width in sorted(sizes))
            raise SchemaError(f"{self._label} has frames of {listed}. They must be alike.")
        return FrameFormat(str(self._codec), (frames[0].height, frames[0].width))


def _is_key(codec: str, packet: bytes) -> bool:
    """Whether decoding can begin here: it has the stream's settings and a picture that is whole."""
    heads = [found[0] for found in re.findall(b"\0\0\1(.)", packet[:4096], re.DOTALL)]
    if codec == "h264":
        return {7, 5} <= {head & 31 for head in heads}
    kinds = {head >> 1 & 63 for head in heads}
    return 33 in kinds and not kinds.isdisjoint(range(16, 22))
