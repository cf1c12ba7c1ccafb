"""Columns of Parquet and Arrow files. A null comes back as a masked row."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, cast

import numpy as np

from collector._types import Array
from collector.errors import ConversionError
from collector.formats.containers.arrays import NamedArrays
from collector.formats.containers.images import decode_images, image_packets, is_image
from collector.formats.containers.lazy import Lazy, LazyColumn, block_rows, streamed, with_packets
from collector.formats.containers.path import SourcePath
from collector.schema.columns import TEXT, blank, text_array

STREAM_BUFFER_BYTES = 1 << 16
_SMALL_BYTES = 8 << 20  # a Parquet file of this size is read in one call

_Leaf = tuple[str, ...]
_Batches = Callable[[_Leaf, int], Iterator[Any]]


class UnevenError(ValueError):
    """The values of a column have no array form."""


@contextmanager
def open_arrow(file: SourcePath, names: Sequence[str] | None = None) -> Iterator[NamedArrays]:
    """Open a Parquet or Arrow file. Struct fields are columns, and encoded images are frames.

    With `names`, no other top-level column is looked at.
    """
    import pyarrow.parquet as pq

    with ExitStack() as stack:
        with file.reading():
            if file.head(4) == b"PAR1":
                handle = file.path if file.is_local else stack.enter_context(file.open())
                reader = pq.ParquetFile(handle, pre_buffer=False, buffer_size=STREAM_BUFFER_BYTES)
                stack.callback(reader.close)
                arrays = parquet_arrays(file, reader, names)
            else:
                table = stack.enter_context(open_ipc(file)).read_all()
                fields = [field for field in table.schema if names is None or field.name in names]
                arrays = _arrays(file, fields, table.num_rows, _table_batches(table))
        yield arrays


def parquet_arrays(file: SourcePath, reader: Any, names: Sequence[str] | None) -> NamedArrays:
    """As `open_arrow`, for a Parquet file that is open."""
    fields = [field for field in reader.schema_arrow if names is None or field.name in names]
    return _arrays(file, fields, reader.metadata.num_rows, _parquet_batches(reader, names))


def arrays_of(file: SourcePath, table: Any) -> NamedArrays:
    """As `open_arrow`, for a table that was read from `file`. Plain columns become arrays."""
    arrays = NamedArrays()
    for number, (field, column) in enumerate(zip(table.schema, table.columns, strict=True)):
        if not column.null_count and not field.metadata:
            with suppress(UnevenError):
                arrays.columns[field.name] = to_numpy(column.combine_chunks())
                continue
        others = _arrays(file, [field], table.num_rows, _table_batches(table.select([number])))
        arrays.columns |= others.columns
        arrays.unreadable += others.unreadable
    return arrays


def _arrays(file: SourcePath, schema: Any, rows: int, batches: _Batches) -> NamedArrays:
    arrays = NamedArrays()
    for path, field in _leaves(schema, ()):
        name = "/".join(path)
        with file.reading(f"column {name!r}"):
            try:
                arrays.columns[name] = _column(file, batches, path, field, rows)
            except UnevenError:
                arrays.unreadable.append(name)
    return arrays


@contextmanager
def open_ipc(file: SourcePath) -> Iterator[Any]:
    """A reader of Arrow's file or stream format, mapped into memory where the file is local."""
    import pyarrow as pa

    opener = pa.ipc.open_file if file.head(6) == b"ARROW1" else pa.ipc.open_stream
    with pa.memory_map(file.path) if file.is_local else file.open() as handle:
        with file.reading():
            reader = opener(handle)
        yield reader


def _table_batches(table: Any) -> _Batches:
    return lambda path, rows: iter(table.select([path[0]]).to_reader(rows))


def _parquet_batches(reader: Any, names: Sequence[str] | None) -> _Batches:
    meta = reader.metadata
    groups = [meta.row_group(i) for i in range(meta.num_row_groups)]
    # Run lengths and dictionaries make the stored size no bound on the decoded one.
    values = (group.column(i).num_values for group in groups for i in range(meta.num_columns))
    repeats = any("BYTE" in meta.schema.column(i).physical_type for i in range(meta.num_columns))
    if names is None and not repeats and sum(values) * 8 < _SMALL_BYTES:
        return _table_batches(reader.read(use_threads=False))

    def batches(path: _Leaf, rows: int) -> Iterator[Any]:
        for group in range(len(groups)):  # one at a time, or pyarrow keeps those it has read
            yield from reader.iter_batches(rows, [group], [".".join(path)], use_threads=False)

    return batches


def _is_image_struct(kind: Any) -> bool:
    return sorted(field.name for field in kind) == ["bytes", "path"]


def _leaves(fields: Any, parent: _Leaf) -> Iterator[tuple[_Leaf, Any]]:
    import pyarrow as pa

    for field in fields:
        if pa.types.is_struct(field.type) and not _is_image_struct(field.type):
            yield from _leaves(field.type, (*parent, field.name))
        else:
            yield (*parent, field.name), field


def _column(file: SourcePath, batches: _Batches, path: _Leaf, field: Any, rows: int) -> LazyColumn:
    def arrays(step: int) -> Iterator[Any]:
        for batch in batches(path, step):
            array = batch.column(path[0])
            for name in path[1:]:
                array = array.flatten()[array.type.get_field_index(name)]
            yield array

    first = next((a.drop_null()[:1] for a in arrays(16) if a.null_count < len(a)), None)
    if first is None:
        return Lazy((rows,), np.float64, lambda a, b: np.ma.masked_array(np.zeros(b - a), True))
    sample = to_numpy(first)
    shape = sample.shape[1:]
    if stated := (field.metadata or {}).get(b"shape"):  # how Minari keeps the shape of an info
        shape = tuple(int(size) for size in stated.split(b","))
    elif stated is not None and shape == (1,):
        shape = ()

    def read(step: int) -> Iterator[Array]:
        with _reading(file, "/".join(path)):
            for array in arrays(step):
                values = (
                    to_numpy(array.drop_null()) if array.null_count < len(array) else sample[:0]
                )
                if values.shape[1:] != sample.shape[1:]:
                    raise UnevenError(f"it has shapes {sample.shape[1:]} and {values.shape[1:]}")
                values = values.reshape(len(values), *shape)
                if array.null_count:
                    gaps = np.ma.masked_array(
                        np.full((len(array), *shape), blank(values), values.dtype), True
                    )
                    gaps[array.is_valid().to_numpy(zero_copy_only=False)] = values
                    values = gaps
                yield values

    dtype = TEXT if sample.dtype == object else sample.dtype
    step = block_rows(Lazy((rows, *shape), dtype, lambda a, b: sample))
    column = streamed((rows, *shape), dtype, partial(read, step))
    if not is_image(_files(first)[0] or b""):
        return column
    files = streamed((rows,), object, lambda: map(_files, arrays(step)))
    return with_packets(column, image_packets(file, "/".join(path), files, sample[0]))


@contextmanager
def _reading(file: SourcePath, name: str) -> Iterator[None]:
    with file.reading(f"column {name!r}"):
        try:
            yield
        except UnevenError as error:
            raise ConversionError(
                f"Cannot read column {name!r} of {file}: {error}. Give its rows one shape, or take "
                "only other columns (columns=)."
            ) from error


def _files(array: Any) -> Array:
    """The bytes in each row of a column that may hold image files, or else None."""
    import pyarrow as pa

    if pa.types.is_struct(array.type):
        array = array.flatten()[array.type.get_field_index("bytes")]
    binary = pa.types.is_binary(array.type) or pa.types.is_large_binary(array.type)
    return np.array(array.to_pylist() if binary else [None] * len(array), object)


def to_numpy(array: Any) -> Array:
    """An Arrow array without nulls at its top level, as numbers or text of one shape."""
    import pyarrow as pa
    import pyarrow.compute as pc

    kind, types = array.type, pa.types
    if isinstance(kind, pa.FixedShapeTensorType):
        return np.ascontiguousarray(array.to_numpy_ndarray())
    if isinstance(kind, pa.BaseExtensionType):
        return to_numpy(array.storage)
    if types.is_dictionary(kind):
        return to_numpy(array.dictionary_decode())
    if types.is_struct(kind) and _is_image_struct(kind):
        return to_numpy(array.field("bytes"))
    if types.is_fixed_size_list(kind) and len(array) and not array.null_count:
        values = to_numpy(array.flatten())
        return values.reshape(len(array), kind.list_size, *values.shape[1:])
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        sizes = pc.min_max(pc.list_value_length(array)).as_py()
        if array.null_count or sizes["min"] != sizes["max"]:
            raise UnevenError(f"its lists have from {sizes['min']} to {sizes['max']} items")
        values = to_numpy(array.flatten())
        return values.reshape(len(array), sizes["max"] or 0, *values.shape[1:])
    if array.null_count and not types.is_floating(kind):
        raise UnevenError("it has nulls inside its values")
    if types.is_boolean(kind) or types.is_integer(kind) or types.is_floating(kind):
        if array.null_count:
            return np.asarray(array.to_numpy(zero_copy_only=False))
        # pyarrow's `to_numpy` imports pandas where it is installed, which takes half a second.
        if types.is_boolean(kind):
            return to_numpy(array.cast(pa.uint8())).view(bool)
        return np.from_dlpack(array)
    if types.is_decimal(kind):
        return to_numpy(array.cast(pa.string()).cast(pa.float64()))
    if types.is_string(kind) or types.is_large_string(kind) or types.is_string_view(kind):
        return text_array(np.array(array.to_pylist(), object))
    if types.is_timestamp(kind) or types.is_date(kind):
        return cast(Array, np.datetime_as_string(array.to_numpy(zero_copy_only=False)))
    if types.is_binary(kind) or types.is_large_binary(kind):
        items = array.to_pylist()
        if items and is_image(items[0]):
            return decode_images(items)
        if len(sizes := set(map(len, items))) == 1:
            return np.frombuffer(b"".join(items), np.uint8).reshape(len(items), sizes.pop())
        if sizes:
            raise UnevenError(f"its values have from {min(sizes)} to {max(sizes)} bytes")
    if types.is_fixed_size_binary(kind):
        data = np.frombuffer(array.buffers()[1], np.uint8, offset=array.offset * kind.byte_width)
        return data[: len(array) * kind.byte_width].reshape(len(array), kind.byte_width)
    raise UnevenError(f"it has the type {kind}")
