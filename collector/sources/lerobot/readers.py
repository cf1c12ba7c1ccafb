"""The readers of a LeRobot table's columns, for a dataset that is read in place."""

from collections.abc import Callable, Sequence

import numpy as np

from collector._types import Array, Integers
from collector.schema.columns import Column
from collector.sources.video_reader import may_fit
from collector.storage.cache import BlockCache
from collector.storage.column_reader import (
    ColumnReader,
    Wanted,
)


class RowsReader(ColumnReader):
    """A column whose rows come from `read_rows(rows)`."""

    def __init__(
        self, column: Column, starts: Sequence[int], read_rows: Callable[[Integers], Array]
    ) -> None:
        super().__init__(column, starts)
        self._read_rows = read_rows

    def fill(self, block: int, wanted: Sequence[Wanted], cache: BlockCache | None) -> None:
        if may_fit(cache) and not self.column.text and self.filled_whole(block, wanted, cache):
            return
        first = self.starts[block]
        for row, step, out in wanted:
            out[...] = self._read_rows(first + row + step * np.arange(len(out)))


class RepeatedText:
    """A text column, which stays in memory with each repeated value held once."""

    def __init__(self, read_rows: Callable[[Integers], Array], rows: int) -> None:
        self._read_rows, self._rows = read_rows, rows
        self._runs: tuple[Array, Array] | None = None

    def read(self, rows: Integers) -> Array:
        if self._runs is None:
            values = self._read_rows(np.arange(self._rows))
            differs = (values[1:] != values[:-1]).reshape(len(values) - 1, -1).any(1)
            firsts = np.flatnonzero(np.append(True, differs))
            self._runs = firsts, values[firsts].astype(object)
        firsts, texts = self._runs
        return np.asarray(texts[firsts.searchsorted(rows, "right") - 1])
