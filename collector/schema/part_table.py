"""Checking the `episodes` of a manifest, a table with a list for each field, and making parts."""

import itertools
import re
import string
from collections.abc import Iterable
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import orjson

from collector._types import Array, Json, JsonObject
from collector.schema.parts import NUMBERS, Environments, PackedParts, Parts, as_part, decoded
from collector.schema.records import ID_PATTERN, MAX_CREATED, MAX_ID_LENGTH, MAX_ROWS, Part

#: Fewer parts than this take less time and memory as objects than packed.
_PACKED_FROM = 16
_NONE = type(None)
_FIELD_TYPES: dict[str, frozenset[type]] = {
    **dict.fromkeys(Part._fields, frozenset({int})),
    "id": frozenset({str}),
    "last": frozenset({bool}),
    "total_reward": frozenset({float, int, str}),
    "terminated": frozenset({bool, _NONE}),
    "truncated": frozenset({bool, _NONE}),
    "seed": frozenset({str, _NONE}),
    "group": frozenset({str, _NONE}),
    "metadata": frozenset({dict}),
    "environment": frozenset({int, _NONE}),
}
#: Every combination of types that the fields of one part may have.
_PART_TYPES = frozenset(itertools.product(*_FIELD_TYPES.values()))
_ALL_LISTS = (list,) * len(Part._fields)
_FIELDS_OF = itemgetter(*Part._fields)
_ID_BYTES = (string.ascii_letters + string.digits + "_-").encode()

_PLAIN_SEEDS = re.compile(rb'\[(?:"[0-9]{1,40}",)*"[0-9]{1,40}"\]')

_BAD_ID = "it has no episodes, or an episode id that is not allowed"
_OUT_OF_RANGE = "an episode's rows, start, revision or creation time is out of range"
_UNLISTED = "an episode names an environment that is not listed"

_TABLE_OPENING = b'"episodes":{"id":['
_FIRST_VALUE = re.compile(rb"(-?[0-9.]+|true|false|null|\{\}),")


class Shortened(NamedTuple):
    """A manifest's JSON without its ids, and with one value for each field in `constant`."""

    json: bytes
    ids: Array | None = None
    constant: frozenset[str] = frozenset()


def shortened(data: bytes) -> Shortened:
    """Cut out of a long manifest what needs no parser, which saves making an object of each value.

    This takes the spelling that `encode_manifest` has, and ids of one length. Whatever is spelled
    otherwise stays in the JSON.
    """
    if (start := data.find(_TABLE_OPENING)) < 0:
        return Shortened(data)
    start += len(_TABLE_OPENING)
    at = data.find(b"]", start)
    width = data.find(b",", start) + 1 - start  # Of an id with its quotes and its comma.
    count = (at + 1 - start) // width if 3 < width <= MAX_ID_LENGTH + 3 else 0
    if count < _PACKED_FROM or start + count * width != at + 1:
        return Shortened(data)
    quotes, commas = b'"' * count, b"," * (count - 1)
    punctuation = [data[start + offset : at : width] for offset in (0, width - 2, width - 1)]
    if punctuation != [quotes, quotes, commas]:
        return Shortened(data)
    ids = np.ndarray(count, f"S{width - 3}", data, start + 1, (width,)).copy()
    if ids.tobytes().translate(None, _ID_BYTES):
        return Shortened(data)
    pieces, copied, constant = [data[:start]], at, set()
    for name in Part._fields[1:]:
        opening = b'],"%s":[' % name.encode()
        if not data.startswith(opening, at):
            break
        start = at + len(opening)
        first = _FIRST_VALUE.match(data, start)
        if first and data.startswith(first[0] * (count - 1) + first[1] + b"]", start):
            at = start + len(first[0]) * count - 1
            pieces += [data[copied:start], first[1]]
            copied = at
            constant.add(name)
        elif name == "metadata":  # The next bracket may be one of its own lists'.
            break
        else:
            at = data.find(b"]", start)
    return Shortened(b"".join([*pieces, data[copied:]]), ids, frozenset(constant))


def parts_from_table(table: JsonObject, environments: Environments, source: Shortened) -> Parts:
    """`table` was parsed from `source.json`. Raises ValueError if it is not valid."""
    if source.ids is not None:
        return _packed(table, environments, source.ids, source.constant)
    if len(ids := table["id"]) < _PACKED_FROM:
        return _listed(table, environments)
    _check_field("id", ids, len(ids))
    lengths = set(map(len, ids))
    allowed = not "".join(ids).encode().translate(None, _ID_BYTES)
    if not (allowed and 1 <= min(lengths) <= max(lengths) <= MAX_ID_LENGTH):
        raise ValueError(_BAD_ID)
    return _packed(table, environments, np.array(ids, f"S{max(lengths)}"), frozenset())


def _listed(table: JsonObject, environments: Environments) -> Parts:
    """Written for speed, since a folder of npz files calls it for each episode."""
    fields, parts, all_rows, latest_start = _FIELDS_OF(table), [], 0, 0
    if tuple(map(type, fields)) != _ALL_LISTS:
        _check_fields(table)
    try:
        entries = list(zip(*fields, strict=True))
    except ValueError:
        _check_fields(table)
        raise
    for entry in entries:
        if tuple(map(type, entry)) not in _PART_TYPES:
            _check_fields(table)
        key, created, start, rows, _, revision, reward, _, _, seed, group, metadata, env = entry
        if not ID_PATTERN.fullmatch(key):
            raise ValueError(_BAD_ID)
        if rows < 1 or start < 0 or revision < 0 or not 0 <= created <= MAX_CREATED:
            raise ValueError(_OUT_OF_RANGE)
        if env not in environments:
            raise ValueError(_UNLISTED)
        if seed is not None or env is not None or type(reward) is not float:
            seed = None if seed is None else int(seed)
            rest = float(reward), entry[7], entry[8], seed, group, metadata, environments[env]
            entry = entry[:6] + rest
        parts.append(as_part(entry))
        all_rows += rows
        if start > latest_start:
            latest_start = start
    if not parts:
        raise ValueError(_BAD_ID)
    if latest_start + all_rows > MAX_ROWS:
        raise ValueError(_OUT_OF_RANGE)
    return Parts(tuple(parts), all_rows)


def _packed(
    table: JsonObject, environments: Environments, ids: Array, constant: frozenset[str]
) -> PackedParts:
    count, fields = len(ids), {name: table[name] for name in Part._fields[1:]}
    for name, values in fields.items():
        if name not in constant and _is_constant(name, values) and len(values) == count:
            fields[name], constant = values[:1], constant | {name}
        _check_field(name, fields[name], 1 if name in constant else count)
    numbers = {name: np.array(fields.pop(name), NUMBERS[name]) for name in NUMBERS.names or ()}
    created, start, rows = numbers["created"], numbers["start"], numbers["rows"]
    if (
        rows.min() < 1
        or min(start.min(), created.min(), min(fields["revision"])) < 0
        or start.max() + rows.sum(dtype=float) * (count // len(rows)) > MAX_ROWS
        or created.max() > MAX_CREATED
    ):
        raise ValueError(_OUT_OF_RANGE)
    if not environments.keys() >= set(fields["environment"]):
        raise ValueError(_UNLISTED)
    # These raise now what making the parts would raise later.
    decoded("total_reward", fields["total_reward"], environments)
    if not _PLAIN_SEEDS.fullmatch(orjson.dumps(fields["seed"])):
        decoded("seed", fields["seed"], environments)
    return PackedParts(ids, numbers, fields, environments)


def _check_fields(table: JsonObject) -> None:
    for name in Part._fields:
        _check_field(name, table[name], len(table["id"]))


def _check_field(name: str, values: Json, count: int) -> None:
    if type(values) is not list or len(values) != count or not all_of(values, _FIELD_TYPES[name]):
        raise ValueError(f"the episode field {name!r} has the wrong type or length")


def all_of(values: Iterable[Json], types: Iterable[type]) -> bool:
    """Whether each value has exactly one of these types."""
    return frozenset(types).issuperset(map(type, values))


def _is_constant(name: str, values: Json) -> bool:
    """Python takes 1, 1.0 and true for equal, and 0.0 and -0.0, so those need a closer look."""
    if type(values) is not list or not values:
        return False
    first = values[0]
    if (name == "metadata" and first) or (name == "total_reward" and not first):
        return False
    return bool(first == values[-1]) and values.count(first) == len(values)
