"""One episode of a dataset, as the viewer and the video writer read it."""

from collections.abc import Iterator, Sequence

import numpy as np

from collector._types import Arrays
from collector.dataset.dataset import Dataset
from collector.dataset.entries import Entry
from collector.dataset.reading import row_ranges, stream_cache
from collector.schema.columns import Column

_PIECE_BYTES = 2**23


class Episode:
    """It keeps the rows that it had when it was made, even if the stored episode grows."""

    def __init__(self, data: Dataset, entry: Entry) -> None:
        self._data, self._entry = data, entry
        self.part, self.rows = entry.part, entry.rows

    def column(self, name: str) -> Column:
        return self._data._columns([name])[0]

    def stores(self, column: Column) -> bool:
        """False for an optional column that only reads as filler here."""
        shards = {segment.shard for segment in self._entry.segments}
        return not column.optional or any(c.name == column.name for s in shards for c in s.columns)

    def read(self, column: Column, start: int, stop: int) -> np.ndarray:
        cache = self._data._catalog.cache
        return self._data._read(self._entry, [column], start, stop, cache)[column.name]

    def pieces(
        self, columns: Sequence[Column], start: int, stop: int
    ) -> Iterator[tuple[int, Arrays]]:
        """Yield rows in pieces of bounded size, each with the number of its first row."""
        with stream_cache() as recent:
            for low, high in row_ranges(start, stop, columns, _PIECE_BYTES):
                yield low, self._data._read(self._entry, columns, low, high, recent)
