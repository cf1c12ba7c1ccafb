"""The trajectories of `imitation`: an npz file, or a Hugging Face `datasets` folder."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from collector.errors import ConversionError
from collector.formats.containers.arrays import NamedArrays, left_out
from collector.formats.containers.arrow import open_ipc, to_numpy
from collector.formats.containers.lazy import length, views, whole
from collector.formats.containers.path import SourcePath
from collector.schema.records import CUT_SHORT, UNKNOWN
from collector.sources.align import SHIFTS, Steps, align
from collector.sources.flat import ENDS_CUT_SHORT, ENDS_UNKNOWN, FlatSource, cut
from collector.sources.importer import Importer, Probe
from collector.sources.source import Episode, Episodes, Options, Source


def open_imitation(location: SourcePath, options: Options) -> Source:
    return (
        ArrowTrajectories(location)
        if location.is_folder()
        else NpzTrajectories(location, "imitation")
    )


class NpzTrajectories(FlatSource):
    alignment = "from-final"

    def _steps(self, arrays: NamedArrays) -> Steps:
        observations = arrays.pop_observations("obs", self.file)
        actions = arrays.pop_actions("acts", self.file)
        return Steps(observations, actions, arrays.columns.pop("rews", None))

    def _scan(self, arrays: NamedArrays) -> None:
        steps = self._steps(arrays)
        rows = length(next(iter(steps.actions.values())))
        self.stops = np.append(whole(arrays.pop("indices", self.file)), rows).astype(np.int64)
        self.starts = np.append(0, self.stops[:-1])
        if (self.stops < self.starts).any():
            raise ConversionError(f"{self.file}: 'indices' must rise, and end before row {rows}.")
        for column in steps.observations.values():
            self._per_row(column, "obs", rows + len(self.stops))
        self._checked(Steps({}, steps.actions, steps.reward), rows)
        # `terminal` is true at time limits too; false marks a fragment.
        self.endings = np.full(len(self.stops), ENDS_CUT_SHORT)
        self.endings[self._flags(arrays, "terminal", len(self.stops))] = ENDS_UNKNOWN
        self.notes += left_out([*arrays.columns], "unknown to this format")

    def _cut(self, steps: Steps, position: int) -> Steps:
        start, stop = int(self.starts[position]), int(self.stops[position])
        episode = cut(steps, start, stop)
        episode.observations = views(steps.observations, start + position, stop + position + 1)
        return episode


class ArrowTrajectories(Source):
    """Each row of its Arrow files is a trajectory."""

    random_access = False

    def __init__(self, folder: SourcePath) -> None:
        super().__init__(folder, "imitation", SHIFTS["from-final"])
        with (state := folder / "state.json").reading():
            self._files = [folder / entry["filename"] for entry in state.json()["_data_files"]]

    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        for position, (file, row) in enumerate(self._rows()):
            label = f"{self.name}, trajectory {position}"
            unknown = sorted(row.keys() - {"obs", "acts", "rews", "terminal"})
            notes = left_out(unknown, "serialized objects, which are never loaded")
            with file.reading(f"trajectory {position}"):
                reward = to_numpy(row["rews"].values) if "rews" in row else None
                observation, action = to_numpy(row["obs"].values), to_numpy(row["acts"].values)
                ending = UNKNOWN if row["terminal"].as_py() else CUT_SHORT
            steps = Steps({"observ": observation}, {"action": action}, reward)
            yield Episode(align(steps, "from-final", label, notes), position, label, ending, notes)

    def _rows(self) -> Iterator[tuple[SourcePath, dict[str, Any]]]:
        for file in self._files:
            with open_ipc(file) as reader, file.reading():
                for batch in reader:
                    for row in range(batch.num_rows):
                        yield file, {name: batch[name][row] for name in batch.schema.names}


def _detect(probe: Probe) -> bool:
    if not is_datasets_folder(probe):
        return {"obs", "acts", "indices", "terminal"} <= probe.names
    with (described := probe.path / "dataset_info.json").reading():
        return "acts" in described.json().get("features", ())


def is_datasets_folder(probe: Probe) -> bool:
    """Whether Hugging Face's `datasets` saved the source."""
    names = ("dataset_info.json", "state.json")
    return probe.is_folder and all((probe.path / name).is_file() for name in names)


IMPORTERS = (Importer("imitation", _detect, open_imitation, one_file=True, table_like=True),)
