"""Members of an npz file, decoded as a stream. Pickled members are listed and never read."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import IO

import numpy as np

from collector._types import Array
from collector.formats import npy
from collector.formats.containers.arrays import NamedArrays
from collector.formats.containers.lazy import BLOCK_BYTES, Lazy, LazyColumn, streamed
from collector.formats.containers.path import SourcePath
from collector.schema.columns import TEXT, text_array

#: Text that is padded beyond this is cut to the width that each block needs.
_WIDE_TEXT_BYTES = 1024


@contextmanager
def open_npz(file: SourcePath) -> Iterator[NamedArrays]:
    """Open the members of `file`, reading their headers only."""
    with ExitStack() as stack:
        arrays = NamedArrays(random_access=False)
        with file.reading():
            archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(file.open())))
            for info in archive.infolist():
                name = info.filename.removesuffix(".npy")
                if name == info.filename:
                    if not info.is_dir():
                        arrays.unreadable.append(name)
                    continue
                with archive.open(info) as member:
                    shape, fortran, dtype = _header(member)
                    claimed = member.tell() + math.prod(shape) * dtype.itemsize
                if dtype.hasobject:
                    arrays.pickled.append(name)
                elif dtype.kind not in "biufUS" or not dtype.itemsize:
                    arrays.unreadable.append(name)
                elif claimed > info.file_size:
                    raise ValueError(f"{name!r} is shorter than its shape {shape} needs")
                elif not shape:
                    arrays.scalars[name] = next(_blocks(file, archive, info))[0].item()
                else:
                    arrays.columns[name] = _column(file, archive, info, shape, fortran, dtype)
        yield arrays


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    return npy.read_header(member)[:3]


def _native(values: Array) -> Array:
    if values.dtype.kind == "S":
        return np.char.decode(values, "utf-8")
    if values.dtype.kind == "U" and values.dtype.itemsize > _WIDE_TEXT_BYTES:
        return text_array(values.astype(object))
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def _blocks(file: SourcePath, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Iterator[Array]:
    with file.reading(repr(info.filename)), archive.open(info) as member:
        shape, _, dtype = _header(member)
        rows, size = (shape or (1,))[0], math.prod(shape[1:]) * dtype.itemsize
        step = max(1, min(BLOCK_BYTES // max(size, 1), 1 << 15))
        for start in range(0, rows, step):
            count = min(step, rows - start)
            yield _native(np.ndarray((count, *shape[1:]), dtype, member.read(count * size)))


def _column(
    file: SourcePath,
    archive: zipfile.ZipFile,
    info: zipfile.ZipInfo,
    shape: tuple[int, ...],
    fortran: bool,
    dtype: np.dtype,
) -> LazyColumn:
    native = TEXT if dtype.kind in "US" else dtype.newbyteorder("=")
    if not fortran:
        return streamed(shape, native, partial(_blocks, file, archive, info))

    @cache
    def unpacked() -> Array:
        # A row of a column-major array is spread over the whole member.
        with file.reading(), archive.open(info) as member, tempfile.TemporaryFile() as copy:
            _header(member)
            shutil.copyfileobj(member, copy)
            copy.flush()
            return np.memmap(copy, dtype, "r", shape=shape, order="F")

    return Lazy(shape, native, lambda a, b: _native(np.array(unpacked()[a:b], order="C")))
