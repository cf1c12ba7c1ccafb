"""Hashes of an imported episode's values, from which its id and its group are made."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

import numpy as np
from isal.isal_zlib import crc32
from xxhash import xxh3_64_hexdigest, xxh3_128

from collector._types import Array
from collector.formats.containers.lazy import (
    Columns,
    Lazy,
    LazyColumn,
    block_rows,
    join,
    length,
    packets_of,
    row_bytes,
    view,
    with_packets,
)
from collector.formats.containers.spool import Spool
from collector.formats.frames.packets import Packets, join_packets
from collector.schema.columns import is_text
from collector.schema.content_ids import NO_STATES
from collector.storage.encodings import prefixed

#: The rows of a larger episode wait on the disk between being hashed and being stored.
_HELD_BYTES = 16 << 20
_HELD_PACKET_BYTES = 64 << 20
_FORMER_BYTES = 8 << 20


def group_of(actions: Iterable[bytes], states: Iterable[bytes]) -> str:
    """From the digests of the actions, and of the observations that are no pictures."""
    observed = b"".join(states)
    return xxh3_64_hexdigest(b"".join(actions)) + (
        xxh3_64_hexdigest(observed) if observed else NO_STATES
    )


def is_picture(column: LazyColumn) -> bool:
    return packets_of(column) is not None or sum(side >= 8 for side in column.shape[1:]) >= 2


def column_digests(columns: Columns, wanted: Callable[[str], bool]) -> dict[str, bytes]:
    """Of every row. The `wanted` columns are replaced by what was read: some cannot go back."""
    decoded = [name for name in columns if wanted(name) and not packets_of(columns[name])]
    size = sum(row_bytes(columns[name]) * length(columns[name]) for name in decoded)
    keep = _in_memory if size <= _HELD_BYTES else Spool().keep
    digests = {}
    for name in sorted(columns):
        column = columns[name]
        digest = xxh3_128(repr((name, column.dtype.name, column.shape)).encode())
        if isinstance(column, Lazy) and column.fingerprint:
            digest.update(column.fingerprint())
        elif packets_of(column):
            columns[name] = _hash_packets(column, digest.update)
        else:
            pieces = []
            for start, stop in _ranges(column):
                digest.update(as_hashed(rows := column[start:stop]))
                pieces += [keep(rows)] if name in decoded else []
            columns[name] = join(*pieces) if pieces else column
        digests[name] = digest.digest()
    return digests


def as_hashed(rows: Array) -> bytes | memoryview:
    if is_text(rows):
        return prefixed(text.encode(errors="surrogatepass") for text in rows.ravel().tolist())
    little = np.ascontiguousarray(rows, rows.dtype.newbyteorder("<"))
    return little.reshape(-1).view(np.uint8).data


def _ranges(column: LazyColumn) -> Iterable[tuple[int, int]]:
    rows, step = length(column), block_rows(column)
    return ((start, min(start + step, rows)) for start in range(0, rows, step))


def _in_memory(rows: Array) -> LazyColumn:
    return Lazy(rows.shape, str if is_text(rows) else rows.dtype, partial(_rows_of, rows))


def _rows_of(values: Array, start: int, stop: int) -> Array:
    return values[start:stop]


def _hash_packets(column: LazyColumn, update: Callable[[bytes | memoryview], None]) -> LazyColumn:
    """The files themselves, since decoders of JPEG differ in their last bit, and an id must not."""
    read, held, size = packets_of(column), list[Packets | None](), 0
    for start, stop in _ranges(column):
        packets = read and read(start, stop)
        if packets:
            update(prefixed(packet for group in packets.groups for packet in group.packets))
        else:
            update(as_hashed(column[start:stop]))
        size += packets.nbytes if packets else 0
        held = [*held, packets] if size <= _HELD_PACKET_BYTES else [None]
    whole = join_packets(held)
    return column if whole is None else with_packets(column, lambda a, b: whole[a:b])


def former_id(columns: Columns, position: int, unhashed: Collection[str]) -> str:
    """The id from before ids followed the content, which stored copies and sidecars still hold.

    It hashes the position, the shapes and the first 8 MiB of rows. Nothing here may change.
    """
    names, rows = sorted(columns.keys() - unhashed), length(columns["reward"])
    head = min(rows, 1 + _FORMER_BYTES // sum(row_bytes(columns[n]) for n in names))
    digest = hashlib.blake2b(str(position).encode(), digest_size=16)
    for name in names:
        column = columns[name]
        values = column[0:head]
        kept = _in_memory(values)
        joined = kept if head == rows else join(kept, view(column, head, rows))
        columns[name] = with_packets(joined, packets_of(column))
        digest.update(repr((name, column.shape)).encode())
        if is_text(values):
            digest.update(repr(values.tolist()).encode())
        else:
            data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
            digest.update(data if len(data) < 1 << 16 else crc32(data).to_bytes(4, "big"))
    return digest.hexdigest()


def episode_digest(columns: Mapping[str, bytes], record: object) -> str:
    return xxh3_128(b"".join(columns.values()) + repr(record).encode()).hexdigest()
