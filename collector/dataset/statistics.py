"""Per-column statistics, accumulated a piece at a time."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from collector import _args
from collector._types import Array, JsonObject
from collector.dataset.index_view import IndexView
from collector.dataset.moments import Moments
from collector.dataset.quantiles import Histogram, Sketch
from collector.errors import CollectorWarning, UsageError
from collector.read.resources import whole_machine
from collector.schema.columns import HAS_OBSERVATION, Column
from collector.storage.pool import SERIAL

_PIECE_BYTES = 2**21
MAX_QUANTILE_BYTES = 2**32
_FIGURES = ("mean", "std", "min", "max")


@dataclass(frozen=True)
class ColumnStatistics:
    """float64 arrays that broadcast against the column, over `count` rows.

    They have a row's shape, except for images: one value a channel. `std` is the population's.
    `quantiles` has such an array for each level that was asked for, as in `quantiles[0.99]`.
    `relative` says that they were measured after `RelativeActions`.
    """

    count: int
    mean: Array
    std: Array
    min: Array
    max: Array
    quantiles: Mapping[float, Array] = field(default_factory=dict)
    relative: bool = False


class Statistics(dict[str, ColumnStatistics]):
    """By column. It is a dict that also has a form as JSON."""

    def to_json(self) -> JsonObject:
        """Plain lists and numbers. One that is not finite is spelt as text."""

        def listed(values: Array) -> Any:
            objects = np.asarray(values, float).astype(object)
            return np.where(np.isfinite(values), objects, np.asarray(values).astype(str)).tolist()

        return {
            name: {
                "count": each.count,
                **{key: listed(getattr(each, key)) for key in _FIGURES},
                "quantiles": {str(level): listed(v) for level, v in each.quantiles.items()},
                "relative": each.relative,
            }
            for name, each in self.items()
        }

    @classmethod
    def from_json(cls, described: Mapping[str, Any]) -> "Statistics":
        try:
            return cls(
                (
                    name,
                    ColumnStatistics(
                        int(each["count"]),
                        **{key: np.array(each[key], float) for key in _FIGURES},
                        quantiles={
                            float(k): np.array(v, float) for k, v in each["quantiles"].items()
                        },
                        relative=bool(each["relative"]),
                    ),
                )
                for name, each in described.items()
            )
        except (AttributeError, LookupError, TypeError, ValueError):
            raise UsageError("Statistics.from_json takes what to_json() returned.") from None


def checked_levels(quantiles: Iterable[float] | None) -> list[float]:
    listed = quantiles if isinstance(quantiles, Iterable) else [quantiles] * (quantiles is not None)
    return sorted({_args.number("each of quantiles", level, 1) for level in listed})


def statistics_of(
    view: IndexView, columns: Sequence[Column], quantiles: Iterable[float] | None = ()
) -> Statistics:
    levels = checked_levels(quantiles)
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
    with whole_machine() as resources:
        pool = resources.pool or SERIAL
        row_bytes = max(1, sum(column.row_bytes for column in needed.values()))
        step = max(1, _PIECE_BYTES // row_bytes)
        read_bytes = 2 * pool.threads * step * row_bytes
        for episode, start, arrays in view.stream(list(needed.values()), read_bytes, resources):
            row = start + np.arange(len(next(iter(arrays.values()), ())))
            ends, pieces = episode.index.ends(episode.position, row), []
            for column in chosen:
                real = column.meaning.is_real(*ends, arrays.get(HAS_OBSERVATION, True))
                for at in range(0, len(row), step):
                    rows, kept = arrays[column.name][at : at + step], real[at : at + step]
                    pieces.append((totals[column.name], rows if kept.all() else rows[kept]))
            # The pieces do not depend on the threads, and are merged in order, so no result does.
            measuring = pool if len(row) > step else SERIAL
            found = measuring.map(lambda piece: piece[0].measure(piece[1]), pieces)
            for (total, rows), moments in zip(pieces, found, strict=True):
                if not total.add(rows, moments):
                    spoiled.setdefault(total.column.name, episode.position)
    results = Statistics({name: total.result() for name, total in totals.items()})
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
    """The statistics of one column, to which rows are added a piece at a time."""

    def __init__(self, column: Column, levels: Sequence[float] = ()) -> None:
        self._axes = _pooled_axes(column)
        kept = [1 if axis in self._axes else n for axis, n in enumerate(column.shape, 1)]
        while kept and len(column.shape) - len(kept) + 1 in self._axes:
            kept.pop(0)
        self._rows, self._shape, self._size = 0, tuple(kept), math.prod(kept)
        self._moments: Moments | None = None
        self.column, self._levels = column, levels
        pixels = column.dtype == np.uint8 and len(self._axes) > 1
        self._ranks = Histogram(self._size) if pixels else Sketch()

    def peak_bytes(self, rows: int) -> int:
        """The most that the quantiles of this many rows take."""
        if not self._levels or not self._size or isinstance(self._ranks, Histogram):
            return 0
        values = rows * math.prod(self.column.shape) // self._size
        return Sketch.peak_bytes(values, self._size, self.column.dtype.itemsize)

    def measure(self, rows: Array) -> Moments | None:
        """The part of `add` that any thread may do beforehand."""
        return Moments.of(rows, self._axes, self._shape) if rows.size else None

    def add(self, rows: Array, measured: Moments | None = None) -> bool:
        """Return whether all values are finite."""
        if (new := measured or self.measure(rows)) is None:
            return True
        axes = self._axes
        self._moments = self._moments.merged(new) if self._moments else new
        self._rows += len(rows)
        if self._levels:
            pooled_last = np.moveaxis(rows, axes, range(-len(axes), 0))
            self._ranks.add(pooled_last.reshape(self._size, -1))
        return rows.dtype.kind != "f" or bool(
            np.isfinite(new.min).all() and np.isfinite(new.max).all()
        )

    def result(self) -> ColumnStatistics:
        """Without any row, the values are NaN."""
        shape, total = self._shape, self._moments
        if total is None:
            mean, std, low, high = (np.full(shape, np.nan) for _ in range(4))
            unknown = {level: np.full(shape, np.nan) for level in self._levels}
            return ColumnStatistics(0, mean, std, low, high, unknown)
        found = self._ranks.quantiles(self._levels) if self._levels else ()
        ends = {0.0: total.min, 1.0: total.max}
        quantiles = {
            level: np.where(np.isnan(total.min), np.nan, ends.get(level, values.reshape(shape)))
            for level, values in zip(self._levels, found, strict=True)
        }
        return ColumnStatistics(self._rows, total.mean, total.std, total.min, total.max, quantiles)
