"""The demonstration files of robomimic, robosuite and Isaac Lab."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

from collector.errors import ConversionError
from collector.exchange.align import SHIFTS, Steps, align
from collector.exchange.importer import Importer, Probe
from collector.exchange.source import Episode, Episodes, Options, Source, metadata_of, plain
from collector.formats.containers import hdf5
from collector.formats.containers.arrays import NamedArrays, left_out
from collector.formats.containers.lazy import Columns, join, length, view
from collector.formats.containers.path import SourcePath, natural_key


def variant(root: Any) -> str:
    """Which of the three programs wrote this file."""
    data = root["data"]
    if "env_args" not in data.attrs and ("env_info" in data.attrs or "env" in data.attrs):
        return "robosuite"
    first = next(iter(data), None)
    return "isaac_lab" if first and "initial_state" in data[first] else "robomimic"


class Demonstrations(Source):
    def __init__(self, file: SourcePath, options: Options) -> None:
        self.file = file
        with hdf5.open_file(file) as root, file.reading():
            super().__init__(file, variant(root), SHIFTS["from"])
            data = root["data"]
            self._demos = sorted(data, key=natural_key)
            self._subsets: dict[str, list[str]] = {}
            for subset, members in root.get("mask", {}).items():
                for demo in plain(members[()]):
                    self._subsets.setdefault(demo, []).append(subset)
            name = plain(data.attrs.get("env"))
            with suppress(KeyError, TypeError, ValueError):
                name = json.loads(data.attrs["env_args"])["env_name"]
            with suppress(AttributeError, KeyError, TypeError, ValueError):
                env = json.loads(data.attrs.get("env_args") or data.attrs["env_info"])
                self.card["fps"] = float(env.get("env_kwargs", env)["control_freq"])
            self._shared = {"env": name} if name else {}
            attributes = sorted(set(data.attrs) - {"env", "total"})
            self.notes += left_out(attributes, "attributes of the whole file")
        self.count = len(self._demos)

    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        with hdf5.open_file(self.file) as root:
            for position in self._positions(start, stop):
                demo = self._demos[position]
                label = f"{self.file}, {demo}"
                with self.file.reading(demo):
                    group = root["data"][demo]
                    attributes = {k: v for k, v in group.attrs.items() if k != "num_samples"}
                arrays = hdf5.arrays_of(self.file, group)
                notes = arrays.notes()
                metadata = {**self._shared, "demo": demo, **metadata_of(attributes, notes)}
                if demo in self._subsets:
                    metadata["subsets"] = self._subsets[demo]
                seed = metadata.pop("seed") if type(metadata.get("seed")) is int else None
                columns = self._columns(arrays, label, notes)
                yield Episode(columns, position, label, notes=notes, metadata=metadata, seed=seed)

    def _columns(self, arrays: NamedArrays, label: str, notes: list[str]) -> Columns:
        steps = Steps(arrays.take_tree("obs", "observ"), arrays.take_actions("actions", label))
        steps.reward = arrays.columns.pop("rewards", None)
        rows = length(next(iter(steps.actions.values())))
        if not rows:
            return align(Steps(steps.actions, steps.actions), "from", label, notes)
        following = arrays.take_tree("next_obs", "observ")
        if following and following.keys() >= steps.observations.keys():
            steps.final = {n: view(c, length(c) - 1, length(c)) for n, c in following.items()}
        elif following:
            notes += left_out(["next_obs"], "it lacks some of the observations")
        states = arrays.take_tree("states", "states", "states/")
        initial = arrays.take_tree("initial_state", "states", "states/")
        if initial:  # Isaac Lab takes its states after each action
            states = self._from_initial(initial, states, rows, label, notes)
        if not steps.observations:
            steps.observations, states = states, {}
            if all(length(column) == rows + 1 for column in steps.observations.values()):
                steps.final = {n: view(c, rows, rows + 1) for n, c in steps.observations.items()}
                steps.observations = {n: view(c, 0, rows) for n, c in steps.observations.items()}
        complete = {f"info/{n}": c for n, c in states.items() if length(c) == rows + 1}
        uneven = [*arrays.scalars]
        for name, column in (states | arrays.columns).items():
            if length(column) == rows and 0 not in column.shape:
                is_state = name in states or name.startswith("datagen_info/")
                (steps.infos if is_state else steps.outcomes)[f"info/{name}"] = column
            elif f"info/{name}" not in complete:
                uneven.append(name)
        notes += left_out(uneven, "not one value a step")
        return align(steps, "from", label, notes) | complete

    def _from_initial(
        self, initial: Columns, states: Columns, rows: int, label: str, notes: list[str]
    ) -> Columns:
        for name, column in states.items():
            if name not in initial or initial[name].shape != (1, *column.shape[1:]):
                raise ConversionError(f"{label}: initial_state has no row to put before {name!r}.")
        alone = [name.replace("states", "initial_state", 1) for name in initial.keys() - states]
        notes += left_out(sorted(alone), "no states follow it")
        return {name: join(initial[name], column) for name, column in states.items()}


def _detect(name: str, probe: Probe) -> bool:
    if probe.file is None or probe.container != "hdf5" or "data" not in probe.names:
        return False
    with hdf5.open_file(probe.file) as root, probe.file.reading():
        data = root["data"]
        if not hasattr(data, "keys"):
            return False
        described = {"env_args", "env_info"} & set(data.attrs)
        return (bool(described) or any(n.startswith("demo") for n in data)) and variant(
            root
        ) == name


IMPORTERS = tuple(
    Importer(name, partial(_detect, name), Demonstrations, one_file=True, table_like=True)
    for name in ("robomimic", "robosuite", "isaac_lab")
)
