"""Parquet shards: one row a step, one data page a block.

pyarrow writes them. Every column is required and plainly encoded, so a decoded page ends in its
values, and the block reader needs no Parquet library.
"""

import base64
import math
from array import array
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from collector._types import Array
from collector.errors import CorruptShardError
from collector.formats import locator
from collector.formats.base import (
    LIGHT_BLOCK_BYTES,
    LIGHT_BLOCK_ROWS,
    UNCOMPRESSED,
    Builder,
    BuildOptions,
    Container,
    EncodeManifest,
    ShardRows,
    row_slices,
)
from collector.formats.containers.arrow import open_arrow
from collector.formats.frames.packets import FrameFormat, Packets, mean_psnr, rows_size
from collector.formats.parquet import lists
from collector.formats.parquet.join import JoinedFile, RowGroup
from collector.formats.parquet.thrift import Page, data_pages
from collector.formats.unbroken import Block, block_table, moved, packet_blocks, packet_layout
from collector.schema.columns import MANIFEST_NAME, Column
from collector.schema.manifest import BlockTable
from collector.schema.records import Part
from collector.storage import codecs, encodings
from collector.storage.folder import Buffer

#: Bounds the memory of writing one, and keeps Arrow's 32-bit offsets far from their limit.
ROW_GROUP_BYTES = 2**23
#: The least that is worth a row group and a thread of its own.
_SHARE_BYTES = 2**21
_LEVELS = {"zstd": codecs.ZSTD_LEVEL, "lz4": lists.LZ4_LEVEL}
_INDEX = (pa.field("episode_id", pa.string(), False), pa.field("step", pa.int64(), False))
_ID_TYPE = pa.dictionary(pa.int32(), pa.string())


#: With these, a column has one uncompressed page in a row group, and blocks are ranges of it.
_ONE_PAGE = {
    "compression": "none",
    "compression_level": None,
    "data_page_size": 2**30,
    "max_rows_per_page": 2**30,
    "write_batch_size": 2**20,
}


class _Rows(NamedTuple):
    """A row group. In `table`, encoded columns and lists of numbers only have empty values."""

    table: pa.Table
    packets: dict[str, Packets]
    lists: dict[str, Array]


class ParquetBuilder(Builder):
    side_by_side = True

    def __init__(self, columns: Sequence[Column], options: BuildOptions) -> None:
        super().__init__(columns, options)
        self._formats: dict[str, FrameFormat] = {}
        #: For each encoded column, the PSNR of each run of rows and their number.
        self._measured: dict[str, list[tuple[float | None, int]]] = {}
        self._joined = JoinedFile()
        self._blocks = [array("q") for _ in columns]

    def _prepare(self, encoded: Collection[str]) -> None:
        columns, options = [c for c in self.columns if c.name not in encoded], self.options
        types = {c.name: _arrow_type(c) for c in columns}
        fields = [pa.field(c.name, types.get(c.name, pa.binary()), False) for c in self.columns]
        # Ids go in as a dictionary, which spares hashing each row's, and come out as strings.
        self._lists = {c.name: lists.empty_lists(c, 0).type for c in columns if lists.suits(c)}
        written = [field.with_type(self._lists.get(field.name, field.type)) for field in fields]
        self._schema = pa.schema([*written, _INDEX[0].with_type(_ID_TYPE), _INDEX[1]])
        self._stored_schema = base64.b64encode(pa.schema([*fields, *_INDEX]).serialize())
        # A page closes when, after a batch of rows, it has reached the page size. With these two
        # numbers each heavy column closes its pages at its own block length, and light ones later.
        heavy = [(options.rows_per_block(c.row_bytes), c.row_bytes) for c in columns if c.heavy]
        self._longest_block = max((rows for rows, _ in heavy), default=0)
        self._settings: dict[str, Any] = {
            "compression": options.codec,
            "compression_level": _LEVELS.get(options.codec),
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
        if options.codec == UNCOMPRESSED:
            self._settings |= _ONE_PAGE

    def add(self, *runs: ShardRows) -> None:
        if not self.size:
            self._formats = {n: v.format for n, v in runs[0][0].items() if isinstance(v, Packets)}
            self._prepare(self._formats)
        pool = self.options.pool
        threads = max(1, pool.threads // len(runs))
        groups = [rows for run in runs for rows in self._tables(*run, threads)]
        for group, listed in pool.map(self._write, groups):
            starts = self._joined.append(group)
            for blocks, added, start in zip(self._blocks, listed, starts, strict=False):
                blocks.extend(moved(added, start))
        for name, packets in (item for rows in groups for item in rows.packets.items()):
            self._measured.setdefault(name, []).append((packets.psnr, len(packets)))
        self.size = self._joined.size

    def _tables(
        self, arrays: Mapping[str, Array | Packets], parts: Sequence[Part], threads: int
    ) -> Iterator[_Rows]:
        lengths = np.array([part.rows for part in parts])
        total = int(lengths.sum())
        shift = np.array([part.start for part in parts]) - (lengths.cumsum() - lengths)
        steps = np.arange(total, dtype=np.int64) + np.repeat(shift, lengths)
        # The parts of one episode may follow each other, and a dictionary holds an id once.
        numbers: dict[str, int] = {}
        owners = np.array([numbers.setdefault(p.id, len(numbers)) for p in parts], np.int32)
        owners, ids = owners.repeat(lengths), _strings(list(numbers))
        size = 64 * total + sum(map(rows_size, arrays.values()))
        slices = self._row_groups(total, size, threads)
        if self._formats:  # No block may be cut, and none crosses the end of a part.
            ends = lengths.cumsum()
            stops = np.unique(ends[ends.searchsorted([rows.stop for rows in slices])]).tolist()
            slices = list(map(slice, [0, *stops], stops))
        for rows in slices:
            by_column = {column: arrays[column.name][rows] for column in self.columns}
            listed = {c.name: np.asarray(v) for c, v in by_column.items() if c.name in self._lists}
            columns = [
                lists.empty_lists(c, len(v)) if c.name in listed else _to_arrow(c, v)
                for c, v in by_column.items()
            ]
            columns += [pa.DictionaryArray.from_arrays(_numbers(owners[rows]), ids)]
            table = pa.Table.from_arrays([*columns, _numbers(steps[rows])], schema=self._schema)
            packets = {c.name: v for c, v in by_column.items() if isinstance(v, Packets)}
            yield _Rows(table, packets, listed)

    def _write(self, rows: _Rows) -> tuple[RowGroup, list["array[int]"]]:
        """Return the row group, and each column's blocks with their offsets within its chunk."""
        group, listed = _row_group(rows.table, self._settings), []
        for number, column in enumerate(self.columns):
            if (numbers := rows.lists.get(column.name)) is not None:
                step, like = (
                    self.options.rows_per_block(column.row_bytes),
                    group.chunks[number].metadata,
                )
                chunk, blocks = lists.column_chunk(column, numbers, self.options.codec, step, like)
                group.chunks[number] = chunk
                listed.append(blocks)
                continue
            if (packets := rows.packets.get(column.name)) is None:
                pages = memoryview(group.chunks[number].pieces[0])
                listed.append(self._list_pages(column, pages, group.rows))
                continue
            values = _byte_arrays(
                pa.binary(), [v for some in packets.groups for v in some.values()]
            )
            alone = pa.Table.from_arrays([values], schema=pa.schema([self._schema.field(number)]))
            group.chunks[number] = chunk = _row_group(alone, self._settings | _ONE_PAGE).chunks[0]
            (page,) = data_pages(chunk.pieces[0], 0, len(chunk.pieces[0]))
            listed.append(block_table(packet_blocks(packets), page.offset))
        return group, listed

    def _row_groups(self, rows: int, size: int, threads: int) -> list[slice]:
        """Rows are shared evenly among the threads, and frames in whole blocks."""
        most, block = max(1, ROW_GROUP_BYTES * rows // size), self._longest_block or 1
        if (shares := min(threads, size // _SHARE_BYTES)) > 1:
            count = math.ceil(rows / most / shares) * shares
            most = min(most, math.ceil(rows / count / block) * block)
        return row_slices(rows, most)

    def _list_pages(self, column: Column, chunk: memoryview, rows: int) -> "array[int]":
        per_row, blocks = 1 if column.heavy else math.prod(column.shape), array("q")
        for page in data_pages(chunk, 0, len(chunk)) if per_row else ():
            count, split = divmod(page.values, per_row)
            rows -= count
            if split or rows < 0:
                raise CorruptShardError(f"pyarrow split a row of column {column.name!r}.")
            if not count:
                continue
            data = chunk[page.offset : page.offset + page.size]
            skip = self._levels_size(column, page, count, data)
            if self.options.codec == UNCOMPRESSED and not column.text:
                blocks += block_table(self._ranges(column, data[skip:], count), page.offset + skip)
            else:
                blocks.extend(
                    (page.offset, page.size, codecs.crc32(data), count, page.decoded, skip)
                )
        return blocks

    def _ranges(self, column: Column, values: memoryview, rows: int) -> Iterator[Block]:
        """Cut an uncompressed page into blocks. Those of bits must end with a byte."""
        encoding, step = _encoding(column), self.options.rows_per_block(column.row_bytes)
        for block_rows in row_slices(rows, step - step % 8 if encoding == "bits" else step):
            low, high = (
                encodings.least_bytes(encoding, column, 0, n)
                for n in (block_rows.start, block_rows.stop)
            )
            yield values[low:high], block_rows.stop - block_rows.start, 0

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

    def finish(self, encode_manifest: EncodeManifest) -> list[Buffer]:
        manifest = encode_manifest(list(map(self._layout, self.columns, self._blocks)))
        ours = {MANIFEST_NAME: manifest, "collector_locator": locator.PLACEHOLDER}
        ending = self._joined.ending({"ARROW:schema": self._stored_schema, **ours})
        before, _, after = ending.rpartition(locator.PLACEHOLDER)
        offset = self._joined.size + before.index(manifest)
        return locator.seal([*self._joined.pieces, before], after, manifest, offset)

    def _layout(self, column: Column, blocks: "array[int]") -> BlockTable:
        if (format := self._formats.get(column.name)) is None:
            return BlockTable(self.options.codec, _encoding(column), blocks)
        return packet_layout(format, mean_psnr(self._measured[column.name]), blocks)


def _row_group(table: pa.Table, settings: Mapping[str, Any]) -> RowGroup:
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, **settings) as writer:
        writer.write_table(table, len(table))
    return RowGroup(memoryview(sink.getvalue()).cast("B"))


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
    return _byte_arrays(pa.string(), [item.encode() for item in items])


def _byte_arrays(kind: pa.DataType, items: Sequence[Buffer]) -> pa.Array:
    offsets = np.cumsum([0, *map(len, items)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(items))]
    return pa.Array.from_buffers(kind, len(items), buffers)


def _to_arrow(column: Column, values: Array | Packets) -> pa.Array:
    if isinstance(values, Packets):
        return _byte_arrays(pa.binary(), [b""] * len(values))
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
