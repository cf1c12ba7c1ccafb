"""The frames of a video file, by number: a few of them take one ranged read."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
from xxhash import xxh3_128

from collector._optional import require
from collector._types import Array, Integers
from collector.errors import CollectorError, ConversionError
from collector.formats.containers import matroska, mp4
from collector.formats.containers.lazy import Lazy, LazyColumn
from collector.formats.containers.path import SourcePath
from collector.formats.frames.codec import MAX_SIDE, VIDEO
from collector.formats.frames.decode import NoFrameError, Shape, Targets, VideoDecoder, decode_video
from collector.formats.frames.packets import FrameFormat, Packets
from collector.storage.joining import (
    MAX_COLUMN_GAP,
    MAX_REQUEST,
    NEVER_JOINED,
    group_bounds,
    join_ranges,
    numbered,
)

#: How many recovery points before a frame its picture may have begun to be built up.
_MOST_RECOVERY = 8
#: H.264's numbers for a slice of a picture other than IDR, and for one that needs no other picture.
_SLICE, _INTRA = 1, 2


def _narrowed(values: Array) -> Array:
    return values.astype(np.uint32) if values.max() < 2**32 and values.min() >= 0 else values


def _is_recovery_point(format: FrameFormat, packet: memoryview) -> bool:
    """Whether a packet that is listed as a key frame is an H.264 picture that needs earlier ones.

    Streams with intra refresh have these. Decoding from one gives whole pictures only later.
    """
    if format.codec != "h264" or len(format.extradata) < 5:
        return False
    width, at = (format.extradata[4] & 3) + 1, 0
    while at + width < len(packet):
        unit = packet[at + width :]
        if unit[0] & 31 == _SLICE and _slice_type(unit) != _INTRA:
            return True
        at += width + int.from_bytes(packet[at : at + width], "big")
    return False


def _slice_type(unit: memoryview) -> int:
    """The second number of its header. Each is n zeros, then its value plus 1 in n + 1 bits."""
    bits = "".join(f"{byte:08b}" for byte in unit[1:9])
    bits = bits[2 * bits.find("1") + 1 :]
    return (int(bits[: 2 * bits.find("1") + 1] or "0", 2) - 1) % 5


def _cut_packets(data: memoryview, packets: Integers) -> list[tuple[int, memoryview]]:
    """Each packet after its frame, given its offset in `data`, its size and its frame."""
    listed = packets.tolist()
    if any(offset + size > len(data) for offset, size, _ in listed):
        raise ValueError("the file ends before its frames do")
    return [(frame, data[offset : offset + size]) for offset, size, frame in listed]


@contextmanager
def _decoding(file: SourcePath, frame: int) -> Iterator[None]:
    av = require("av", purpose=f"Decoding {file} (--no-videos leaves videos out)")
    try:
        yield
    except CollectorError:
        raise
    except (ValueError, av.FFmpegError) as error:
        raise ConversionError(
            f"Cannot decode {file} from frame {frame} on: {error}. Download it again, or "
            "if it is whole, encode it again."
        ) from error


class Video:
    """Holds the file's table, about 14 bytes a frame, and no open file. Frames count as shown."""

    def __init__(self, file: SourcePath) -> None:
        self.file = file
        with file.reading():
            samples, self.size = (
                matroska if file.suffix in matroska.SUFFIXES else mp4
            ).read_samples(file)
            order = samples.ticks.argsort(kind="stable")
            shown = order[samples.ticks[order] >= 0]
            if not len(shown) or not samples.rate > 0:
                raise ValueError("it has no frames")
            sides = samples.format.size
            if samples.offsets.min() < 0 or not 0 < min(sides) <= max(sides) <= MAX_SIDE:
                raise ValueError("its table is out of range")
        self.format, self._rate = samples.format, samples.rate
        self._offsets, self._sizes = _narrowed(samples.offsets), _narrowed(samples.sizes)
        self._ticks = _narrowed(samples.ticks[shown])
        #: Packets before the first frame, which an edit list hides.
        self._hidden = len(order) - len(shown)
        self.reordered = bool((np.diff(order) < 0).any())
        #: Where frames are reordered, the packet of each frame, and the frame of each packet.
        self._packets = _narrowed(shown) if self.reordered else None
        self._frames = order.argsort() - self._hidden if self.reordered else None
        keys = np.union1d(np.flatnonzero(samples.is_key), [0])
        self._keys: Array = keys.astype(np.int32)
        self._key_frames: Array = self._keys
        if self.reordered or self._hidden:
            self._key_frames = order.argsort()[keys] - self._hidden

    def __len__(self) -> int:
        return len(self._ticks)

    @property
    def shape(self) -> Shape:
        """That of a frame in colour, as the file's table has it."""
        return (*self.format.shown_size, 3)

    @property
    def fps(self) -> float:
        """The mean rate to two decimals, or a whole number if it is near one; 0 for one frame."""
        seconds = (int(self._ticks[-1]) - int(self._ticks[0])) / self._rate
        mean = (len(self) - 1) / seconds if seconds else 0
        # Matroska rounds times to milliseconds.
        is_whole = abs(mean - round(mean)) * seconds <= mean / 1000 + 1e-9
        return round(mean) if is_whole else round(mean, 2)

    @property
    def frames_per_key(self) -> float:
        return len(self._sizes) / len(self._keys)

    def fingerprint(self, frames: Integers) -> bytes:
        """Stands for these frames: the size of every packet, and the bytes of a few."""
        digest = xxh3_128(repr(self.format).encode())
        for values in (self._sizes, frames):
            digest.update(values.astype("<i8").data)
        with self._decoding(0):
            for number in np.unique(np.linspace(0, len(self._sizes) - 1, 8).astype(int)).tolist():
                digest.update(self._packet(number))
        return digest.digest()

    def rows(self, frames: Integers | None = None) -> LazyColumn:
        """All frames in colour, or these ascending ones."""
        frames = np.arange(len(self)) if frames is None else frames
        return self.column(frames, self.shape, np.dtype(np.uint8))

    def times(self, start: int, stop: int) -> Array:
        """When these frames are shown, in seconds."""
        return np.asarray(self._ticks[start:stop] / self._rate)

    def before(self, time: float) -> int:
        """How many frames are shown before `time`."""
        tick = np.ceil(time * self._rate)
        if not 0 < tick <= self._ticks[-1]:
            return len(self) if tick > 0 else 0
        return int(self._ticks.searchsorted(self._ticks.dtype.type(tick)))

    @property
    def nbytes(self) -> int:
        """About the memory that the table takes."""
        return (32 if self.reordered else 16) * len(self._sizes) + 2**11

    def in_grey(self, grey: str) -> "Video":
        """The same file, whose frames are converted to this grey format of FFmpeg's."""
        other = copy.copy(self)
        other.format = self.format._replace(grey=grey)
        return other

    @cached_property
    def why_not_kept(self) -> str | None:
        """Why a shard cannot hold these packets, if it cannot."""
        if self.format.codec not in VIDEO:
            return f"its codec is {self.format.codec}"
        if self.reordered:
            return "its frames are stored out of order (B-frames)"
        # An encoder's first key frame always stands alone, so the second is looked at.
        if self.format.codec == "h264" and len(self._keys) > 1:
            with self._decoding(0):
                if _is_recovery_point(self.format, self._packet(int(self._keys[1]))):
                    return "its key frames depend on earlier frames (intra refresh)"
        return None

    def _packet(self, number: int) -> memoryview:
        return next(self._read([(number, number + 1)]))[1]

    def _starts(self, key: int, packet: memoryview) -> list[int]:
        """Where to start decoding for the frames of this key: at the first that yields them."""
        if not _is_recovery_point(self.format, packet):
            return [key]
        # From some recovery points, FFmpeg calls pictures whole a round of refreshing too soon.
        # So one round is let pass before that which builds up the wanted frames.
        earlier = self._keys.searchsorted(key) - 2 - np.arange(_MOST_RECOVERY)
        return list(dict.fromkeys(self._keys[np.maximum(earlier, 0)].tolist()))

    def _packets_of(self, frames: Integers) -> Integers:
        return frames + self._hidden if self._packets is None else self._packets[frames]

    def _keys_of(self, frames: Integers) -> Integers:
        """The packet at which the decoding of each frame starts."""
        after = self._key_frames.searchsorted(frames.astype(self._key_frames.dtype), "right")
        return np.asarray(self._keys[np.maximum(after, 1) - 1])

    def _needed(self, frames: Integers, groups: Integers) -> tuple[Integers, Integers, Integers]:
        """The ranges of packets that frames need, each from a key frame on, as three arrays.

        They hold the position of a range's first frame, its first packet, and where it stops.
        `groups` ascends, and so do the frames of a group. No range serves two groups.
        """
        key = self._keys_of(frames).astype(np.int64)
        stop = np.maximum(key, self._packets_of(frames)) + 1  # Past the key, even in a wrong table.
        shift = groups * (len(self._sizes) + 2)
        firsts, stops = join_ranges(key + shift, stop + shift, 0, len(self._sizes))
        return firsts, key[firsts], stops - shift[firsts]

    def _runs(self, frames: Integers) -> list[tuple[int, int]]:
        """The ranges of packets that ascending frames need. Each starts at a key frame."""
        _, starts, stops = self._needed(frames, np.zeros(len(frames), np.int64))
        return list(zip(starts.tolist(), stops.tolist(), strict=True))

    def _table(self, numbers: Integers) -> Integers:
        """The offset, the size and the frame of these packets. None starts past the file's end."""
        table = np.empty((len(numbers), 3), np.int64)
        table[:, 0], table[:, 1] = self._offsets[numbers], self._sizes[numbers]
        table[:, 2] = numbers - self._hidden if self._frames is None else self._frames[numbers]
        np.minimum(table[:, 0], self.size, out=table[:, 0])
        return table

    def blocks(self, frames: Integers, groups: Integers) -> tuple[Integers, Integers]:
        """The `blocks` and `packets` of a `VideoBlocks`. The arguments are those of `_needed`.

        A request holds blocks of one group, and at most twice the bytes of those.
        """
        firsts, starts, stops = self._needed(frames, groups)
        counts = stops - starts
        block, number = numbered(counts)
        packets, heads = self._table(starts[block] + number), counts.cumsum() - counts
        blocks = np.empty((len(firsts), 5), np.int64)
        blocks[:, 0] = begin = np.minimum.reduceat(packets[:, 0], heads)
        end = np.minimum(np.maximum.reduceat(packets[:, 0] + packets[:, 1], heads), self.size)
        blocks[:, 1], blocks[:, 2] = end - begin, np.minimum(end - begin, MAX_REQUEST)
        blocks[group_bounds(groups[firsts])[:-1], 2] = NEVER_JOINED
        blocks[:, 3], blocks[:-1, 4], blocks[-1, 4] = counts, firsts[1:], len(frames)
        blocks[:, 4] -= firsts
        packets[:, 0] -= begin[block]
        return blocks, packets

    def _read(self, runs: Sequence[tuple[int, int]]) -> Iterator[tuple[int, memoryview]]:
        """Each packet with its frame. Requests are made as the packets are asked for."""
        table = self._table(np.concatenate([np.arange(*run) for run in runs]))
        offsets, sizes = table[:, 0], table[:, 1]
        # A packet that lies before the one that precedes it is treated as in another file.
        shift = np.append(0, offsets[1:] < offsets[:-1]).cumsum() * (self.size + 2**33)
        gaps = np.clip(sizes, MAX_COLUMN_GAP, MAX_REQUEST)
        firsts, stops = join_ranges(offsets + shift, offsets + shift + sizes, gaps, MAX_REQUEST)
        ends = np.minimum(stops - shift[firsts], self.size).tolist()
        for (low, high), end in zip(pairwise([*firsts.tolist(), None]), ends, strict=True):
            begin = int(offsets[low])
            data = self.file.holder.read(self.file.name, begin, end - begin)
            yield from _cut_packets(memoryview(data), table[low:high] - (begin, 0, 0))

    def _decoding(self, frame: int) -> AbstractContextManager[None]:
        return _decoding(self.file, frame)

    def measure(self) -> str:
        """Decode the first frame, and return FFmpeg's name for its pixel format.

        `format` gets that frame's size: a stream may crop its frames without the table saying so.
        """
        with self._decoding(0):
            _, frame = next(self._stream(np.arange(1)))
        self.format = self.format._replace(size=(frame.height, frame.width))
        return str(frame.format.name)

    def decode(self, shape: Shape, targets: Targets, nearest: bool = False) -> None:
        """Fill the arrays of each frame. `shape` is that of a frame before it is resized."""
        frames = np.array(sorted(targets))
        runs = self._runs(frames)
        packets, keys = self._read(runs), self._keys_of(frames)
        cuts = keys.searchsorted([first for first, _ in runs]).tolist()
        with self._decoding(frames[0]):
            for (first, stop), (low, high) in zip(runs, pairwise([*cuts, None]), strict=True):
                run = [next(packets) for _ in range(first, stop)]
                wanted = {frame: targets[frame] for frame in frames[low:high].tolist()}
                for start in self._starts(first, run[0][1]):
                    earlier = self._read([(start, first)]) if start < first else ()
                    with suppress(NoFrameError):
                        decode_video(self.format, shape, chain(earlier, run), wanted, nearest)
                        break
                else:
                    raise NoFrameError

    def packets(self, frames: Integers) -> Packets | None:
        """These frames, with the packets that they depend on."""
        if self.why_not_kept:
            return None
        with self._decoding(frames[0]):
            data = dict(self._read(self._runs(np.unique(frames))))
        keys = self._keys_of(frames) - self._hidden
        if any(_is_recovery_point(self.format, data[key]) for key in np.unique(keys).tolist()):
            return None
        return Packets.of_video(self.format, frames, keys, data.__getitem__)

    def column(self, frames: Integers, shape: Shape, dtype: np.dtype) -> LazyColumn:
        """These ascending frames. Reading on from the last read decodes no packet twice."""
        source, position = self._stream(frames), 0

        def read(start: int, stop: int) -> Array:
            nonlocal source, position
            out = np.empty((stop - start, *shape), dtype)
            if start != position and len(out) == 1:
                self.decode(shape, {int(frames[start]): [out[0]]})
                return out
            if start != position:
                source = self._stream(frames[start:])
            position = -1
            with self._decoding(frames[start]):
                for target, (decoder, frame) in zip(out, source, strict=False):
                    decoder.check(frame)
                    decoder.store(frame, shape, [target])
            position = stop
            return out

        keeps = dtype == np.uint8 and not self.why_not_kept
        packets = (lambda start, stop: self.packets(frames[start:stop])) if keeps else None
        return Lazy((len(frames), *shape), dtype, read, packets)

    def _stream(self, frames: Integers) -> Iterator[tuple[VideoDecoder, Any]]:
        decoder, runs = VideoDecoder(self.format), self._runs(frames)
        key, stop = runs[0][0], runs[-1][1]
        head = next(rest := self._read([(key, stop)]))
        for start in self._starts(key, head[1]):
            packets = chain([head], rest) if start == key else self._read([(start, stop)])
            decoded = decoder.frames(packets)
            frame = next((frame for frame in decoded if frame.pts >= frames[0]), None)
            if frame is not None and frame.pts == frames[0]:
                break
        for number in frames.tolist():
            while frame is None or frame.pts != number:
                if (frame := next(decoded, None)) is None:
                    raise NoFrameError
            yield decoder, frame


class VideoFile:
    """Decodes the blocks that a `Video` has located. It pickles without the video's table."""

    def __init__(self, file: SourcePath, format: FrameFormat, video: Video | None = None) -> None:
        self.file, self.format, self._video = file, format, video

    def __reduce__(self) -> tuple[type, tuple[SourcePath, FrameFormat]]:
        return VideoFile, (self.file, self.format)

    def decode(
        self, data: memoryview, packets: Integers, shape: Shape, targets: Targets, nearest: bool
    ) -> None:
        """As `Video.decode`, from the bytes and the `Block.packets` of one block."""
        with _decoding(self.file, min(targets)):
            listed = _cut_packets(data, packets)
            if not _is_recovery_point(self.format, listed[0][1]):
                return decode_video(self.format, shape, listed, targets, nearest)
        # Only decoding shows how many earlier packets these frames need, so no plan has them.
        if (video := self._video) is None:
            video = Video(self.file)
            video.format, self._video = self.format, video
        video.decode(shape, targets, nearest)
