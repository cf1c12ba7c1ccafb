"""What every transform needs to know about a batch: its columns, padding and episode borders."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from collector._args import to_numpy
from collector._batch_facts import batch_facts
from collector._types import Array
from collector.devices.libraries import NUMPY, as_array, clear, is_array, library_of, like
from collector.errors import SchemaError, UsageError
from collector.schema.columns import is_under
from collector.schema.meaning import reserved_meaning

Batch = Mapping[str, Any]
Columns = str | Iterable[str]

FLAGS = ("is_first", "is_last", "is_terminal", "mask", "has_observation", "has_action")


def as_names(columns: Columns, argument: str) -> tuple[str, ...]:
    """Return one column name, or several, as a tuple."""
    several = isinstance(columns, Iterable) and not isinstance(columns, str)
    names = tuple(columns) if several else (columns,)
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f"{argument} must be a column name or a list of them, got {columns!r}.")
    return tuple(map(str, names))


def select(owner: object, batch: Batch, names: Iterable[str]) -> dict[str, Any]:
    """Return the named columns and those nested under them. Every name must match."""
    found = {}
    for name in names:
        keys = [key for key in batch if is_under(key, name)]
        if not keys:
            raise SchemaError(
                f"{type(owner).__name__} needs the column {name!r}, but the batch has "
                f"{list(batch)}. Check the name, and that the loader's columns= includes it."
            )
        found.update({key: as_array(batch[key]) for key in keys})
    return found


def role_of(key: str) -> str | None:
    """Return "action" or "reward" for such a column: as the loader tells, else by its name."""
    reserved = reserved_meaning(key)
    return batch_facts().roles.get(key, reserved and reserved.role)


def with_role(batch: Batch, names: Iterable[str]) -> list[str]:
    """Let the name "action" stand for every column with that role, and so "reward"."""
    goals, found = goal_names(batch), []
    outside_goals = [key for key in batch if not any(is_under(key, goal) for goal in goals)]
    for name in names:
        found += [key for key in outside_goals if role_of(key) == name in ("action", "reward")] or [
            name
        ]
    return found


def select_present(owner: object, batch: Batch, names: Iterable[str]) -> dict[str, Any]:
    """Like `select_with_goals`, but one match is enough: a model may predict only some columns."""
    present = [n for n in names if any(is_under(key, n) for key in batch) or goal_keys(batch, n)]
    return select_with_goals(owner, batch, present or names)


def goal_names(batch: Batch) -> list[str]:
    """The names of the loader's `goals`, each of which has one distance a window."""
    ends = [key for key in batch if key.endswith("/distance") and np.ndim(batch[key]) == 1]
    return [key.removesuffix("/distance") for key in ends if not is_under(key, "metadata")]


def goal_keys(batch: Batch, name: str) -> list[str]:
    """Where the batch has the column or group `name` at a goal."""
    wanted = [f"{goal}/{name}" for goal in goal_names(batch)]
    return [key for key in batch if any(is_under(key, group) for group in wanted)]


def select_with_goals(owner: object, batch: Batch, names: Iterable[str]) -> dict[str, Any]:
    """Like `select`, and the same columns at each goal, which have no axis of time."""
    found = {}
    for name in names:
        keys = goal_keys(batch, name)
        if not keys or any(is_under(key, name) for key in batch):
            found.update(select(owner, batch, [name]))
        found.update({key: as_array(batch[key]) for key in keys})
    return found


def leading_axes(batch: Batch, key: str) -> int:
    """1 for a column at a goal, which is [batch, ...]; else 2."""
    groups = goal_names(batch) if "/" in key else ()
    return 1 if any(is_under(key, group) for group in groups) else 2


def has_own_rows(batch: Batch, key: str) -> bool:
    """Say whether `offsets` or `frame_skip` gave the column other rows than the window's."""
    return f"mask/{key}" in batch


def require_windows(owner: object, batch: Batch) -> None:
    """Refuse the output of `Transitions`, whose rows are no longer consecutive."""
    if any(is_under(key, "next_observation") for key in batch) and "is_first" not in batch:
        raise UsageError(
            f"{type(owner).__name__} works on windows, but this batch holds transitions. "
            "Put it before Transitions."
        )


def on_host(flags: Any) -> Array:
    """Flags as a NumPy array. Which rows a transform moves is worked out on the host."""
    return to_numpy(flags).astype(bool, copy=False)


def beside(array: Array, batch: Batch) -> Any:
    """A NumPy array as one on the batch's device, if it has one."""
    there = (values for values in batch.values() if library_of(values) is not NUMPY)
    return like(array, next(there, array))


def flag(owner: object, batch: Batch, name: str) -> Array:
    """Return a [batch, length] flag that the transform cannot do without."""
    require_windows(owner, batch)
    values = select(
        owner, {**batch_facts().flags, **batch} if name in batch_facts().flags else batch, [name]
    )[name]
    if values.ndim != 2:
        raise SchemaError(
            f"{type(owner).__name__} needs [batch, length] columns, but {name!r} has shape "
            f"{values.shape}. To transform one episode, index each of its columns with [None]."
        )
    return on_host(values)


def optional_flag(batch: Batch, name: str, shape: tuple[int, ...]) -> Array:
    """Return `mask` or `has_observation`, which are all true where a batch lacks them."""
    return on_host(batch[name]) if name in batch else np.ones(shape, bool)


def links(owner: object, batch: Batch) -> Array:
    """Return [batch, length] flags: true where the next row is the same episode's next row."""
    if masked := [key.removeprefix("mask/") for key in batch if key.startswith("mask/")]:
        raise UsageError(
            f"{type(owner).__name__} needs all columns in the same consecutive rows, but offsets "
            f"or frame_skip gave {masked[0]!r} its own. Ask for the rows that you need with "
            f"offsets=."
        )
    is_first = flag(owner, batch, "is_first")
    real = optional_flag(batch, "mask", is_first.shape)
    linked = np.zeros_like(is_first)
    linked[:, :-1] = real[:, :-1] & real[:, 1:] & ~is_first[:, 1:]
    return linked


def is_per_row(batch: Batch, key: str, shape: tuple[int, ...]) -> bool:
    """Say whether a batch's entry is a column, given the batch's [batch, length]."""
    is_per_window = is_under(key, "present") or leading_axes(batch, key) == 1
    return _starts_with(batch[key], shape) and not is_per_window


def _starts_with(value: Any, shape: tuple[int, ...]) -> bool:
    return is_array(value) and value.shape[:2] == shape


def select_rows(
    owner: object, batch: Batch, names: Iterable[str], shape: tuple[int, ...]
) -> dict[str, Any]:
    """Like `select`, for columns that must start with the batch's [batch, length]."""
    found = select(owner, batch, names)
    for name, values in found.items():
        if not _starts_with(values, shape):
            raise SchemaError(
                f"{type(owner).__name__}: {name!r} has shape {values.shape}, but the batch's "
                f"columns start with {shape}. Name a column that has a value in every row."
            )
    return found


def cut(batch: Batch, shape: tuple[int, ...], rows: slice) -> dict[str, Any]:
    """Keep only `rows` of each window."""
    for arrays in (batch_facts().flags, batch_facts().filler):
        arrays.update({key: v[:, rows] for key, v in arrays.items() if _starts_with(v, shape)})
    return {
        key: value[:, rows] if is_per_row(batch, key, shape) else value
        for key, value in batch.items()
    }


def clear_padding(values: Any, batch: Batch, key: str) -> Any:
    """Zero the rows of a column that the batch's `mask`, if it has one, marks as padding."""
    padded = "mask" in batch and leading_axes(batch, key) == 2
    return clear(values, ~on_host(batch["mask"])) if padded else values


def resets(owner: object, batch: Batch) -> Array:
    """Return the rows that are an episode's row 0.

    A stream also sets `is_first` where it begins in mid-episode. Only `step` tells the two apart.
    """
    is_first = flag(owner, batch, "is_first")
    return is_first & (to_numpy(batch["step"]) == 0) if "step" in batch else is_first


def filler_rows(batch: Batch, key: str) -> Array | None:
    """Return the rows in which a column holds filler; None if none is known to.

    Outside a loader, that is known only of the action and the reward, from the batch's flags.
    """
    stored, rows = as_array(batch[key]), batch_facts().filler.get(key)
    if rows is None and role_of(key) in ("action", "reward") and not has_own_rows(batch, key):
        if role_of(key) == "action" and "has_action" in batch:
            return ~on_host(batch["has_action"])
        if "is_first" in batch:
            rows = on_host(batch["is_first"]) & (to_numpy(batch.get("step", 0)) == 0)
    if rows is None or stored.shape[: rows.ndim] != rows.shape:
        return None
    # Filler is zero. Where a row is not, the caller's own transform has moved or changed it.
    return library_of(stored).are_zero(stored, rows)


def clear_filler(values: Any, batch: Batch, key: str) -> Any:
    """Zero the padding, the rows in which the column `key` holds filler, and what it lacks."""
    if (rows := filler_rows(batch, key)) is not None:
        values = clear(values, rows)
    if f"present/{key}" in batch and not (present := on_host(batch[f"present/{key}"])).all():
        if present.ndim == 1:
            values = clear(values, ~present)
        elif present.shape[1] == values.shape[-1]:
            elements = ~present.reshape(len(present), *[1] * (values.ndim - 2), -1)
            values = clear(values, np.broadcast_to(elements, values.shape))
    return clear_padding(values, batch, key)
