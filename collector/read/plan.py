"""The plan of a read: which bytes to fetch, which blocks they hold, and where their rows go.

It is made with array operations. Python loops go over the shards and columns of a read, whose
tables are arrays of their own, and never over its windows or blocks.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from collector._types import Integers
from collector.storage import joining
from collector.storage.column_reader import ColumnReader, StoredColumn, VideoBlocks
from collector.storage.joining import group_bounds, join_ranges, numbered

#: On a disk a further read costs little, and small requests divide evenly among threads.
_MAX_LOCAL_REQUEST = 2**18
#: A span that crosses more blocks than this for each of its rows is looked up row by row.
_MOST_BLOCKS_A_ROW = 4

#: The fields of `Plan.blocks`. The first six are the manifest's. `ROW` is as in `Block`, `COLUMN`
#: is a position in `Plan.columns`, and the last four are ranges of `Plan.pieces` and `packets`.
OFFSET, SIZE, CRC, ROWS, DECODED, SKIP, ROW, COLUMN = range(8)
FIRST_PIECE, STOP_PIECE, FIRST_PACKET, STOP_PACKET = range(8, 12)
_BLOCK_FIELDS = 12
_THIS_AND_NEXT = np.array([-1, 0])
_NO_PACKETS = np.zeros((0, 3), np.int64)


class Pieces(NamedTuple):
    """Wanted rows, cut where blocks end. Each array has an entry for each piece.

    A piece is `count` rows of a `block` of a `reader`, from its row `first` on and `step` apart.
    They go to the array with the number `destination`, from its row `at` on.
    """

    reader: Integers
    block: Integers
    first: Integers
    step: Integers
    count: Integers  # type: ignore[assignment]
    destination: Integers
    at: Integers

    def select(self, chosen: Integers | slice) -> "Pieces":
        return Pieces._make([field[chosen] for field in self])

    def in_order(self) -> "Pieces":
        """By reader and block. Pieces of one block keep their order."""
        return self.select(np.lexsort((self.block, self.reader)))


class Plan(NamedTuple):
    """It pickles, and `fetch.carry_out` needs nothing else but the arrays to fill."""

    columns: Sequence[StoredColumn]
    #: For each request: its offset, its size, and the first and the stop of its `blocks`.
    requests: Integers
    #: For each block, the fields that are named above. They are in the order of their bytes.
    blocks: Integers
    #: For each piece: `first`, `step`, `count`, `destination` and `at`, as in `Pieces`.
    pieces: Integers
    #: For the blocks of video files, as `Block.packets`.
    packets: Integers

    def share_bounds(self, count: int) -> list[int]:
        """Cut the requests into up to `count` shares of about equally many bytes.

        Returns the first request of each, then their number. No two shares fill the same row.
        """
        size = self.requests[:, 1]
        share = (size.cumsum() - size) * count // max(1, int(size.sum()))
        return list(group_bounds(share).tolist())


def cut_at_blocks(
    readers: Sequence[ColumnReader], spans: Sequence[Integers], destinations: Sequence[int]
) -> Pieces:
    """The pieces of each reader's spans, `in_order`. Spans are as in `Spans.table`."""
    reader = np.arange(len(readers)).repeat([len(table) for table in spans])
    reader, *fields, at = _cut(readers, reader, *np.concatenate(spans).T)
    block, first, step, count = fields
    return Pieces(reader, block, first, step, count, np.array(destinations)[reader], at)


def _cut(
    readers: Sequence[ColumnReader],
    reader: Integers,
    row: Integers,
    step: Integers,
    count: Integers,
    at: Integers,
) -> list[Integers]:
    ends = np.empty((len(row), 2), np.int64)
    ends[:, 0], ends[:, 1] = row, row + (count - 1) * step
    numbers = np.arange(len(readers) + 1)
    ranges = zip(readers, pairwise(reader.searchsorted(numbers).tolist()), strict=True)
    after = np.concatenate(
        [r.starts_array.searchsorted(ends[a:b], "right") for r, (a, b) in ranges]
    )
    crossed = after[:, 1] - after[:, 0] + 1
    if (sparse := crossed > _MOST_BLOCKS_A_ROW * count).any():
        span, number = numbered(np.where(sparse, count, 1))
        row, count = row[span] + number * step[span], np.where(sparse, 1, count)[span]
        return _cut(readers, reader[span], row, step[span], count, at[span] + number)
    span, number = numbered(crossed)
    reader, row, step = reader[span], row[span], step[span]
    edges = (after[:, 0][span] + number)[:, None] + _THIS_AND_NEXT
    ranges = zip(readers, pairwise(reader.searchsorted(numbers).tolist()), strict=True)
    # How far the span's first row lies past the first row of the block, and of the next block.
    past = row[:, None] - np.concatenate([r.starts_array[edges[a:b]] for r, (a, b) in ranges])
    low = np.maximum(-(past[:, 0] // step), 0)
    count = np.minimum(-(past[:, 1] // step), count[span]) - low
    block = edges[:, 0]
    order = np.lexsort((block, reader))
    order = order[count[order] > 0]
    fields = reader, block, past[:, 0] + low * step, step, count, at[span] + low
    return [field[order] for field in fields]


class _Located(NamedTuple):
    """A plan without its requests. `gaps` is as `join_ranges` takes it, within one column."""

    columns: list[StoredColumn]
    blocks: Integers
    gaps: Integers
    pieces: Integers
    packets: Integers


def make_plan(readers: Sequence[ColumnReader], pieces: Pieces) -> Plan:
    """There must be pieces, they must be `in_order`, and their readers must be `planned`."""
    in_videos = np.array([reader.stored is None for reader in readers])[pieces.reader]
    if not in_videos.any():
        return _with_requests(_in_tables(readers, pieces))
    located = _in_videos(readers, pieces.select(in_videos.nonzero()[0]))
    if not in_videos.all():
        located.append(_in_tables(readers, pieces.select((~in_videos).nonzero()[0])))
    return _with_requests(_concatenated(located))


def _in_tables(readers: Sequence[ColumnReader], pieces: Pieces) -> _Located:
    bounds = group_bounds(pieces.reader, pieces.block)
    reader, block = pieces.reader[bounds[:-1]], pieces.block[bounds[:-1]]
    by_reader = group_bounds(reader)
    used = [readers[number] for number in reader[by_reader[:-1]].tolist()]
    wanted = [(r, block[a:b]) for r, (a, b) in zip(used, pairwise(by_reader.tolist()), strict=True)]
    blocks = np.zeros((len(block), _BLOCK_FIELDS), np.int64)
    blocks[:, :ROW] = np.concatenate([r.table.take(numbers, 0) for r, numbers in wanted])
    blocks[:, ROW] = np.concatenate([r.starts_array[numbers] for r, numbers in wanted])
    blocks[:, COLUMN] = np.arange(len(used)).repeat(by_reader[1:] - by_reader[:-1])
    blocks[:, FIRST_PIECE], blocks[:, STOP_PIECE] = bounds[:-1], bounds[1:]
    columns = [r.stored for r in used if r.stored is not None]
    gaps = np.full(len(block), joining.MAX_GAP)
    return _Located(columns, blocks, gaps, np.array(pieces[2:]).T, _NO_PACKETS)


def _in_videos(readers: Sequence[ColumnReader], pieces: Pieces) -> list[_Located]:
    """Each row becomes a piece of its own, whose `first` is the number of its frame."""
    piece, number = numbered(pieces.count)
    rows = pieces.select(piece)
    within, at = rows.first + number * rows.step, rows.at + number
    videos: list[VideoBlocks] = []
    positions = []
    for a, b in pairwise(group_bounds(rows.reader).tolist()):
        reader, block = readers[rows.reader[a]], rows.block[a:b]
        found = reader.video_blocks(block, reader.starts_array[block] + within[a:b])
        videos += found
        positions += [video.rows + a for video in found]
    position = np.concatenate(positions)
    table = np.ones((len(position), 5), np.int64)
    table[:, 0] = np.concatenate([video.frames for video in videos])
    table[:, 3], table[:, 4] = rows.destination[position], at[position]
    offset, size, gaps, packets, counts = np.concatenate([video.blocks for video in videos]).T
    blocks = np.zeros((len(offset), _BLOCK_FIELDS), np.int64)
    blocks[:, OFFSET], blocks[:, SIZE] = offset, size
    blocks[:, COLUMN] = np.arange(len(videos)).repeat([len(video.blocks) for video in videos])
    blocks[:, STOP_PIECE], blocks[:, STOP_PACKET] = counts.cumsum(), packets.cumsum()
    blocks[:, FIRST_PIECE] = blocks[:, STOP_PIECE] - counts
    blocks[:, FIRST_PACKET] = blocks[:, STOP_PACKET] - packets
    blocks[:, ROW] = table[blocks[:, FIRST_PIECE], 0]
    every_packet = np.concatenate([video.packets for video in videos])
    return [_Located([video.stored for video in videos], blocks, gaps, table, every_packet)]


def _concatenated(located: Sequence[_Located]) -> _Located:
    """Only the first may have packets."""
    columns: list[StoredColumn] = []
    pieces = 0
    for some in located:
        some.blocks[:, COLUMN] += len(columns)
        some.blocks[:, FIRST_PIECE : STOP_PIECE + 1] += pieces
        columns += some.columns
        pieces += len(some.pieces)
    return _Located(columns, *map(np.concatenate, zip(*(s[1:] for s in located), strict=True)))


def _with_requests(located: _Located) -> Plan:
    """Neighbouring blocks of a file share a request, whatever their columns."""
    columns, blocks, gaps = located[:3]
    numbers: dict[object, int] = {}
    files = np.array([numbers.setdefault(column[:2], len(numbers)) for column in columns])
    remote = [column.folder.concurrency > 1 for column in columns]
    # The files are put end to end, so far apart that no request holds bytes of two.
    offset = blocks[:, OFFSET]
    stride = int((offset + blocks[:, SIZE]).max()) + 2 * joining.MAX_REQUEST
    start = files[blocks[:, COLUMN]] * stride + offset
    order = start.argsort(kind="stable")
    blocks, start, gaps = blocks.take(order, 0), start[order], gaps[order]
    column = blocks[:, COLUMN]
    np.minimum(gaps[1:], joining.MAX_COLUMN_GAP, out=gaps[1:], where=column[1:] != column[:-1])
    most: Integers | int = joining.MAX_REQUEST if remote[0] else _MAX_LOCAL_REQUEST
    if len(set(remote)) > 1:
        most = np.where(remote, joining.MAX_REQUEST, _MAX_LOCAL_REQUEST)[column]
    firsts, stops = join_ranges(start, start + blocks[:, SIZE], gaps, most)
    requests = np.empty((len(firsts), 4), np.int64)
    requests[:, 0], requests[:, 1] = blocks[:, OFFSET][firsts], stops - start[firsts]
    requests[:, 2], requests[:-1, 3], requests[-1, 3] = firsts, firsts[1:], len(blocks)
    return Plan(columns, requests, blocks, located.pieces, located.packets)
