"""Neighbouring episodes of one data file, as a shard that is read where it lies."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from collector._types import Array, Integers
from collector.errors import CollectorWarning, ConversionError
from collector.formats.containers.lazy import Columns, LazyColumn, concatenate, length, views
from collector.formats.containers.path import SourcePath
from collector.formats.containers.video import Video
from collector.formats.registry import Format
from collector.formats.scan import Scan
from collector.formats.shard import Shard
from collector.schema.columns import (
    FLAG_COLUMNS,
    FLAGS,
    HAS_OBSERVATION,
    TASK,
    Column,
    blank,
    check_columns,
    filler,
)
from collector.schema.parts import LazyParts
from collector.schema.records import SECOND, sum_rewards
from collector.schema.values import as_metadata, lossless
from collector.sources.lerobot import cameras, steps
from collector.sources.lerobot.cameras import Camera
from collector.sources.lerobot.features import Features
from collector.sources.lerobot.files import DataFile, Files, index_file
from collector.sources.lerobot.ids import Ids
from collector.sources.lerobot.meta import Meta
from collector.sources.lerobot.readers import RepeatedText, RowsReader
from collector.sources.lerobot.tables import Tables
from collector.sources.shard import corrupt, flag_rows
from collector.sources.source import Episode, Options, describe
from collector.sources.video_reader import VideoReader, block_starts
from collector.storage.column_reader import ColumnReader
from collector.storage.memo import Memo
from collector.storage.pool import concurrently

Result = TypeVar("Result")
_FORMAT = Format("lerobot", (), {}, True)
_ENDINGS = {"next.done", "next.terminated", "next.truncated"}


class Common:
    """What the shards of one dataset share. Making it reads one data file, and no video."""

    def __init__(self, meta: Meta, files: Files, options: Options, first: int) -> None:
        self.meta, self.files, file = meta, files, files.file_of(meta.listed[first])
        self.ids = Ids(meta, files)
        self.stored = Features(meta, files, options, file)
        self.tables = Tables(self.stored)
        self.cameras = dict(_declared_cameras(meta, files))
        self.loaded, self._videos = Memo("light columns", 1 / 16), Memo("videos", 1 / 4)
        self.memos = (self.loaded, self._videos, self.tables.row_groups)
        self._checked = set[str]()
        found = steps.shaped(meta, file, self.tables.empty())
        roles = steps.roles(meta, found)
        #: The feature behind each column, and the field of `Steps` that says how it moves.
        self.features = {new: name for name, (_, new) in roles.items()}
        self.roles = {new: role for role, new in roles.values()}
        self.marks_observations = any(name.endswith(HAS_OBSERVATION) for name in found)
        self.roles |= {"reward": "reward", HAS_OBSERVATION: "infos"}
        columns = [
            self.cameras[column.name].column if column.name in self.cameras else column
            for column in describe(Episode(canonical(meta, file, found), first, str(file)))
            if column.name in self.cameras or column.name not in meta.cameras
        ]
        self.columns = (*columns, *FLAG_COLUMNS)
        check_columns(self.columns)
        self.shards: list[InPlaceShard] = []
        self.warned = False
        #: What was found, if nothing was missing.
        self.complete: Scan | None = None
        #: By position, the handles of episodes that were there before their files were rewritten.
        self.inherited: dict[int, str] = {}

    def continue_from(self, before: "Common") -> None:
        """If episodes were only added since, the earlier ones stay the same to open Datasets."""
        old, new = ([listed[:3] for listed in common.meta.listed] for common in (before, self))
        handles = {
            at: handle
            for s in before.shards
            for at, handle in zip(s.positions, s.handles, strict=True)
        }
        if len(old) < len(new) and old == new[: len(old)] and self.ids.continues(before.ids):
            self.inherited = handles

    def video(self, path: str, key: str) -> Video:
        video = self._videos.get(path, lambda: Video(self.files[path]))
        camera = self.cameras[key]
        camera.check(video)
        if key not in self._checked:
            if (found := Camera.found(self.meta, key, video).column) != camera.column:
                raise ConversionError(
                    f"{video.file} holds {found}, but meta/info.json describes {key!r} as "
                    f"{camera.column}. Correct the feature's video.pix_fmt there."
                )
            self._checked.add(key)
        return video

    @cached_property
    def sizes(self) -> dict[str, dict[str, int]]:
        """By shard and column, its share of the stored bytes, in proportion to its rows."""
        files: dict[tuple[str, str | None], list[tuple[str, int]]] = {}
        for shard in self.shards:
            for listed in shard.listed:
                paths = [(clip.path, key) for key, clip in listed.clips.items()]
                for place in ((shard.path, None), *(p for p in paths if self.files.has(p[0]))):
                    files.setdefault(place, []).append((shard.name, listed.rows))

        def measure(place: tuple[str, str | None]) -> dict[str, int]:
            if place[1] is not None:
                return {place[1]: self.files[place[0]].size()}
            stored = index_file(self.files[place[0]]).stored_bytes()
            return {new: stored.get(old.split("/")[0], 0) for new, old in self.features.items()}

        found: dict[str, dict[str, int]] = {shard.name: {} for shard in self.shards}
        measured = concurrently([self.meta.folder.folder], measure, list(files))
        for shares, sizes in zip(files.values(), measured, strict=True):
            total = sum(rows for _, rows in shares)
            for shard_name, rows in shares:
                of_shard = found[shard_name]
                of_shard |= {
                    name: of_shard.get(name, 0) + n * rows // total for name, n in sizes.items()
                }
        return found


def _declared_cameras(meta: Meta, files: Files) -> Iterator[tuple[str, Camera]]:
    """Without those that have no video, and those that are neither wanted nor well described."""
    for key in meta.cameras:
        try:
            if key not in files.absent:
                yield key, Camera.declared(meta, key)
        except ConversionError:
            if key in files.cameras:
                raise


def canonical(meta: Meta, file: SourcePath, found: Columns) -> Columns:
    """The rows of many episodes, aligned as though they were one."""
    rows = length(next(iter(found.values())))
    columns = steps.canonical(meta, found, steps.unread_cameras(meta, rows), str(file), [])
    if TASK not in columns and (tasks := steps.task_column(meta, found)) is not None:
        columns[TASK] = tasks
    return columns


class SharedParts(LazyParts):
    """A shard's parts pass through whatever wraps it, so a refresh finds `common` here."""

    common: Common
    is_inherited: bool

    def handles(self) -> Sequence[str]:
        """Another process would not find inherited ones."""
        return self.field("id") if self.is_inherited else super().handles()


class _Loaded(NamedTuple):
    found: Columns
    aligned: Columns
    firsts: Integers
    nbytes: int


class InPlaceShard(Shard):
    """Opens nothing until a row or a record is asked for. Its `size` is not known, and so 0."""

    def __init__(
        self, common: Common, path: str, data: DataFile | None, positions: list[int]
    ) -> None:
        self.common, self.path, self._data, self.positions = common, path, data, positions
        meta = common.meta
        self.listed = listed = [meta.listed[position] for position in positions]
        self.starts = [0, *accumulate(episode.rows + 1 for episode in listed)]
        name = path if data is None else f"{path} (episodes {listed[0].number}-{listed[-1].number})"
        created = [position * SECOND for position in positions]
        # Once the data file is replaced, a position may be another episode's.
        version = common.files.version(path)
        fresh = [f"{meta.handle}:{at}:{version}" for at in positions]
        self.handles = [
            common.inherited.get(at, new) for at, new in zip(positions, fresh, strict=True)
        ]
        parts = SharedParts(self.handles, created, [e.rows + 1 for e in listed], self._field)
        parts.common, parts.is_inherited = common, self.handles != fresh
        super().__init__(meta.folder.folder, name, _FORMAT, 0, common.columns, parts)
        self.version = meta.version
        self._frames: dict[tuple[int, str], range | Integers] = {}

    @cached_property
    def file(self) -> SourcePath:
        return self.common.files[self.path]

    def guarded(self, call: Callable[[], Result]) -> Result:
        try:
            return call()
        except ConversionError as error:
            raise corrupt(error, self.where) from error.__cause__

    def _load(self) -> _Loaded:
        common, file = self.common, self.file

        def load() -> _Loaded:
            table = common.tables.read(file, self._data, self.listed)
            found = steps.shaped(common.meta, file, table.columns)
            aligned = canonical(common.meta, file, found)
            return _Loaded(found, aligned, np.array(table.firsts), table.nbytes)

        return common.loaded.get(self.name, load)

    def found(self, episode: int) -> Columns:
        """An episode's rows as the data file has them."""
        loaded = self._load()
        first = int(loaded.firsts[episode])
        return views(loaded.found, first, first + self.listed[episode].rows)

    def _field(self, name: str) -> Sequence[Any]:
        return self.guarded(partial(self._record_field, name))

    def _record_field(self, name: str) -> Sequence[Any]:
        common, episodes = self.common, range(len(self.listed))
        if name == "metadata":
            return [as_metadata(steps.metadata_of(common.meta, listed)) for listed in self.listed]
        if name == "total_reward" and "reward" in common.features:
            rewards = self.read_rows(next(c for c in self.columns if c.name == "reward"), None)
            return [sum_rewards(rewards[start:stop]) for start, stop in pairwise(self.starts)]
        if name == "total_reward":
            return [0.0] * len(episodes)
        if name in ("terminated", "truncated") and _ENDINGS & common.stored.kept.keys():
            return [steps.ending_of(self.found(at))[name == "truncated"] for at in episodes]
        if name in ("id", "group"):
            return (common.ids.ids if name == "id" else common.ids.groups)(self.positions)
        return list(self._former_ids()) if name == "former_id" else [None] * len(episodes)

    def _former_ids(self) -> Iterator[str]:
        """They hash the features that are left out too. An episode that had none gives its id."""
        meta, file = self.common.meta, self.file
        table = self.common.tables.read(file, self._data, self.listed, every=True)
        every = steps.shaped(meta, file, table.columns)
        for position, listed, first in zip(self.positions, self.listed, table.firsts, strict=True):
            found = views(every, first, first + listed.rows)
            videos = steps.unread_cameras(meta, listed.rows)
            former = steps.episode_of(meta, position, file, found, videos, []).former_id
            yield former or self.common.ids.ids([position])[0]

    def video(self, episode: int, key: str) -> tuple[Video, range | Integers]:
        common, listed = self.common, self.listed[episode]
        video = common.video(listed.clips[key].path, key)
        if (frames := self._frames.get((episode, key))) is None:
            times = partial(self.timestamps, episode)
            frames = cameras.frames_of_rows(video, listed, key, common.meta.fps, times)
            by_time = not isinstance(frames, range)
            if by_time and not common.warned and cameras.drifts(times(), common.meta.fps):
                common.warned = True
                message = f"{video.file}: {cameras.DRIFT} {cameras.BY_TIME}"
                warnings.warn(message, CollectorWarning, stacklevel=2)
            self._frames[episode, key] = frames
        return video, frames

    def timestamps(self, episode: int) -> Array:
        return steps.timestamps(self.common.meta, self.found(episode), self.listed[episode].rows)

    def read_rows(self, column: Column, rows: Integers | None) -> Array:
        """Ascending rows of the shard, or all."""
        rows = np.arange(self.rows) if rows is None else rows
        if column.name in FLAGS:
            return flag_rows(column.name, self.parts, self.starts, rows)
        starts = np.array(self.starts)
        episode = starts.searchsorted(rows, "right") - 1
        step, is_last = rows - starts[episode], rows + 1 == starts[episode + 1]
        if column.name == HAS_OBSERVATION and not self.common.marks_observations:
            return np.asarray(~is_last)  # A loader may ask for this column of every episode.
        loaded, role = self._load(), self.common.roles.get(column.name, "observations")
        if (aligned := loaded.aligned.get(column.name)) is None and column.optional:
            return filler(column, len(rows))
        # At an episode's ends, the long episode has the rows of its neighbours.
        at = loaded.firsts[episode] + step - (is_last & (role in ("observations", "infos")))
        found = None if aligned is None else _rows_at(aligned, at, column.heavy)
        values = None if found is None else lossless(found, column.dtype)
        if values is None or values.shape[1:] != column.shape:
            raise self.common.tables.mismatch(self.file, column, found)
        if role != "observations":
            values[is_last if role == "infos" else step == 0] = blank(column)
        return values

    def stored_bytes(self, name: str) -> int:
        return self.guarded(lambda: self.common.sizes[self.name].get(name, 0))

    def _open_column(self, index: int) -> ColumnReader:
        column = self.columns[index]
        if (camera := self.common.cameras.get(column.name)) is not None:
            codec = cameras.declared_codec(self.common.meta, column.name)
            return VideoReader(self, camera.column, codec, camera.reading, camera.millimetres)

        def read(rows: Integers) -> Array:
            return self.guarded(partial(self.read_rows, column, rows))

        starts = block_starts(self.starts, column) if column.heavy else [0, self.rows]
        return RowsReader(
            column, starts, RepeatedText(read, self.rows).read if column.text else read
        )


def _rows_at(column: LazyColumn, rows: Integers, heavy: bool) -> Array:
    """A new array. Of a heavy column, only these rows are read."""
    if not heavy:
        return np.asarray(column[int(rows.min()) : int(rows.max()) + 1][rows - rows.min()])
    distinct, places = np.unique(rows, return_inverse=True)
    runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
    return np.asarray(concatenate([column[int(run[0]) : int(run[-1]) + 1] for run in runs])[places])
