"""Any rows of a data file, as columns. An import streams the file from its start instead."""

import contextlib
from bisect import bisect_left, bisect_right
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from collector._types import Array
from collector.errors import ConversionError
from collector.formats.containers.arrow import UnevenError, arrays_of, to_numpy
from collector.formats.containers.lazy import Columns, Lazy, concatenate, whole
from collector.formats.containers.path import SourcePath
from collector.schema.columns import Column, size_of
from collector.sources.lerobot.features import Features, field_of, nulls
from collector.sources.lerobot.files import DataFile, index_file, open_parquet
from collector.sources.lerobot.meta import Listed
from collector.sources.lerobot.steps import COUNTERS
from collector.storage.memo import Memo

#: The rows of each feature, or why they cannot be read.
_Arrays = dict[str, Array | ConversionError]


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
            arrays = _read_groups(file, reader, range(low, high), light)
        first, rows = data.groups[low], data.groups[high] - data.groups[low]
        columns: Columns = {}
        for name in dict.fromkeys([*self._features.like, *arrays]):
            like, field = self._features.like.get(name), field_of(name, fields)
            values = arrays.get(name, arrays.get(field))
            if name in unread:
                continue
            if isinstance(values, ConversionError):
                if like is not None:
                    columns[name] = Lazy((rows, *like.shape), like.dtype, partial(_raise, values))
            elif like is not None and values is not None and _all_null(values):
                columns[name] = nulls(like, rows)
            elif values is not None and name not in self._heavy:
                columns[name] = values
            elif like is not None and name in self._heavy and field in fields:
                read = partial(self._heavy_rows, data, like, field, first)
                columns[name] = Lazy((rows, *like.shape), like.dtype, read)
        size = (
            sum(size_of(values) for values in arrays.values() if isinstance(values, np.ndarray))
            + 2**14
        )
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
                values = _as_arrays(data.file, table)[name]
            if isinstance(values, ConversionError):
                raise values
            pieces.append(whole(nulls(like, len(values))) if _all_null(values) else values)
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


def _read_groups(file: SourcePath, reader: Any, groups: range, fields: list[str]) -> _Arrays:
    """In one call, unless that fails."""
    try:
        with file.reading(f"column {fields[0]!r}" if len(fields) == 1 else ""):
            return _as_arrays(file, reader.read_row_groups(groups, fields, use_threads=False))
    except ConversionError as error:
        if len(fields) == 1:
            return {fields[0]: error}
    each = (_read_groups(file, reader, groups, [field]) for field in fields)
    return {name: values for arrays in each for name, values in arrays.items()}


def _as_arrays(file: SourcePath, table: Any) -> _Arrays:
    """The values that `open_arrow` gives. Plain columns need none of its streaming."""
    arrays: _Arrays = {}
    for number, (field, column) in enumerate(zip(table.schema, table.columns, strict=True)):
        if not column.null_count and not field.metadata:
            with contextlib.suppress(UnevenError):
                arrays[field.name] = to_numpy(column.combine_chunks())
                continue
        for name, rows in arrays_of(file, table.select([number])).columns.items():
            try:
                arrays[name] = whole(rows)
            except ConversionError as error:
                arrays[name] = error
    return arrays


def _raise(error: ConversionError, start: int, stop: int) -> Array:
    raise ConversionError(*error.args) from error.__cause__


def _all_null(values: Array) -> bool:
    return isinstance(values, np.ma.MaskedArray) and bool(values.mask.all())
