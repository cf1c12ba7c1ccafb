"""Readers that give a stored column another dtype, size or width."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from collector._types import Array, Integers
from collector.schema.columns import Column, empty_rows
from collector.storage.cache import BlockCache
from collector.storage.column_reader import (
    Block,
    Coding,
    ColumnReader,
    StoredColumn,
    Task,
    VideoBlocks,
    Wanted,
    copy_wanted,
)


class ConvertedCoding(NamedTuple):
    """Decodes rows of `column` as `inner` does, and then applies `convert`."""

    inner: Coding
    column: Column
    convert: Callable[[Array], Array]

    def decode(self, where: str, block: Block, data: memoryview, wanted: Sequence[Wanted]) -> None:
        stored = _new_arrays(self.column, wanted)
        self.inner.decode(where, block, data, stored)
        _convert_into(wanted, stored, self.convert)


class ConvertingReader(ColumnReader):
    """Applies `convert`, which must pickle, to the rows of another reader. It caches the result."""

    def __init__(
        self, inner: ColumnReader, column: Column, convert: Callable[[Array], Array]
    ) -> None:
        super().__init__(column, inner.starts)
        self._inner, self._convert, self.planned = inner, convert, inner.planned
        if inner.stored is not None:
            self.stored, self.table = self._converted(inner.stored), inner.table

    def _converted(self, stored: StoredColumn) -> StoredColumn:
        coding = ConvertedCoding(stored.coding, self._inner.column, self._convert)
        return stored._replace(coding=coding)

    def openings(self, blocks: Integers) -> list[Task]:
        return self._inner.openings(blocks)

    def video_blocks(self, blocks: Integers, rows: Integers) -> list[VideoBlocks]:
        found = self._inner.video_blocks(blocks, rows)
        return [video._replace(stored=self._converted(video.stored)) for video in found]

    def fill(self, block: int, wanted: Sequence[Wanted], cache: BlockCache | None) -> None:
        if self.filled_whole(block, wanted, cache):
            return
        stored = _new_arrays(self._inner.column, wanted)
        if (kept := self._inner.kept.get(block)) is None:
            self._inner.fill(block, stored, None)
        else:
            copy_wanted(kept, stored)
        _convert_into(wanted, stored, self._convert)


def _new_arrays(column: Column, wanted: Sequence[Wanted]) -> list[Wanted]:
    return [(row, step, empty_rows(column, len(out))) for row, step, out in wanted]


def _convert_into(
    wanted: Sequence[Wanted], stored: Sequence[Wanted], convert: Callable[[Array], Array]
) -> None:
    for (_, _, values), (_, _, out) in zip(stored, wanted, strict=True):
        out[...] = convert(values)
