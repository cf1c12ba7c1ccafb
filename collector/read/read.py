"""The one read path: from runs of rows of an index's episodes to arrays."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from collector._types import Array, Arrays, Flags, Integers
from collector.formats.shard import Shard
from collector.index.index import Index
from collector.index.recoding import Recoded
from collector.read.batch_memory import BatchMemory
from collector.read.resident import ResidentColumns
from collector.schema.columns import Column, blank, empty_rows, finished_rows
from collector.storage.cache import BlockCache
from collector.storage.column_reader import BlockReads
from collector.storage.pool import SERIAL, Pool


class Runs(NamedTuple):
    """`count` rows, `step` apart, from row `start` of each `episode`. The two arrays broadcast.

    A column comes with their shape, then `count` unless that is None, then the shape of a row.
    Rows that are not `real` come as zeros; all others must exist.
    """

    episode: Integers
    start: Integers
    count: int | None = None  # type: ignore[assignment]
    step: int = 1
    real: Flags | None = None


class Run(NamedTuple):
    """One run, for which no array is made."""

    episode: int
    start: int
    count: int  # type: ignore[assignment]
    step: int = 1


class ReadResources(NamedTuple):
    """What a read may use. None of it changes the result."""

    cache: BlockCache | None = None
    pool: Pool | None = None
    memory: BatchMemory | None = None
    resident: ResidentColumns | None = None


#: A shard, or None for zeros; the first row in it; the step; and the rows of the result to fill.
_Span: TypeAlias = tuple[Shard | None, int, int, int, int]
_PLAIN = ReadResources()


def read(
    index: Index,
    runs: Run | Runs | Mapping[str, Runs],
    columns: Sequence[Column],
    resources: ReadResources = _PLAIN,
) -> Arrays:
    """Return a new array for each column. With a mapping, each column has its own runs."""
    arrays = _read_stored(index, runs, columns, resources)
    for recoded in index.additions.recoded:
        for column in columns:
            if column.name in recoded.columns:
                own = runs if isinstance(runs, Run | Runs) else runs[column.name]
                _recode(index, recoded, column, Runs(*own), arrays[column.name])
    return arrays


def _recode(index: Index, recoded: Recoded, column: Column, runs: Runs, values: Array) -> None:
    episode, row = np.asarray(runs.episode), np.asarray(runs.start)
    if runs.count is not None:
        episode, row = episode[..., None], row[..., None] + _steps(runs.count, runs.step)
    episode, row, chosen = np.broadcast_arrays(episode, row, runs.real is None or runs.real)
    if recoded.shards is not None:
        chosen = chosen & recoded.shards.take(index.locate(episode, row * chosen)[0])
    real = column.meaning.is_real(*index.ends(episode[chosen], row[chosen]))
    values[chosen] = recoded.columns[column.name].apply(values[chosen], real)


def _read_stored(
    index: Index,
    runs: Run | Runs | Mapping[str, Runs],
    columns: Sequence[Column],
    resources: ReadResources,
) -> Arrays:
    if holders := index.additions.holders:
        names = {own.name if (own := holders.get(c.name)) else None for c in columns}
        if names - {None}:
            return _read_with_layers(index, runs, columns, resources, mixed=len(names) > 1)
    reading = _Reading(index, resources)
    if isinstance(runs, Run):
        reading.add_run(runs, columns)
    elif isinstance(runs, Runs):
        reading.add_runs(runs, columns)
    else:
        groups: dict[int, list[Column]] = {}
        for column in columns:
            groups.setdefault(id(runs[column.name]), []).append(column)
        for group in groups.values():
            reading.add_runs(runs[group[0].name], group)
    return reading.finish(columns)


def _read_with_layers(
    index: Index,
    runs: Run | Runs | Mapping[str, Runs],
    columns: Sequence[Column],
    resources: ReadResources,
    mixed: bool,
) -> Arrays:
    holders = index.additions.holders
    if mixed:
        groups: dict[int, list[Column]] = {}
        for column in columns:
            groups.setdefault(id(holders.get(column.name)), []).append(column)
        found = [_read_stored(index, runs, group, resources) for group in groups.values()]
        arrays = {name: array for own in found for name, array in own.items()}
        return {column.name: arrays[column.name] for column in columns}
    layer = holders[columns[0].name]
    there: Run | Runs | dict[str, Runs]
    if isinstance(runs, Run | Runs):
        there = runs._replace(episode=index.in_layer(layer, runs.episode))
    else:
        distinct = {id(runs[column.name]): runs[column.name] for column in columns}
        moved = {k: Runs(index.in_layer(layer, r.episode), *r[1:]) for k, r in distinct.items()}
        there = {column.name: moved[id(runs[column.name])] for column in columns}
    cache, pool, memory, resident = resources
    resident = resident and resident.of_layer(layer)
    return _read_stored(layer.index, there, columns, ReadResources(cache, pool, memory, resident))


class _Reading:
    """Gathers resident rows at once, and collects the others so that their requests overlap."""

    def __init__(self, index: Index, resources: ReadResources) -> None:
        self._index, self._resources = index, resources
        self._arrays: Arrays = {}
        self._reads: BlockReads | None = None
        #: Rows that a partly resident column lacks: its array, which rows, and their values.
        self._patches: list[tuple[Array, Flags, Array]] = []

    def add_run(self, run: Run, columns: Sequence[Column]) -> None:
        spans = _spans_of_run(self._index, run)
        if len(spans) != 1 or (shard := spans[0][0]) is None:
            return self.add_spans(spans, (run.count,), columns)
        reads = self._reads = BlockReads(self._resources.cache, self._resources.pool)
        for column in columns:
            self._arrays[column.name] = shard.requested(reads, column, spans[0][1], *run[2:])

    def add_runs(self, runs: Runs, columns: Sequence[Column]) -> None:
        index = self._index
        episode, start, count, step, real = runs
        if count is not None and (real is not None or index.any_joined(episode)):
            episode, start = episode[..., None], start[..., None] + _steps(count, step)
            count = None
        shard, row = index.locate(episode, start if real is None else start * real)
        if (resident := self._resources.resident) is not None:
            if mapped := resident.maps.of(index.stored):
                gatherers, columns = mapped.divide(columns)
                each = shard, row
                if count is not None:
                    each = shard[..., None], row[..., None] + _steps(count, step)
                self._arrays |= mapped.gather(gatherers, *each, real)
            gather = self._gather if index.stored.in_memory is None else self._gather_from_files
            columns = gather(resident, shard, row, count, step, real, columns)
            if not columns:
                return
        if count is None:
            self.add_spans(_spans_of_rows(index, shard, row, real), row.shape, columns)
            return
        spans = _spans_of_windows(index, shard, row, count, step)
        self.add_spans(spans, (*row.shape, count), columns)

    def add_spans(
        self, spans: Sequence[_Span], shape: tuple[int, ...], columns: Sequence[Column]
    ) -> None:
        for column in columns:
            self._arrays[column.name] = self._request(spans, column).reshape(shape + column.shape)

    def finish(self, columns: Sequence[Column]) -> Arrays:
        if self._reads is None:
            return {column.name: self._arrays[column.name] for column in columns}
        self._reads.run()
        for array, absent, values in self._patches:
            array[absent] = values
        return {c.name: finished_rows(c, self._arrays[c.name]) for c in columns}

    def _gather_from_files(
        self,
        resident: ResidentColumns,
        shard: Array,
        row: Integers,
        count: int | None,
        step: int,
        real: Flags | None,
        columns: Sequence[Column],
    ) -> Sequence[Column]:
        """As `_gather`, but the rows of shards that are in memory are read where they are."""
        stored = self._index.stored
        held = np.take(stored.in_memory, shard)  # type: ignore[arg-type]
        if not held.any():
            return self._gather(resident, shard, row, count, step, real, columns)
        if held.all():
            return columns
        if shard.shape != row.shape:
            shard, held = np.broadcast_to(shard, row.shape), np.broadcast_to(held, row.shape)
        other = held.argmin()
        filed = np.where(held, shard.flat[other], shard), np.where(held, row.flat[other], row)
        left = self._gather(resident, *filed, count, step, real, columns)
        if count is None:
            own = None if real is None else np.broadcast_to(real, row.shape)[held]
            spans = _spans_of_rows(self._index, shard[held], row[held], own)
        else:
            spans = _spans_of_windows(self._index, shard[held], row[held], count, step)
        shape = (np.count_nonzero(held), *(() if count is None else (count,)))
        for column in columns:
            if not left or column not in left:
                taken = self._arrays[column.name]
                values = self._request(spans, column).reshape(shape + column.shape)
                self._patches.append((taken, held, values))
        return left

    def _gather(
        self,
        resident: ResidentColumns,
        shard: Array,
        row: Integers,
        count: int | None,
        step: int,
        real: Flags | None,
        columns: Sequence[Column],
    ) -> Sequence[Column]:
        """Take the columns that are resident, and return the others."""
        index = self._index
        found = resident.addresses(
            index.stored, shard, row, columns, self._resources.pool or SERIAL
        )
        if found is None:
            return columns
        arrays, addresses, limit = found
        if count is not None:
            addresses = addresses[..., None] + _steps(count, step)
        elif real is not None:
            addresses *= real
        others = []
        for column in columns:
            array = arrays.get(column.name)
            if array is None:
                others.append(column)
            elif len(array) >= limit:
                self._arrays[column.name] = array.take(addresses, 0)
            else:
                taken = self._arrays[column.name] = array.take(addresses, 0, mode="clip")
                if count is not None:
                    shard, row = shard[..., None], row[..., None] + _steps(count, step)
                    count = None
                absent = addresses >= len(array)
                if absent.any():
                    shards = np.broadcast_to(shard, absent.shape)[absent]
                    spans = _spans_of_rows(index, shards, row[absent], None)
                    self._patches.append((taken, absent, self._request(spans, column)))
        return others

    def _request(self, spans: Sequence[_Span], column: Column) -> Array:
        """Return the array that `finish` fills with these rows."""
        reads = self._reads = self._reads or BlockReads(self._resources.cache, self._resources.pool)
        memory = self._resources.memory
        # This checks each block table before memory is taken.
        readers = [None if span[0] is None else span[0].reader_as(column) for span in spans]
        rows = spans[-1][4] if spans else 0
        out = empty_rows(column, rows) if memory is None else memory.rows(column, rows)
        for reader, (shard, row, step, low, high) in zip(readers, spans, strict=True):
            if reader is not None:
                reads.add(reader, row, step, out[low:high])
            elif shard is not None:
                shard.request(reads, column, row, step, out[low:high])
            else:
                out[low:high] = blank(column)
        return out


@functools.lru_cache(8)
def _steps(count: int, step: int) -> Integers:
    return np.arange(0, count * step, step)


def _spans_of_run(index: Index, run: Run) -> list[_Span]:
    episode, start, count, step = run
    spans: list[_Span] = []
    for first, rows, shard, row in index.shard_runs(episode):
        low = max(0, -((start - first) // step))
        high = min(count, -((start - first - rows) // step))
        if low < high:
            spans.append((shard, row + start + low * step - first, step, low, high))
    return spans


def _spans_of_windows(
    index: Index, shard: Array, row: Integers, count: int, step: int
) -> list[_Span]:
    shards, numbers = index.stored.shards, np.broadcast_to(shard, row.shape).ravel().tolist()
    return [
        (shards[number], first, step, at * count, (at + 1) * count)
        for at, (number, first) in enumerate(zip(numbers, row.ravel().tolist(), strict=True))
    ]


def _spans_of_rows(index: Index, shard: Array, row: Integers, real: Flags | None) -> list[_Span]:
    """Join rows that are named one by one into spans of one shard and one step."""
    if not row.size:
        return []
    width, shard = row.shape[-1], np.broadcast_to(shard, row.shape).ravel()
    row = row.ravel()
    if real is not None:
        shard, row = (
            np.where(real.ravel(), shard, -1),
            np.where(real.ravel(), row, np.arange(row.size)),
        )
    gaps = row[1:] - row[:-1]
    linked = (shard[1:] == shard[:-1]) & (gaps > 0)
    linked[width - 1 :: width] = False
    linked[1:] &= ~linked[:-1] | (gaps[1:] == gaps[:-1])
    lows = np.concatenate([[0], np.flatnonzero(~linked) + 1])
    steps = np.append(np.where(linked, gaps, 1), 1)[lows]
    shards = [None if n < 0 else index.stored.shards[n] for n in shard[lows].tolist()]
    bounds = [*lows.tolist(), row.size]
    return list(zip(shards, row[lows].tolist(), steps.tolist(), bounds, bounds[1:], strict=False))
