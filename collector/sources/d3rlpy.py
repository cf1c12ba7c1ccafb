"""d3rlpy's HDF5 files: flat arrays in version 1, and arrays per episode in version 2."""

import numpy as np

from collector.formats.containers import hdf5
from collector.formats.containers.arrays import NamedArrays
from collector.formats.containers.lazy import length
from collector.formats.containers.path import SourcePath
from collector.schema.records import TERMINATED, TRUNCATED
from collector.sources.align import SHIFTS, Steps, align
from collector.sources.flat import ENDS_TERMINATED, ENDS_TRUNCATED, FlatSource
from collector.sources.importer import Importer, Probe
from collector.sources.source import Episode, Episodes, Options, Source


def open_d3rlpy(file: SourcePath, options: Options) -> Source:
    with hdf5.open_file(file) as root:
        per_episode = "num_episodes" in root
    return Version2(file) if per_episode else Version1(file, "d3rlpy")


class Version1(FlatSource):
    def _steps(self, arrays: NamedArrays) -> Steps:
        arrays.columns.pop("terminals", None)
        arrays.columns.pop("episode_terminals", None)
        observations = arrays.pop_observations("observations", self.file)
        actions = arrays.pop_actions("actions", self.file)
        steps = Steps(observations, actions, arrays.pop("rewards", self.file))
        rows = length(next(iter(observations.values())))
        return self._with_infos(self._checked(steps, rows), arrays, rows)

    def _scan(self, arrays: NamedArrays) -> None:
        flags = NamedArrays(dict(arrays.columns))
        rows = length(next(iter(self._steps(arrays).observations.values())))
        ends = self._flags(flags, "episode_terminals", rows)
        # `terminals` may be set in the last two rows; only the last one counts.
        terminated = np.isin(ends, self._flags(flags, "terminals", rows))
        self._split(ends, np.where(terminated, ENDS_TERMINATED, ENDS_TRUNCATED), rows)


class Version2(Source):
    def __init__(self, file: SourcePath) -> None:
        super().__init__(file, "d3rlpy", SHIFTS["from"])
        self.file = file
        with hdf5.open_file(file) as root, file.reading():
            self.count = int(root["num_episodes"][()])
            self._names = [bytes(name).decode() for name in root["columns"][()]]

    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        with hdf5.open_file(self.file) as root:
            for position in self._positions(start, stop):
                arrays, label = NamedArrays(), f"{self.file}, episode {position}"
                with self.file.reading(f"episode {position}"):
                    for name in self._names:
                        if (key := f"{name}_{position}") in root:
                            hdf5.add(self.file, arrays, name, root[key])
                        member = 0
                        while f"{key}_{member}" in root:  # a tuple of observations
                            dataset = root[f"{key}_{member}"]
                            hdf5.add(self.file, arrays, f"{name}/{member}", dataset)
                            member += 1
                    ending = TERMINATED if arrays.scalars["terminated"] else TRUNCATED
                steps = Steps(
                    arrays.pop_tree("observations", "observ", "observ/"),
                    arrays.pop_actions("actions", label),
                    arrays.pop("rewards", label),
                    {f"info/{name}": column for name, column in arrays.columns.items()},
                )
                notes = arrays.notes()
                yield Episode(align(steps, "from", label, notes), position, label, ending, notes)


def _detect(probe: Probe) -> bool:
    flat = {"observations", "actions", "terminals", "episode_terminals"} <= probe.names
    return flat or (probe.container == "hdf5" and {"columns", "num_episodes"} <= probe.names)


IMPORTERS = (Importer("d3rlpy", _detect, open_d3rlpy, one_file=True, table_like=True),)
