"""Parquet page headers, which pyarrow writes but does not expose.

They are structs in Thrift's compact protocol. Only what pyarrow puts into them is understood.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from collector.errors import CorruptShardError
from collector.storage.folder import Buffer

_TRUE, _FALSE, _I16, _I32, _I64, _BINARY, _STRUCT = 1, 2, 4, 5, 6, 8, 12
_DATA_PAGE, _PLAIN = 0, 0
_MAX_DEPTH = 4


class Page(NamedTuple):
    """`offset` and `size` are those of the compressed bytes after the header."""

    offset: int
    size: int
    decoded: int
    values: int


def data_pages(data: Buffer, start: int, stop: int) -> Iterator[Page]:
    """Yield the pages of the column chunk at `data[start:stop]`: plain version 1 data pages."""
    while start < stop:
        try:
            header, offset = _struct(data, start, 0)
            page = Page(offset, header[3], header[2], header[5][1])
            sound = (header[1], header[5][2]) == (_DATA_PAGE, _PLAIN)
            if not sound or min(page) < 0 or offset + page.size > min(stop, len(data)):
                raise ValueError("not a plain data page within its column")
        except (LookupError, TypeError, ValueError) as error:
            raise CorruptShardError(f"Bad Parquet page header at byte {start}: {error}") from error
        yield page
        start = offset + page.size


def _varint(data: Buffer, at: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        byte = data[at + count]
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("an integer does not end")


def _struct(data: Buffer, at: int, depth: int) -> tuple[dict[int, Any], int]:
    fields: dict[int, Any] = {}
    number = 0
    while byte := data[at]:
        kind, at = byte & 0x0F, at + 1
        if byte < 0x10:
            raise ValueError("a field has a long-form number")
        number += byte >> 4
        if kind in (_I16, _I32, _I64):
            value, at = _varint(data, at)
            fields[number] = (value >> 1) ^ -(value & 1)
        elif kind == _BINARY:
            length, at = _varint(data, at)
            at += length
        elif kind == _STRUCT and depth < _MAX_DEPTH:
            fields[number], at = _struct(data, at, depth + 1)
        elif kind not in (_TRUE, _FALSE):
            raise ValueError(f"a field has the type {kind}")
    return fields, at + 1
