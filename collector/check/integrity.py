"""Checking one shard: its checksums, its records, and what its stock reader sees."""

import math

import numpy as np

from collector.dataset.conflicts import same_values
from collector.errors import (
    CollectorError,
    ConversionError,
    CorruptShardError,
    MissingDependencyError,
    SchemaError,
    StorageError,
)
from collector.formats import locator
from collector.formats.containers.arrays import NamedArrays
from collector.formats.containers.lazy import LazyColumn, as_column, blocks, whole
from collector.formats.containers.path import SourcePath
from collector.formats.opening import try_open
from collector.formats.shard import BlockShard, Shard
from collector.formats.unbroken import is_flat
from collector.index.joining import stored_parts
from collector.read.shard_reads import read_shard
from collector.schema.columns import FLAGS, NEVER_STORED, Column, row_ranges
from collector.schema.records import flag_arrays, sum_rewards
from collector.storage.blocks import BlockReader, damaged
from collector.storage.cache import stream_cache
from collector.storage.codecs import crc32
from collector.storage.encodings import prefixed
from collector.storage.folder import Folder

ShardTask = tuple[Folder, str]
Outcome = CollectorError | None
_READ_BYTES = 2**24


class NotFiniteError(SchemaError):
    """The file is intact, but a model would learn nothing from such values."""


def check_file(task: ShardTask) -> Outcome:
    """Read one shard in full; return what is wrong with it, if anything."""
    shard = try_open(*task)
    if not isinstance(shard, Shard):
        return shard
    try:
        if isinstance(shard, BlockShard):
            # First, so that a stock reader never sees bytes other than those that were written.
            check_bytes(shard)
            _check_records(shard)
        compare_with_stock(shard)
        _check_finite(shard)
    except CollectorError as error:
        return error
    return None


def _check_finite(shard: Shard) -> None:
    """Depths and other measured pictures may have pixels without a value."""
    found, starts = [], [row for _, _, _, row in stored_parts(shard)]
    with stream_cache() as cache:
        for column in shard.columns:
            is_input = column.role in ("observation", "action") and not column.meaning.measured
            if not is_input or column.optional or column.dtype.kind != "f" or not column.row_bytes:
                continue
            spoiled: set[int] = set()
            for low, high in row_ranges(0, shard.rows, [column], _READ_BYTES):
                values = read_shard(shard, column, low, high, cache).reshape(high - low, -1)
                rows = low + np.flatnonzero(~np.isfinite(values).all(1))
                spoiled.update((np.searchsorted(starts, rows, "right") - 1).tolist())
            if ids := [shard.parts[number].id for number in sorted(spoiled)]:
                more = f" and {len(ids) - 3:,} more" * (len(ids) > 3)
                found.append(f"{column.name!r} in episode {', '.join(ids[:3])}{more}")
    if found:
        raise NotFiniteError(
            f"{shard.where} holds NaN or infinity: {'; '.join(found)}. Leave such episodes out."
        )


def check_bytes(shard: BlockShard) -> None:
    """Raise unless the file is, byte for byte, the one that was written."""
    crc, position = 0, shard.locator.position
    for start, stop in ((0, position), (position + locator.SIZE, shard.size)):
        for offset in range(start, stop, _READ_BYTES):
            crc = crc32(shard.folder.read(shard.name, offset, min(_READ_BYTES, stop - offset)), crc)
    if crc != shard.locator.file_crc:
        raise damaged(shard.where, "the checksum of the file is wrong")


def _check_records(shard: Shard) -> None:
    columns, flags = {column.name: column for column in shard.columns}, flag_arrays(shard.parts)
    for name in FLAGS:
        if not np.array_equal(read_shard(shard, columns[name], 0, shard.rows), flags[name]):
            raise damaged(shard.where, f"column {name!r} contradicts the episode records")
    if "reward" in columns:
        rewards = read_shard(shard, columns["reward"], 0, shard.rows)
        for part, _, _, row in stored_parts(shard):
            part_rewards = rewards[row : row + part.rows]
            if not part.start and math.isfinite(total := sum_rewards(part_rewards)):
                slack = 1e-9 * sum_rewards(np.abs(part_rewards.astype(np.float64)))
                if not abs(total - part.total_reward) <= slack:
                    raise damaged(shard.where, f"the return of episode {part.id} is not its sum")


def compare_with_stock(shard: Shard) -> None:
    """Raise unless the stock reader finds the same columns and values as ours."""
    made_up = FLAGS if shard.version == 0 else ()
    columns = [column for column in shard.columns if column.name not in made_up]
    file = SourcePath.within(shard.folder, shard.name)
    try:
        with shard.format.container.open_arrays(file) as stock:
            names = {*stock.columns, *stock.unreadable} - {*made_up, *NEVER_STORED}
            if names != {column.name for column in columns}:
                raise ValueError("it finds other columns")
            for column in columns:
                reader = shard.reader(column.name)
                if isinstance(reader, BlockReader) and is_flat(shard.format.name, reader.layout):
                    _compare_bytes(shard, reader, stock_bytes(file, stock, column.name))
                else:
                    _compare_column(shard, column, as_column(stock.columns[column.name], column))
    except (CorruptShardError, StorageError, MissingDependencyError):
        raise
    except Exception as error:  # Each library has errors of its own.
        cause = error.__cause__ if isinstance(error, ConversionError) else None
        raise damaged(shard.where, f"its stock reader disagrees ({cause or error})") from error


def stock_bytes(file: SourcePath, stock: NamedArrays, name: str) -> bytes:
    """The blocks of a flat column end to end, as the container's own library finds them."""
    if file.suffix != ".parquet":
        return whole(stock.columns[name]).tobytes()
    import pyarrow.parquet as pq

    with file.open() as handle, file.reading():
        return prefixed(pq.ParquetFile(handle).read([name], use_threads=False)[0].to_pylist())


def _compare_bytes(shard: Shard, reader: BlockReader, stock: bytes) -> None:
    """Also decodes every row."""
    column = reader.column
    if b"".join(data for _, data in reader.stored_blocks(0, len(reader.starts) - 1)) != stock:
        raise ValueError(f"it reads other bytes in column {column.name!r}")
    with stream_cache() as cache:
        for low, high in row_ranges(0, shard.rows, [column], _READ_BYTES):
            read_shard(shard, column, low, high, cache)


def _compare_column(shard: Shard, column: Column, stock: LazyColumn) -> None:
    row = 0
    with stream_cache() as cache:
        for _, theirs in blocks(stock):
            ours = read_shard(shard, column, row, min(row + len(theirs), shard.rows), cache)
            if not column.text:
                theirs = theirs.astype(ours.dtype, casting="equiv", copy=False)
            if not same_values(ours, theirs) or np.ma.is_masked(theirs):
                raise ValueError(f"it reads other values in column {column.name!r}")
            row += len(theirs)
    if row != shard.rows:
        raise ValueError(f"it finds {row} rows in column {column.name!r}, not {shard.rows}")
