"""LeRobot's features as Arrow arrays, and their statistics."""

import io
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from collector._types import Array, JsonObject
from collector.schema.columns import Column

MAX_AXES = 5
_PER_VALUE_STATISTICS = 1024  # A larger row gets one figure for all of its values.

Moments = JsonObject


def is_picture(column: Column) -> bool:
    shape = column.shape
    return column.dtype == np.uint8 and len(shape) == 3 and shape[2] == 3 and min(shape[:2]) >= 8


def stored_shape(column: Column) -> tuple[int, ...]:
    return column.shape if 0 < len(column.shape) <= MAX_AXES else (math.prod(column.shape),)


def feature(column: Column) -> JsonObject:
    """The column's entry in `info.json`."""
    if is_picture(column):
        return {"dtype": "image", "shape": column.shape, "names": ["height", "width", "channels"]}
    dtype = "string" if column.text else column.dtype.name
    return {"dtype": dtype, "shape": stored_shape(column), "names": None}


def to_table(features: Mapping[str, Column], rows: Mapping[str, Array]) -> pa.Table:
    return pa.table({key: _array(column, rows[key]) for key, column in features.items()})


def _array(column: Column, values: Array) -> pa.Array:
    if is_picture(column):
        frames = pa.array(map(_png, values), pa.binary())
        paths = pa.nulls(len(frames), pa.string())
        return pa.StructArray.from_arrays([frames, paths], ["bytes", "path"])
    flat = values.reshape(-1)
    array = pa.array(flat.tolist(), pa.string()) if column.text else pa.array(flat)
    shape = stored_shape(column)
    if len(shape) == 1:
        return array if shape == (1,) else pa.FixedSizeListArray.from_arrays(array, shape[0])
    for size in reversed(shape):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array


def _png(frame: Array) -> bytes:
    Image.fromarray(frame).save(buffer := io.BytesIO(), "PNG", compress_level=3)
    return buffer.getvalue()


def parquet_bytes(table: pa.Table) -> bytes:
    pq.write_table(table, buffer := io.BytesIO())
    return buffer.getvalue()


def tasks_table(tasks: Sequence[str]) -> pa.Table:
    """LeRobot reads this table with pandas, and needs the text to be its index."""
    columns = [
        {
            "name": name,
            "field_name": name,
            "pandas_type": kind,
            "numpy_type": dtype,
            "metadata": None,
        }
        for name, kind, dtype in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ]
    described = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
    table = pa.table({"task_index": np.arange(len(tasks), dtype=np.int64), "task": tasks})
    return table.replace_schema_metadata({"pandas": json.dumps(described)})


def moments(column: Column, values: Array) -> Moments:
    """The count, range, mean and variance of some rows. Pictures count from 0 to 1, by channel."""
    rows = len(values)
    if is_picture(column):
        levels = np.arange(256) / 255
        pictures = Image.fromarray(np.ascontiguousarray(values).reshape(-1, *column.shape[1:]))
        counts = np.reshape(pictures.histogram(), (3, 256))
        shares = counts / counts.sum(1, keepdims=True)
        mean = shares @ levels
        found = {
            "min": np.where(counts, levels, 1).min(1),
            "max": np.where(counts, levels, 0).max(1),
            "mean": mean,
            "variance": (shares * (levels - mean[:, None]) ** 2).sum(1),
        }
        return {"count": rows, **{key: value.reshape(3, 1, 1) for key, value in found.items()}}
    shape = stored_shape(column)
    values = values.reshape(-1, *(shape if math.prod(shape) <= _PER_VALUE_STATISTICS else (1,)))
    values = values.astype(np.float64)
    with np.errstate(all="ignore"):
        spread = {"mean": values.mean(0), "variance": values.var(0)}
    return {"count": rows, "min": values.min(0), "max": values.max(0), **spread}


def accumulate(totals: dict[str, Moments], more: Mapping[str, Moments]) -> None:
    """Add each feature's moments to its total, which may have been through JSON."""
    for name, new in more.items():
        if (old := totals.get(name)) is None:
            totals[name] = new
            continue
        count = old["count"] + new["count"]
        share = new["count"] / count
        with np.errstate(all="ignore"):
            gap = new["mean"] - old["mean"]
            within = np.multiply(old["variance"], 1 - share) + new["variance"] * share
            totals[name] = {
                "count": count,
                "min": np.minimum(old["min"], new["min"]),
                "max": np.maximum(old["max"], new["max"]),
                "mean": old["mean"] + gap * share,
                "variance": within + gap**2 * share * (1 - share),
            }


def as_json(found: Moments) -> Moments:
    return {key: np.asarray(value).tolist() for key, value in found.items()}


def statistics(found: Moments) -> dict[str, list[Any]]:
    listed = as_json({**found, "std": np.sqrt(found["variance"]), "count": [found["count"]]})
    return {key: listed[key] for key in ("min", "max", "mean", "std", "count")}
