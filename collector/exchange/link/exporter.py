"""A LeRobot export that writes `meta/` alone, and notes where each feature's rows are."""

import functools
from collections.abc import Iterator

import numpy as np

from collector._types import Array, Arrays, JsonObject
from collector.exchange.export import lerobot_tables as tables
from collector.exchange.export.lerobot import Entry, LeRobotExporter, video_moments
from collector.exchange.export.lerobot_statistics import Quantiles, Totals
from collector.formats.containers.lazy import Columns, LazyColumn, length, row_bytes
from collector.sources.source import Episode

STORAGE_FORMAT = "collector"
#: The statistics of pictures come from one frame in so many, and from 256 of an episode at most.
_SAMPLED, _MOST_SAMPLES = 32, 256


class LinkExporter(LeRobotExporter):
    """It is quick, and so is not resumed. `frames` says how to make each frame of the export."""

    def _open(self, resumed: bool) -> None:
        self._state |= {"files": 0, "tasks": {}}
        self._totals, self._videos = {}, {}
        self._apart = [k for k, c in self._features.columns.items() if tables.is_picture(c)]
        self._quantiles = Quantiles(self._features.columns)
        self._episodes: list[tuple[str, int, int]] = []
        self._endings: dict[str, list[bool]] = {key: [] for key in self._features.made}
        #: Each frame at which the task changes, and the number of its task.
        self._task_changes: list[tuple[int, int]] = []

    def write(self, episode: Episode) -> None:
        self._stored_steps = episode.steps
        super().write(episode)

    def _write(self, episode: Episode, columns: Columns) -> None:
        self._episodes.append((episode.id, self._stored_steps - episode.steps, episode.steps))
        flags = self._flags(episode, columns)
        for key, endings in self._endings.items():
            endings.append(bool(flags[key][episode.steps - 1 : episode.steps][0]))
        super()._write(episode, columns)

    def _write_video(self, key: str, rows: LazyColumn, entry: Entry) -> None:
        steps = length(rows)

        def sample() -> Iterator[Array]:
            every = max(_SAMPLED, steps // _MOST_SAMPLES)
            return (rows[at : at + 1][0] for at in range(0, steps, every))

        moments = video_moments(key, sample, steps)  # The rows are gone after this episode.
        accumulate = functools.partial(self._accumulate, entry)
        self._pipeline.submit(lambda: moments, row_bytes(rows), accumulate)

    def _encode(
        self, block: Arrays, files: dict[str, list[bytes]]
    ) -> tuple[None, dict[str, Totals]]:
        return None, self._moments(block)

    def _add_rows(self, block: Arrays, table: None) -> None:
        for key in self._quantiles.features:
            self._quantiles.add(key, block[key])
        tasks = block["task_index"]
        before = self._task_changes[-1][1] if self._task_changes else -1
        changes = np.flatnonzero(np.diff(tasks, prepend=before))
        pairs = zip(block["index"][changes].tolist(), tasks[changes].tolist(), strict=True)
        self._task_changes += pairs

    def _save(self, episodes: int) -> None:
        self._unsaved = 0

    def _seal(self) -> None:
        self._pipeline.drain()
        if self._index or self._index_tables:
            self._publish_index()

    def _all_quantiles(self) -> Quantiles:
        return self._quantiles

    def _info(self) -> JsonObject:
        return super()._info() | {"storage_format": STORAGE_FORMAT}

    def frames(self) -> JsonObject:
        plan, tasks = self._features, self._state["tasks"]
        ids, first_rows, steps = map(list, zip(*self._episodes, strict=True))
        return {
            "fps": self._fps,
            "ids": ids,
            "first_rows": first_rows,
            "steps": steps,
            "columns": {
                key: [name, int(name not in plan.unshifted)] for name, key in plan.keys.items()
            },
            "joined": plan.joined,
            "endings": self._endings,
            "task_changes": self._task_changes,
            "task_features": self._indices,
            "task_numbers": [tasks.get(text, old) for old, text in enumerate(self._texts)],
        }
