"""The manifest that each shard carries, to JSON and back. `schema/README.md` specifies it."""

import functools
import re
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson

from collector._types import Json, JsonObject
from collector.errors import CorruptShardError, SchemaError, VersionError
from collector.schema import meaning
from collector.schema.columns import DTYPES, FLAG_COLUMNS, USUAL, Column, check_columns
from collector.schema.environment import Environment, environment_from_json
from collector.schema.part_table import Shortened, all_of, parts_from_table, shortened
from collector.schema.records import Part
from collector.schema.values import spell

VERSION = 3
#: A shard with no other codec is written as version 1.
_CODECS_OF_VERSION_1 = ("deflate", "zlib", "zstd", "lz4")
#: A shard whose `frames` have none of these is written as version 2 at most.
_FIELDS_OF_VERSION_3 = frozenset({"orientation", "bgr"})
MAX_MANIFEST_BYTES = 2**27
MAX_DEPTH = 64
#: A shorter manifest has too few episodes to gain from `shortened`.
_SHORTENED_FROM = 2**13

#: The numbers that describe one block, in their order.
BLOCK_FIELDS = ("offset", "size", "crc32", "rows", "decoded", "skip")
_TOO_LARGE = f"it exceeds {MAX_MANIFEST_BYTES >> 20} MiB or {MAX_DEPTH} levels"
_INVALID = (LookupError, TypeError, ValueError, OverflowError, AttributeError)


class BlockTable(NamedTuple):
    """Where one column's blocks lie in the file, and how they are coded.

    `blocks` holds the six `BLOCK_FIELDS` of each block in turn. `width` is that of padded text,
    and `frames` describes the packets of an encoded column.
    """

    codec: str
    encoding: str
    blocks: "array[int]"
    width: int = 0
    frames: Json = None


class _StoredBlockTables(Sequence[BlockTable]):
    """Keeps them as JSON until one is needed, so that opening a shard is quick and takes little."""

    __slots__ = ("_count", "_items", "_where")

    def __init__(self, items: list[Json], where: str) -> None:
        # orjson's result keeps spare capacity until it is copied.
        self._items: bytearray | list[BlockTable] = bytearray(orjson.dumps(items))
        self._count, self._where = len(items), where

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(items := self._items, bytearray):
            try:
                items = self._items = [
                    BlockTable(
                        *(item["codec"], item["encoding"], array("q", item["blocks"])),
                        *(item["width"], item.get("frames")),
                    )
                    for item in orjson.loads(items)
                ]
            except _INVALID as error:
                raise _invalid(self._where, error) from error
        return items[index]


class Manifest(NamedTuple):
    """`layouts` runs parallel to `columns`; the shard's rows are those of `parts`, in order."""

    columns: tuple[Column, ...]
    layouts: Sequence[BlockTable]
    parts: Sequence[Part]
    replaces: Sequence[str] = ()
    #: That of a manifest that was read. One that is written gets the lowest that suffices.
    version: int = 1


def _least_version(layout: BlockTable) -> int:
    if layout.codec in _CODECS_OF_VERSION_1:
        return 1
    return 2 if _FIELDS_OF_VERSION_3.isdisjoint(layout.frames or ()) else 3


def encode_manifest(manifest: Manifest) -> bytes:
    episodes: JsonObject = dict(zip(Part._fields, zip(*manifest.parts, strict=True), strict=True))
    environments = {e: None for e in episodes["environment"] if e is not None}
    index = {environment: number for number, environment in enumerate(environments)}
    episodes["environment"] = list(map(index.get, episodes["environment"]))
    episodes["total_reward"] = list(map(spell, episodes["total_reward"]))
    episodes["seed"] = [None if seed is None else str(seed) for seed in episodes["seed"]]
    return orjson.dumps(
        {
            "format": "collector",
            "version": max(map(_least_version, manifest.layouts), default=1),
            "columns": _described(manifest.columns),
            "environments": [orjson.loads(environment.json) for environment in environments],
            "episodes": episodes,
            "layouts": [
                {key: value for key, value in layout._asdict().items() if value is not None}
                | {"blocks": layout.blocks.tolist()}
                for layout in manifest.layouts
            ],
            "replaces": manifest.replaces,
        }
    )


@functools.lru_cache(maxsize=16)
def _described(columns: tuple[Column, ...]) -> list[JsonObject]:
    return [
        {"name": c.name, "dtype": c.dtype_name, "shape": c.shape, "optional": c.optional}
        | ({"meaning": meaning.to_json(c.meaning)} if c.stated else {})
        for c in columns
    ]


def decode_manifest(data: bytes, where: str) -> Manifest:
    """Parse and check a manifest. Block tables are checked when a column is first read."""
    try:
        if len(data) > MAX_MANIFEST_BYTES:
            raise ValueError(_TOO_LARGE)
        source = shortened(data) if len(data) >= _SHORTENED_FROM else Shortened(data)
        document = _parsed(source.json)
        version = document["version"]
        if type(version) is not int or version < 1:
            raise ValueError(f"its version is {version!r}")
        if version <= VERSION:
            if source.ids is not None and document["episodes"]["id"] != []:
                # What was cut out only looked like the table, and belongs to an environment.
                source, document = Shortened(data), _parsed(data)
            return _decode(document, source, where)
    except _INVALID as error:
        raise _invalid(where, error) from error
    raise VersionError(
        f"{where} has format version {version}, but this release reads versions 0 to {VERSION}. "
        f"Upgrade collector to a newer release."
    )


def _parsed(data: bytes) -> Any:
    if _too_deep(data):
        raise ValueError(_TOO_LARGE)
    return orjson.loads(data)


def _invalid(where: str, cause: Exception) -> CorruptShardError:
    reason = f"it lacks {cause}" if isinstance(cause, KeyError) else str(cause)
    return CorruptShardError(
        f"{where}: the manifest is not valid: {reason[:200].rstrip('.')}. Restore the file from a "
        f"copy, or move it out of the folder.",
        path=where,
    )


def _decode(document: JsonObject, source: Shortened, where: str) -> Manifest:
    columns = _decode_columns(orjson.dumps(document["columns"]))
    if (count := len(document["layouts"])) != len(columns):
        raise ValueError(f"it has {len(columns)} columns and {count} layouts")
    layouts = _StoredBlockTables(document["layouts"], where)
    replaces = document["replaces"]
    if type(replaces) is not list or (replaces and not all_of(replaces, [str])):
        raise ValueError("'replaces' is not a list of names")
    environments: dict[int | None, Environment | None] = {None: None}
    if (described := document["environments"]) != []:
        if not all_of(described, [dict]):
            raise ValueError("'environments' is not a list of objects")
        environments.update(enumerate(map(environment_from_json, described)))
    parts = parts_from_table(document["episodes"], environments, source)
    return Manifest(columns, layouts, parts, replaces or (), document["version"])


@functools.lru_cache(maxsize=256)
def _decode_columns(data: bytes) -> tuple[Column, ...]:
    """Cached, so that the shards of a dataset share one tuple."""
    columns = []
    for item in orjson.loads(data):
        name, shape, optional = item["name"], tuple(item["shape"]), item["optional"]
        valid = type(name) is str and type(optional) is bool and item["dtype"] in DTYPES
        if not (
            valid and len(shape) <= 32 and all(type(n) is int and 0 <= n < 2**31 for n in shape)
        ):
            raise ValueError(f"column {name!r} has no valid dtype and shape")
        stated = meaning.from_json(item["meaning"]) if "meaning" in item else USUAL
        columns.append(Column(name, DTYPES[item["dtype"]], shape, optional, stated))
    check_columns(columns)
    if not set(FLAG_COLUMNS) <= set(columns):
        raise SchemaError("the flag columns are missing")
    return tuple(columns)


_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_NOT_OPENING = bytes(set(range(256)) - set(b"[{"))
_STRING = re.compile(rb'"[^"]*"')


def _too_deep(data: bytes) -> bool:
    """Measure nesting without parsing: each pass strips the innermost pairs of brackets."""
    if len(data) < _SHORTENED_FROM and len(data.translate(None, _NOT_OPENING)) <= MAX_DEPTH:
        return False
    if b"\\" in data:
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    data = data.translate(_TO_BRACKETS, _NOT_STRUCTURE).replace(b'""', b"")
    if data.count(b"[") <= MAX_DEPTH:
        return False
    if b'"' in data:
        data = _STRING.sub(b"", data)
    for stripped in range(MAX_DEPTH):
        if b"[]" not in data or stripped + len(data) <= MAX_DEPTH:
            return data.count(b"[") > MAX_DEPTH
        data = data.replace(b"[]", b"")
    return b"[]" in data or data.count(b"[") > MAX_DEPTH
