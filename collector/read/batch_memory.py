"""Memory for batches, used again once the caller has dropped them."""

import weakref

import numpy as np

from collector._types import Array
from collector.schema.columns import Column, empty_rows

_RECYCLED_BYTES = 2**18
_SPARE_BUFFERS = 4


class BatchMemory:
    """Hands out arrays, and takes their memory back once the caller has dropped every view.

    Fresh memory would cost a page fault for every 4 KiB of every batch.
    """

    def __init__(self) -> None:
        self._spare: dict[int, list[Array]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BatchMemory, ()

    def rows(self, column: Column, count: int) -> Array:
        size = count * column.row_bytes
        if size < _RECYCLED_BYTES:
            return empty_rows(column, count)
        spare = self._spare.setdefault(size, [])
        try:
            memory = spare.pop()
        except IndexError:
            memory = np.empty(size, np.uint8)
        # Behind a memoryview, `base` is the array that every later view keeps alive.
        base = np.frombuffer(memory.data, column.dtype)
        weakref.finalize(base, _give_back, spare, memory).atexit = False
        return base.reshape(count, *column.shape)


def _give_back(spare: list[Array], memory: Array) -> None:
    if len(spare) < _SPARE_BUFFERS:
        spare.append(memory)
