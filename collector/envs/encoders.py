"""Writing frames to an mp4 or a GIF, one at a time."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from collector._optional import require
from collector._types import Array

#: FFmpeg's numbers for how PyAV converts RGB.
_BT601, _LIMITED_RANGE = 6, 1


def require_av() -> Any:
    return require("av", purpose="Writing mp4 (format='gif' does not)", package="av")


class Mp4Encoder:
    """Encodes frames as they come, so that a long episode takes no more memory."""

    def __init__(self, path: Path, fps: float, shape: tuple[int, ...]) -> None:
        self._av = require_av()
        self._container = self._av.open(
            str(path), "w", format="mp4", options={"movflags": "write_colr"}
        )
        codec = "libx264" if "libx264" in self._av.codecs_available else "mpeg4"
        self._stream = self._container.add_stream(codec, Fraction(fps).limit_denominator(1000))
        # Players want yuv420p, which wants even sides.
        self._padding = ((0, shape[0] % 2), (0, shape[1] % 2), (0, 0))
        context = self._stream.codec_context
        context.height, context.width = shape[0] + shape[0] % 2, shape[1] + shape[1] % 2
        context.pix_fmt = "yuv420p"
        # Without these tags, players take a large video for BT.709 and shift its colours.
        context.colorspace, context.color_range = _BT601, _LIMITED_RANGE
        if codec == "libx264":
            context.options = {"crf": "18", "preset": "veryfast"}

    def add(self, frame: Array) -> None:
        even = np.ascontiguousarray(np.pad(frame, self._padding, mode="edge"))
        self._container.mux(self._stream.encode(self._av.VideoFrame.from_ndarray(even, "rgb24")))

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode())


class GifEncoder:
    """Holds one byte a pixel until the episode ends, because Pillow writes a GIF in one call."""

    def __init__(self, path: Path, fps: float, shape: tuple[int, ...]) -> None:
        self._path = path
        # GIF counts in hundredths of a second, and browsers slow down anything under two.
        self._milliseconds = max(2, round(100 / fps)) * 10
        self._frames: list[Image.Image] = []

    def add(self, frame: Array) -> None:
        self._frames.append(Image.fromarray(frame).quantize())

    def close(self) -> None:
        first, *rest = self._frames
        first.save(
            self._path,
            "GIF",
            save_all=True,
            append_images=rest,
            duration=self._milliseconds,
            loop=0,
        )
