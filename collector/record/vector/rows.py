"""What the buffer of many streams holds: a log of new rows, and older rows with their episodes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from collector._types import Array, Arrays, Integers
from collector.schema.columns import (
    Column,
    empty_rows,
    filler,
    finished_rows,
    is_text,
    scatter_rows,
)

#: Pieces smaller than this are joined before they are copied into the store.
_SMALL_PIECE_BYTES = 2**15


class LogRows(NamedTuple):
    """Consecutive rows of the log, up to number `stop`. A column not in `values` is zeros.

    Row i belongs to stream `envs[i]`. Where `first` is true, it starts an episode.
    """

    stop: int
    envs: Array
    first: Array
    terminated: Array
    truncated: Array
    values: Arrays
    #: For each row, the seed of the episode that it starts.
    seeds: Sequence[int | None] | None = None
    #: The columns in which a row without `has_observation` repeats the row before it.
    repeat: Sequence[str] = ()
    #: Set for rows that belong between others: for each, its `time_key`.
    time_keys: Integers | None = None


def time_key(row: Any, side: int = 0) -> Any:
    """A number by which rows sort in time: that of the log's row, or of one on either side of it.

    The log's rows get the even numbers. That leaves an odd one for a row that is inserted just
    before one of them (`side` -1) or just after it (1), such as an episode's closing row.
    """
    return 2 * row + side


class Note(NamedTuple):
    """What was added afterwards to rows of the log, and to their episodes.

    `rows` has their numbers in the log. A negative number, `~stream`, stands for the newest row of
    that stream in the row store, and is used where the stream has no row in the log.
    """

    rows: Array
    values: Arrays
    metadata: dict[str, Any]


class Names(NamedTuple):
    """The ids and times that a loader has been told for the episodes that these rows begin."""

    rows: Integers
    ids: list[str]
    created: Integers


class Episodes:
    """Arrays with an entry for each episode in the buffer, in the order in which they began.

    They are views of four tables, one for each dtype, so that all are copied in four calls.
    """

    def __init__(self, numbers: Array, flags: Array, total_reward: Array, objects: Array) -> None:
        self._tables = numbers, flags, total_reward, objects
        #: How many rows it has so far, how many were handed over, and how many a loader has seen.
        self.rows, self.rows_sent, self.rows_shown = numbers[0], numbers[1], numbers[2]
        #: The address of its newest row, and that row's `time_key` among all rows ever logged.
        self.last_address, self.last_time_key = numbers[3], numbers[4]
        #: `created` is 0 until the episode gets its id.
        self.stream, self.created, self.revision = numbers[5], numbers[6], numbers[7]
        #: In a forked or pickled copy, the rows that the episode had then.
        self.inherited_rows = numbers[8]
        self.terminated, self.truncated = flags[0], flags[1]
        #: Whether its last batch was handed over, and whether a loader has seen its end.
        self.end_sent, self.end_shown = flags[2], flags[3]
        #: As in `Stored`: the rewards that were handed over, and whether the next row is a repeat.
        self.total_reward, self.repeats_row = total_reward, flags[4]
        #: Whether the user has ended it, so that it is kept although it is cut short.
        self.is_wanted = flags[5]
        #: Each is None where there is none.
        self.id, self.seed, self.tags = objects[0], objects[1], objects[2]

    @property
    def is_stored(self) -> Array:
        """Whether any part of it was handed over."""
        return np.asarray((self.rows_sent > 0) | (self.revision > 0))

    @classmethod
    def blank(cls, count: int) -> "Episodes":
        numbers, flags = np.zeros((9, count), np.int64), np.zeros((6, count), bool)
        return cls(numbers, flags, np.zeros(count), np.empty((3, count), object))

    def __len__(self) -> int:
        return len(self.total_reward)

    def __reduce__(self) -> tuple[Any, ...]:
        return Episodes, self._tables

    def extended(self, count: int) -> "Episodes":
        """A copy with `count` blank entries at its end."""
        if not count:
            return Episodes(*[table.copy() for table in self._tables])
        pairs = zip(self._tables, self.blank(count)._tables, strict=True)
        return Episodes(*[np.concatenate(pair, -1) for pair in pairs])

    def select(self, chosen: Integers) -> "Episodes":
        return Episodes(*[table.take(chosen, -1) for table in self._tables])


class Log(NamedTuple):
    """The state of the buffer: the rows and notes since the last cut, and what that cut left.

    Its arrays never change. It changes by appending to a list or by being replaced as a whole, and
    Ctrl-C can stop neither halfway.
    """

    rows: list[LogRows]
    notes: list[Note]
    names: list[Names]
    episodes: Episodes
    #: Positions in `episodes`, or -1: of each stream's newest, and of the one at each address.
    newest: Integers
    episode_at: Integers
    #: How many rows were logged before those in `rows`.
    earlier_rows: int

    @classmethod
    def empty(cls, streams: int) -> "Log":
        return cls([], [], [], Episodes.blank(0), np.full(streams, -1), np.full(0, -1), 0)

    @property
    def size(self) -> int:
        return self.rows[-1].stop if self.rows else 0


class RowStore:
    """An array for each column. A row is copied in once, stays at its address, and is copied out.

    The log says which addresses are in use, so writing to the others changes nothing.
    """

    def __init__(self) -> None:
        self.arrays: Arrays = {}
        #: For each address, the number of its row within the episode.
        self.step = np.empty(0, np.int64)
        self._used = 0

    def __getstate__(self) -> dict[str, Any]:
        arrays = {name: array[: self._used] for name, array in self.arrays.items()}
        return {"arrays": arrays, "step": self.step[: self._used], "_used": self._used}

    def prepare(self, columns: Sequence[Column], used: int, needed: int, likely: int) -> None:
        """Keep `used` addresses, and make room for `needed`, or for the `likely` number in the end.

        Spare room takes no memory until it is written.
        """
        if needed > (room := len(self.step)):
            room = max(2 * needed, min(32 * needed, likely))
            step = np.empty(room, np.int64)
            step[:used] = self.step[:used]
            self.step = step
        for column in columns:
            old = self.arrays.get(column.name)
            if old is None or len(old) < room or not (column.text or old.dtype == column.dtype):
                new = empty_rows(column, room)
                new[:used] = filler(column, 1) if old is None else old[:used]
                self.arrays[column.name] = new
        self._used = max(used, needed)

    def write(self, column: Column, pieces: Sequence[LogRows], addresses: Integers) -> None:
        name, array = column.name, self.arrays[column.name]
        batches: list[Any] = [piece.values.get(name) for piece in pieces]
        if (
            len(batches) > 1
            and len(addresses) * column.row_bytes < len(batches) * _SMALL_PIECE_BYTES
        ):
            if missing := [number for number, batch in enumerate(batches) if batch is None]:
                counts = [len(pieces[number].envs) for number in missing]
                blanks = {count: filler(column, count) for count in set(counts)}
                for number, count in zip(missing, counts, strict=True):
                    batches[number] = blanks[count]
            # A reset's values may have another dtype; the track has checked that they fit.
            joined = np.concatenate(batches, dtype=array.dtype, casting="unsafe")
            return scatter_rows(array, addresses, joined)
        for piece, batch in zip(pieces, batches, strict=True):
            targets = addresses[piece.stop - len(piece.envs) : piece.stop]
            scatter_rows(array, targets, filler(column, 1) if batch is None else batch)

    def read(self, columns: Sequence[Column], addresses: Integers) -> Arrays:
        arrays = {}
        for column in columns:
            rows = self.arrays[column.name].take(addresses, 0)
            if rows.dtype != column.dtype:
                rows = finished_rows(column, rows) if column.text else rows.astype(column.dtype)
            arrays[column.name] = rows
        return arrays


def scatter(column: Array, rows: Any, values: Array) -> Array:
    """Assign to rows of `column`, or of a wider copy if it cannot hold the values."""
    if column.dtype != values.dtype:
        text = is_text(column)
        column = column.astype(object if text else np.result_type(column, values), copy=False)
    column[rows] = values
    return column


def blank_like(rows: Array, count: int) -> Array:
    shape = (count, *rows.shape[1:])
    return np.full(shape, "", object) if is_text(rows) else np.zeros(shape, rows.dtype)
