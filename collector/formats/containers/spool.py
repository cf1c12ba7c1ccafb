"""Columns kept in a temporary file, for sources that can only be read once or only in order."""

import itertools
import math
import tempfile
import weakref

import numpy as np

from collector._types import Array
from collector.errors import StorageError
from collector.formats.containers.lazy import Lazy, LazyColumn, blocks
from collector.schema.columns import TEXT, is_text, text_array


class Spool:
    """Holds blocks of rows, in memory up to 32 MB and then in the temporary folder."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(32 << 20)  # noqa: SIM115
        self._size = 0
        weakref.finalize(self, self._file.close)

    def keep(self, values: Array) -> LazyColumn:
        """Store a block, with its mask if it has one, and return it as a column.

        Objects are taken for str.
        """
        if np.ma.is_masked(values):
            data, mask = self.keep(np.ma.getdata(values)), self.keep(np.ma.getmaskarray(values))
            return Lazy(data.shape, data.dtype, lambda a, b: np.ma.array(data[a:b], mask=mask[a:b]))
        if is_text(values):
            return self._keep_text(np.ma.getdata(values))
        shape, dtype, size = values.shape[1:], values.dtype, values[:1].nbytes
        offset = self._write(np.ma.getdata(values).tobytes())

        def read(start: int, stop: int) -> Array:
            data = self._read(offset + start * size, (stop - start) * size)
            return np.ndarray((stop - start, *shape), dtype, data)

        return Lazy(values.shape, dtype, read)

    def _keep_text(self, values: Array) -> LazyColumn:
        encoded = [text.encode(errors="surrogatepass") for text in values.ravel().tolist()]
        edges = self.keep(np.cumsum([self._write(b"".join(encoded)), *map(len, encoded)]))
        shape, width = values.shape[1:], math.prod(values.shape[1:])

        def read(start: int, stop: int) -> Array:
            found = edges[start * width : stop * width + 1]
            data = self._read(int(found[0]), int(found[-1] - found[0]))
            pairs = itertools.pairwise((found - found[0]).tolist())
            texts = [data[a:b].decode(errors="surrogatepass") for a, b in pairs]
            return text_array(np.array(texts, object).reshape(stop - start, *shape))

        return Lazy(values.shape, TEXT, read)

    def _read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)

    def _write(self, data: bytes) -> int:
        """Append `data`, and return its offset."""
        offset = self._size
        try:
            self._file.seek(offset)
            self._size += self._file.write(data)
        except OSError as error:
            raise StorageError(
                f"Cannot keep a working copy in {tempfile.gettempdir()}: {error}. Set TMPDIR to a "
                "folder with room for the source's values."
            ) from error
        return offset

    def close(self) -> None:
        self._file.close()


def rearranged(column: LazyColumn, destinations: Array) -> LazyColumn:
    """A copy of the column in which row i has moved to row `destinations[i]`."""
    mask = None
    data = (
        np.empty(column.shape, object) if is_text(column) else _scratch(column.shape, column.dtype)
    )
    for start, block in blocks(column):
        rows = destinations[start : start + len(block)]
        data[rows] = np.ma.getdata(block)
        if np.ma.is_masked(block):
            mask = _scratch(column.shape, np.dtype(bool)) if mask is None else mask
            mask[rows] = np.ma.getmaskarray(block)

    def read(start: int, stop: int) -> Array:
        values = np.array(data[start:stop])
        values = text_array(values) if is_text(column) else values
        return values if mask is None else np.ma.masked_array(values, np.array(mask[start:stop]))

    return Lazy(column.shape, column.dtype, read)


def _scratch(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    if math.prod(shape) * dtype.itemsize < 8 << 20:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)
