"""The mean, spread and range of some values, and how those of two sets of values are merged."""

from typing import NamedTuple

import numpy as np

from collector._types import Array


class Moments(NamedTuple):
    """float64 arrays of one shape, each of whose elements is about `size` values."""

    size: int
    mean: Array
    #: The sum of the squared distances from the mean.
    squares: Array
    min: Array
    max: Array

    @classmethod
    def of(cls, rows: Array, axes: tuple[int, ...], shape: tuple[int, ...]) -> "Moments":
        """Reduce over `axes`, which begin with 0, and give the results this shape."""
        # Reducing over time first keeps numpy's inner loops long.
        low, high = rows.min(0, keepdims=True).min(axes), rows.max(0, keepdims=True).max(axes)
        values, size = rows.astype(np.float64), rows.size // low.size
        with np.errstate(invalid="ignore", over="ignore"):
            mean = values.sum(0, keepdims=True).sum(axes, keepdims=True) / size
            values -= np.broadcast_to(mean, (1, *rows.shape[1:])).copy()
            squares = np.square(values, out=values).sum(0, keepdims=True).sum(axes)
        figures = mean, squares, low, high
        return cls(size, *(np.asarray(figure, np.float64).reshape(shape) for figure in figures))

    @property
    def std(self) -> Array:
        """The population's."""
        return np.asarray(np.sqrt(self.squares / self.size))

    def merged(self, other: "Moments") -> "Moments":
        """By Chan's formula, which stays exact far from zero."""
        size = self.size + other.size
        with np.errstate(invalid="ignore", over="ignore"):
            gap = other.mean - self.mean
            mean = self.mean + gap * (other.size / size)
            squares = self.squares + (other.squares + gap**2 * (self.size * other.size / size))
        low, high = np.minimum(self.min, other.min), np.maximum(self.max, other.max)
        return Moments(size, *map(np.asarray, (mean, squares, low, high)))
