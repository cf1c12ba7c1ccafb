"""Values that are costly to make, and that many threads ask for at once."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

from collector import _fork


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


Value = TypeVar("Value", bound=Sized)
_LEAST_KEPT = 4


class Memo:
    """One thread makes a value while others wait. The oldest go once `limit` bytes are held."""

    def __init__(self, limit: int) -> None:
        self._limit, self._used = limit, 0
        self._values: dict[Hashable, Any] = {}
        self._after_fork()
        _fork.watch(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._making: dict[Hashable, threading.Lock] = {}

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Memo, (self._limit,)

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        value: Value | None = self._values.get(key)
        if value is None:
            with self._making.setdefault(key, threading.Lock()):
                if (value := self._values.get(key)) is None:
                    self._keep(key, value := make())
        return value

    def _keep(self, key: Hashable, value: Sized) -> None:
        with self._lock:
            self._values[key] = value
            self._used += value.nbytes
            while self._used > self._limit and len(self._values) > _LEAST_KEPT:
                self._used -= self._values.pop(next(iter(self._values))).nbytes
