"""Hashing ranges of a Parquet file's rows by their values, however the file encodes them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from collector._types import Array, Integers
from collector.formats.containers.arrow import to_numpy

_BATCH_BYTES = 16 << 20
#: The bytes of some rows, and a function from the numbers of rows to where they begin in them.
_Leaf = tuple[memoryview, Callable[[Integers], Integers]]
Change = Callable[[Array], Array]


def range_digests(
    tables: Iterable[Any],
    names: Sequence[str],
    ranges: Sequence[tuple[int, int]],
    changes: Mapping[str, Change],
) -> list[list[bytes]]:
    """For each column, the digest of each range of the rows that `tables` have end to end.

    `changes` apply to a column's numbers first.
    """
    bounds, first = np.array(ranges, np.int64).reshape(-1, 2), 0
    #: By column and leaf, for each range its digest, or a hash that is not finished.
    found: list[dict[int, list[Any]]] = [{} for _ in names]
    for table in tables:
        end = first + table.num_rows
        touched = np.flatnonzero((bounds[:, 0] < end) & (bounds[:, 1] > first))
        rows = bounds[touched].clip(first, end) - first
        whole = ((bounds[touched, 0] >= first) & (bounds[touched, 1] <= end)).tolist()
        for name, leaves in zip(names, found, strict=True):
            array = table.column(name)
            array = array.combine_chunks() if hasattr(array, "chunks") else array
            for number, (data, starts) in enumerate(_leaves(array, changes.get(name))):
                of_leaf, edges = (
                    leaves.setdefault(number, [None] * len(ranges)),
                    starts(rows).tolist(),
                )
                for at, (a, b), is_whole in zip(touched.tolist(), edges, whole, strict=True):
                    if is_whole:
                        of_leaf[at] = xxh3_128_digest(data[a:b])
                    else:
                        of_leaf[at] = of_leaf[at] or xxh3_128()
                        of_leaf[at].update(data[a:b])
        first = end
    finished = [
        [
            [item if type(item) is bytes else item.digest() for item in of_leaf]
            for of_leaf in leaves.values()
        ]
        for leaves in found
    ]
    return [
        list(map(b"".join, zip(*of_column, strict=True))) or [b""] * len(ranges)
        for of_column in finished
    ]


def batches(reader: Any, names: Sequence[str]) -> Iterator[Any]:
    """Small row groups are read together, and a large one in pieces."""
    footer, held, size = reader.metadata, list[int](), 0
    for number in range(footer.num_row_groups):
        group = footer.row_group(number)
        if held and size + group.total_byte_size > _BATCH_BYTES:
            yield reader.read_row_groups(held, names, use_threads=False)
            held, size = [], 0
        if group.total_byte_size > _BATCH_BYTES:
            rows = max(1, group.num_rows * _BATCH_BYTES // group.total_byte_size)
            yield from reader.iter_batches(rows, [number], names, use_threads=False)
        else:
            held.append(number)
            size += group.total_byte_size
    if held:
        yield reader.read_row_groups(held, names, use_threads=False)


def _leaves(array: Any, change: Change | None) -> Iterator[_Leaf]:
    import pyarrow as pa

    kind, types = array.type, pa.types
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind):
        values = to_numpy(array.fill_null(pa.scalar(0).cast(kind)) if array.null_count else array)
        values = np.ascontiguousarray(change(values) if change else values)
        yield values.view(np.uint8).data, partial(np.multiply, values.itemsize)
    elif types.is_fixed_size_list(kind) or types.is_list(kind) or types.is_large_list(kind):
        items = np.zeros(len(array) + 1, np.int64)
        to_numpy(_lengths(array)).cumsum(out=items[1:])
        yield from ((data, starts(items).take) for data, starts in _leaves(array.flatten(), change))
    elif isinstance(kind, pa.BaseExtensionType):
        yield from _leaves(array.storage, change)
    elif types.is_dictionary(kind):
        yield from _leaves(array.dictionary_decode(), change)
    elif types.is_struct(kind):
        for field, child in zip(kind, array.flatten(), strict=True):
            if field.name != "path":  # That of an image holds its episode's number.
                yield from _leaves(child, None)
    elif not types.is_nested(kind):
        text = array if "binary" in str(kind) else array.cast(pa.large_string())
        _, offsets, data = (text := text.cast(pa.large_binary())).buffers()
        starts = np.frombuffer(offsets, np.int64, len(text) + 1, 8 * text.offset)
        yield memoryview(data or b"").cast("B"), starts.take
        yield np.diff(starts).view(np.uint8).data, partial(np.multiply, 8)


def _lengths(array: Any) -> Any:
    lengths = array.value_lengths()
    return lengths.fill_null(0) if lengths.null_count else lengths
