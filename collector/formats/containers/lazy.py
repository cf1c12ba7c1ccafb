"""Columns that are read only when sliced, so that aligning an episode moves no data."""

import bisect
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from collector._types import Array
from collector.formats.frames.packets import Packets, join_packets
from collector.schema.columns import TEXT, Column, concatenate_rows
from collector.schema.meaning import Meaning

BLOCK_BYTES = 4 << 20
_READ_AHEAD = ContextVar("read_ahead", default=True)


class LazyColumn(Protocol):
    """An array with time as its first axis. Slices have both bounds and no step."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: slice, /) -> Array: ...


Columns = dict[str, LazyColumn]
#: Rows `start` to `stop` as the source encodes them; None if they cannot be taken so.
ReadPackets = Callable[[int, int], Packets | None]


def packets_of(column: LazyColumn) -> ReadPackets | None:
    return column.packets if isinstance(column, Lazy) else None


def length(column: LazyColumn) -> int:
    return column.shape[0]


def row_bytes(column: LazyColumn) -> int:
    return max(1, math.prod(column.shape[1:]) * (column.dtype.itemsize or 256))


def block_rows(column: LazyColumn) -> int:
    """How many rows to read at a time: bounded in rows too, as a table has many columns."""
    return max(1, min(BLOCK_BYTES // row_bytes(column), 1 << 15))


def whole(column: LazyColumn) -> Array:
    return column[0 : length(column)]


def blocks(column: LazyColumn) -> Iterator[tuple[int, Array]]:
    """Yield each block of the column with its first row."""
    step = block_rows(column)
    for start in range(0, length(column), step):
        yield start, column[start : min(start + step, length(column))]


def concatenate(pieces: Sequence[Array]) -> Array:
    """Join arrays, keeping the masks with which tables mark their empty cells."""
    if len(pieces) == 1:
        return pieces[0]
    if any(isinstance(piece, np.ma.MaskedArray) for piece in pieces):
        values = concatenate_rows([np.ma.getdata(piece) for piece in pieces])
        mask = np.concatenate([np.ma.getmaskarray(piece) for piece in pieces])
        return np.ma.masked_array(values, mask)
    return concatenate_rows(pieces)


class Lazy:
    """A column whose rows come from `read(start, stop)`, and may be had as `packets` too."""

    #: What the column is, where its name does not say so. See `meant`.
    meaning: Meaning | None = None
    #: Gives bytes that stand for all rows in an id, where reading those would take long.
    fingerprint: Callable[[], bytes] | None = None

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: Any,
        read: Callable[[int, int], Array],
        packets: ReadPackets | None = None,
    ) -> None:
        self.shape, self._read, self.packets = tuple(shape), read, packets
        self.dtype = TEXT if np.dtype(dtype).kind == "U" else np.dtype(dtype)

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        if stop <= start:
            return np.zeros((0, *self.shape[1:]), self.dtype)
        return self._read(start, stop)


def view(column: LazyColumn, start: int, stop: int) -> LazyColumn:
    packets = packets_of(column)
    return Lazy(
        (stop - start, *column.shape[1:]),
        column.dtype,
        lambda a, b: column[start + a : start + b],
        None if packets is None else lambda a, b: packets(start + a, start + b),
    )


def views(columns: Columns, start: int, stop: int) -> Columns:
    return {name: view(column, start, stop) for name, column in columns.items()}


def zeros(like: LazyColumn, rows: int = 1) -> LazyColumn:
    shape = like.shape[1:]
    return Lazy((rows, *shape), like.dtype, lambda a, b: np.zeros((b - a, *shape), like.dtype))


def join(*pieces: LazyColumn) -> LazyColumn:
    """The pieces end to end, in a dtype that holds them all."""
    if len(pieces) == 1:
        return pieces[0]
    starts = [0, *itertools.accumulate(map(length, pieces))]
    dtype = np.result_type(*{piece.dtype for piece in pieces})

    sources = [read for read in map(packets_of, pieces) if read is not None]

    def ranges(start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        for i in range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop)):
            yield i, max(start - starts[i], 0), min(stop, starts[i + 1]) - starts[i]

    def read(start: int, stop: int) -> Array:
        found = concatenate([pieces[i][low:high] for i, low, high in ranges(start, stop)])
        return found if dtype.kind == "U" else found.astype(dtype, copy=False)

    def packets(start: int, stop: int) -> Packets | None:
        return join_packets([sources[i](a, b) for i, a, b in ranges(start, stop) if a < b])

    shape = (starts[-1], *pieces[0].shape[1:])
    return Lazy(shape, dtype, read, packets if len(sources) == len(pieces) else None)


def mapped(column: LazyColumn, function: Callable[[Array], Array], dtype: Any = None) -> LazyColumn:
    """The column with `function`, which keeps shapes, applied to whatever is read."""
    dtype = column.dtype if dtype is None else dtype
    return Lazy(column.shape, dtype, lambda a, b: function(column[a:b]))


def with_packets(column: LazyColumn, packets: ReadPackets | None) -> LazyColumn:
    """For a column that was made from another one without changing any value."""
    if packets is packets_of(column):
        return column
    return Lazy(column.shape, column.dtype, lambda a, b: column[a:b], packets)


def meant(column: LazyColumn, meaning: Meaning) -> LazyColumn:
    """The same rows, for an `Episode` that is to take this meaning over."""
    marked = Lazy(column.shape, column.dtype, lambda a, b: column[a:b], packets_of(column))
    marked.meaning = meaning
    return marked


def reshaped(column: LazyColumn, shape: Sequence[int]) -> LazyColumn:
    return Lazy(
        (length(column), *shape), column.dtype, lambda a, b: column[a:b].reshape(b - a, *shape)
    )


def as_column(values: LazyColumn, like: Column) -> LazyColumn:
    """Give rows the dtype and shape that Parquet drops: it holds a heavy row as bytes."""
    shape, dtype = like.shape, like.dtype
    if values.dtype == np.uint8 and values.shape[1:] == (like.row_bytes,):
        return Lazy(
            (length(values), *shape),
            dtype,
            lambda a, b: values[a:b].view(dtype).reshape(b - a, *shape),
        )
    if values.shape[1:] != shape and math.prod(values.shape[1:]) == math.prod(shape):
        return reshaped(values, shape)
    return values


def squeezed(column: LazyColumn) -> LazyColumn:
    """Shape (N, 1) as (N,); any other shape as it is."""
    return reshaped(column, ()) if column.shape[1:] == (1,) else column


@contextmanager
def without_read_ahead() -> Iterator[None]:
    """Columns that are made within this context read just the rows asked for, and keep none."""
    token = _READ_AHEAD.set(False)
    try:
        yield
    finally:
        _READ_AHEAD.reset(token)


def buffered(column: LazyColumn, step: int) -> LazyColumn:
    """Read whole blocks of `step` rows and keep the last, for runs of small forward slices."""
    if not _READ_AHEAD.get():
        return column
    first, kept = 0, np.zeros(0)

    def read(start: int, stop: int) -> Array:
        nonlocal first, kept
        pieces = []
        while start < stop:
            if not first <= start < first + len(kept):
                first, kept = start - start % step, np.zeros(0)
                kept = column[first : min(first + step, length(column))]
            # A copy, or a queued episode would keep its whole block alive.
            pieces.append(kept[start - first : stop - first].copy())
            start += len(pieces[-1])
        return concatenate(pieces)

    return Lazy(column.shape, column.dtype, read)


def streamed(
    shape: tuple[int, ...], dtype: Any, open_blocks: Callable[[], Iterator[Array]]
) -> LazyColumn:
    """A column that can only be decoded from its start. Going back starts it again."""
    source: Iterator[Array] | None = None
    kept: deque[Array] = deque()
    first = end = 0

    def read(start: int, stop: int) -> Array:
        nonlocal source, first, end
        if source is None or start < first:
            source, first, end = open_blocks(), 0, 0
            kept.clear()
        while True:
            while kept and first + len(kept[0]) <= start:
                first += len(kept.popleft())
            if end >= stop:
                break
            try:
                kept.append(next(source))
            except BaseException:
                source = None  # It has ended, so the next read starts again.
                raise
            end += len(kept[-1])
        pieces, at = [], first
        for block in kept:
            if at < stop:
                pieces.append(block[max(start - at, 0) : stop - at])
            at += len(block)
        return pieces[0].copy() if len(pieces) == 1 else concatenate(pieces)

    return Lazy(shape, dtype, read)


def true_rows(column: LazyColumn) -> Array:
    """The indices at which a column of flags is set."""
    found = [start + np.flatnonzero(block) for start, block in blocks(squeezed(column))]
    return np.concatenate(found) if found else np.zeros(0, np.int64)
