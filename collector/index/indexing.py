"""Making the next index from the last one and the shards that are there now.

Most episodes are one part, and are handled as arrays. Only an id with several parts is joined in
Python, and only when one of them comes or goes.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from collector._types import Array, Flags, Integers
from collector.formats.shard import Shard
from collector.index.index import (
    EpisodeTable,
    Index,
    ShardRunTable,
    ShardSet,
    empty_index,
    keyed_parts,
)
from collector.index.joining import StoredPart, join
from collector.index.keys import keyed, match, match_integers
from collector.schema.columns import Column
from collector.schema.parts import NUMBERS

_EMPTY_TABLE = empty_index().table


@dataclass(frozen=True)
class Indexed:
    """An index, and what it takes to make the next one."""

    index: Index = field(default_factory=empty_index)
    #: By handle, the parts of each id that is not simply one part that begins at row 0.
    several: Mapping[str, Sequence[StoredPart]] = field(default_factory=dict)
    #: The handles of the episodes that are left out: copies, and those being pruned.
    pruned: frozenset[str] = frozenset()
    next_number: int = 0


#: Called with an episode's id, and with what is wrong with its parts or else None.
Report = Callable[[str, str | None], None]


def reindex(
    before: Indexed,
    shards: Sequence[Shard],
    columns: Mapping[str, Column],
    pruned: frozenset[str],
    report: Report,
) -> Indexed:
    """Episodes keep their order, also if their shard was replaced. New ones follow, by age."""
    old, version = before.index, before.index.version + 1
    present, known = set(shards), set(old.stored.shards)
    gone = [shard for shard in old.stored.shards if shard not in present]
    new = [shard for shard in shards if shard not in known]
    shards = [shard for shard in old.stored.shards if shard in present] + new
    table, shard_runs = old.table, old.stored.shard_runs
    if gone:
        stays = np.array([shard in present for shard in old.stored.shards])
        renumbered = np.where(stays, stays.cumsum() - 1, -1).astype(np.int32)
        table = table._replace(shard=renumbered.take(table.shard))
        shard_runs = shard_runs._replace(shard=renumbered.take(shard_runs.shard))

    added, involved = _parts_of(new, len(shards) - len(new), version)
    old_keys, added_keys = keyed_parts(old.table, old.stored.shards), keyed_parts(added, shards)
    at = match(old_keys, added_keys)
    involved |= _repeated(added.key)
    involved[at >= 0] |= table.shard[at[at >= 0]] >= 0
    # The handles whose parts are joined anew.
    touched = {*(pruned ^ before.pruned), *_handles(added, involved, shards)}
    for shard in [*new, *gone] if before.several else ():
        touched.update(filter(before.several.__contains__, shard.parts.keyed_handles()))
    for shard in new if pruned else ():
        touched.update(pruned.intersection(shard.parts.keyed_handles()))

    several, dropped = before.several, table.shard < 0
    if touched:
        handles = sorted(touched)
        touched_keys = keyed(handles)
        held = match(old_keys, touched_keys)
        held, involved = held[held >= 0], match(touched_keys, added_keys) >= 0
        parts = {key: [p for p in several.get(key, ()) if p.shard in present] for key in handles}
        _add_parts(parts, table.subset(held[~dropped[held]]), shards, without=several)
        _add_parts(parts, added.subset(involved), shards, without={})
        several, kept = dict(several), ~shard_runs.holding(table.subset(held))
        shard_runs = ShardRunTable._make([*(a[kept] for a in shard_runs[:3]), shard_runs.end])
        keys = touched_keys.keys.tolist()
        joined, shard_runs = _join_all(parts, keys, several, pruned, shards, shard_runs, report)
        dropped[held] = True
        joined = joined._replace(changed=joined.changed + version)
        added = _concatenated(added.subset(~involved), joined)
        at = np.append(at[~involved], match(old_keys, keyed_parts(joined, shards)))

    stored = ShardSet(shards, shard_runs, old.stored.losses + bool(gone or dropped.any()))
    is_known = at >= 0
    replacing, at = added.subset(is_known), at[is_known]
    fresh = added.subset(~is_known) if len(at) else added
    if (order := Index(fresh, stored, columns, version).by_age()) is not None:
        for array in fresh[1:]:  # One at a time, so that memory never holds two tables.
            array[:] = array.take(order)
    del order
    next_number = before.next_number + len(fresh.key)
    dtype = np.int32 if next_number < 2**31 else np.int64
    fresh = fresh._replace(number=np.arange(before.next_number, next_number, dtype=dtype))
    table = _merged(table, dropped, replacing, at, fresh)
    return Indexed(Index(table, stored, columns, version), several, pruned, next_number)


def _parts_of(shards: Sequence[Shard], first: int, version: int) -> tuple[EpisodeTable, Flags]:
    """Every part as though it were an episode, and which of them do not begin at row 0."""
    keys = _joined((shard.parts.keys() for shard in shards), np.dtype(np.int64))
    numbers = _joined((shard.parts.numbers() for shard in shards), NUMBERS)
    created, rows, last = (numbers[name].copy() for name in ("created", "rows", "last"))
    later = numbers["start"] > 0
    del numbers
    counts = np.array([len(shard.parts) for shard in shards], np.int32)
    sizes = np.array([shard.rows for shard in shards], np.int64)
    shard = np.arange(first, first + len(shards), dtype=np.int32).repeat(counts)
    part = np.arange(len(keys), dtype=np.int32)
    part -= (counts.cumsum(dtype=np.int32) - counts).repeat(counts)
    row = rows.cumsum()
    row -= rows
    row -= (sizes.cumsum() - sizes).repeat(counts)
    changed = np.full(len(keys), version, np.int32)
    return EpisodeTable(keys, keys, created, rows, last, shard, part, row, changed), later


def _joined(pieces: Iterable[bytes], dtype: np.dtype[Any]) -> Array:
    """Unlike `bytes.join`, this holds one piece at a time."""
    joined = bytearray()
    for piece in pieces:
        joined += piece
    return np.frombuffer(joined, dtype)


def _repeated(keys: Integers) -> Flags:
    ordered = np.sort(keys)
    return match_integers(ordered[1:][ordered[1:] == ordered[:-1]], keys) >= 0


def _handles(table: EpisodeTable, chosen: Flags, shards: Sequence[Shard]) -> list[str]:
    places = zip(table.shard[chosen].tolist(), table.part[chosen].tolist(), strict=True)
    return [shards[shard].parts.keyed_handle(number) for shard, number in places]


def _add_parts(
    parts: dict[str, list[StoredPart]],
    table: EpisodeTable,
    shards: Sequence[Shard],
    without: Mapping[str, object],
) -> None:
    fields = (array.tolist() for array in (table.shard, table.part, table.row))
    for shard_number, number, row in zip(*fields, strict=True):
        shard = shards[shard_number]
        if (handle := shard.parts.keyed_handle(number)) not in without:
            parts[handle].append(StoredPart(shard.parts[number], shard, number, row))


def _join_all(
    parts: Mapping[str, Sequence[StoredPart]],
    keys: Sequence[int],
    several: dict[str, Sequence[StoredPart]],
    pruned: frozenset[str],
    shards: Sequence[Shard],
    shard_runs: ShardRunTable,
    report: Report,
) -> tuple[EpisodeTable, ShardRunTable]:
    """Return the episodes that these parts make up and all shard runs, and update `several`."""
    numbers = {shard: number for number, shard in enumerate(shards)}
    episodes, more, end = [], [], shard_runs.end
    for (handle, stored), key in zip(parts.items(), keys, strict=True):
        if len(stored) > 1 or (stored and (stored[0].part.start or handle in pruned)):
            several[handle] = stored
        elif earlier := several.pop(handle, None):
            report(earlier[0].part.id, None)
        if not stored or handle in pruned:
            continue
        head, runs, problem = join(stored)
        report(stored[0].part.id, problem)
        if head is None:
            continue
        part, row = head.part, runs[0].row
        if len(runs) > 1:
            more += [
                (end + run.start, numbers[run.shard], run.row - run.start - end) for run in runs
            ]
            row, end = ~end, end + part.stop
        shard = numbers[head.shard]
        episodes.append((0, key, part.created, part.stop, part.last, shard, head.number, row, 0))
    added = np.array(more, np.int64).reshape(-1, 3).T
    arrays = [np.append(old, new) for old, new in zip(shard_runs[:3], added, strict=True)]
    found = np.array(episodes, np.int64).reshape(-1, len(EpisodeTable._fields)).T
    typed = (new.astype(like.dtype) for new, like in zip(found, _EMPTY_TABLE, strict=True))
    return EpisodeTable(*typed), ShardRunTable._make([*arrays, end])


def _concatenated(one: EpisodeTable, other: EpisodeTable) -> EpisodeTable:
    return EpisodeTable(*[np.concatenate(pair) for pair in zip(one, other, strict=True)])


def _merged(
    table: EpisodeTable, dropped: Flags, added: EpisodeTable, at: Integers, fresh: EpisodeTable
) -> EpisodeTable:
    """`table` with `added` at the positions `at`, without the other dropped, and then `fresh`."""
    if not len(table.key):
        return fresh
    if len(fresh.key) or len(at):
        table = _concatenated(table, fresh)
        dropped = np.concatenate([dropped, np.zeros(len(fresh.key), bool)])
        dropped[at] = False
        for target, source in zip(table[1:], added[1:], strict=True):
            target[at] = source
    lost = int(np.count_nonzero(dropped))
    if lost and dropped[:lost].all():  # Pruning the oldest episodes copies nothing.
        return EpisodeTable._make([array[lost:] for array in table])
    return table.subset(~dropped) if lost else table
