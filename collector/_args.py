"""Checks of the arguments that many functions share, and words for their messages."""

import inspect
import math
import numbers
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from collector._types import Array
from collector.errors import UsageError

MAX_THREADS = 1024
MAX_IMAGE_SIDE = 2**13
#: Environments that are objects of their own, and the members of a batched simulator.
MAX_ENVS, MAX_STREAMS = 2**16, 2**22
_NARROW_FLOATS = ("bfloat16", "float8", "float6", "float4")


def whole_number(name: str, value: Any, minimum: int = 1, maximum: float = math.inf) -> int:
    """Return the argument `name` as an int of at least `minimum`. 1e9 counts as whole."""
    try:
        exact = isinstance(value, float) and value.is_integer()
        number = int(value) if exact else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < minimum or isinstance(value, bool):
        raise UsageError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")
    if number > maximum:
        raise UsageError(f"{name} may be at most {maximum:,}, got {value!r}.")
    return number


def names(name: str, value: Iterable[str]) -> tuple[str, ...]:
    """Return the argument `name` as distinct names. A bare string is one name."""
    if isinstance(value, str):
        return (value,)
    listed = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(item, str) for item in listed):
        raise UsageError(f"{name} must be a list of names, got {value!r}.")
    return tuple(dict.fromkeys(listed))


def number(name: str, value: Any, maximum: float = math.inf) -> float:
    """Return the argument `name` as a float from 0 to `maximum`."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not 0 <= value <= maximum:
        limit = "of at least 0" if maximum == math.inf else f"from 0 to {maximum:g}"
        raise UsageError(f"{name} must be a number {limit}, got {value!r}.")
    return float(value)


def optional_whole_number(name: str, value: int | None, minimum: int) -> int | None:
    return None if value is None else whole_number(name, value, minimum)


def place(name: str, index: int, whole: str, count: int) -> tuple[int, int]:
    """Return the arguments `name` and `whole`, such as a rank and the size of its world."""
    index, count = whole_number(name, index, 0), whole_number(whole, count)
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


def to_numpy(value: Any) -> Array:
    """Return a NumPy, PyTorch or JAX array, on any device, or a list of them as a NumPy array.

    bfloat16 and the smaller floats become float32, which holds all their values. The result may
    share the value's memory. Raises what NumPy raises for a value that is no array.
    """
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if str(value.dtype).removeprefix("torch.").startswith(_NARROW_FLOATS):
            value = value.float()
    elif isinstance(value, list | tuple) and hasattr(first_item(value), "detach"):
        value = list(map(to_numpy, value))
    array = np.asarray(value)
    if array.dtype.isbuiltin == 2 and array.dtype.name.startswith(_NARROW_FLOATS):
        return array.astype(np.float32)
    return array


def first_item(value: Any) -> Any:
    """The first value inside nested lists and tuples."""
    for _ in range(64):  # A list may hold itself.
        if not isinstance(value, list | tuple) or not value:
            break
        value = value[0]
    return value


def as_numpy(name: str, value: Any) -> Array:
    """Return the argument `name` as `to_numpy` does."""
    try:
        return to_numpy(value)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"{name} must be an array in one of NumPy's dtypes, such as float32: {error}"
        ) from error


def flag(name: str, value: object) -> bool:
    """Return the argument `name` as a bool. The text "false" is refused, not taken as true."""
    if not isinstance(value, bool | np.bool_):
        raise UsageError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def height_width(name: str, value: object) -> tuple[int, int]:
    """Return the height and width that one number, or a pair of them, stands for."""
    pair = value if isinstance(value, list | tuple) else (value, value)
    if len(pair) != 2:
        raise UsageError(f"{name} must be one number or (height, width), got {value!r}.")
    height, width = (whole_number(name, side, 1, MAX_IMAGE_SIDE) for side in pair)
    return height, width


def has_parameter(function: Callable[..., Any], name: str) -> bool:
    """False too for a function whose signature Python cannot tell."""
    try:
        return name in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def same_but_for_ones(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether two shapes differ only in axes of length 1, so that reshaping moves no value."""
    return [n for n in shape if n != 1] == [n for n in other if n != 1]


def counted(number: int, noun: str) -> str:
    """A number and its noun, for messages: "1 shard", "2,000 shards"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"
