"""A camera of a LeRobot export, as mp4 files into which packets are copied."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from collector._optional import require
from collector._types import Array, JsonObject
from collector.exchange.export.workspace import Workspace
from collector.formats.containers.images import header_of
from collector.formats.containers.lazy import LazyColumn, blocks, length, packets_of
from collector.formats.frames.codec import BT601, FULL_RANGE, LIMITED_RANGE, VIDEO
from collector.formats.frames.decode import VideoDecoder, decode_group
from collector.formats.frames.orientation import UPRIGHT
from collector.formats.frames.packets import FrameFormat, Group, Packets
from collector.storage.folder import Buffer

FILES_PER_CHUNK = 1000
PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_ROWS_AT_A_TIME = 1024
#: Statistics come from about one frame in so many.
_SAMPLED = 32
#: FFmpeg's numbers for the matrix of RGB, which is none, and for one that is not stated.
_RGB, _UNSPECIFIED = 0, 2


def _fits(rows: LazyColumn, format: FrameFormat) -> bool:
    """Whether an mp4 file would show such packets as these rows. Some readers turn no frame."""
    is_upright = format.orientation == UPRIGHT
    return format.codec in VIDEO and is_upright and (*format.size, 3) == rows.shape[1:]


def _key_frame(rows: LazyColumn, packets: Packets) -> Any:
    """The frame, as it is decoded, that the packets of the first row start with."""
    rows[0:1]  # A damaged packet is reported by the source.
    return next(VideoDecoder(packets.format).frames([(0, packets.groups[0].packets[0])]))


def image_files(rows: LazyColumn, start: int, stop: int) -> list[bytes] | None:
    """The JPEG or PNG files of these rows; None unless LeRobot would show them as the rows are."""
    packets = read(start, stop) if (read := packets_of(rows)) else None
    if packets is None or (format := packets.format).codec not in ("jpeg", "png") or format.bgr:
        return None
    files = [bytes(file) for group in packets.groups for file in group.packets]
    # LeRobot follows a file's own orientation, and takes a palette's indices for grey.
    alike = all(
        h.orientation == format.orientation and h.mode != "P" for h in map(header_of, files)
    )
    return files if alike else None


def feature_info(rows: LazyColumn, fps: float) -> JsonObject | None:
    """The `info` of a video feature; None unless the first row can be copied into one."""
    packets = read(0, 1) if (read := packets_of(rows)) else None
    if packets is None or not _fits(rows, format := packets.format):
        return None
    frame = _key_frame(rows, packets)
    info = {"height": frame.height, "width": frame.width, "codec": format.codec, "fps": fps}
    info |= {"pix_fmt": frame.format.name, "channels": 3}
    return {f"video.{k}": v for k, v in info.items()} | {"is_depth_map": False, "has_audio": False}


class VideoFiles:
    """`files` counts those that are published. One holds packets of one format."""

    def __init__(self, workspace: Workspace, key: str, fps: float, files: int) -> None:
        self._av = require("av", purpose=f"Writing {key} as a video")
        self._workspace, self._key, self.files = workspace, key, files
        self._rate = Fraction(fps).limit_denominator(1001)
        self._container: Any = None
        self._format: FrameFormat | None = None
        self._frames = 0
        #: The packets since the last key frame.
        self._group: list[Buffer] = []
        #: The bytes of all packets so far.
        self.size = 0

    def add(self, rows: LazyColumn) -> tuple[JsonObject, Callable[[], Iterator[Array]], bool]:
        """Return the episode's place, a way to decode some of its frames, and if it was copied."""
        sample = self._write(rows, _stored(rows))
        copied = sample is not None
        if sample is None:  # What was written of it so far belongs to no episode.
            sample = self._write(rows, self._encoded(rows)) or []
        chunk, file = divmod(self.files, FILES_PER_CHUNK)
        start, stop = (float(n / self._rate) for n in (self._frames - length(rows), self._frames))
        place = {"chunk_index": chunk, "file_index": file, "from_timestamp": start}
        place = {f"videos/{self._key}/{k}": v for k, v in {**place, "to_timestamp": stop}.items()}
        return place, lambda: (_first_row(*group) for group in sample), copied

    def _write(
        self, rows: LazyColumn, pieces: Iterator[Packets | None]
    ) -> list[tuple[FrameFormat, Group]] | None:
        """Return some of the groups; None if the packets do not follow each other in one stream."""
        row, sample = 0, list[tuple[FrameFormat, Group]]()
        for packets in pieces:
            if packets is None or not _fits(rows, packets.format):
                return None
            if packets.format != self._format:
                if row:
                    return None
                self._begin(packets.format, packets.groups[0].packets[0], _key_frame(rows, packets))
            for group in packets.groups:
                if not group.skip or list(group.packets[: group.skip]) != self._group:
                    if row and group.skip:
                        return None
                    self._group = []
                self._mux(group.packets[len(self._group) :])
                if row >= len(sample) * max(_SAMPLED, length(rows) // 256):
                    first = list(map(bytes, group.packets[: group.skip + 1]))
                    sample.append((packets.format, Group(first, group.skip)))
                row += group.rows
        return sample

    def _encoded(self, rows: LazyColumn) -> Iterator[Packets]:
        """As H.264 in RGB, which loses nothing."""
        context = self._av.CodecContext.create("libx264rgb", "w")
        context.height, context.width, context.pix_fmt = *rows.shape[1:3], "rgb24"
        context.gop_size, context.time_base = 1, 1 / self._rate
        context.options = {"qp": "0", "preset": "ultrafast", "tune": "zerolatency"}
        context.colorspace, context.color_range = _RGB, FULL_RANGE
        format = FrameFormat("h264", (rows.shape[1], rows.shape[2]), colorspace=_RGB)
        for start, block in blocks(rows):
            for number, pixels in enumerate(block, start):
                frame = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
                frame.pts = number
                yield Packets(format, [Group([bytes(packet)]) for packet in context.encode(frame)])

    def _begin(self, format: FrameFormat, first: Buffer, frame: Any) -> None:
        self.seal()
        self._path, self._format = self._workspace.temporary(), format
        options = {"movflags": "faststart+write_colr"}
        self._container = self._av.open(self._path, "w", "mp4", options)
        # A stream that is made from one that was read opens no encoder, which would put its own
        # extradata in place of that of the packets.
        with self._av.open(io.BytesIO(), "r", format.codec) as empty:
            template = empty.streams.video[0]
            self._stream = stream = self._container.add_stream_from_template(template, True)
        context, stream.time_base = stream.codec_context, 1 / self._rate
        context.height, context.width = format.size
        context.pix_fmt, context.color_range = frame.format.name, frame.color_range or LIMITED_RANGE
        context.colorspace = BT601 if frame.colorspace == _UNSPECIFIED else frame.colorspace
        # The muxer finds the settings of the other codecs in the first packet by itself.
        context.extradata = format.extradata or (bytes(first) if format.codec == "av1" else None)

    def _mux(self, packets: Sequence[Buffer]) -> None:
        for data in packets:
            packet = self._av.Packet(len(data))
            packet.update(data)
            packet.stream, packet.time_base = self._stream, 1 / self._rate
            packet.pts = packet.dts = self._frames
            packet.duration, packet.is_keyframe = 1, not self._group
            self._container.mux(packet)
            self._group.append(data)
            self._frames += 1
            self.size += len(data)

    def seal(self) -> None:
        if self._container is None:
            return
        self._container.close()
        chunk, file = divmod(self.files, FILES_PER_CHUNK)
        name = PATH.format(video_key=self._key, chunk_index=chunk, file_index=file)
        self._workspace.publish(self._path, name)
        self._container, self._format, self._frames, self._group = None, None, 0, []
        self.files += 1

    def close(self) -> None:
        """Give up the file that is being written."""
        if self._container is not None:
            with contextlib.suppress(self._av.FFmpegError):
                self._container.close()


def _stored(rows: LazyColumn) -> Iterator[Packets | None]:
    read, count = packets_of(rows), length(rows)
    for start in range(0, count, _ROWS_AT_A_TIME):
        yield None if read is None else read(start, min(start + _ROWS_AT_A_TIME, count))


def _first_row(format: FrameFormat, group: Group) -> Array:
    out = np.empty((*format.size, 3), np.uint8)
    decode_group(format, out.shape, group, {0: [out]})
    return out
