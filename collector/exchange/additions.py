"""Carrying the card, tags and layers of a conversion's sources to its target."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import orjson

from collector._types import Json, JsonObject
from collector.dataset.additions import card
from collector.dataset.additions.files import LAYERS, layer_folder
from collector.dataset.additions.tag_files import TagFiles
from collector.dataset.column_changes import renamed
from collector.dataset.index import Index
from collector.dataset.maintain.layer_tasks import layer_index
from collector.dataset.maintain.layers import stored_layers
from collector.dataset.maintain.rewriting import codec_of
from collector.dataset.read import Run, read
from collector.dataset.write.draft import Chunk
from collector.dataset.write.publisher import Publisher
from collector.exchange.destination import stored_index
from collector.exchange.importers.native import Native
from collector.exchange.selection import Selection
from collector.exchange.source import Source
from collector.formats.containers.arrays import left_out
from collector.schema.columns import FLAGS
from collector.schema.records import sum_rewards
from collector.storage.cache import stream_cache
from collector.storage.folder import Folder

#: A plain copy of episodes that have no card gets none, so its folder holds only shards.
_SELECTING = {"min_return", "max_return", "min_steps", "max_steps", "ids", "where", "layers"}


def card_of(sources: Sequence[Source], selection: Selection) -> JsonObject:
    """What the sources' cards have in common, with the target's column names."""
    merged = card.common([source.card for source in sources]) | {"sources": None}
    return card.with_names(merged, selection.new_name, {})


def _layers(sources: Sequence[Source]) -> Iterator[tuple[str, Folder]]:
    """Those that the sources have, and were not opened with."""
    for source in sources:
        if isinstance(source, Native):
            catalog = source.view.catalog
            for home in {home.folder.identity: home for home in catalog.homes}.values():
                for name in stored_layers(home.folder) if LAYERS in home.names else ():
                    if name not in catalog.options.layers:
                        yield name, layer_folder(home.folder, name)


def notes(sources: Sequence[Source], *, exported: bool) -> list[str]:
    names = list(dict.fromkeys(name for name, _ in _layers(sources)))
    if exported:
        return left_out(names, "layers; --layer makes one's columns part of the export")
    return [f"Layers are carried as layers: {', '.join(names)}."] * bool(names)


def carry(
    sources: Sequence[Source], selection: Selection, target: Folder, settings: Mapping[str, Json]
) -> None:
    """Running it again adds nothing twice. `settings` are the arguments that were given."""
    if settings.keys() & _SELECTING or any(source.card for source in sources):
        _carry_card(sources, selection, target, settings)
    tags = [s.view.index.additions.tags for s in sources if isinstance(s, Native)]
    layers = list(_layers(sources))
    if not any(tags) and not layers:
        return
    index, files = stored_index(target), TagFiles(target)
    files.refresh()
    changes: dict[bytes, list[str]] = {}
    for own in tags:
        for (key, values), position in zip(own.items(), index.find(own).tolist(), strict=True):
            if position >= 0 and not values.items() <= files.tags.get(key, {}).items():
                changes.setdefault(orjson.dumps(values), []).append(key)
    files.publish((ids, orjson.loads(values)) for values, ids in changes.items())
    for name, folder in layers:
        _copy_layer(layer_index(folder), index, layer_folder(target, name), selection.rename)


def _carry_card(
    sources: Sequence[Source], selection: Selection, target: Folder, settings: Mapping[str, Json]
) -> None:
    before, fields = card.read_card(target), card_of(sources, selection)
    if "sources" in before:  # What was said of the target holds no longer if this source differs.
        differing = [key for key in ("license", "fps") if before.get(key) != fields.get(key)]
        known = all(own.name in [old.get("path") for old in before["sources"]] for own in sources)
        fields = {} if known else dict.fromkeys(k for k in differing if k in fields)
    entries = list(before.get("sources") or ())
    for source in sources:
        entry = {"path": source.name, "format": source.format, "selection": dict(settings)}
        entry |= {"card": source.card} if source.card else {}
        entries += [entry] * (entry not in entries)
    kept = {key: value for key, value in fields.items() if value is None or key not in before}
    card.update_card(target, kept | {"sources": entries})


def _copy_layer(layer: Index, episodes: Index, folder: Folder, rename: Mapping[str, str]) -> None:
    ids, held = layer.ids.tolist(), layer_index(folder)
    there = held.take(held.table.finished).find(ids) >= 0
    layer = layer.take((episodes.find(ids) >= 0) & layer.table.finished & ~there)
    if not len(layer):
        return
    first = layer.shard(0)
    compression = {codec: name for name, codec in first.format.codecs.items()}.get(
        codec_of(first), "none"
    )
    publisher = Publisher(folder, first.format.name, compression=compression, flush_seconds=30)
    stored = [column for column in layer.columns.values() if column.name not in FLAGS]
    columns = publisher.admit([replace(c, name=renamed(c.name, rename)) for c in stored])
    with contextlib.closing(publisher), stream_cache() as cache:
        for position in range(len(layer)):
            head = layer.stored_part(position)
            for start, rows, shard, row in layer.stretches(position):
                arrays = {
                    new.name: shard.stored_rows(old, row, row + rows, cache)
                    for old, new in zip(stored, columns, strict=True)
                }
                part = head._replace(start=start, rows=rows)
                if part.stop < head.stop:
                    total = _total_so_far(layer, position, part.stop)
                    part = part._replace(
                        last=False, terminated=False, truncated=False, total_reward=total
                    )
                publisher.submit(Chunk(columns, arrays, [part]))


def _total_so_far(layer: Index, position: int, rows: int) -> float:
    if "reward" not in layer.columns:
        return 0.0
    return sum_rewards(read(layer, Run(position, 0, rows), [layer.columns["reward"]])["reward"])
