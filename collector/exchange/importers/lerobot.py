"""LeRobot datasets, versions 2 and 3, with their videos."""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from collector._types import Array
from collector.errors import ConversionError
from collector.exchange.align import SHIFTS, Steps, align
from collector.exchange.importer import Importer, Probe
from collector.exchange.source import CUT_SHORT, UNKNOWN, Episode, Episodes, Options, Source
from collector.formats.containers import images
from collector.formats.containers.arrays import OpenFiles, left_out
from collector.formats.containers.arrow import open_arrow
from collector.formats.containers.lazy import (
    Columns,
    blocks,
    length,
    mapped,
    reshaped,
    squeezed,
    views,
    whole,
)
from collector.formats.containers.path import SourcePath
from collector.schema.records import Ending

_COUNTERS = ("frame_index", "episode_index", "index")
_FIELD = re.compile(r"\{(\w+)(:0?\d{0,2}d)?\}")
_WITHOUT = "or leave the videos out with --no-videos (videos=False)"


class _Listed(NamedTuple):
    """An episode as the metadata lists it. `videos` gives a file and the time of row 0."""

    number: int
    rows: int
    tasks: list[str]
    file: SourcePath
    videos: dict[str, tuple[SourcePath, float]]


class LeRobot(Source):
    uses = ("videos",)

    def __init__(self, folder: SourcePath, options: Options) -> None:
        self._folder, described = folder, folder / "meta/info.json"
        self._info = described.json()
        with described.reading():
            version = str(self._info["codebase_version"])
            if not version.startswith(("v2", "v3")):
                raise ConversionError(
                    f"{described} has codebase_version {version}, but only v2 and v3 can be read. "
                    "Upgrade the dataset with LeRobot's own script."
                )
            super().__init__(folder, f"lerobot_{version[:2]}", SHIFTS["from"])
            self._fps, self._features = float(self._info["fps"]), self._info["features"]
            videos = [key for key, feature in self._features.items() if feature["dtype"] == "video"]
            self._videos = videos if options.videos else []
            listing = self._version_2() if version.startswith("v2") else self._version_3()
            self._listed = sorted(listing, key=lambda episode: episode.number)
        self.count = len(self._listed)
        self._check_files()
        first = self._listed[0].videos if self._listed else {}
        self._layouts = {key: images.video_layout(file) for key, (file, _) in first.items()}
        if self._videos:
            self.notes.append(f"Decoded from lossy video: {', '.join(videos)}.")
        else:
            self.notes += left_out(videos, "videos, as asked")
        self.notes += left_out(_COUNTERS[::2], "counters")

    def _path(self, template: str, **fields: Any) -> SourcePath:
        def fill(match: re.Match[str]) -> str:
            return format(fields[match[1]], (match[2] or ":")[1:])

        return self._folder / _FIELD.sub(fill, self._info[template])

    def _version_2(self) -> Iterator[_Listed]:
        file = self._folder / "meta/episodes.jsonl"
        with file.open() as lines, file.reading():
            rows = [json.loads(line) for line in lines if line.strip()]
        for row in rows:
            index = row["episode_index"]
            fields = {"episode_index": index}
            fields["episode_chunk"] = index // self._info.get("chunks_size", 1000)
            videos = {
                k: (self._path("video_path", video_key=k, **fields), 0.0) for k in self._videos
            }
            data = self._path("data_path", **fields)
            yield _Listed(index, row["length"], row.get("tasks", []), data, videos)

    def _version_3(self) -> Iterator[_Listed]:
        import pyarrow.parquet as pq

        chunks = (self._folder / "meta/episodes").folders()
        for file in (
            file for chunk in chunks for file in chunk.files() if file.suffix == ".parquet"
        ):
            with file.open() as handle, file.reading():
                reader = pq.ParquetFile(handle)
                names = [
                    name for name in reader.schema_arrow.names if not name.startswith("stats/")
                ]
                rows = reader.read(names, use_threads=False).to_pylist()
            for row in rows:

                def located(
                    template: str, prefix: str, key: str = "", row: Any = row
                ) -> SourcePath:
                    fields = {n: int(row[f"{prefix}/{n}"]) for n in ("chunk_index", "file_index")}
                    return self._path(template, video_key=key, **fields)

                videos = {
                    k: (located("video_path", f"videos/{k}", k), row[f"videos/{k}/from_timestamp"])
                    for k in self._videos
                }
                data = located("data_path", "data")
                yield _Listed(
                    row["episode_index"], row["length"], row.get("tasks") or [], data, videos
                )

    def _check_files(self) -> None:
        data = dict.fromkeys(episode.file for episode in self._listed)
        videos = dict.fromkeys(file for e in self._listed for file, _ in e.videos.values())
        for files, kind, advice in (
            (data, "data file", "it"),
            (videos, "video", f"it, {_WITHOUT}"),
        ):
            if missing := [file for file in files if not file.is_file()]:
                more = f", and so are {len(missing) - 1} more" if len(missing) > 1 else ""
                raise ConversionError(
                    f"The {kind} {missing[0]} is missing{more}. Download {advice}."
                )

    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        ranges: dict[int, tuple[int, int]] = {}
        current = None
        with closing(OpenFiles(open_arrow, limit=1)) as files:
            for position in self._positions(start, stop):
                listed = self._listed[position]
                arrays = files.arrays(listed.file)
                if listed.file != current:
                    current, ranges = listed.file, _ranges(arrays.columns, listed)
                first, end = ranges.get(listed.number, (0, 0))
                if end - first != listed.rows:
                    raise ConversionError(
                        f"{listed.file} has {end - first} consecutive rows of episode "
                        f"{listed.number}, but the metadata says {listed.rows}. Download it again."
                    )
                yield self._episode(position, views(arrays.columns, first, end), arrays.notes())

    def _episode(self, position: int, found: Columns, notes: list[str]) -> Episode:
        listed = self._listed[position]
        label = f"{self.name}, episode {listed.number}"
        for name in _COUNTERS:
            found.pop(name, None)
        found = {name: self._shaped(name, column) for name, column in found.items()}
        for name in ("timestamp", "next.done", "next.truncated", "next.terminated"):
            if name in found:
                found[name] = whole(squeezed(found[name]))
        times = np.arange(listed.rows) / self._fps
        if "timestamp" in found:
            times = whole(found["timestamp"]).astype(np.float64)
        steps = Steps({}, {}, found.pop("next.reward", None) or found.pop("reward", None))
        for key, (file, offset) in listed.videos.items():
            steps.observations[key] = images.video(
                file, offset + times, self._fps, self._layouts[key]
            )
        has_observations = any(name.startswith("observation") for name in (*found, *listed.videos))
        for name, column in found.items():
            if name in ("action", "actions") and "action" not in steps.actions:
                steps.actions["action"] = column
            elif name.startswith(("action.", "action/")):
                nested = f"info/{name}" if "action" in found else f"action/{name[7:]}"
                steps.actions[nested] = column
            elif name.startswith("next."):
                steps.outcomes[f"info/{name[5:]}"] = column
            elif name.startswith("observation") or not (
                has_observations or name in ("timestamp", "task_index")
            ):
                steps.observations[name] = column
            else:
                steps.infos[f"info/{name}"] = column
        if not steps.observations and not self._videos:
            raise ConversionError(f"{label} has no observations but its videos. Convert with them.")
        metadata = {"episode_index": listed.number, "tasks": listed.tasks, "fps": self._fps}
        columns, ending = align(steps, "from", label, notes), _ending(found)
        unhashed = frozenset(listed.videos)
        return Episode(columns, position, label, ending, notes, metadata, unhashed=unhashed)

    def _shaped(self, name: str, column: Any) -> Any:
        """Shape [1] is stored as a scalar; an action or observation gets its axis back."""

        def filled(values: Array) -> Array:
            if np.ma.is_masked(values) and name.startswith(("observation", "action", "next.")):
                raise ConversionError(f"{self.name}: {name!r} holds nulls. Fill them in.")
            return np.ma.getdata(values)

        column = mapped(column, filled)
        declared = tuple(self._features.get(name, {}).get("shape") or ())
        is_vector = name.startswith(("observation", "action")) and column.dtype.kind == "f"
        if declared == (1,) and is_vector and not column.shape[1:]:
            return reshaped(column, (1,))
        return column


def _ranges(columns: Columns, listed: _Listed) -> dict[int, tuple[int, int]]:
    """The rows of each episode in a data file. The metadata's indices count over all files."""
    if "episode_index" not in columns:
        return {listed.number: (0, length(next(iter(columns.values()))))}
    ranges: dict[int, tuple[int, int]] = {}
    for offset, block in blocks(squeezed(columns["episode_index"])):
        cuts = [0, *(np.flatnonzero(np.diff(block)) + 1).tolist(), len(block)]
        for start, stop in zip(cuts, cuts[1:], strict=False):
            first, end = ranges.get(int(block[start]), (offset + start, offset + start))
            ranges[int(block[start])] = (first, offset + stop if end == offset + start else end)
    if len(ranges) == 1 and f"episode_{listed.number:06d}" in listed.file.name:
        return {listed.number: ranges.popitem()[1]}  # merging tools rename files, and edit no row
    return ranges


def _ending(found: Columns) -> Ending:
    """`next.done` merges both endings, so it tells them apart only beside `next.truncated`."""
    done, terminated, truncated = (
        bool(whole(found[name])[-1:].any()) if name in found else None
        for name in ("next.done", "next.terminated", "next.truncated")
    )
    if truncated is None:
        return (True, False) if terminated else UNKNOWN
    if terminated is not None:
        return terminated, truncated
    if truncated:
        return False, True
    return UNKNOWN if done is None else (True, False) if done else CUT_SHORT


def _detect(probe: Probe) -> bool:
    return probe.is_folder and (probe.path / "meta/info.json").is_file()


IMPORTERS = (Importer("lerobot", _detect, LeRobot, ("lerobot_v2", "lerobot_v3")),)
