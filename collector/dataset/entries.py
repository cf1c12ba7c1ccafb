"""Joining the stored parts of an episode."""

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from collector.errors import CorruptShardError
from collector.formats.shard import Shard
from collector.schema.records import Part


class Segment(NamedTuple):
    """`rows` rows of an episode from row `start` on, which lie in `shard` from `row` on."""

    start: int
    rows: int
    shard: Shard
    row: int


class Entry(NamedTuple):
    """A part and the row of its shard at which it lies.

    For a whole episode that is the part that holds its record, with `joined` if there are others.
    """

    part: Part
    shard: Shard
    row: int
    joined: tuple[Segment, ...] | None = None

    @property
    def rows(self) -> int:
        """The rows of the episode up to the end of `part`."""
        return self.part.start + self.part.rows

    @property
    def segments(self) -> Sequence[Segment]:
        return self.joined or (Segment(self.part.start, self.part.rows, self.shard, self.row),)


def entries_of(shard: Shard) -> Iterator[Entry]:
    row = 0
    for part in shard.parts:
        yield Entry(part, shard, row, None)
        row += part.rows


def parts_by_id(shards: Iterable[Shard], without: Container[str]) -> dict[str, list[Entry]]:
    pieces: dict[str, list[Entry]] = {}
    for shard in shards:
        for entry in entries_of(shard):
            if entry.part.id not in without:
                pieces.setdefault(entry.part.id, []).append(entry)
    return pieces


def join(pieces: Sequence[Entry]) -> tuple[Entry | None, int | None]:
    """Return the episode that parts of one id make up, and the first missing row if it has a gap.

    The episode ends at a gap, so it is None if its first part is missing.
    """
    _check_agreement(pieces)
    cuts = sorted({0, *(p.part.start for p in pieces), *(p.rows for p in pieces)})
    position = {cut: index for index, cut in enumerate(cuts)}
    owners: list[Entry | None] = [None] * (len(cuts) - 1)
    for piece in sorted(pieces, key=lambda p: (p.part.revision, p.part.last, p.rows)):
        low, high = position[piece.part.start], position[piece.rows]
        owners[low:high] = [piece] * (high - low)
    segments: list[Segment] = []
    head, gap = None, None
    for (start, stop), owner in zip(pairwise(cuts), owners, strict=True):
        if owner is None:
            gap = start
            break
        if owner is head:
            segments[-1] = segments[-1]._replace(rows=stop - segments[-1].start)
        else:
            row = owner.row + start - owner.part.start
            segments.append(Segment(start, stop - start, owner.shard, row))
        head = owner
    if head is not None and len(segments) > 1:
        head = head._replace(joined=tuple(segments))
    return head, gap


def _check_agreement(pieces: Sequence[Entry]) -> None:
    first = pieces[0]
    finals: dict[int, Entry] = {}
    for piece in pieces:
        part = piece.part
        if (part.created, part.seed, part.group) != (
            first.part.created,
            first.part.seed,
            first.part.group,
        ):
            raise _conflict(first, piece)
        if part.last and _outcome(finals.setdefault(part.revision, piece)) != _outcome(piece):
            raise _conflict(finals[part.revision], piece)
    longest = max(pieces, key=lambda piece: piece.rows)
    for final in finals.values():
        if final.rows != longest.rows:
            raise _conflict(final, longest)


def _outcome(entry: Entry) -> tuple[object, ...]:
    part = entry.part
    return entry.rows, repr(part.total_reward), part.terminated, part.truncated, part.metadata


def _conflict(one: Entry, other: Entry) -> CorruptShardError:
    error = CorruptShardError(
        f"{one.shard.where} and {other.shard.where} hold different records for episode "
        f"{one.part.id}, but an id names one episode. Move one of the two out of the dataset."
    )
    error.path = other.shard.where
    return error


def gap_message(pieces: Sequence[Entry], row: int) -> str:
    later = min((p for p in pieces if p.part.start > row), key=lambda p: p.part.start)
    effect = f"it is read up to row {row - 1}" if row else "it is left out"
    return (
        f"{later.shard.where} continues episode {later.part.id} from row {later.part.start}, but "
        f"the shard with its rows from {row} on is missing, so {effect}. Put that shard back, or "
        f"delete the episode with `collector prune --id {later.part.id}`."
    )
