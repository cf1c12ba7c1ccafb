"""Consecutive episodes of any importer's `Source`, as a shard that is read where it lies."""

import os
import weakref
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from collector._types import Array, Arrays, Integers, JsonObject
from collector.errors import CollectorError, ConversionError, CorruptShardError
from collector.formats.containers.lazy import Columns, without_read_ahead
from collector.formats.containers.video import Video
from collector.formats.registry import Format
from collector.formats.scan import Scan
from collector.formats.shard import Shard
from collector.schema.columns import FLAG_COLUMNS, FLAGS, Column, empty_rows, size_of
from collector.schema.parts import LazyParts, Parts
from collector.schema.records import sum_rewards
from collector.sources.source import Episode, EpisodeAt, Source, environment_of
from collector.sources.video_reader import VideoReader
from collector.storage.cache import BlockCache
from collector.storage.column_reader import ColumnReader, Wanted
from collector.storage.folder import Folder
from collector.storage.memo import Memo

#: The decoded size of a block of a heavy column. One that is read in part costs only what is read.
_BLOCK_BYTES = 2**22
#: About what a column of an episode takes that is ready to be read, with its HDF5 object.
_OPEN_COLUMN_BYTES = 2**13
Result = TypeVar("Result")


def corrupt(error: CollectorError, where: str) -> CorruptShardError:
    """What is a bad source to `convert` is a bad shard to a Dataset, which may skip it."""
    return CorruptShardError(*error.args, path=where)


def flag_rows(name: str, parts: Parts, starts: Sequence[int], rows: Array) -> Array:
    """A flag in these rows of a shard of whole episodes, which begin at `starts`."""
    firsts = np.array(starts)
    episode = firsts.searchsorted(rows, "right") - 1
    if name == "is_first":
        return np.asarray(rows == firsts[episode])
    is_last = np.asarray(rows + 1 == firsts[episode + 1])
    if name == "is_last":
        return is_last
    return np.asarray(is_last & np.array(parts.field("terminated"), bool)[episode])


class Listed(NamedTuple):
    """What is known of an episode without reading its rows."""

    position: int
    rows: int
    created: int
    terminated: bool | None
    truncated: bool | None
    seed: int | None
    metadata: JsonObject


class _Kept(NamedTuple):
    value: Any
    nbytes: int = 0


class SourceReader:
    """What the shards of one source share: its open file, what they keep, and their ids."""

    def __init__(self, source: Source, folder: Folder, stay_open: bool) -> None:
        """`folder` stands for the source's place, and may be a file."""
        self.source, self.folder, self._stay_open = source, folder, stay_open
        self.environment = environment_of(source)
        self.shards: list[SourceShard] = []
        #: The decoded size of the light columns of all shards.
        self.light_bytes = 0
        self.light, self._episodes = Memo("light columns", 1 / 16), Memo("episodes", 1 / 8)
        self._videos = Memo("videos", 1 / 8)
        self.memos = (self.light, self._episodes, self._videos)
        self._once = Memo("ids", 0)

    def rows(self, position: int, name: str, start: int, stop: int) -> Array:
        """Rows of one column of one episode. No others are read."""
        process = os.getpid()  # A forked child must not share its parent's place in a file.
        if (episode_at := self._once.get(process, self._open).value) is None:
            with without_read_ahead(), closing(self.source.episodes(position, position + 1)) as one:
                return next(one).columns[name][start:stop]
        make = partial(_open_episode, episode_at, position)
        columns: Columns = self._episodes.get((process, position), make).value
        return columns[name][start:stop]

    def video(self, position: int, name: str) -> tuple[Video, Sequence[int] | Integers]:
        def make() -> _Kept:
            found = self.source.video(position, name)
            return _Kept(found, found[0].nbytes)

        video, frames = self._videos.get((position, name), make).value
        return video, frames

    def _open(self) -> _Kept:
        if not self._stay_open:
            return _Kept(None)
        stack = ExitStack()
        weakref.finalize(self, stack.close)
        with without_read_ahead():
            return _Kept(stack.enter_context(self.source.opened()))

    def ids(self, shard: "SourceShard") -> list[str]:
        """Reads all rows of the source once, since equal episodes are told apart by their order."""
        found: list[str] | CorruptShardError = self._once.get("ids", self._read_ids).value[shard]
        if isinstance(found, CorruptShardError):
            raise found
        return found

    def _read_ids(self) -> _Kept:
        found, equals = dict[SourceShard, list[str] | CorruptShardError](), Counter[str]()

        def id_of(episode: Episode) -> str:
            episode.identify(equals, lambda name: False)
            return episode.id

        for shard in self.shards:
            try:
                found[shard] = shard.of_each_episode(id_of)
            except CorruptShardError as error:
                found[shard] = error
        return _Kept(found)


def _open_episode(episode_at: EpisodeAt, position: int) -> _Kept:
    with without_read_ahead():
        columns = episode_at(position).columns
    return _Kept(columns, len(columns) * _OPEN_COLUMN_BYTES)


class SourceParts(LazyParts):
    """A shard's parts pass through whatever wraps it, so a refresh finds the last scan here."""

    scan: Scan
    #: Whether the files are as they were at that scan, given the names that are in the folder now.
    is_current: Callable[[set[str]], bool]


class SourceShard(Shard):
    """Episodes that have the same columns. Its `size` is not known, and so 0."""

    version = 1

    def __init__(
        self, reader: SourceReader, columns: tuple[Column, ...], listed: list[Listed], state: str
    ) -> None:
        """`state` stands for the source's place, its options and the versions of its files."""
        self._source, self.listed = reader, listed
        #: The first row of each episode, then the number of rows.
        self.starts = [0, *accumulate(episode.rows for episode in listed)]
        videos = reader.source.video_codecs
        self._light = [c for c in columns if not (c.heavy or c.name in videos)]
        handles = [f"{state}:{episode.position}" for episode in listed]
        created, rows = [e.created for e in listed], [e.rows for e in listed]
        parts = SourceParts(handles, created, rows, self._field)
        name = f"episodes {listed[0].position}-{listed[-1].position}"
        format = Format(reader.source.format, (), {}, True)
        super().__init__(reader.folder, name, format, 0, (*columns, *FLAG_COLUMNS), parts)
        reader.shards.append(self)
        reader.light_bytes += self.rows * sum(column.row_bytes for column in self._light)

    @contextmanager
    def _reporting_damage(self) -> Iterator[None]:
        try:
            yield
        except ConversionError as error:
            raise corrupt(error, self.where) from error.__cause__

    def guarded(self, call: Callable[[], Result]) -> Result:
        with self._reporting_damage():
            return call()

    def video(self, episode: int, key: str) -> tuple[Video, Sequence[int] | Integers]:
        return self._source.video(self.listed[episode].position, key)

    def of_each_episode(self, function: Callable[[Episode], Any]) -> list[Any]:
        """Apply a function in one pass, in which the source may read ahead."""
        start, stop = self.listed[0].position, self.listed[-1].position + 1
        with self._reporting_damage(), closing(self._source.source.episodes(start, stop)) as found:
            return [function(episode) for episode in found if episode.steps]

    def _field(self, name: str) -> Sequence[Any]:
        if name == "id":
            return self._source.ids(self)
        if name == "group":
            return self.of_each_episode(Episode.find_group)
        if name == "former_id":
            return self.of_each_episode(lambda episode: episode.former_id)
        if name == "total_reward":
            return self.of_each_episode(lambda e: sum_rewards(e.columns["reward"][0 : e.steps + 1]))
        if name == "environment":
            return [self._source.environment] * len(self.listed)
        return [getattr(episode, name) for episode in self.listed]

    def fill(self, column: Column, row: int, step: int, out: Array) -> None:
        """Fill `out` with every `step`-th row of the shard from `row` on."""
        stop, source = row + (len(out) - 1) * step + 1, self._source
        if column.name in FLAGS:
            out[...] = flag_rows(column.name, self.parts, self.starts, np.arange(row, stop, step))
        elif not column.heavy and (
            self.name in source.light
            or (len(out) == self.rows and len(self.listed) > 1)
            or source.light_bytes <= source.light.share.limit
        ):
            out[...] = source.light.get(self.name, self._read_light).value[column.name][
                row:stop:step
            ]
        elif column.heavy and step > 1:
            for number in range(len(out)):
                self.fill(column, row + number * step, 1, out[number : number + 1])
        else:
            for at in range(bisect_right(self.starts, row) - 1, bisect_left(self.starts, stop)):
                first, end = self.starts[at], min(stop, self.starts[at + 1])
                done = max(0, -((row - first) // step))
                if (start := row + done * step) >= end:
                    continue
                try:
                    found = source.rows(
                        self.listed[at].position, column.name, start - first, end - first
                    )
                except ConversionError as error:
                    raise corrupt(error, self.where) from error.__cause__
                out[done : done + len(range(start, end, step))] = found[::step]

    def _read_light(self) -> _Kept:
        arrays: Arrays = {column.name: empty_rows(column, self.rows) for column in self._light}
        ranges = pairwise(self.starts)

        def copy(episode: Episode) -> None:
            start, stop = next(ranges)
            for name, array in arrays.items():
                array[start:stop] = episode.columns[name][0 : stop - start]

        self.of_each_episode(copy)
        return _Kept(arrays, sum(map(size_of, arrays.values())))

    def stored_bytes(self, name: str) -> int:
        return 0

    def _open_column(self, index: int) -> ColumnReader:
        column, starts = self.columns[index], [0]
        if codec := self._source.source.video_codecs.get(column.name):
            return VideoReader(self, column, codec)
        if column.heavy:
            step = max(1, _BLOCK_BYTES // column.row_bytes)
            starts = [
                row for first, end in pairwise(self.starts) for row in range(first, end, step)
            ]
        return _Reader(self, column, [*starts, self.rows])


class _Reader(ColumnReader):
    def __init__(self, shard: SourceShard, column: Column, starts: Sequence[int]) -> None:
        super().__init__(column, starts)
        self._shard = shard

    def fill(self, block: int, wanted: Sequence[Wanted], cache: BlockCache | None) -> None:
        # Where the data outgrows the cache, reading a whole block for it would seldom pay.
        may_fit = self.column.heavy and cache is not None and cache.demand <= cache.limit
        if not (may_fit and self.filled_whole(block, wanted, cache)):
            for row, step, out in wanted:
                self._shard.fill(self.column, self.starts[block] + row, step, out)
