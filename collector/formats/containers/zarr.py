"""Arrays of a zarr store in a folder or a zip file. zarr decodes them; the files are read here."""

import functools
import json
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from collector._optional import require
from collector._types import Array
from collector.errors import ConversionError, NotFoundError
from collector.formats.containers.arrays import NamedArrays
from collector.formats.containers.hdf5 import in_bands, is_mostly_unwritten, unwritten
from collector.formats.containers.lazy import Lazy, LazyColumn
from collector.formats.containers.path import SourcePath
from collector.schema.columns import TEXT, text_array

#: What describes an array in the formats 2 and 3.
DESCRIPTIONS = (".zarray", "zarr.json")


class Files:
    """The files of a folder, by their path in it."""

    def __init__(self, folder: SourcePath) -> None:
        self.path = folder

    def get(self, key: str) -> bytes | None:
        file = self.path / key
        try:
            return file.content()
        except NotFoundError:
            if file.holder.version(file.name) is not None:  # It was there, and has been replaced.
                raise
            return None

    def version_check(self, key: str) -> Callable[[], None]:
        """A function that raises once a watched store's array has been written anew."""
        described = [self.path / f"{key}/{description}" for description in DESCRIPTIONS]
        file = next((file for file in described if file.holder.version(file.name)), None)
        return (lambda: None) if file is None else functools.partial(file.holder.check, file.name)

    def names(self, key: str) -> list[str]:
        """What is directly below `key`."""
        folder = self.path / key
        return folder.folder.names() if folder.is_folder() else []

    def folders(self, key: str) -> list[str]:
        return [folder.name for folder in (self.path / key).folders()]


class ZipFiles(Files):
    """The members of a zip file below `root`."""

    def __init__(self, file: SourcePath, archive: zipfile.ZipFile, root: str) -> None:
        super().__init__(file)
        self._archive, self._root = archive, root
        self._below: dict[str, dict[str, None]] = {}
        for name in archive.namelist():
            path = name.removeprefix(root).rstrip("/") if name.startswith(root) else ""
            while path:
                path, _, child = path.rpartition("/")
                self._below.setdefault(path, {})[child] = None

    def get(self, key: str) -> bytes | None:
        try:
            return self._archive.read(self._root + key)
        except KeyError:
            return None

    def names(self, key: str) -> list[str]:
        return list(self._below.get(key, ()))

    def folders(self, key: str) -> list[str]:
        return sorted(name for name in self.names(key) if f"{key}/{name}" in self._below)


class _Store(Mapping[str, Any]):
    """What zarr takes for a store. Version 3 wants its own buffers, and version 2 bytes."""

    def __init__(self, files: Files, wrap: Any = bytes) -> None:
        self._files, self._wrap = files, wrap

    def __getitem__(self, key: str) -> Any:
        if (data := self._files.get(key)) is None:
            raise KeyError(key)
        return self._wrap(data)

    def __iter__(self) -> Iterator[str]:
        return iter(())  # zarr lists nothing to read an array.

    def __len__(self) -> int:
        return 0

    __setitem__ = __delitem__ = None


def roots_in(file: SourcePath, array: str) -> list[str]:
    """The folders in a zip file, "" for its top, that are a store with this array."""
    with file.open() as handle, file.reading(), zipfile.ZipFile(handle) as archive:
        names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
    ends = [f"{array}/{description}" for description in DESCRIPTIONS]
    return sorted({n.removesuffix(e) for n in names for e in ends if f"/{n}".endswith(f"/{e}")})


@contextmanager
def open_zarr(
    path: SourcePath,
    groups: tuple[str, ...],
    root: str = "",
    notes: list[str] | None = None,
    partial: bool = False,
) -> Iterator[NamedArrays]:
    """Open the arrays under `groups`. With `notes`, chunks that are missing are looked for.

    Pictures must then have all of theirs, unless the copy may be `partial`.
    """
    zarr = require("zarr", purpose=f"Reading {path}")
    with ExitStack() as stack:
        files, arrays = Files(path), NamedArrays()
        with path.reading():
            if path.is_file():
                archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(path.open())))
                files = ZipFiles(path, archive, root)
            store: Any = _Store(files)
            if not zarr.__version__.startswith("2."):
                wrap = zarr.core.buffer.default_buffer_prototype().buffer.from_bytes
                store = zarr.storage.MemoryStore(_Store(files, wrap), read_only=True)
        for name, described in (item for group in groups for item in _walk(files, group)):
            with path.reading(repr(name)):
                if _is_readable(path, name, described, arrays):
                    array = zarr.open_array(store=store, path=name, mode="r")
                    _add(files, arrays, name, array)
                    if notes is not None and name in arrays.columns:
                        notes += _missing_chunks(files, name, array, partial)
        yield arrays


def _walk(files: Files, group: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for child in files.folders(group):
        name = f"{group}/{child}"
        with files.path.reading(repr(name)):
            found = [files.get(f"{name}/{description}") for description in DESCRIPTIONS]
            described = [json.loads(data) for data in found if data]
        if any("shape" in each for each in described):
            yield name, {key: value for each in described for key, value in each.items()}
        else:
            yield from _walk(files, name)


def _is_readable(
    path: SourcePath, name: str, described: dict[str, Any], arrays: NamedArrays
) -> bool:
    """Keep zarr from any codec that unpickles, and give it those of images."""
    codecs = json.dumps([described.get(key) for key in ("compressor", "filters", "codecs")])
    if "pickle" in codecs.lower():
        arrays.pickled.append(name)
        return False
    if described.get("dtype") == "|O" and "vlen-utf8" not in codecs:
        arrays.unreadable.append(name)
        return False
    if "imagecodecs_" in codecs:
        module = require("imagecodecs.numcodecs", purpose=f"The compression of {name!r} in {path}")
        module.register_codecs(verbose=False)
    return True


def _add(files: Files, arrays: NamedArrays, name: str, array: Any) -> None:
    if array.dtype.kind not in "biufUTO":
        arrays.unreadable.append(name)
    elif not array.shape:
        arrays.scalars[name] = None
    else:
        arrays.columns[name] = _column(files, name, array)


def _column(files: Files, name: str, array: Any) -> LazyColumn:
    path, check_version = files.path, files.version_check(name)
    is_text = array.dtype.kind in "UTO"
    dtype = TEXT if is_text else array.dtype.newbyteorder("=")

    def read(start: int, stop: int) -> Array:
        with path.reading(repr(name)):
            check_version()
            values = np.asarray(array[start:stop])
            return (
                text_array(values.astype(object))
                if is_text
                else values.astype(dtype, "C", copy=False)
            )

    return in_bands(Lazy(array.shape, dtype, read), array.chunks[0])


def _missing_chunks(files: Files, name: str, array: Any, partial: bool) -> list[str]:
    """zarr reads a missing chunk as the fill value, and some writers leave out such chunks."""
    band = (getattr(array, "shards", None) or array.chunks)[0]
    keys = (key.removeprefix("c.") for key in (*files.names(name), *files.names(f"{name}/c")))
    present = {int(first) for key in keys if (first := key.partition(".")[0]).isdecimal()}
    rows = array.shape[0]
    stored = sum(max(0, min(band, rows - index * band)) for index in present)
    if is_mostly_unwritten(math.prod(array.shape) * array.dtype.itemsize, stored / max(rows, 1)):
        raise unwritten(files.path, name, array.shape)
    if stored == rows:
        return []
    missing = f"{rows - stored:,} of the {rows:,} rows of {name!r} have no chunk"
    if not partial and sum(side >= 8 for side in array.shape[1:]) >= 2:
        raise ConversionError(
            f"{files.path}: {missing}, and pictures are seldom blank. Copy the store again; or, to "
            f"read them as {array.fill_value}, pass --partial (partial=True)."
        )
    return [
        f"{missing}, and read as {array.fill_value}. Either they hold that value, or the copy is "
        "incomplete."
    ]
