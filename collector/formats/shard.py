"""An opened shard: its manifest, and a reader for each of its columns."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from collector.formats.locator import Locator
from collector.formats.registry import Format
from collector.schema.columns import Column, filler
from collector.schema.manifest import VERSION, Manifest
from collector.schema.records import Part
from collector.storage.blocks import BlockReader, ColumnReader
from collector.storage.cache import BlockCache
from collector.storage.folder import Folder


class Shard(ABC):
    """Holds no open file. Its rows are those of `parts`, end to end."""

    version: int
    replaces: Sequence[str] = ()

    def __init__(
        self,
        folder: Folder,
        name: str,
        format: Format,
        size: int,
        columns: tuple[Column, ...],
        parts: Sequence[Part],
    ) -> None:
        self.folder, self.name, self.format, self.size = folder, name, format, size
        self.columns, self.parts = columns, parts
        self.rows = sum([part.rows for part in parts])
        self._readers: dict[str, ColumnReader | None] = {}

    @property
    def where(self) -> str:
        return self.folder.where(self.name)

    def reader(self, name: str) -> ColumnReader | None:
        """None if the shard stores no values for that column."""
        if name not in self._readers:
            found = [i for i, c in enumerate(self.columns) if c.name == name and 0 not in c.shape]
            self._readers.setdefault(name, self._open_column(found[0]) if found else None)
        return self._readers[name]

    def read_into(
        self, column: Column, start: int, out: np.ndarray, cache: BlockCache | None = None
    ) -> None:
        """Fill `out`, made by `empty_rows`, with the rows from `start` on."""
        reader = self.reader(column.name)
        if reader is None:
            out[...] = filler(column, 1)
        elif len(out):
            reader.read_into(start, start + len(out), out, cache)

    def read(self, column: Column, start: int, stop: int) -> np.ndarray:
        self.reader(column.name)  # Checks the block table before memory is taken.
        out = empty_rows(column, stop - start)
        self.read_into(column, start, out)
        return finished_rows(column, out)

    @abstractmethod
    def stored_bytes(self, name: str) -> int:
        """The compressed size of a column."""

    @abstractmethod
    def _open_column(self, index: int) -> ColumnReader: ...

    def __repr__(self) -> str:
        return f"Shard({self.where!r})"


class BlockShard(Shard):
    """A shard with a manifest."""

    version = VERSION

    def __init__(
        self, folder: Folder, name: str, format: Format, locator: Locator, manifest: Manifest
    ) -> None:
        super().__init__(folder, name, format, locator.file_size, manifest.columns, manifest.parts)
        self.locator = locator
        self.layouts = manifest.layouts
        self.replaces = manifest.replaces

    def stored_bytes(self, name: str) -> int:
        reader = self.reader(name)
        return reader.stored_bytes() if isinstance(reader, BlockReader) else 0

    def _open_column(self, index: int) -> ColumnReader:
        column, layout = self.columns[index], self.layouts[index]
        return BlockReader(self.folder, self.name, self.size, self.rows, column, layout)


def empty_rows(column: Column, rows: int) -> np.ndarray:
    """An array to read into. Text is gathered as objects, since its width is not known yet."""
    return np.empty((rows, *column.shape), object if column.text else column.dtype)


def finished_rows(column: Column, values: np.ndarray) -> np.ndarray:
    """Text becomes a `U` array as wide as its longest string."""
    return values.astype(str) if column.text else values
