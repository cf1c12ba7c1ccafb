"""Tracks: the values of one column of a running episode, copied as they arrive."""

import struct
from typing import Any, cast

import numpy as np

from collector._args import same_but_for_ones
from collector._types import Array
from collector.errors import SchemaError
from collector.record.growing import buffer_for
from collector.schema.columns import (
    DTYPES,
    HAS_OBSERVATION,
    TEXT,
    Column,
    filler,
    is_text,
    text_array,
    wider_dtype,
)
from collector.schema.values import as_array, fit, lossless

#: struct packs a single number faster than numpy, and raises where it would not fit.
_CODES = {name: f"<{code}" for name, code in zip(DTYPES, "?bhiqBHIQefd", strict=False)}


class Track:
    """One column's rows, as bytes or, for text, as a list of arrays.

    A track that is not `settled` takes its dtype from its values: that of the first step, unless
    the reset value needs a wider one. Without a shape it takes that of its first value.
    `rounding` lets a float dtype round. An optional track that was given no dtype widens its own
    when a value needs that.
    """

    def __init__(
        self,
        name: str,
        dtype: np.dtype | None = None,
        shape: tuple[int, ...] | None = None,
        *,
        optional: bool = False,
        rounding: bool = False,
    ) -> None:
        self.name, self.optional, self._rounding = name, optional, rounding
        self.settled, self._widens = dtype is not None, optional and dtype is None
        self.dtype, self.shape = dtype, shape
        #: None until the track has a dtype and a shape.
        self.column: Column | None = None
        self.data: Any = bytearray()
        #: The length of one row in `data`.
        self.stride = 0
        self._retype(dtype, shape)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)  # An unpickled dtype is a copy, which `is` would not match.
        self._retype(DTYPES[self.column.dtype_name] if self.column else self.dtype, self.shape)

    def _retype(
        self, dtype: np.dtype | None, shape: tuple[int, ...] | None, data: Any = None
    ) -> None:
        self._array_dtype: np.dtype | None = None
        self._scalars: tuple[type, ...] = ()
        column, stride, data = None, 0, self.data if data is None else data
        if dtype is not None and shape is not None:
            column = Column(self.name, dtype, shape, self.optional)
            stride, data = (1, data or []) if column.text else (column.row_bytes, data)
        # One statement, so that Ctrl-C and other threads come before it or after.
        self.dtype, self.shape, self.column, self.stride, self.data = (
            dtype, shape, column, stride, data
        )  # fmt: skip
        if column is None or column.text or not self.settled:
            return
        dtype = self._array_dtype = column.dtype
        if not shape:
            self._code, self._scalars = _CODES[dtype.name], (dtype.type,)
            if dtype.kind != "f":
                self._scalars += (bool,) if dtype.kind == "b" else (int, np.int64)
            elif self._rounding or dtype.itemsize == 8:
                self._scalars += (float, np.float64)

    def encode(self, value: Any, stepping: bool = True, copy: bool = True) -> Any:
        """Return a copy of `value` to add to `data`, or raise SchemaError."""
        kind = type(value)
        if kind is np.ndarray:
            if value.dtype is self._array_dtype and value.shape == self.shape:
                return value.tobytes()
        elif kind in self._scalars:
            try:
                return struct.pack(self._code, value)
            except (struct.error, OverflowError):
                pass
        return self._convert(as_array(self.name, value), stepping)

    def _convert(self, array: Array, stepping: bool) -> Any:
        if self.shape is not None and array.shape != self.shape:
            array = self._reshaped(array)
        if not self.settled:
            self._adopt(array, stepping)
        elif self.column is None:
            self._retype(self.dtype, array.shape)
        array = self._fit(array)
        return [array.astype(object)] if is_text(array) else array.tobytes()

    def _fit(self, array: Array) -> Array:
        dtype = np.dtype(self.dtype)
        if self._widens and not is_text(array) and lossless(array, dtype) is None:
            self._widen(wider_dtype(dtype, array.dtype), array)
        return fit(self.name, array, np.dtype(self.dtype), rounding=self._rounding)

    def _widen(self, dtype: np.dtype | None, array: Array) -> None:
        if dtype is None or lossless(array, dtype) is None:
            return
        earlier = lossless(np.frombuffer(bytes(self.data), self.dtype), dtype)
        if earlier is not None:
            self._retype(dtype, self.shape, bytearray(earlier.tobytes()))

    def _reshaped(self, array: Array) -> Array:
        if not same_but_for_ones(array.shape, self.shape or ()):
            raise SchemaError(
                f"Column {self.name!r} holds values of shape {self.shape}, but got one of shape "
                f"{array.shape}. Reshape it, or correct the space."
            )
        return array.reshape(self.shape or ())

    def _adopt(self, array: Array, stepping: bool) -> None:
        dtype = TEXT if is_text(array) else array.dtype
        if self.dtype is not None and self.data:
            if "U" in (dtype.kind, self.dtype.kind):
                fit(self.name, array, self.dtype)
                self.settled = stepping
                return
            earlier = np.frombuffer(bytes(self.data), self.dtype)
            converted = lossless(earlier, dtype)
            if converted is None:
                if not self._widens:
                    fit(self.name, array, self.dtype)
                dtype, converted = self.dtype, earlier
            self.data = bytearray(converted.tobytes())
        else:
            self.data = bytearray()
        self.settled = stepping
        self._retype(dtype, array.shape)

    def settle(self) -> None:
        if not self.settled and self.dtype is not None:
            self.settled = True
            self._retype(self.dtype, self.shape)

    @property
    def row_bytes(self) -> int:
        """About what a row takes in memory."""
        return 256 if isinstance(self.data, list) else self.stride

    def put(self, row: int, encoded: Any) -> None:
        """Make `encoded` the last row, at number `row`; rows that were skipped are zeros."""
        self.resize(row)
        self.data += encoded

    def resize(self, rows: int) -> None:
        missing = rows * self.stride - len(self.data)
        if missing <= 0:
            self.data = self.data[:missing] if missing else self.data
        elif type(self.data) is list:
            self.data += [np.full(self.shape or (), "", object)] * missing
        else:
            self.data += b"\1" * missing if self.name == HAS_OBSERVATION else bytes(missing)

    def zero(self) -> Any:
        """A row of zeros, as `encode` would give it."""
        return self.encode(np.zeros(self.shape or (), self.dtype))

    def rows(self, count: int) -> Array:
        """The first `count` rows. They share the track's memory, so `clear` must follow."""
        if len(self.data) != count * self.stride:
            self.resize(count)
        if type(self.data) is list:
            return text_array(np.stack(self.data))
        return np.ndarray((count,) + (self.shape or ()), self.dtype, self.data)

    def copy_rows(self, column: Column, start: int, stop: int) -> Array:
        """Rows as `column`, while another thread may be adding more."""
        data, stride, dtype = self.data, self.stride, self.dtype
        rows, some = filler(column, stop - start), data[start * stride : stop * stride]
        if some and column.text:
            rows = rows.astype(object)
            rows[: len(some)] = np.stack(some)
        elif some:
            rows[: len(some) // stride] = np.frombuffer(some, dtype).reshape(-1, *column.shape)
        return rows

    def clear(self) -> None:
        self.data = [] if type(self.data) is list else buffer_for(self.stride)

    def restore(self, rows: Array | None) -> None:
        """Start again from a copy of rows that `rows` gave."""
        self.clear()
        if rows is not None and is_text(rows):
            self.data += [np.array(row, object) for row in rows]
        elif rows is not None:
            self.data += rows.astype(self.dtype, copy=False).tobytes()


class BatchTrack(Track):
    """A track that checks and copies many rows at once, and leaves keeping them to the caller."""

    def encode(self, value: Any, stepping: bool = True, copy: bool = True) -> Array:
        """Return the rows in the array `value` as they are stored, or raise SchemaError."""
        dtype = self._array_dtype
        if dtype is not None and value.shape[1:] == self.shape:
            if value.dtype is dtype:
                return cast(Array, value.copy() if copy else value)
            if self._rounding and dtype.kind == value.dtype.kind == "f":
                try:
                    # This rules out an overflow in less time than `errstate` takes.
                    if dtype.itemsize > 2 and float(np.vdot(value, value)) < 1e76:
                        return cast(Array, value.astype(dtype))
                    with np.errstate(all="ignore", over="raise"):
                        return cast(Array, value.astype(dtype))
                except FloatingPointError:
                    pass
        array = as_array(self.name, value.tolist() if value.dtype == object else value)
        if not self.settled or array.shape[1:] != self.shape:
            self._convert(array[0, ...], stepping)
            array = array.reshape(len(array), *self.shape or ())
        rows = self._fit(array)
        if self.settled:
            self.clear()
        else:  # The dtype that a step brings must hold these values too.
            self.data += list(rows) if is_text(rows) else rows.tobytes()
        return rows.copy() if rows is array and copy else rows


def as_batch(name: str, value: Any, count: int) -> Array:
    """Return `value` as an array with an entry for each of `count` environments."""
    array = value if type(value) is np.ndarray else as_array(name, value)
    if array.shape[:1] != (count,):
        if count == 1:
            return array[None]
        if count in array.shape and set(array.shape[: array.shape.index(count)]) == {1}:
            return array.reshape(array.shape[array.shape.index(count) :])
        raise SchemaError(
            f"Column {name!r} needs a value for each of {count} environments, but got shape "
            f"{array.shape}. Give it a first axis of {count}."
        )
    return array
