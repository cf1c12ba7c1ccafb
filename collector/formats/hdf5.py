"""HDF5 shards: one dataset a column, the episodes end to end, one chunk a block."""

import functools
import io
import itertools
import math
from array import array
from collections.abc import Sequence
from typing import Any, BinaryIO, cast

import h5py
import numpy as np

from collector._types import Array
from collector.formats import locator
from collector.formats.base import (
    UNCOMPRESSED,
    Builder,
    BuildOptions,
    Container,
    EncodeManifest,
    ShardRows,
    row_slices,
)
from collector.formats.containers.hdf5 import ZSTD_FILTER, open_hdf5
from collector.formats.frames.packets import Packets, join_rows, rows_size
from collector.formats.text_rows import TextRows, in_blocks, padded_width
from collector.formats.unbroken import Unbroken, flat_text, flat_text_rows, unbroken
from collector.schema.columns import MANIFEST_NAME, Column
from collector.schema.manifest import BlockTable
from collector.storage import codecs
from collector.storage.folder import Buffer

_FILTERS: dict[str, dict[str, Any]] = {
    "zlib": {"compression": "gzip", "compression_opts": codecs.DEFLATE_LEVEL},
    "zstd": {"compression": ZSTD_FILTER, "allow_unknown_filter": True},
}
#: So many chunks of text are padded, and then compressed, at a time.
_TEXT_CHUNKS = 16


class Hdf5Builder(Builder):
    def __init__(self, columns: Sequence[Column], options: BuildOptions) -> None:
        super().__init__(columns, options)
        self._rows = 0
        self._chunks: dict[str, list[Buffer]] = {column.name: [] for column in columns}
        # Rows that fill no chunk yet, and all that is not stored in chunks.
        self._rest: dict[str, list[Any]] = {c.name: [] for c in columns if not c.text}
        self._texts: dict[str, list[TextRows]] = {c.name: [] for c in columns if c.text}
        self._codec = "zlib" if options.codec == UNCOMPRESSED else options.codec

    def add(self, *runs: ShardRows) -> None:
        ((arrays, parts),) = runs
        done = {}
        for column in self.columns:
            values = arrays[column.name]
            chunked = column.row_bytes and self.options.codec != UNCOMPRESSED
            if chunked and not isinstance(values, Packets):
                done[column.name] = self._compress_full_chunks(column, values)
        texts = {name: TextRows.of(cast(Array, arrays[name])) for name in self._texts}
        for name, piece in texts.items():
            self._texts[name].append(piece)
            self.size += piece.size  # Text that is not padded is not compressed either.
        for name, rest in self._rest.items():
            if name in done:
                chunks, self._rest[name] = done[name]
                self.size += sum(map(len, chunks)) + _nbytes(self._rest[name]) - _nbytes(rest)
                self._chunks[name] += chunks
            else:
                rest.append(arrays[name])
                self.size += _nbytes(rest[-1:])
        self._rows += sum(part.rows for part in parts)

    def _compress_full_chunks(
        self, column: Column, values: Array
    ) -> tuple[list[Buffer], list[Array]]:
        rest, step = self._rest[column.name], self.options.rows_per_block(column.row_bytes)
        missing = step - sum(map(len, rest))
        if len(values) < missing:
            return [], [*rest, values.copy()]
        end = len(values) - (len(values) - missing) % step
        full = [np.concatenate([*rest, values[:missing]])]
        full += [values[start : start + step] for start in range(missing, end, step)]
        return self._compress(full), [values[end:].copy()]

    def _compress(self, chunks: Sequence[Array]) -> list[Buffer]:
        compress = functools.partial(codecs.compress, self._codec)
        return self.options.pool.map(compress, [codecs.as_bytes(chunk) for chunk in chunks])

    def finish(self, encode_manifest: EncodeManifest) -> list[Buffer]:
        file = io.BytesIO()
        with h5py.File(file, "w") as h5:
            manifest = encode_manifest([self._write_column(h5, column) for column in self.columns])
            offset = h5.create_dataset(MANIFEST_NAME, data=np.bytes_(manifest)).id.get_offset()
        # HDF5 ignores what follows its end, and cuts it off when it closes a file that it may have
        # changed. So the locator is gone from any shard that was opened for writing.
        # No copy is made. A view from getbuffer() would fail when collected in a cycle, on 3.13.
        return locator.seal([file.getvalue()], b"", manifest, offset)

    def _write_column(self, h5: h5py.File, column: Column) -> BlockTable:
        if column.text:
            return self._write_text(h5, column, self._texts[column.name])
        values = join_rows(self._rest[column.name])
        if (whole := unbroken(column, values, self.options)) is not None:
            return _write_unbroken(h5, column, whole)
        step = min(self._rows, self.options.rows_per_block(column.row_bytes))
        last = [_filled(cast(Array, values), step)] if len(values) and column.row_bytes else []
        chunks = self._chunks[column.name] + self._compress(last)
        blocks = self._write_chunks(h5, column, column.dtype, step, chunks)
        return BlockTable(self._codec, "raw", blocks)

    def _write_text(self, h5: h5py.File, column: Column, pieces: list[TextRows]) -> BlockTable:
        if (width := padded_width(pieces)) is None:
            step = flat_text_rows(
                self._rows, sum(piece.size + 4 * piece.values for piece in pieces)
            )
            runs = in_blocks(pieces, column.shape, step)
            return _write_unbroken(h5, column, flat_text(runs, column.shape))
        step = min(self._rows, self.options.rows_per_block(math.prod(column.shape) * width))
        rows = (
            _filled(np.array(values, f"S{width}").reshape(-1, *column.shape), step)
            for values in in_blocks(pieces, column.shape, step)
        )
        chunks: list[Buffer] = []
        while some := list(itertools.islice(rows, _TEXT_CHUNKS)):
            chunks += self._compress(some)
        blocks = self._write_chunks(h5, column, h5py.string_dtype("utf-8", width), step, chunks)
        return BlockTable(self._codec, "utf8", blocks, width)

    def _write_chunks(
        self, h5: h5py.File, column: Column, dtype: np.dtype, step: int, chunks: Sequence[Buffer]
    ) -> "array[int]":
        """Each chunk has `step` rows. Returns the table of the blocks."""
        shape, blocks = (self._rows, *column.shape), array("q")
        if 0 in column.shape:
            h5.create_dataset(column.name, shape, dtype)
            return blocks
        row_bytes = math.prod(column.shape) * dtype.itemsize
        dataset = h5.create_dataset(
            column.name, shape, dtype, chunks=(step, *column.shape), **_FILTERS[self._codec]
        )
        for number, chunk in enumerate(chunks):
            dataset.id.write_direct_chunk((number * step, *[0] * len(column.shape)), chunk)
        offsets: dict[int, int] = {}
        dataset.id.chunk_iter(lambda at: offsets.update({at.chunk_offset[0]: at.byte_offset}))
        for rows, chunk in zip(row_slices(self._rows, step), chunks, strict=True):
            count, crc = rows.stop - rows.start, codecs.crc32(chunk)
            blocks.extend((offsets[rows.start], len(chunk), crc, count, step * row_bytes, 0))
        return blocks


def _write_unbroken(h5: h5py.File, column: Column, whole: Unbroken) -> BlockTable:
    return whole.placed(h5.create_dataset(column.name, data=whole.values).id.get_offset())


def _filled(rows: Array, step: int) -> Array:
    """A chunk always has `step` rows, also the last."""
    return np.concatenate([rows, np.zeros((step - len(rows), *rows.shape[1:]), rows.dtype)])


def _nbytes(pieces: Sequence[Array | Packets]) -> int:
    return sum(map(rows_size, pieces))


def stored_manifest(file: BinaryIO) -> bytes | None:
    with h5py.File(file, "r") as h5:
        return bytes(h5[MANIFEST_NAME][()]) if MANIFEST_NAME in h5 else None


FORMAT = Container(Hdf5Builder, open_hdf5, stored_manifest)
