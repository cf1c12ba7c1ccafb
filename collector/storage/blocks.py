"""The block reader: rows of one column of one file, the same for every format."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from collector.errors import CorruptShardError
from collector.schema.columns import Column
from collector.schema.manifest import BLOCK_FIELDS, Layout
from collector.storage import codecs, encodings
from collector.storage.cache import BlockCache, Slots
from collector.storage.folder import Folder

MAX_BLOCK_BYTES = 2**30
_FIELDS = len(BLOCK_FIELDS)
_OFFSET, _SIZE, _CRC, _ROWS, _DECODED, _SKIP = range(_FIELDS)
#: Blocks this close share a request, up to a size that bounds the memory of a long read.
_MAX_GAP = 2**16
_MAX_REQUEST = 2**24
#: Between columns the gap is smaller, or light ones would drag in the frames that lie among them.
_MAX_COLUMN_GAP = 2**14
_MAX_JOINT_REQUEST = 2**22

#: A block's number, the first row that is wanted of it, and the array that its rows go to.
Miss = tuple[int, int, np.ndarray]


def damaged(where: str, problem: str) -> CorruptShardError:
    """The error for a file whose bytes are wrong. Its `path` says which file."""
    error = CorruptShardError(
        f"{where} is damaged: {problem}. Restore it from a copy, or run `collector verify "
        f'--quarantine` on its folder to save what is intact; on_error="skip" reads past it.'
    )
    error.path = where
    return error


class ColumnReader(ABC):
    """Reads rows of one column. `starts` has the first row of each block, then the row count."""

    def __init__(self, column: Column, starts: Sequence[int]) -> None:
        self.column = column
        self.starts = starts
        self._slots: Slots = {}

    def read_into(self, start: int, stop: int, out: np.ndarray, cache: BlockCache | None) -> None:
        """Fill the contiguous array `out`, which holds objects for text, with these rows."""
        if missed := self._copy_kept(start, stop, out):
            self._fill(missed, cache)

    def _copy_kept(self, start: int, stop: int, out: np.ndarray) -> list[Miss]:
        starts, slots = self.starts, self._slots
        missed, index, low = [], bisect_right(starts, start) - 1, start
        while low < stop:
            base, high = starts[index], starts[index + 1]
            high = stop if stop < high else high
            if (block := slots.get(index)) is not None:
                out[low - start : high - start] = block[low - base : high - base]
            else:
                missed.append((index, low - base, out[low - start : high - start]))
            index, low = index + 1, high
        return missed

    @abstractmethod
    def _fill(self, missed: list[Miss], cache: BlockCache | None) -> None:
        """For each `(block, first row within it, target)`, fill the target."""


class ConstantReader(ColumnReader):
    """A column that is made up, not stored."""

    def __init__(self, column: Column, values: np.ndarray) -> None:
        super().__init__(column, [0, len(values)])
        self._values = values

    def _fill(self, missed: list[Miss], cache: BlockCache | None) -> None:
        for _, row, target in missed:
            target[...] = self._values[row : row + len(target)]


class BlockReader(ColumnReader):
    """A column of a version 1 shard. Building it checks the block table, and reads nothing."""

    def __init__(
        self, folder: Folder, name: str, size: int, rows: int, column: Column, layout: Layout
    ) -> None:
        self._folder, self._name, self._layout = folder, name, layout
        super().__init__(column, [0, *accumulate(layout.blocks[_ROWS::_FIELDS])])
        problem = self._table_problem(size, rows)
        if problem:
            raise self._damaged(problem)

    def _table_problem(self, file_size: int, rows: int) -> str | None:
        codec, encoding, blocks, width = self._layout
        if type(codec) is not str or codec not in codecs.MAX_RATIO:
            return f"has the unknown codec {codec!r}"
        if type(encoding) is not str or not encodings.suits(encoding, self.column):
            return f"has the unsuitable encoding {encoding!r}"
        if type(width) is not int or (width < 1 and encoding.startswith("utf")):
            return f"has the text width {width!r}"
        if len(blocks) % _FIELDS or self.starts[-1] != rows:
            return f"has blocks for {self.starts[-1]} rows, not {rows}"
        end, ratio = 0, codecs.MAX_RATIO[codec]
        for at in range(0, len(blocks), _FIELDS):
            offset, size, _, count, decoded, skip = blocks[at : at + _FIELDS]
            if offset < end or size < 1 or offset + size > file_size or count < 1 or skip < 0:
                return "has a block out of order or outside the file"
            needed = skip + encodings.least_bytes(encoding, self.column, width, count)
            if not needed <= decoded <= min(MAX_BLOCK_BYTES, size * ratio):
                return f"claims {max(needed, decoded)} bytes, more than its block can hold"
            end = offset + size
        return None

    def _fill(self, missed: list[Miss], cache: BlockCache | None) -> None:
        indices = [index for index, _, _ in missed]
        if self._folder.concurrency == 1 or indices[-1] - indices[0] < len(indices):
            return self._decode(missed, self._fetch(indices), cache)
        # Fetching a kept block again is cheaper than a second request for those beyond it.
        every, wanted = range(indices[0], indices[-1] + 1), set(indices)
        fetched = zip(every, self._fetch(every), strict=True)
        self._decode(missed, (data for index, data in fetched if index in wanted), cache)

    def _decode(
        self, missed: list[Miss], fetched: Iterable[memoryview], cache: BlockCache | None
    ) -> None:
        codec, encoding, blocks, width = self._layout
        column = self.column
        for (index, row, target), data in zip(missed, fetched, strict=True):
            _, _, crc, rows, decoded, skip = blocks[index * _FIELDS : (index + 1) * _FIELDS]
            keep = cache is not None and cache.wants(decoded, len(target) == rows)
            try:
                if codecs.crc32(data) != crc:
                    raise ValueError("its checksum is wrong")
                if encoding == "raw" and not keep:
                    flat = target.reshape(-1).view(np.uint8)
                    codecs.decode_into(codec, data, decoded, skip + row * column.row_bytes, flat)
                    continue
                plain = codecs.decode(codec, data, decoded)[skip:]
                block = encodings.to_rows(encoding, column, width, rows, plain)
            except codecs.DECODE_ERRORS as error:
                first = self.starts[index]
                raise self._damaged(f"has a bad block at row {first} ({error})") from error
            target[...] = block[row : row + len(target)]
            if keep and cache is not None and block.dtype != object:
                cache.keep(self._slots, index, block)

    def _fetch(self, indices: Sequence[int]) -> Iterator[memoryview]:
        """Yield the stored bytes of these blocks, fetching neighbours in one request."""
        blocks = self._layout.blocks
        spans = [(blocks[i * _FIELDS + _OFFSET], blocks[i * _FIELDS + _SIZE]) for i in indices]
        first = 0
        while first < len(spans):
            begin = spans[first][0]
            end, after = begin + spans[first][1], first + 1
            while after < len(spans) and spans[after][0] - end <= _MAX_GAP:
                if end - begin > _MAX_REQUEST:
                    break
                end, after = sum(spans[after]), after + 1
            data = memoryview(self._folder.read(self._name, begin, end - begin))
            for offset, size in spans[first:after]:
                yield data[offset - begin : offset - begin + size]
            first = after

    def stored_bytes(self) -> int:
        return sum(self._layout.blocks[_SIZE::_FIELDS])

    def _damaged(self, problem: str) -> CorruptShardError:
        return damaged(self._folder.where(self._name), f"column {self.column.name!r} {problem}")


def joint_reads(
    wanted: Iterable[tuple[ColumnReader, int, np.ndarray]], cache: BlockCache | None
) -> list[Callable[[], None]]:
    """Plan to fill each `(reader, first row, array)` of one file, with as few requests as pay.

    Neighbouring blocks share a request whatever their columns. Returns one task for each request;
    they may run in any order and at once.
    """
    tasks: list[Callable[[], None]] = []
    spans: list[tuple[int, int, BlockReader, Miss]] = []
    for reader, start, out in wanted:
        missed = reader._copy_kept(start, start + len(out), out) if len(out) else []
        if isinstance(reader, BlockReader):
            table = reader._layout.blocks
            for miss in missed:
                at = miss[0] * _FIELDS
                spans.append((table[at + _OFFSET], table[at + _SIZE], reader, miss))
        elif missed:
            tasks.append(partial(reader._fill, missed, cache))
    spans.sort(key=lambda span: span[0])
    first = end = 0
    for index, (offset, size, _, _) in enumerate(spans):
        if index and (offset - end > _MAX_COLUMN_GAP or end - spans[first][0] > _MAX_JOINT_REQUEST):
            tasks.append(partial(_read_spans, spans[first:index], end, cache))
            first = index
        end = max(end, offset + size)
    return [*tasks, partial(_read_spans, spans[first:], end, cache)] if spans else tasks


def _read_spans(
    spans: list[tuple[int, int, BlockReader, Miss]], end: int, cache: BlockCache | None
) -> None:
    begin, _, first, _ = spans[0]
    data = memoryview(first._folder.read(first._name, begin, end - begin))
    for offset, size, reader, miss in spans:
        reader._decode([miss], [data[offset - begin : offset - begin + size]], cache)
