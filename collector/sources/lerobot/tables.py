"""Any rows of a data file, as columns. It keeps the row groups of heavy ones."""

from bisect import bisect_left, bisect_right
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from collector._types import Array
from collector.errors import ConversionError
from collector.formats.containers.arrow import arrays_of
from collector.formats.containers.lazy import Columns, Lazy, concatenate, whole
from collector.formats.containers.path import SourcePath
from collector.schema.columns import Column, size_of
from collector.sources.lerobot.features import Features, field_of, unreadable
from collector.sources.lerobot.files import DataFile, index_file, open_parquet
from collector.sources.lerobot.meta import Listed
from collector.sources.lerobot.steps import COUNTERS
from collector.storage.memo import Memo


class Table(NamedTuple):
    """Whole row groups. Light columns are in memory, and heavy ones are read when sliced."""

    columns: Columns
    #: The row of `columns` at which each of the episodes begins.
    firsts: list[int]
    nbytes: int


class Tables:
    """A feature that cannot be read raises only when it is sliced."""

    def __init__(self, features: Features) -> None:
        self._features = features
        self._heavy = {name for name, column in features.like.items() if column.heavy}
        self.row_groups = Memo("row groups", 1 / 8)

    def empty(self) -> Columns:
        return {
            n: np.zeros((1, *like.shape), like.dtype) for n, like in self._features.kept.items()
        }

    def read(
        self, file: SourcePath, data: DataFile | None, episodes: list[Listed], every: bool = False
    ) -> Table:
        """`episodes` are in the order of their rows. `every` adds the features left out."""
        unread = {*COUNTERS, *self._features.unreadable}
        unread |= set() if every else self._features.left_out
        with open_parquet(file, data and data.footer) as reader:
            data = data or index_file(file, reader)
            ranges = [data.rows_of(episode) for episode in episodes]
            low = bisect_right(data.groups, ranges[0][0]) - 1
            high = bisect_left(data.groups, ranges[-1][1])
            fields = reader.schema_arrow.names
            light = [name for name in fields if name not in unread and name not in self._heavy]
            arrays = self._features.read(file, reader, light, range(low, high)).columns
        first, rows = data.groups[low], data.groups[high] - data.groups[low]
        columns: Columns = {}
        for name in dict.fromkeys([*self._features.like, *arrays]):
            like, field = self._features.like.get(name), field_of(name, fields)
            if name in unread:
                continue
            if like is not None and name in self._heavy and field in fields:
                read = partial(self._heavy_rows, data, like, field, first)
                columns[name] = Lazy((rows, *like.shape), like.dtype, read)
            elif name in arrays:
                try:
                    columns[name] = whole(arrays[name])
                except ConversionError as error:
                    columns |= {name: unreadable(like, rows, error)} if like else {}
        size = sum(size_of(c) for c in columns.values() if isinstance(c, np.ndarray)) + 2**14
        return Table(columns, [start - first for start, _ in ranges], size)

    def _heavy_rows(
        self, data: DataFile, like: Column, field: str, first: int, start: int, stop: int
    ) -> Array:
        start, stop, name = first + start, first + stop, like.name

        def read_group(group: int) -> Any:
            with open_parquet(data.file, data.footer) as reader:
                return reader.read_row_group(group, [field], use_threads=False)

        pieces = []
        for group in range(bisect_right(data.groups, start) - 1, bisect_left(data.groups, stop)):
            table = self.row_groups.get((data.file, name, group), partial(read_group, group))
            table = table[max(0, start - data.groups[group]) : stop - data.groups[group]]
            with data.file.reading(f"column {name!r}"):
                arrays = self._features.with_shaped_nulls(arrays_of(data.file, table))
                pieces.append(values := whole(arrays.columns[name]))
            if (pieces[-1].dtype, pieces[-1].shape[1:]) != (like.dtype, like.shape):
                raise self.mismatch(data.file, like, values)
        return concatenate(pieces)

    def mismatch(self, file: SourcePath, column: Column, found: Array | None) -> ConversionError:
        held = "missing" if found is None else Column(column.name, found.dtype, found.shape[1:])
        first = self._features.first
        return ConversionError(
            f"{file}: {column.name!r} is {held}, but {'its first row' if file == first else first} "
            f"has {column}. Correct the one that is wrong, or take only other columns (columns=)."
        )
