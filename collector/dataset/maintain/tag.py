"""tag and describe: marking stored episodes, and filling in the dataset's card."""

import contextlib
import math
from collections.abc import Collection, Iterable, Mapping

from collector import _args
from collector._types import Json, JsonObject, PathOrUrl, StorageOptions
from collector.dataset.additions import card
from collector.dataset.additions.tag_files import TagFiles
from collector.dataset.catalog import unknown_column
from collector.dataset.dataset import Dataset, view_of
from collector.dataset.listing import shard_names
from collector.dataset.maintain.target import Target, home_of, opened
from collector.dataset.marker import PRUNING
from collector.errors import CollectorError, NotFoundError, UsageError
from collector.formats.opening import mentioned_ids, open_shard
from collector.schema.values import as_json, as_metadata
from collector.storage.folder import Folder
from collector.storage.locate import locate

#: Up to this many ids are looked for in the manifests' bytes, without opening the dataset.
_FEW_IDS = 8


def tag(
    path: Target,
    ids: Iterable[str],
    /,
    *,
    sidecar: PathOrUrl | None = None,
    storage_options: StorageOptions = None,
    **tags: Json,
) -> None:
    """Set JSON values in the `metadata` of stored episodes. None removes a key.

    No shard changes. All episodes are tagged at once or, if an id is unknown, none is. Open
    datasets show the tags after their next `refresh`.
    """
    write_tags(path, ids, tags, sidecar, storage_options)


def write_tags(
    path: Target,
    ids: Iterable[str],
    tags: Mapping[str, Json],
    sidecar: PathOrUrl | None = None,
    storage_options: StorageOptions = None,
) -> None:
    keys, values = _args.names("ids", ids), as_metadata(tags)
    if not values:
        raise UsageError("Give at least one tag, such as bad=True.")
    if not isinstance(path, Dataset) and sidecar is None and len(keys) <= _FEW_IDS:
        folder = locate(path, storage_options)
        held = False
        with contextlib.suppress(CollectorError):  # Opening the dataset then says what is wrong.
            held = _surely_holds(folder, keys)
        if held:
            return TagFiles(folder).publish([(keys, values)] * bool(keys))
    data = opened(path, sidecar, storage_options)
    home, index = home_of(data), view_of(data).catalog.index
    if unknown := [key for key, at in zip(keys, index.find(keys), strict=True) if at < 0]:
        raise NotFoundError(
            f"{view_of(data).where} has no episode {unknown[0]!r}, so nothing was tagged. Give ids "
            f"in full, as Dataset.records has them."
        )
    TagFiles(home.folder).publish([(keys, values)] * bool(keys))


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
    stored = card.update_card(home_of(data).folder, values) if values else {}
    return card.updated(card.updated(data.card, values), stored)


def _check_names(data: Dataset, name: str, listed: list[str]) -> None:
    if name not in data.schema:
        raise unknown_column(view_of(data).where, name, data.schema)
    column = data.schema[name]
    if len(listed) not in (math.prod(column.shape), *column.shape[-1:]):
        raise UsageError(
            f"names gives {len(listed)} names for column {name!r}, which is {column}. Give one for "
            f"each element."
        )
