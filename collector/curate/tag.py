"""tag and describe: marking stored episodes, and filling in the dataset's card."""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from collector import _args
from collector._types import Json, JsonObject, PathOrUrl, StorageOptions
from collector.curate.target import Target, home_of, opened
from collector.dataset.dataset import Dataset, view_of
from collector.dataset.index_view import IndexView
from collector.errors import CollectorError, NotFoundError, UsageError
from collector.formats.opening import mentioned_ids, open_shard
from collector.index.additions import card
from collector.index.additions.homes import Home
from collector.index.additions.matching import Matched, matched
from collector.index.additions.rosters import write_roster
from collector.index.additions.tag_files import TagFiles, redirected, tags_of
from collector.index.catalog import Catalog, CatalogOptions, unknown_column
from collector.index.listing import Sources, find_sources, shard_names
from collector.index.marker import PRUNING
from collector.schema.values import as_json, as_metadata
from collector.storage.folder import Folder
from collector.storage.locate import locate

#: Up to this many ids are looked for in the manifests' bytes, without opening the dataset.
_FEW_IDS = 8


def tag(
    path: Target,
    ids: Iterable[str] | Mapping[str, Mapping[str, Json]],
    /,
    *,
    sidecar: PathOrUrl | None = None,
    storage_options: StorageOptions = None,
    **tags: Json,
) -> None:
    """Set JSON values in the `metadata` of stored episodes. None removes a key.

    `ids` may be a dict that gives each episode tags of its own.

    No shard changes. All episodes are tagged at once or, if an id is unknown, none is. A Dataset
    that is given here shows the tags at once, and others after their next `refresh`.
    """
    write_tags(path, ids, tags, sidecar, storage_options)


def write_tags(
    path: Target,
    ids: Iterable[str],
    tags: Mapping[str, Json],
    sidecar: PathOrUrl | None = None,
    storage_options: StorageOptions = None,
) -> None:
    keys, shared = _args.names("ids", ids), as_metadata(tags)
    values = dict.fromkeys(keys, shared)
    if isinstance(ids, Mapping) and (
        not shared or any(isinstance(v, Mapping) for v in ids.values())
    ):
        values = {key: shared | _tags_of_one(key, ids[key]) for key in keys}
    elif not shared:
        raise UsageError("Give at least one tag, such as bad=True.")
    if not isinstance(path, Dataset) and sidecar is None and len(keys) <= _FEW_IDS:
        folder = locate(path, storage_options)
        held = False
        with contextlib.suppress(CollectorError):  # Opening the dataset then says what is wrong.
            held = _surely_holds(folder, keys)
        if held:
            return TagFiles(folder).publish(values)
    view = view_of(opened(path, sidecar, storage_options))
    roots = [(root, root.home(), root.index.find(keys)) for root in view.catalog.roots()]
    is_known = np.any([found >= 0 for _, _, found in roots], 0)
    if unknown := list(itertools.compress(keys, ~is_known)):
        advice = "Give ids in full, as Dataset.records has them."
        if view.index.find(unknown[:1])[0] >= 0:
            advice = "That is a clip, which has its episode's tags. Tag the episode."
        raise NotFoundError(
            f"{view.where} has no episode {unknown[0]!r}, so nothing was tagged. {advice}"
        )
    for catalog, home, found in roots:
        index, given = catalog.index, itertools.compress(keys, found >= 0)
        known = matched(catalog.homes, index)
        _settle(home, known, {})
        now = index.subset(found[found >= 0]).ids.tolist()
        home.tag_files.publish(
            dict(zip(now, map(values.__getitem__, given), strict=True)), known.changes
        )
        if isinstance(path, Dataset):
            catalog.read_additions(home)


def _tags_of_one(key: str, tags: Any) -> JsonObject:
    if not isinstance(tags, Mapping):
        raise UsageError(f'The tags of {key} must be a dict such as {{"bad": True}}, got {tags!r}.')
    return as_metadata(tags)


def match_tags(
    path: Sources, *, same: bool, sidecar: PathOrUrl, storage_options: StorageOptions = None
) -> int:
    """Say whether episodes of another library's dataset are the tagged ones that they resemble.

    Opening asks for this where a tool has changed episodes, and the match is not certain. With
    `same`, each gets the tags of those that it resembles. Returns how many were in doubt.
    """
    folder = locate(sidecar, storage_options)
    options = CatalogOptions(skip=True, quiet=True, sidecar=folder, mixed_fps=True)
    view = IndexView(Catalog(find_sources(path, storage_options), options))
    view.refresh()
    if missing := view.catalog.homes.missing_sidecar():
        raise NotFoundError(missing)
    known = matched(view.catalog.homes, view.index)
    decided = {key: new * _args.flag("same", same) for key, new in known.doubtful.items()}
    _settle(home_of(Dataset(view)), known, decided)
    return len(decided)


def _settle(home: Home, known: Matched, decided: Mapping[str, list[str]]) -> None:
    """Store tags under the ids that their episodes have now, and then note which those are."""
    moved = {**known.followed, **decided}
    if moved:
        heirs = {key for new in moved.values() for key in new}
        home.tag_files.copy_changes(redirected(known.changes, decided), heirs)
    if known.doubtful.keys() - decided.keys():
        return
    tagged = tags_of(known.changes).keys() - moved.keys() if known.present else ()
    for name, present in known.present.items():
        before = home.rosters.get(name, {})
        # One that is missing may only be left out of a download, and come back changed.
        roster = {key: group for key, group in before.items() if key in tagged} | dict(present)
        if roster != before:
            write_roster(home.folder, name, roster)


def _surely_holds(folder: Folder, ids: Collection[str]) -> bool:
    """Newest shards first, and only one that mentions an id is opened."""
    names, missing = folder.names(), set(ids)
    if PRUNING in names or folder.concurrency > 1:  # On a server, opening overlaps its requests.
        return False
    for name in reversed(shard_names(names)):
        if mentioned_ids(folder, name, missing):
            missing -= set(open_shard(folder, name).parts.field("id"))
        if not missing:
            return True
    return False


def describe(
    path: Target,
    /,
    *,
    sidecar: PathOrUrl | None = None,
    storage_options: StorageOptions = None,
    **fields: Json,
) -> JsonObject:
    """Set fields of the dataset's card, and return the card. None removes a field.

    `license`, `citation` and `description` are text, `fps` is the steps a second, and `names` gives
    the elements of vector columns, as in `{"action": ["x", "y"]}`. Any other JSON may be added.
    """
    return write_card(path, fields, sidecar, storage_options)


def write_card(
    path: Target,
    fields: Mapping[str, Json],
    sidecar: PathOrUrl | None = None,
    storage_options: StorageOptions = None,
) -> JsonObject:
    values = as_json("The card", fields)
    if problem := card.problem_with(values):
        raise UsageError(f"The card's {problem}.")
    if "licence" in values:
        raise UsageError("The card's field is spelt license.")
    data = opened(path, sidecar, storage_options)
    for name, listed in (values.get("names") or {}).items():
        if listed is not None and data.schema:
            _check_names(data, name, listed)
    if values:
        card.update_card(home_of(data).folder, values)
        view_of(data).catalog.read_additions(home_of(data))
    return data.card


def _check_names(data: Dataset, name: str, listed: list[str]) -> None:
    if name not in data.schema:
        raise unknown_column(view_of(data).where, name, data.schema)
    column = data.schema[name]
    if len(listed) not in (math.prod(column.shape), *column.shape[-1:]):
        raise UsageError(
            f"names gives {len(listed)} names for column {name!r}, which is {column}. Give one for "
            f"each element."
        )
