"""Which files of a dataset are there, and which of them holds each episode's rows."""

import contextlib
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from collector import _args
from collector.errors import ConversionError, NotFoundError, StorageError
from collector.formats.containers.arrow import to_numpy
from collector.formats.containers.path import SourcePath
from collector.sources.lerobot.meta import Listed, Meta, parquet_files
from collector.sources.source import Options
from collector.storage.pool import concurrently

WITHOUT_VIDEOS = "leave the videos out with --no-videos (videos=False) or columns="


class DataFile(NamedTuple):
    """A Parquet file's footer, and where the rows of each `episode_index` first lie in it."""

    file: SourcePath
    footer: Any
    #: The first row of each row group, then the number of rows.
    groups: list[int]
    ranges: dict[int, tuple[int, int]]

    def rows_of(self, listed: Listed) -> tuple[int, int]:
        first, end = self.ranges.get(listed.number, (0, 0))
        # Merging tools rename the files of version 2, and edit no row.
        renamed = len(self.ranges) == 1 and f"episode_{listed.number:06d}" in self.file.name
        if renamed or not self.ranges:
            first, end = 0, self.groups[-1]
        if end - first != listed.rows:
            raise ConversionError(
                f"{self.file} has {end - first} consecutive rows of episode {listed.number}, but "
                f"the metadata says {listed.rows}. Download it again."
            )
        return first, end

    def stored_bytes(self) -> Counter[str]:
        """By feature."""
        footer, sizes = self.footer, Counter[str]()
        names = sorted(footer.schema.to_arrow_schema().names, key=len, reverse=True)
        for number in range(footer.num_columns):
            path = f"{footer.schema.column(number).path}."
            chunks = (footer.row_group(g).column(number) for g in range(footer.num_row_groups))
            name = next((name for name in names if path.startswith(f"{name}.")), "")
            sizes[name] += sum(chunk.total_compressed_size for chunk in chunks)
        return sizes


@contextlib.contextmanager
def open_parquet(file: SourcePath, footer: Any = None, buffer_size: int = 0) -> Iterator[Any]:
    import pyarrow.parquet as pq

    with contextlib.ExitStack() as stack, file.reading():
        handle = file.path if file.is_local else stack.enter_context(file.open())
        try:
            yield stack.enter_context(
                pq.ParquetFile(handle, metadata=footer, pre_buffer=False, buffer_size=buffer_size)
            )
        finally:  # Also where an old footer did not fit the new file.
            file.holder.check(file.name)


def index_file(file: SourcePath, reader: Any = None) -> DataFile:
    """Reads no rows where the footer shows that a row group has one episode."""
    if reader is None:
        with open_parquet(file) as reader:
            return index_file(file, reader)
    footer, groups, ranges = reader.metadata, [0], dict[int, tuple[int, int]]()
    paths = [footer.schema.column(i).path for i in range(footer.num_columns)]
    column = next((i for i, p in enumerate(paths) if p.split(".")[0] == "episode_index"), None)
    for number in range(footer.num_row_groups):
        group, offset = footer.row_group(number), groups[-1]
        groups.append(offset + group.num_rows)
        if column is None or not group.num_rows:
            continue
        known = group.column(column).statistics
        if known is not None and known.has_min_max and known.min == known.max:
            runs = [(known.min, 0, group.num_rows)]
        else:
            table = reader.read_row_group(number, ["episode_index"], use_threads=False)
            values = to_numpy(table[0].combine_chunks()).reshape(group.num_rows)
            cuts = [0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)]
            runs = [(values[a], a, b) for a, b in zip(cuts, cuts[1:], strict=False)]
        for episode, start, stop in runs:
            first, end = ranges.get(int(episode), (offset + start, offset + start))
            ranges[int(episode)] = first, offset + stop if end == offset + start else end
    return DataFile(file, footer, groups, ranges)


class Files:
    """Lists folders, and opens no video. Version 3's data files are indexed by their footers."""

    def __init__(self, meta: Meta, options: Options) -> None:
        self._meta, cameras = meta, list(filter(options.wants, meta.cameras))
        self._folders: dict[str, SourcePath] = {}
        named = dict.fromkeys(episode.path for episode in meta.listed)
        videos = dict.fromkeys(e.clips[key].path for e in meta.listed for key in cameras)
        self._present = self._there([*named, *videos])
        #: By episode number, for version 3.
        self.indexed: dict[int, DataFile] = {}
        #: Why a data file does not open, by its path.
        self.damaged: dict[str, ConversionError] = {}
        if meta.version == 3:
            self._find_episodes([path for path in named if path in self._present])
        #: For each wanted camera that has no video at all, a clause that says so.
        self.absent = dict(self._without_videos(cameras, options))
        #: The cameras whose videos an episode needs.
        self.cameras = [key for key in cameras if key not in self.absent]

    def _without_videos(self, cameras: list[str], options: Options) -> Iterator[tuple[str, str]]:
        """One that is asked for by name is not given up, so its episodes count as missing."""
        meta = self._meta
        for key in filter(options.wants, meta.unplaced if options.videos else ()):
            where = "meta/episodes" if meta.info.get("video_path") else "video_path"
            yield key, f"{where} names no video of it"
        first = next((e for e in meta.listed if e.rows and not self.lacks_rows(e)), None)
        for key in cameras:
            named = key in (options.columns or ())
            if first and not named and not any(self.has(e.clips[key].path) for e in meta.listed):
                yield key, f"it has no video at all, such as {self[first.clips[key].path]}"

    def __getitem__(self, path: str) -> SourcePath:
        parent, name = posixpath.split(path)
        return self._folder(parent) / name

    def version(self, path: str) -> str | None:
        """What a file was when it was first seen."""
        parent, _, name = path.rpartition("/")
        return self._folder(parent).folder.version(name)

    def _folder(self, path: str) -> SourcePath:
        if path not in self._folders:
            self._folders[path] = self._meta.folder / path
        return self._folders[path]

    def _there(self, paths: Iterable[str]) -> set[str]:
        folders: dict[str, list[str]] = {}
        for path in paths:
            folders.setdefault(posixpath.dirname(path), []).append(path)

        def present(paths: list[str]) -> list[str]:
            first = self[paths[0]]
            if not first.is_local:
                names: set[str] = set()
                with contextlib.suppress(StorageError):  # A web server may list nothing.
                    names = set(first.parent.folder.names())
                if names or not first.is_file():
                    return [path for path in paths if posixpath.basename(path) in names]
            home = first.parent.folder
            return [path for path in paths if home.is_file(posixpath.basename(path))]

        found = concurrently([self._meta.folder.folder], present, list(folders.values()))
        return {path for paths in found for path in paths}

    def _index(self, paths: list[str]) -> dict[str, DataFile]:
        def attempt(path: str) -> DataFile | None:
            try:
                return index_file(self[path])
            except ConversionError as error:
                self.damaged[path] = error
                return None

        found = concurrently([self._meta.folder.folder], attempt, paths)
        return {path: data for path, data in zip(paths, found, strict=True) if data is not None}

    def data_paths(self) -> list[str]:
        """All that are in the chunks of `data`, whether or not an episode names them."""
        try:
            files = parquet_files(self._meta.folder / "data")
        except NotFoundError:
            return []
        return list(map(self.path_of, files))

    def path_of(self, file: SourcePath) -> str:
        return str(file).removeprefix(f"{self._meta.folder}/")

    def _find_episodes(self, named: list[str]) -> None:
        """`data/file_index` may be stale, which LeRobot's reader never notices."""
        files = self._index(named)
        for episode in self._meta.listed:
            data = files.get(episode.path)
            if data is not None and (episode.number in data.ranges or not data.ranges):
                self.indexed[episode.number] = data
        if lost := {e.number for e in self._meta.listed if e.rows} - self.indexed.keys():
            others = set(self.data_paths()).difference(named)
            for data in (*files.values(), *self._index(sorted(others)).values()):
                for number in lost.intersection(data.ranges):
                    self.indexed.setdefault(number, data)

    def data_file(self, episode: Listed) -> DataFile:
        if self._meta.version == 2:
            return index_file(self[episode.path])
        if episode.number not in self.indexed:
            raise self.damaged[episode.path]
        return self.indexed[episode.number]

    def holding_rows(self) -> list[SourcePath]:
        """The data files that are there, and that listed episodes have rows in."""
        there = (e for e in self._meta.listed if e.rows and not self.lacks_rows(e))
        return list(dict.fromkeys(map(self.file_of, there)))

    def file_of(self, episode: Listed) -> SourcePath:
        data = self.indexed.get(episode.number)
        return self[episode.path] if data is None else data.file

    def lacks_rows(self, episode: Listed) -> bool:
        if self._meta.version == 2:
            return episode.path not in self._present
        return episode.number not in self.indexed and episode.path not in self.damaged

    def has(self, path: str) -> bool:
        return path in self._present

    def lacks(self, episode: Listed) -> bool:
        videos = (episode.clips[key].path for key in self.cameras)
        return bool(episode.rows) and (self.lacks_rows(episode) or not all(map(self.has, videos)))

    def missing(self) -> tuple[str, bool] | None:
        """A sentence on the files that are not there, and whether they are all videos."""
        episodes = [episode for episode in self._meta.listed if self.lacks(episode)]
        if not episodes:
            return None
        rowless = list(filter(self.lacks_rows, episodes))
        if rowless and self.has(rowless[0].path):
            file, others = self[rowless[0].path], _args.counted(len(rowless), "episode")
            return (
                f"Neither {file} nor another data file has episode {rowless[0].number}; the rows "
                f"of {others} are missing."
            ), False
        videos = (e.clips[key].path for e in episodes for key in self.cameras)
        paths = list(
            dict.fromkeys([e.path for e in rowless] or (p for p in videos if not self.has(p)))
        )
        more = f", and so are {len(paths) - 1} more" if len(paths) > 1 else ""
        kind = "data file" if rowless else "video"
        return f"The {kind} {self[paths[0]]} is missing{more}.", not rowless
