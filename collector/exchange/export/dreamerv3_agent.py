"""Columns as DreamerV3's own environments give them, which is all that its agent takes."""

from collections.abc import Mapping
from functools import partial
from typing import Any, cast

import numpy as np
from gymnasium.spaces import Box

from collector._types import Array
from collector.errors import ConversionError
from collector.formats.containers.arrays import left_out
from collector.formats.containers.lazy import Columns, mapped
from collector.schema.changed_spaces import space_leaves
from collector.schema.columns import Column, is_action, is_observation, is_step
from collector.schema.values import fit


class AgentColumns:
    """Observations, actions and the reward alone, in 32 bits, with actions from -1 to 1."""

    def __init__(self, columns: Mapping[str, Column], action_space: Any) -> None:
        self._columns = columns
        self._keys = {
            name: name.removeprefix("action/") for name, c in columns.items() if _is_taken(c)
        }
        #: The keys of the actions. Those of a Dict space have no prefix there.
        self.actions = [key for name, key in self._keys.items() if is_action(name)]
        floats = [n for n in self._keys if is_action(n) and columns[n].dtype.kind == "f"]
        spaces = space_leaves(action_space, "action")
        boxes = {name: box for name in floats if isinstance(box := spaces.get(name), Box)}
        self._unknown = [name for name in floats if name not in boxes]
        self._bounds = {name: _bounds(box) for name, box in boxes.items()}
        self._bounds = {
            name: (low, high)
            for name, (low, high) in self._bounds.items()
            if (low != -1).any() or (high != 1).any()
        }
        self._others = [name for name in columns if name not in self._keys]
        self._cast = [n for n in self._keys if _dtype(columns[n]) != columns[n].dtype]

    def mismatches(self) -> list[str]:
        """The note for an export that leaves the columns as they are."""
        found = {
            "actions that are not scaled to [-1, 1]": [*self._bounds],
            "keys that its environments lack": self._others,
            "dtypes other than its float32 and int32": self._cast,
            "actions with a prefix": [name for name, key in self._keys.items() if name != key],
        }
        listed = [f"{what} ({', '.join(names)})" for what, names in found.items() if names]
        advice = "--for-agent (for_agent=True) writes what it takes."
        notes = [f"DreamerV3's agent cannot train on {'; '.join(listed)}. {advice}"]
        return notes * bool(listed) + self._unscaled()

    def notes(self) -> list[str]:
        keys = list(self._keys.values())
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise ConversionError(
                f"An action and an observation would both have the key {twice[0]!r}. Rename one."
            )
        notes = left_out(self._others, "DreamerV3's agent takes no other keys")
        notes += [
            f"{name} was cast from {self._columns[name].dtype} to {_dtype(self._columns[name])}."
            for name in self._cast
        ]
        notes += [f"{name} was scaled from its space's bounds to [-1, 1]." for name in self._bounds]
        listed = f"The keys must be those of the run's environment (--rename): {', '.join(keys)}."
        return [*notes, *self._unscaled(), listed]

    def _unscaled(self) -> list[str]:
        return [
            f"The source has no bounds for {name}, so it is not scaled. DreamerV3 expects bounded "
            "actions in [-1, 1]."
            for name in self._unknown
        ]

    def convert(self, columns: Columns) -> Columns:
        converted: Columns = {}
        for name, key in self._keys.items():
            column, dtype = columns[name], _dtype(self._columns[name])
            if name in self._bounds:
                column = mapped(column, partial(_scaled, *self._bounds[name]), np.float64)
            converted[key] = mapped(column, partial(fit, name, dtype=dtype, rounding=True), dtype)
        return converted


def _is_taken(column: Column) -> bool:
    name = column.name
    if column.text or name.startswith("log/") or name == "stepid":
        return False
    return is_observation(column) or is_step(name)


def _dtype(column: Column) -> np.dtype:
    if column.dtype.kind == "f" or column.name == "reward":
        return np.dtype(np.float32)
    return column.dtype if column.dtype in (np.uint8, np.bool_) else np.dtype(np.int32)


def _bounds(box: Box) -> tuple[Array, Array]:
    """As in DreamerV3, an entry that lacks a bound is left as it is."""
    low, high = box.low.astype(np.float64), box.high.astype(np.float64)
    bounded = np.isfinite(low) & np.isfinite(high) & (low < high)
    return np.where(bounded, low, -1), np.where(bounded, high, 1)


def _scaled(low: Array, high: Array, actions: Array) -> Array:
    return cast(Array, (actions - (low + high) / 2) / ((high - low) / 2))
