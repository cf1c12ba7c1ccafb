"""Opening a shard of any format and version. One with a manifest takes at most two reads."""

import operator
from collections.abc import Iterable

from collector.errors import (
    CollectorError,
    CorruptShardError,
    NotFoundError,
    StorageError,
    UsageError,
)
from collector.formats import locator
from collector.formats.plain_npz import PlainShard
from collector.formats.registry import format_of
from collector.formats.shard import BlockShard, Shard
from collector.schema.manifest import MAX_MANIFEST_BYTES, decode_manifest
from collector.storage.blocks import damaged
from collector.storage.codecs import MAX_RATIO, crc32
from collector.storage.folder import Folder
from collector.storage.pool import concurrently
from collector.storage.remote_file import remembering

#: Bools take one bit each before they are compressed.
_MAX_EXPANSION = 8 * max(MAX_RATIO.values())
_ROW_BYTES = operator.attrgetter("row_bytes")


class RewrittenShardError(CorruptShardError):
    """The file may be sound, but it is not as this library wrote it: `convert` can import it."""


def open_shard(folder: Folder, name: str) -> Shard:
    format, where = format_of(name), folder.where(name)
    if format is None:
        raise UsageError(f"{where} is not a shard: expected .npz, .h5, .hdf5 or .parquet.")
    tail, size = folder.tail(name, folder.tail_bytes)
    found = locator.find(tail, size, at_end=format.name != "parquet")
    if found is None and format.name == "parquet":
        if not tail.endswith(b"PAR1"):
            raise damaged(where, "it is cut off or is not a Parquet file")
        footer = int.from_bytes(tail[-8:-4], "little") + 8
        if len(tail) < footer <= min(size, 2 * MAX_MANIFEST_BYTES):
            tail = folder.read(name, size - footer, footer)
            found = locator.find(tail, size, at_end=False)
    if found is None:
        if format.name == "npz":
            return PlainShard(folder, name, size)
        raise _rewritten(where, "has no manifest where a shard has one")
    if found.file_size != size:
        raise _rewritten(where, f"has {size} bytes, but was written with {found.file_size}")
    if found.size > MAX_MANIFEST_BYTES or found.offset + found.size > size:
        limit = MAX_MANIFEST_BYTES >> 20
        raise damaged(where, f"its manifest lies outside the file or exceeds {limit} MiB")
    at = found.offset - (size - len(tail))
    data = tail[at : at + found.size] if at >= 0 else folder.read(name, found.offset, found.size)
    if crc32(data) != found.crc:
        raise damaged(where, "the checksum of its manifest is wrong")
    shard = BlockShard(folder, name, format, found, decode_manifest(data, where))
    row_bytes = sum(map(_ROW_BYTES, shard.columns))
    if shard.rows * row_bytes > size * _MAX_EXPANSION and shard.version > 1:
        # A frame that repeats the last takes a few bytes at any size.
        row_bytes = sum(
            4 * _MAX_EXPANSION if shard.frames(c.name) else c.row_bytes for c in shard.columns
        )
    if shard.rows * row_bytes > size * _MAX_EXPANSION:
        raise damaged(where, "its manifest claims more bytes than the file can hold")
    return shard


def mentioned_ids(folder: Folder, name: str, ids: Iterable[str]) -> bool:
    """False if a shard surely holds none of these episodes. It parses nothing."""
    tail, size = folder.tail(name, 2**10)
    found = locator.find(tail, size, at_end=False)
    if found is None or found.size > MAX_MANIFEST_BYTES:
        return True
    manifest = folder.read(name, found.offset, found.size)
    return any(f'"{key}"'.encode() in manifest for key in ids)


def _rewritten(where: str, problem: str) -> RewrittenShardError:
    return RewrittenShardError(
        f"{where} {problem}: it is cut off, or another tool wrote or rewrote it. `collector "
        f"convert` imports a file that its own library still reads; restore any other from a "
        f"copy, or move it out of the folder.",
        path=where,
    )


def try_open(folder: Folder, name: str) -> Shard | CollectorError | None:
    """Return the shard, or why it does not open; None if the name is that of a subfolder."""
    try:
        if folder.concurrency == 1:
            return open_shard(folder, name)
        with remembering():
            return open_shard(folder, name)
    except StorageError as error:
        if not isinstance(error, NotFoundError) and name in folder.subfolders():
            return None
        return error
    except CollectorError as error:
        return error


def try_open_all(folder: Folder, names: list[str]) -> list[Shard | CollectorError | None]:
    return concurrently([folder], lambda name: try_open(folder, name), names)
