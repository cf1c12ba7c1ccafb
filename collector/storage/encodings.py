"""How the values of a column are laid out inside a decoded block."""

import math

import numpy as np

from collector._types import Array
from collector.schema.columns import Column

_TEXT = {"utf8", "utf32", "strings"}


def suits(encoding: str, column: Column) -> bool:
    if column.text or encoding in _TEXT:
        return column.text and encoding in _TEXT
    if encoding == "int32":
        return column.dtype.kind in "iu" and column.dtype.itemsize < 4
    return encoding == "raw" or (encoding == "bits" and column.dtype.kind == "b")


def least_bytes(encoding: str, column: Column, width: int, rows: int) -> int:
    """The size of `rows` rows; for "strings", whose size varies, a lower bound."""
    count = rows * math.prod(column.shape)
    if encoding == "bits":
        return (count + 7) // 8
    sizes = {"raw": column.dtype.itemsize, "utf8": width, "utf32": 4 * width}
    return count * sizes.get(encoding, 4)


def to_rows(encoding: str, column: Column, width: int, rows: int, data: Array) -> Array:
    """Read `rows` rows from the start of a uint8 array. Raises ValueError if it holds none."""
    count = rows * math.prod(column.shape)
    fixed = data[: least_bytes(encoding, column, width, rows)]
    if encoding == "raw":
        values = fixed.view(column.dtype)
    elif encoding == "int32":
        values = fixed.view("<i4").astype(column.dtype)
    elif encoding == "bits":
        values = np.unpackbits(fixed, count=count, bitorder="little").view(bool)
    elif encoding == "utf32":
        fixed.tobytes().decode("utf-32-le")
        values = fixed.view(f"<U{width}")
    elif encoding == "utf8":
        values = np.array([item.decode() for item in fixed.view(f"S{width}").tolist()], str)
    else:
        values = _strings(data.tobytes(), count)
    return values.reshape(rows, *column.shape)


def _strings(data: bytes, count: int) -> Array:
    """A `U` array, or objects where a few long strings would make that far larger than the data."""
    values = np.empty(count, object)
    stop = 0
    for index in range(count):
        start = stop + 4
        stop = start + int.from_bytes(data[stop:start], "little")
        if stop > len(data):
            raise ValueError("a string runs past its end")
        values[index] = data[start:stop].decode()
    widest = max(map(len, values))
    return values.astype(str) if widest * count <= 8 * len(data) else values
