"""Laying tags, the card and layers over the index of a dataset's shards."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from collector._types import Integers
from collector.errors import NotFoundError, SchemaError
from collector.formats.scan import Scan
from collector.formats.shard import Shard
from collector.index.index import Additions, Index, Layer
from collector.index.keys import keyed, match
from collector.index.listing import FolderSource
from collector.schema.columns import FLAGS, Column, check_columns
from collector.schema.content_ids import is_content_id
from collector.storage.folder import Folder


class LayerSource(NamedTuple):
    """A layer's shards. Its folder need not exist."""

    folder: Folder
    name: str | None = None

    def __str__(self) -> str:
        return self.folder.path

    def scan(self, known: Mapping[str, Shard], names: Sequence[str] | None = None) -> Scan:
        try:
            return FolderSource(self.folder).scan(known)
        except NotFoundError:
            return Scan({}, {}, {}, set(), frozenset())


def positions_in(layer: Index, index: Index, numbers: int) -> Integers:
    """The result of `places_in`, as an array that `EpisodeTable.number` indexes."""
    positions = np.full(numbers, -1)
    positions[index.table.number] = places_in(layer, index)
    return positions


def places_in(layer: Index, index: Index) -> Integers:
    """For each episode, where the layer has all of its rows; else -1."""
    layered, table = layer.table, index.table
    if not len(layer):
        return np.full(len(index), -1)
    found = match(layer.keyed_ids, index.keyed_ids)
    if index.stored.lazy and (found < 0).any() and not all(map(is_content_id, layer.ids)):
        # An earlier release gave one id to episodes that differ only in their pictures. Such an
        # id does not say whose layer this is, so it matches none of them.
        former = keyed(index.former_ids)
        texts = former.texts(np.arange(len(index)))
        _, same, counts = np.unique(texts, return_inverse=True, return_counts=True)
        found = np.where((found < 0) & (counts[same] == 1), match(layer.keyed_ids, former), found)
    whole = (
        (found >= 0)
        & layered.finished[found]
        & (layered.rows[found] == table.rows)
        & table.finished
    )
    # An id that a caller chose may have been another episode's, which was then pruned.
    other = whole & (layered.created[found] != table.created)
    whole[other] = list(map(is_content_id, index.subset(other).ids))
    return np.where(whole, found, -1)


def holders_of(layers: Sequence[Layer]) -> dict[str, Layer]:
    holders: dict[str, Layer] = {}
    for layer in layers:
        for name in layer.index.columns:
            if name not in FLAGS and (other := holders.setdefault(name, layer)) is not layer:
                raise SchemaError(
                    f"The layers {other.name!r} and {layer.name!r} both have a column {name!r}. "
                    f"Open only one of them."
                )
    return holders


def in_place_of(stored: Column | None, new: Column) -> Column:
    """A layer's column plays the part of the stored one that it replaces."""
    if stored is None:
        return new
    return replace(new, meaning=stored.meaning._replace(measured=new.meaning.measured))


def _revisions(layer: Layer, index: Index) -> Integers:
    """For each episode, when its rows in the layer were computed; -1 if it has none."""
    at = np.append(layer.positions, -1).take(index.table.number, mode="clip")
    return np.append(layer.index.field("revision"), -1).astype(np.int64).take(at)


def overlaid(
    index: Index, before: Index, additions: Additions, stored: Mapping[str, Column]
) -> Index:
    """`index` with these additions. Episodes whose additions differ count as changed."""
    holders, old = additions.holders, before.additions
    columns = dict(stored)
    for name, layer in holders.items():
        columns[name] = in_place_of(stored.get(name), layer.index.columns[name])
    if holders:
        check_columns(columns.values())
    version = before.version + 1
    changed = np.zeros(len(index), bool)
    if additions.tags is not old.tags:
        keys = [k for k in {*additions.tags, *old.tags} if additions.tags.get(k) != old.tags.get(k)]
        changed[(found := index.find(keys))[found >= 0]] = True
    if additions.rewards and old.rewards and additions.rewards.index is not old.rewards.index:
        changed |= _revisions(additions.rewards, index) != _revisions(old.rewards, index)
    for layer, earlier in zip(additions.layers, old.layers, strict=False):
        had = np.append(earlier.positions >= 0, False).take(index.table.number, mode="clip")
        changed |= had != (layer.positions.take(index.table.number) >= 0)
    table = index.table
    if changed.any():
        table = table._replace(changed=np.where(changed, version, table.changed).astype(np.int32))
    return replace(index, table=table, columns=columns, version=version, additions=additions)
