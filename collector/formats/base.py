"""What a format provides: a builder of shards, and its stock reader."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from collector._types import Arrays
from collector.schema.columns import HEAVY_ROW_BYTES, Column
from collector.schema.manifest import Layout
from collector.schema.records import Part
from collector.storage.blocks import MAX_BLOCK_BYTES
from collector.storage.pool import Pool

HEAVY_BLOCK_BYTES = 400 * 1024
LIGHT_BLOCK_BYTES = 64 * 1024
LIGHT_BLOCK_ROWS = 4096
#: The size of the pieces in which stock readers hand out a column.
STOCK_BYTES = 2**24

EncodeManifest = Callable[[Sequence[Layout]], bytes]
#: Every column's rows, which never change, and the parts that they make up.
Run = tuple[Arrays, Sequence[Part]]


class BuildOptions(NamedTuple):
    codec: str
    block_rows: int | None
    pool: Pool

    def rows_per_block(self, row_bytes: int) -> int:
        """Heavy blocks take a power of two of rows: 32 for 64x64x3 frames."""
        if row_bytes < HEAVY_ROW_BYTES:
            return min(LIGHT_BLOCK_ROWS, LIGHT_BLOCK_BYTES // max(row_bytes, 1))
        if self.block_rows is not None:
            return max(1, min(self.block_rows, MAX_BLOCK_BYTES // 2 // row_bytes))
        return 1 << max(0, (HEAVY_BLOCK_BYTES // row_bytes).bit_length() - 1)


class Builder(ABC):
    """Assembles one shard in memory, so that a failed write can be repeated."""

    #: Whether `add` takes a run for each thread, and not just one.
    side_by_side = False

    def __init__(self, columns: Sequence[Column], options: BuildOptions) -> None:
        self.columns = columns
        self.options = options
        #: About how many bytes the shard has so far.
        self.size = 0

    @abstractmethod
    def add(self, *runs: Run) -> None:
        """Append these rows: all of them, or on an error none."""

    @abstractmethod
    def finish(self, encode_manifest: EncodeManifest) -> bytes:
        """Return the file, with its manifest and its locator."""


class StockReader(ABC):
    """Reads a file through its container's own library, without trusting the block tables."""

    @abstractmethod
    def __init__(self, file: BinaryIO) -> None: ...

    @abstractmethod
    def manifest(self) -> bytes | None:
        """The manifest as the container's library finds it, if there is one."""

    @abstractmethod
    def names(self) -> list[str]:
        """The columns that the file holds, without those that only its format needs."""

    @abstractmethod
    def chunks(self, name: str, column: Column | None = None) -> Iterator[np.ndarray]:
        """Yield a column in consecutive pieces. Parquet needs `column` to give frames a shape."""

    def close(self) -> None:  # noqa: B027
        """Release what the library holds. The file stays open."""


def row_slices(rows: int, step: int) -> list[slice]:
    return [slice(start, min(rows, start + step)) for start in range(0, rows, step)]
