"""How the values of a column are laid out inside a decoded block."""

import math
from collections.abc import Iterable

import numpy as np

from collector._types import Array
from collector.schema.columns import Column
from collector.storage.folder import Buffer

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
        values = _strings(data.data, count)
    return values.reshape(rows, *column.shape)


def _strings(data: memoryview, count: int) -> Array:
    """A `U` array, or objects where a few long strings would make that far larger than the data."""
    values = np.fromiter((str(v, "utf-8") for v in unprefixed(data, count)), object, count)
    widest = max(map(len, values), default=0)
    return values.astype(str) if widest * count <= 8 * len(data) else values


def prefixed(values: Iterable[Buffer]) -> bytes:
    """Each value after its length in four bytes, as Parquet stores byte arrays."""
    return b"".join([piece for v in values for piece in (len(v).to_bytes(4, "little"), v)])


def unprefixed(data: memoryview, count: int) -> list[memoryview]:
    """The first `count` values of `prefixed`. Raises ValueError if `data` holds fewer."""
    values, stop = [], 0
    for _ in range(count):
        start = stop + 4
        stop = start + int.from_bytes(data[stop:start], "little")
        if stop > len(data):
            raise ValueError("a value runs past its end")
        values.append(data[start:stop])
    return values
