"""Gathering rows of a shard that is in memory."""

from collections.abc import Sequence

import numpy as np

from collector._types import Arrays, Flags, Integers
from collector.formats.shard import Shard
from collector.read.resources import ReadResources
from collector.schema.columns import Column, blank, empty_rows, filler

#: A larger array comes from `BatchMemory`, since fresh memory would take longer than the copy.
_RECYCLED_BYTES = 2**18


def gather_held(
    shard: Shard,
    places: Integers,
    real: Flags | None,
    columns: Sequence[Column],
    resources: ReadResources,
) -> Arrays:
    """Rows that are not `real` come as zeros, and text as objects."""
    rows, on_device, memory = shard.in_memory, resources.on_device, resources.memory
    assert rows is not None
    addresses = rows.addresses(places)
    if real is not None:
        addresses *= real
    found: Arrays = {} if on_device is None else on_device.gather_held(rows, addresses, columns)
    arrays, count = rows.arrays, addresses.size
    for column in columns:
        if (name := column.name) in found:
            continue
        if (array := arrays.get(name)) is None:
            found[name] = empty_rows(column, count).reshape(addresses.shape + column.shape)
            found[name][...] = filler(column, 1)[0]
            found[name][addresses == 0] = blank(column)
        elif array.dtype != column.dtype:
            values = array.take(addresses, 0)
            found[name] = values if column.text else values.astype(column.dtype)
        elif memory is None or count * column.row_bytes < _RECYCLED_BYTES:
            found[name] = array.take(addresses, 0)
        else:
            out = memory.rows(column, count).reshape(addresses.shape + column.shape)
            found[name] = np.take(array, addresses, 0, out, "clip")
    rows.check(places if real is None else places[np.broadcast_to(real, places.shape)], shard.frees)
    return found
