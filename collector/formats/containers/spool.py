"""Columns kept in a temporary file, for sources that can only be read once or only in order."""

import math
import tempfile

import numpy as np

from collector._types import Array
from collector.errors import StorageError
from collector.formats.containers.lazy import Lazy, LazyColumn, blocks


class Spool:
    """Holds blocks of rows, in memory up to 32 MB and then in the temporary folder."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(32 << 20)  # noqa: SIM115
        self._size = 0

    def keep(self, values: Array) -> LazyColumn:
        """Store a block, with its mask if it has one, and return it as a column."""
        if np.ma.is_masked(values):
            data, mask = self.keep(np.ma.getdata(values)), self.keep(np.ma.getmaskarray(values))
            return Lazy(data.shape, data.dtype, lambda a, b: np.ma.array(data[a:b], mask=mask[a:b]))
        offset, shape, dtype = self._size, values.shape[1:], values.dtype
        size = values[:1].nbytes
        try:
            self._file.seek(offset)
            self._size += self._file.write(np.ma.getdata(values).tobytes())
        except OSError as error:
            raise StorageError(
                f"Cannot keep a working copy in {tempfile.gettempdir()}: {error}. Set TMPDIR to a "
                "folder with room for the source's values."
            ) from error

        def read(start: int, stop: int) -> Array:
            self._file.seek(offset + start * size)
            return np.ndarray((stop - start, *shape), dtype, self._file.read((stop - start) * size))

        return Lazy(values.shape, dtype, read)

    def close(self) -> None:
        self._file.close()


def rearranged(column: LazyColumn, destinations: Array) -> LazyColumn:
    """A copy of the column in which row i has moved to row `destinations[i]`."""
    dtype = column.dtype
    if dtype.kind == "U":
        dtype = max((block.dtype for _, block in blocks(column)), key=lambda d: d.itemsize)
    data, mask = _scratch(column.shape, dtype), None
    for start, block in blocks(column):
        rows = destinations[start : start + len(block)]
        data[rows] = np.ma.getdata(block)
        if np.ma.is_masked(block):
            mask = _scratch(column.shape, np.dtype(bool)) if mask is None else mask
            mask[rows] = np.ma.getmaskarray(block)

    def read(start: int, stop: int) -> Array:
        values = np.array(data[start:stop])
        return values if mask is None else np.ma.masked_array(values, np.array(mask[start:stop]))

    return Lazy(column.shape, dtype, read)


def _scratch(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    if math.prod(shape) * dtype.itemsize < 8 << 20:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)
