"""The index of a live dataset: that of its files, with the episodes of the stores laid over it.

Growth changes only a few arrays. Anything else, such as a published shard, makes a new index.
"""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from collector._types import Array, Integers
from collector.formats.opening import try_open_all
from collector.formats.registry import Format
from collector.formats.shard import Shard
from collector.index.catalog import Catalog, CatalogOptions
from collector.index.index import EpisodeTable, Index, ShardRunTable, ShardSet, empty_index
from collector.index.keys import keyed, match_integers
from collector.index.listing import FolderSource
from collector.index.newest import within_capacity
from collector.schema.columns import merge_columns
from collector.schema.parts import Parts
from collector.schema.records import MAX_ROWS, Part
from collector.storage.cache import BlockCache
from collector.storage.column_reader import ColumnReader, Wanted
from collector.storage.folder import Folder
from collector.write.live_store import WHOLE, HeldEpisodes, LiveStore

_NONE = np.zeros(0, np.int64)


class Watched(NamedTuple):
    """A store, with the number of its folder among the sources."""

    store: LiveStore
    source: int
    format: Format


class Stores(Protocol):
    """What the catalog reads of `Live`, under its lock."""

    lock: threading.Lock
    sources: list[FolderSource]
    watched: list[Watched]
    published: list[tuple[int, str]]


class _HeldParts(Parts):
    """The records of the first slots, as they are now."""

    def __init__(self, episodes: HeldEpisodes) -> None:
        self._episodes, self._list, self.rows, self._count = episodes, None, 0, 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, slot: Any) -> Any:
        return self._episodes.part(slot)

    def __iter__(self) -> Iterator[Part]:
        return map(self._episodes.part, range(self._count))

    def field(self, name: str) -> Sequence[Any]:
        return self.keyed_handles() if name == "id" else super().field(name)

    def keyed_handles(self) -> Sequence[str]:
        return [head.id for head in self._episodes.heads[: self._count]]

    def keyed_handle(self, number: int) -> str:
        return self._episodes.heads[number].id

    def show(self, count: int) -> None:
        self._count = count


class _HeldShard(Shard):
    """A store's episodes. Its row numbers are places, and so have gaps."""

    version = 0

    def __init__(self, folder: Folder, watched: Watched) -> None:
        self.store, self.episodes = watched.store, watched.store.episodes
        self.held_parts = _HeldParts(self.episodes)
        columns = self.store.rows.columns
        super().__init__(folder, "(rows in memory)", watched.format, 0, columns, self.held_parts)
        self.in_memory, self.frees = self.store.rows, self.store.rows.frees
        #: The slots that have been looked at and had no step yet.
        self._waiting = _NONE

    def newly_visible(self) -> Integers:
        """The slots that have had their first step since the last call."""
        seen, count = len(self.parts), len(self.episodes.heads)
        if seen == count and not len(self._waiting):
            return _NONE
        self.held_parts.show(count)
        slots = np.concatenate([self._waiting, np.arange(seen, count)])
        slots = slots[self.episodes.gone.take(slots) == 0]
        is_visible = self.episodes.rows.take(slots) > 1
        self._waiting = slots[~is_visible]
        visible: Integers = slots[is_visible]
        return visible

    def table(self, number: int, slots: Integers) -> EpisodeTable:
        """These episodes, where this is shard `number`. They have no numbers yet."""
        episodes = self.episodes
        keys = keyed([episodes.heads[slot].id for slot in slots.tolist()]).keys
        fields = episodes.created, episodes.rows, episodes.finished, episodes.base
        created, rows, finished, base = (field.take(slots) for field in fields)
        numbers = np.full(len(slots), -1)
        shard, part = np.full(len(slots), number, np.int32), slots.astype(np.int32)
        return EpisodeTable(numbers, keys, created, rows, finished > 0, shard, part, base, part)

    def stored_bytes(self, name: str) -> int:
        return 0

    def _open_column(self, index: int) -> ColumnReader:
        return _HeldReader(self, index)


class _HeldReader(ColumnReader):
    def __init__(self, shard: _HeldShard, index: int) -> None:
        super().__init__(shard.columns[index], [0, 2**63 - 1])
        self._rows, self._frees = shard.store.rows, shard.frees

    def fill(self, block: int, wanted: Sequence[Wanted], cache: BlockCache | None) -> None:
        for first, step, out in wanted:
            places = first + step * np.arange(len(out))
            addresses = self._rows.addresses(places)
            out[...] = self._rows.arrays[self.column.name].take(addresses, 0)
            self._rows.check(places, self._frees)


class _Growing:
    """An index to which episodes are added, and whose running episodes grow."""

    def __init__(self, index: Index, first_held: int) -> None:
        self._like, self._count = index, len(index)
        self._table = EpisodeTable._make(np.array(array) for array in index.table)
        #: By the number of a store's shard: the positions and the slots of its running episodes.
        self._running: dict[int, tuple[Integers, Integers]] = {}
        for number in range(first_held, len(index.stored.shards)):
            at = np.flatnonzero((index.table.shard == number) & ~index.table.finished)
            self._running[number] = at, index.table.part[at]
        self.index = index

    def extend(self, number: int, more: EpisodeTable) -> None:
        low, high = self._count, self._count + len(more.key)
        if high > len(self._table.key):
            self._table = EpisodeTable._make(np.resize(a, high + high // 4) for a in self._table)
        for array, values in zip(self._table, more, strict=True):
            array[low:high] = values
        at, slots = self._running[number]
        self._running[number] = np.append(at, np.arange(low, high)), np.append(slots, more.part)
        self._count = high

    def at_version(self, version: int) -> Index:
        if self.index.version != version:
            like, count = self._like, self._count
            number, key, created, rows, finished, shard, part, row, _ = self._table
            rows, finished = rows[:count].copy(), finished[:count].copy()
            for held, (at, slots) in self._running.items():
                episodes: HeldEpisodes = like.stored.shards[held].episodes  # type: ignore[attr-defined]
                rows[at], finished[at] = episodes.rows.take(slots), episodes.finished.take(slots)
            fixed = number[:count], key[:count], created[:count]
            place = shard[:count], part[:count], row[:count]
            table = EpisodeTable(*fixed, rows, finished, *place, _all_changed(count))
            self.index = Index(table, like.stored, like.columns, version, like.additions)
        return self.index


_LATEST = np.broadcast_to(np.int64(2**62), 2**40)


def _all_changed(count: int) -> Array:
    """Views with a filter then judge every episode that they do not show again."""
    return _LATEST[:count]


class LiveCatalog(Catalog):
    def __init__(self, live: Stores, cache_bytes: int) -> None:
        self._live, self._held = live, list[_HeldShard]()
        #: The whole index under None, and by `capacity` the part of it that a loader needs.
        self._growing: dict[int | None, _Growing] = {None: _Growing(empty_index(), 0)}
        self._version = self._next_number = self._losses = 0
        #: The index of the files that the last one was made from, and by the numbers of its
        #: episodes, those that they have here.
        self._files: Index | None = None
        self._numbers = _NONE
        super().__init__(live.sources, CatalogOptions(cache_bytes=cache_bytes))

    @property
    def index(self) -> Index:
        return self.newest(None)

    def newest(self, capacity: int | None) -> Index:
        """As `index`, but it may lack episodes that have none of the newest `capacity` steps."""
        if (growing := self._growing.get(capacity)) is None:
            with self.lock:
                index, first_held = self.index, len(self.index.stored.shards) - len(self._held)
                chosen = index.subset(within_capacity(index, capacity or 0))
                growing = self._growing[capacity] = _Growing(chosen, first_held)
        if growing.index.version == self._version:
            return growing.index
        with self.lock, self._live.lock:
            return growing.at_version(self._version)

    def refresh(self, names: Sequence[Sequence[str]] | None = None) -> None:
        with self.lock:
            self._add_sources()
            super().refresh(names)
            self.catch_up()

    def catch_up(self) -> None:
        """Take in what the stores have now. The caller holds `lock`."""
        live, files = self._live, self._files
        if self._add_sources():
            return self.refresh()
        with live.lock:
            is_current = files is self._indexed.index and len(self._held) == len(live.watched)
            self._files = None  # If this is interrupted, the next call makes a new index.
            if is_current and not any(each.store.is_rearranged for each in live.watched):
                self._grow()
                self._files = files
                return
        self._rearrange()

    def _add_sources(self) -> int:
        """A recorder of several agents gains a folder with each new one."""
        if count := len(self.sources) - len(self._known):
            self._known += [{} for _ in range(count)]
        return count

    def _grow(self) -> None:
        self._version += 1
        for number, shard in enumerate(self._held, len(self._indexed.index.stored.shards)):
            if len(slots := shard.newly_visible()):
                table = shard.table(number, slots)._replace(number=self._new_numbers(len(slots)))
                for growing in self._growing.values():
                    growing.extend(number, table)

    def _new_numbers(self, count: int) -> Integers:
        self._next_number += count
        return np.arange(self._next_number - count, self._next_number)

    def _rearrange(self) -> None:
        live, before = self._live, self.index
        with live.lock:
            published = list(live.published)
            held = [_HeldShard(self.sources[each.source].folder, each) for each in live.watched]
            slots = [shard.newly_visible() for shard in held]
            tables = [shard.table(n, slots[n]) for n, shard in enumerate(held)]
            pairs = list(zip(held, slots, strict=True))
            start = np.concatenate([_NONE, *(shard.episodes.start[at] for shard, at in pairs)])
            in_files = np.concatenate([_NONE, *(s.episodes.published[at] for s, at in pairs)])
            for shard in held:
                shard.store.is_rearranged = False
        self._open_published(published)
        files = self._indexed.index
        tables = [t._replace(shard=t.shard + len(files.stored.shards)) for t in tables]
        table = EpisodeTable._make(
            map(np.concatenate, zip(empty_index().table, *tables, strict=True))
        )
        place = _same_episodes(files.table, table)
        stored_rows = np.append(files.rows, 0)[place]
        # What was published and is not in the files has been pruned.
        is_shown = (stored_rows >= start) & ((place >= 0) | (in_files < WHOLE))
        numbers = self._number(before, files, table, place)
        table, runs = _with_earlier_rows(files, table, place, start * is_shown)
        others = np.ones(len(files), bool)
        others[place[place >= 0]] = False
        both = zip(
            files.table._replace(number=numbers).subset(others), table.subset(is_shown), strict=True
        )
        merged = EpisodeTable._make(map(np.concatenate, both))
        merged = merged.subset(merged.number.argsort(kind="stable"))
        self._losses += 1  # A read that has failed on an earlier index is worth repeating.
        stored = ShardSet([*files.stored.shards, *held], runs, self._losses)
        members = [(self.where, tuple(files.columns.values()))] if files.columns else []
        members += [(shard.where, shard.columns) for shard in held if len(shard.parts)]
        columns = merge_columns(members)
        columns = before.columns if columns == before.columns else columns  # type: ignore[assignment]
        every, none = np.ones(len(files.stored.shards), bool), np.zeros(len(held), bool)
        recoded = [
            each._replace(shards=np.append(every if each.shards is None else each.shards, none))
            for each in files.additions.recoded
        ]
        additions = replace(files.additions, recoded=recoded) if recoded else files.additions
        merged = merged._replace(changed=_all_changed(len(merged.key)))
        index = Index(merged, stored, columns, self._version + 1, additions)
        self.cache.reserve(sum(shard.store.rows.nbytes for shard in held), "rows in memory")
        growing: dict[int | None, _Growing] = {None: _Growing(index, len(files.stored.shards))}
        self._growing, self._held, self._version = growing, held, index.version
        self._files = files

    def _number(self, before: Index, files: Index, held: EpisodeTable, place: Integers) -> Integers:
        """Fill in the numbers of the `held` episodes, and return those of the files' episodes.

        An episode keeps its number when it moves from memory to a file, or back.
        """
        known = np.full(self._indexed.next_number, -1)
        known[: len(self._numbers)] = self._numbers
        numbers = known[files.table.number]
        in_memory = before.table.subset(
            before.table.shard >= len(before.stored.shards) - len(self._held)
        )
        for table, found in ((files.table, numbers), (held, held.number)):
            unknown = np.flatnonzero(found < 0)
            at = _same_episodes(in_memory, table.subset(unknown))
            found[unknown] = np.append(in_memory.number, -1)[at]
        held.number[:] = np.where(held.number < 0, np.append(numbers, -1)[place], held.number)
        numbers[place[place >= 0]] = held.number[place >= 0]
        new_files, new_held = (
            np.flatnonzero(numbers < 0),
            np.flatnonzero((held.number < 0) & (place < 0)),
        )
        created = np.concatenate([files.table.created[new_files], held.created[new_held]])
        fresh = self._new_numbers(len(created))[created.argsort(kind="stable").argsort()]
        numbers[new_files], held.number[new_held] = fresh[: len(new_files)], fresh[len(new_files) :]
        held.number[place >= 0] = numbers[place[place >= 0]]
        known[files.table.number] = numbers
        self._numbers = known
        return numbers

    def _open_published(self, published: Sequence[tuple[int, str]]) -> None:
        """Add the shards that the writer has published to the index of the files."""
        if not published:
            return
        for number in {number for number, _ in published}:
            known = self._known[number]
            names = [name for source, name in published if source == number and name not in known]
            opened = try_open_all(self.sources[number].folder, names)
            if all(isinstance(shard, Shard) for shard in opened):
                known.update((shard.name, shard) for shard in opened if isinstance(shard, Shard))
            else:  # Housekeeping has been quicker, or the listing will say what is wrong.
                found = self.sources[number].scan(known)
                self._report(self.sources[number], found, first=False)
                self._known[number] = found.shards | found.replaced
        files = [shard for known in self._known for shard in known.values()]
        obsolete = {name for shard in files for name in shard.replaces if name != shard.name}
        self._show([shard for shard in files if shard.name not in obsolete], self._indexed.pruned)
        del self._live.published[: len(published)]


def _same_episodes(table: EpisodeTable, wanted: EpisodeTable) -> Integers:
    """The position of each wanted episode, or -1. Equal keys and times make an equal episode."""
    found = match_integers(table.key, wanted.key)
    return np.where(np.append(table.created, -1)[found] == wanted.created, found, -1)


def _with_earlier_rows(
    files: Index, held: EpisodeTable, place: Integers, start: Integers
) -> tuple[EpisodeTable, ShardRunTable]:
    """Join the held episodes whose rows before `start` are only in files, at their `place`."""
    runs, row, more = files.stored.shard_runs, held.row.copy(), []
    numbers = (
        {shard: number for number, shard in enumerate(files.stored.shards)} if start.any() else {}
    )
    end = runs.end
    for at in np.flatnonzero(start).tolist():
        for run in files.shard_runs(place.item(at)):
            if run.start < start[at]:
                more.append((end + run.start, numbers[run.shard], run.row - run.start - end))
        more.append((end + start.item(at), held.shard.item(at), row.item(at) - end))
        row[at], end = ~end, end + MAX_ROWS
    added = np.array(more, np.int64).reshape(-1, 3).T
    arrays = [np.append(old, new) for old, new in zip(runs[:3], added, strict=True)]
    return held._replace(row=row), ShardRunTable._make([*arrays, end])
