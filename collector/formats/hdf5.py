"""HDF5 shards: one dataset a column, the episodes end to end, one chunk a block."""

import contextlib
import functools
import io
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import h5py
import numpy as np

from collector.formats import locator
from collector.formats.base import (
    STOCK_BYTES,
    Builder,
    BuildOptions,
    EncodeManifest,
    Run,
    StockReader,
    row_slices,
)
from collector.schema.columns import MANIFEST_NAME, Column
from collector.schema.manifest import Layout
from collector.storage import codecs
from collector.storage.folder import Buffer

_ZSTD_FILTER = 32015
_FILTERS: dict[str, dict[str, Any]] = {
    "zlib": {"compression": "gzip", "compression_opts": codecs.DEFLATE_LEVEL},
    "zstd": {"compression": _ZSTD_FILTER, "allow_unknown_filter": True},
}


class ShardBuilder(Builder):
    def __init__(self, columns: Sequence[Column], options: BuildOptions) -> None:
        super().__init__(columns, options)
        self._rows = 0
        self._chunks: dict[str, list[Buffer]] = {column.name: [] for column in columns}
        # Rows that fill no chunk yet. Text waits until its width is known.
        self._rest: dict[str, list[np.ndarray]] = {column.name: [] for column in columns}

    def add(self, *runs: Run) -> None:
        ((arrays, parts),) = runs
        done = [self._compress_full_chunks(column, arrays[column.name]) for column in self.columns]
        for column, (chunks, rest) in zip(self.columns, done, strict=True):
            before = self._rest[column.name]
            self.size += sum(map(len, chunks)) + _nbytes(rest) - _nbytes(before)
            self._chunks[column.name] += chunks
            self._rest[column.name] = rest
        self._rows += sum(part.rows for part in parts)

    def _compress_full_chunks(
        self, column: Column, values: np.ndarray
    ) -> tuple[list[Buffer], list[np.ndarray]]:
        rest, step = self._rest[column.name], self.options.rows_per_block(column.row_bytes)
        missing = step - sum(map(len, rest))
        if not column.row_bytes or len(values) < missing:
            return [], [*rest, values.copy()]
        end = len(values) - (len(values) - missing) % step
        full = [np.concatenate([*rest, values[:missing]])]
        full += [values[start : start + step] for start in range(missing, end, step)]
        return self._compress(full), [values[end:].copy()]

    def _compress(self, chunks: Sequence[np.ndarray]) -> list[Buffer]:
        compress = functools.partial(codecs.compress, self.options.codec)
        return self.options.pool.map(compress, [codecs.as_bytes(chunk) for chunk in chunks])

    def finish(self, encode_manifest: EncodeManifest) -> bytes:
        file = io.BytesIO()
        with h5py.File(file, "w") as h5:
            manifest = encode_manifest([self._write_column(h5, column) for column in self.columns])
            offset = h5.create_dataset(MANIFEST_NAME, data=np.bytes_(manifest)).id.get_offset()
        # HDF5 ignores what follows its end, and cuts it off when it closes a file that it may have
        # changed. So the locator is gone from any shard that was opened for writing.
        position = file.seek(0, io.SEEK_END)
        file.write(locator.PLACEHOLDER)
        return locator.seal(file, manifest, offset, position)

    def _write_column(self, h5: h5py.File, column: Column) -> Layout:
        rest, codec = np.concatenate(self._rest[column.name]), self.options.codec
        dtype, encoding, width = column.dtype, "raw", 0
        if column.text:
            encoded = np.array([item.encode() for item in rest.ravel().tolist()], bytes)
            rest, encoding, width = encoded.reshape(rest.shape), "utf8", encoded.dtype.itemsize
            dtype = h5py.string_dtype("utf-8", width)
        shape, blocks = (self._rows, *column.shape), array("q")
        if 0 in column.shape:
            h5.create_dataset(column.name, shape, dtype)
            return Layout(codec, encoding, blocks, width)
        row_bytes = int(np.prod(column.shape)) * dtype.itemsize
        step = min(self._rows, self.options.rows_per_block(row_bytes))
        padding = np.zeros((-len(rest) % step, *column.shape), rest.dtype)
        padded = np.concatenate([rest, padding])
        last = self._compress([padded[rows] for rows in row_slices(len(padded), step)])
        chunks = self._chunks[column.name] + last
        dataset = h5.create_dataset(
            column.name, shape, dtype, chunks=(step, *column.shape), **_FILTERS[codec]
        )
        for number, chunk in enumerate(chunks):
            dataset.id.write_direct_chunk((number * step, *[0] * len(column.shape)), chunk)
        offsets: dict[int, int] = {}
        dataset.id.chunk_iter(lambda at: offsets.update({at.chunk_offset[0]: at.byte_offset}))
        for rows, chunk in zip(row_slices(self._rows, step), chunks, strict=True):
            count, crc = rows.stop - rows.start, codecs.crc32(chunk)
            blocks.extend((offsets[rows.start], len(chunk), crc, count, step * row_bytes, 0))
        return Layout(codec, encoding, blocks, width)


def _nbytes(pieces: Sequence[np.ndarray]) -> int:
    return sum(piece.nbytes for piece in pieces)


class Stock(StockReader):
    def __init__(self, file: BinaryIO) -> None:
        with contextlib.suppress(ImportError):
            import hdf5plugin  # noqa: F401  (importing it registers the zstd filter)
        self._h5 = h5py.File(file, "r")

    def manifest(self) -> bytes | None:
        return bytes(self._h5[MANIFEST_NAME][()]) if MANIFEST_NAME in self._h5 else None

    def names(self) -> list[str]:
        found: list[str] = []
        self._h5.visit(found.append)
        return [n for n in found if n != MANIFEST_NAME and isinstance(self._h5[n], h5py.Dataset)]

    def chunks(self, name: str, column: Column | None = None) -> Iterator[np.ndarray]:
        dataset = self._h5[name]
        text = h5py.check_string_dtype(dataset.dtype) is not None
        if str(_ZSTD_FILTER) in dataset._filters and not h5py.h5z.filter_avail(_ZSTD_FILTER):
            pieces = _zstd_chunks(dataset)
        else:
            row_bytes = max(1, dataset.nbytes // max(1, len(dataset)))
            slices = row_slices(len(dataset), max(1, STOCK_BYTES // row_bytes))
            pieces = (dataset[rows] for rows in slices)
        for piece in pieces:
            if text:
                piece = np.array([item.decode() for item in piece.ravel()], str).reshape(
                    piece.shape
                )
            yield piece

    def close(self) -> None:
        self._h5.close()


def _zstd_chunks(dataset: h5py.Dataset) -> Iterator[np.ndarray]:
    """Without hdf5plugin, HDF5 still finds the chunks, and only their decoding is ours."""
    if dataset.chunks[1:] != dataset.shape[1:] or len(dataset._filters) > 1:
        raise OSError(f"{dataset.name} needs the zstd filter. Run: pip install hdf5plugin")
    size = int(np.prod(dataset.chunks)) * dataset.dtype.itemsize
    for rows in row_slices(len(dataset), dataset.chunks[0]):
        unfiltered, data = dataset.id.read_direct_chunk((rows.start, *[0] * (dataset.ndim - 1)))
        plain = np.frombuffer(data, np.uint8) if unfiltered else codecs.decode("zstd", data, size)
        yield plain.view(dataset.dtype).reshape(dataset.chunks)[: rows.stop - rows.start]
