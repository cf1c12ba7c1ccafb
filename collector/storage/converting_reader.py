"""Readers that give a stored column another dtype, size or width."""

from collections.abc import Callable, Sequence

from collector._types import Array
from collector.schema.columns import Column, empty_rows
from collector.storage.cache import BlockCache
from collector.storage.column_reader import ColumnReader, Wanted, copy_wanted


class ConvertingReader(ColumnReader):
    """Applies `convert` to the wanted rows of another reader, and caches only the result."""

    def __init__(
        self, inner: ColumnReader, column: Column, convert: Callable[[Array], Array]
    ) -> None:
        super().__init__(column, inner.starts)
        self._inner, self._convert, self.file = inner, convert, inner.file

    def byte_range(self, block: int) -> tuple[int, int]:
        return self._inner.byte_range(block)

    def fill(
        self, block: int, data: memoryview, wanted: Sequence[Wanted], cache: BlockCache | None
    ) -> None:
        if self.filled_whole(block, data, wanted, cache):
            return
        inner = self._inner
        stored = [(row, step, empty_rows(inner.column, len(out))) for row, step, out in wanted]
        if (kept := inner.kept.get(block)) is None:
            inner.fill(block, data, stored, None)
        else:
            copy_wanted(kept, stored)
        for (_, _, values), (_, _, out) in zip(stored, wanted, strict=True):
            out[...] = self._convert(values)
