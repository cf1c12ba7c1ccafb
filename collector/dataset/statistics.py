"""Per-column statistics, accumulated a piece at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from collector._types import Array
from collector.dataset.index_view import IndexView
from collector.schema.columns import HAS_OBSERVATION, Column, is_action, is_observation

_PIECE_BYTES = 2**21


@dataclass(frozen=True)
class ColumnStatistics:
    """float64 arrays that broadcast against the column, over `count` rows.

    They have a row's shape, except for images: one value a channel. `std` is the population's.
    """

    count: int
    mean: Array
    std: Array
    min: Array
    max: Array


def statistics_of(view: IndexView, columns: Sequence[Column]) -> dict[str, ColumnStatistics]:
    chosen = [column for column in columns if not column.text]
    totals = {column.name: Accumulator(column) for column in chosen}
    needed = {column.name: column for column in chosen}
    if HAS_OBSERVATION in view.index.columns:
        needed[HAS_OBSERVATION] = view.index.columns[HAS_OBSERVATION]
    for start, arrays in view.stream(list(needed.values()), _PIECE_BYTES):
        real = arrays.get(HAS_OBSERVATION, np.True_)
        for column in chosen:
            rows = arrays[column.name]
            if column.name == "reward" or is_action(column.name):
                rows = rows[int(start == 0) :]
            elif is_observation(column) and not real.all():
                rows = rows[real]
            totals[column.name].add(rows)
    return {name: total.result() for name, total in totals.items()}


def _pooled_axes(column: Column) -> tuple[int, ...]:
    """The axes of `[rows, *shape]` to reduce: time, and the height and width of an image."""
    shape = column.shape
    if len(shape) == 2 and column.dtype == np.uint8 and min(shape) >= 8:
        return (0, 1, 2)
    if len(shape) >= 3 and shape[-1] <= 16 and shape[-1] < min(shape[-3:-1]):
        return tuple(range(len(shape)))
    if len(shape) == 3 and shape[0] <= 16 and shape[0] < min(shape[1:]):
        return (0, 2, 3)
    return (0,)


class Accumulator:
    """Merges the moments of pieces by Chan's formula, which stays exact far from zero."""

    def __init__(self, column: Column) -> None:
        self._axes = _pooled_axes(column)
        kept = [1 if axis in self._axes else n for axis, n in enumerate(column.shape, 1)]
        while kept and len(column.shape) - len(kept) + 1 in self._axes:
            kept.pop(0)
        self._rows = self._count = 0
        self._mean, self._squares = np.zeros(kept), np.zeros(kept)
        self._min, self._max = np.full(kept, np.inf), np.full(kept, -np.inf)

    def add(self, rows: Array) -> None:
        if not rows.size:
            return
        axes, shape = self._axes, self._mean.shape
        # Reducing over time first keeps numpy's inner loops long.
        low, high = rows.min(0, keepdims=True).min(axes), rows.max(0, keepdims=True).max(axes)
        values, count = rows.astype(np.float64), rows.size // self._mean.size
        with np.errstate(invalid="ignore", over="ignore"):
            mean = values.sum(0, keepdims=True).sum(axes, keepdims=True) / count
            values -= np.broadcast_to(mean, (1, *rows.shape[1:])).copy()
            squares = np.square(values, out=values).sum(0, keepdims=True).sum(axes).reshape(shape)
            delta, total = mean.reshape(shape) - self._mean, self._count + count
            self._squares += squares + delta**2 * (self._count * count / total)
            self._mean += delta * (count / total)
        np.minimum(self._min, np.reshape(low, shape), out=self._min)
        np.maximum(self._max, np.reshape(high, shape), out=self._max)
        self._rows, self._count = self._rows + len(rows), total

    def result(self) -> ColumnStatistics:
        """Without any row, the values are NaN."""
        if not self._count:
            return ColumnStatistics(0, *(np.full(self._mean.shape, np.nan) for _ in range(4)))
        std = np.asarray(np.sqrt(self._squares / self._count))
        return ColumnStatistics(self._rows, self._mean, std, self._min, self._max)
