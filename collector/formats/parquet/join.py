"""Joins Parquet files of one row group each into one file.

pyarrow compresses a file's pages on one thread. So row groups are written as files of their own,
side by side, and joined here: their pages are copied, and the offsets in their footers moved.
"""

import contextlib
import io
from collections.abc import Iterator, Mapping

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
_GROUP_CHUNKS, _GROUP_OFFSET, _GROUP_ORDINAL = 1, 5, 7
_CHUNK_OFFSET, _CHUNK_METADATA = 2, 3
_COLUMN_SIZE, _COLUMN_DATA_OFFSET, _COLUMN_DICTIONARY_OFFSET = 7, 9, 11


class RowGroup:
    """The one row group of a file. The file's page index, if it has one, is left behind."""

    def __init__(self, file: memoryview) -> None:
        size = int.from_bytes(file[-8:-4], "little")
        self.footer, _ = read_struct(bytes(file[-8 - size : -8]), 0)
        (self._fields,) = self.footer.pop(_FILE_GROUPS)[1][1]
        self.rows: int = self.footer[_FILE_ROWS][1]
        self._columns: list[Struct] = [
            chunk[_CHUNK_METADATA][1] for chunk in self._fields[_GROUP_CHUNKS][1][1]
        ]
        size = sum(column[_COLUMN_SIZE][1] for column in self._columns)
        self.pages = file[len(MAGIC) : len(MAGIC) + size]

    def describe(self, offset: int) -> bytearray:
        """Its entry in the footer of a file that has `pages` at `offset`."""
        shift, chunks = offset - len(MAGIC), []
        for column in self._columns:
            moved = {
                number: (I64, column[number][1] + shift)
                for number in (_COLUMN_DATA_OFFSET, _COLUMN_DICTIONARY_OFFSET)
                if number in column
            }
            chunks.append({_CHUNK_OFFSET: (I64, 0), _CHUNK_METADATA: (STRUCT, column | moved)})
        fields = {**self._fields, _GROUP_CHUNKS: (LIST, (STRUCT, chunks))}
        fields.pop(_GROUP_ORDINAL, None)
        return encode_struct(fields | {_GROUP_OFFSET: (I64, offset)})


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

    def append(self, group: RowGroup) -> int:
        """Return the offset that its pages have here."""
        offset = self.file.tell()
        self._groups.append(group.describe(offset))
        self.file.write(group.pages)
        self._footer, self._rows = group.footer, self._rows + group.rows
        return offset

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
