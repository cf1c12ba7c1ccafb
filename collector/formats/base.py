"""What a format provides: a builder of shards, and its stock reader."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import BinaryIO, NamedTuple

from collector._types import Array
from collector.formats.containers.arrays import NamedArrays
from collector.formats.containers.path import SourcePath
from collector.formats.frames.codec import Codec
from collector.formats.frames.packets import Packets
from collector.schema.columns import HEAVY_ROW_BYTES, Column
from collector.schema.manifest import BlockTable
from collector.schema.records import Part
from collector.storage.blocks import MAX_BLOCK_BYTES
from collector.storage.folder import Buffer
from collector.storage.pool import Pool

HEAVY_BLOCK_BYTES = 400 * 1024
LIGHT_BLOCK_BYTES = 64 * 1024
LIGHT_BLOCK_ROWS = 4096

UNCOMPRESSED = "none"

EncodeManifest = Callable[[Sequence[BlockTable]], bytes]
#: Every column's rows, which never change, and the parts that they make up.
ShardRows = tuple[Mapping[str, Array | Packets], Sequence[Part]]


class BuildOptions(NamedTuple):
    codec: str
    block_rows: int | None
    pool: Pool
    #: The columns whose frames are to be encoded.
    codecs: Mapping[str, Codec] = {}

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
    def add(self, *runs: ShardRows) -> None:
        """Append these rows: all of them, or on an error none."""

    @abstractmethod
    def finish(self, encode_manifest: EncodeManifest) -> list[Buffer]:
        """Return the file in pieces, with its manifest and its locator.

        The pieces may be views of the rows, so that uncompressed ones are never copied.
        """


class Container(NamedTuple):
    """The module of each format has one, named `FORMAT`."""

    builder: type[Builder]
    #: The stock reader: the container's own library, which does not use the block tables.
    open_arrays: Callable[[SourcePath], AbstractContextManager[NamedArrays]]
    #: The manifest as that library finds it, if there is one.
    stored_manifest: Callable[[BinaryIO], bytes | None]


def row_slices(rows: int, step: int) -> list[slice]:
    return [slice(start, min(rows, start + step)) for start in range(0, rows, step)]
