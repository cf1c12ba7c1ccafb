"""The bounded cache of decoded blocks."""

import contextlib
import random
import threading
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any, Protocol

from collector import _fork
from collector._types import Array

#: The decoded blocks of one column that are in the cache, by number.
KeptBlocks = dict[int, Array]

DEFAULT_CACHE_BYTES = 2**30
#: Shares are worked out as though a smaller cache had this size.
SHARE_FLOOR = 2**26
#: A share holds so many values of any size while the cache has room, since threads read several.
_LEAST_KEPT = 4
_LEAST_SHARE = 1 / 16
_SHARE_WHEN_FULL = 1 / 32


class BlockCache:
    """Decides which decoded blocks stay. Their column's reader holds them: a hit needs no lock.

    Keeping a block costs a full decode and fresh memory. So where the data outgrows the cache,
    only a share of the misses is kept, which makes filling it nearly free and still lets it follow
    a sampler that moves on. The oldest block goes first.
    """

    def __init__(self, limit: int, *, sequential: bool = False) -> None:
        """A `sequential` cache serves one pass over the data: it keeps blocks read in part."""
        self.limit = limit
        self._sequential = sequential
        #: The decoded size of everything that may ask for a place.
        self.demand = 0
        self._used = 0
        self._reserved = 0
        self._reservations: dict[object, int] = {}
        self._shares: dict[str, CacheShare] = {}
        self._kept: deque[tuple[KeptBlocks, int]] = deque()
        self._random = random.Random(0).random
        self._lock = threading.Lock()
        _fork.watch(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()

    def wants(self, size: int, whole: bool) -> bool:
        """Whether to keep a block of this size that was just missed, and is read `whole` or not."""
        room = self.limit - self._reserved
        if size > room or self._sequential:
            return size <= room and not whole
        if self._used + size > room:
            return self._random() < _SHARE_WHEN_FULL
        return self.demand <= self.limit or self._random() < max(room / self.demand, _LEAST_SHARE)

    def keep(self, blocks: KeptBlocks, index: int, block: Array) -> None:
        with self._lock:
            if index not in blocks:
                blocks[index] = block
                self._kept.append((blocks, index))
                self._used += block.nbytes
                self._evict()

    def reserve(self, size: int, owner: object = None) -> None:
        """Set aside `size` bytes of the limit for decoded data that `owner` keeps elsewhere."""
        with self._lock:
            self._reservations[owner] = size
            self._reserved = sum(self._reservations.values())
            self._evict()

    def left_for(self, owner: object) -> int:
        """The limit, less what others have set aside."""
        return self.limit - self._reserved + self._reservations.get(owner, 0)

    def share(self, kind: str, fraction: float) -> "CacheShare":
        """The part of the limit in which values of one kind, other than blocks, are kept."""
        if kind not in self._shares:
            self._shares.setdefault(kind, CacheShare(self, fraction))
        return self._shares[kind]

    def clear(self) -> None:
        self.reserve(self.limit + 1)
        self.reserve(0)

    def _evict(self) -> None:
        while self._kept and self._used + self._reserved > self.limit:
            blocks, index = self._kept.popleft()
            self._used -= blocks.pop(index).nbytes


class Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


class CacheShare:
    """Keeps values in up to a fraction of a cache, whose blocks make way. The oldest goes first.

    The newest value always stays, because it is being read.
    """

    def __init__(self, cache: BlockCache, fraction: float) -> None:
        self._cache, self._floor = cache, int(fraction * SHARE_FLOOR)
        self.limit = max(int(fraction * cache.limit), self._floor)
        self._used = 0
        self._kept: deque[tuple[dict[Hashable, Any], Hashable, int]] = deque()
        self._after_fork()
        _fork.watch(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()

    def keep(self, values: dict[Hashable, Any], key: Hashable, value: Sized) -> None:
        with self._lock:
            values[key] = value
            if not (size := value.nbytes):
                return
            self._kept.append((values, key, size))
            self._used += size
            room = max(self._cache.left_for(self), self._floor)
            while len(self._kept) > 1 and (
                self._used > room or (self._used > self.limit and len(self._kept) > _LEAST_KEPT)
            ):
                holder, oldest, size = self._kept.popleft()
                holder.pop(oldest, None)
                self._used -= size
            self._cache.reserve(self._used, self)


@contextlib.contextmanager
def stream_cache() -> Iterator[BlockCache]:
    """A cache that keeps a pass from front to back from decoding a block twice."""
    cache = BlockCache(2**26 + 2**24, sequential=True)  # Holds the largest block of version 0.
    try:
        yield cache
    finally:
        cache.clear()
