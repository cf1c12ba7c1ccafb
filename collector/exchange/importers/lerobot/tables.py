"""Any rows of a data file, as columns. An import streams the file from its start instead."""

import contextlib
from bisect import bisect_left, bisect_right
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from collector._types import Array
from collector.errors import ConversionError
from collector.exchange.importers.lerobot.files import DataFile, index_file, open_parquet
from collector.exchange.importers.lerobot.memo import Memo
from collector.exchange.importers.lerobot.meta import Listed
from collector.exchange.importers.lerobot.steps import COUNTERS
from collector.formats.containers.arrow import UnevenError, arrays_of, open_arrow, to_numpy
from collector.formats.containers.lazy import Columns, Lazy, concatenate, whole
from collector.formats.containers.path import SourcePath
from collector.schema.columns import Column, size_of


class Table(NamedTuple):
    """Whole row groups. Light columns are in memory, and heavy ones are read when sliced."""

    columns: Columns
    #: The row of `columns` at which each of the episodes begins.
    firsts: list[int]
    nbytes: int


class Tables:
    """`like` has the features of one data file, which stands for all."""

    def __init__(self, file: SourcePath) -> None:
        with open_arrow(file) as arrays:
            self.like = {n: Column(n, c.dtype, c.shape[1:]) for n, c in arrays.columns.items()}
        self._heavy = {name for name, column in self.like.items() if column.heavy}
        self._unread = {*self._heavy, *arrays.unreadable, *COUNTERS}
        self._groups = Memo(2**27)

    def empty(self) -> Columns:
        return {name: np.zeros((1, *own.shape), own.dtype) for name, own in self.like.items()}

    def read(self, file: SourcePath, data: DataFile | None, episodes: list[Listed]) -> Table:
        """`episodes` are in the order of their rows."""
        with open_parquet(file, data and data.footer) as reader:
            data = data or index_file(file, reader)
            ranges = [data.rows_of(episode) for episode in episodes]
            low = bisect_right(data.groups, ranges[0][0]) - 1
            high = bisect_left(data.groups, ranges[-1][1])
            names = reader.schema_arrow.names
            light = [name for name in names if name not in self._unread]
            table = reader.read_row_groups(range(low, high), light, use_threads=False)
            arrays = _as_arrays(file, table)
        first, rows = data.groups[low], data.groups[high] - data.groups[low]
        columns: Columns = {}
        for name in dict.fromkeys([*self.like, *arrays]):
            like, values = self.like.get(name), arrays.get(name)
            if like is not None and values is not None and _all_null(values):
                columns[name] = np.ma.masked_array(np.zeros((rows, *like.shape), like.dtype), True)
            elif values is not None and name not in self._heavy:
                columns[name] = values
            elif like is not None and name in self._heavy and name.split("/")[0] in names:
                read = partial(self._heavy_rows, data, like, first)
                columns[name] = Lazy((rows, *like.shape), like.dtype, read)
        size = sum(map(size_of, arrays.values())) + 2**14
        return Table(columns, [start - first for start, _ in ranges], size)

    def _heavy_rows(self, data: DataFile, like: Column, first: int, start: int, stop: int) -> Array:
        start, stop, name = first + start, first + stop, like.name

        def read_group(group: int) -> Any:
            with open_parquet(data.file, data.footer) as reader:
                return reader.read_row_group(group, [name.split("/")[0]], use_threads=False)

        pieces = []
        for group in range(bisect_right(data.groups, start) - 1, bisect_left(data.groups, stop)):
            table = self._groups.get((data.file, name, group), partial(read_group, group))
            table = table[max(0, start - data.groups[group]) : stop - data.groups[group]]
            with data.file.reading(f"column {name!r}"):
                pieces.append(_as_arrays(data.file, table)[name])
            if (pieces[-1].dtype, pieces[-1].shape[1:]) != (like.dtype, like.shape):
                raise mismatch(data.file, like, pieces[-1])
        return concatenate(pieces)


def _as_arrays(file: SourcePath, table: Any) -> dict[str, Array]:
    """The values that `open_arrow` gives. Plain columns need none of its streaming."""
    arrays: dict[str, Array] = {}
    for number, (field, column) in enumerate(zip(table.schema, table.columns, strict=True)):
        if not column.null_count and not field.metadata:
            with contextlib.suppress(UnevenError):
                arrays[field.name] = to_numpy(column.combine_chunks())
                continue
        found = arrays_of(file, table.select([number])).columns
        arrays |= {name: whole(rows) for name, rows in found.items()}
    return arrays


def _all_null(values: Array) -> bool:
    return isinstance(values, np.ma.MaskedArray) and bool(values.mask.all())


def mismatch(file: SourcePath, column: Column, found: Array | None) -> ConversionError:
    own = "missing" if found is None else Column(column.name, found.dtype, found.shape[1:])
    return ConversionError(
        f"{file}: {column.name!r} is {own}, but the first data file has {column}. Correct the "
        "file, or leave the column out."
    )
