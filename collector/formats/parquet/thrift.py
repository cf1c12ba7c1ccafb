"""Parquet's page headers and footer, which pyarrow hides, in Thrift's compact protocol."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from collector.errors import CorruptShardError
from collector.storage.folder import Buffer

TRUE, FALSE, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, STRUCT = 1, 2, 3, 4, 5, 6, 7, 8, 9, 12
_WIDTHS = {TRUE: 1, FALSE: 1, BYTE: 1, DOUBLE: 8}
_MAX_DEPTH = 12

#: The type and the value of each field, by its number. A list's value is its items' type and them.
Struct = dict[int, tuple[int, Any]]


def read_struct(data: Buffer, at: int, depth: int = 0) -> tuple[Struct, int]:
    """Return the struct at `at`, and its end. Bad input is a ValueError or an IndexError."""
    fields: Struct = {}
    number = 0
    while byte := data[at]:
        kind, at = byte & 0x0F, at + 1
        if byte < 0x10:
            number, at = _read(data, at, I16, depth)
        number += byte >> 4
        value = None  # A bool field's type is its value.
        if kind not in (TRUE, FALSE):
            value, at = _read(data, at, kind, depth)
        fields[number] = kind, value
    return fields, at + 1


def _read(data: Buffer, at: int, kind: int, depth: int) -> tuple[Any, int]:
    if I16 <= kind <= I64:
        value, at = (data[at], at + 1) if data[at] < 0x80 else _varint(data, at)
        return (value >> 1) ^ -(value & 1), at
    if kind == BINARY or kind in _WIDTHS:
        length, at = _varint(data, at) if kind == BINARY else (_WIDTHS[kind], at)
        if at + length > len(data):
            raise ValueError("a value runs past the end")
        return bytes(data[at : at + length]), at + length
    if kind == STRUCT and depth < _MAX_DEPTH:
        return read_struct(data, at, depth + 1)
    if kind == LIST and depth < _MAX_DEPTH:
        count, kind, at = data[at] >> 4, data[at] & 0x0F, at + 1
        if count == 15:
            count, at = _varint(data, at)
        items = []
        for _ in range(count):  # Each item takes a byte or more, so the data bounds this.
            item, at = _read(data, at, kind, depth + 1)
            items.append(item)
        return (kind, items), at
    raise ValueError(f"a field has the type {kind}, or lies too deep")


def _varint(data: Buffer, at: int) -> tuple[int, int]:
    value = 0
    for count in range(10):
        byte = data[at + count]
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("an integer does not end")


def encode_struct(fields: Struct) -> bytearray:
    """A struct among the values may be given as the result of this function."""
    out = bytearray()
    _write(out, STRUCT, fields)
    return out


def _write(out: bytearray, kind: int, value: Any) -> None:
    if I16 <= kind <= I64:
        write_varint(out, (value << 1) ^ (value >> 63))
    elif kind == LIST:
        kind, items = value
        out.append(min(len(items), 15) << 4 | kind)
        if len(items) >= 15:
            write_varint(out, len(items))
        for item in items:
            _write(out, kind, item)
    elif type(value) is dict:
        last = 0
        for number in sorted(value):
            kind, item = value[number]
            if 0 < number - last < 16:
                out.append((number - last) << 4 | kind)
            else:
                out.append(kind)
                _write(out, I16, number)
            if item is not None:
                _write(out, kind, item)
            last = number
        out.append(0)
    else:
        if kind == BINARY:
            write_varint(out, len(value))
        out += value


def write_varint(out: bytearray, value: int) -> None:
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)


_DATA_PAGE, _PLAIN = 0, 0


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
            header, offset = read_struct(data, start)
            kind, decoded, size, details = (header[number][1] for number in (1, 2, 3, 5))
            page = Page(offset, size, decoded, details[1][1])
            sound = (kind, details[2][1]) == (_DATA_PAGE, _PLAIN)
            if not sound or min(page) < 0 or offset + page.size > min(stop, len(data)):
                raise ValueError("not a plain data page within its column")
        except (LookupError, TypeError, ValueError) as error:
            raise CorruptShardError(f"Bad Parquet page header at byte {start}: {error}") from error
        yield page
        start = offset + page.size
