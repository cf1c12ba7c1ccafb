"""LeRobot v3.0: Parquet files with a row for each step, and pictures as PNG within them."""

import functools
import json
import math
import numbers
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from collector._types import Arrays, JsonObject
from collector.errors import ConversionError, UsageError
from collector.exchange.export import lerobot_tables as tables
from collector.exchange.export import states
from collector.exchange.export.base import Exporter, has_final_observation, last_only
from collector.exchange.source import Episode
from collector.formats.containers.arrays import left_out
from collector.formats.containers.lazy import BLOCK_BYTES, Columns, row_bytes, view
from collector.schema.columns import DTYPES, Column

DEFAULT_FPS = 30
_FILES_PER_CHUNK = 1000
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_STATE = "observation.state"
_OWN = {
    name: Column(name, DTYPES[dtype], ())
    for dtype, names in {
        "bool": ("next.done", "next.truncated"),
        "float32": ("timestamp",),
        "int64": ("frame_index", "episode_index", "index", "task_index"),
    }.items()
    for name in names
}


class LeRobotExporter(Exporter):
    takes = ("fps", "task", "flatten")
    shift = "actions and rewards one row earlier: row t holds the step from observation t"
    keeps_empty = False

    def _check_options(self) -> None:
        states.check_flatten(self._options)
        if not _is_rate(fps := self._options.get("fps", DEFAULT_FPS)):
            raise UsageError(f"fps must be a positive number of steps a second, got {fps!r}.")
        if not isinstance(task := self._options.get("task", ""), str):
            raise UsageError(f"task must be a text that describes the task, got {task!r}.")

    def _plan(self, first: Episode) -> None:
        self._lose(["ids", "creation times"])
        self._lose_environment()
        fps: Any = self._options.get("fps", first.metadata.get("fps"))
        if not _is_rate(fps):
            fps = DEFAULT_FPS
            self._remarks.append(f"Timestamps assume {fps} steps a second; --fps (fps=) sets that.")
        self._fps = int(fps) if fps == int(fps) else float(fps)
        self._joined: list[str] = []
        if self._options.get("flatten"):
            observations = [self._columns[name] for name in self._observations]
            self._joined, note = states.plan_state(_STATE, observations)
            self._remarks.append(note)
        self._name_features()
        self._writer: pq.ParquetWriter | None = None
        self._tables: list[pa.Table] = []
        self._buffered = 0
        self._index: list[JsonObject] = []

    def _name_features(self) -> None:
        """Fill `_features`, and `_keys`, which maps columns to them."""
        self._features, self._keys = {}, {}
        if self._joined:
            parts = [self._columns[name] for name in self._joined]
            width = sum(math.prod(part.shape) for part in parts)
            dtype = np.result_type(*(part.dtype for part in parts))
            self._features[_STATE] = Column(_STATE, dtype, (width,))
        unfit = []
        # These came from LeRobot, and would be wrong for a selection or a merge.
        anew = [name for name in ("info/timestamp", "info/task_index") if name in self._extras]
        self._remarks += left_out(anew, "made anew")
        for name in (*self._observations, *self._actions, "reward", *self._extras):
            column = self._columns[name]
            if name in self._joined or name in anew:
                continue
            if 0 in column.shape or (column.text and len(column.shape) > 1):
                unfit.append(name)
                continue
            key = self._key(column)
            if key in self._features or key in _OWN:
                raise ConversionError(
                    f"Column {name!r} would become LeRobot's feature {key!r}, which is taken. "
                    f"Rename the column, or leave it out."
                )
            self._features[key], self._keys[name] = replace(column, name=key), key
        self._features |= _OWN
        self._remarks += left_out(unfit, "no LeRobot feature has their shape")
        if renamed := [f"{name} as {key}" for name, key in self._keys.items() if name != key]:
            self._remarks.append(f"Stored under other names: {', '.join(renamed)}.")
        if extras := [name for name in self._extras if name in self._keys]:
            self._remarks.append(f"Not carried: the first row of {', '.join(extras)}.")
        for name in self._keys:
            shape = self._columns[name].shape
            if shape == (1,) or len(shape) > tables.MAX_AXES:
                flat = "a scalar" if shape == (1,) else "a vector"
                self._remarks.append(
                    f"The column {name} has shape {shape} and is stored as {flat}."
                )
        if _STATE not in self._features and any(
            states.is_state(self._columns[name]) for name in self._observations
        ):
            self._remarks.append(
                f"There is no {_STATE}, which LeRobot's policies read. --flatten (flatten=True) "
                f"joins the states into it."
            )

    def _key(self, column: Column) -> str:
        name, picture = column.name.replace("/", "."), tables.is_picture(column)
        if column.name in self._actions or name.startswith("observation."):
            return name
        if column.name not in self._observations:
            return "next." + name.removeprefix("info.")
        if name == "observ":
            return "observation.image" if picture else _STATE
        return f"observation.images.{name}" if picture else f"observation.{name}"

    def _review(self, episode: Episode) -> None:
        self._review_ending(episode, unknown="not done", both="truncations")
        self._lose_record(episode, "seed", "group")
        carried = {"task", "fps"} | ({"tasks"} if _only_task(episode) else set())
        if episode.metadata.keys() - carried:
            self._count("Not carried: the record's metadata")
        if has_final_observation(episode):
            self._count("Not carried: the final observation")
        if not self._task(episode):
            self._count("The task is stored as 'unknown'; --task (task=) describes it")

    def _task(self, episode: Episode) -> str | None:
        spec = self._layout.env_spec or {}
        found = self._options.get("task"), episode.metadata.get("task"), _only_task(episode)
        return next((text for text in (*found, spec.get("id")) if text and type(text) is str), None)

    def _open(self, resumed: bool) -> None:
        for key, value in {"files": 0, "tasks": {}, "moments": {}}.items():
            self._state.setdefault(key, value)
        self._totals = dict(self._state["moments"])
        self._cleanup.callback(lambda: self._writer and self._writer.close())

    def _write(self, episode: Episode, columns: Columns) -> None:
        steps, task, tasks = episode.steps, self._task(episode) or "unknown", self._state["tasks"]
        first, (terminated, truncated) = self.steps - steps, episode.ending
        features: Columns = {}
        if self._joined:
            features[_STATE] = states.joined(columns, self._joined)
        for name, key in self._keys.items():
            offset = int(name not in self._observations)
            features[key] = view(columns[name], offset, offset + steps)
        features["next.done"] = last_only(steps, terminated or truncated)
        features["next.truncated"] = last_only(steps, truncated)
        chunk_index, file_index = divmod(self._state["files"], _FILES_PER_CHUNK)
        row = {
            "episode_index": self.episodes - 1,
            "tasks": [task],
            "length": steps,
            "data/chunk_index": chunk_index,
            "data/file_index": file_index,
            "dataset_from_index": first,
            "dataset_to_index": first + steps,
            "meta/episodes/chunk_index": chunk_index,
            "meta/episodes/file_index": file_index,
            "moments": {},
        }
        self._index.append(row)
        stride = max(1, BLOCK_BYTES // (40 + sum(map(row_bytes, features.values()))))
        for start in range(0, steps, stride):
            stop = min(start + stride, steps)
            block = {key: column[start:stop] for key, column in features.items()}
            frames = np.arange(start, stop, dtype=np.int64)
            block["timestamp"] = (frames / self._fps).astype(np.float32)
            block["frame_index"] = frames
            block["episode_index"] = np.full_like(frames, self.episodes - 1)
            block["index"] = first + frames
            block["task_index"] = np.full_like(frames, tasks.setdefault(task, len(tasks)))
            size = sum(values.nbytes for values in block.values())
            job = functools.partial(self._encode, block)
            self._pipeline.submit(job, size, functools.partial(self._collect, row["moments"]))

    def _encode(self, block: Arrays) -> tuple[pa.Table, dict[str, tables.Moments]]:
        moments = {k: tables.moments(c, block[k]) for k, c in self._features.items() if not c.text}
        return tables.to_table(self._features, block), moments

    def _collect(self, own: Any, encoded: tuple[pa.Table, dict[str, tables.Moments]]) -> None:
        table, moments = encoded
        tables.accumulate(own, moments)
        tables.accumulate(self._totals, moments)
        self._tables.append(table)
        self._buffered += table.nbytes + 8192
        if self._buffered >= 2 * BLOCK_BYTES:
            self._write_row_group()

    def _write_row_group(self) -> None:
        if not self._tables:
            return
        table, self._tables, self._buffered = pa.concat_tables(self._tables), [], 0
        if self._writer is None:
            self._path = self._workspace.temporary()
            self._writer = pq.ParquetWriter(self._path, table.schema, use_dictionary=False)
        self._writer.write_table(table)

    def _seal(self) -> None:
        self._pipeline.drain()
        self._write_row_group()
        if self._writer is None:
            return
        self._writer.close()
        self._writer = None
        chunk_index, file_index = divmod(self._state["files"], _FILES_PER_CHUNK)
        name = _FILE.format(chunk_index=chunk_index, file_index=file_index)
        self._workspace.publish(self._path, f"data/{name}")
        batches = [
            pa.Table.from_pylist(list(map(_with_statistics, self._index[start : start + 256])))
            for start in range(0, len(self._index), 256)
        ]
        index = tables.parquet_bytes(pa.concat_tables(batches))
        self._workspace.publish_bytes(index, f"meta/episodes/{name}")
        self._index = []
        self._state["files"] += 1
        self._state["moments"] = {key: tables.as_json(found) for key, found in self._totals.items()}

    def _finish(self) -> None:
        self._seal()
        tasks = list(self._state["tasks"])
        info = {
            "codebase_version": "v3.0",
            "robot_type": None,
            "total_episodes": self.episodes,
            "total_frames": self.steps,
            "total_tasks": len(tasks),
            "chunks_size": _FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self._fps,
            "splits": {"train": f"0:{self.episodes}"},
            "data_path": f"data/{_FILE}",
            "video_path": None,
            "features": {key: tables.feature(column) for key, column in self._features.items()},
        }
        statistics = {key: tables.statistics(found) for key, found in self._totals.items()}
        publish = self._workspace.publish_bytes
        publish(tables.parquet_bytes(tables.tasks_table(tasks)), "meta/tasks.parquet")
        publish(json.dumps(statistics).encode(), "meta/stats.json")
        publish(json.dumps(info, indent=4).encode(), "meta/info.json")  # Readers start from it.


def _is_rate(value: Any) -> bool:
    number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return number and 0 < value < math.inf


def _only_task(episode: Episode) -> Any:
    tasks = episode.metadata.get("tasks")
    return tasks[0] if isinstance(tasks, list) and len(tasks) == 1 else None


def _with_statistics(row: JsonObject) -> JsonObject:
    statistics = {
        f"stats/{key}/{kind}": value
        for key, found in row["moments"].items()
        for kind, value in tables.statistics(found).items()
    }
    return {key: value for key, value in row.items() if key != "moments"} | statistics
