"""Parquet shards: one row a step, one data page a block.

pyarrow writes them. Every column is required and plainly encoded, so a decoded page ends in its
values, and the block reader needs no Parquet library.
"""

import base64
import math
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from collector._types import Array, Arrays
from collector.errors import CorruptShardError
from collector.formats import locator
from collector.formats.base import (
    LIGHT_BLOCK_BYTES,
    LIGHT_BLOCK_ROWS,
    Builder,
    BuildOptions,
    Container,
    EncodeManifest,
    ShardRows,
    row_slices,
)
from collector.formats.containers.arrow import open_arrow
from collector.formats.parquet.join import JoinedFile, RowGroup
from collector.formats.parquet.thrift import Page, data_pages
from collector.schema.columns import MANIFEST_NAME, Column
from collector.schema.manifest import BlockTable
from collector.schema.records import Part
from collector.storage import codecs, encodings

#: Bounds the memory of writing one, and keeps Arrow's 32-bit offsets far from their limit.
ROW_GROUP_BYTES = 2**23
#: The least that is worth a row group and a thread of its own.
_SHARE_BYTES = 2**21
_LEVELS = {"zstd": codecs.ZSTD_LEVEL, "lz4": 9}
_INDEX = (pa.field("episode_id", pa.string(), False), pa.field("step", pa.int64(), False))
_ID_TYPE = pa.dictionary(pa.int32(), pa.string())


class ParquetBuilder(Builder):
    side_by_side = True

    def __init__(self, columns: Sequence[Column], options: BuildOptions) -> None:
        super().__init__(columns, options)
        fields = [pa.field(column.name, _arrow_type(column), False) for column in columns]
        # Ids go in as a dictionary, which spares hashing each row's, and come out as strings.
        self._schema = pa.schema([*fields, _INDEX[0].with_type(_ID_TYPE), _INDEX[1]])
        self._stored_schema = base64.b64encode(pa.schema([*fields, *_INDEX]).serialize())
        # A page closes when, after a batch of rows, it has reached the page size. With these two
        # numbers each heavy column closes its pages at its own block length, and light ones later.
        heavy = [(options.rows_per_block(c.row_bytes), c.row_bytes) for c in columns if c.heavy]
        self._longest_block = max((rows for rows, _ in heavy), default=0)
        self._settings: dict[str, Any] = {
            "compression": options.codec,
            "compression_level": _LEVELS[options.codec],
            "use_dictionary": ["episode_id"],
            "column_encoding": {"step": "DELTA_BINARY_PACKED"},
            "write_statistics": ["episode_id", "step"]
            + [c.name for c in columns if not c.shape and not c.text],
            "store_schema": False,
            "data_page_version": "1.0",
            "data_page_size": min((rows * size for rows, size in heavy), default=LIGHT_BLOCK_BYTES),
            "write_batch_size": min((rows for rows, _ in heavy), default=1024),
            "max_rows_per_page": max([LIGHT_BLOCK_ROWS, *(rows for rows, _ in heavy)]),
            "write_page_index": True,  # It makes pages of lists start at the start of a row.
        }
        self._joined = JoinedFile()
        self._blocks = [array("q") for _ in columns]

    def add(self, *runs: ShardRows) -> None:
        pool, added = self.options.pool, [array("q") for _ in self.columns]
        threads = max(1, pool.threads // len(runs))
        tables = [table for run in runs for table in self._tables(*run, threads)]
        with self._joined.all_or_nothing():
            for turn in row_slices(len(tables), pool.threads):
                for group, listed in pool.map(self._write, tables[turn]):
                    start = self._joined.append(group)
                    for blocks, pages in zip(added, listed, strict=True):
                        for offset, *rest in pages:
                            blocks.extend((start + offset, *rest))
        for blocks, more in zip(self._blocks, added, strict=True):
            blocks.extend(more)
        self.size = self._joined.file.tell()

    def _tables(self, arrays: Arrays, parts: Sequence[Part], threads: int) -> Iterator[pa.Table]:
        """A table for each row group."""
        lengths = np.array([part.rows for part in parts])
        total = int(lengths.sum())
        shift = np.array([part.start for part in parts]) - (lengths.cumsum() - lengths)
        steps = np.arange(total, dtype=np.int64) + np.repeat(shift, lengths)
        # The parts of one episode may follow each other, and a dictionary holds an id once.
        numbers: dict[str, int] = {}
        owners = np.array([numbers.setdefault(p.id, len(numbers)) for p in parts], np.int32)
        owners, ids = owners.repeat(lengths), _strings(list(numbers))
        size = 64 * total + sum(values.nbytes for values in arrays.values())
        for rows in self._row_groups(total, size, threads):
            columns = [_to_arrow(column, arrays[column.name][rows]) for column in self.columns]
            columns += [pa.DictionaryArray.from_arrays(_numbers(owners[rows]), ids)]
            yield pa.Table.from_arrays([*columns, _numbers(steps[rows])], schema=self._schema)

    def _write(self, table: pa.Table) -> tuple[RowGroup, list[list[list[int]]]]:
        sink = pa.BufferOutputStream()
        with pq.ParquetWriter(sink, self._schema, **self._settings) as writer:
            writer.write_table(table, len(table))
        group = RowGroup(memoryview(sink.getvalue()).cast("B"))
        return group, self._list_pages(group)

    def _row_groups(self, rows: int, size: int, threads: int) -> list[slice]:
        """Frames are shared among the threads, in whole blocks."""
        most = max(1, ROW_GROUP_BYTES * rows // size)
        shares = min(threads, size // _SHARE_BYTES)
        if shares > 1 and (block := self._longest_block):
            most = min(most, math.ceil(rows / shares / block) * block)
        return row_slices(rows, most)

    def _list_pages(self, group: RowGroup) -> list[list[list[int]]]:
        """For each column its blocks, with their offsets within the row group."""
        pages, listed = data_pages(group.pages, 0, len(group.pages)), []
        for column in self.columns:
            per_row = 1 if column.heavy else max(1, math.prod(column.shape))
            left, blocks = group.rows, []
            while left > 0:
                page = next(pages)
                count, split = divmod(page.values, per_row)
                left -= count
                if split or left < 0:
                    raise CorruptShardError(f"pyarrow split a row of column {column.name!r}.")
                if count and 0 not in column.shape:
                    data = group.pages[page.offset : page.offset + page.size]
                    skip, crc = self._levels_size(column, page, count, data), codecs.crc32(data)
                    blocks.append([page.offset, page.size, crc, count, page.decoded, skip])
            listed.append(blocks)
        return listed

    def _levels_size(self, column: Column, page: Page, rows: int, data: memoryview) -> int:
        """The bytes that a page of lists spends on their structure, before its values."""
        if not column.text:
            return page.decoded - encodings.least_bytes(_encoding(column), column, 0, rows)
        skip = 0
        if column.shape:
            plain = codecs.decode(self.options.codec, bytes(data), page.decoded)
            for _ in ("repetition", "definition"):
                skip += 4 + int.from_bytes(plain[skip : skip + 4].tobytes(), "little")
        return skip

    def finish(self, encode_manifest: EncodeManifest) -> bytes:
        layouts = [
            BlockTable(self.options.codec, _encoding(column), blocks)
            for column, blocks in zip(self.columns, self._blocks, strict=True)
        ]
        file = self._joined.file
        manifest, start = encode_manifest(layouts), file.tell()
        ours = {MANIFEST_NAME: manifest, "collector_locator": locator.PLACEHOLDER}
        footer = self._joined.finish({"ARROW:schema": self._stored_schema, **ours})
        offset, position = footer.index(manifest), footer.rindex(locator.PLACEHOLDER)
        return locator.seal(file, manifest, start + offset, start + position)


def _encoding(column: Column) -> str:
    if column.text:
        return "strings"
    if column.heavy:
        return "raw"
    if column.dtype.kind == "b":
        return "bits"
    return "int32" if column.dtype.kind in "iu" and column.dtype.itemsize < 4 else "raw"


def _arrow_type(column: Column) -> pa.DataType:
    if column.heavy:
        return pa.binary(column.row_bytes)
    kind = pa.string() if column.text else pa.from_numpy_dtype(column.dtype)
    if 0 in column.shape:  # Parquet readers refuse a fixed-size list of nothing.
        return pa.list_(pa.field("element", kind, False))
    for size in reversed(column.shape):
        kind = pa.list_(pa.field("element", kind, False), size)
    return kind


# Arrays are built from buffers: that copies nothing, and pa.array would import pandas.
def _numbers(values: Array) -> pa.Array:
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    buffer = pa.py_buffer(codecs.as_bytes(data))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), values.size, [None, buffer])


def _strings(items: list[str]) -> pa.Array:
    encoded = [item.encode() for item in items]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(items), buffers)


def _to_arrow(column: Column, values: Array) -> pa.Array:
    kind, rows = _arrow_type(column), len(values)
    if column.heavy:
        return pa.Array.from_buffers(kind, rows, [None, pa.py_buffer(codecs.as_bytes(values))])
    result = _strings(values.ravel().tolist()) if column.text else _numbers(values.ravel())
    if 0 in column.shape:
        offsets = pa.py_buffer(np.zeros(rows + 1, np.int32))
        return pa.Array.from_buffers(kind, rows, [None, offsets], children=[result])
    for size in reversed(column.shape):
        kind = pa.list_(pa.field("element", result.type, False), size)
        result = pa.Array.from_buffers(kind, len(result) // size, [None], children=[result])
    return result


def stored_manifest(file: BinaryIO) -> bytes | None:
    manifest: bytes | None = (pq.read_metadata(file).metadata or {}).get(MANIFEST_NAME.encode())
    return manifest


FORMAT = Container(ParquetBuilder, open_arrow, stored_manifest)
