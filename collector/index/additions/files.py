"""The names of the added files, and reading and writing those that are JSON."""

import re
import zlib

import orjson

from collector._types import JsonObject
from collector.errors import CorruptShardError, UsageError
from collector.storage.folder import Folder

LAYERS, TAGS, CARD, FROZEN, ROSTERS = "_layers", "_tags", "_card.json", "_frozen.json", "_rosters"
VIEWS = "_views"
ADDED = frozenset({LAYERS, TAGS, CARD, FROZEN, ROSTERS, VIEWS})
_LAYER_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,62}[A-Za-z0-9_-])?")
CHECKSUM = "_checksum"
_CRC = re.compile(r"crc32 of the rest: [0-9a-f]{8}")


def layer_names(home: Folder) -> list[str]:
    return sorted(filter(_LAYER_NAME.fullmatch, home.child(LAYERS).names_if_any()))


def layer_folder(home: Folder, name: str) -> Folder:
    return home.child(LAYERS).child(checked_name("layer", name))


def checked_name(kind: str, name: str) -> str:
    if not isinstance(name, str) or not _LAYER_NAME.fullmatch(name):
        raise UsageError(
            f"A {kind}'s name must be up to 64 letters, digits, '_', '-' or '.', and begin with a "
            f"letter or a digit, got {name!r}."
        )
    return name


def json_names(folder: Folder) -> set[str]:
    return {name for name in folder.names_if_any() if name.endswith(".json") and name[0] != "."}


def encoded(value: JsonObject, *, indented: bool = False) -> bytes:
    """The bytes of a file that `read_object` checks."""
    return orjson.dumps(value | {CHECKSUM: _checksum(value)}, option=orjson.OPT_INDENT_2 * indented)


def write_object(folder: Folder, name: str, value: JsonObject) -> None:
    folder.create()
    folder.publish(name, encoded(value))


def read_object(folder: Folder, name: str) -> JsonObject:
    """A file without a checksum was written by hand or by an earlier release."""
    try:
        value = orjson.loads(folder.read_all(name).removeprefix("\N{BYTE ORDER MARK}".encode()))
    except orjson.JSONDecodeError as error:
        raise invalid(folder, name, str(error)) from error
    if not isinstance(value, dict):
        raise invalid(folder, name, "it holds no object")
    stated = value.pop(CHECKSUM, None)
    # A checksum under another key means that the damage has hit the key.
    strayed = any(isinstance(item, str) and _CRC.fullmatch(item) for item in value.values())
    if strayed or (stated is not None and stated != _checksum(value)):
        edited = f"if you edited it, remove its field {CHECKSUM}"
        raise invalid(folder, name, f"it does not match its checksum ({edited})")
    return value


def _checksum(value: JsonObject) -> str:
    return f"crc32 of the rest: {zlib.crc32(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)):08x}"


def invalid(folder: Folder, name: str, problem: str) -> CorruptShardError:
    return CorruptShardError(
        f"{folder.where(name)} is not valid: {problem}. Mend it, restore it from a copy, or delete "
        f"it to do without what it says."
    )
