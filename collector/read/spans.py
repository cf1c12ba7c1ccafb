"""Spans: the rows of one array of a read, as evenly spaced rows of shards."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from collector._types import Array, Flags, Integers
from collector.formats.shard import Shard
from collector.storage.joining import group_bounds


class Spans(NamedTuple):
    """`shards[n]` has the spans `bounds[n]` to `bounds[n + 1]`. A shard of None gives zeros."""

    shards: Sequence[Shard | None]
    bounds: Sequence[int]
    #: For each span: its first row in the shard, its step, its number of rows, and the row of the
    #: array to which the first one goes.
    table: Integers
    #: How many rows the array has.
    rows: int


def spans_of_range(shard: Shard, start: int, count: int) -> Spans:
    if not count:
        return Spans([], [0], np.zeros((0, 4), np.int64), 0)
    return Spans([shard], [0, 1], np.array([[start, 1, count, 0]]), count)


def spans_of_windows(
    shards: Sequence[Shard], shard: Array, row: Integers, count: int, step: int
) -> Spans:
    """`count` rows from each `row` on. `shard` has positions in `shards`."""
    table = np.empty((row.size if count else 0, 4), np.int64)
    if not len(table):
        return Spans([], [0], table, 0)
    table[:, 0], table[:, 1], table[:, 2] = row.ravel(), step, count
    table[:, 3] = np.arange(0, row.size * count, count)
    return _by_shard(shards, _flat(shard, row), table, row.size * count)


def spans_of_rows(
    shards: Sequence[Shard], shard: Array, row: Integers, real: Flags | None
) -> Spans:
    """Join rows that are named one by one into spans of one shard and one step."""
    if not row.size:
        return Spans([], [0], np.zeros((0, 4), np.int64), 0)
    width, shard, row = row.shape[-1], _flat(shard, row), row.ravel()
    if real is not None:
        shard = np.where(real.ravel(), shard, -1)
        row = np.where(real.ravel(), row, np.arange(row.size))
    gaps = row[1:] - row[:-1]
    linked = (shard[1:] == shard[:-1]) & (gaps > 0)
    linked[width - 1 :: width] = False
    linked[1:] &= ~linked[:-1] | (gaps[1:] == gaps[:-1])
    bounds = np.concatenate([[0], (~linked).nonzero()[0] + 1, [row.size]])
    firsts = bounds[:-1]
    steps = np.append(np.where(linked, gaps, 1), 1)[firsts]
    table = np.array([row[firsts], steps, bounds[1:] - firsts, firsts]).T
    return _by_shard(shards, shard[firsts], table, row.size)


def _flat(shard: Array, row: Integers) -> Array:
    return (shard if shard.shape == row.shape else np.broadcast_to(shard, row.shape)).ravel()


def _by_shard(shards: Sequence[Shard], shard: Array, table: Integers, rows: int) -> Spans:
    order = shard.argsort(kind="stable")
    shard = shard[order]
    bounds = group_bounds(shard)
    used = [None if number < 0 else shards[number] for number in shard[bounds[:-1]].tolist()]
    return Spans(used, bounds.tolist(), table.take(order, 0), rows)
