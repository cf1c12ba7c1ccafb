"""Laying tags, the card and layers over the index of a dataset's shards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from collector._types import Integers, JsonObject
from collector.dataset.additions import card
from collector.dataset.additions.files import CARD, TAGS
from collector.dataset.additions.tag_files import TagFiles, Tags
from collector.dataset.index import Additions, Index, Layer, match
from collector.dataset.listing import FolderSource, Scan, ShardSource
from collector.errors import CorruptShardError, NotFoundError, SchemaError
from collector.formats.shard import Shard
from collector.schema.columns import FLAGS, Column, check_columns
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


class Home:
    """The folder that holds one source's additions: its own, or a sidecar."""

    def __init__(self, source: ShardSource, sidecar: Folder | None) -> None:
        self.source, self.folder, self.is_sidecar = source, sidecar or source.folder, bool(sidecar)
        self.tag_files = TagFiles(self.folder)
        self.card: JsonObject = {}
        #: What the folder held at the last refresh.
        self.names: set[str] = set()
        #: Whether the source is another library's dataset, which is never written to.
        self.foreign = False

    def refresh(self, found: Scan, report: Callable[[str, CorruptShardError | None], None]) -> None:
        """Asks the server for nothing more where the scan's listing shows no addition."""
        self.foreign = found.card is not None
        self.names = set(self.folder.names_if_any()) if self.is_sidecar else found.names
        if TAGS in self.names or self.tag_files.tags:
            before = self.tag_files.failures
            self.tag_files.refresh()
            for name in before.keys() | self.tag_files.failures.keys():
                report(self.folder.where(f"{TAGS}/{name}"), self.tag_files.failures.get(name))
        try:
            own = card.read_card(self.folder) if CARD in self.names else {}
        except CorruptShardError as error:
            return report(self.folder.where(CARD), error)
        report(self.folder.where(CARD), None)
        self.card = card.updated(found.card or {}, own)


def all_tags(homes: Sequence[Home]) -> Tags:
    filled = [home.tag_files.tags for home in homes if home.tag_files.tags]
    if len(filled) == 1:
        return filled[0]
    merged: Tags = {}
    for tags in filled:
        for key, own in tags.items():
            merged[key] = merged.get(key, {}) | own
    return merged


def positions_in(layer: Index, index: Index, numbers: int) -> Integers:
    """By episode number, where the layer has all of the episode's rows; else -1."""
    positions, found = np.full(numbers, -1), match(layer.table.key, index.id_keys)
    if len(layer):
        own, table = layer.table, index.table
        same = own.finished[found] & (own.rows[found] == table.rows) & table.finished
        same &= own.created[found] == table.created
        positions[table.number] = np.where(same, found, -1)
    return positions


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
    for layer, earlier in zip(additions.layers, old.layers, strict=False):
        had = np.append(earlier.positions >= 0, False).take(index.table.number, mode="clip")
        changed |= had != (layer.positions.take(index.table.number) >= 0)
    table = index.table
    if changed.any():
        table = table._replace(changed=np.where(changed, version, table.changed).astype(np.int32))
    return replace(index, table=table, columns=columns, version=version, additions=additions)
