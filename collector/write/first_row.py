"""Row 0 of actions and rewards, which other agents fill in other ways than with zeros."""

from collections.abc import Collection
from typing import Any

import gymnasium
import numpy as np

from collector._types import Array, Arrays
from collector.errors import SchemaError
from collector.schema.changed_spaces import space_leaves
from collector.schema.columns import blank, concatenate_rows, is_action, is_step
from collector.schema.values import as_array

#: For each part of an episode: the names that we read, and those that other libraries have.
_PARTS = {
    "action": (("action",), ("actions", "act", "acts")),
    "reward": (("reward",), ("rewards", "rew", "rews")),
    "ending": (
        ("terminated", "truncated", "is_first", "is_last", "is_terminal"),
        ("done", "dones", "terminal", "terminals", "terminations", "truncations", "timeouts"),
    ),
}


def follows_action(name: str) -> bool:
    """Whether no step has given the column a value in row 0."""
    return name in ("reward", "is_terminal") or is_action(name)


def without_none(values: Any) -> Any:
    """A list whose row 0 is None, with zeros there."""
    objects = isinstance(values, np.ndarray) and values.dtype == object and values.ndim == 1
    if (
        not (objects or isinstance(values, list | tuple))
        or len(values) < 2
        or values[0] is not None
    ):
        return values
    return [np.zeros_like(as_array("row 1", values[1]))[()], *values[1:]]


def with_zero_row(arrays: Arrays, action_space: gymnasium.Space[Any] | None) -> Arrays:
    """Return an episode's first rows with zeros in row 0, or raise if that may be a real value.

    Row 0 may be missing beside longer observations, NaN, or outside the action space.
    """
    rows, done = max(map(len, arrays.values())), dict(arrays)
    observed = all(len(a) == rows for name, a in arrays.items() if not follows_action(name))
    stepwise = {len(a) for name, a in arrays.items() if is_step(name)}
    lacking = observed and stepwise == {rows - 1}
    for name, array in arrays.items():
        if not follows_action(name):
            continue
        zero = np.full((1, *array.shape[1:]), blank(array), array.dtype)
        if lacking and len(array) == rows - 1:
            done[name] = concatenate_rows([zero, array])
        elif len(array) == rows and np.count_nonzero(array[:1]):
            if _is_filler(array[0], space_leaves(action_space, "action").get(name)):
                done[name] = concatenate_rows([zero, array[1:]])
            elif name != "is_terminal":
                raise SchemaError(
                    f"Row 0 of column {name!r} is not zero. Row t holds the action that caused "
                    f"observation t and its reward, so shift the column down and put zeros in row "
                    f"0. NaN, None or a value outside action_space= may stand there too."
                )
    return done


def _is_filler(value: Array, space: Any) -> bool:
    if np.asarray(value).dtype.kind == "f" and np.isnan(value).all():
        return True
    # Policies do leave the bounds of a Box, so only a discrete value is surely no action.
    discrete = isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.MultiDiscrete)
    if not discrete or np.shape(value) != space.shape or np.asarray(value).dtype.kind not in "iuf":
        return False
    sizes = space.nvec if space.shape else space.n
    return bool(np.all((value < space.start) | (value >= space.start + sizes)))


def refuse_misnamed(names: Collection[str], *parts: str) -> None:
    """These parts may be left out, so one under another name would pass for an observation."""
    for part in parts:
        is_given = any(name.partition("/")[0] in _PARTS[part][0] for name in names)
        for name in () if is_given else names:
            if name.lower() in _PARTS[part][1]:
                raise SchemaError(
                    f"There is a column {name!r}, but no {_PARTS[part][0][0]!r}. Give it that "
                    f"name, or one such as 'info/{name}' if it is something else."
                )
