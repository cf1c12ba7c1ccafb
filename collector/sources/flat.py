"""What the formats share that lay all episodes end to end in one file."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import numpy as np

from collector._types import Array
from collector.errors import ConversionError
from collector.formats.containers.arrays import NamedArrays, left_out
from collector.formats.containers.hdf5 import open_hdf5
from collector.formats.containers.lazy import LazyColumn, length, true_rows, view, views
from collector.formats.containers.npz import open_npz
from collector.formats.containers.path import SourcePath
from collector.schema.records import CUT_SHORT, TERMINATED, TRUNCATED, UNKNOWN, Ending
from collector.sources.align import SHIFTS, Steps, align
from collector.sources.source import Episode, EpisodeAt, OneFileSource

ENDINGS: tuple[Ending, ...] = (CUT_SHORT, TERMINATED, TRUNCATED, (True, True), UNKNOWN)
ENDS_CUT_SHORT, ENDS_TERMINATED, ENDS_TRUNCATED, ENDS_BOTH, ENDS_UNKNOWN = range(5)


def open_flat(file: SourcePath, *, cameras: bool = False) -> AbstractContextManager[NamedArrays]:
    return open_npz(file) if file.head(2) == b"PK" else open_hdf5(file, cameras=cameras)


def cut(steps: Steps, start: int, stop: int) -> Steps:
    """Rows `start` to `stop` of a whole file, whose `final` holds every next observation."""
    return Steps(
        views(steps.observations, start, stop),
        views(steps.actions, start, stop),
        None if steps.reward is None else view(steps.reward, start, stop),
        views(steps.infos, start, stop),
        views(steps.outcomes, start, stop),
        None if steps.final is None else views(steps.final, stop - 1, stop),
        views(steps.before, start, stop),
    )


class FlatSource(OneFileSource):
    """Episode i is rows `starts[i]` to `stops[i]`, and ends as `ENDINGS[endings[i]]`."""

    alignment = "from"
    starts = stops = endings = np.zeros(0, np.int64)

    def __init__(self, file: SourcePath, format: str) -> None:
        super().__init__(file, format, SHIFTS[self.alignment])
        self.file = file
        with self._open() as arrays:
            self.random_access = arrays.random_access
            self._scan(arrays)
            self.notes += arrays.notes() + left_out([*arrays.scalars], "not per step")
        self.count = len(self.stops)

    def _open(self) -> AbstractContextManager[NamedArrays]:
        return open_flat(self.file)

    @abstractmethod
    def _scan(self, arrays: NamedArrays) -> None:
        """Find the episodes. Scalars that are left in `arrays` are reported as not carried."""

    @abstractmethod
    def _steps(self, arrays: NamedArrays) -> Steps:
        """Sort the columns of the whole file."""

    def _cut(self, steps: Steps, position: int) -> Steps:
        return cut(steps, int(self.starts[position]), int(self.stops[position]))

    @contextmanager
    def opened(self) -> Iterator[EpisodeAt]:
        with self._open() as arrays:
            yield partial(self._episode, self._steps(arrays) if self.count else Steps({}, {}))

    def _episode(self, steps: Steps, position: int) -> Episode:
        label = f"{self.file}, rows {self.starts[position]} to {self.stops[position] - 1}"
        notes: list[str] = []
        columns = align(self._cut(steps, position), self.alignment, label, notes)
        return Episode(columns, position, label, ENDINGS[self.endings[position]], notes)

    def _split(self, last_rows: Array, endings: Array | int, rows: int) -> None:
        """End an episode at each of `last_rows`. What follows the last is cut short."""
        self.stops, self.endings = last_rows + 1, np.broadcast_to(endings, last_rows.shape)
        if rows > (self.stops[-1] if len(self.stops) else 0):
            self.stops = np.append(self.stops, rows)
            self.endings = np.append(self.endings, ENDS_CUT_SHORT)
        self.starts = np.concatenate([[0], self.stops[:-1]]).astype(np.int64)

    def _flags(self, arrays: NamedArrays, name: str, rows: int) -> Array:
        """Take a column of flags, and return the rows in which it is set."""
        column = self._per_row(arrays.pop(name, self.file), name, rows)
        if column.shape[1:] not in ((), (1,)) or column.dtype.kind == "U":
            raise ConversionError(
                f"{self.file}: {name!r} has shape {column.shape}, but should be one flag a row."
            )
        return true_rows(column)

    def _per_row(self, column: LazyColumn, name: str, rows: int) -> LazyColumn:
        if length(column) != rows:
            raise ConversionError(
                f"{self.file}: {name!r} has {length(column)} rows, but the {self.format} format "
                f"calls for {rows}. If the file has another layout, read it with --from table."
            )
        return column

    def _checked(self, steps: Steps, rows: int) -> Steps:
        """Raise unless every column has `rows` rows."""
        named = steps.observations | steps.actions
        named |= {f"next {name}": column for name, column in (steps.final or {}).items()}
        named |= {} if steps.reward is None else {"reward": steps.reward}
        for name, column in named.items():
            self._per_row(column, name, rows)
        return steps

    def _with_infos(self, steps: Steps, arrays: NamedArrays, rows: int) -> Steps:
        """Add what is left in `arrays` as infos, if it has a value for each row."""
        for name, column in list(arrays.columns.items()):
            if length(column) != rows or name.startswith("metadata/"):
                arrays.scalars[name] = None
                continue
            name = name.removeprefix("infos/").removeprefix("info/")
            with_action = name.startswith(("action", "log_prob", "logprob"))
            (steps.actions if with_action else steps.infos)[f"info/{name}"] = column
        return steps
