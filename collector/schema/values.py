"""Turning the caller's values into arrays and JSON without losing anything."""

import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import orjson

from collector._args import first_item, to_numpy
from collector._types import Array, JsonObject
from collector.errors import SchemaError, UsageError
from collector.schema.columns import (
    DTYPES,
    FLAGS,
    HAS_OBSERVATION,
    is_text,
    storable_dtype,
    text_array,
)

MAX_METADATA_BYTES = 2**20
MAX_JSON_DEPTH = 32
_NUMBERS = frozenset(dtype for dtype in DTYPES.values() if dtype.kind != "U")
_SCALARS = frozenset({bool, float, *(dtype.type for dtype in _NUMBERS)})


def as_array(name: str, value: Any) -> Array:
    """Return `value` as an array of a storable dtype. It may share the value's memory.

    Text comes as `text_array` gives it: as objects where a `U` array would be mostly padding.
    """
    if type(value) is np.ndarray and value.dtype in _NUMBERS:
        return value
    if type(value) in _SCALARS:
        return np.array(value)
    try:
        array = np.array(value, object) if isinstance(first_item(value), str) else to_numpy(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise SchemaError(
            f"Column {name!r} got {reprlib.repr(value)}, which is no array of one shape ({error}). "
            f"Pad it to a fixed shape, or leave it out."
        ) from error
    if array.dtype.kind in "UTO":
        return _as_text(name, value, array)
    dtype = storable_dtype(name, array.dtype)
    if array.dtype.kind == "f" and isinstance(value, list | tuple):
        _check_integers_survived(name, value, array)
    return array.astype(dtype, copy=False)


def holds_value(rows: Array) -> bool:
    """Whether rows that should be fillers hold anything but zero, NaN or empty."""
    values = np.ma.compressed(rows)
    if is_text(values):
        return bool((values != "").any())
    return bool(((values != 0) & (values == values)).any())


def _check_integers_survived(name: str, value: Any, array: Array) -> None:
    """numpy turns a list of large integers and floats into floats without a word."""
    large = np.abs(array.astype(np.float64)) >= 2.0**53
    if large.any():
        for item, stored in zip(np.asarray(value, object)[large], array[large], strict=True):
            if isinstance(item, int | np.integer) and int(item) != int(stored):
                raise SchemaError(
                    f"Column {name!r} got {item} in a list that fits no single dtype. "
                    f"Give it as an array of the dtype that you mean."
                )


def _as_text(name: str, value: Any, array: Array) -> Array:
    strings = array if array.dtype.kind == "O" else np.asarray(value, object)
    for item in strings.ravel().tolist():
        if not isinstance(item, str):
            raise SchemaError(
                f"Column {name!r} got {reprlib.repr(item)}, but only numbers or text of one kind "
                f"can be stored. Convert the value, or leave it out."
            )
        if "\0" in item or not _encodable(item):
            raise SchemaError(
                f"Column {name!r} got {reprlib.repr(item)}, but text must be valid Unicode "
                f"without NUL characters. Store such data as uint8."
            )
    return text_array(strings)


def _encodable(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def lossless(array: Array, dtype: np.dtype) -> Array | None:
    """Return `array` as `dtype` if every value survives, else None."""
    if is_text(array) or dtype.kind == "U":
        return array if is_text(array) and dtype.kind == "U" else None
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        # The way back catches rounding; the direct comparison catches wrapping around.
        same = (converted.astype(array.dtype) == array) & (converted == array)
        return converted if (same | ((converted != converted) & (array != array))).all() else None


def fit(name: str, array: Array, dtype: np.dtype, *, rounding: bool = False) -> Array:
    """Return `array` as `dtype`. `rounding` lets a float dtype round, but never overflow."""
    if rounding and dtype.kind == "f" and not is_text(array) and array.dtype != dtype:
        with np.errstate(all="ignore"):
            rounded = array.astype(dtype)
        converted = rounded if (np.isinf(rounded) == np.isinf(array)).all() else None
    else:
        converted = lossless(array, dtype)
    if converted is None:
        wanted = "text" if dtype.kind == "U" else dtype.name
        found = "text" if is_text(array) else array.dtype.name
        advice = f"Give it as {wanted}"
        if "text" not in (wanted, found) and name not in (*FLAGS, HAS_OBSERVATION):
            advice += f", or choose the column's dtype with dtypes={{{name!r}: {found!r}}}"
        shown = np.array2string(array.ravel(), threshold=6)[:200]
        raise SchemaError(
            f"Column {name!r} holds {wanted}, and the {found} value {shown} does not fit in it "
            f"without loss. {advice}."
        )
    return converted


def chosen_dtypes(dtypes: Mapping[str, Any] | None) -> dict[str, np.dtype]:
    """Check the argument `dtypes=`."""
    if not isinstance(dtypes, Mapping | None):
        raise UsageError(f"dtypes must map column names to dtypes, got {dtypes!r}.")
    return {name: storable_dtype(name, dtype) for name, dtype in (dtypes or {}).items()}


def flatten(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested mappings under names joined with '/'."""
    for key, value in values.items():
        if type(value) is not np.ndarray and isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def as_json(where: str, value: Any, depth: int = 0) -> Any:
    """Return a copy of `value` made of strict JSON types. numpy values become plain ones."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if depth > MAX_JSON_DEPTH:
        raise SchemaError(f"{where} is nested more than {MAX_JSON_DEPTH} deep. Flatten it.")
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str) and _encodable(value):
        return str.__str__(value)
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, list | tuple):
        return [as_json(where, item, depth + 1) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {
            as_json(where, k): as_json(f"{where}[{k!r}]", v, depth + 1) for k, v in value.items()
        }
    raise SchemaError(
        f"{where} is {reprlib.repr(value)}, which strict JSON cannot hold. Use text, finite "
        f"numbers, None, lists, and dicts with text keys."
    )


def as_metadata(metadata: Mapping[str, Any] | None) -> JsonObject:
    """Return a checked copy of an episode's metadata."""
    if not isinstance(metadata, Mapping | None):
        raise SchemaError(f"metadata must be a dict, got {reprlib.repr(metadata)}.")
    copy: JsonObject = as_json("metadata", metadata) if metadata else {}
    if copy and len(orjson.dumps(copy)) > MAX_METADATA_BYTES:
        raise SchemaError("An episode's metadata may take 1 MiB. Store larger data as a column.")
    return copy


def spell(number: int | float) -> int | float | str:
    """Return a number as JSON holds it exactly: as text if it is not finite or past 2**53."""
    if isinstance(number, float):
        return number if math.isfinite(number) else str(number)
    return int(number) if abs(number) < 2**53 else str(number)
