"""Making the next index from the last one and the shards that are there now.

Most episodes are one part, and are handled as arrays. Only an id with several parts is joined in
Python, and only when one of them comes or goes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from collector._types import Flags, Integers
from collector.formats.shard import Shard
from collector.index.index import EpisodeTable, Index, ShardRunTable, ShardSet, empty_index, match
from collector.index.joining import StoredPart, join
from collector.schema.columns import Column
from collector.schema.parts import NUMBERS


@dataclass(frozen=True)
class Indexed:
    """An index, and what it takes to make the next one."""

    index: Index = field(default_factory=empty_index)
    #: By key, the parts of each id that is not simply one part that begins at row 0.
    several: Mapping[int, Sequence[StoredPart]] = field(default_factory=dict)
    #: The keys of the episodes that a pruning has begun to delete.
    pruned: frozenset[int] = frozenset()
    next_number: int = 0


#: Called with an episode's id, and with what is wrong with its parts or else None.
Report = Callable[[str, str | None], None]


def reindex(
    before: Indexed,
    shards: Sequence[Shard],
    columns: Mapping[str, Column],
    pruned: frozenset[int],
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

    added, later = _parts_of(new, len(shards) - len(new), version)
    at = match(table.key, added.key)
    touched = set(pruned ^ before.pruned)
    touched.update(added.key[later].tolist(), _repeated(added.key))
    touched.update(added.key[at >= 0][table.shard[at[at >= 0]] >= 0].tolist())
    if before.several:
        keys = np.frombuffer(b"".join([shard.parts.keys() for shard in gone]), np.int64)
        touched.update(filter(before.several.__contains__, [*added.key.tolist(), *keys.tolist()]))
    touched.update(pruned.intersection(added.key.tolist()) if pruned else ())

    several, dropped = before.several, table.shard < 0
    if touched:
        keys = np.fromiter(touched, np.int64, len(touched))
        held = match(table.key, keys)
        held, involved = held[held >= 0], match(keys, added.key) >= 0
        parts = {key: [p for p in several.get(key, ()) if p.shard in present] for key in touched}
        _add_parts(parts, table.subset(held[~dropped[held]]), shards, without=several)
        _add_parts(parts, added.subset(involved), shards, without={})
        several = dict(several)
        joined, shard_runs = _join_all(parts, several, pruned, shards, shard_runs, report)
        dropped[held] = True
        added = _concatenated(
            added.subset(~involved), joined._replace(changed=joined.changed + version)
        )
        at = match(table.key, added.key)

    stored = ShardSet(shards, shard_runs, old.stored.losses + bool(gone or dropped.any()))
    fresh = Index(added if (at < 0).all() else added.subset(at < 0), stored, columns, version)
    fresh = fresh.sorted_by_age()
    numbers = np.arange(before.next_number, before.next_number + len(fresh))
    table = _merged(table, dropped, added, at, fresh.table._replace(number=numbers))
    return Indexed(replace(fresh, table=table), several, pruned, before.next_number + len(fresh))


def _parts_of(shards: Sequence[Shard], first: int, version: int) -> tuple[EpisodeTable, Flags]:
    """Every part as though it were an episode, and which of them do not begin at row 0."""
    keys = np.frombuffer(b"".join([shard.parts.keys() for shard in shards]), np.int64)
    numbers = np.frombuffer(b"".join([shard.parts.numbers() for shard in shards]), NUMBERS)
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


def _repeated(keys: Integers) -> list[int]:
    ordered = np.sort(keys)
    return list(ordered[1:][ordered[1:] == ordered[:-1]].tolist())


def _add_parts(
    parts: dict[int, list[StoredPart]],
    table: EpisodeTable,
    shards: Sequence[Shard],
    without: Mapping[int, object],
) -> None:
    fields = (array.tolist() for array in (table.key, table.shard, table.part, table.row))
    for key, shard, number, row in zip(*fields, strict=True):
        if key not in without:
            parts[key].append(StoredPart(shards[shard].parts[number], shards[shard], number, row))


def _join_all(
    parts: Mapping[int, Sequence[StoredPart]],
    several: dict[int, Sequence[StoredPart]],
    pruned: frozenset[int],
    shards: Sequence[Shard],
    shard_runs: ShardRunTable,
    report: Report,
) -> tuple[EpisodeTable, ShardRunTable]:
    """Return the episodes that these parts make up and all shard runs, and update `several`."""
    numbers = {shard: number for number, shard in enumerate(shards)}
    episodes, more, end = [], [], shard_runs.end
    for key, own in parts.items():
        if len(own) > 1 or (own and (own[0].part.start or key in pruned)):
            several[key] = own
        elif earlier := several.pop(key, None):
            report(earlier[0].part.id, None)
        if not own or key in pruned:
            continue
        head, joined, problem = join(own)
        report(own[0].part.id, problem)
        if head is None:
            continue
        part, row = head.part, joined[0].row
        if len(joined) > 1:
            more += [(end + s.start, key, numbers[s.shard], s.row - s.start - end) for s in joined]
            row, end = ~end, end + part.stop
        shard = numbers[head.shard]
        episodes.append((0, key, part.created, part.stop, part.last, shard, head.number, row, 0))
    kept = match(np.fromiter(parts, np.int64, len(parts)), shard_runs.key) < 0
    added = np.array(more, np.int64).reshape(-1, 4).T
    arrays = [np.append(old[kept], new) for old, new in zip(shard_runs[:4], added, strict=True)]
    found = np.array(episodes, np.int64).reshape(-1, len(EpisodeTable._fields)).T
    typed = (new.astype(like.dtype) for new, like in zip(found, Indexed().index.table, strict=True))
    return EpisodeTable(*typed), ShardRunTable._make([*arrays, end])


def _concatenated(one: EpisodeTable, other: EpisodeTable) -> EpisodeTable:
    return EpisodeTable(*[np.concatenate(pair) for pair in zip(one, other, strict=True)])


def _merged(
    table: EpisodeTable, dropped: Flags, added: EpisodeTable, at: Integers, fresh: EpisodeTable
) -> EpisodeTable:
    """`table` with `added` at the positions `at`, without the other dropped, and then `fresh`."""
    if not len(table.key):
        return fresh
    replaced = at >= 0
    if len(fresh.key) or replaced.any():
        table = _concatenated(table, fresh)
        dropped = np.concatenate([dropped, np.zeros(len(fresh.key), bool)])
        dropped[at[replaced]] = False
        for target, source in zip(table[1:], added[1:], strict=True):
            target[at[replaced]] = source[replaced]
    lost = int(np.count_nonzero(dropped))
    if lost and dropped[:lost].all():  # Pruning the oldest episodes copies nothing.
        return EpisodeTable._make([array[lost:] for array in table])
    return table.subset(~dropped) if lost else table
