"""Memory for batches, used again once the caller has dropped them."""

import contextlib
import weakref
from collections.abc import Hashable, Sequence
from itertools import accumulate

import numpy as np

from collector import _fork
from collector._types import Array
from collector.schema.columns import Column, empty_rows
from collector.storage.mapping import PageLock, SharedBuffer

_RECYCLED_BYTES = 2**18
_SPARE_BUFFERS = 4
_MOST_SIZES = 16


class BatchMemory:
    """Hands out arrays, and takes their memory back once the caller has dropped every view.

    Fresh memory would cost a page fault for every 4 KiB of every batch.
    """

    def __init__(self, page_lock: PageLock | None = None) -> None:
        self._page_lock = page_lock
        self._spare: dict[tuple[int, bool], list[Array]] = {}
        _fork.watch(self)

    def _after_fork(self) -> None:
        self._spare, self._page_lock = {}, None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return BatchMemory, ()

    def rows(self, column: Column, count: int, shared: bool = False) -> Array:
        """With `shared`, a large array of numbers lies in a `SharedBuffer` if one can be had."""
        size = count * column.row_bytes
        if size < _RECYCLED_BYTES or column.text:
            return empty_rows(column, count)
        return self._bytes(size, shared).view(column.dtype).reshape(count, *column.shape)

    def shared_rows(self, sizes: Sequence[tuple[Column, int]]) -> list[Array]:
        """Arrays of so many rows of these columns, in one buffer whose size is a power of two."""
        ends = list(accumulate(-(-column.row_bytes * count // 64) * 64 for column, count in sizes))
        memory = self._bytes(max(_RECYCLED_BYTES, 1 << (ends[-1] - 1).bit_length()), shared=True)
        return [
            memory[at : at + column.row_bytes * count]
            .view(column.dtype)
            .reshape(count, *column.shape)
            for at, (column, count) in zip([0, *ends], sizes, strict=False)
        ]

    def _bytes(self, size: int, shared: bool) -> Array:
        shared = shared or self._page_lock is not None
        if (spare := self._spare.get((size, shared))) is None:
            for oldest in list(self._spare)[:-_MOST_SIZES]:
                self._spare.pop(oldest, []).clear()
            spare = self._spare.setdefault((size, shared), [])
        if (memory := _shared_again(spare) if shared else _popped(spare)) is None:
            self._spare.get((size, not shared), []).clear()
            memory = self._new(size, shared)
        # Behind a memoryview, `base` is the array that every later view keeps alive.
        base = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(base, _give_back, spare, memory).atexit = False
        return base

    def _new(self, size: int, shared: bool) -> Array:
        if shared:
            with contextlib.suppress(OSError, MemoryError):
                return np.asarray(SharedBuffer(size, self._page_lock))
        return np.empty(size, np.uint8)


class JoinedMemory(BatchMemory):
    """For a batch whose parts are read in turn. Their arrays lie end to end, and join with no copy.

    Call `begin_part` before each read.
    """

    def __init__(self, memory: BatchMemory, windows: int) -> None:
        self._memory, self._windows = memory, windows
        self._first = self._stop = 0
        self._wholes: dict[Hashable, Array] = {}
        self._given: set[Hashable] = set()

    def begin_part(self, windows: int) -> None:
        self._first, self._stop, self._given = self._stop, self._stop + windows, set()

    def rows(self, column: Column, count: int, shared: bool = False) -> Array:
        each, odd = divmod(count, max(1, self._stop - self._first))
        key = column.name, column.dtype, column.shape, each
        is_small = each * self._windows * column.row_bytes < _RECYCLED_BYTES
        if odd or is_small or column.text or key in self._given:
            return self._memory.rows(column, count, shared)
        self._given.add(key)
        if (whole := self._wholes.get(key)) is None:
            whole = self._wholes[key] = self._memory.rows(column, each * self._windows, shared)
        if shared:
            _begin_filling(whole)
        return whole[each * self._first : each * self._stop]

    def shared_rows(self, sizes: Sequence[tuple[Column, int]]) -> list[Array]:
        return self._memory.shared_rows(sizes)

    def joined(self, arrays: Sequence[Array]) -> Array:
        """They are numbers of one dtype, and differ only in their length."""
        first, count = arrays[0], sum(map(len, arrays))
        if (size := sum(array.nbytes for array in arrays)) < _RECYCLED_BYTES:
            return np.concatenate(arrays)
        for whole in self._wholes.values():
            if (whole.dtype, whole.nbytes) == (first.dtype, size) and _lie_in_turn(arrays, whole):
                return whole.reshape(count, *first.shape[1:])
        out = self._memory.rows(Column("", first.dtype, first.shape[1:]), count)
        return np.concatenate(arrays, out=out)


def _lie_in_turn(arrays: Sequence[Array], whole: Array) -> bool:
    """Whether they lie end to end, from the first byte of `whole` on."""
    starts = accumulate((array.nbytes for array in arrays), initial=whole.ctypes.data)
    return all(
        array.flags.c_contiguous and array.ctypes.data == start
        for array, start in zip(arrays, starts, strict=False)
    )


def buffer_of(array: Array) -> SharedBuffer | None:
    """The shared memory that an array from `BatchMemory` lies in, if it does."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return owner if isinstance(owner, SharedBuffer) and owner.is_shared else None


def _popped(spare: list[Array]) -> Array | None:
    try:
        return spare.pop()
    except IndexError:
        return None


def _shared_again(spare: list[Array]) -> Array | None:
    """A buffer that was made private may be a forked child's batch, so it is not used again."""
    while (memory := _popped(spare)) is not None:
        if _begin_filling(memory):
            return memory
    return None


def _begin_filling(array: Array) -> bool:
    """Whether it lies in shared memory. If so, a fork now leaves that shared."""
    with _fork.LOCK:
        if (buffer := buffer_of(array)) is not None:
            buffer.is_being_filled = True
    return buffer is not None


def _give_back(spare: list[Array], memory: Array) -> None:
    if len(spare) < _SPARE_BUFFERS:
        spare.append(memory)
