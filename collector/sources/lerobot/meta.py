"""What the folder `meta` says: the features, the episodes and the tasks."""

import contextlib
import hashlib
import json
import math
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from collector._types import Json, JsonObject
from collector.errors import ConversionError, NotFoundError, StorageError
from collector.formats.containers.path import SourcePath
from collector.formats.containers.text import lines_of
from collector.sources.source import Options
from collector.storage.pool import concurrently

#: A dataset has one of these files. The second is that of version 1.
SIGNS = ("meta/info.json", "meta_data/episode_data_index.safetensors")
_UPGRADE = "Upgrade it with convert_dataset_v1_to_v2.py, which lerobot 0.3.3 is the last to have."
_FIELD = re.compile(r"\{(\w+)(:0?\d{0,2}d)?\}")
_KNOWN = {
    *("info.json", "episodes.jsonl", "tasks.jsonl", "tasks.parquet"),
    *("stats.json", "episodes_stats.jsonl"),
}
#: What LeRobot itself lists for each episode.
_LISTED = re.compile(r"episode_index|length|tasks|dataset_(from|to)_index|(data|videos|meta)/.*")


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


class UnreadError(ConversionError):
    """The dataset may be sound, but is of a kind that is not read."""


class Meta:
    """`listed` is in the order of the episodes' numbers, and has clips for `cameras` alone."""

    def __init__(self, folder: SourcePath, *, videos: bool = True) -> None:
        self.folder, self._described = folder, folder / "meta/info.json"
        self.info = read_info(folder)
        #: Stands for the place, in every process. The place's own identity may hold keys.
        self.handle = hashlib.blake2b(
            os.fsencode(folder.folder.identity), digest_size=8
        ).hexdigest()
        with self._described.reading():
            self.version, self.fps = self._checked_version(), float(self.info["fps"])
            if not 0 < self.fps < math.inf:
                raise ConversionError(
                    f"{self._described} has fps {self.fps}. Make it a positive number."
                )
            self.features: dict[str, JsonObject] = self.info["features"]
            declared = [
                key for key, feature in self.features.items() if feature["dtype"] == "video"
            ]
            self._chunk_size = self.info.get("chunks_size", 1000)
            if self.version == 2 and not self._chunk_size > 0:
                raise ValueError(f"its chunks_size is {self._chunk_size}")
        tables = self._episode_tables()
        self._fields = dict.fromkeys(name for _, rows in tables for row in rows[:1] for name in row)
        every = [row for _, rows in tables for row in rows]
        #: The cameras that are declared, but whose videos the metadata gives no place.
        self.unplaced = [key for key in declared if every and not self._has_place(key, every)]
        self.videos = [key for key in declared if key not in self.unplaced]
        self.cameras = self.videos if videos else []
        self._paths: dict[tuple[str, int, int], str] = {}
        self.listed: list[Listed] = []
        for file, rows in tables:
            with file.reading():
                self.listed += map(self._version_2 if self.version == 2 else self._version_3, rows)
        self.listed.sort(key=lambda episode: episode.number)
        #: The text of each `task_index`; None if no file gives them.
        self.tasks = self._tasks()

    @classmethod
    def for_reading(cls, folder: SourcePath, options: Options) -> "Meta":
        """What it says of the videos need not be sound if no camera is wanted."""
        try:
            return cls(folder, videos=options.videos)
        except ConversionError:
            meta = cls(folder, videos=False)
            if any(map(options.wants, meta.videos)):
                raise
            return meta

    def _checked_version(self) -> int:
        if "codebase_version" not in self.info:
            raise UnreadError(
                f"{self._described} has no codebase_version, so LeRobot did not write it. If this "
                'is a dataset in LeRobot\'s layout, add that field, such as "v2.1" or "v3.0".'
            )
        version, storage = str(self.info["codebase_version"]), self.info.get("storage_format")
        if not version.startswith(("v2", "v3")):
            raise UnreadError(
                f"{self._described} has codebase_version {version}, but only LeRobot's v2 and v3 "
                f"can be read. {_UPGRADE if version.startswith('v1') else 'Save it as v3.0.'}"
            )
        if storage == "collector":
            raise UnreadError(
                f"{self._described} belongs to a link, which holds no rows. Open the dataset that "
                "it points to, as collector.Link(path).dataset does."
            )
        if storage not in (None, "lerobot"):
            raise UnreadError(
                f"{self._described} has storage_format {storage!r}, but only LeRobot's default "
                "storage, in Parquet and mp4 files, can be read. Use a copy that is stored so."
            )
        return int(version[1])

    def _episode_tables(self) -> list[tuple[SourcePath, list[JsonObject]]]:
        if self.version == 2:
            file = self.folder / "meta/episodes.jsonl"
            try:
                return [(file, _json_lines(file))]
            except NotFoundError:
                raise NotFoundError(f"{file} is missing. Download all of meta.") from None
        files = parquet_files(self.folder / "meta/episodes")
        if not files and self.info.get("total_episodes"):
            raise NotFoundError(f"{self.folder}/meta/episodes lists no episode. Download it.")
        tables = concurrently([self.folder.folder], _parquet_rows, files)
        return list(zip(files, tables, strict=True))

    def _has_place(self, key: str, rows: Sequence[JsonObject]) -> bool:
        field = f"videos/{key}/chunk_index"
        listed = self.version == 2 or any(row.get(field) is not None for row in rows)
        return listed and bool(self.info.get("video_path"))

    def _path(self, template: str, **fields: Any) -> str:
        def fill(match: re.Match[str]) -> str:
            return format(fields[match[1]], (match[2] or ":")[1:])

        try:
            return _FIELD.sub(fill, self.info[template])
        except (KeyError, TypeError, ValueError):
            known = ", ".join(f"{{{name}}}" for name in fields)
            raise ConversionError(
                f"{self._described} has the {template} {self.info.get(template)!r}, but in version "
                f"{self.version} that must be a path with no other fields than {known}. Correct it."
            ) from None

    def _version_2(self, row: JsonObject) -> Listed:
        index = row["episode_index"]
        fields = {"episode_chunk": index // self._chunk_size, "episode_index": index}
        clips = {k: Clip(self._path("video_path", video_key=k, **fields)) for k in self.cameras}
        data = self._path("data_path", **fields)
        return Listed(index, int(row["length"]), row.get("tasks", []), data, clips)

    def _version_3(self, row: JsonObject) -> Listed:
        clips = {}
        for key in self.cameras:
            start = float(row[f"videos/{key}/from_timestamp"])
            stop = row.get(f"videos/{key}/to_timestamp") or 0
            clips[key] = Clip(self._file(row, key), start, stop if stop > start else math.inf)
        number, tasks = int(row["episode_index"]), row.get("tasks") or []
        return Listed(number, int(row["length"]), tasks, self._file(row), clips)

    def _file(self, row: JsonObject, key: str = "") -> str:
        """In version 3, an episode's data file, or with `key` its video."""
        prefix = f"videos/{key}" if key else "data"
        chunk, file = int(row[f"{prefix}/chunk_index"]), int(row[f"{prefix}/file_index"])
        if (key, chunk, file) not in self._paths:
            template, camera = ("video_path", {"video_key": key}) if key else ("data_path", {})
            path = self._path(template, chunk_index=chunk, file_index=file, **camera)
            self._paths[key, chunk, file] = path
        return self._paths[key, chunk, file]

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
        lost += [f"each episode's {name}" for name in self._fields if not _LISTED.fullmatch(name)]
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
    try:
        return (folder / SIGNS[0]).json()
    except NotFoundError:
        if not (folder / SIGNS[1]).is_file():
            raise
    raise UnreadError(
        f"{folder} is a LeRobot dataset of version 1, but only v2 and v3 can be read. {_UPGRADE}"
    )


def parquet_files(folder: SourcePath) -> list[SourcePath]:
    """Those in the chunks of `folder`."""
    listings = concurrently([folder.folder], SourcePath.files, folder.folders())
    return [file for files in listings for file in files if file.suffix == ".parquet"]


def _json_lines(file: SourcePath) -> list[JsonObject]:
    with file.reading():
        return [dict(json.loads(line)) for line in lines_of([file.text()]) if line.strip()]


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
    return [n for item in names for n in _flattened(item)] if isinstance(names, list) else [names]


def _names(feature: JsonObject) -> list[str] | None:
    """One for each number of a vector. Files hold them as a list, a list of lists or a dict."""
    names = _flattened(feature.get("names"))
    fits = feature.get("shape") == [len(names)] and all(isinstance(name, str) for name in names)
    return list(names) if fits else None
