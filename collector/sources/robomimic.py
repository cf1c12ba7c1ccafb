"""The demonstration files of robomimic, robosuite, LIBERO and Isaac Lab."""

import json
import statistics
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from collector.errors import ConversionError
from collector.formats.containers import hdf5
from collector.formats.containers.arrays import NamedArrays, left_out
from collector.formats.containers.lazy import Columns, join, length, view
from collector.formats.containers.path import SourcePath, natural_key
from collector.sources.align import SHIFTS, Steps, align
from collector.sources.importer import Importer, Probe
from collector.sources.source import (
    Episode,
    EpisodeAt,
    OneFileSource,
    Options,
    metadata_of,
    plain,
    without_steps,
)
from collector.sources.states import joined

#: What robosuite before 1.0 and RoboTurk hand to the environment, joined in this order.
_JOINT_ACTIONS = ("joint_velocities", "gripper_actuations")
_LATE_THEN = "That release took LIBERO for robomimic, and so stored each action a row late."


def variant(root: Any) -> str:
    """Which of the programs wrote this file."""
    data = root["data"]
    first = data[next(iter(data))] if len(data) else ()
    # LIBERO's raw files have no `obs`, and are robosuite's. Only robomimic adds `next_obs`.
    if (
        {"problem_info", "bddl_file_name"} & set(data.attrs)
        and "obs" in first
        and "next_obs" not in first
    ):
        return "libero"
    if "env_args" not in data.attrs and ("env_info" in data.attrs or "env" in data.attrs):
        return "robosuite"
    return "isaac_lab" if "initial_state" in first else "robomimic"


class Demonstrations(OneFileSource):
    def __init__(self, file: SourcePath, options: Options) -> None:
        self.file, self._mapped = file, options.maps_action
        with hdf5.open_file(file) as root, file.reading():
            format = variant(root)
            # LIBERO saves what each step returned.
            self._alignment = "into-no-reset" if format == "libero" else "from"
            super().__init__(file, format, SHIFTS[self._alignment])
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
            with suppress(KeyError, TypeError, ValueError):
                words = json.loads(data.attrs["problem_info"])["language_instruction"]
                self._shared["task"] = (words if isinstance(words, str) else " ".join(words)).strip(
                    '"'
                )
            if convention := plain(data.attrs.get("macros_image_convention")):
                self.card["image_convention"] = convention
            if convention == "opengl":
                self.notes.append("The pictures are upside down, as LIBERO's policies see them.")
            attributes = sorted(set(data.attrs) - {"env", "total", "macros_image_convention"})
            self.notes += left_out(attributes, "attributes of the whole file")
        self.count = len(self._demos)

    @contextmanager
    def opened(self) -> Iterator[EpisodeAt]:
        with hdf5.open_file(self.file) as root:
            yield partial(self._episode, root)

    def _episode(self, root: Any, position: int) -> Episode:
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
        episode = Episode(columns, position, label, notes=notes, metadata=metadata, seed=seed)
        episode.read_anew = _LATE_THEN * (self.format == "libero")
        return episode

    def _actions(self, arrays: NamedArrays, label: str, notes: list[str]) -> Columns:
        parts = [name for name in _JOINT_ACTIONS if name in arrays.columns]
        if self._mapped or "actions" in arrays.names() or len(parts) < len(_JOINT_ACTIONS):
            return arrays.pop_actions("actions", label, needed=False)
        columns = {name: arrays.columns.pop(name) for name in parts}
        if len(set(map(length, columns.values()))) > 1:
            raise ConversionError(
                f"{label}: {' and '.join(parts)} differ in their rows. The episode is incomplete; "
                "repair or remove it."
            )
        notes.append(f"The action is {' and then '.join(parts)}, as in robosuite's playback.")
        return {"action": joined(columns, parts)}

    def _columns(self, arrays: NamedArrays, label: str, notes: list[str]) -> Columns:
        steps = Steps(arrays.pop_tree("obs", "observ"), self._actions(arrays, label, notes))
        steps.reward = arrays.columns.pop("rewards", None)
        counted = steps.actions or arrays.columns or steps.observations
        rows = statistics.mode([*map(length, counted.values())] or [0])
        if not rows:
            return without_steps()
        following = arrays.pop_tree("next_obs", "observ")
        if following and following.keys() >= steps.observations.keys():
            steps.final = {n: view(c, length(c) - 1, length(c)) for n, c in following.items()}
        elif following:
            notes += left_out(["next_obs"], "it lacks some of the observations")
        states = arrays.pop_tree("states", "states", "states/")
        initial = arrays.pop_tree("initial_state", "states", "states/")
        if initial:  # Isaac Lab takes its states after each action
            states = self._from_initial(initial, states, rows, label, notes)
        if not steps.observations:
            steps.observations, states = states, {}
            if all(length(column) == rows + 1 for column in steps.observations.values()):
                steps.final = {n: view(c, rows, rows + 1) for n, c in steps.observations.items()}
                steps.observations = {n: view(c, 0, rows) for n, c in steps.observations.items()}
        uneven = [*arrays.scalars]
        for name, column in (states | arrays.columns).items():
            complete = name in states and length(column) == rows + 1
            if not complete and (length(column) != rows or 0 in column.shape):
                uneven.append(name)
            elif complete or (name in states and self.format == "libero"):
                steps.before[f"info/{name}"] = column
            else:
                is_state = name in states or name.startswith("datagen_info/")
                (steps.infos if is_state else steps.outcomes)[f"info/{name}"] = column
        notes += left_out(uneven, "not one value a step")
        return align(steps, self._alignment, label, notes)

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
    Importer(name, partial(_detect, name), Demonstrations, one_file=True)
    for name in ("robomimic", "robosuite", "libero", "isaac_lab")
)
