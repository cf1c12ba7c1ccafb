"""LeRobot v3.0: a Parquet row for each step. Pictures lie within it, or in videos if they were."""

import functools
import json
import math
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from collector._types import Array, Arrays, JsonObject
from collector.errors import UsageError
from collector.exchange.export import lerobot_statistics as statistics
from collector.exchange.export import lerobot_tables as tables
from collector.exchange.export import lerobot_videos as videos
from collector.exchange.export.base import Exporter, has_final_observation, last_only
from collector.exchange.export.lerobot_features import DONE, STATE, TRUNCATED, Features
from collector.exchange.export.lerobot_statistics import Quantiles, Totals
from collector.exchange.export.lerobot_videos import FILES_PER_CHUNK, VideoFiles
from collector.formats.containers.arrow import open_arrow
from collector.formats.containers.lazy import (
    BLOCK_BYTES,
    Columns,
    LazyColumn,
    blocks,
    row_bytes,
    view,
)
from collector.formats.containers.path import SourcePath
from collector.index.recoding import Recoding
from collector.schema.columns import TASK, TASKS
from collector.schema.records import UNKNOWN
from collector.sources import states
from collector.sources.lerobot.steps import ending_of
from collector.sources.source import Episode

DEFAULT_FPS = 30
_VERSION = "v3.0"
_FILE = "chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_CARRIED_CARD = ("fps", "names", "robot_type", "lerobot", TASKS)


@dataclass
class Entry:
    """An episode's row of the metadata, and what its statistics are made of."""

    row: JsonObject
    quantiles: Quantiles
    moments: dict[str, Totals] = field(default_factory=dict)


class LeRobotExporter(Exporter):
    takes = ("fps", "task", "flatten")
    shift = "actions and rewards one row earlier: row t holds the step from observation t"
    keeps_empty = marks_first_row = False

    def _check_options(self) -> None:
        states.check_flatten(self._options)
        if not _is_rate(fps := self._options.get("fps", DEFAULT_FPS)):
            raise UsageError(f"fps must be a positive number of steps a second, got {fps!r}.")
        if not isinstance(task := self._options.get("task", ""), str):
            raise UsageError(f"task must be a text that describes the task, got {task!r}.")

    def _plan(self, first: Episode) -> None:
        card = self._layout.card
        self._lose(["ids", "creation times"])
        self._lose_environment()
        self._lose([f"the card's {key}" for key in card if key not in _CARRIED_CARD])
        fps: Any = self._options.get("fps", card.get("fps", first.metadata.get("fps")))
        if not _is_rate(fps):
            fps = DEFAULT_FPS
            self._remarks.append(f"Timestamps assume {fps} steps a second; --fps (fps=) sets that.")
        self._fps = int(fps) if fps == int(fps) else float(fps)
        imported = "tasks" in first.metadata
        if imported and "robot_type" not in card:
            self._remarks.append("There is no robot_type: the sources state none, or differ in it.")
        names = *self._observations, *self._actions, "reward", *self._extras
        columns = [self._columns[name] for name in names]
        self._features = features = Features(
            columns, card, self._options.get("flatten", False), imported
        )
        self._remarks += features.remarks
        table = card.get(TASKS) or {"columns": [], "texts": []}
        #: The features that hold numbers of tasks, and the text of each number in the source.
        self._indices = [features.keys[name] for name in table["columns"] if name in features.keys]
        self._texts: list[str | None] = table["texts"]
        pictures = [
            n for n, key in features.keys.items() if tables.is_picture(features.columns[key])
        ]
        #: The `info` of each feature that is a video.
        self._video_infos = {
            features.keys[name]: info
            for name in pictures
            if name in first.columns
            and (info := videos.feature_info(first.columns[name], self._fps))
        }
        if self._video_infos:
            self._remarks.append(f"Copied into videos as they are: {', '.join(self._video_infos)}.")
        self._writer: pq.ParquetWriter | None = None
        self._tables: list[pa.Table] = []
        self._buffered = 0
        self._index: list[JsonObject] = []
        self._index_tables: list[pa.Table] = []

    def _review(self, episode: Episode) -> None:
        if self._features.made == [DONE, TRUNCATED]:
            self._review_ending(episode, unknown="not done", both="truncations")
        elif ending_of(self._flags(episode, episode.columns)) != episode.ending:
            self._count(f"Not carried: an ending that {DONE} and {TRUNCATED} do not show")
        self._lose_record(episode, "seed", "group")
        metadata, carried = episode.metadata, {"task", "fps"}
        if "tasks" in metadata and (_only_task(episode) or self._row_tasks(episode) is not None):
            carried |= {"tasks", "episode_index"}
            if metadata.get("episode_index", self.episodes) != self.episodes:
                self._count("Episodes are numbered anew")
        if metadata.keys() - carried:
            self._count("Not carried: the record's metadata")
        if "fps" not in self._options and metadata.get("fps", self._fps) != self._fps:
            self._count(f"Steps at {metadata['fps']} a second are stored as {self._fps} a second")
        if has_final_observation(episode):
            self._count("Not carried: the final observation")
        if not self._task(episode):
            texts = self._row_tasks(episode)
            if texts is None or not all(all(block) for _, block in blocks(texts)):
                self._count("The task is stored as 'unknown'; --task (task=) describes it")

    def _task(self, episode: Episode) -> str | None:
        """The episode's own, and that of its rows which have none."""
        spec = self._layout.env_spec or {}
        found = self._options.get("task"), episode.metadata.get("task"), _only_task(episode)
        return next((text for text in (*found, spec.get("id")) if text and type(text) is str), None)

    def _row_tasks(self, episode: Episode) -> LazyColumn | None:
        """None if there are none, or if the option or a tag replaces them."""
        replaced = self._options.get("task") or type(episode.metadata.get("task")) is str
        if replaced or not self._features.has_tasks or TASK not in episode.columns:
            return None
        return view(episode.columns[TASK], 0, episode.steps)

    def _flags(self, episode: Episode, columns: Columns) -> Columns:
        """The features that say how the episode ended."""
        features, steps, (terminated, truncated) = self._features, episode.steps, episode.ending
        done = terminated or truncated or (features.only_done and episode.ending == UNKNOWN)
        flags: Columns = {
            k: last_only(steps, done if k == DONE else truncated) for k in features.made
        }
        for name, key in features.keys.items():
            if key in (DONE, TRUNCATED, "next.terminated") and name in columns:
                flags[key] = view(columns[name], 1, steps + 1)
        return flags

    def _open(self, resumed: bool) -> None:
        for key, value in {"files": 0, "tasks": {}, "moments": {}, "videos": {}}.items():
            self._state.setdefault(key, value)
        self._totals = dict(self._state["moments"])
        self._cleanup.callback(lambda: self._writer and self._writer.close())
        self._videos: dict[str, VideoFiles] = {}
        #: The features that are not in the tables.
        self._apart = list(self._video_infos)
        for key in self._video_infos:
            files = self._state["videos"].get(key, 0)
            self._videos[key] = VideoFiles(self._workspace, key, self._fps, files)
            self._cleanup.callback(self._videos[key].close)

    def _write(self, episode: Episode, columns: Columns) -> None:
        steps, plan, first = episode.steps, self._features, self.steps - episode.steps
        features = self._flags(episode, columns)
        if plan.joined:
            features[STATE] = states.joined(columns, plan.joined)
        for name, key in plan.keys.items():
            offset = int(name not in plan.unshifted)
            features[key] = view(columns[name], offset, offset + steps)
        chunk_index, file_index = divmod(self._state["files"], FILES_PER_CHUNK)
        row = {
            "episode_index": self.episodes - 1,
            "tasks": [],
            "length": steps,
            "data/chunk_index": chunk_index,
            "data/file_index": file_index,
            "dataset_from_index": first,
            "dataset_to_index": first + steps,
            "meta/episodes/chunk_index": chunk_index,
            "meta/episodes/file_index": file_index,
        }
        entry = Entry(row, Quantiles(plan.columns))
        for key in self._apart:
            self._write_video(key, features.pop(key), entry)
        task, texts = self._task(episode) or "unknown", self._row_tasks(episode)
        stride = max(1, BLOCK_BYTES // (40 + sum(map(row_bytes, features.values()))))
        for start in range(0, steps, stride):
            stop = min(start + stride, steps)
            block = {key: column[start:stop] for key, column in features.items()}
            frames = np.arange(start, stop, dtype=np.int64)
            block["timestamp"] = (frames / self._fps).astype(np.float32)
            block["frame_index"] = frames
            block["episode_index"] = np.full_like(frames, self.episodes - 1)
            block["index"] = first + frames
            tasks = [task] if texts is None else [t or task for t in texts[start:stop].tolist()]
            block["task_index"] = np.resize(self._task_indices(tasks, row), len(frames))
            block |= {key: self._renumbered(block[key]) for key in self._indices}
            files = {
                key: copied
                for key, rows in features.items()
                if tables.is_picture(plan.columns[key])
                and (copied := videos.image_files(rows, start, stop))
            }
            size = sum(values.nbytes for values in block.values())
            job = functools.partial(self._encode, block, files)
            then = functools.partial(self._collect, entry, block, stop == steps)
            self._pipeline.submit(job, size, then)

    def _task_indices(self, texts: list[str], row: JsonObject) -> Array:
        tasks = self._state["tasks"]
        row["tasks"] = list(dict.fromkeys([*row["tasks"], *texts]))
        return np.array([tasks.setdefault(text, len(tasks)) for text in texts], np.int64)

    def _renumbered(self, numbers: Array) -> Array:
        """The numbers that the same tasks have in the export."""
        tasks, new = self._state["tasks"], np.arange(len(self._texts))
        for old in np.unique(numbers).tolist():
            if 0 <= old < len(new) and (text := self._texts[old]) is not None:
                new[old] = tasks.setdefault(text, len(tasks))
        return Recoding(numbers=new).apply(numbers, np.ones(len(numbers), bool))

    def _write_video(self, key: str, rows: LazyColumn, entry: Entry) -> None:
        files, steps = self._videos[key], entry.row["length"]
        before = files.size
        place, sample, copied = files.add(rows)
        entry.row |= place
        # Files are cut by what is stored, not by what that decodes to.
        self._unsaved += files.size - before - (steps + 1) * row_bytes(rows)
        if not copied:
            self._count(f"{key} could not be copied, and is encoded without loss, as RGB H.264")
        job = functools.partial(video_moments, key, sample, steps)
        self._pipeline.submit(job, row_bytes(rows), functools.partial(self._accumulate, entry))

    def _encode(
        self, block: Arrays, files: dict[str, list[bytes]]
    ) -> tuple[pa.Table, dict[str, Totals]]:
        columns = self._features.columns
        for key in block.keys() - files.keys():
            if tables.is_picture(columns[key]) or key in self._features.depth:
                files[key] = tables.image_files(block[key])
        return tables.to_table(columns, {**block, **files}), self._moments(block)

    def _moments(self, block: Arrays) -> dict[str, Totals]:
        columns = {key: self._features.columns[key] for key in block}
        return {k: statistics.moments(c, block[k]) for k, c in columns.items() if not c.text}

    def _accumulate(self, entry: Entry, moments: dict[str, Totals]) -> None:
        statistics.accumulate(entry.moments, moments)
        statistics.accumulate(self._totals, moments)

    def _collect(
        self,
        entry: Entry,
        block: Arrays,
        is_last: bool,
        encoded: tuple[pa.Table, dict[str, Totals]],
    ) -> None:
        table, moments = encoded
        self._accumulate(entry, moments)
        for key in entry.quantiles.features:
            entry.quantiles.add(key, block[key])
        if is_last:
            found = statistics.statistics(entry.moments, entry.quantiles)
            listed = {
                f"stats/{key}/{k}": v for key, figures in found.items() for k, v in figures.items()
            }
            self._index.append(entry.row | listed)
        if len(self._index) >= 256:
            self._end_index()
        self._add_rows(block, table)

    def _add_rows(self, block: Arrays, table: pa.Table) -> None:
        self._tables.append(table)
        self._buffered += table.nbytes + 8192
        if self._buffered >= 2 * BLOCK_BYTES:
            self._write_row_group()

    def _end_index(self) -> None:
        """Hold the episodes' rows as a table, which takes far less memory."""
        if self._index:
            self._index_tables.append(pa.Table.from_pylist(self._index))
            self._index = []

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
        for key, files in self._videos.items():
            files.seal()
            self._state["videos"][key] = files.files
        self._workspace.publish(self._path, f"data/{_file_name(self._state['files'])}")
        self._publish_index()

    def _publish_index(self) -> None:
        self._end_index()
        index, self._index_tables = tables.parquet_bytes(pa.concat_tables(self._index_tables)), []
        self._workspace.publish_bytes(index, f"meta/episodes/{_file_name(self._state['files'])}")
        self._state["files"] += 1
        self._state["moments"] = {
            key: statistics.as_json(total) for key, total in self._totals.items()
        }

    def _all_quantiles(self) -> Quantiles:
        """They come from the files, so a resumed export needs to remember none."""
        quantiles = Quantiles(self._features.columns)
        for number in range(self._state["files"]):
            file = SourcePath.within(self._folder, "data") / _file_name(number)
            with open_arrow(file) as arrays:
                for key in quantiles.features:
                    for _, rows in blocks(arrays.columns[key]):
                        quantiles.add(key, rows)
        return quantiles

    def _statistics(self) -> dict[str, JsonObject]:
        found = statistics.statistics(self._totals, self._all_quantiles())
        if odd := [key for key, figures in found.items() if not np.isfinite(figures["std"]).all()]:
            self._remarks.append(
                f"The statistics of {', '.join(odd)} are NaN or infinite, since some values are. "
                f"LeRobot's policies normalise with them: leave those episodes out."
            )
        return found

    def _info(self) -> JsonObject:
        features, robot = self._features, self._layout.card.get("robot_type")
        return {
            "codebase_version": _VERSION,
            "robot_type": None if robot is None else str(robot),
            "total_episodes": self.episodes,
            "total_frames": self.steps,
            "total_tasks": len(self._state["tasks"]),
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self._fps,
            "splits": {"train": f"0:{self.episodes}"},
            "data_path": f"data/{_FILE}",
            "video_path": videos.PATH if self._video_infos else None,
            "features": {
                k: features.describe(k, self._video_infos.get(k)) for k in features.columns
            },
        }

    def _finish(self) -> None:
        self._seal()
        tasks, info = list(self._state["tasks"]), self._info()
        publish = self._workspace.publish_bytes
        publish(tables.parquet_bytes(tables.tasks_table(tasks)), "meta/tasks.parquet")
        publish(json.dumps(self._statistics()).encode(), "meta/stats.json")
        publish(json.dumps(info, indent=4).encode(), "meta/info.json")  # Readers start from it.
        self._folder.tag_version(_VERSION)  # LeRobot downloads from the Hub by this tag.


def _file_name(number: int) -> str:
    chunk_index, file_index = divmod(number, FILES_PER_CHUNK)
    return _FILE.format(chunk_index=chunk_index, file_index=file_index)


def video_moments(key: str, sample: Callable[[], Iterator[Array]], rows: int) -> dict[str, Totals]:
    return {key: statistics.of_pictures(sample(), rows)}


def _is_rate(value: Any) -> bool:
    number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return number and 0 < value < math.inf


def _only_task(episode: Episode) -> Any:
    tasks = episode.metadata.get("tasks")
    return tasks[0] if isinstance(tasks, list) and len(tasks) == 1 else None
