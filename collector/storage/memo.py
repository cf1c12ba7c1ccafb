"""Values that are costly to make, that many threads ask for, and that count within a cache."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from collector import _fork
from collector.storage.cache import DEFAULT_CACHE_BYTES, BlockCache, CacheShare, Sized

Value = TypeVar("Value", bound=Sized)


class Memo:
    """One thread makes a value while the others wait. It is kept in a share of a cache.

    All memos of one `kind` in one cache have that share between them.
    """

    def __init__(self, kind: str, fraction: float) -> None:
        self._kind, self._fraction = kind, fraction
        self._values: dict[Hashable, Any] = {}
        self.count_in(BlockCache(DEFAULT_CACHE_BYTES))
        self._after_fork()
        _fork.watch(self)

    def _after_fork(self) -> None:
        self._making: dict[Hashable, threading.Lock] = {}

    def __reduce__(self) -> tuple[type, tuple[str, float]]:
        return Memo, (self._kind, self._fraction)

    def count_in(self, cache: BlockCache) -> None:
        """Keep values in this cache from now on, in place of one that only this memo uses."""
        self.share: CacheShare = cache.share(self._kind, self._fraction)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def get(self, key: Hashable, make: Callable[[], Value]) -> Value:
        value: Value | None = self._values.get(key)
        if value is None:
            with self._making.setdefault(key, threading.Lock()):
                if (value := self._values.get(key)) is None:
                    self.share.keep(self._values, key, value := make())
                self._making.pop(key, None)
        return value
