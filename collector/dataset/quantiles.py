"""Quantiles of many features at once, in memory that grows with the logarithm of the rows."""

import math
from collections.abc import Sequence

import numpy as np

from collector._types import Array

#: The error in rank has a deviation of about 1 / (2 * _KEPT), a tenth of the promised 0.5%.
_KEPT = 1024


class Sketch:
    """Level h holds values that each stand for 2**h. A full level passes every second one up."""

    def __init__(self) -> None:
        self._levels: list[list[Array]] = []
        self._sizes: list[int] = []
        self._rng = np.random.default_rng(0)

    @staticmethod
    def peak_bytes(values: int, features: int, itemsize: int) -> int:
        levels = 2 + math.log2(max(1, values / _KEPT))
        return int(min(values, 2 * _KEPT * levels) * features * itemsize)

    def add(self, values: Array, level: int = 0) -> None:
        """Take `[features, n]` values."""
        if level == len(self._levels):
            self._levels.append([])
            self._sizes.append(0)
        self._levels[level].append(values)
        self._sizes[level] += values.shape[1]
        if self._sizes[level] >= 2 * _KEPT:
            held = np.concatenate(self._levels[level], axis=1)
            even = held.shape[1] // 2 * 2
            self._levels[level], self._sizes[level] = [held[:, even:].copy()], held.shape[1] - even
            ordered = np.sort(held[:, :even], axis=1)
            self.add(ordered[:, self._rng.integers(2) :: 2].copy(), level + 1)

    def quantiles(self, levels: Sequence[float]) -> Array:
        """Return `[levels, features]` values, each of which occurs in the data."""
        pieces = [piece for level in self._levels for piece in level]
        weights = np.repeat(2 ** np.arange(len(self._sizes)), self._sizes)
        ranks, found = np.multiply(levels, weights.sum()), []
        for values in np.concatenate(pieces, axis=1):
            order = values.argsort()
            found.append(values[order[weights[order].cumsum().searchsorted(ranks)]])
        return np.array(found, np.float64).T


class Histogram:
    """The same for uint8 values of few features, such as an image's channels. It is exact."""

    def __init__(self, features: int) -> None:
        self._counts = np.zeros((features, 256), np.int64)

    def add(self, values: Array) -> None:
        for counts, feature in zip(self._counts, values, strict=True):
            counts += np.bincount(feature, minlength=256)

    def quantiles(self, levels: Sequence[float]) -> Array:
        ends = self._counts.cumsum(axis=1)
        ranks = np.maximum(np.multiply(levels, ends[0, -1]), 1)
        return np.array([cumulative.searchsorted(ranks) for cumulative in ends], np.float64).T
