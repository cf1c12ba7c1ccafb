"""The column readers of a dataset that is read in place. Each fetches what it needs itself."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from collector._types import Array, Integers
from collector.formats.containers.video import Video
from collector.formats.frames.decode import Targets
from collector.formats.frames.packets import FrameFormat, Packets, join_packets
from collector.formats.frames.reader import FrameReader
from collector.formats.frames.resize import resize_frame
from collector.schema.columns import Column
from collector.sources.lerobot.cameras import Camera
from collector.storage.cache import BlockCache
from collector.storage.column_reader import ColumnReader, Wanted

#: The decoded size of a block of frames. One that is read in part costs only what is read.
_BLOCK_BYTES = 2**24
_MOST_BLOCK_ROWS = 128


def block_starts(episodes: Sequence[int], column: Column) -> list[int]:
    """`episodes` has the first row of each, then the number of rows."""
    step = min(max(1, _BLOCK_BYTES // column.row_bytes), _MOST_BLOCK_ROWS)
    pairs = zip(episodes, episodes[1:], strict=False)
    return [*(row for first, end in pairs for row in range(first, end, step)), episodes[-1]]


def _may_fit(cache: BlockCache | None) -> bool:
    """Where the data outgrows the cache, decoding a whole block for it would seldom pay."""
    return cache is not None and cache.demand <= cache.limit


class RowsReader(ColumnReader):
    """A column whose rows come from `take(rows)`."""

    def __init__(
        self, column: Column, starts: Sequence[int], take: Callable[[Integers], Array]
    ) -> None:
        super().__init__(column, starts)
        self._take = take

    def decode(self, block: int, data: memoryview) -> Array:
        return self._take(np.arange(*self.starts[block : block + 2]))

    def fill(
        self, block: int, data: memoryview, wanted: Sequence[Wanted], cache: BlockCache | None
    ) -> None:
        first, end = self.starts[block : block + 2]
        size = (end - first) * self.column.row_bytes
        if (
            _may_fit(cache)
            and not self.column.text
            and self.worth_keeping(block, size, wanted, cache)
        ):
            return super().fill(block, data, wanted, cache)
        for row, step, out in wanted:
            out[...] = self._take(first + row + step * np.arange(len(out)))


class Runs:
    """A text column, which stays in memory as its runs of equal rows."""

    def __init__(self, take: Callable[[Integers], Array], rows: int) -> None:
        self._take, self._rows = take, rows
        self._runs: tuple[Array, Array] | None = None

    def take(self, rows: Integers) -> Array:
        if self._runs is None:
            values = self._take(np.arange(self._rows))
            differs = (values[1:] != values[:-1]).reshape(len(values) - 1, -1).any(1)
            firsts = np.flatnonzero(np.append(True, differs))
            self._runs = firsts, values[firsts].astype(object)
        firsts, texts = self._runs
        return np.asarray(texts[firsts.searchsorted(rows, "right") - 1])


class Clips(Protocol):
    """What a video's reader asks of its shard."""

    #: The first row of each episode, then the number of rows.
    starts: list[int]

    def clip(self, episode: int, key: str) -> tuple[Video, Sequence[int] | Integers]:
        """An episode's video, and the frame of each of its rows but the last, which repeats."""

    def guarded(self, call: Callable[[], Packets | None]) -> Packets | None: ...


class VideoReader(FrameReader):
    def __init__(self, shard: Clips, camera: Camera, codec: str) -> None:
        super().__init__(camera.column, block_starts(shard.starts, camera.column))
        self._shard, self._camera, self.shape = shard, camera, camera.column.shape
        self.format = FrameFormat(codec, (self.shape[0], self.shape[1]))

    @property
    def psnr(self) -> None:
        return None

    def worth_keeping(
        self, block: int, size: int, wanted: Sequence[Wanted], cache: BlockCache | None
    ) -> bool:
        return _may_fit(cache) and super().worth_keeping(block, size, wanted, cache)

    def decode_into(self, block: int, data: memoryview, targets: Targets) -> None:
        self._shard.guarded(lambda: self._decode(self.starts[block], targets))

    def _decode(self, first: int, targets: Targets) -> None:
        episode = bisect_right(self._shard.starts, first) - 1
        video, frames = self._shard.clip(episode, self._camera.column.name)
        first -= self._shard.starts[episode]
        wanted: dict[int, list[Array]] = {}
        for row, arrays in targets.items():
            wanted.setdefault(int(frames[min(first + row, len(frames) - 1)]), []).extend(arrays)
        video = self._camera.reading(video)
        if (millimetres := self._camera.millimetres) is None:
            return video.decode(self.shape, wanted, self.nearest)
        codes = {frame: [np.empty(self.shape, np.uint16)] for frame in wanted}
        video.decode(self.shape, codes)
        for frame, arrays in wanted.items():
            depth = millimetres.take(codes[frame][0], mode="clip")
            if arrays[0].shape != depth.shape:
                depth = resize_frame(depth, arrays[0].shape, self.nearest)
            for out in arrays:
                out[...] = depth

    def packets(self, start: int, stop: int) -> Packets | None:
        if self.column.shape != self.shape or self.column.dtype != np.uint8:
            return None
        starts = self._shard.starts

        def of(episode: int) -> Packets | None:
            video, frames = self._shard.clip(episode, self._camera.column.name)
            rows = np.arange(max(start, starts[episode]), min(stop, starts[episode + 1]))
            return video.packets(np.take(frames, rows - starts[episode], mode="clip"))

        episodes = range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
        return self._shard.guarded(lambda: join_packets(list(map(of, episodes))))
