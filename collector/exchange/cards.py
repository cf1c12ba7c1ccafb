"""The card of a conversion's target: what its sources agree in, and where it came from."""

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence

from collector._types import Json, JsonObject
from collector.exchange.native import Native
from collector.exchange.selection import Selection
from collector.index.additions import card
from collector.index.additions.agreement import Agreement, agree, check_rates
from collector.schema.columns import TASKS
from collector.sources.source import Source
from collector.storage.folder import Folder

#: A plain copy of episodes that have no card gets none, so its folder holds only shards.
_SELECTING = {"min_return", "max_return", "min_steps", "max_steps", "ids", "where", "layers"}
#: Said of all episodes, and so not of a folder that has other sources' too.
_OF_ALL = ("license", "citation", "description", "fps")
_PUBLIC = re.compile(r"(hf|https?|s3|gs|gcs)://")

#: Where, the card, and the names of the columns.
Member = tuple[str, JsonObject, Collection[str]]


def agreed(
    sources: Sequence[Source],
    columns: Sequence[Collection[str]],
    selection: Selection,
    target: Member | None,
    mixed_fps: bool,
) -> Agreement:
    """With the target's column names, and a recoding for each source. The target sets the order."""
    cards = [card.with_names(source.card, selection.new_name, {}) for source in sources]
    members = [
        (s.name, fields, names) for s, fields, names in zip(sources, cards, columns, strict=True)
    ]
    members = [target, *members] if target else members
    if not mixed_fps:
        advice = "To mix them anyway, pass --mixed-fps (mixed_fps=True)."
        check_rates([(where, [fields.get("fps")]) for where, fields, _ in members], advice)
    every = agree(members)
    meeting = {key: every.card.get(key) for key in ("names", TASKS)}
    common = {key: value for key, value in card.common(cards).items() if key not in meeting}
    return Agreement(
        card.updated(common | {"sources": None}, meeting), every.recodings[bool(target) :]
    )


def carry_card(
    sources: Sequence[Source],
    fields: JsonObject,
    target: Folder,
    settings: Mapping[str, Json],
    has_others: bool,
) -> None:
    """`settings` are the given arguments. `has_others` says that the target has other episodes."""
    entries = [_entry(source, settings, TASKS in fields) for source in sources]
    selected = any(entry["selection"].keys() & {*_SELECTING, "filter"} for entry in entries)
    if not (selected or any(source.card for source in sources)):
        return
    before = card.read_card(target)
    earlier = list(map(_without_paths, before.get("sources") or ()))
    changes = {key: value for key, value in fields.items() if key not in before}
    if has_others and not {*map(_origin, entries)} <= {*map(_origin, earlier)}:
        changes = {key: value for key, value in changes.items() if key not in _OF_ALL}
        stated = [entry.get("card", {}) for entry in entries]
        lost = {
            key: before[key]
            for key in ("license", "fps")
            if key in before and any(entry.get(key, before[key]) != before[key] for entry in stated)
        }
        changes |= dict.fromkeys(lost)
        earlier = earlier or [{"path": ".", "card": lost}] * bool(lost)
    if TASKS in before:
        changes[TASKS] = fields.get(TASKS)
    if "names" in before:
        changes["names"] = dict.fromkeys(before["names"]) | fields.get("names", {})
    kept = [
        entry
        for entry in earlier
        if _apart_from_counts(entry) not in map(_apart_from_counts, entries)
    ]
    card.update_card(target, changes | {"sources": kept + entries})


def _entry(source: Source, settings: Mapping[str, Json], has_table: bool) -> JsonObject:
    """With `has_table`, the target's own table of tasks has the source's texts."""
    names, selection = [source.name], {}
    if isinstance(source, Native):
        names, selection = list(map(str, source.view.catalog.sources)), source.selection()
    entry: JsonObject = {"path": ", ".join(map(_shown, names)), "format": source.format}
    entry["selection"] = {**selection, **settings}
    fields = {key: value for key, value in source.card.items() if key != TASKS or not has_table}
    return entry | ({"card": _card_without_paths(fields)} if fields else {})


def _shown(path: str) -> str:
    """A card gets published, so it names only the last folder of a path on a disk or a host."""
    if _PUBLIC.match(path):
        return path
    return posixpath.basename(path.replace("\\", "/").rstrip("/")) or "."


def _card_without_paths(fields: JsonObject) -> JsonObject:
    """An earlier release wrote whole paths."""
    entries = fields.get("sources")
    return fields | ({"sources": list(map(_without_paths, entries))} if entries else {})


def _without_paths(entry: Json) -> Json:
    if not isinstance(entry, dict):
        return entry
    changed = dict(entry)
    if isinstance(entry.get("path"), str):
        changed["path"] = ", ".join(map(_shown, entry["path"].split(", ")))
    if isinstance(entry.get("card"), dict):
        changed["card"] = _card_without_paths(entry["card"])
    return changed


def _origin(entry: Json) -> str:
    """Equal for one source, until it states another licence or rate."""
    fields = entry if isinstance(entry, dict) else {}
    return repr([fields.get("path"), *map((fields.get("card") or {}).get, ("license", "fps"))])


def _apart_from_counts(entry: Json) -> Json:
    """The same selection of a source that has grown is no new entry."""
    if not isinstance(entry, dict) or not isinstance(entry.get("selection"), dict):
        return entry
    counted = {key: True for key in ("filter", "side") if key in entry["selection"]}
    return entry | {"selection": entry["selection"] | counted}
