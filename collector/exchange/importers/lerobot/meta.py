"""What the folder `meta` says: the features, the episodes and the tasks."""

import contextlib
import hashlib
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from collector._types import Json, JsonObject
from collector.dataset.listing import concurrently
from collector.errors import ConversionError, NotFoundError, StorageError
from collector.formats.containers.path import SourcePath
from collector.formats.containers.text import lines_of

_FIELD = re.compile(r"\{(\w+)(:0?\d{0,2}d)?\}")
_KNOWN = {
    *("info.json", "episodes.jsonl", "tasks.jsonl", "tasks.parquet"),
    *("stats.json", "episodes_stats.jsonl"),
}


class Clip(NamedTuple):
    """The seconds of a video file that belong to an episode."""

    path: str
    start: float = 0.0
    stop: float = math.inf


class Listed(NamedTuple):
    """An episode as the metadata lists it. Paths are relative to the dataset."""

    number: int
    rows: int
    tasks: list[str]
    path: str
    clips: dict[str, Clip]


class Meta:
    """`listed` is in the order of the episodes' numbers, and has clips for `cameras` alone."""

    def __init__(self, folder: SourcePath, *, videos: bool = True) -> None:
        self.folder, described = folder, folder / "meta/info.json"
        self.info = read_info(folder)
        #: Stands for the place, in every process. The place's own identity may hold keys.
        self.handle = hashlib.blake2b(
            os.fsencode(folder.folder.identity), digest_size=8
        ).hexdigest()
        with described.reading():
            version = str(self.info["codebase_version"])
            if not version.startswith(("v2", "v3")):
                raise ConversionError(
                    f"{described} has codebase_version {version}, but only v2 and v3 can be read. "
                    "Upgrade the dataset with LeRobot's own script."
                )
            self.version, self.fps = int(version[1]), float(self.info["fps"])
            if not 0 < self.fps < math.inf:
                raise ConversionError(f"{described} has fps {self.fps}. Make it a positive number.")
            self.features: dict[str, JsonObject] = self.info["features"]
            self.videos = [key for key, own in self.features.items() if own["dtype"] == "video"]
            self.cameras = self.videos if videos else []
            listing = self._version_2() if self.version == 2 else self._version_3()
            self.listed = sorted(listing, key=lambda episode: episode.number)
        #: The text of each `task_index`; None if no file gives them.
        self.tasks = self._tasks()

    def _path(self, template: str, **fields: Any) -> str:
        def fill(match: re.Match[str]) -> str:
            return format(fields[match[1]], (match[2] or ":")[1:])

        return _FIELD.sub(fill, self.info[template])

    def _version_2(self) -> Iterator[Listed]:
        for row in _json_lines(self.folder / "meta/episodes.jsonl"):
            index = row["episode_index"]
            fields = {"episode_index": index}
            fields["episode_chunk"] = index // self.info.get("chunks_size", 1000)
            clips = {k: Clip(self._path("video_path", video_key=k, **fields)) for k in self.cameras}
            data = self._path("data_path", **fields)
            yield Listed(index, int(row["length"]), row.get("tasks", []), data, clips)

    def _version_3(self) -> list[Listed]:
        files = parquet_files(self.folder / "meta/episodes")
        if not files and self.info.get("total_episodes"):
            raise NotFoundError(f"{self.folder}/meta/episodes lists no episode. Download it.")
        tables = concurrently([self.folder.folder], _parquet_rows, files)
        paths: dict[tuple[str, int, int], str] = {}

        def path(row: JsonObject, key: str = "") -> str:
            prefix = f"videos/{key}" if key else "data"
            chunk, file = int(row[f"{prefix}/chunk_index"]), int(row[f"{prefix}/file_index"])
            if (key, chunk, file) not in paths:
                fields = {"video_key": key, "chunk_index": chunk, "file_index": file}
                paths[key, chunk, file] = self._path("video_path" if key else "data_path", **fields)
            return paths[key, chunk, file]

        def clip(row: JsonObject, key: str) -> Clip:
            start = float(row[f"videos/{key}/from_timestamp"])
            stop = row.get(f"videos/{key}/to_timestamp") or 0
            return Clip(path(row, key), start, stop if stop > start else math.inf)

        return [
            Listed(
                *(row["episode_index"], int(row["length"]), row.get("tasks") or [], path(row)),
                {key: clip(row, key) for key in self.cameras},
            )
            for table in tables
            for row in table
        ]

    def _tasks(self) -> dict[int, str] | None:
        readers = [("tasks.jsonl", _json_lines), ("tasks.parquet", _parquet_rows)]
        for name, read in readers if self.version == 2 else reversed(readers):
            file = self.folder / f"meta/{name}"
            try:
                rows = read(file)
            except NotFoundError:
                continue
            with file.reading():
                return {int(row["task_index"]): _task_text(row) for row in rows}
        return None

    def task_texts(self) -> list[str | None]:
        """By `task_index`. Empty if there is no table, or if its numbers are mostly gaps."""
        tasks = self.tasks or {}
        count = max(tasks, default=-1) + 1
        return [tasks.get(at) for at in range(count)] if count <= 4 * len(tasks) + 1024 else []

    def not_carried(self) -> list[str]:
        """What the metadata holds beside the episodes, their tasks, the card and statistics."""
        lost = []
        with contextlib.suppress(StorageError):  # A web server may list nothing.
            lost = [
                f"meta/{f.name}" for f in (self.folder / "meta").files() if f.name not in _KNOWN
            ]
        splits = self.info.get("splits")
        lost += ["the splits"] * (isinstance(splits, dict) and len(splits) > 1)
        for key, feature in self.features.items():
            if isinstance(info := feature.get("info"), dict) and info.get("has_audio"):
                lost.append(f"the sound of {key}")
            if feature["dtype"] not in ("image", "video") and feature.get("names"):
                lost += [f"the names of {key}"] * (_names(feature) is None)
        return lost

    def card(self, columns: dict[str, str]) -> JsonObject:
        """`columns` has the name that each feature gets here."""
        card: JsonObject = {"fps": int(self.fps) if self.fps.is_integer() else self.fps}
        if isinstance(robot := self.info.get("robot_type"), str):
            card["robot_type"] = robot
        names = {
            columns[key]: found
            for key, feature in self.features.items()
            if key in columns and (found := _names(feature))
        }
        return card | ({"names": names} if names else {})


def read_info(folder: SourcePath) -> Json:
    return (folder / "meta/info.json").json()


def parquet_files(folder: SourcePath) -> list[SourcePath]:
    """Those in the chunks of `folder`."""
    listings = concurrently([folder.folder], SourcePath.files, folder.folders())
    return [file for files in listings for file in files if file.suffix == ".parquet"]


def _json_lines(file: SourcePath) -> list[JsonObject]:
    with file.reading():
        return [json.loads(line) for line in lines_of([file.text()]) if line.strip()]


def _parquet_rows(file: SourcePath) -> list[JsonObject]:
    import pyarrow.parquet as pq

    with file.open() as handle, file.reading():
        reader = pq.ParquetFile(handle)
        names = [name for name in reader.schema_arrow.names if not name.startswith("stats/")]
        return list(reader.read(names, use_threads=False).to_pylist())


def _task_text(row: JsonObject) -> str:
    """pandas stores the text as the table's index, under the name that this happens to have."""
    texts = (row.get("task"), *row.values())
    return next((text for text in texts if isinstance(text, str)), "")


def _flattened(names: Json) -> Sequence[Any]:
    if isinstance(names, dict):
        if all(type(place) is int for place in names.values()):
            return sorted(names, key=names.__getitem__)
        names = list(names.values())
    return [n for own in names for n in _flattened(own)] if isinstance(names, list) else [names]


def _names(feature: JsonObject) -> list[str] | None:
    """One for each number of a vector. Files hold them as a list, a list of lists or a dict."""
    names = _flattened(feature.get("names"))
    fits = feature.get("shape") == [len(names)] and all(isinstance(name, str) for name in names)
    return list(names) if fits else None
