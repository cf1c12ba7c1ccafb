"""From what the resampler has picked to columns. Nothing is read until they are sliced."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from collector._types import Array, Integers
from collector.errors import SchemaError
from collector.formats.containers.lazy import Columns, Lazy, LazyColumn, meant
from collector.formats.frames.packets import Packets
from collector.schema.columns import blank, text_array
from collector.schema.meaning import OTHER, is_action
from collector.schema.padding import items_name, length_name
from collector.schema.values import fit
from collector.sources.sensors.resampler import Rows
from collector.sources.sensors.sensor import Sensor

AGES = "info/age"


class Values(NamedTuple):
    """A sensor's values by their numbers. `shape` is that of one."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Integers], Array]
    #: For encoded frames: the same values as they came.
    packets: Callable[[Integers], Packets] | None = None
    #: A hash of all values, if one was made as they came.
    digest: bytes | None = None


def check_rule(sensor: Sensor, dtype: np.dtype, is_encoded: bool) -> None:
    """Raise if the sensor's rule does not suit its values."""
    kind = {"U": "text", "O": "text", "b": "flags"}.get(dtype.kind)
    kind = "encoded frames" if is_encoded else kind
    if kind and (sensor.rule == "linear" or (sensor.rule == "all" and kind != "flags")):
        raise SchemaError(
            f"{sensor.label} gives {kind}, for which there is no rule {sensor.rule!r}. Choose "
            f"'latest' or 'nearest' for {sensor.column!r}."
        )
    if sensor.column == "reward" and kind not in (None, "flags"):
        raise SchemaError(f"{sensor.label} gives {kind}, but a reward must be a number.")


def columns_of(sensor: Sensor, rows: Rows, values: Values) -> Columns:
    """The sensor's column and its ages; for the rule "all", also the lengths."""
    name, (numbers, ages, weights) = sensor.column, rows.picks[sensor]
    is_step = is_action(name) or name == "reward"
    if is_step and rows.begins:
        numbers, ages = numbers.copy(), ages.copy()
        numbers[0], ages[0] = -1, 0
    age_column = meant(ages, OTHER._replace(step=True)) if is_step else ages
    aged = {f"{AGES}/{name}": age_column}
    if sensor.rule == "all":
        lengths = np.count_nonzero(numbers >= 0, axis=1)
        return {items_name(name): _picked(numbers, values), length_name(name): lengths, **aged}
    is_linear = sensor.rule == "linear"
    column = _interpolated(numbers, weights, values) if is_linear else _picked(numbers, values)
    return {name: _as_reward(column) if name == "reward" else column, **aged}


def _read(numbers: Integers, values: Values) -> Array:
    """Zeros where a number is -1."""
    there = numbers >= 0
    if there.all():
        return values.read(numbers.ravel()).reshape(*numbers.shape, *values.shape)
    is_text = values.dtype.kind == "U"
    rows = np.full(
        (*numbers.shape, *values.shape), blank(values), object if is_text else values.dtype
    )
    if there.any():
        rows[there] = values.read(numbers[there])
    return text_array(rows) if is_text else rows


def _picked(numbers: Integers, values: Values) -> LazyColumn:
    def packets(start: int, stop: int) -> Packets | None:
        return values.packets(numbers[start:stop]) if values.packets else None

    shape, is_encoded = (*numbers.shape, *values.shape), values.packets and (numbers >= 0).all()
    column = Lazy(
        shape,
        values.dtype,
        lambda a, b: _read(numbers[a:b], values),
        packets if is_encoded else None,
    )
    if (digest := values.digest) is not None:
        column.fingerprint = lambda: digest + numbers.astype("<i8").tobytes()
    return column


def _interpolated(numbers: Integers, weights: Array, values: Values) -> LazyColumn:
    dtype = values.dtype if values.dtype.kind == "f" else np.dtype(np.float64)

    def read(start: int, stop: int) -> Array:
        before, after = (_read(side, values).astype(np.float64) for side in numbers[start:stop].T)
        share = weights[start:stop].reshape(-1, *[1] * len(values.shape))
        with np.errstate(invalid="ignore"):  # A range finder gives infinity where nothing is near.
            mixed = np.where(before == after, before, before * (1 - share) + after * share)
        return mixed.astype(dtype)

    return Lazy((len(numbers), *values.shape), dtype, read)


def _as_reward(column: LazyColumn) -> LazyColumn:
    dtype = np.dtype(np.float32)
    return Lazy(column.shape, dtype, lambda a, b: fit("reward", column[a:b], dtype, rounding=True))
