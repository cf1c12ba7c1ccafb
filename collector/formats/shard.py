"""An opened shard: its manifest, and a reader for each of its columns."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from collector._types import Array
from collector.errors import SchemaError
from collector.formats.frames.reader import FrameReader, PacketReader
from collector.formats.locator import Locator
from collector.formats.registry import Format
from collector.schema.columns import Column
from collector.schema.manifest import Manifest
from collector.schema.parts import Parts
from collector.schema.records import Part
from collector.schema.values import lossless
from collector.storage.blocks import BlockReader
from collector.storage.column_reader import ColumnReader
from collector.storage.converting_reader import ConvertingReader
from collector.storage.folder import Folder
from collector.storage.paged import PagedRows


class Shard(ABC):
    """Holds no open file. Its rows are those of `parts`, end to end."""

    version: int
    replaces: Sequence[str] = ()
    #: The rows of a shard that is in memory, whose row numbers are places there; and how often
    #: those had been freed when it was made.
    in_memory: PagedRows | None = None
    frees = 0
    #: For each column that was widened with zeros, the size of its last axis before.
    widths: Mapping[str, int] = {}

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
        self.columns, self.parts = columns, parts if isinstance(parts, Parts) else Parts(parts)
        self.rows = self.parts.rows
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

    def reader_as(self, column: Column) -> ColumnReader | None:
        """As `reader`, in the dataset's dtype: that of an optional column may be wider."""
        reader = self.reader(column.name)
        if not column.optional or reader is None or reader.column.dtype == column.dtype:
            return reader
        key = f"{column.name}\\{column.dtype}"  # No name has a backslash.
        if key not in self._readers:
            widen = functools.partial(_widened, self.where, column)
            self._readers.setdefault(key, ConvertingReader(reader, column, widen))
        return self._readers[key]

    def frames(self, name: str) -> FrameReader | None:
        """The reader of a column that is stored as encoded frames."""
        reader = self.reader(name)
        return reader if isinstance(reader, FrameReader) else None

    @abstractmethod
    def stored_bytes(self, name: str) -> int:
        """The compressed size of a column."""

    @abstractmethod
    def _open_column(self, index: int) -> ColumnReader | None: ...

    def __repr__(self) -> str:
        return f"Shard({self.where!r})"


def _widened(where: str, column: Column, values: Array) -> Array:
    if (widened := lossless(values, column.dtype)) is None:
        raise SchemaError(
            f"{where}: column {column.name!r} holds integers that {column.dtype}, its dtype in "
            f"other shards, would round. Open this shard apart, or leave the column out (columns=)."
        )
    return widened


class BlockShard(Shard):
    """A shard with a manifest."""

    def __init__(
        self, folder: Folder, name: str, format: Format, locator: Locator, manifest: Manifest
    ) -> None:
        super().__init__(folder, name, format, locator.file_size, manifest.columns, manifest.parts)
        self.locator, self.version = locator, manifest.version
        self.layouts = manifest.layouts
        self.replaces = manifest.replaces

    def stored_bytes(self, name: str) -> int:
        reader = self.reader(name)
        return reader.stored_bytes() if isinstance(reader, BlockReader) else 0

    def _open_column(self, index: int) -> ColumnReader:
        column, layout = self.columns[index], self.layouts[index]
        kind = PacketReader if layout.encoding == "packets" else BlockReader
        return kind(self.folder, self.name, self.size, self.rows, column, layout)
