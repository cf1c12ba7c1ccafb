"""The statistics of LeRobot's features, for each episode and for the whole dataset."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from collector._types import Array, JsonObject
from collector.dataset.moments import Moments
from collector.dataset.quantiles import Sketch
from collector.exchange.export.lerobot_tables import is_picture, stored_shape
from collector.schema.columns import Column

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_LEVELS = np.array(list(QUANTILES.values()))
_PER_VALUE = 1024  # A larger row gets one figure for all of its values.
_SAMPLED_VALUES = 256  # Of such a row, for its quantiles.

#: The count of rows, and either a `histogram` by channel or the fields of `Moments`.
Totals = JsonObject


def _shape(column: Column) -> tuple[int, ...]:
    """That of a figure. LeRobot refuses any other for a feature with "image" in its name."""
    if "image" in column.name:
        return (1, 1, 1)
    shape = stored_shape(column)
    return shape if math.prod(shape) <= _PER_VALUE else (1,)


def of_pictures(frames: Iterable[Array], rows: int) -> Totals:
    """`frames` may be a sample of the `rows`."""
    counts = sum(np.reshape(Image.fromarray(frame).histogram(), (3, 256)) for frame in frames)
    return {"count": rows, "histogram": counts * (rows / np.sum(counts) * 3)}


def moments(column: Column, values: Array) -> Totals:
    if is_picture(column):
        return of_pictures(
            [np.ascontiguousarray(values).reshape(-1, *column.shape[1:])], len(values)
        )
    shape = _shape(column)
    return {"count": len(values), **Moments.of(values.reshape(-1, *shape), (0,), shape)._asdict()}


def _moments_in(totals: Totals) -> Moments:
    return Moments(totals["size"], *(np.asarray(totals[name]) for name in Moments._fields[1:]))


def accumulate(totals: dict[str, Totals], more: Mapping[str, Totals]) -> None:
    """Add each feature's moments to its total, which may have been through JSON."""
    for name, new in more.items():
        if (old := totals.get(name)) is None:
            totals[name] = new
            continue
        count = old["count"] + new["count"]
        if "histogram" in new:
            totals[name] = {"count": count, "histogram": new["histogram"] + old["histogram"]}
        else:
            totals[name] = {"count": count, **_moments_in(old).merged(_moments_in(new))._asdict()}


class Quantiles:
    """Of the features that are not pictures. They are exact for rows that come all at once."""

    def __init__(self, features: Mapping[str, Column]) -> None:
        self.features = {k: c for k, c in features.items() if not (c.text or is_picture(c))}
        self._first: dict[str, Array] = {}
        self._sketches: dict[str, Sketch] = {}

    def add(self, key: str, rows: Array) -> None:
        figures, values = math.prod(_shape(self.features[key])), rows.reshape(len(rows), -1)
        if values.shape[1] > max(figures, _SAMPLED_VALUES):
            chosen = np.random.default_rng(0).integers(values.shape[1], size=_SAMPLED_VALUES)
            values = values[:, chosen]
        values = values.reshape(-1, figures).T
        if key not in self._sketches and self._first.setdefault(key, values) is values:
            return
        if key not in self._sketches:
            self._sketches.setdefault(key, Sketch()).add(self._first.pop(key))
        self._sketches[key].add(values)

    def of(self, key: str) -> Array:
        if key in self._sketches:
            found = self._sketches[key].quantiles(list(_LEVELS))
        else:
            ordered = np.sort(self._first[key])
            found = ordered[:, np.ceil(_LEVELS * ordered.shape[1]).astype(int) - 1].T
        return found.astype(np.float64).reshape(-1, *_shape(self.features[key]))


def as_json(found: Totals) -> Totals:
    return {key: np.asarray(value).tolist() for key, value in found.items()}


def statistics(found: Mapping[str, Totals], quantiles: Quantiles) -> dict[str, JsonObject]:
    """By feature, as LeRobot stores them. Pictures count from 0 to 1, by channel."""
    listed = {}
    for key, total in found.items():
        if "histogram" in total:
            figures: Sequence[Any] = _of_histogram(np.asarray(total["histogram"]))
        else:
            merged = _moments_in(total)
            figures = merged.min, merged.max, merged.mean, merged.std, *quantiles.of(key)
        named = dict(zip(("min", "max", "mean", "std", *QUANTILES), figures, strict=True))
        listed[key] = as_json({**named, "count": [total["count"]]})
    return listed


def _of_histogram(counts: Array) -> list[Array]:
    levels, shares = np.arange(256) / 255, counts / counts.sum(1, keepdims=True)
    mean = shares @ levels
    deviation = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
    low, high = np.where(counts, levels, 1).min(1), np.where(counts, levels, 0).max(1)
    quantiles = [levels[(shares.cumsum(1) >= level).argmax(1)] for level in _LEVELS]
    return [figure.reshape(3, 1, 1) for figure in (low, high, mean, deviation, *quantiles)]
