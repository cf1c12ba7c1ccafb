"""The frames of a video file, by number: a few of them take one ranged read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import numpy as np

from collector._optional import require
from collector._types import Array, Integers
from collector.errors import CollectorError, ConversionError
from collector.formats.containers.lazy import Lazy, LazyColumn
from collector.formats.containers.mp4 import read_samples
from collector.formats.containers.path import SourcePath
from collector.formats.frames.codec import MAX_SIDE, VIDEO
from collector.formats.frames.decode import Shape, Targets, VideoDecoder, decode_video
from collector.formats.frames.packets import Group, Packets

_MOST_REQUEST = 2**22


def _narrowed(values: Array) -> Array:
    return values.astype(np.uint32) if values.max() < 2**32 and values.min() >= 0 else values


class Video:
    """Holds the file's table, about 14 bytes a frame, and no open file. Frames count as shown."""

    def __init__(self, file: SourcePath) -> None:
        self.file = file
        with file.reading():
            samples, self.size = read_samples(file)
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

    @property
    def why_not_kept(self) -> str | None:
        """Why a shard cannot hold these packets, if it cannot."""
        if self.format.codec not in VIDEO:
            return f"its codec is {self.format.codec}"
        return "its frames are stored out of order (B-frames)" if self.reordered else None

    def _packets_of(self, frames: Integers) -> Integers:
        return frames + self._hidden if self._packets is None else self._packets[frames]

    def _keys_of(self, frames: Integers) -> Integers:
        """The packet at which the decoding of each frame starts."""
        after = self._key_frames.searchsorted(frames.astype(self._key_frames.dtype), "right")
        return np.asarray(self._keys[np.maximum(after, 1) - 1])

    def _runs(self, frames: Integers) -> list[tuple[int, int]]:
        """The ranges of packets that ascending frames need. Each starts at a key frame."""
        runs: list[tuple[int, int]] = []
        needs = zip(self._keys_of(frames).tolist(), self._packets_of(frames).tolist(), strict=True)
        for key, packet in needs:
            if runs and key <= runs[-1][1]:
                runs[-1] = runs[-1][0], max(runs[-1][1], packet + 1)
            else:
                runs.append((key, packet + 1))
        return runs

    def _read(self, runs: Sequence[tuple[int, int]]) -> Iterator[tuple[int, memoryview]]:
        """Each packet with its frame. A request holds at most twice the bytes that are used."""
        numbers = np.concatenate([np.arange(*run) for run in runs])
        frames = (
            numbers - self._hidden if self._frames is None else self._frames[numbers]
        ).tolist()
        offsets, sizes = self._offsets[numbers].tolist(), self._sizes[numbers].tolist()
        folder, first = self.file.holder, 0
        while first < len(offsets):
            begin, stop, used = offsets[first], first + 1, sizes[first]
            end = begin + used
            while stop < len(offsets) and offsets[stop] >= end and end - begin < _MOST_REQUEST:
                if offsets[stop] + sizes[stop] - begin > 2 * (used + sizes[stop]):
                    break
                end, used, stop = offsets[stop] + sizes[stop], used + sizes[stop], stop + 1
            wanted = max(0, min(end, self.size) - begin)
            data = memoryview(folder.read(self.file.name, begin, wanted))
            if len(data) < end - begin:
                raise ValueError("the file ends before its frames do")
            for at in range(first, stop):
                yield frames[at], data[offsets[at] - begin :][: sizes[at]]
            first = stop

    @contextmanager
    def _decoding(self, frame: int) -> Iterator[None]:
        av = require("av", purpose=f"Decoding {self.file} (--no-videos leaves videos out)")
        try:
            yield
        except CollectorError:
            raise
        except (ValueError, av.FFmpegError) as error:
            raise ConversionError(
                f"Cannot decode {self.file} from frame {frame} on: {error}. Download it again."
            ) from error

    def pixel_format(self) -> str:
        """FFmpeg's name for it, from the first frame."""
        with self._decoding(0):
            for frame in VideoDecoder(self.format).frames(self._read(self._runs(np.arange(1)))):
                return str(frame.format.name)
            raise ValueError("a packet gives no frame")

    def decode(self, shape: Shape, targets: Targets, nearest: bool = False) -> None:
        """Fill the arrays of each frame. `shape` is that of a frame as it is stored."""
        frames = np.array(sorted(targets))
        runs = self._runs(frames)
        packets, keys = self._read(runs), self._keys_of(frames)
        cuts = keys.searchsorted([first for first, _ in runs]).tolist()
        with self._decoding(frames[0]):
            for (first, stop), (low, high) in zip(runs, pairwise([*cuts, None]), strict=True):
                own = [next(packets) for _ in range(first, stop)]
                wanted = {frame: targets[frame] for frame in frames[low:high].tolist()}
                decode_video(self.format, shape, own, wanted, nearest)

    def packets(self, frames: Integers) -> Packets | None:
        """These frames, with the packets that they depend on."""
        if self.why_not_kept:
            return None
        with self._decoding(frames[0]):
            data = dict(self._read(self._runs(np.unique(frames))))
        keys = self._keys_of(frames) - self._hidden
        cuts = np.flatnonzero((np.diff(frames) != 1) | (np.diff(keys) != 0)) + 1
        groups = []
        for low, high in pairwise([0, *cuts.tolist(), len(frames)]):
            key, first, last = int(keys[low]), int(frames[low]), int(frames[high - 1])
            groups.append(Group([data[frame] for frame in range(key, last + 1)], first - key))
        return Packets(self.format, groups)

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
                    decoder.store(frame, shape, target)
            position = stop
            return out

        keeps = dtype == np.uint8 and not self.why_not_kept
        packets = (lambda start, stop: self.packets(frames[start:stop])) if keeps else None
        return Lazy((len(frames), *shape), dtype, read, packets)

    def _stream(self, frames: Integers) -> Iterator[tuple[VideoDecoder, Any]]:
        decoder, frame = VideoDecoder(self.format), None
        runs = self._runs(frames)
        decoded = decoder.frames(self._read([(runs[0][0], runs[-1][1])]))
        for number in frames.tolist():
            while frame is None or frame.pts != number:
                if (frame := next(decoded, None)) is None:
                    raise ValueError("a packet gives no frame")
            if (frame.height, frame.width) != self.format.size:
                raise ValueError("the size of its frames changes")
            if frame.is_corrupt:
                raise ValueError("a frame is incomplete")
            yield decoder, frame
