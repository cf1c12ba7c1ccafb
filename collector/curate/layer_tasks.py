"""Computing a layer for some episodes: reading ahead, checking the results, and storing them."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from collector import _args
from collector._types import Arrays
from collector.dataset.closeness import about_the_same
from collector.dataset.dataset import Dataset, view_of
from collector.dataset.index_view import StoredEpisode
from collector.errors import CollectorError, NotFoundError, SchemaError
from collector.index.additions.makers import noting
from collector.index.additions.overlay import LayerSource, in_place_of
from collector.index.catalog import Catalog, CatalogOptions
from collector.index.index import Index
from collector.read.resources import whole_machine
from collector.schema import records
from collector.schema.columns import (
    FLAGS,
    Column,
    blank,
    column_of,
    concatenate_rows,
    size_of,
)
from collector.schema.meaning import DERIVED, reserved_meaning, with_words
from collector.schema.records import Part
from collector.schema.values import as_array, fit, flatten
from collector.storage.folder import Folder
from collector.storage.pool import Job, Pool
from collector.write.chunk import Chunk
from collector.write.parts import Stored
from collector.write.publisher import Publisher

LayerFunction = Callable[..., Mapping[str, Any]]
_PART_BYTES = 2**25
#: The longest that computed episodes wait for their shard, and so what a crash can cost.
_FLUSH_SECONDS = 10.0
_READ_AHEAD = 2


def layer_catalog(*folders: Folder) -> Catalog:
    catalog = Catalog(list(map(LayerSource, folders)), CatalogOptions(bare=True))
    catalog.refresh()
    return catalog


def layer_index(*folders: Folder) -> Index:
    return layer_catalog(*folders).index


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
    roles: Mapping[str, tuple[str, ...]]
    #: `maker_of` the function, as it was when the caller gave it.
    maker: str

    def result(self, head: Part, rows: Arrays) -> Mapping[str, Any]:
        if _args.has_parameter(self.function, "record"):
            return self.function(rows, record=head.record())
        return self.function(rows)


def compute(task: LayerTask, advance: Callable[[int], None] | None = None) -> int:
    if not task.ids:
        return 0
    gathering = task.folder.commit_seconds
    publisher = Publisher(task.folder, flush_seconds=gathering or _FLUSH_SECONDS, **task.options)
    output, done = _Output(task, publisher), 0
    try:
        with contextlib.closing(_read_ahead(task)) as pieces:
            for head, start, stop, rows in pieces:
                output.add(head, start, stop, task.result(head, rows))
                if stop == head.stop:
                    done += 1
                    if done & (done - 1) == 0 and not gathering:
                        publisher.flush()  # So even a short run keeps half of its work.
                    if advance is not None:
                        advance(1)
    except BaseException:
        with contextlib.suppress(CollectorError):  # Keep what is done; the first error says more.
            publisher.close()
        raise
    publisher.close()
    return len(task.ids)


def difference(job: tuple[LayerTask, Sequence[Folder], str]) -> str | None:
    """How the result for a task's one episode differs from what some folders have under an id."""
    task, folders, key = job
    stored = StoredEpisode.find(layer_catalog(*folders), key)
    if stored is None:
        return None
    columns = {name: c for name, c in stored.index.columns.items() if name not in FLAGS}
    with contextlib.closing(_read_ahead(task)) as pieces:
        for head, start, stop, rows in pieces:
            arrays = _as_arrays(task, head, start, stop, task.result(head, rows))
            if problem := unlike(columns, {n: column_of(n, a) for n, a in arrays.items()}):
                return problem
            for name, values in arrays.items():
                if not about_the_same(stored, columns[name], start, values):
                    return f"Column {name!r} has other values than before."
    return None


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

    with whole_machine() as resources, contextlib.closing(Pool(_READ_AHEAD)) as pool:
        for position in positions:
            episode = StoredEpisode(view.catalog, index, position)
            step = task.rows or episode.rows
            for start in range(0, episode.rows, step):
                stop = min(start + step, episode.rows)
                job = pool.submit(episode.read_with, resources, task.reads, start, stop)
                jobs.append((episode.part, start, stop, job))
                yield from finished(_READ_AHEAD)
        yield from finished(0)


class _Output:
    """Checks what the function returns, and hands it to the publisher in parts."""

    def __init__(self, task: LayerTask, publisher: Publisher) -> None:
        self._task, self._publisher = task, publisher
        #: As the function gave them, and as they are stored.
        self._given: tuple[Column, ...] = ()
        self._columns: tuple[Column, ...] = ()
        # Of two runs that compute one episode, the later one holds.
        self._revision = records.now()
        self._pending: list[Arrays] = []

    def add(self, head: Part, start: int, stop: int, result: Mapping[str, Any]) -> None:
        arrays = _as_arrays(self._task, head, start, stop, result)
        columns = tuple(column_of(name, arrays[name]) for name in sorted(arrays))
        if columns != self._given:
            with _failing_on(head, start, stop):
                self._given, self._columns = columns, self._admitted(columns)
        if not start:
            origin = head.id, head.created, head.seed, head.group, noting(self._task.maker)
            self._stored, self._pending, self._size = Stored(*origin, 0, self._revision), [], 0
        self._pending.append(arrays)
        self._size += sum(map(size_of, arrays.values()))
        if stop == head.stop or self._size >= _PART_BYTES:
            joined = {
                name: concatenate_rows([chunk[name] for chunk in self._pending]) for name in arrays
            }
            rewards = joined.get("reward", np.zeros(stop - self._stored.rows))
            ending = (head.terminated, head.truncated) if stop == head.stop else None
            part, self._stored = self._stored.add(rewards, {}, ending)
            self._pending, self._size = [], 0
            self._publisher.check()
            self._publisher.submit(Chunk(self._columns, joined, [part]))

    def _admitted(self, columns: tuple[Column, ...]) -> tuple[Column, ...]:
        task, found = self._task, {column.name: column for column in columns}
        for what, named in (("codecs", self._publisher.options.codecs), ("roles", task.roles)):
            if unused := named.keys() - found.keys():
                raise SchemaError(
                    f"{what} names {min(unused)!r}, but it returned {', '.join(found)}."
                )
        earlier = {c.name: c for c in self._columns} or layer_index(task.folder).columns
        if earlier and (problem := unlike(earlier, found)):
            raise SchemaError(f"{problem} Keep it alike, or use a new layer.")
        meant = [_meant(task, column) for column in columns]
        for column in meant:
            if column.name in task.roles and earlier.get(column.name, column) != column:
                raise SchemaError(
                    f"roles gives {column.name!r} another meaning than it has in the layer. Remove "
                    f"the layer first, or give roles= to Dataset when you read it."
                )
        return self._publisher.admit([earlier.get(column.name, column) for column in meant])


def _meant(task: LayerTask, column: Column) -> Column:
    """A new column is no observation unless `roles` says so: most are labels."""
    if reserved_meaning(column.name):
        return column
    stored = view_of(task.data).catalog.index.columns.get(column.name)
    new = replace(column, meaning=DERIVED._replace(measured=column.meaning.measured))
    new = in_place_of(stored, new)
    return replace(new, meaning=with_words(new.meaning, task.roles.get(column.name, ())))


def unlike(earlier: Mapping[str, Column], found: Mapping[str, Column]) -> str | None:
    for name in sorted((earlier.keys() | found.keys()) - set(FLAGS)):
        now, before = (str(types.get(name, "missing")) for types in (found, earlier))
        if now != before:
            return f"Column {name!r} is {now}, but was {before} before."
    return None


@contextlib.contextmanager
def _failing_on(head: Part, start: int, stop: int) -> Iterator[None]:
    try:
        yield
    except SchemaError as error:
        raise SchemaError(
            f"The layer's function failed on episode {head.id}, rows {start} to {stop - 1}: "
            f"{error} The episodes before it are stored."
        ) from error


def _as_arrays(
    task: LayerTask, head: Part, start: int, stop: int, result: Mapping[str, Any]
) -> Arrays:
    """Copies of what the function returned for these rows, with zeros where filler belongs."""
    arrays = {}
    with _failing_on(head, start, stop):
        if not isinstance(result, Mapping) or not result:
            raise SchemaError(f"It must return a dict of arrays, got {type(result).__name__}.")
        for name, value in flatten(result):
            array = as_array(name, value)
            if name in FLAGS:
                raise SchemaError(f"The flag {name!r} cannot be replaced. Choose another name.")
            if array.shape[:1] != (stop - start,):
                raise SchemaError(
                    f"Column {name!r} has the shape {array.shape}. Return one row for each of the "
                    f"{stop - start} that it was given."
                )
            if (dtype := task.dtypes.get(name)) is not None:
                array = fit(name, array, dtype, rounding=True)
            arrays[name] = array = array.copy()
            if (meaning := _meant(task, column_of(name, array)).meaning).has_zero_rows:
                row = np.arange(start, stop)
                array[~meaning.is_real(row == 0, row == head.stop - 1)] = blank(array)
    return arrays
