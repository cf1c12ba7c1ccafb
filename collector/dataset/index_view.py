"""The episodes that one Dataset shows of a catalog, and reading one of them."""

import contextlib
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np

from collector import _args
from collector._types import Array, Arrays, Flags, Integers, JsonObject
from collector.errors import (
    CollectorError,
    CollectorWarning,
    CorruptShardError,
    NotFoundError,
    OutOfRangeError,
    UsageError,
)
from collector.formats.frames.packets import Packets, join_packets
from collector.formats.frames.reader import FrameReader
from collector.formats.shard import Shard
from collector.index.additions import card
from collector.index.catalog import Catalog, unknown_column
from collector.index.index import Index
from collector.read.batch_memory import BatchMemory
from collector.read.read import Run, Runs, read
from collector.read.resident import ResidentColumns
from collector.read.resources import ReadResources
from collector.schema.columns import TASK, TASK_COLUMN, Column, row_ranges
from collector.schema.environment import Environment
from collector.schema.records import EpisodeRecord, Part
from collector.storage.cache import BlockCache, stream_cache
from collector.storage.joining import group_bounds, numbered

Predicate = Callable[[EpisodeRecord], Any]
_PIECE_BYTES, _GROUP_BYTES = 2**23, 2**21
#: What a read takes for each row that it is given by number.
_ROW_NUMBER_BYTES = 32


class _Shown(NamedTuple):
    index: Index  # type: ignore[assignment]
    #: The version of the catalog's index up to which new episodes have been looked at.
    seen: int
    #: Whether these are the catalog's first episodes in its order, so that its index can be shared.
    prefix: bool


class _WithoutTags:
    """A record for a filter, which must not judge by tags when their folder was not found."""

    def __init__(self, record: EpisodeRecord, why: str) -> None:
        self._record, self._why = record, why

    def __getattr__(self, name: str) -> Any:
        if name == "metadata":
            raise NotFoundError(self._why)
        return getattr(self._record, name)

    def __eq__(self, other: object) -> bool:
        return self._record == other

    def __hash__(self) -> int:
        return hash(self._record)


class IndexView:
    """What the rest of the package uses of a Dataset; see `dataset.view_of`."""

    #: Whether it shows a writer's rows, and so changes without a refresh.
    live = False
    #: What `gather` puts its rows into, once it has been called.
    memory: BatchMemory | None = None

    def __init__(
        self,
        catalog: Catalog,
        predicates: tuple[Predicate, ...] = (),
        resident: ResidentColumns | None = None,
        is_fixed: bool = False,
    ) -> None:
        """A view that is made from another shares its `resident` columns.

        One that `is_fixed` takes in no further episode.
        """
        self.is_fixed = is_fixed
        self.catalog, self.predicates, self.where = catalog, predicates, catalog.where
        self.resident = resident or ResidentColumns(catalog.cache, catalog.where)
        self._shown = _Shown(catalog.index.subset(np.zeros(0, np.int64)), 0, self._unfiltered)
        self.refreshes, self._amendments = 0, catalog.amendments

    @property
    def _unfiltered(self) -> bool:
        return not (self.predicates or self.is_fixed or self.catalog.options.layers)

    @property
    def index(self) -> Index:
        if self._amendments != self.catalog.amendments:
            with self.catalog.lock:
                self._update()
        return self._shown.index

    def newest(self, capacity: int | None) -> Index:
        """As `index`, but it may lack episodes that have none of the newest `capacity` steps."""
        return self.index

    def note_loader(self, loader: object, capacity: int | None) -> None:
        """Say that the newest `capacity` steps are drawn for as long as `loader` lives."""

    def refresh(self) -> int:
        """Return the number of new episodes."""
        with self.catalog.lock:
            self.catalog.refresh()
            self.refreshes += 1
            return self._update()

    def update(self) -> int:
        """As `refresh`, but take in only what the catalog has found already."""
        with self.catalog.lock:
            return self._update()

    def copy(self) -> "IndexView":
        """The same episodes, which from now on refresh by themselves."""
        with self.catalog.lock:
            view = IndexView(self.catalog, self.predicates, self.resident, self.is_fixed)
            view._shown = _Shown(self.index, *self._shown[1:])
        return view

    def chosen(self, positions: Integers) -> "IndexView":
        """These episodes in this order, and never any other."""
        view = self.copy()
        view.is_fixed, view._shown = (
            True,
            _Shown(view.index.subset(positions), view._shown.seen, False),
        )
        return view

    def filtered(self, predicate: Predicate) -> "IndexView":
        with self.catalog.lock:
            view = IndexView(
                self.catalog, (*self.predicates, predicate), self.resident, self.is_fixed
            )
            index, seen = self.index, self._shown.seen
        records: Iterable[Any] = index.records()
        if missing := self.catalog.homes.missing_sidecar():
            records = (_WithoutTags(record, missing) for record in records)
        passed = np.array([bool(predicate(record)) for record in records], bool)
        view._shown = _Shown(index.subset(passed), seen, False)
        return view

    def show(self, ids: Iterable[str]) -> None:
        """Show just those of these episodes that the catalog has, in this order."""
        found = self.catalog.index.find(ids)
        found = found[found >= 0]
        self._show(found[self.catalog.index.complete()[found]], 0)

    def recover(self, error: CollectorError, failed: Index) -> bool:
        """After a read of `failed` raised, drop or relocate episodes, and add none.

        Returns whether the read is worth repeating on the current index.
        """
        catalog = self.catalog
        with catalog.lock:
            if catalog.index.losses == failed.losses:
                if isinstance(error, NotFoundError):
                    catalog.refresh()
                elif not (isinstance(error, CorruptShardError) and catalog.discard(error)):
                    return False
            if catalog.index.losses != self.index.losses:
                survivors = self._survivors()
                # Another library's episodes were not pruned but replaced, and would be missed.
                replaced = failed.stored.lazy and isinstance(error, NotFoundError)
                if replaced and len(survivors) < len(self.index):
                    return False
                self._show(survivors, self._shown.seen)
            return catalog.index.losses != failed.losses

    def columns(self, names: Iterable[str] | None = None) -> list[Column]:
        chosen = self.index.columns if names is None else _args.names("columns", names)
        present = self.index.columns
        present = {TASK: TASK_COLUMN, **present} if TASK in chosen else present
        for name in chosen:
            if name not in present:
                raise unknown_column(self.where, name, present)
        return [present[name] for name in chosen]

    def card(self) -> JsonObject:
        index = self.index
        return card.updated(noted_card(index), index.additions.card)

    def environment(self, stored: Environment | None) -> Environment | None:
        """With spaces that describe the columns as they are shown."""
        return self.catalog.environment(stored)

    def episode(self, position: int | str) -> "StoredEpisode":
        """By its number or its id."""
        index = self.index
        if isinstance(key := position, str) and (position := int(index.find([key])[0])) < 0:
            raise OutOfRangeError(f"{self.where} shows no episode with the id {key!r}.")
        try:
            number = operator.index(cast(int, position))
            return StoredEpisode(self.catalog, index, range(len(index))[number])
        except IndexError:
            raise OutOfRangeError(
                f"No episode {position}: {self.where} has {len(index)}."
            ) from None
        except TypeError:
            raise UsageError(
                f"An episode's index must be an integer or an id, got {position!r}. Use a slice or "
                f"filter() for a subset."
            ) from None

    def stream(
        self, columns: Sequence[Column], max_bytes: int, resources: ReadResources | None = None
    ) -> Iterator[tuple["StoredEpisode", int, Arrays]]:
        """Yield every episode in pieces, each with its first row, in bounded memory."""
        index = self.index
        with stream_cache() as recent:
            resources = resources or ReadResources(recent)
            for position, whole in _read_ahead(index, columns, max_bytes, resources):
                episode = StoredEpisode(self.catalog, index, position)
                if whole is not None:
                    yield episode, 0, whole
                    continue
                try:
                    for start, stop in row_ranges(0, episode.rows, columns, max_bytes):
                        yield episode, start, episode.read_with(resources, columns, start, stop)
                except CorruptShardError as error:
                    if not self.catalog.options.skip:
                        raise
                    message = f"Skipping episode {episode.part.id}: {error}"
                    warnings.warn(message, CollectorWarning, stacklevel=2)

    def _survivors(self) -> Integers:
        """Where the episodes shown so far are in the catalog's index."""
        numbers, shown = self.catalog.index.table.number, self._shown.index.table.number
        if not len(numbers):
            return numbers
        at = numbers.searchsorted(shown).clip(max=len(numbers) - 1)
        found: Integers = at[numbers[at] == shown]
        return found[self.catalog.index.complete()[found]] if self.catalog.options.layers else found

    def _show(self, positions: Integers, seen: int) -> None:
        index = self.catalog.index
        prefix = self._unfiltered and np.array_equal(positions, np.arange(len(positions)))
        whole = prefix and len(positions) == len(index)
        self._shown = _Shown(index if whole else index.subset(positions), seen, prefix)

    def _update(self) -> int:
        self._amendments = self.catalog.amendments
        current, (old, seen, prefix) = self.catalog.index, self._shown
        if prefix:
            self._shown = _Shown(current, current.version, True)
            newest = old.table.number[-1] if len(old) else -1
            return len(current) - int(current.table.number.searchsorted(newest, "right"))
        if seen == current.version:
            return 0
        kept, unseen = self._survivors(), current.table.changed > seen
        unchanged = old.losses == current.losses and not unseen[kept].any()
        # An episode whose tags or whose layer's rewards have changed is judged again.
        again = kept[unseen[kept]] if self.predicates else kept[:0]
        if len(again) and not (current.additions.rewards or current.additions.clipped):
            tagged = current.find({**old.additions.tags, **current.additions.tags})
            again = np.intersect1d(again, tagged)
        left_out = again[~self._passes(current.subset(again))]
        unseen[kept] = False
        kept, new = kept[~np.isin(kept, left_out)], np.flatnonzero(unseen & current.complete())
        new = new[:0] if self.is_fixed else new[self._passes(current.subset(new))]
        same = old.columns == current.columns and old.additions is current.additions
        if unchanged and not len(new) and same:
            self._shown = _Shown(old, current.version, False)
            return 0
        # A view of views has its episodes in the order that those give.
        order = current.subset(new).by_age() if self.catalog.is_root else None
        self._show(np.concatenate([kept, new if order is None else new[order]]), current.version)
        return len(new)

    def _passes(self, index: Index) -> Flags:
        if not self.predicates:
            return np.ones(len(index), bool)
        return np.array(
            [all(p(record) for p in self.predicates) for record in index.records()], bool
        )


def _read_ahead(
    index: Index, columns: Sequence[Column], max_bytes: int, resources: ReadResources
) -> Iterator[tuple[int, Arrays | None]]:
    """Each position, with all rows of its episode where small neighbours could share one read.

    The others must be read by themselves, which also raises any error for the right episode. Text
    is never read ahead, since its width follows the episode.
    """
    size = index.rows * (sum(column.row_bytes for column in columns) + _ROW_NUMBER_BYTES)
    group = size.cumsum() // min(max_bytes // 2 + 1, _GROUP_BYTES)
    has_text = any(column.text for column in columns)
    is_small = size <= (0 if has_text else min(max_bytes // 2, _GROUP_BYTES // 8))
    for first, stop in pairwise(group_bounds(group, is_small).tolist() if len(index) else ()):
        arrays, rows = None, index.rows[first:stop]
        if is_small[first] and len(rows) > 1:
            episode, row = numbered(rows)
            with contextlib.suppress(CollectorError):
                arrays = read(index, Runs(episode + first, row), columns, resources)
        for position, (a, b) in enumerate(pairwise([0, *rows.cumsum().tolist()]), first):
            yield position, arrays and {name: array[a:b].copy() for name, array in arrays.items()}


def noted_card(index: Index) -> JsonObject:
    """What the recorders of these episodes all noted alike."""
    return card.common([env.noted for env in dict.fromkeys(index.field("environment")) if env])


class StoredEpisode:
    """One episode, with the rows that it had when this was made, wherever they are moved to."""

    def __init__(self, catalog: Catalog, index: Index, position: int) -> None:
        self._catalog, self._place = catalog, (index, position)
        self.index, self.position = index, position
        self.rows: int = index.rows.item(position)

    @classmethod
    def find(cls, catalog: Catalog, key: str) -> "StoredEpisode | None":
        index = catalog.index
        position = int(index.find([key])[0])
        lacking = position < 0 or any(
            index.in_layer(layer, position) < 0 for layer in index.additions.layers
        )
        return None if lacking else cls(catalog, index, position)

    @property
    def part(self) -> Part:
        return self.index.part(self.position)

    def stores(self, column: Column) -> bool:
        """False for an optional column that only reads as filler here."""
        stored = (c.name for shard in self._shards(column) for c in shard.columns)
        return not column.optional or column.name in stored

    def _shards(self, column: Column) -> list[Shard]:
        index, position = self.index.holder(column.name, self.position)
        return list(dict.fromkeys(run.shard for run in index.shard_runs(position)))

    def frames(self, column: Column) -> list[FrameReader]:
        """The readers of those of its shard runs that hold the column as encoded frames."""
        return [reader for shard in self._shards(column) if (reader := shard.frames(column.name))]

    def psnr(self, column: Column) -> float | None:
        """The lowest that was measured while writing; inf if lossless, None if not measured."""
        measured = [reader.psnr for reader in self.frames(column)]
        return None if None in measured else min(filter(None, measured), default=math.inf)

    def packets(self, column: Column, start: int, stop: int) -> Packets | None:
        """Rows as they are stored; None unless all are encoded, and in one format."""
        while True:
            index, pieces = self._place[0], []
            holder, position = index.holder(column.name, self._place[1])
            try:
                for first, rows, shard, row in holder.shard_runs(position):
                    low, high = max(start, first) - first, min(stop, first + rows) - first
                    if low < high:
                        reader = shard.frames(column.name)
                        pieces.append(reader.packets(row + low, row + high) if reader else None)
                return join_packets(pieces)
            except NotFoundError as error:
                self._relocate(index, stop, error)

    def read(
        self, columns: Sequence[Column], start: int, stop: int, cache: BlockCache | None = None
    ) -> Arrays:
        return self.read_with(ReadResources(cache), columns, start, stop)

    def read_with(
        self, resources: ReadResources, columns: Sequence[Column], start: int, stop: int
    ) -> Arrays:
        while True:
            index, position = self._place
            try:
                return read(index, Run(position, start, stop - start), columns, resources)
            except NotFoundError as error:
                self._relocate(index, stop, error)

    def read_column(self, column: Column, start: int, stop: int) -> Array:
        """Read through the dataset's cache."""
        return self.read([column], start, stop, self._catalog.cache)[column.name]

    def pieces(
        self, columns: Sequence[Column], start: int, stop: int
    ) -> Iterator[tuple[int, Arrays]]:
        """Yield rows in pieces of bounded size, each with the number of its first row."""
        with stream_cache() as recent:
            for low, high in row_ranges(start, stop, columns, _PIECE_BYTES):
                yield low, self.read(columns, low, high, recent)

    def _relocate(self, failed: Index, stop: int, error: NotFoundError) -> None:
        catalog, key = self._catalog, self.index.ids[self.position]
        with catalog.lock:
            if catalog.index.losses == failed.losses:
                catalog.refresh()
            moved = self.find(catalog, key)
        if moved is None or moved.index.losses == failed.losses or moved.rows < stop:
            raise NotFoundError(
                f"Episode {key} is no longer in {catalog.where}. Call refresh() to see what is "
                f"there now. ({error})"
            ) from error
        self._place = moved._place
