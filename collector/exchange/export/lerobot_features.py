"""Which feature each column becomes in a LeRobot export, and what `info.json` says of it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from collector._types import JsonObject
from collector.errors import ConversionError
from collector.exchange.export import lerobot_tables as tables
from collector.formats.containers.arrays import left_out
from collector.schema.columns import (
    DTYPES,
    TASK,
    Column,
    is_action,
    is_observation,
)
from collector.sources import states

STATE = "observation.state"
DONE, TRUNCATED = "next.done", "next.truncated"
_COUNTERS = {"timestamp": "float32"} | dict.fromkeys(
    ("frame_index", "episode_index", "index", "task_index"), "int64"
)


class Features:
    """`keys` maps columns to features, and `columns` has every feature under its own name.

    The card of an import from LeRobot says under "lerobot" which features its columns were.
    """

    def __init__(
        self, columns: Sequence[Column], card: Mapping[str, Any], flatten: bool, imported: bool
    ) -> None:
        self.remarks: list[str] = []
        self.keys: dict[str, str] = {}
        self.columns: dict[str, Column] = {}
        #: The columns that are joined into the state.
        self.joined: list[str] = []
        #: The columns whose first row is stored, and not their last.
        self.unshifted = {column.name for column in columns if _stays_in_its_row(column)}
        origin = card.get("lerobot") if isinstance(card.get("lerobot"), dict) else {}
        self._former: dict[str, str] = _texts(origin, "features")
        self._names: dict[str, list[str]] = {}
        named = card.get("names") or {}
        if flatten:
            self._join(columns, named)
        self.has_tasks = any(c.name == TASK and c.text and not c.shape for c in columns)
        # These came from LeRobot, and would be wrong for a selection or a merge.
        anew = [c.name for c in columns if c.name in ("info/timestamp", "info/task_index")]
        self.remarks += left_out(anew, "made anew")
        passed = {*self.joined, *anew, *[TASK] * (self.has_tasks and imported)}
        self._add([column for column in columns if column.name not in passed], named)
        #: The unit of each feature that is a depth picture.
        self.depth = {
            key: unit
            for name, unit in _texts(origin, "depth").items()
            if (key := self.keys.get(name)) and tables.is_depth(self.columns[key])
        }
        flags = {*self.columns, *self._former.values()}
        #: Without `next.truncated`, `next.done` only says that the episode ended.
        self.only_done = DONE in flags and TRUNCATED not in flags
        self.made = [k for k in (DONE, TRUNCATED)[: 2 - self.only_done] if k not in self.columns]
        added = dict.fromkeys(self.made, "bool") | _COUNTERS
        self.columns |= {key: Column(key, DTYPES[dtype], ()) for key, dtype in added.items()}
        if STATE not in self.columns and any(
            states.is_state(column) for column in columns if is_observation(column)
        ):
            self.remarks.append(
                f"There is no {STATE}, which LeRobot's policies read. --flatten (flatten=True) "
                f"joins the states into it."
            )

    def _join(self, columns: Sequence[Column], named: Mapping[str, list[str]]) -> None:
        self.joined, note = states.plan_state(STATE, list(filter(is_observation, columns)))
        self.remarks.append(note)
        parts = [column for column in columns if column.name in self.joined]
        names = [name for part in parts for name in _names(part, named.get(part.name))]
        if len(set(names)) < len(names):
            names = [
                f"{part.name}.{name}"
                for part in parts
                for name in _names(part, named.get(part.name))
            ]
        self.columns[STATE] = Column(
            STATE, np.result_type(*(p.dtype for p in parts)), (len(names),)
        )
        self._names[STATE] = names

    def _add(self, columns: Sequence[Column], named: Mapping[str, list[str]]) -> None:
        unfit, shortened, unnamed = [], [], []
        for column in columns:
            name, shape, key = column.name, column.shape, self._key(column)
            if 0 in shape or (column.text and len(shape) > 1):
                unfit.append(name)
                continue
            is_flag = key in (DONE, TRUNCATED)
            if key in self.columns or key in _COUNTERS or (is_flag and (shape or column.text)):
                raise ConversionError(
                    f"Column {name!r} would become LeRobot's feature {key!r}, which is taken. "
                    f"Rename the column, or leave it out."
                )
            self.columns[key], self.keys[name] = replace(column, name=key), key
            if name in self._former and not key.startswith(("next.", "action.", "action/")):
                self.unshifted.add(name)
            elif not (name in self._former or column.meaning.step):
                shortened += [name] * (name not in self.unshifted)
            is_vector = not column.text and len(tables.stored_shape(column)) == 1
            if is_vector and (shape or key.startswith(("observation", "action"))):
                self._names[key] = _names(column, named.get(name))
                unnamed += [name] * (self._names[key] != named.get(name))
            if shape == (1,) or len(shape) > tables.MAX_AXES:
                flat = "a scalar" if shape == (1,) else "a vector"
                self.remarks.append(f"The column {name} has shape {shape} and is stored as {flat}.")
        self.remarks += left_out(unfit, "no LeRobot feature has their shape")
        if renamed := [f"{name} as {key}" for name, key in self.keys.items() if name != key]:
            self.remarks.append(f"Stored under other names: {', '.join(renamed)}.")
        if shortened:
            self.remarks.append(f"Not carried: the first row of {', '.join(shortened)}.")
        if unnamed:
            self.remarks.append(
                f"The elements of {', '.join(unnamed)} are named by their numbers: the sources "
                f"give no names, or differ in them. `collector describe` sets names."
            )

    def _key(self, column: Column) -> str:
        name, picture = column.name.replace("/", "."), tables.is_picture(column)
        if column.name in self._former:
            return self._former[column.name].replace("/", ".")
        if is_action(column.name) or (name.startswith("observation.") and is_observation(column)):
            return name
        if not is_observation(column):
            name = name.removeprefix("info.")
            if column.role == "action":
                return "action." + name.removeprefix("action.")
            if not _stays_in_its_row(column):
                return f"next.{name}"
            # LeRobot takes a feature whose name begins so for an input or an outcome.
            is_input = name.startswith(("observation", "action", "next.", "reward"))
            return f"info.{name}" if is_input or name in (*_COUNTERS, "task") else name
        if name == "observ":
            return "observation.image" if picture else STATE
        return f"observation.images.{name}" if picture else f"observation.{name}"

    def describe(self, key: str, video: JsonObject | None) -> JsonObject:
        """The feature's entry in `info.json`. `video` is its `info`, if it is stored as one."""
        column, axes = self.columns[key], ["height", "width", "channels"]
        if video is not None:
            return {"dtype": "video", "shape": column.shape, "names": axes, "info": video}
        if key in self.depth:
            info = {"is_depth_map": True, "depth_unit": self.depth[key] or None}
            return {"dtype": "image", "shape": (*column.shape, 1), "names": axes, "info": info}
        if tables.is_picture(column):
            return {"dtype": "image", "shape": column.shape, "names": axes}
        dtype = "string" if column.text else column.dtype.name
        return {"dtype": dtype, "shape": tables.stored_shape(column), "names": self._names.get(key)}


def _stays_in_its_row(column: Column) -> bool:
    """Whether the column belongs to the observation of its row, and not to the step into it."""
    meaning = column.meaning
    return not meaning.step and (meaning.observed or meaning.lacks_last or is_observation(column))


def _texts(origin: Any, field: str) -> dict[str, str]:
    found = origin.get(field)
    return {k: v for k, v in found.items() if isinstance(v, str)} if isinstance(found, dict) else {}


def _names(column: Column, given: Sequence[str] | None) -> list[str]:
    """LeRobot's tools and policies need a name for every number of a vector."""
    stem, size = column.name.replace("/", ".").removeprefix("observation."), math.prod(column.shape)
    given = given if given is not None and len(given) == size else [""] * size
    return [name or (f"{stem}_{at}" if column.shape else stem) for at, name in enumerate(given)]
