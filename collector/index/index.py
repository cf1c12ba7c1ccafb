"""Index: the episodes that a dataset has at one moment, and where their rows lie."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from collector._garbage import without_garbage_collection
from collector._types import Array, Flags, Integers, Json, JsonObject
from collector.formats.shard import Shard
from collector.index.joining import ShardRun
from collector.index.keys import Keyed, keyed, match
from collector.index.recoding import Recoded
from collector.schema.columns import Column
from collector.schema.content_ids import is_content_id
from collector.schema.parts import Parts, encoded
from collector.schema.records import EpisodeRecord, Part, tagged
from collector.storage.pool import concurrently


class EpisodeTable(NamedTuple):
    """Arrays with one entry for each episode."""

    #: Counts the episodes in the order in which the catalog found them, and never changes.
    number: Array
    #: The 64-bit hash of the handle (see `Parts.keys`). Episodes may share one: use `keys.match`.
    key: Integers
    created: Integers
    rows: Integers
    finished: Flags
    #: The shard that holds the episode's record, and the number of that part in the shard.
    shard: Array
    part: Array
    #: The row of that shard that is row 0. For an episode of several shard runs it is negative:
    #: `~row` is then the position of row 0 in the `ShardRunTable`.
    row: Integers
    #: The version of the index in which the episode appeared or last changed.
    changed: Array

    def subset(self, chosen: Array | slice) -> "EpisodeTable":
        return EpisodeTable._make([array[chosen] for array in self])


class ShardRunTable(NamedTuple):
    """The shard runs of the episodes that have several, end to end in the order of `begin`."""

    #: The position of each run's first row. Positions count the rows of these episodes.
    begin: Integers
    shard: Array
    #: Added to a position, it gives the row in the shard.
    shift: Integers
    #: The first position that no shard run has had.
    end: int

    def holding(self, table: EpisodeTable) -> Flags:
        """Which runs hold rows of these episodes."""
        joined = table.row < 0
        first, size = ~table.row[joined], len(self.begin) + 1
        low = self.begin.searchsorted(first, "right") - 1
        high = self.begin.searchsorted(first + table.rows[joined])
        change = np.bincount(low, minlength=size) - np.bincount(high, minlength=size)
        return change.cumsum()[:-1] > 0


class ShardSet:
    """The shards that an index refers to by number. Subsets of the index share it."""

    def __init__(self, shards: Sequence[Shard], shard_runs: ShardRunTable, losses: int) -> None:
        self.shards, self.shard_runs = shards, shard_runs
        #: How often the catalog had lost shards when this was made.
        self.losses = losses
        self.rows = sum([shard.rows for shard in shards])
        #: What `ResidentColumns` has worked out for these shards.
        self.placement: Any = None
        #: The same for `MemoryMaps`.
        self.mapped: Any = None
        #: The numbers of the shards that are `in_memory`.
        self.in_memory = [number for number, shard in enumerate(shards) if shard.in_memory]

    @functools.cached_property
    def lazy(self) -> bool:
        """Whether the ids of some episodes are computed from their rows."""
        return any(shard.parts.lazy for shard in self.shards)

    @functools.cached_property
    def widths(self) -> Mapping[str, Integers]:
        """For each column that `widen=` names, how many of its elements each shard has."""
        names = {name for shard in self.shards for name in shard.widths}
        return {n: np.array([s.widths.get(n, 2**62) for s in self.shards]) for n in sorted(names)}


class Layer(NamedTuple):
    """Columns that other shards hold for the same episodes."""

    name: str
    index: "Index"  # type: ignore[assignment]
    #: By `EpisodeTable.number`, the episode's position in `index`; -1 if it lacks the layer.
    positions: Integers
    #: Its folders, as messages name them.
    where: str


class Clipped(NamedTuple):
    """The records of episodes that are ranges of others. `EpisodeTable.part` counts them."""

    parts: Parts
    #: As bytes.
    ids: Array
    #: The `clips.Cuts` that they were made of.
    cuts: Any


@dataclass(frozen=True, eq=False)
class Additions:
    """What the files beside the shards add to an index."""

    #: By episode id, the value of each key; None for one that is removed.
    tags: Mapping[str, JsonObject] = dataclasses.field(default_factory=dict)
    card: Mapping[str, Json] = dataclasses.field(default_factory=dict)
    layers: Sequence[Layer] = ()
    #: The layer that gives each of these columns.
    holders: Mapping[str, Layer] = dataclasses.field(default_factory=dict)
    #: The layer whose rewards `total_reward` follows.
    rewards: Layer | None = None
    recoded: Sequence[Recoded] = ()
    clipped: Clipped | None = None


NO_ADDITIONS = Additions()


@dataclass(frozen=True, eq=False)
class Index:
    """Immutable, so that a batch can be read on one thread while another refreshes."""

    table: EpisodeTable
    stored: ShardSet
    columns: Mapping[str, Column]
    version: int
    additions: Additions = NO_ADDITIONS

    def __len__(self) -> int:
        return len(self.table.rows)

    @property
    def rows(self) -> Integers:
        return self.table.rows

    @property
    def lazy(self) -> bool:
        """Whether the ids of some episodes are still to be computed from their rows."""
        return self.stored.lazy and self.additions.clipped is None

    @property
    def steps(self) -> int:
        return int(self.table.rows.sum()) - len(self)

    @property
    def losses(self) -> int:
        """Grows whenever a shard that reads may need has gone."""
        return self.stored.losses + sum(each.index.stored.losses for each in self.additions.layers)

    def complete(self) -> Flags:
        """Which episodes have all layers."""
        found = np.ones(len(self), bool)
        for layer in self.additions.layers:
            found &= layer.positions.take(self.table.number) >= 0
        return found

    def ends(self, episode: Any, row: Integers) -> tuple[Flags, Flags]:
        """Which of these rows begin their episode, and which end a finished one."""
        last = self.table.rows.take(episode) - self.table.finished.take(episode)
        return row == 0, row == last

    def in_layer(self, layer: Layer, episode: Any) -> Any:
        """The position in the layer's index of an episode, or of an array of them."""
        return layer.positions.take(self.table.number.take(episode))

    def holder(self, column: str, episode: int) -> tuple["Index", int]:
        """The index whose shards hold a column of an episode, and its position there."""
        layer = self.additions.holders.get(column)
        return (
            (self, episode) if layer is None else (layer.index, int(self.in_layer(layer, episode)))
        )

    @functools.cached_property
    def ids(self) -> Array:
        """An array of objects."""
        return self.field("id")

    @functools.cached_property
    def former_ids(self) -> Array:
        """Those under which stored files may know episodes whose ids now follow their content."""
        return self._of_parts(lambda parts: parts.field("former_id" if parts.lazy else "id"))

    def subset(self, episodes: Array | slice) -> "Index":
        """The index of these episodes, in this order."""
        table = self.table.subset(episodes)
        return Index(table, self.stored, self.columns, self.version, self.additions)

    def find(self, ids: Iterable[str]) -> Integers:
        """The position of each id, former id or handle; -1 for one that is not here."""
        listed = list(ids) if self.lazy else ids
        wanted = keyed(listed)
        found = match(self.keyed_handles(), wanted)
        if not self.lazy or (found >= 0).all():
            return found
        found = np.where(found < 0, match(self.keyed_ids, wanted), found)
        missing = itertools.compress(listed, found < 0)
        if any(len(key) == 32 and not is_content_id(key) for key in missing):
            return np.where(found < 0, match(keyed(self.former_ids), wanted), found)
        return found

    @functools.cached_property
    def keyed_ids(self) -> Keyed:
        return keyed(self.ids) if self.lazy else self.keyed_handles()

    def keyed_handles(self) -> Keyed:
        if (clipped := self.additions.clipped) is None:
            return keyed_parts(self.table, self.stored.shards)
        return Keyed(self.table.key, lambda at: clipped.ids.take(self.table.part.take(at)))

    def _parts_of(self, episode: int) -> Parts:
        clipped = self.additions.clipped
        return self.shard(episode).parts if clipped is None else clipped.parts

    def id_of(self, episode: int) -> str:
        if (clipped := self.additions.clipped) is None:
            return self.stored_part(episode).id
        return str(clipped.ids.item(self.table.part.item(episode)), "ascii")

    def handles(self) -> list[str]:
        """What `find` takes, in any process that opens the same folders. No row is read."""
        return list(self._of_parts(lambda parts: parts.handles()).tolist())

    def stored_part(self, episode: int) -> Part:
        """The part that holds an episode's record, as its shard has it."""
        part: Part = self._parts_of(episode)[self.table.part.item(episode)]
        return part

    def part(self, episode: int) -> Part:
        """As `stored_part`, with tags and with the return of a layer's rewards."""
        return self._amended(self.stored_part(episode), episode)

    def parts(self) -> Iterator[Part]:
        if self.additions.clipped is not None:
            return map(self.part, range(len(self)))
        if self.stored.lazy:
            self._of_parts(list)
        lists = [shard.parts for shard in self.stored.shards]
        places = zip(self.table.shard.tolist(), self.table.part.tolist(), strict=True)
        stored = (lists[shard][number] for shard, number in places)
        amends = self.additions.tags or self.additions.rewards
        return map(self._amended, stored, itertools.count()) if amends else stored

    def record(self, episode: int) -> EpisodeRecord:
        additions = self.additions
        is_untagged = additions.clipped is not None and self.id_of(episode) not in additions.tags
        if (additions.tags and not is_untagged) or additions.rewards:
            return self.part(episode).record()
        return self._parts_of(episode).record(self.table.part.item(episode))

    def records(self) -> Iterator[EpisodeRecord]:
        # A server is better asked for all at once than for one episode after the other.
        is_near = self.stored.lazy and all(s.folder.concurrency == 1 for s in self.stored.shards)
        if is_near or self.additions.clipped is not None:
            return map(self.record, range(len(self)))
        return (part.record() for part in self.parts())

    def _amended(self, part: Part, episode: int) -> Part:
        if tags := self.additions.tags.get(part.id):
            part = part._replace(metadata=tagged(part.metadata, tags))
        if (layer := self.additions.rewards) and (at := int(self.in_layer(layer, episode))) >= 0:
            part = part._replace(total_reward=layer.index.stored_part(at).total_reward)
        return part

    def field(self, name: str) -> Array:
        """One field of every episode's record as objects, without making the records."""
        values = self._of_parts(lambda parts: parts.field(name))
        tags, layer = self.additions.tags, self.additions.rewards
        if name == "metadata" and tags:
            for at, changes in zip(self.find(tags).tolist(), tags.values(), strict=True):
                if at >= 0:
                    values[at] = tagged(values[at], changes)
        elif name == "total_reward" and layer:
            there = self.in_layer(layer, np.arange(len(self)))
            values[there >= 0] = layer.index.field(name)[there[there >= 0]]
        return values

    def _of_parts(self, get: Callable[[Parts], Sequence[Any]]) -> Array:
        """Each episode's item of what `get` gives for the parts of its shard."""
        if (clipped := self.additions.clipped) is not None:
            of_clips: Array = np.fromiter(get(clipped.parts), object, len(clipped.parts))
            return np.asarray(of_clips.take(self.table.part))
        used = np.flatnonzero(np.bincount(self.table.shard)).tolist()
        lists = [self.stored.shards[number].parts for number in used]
        sizes = np.zeros(len(self.stored.shards), np.int64)
        sizes[used] = list(map(len, lists))
        folders = [shard.folder for shard in self.stored.shards] if self.stored.lazy else []
        found: Iterable[Sequence[Any]] = map(get, lists)
        if folders:
            with without_garbage_collection():
                found = concurrently(folders, get, lists)
        values = itertools.chain.from_iterable(found)
        firsts = sizes.cumsum() - sizes
        every: Array = np.fromiter(values, object, int(sizes.sum()))
        return cast(Array, every.take(firsts.take(self.table.shard) + self.table.part))

    def shard(self, episode: int) -> Shard:
        """The shard that holds an episode's record."""
        shard: Shard = self.stored.shards[self.table.shard.item(episode)]
        return shard

    def shards(self) -> list[Shard]:
        """The shards that hold rows of these episodes."""
        table, shard_runs = self.table, self.stored.shard_runs
        spanned = shard_runs.shard[shard_runs.holding(table)]
        used = np.flatnonzero(np.bincount(np.concatenate([table.shard, spanned])))
        return [self.stored.shards[number] for number in used.tolist()]

    def shard_runs(self, episode: int) -> list[ShardRun]:
        row, rows = self.table.row.item(episode), self.table.rows.item(episode)
        if row >= 0:
            return [ShardRun(0, rows, self.shard(episode), row)]
        table, shards = self.stored.shard_runs, self.stored.shards
        low, high = table.begin.searchsorted([~row + 1, ~row + rows])
        runs = slice(low - 1, high)  # A clip may begin in the middle of a run.
        begins = [~row, *table.begin[low:high].tolist()]
        ends = [*begins[1:], ~row + rows]
        fields = zip(
            begins, ends, table.shard[runs].tolist(), table.shift[runs].tolist(), strict=True
        )
        return [
            ShardRun(a - ~row, b - a, shards[shard], a + shift) for a, b, shard, shift in fields
        ]

    def locate(self, episode: Integers, row: Integers) -> tuple[Array, Integers]:
        """The shard, and the row in it, of rows of episodes. The three shapes broadcast."""
        shard, first = self.table.shard.take(episode), self.table.row.take(episode)
        if not self.any_joined(episode):
            return shard, first + row
        table, position, joined = self.stored.shard_runs, ~first + row, first < 0
        at = table.begin.searchsorted(position, "right") - 1
        return (
            np.where(joined, table.shard.take(at), shard),
            np.where(joined, table.shift.take(at) + position, first + row),
        )

    def any_joined(self, episode: Integers) -> bool:
        """Whether any of these episodes has several shard runs."""
        return len(self.stored.shard_runs.begin) > 0 and bool(
            self.table.row.take(episode).min(initial=0) < 0
        )

    def by_age(self) -> Integers | None:
        """The episodes in the order of `(created, id)`; None if they are in that order."""
        created = self.table.created
        if (created[1:] > created[:-1]).all():
            return None
        order = created.argsort(kind="stable")
        tied = np.zeros(len(order) + 1, bool)
        ordered = created[order]
        tied[1:-1] = ordered[1:] == ordered[:-1]
        if len(at := np.flatnonzero(tied[1:] | tied[:-1])):
            some = self.subset(order[at])
            ids = some.keyed_ids.texts(np.arange(len(at)))
            order[at] = order[at][np.lexsort((ids, some.table.created))]
        return order

    def sorted_by_age(self) -> "Index":
        order = self.by_age()
        return self if order is None else self.subset(order)


def empty_index() -> Index:
    none, small = np.zeros(0, np.int64), np.zeros(0, np.int32)
    table = EpisodeTable(none, none, none, none, np.zeros(0, bool), small, small, none, small)
    return Index(table, ShardSet((), ShardRunTable(none, none, none, 0), 0), {}, 0)


def keyed_parts(table: EpisodeTable, shards: Sequence[Shard]) -> Keyed:
    """The keys and handles of a table, whose `shard` counts `shards`."""

    def texts(positions: Integers) -> Array:
        shard, part = table.shard.take(positions), table.part.take(positions)
        if len(positions) <= 64 + 4 * len(shards):
            places = zip(shard.tolist(), part.tolist(), strict=True)
            return np.array(encoded([shards[s].parts.keyed_handle(p) for s, p in places]), bytes)
        used = np.flatnonzero(np.bincount(shard)).tolist()
        arrays = [shards[number].parts.handle_array() for number in used]
        sizes = np.zeros(len(shards), np.int64)
        sizes[used] = list(map(len, arrays))
        every: Array = np.concatenate(arrays)
        return cast(Array, every.take((sizes.cumsum() - sizes).take(shard) + part))

    return Keyed(table.key, texts)
