"""What every transform needs to know about a batch: its columns, padding and episode borders."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from collector._types import Array
from collector.errors import SchemaError, UsageError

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


def is_under(key: str, name: str) -> bool:
    """Say whether `key` is the column `name` or is nested in it."""
    return key == name or key.startswith(name + "/")


def select(owner: object, batch: Batch, names: Iterable[str]) -> dict[str, Array]:
    """Return the named columns and those nested under them. Every name must match."""
    found = {}
    for name in names:
        keys = [key for key in batch if is_under(key, name)]
        if not keys:
            raise SchemaError(
                f"{type(owner).__name__} needs the column {name!r}, but the batch has "
                f"{list(batch)}. Check the name, and that the loader's columns= includes it."
            )
        found.update({key: np.asarray(batch[key]) for key in keys})
    return found


def select_present(owner: object, batch: Batch, names: Iterable[str]) -> dict[str, Array]:
    """Like `select`, but one match is enough: a model may predict only some of the columns."""
    present = [name for name in names if any(is_under(key, name) for key in batch)]
    return select(owner, batch, present or names)


def require_windows(owner: object, batch: Batch) -> None:
    """Refuse the output of `Transitions`, whose rows are no longer consecutive."""
    if any(is_under(key, "next_observation") for key in batch) and "is_first" not in batch:
        raise UsageError(
            f"{type(owner).__name__} works on windows, but this batch holds transitions. "
            "Put it before Transitions."
        )


def flag(owner: object, batch: Batch, name: str) -> Array:
    """Return a [batch, length] flag that the transform cannot do without."""
    require_windows(owner, batch)
    values = select(owner, batch, [name])[name]
    if values.ndim != 2:
        raise SchemaError(
            f"{type(owner).__name__} needs [batch, length] columns, but {name!r} has shape "
            f"{values.shape}. To transform one episode, index each of its columns with [None]."
        )
    return values.astype(bool, copy=False)


def optional_flag(batch: Batch, name: str, shape: tuple[int, ...]) -> Array:
    """Return `mask` or `has_observation`, which are all true where a batch lacks them."""
    return np.asarray(batch[name], bool) if name in batch else np.ones(shape, bool)


def links(owner: object, batch: Batch) -> Array:
    """Return [batch, length] flags: true where the next row is the same episode's next row."""
    is_first = flag(owner, batch, "is_first")
    real = optional_flag(batch, "mask", is_first.shape)
    linked = np.zeros_like(is_first)
    linked[:, :-1] = real[:, :-1] & real[:, 1:] & ~is_first[:, 1:]
    return linked


def is_per_row(value: Any, shape: tuple[int, ...]) -> bool:
    """Say whether a batch's entry is a column, given the batch's [batch, length]."""
    return isinstance(value, np.ndarray) and value.shape[:2] == shape


def select_rows(
    owner: object, batch: Batch, names: Iterable[str], shape: tuple[int, ...]
) -> dict[str, Array]:
    """Like `select`, for columns that must start with the batch's [batch, length]."""
    found = select(owner, batch, names)
    for name, values in found.items():
        if not is_per_row(values, shape):
            raise SchemaError(
                f"{type(owner).__name__}: {name!r} has shape {values.shape}, but the batch's "
                f"columns start with {shape}. Name a column that has a value in every row."
            )
    return found


def cut(batch: Batch, shape: tuple[int, ...], rows: slice) -> dict[str, Any]:
    """Keep only `rows` of each window."""
    return {
        key: value[:, rows] if is_per_row(value, shape) else value for key, value in batch.items()
    }


def clear(values: Array, rows: Array) -> Array:
    """Zero the flagged rows in place (text becomes empty), and return `values`."""
    if rows.any():
        values[rows] = np.zeros((), values.dtype)
    return values


def clear_padding(values: Array, batch: Batch) -> Array:
    """Zero the rows that the batch's `mask`, if it has one, marks as padding."""
    return clear(values, ~np.asarray(batch["mask"], bool)) if "mask" in batch else values


def resets(batch: Batch) -> Array:
    """Return the rows that are an episode's row 0.

    A stream also sets `is_first` where it begins in mid-episode. Only `step` tells the two apart.
    """
    is_first = np.asarray(batch["is_first"], bool)
    return is_first & (np.asarray(batch["step"]) == 0) if "step" in batch else is_first


def filler_rows(batch: Batch, name: str) -> Array | None:
    """Return the rows in which an action or reward column holds filler; None for other columns."""
    if is_under(name, "action") and "has_action" in batch:
        return ~np.asarray(batch["has_action"], bool)
    if (is_under(name, "action") or is_under(name, "reward")) and "is_first" in batch:
        rows, values = resets(batch), np.asarray(batch[name])
        return rows & ~values.any(tuple(range(rows.ndim, values.ndim)))
    return None
