"""An index whose episodes are ranges of another's. No row is copied."""

import binascii
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from collector._types import Array, Flags, Integers
from collector.index.index import Clipped, EpisodeTable, Index, Layer
from collector.schema.parts import LazyParts, keys_of

#: The key of a clip's metadata that has the name of its range.
SUBTASK = "subtask"


class Cuts(NamedTuple):
    """Rows `start` to `stop` of the episodes at `position` in `source`, which has no clips."""

    source: Index
    position: Integers
    start: Integers
    stop: Integers
    #: Where it is the episode itself, under its own id.
    is_whole: Flags
    #: Each range's name, or None.
    names: Array
    #: The tags that the ranges came from. They count the rows of `source`.
    tags: tuple[str, ...] = ()

    def select(self, chosen: Array) -> "Cuts":
        return Cuts._make([self.source, *(array[chosen] for array in self[1:6]), self.tags])


#: Gives the return of each of some cuts.
Returns = Callable[[Cuts], Array]


def cuts_of(index: Index) -> Cuts:
    """One for each episode of any index."""
    if (clipped := index.additions.clipped) is not None:
        cuts: Cuts = clipped.cuts
        return cuts.select(index.table.part)
    every, names = np.arange(len(index)), np.empty(len(index), object)
    return Cuts(index, every, np.zeros_like(every), index.rows, np.ones(len(index), bool), names)


def cut(cuts: Cuts, returns: Returns) -> Index:
    """The index of these ranges. The numbers of its episodes count them."""
    source, number = cuts.source, np.arange(len(cuts.position))
    ids = _ids(cuts)
    table = _shifted(source.table.subset(cuts.position), cuts)
    keys = np.frombuffer(keys_of(ids.tolist()), np.int64)
    table = table._replace(number=number, part=number, key=keys, created=table.created + cuts.start)
    layers = {}
    for layer in source.additions.layers:
        rows = _shifted(layer.index.table.subset(source.in_layer(layer, cuts.position)), cuts)
        layers[id(layer)] = Layer(layer.name, replace(layer.index, table=rows), number, layer.where)
    additions = replace(
        source.additions,
        layers=list(layers.values()),
        holders={name: layers[id(layer)] for name, layer in source.additions.holders.items()},
        rewards=None,
        clipped=Clipped(_ClipParts(ids, table, cuts, returns), ids, cuts),
    )
    return replace(source, table=table, additions=additions)


def _shifted(table: EpisodeTable, cuts: Cuts) -> EpisodeTable:
    """A range that stops early has ended, also where its episode goes on."""
    row = np.where(table.row < 0, table.row - cuts.start, table.row + cuts.start)
    finished = table.finished | ((cuts.stop < table.rows) & ~cuts.is_whole)
    return table._replace(row=row, rows=cuts.stop - cuts.start, finished=finished)


def _ids(cuts: Cuts) -> Array:
    """As bytes. A clip's follows its episode's id and its range, and so is the same anywhere."""
    source, halves = cuts.source.keyed_ids, np.empty((len(cuts.position), 2), ">u8")
    for half in (0, 1):
        mixed = source.keys.take(cuts.position).view(np.uint64)
        for value in (cuts.start * 2 + half, cuts.stop):
            mixed = _scrambled(mixed + value.astype(np.uint64))
        halves[:, half] = mixed
    halves[:, 1] |= 1  # An id that follows an episode's content ends in an even digit.
    ids = np.frombuffer(binascii.hexlify(halves.data), "S32")
    if not cuts.is_whole.any():
        return ids
    kept = source.texts(cuts.position[cuts.is_whole])
    ids = ids.astype(np.result_type(ids, kept))
    ids[cuts.is_whole] = kept
    return ids


def _scrambled(values: Array) -> Array:
    """SplitMix64's last step, in which each bit of a result depends on all bits of its value."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ values >> np.uint64(31))


class _ClipParts(LazyParts):
    """Each field is worked out from the source's records when it is first asked for."""

    lazy = False

    def __init__(self, ids: Array, table: EpisodeTable, cuts: Cuts, returns: Returns) -> None:
        self._ids, self._table, self._cuts, self._returns = ids, table, cuts, returns
        self._list, self._count, self.rows, self._fields = None, len(ids), 0, {}

    def field(self, name: str) -> Sequence[Any]:
        if name not in self._fields:
            self._fields[name] = self._computed(name).tolist()
        return self._fields[name]

    def handles(self) -> Sequence[str]:
        return self.field("id")

    def _computed(self, name: str) -> Array:
        cuts, table = self._cuts, self._table
        known = {"created": table.created, "rows": table.rows, "last": table.finished}
        if name in known:
            return known[name]
        if name in ("id", "start"):
            return self._ids.astype(str) if name == "id" else np.zeros_like(table.rows)
        if name == "metadata":
            return self._metadata()
        values: Array = cuts.source.field(name).take(cuts.position)
        stops_early = cuts.stop < cuts.source.rows.take(cuts.position)
        if name == "group":
            lacking = np.equal(values, np.array(None)) & ~cuts.is_whole
            values[lacking] = cuts.source.ids.take(cuts.position[lacking])
        elif name in ("terminated", "truncated"):
            values[stops_early] = False
        elif name == "seed":  # A reset with it does not lead to the clip's first row.
            values[cuts.start > 0] = None
        elif name == "total_reward":
            partial = stops_early | (cuts.start > 0)
            values[partial] = self._returns(cuts.select(partial))
        return values

    def _metadata(self) -> Array:
        """Tags find a whole episode by its id. A clip has those of its episode put in."""
        cuts = self._cuts
        values: Array = cuts.source.field("metadata").take(cuts.position)
        if cuts.is_whole.any():
            untagged = replace(cuts.source, additions=replace(cuts.source.additions, tags={}))
            values[cuts.is_whole] = untagged.field("metadata").take(cuts.position[cuts.is_whole])
        for at in np.flatnonzero(np.not_equal(cuts.names, np.array(None))).tolist():
            values[at] = {**values[at], SUBTASK: cuts.names[at]}
        return values
