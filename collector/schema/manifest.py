"""The manifest that each shard carries, to JSON and back. `schema/README.md` specifies it."""

import functools
import re
import string
from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import orjson

from collector._types import Json, JsonObject
from collector.errors import CorruptShardError, SchemaError, VersionError
from collector.schema import meaning
from collector.schema.columns import DTYPES, FLAG_COLUMNS, USUAL, Column, check_columns
from collector.schema.environment import Environment, environment_from_json
from collector.schema.parts import PackedParts, Parts, check_table, parts_from_table
from collector.schema.records import MAX_CREATED, MAX_ID_LENGTH, Part
from collector.schema.values import spell

VERSION = 3
#: A shard with no other codec is written as version 1.
_CODECS_OF_VERSION_1 = ("deflate", "zlib", "zstd", "lz4")
#: A shard whose `frames` have none of these is written as version 2 at most.
_FIELDS_OF_VERSION_3 = frozenset({"orientation", "bgr"})
MAX_MANIFEST_BYTES = 2**27
MAX_DEPTH = 64
MAX_ROWS = 2**40

#: The numbers that describe one block, in their order.
BLOCK_FIELDS = ("offset", "size", "crc32", "rows", "decoded", "skip")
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
                        *(own["codec"], own["encoding"], array("q", own["blocks"])),
                        *(own["width"], own.get("frames")),
                    )
                    for own in orjson.loads(items)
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
        if len(data) > MAX_MANIFEST_BYTES or _too_deep(data):
            raise ValueError(f"it exceeds {MAX_MANIFEST_BYTES >> 20} MiB or {MAX_DEPTH} levels")
        document = orjson.loads(data)
        version = document["version"]
        if type(version) is not int or version < 1:
            raise ValueError(f"its version is {version!r}")
        if version <= VERSION:
            return _decode(document, where)
    except _INVALID as error:
        raise _invalid(where, error) from error
    raise VersionError(
        f"{where} has format version {version}, but this release reads versions 0 to {VERSION}. "
        f"Upgrade collector to a newer release."
    )


def _invalid(where: str, cause: Exception) -> CorruptShardError:
    reason = f"it lacks {cause}" if isinstance(cause, KeyError) else str(cause)
    return CorruptShardError(
        f"{where}: the manifest is not valid: {reason[:200].rstrip('.')}. Restore the file from a "
        f"copy, or move it out of the folder.",
        path=where,
    )


def _decode(document: JsonObject, where: str) -> Manifest:
    columns = _decode_columns(orjson.dumps(document["columns"]))
    layouts = _StoredBlockTables(document["layouts"], where)
    if len(layouts) != len(columns):
        raise ValueError(f"it has {len(columns)} columns and {len(layouts)} layouts")
    replaces = document["replaces"]
    if type(replaces) is not list or not _only(replaces, _STR):
        raise ValueError("'replaces' is not a list of names")
    return Manifest(columns, layouts, _decode_parts(document), replaces, document["version"])


@functools.lru_cache(maxsize=256)
def _decode_columns(data: bytes) -> tuple[Column, ...]:
    """Cached, so that the shards of a dataset share one tuple."""
    columns = []
    for item in orjson.loads(data):
        name, shape, optional = item["name"], tuple(item["shape"]), item["optional"]
        sound = type(name) is str and type(optional) is bool and item["dtype"] in DTYPES
        if not (
            sound and len(shape) <= 32 and all(type(n) is int and 0 <= n < 2**31 for n in shape)
        ):
            raise ValueError(f"column {name!r} has no valid dtype and shape")
        stated = meaning.from_json(item["meaning"]) if "meaning" in item else USUAL
        columns.append(Column(name, DTYPES[item["dtype"]], shape, optional, stated))
    check_columns(columns)
    if not set(FLAG_COLUMNS) <= set(columns):
        raise SchemaError("the flag columns are missing")
    return tuple(columns)


_NONE = type(None)
_STR, _INT = frozenset({str}), frozenset({int})
_FIELD_TYPES: dict[str, frozenset[type]] = {
    **dict.fromkeys(Part._fields, _INT),
    "id": _STR,
    "last": frozenset({bool}),
    "total_reward": frozenset({float, int, str}),
    "terminated": frozenset({bool, _NONE}),
    "truncated": frozenset({bool, _NONE}),
    "seed": frozenset({str, _NONE}),
    "group": frozenset({str, _NONE}),
    "metadata": frozenset({dict}),
    "environment": frozenset({int, _NONE}),
}
#: Fewer parts than this take less time and memory as objects than packed.
_PACKED_FROM = 16
_ID_BYTES = (string.ascii_letters + string.digits + "_-").encode()


def _only(values: Iterable[Json], types: frozenset[type]) -> bool:
    return types.issuperset(map(type, values))


def _decode_parts(document: JsonObject) -> Parts:
    table = document["episodes"]
    count = len(table["id"])
    packed = count >= _PACKED_FROM
    for name, types in _FIELD_TYPES.items():
        values = table[name]
        sound = type(values) is list and len(values) == count
        if sound and packed and name != "id" and _constant(name, values):
            values = table[name] = values[:1]
        if not (sound and (type(values[0]) in types if count == 1 else _only(values, types))):
            raise ValueError(f"the episode field {name!r} has the wrong type or length")
    ids = table["id"]
    lengths = set(map(len, ids))
    if (
        not count
        or not 1 <= min(lengths) <= max(lengths) <= MAX_ID_LENGTH
        or "".join(ids).encode().translate(None, _ID_BYTES)
    ):
        raise ValueError("it has no episodes, or an episode id that is not allowed")
    if (
        min(table["rows"]) < 1
        or min(min(table["start"]), min(table["created"]), min(table["revision"])) < 0
        or max(table["start"]) + sum(table["rows"]) * (count // len(table["rows"])) > MAX_ROWS
        or max(table["created"]) > MAX_CREATED
    ):
        raise ValueError("an episode's rows, start, revision or creation time is out of range")
    if not _only(document["environments"], frozenset({dict})):
        raise ValueError("'environments' is not a list of objects")
    known: dict[int | None, Environment | None] = {None: None}
    known.update(enumerate(map(environment_from_json, document["environments"])))
    if not packed:
        return Parts(parts_from_table(table, known))
    check_table(table, known)
    return PackedParts(table, known)


def _constant(name: str, values: list[Json]) -> bool:
    """Python takes 1, 1.0 and true for equal, and 0.0 and -0.0, so those need a closer look."""
    first = values[0]
    if (name == "metadata" and first) or (name == "total_reward" and not first):
        return False
    return bool(first == values[-1]) and values.count(first) == len(values)


_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STRING = re.compile(rb'"[^"]*"')


def _too_deep(data: bytes) -> bool:
    """Measure nesting without parsing: each pass strips the innermost pairs of brackets."""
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
