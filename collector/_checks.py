"""Checks of the arguments that many functions share, and words for their messages."""

import operator
import os
from collections.abc import Callable, Iterable
from typing import Any

from collector.errors import UsageError

#: The argument `progress`: called with the count so far, and the total where it is known.
Progress = Callable[[int, int | None], None]


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return the argument `name` as an int of at least `minimum`. 1e9 counts as whole."""
    try:
        exact = isinstance(value, float) and value.is_integer()
        number = int(value) if exact else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < minimum or isinstance(value, bool):
        raise UsageError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")
    return number


def names(name: str, value: Iterable[str]) -> tuple[str, ...]:
    """Return the argument `name` as distinct names. A bare string is one name."""
    if isinstance(value, str):
        return (value,)
    listed = list(value) if isinstance(value, Iterable) else [value]
    if not all(isinstance(item, str) for item in listed):
        raise UsageError(f"{name} must be a list of names, got {value!r}.")
    return tuple(dict.fromkeys(listed))


def usable_cores() -> int:
    """The number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def counted(number: int, noun: str) -> str:
    """A number and its noun, for messages: "1 shard", "2,000 shards"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"
