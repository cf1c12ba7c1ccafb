"""Joins Parquet files of one row group each into one file.

pyarrow compresses a file's pages on one thread. So row groups are written as files of their own,
side by side, and joined here: their pages are copied, and the offsets in their footers moved.
"""

import contextlib
import io
from collections.abc import Iterator, Mapping
from itertools import accumulate

from collector.formats.parquet.thrift import (
    BINARY,
    I64,
    LIST,
    STRUCT,
    Struct,
    encode_struct,
    read_struct,
)

MAGIC = b"PAR1"
# Field numbers of parquet.thrift, by struct.
_FILE_ROWS, _FILE_GROUPS, _FILE_METADATA = 3, 4, 5
_GROUP_CHUNKS, _GROUP_DECODED, _GROUP_OFFSET, _GROUP_SIZE, _GROUP_ORDINAL = 1, 2, 5, 6, 7
_CHUNK_OFFSET, _CHUNK_METADATA = 2, 3
_COLUMN_DECODED, _COLUMN_SIZE, _COLUMN_DATA_OFFSET, _COLUMN_DICTIONARY_OFFSET = 6, 7, 9, 11


class RowGroup:
    """The one row group of a file. The file's page index, if it has one, is left behind."""

    def __init__(self, file: memoryview) -> None:
        size = int.from_bytes(file[-8:-4], "little")
        self.footer, _ = read_struct(bytes(file[-8 - size : -8]), 0)
        (self._fields,) = self.footer.pop(_FILE_GROUPS)[1][1]
        self.rows: int = self.footer[_FILE_ROWS][1]
        #: For each column its metadata, the offset that this takes it to have, and its pages.
        self.chunks: list[tuple[Struct, int, memoryview]] = []
        offset = len(MAGIC)
        for chunk in self._fields[_GROUP_CHUNKS][1][1]:
            column = chunk[_CHUNK_METADATA][1]
            self.chunks.append((column, offset, file[offset : offset + column[_COLUMN_SIZE][1]]))
            offset += column[_COLUMN_SIZE][1]

    def offsets(self, first: int) -> list[int]:
        """Where each chunk begins, and the last ends, if they are written from `first` on."""
        return list(accumulate((len(pages) for _, _, pages in self.chunks), initial=first))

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
        self.file = io.BytesIO()
        self.file.write(MAGIC)
        self._footer: Struct = {}
        self._groups: list[bytearray] = []
        self._rows = 0

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If the block fails, take back the row groups that it appended."""
        size, count, rows = self.file.tell(), len(self._groups), self._rows
        try:
            yield
        except BaseException:
            self.file.truncate(self.file.seek(size))
            self._groups, self._rows = self._groups[:count], rows
            raise

    def append(self, group: RowGroup) -> list[int]:
        """Return the offset that each of its chunks has here."""
        offset = self.file.tell()
        self._groups.append(group.describe(offset))
        self.file.writelines(pages for _, _, pages in group.chunks)
        self._footer, self._rows = group.footer, self._rows + group.rows
        return group.offsets(offset)

    def finish(self, metadata: Mapping[str, bytes]) -> bytearray:
        """Write the footer, with this key-value metadata, and return it."""
        pairs = [{1: (BINARY, key.encode()), 2: (BINARY, value)} for key, value in metadata.items()]
        footer = encode_struct(
            {
                **self._footer,
                _FILE_ROWS: (I64, self._rows),
                _FILE_GROUPS: (LIST, (STRUCT, self._groups)),
                _FILE_METADATA: (LIST, (STRUCT, pairs)),
            }
        )
        self.file.writelines([footer, len(footer).to_bytes(4, "little"), MAGIC])
        return footer
