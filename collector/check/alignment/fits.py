"""What the statistical tests of alignment share: their result, and regression."""

from typing import NamedTuple

import numpy as np

from collector._types import Array

#: The outer shifts only keep their neighbours from winning by default.
SHIFTS = range(-3, 4)
#: The rows are cut into this many parts, and none may clearly favour another shift.
FOLDS = 5
MIXED = "different parts of the data favour different shifts"


class Finding(NamedTuple):
    """The shift that a test found, or else why it found none."""

    shift: int | None
    doubt: str
    scores: dict[int, float]


def scores_of(gains: Array) -> dict[int, float]:
    """Map the middle three of some logarithmic gains, one for each shift, to the range 0 to 1."""
    middle = len(gains) // 2
    return {s: round(float(1 - np.exp(-max(0, gains[middle + s]))), 3) for s in (-1, 0, 1)}


def residuals(features: Array, targets: Array) -> tuple[Array, float]:
    """Return what a linear fit leaves of `targets`, and the degrees of freedom that it used."""
    features = np.hstack([np.ones((len(features), 1)), features])
    variances, axes = np.linalg.eigh(features.T @ features)
    variances = np.maximum(variances, 0)
    damped = 1 / (variances + 1e-8 * len(features))
    weights = (axes * damped) @ (axes.T @ (features.T @ targets))
    return targets - features @ weights, float(variances @ damped)


def with_waves(values: Array, count: int) -> Array:
    """Add random Fourier features, with which a linear fit follows smooth curves."""
    rng, width = np.random.default_rng(0), values.shape[1]
    weights = rng.normal(size=(width, count)) * rng.uniform(0.3, 1.5, count) / np.sqrt(width)
    phases = (values @ weights + rng.uniform(0, 2 * np.pi, count)).astype(np.float32)
    return np.hstack([values, np.cos(phases)])


def unexplained(features: Array, targets: Array) -> Array:
    """Return the squared residuals of a linear fit, scaled up for the freedom that it used."""
    left, used = residuals(features, targets)
    squares: Array = left**2 / max(1 - used / len(left), 1e-3)
    return squares
