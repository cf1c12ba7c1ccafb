"""Encoding frames. The packets depend on the frames and the codec, and never on threads."""

import io
import os
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from collector._types import Array
from collector.errors import MissingDependencyError
from collector.formats.frames import delta
from collector.formats.frames.codec import (
    BT601,
    LIMITED_RANGE,
    LOSSY,
    VIDEO,
    Codec,
    library,
    one_thread,
)
from collector.formats.frames.decode import decode_group
from collector.formats.frames.packets import FrameFormat, Group, Packets, psnr_of
from collector.formats.frames.scheduling import usual_scheduling

#: About how many frames one encoder takes. Threads share a longer run in such pieces.
_PIECE_ROWS = 128
_ENCODERS = {"h264": "libx264", "av1": "libsvtav1"}
_OPTIONS = {
    "h264": {
        "preset": "veryfast",
        "tune": "psnr,fastdecode,zerolatency",
        # Without small partitions a frame decodes 6% faster, at nearly the same size and PSNR.
        "x264-params": "scenecut=0:partitions=none",
    },
    "av1": {"preset": "12", "svtav1-params": "lp=1:scd=0"},
}
_LEAST_SIDE = {"h264": 2, "av1": 64}
_X264_BANNER = b"\x00\x00\x01\x06\x05"


def pieces(codec: Codec, frames: Array) -> list[Array]:
    """The runs of one episode's frames that are encoded apart."""
    group = codec.keyframes or 1
    step = max(1, _PIECE_ROWS // group) * group
    return [frames[start : start + step] for start in range(0, len(frames), step)]


def encode(codec: Codec, frames: Array) -> Packets:
    size = frames.shape[1], frames.shape[2]
    if codec.name in VIDEO:
        packets = _encode_video(codec, frames)
    elif codec.name == "jpeg":
        packets = Packets.of_stills(FrameFormat("jpeg", size), _encode_jpeg(codec, frames))
    else:
        packets = Packets.of_stills(FrameFormat("delta", size), map(delta.encode, frames))
    if codec.name in LOSSY:
        packets.psnr = _sampled_psnr(packets, frames)
    return packets


def _sampled_psnr(packets: Packets, frames: Array) -> float:
    """That of the first two rows of the middle block."""
    middle = len(packets.groups) // 2
    first, group = sum(own.rows for own in packets.groups[:middle]), packets.groups[middle]
    decoded = np.empty((min(2, group.rows), *frames.shape[1:]), np.uint8)
    wanted = {row: [out] for row, out in enumerate(decoded)}
    decode_group(packets.format, frames.shape[1:], group, wanted)
    errors = decoded.astype(np.float32) - frames[first : first + len(decoded)]
    return psnr_of(float(np.square(errors, out=errors).mean()))


def _encode_jpeg(codec: Codec, frames: Array) -> Sequence[bytes]:
    """With Pillow, whose files are 3% smaller than simplejpeg's, and closer to the frames."""
    from PIL import Image

    def save(frame: Array, optimize: bool) -> bytes:
        file = io.BytesIO()
        Image.fromarray(frame).save(file, "JPEG", quality=codec.quality, optimize=optimize)
        return file.getvalue()

    files = []
    for frame in frames[..., 0] if frames.shape[3:] == (1,) else frames:
        try:
            files.append(save(frame, optimize=True))
        except OSError:  # To optimize, Pillow guesses the file's size, and noise exceeds its guess.
            files.append(save(frame, optimize=False))
    return files


def _encode_video(codec: Codec, frames: Array) -> Packets:
    av, name = library(codec.name), _ENCODERS[codec.name]
    if name not in av.codecs_available:
        raise MissingDependencyError(
            f"This build of PyAV has no {name}. Run: pip install --upgrade --only-binary av av"
        )
    os.environ.setdefault("SVT_LOG", "1")  # Or the AV1 encoder prints twenty lines each time.
    # Both codecs halve the colours' resolution, so they need even sizes.
    height, width = (max(n + n % 2, _LEAST_SIDE[codec.name]) for n in frames.shape[1:3])
    context = av.CodecContext.create(name, "w")
    context.height, context.width, context.pix_fmt = height, width, "yuv420p"
    context.gop_size, context.max_b_frames, context.thread_count = codec.keyframes, 0, 1
    context.time_base, context.framerate = Fraction(1, 30), 30
    context.colorspace, context.color_range = BT601, LIMITED_RANGE
    context.options = {**_OPTIONS[codec.name], "crf": str(codec.quality)}
    with usual_scheduling():
        context.open()
    converter, packets = av.video.reformatter.VideoReformatter(), []
    for number, pixels in enumerate(frames.reshape(*frames.shape[:3], -1)):
        if pixels.shape[:2] != (height, width):
            margins = (0, height - pixels.shape[0]), (0, width - pixels.shape[1]), (0, 0)
            pixels = np.pad(pixels, margins, "edge")
        colored = pixels if pixels.shape[2] == 3 else pixels.repeat(3, 2)
        frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(colored), "rgb24")
        frame = converter.reformat(frame, format="yuv420p", **one_thread(av))
        frame.pts = number
        packets += context.encode(frame)
    packets += context.encode(None)
    groups: list[list[bytes]] = []
    for packet in packets:
        if packet.is_keyframe:
            groups.append([])
        groups[-1].append(bytes(packet))
    if codec.name == "h264":
        groups[0][0] = _without_banner(groups[0][0])
    return Packets(FrameFormat(codec.name, (height, width)), list(map(Group, groups)))


def _without_banner(packet: bytes) -> bytes:
    """x264 lists its settings in the first packet: 600 bytes, as much as several small frames."""
    start = packet.find(_X264_BANNER)
    end = packet.find(_X264_BANNER[:3], start + 3)
    return packet[:start] + packet[end:] if 0 <= start < end else packet
