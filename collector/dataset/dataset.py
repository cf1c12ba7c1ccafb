"""Dataset: the episodes of a folder."""

import functools
import hashlib
import numbers
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import cloudpickle
import numpy as np

from collector import _args
from collector._types import Arrays, StorageOptions
from collector.dataset import summary
from collector.dataset.catalog import Catalog, unknown_column
from collector.dataset.entries import Entry
from collector.dataset.listing import Sources, find_sources
from collector.dataset.reading import read_rows, row_ranges, stream_cache
from collector.dataset.snapshot import Snapshot
from collector.dataset.statistics import Accumulator, ColumnStatistics
from collector.errors import (
    CollectorError,
    CollectorWarning,
    CorruptShardError,
    NotFoundError,
    OutOfRangeError,
    UsageError,
)
from collector.schema.columns import HAS_OBSERVATION, Column, is_action, is_observation
from collector.schema.records import EpisodeRecord
from collector.schema.schema import Schema
from collector.storage.cache import BlockCache

if TYPE_CHECKING:
    import pyarrow

Predicate = Callable[[EpisodeRecord], Any]
DEFAULT_CACHE_BYTES = 2**30
_STATISTICS_BYTES = 2**21


class Dataset:
    """The episodes in a folder (not its subfolders), a shard, a URL, or a list of these.

    Episodes come in `(created, id)` order, each as a dict of arrays with one row more than steps.
    Opening reads only manifests. A dataset holds no open file, and survives fork and pickling.

    Args:
        columns: Open only these columns. The shards then need to agree in no others.
        cache_bytes: Bounds the decoded data that is kept. 0 keeps no heavy block; a loader may
            still keep up to 64 MiB of light columns.
        on_error: "skip" warns of a damaged shard and goes on without it.
        storage_options: Passed to fsspec for a URL, and never stored.
    """

    def __init__(
        self,
        path: Sources,
        *,
        columns: Iterable[str] | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        on_error: Literal["raise", "skip"] = "raise",
        storage_options: StorageOptions = None,
    ) -> None:
        if on_error not in ("raise", "skip"):
            raise UsageError(f'on_error must be "raise" or "skip", got {on_error!r}.')
        only = None if columns is None else _args.names("columns", columns)
        limit = _args.whole_number("cache_bytes", cache_bytes, 0)
        catalog = Catalog(find_sources(path, storage_options), only, limit, on_error == "skip")
        self._start(catalog, ())
        self.refresh()

    def _start(self, catalog: Catalog, predicates: tuple[Predicate, ...]) -> None:
        self._catalog, self._predicates = catalog, predicates
        self._snapshot = Snapshot([], catalog.space, catalog.columns)
        self._positions: dict[str, int] = {}
        #: How much of the catalog's log has been looked at.
        self._seen = 0
        self._refreshes = 0

    def __len__(self) -> int:
        return len(self._snapshot.entries)

    @property
    def steps(self) -> int:
        """The number of actions in all episodes."""
        return int(self._snapshot.rows.sum()) - len(self)

    @property
    def schema(self) -> Schema:
        environments = (entry.part.environment for entry in self._snapshot.entries)
        return Schema(self._snapshot.columns, next(filter(None, environments), None))

    @property
    def records(self) -> Sequence[EpisodeRecord]:
        return _Records(self._snapshot.entries)

    def __getitem__(self, index: int) -> Arrays:
        entry = self._entry(index)
        return self._read(entry, self._columns(None), 0, entry.rows)

    def __iter__(self) -> Iterator[Arrays]:
        return (episode for _, episode in self._stream(self._columns(None), 2**62))

    def read(
        self,
        index: int,
        start: int = 0,
        stop: int | None = None,
        columns: Iterable[str] | None = None,
    ) -> Arrays:
        """Return rows `start` to `stop` of an episode. A range that it lacks is an error."""
        entry = self._entry(index)
        start = _args.whole_number("start", start, 0)
        stop = entry.rows if stop is None else _args.whole_number("stop", stop, 0)
        if not start <= stop <= entry.rows:
            raise OutOfRangeError(
                f"Episode {index} has {entry.rows} rows, so start={start} and stop={stop} must "
                f"satisfy start <= stop <= {entry.rows}."
            )
        return self._read(entry, self._columns(columns), start, stop, self._catalog.cache)

    def refresh(self) -> int:
        """Look at the folder again, opening only new shards; return the number of new episodes.

        They are appended and running ones grow, so indices stay valid. Only episodes that were
        deleted drop out, and move the later ones up.
        """
        with self._catalog.lock:
            self._catalog.refresh()
            self._refreshes += 1
            return self._update()

    def filter(self, predicate: Predicate) -> "Dataset":
        """Return the episodes whose record passes, now and on the result's later refreshes."""
        if not callable(predicate):
            raise UsageError(f"filter takes a function of an episode's record, got {predicate!r}.")
        view = object.__new__(type(self))
        view._start(self._catalog, (*self._predicates, predicate))
        snapshot, view._seen = self._snapshot, self._seen
        kept = [entry for entry in snapshot.entries if predicate(entry.part.record())]
        view._show(Snapshot(kept, snapshot.space, snapshot.columns))
        return view

    def split(self, fraction: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """Return `(train, test)`, with about `fraction` of the episodes in `test`.

        A hash of each episode's group, or else its id, decides. So the agents of one game stay
        together, and no episode changes sides as the dataset grows.
        """
        if not isinstance(fraction, numbers.Real) or not 0 <= fraction <= 1:
            raise UsageError(f"fraction must be between 0 and 1, got {fraction!r}.")
        seed = _args.whole_number("seed", seed, 0)
        train, test = (functools.partial(_on_side, side, fraction, seed) for side in (False, True))
        return self.filter(train), self.filter(test)

    def statistics(self, columns: Iterable[str] | None = None) -> dict[str, ColumnStatistics]:
        """Return the mean, deviation and range of numeric columns, from one streaming pass.

        The filler in row 0 of actions and rewards is left out, and so are repeated observations
        where `has_observation` is false.
        """
        chosen = [column for column in self._columns(columns) if not column.text]
        totals = {column.name: Accumulator(column) for column in chosen}
        needed = {column.name: column for column in chosen}
        if HAS_OBSERVATION in self._snapshot.columns:
            needed[HAS_OBSERVATION] = self._snapshot.columns[HAS_OBSERVATION]
        for start, arrays in self._stream(list(needed.values()), _STATISTICS_BYTES):
            real = arrays.get(HAS_OBSERVATION, np.True_)
            for column in chosen:
                rows = arrays[column.name]
                if column.name == "reward" or is_action(column.name):
                    rows = rows[int(start == 0) :]
                elif is_observation(column) and not real.all():
                    rows = rows[real]
                totals[column.name].add(rows)
        return {name: total.result() for name, total in totals.items()}

    def to_arrow(self) -> "pyarrow.Table":
        """Return the records as a table, with `seed` as text if one exceeds 64 bits."""
        return summary.episode_table(self._snapshot)

    def __repr__(self) -> str:
        return f"Dataset({self._where!r}, episodes={len(self)}, steps={self.steps})"

    def _repr_html_(self) -> str:
        return summary.as_html(self._where, summary.summarize(self._snapshot))

    def __getstate__(self) -> dict[str, Any]:
        catalog = self._catalog
        with catalog.lock:
            return {
                "catalog": (catalog.sources, catalog.only, catalog.cache.limit, catalog.skip),
                "shards": catalog.shard_names(),
                "ids": self._snapshot.ids,
                "predicates": cloudpickle.dumps(self._predicates),  # Lambdas, too.
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        catalog = Catalog(*state["catalog"])
        catalog.restore(state["shards"])
        self._start(catalog, cloudpickle.loads(state["predicates"]))
        self._show_ids(state["ids"])

    # What follows is for the rest of the library.

    @property
    def _where(self) -> str:
        return ", ".join(map(str, self._catalog.sources))

    def _columns(self, names: Iterable[str] | None) -> list[Column]:
        present = self._snapshot.columns
        chosen = present if names is None else _args.names("columns", names)
        for name in chosen:
            if name not in present:
                raise unknown_column(self._where, name, present)
        return [present[name] for name in chosen]

    def _entry(self, index: int) -> Entry:
        entries = self._snapshot.entries
        try:
            return entries[operator.index(index)]
        except IndexError:
            raise OutOfRangeError(
                f"No episode {index}: {self._where} has {len(entries)}."
            ) from None
        except TypeError:
            raise UsageError(
                f"An episode's index must be an integer, got {index!r}. Use filter() for a subset."
            ) from None

    def _read(
        self,
        entry: Entry,
        columns: Sequence[Column],
        start: int,
        stop: int,
        cache: BlockCache | None = None,
    ) -> Arrays:
        """Read rows, looking the episode up again by its id if its shard has gone."""
        catalog = self._catalog
        while True:
            try:
                return read_rows(entry, columns, start, stop, cache)
            except NotFoundError as error:
                with catalog.lock:
                    if catalog.entries.get(entry.part.id) == entry:
                        catalog.refresh()
                    moved = catalog.entries.get(entry.part.id)
                if moved is None or moved == entry or moved.rows < stop:
                    raise NotFoundError(
                        f"Episode {entry.part.id} is no longer in {self._where}. Call refresh() "
                        f"to see what is there now. ({error})"
                    ) from error
                entry = moved

    def _stream(self, columns: Sequence[Column], max_bytes: int) -> Iterator[tuple[int, Arrays]]:
        """Yield every episode in pieces, each with its first row, in bounded memory."""
        with stream_cache() as recent:
            for entry in self._snapshot.entries:
                try:
                    for start, stop in row_ranges(0, entry.rows, columns, max_bytes):
                        yield start, self._read(entry, columns, start, stop, recent)
                except CorruptShardError as error:
                    self._skip_episode(entry, error)

    def _skip_episode(self, entry: Entry, error: CorruptShardError) -> None:
        if not self._catalog.skip:
            raise error
        warnings.warn(f"Skipping episode {entry.part.id}: {error}", CollectorWarning, stacklevel=3)

    def _recover(self, error: CollectorError, snapshot: Snapshot) -> bool:
        """After a read of `snapshot` failed, drop or relocate episodes, and add none.

        Returns whether the read is worth repeating on the dataset's current snapshot.
        """
        catalog = self._catalog
        with catalog.lock:
            if catalog.space is snapshot.space:
                if isinstance(error, NotFoundError):
                    catalog.refresh()
                elif not (isinstance(error, CorruptShardError) and catalog.discard(error)):
                    return False
            if catalog.space is not self._snapshot.space:
                self._show_ids(self._snapshot.ids)
            return catalog.space is not snapshot.space

    def _show(self, snapshot: Snapshot) -> None:
        self._positions = {key: index for index, key in enumerate(snapshot.ids)}
        self._snapshot = snapshot

    def _show_ids(self, ids: Iterable[str]) -> None:
        catalog, self._seen = self._catalog, 0
        entries = [catalog.entries[key] for key in ids if key in catalog.entries]
        self._show(Snapshot(entries, catalog.space, catalog.columns))

    def _update(self) -> int:
        catalog = self._catalog
        if catalog.space is not self._snapshot.space:
            self._show_ids(self._snapshot.ids)
        old, positions = self._snapshot, self._positions
        grown, new = {}, []
        for key in dict.fromkeys(catalog.log[self._seen :]):
            entry = catalog.entries[key]
            if key in positions:
                if old.entries[positions[key]] is not entry:
                    grown[positions[key]] = entry
            elif not self._predicates or self._passes(entry.part.record()):
                new.append(entry)
        self._seen = len(catalog.log)
        if grown or new or old.columns != catalog.columns:
            new.sort(key=lambda entry: (entry.part.created, entry.part.id))
            entries = [*old.entries, *new]
            for index, entry in grown.items():
                entries[index] = entry
            positions.update((entry.part.id, i) for i, entry in enumerate(new, len(old.entries)))
            self._snapshot = Snapshot(entries, old.space, catalog.columns, None if grown else old)
        return len(new)

    def _passes(self, record: EpisodeRecord) -> bool:
        return all(predicate(record) for predicate in self._predicates)


def _on_side(test: bool, fraction: float, seed: int, record: EpisodeRecord) -> bool:
    key = record.id if record.group is None else record.group
    digest = hashlib.sha256(f"{seed}:{key}".encode()).digest()
    return (int.from_bytes(digest[:8], "big") < fraction * 2**64) == test


class _Records(Sequence[EpisodeRecord]):
    """Makes records as they are asked for, and compares like a list."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> EpisodeRecord: ...
    @overload
    def __getitem__(self, index: slice) -> list[EpisodeRecord]: ...
    def __getitem__(self, index: int | slice) -> EpisodeRecord | list[EpisodeRecord]:
        if isinstance(index, slice):
            return [entry.part.record() for entry in self._entries[index]]
        return self._entries[index].part.record()

    def __iter__(self) -> Iterator[EpisodeRecord]:
        return (entry.part.record() for entry in self._entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __reduce__(self) -> tuple[type, tuple[list[EpisodeRecord]]]:
        return list, (list(self),)

    def __repr__(self) -> str:
        return repr(list(self)) if len(self) <= 10 else f"<{len(self)} episode records>"
