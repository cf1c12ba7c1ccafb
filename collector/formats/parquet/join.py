"""Joins Parquet files of one row group each into one file.

pyarrow compresses a file's pages on one thread. So row groups are written as files of their own,
side by side, and joined here: their pages follow each other, and the offsets in their footers move.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from collector.formats.parquet.thrift import (
    BINARY,
    I64,
    LIST,
    STRUCT,
    Struct,
    encode_struct,
    read_struct,
)
from collector.storage.folder import Buffer

MAGIC = b"PAR1"
# Field numbers of parquet.thrift, by struct.
_FILE_ROWS, _FILE_GROUPS, _FILE_METADATA = 3, 4, 5
_GROUP_CHUNKS, _GROUP_DECODED, _GROUP_OFFSET, _GROUP_SIZE, _GROUP_ORDINAL = 1, 2, 5, 6, 7
_CHUNK_OFFSET, _CHUNK_METADATA = 2, 3
_COLUMN_DECODED, _COLUMN_SIZE, _COLUMN_DATA_OFFSET, _COLUMN_DICTIONARY_OFFSET = 6, 7, 9, 11


class ColumnChunk(NamedTuple):
    metadata: Struct
    #: Where `metadata` takes the chunk to begin.
    offset: int
    pieces: Sequence[Buffer]


class RowGroup:
    """The one row group of a file. The file's page index, if it has one, is left behind."""

    def __init__(self, file: memoryview) -> None:
        size = int.from_bytes(file[-8:-4], "little")
        self.footer, _ = read_struct(bytes(file[-8 - size : -8]), 0)
        (self._fields,) = self.footer.pop(_FILE_GROUPS)[1][1]
        self.rows: int = self.footer[_FILE_ROWS][1]
        self.chunks: list[ColumnChunk] = []
        offset = len(MAGIC)
        for chunk in self._fields[_GROUP_CHUNKS][1][1]:
            column = chunk[_CHUNK_METADATA][1]
            pages = file[offset : offset + column[_COLUMN_SIZE][1]]
            self.chunks.append(ColumnChunk(column, offset, [pages]))
            offset += len(pages)

    def offsets(self, first: int) -> list[int]:
        """Where each chunk begins, and the last ends, if they are written from `first` on."""
        sizes = (chunk.metadata[_COLUMN_SIZE][1] for chunk in self.chunks)
        return list(accumulate(sizes, initial=first))

    def describe(self, first: int) -> bytearray:
        """Its entry in the footer of a file that has its chunks from `first` on."""
        chunks, offsets = [], self.offsets(first)
        for (column, before, _), offset in zip(self.chunks, offsets, strict=False):
            moved = {
                number: (I64, column[number][1] + offset - before)
                for number in (_COLUMN_DATA_OFFSET, _COLUMN_DICTIONARY_OFFSET)
                if number in column
            }
            chunks.append({_CHUNK_OFFSET: (I64, 0), _CHUNK_METADATA: (STRUCT, column | moved)})
        fields = {
            **self._fields,
            _GROUP_CHUNKS: (LIST, (STRUCT, chunks)),
            _GROUP_DECODED: (I64, sum(column[_COLUMN_DECODED][1] for column, _, _ in self.chunks)),
            _GROUP_OFFSET: (I64, first),
            _GROUP_SIZE: (I64, offsets[-1] - first),
        }
        fields.pop(_GROUP_ORDINAL, None)
        return encode_struct(fields)


class JoinedFile:
    """Takes row groups that have one schema."""

    def __init__(self) -> None:
        self.pieces: list[Buffer] = [MAGIC]
        self.size = len(MAGIC)
        self._footer: Struct = {}
        self._groups: list[bytearray] = []
        self._rows = 0

    def append(self, group: RowGroup) -> list[int]:
        """Return the offset that each of its chunks has here."""
        offsets = group.offsets(self.size)
        self._groups.append(group.describe(self.size))
        self.pieces += [piece for chunk in group.chunks for piece in chunk.pieces]
        self._footer, self._rows, self.size = group.footer, self._rows + group.rows, offsets[-1]
        return offsets

    def ending(self, metadata: Mapping[str, bytes]) -> bytes:
        """What follows the pieces: the footer, with this key-value metadata."""
        pairs = [{1: (BINARY, key.encode()), 2: (BINARY, value)} for key, value in metadata.items()]
        footer = encode_struct(
            {
                **self._footer,
                _FILE_ROWS: (I64, self._rows),
                _FILE_GROUPS: (LIST, (STRUCT, self._groups)),
                _FILE_METADATA: (LIST, (STRUCT, pairs)),
            }
        )
        return b"".join([footer, len(footer).to_bytes(4, "little"), MAGIC])
