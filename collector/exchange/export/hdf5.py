"""What the formats of one HDF5 file share.

A killed process can leave an HDF5 file unreadable, so the episodes go into closed parts first,
and those are joined at the end without compressing anything again.
"""

import contextlib
import functools
import io
import os
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import deflate
import h5py
import numpy as np

from collector._types import Array
from collector.errors import ConversionError
from collector.exchange.export.base import Exporter
from collector.formats.containers.lazy import LazyColumn, length, row_bytes
from collector.schema.columns import is_text

_CHUNK_BYTES = 256 << 10
_COMPRESSED_ROW_BYTES = 4096  # Smaller rows are mostly floats, which hardly shrink.


class _DeferringFile(io.FileIO):
    """Keeps the first failed write in `error`, since HDF5 crashes if one fails while it closes."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        whole = left = memoryview(data).cast("B")
        try:
            while left and self.error is None:
                left = left[super().write(left) :]
        except OSError as error:
            self.error = error.with_traceback(None)  # Its frames would keep HDF5's buffer.
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0


class Hdf5Exporter(Exporter):
    keeps_empty = False
    _disk: _DeferringFile | None = None

    def _open(self, resumed: bool) -> None:
        self._state.setdefault("parts", 0)
        self._file: Any = None
        self._cleanup.callback(self._close)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with super()._writing():
            try:
                yield
            except Exception:  # HDF5 may have read back what could not be written.
                self._check_disk()
                raise
            self._check_disk()

    def _check_disk(self) -> None:
        if self._disk is not None and self._disk.error is not None:
            raise self._disk.error

    def _close(self) -> None:
        if self._disk is not None:
            with contextlib.closing(self._disk):
                if self._file:
                    self._file.close()

    def _current(self) -> h5py.File:
        """The part that is being written."""
        self._check_disk()
        if not self._file:
            self._path = self._workspace.temporary()
            self._disk = _DeferringFile(self._path, "w+")
            self._file = h5py.File(self._disk, "w")
        return self._file

    def _part_name(self, index: int) -> str:
        return f"{self._workspace.prefix}part-{index:06d}"

    def _flush(self) -> None:
        self._pipeline.drain()

    def _seal(self) -> None:
        self._flush()
        self._close()
        self._check_disk()
        self._workspace.publish(self._path, self._part_name(self._state["parts"]))
        self._state["parts"] += 1

    def _assemble(self, name: str) -> int:
        """Publish all parts as the file `name`, and return its size."""
        self._flush()
        if self._state["parts"] and self._file:
            self._seal()
            self._save(self.episodes)
        self._current()
        for index in range(self._state["parts"]):
            if not self._folder.is_file(self._part_name(index)):
                raise self._changed()
            with (
                self._workspace.local_copy(self._part_name(index)) as path,
                h5py.File(path, "r", locking=False) as part,
            ):
                self._append_part(self._current(), part)
        self._close()
        self._check_disk()
        size = os.path.getsize(self._path)
        self._workspace.publish(self._path, name)
        return size

    @abstractmethod
    def _append_part(self, file: h5py.File, part: h5py.File) -> None: ...

    def _compress(self, dataset: h5py.Dataset, at: int, column: LazyColumn) -> None:
        """Have the column stored in a gzip dataset from row `at`, where a chunk must begin."""
        step = dataset.chunks[0]

        def store(start: int, chunks: list[bytes]) -> None:
            self._check_disk()
            for index, chunk in enumerate(chunks):
                write_chunk(dataset, at + start + index * step, chunk)

        for start in range(0, length(column), 4 * step):
            block = column[start : min(start + 4 * step, length(column))]
            job = functools.partial(_gzip_chunks, block, step)
            self._pipeline.submit(job, block.nbytes, functools.partial(store, start))


def chunk_rows(column: LazyColumn) -> int:
    return max(1, min(4096, _CHUNK_BYTES // row_bytes(column)))


def is_compressed(column: LazyColumn) -> bool:
    return not is_text(column) and row_bytes(column) >= _COMPRESSED_ROW_BYTES


def stored_dtype(column: LazyColumn) -> np.dtype:
    return h5py.string_dtype() if is_text(column) else column.dtype


def storable(name: str, values: Array) -> Array:
    """The values as h5py takes them."""
    if not is_text(values):
        return values
    values = values.astype(object)
    if any("\0" in text for text in values.flat):
        raise ConversionError(
            f"The text in {name!r} holds a NUL character, which HDF5 strings cannot. Leave the "
            f"column out."
        )
    return values


def write_chunk(dataset: h5py.Dataset, row: int, chunk: bytes) -> None:
    dataset.id.write_direct_chunk((row,) + (0,) * (dataset.ndim - 1), chunk)


def _gzip_chunks(block: Array, step: int) -> list[bytes]:
    size = step * block[0].nbytes
    pieces = (block[start : start + step].tobytes() for start in range(0, len(block), step))
    return [bytes(deflate.zlib_compress(piece.ljust(size, b"\0"), 6)) for piece in pieces]
