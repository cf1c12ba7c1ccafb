"""The numbers behind a plot, thinned out so that an episode of any length fits a screen."""

from typing import Any

import numpy as np

from collector._types import Array, JsonObject
from collector.dataset.index_view import StoredEpisode
from collector.schema.columns import Column
from collector.schema.values import spell
from collector.view.text import shortened

#: How many components of a column one plot shows, unless all of them are at most `MAX_LINES`.
LINES = 12
MAX_LINES = 16
MAX_POINTS = 1500
_MAX_TEXT = 2000


def series(
    episode: StoredEpisode, column: Column, start: int, stop: int, components: slice
) -> JsonObject:
    """Return the least and greatest finite value in each `stride` rows, by component.

    So no spike is lost. `broken` lists the points that cover a NaN or an infinity; one that covers
    nothing else is NaN itself.
    """
    stride = -(-(stop - start) // MAX_POINTS)
    points = -(-(stop - start) // stride)
    lines = len(range(int(np.prod(column.shape)))[components])
    low, high = np.full((2, points, lines), np.nan)
    broken = np.zeros(points, bool)
    for row, arrays in episode.pieces([column], start, stop):
        chosen = _components(arrays[column.name], components).astype(np.float64)
        bad = ~np.isfinite(chosen)
        chosen[bad] = np.nan
        offset = row - start
        cuts = np.maximum(np.arange(-(offset % stride), len(chosen), stride), 0)
        span = slice(offset // stride, offset // stride + len(cuts))
        low[span] = np.fmin(low[span], np.fmin.reduceat(chosen, cuts))
        high[span] = np.fmax(high[span], np.fmax.reduceat(chosen, cuts))
        broken[span] |= np.logical_or.reduceat(bad.any(1), cuts)
    return {
        "start": start,
        "stop": stop,
        "stride": stride,
        "low": low.T.tolist(),
        "high": high.T.tolist() if stride > 1 else None,
        "broken": np.flatnonzero(broken).tolist(),
    }


def values(
    episode: StoredEpisode, column: Column, start: int, stop: int, components: slice
) -> list[list[Any]]:
    """Return the components of each row exactly, as strict JSON. Long text is cut."""
    rows: list[list[Any]] = []
    for _, arrays in episode.pieces([column], start, stop):
        rows += _components(arrays[column.name], components).tolist()
    if column.text:
        return [[shortened(text, _MAX_TEXT) for text in row] for row in rows]
    return rows if column.dtype == bool else [[spell(value) for value in row] for row in rows]


def _components(rows: Array, components: slice) -> Array:
    return rows.reshape(len(rows), -1)[:, components]
