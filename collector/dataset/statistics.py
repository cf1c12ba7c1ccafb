"""Per-column statistics, accumulated a piece at a time."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from collector import _args
from collector._types import Array
from collector.dataset.index_view import IndexView
from collector.dataset.quantiles import Histogram, Sketch
from collector.errors import CollectorWarning, UsageError
from collector.schema.columns import HAS_OBSERVATION, Column

_PIECE_BYTES = 2**21
MAX_QUANTILE_BYTES = 2**32


@dataclass(frozen=True)
class ColumnStatistics:
    """float64 arrays that broadcast against the column, over `count` rows.

    They have a row's shape, except for images: one value a channel. `std` is the population's.
    `quantiles` has such an array for each level that was asked for, as in `quantiles[0.99]`.
    """

    count: int
    mean: Array
    std: Array
    min: Array
    max: Array
    quantiles: Mapping[float, Array] = field(default_factory=dict)


def statistics_of(
    view: IndexView, columns: Sequence[Column], quantiles: Iterable[float] | None = ()
) -> dict[str, ColumnStatistics]:
    listed = quantiles if isinstance(quantiles, Iterable) else [quantiles] * (quantiles is not None)
    levels = sorted({_args.number("each of quantiles", level, 1) for level in listed})
    chosen = [column for column in columns if not column.text]
    totals = {column.name: Accumulator(column, levels) for column in chosen}
    sizes = {name: total.peak_bytes(int(view.index.rows.sum())) for name, total in totals.items()}
    if sum(sizes.values()) > MAX_QUANTILE_BYTES:
        raise UsageError(
            f"These quantiles would take {sum(sizes.values()) / 2**30:,.1f} GiB, most of it for "
            f"{max(sizes, key=sizes.__getitem__)!r}, and the limit is {MAX_QUANTILE_BYTES >> 30} "
            f"GiB. Name fewer columns with columns=."
        )
    #: For each column that holds NaN or infinity, the first episode that does.
    spoiled: dict[str, int] = {}
    needed = {column.name: column for column in chosen}
    if HAS_OBSERVATION in view.index.columns:
        needed[HAS_OBSERVATION] = view.index.columns[HAS_OBSERVATION]
    for episode, start, arrays in view.stream(list(needed.values()), _PIECE_BYTES):
        row = start + np.arange(len(next(iter(arrays.values()), ())))
        ends = episode.index.ends(episode.position, row)
        for column in chosen:
            real = column.meaning.is_real(*ends, arrays.get(HAS_OBSERVATION, True))
            rows = arrays[column.name]
            if not totals[column.name].add(rows if real.all() else rows[real]):
                spoiled.setdefault(column.name, episode.position)
    results = {name: total.result() for name, total in totals.items()}
    for name, result in results.items():
        if name in spoiled:
            cause = f"it holds NaN or infinity, first in episode {spoiled[name]}"
        elif not np.isfinite(result.std).all():
            cause = "its values overflow float64" if result.count else "it has no real rows"
        else:
            continue
        warnings.warn(
            f"The statistics of {name!r} in {view.where} are not finite: {cause}. Leave such "
            f"episodes out with filter(), or the column with columns=.",
            CollectorWarning,
            stacklevel=3,
        )
    return results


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

    def __init__(self, column: Column, levels: Sequence[float] = ()) -> None:
        self._axes = _pooled_axes(column)
        kept = [1 if axis in self._axes else n for axis, n in enumerate(column.shape, 1)]
        while kept and len(column.shape) - len(kept) + 1 in self._axes:
            kept.pop(0)
        self._rows = self._count = 0
        self._mean, self._squares = np.zeros(kept), np.zeros(kept)
        self._min, self._max = np.full(kept, np.inf), np.full(kept, -np.inf)
        self._column, self._levels = column, levels
        pixels = column.dtype == np.uint8 and len(self._axes) > 1
        self._ranks = Histogram(self._mean.size) if pixels else Sketch()

    def peak_bytes(self, rows: int) -> int:
        """The most that the quantiles of this many rows take."""
        if not self._levels or not self._mean.size or isinstance(self._ranks, Histogram):
            return 0
        values = rows * math.prod(self._column.shape) // self._mean.size
        return Sketch.peak_bytes(values, self._mean.size, self._column.dtype.itemsize)

    def add(self, rows: Array) -> bool:
        """Return whether all values are finite."""
        if not rows.size:
            return True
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
        if self._levels:
            pooled_last = np.moveaxis(rows, axes, range(-len(axes), 0))
            self._ranks.add(pooled_last.reshape(self._mean.size, -1))
        return rows.dtype.kind != "f" or bool(np.isfinite(low).all() and np.isfinite(high).all())

    def result(self) -> ColumnStatistics:
        """Without any row, the values are NaN."""
        shape = self._mean.shape
        if not self._count:
            mean, std, low, high = (np.full(shape, np.nan) for _ in range(4))
            unknown = {level: np.full(shape, np.nan) for level in self._levels}
            return ColumnStatistics(0, mean, std, low, high, unknown)
        std = np.asarray(np.sqrt(self._squares / self._count))
        found = self._ranks.quantiles(self._levels) if self._levels else ()
        ends = {0.0: self._min, 1.0: self._max}
        quantiles = {
            level: np.where(np.isnan(self._min), np.nan, ends.get(level, values.reshape(shape)))
            for level, values in zip(self._levels, found, strict=True)
        }
        return ColumnStatistics(self._rows, self._mean, std, self._min, self._max, quantiles)
