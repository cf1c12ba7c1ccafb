"""The one read path: from runs of rows of an index's episodes to arrays."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from collector._types import Array, Arrays, Flags, Integers
from collector.devices.libraries import clear, like
from collector.index.index import Index
from collector.index.recoding import Recoded
from collector.read.held import gather_held
from collector.read.resident import ResidentColumns
from collector.read.resources import ReadResources
from collector.read.shard_reads import ShardReads, readers_of
from collector.read.spans import Spans, spans_of_rows, spans_of_windows
from collector.schema.columns import Column, empty_rows, finished_rows
from collector.storage.pool import SERIAL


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


_PLAIN = ReadResources()


def read(
    index: Index,
    runs: Run | Runs | Mapping[str, Runs],
    columns: Sequence[Column],
    resources: ReadResources = _PLAIN,
) -> Arrays:
    """Return a new array for each column. With a mapping, each column has its own runs."""
    if index.additions.recoded and resources.on_device is not None:
        recoded_names = {name for recoded in index.additions.recoded for name in recoded.columns}
        on_host = [column for column in columns if column.name in recoded_names]
        others = [column for column in columns if column not in on_host]
        arrays = _read_stored(index, runs, others, resources)
        arrays |= _read_stored(index, runs, on_host, resources._replace(on_device=None))
        arrays = {column.name: arrays[column.name] for column in columns}
    else:
        arrays = _read_stored(index, runs, columns, resources)
    if index.additions.clipped is not None:
        _mark_ends(index, runs, columns, arrays)
    for recoded in index.additions.recoded:
        for column in columns:
            if column.name in recoded.columns:
                column_runs = runs if isinstance(runs, Run | Runs) else runs[column.name]
                _recode(index, recoded, column, Runs(*column_runs), arrays[column.name])
    return arrays


def _mark_ends(
    index: Index, runs: Run | Runs | Mapping[str, Runs], columns: Sequence[Column], arrays: Arrays
) -> None:
    """Give the first and last rows of clips the flags and the filler of an episode's."""
    found: dict[int, tuple[Flags | None, Flags | None]] = {}
    for column in columns:
        name, meaning = column.name, column.meaning
        if not (meaning.has_zero_rows or name in ("is_first", "is_last")):
            continue
        own = runs if isinstance(runs, Run | Runs) else runs[name]
        if id(own) not in found:
            episode, row, count, step, real = Runs(*own)
            if count is not None:
                episode = np.asarray(episode)[..., None]
                row = np.asarray(row)[..., None] + _steps(count, step)
            first, last = (
                ends if real is None else ends & real for ends in index.ends(episode, row)
            )
            found[id(own)] = (
                first if 1 in first.tobytes() else None,
                last if 1 in last.tobytes() else None,
            )
        for rows, is_filler, flag in zip(
            found[id(own)], (meaning.step, meaning.lacks_last), ("is_first", "is_last"), strict=True
        ):
            if rows is not None and name == flag:
                arrays[name] = arrays[name] | like(rows, arrays[name])
            elif rows is not None and is_filler:
                arrays[name] = clear(arrays[name], rows)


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
        names = {layer.name if (layer := holders.get(c.name)) else None for c in columns}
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
        arrays = {name: array for some in found for name, array in some.items()}
        return {column.name: arrays[column.name] for column in columns}
    layer = holders[columns[0].name]
    there: Run | Runs | dict[str, Runs]
    if isinstance(runs, Run | Runs):
        there = runs._replace(episode=index.in_layer(layer, runs.episode))
    else:
        distinct = {id(runs[column.name]): runs[column.name] for column in columns}
        moved = {k: Runs(index.in_layer(layer, r.episode), *r[1:]) for k, r in distinct.items()}
        there = {column.name: moved[id(runs[column.name])] for column in columns}
    resident = resources.resident and resources.resident.of_layer(layer)
    on_device = resources.on_device and resources.on_device.of_layer(layer)
    resources = resources._replace(resident=resident, on_device=on_device)
    return _read_stored(layer.index, there, columns, resources)


class _Reading:
    """Gathers resident rows at once, and collects the others so that their requests overlap."""

    def __init__(self, index: Index, resources: ReadResources) -> None:
        self._index, self._resources = index, resources
        self._arrays: Arrays = {}
        self._reads: ShardReads | None = None
        #: Rows that are put in last: their column, which rows they are, and their values.
        self._patches: list[tuple[str, Flags, Array]] = []

    def add_run(self, run: Run, columns: Sequence[Column]) -> None:
        spans = _spans_of_run(self._index, run)
        for column in columns:
            self._arrays[column.name] = self._request(spans, column)

    def add_runs(self, runs: Runs, columns: Sequence[Column]) -> None:
        index = self._index
        episode, start, count, step, real = runs
        if count is not None and (real is not None or index.any_joined(episode)):
            episode, start = episode[..., None], start[..., None] + _steps(count, step)
            count = None
        shard, row = index.locate(episode, start if real is None else start * real)
        on_device = self._resources.on_device
        if index.stored.in_memory:
            if count is not None:
                shard, row, count = shard[..., None], row[..., None] + _steps(count, step), None
            if (in_files := self._add_from_memory(shard, row, real, columns)) is None:
                return
            shard, row, real = in_files
            on_device = None if self._patches else on_device
        if on_device is not None:
            each = shard, row
            if count is not None:
                each = shard[..., None], row[..., None] + _steps(count, step)
            pool = self._resources.pool or SERIAL
            self._arrays |= (found := on_device.gather(index.stored, *each, real, columns, pool))
            if not (columns := [column for column in columns if column.name not in found]):
                return
        if (resident := self._resources.resident) is not None:
            if mapped := resident.maps.of(index.stored):
                gatherers, columns = mapped.divide(columns)
                each = shard, row
                if count is not None:
                    each = shard[..., None], row[..., None] + _steps(count, step)
                self._arrays |= mapped.gather(gatherers, *each, real)
            columns = self._gather(resident, shard, row, count, step, real, columns)
            if not columns:
                return
        if count is None:
            self.add_spans(spans_of_rows(index.stored.shards, shard, row, real), row.shape, columns)
            return
        spans = spans_of_windows(index.stored.shards, shard, row, count, step)
        self.add_spans(spans, (*row.shape, count), columns)

    def add_spans(self, spans: Spans, shape: tuple[int, ...], columns: Sequence[Column]) -> None:
        for column in columns:
            self._arrays[column.name] = self._request(spans, column).reshape(shape + column.shape)

    def finish(self, columns: Sequence[Column]) -> Arrays:
        if self._reads is not None:
            self._reads.run()
        for name, rows, values in self._patches:
            self._arrays[name][rows] = values
        return {c.name: finished_rows(c, self._arrays[c.name]) for c in columns}

    def _add_from_memory(
        self, shard: Array, row: Integers, real: Flags | None, columns: Sequence[Column]
    ) -> tuple[Array, Integers, Flags | None] | None:
        """Gather the rows of shards in memory. Returns what is left to read, if anything is."""
        stored, in_files = self._index.stored, None
        for number in stored.in_memory:
            if 0 not in (held := shard == number).tobytes():
                self._arrays |= gather_held(
                    stored.shards[number], row, real, columns, self._resources
                )
                return None
            if held.any():
                held = np.broadcast_to(held, row.shape)
                some = row[held], None if real is None else np.broadcast_to(real, row.shape)[held]
                found = gather_held(stored.shards[number], *some, columns, _PLAIN)
                self._patches += [(name, held, values) for name, values in found.items()]
                in_files = ~held if in_files is None else in_files & ~held
        if in_files is None:
            return shard, row, real
        if not in_files.any():
            self._arrays |= {
                c.name: empty_rows(c, row.size).reshape(row.shape + c.shape) for c in columns
            }
            return None
        shard, other = np.broadcast_to(shard, row.shape), in_files.argmax()
        shard, row = (np.where(in_files, each, each.flat[other]) for each in (shard, row))
        return shard, row, in_files if real is None else in_files & real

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
        """Gather the columns that are resident, and return the others."""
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
                self._arrays[column.name] = array.take(addresses, 0, mode="clip")
                if count is not None:
                    shard, row = shard[..., None], row[..., None] + _steps(count, step)
                    count = None
                absent = addresses >= len(array)
                if absent.any():
                    shards = np.broadcast_to(shard, absent.shape)[absent]
                    spans = spans_of_rows(index.stored.shards, shards, row[absent], None)
                    self._patches.append((column.name, absent, self._request(spans, column)))
        return others

    def _request(self, spans: Spans, column: Column) -> Array:
        """Return the array that `finish` fills with these rows."""
        reads = self._reads = self._reads or ShardReads(self._resources)
        readers = readers_of(spans, column)
        reads.add(spans, readers, column, out := reads.new_rows(column, spans.rows))
        return out


@functools.lru_cache(8)
def _steps(count: int, step: int) -> Integers:
    return np.arange(0, count * step, step)


def _spans_of_run(index: Index, run: Run) -> Spans:
    episode, start, count, step = run
    shards, table = [], []
    for first, rows, shard, row in index.shard_runs(episode):
        low = max(0, -((start - first) // step))
        high = min(count, -((start - first - rows) // step))
        if low < high:
            shards.append(shard)
            table.append((row + start + low * step - first, step, high - low, low))
    return Spans(shards, range(len(shards) + 1), np.array(table, np.int64), count)
