"""The bounded cache of decoded blocks."""

import contextlib
import random
import threading
from collections import deque
from collections.abc import Iterator

from collector import _fork
from collector._types import Array

#: The decoded blocks of one column that are in the cache, by number.
KeptBlocks = dict[int, Array]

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

    def clear(self) -> None:
        self.reserve(self.limit + 1)
        self.reserve(0)

    def _evict(self) -> None:
        while self._kept and self._used + self._reserved > self.limit:
            blocks, index = self._kept.popleft()
            self._used -= blocks.pop(index).nbytes


@contextlib.contextmanager
def stream_cache() -> Iterator[BlockCache]:
    """A cache that keeps a pass from front to back from decoding a block twice."""
    cache = BlockCache(2**26 + 2**24, sequential=True)  # Holds the largest block of version 0.
    try:
        yield cache
    finally:
        cache.clear()
