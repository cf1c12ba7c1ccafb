"""Shards that another tool rewrote: their blocks are stale, so the stock reader is used."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from datetime import datetime
from itertools import accumulate

import numpy as np

from collector.check.integrity import check_bytes, compare_with_stock, stock_bytes
from collector.errors import ConversionError, CorruptShardError, NotFoundError
from collector.formats.containers.arrays import NamedArrays, OpenFiles, left_out
from collector.formats.containers.lazy import (
    Columns,
    LazyColumn,
    as_column,
    blocks,
    length,
    true_rows,
)
from collector.formats.containers.path import SourcePath
from collector.formats.frames.reader import PacketReader
from collector.formats.registry import FORMATS, Format, format_of
from collector.formats.shard import BlockShard, Shard
from collector.formats.unbroken import is_flat
from collector.read.shard_reads import read_shard
from collector.schema.columns import (
    FLAG_COLUMNS,
    FLAGS,
    MANIFEST_NAME,
    Column,
    always_optional,
    is_step,
)
from collector.schema.manifest import Manifest, decode_manifest
from collector.schema.records import ID_PATTERN, Part, to_microseconds
from collector.storage.blocks import BlockReader
from collector.storage.cache import BlockCache
from collector.storage.column_reader import ColumnReader, Wanted
from collector.storage.folder import Folder


def open_stock(file: SourcePath) -> AbstractContextManager[NamedArrays]:
    return (format_of(file.name) or FORMATS["hdf5"]).container.open_arrays(file)


def looks_ours(arrays: NamedArrays) -> bool:
    """Whether a file without a valid manifest has the columns of a shard."""
    names = arrays.names()
    if MANIFEST_NAME in names:
        return True
    return {*FLAGS, "reward"} <= names and not any(
        (column[0:1] != np.zeros((), column.dtype)).any()
        for name, column in arrays.columns.items()
        if is_step(name)
    )


def is_edited(shard: Shard, *, force: bool) -> bool:
    """Whether a shard that opens was changed in place, as h5py can without changing its size.

    Raises where damage is as likely as an edit, unless `force` says that it is one.
    """
    if not isinstance(shard, BlockShard) or not (force or shard.format.name == "hdf5"):
        return False
    try:
        check_bytes(shard)
        return False
    except NotFoundError:  # Housekeeping replaced it, and the dataset will find its successor.
        return False
    except CorruptShardError:
        if force:
            return True
    try:
        for column in shard.columns:
            step = max(1, (4 << 20) // max(column.row_bytes, 1))
            for start in range(0, shard.rows, step):
                read_shard(shard, column, start, min(start + step, shard.rows))
    except CorruptShardError:
        # gzip chunks have a checksum of their own, which an edit keeps right and damage does not.
        if all(layout.codec == "zlib" for layout in shard.layouts):
            return True
    else:
        with suppress(CorruptShardError):
            compare_with_stock(shard)
            return False
    raise CorruptShardError(
        f"{shard.where} has changed since it was written. If it was edited on purpose, read it "
        "with --from rewritten; if not, it is damaged: restore it, or move it out of the folder.",
        path=shard.where,
    )


class StockShard(Shard):
    """The records come from the manifest where it survived, else from the rows themselves.

    `like` has the columns of the folder's other shards, which give Parquet's bytes a shape.
    """

    version = 1

    def __init__(
        self,
        folder: Folder,
        file: SourcePath,
        files: OpenFiles,
        like: Mapping[str, Column],
        notes: list[str],
    ) -> None:
        format = format_of(file.name)
        if format is None:
            raise ConversionError(f"{file} is not named like a shard.")
        self._file = file
        found = files.columns(file)
        notes += files.arrays(file).notes()
        manifest = _manifest(file, format)
        found.pop(MANIFEST_NAME, None)
        if missing := [name for name in (*FLAGS, "reward") if name not in found]:
            raise ConversionError(
                f"{file} is not a shard: it has no column {missing[0]!r}. Move it out of the "
                "folder, and convert it on its own."
            )
        rows = length(found["reward"])
        self._flat = _flat_readers(folder, file, files.arrays(file), manifest, rows)
        found = {name: column for name, column in found.items() if name not in self._flat}
        uneven = [name for name, column in found.items() if length(column) != rows]
        if manifest and (needed := [c.name for c in manifest.columns if c.name in uneven]):
            raise ConversionError(
                f"{file}: {needed[0]!r} does not have the {rows} rows of 'reward'."
            )
        notes += left_out(uneven, "not one value a row")
        parts = list(self._parts(found, manifest, notes))
        like = (
            {**like, **{column.name: column for column in manifest.columns}} if manifest else like
        )
        self._values = {
            name: _typed(column, like.get(name), notes, name)
            for name, column in found.items()
            if name not in ("episode_id", "step", *FLAGS, *uneven)
        }
        columns = [
            replace(like[n], dtype=c.dtype, shape=c.shape[1:])
            if n in like
            else Column(n, c.dtype, c.shape[1:], always_optional(n))
            for n, c in self._values.items()
        ]
        columns += [reader.column for reader in self._flat.values()]
        super().__init__(folder, file.name, format, file.size(), (*columns, *FLAG_COLUMNS), parts)
        self.replaces = manifest.replaces if manifest else ()

    def _parts(self, found: Columns, manifest: Manifest | None, notes: list[str]) -> Iterator[Part]:
        rows = length(found["reward"])
        firsts, lasts, terminals = (set(true_rows(found[name]).tolist()) for name in FLAGS)
        known = manifest.parts if manifest else ()
        runs = self._runs(found, known, firsts, lasts) if rows else []
        records = {part.id: part for part in known}
        for (row, key, start), (end, _, _) in zip(runs, [*runs[1:], (rows, None, 0)], strict=False):
            last, terminal = end - 1 in lasts, end - 1 in terminals
            if (part := records.get(key or "")) is None:
                note = (
                    "Not carried: the seeds, metadata and dates of episodes whose record the "
                    "rewriting tool dropped, and whether they were truncated."
                )
                notes += [note] * (note not in notes)
                if key is None or not ID_PATTERN.fullmatch(key):
                    content = found["reward"][row : min(end, row + 4096)].tobytes()
                    seed = f"{self._file.name} {self._file.size()} {row} {key}".encode() + content
                    key = hashlib.blake2b(seed, digest_size=16).hexdigest()
                ending = (True, False) if terminal else (False, None if last else False)
                part = Part(
                    key,
                    _created(self._file) + row,
                    0,
                    0,
                    last,
                    0,
                    0.0,
                    *ending,
                    None,
                    None,
                    {},
                    None,
                )
            part = part._replace(start=start, rows=end - row, last=last)
            if last and terminal != bool(part.terminated):
                part = part._replace(terminated=terminal)
            yield part if last else part._replace(terminated=False, truncated=False)

    def _runs(
        self, found: Columns, known: Sequence[Part], firsts: set[int], lasts: set[int]
    ) -> list[tuple[int, str | None, int]]:
        """For each run of one episode's rows: its first row, its id, and its row in the episode."""
        rows = length(found["reward"])
        runs: list[tuple[int, str | None, int]] = []
        if "episode_id" in found and "step" in found:
            for offset, keys in blocks(found["episode_id"]):
                steps = found["step"][offset : offset + len(keys)].astype(np.int64)
                changes = np.flatnonzero((keys[1:] != keys[:-1]) | (np.diff(steps) != 1)) + 1
                for at in (0, *changes.tolist()):
                    row, key, step = offset + at, str(keys[at]), int(steps[at])
                    if not runs or (key, step) != (runs[-1][1], runs[-1][2] + row - runs[-1][0]):
                        runs.append((row, key, step))
            return runs
        starts = np.cumsum([0, *(part.rows for part in known)]).tolist()
        runs = [(row, part.id, part.start) for row, part in zip(starts, known, strict=False)]
        if starts[-1] == rows and firsts == {row for row, _, start in runs if not start}:
            return runs
        if 0 not in firsts or any(row + 1 not in firsts for row in lasts - {rows - 1}):
            raise ConversionError(
                f"{self._file} has rows of an episode whose start it lacks, and no manifest says "
                "which. Convert it on its own with --from table --alignment into."
            )
        return [(row, None, 0) for row in sorted(firsts)]

    def stored_bytes(self, name: str) -> int:
        return 0

    def _open_column(self, index: int) -> ColumnReader:
        column = self.columns[index]
        return self._flat.get(column.name) or _StockColumnReader(column, self._values[column.name])


class _StockColumnReader(ColumnReader):
    def __init__(self, column: Column, values: LazyColumn) -> None:
        super().__init__(column, [0, length(values)])
        self._values = values

    def fill(self, block: int, wanted: Sequence[Wanted], cache: BlockCache | None) -> None:
        for row, step, out in wanted:
            values = self._values[row : row + (len(out) - 1) * step + 1][::step]
            if np.ma.is_masked(values):
                raise ConversionError(f"The rewritten column {self.column.name!r} holds nulls.")
            out[...] = values


class _FlatReader(ColumnReader):
    """Finds blocks in the bytes that the stock reader gave. Their checksums still apply."""

    def __init__(self, blocks: BlockReader, data: bytes) -> None:
        super().__init__(blocks.column, blocks.starts)
        self._blocks, self._data = blocks, memoryview(data)
        sizes = (blocks.byte_range(block)[1] for block in range(len(blocks.starts) - 1))
        self._offsets = [0, *accumulate(sizes)]

    def fill(self, block: int, wanted: Sequence[Wanted], cache: BlockCache | None) -> None:
        stored = self._data[self._offsets[block] : self._offsets[block + 1]]
        self._blocks.decode(block, stored, wanted)


def _flat_readers(
    folder: Folder, file: SourcePath, stock: NamedArrays, manifest: Manifest | None, rows: int
) -> dict[str, ColumnReader]:
    """For the columns that only the manifest can turn into rows, such as encoded frames."""
    readers: dict[str, ColumnReader] = {}
    for column, layout in zip(manifest.columns, manifest.layouts, strict=True) if manifest else ():
        if is_flat(file.suffix[1:], layout) and column.name in stock.columns:
            kind = PacketReader if layout.encoding == "packets" else BlockReader
            blocks = kind(folder, file.name, 2**62, rows, column, layout)
            readers[column.name] = _FlatReader(blocks, stock_bytes(file, stock, column.name))
    return readers


def _manifest(file: SourcePath, format: Format) -> Manifest | None:
    with file.open() as handle, file.reading():
        data = format.container.stored_manifest(handle)
    return None if data is None else decode_manifest(data, str(file))


def _created(file: SourcePath) -> int:
    """The time in a shard's name, in microseconds."""
    with suppress(ValueError):
        return max(0, to_microseconds(datetime.strptime(file.name[:15], "%Y%m%dT%H%M%S")))
    return 0


def _typed(values: LazyColumn, like: Column | None, notes: list[str], name: str) -> LazyColumn:
    is_bytes = values.dtype == np.uint8 and len(values.shape) == 2
    if like is None:
        if is_bytes and values.shape[1] >= 1024:
            notes.append(f"The shape of {name!r} went with the manifest: its rows are flat bytes.")
        return values
    return as_column(values, like)
