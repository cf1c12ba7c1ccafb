"""What a shard offers to the read path: a reader for each column.

A reader gives its rows in one of two ways. If they lie in a file as blocks, it only describes
those, and they become part of a plan, which any process can carry out. Otherwise it fills arrays
itself, in this process: it subclasses `ColumnReader`, and gives `fill`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from collector._types import Array, Integers
from collector.schema.columns import Column, empty_rows, finished_rows
from collector.storage.cache import BlockCache, KeptBlocks
from collector.storage.folder import Folder

#: The first wanted row of a block, the step to each next one, and the array that they go to.
Wanted: TypeAlias = tuple[int, int, Array]
Task: TypeAlias = Callable[[], object]


class Block(NamedTuple):
    """What decoding a block needs beside its bytes. The first four are those of the manifest."""

    crc: int
    rows: int
    decoded: int
    skip: int
    #: Its first row in the shard, or in a video file its first wanted frame. Errors name it.
    row: int
    #: For a block of a video file, each packet's offset in the block, its size and its frame.
    packets: Integers | None = None


class Coding(Protocol):
    """How the blocks of a column are coded. It pickles, and refers to no shard and no index."""

    def decode(self, where: str, block: Block, data: memoryview, wanted: Sequence[Wanted]) -> None:
        """Check the stored bytes, and fill the wanted arrays. `where` is the file, for errors."""


class StoredColumn(NamedTuple):
    """One column of one file."""

    folder: Folder
    name: str
    coding: Coding


class VideoBlocks(NamedTuple):
    """The packets of one video file that some rows need. Each block starts at a key frame."""

    stored: StoredColumn
    #: For each block: its offset, its size, the widest gap over which it may join the request
    #: before it, its number of packets, and how many of `rows` it gives.
    blocks: Integers
    #: As `Block.packets`, for one block after the other.
    packets: Integers
    #: The positions of its rows among those that were asked for, in the order of the blocks.
    rows: Integers
    #: The frame of each of them.
    frames: Integers


class ColumnReader:
    """Reads one column of a shard. `starts` has the first row of each block, then the row count."""

    #: Whether its blocks are read through a plan. If so it has `stored` and `table`, or else it
    #: gives `video_blocks`.
    planned = False
    stored: StoredColumn | None = None
    #: For each block, the `BLOCK_FIELDS` of the manifest.
    table: Integers

    def __init__(self, column: Column, starts: Sequence[int]) -> None:
        self.column, self.starts = column, starts
        self.kept: KeptBlocks = {}

    @functools.cached_property
    def starts_array(self) -> Integers:
        return np.array(self.starts, np.int64)

    def fill(self, block: int, wanted: Sequence[Wanted], cache: BlockCache | None) -> None:
        """For a reader that is not `planned`, fill the wanted arrays. Any thread may call it."""
        raise NotImplementedError

    def openings(self, blocks: Integers) -> list[Task]:
        """Calls that open the files of these blocks. They stay open while the results are held."""
        return []

    def video_blocks(self, blocks: Integers, rows: Integers) -> list[VideoBlocks]:
        """Where these rows of the shard lie in video files. `blocks` has the block of each."""
        raise NotImplementedError

    def worth_keeping(self, size: int, whole: bool, cache: BlockCache) -> bool:
        """Whether to cache a block that decodes to `size` bytes, and is wanted `whole` or not."""
        return cache.wants(size, whole)

    def filled_whole(self, block: int, wanted: Sequence[Wanted], cache: BlockCache | None) -> bool:
        """For a `fill` that reads only the wanted rows: read and cache all, if that pays."""
        count = self.starts[block + 1] - self.starts[block]
        size, whole = count * self.column.row_bytes, len(wanted[0][2]) == count
        if cache is None or not self.worth_keeping(size, whole, cache):
            return False
        rows = empty_rows(self.column, count)
        self.fill(block, [(0, 1, rows)], None)
        copy_wanted(rows, wanted)
        self.keep(block, rows, cache)
        return True

    def keep(self, block: int, rows: Array, cache: BlockCache) -> None:
        """Cache all rows of a block, unless they are text that would take too much memory."""
        if (rows := finished_rows(self.column, rows)).dtype != object:
            cache.keep(self.kept, block, rows)


class ArrayReader(ColumnReader):
    """A column that is in memory."""

    def __init__(self, column: Column, values: Array) -> None:
        super().__init__(column, [0, len(values)])
        self.kept[0] = values


def copy_wanted(rows: Array, wanted: Sequence[Wanted], first: int = 0) -> None:
    """Fill the wanted arrays from `rows`, which begin at row `first` of their block."""
    for row, step, out in wanted:
        out[...] = rows[row - first : row - first + len(out) * step : step]


def wanted_range(wanted: Sequence[Wanted]) -> tuple[int, int]:
    """The first wanted row of a block, and the row after the last."""
    stop = max([row + (len(out) - 1) * step for row, step, out in wanted]) + 1
    return min([row for row, _, _ in wanted]), stop
