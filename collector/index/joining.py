"""Joining the stored parts of an episode."""

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from collector.formats.shard import Shard
from collector.schema.content_ids import is_content_id
from collector.schema.records import Part


class StoredPart(NamedTuple):
    """A part, which is number `number` of its shard and lies there from row `row` on."""

    part: Part
    shard: Shard
    number: int
    row: int


class ShardRun(NamedTuple):
    """`rows` rows of an episode from row `start` on, which lie in `shard` from `row` on."""

    start: int
    rows: int
    shard: Shard
    row: int


class Joined(NamedTuple):
    """The episode that parts of one id make up. `head` holds its record; None if it is left out."""

    head: StoredPart | None
    shard_runs: Sequence[ShardRun] = ()
    #: What is wrong with the parts, and what to do about it.
    problem: str | None = None


def stored_parts(shard: Shard) -> Iterator[StoredPart]:
    row = 0
    for number, part in enumerate(shard.parts):
        yield StoredPart(part, shard, number, row)
        row += part.rows


def parts_by_id(shards: Iterable[Shard], without: Container[str]) -> dict[str, list[StoredPart]]:
    found: dict[str, list[StoredPart]] = {}
    for shard in shards:
        for stored in stored_parts(shard):
            if stored.part.id not in without:
                found.setdefault(stored.part.id, []).append(stored)
    return found


def join(parts: Sequence[StoredPart]) -> Joined:
    """The episode ends at the first missing row, and is left out if its records contradict."""
    if len(parts) == 1 and not (only := parts[0]).part.start:
        return Joined(only, [ShardRun(0, only.part.rows, only.shard, only.row)])
    if pair := contradiction(parts):
        return Joined(None, (), conflict_message(*pair, "records", "It is left out. "))
    cuts = sorted({0, *(p.part.start for p in parts), *(p.part.stop for p in parts)})
    position = {cut: index for index, cut in enumerate(cuts)}
    owners: list[StoredPart | None] = [None] * (len(cuts) - 1)
    for stored in sorted(parts, key=_precedence):
        low, high = position[stored.part.start], position[stored.part.stop]
        owners[low:high] = [stored] * (high - low)
    shard_runs: list[ShardRun] = []
    head = None
    for (start, stop), owner in zip(pairwise(cuts), owners, strict=True):
        if owner is None:
            return Joined(head, shard_runs, _gap_message(parts, start))
        row = owner.row + start - owner.part.start
        if shard_runs and (last := shard_runs[-1])[2:] == (owner.shard, row - last.rows):
            shard_runs[-1] = last._replace(rows=stop - last.start)
        else:
            shard_runs.append(ShardRun(start, stop - start, owner.shard, row))
        head = owner
    return Joined(head, shard_runs)


def _precedence(stored: StoredPart) -> tuple[int, bool, int, str, int]:
    """The shard's name decides between copies, so that every reader takes the same one."""
    part = stored.part
    return part.revision, part.last, part.stop, stored.shard.name, stored.number


def contradiction(parts: Sequence[StoredPart]) -> tuple[StoredPart, StoredPart] | None:
    """Two parts of one id whose records cannot both be right, if there are such."""
    first = parts[0]
    finals: dict[int, StoredPart] = {}
    for stored in parts:
        part = stored.part
        if _origin(part) != _origin(first.part):
            return first, stored
        if part.last and _outcome(finals.setdefault(part.revision, stored).part) != _outcome(part):
            return finals[part.revision], stored
    longest = max(parts, key=lambda stored: stored.part.stop)
    for final in finals.values():
        if final.part.stop != longest.part.stop:
            return final, longest
    return None


def _origin(part: Part) -> tuple[object, ...]:
    """An imported episode's date and metadata depend on its place in each source that has it."""
    return (part.seed,) if is_content_id(part.id) else (part.created, part.seed, part.group)


def _outcome(part: Part) -> tuple[object, ...]:
    if is_content_id(part.id):
        return part.stop, part.terminated, part.truncated
    return part.stop, repr(part.total_reward), part.terminated, part.truncated, part.metadata


def conflict_message(one: StoredPart, other: StoredPart, what: str, effect: str = "") -> str:
    key, names = one.part.id, sorted({one.shard.where, other.shard.where})
    return (
        f"{' and '.join(names)} hold{'s' * (len(names) == 1)} different {what} for episode {key}, "
        f"but an id names one episode. {effect}Delete both with `collector prune --id {key}`, or "
        f"one with `collector prune --id {key} --shard NAME`."
    )


def _gap_message(parts: Sequence[StoredPart], row: int) -> str:
    later = min((p for p in parts if p.part.start > row), key=lambda p: p.part.start)
    effect = f"it is read up to row {row - 1}" if row else "it is left out"
    return (
        f"{later.shard.where} continues episode {later.part.id} from row {later.part.start}, but "
        f"the shard with its rows from {row} on is missing, so {effect}. Put that shard back, or "
        f"delete the episode with `collector prune --id {later.part.id}`."
    )
