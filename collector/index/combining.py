"""Making one index of several, and showing an index with other columns."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from collector._types import Integers
from collector.index.column_changes import ChangedShards, renamed
from collector.index.index import Additions, EpisodeTable, Index, Layer, ShardRunTable, ShardSet
from collector.index.keys import match, match_integers
from collector.index.recoding import Recoded, Recoding
from collector.schema.columns import Column, check_columns


def with_changes(index: Index, changed: ChangedShards) -> Index:
    """The same episodes under `rename=` and the others. It must have no clips."""
    changes, old = changed.changes, index.additions
    layers = {
        id(each): each._replace(index=with_changes(each.index, changed)) for each in old.layers
    }
    columns = [changes.column(column) for column in index.columns.values()]
    check_columns(columns)
    recoded = []
    for each in old.recoded:
        named = {renamed(name, changes.rename): how for name, how in each.columns.items()}
        wide = {name: _widened(how, changes.widen.get(name, 0)) for name, how in named.items()}
        recoded.append(each._replace(columns=wide))
    holders = {renamed(n, changes.rename): layers[id(layer)] for n, layer in old.holders.items()}
    rewards = old.rewards and layers[id(old.rewards)]
    additions = Additions(old.tags, old.card, list(layers.values()), holders, rewards, recoded)
    by_name = {column.name: column for column in columns}
    return Index(index.table, changed.of_set(index.stored), by_name, index.version, additions)


def _widened(recoding: Recoding, width: int) -> Recoding:
    if recoding.order is None:
        return recoding
    return Recoding(np.append(recoding.order, np.arange(len(recoding.order), width)))


def concatenated(
    indexes: Sequence[Index],
    columns: Mapping[str, Column],
    recodings: Sequence[Mapping[str, Recoding]] = (),
) -> Index:
    """The episodes of all, numbered in that order. None may have clips.

    `recodings` has those that make each index agree with the others.
    """
    table, stored, firsts = _stacked(indexes)
    recoded, seen = [], set()
    for index, more in zip(indexes, recodings or [{}] * len(indexes), strict=True):
        first, count = firsts[id(index.stored)], len(index.stored.shards)
        for each in (
            () if first in seen else (*index.additions.recoded, *[Recoded(more)] * bool(more))
        ):
            shards = np.zeros(len(stored.shards), bool)
            shards[first : first + count] = True if each.shards is None else each.shards
            recoded.append(Recoded(each.columns, shards))
        seen |= {first} if count else set()
    holders = _holders(indexes, table.number)
    layers = list({id(layer): layer for layer in holders.values()}.values())
    tags = [index.additions.tags for index in reversed(indexes)]
    merged = tags[0] if len(tags) == 1 else {k: v for each in tags for k, v in each.items()}
    additions = Additions(merged, {}, layers, holders, holders.get("reward"), recoded)
    return Index(table, stored, columns, 0, additions)


def _stacked(indexes: Sequence[Index]) -> tuple[EpisodeTable, ShardSet, dict[int, int]]:
    """Also returns, by the `id` of each `ShardSet`, the number that its first shard gets."""
    sets = list({id(index.stored): index.stored for index in indexes}.values())
    firsts, ends, runs, count, end = {}, {}, [], 0, 0
    for stored in sets:
        firsts[id(stored)], ends[id(stored)] = count, end
        begin, shard, shift, own_end = stored.shard_runs
        runs.append((begin + end, shard + count, shift - end))
        count, end = count + len(stored.shards), end + own_end
    tables = []
    for index in indexes:
        table, key = index.table, id(index.stored)
        row = np.where(table.row < 0, table.row - ends[key], table.row)
        tables.append(table._replace(shard=table.shard + firsts[key], row=row))
    table = EpisodeTable._make(map(np.concatenate, zip(*tables, strict=True)))
    whole = sets[0]
    if len(sets) > 1:
        joined = ShardRunTable._make([*map(np.concatenate, zip(*runs, strict=True)), end])
        shards = [shard for stored in sets for shard in stored.shards]
        whole = ShardSet(shards, joined, sum(stored.losses for stored in sets))
    return table._replace(number=np.arange(len(table.key))), whole, firsts


def _holders(indexes: Sequence[Index], numbers: Integers) -> dict[str, Layer]:
    """A column that some index has from a layer comes from a layer of all of them."""
    holders, made = {}, dict[tuple[int, ...], Layer]()
    for name in dict.fromkeys(name for index in indexes for name in index.additions.holders):
        layers = [index.additions.holders.get(name) for index in indexes]
        if (key := tuple(map(id, layers))) not in made:
            rows = [
                index
                if each is None
                else each.index.subset(index.in_layer(each, np.arange(len(index))))
                for index, each in zip(indexes, layers, strict=True)
            ]
            first = next(each for each in layers if each is not None)
            taken = sum(layer.name.rstrip("'") == first.name for layer in made.values())
            joined = Index(*_stacked(rows)[:2], first.index.columns, 0)
            made[key] = Layer(first.name + "'" * taken, joined, numbers, first.where)
        holders[name] = made[key]
    return holders


def without_repeats(index: Index, *, by_id: bool) -> Index:
    """The first of each episode. Handles tell them apart in one dataset, and ids in several."""
    keyed = index.keyed_ids if by_id else index.keyed_handles()
    firsts = np.unique(match(keyed, keyed), return_index=True)[1]
    return index if len(firsts) == len(index) else index.subset(np.sort(firsts))


def renumbered(index: Index, before: Index, next_number: int) -> tuple[Index, int]:
    """The index that follows `before`: episodes keep their numbers and order, and new ones follow.

    Also returns the next free number.
    """
    table, version = index.table, before.version + 1
    numbers = np.append(before.table.number, -1)[match_integers(before.table.key, table.key)]
    new = np.flatnonzero(numbers < 0)
    numbers[new] = np.arange(next_number, next_number + len(new))
    next_number += len(new)
    layers = {}
    for layer in index.additions.layers:
        positions = np.full(next_number, -1)
        positions[numbers] = layer.positions.take(table.number)
        layers[id(layer)] = layer._replace(positions=positions)
    old = index.additions
    holders = {name: layers[id(layer)] for name, layer in old.holders.items()}
    rewards = old.rewards and layers[id(old.rewards)]
    additions = replace(old, layers=list(layers.values()), holders=holders, rewards=rewards)
    table = table._replace(number=numbers, changed=np.full(len(numbers), version, np.int32))
    if len(before):
        table = table.subset(numbers.argsort(kind="stable"))
    return Index(table, index.stored, index.columns, version, additions), next_number
