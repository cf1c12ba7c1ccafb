"""ManiSkill's trajectories: an HDF5 file of groups `traj_N`, and a JSON file beside it."""

import re
from typing import Any

import numpy as np

from collector._args import counted
from collector.errors import ConversionError
from collector.formats.containers import hdf5
from collector.formats.containers.arrays import NamedArrays, left_out
from collector.formats.containers.lazy import length, squeezed, true_rows
from collector.formats.containers.path import SourcePath, natural_key
from collector.schema.records import UNKNOWN, Ending
from collector.sources.align import SHIFTS, Steps, align
from collector.sources.importer import Importer, Probe
from collector.sources.source import Episode, Episodes, Options, Source, metadata_of

_GROUP = re.compile(r"traj_\d+")
_FLAGS = ("terminated", "truncated")


class Trajectories(Source):
    def __init__(self, file: SourcePath, options: Options) -> None:
        super().__init__(file, "maniskill", SHIFTS["from-final"])
        self.file = file
        with hdf5.open_file(file) as root, file.reading():
            names = sorted(root, key=natural_key)
        self._groups = [name for name in names if _GROUP.fullmatch(name)]
        if names and not self._groups:
            raise ConversionError(f"{file} has no group traj_N. Name its format with --from.")
        self.count = len(self._groups)
        self.notes += left_out([n for n in names if not _GROUP.fullmatch(n)], "no trajectories")
        self._listed: dict[str, dict[str, Any]] = {}
        self._shared: dict[str, Any] = {}
        beside = file.parent / f"{file.name.rpartition('.')[0]}.json"
        if beside.is_file():
            with beside.reading():
                self._describe(beside.json())
            self.beside = (beside,)
        else:
            self.notes.append(f"There is no {beside}, so the environment and seeds are unknown.")

    def _describe(self, described: dict[str, Any]) -> None:
        self._listed = {f"traj_{item['episode_id']}": item for item in described.pop("episodes")}
        if absent := len(self._listed.keys() - self._groups):
            self.notes.append(
                f"Listed in the JSON file, but not there: {counted(absent, 'episode')}."
            )
        env = described.pop("env_info", {})
        if env.get("env_id"):
            self._shared = {"env": env["env_id"]}
            self.env_spec = {"id": env["env_id"], "kwargs": env.get("env_kwargs") or {}}
            self.env_spec["max_episode_steps"] = env.get("max_episode_steps")
        if "source_desc" in described:
            described["description"] = described.pop("source_desc")
        self.card = metadata_of(described, self.notes)

    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        with hdf5.open_file(self.file) as root:
            for position in self._positions(start, stop):
                name = self._groups[position]
                with self.file.reading(name):
                    arrays = hdf5.arrays_of(self.file, root[name])
                    episode = self._episode(position, name, arrays)
                yield episode

    def _episode(self, position: int, name: str, arrays: NamedArrays) -> Episode:
        label, notes = f"{self.file}, {name}", arrays.notes()
        steps = Steps(arrays.pop_tree("obs", "observ"), arrays.pop_actions("actions", label))
        steps.reward = arrays.columns.pop("rewards", None)
        count = length(next(iter(steps.actions.values())))
        if not steps.observations:
            steps.observations = arrays.pop_tree("env_states", "env_states", "env_states/")
            notes.append("There is no obs, so the simulator's env_states are the observations.")
        ending = _ending(arrays, count, notes)
        uneven = [*arrays.scalars]
        for key, column in arrays.columns.items():
            if length(column) in (count, count + 1) and key != "env_init_state":
                beside = steps.outcomes if length(column) == count else steps.infos
                beside[f"info/{key}"] = column
            else:
                uneven.append(key)
        notes += left_out(uneven, "not one value a step")
        listed = {k: v for k, v in self._listed.get(name, {}).items() if k != "elapsed_steps"}
        metadata = {**self._shared, "trajectory": name, **metadata_of(listed, notes)}
        metadata.pop("episode_id", None)
        columns = align(steps, "from-final", label, notes)
        return Episode(columns, position, label, ending, notes, metadata, _seed(listed))


def _ending(arrays: NamedArrays, count: int, notes: list[str]) -> Ending:
    """The last step's flags. One that is set earlier, as on a success, stays as a column."""
    if not all(name in arrays.columns for name in _FLAGS):
        return UNKNOWN
    rows = [true_rows(squeezed(arrays.columns[name])) for name in _FLAGS]
    for name, found in zip(_FLAGS, rows, strict=True):
        if (found < count - 1).any():
            notes.append(f"Where {name!r} is set and the trajectory goes on, it is info/{name}.")
        else:
            del arrays.columns[name]
    return bool(count - 1 in rows[0]), bool(count - 1 in rows[1])


def _seed(listed: dict[str, Any]) -> int | None:
    for seed in ((listed.get("reset_kwargs") or {}).get("seed"), listed.get("episode_seed")):
        found = np.ravel(np.array(seed, object)).tolist()  # Batched simulators give a list.
        if len(found) == 1 and type(found[0]) is int:
            return found[0]
    return None


def _detect(probe: Probe) -> bool:
    groups = list(filter(_GROUP.fullmatch, probe.names))
    if probe.file is None or probe.container != "hdf5" or not groups:
        return False
    with hdf5.open_file(probe.file) as root, probe.file.reading():
        return hasattr(group := root[min(groups)], "keys") and "actions" in group


IMPORTERS = (Importer("maniskill", _detect, Trajectories, one_file=True),)
