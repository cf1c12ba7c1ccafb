"""The packets of a Matroska or WebM file. It has no table of them, so all of it is read."""

import numpy as np

from collector._optional import require
from collector.formats.containers.mp4 import Samples
from collector.formats.containers.path import SourcePath
from collector.formats.frames.packets import FrameFormat

SUFFIXES = (".mkv", ".webm")
_HEAD_BYTES, _CHECKED_PACKETS = 16, 8


def read_samples(file: SourcePath) -> tuple[Samples, int]:
    """The first video track's packets, and the size of the file."""
    av = require("av", purpose=f"Reading {file}")
    with file.open() as handle, av.open(handle, format="matroska") as container:
        if not container.streams.video:
            raise ValueError("it has no frames")
        stream, found, heads = container.streams.video[0], [], []
        own = stream.codec_context
        codec, rate = own.codec.canonical_name, float(1 / stream.time_base)
        for packet in (packet for packet in container.demux(stream) if packet.size):
            heads.append(bytes(memoryview(packet)[:_HEAD_BYTES]))
            is_hidden = codec == "vp8" and not heads[-1][0] & 0x10  # It is only referred to.
            found.append(
                (packet.pos, packet.size, -1 if is_hidden else packet.pts, packet.is_keyframe)
            )
        settings = own.extradata or b"", int(own.color_range), int(own.colorspace)
        format = FrameFormat(codec, (own.height, own.width), *settings)
    if not found:
        raise ValueError("it has no frames")
    offsets, sizes, ticks, is_key = np.array(found, np.int64).T
    # FFmpeg gives the place of a packet's block, which begins with a few bytes of its own.
    offsets += file.holder.read(file.name, int(offsets[0]), 8 + _HEAD_BYTES).find(heads[0], 4)
    for at in np.linspace(0, len(found) - 1, _CHECKED_PACKETS).astype(int).tolist():
        if file.holder.read(file.name, int(offsets[at]), len(heads[at])) != heads[at]:
            raise ValueError("its packets are laced or compressed; `ffmpeg -c copy` undoes that")
    return Samples(format, offsets, sizes, ticks, is_key > 0, rate), file.size()
