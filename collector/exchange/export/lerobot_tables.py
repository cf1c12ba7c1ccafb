"""LeRobot's features as Arrow arrays."""

import io
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from collector._types import Array
from collector.schema.columns import Column

MAX_AXES = 5
_PNG: dict[str, Any] = {"format": "PNG", "compress_level": 3}


def is_picture(column: Column) -> bool:
    shape = column.shape
    return column.dtype == np.uint8 and len(shape) == 3 and shape[2] == 3 and min(shape[:2]) >= 8


def stored_shape(column: Column) -> tuple[int, ...]:
    return column.shape if 0 < len(column.shape) <= MAX_AXES else (math.prod(column.shape),)


def is_depth(column: Column) -> bool:
    """Whether an image file can hold its rows as depth."""
    return len(column.shape) == 2 and column.dtype in (np.uint16, np.float32)


def image_files(values: Array) -> list[bytes]:
    """Without loss."""
    files = []
    for frame in values:
        options = {"format": "TIFF"} if frame.dtype.kind == "f" else _PNG
        Image.fromarray(frame).save(buffer := io.BytesIO(), **options)
        files.append(buffer.getvalue())
    return files


def to_table(features: Mapping[str, Column], rows: Mapping[str, Array | list[bytes]]) -> pa.Table:
    """The features that `rows` has. A list holds image files."""
    return pa.table({key: _array(c, rows[key]) for key, c in features.items() if key in rows})


def _array(column: Column, values: Array | list[bytes]) -> pa.Array:
    if isinstance(values, list):
        frames, paths = pa.array(values, pa.binary()), pa.nulls(len(values), pa.string())
        return pa.StructArray.from_arrays([frames, paths], ["bytes", "path"])
    flat = values.reshape(-1)
    array = pa.array(flat.tolist(), pa.string()) if column.text else pa.array(flat)
    shape = stored_shape(column)
    if len(shape) == 1:
        return array if shape == (1,) else pa.FixedSizeListArray.from_arrays(array, shape[0])
    for size in reversed(shape):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array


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
