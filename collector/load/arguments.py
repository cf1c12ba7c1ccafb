"""Checks of the arguments that loaders and samplers share."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from collector import _checks
from collector.errors import UsageError
from collector.load.windows import Pad


def number(name: str, value: Any, maximum: float = math.inf) -> float:
    """Return the argument `name` as a float from 0 to `maximum`."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not 0 <= value <= maximum:
        limit = "of at least 0" if maximum == math.inf else f"from 0 to {maximum:g}"
        raise UsageError(f"{name} must be a number {limit}, got {value!r}.")
    return float(value)


def optional(name: str, value: int | None, minimum: int) -> int | None:
    return None if value is None else _checks.whole_number(name, value, minimum)


def place(name: str, index: int, whole: str, count: int) -> tuple[int, int]:
    """Return the arguments `name` and `whole`, such as a rank and the size of its world."""
    index, count = _checks.whole_number(name, index, 0), _checks.whole_number(whole, count)
    if index >= count:
        raise UsageError(f"{name} must be below {whole}={count}, got {index}.")
    return index, count


def shares(name: str, value: Any) -> tuple[float, ...]:
    """Return the argument `name` as floats that are not negative, and not all zero."""
    listed = list(value) if isinstance(value, Iterable) and not isinstance(value, dict) else []
    if not all(isinstance(x, numbers.Real) and 0 <= float(x) < math.inf for x in listed):
        listed = []
    if not any(listed):
        raise UsageError(
            f"{name} must be a list of finite numbers, none negative and not all 0, got {value!r}."
        )
    return tuple(map(float, listed))


def padding(value: Any) -> Pad:
    if isinstance(value, bool) or (isinstance(value, str) and value in ("before", "after", "both")):
        return value  # type: ignore[return-value]
    raise UsageError(f'pad must be False, True, "before", "after" or "both", got {value!r}.')


def as_numpy(name: str, value: Any) -> np.ndarray:
    """Return a NumPy, PyTorch or JAX array, on any device, as a NumPy array."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    try:
        return np.asarray(value)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{name} must be an array in one of NumPy's dtypes, such as float32: {error}"
        ) from error
