"""Datasets of an HDF5 file, read in blocks that follow their chunks."""

import errno
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from collector._optional import require
from collector._types import Array
from collector.errors import ConversionError
from collector.formats.containers.arrays import NamedArrays
from collector.formats.containers.images import decoded
from collector.formats.containers.lazy import Lazy, LazyColumn, block_rows, buffered, row_bytes
from collector.formats.containers.path import SourcePath
from collector.schema.columns import TEXT, text_array
from collector.storage import codecs

ZSTD_FILTER = 32015
_IMAGE_STARTS, _IMAGE_ENDS = (b"\xff\xd8\xff", b"\x89PNG"), (b"\xff\xd9", b"IEND\xaeB`\x82")
_BAND_BYTES = 48 << 20  # the most that is read at once so as to decode each chunk only once
#: What `flock` fails with on NFS, Lustre and the like. 524 is the kernel's own ENOTSUPP.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, 524)
#: An array of more than this size must have at least one part in so many written.
_MOST_UNWRITTEN_BYTES, _MOST_UNWRITTEN_RATIO = 1 << 30, 1000


@contextmanager
def open_file(file: SourcePath) -> Iterator[Any]:
    """Open `file` with h5py, read-only."""
    with ExitStack() as stack:
        with file.reading():
            handle = file.path if file.is_local else stack.enter_context(file.open())
            file.holder.check(file.name)
            root = stack.enter_context(_open(handle))
            # Unbounded, the cache of a file with many groups grows to hundreds of megabytes.
            config = root.id.get_mdc_config()
            config.set_initial_size, config.initial_size = True, 1 << 20
            config.min_size = config.max_size = 1 << 20
            root.id.set_mdc_config(config)
        yield root


def _open(handle: Any) -> Any:
    """With HDF5's lock where there are locks: it tells of a program that is still writing."""
    import h5py

    try:
        return h5py.File(handle, "r", rdcc_nbytes=0)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
    return h5py.File(handle, "r", rdcc_nbytes=0, locking=False)


@contextmanager
def open_hdf5(file: SourcePath, *, cameras: bool = False) -> Iterator[NamedArrays]:
    with open_file(file) as root:
        arrays = arrays_of(file, root)
        if cameras:
            decode_cameras(file, root, arrays)
        yield arrays


def decode_cameras(file: SourcePath, group: Any, arrays: NamedArrays) -> list[str]:
    """Make frames of the arrays of `group` whose rows are JPEG or PNG files, and name them."""
    found = []
    for name in (*arrays.columns, *arrays.unreadable):
        with file.reading(name):
            encoded = _image_files(file, group[name])
        if encoded is not None:
            arrays.columns[name] = decoded(file, name, encoded)
            found.append(name)
    arrays.unreadable = [name for name in arrays.unreadable if name not in found]
    if found:
        arrays.columns.pop("compress_len", None)  # ALOHA's sizes of the files, before padding
    return found


def _image_files(file: SourcePath, dataset: Any) -> LazyColumn | None:
    """The files in rows of any length, or padded with zeros, which neither format ends in."""
    import h5py

    dtype, shape = dataset.dtype, dataset.shape or ()
    is_ragged = h5py.check_string_dtype(dtype) or h5py.check_vlen_dtype(dtype) == np.uint8
    if not all(shape) or len(shape) != (1 if is_ragged else 2 if dtype == np.uint8 else -1):
        return None
    if not bytes(dataset[0] if is_ragged else dataset[0, :8]).startswith(_IMAGE_STARTS):
        return None
    rows = _column(file, dataset, dtype)

    def read(start: int, stop: int) -> Array:
        return np.array([bytes(row).rstrip(b"\0") for row in rows[start:stop]], object)

    files = Lazy(shape[:1], object, read)
    # Numbers may begin like a JPEG file by chance, but will not end like one too.
    return files if is_ragged or read(0, 1)[0].endswith(_IMAGE_ENDS) else None


def arrays_of(file: SourcePath, group: Any, *, encoded: bool = False) -> NamedArrays:
    """Everything under `group`. With `encoded`, variable-length bytes are columns of objects."""
    import h5py

    arrays = NamedArrays()

    def walk(parent: Any, prefix: str, ancestors: tuple[Any, ...]) -> None:
        for key in parent:
            item = parent[key]
            if isinstance(item, h5py.Group):
                if item not in ancestors:
                    walk(item, f"{prefix}{key}/", (*ancestors, item))
            elif isinstance(item, h5py.Dataset):
                add(file, arrays, prefix + key, item, encoded=encoded)

    with file.reading(group.name.lstrip("/")):
        walk(group, "", (group,))
    return arrays


def add(
    file: SourcePath, arrays: NamedArrays, name: str, dataset: Any, *, encoded: bool = False
) -> None:
    """File one dataset under the columns, the scalars or what cannot be read."""
    import h5py

    dtype = dataset.dtype
    text = h5py.check_string_dtype(dtype) is not None
    is_bytes = encoded and h5py.check_vlen_dtype(dtype) == np.uint8
    if dataset.shape is None or not (text or is_bytes or dtype.kind in "biuf"):
        arrays.unreadable.append(name)
    elif not dataset.shape:
        arrays.scalars[name] = dataset[()]
    else:
        arrays.columns[name] = _column(file, dataset, TEXT if text else dtype.newbyteorder("="))


def _column(file: SourcePath, dataset: Any, dtype: np.dtype) -> LazyColumn:
    unchecked = math.prod(dataset.shape) * dataset.dtype.itemsize > _MOST_UNWRITTEN_BYTES
    name = ""

    def fetch(start: int, stop: int, rows: Callable[..., Array] = _rows) -> Array:
        values = rows(dataset, start, stop)
        if dtype.kind == "U":
            texts = np.array([item.decode() for item in values.flat], object)
            return text_array(texts.reshape(values.shape))
        return values if dtype.kind == "O" else values.astype(dtype, copy=False)

    def read(start: int, stop: int) -> Array:
        nonlocal unchecked, name
        name = name or dataset.name.lstrip("/")  # Asking HDF5 takes as long as a small read.
        with file.reading(name):
            if unchecked:
                _refuse_unwritten(file, dataset)
                unchecked = False
            with suppress(OSError):
                return fetch(start, stop)
            if _has_only_zstd(dataset):
                return fetch(start, stop, _zstd_rows)
            _load_filters(file, dataset)
            return fetch(start, stop)

    column = Lazy(dataset.shape, dtype, read)
    # Strings of a fixed width are read with their padding.
    stored = Lazy(column.shape, dataset.dtype, read) if dataset.dtype.kind == "S" else column
    return in_bands(column, (dataset.chunks or (1,))[0], stored)


def in_bands(column: LazyColumn, band: int, stored: LazyColumn | None = None) -> LazyColumn:
    """Read blocks of whole chunks, which have `band` rows each, sized by `stored`."""
    stored = column if stored is None else stored
    step = 64 if column.dtype.kind == "O" else block_rows(stored)
    most = max(1, _BAND_BYTES // row_bytes(stored))
    return buffered(column, min(max(band, step - step % band), most))


def _refuse_unwritten(file: SourcePath, dataset: Any) -> None:
    """HDF5 reads what was never written as a fill value, so a tiny file can declare any size."""
    if dataset.is_virtual or dataset.external:
        return
    declared, written = math.prod(dataset.shape), dataset.id.get_storage_size()
    if dataset.chunks:
        written = dataset.id.get_num_chunks() * math.prod(dataset.chunks)
    if is_mostly_unwritten(declared * dataset.dtype.itemsize, written / declared):
        raise unwritten(file, dataset.name.lstrip("/"), dataset.shape)


def is_mostly_unwritten(size: int, written_share: float) -> bool:
    return size > _MOST_UNWRITTEN_BYTES and written_share * _MOST_UNWRITTEN_RATIO < 1


def unwritten(file: SourcePath, name: str, shape: tuple[int, ...]) -> ConversionError:
    return ConversionError(
        f"{file}: {name!r} declares the shape {shape}, but less than 1/{_MOST_UNWRITTEN_RATIO} of "
        f"it was ever written, which is refused above {_MOST_UNWRITTEN_BYTES >> 30} GiB. Resize "
        "it to the rows that it holds."
    )


def _rows(dataset: Any, start: int, stop: int) -> Array:
    return np.asarray(dataset[start:stop])


def _has_only_zstd(dataset: Any) -> bool:
    whole_rows = dataset.chunks and dataset.chunks[1:] == dataset.shape[1:]
    settings = dataset.id.get_create_plist()
    filters = [settings.get_filter(number)[0] for number in range(settings.get_nfilters())]
    return whole_rows and filters == [ZSTD_FILTER] and dataset.dtype != object


def _zstd_rows(dataset: Any, start: int, stop: int) -> Array:
    """Without hdf5plugin, HDF5 still finds the chunks, and only their decoding is ours."""
    step, chunks = dataset.chunks[0], []
    size = int(np.prod(dataset.chunks)) * dataset.dtype.itemsize
    for row in range(start - start % step, stop, step):
        unfiltered, data = dataset.id.read_direct_chunk((row, *[0] * (dataset.ndim - 1)))
        plain = np.frombuffer(data, np.uint8) if unfiltered else codecs.decode("zstd", data, size)
        chunks.append(plain.view(dataset.dtype).reshape(dataset.chunks))
    return np.concatenate(chunks)[start % step :][: stop - start]


def _load_filters(file: SourcePath, dataset: Any) -> None:
    import h5py

    plist = dataset.id.get_create_plist()
    if not all(h5py.h5z.filter_avail(plist.get_filter(i)[0]) for i in range(plist.get_nfilters())):
        require("hdf5plugin", purpose=f"The compression of {file}")
