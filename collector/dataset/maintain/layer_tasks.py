"""Computing a layer for some episodes: reading ahead, checking the results, and storing them."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from collector._types import Arrays
from collector.dataset.additions.overlay import LayerSource
from collector.dataset.catalog import Catalog, CatalogOptions
from collector.dataset.dataset import Dataset, view_of
from collector.dataset.index import Index
from collector.dataset.index_view import StoredEpisode
from collector.dataset.write.draft import Chunk
from collector.dataset.write.parts import Stored
from collector.dataset.write.publisher import Publisher
from collector.errors import CollectorError, NotFoundError, SchemaError
from collector.schema import records
from collector.schema.columns import (
    FLAGS,
    Column,
    blank,
    column_of,
    concatenate_rows,
    is_step,
    size_of,
)
from collector.schema.records import Part
from collector.schema.values import as_array, fit, flatten
from collector.storage.cache import stream_cache
from collector.storage.folder import Folder
from collector.storage.pool import Job, Pool

LayerFunction = Callable[[Arrays], Mapping[str, Any]]
_PART_BYTES = 2**25
#: The longest that computed episodes wait for their shard, and so what a crash can cost.
_FLUSH_SECONDS = 10.0
_READ_AHEAD = 2


def layer_index(folder: Folder) -> Index:
    catalog = Catalog([LayerSource(folder)], CatalogOptions(bare=True))
    catalog.refresh()
    return catalog.index


@dataclass(frozen=True)
class LayerTask:
    """Some episodes to compute. It pickles, and running it twice does no harm."""

    data: Dataset
    ids: Sequence[str]
    folder: Folder
    function: LayerFunction
    reads: Sequence[Column]
    rows: int | None
    dtypes: Mapping[str, np.dtype]
    options: Mapping[str, Any]


def compute(task: LayerTask, advance: Callable[[int], None] | None = None) -> int:
    if not task.ids:
        return 0
    publisher = Publisher(task.folder, flush_seconds=_FLUSH_SECONDS, **task.options)
    output, done = _Output(task, publisher), 0
    try:
        with contextlib.closing(_read_ahead(task)) as pieces:
            for head, start, stop, rows in pieces:
                output.add(head, start, stop, task.function(rows))
                if stop == head.stop:
                    done += 1
                    if done & (done - 1) == 0:  # So even a short run keeps half of its work.
                        publisher.flush()
                    if advance is not None:
                        advance(1)
    except BaseException:
        with contextlib.suppress(CollectorError):  # Keep what is done; the first error says more.
            publisher.close()
        raise
    publisher.close()
    return len(task.ids)


def _read_ahead(task: LayerTask) -> Generator[tuple[Part, int, int, Arrays], None, None]:
    """Yield each episode's pieces, and read the next ones meanwhile."""
    view = view_of(task.data)
    index, jobs = view.index, deque[tuple[Part, int, int, Job[Arrays]]]()
    positions = [position for position in index.find(task.ids).tolist() if position >= 0]

    def finished(keep: int) -> Iterator[tuple[Part, int, int, Arrays]]:
        while len(jobs) > keep:
            head, start, stop, job = jobs.popleft()
            try:
                rows = job.result()
            except NotFoundError:
                if StoredEpisode.find(view.catalog, head.id) is not None:
                    raise
                continue  # It was pruned meanwhile.
            yield head, start, stop, rows

    with stream_cache() as cache, contextlib.closing(Pool(_READ_AHEAD)) as pool:
        for position in positions:
            episode = StoredEpisode(view.catalog, index, position)
            step = task.rows or episode.rows
            for start in range(0, episode.rows, step):
                stop = min(start + step, episode.rows)
                job = pool.submit(episode.read, task.reads, start, stop, cache)
                jobs.append((episode.part, start, stop, job))
                yield from finished(_READ_AHEAD)
        yield from finished(0)


class _Output:
    """Checks what the function returns, and hands it to the publisher in parts."""

    def __init__(self, task: LayerTask, publisher: Publisher) -> None:
        self._task, self._publisher = task, publisher
        self._columns: tuple[Column, ...] = ()
        # Of two runs that compute one episode, the later one holds.
        self._revision = records.now()
        self._pending: list[Arrays] = []

    def add(self, head: Part, start: int, stop: int, result: Mapping[str, Any]) -> None:
        try:
            arrays = self._checked(result, stop - start)
        except SchemaError as error:
            raise SchemaError(
                f"The layer's function failed on episode {head.id}, rows {start} to {stop - 1}: "
                f"{error} The episodes before it are stored."
            ) from error
        if not start:
            origin = head.id, head.created, head.seed, head.group, None
            self._stored, self._pending, self._size = Stored(*origin, 0, self._revision), [], 0
            for name in [name for name in arrays if is_step(name)]:
                arrays[name][0] = blank(arrays[name])
        self._pending.append(arrays)
        self._size += sum(map(size_of, arrays.values()))
        if stop == head.stop or self._size >= _PART_BYTES:
            joined = {
                name: concatenate_rows([own[name] for own in self._pending]) for name in arrays
            }
            rewards = joined.get("reward", np.zeros(stop - self._stored.rows))
            ending = (head.terminated, head.truncated) if stop == head.stop else None
            part, self._stored = self._stored.add(rewards, {}, ending)
            self._pending, self._size = [], 0
            self._publisher.check()
            self._publisher.submit(Chunk(self._columns, joined, [part]))

    def _checked(self, result: Mapping[str, Any], rows: int) -> Arrays:
        if not isinstance(result, Mapping) or not result:
            raise SchemaError(f"It must return a dict of arrays, got {type(result).__name__}.")
        arrays = {}
        for name, value in flatten(result):
            array = as_array(name, value)
            if name in FLAGS:
                raise SchemaError(f"The flag {name!r} cannot be replaced. Choose another name.")
            if array.shape[:1] != (rows,):
                raise SchemaError(
                    f"Column {name!r} has the shape {array.shape}. Return one row for each of the "
                    f"{rows} that it was given."
                )
            if (dtype := self._task.dtypes.get(name)) is not None:
                array = fit(name, array, dtype, rounding=True)
            arrays[name] = array.copy()
        columns = tuple(column_of(name, arrays[name]) for name in sorted(arrays))
        if columns != self._columns:
            self._columns = self._admitted(columns)
        return arrays

    def _admitted(self, columns: tuple[Column, ...]) -> tuple[Column, ...]:
        names = [column.name for column in columns]
        if unused := self._publisher.options.codecs.keys() - names:
            raise SchemaError(f"codecs names {min(unused)!r}, but it returned {', '.join(names)}.")
        shards = layer_index(self._task.folder).stored.shards if not self._columns else ()
        earlier = {c.name: c for c in self._columns or (shards[0].columns if shards else columns)}
        found = {column.name: column for column in columns}
        for name in sorted((earlier.keys() | found.keys()) - set(FLAGS)):
            if earlier.get(name) != found.get(name):
                raise SchemaError(
                    f"Column {name!r} is {found.get(name, 'missing')}, but was "
                    f"{earlier.get(name, 'missing')} before. Keep it alike, or use a new layer."
                )
        return self._publisher.admit(columns)
