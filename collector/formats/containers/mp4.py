"""The sample table of an mp4 file: where each packet lies, and when its frame is shown.

PyAV's index lacks the times of reordered frames, and opening a container reads packets too.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from collector._optional import require
from collector._types import Array
from collector.errors import ConversionError
from collector.formats.containers.path import SourcePath
from collector.formats.frames.orientation import orientation_of
from collector.formats.frames.packets import FrameFormat

#: By sample entry, the codec and the box with its settings.
_CODECS = {
    b"av01": ("av1", b"av1C"),
    b"avc1": ("h264", b"avcC"),
    b"avc3": ("h264", b"avcC"),
    b"hvc1": ("hevc", b"hvcC"),
    b"hev1": ("hevc", b"hvcC"),
}
_TAIL_BYTES = 2**13
_MOST_BOXES = 64
_LAST_MATRIX = 17


class Samples(NamedTuple):
    """Arrays with an entry for each packet, in decoding order."""

    format: FrameFormat
    offsets: Array
    sizes: Array
    #: When the frame is shown, in `1 / rate` seconds. One before 0 is decoded, but not shown.
    ticks: Array
    is_key: Array
    rate: float


def read_samples(file: SourcePath) -> tuple[Samples, int]:
    """The first video track's packets, and the size of the file."""
    movie, track, _, size = _video_track(file)
    samples = _parse(movie, track, size) or _demux(file)
    format = samples.format._replace(orientation=_orientation(movie, track))
    return samples._replace(format=format), size


def packet_sizes(file: SourcePath) -> bytes:
    """Four big-endian bytes each, in decoding order; none if the table does not list them.

    It takes a fraction of the time of `read_samples`.
    """
    sizes = _inside(_video_track(file)[2][b"minf"], b"stbl").get(b"stsz")
    return b"" if sizes is None else bytes(sizes[12:])


def _video_track(file: SourcePath) -> tuple[memoryview, memoryview, dict[bytes, memoryview], int]:
    """The movie's box, its first video track's, that one's media boxes, and the file's size."""
    tail, size = file.holder.tail(file.name, _TAIL_BYTES)
    if not size:
        raise ValueError("it is empty")
    if tail.startswith(b"version https://git-lfs"):
        raise ConversionError(f"{file} is only a Git LFS pointer. Run: git lfs pull")
    movie = _movie_box(file, tail, size)
    for kind, track in _boxes(movie):
        if kind == b"trak" and b"vide" in bytes((media := _inside(track, b"mdia"))[b"hdlr"][:12]):
            return movie, track, media, size
    raise ValueError("it has no frames")


def _header(data: bytes | memoryview, left: int) -> tuple[bytes, int, int]:
    """The kind of the box that `data` starts with, the size of its header, and its whole size."""
    size, kind = struct.unpack_from(">I4s", data)
    header = 16 if size == 1 else 8
    size = struct.unpack_from(">Q", data, 8)[0] if size == 1 else size or left
    if size < header:
        raise ValueError("it is no mp4 file")
    return kind, header, size


def _movie_box(file: SourcePath, tail: bytes, size: int) -> memoryview:
    pieces = [(size - len(tail), tail)]

    def read(offset: int, count: int) -> bytes:
        count = min(count, size - offset)
        for first, data in pieces:
            if first <= offset and offset + count <= first + len(data):
                return data[offset - first : offset - first + count]
        pieces.append((offset, file.holder.read(file.name, offset, max(count, 256))))
        return pieces[-1][1][:count]

    offset = 0
    for _ in range(_MOST_BOXES):
        if offset + 8 > size:
            break
        kind, header, length = _header(read(offset, 16), size - offset)
        if kind == b"moov" and offset + length <= size:
            return memoryview(read(offset + header, length - header))
        offset += length
    raise ValueError("it has no table of frames, so it was cut short or is no mp4 file")


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(data) >= 8:
        kind, header, size = _header(data, len(data))
        yield kind, data[header:size]
        data = data[size:]


def _inside(data: memoryview, *path: bytes) -> dict[bytes, memoryview]:
    found = dict(_boxes(data))
    return _inside(found[path[0]], *path[1:]) if path else found


def _entries(box: memoryview, dtype: str, width: int = 1) -> Array:
    count = struct.unpack_from(">I", box, 4)[0]
    return np.frombuffer(box, dtype, count * width, 8).astype(np.int64).reshape(count, width).T


def _rate(header: memoryview) -> int:
    return int(struct.unpack_from(">I", header, 20 if header[0] else 12)[0])


def _orientation(movie: memoryview, track: memoryview) -> int:
    """What the track's matrix and then the movie's do, to the nearest quarter turn."""

    def matrix(header: memoryview, offset: int) -> Array:
        offset += 12 if header[0] else 0  # Version 1 has three times of 8 bytes, not 4.
        return np.frombuffer(header, ">i4", 9, offset).reshape(3, 3)[:2, :2].astype(float)

    both = matrix(_inside(track)[b"tkhd"], 40) @ matrix(_inside(movie)[b"mvhd"], 36)
    (x_to_x, x_to_y), (y_to_x, y_to_y) = both.tolist()
    if abs(x_to_y) + abs(y_to_x) > abs(x_to_x) + abs(y_to_y):
        return orientation_of(True, y_to_x < 0, x_to_y < 0)
    return orientation_of(False, x_to_x < 0, y_to_y < 0)


def _parse(movie: memoryview, track: memoryview, file_size: int) -> Samples | None:
    """None for what LeRobot does not write: other codecs, fragments, or several edits."""
    table, boxes = _inside(track, b"mdia", b"minf", b"stbl"), _inside(movie)
    rate = _rate(_inside(track, b"mdia")[b"mdhd"])
    format, start = _format(table[b"stsd"]), _start(track, rate / _rate(boxes[b"mvhd"]))
    if format is None or start is None or b"mvex" in boxes or b"stsz" not in table:
        return None
    same, count = struct.unpack_from(">II", table[b"stsz"], 4)
    if not count or count * same > file_size:
        raise ValueError("it has no frames")
    sizes = np.full(count, same) if same else _entries(table[b"stsz"][4:], ">u4")[0]

    def expanded(counts: Array, values: Array) -> Array:
        if counts.sum() != count or counts.min() < 0:
            raise ValueError("its tables differ in length")
        return values.repeat(counts)

    chunks = _entries(*((table[b"co64"], ">u8") if b"co64" in table else (table[b"stco"], ">u4")))[
        0
    ]
    firsts, held, _ = _entries(table[b"stsc"], ">u4", 3)
    held = held[firsts.searchsorted(np.arange(1, len(chunks) + 1), "right") - 1]
    before = sizes.cumsum() - sizes
    offsets = before + expanded(held, chunks) - before[expanded(held, held.cumsum() - held)]
    durations = expanded(*_entries(table[b"stts"], ">u4", 2))
    ticks = durations.cumsum() - durations + start
    if b"ctts" in table:
        ticks += expanded(*_entries(table[b"ctts"], ">i4", 2))
    is_key = np.full(count, b"stss" not in table)
    if b"stss" in table:
        is_key[_entries(table[b"stss"], ">u4")[0] - 1] = True
    return Samples(format, offsets, sizes, ticks, is_key, rate)


def _format(descriptions: memoryview) -> FrameFormat | None:
    (kind, entry), *others = _boxes(descriptions[8:])
    if kind not in _CODECS:
        return None
    if kind != b"av01" and any(other != entry for _, other in others):  # AV1's packets hold them.
        raise ValueError("its codec's settings change midway; encode it again as one stream")
    (codec, settings), boxes = _CODECS[kind], _inside(entry[78:])
    width, height = struct.unpack_from(">HH", entry, 24)
    format = FrameFormat(codec, (height, width), bytes(boxes.get(settings, b"")))
    colors = bytes(boxes.get(b"colr", b""))
    if colors[:4] in (b"nclx", b"nclc"):
        color_range = 1 + (colors[10] >> 7) if colors[:4] == b"nclx" else 0
        matrix = colors[9] if colors[9] <= _LAST_MATRIX else format.colorspace
        return format._replace(color_range=color_range, colorspace=matrix)
    return format


def _start(track: memoryview, scale: float) -> int | None:
    """What the edit list adds to each time; None if it does more than that."""
    if b"edts" not in _inside(track) or (edits := _inside(track, b"edts").get(b"elst")) is None:
        return 0
    listed = list(struct.iter_unpack(">Qqi" if edits[0] else ">Iii", edits[8:]))
    shown = [first for _, first, _ in listed if first >= 0]
    pause = sum(duration for duration, first, _ in listed[:-1] if first < 0)
    return round(pause * scale) - int(shown[0]) if len(shown) == 1 else None


def _demux(file: SourcePath) -> Samples:
    """Reads the whole file."""
    av = require("av", purpose=f"Reading {file}")
    with file.open() as handle, av.open(handle, format="mp4") as container:
        stream = container.streams.video[0]
        own = stream.codec_context
        found = [
            (packet.pos, packet.size, -1 if packet.is_discard else packet.pts, packet.is_keyframe)
            for packet in container.demux(stream)
            if packet.size
        ]
        if not found:
            raise ValueError("it has no frames")
        settings = own.extradata or b"", int(own.color_range), int(own.colorspace)
        format = FrameFormat(own.codec.canonical_name, (own.height, own.width), *settings)
        offsets, sizes, ticks, is_key = np.array(found, np.int64).T
        return Samples(format, offsets, sizes, ticks, is_key > 0, float(1 / stream.time_base))
