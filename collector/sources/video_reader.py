"""A column of video files that are read in place, through plans."""

import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from collector._types import Array, Integers
from collector.errors import ConversionError, CorruptShardError
from collector.formats.containers.video import Video, VideoFile
from collector.formats.frames.decode import Shape
from collector.formats.frames.packets import FrameFormat, Packets, join_packets
from collector.formats.frames.reader import FrameReader, targets_of
from collector.formats.frames.resize import resize_frame
from collector.schema.columns import Column
from collector.storage.cache import BlockCache
from collector.storage.column_reader import (
    Block,
    StoredColumn,
    Task,
    VideoBlocks,
    Wanted,
)
from collector.storage.joining import group_bounds

#: The decoded size of a block of frames. One that is read in part costs only what is read.
_BLOCK_BYTES = 2**24
_MOST_BLOCK_ROWS = 128
Result = TypeVar("Result")


def block_starts(episodes: Sequence[int], column: Column) -> list[int]:
    """`episodes` has the first row of each, then the number of rows."""
    step = min(max(1, _BLOCK_BYTES // column.row_bytes), _MOST_BLOCK_ROWS)
    pairs = zip(episodes, episodes[1:], strict=False)
    return [*(row for first, end in pairs for row in range(first, end, step)), episodes[-1]]


def may_fit(cache: BlockCache | None) -> bool:
    """Where the data outgrows the cache, decoding a whole block for it would seldom pay."""
    return cache is not None and cache.demand <= cache.limit


class VideoShard(Protocol):
    """What a video's reader asks of its shard."""

    #: The first row of each episode, then the number of rows.
    starts: list[int]

    @property
    def where(self) -> str: ...

    def video(self, episode: int, key: str) -> tuple[Video, Sequence[int] | Integers]:
        """An episode's video, and the frame of each row. The last frame fills further rows."""

    def guarded(self, call: Callable[[], Result]) -> Result: ...


class VideoCoding(NamedTuple):
    """The blocks of one video file. A wanted row is the number of a frame in that file."""

    video: VideoFile
    #: The shard that errors name.
    shard: str
    #: These two are as in `FrameReader`.
    shape: Shape
    nearest: bool
    #: For a depth video, what each of its codes stands for.
    millimetres: Array | None

    def decode(self, where: str, block: Block, data: memoryview, wanted: Sequence[Wanted]) -> None:
        assert block.packets is not None
        decode, targets = partial(self.video.decode, data, block.packets), targets_of(wanted)
        try:
            if self.millimetres is None:
                return decode(self.shape, targets, self.nearest)
            codes = {frame: [np.empty(self.shape, np.uint16)] for frame in targets}
            decode(self.shape, codes, False)
        except ConversionError as error:
            raise CorruptShardError(*error.args, path=self.shard) from error.__cause__
        for frame, arrays in targets.items():
            depth = self.millimetres.take(codes[frame][0], mode="clip")
            if arrays[0].shape != depth.shape:
                depth = resize_frame(depth, arrays[0].shape, self.nearest)
            for out in arrays:
                out[...] = depth


class VideoReader(FrameReader):
    def __init__(
        self,
        shard: VideoShard,
        column: Column,
        codec: str,
        prepare: Callable[[Video], Video] | None = None,
        millimetres: Array | None = None,
    ) -> None:
        """`prepare` gives a video the format in which it is to be decoded."""
        super().__init__(column, block_starts(shard.starts, column))
        self._shard, self._name, self.shape = shard, column.name, column.shape
        self._prepare, self._millimetres = prepare, millimetres
        self.format = FrameFormat(codec, (self.shape[0], self.shape[1]))
        self._episode_starts = np.array(shard.starts)
        self._episodes = self._episode_starts.searchsorted(self.starts_array, "right") - 1
        #: By episode, its video while the dataset keeps that open, and the frame of each row.
        self._videos: dict[int, weakref.ref[Video]] = {}
        self._frames: dict[int, Sequence[int] | Integers] = {}

    @property
    def psnr(self) -> None:
        return None

    def worth_keeping(self, size: int, whole: bool, cache: BlockCache) -> bool:
        return may_fit(cache) and cache.wants(size, whole)

    def _open_video(self, episode: int) -> Video | None:
        return self._videos[episode]() if episode in self._videos else None

    def _video(self, episode: int) -> Video:
        if (video := self._open_video(episode)) is None:
            opening = partial(self._shard.video, episode, self._name)
            video, self._frames[episode] = self._shard.guarded(opening)
            self._videos[episode] = weakref.ref(video)
        return video

    def openings(self, blocks: Integers) -> list[Task]:
        episodes = dict.fromkeys(self._episodes[blocks].tolist())
        return [partial(self._video, at) for at in episodes if self._open_video(at) is None]

    def video_blocks(self, blocks: Integers, rows: Integers) -> list[VideoBlocks]:
        episode = self._episodes[blocks]
        frames, bounds = rows - self._episode_starts[episode], group_bounds(episode)
        videos: dict[Video, int] = {}
        #: For each episode: the number of its video, and its first and last frame.
        spans = []
        for number, (low, high) in zip(
            episode[bounds[:-1]].tolist(), pairwise(bounds.tolist()), strict=True
        ):
            file = videos.setdefault(self._video(number), len(videos))
            if not isinstance(shown := self._frames[number], range):
                frames[low:high] = np.take(shown, frames[low:high], mode="clip") - shown[0]
            spans.append((file, shown[0], shown[-1]))
        files, first, last = np.array(spans).repeat(bounds[1:] - bounds[:-1], 0).T
        frames = np.minimum(first + frames, last)
        order = np.lexsort((frames, blocks, files))
        frames, blocks, found = frames[order], blocks[order], []
        ranges = pairwise(group_bounds(files[order]).tolist())
        for video, (low, high) in zip(videos, ranges, strict=True):
            located = video.blocks(frames[low:high], blocks[low:high])
            found.append(
                VideoBlocks(self._stored(video), *located, order[low:high], frames[low:high])
            )
        return found

    def _stored(self, video: Video) -> StoredColumn:
        video, file = self._prepare(video) if self._prepare else video, video.file
        settings = self._shard.where, self.shape, self.nearest, self._millimetres
        coding = VideoCoding(VideoFile(file, video.format, video), *settings)
        return StoredColumn(file.holder, file.name, coding)

    def packets(self, start: int, stop: int) -> Packets | None:
        if self.column.shape != self.shape or self.column.dtype != np.uint8:
            return None
        starts = self._shard.starts

        def of(episode: int) -> Packets | None:
            video, frames = self._shard.video(episode, self._name)
            rows = np.arange(max(start, starts[episode]), min(stop, starts[episode + 1]))
            return video.packets(np.take(frames, rows - starts[episode], mode="clip"))

        episodes = range(bisect_right(starts, start) - 1, bisect_left(starts, stop))
        return self._shard.guarded(lambda: join_packets(list(map(of, episodes))))
