"""The names of the added files, and reading those that are JSON."""

import re

import orjson

from collector._types import JsonObject
from collector.errors import CorruptShardError, UsageError
from collector.storage.folder import Folder

LAYERS, TAGS, CARD, FROZEN = "_layers", "_tags", "_card.json", "_frozen.json"
ADDED = frozenset({LAYERS, TAGS, CARD, FROZEN})
_LAYER_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,62}[A-Za-z0-9_-])?")


def layer_names(home: Folder) -> list[str]:
    return sorted(filter(_LAYER_NAME.fullmatch, home.child(LAYERS).names_if_any()))


def layer_folder(home: Folder, name: str) -> Folder:
    if not isinstance(name, str) or not _LAYER_NAME.fullmatch(name):
        raise UsageError(
            f"A layer's name must be up to 64 letters, digits, '_', '-' or '.', and begin with a "
            f"letter or a digit, got {name!r}."
        )
    return home.child(LAYERS).child(name)


def read_object(folder: Folder, name: str) -> JsonObject:
    try:
        value = orjson.loads(folder.read_all(name).removeprefix("\N{BYTE ORDER MARK}".encode()))
    except orjson.JSONDecodeError as error:
        raise invalid(folder, name, str(error)) from error
    if not isinstance(value, dict):
        raise invalid(folder, name, "it holds no object")
    return value


def invalid(folder: Folder, name: str, problem: str) -> CorruptShardError:
    return CorruptShardError(
        f"{folder.where(name)} is not valid: {problem}. Mend it, restore it from a copy, or delete "
        f"it to do without what it says."
    )
