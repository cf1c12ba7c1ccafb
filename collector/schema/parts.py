"""The parts that a shard holds, stored so that opening a million of them is quick and small."""

import functools
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
import orjson

from collector._types import Json, JsonObject
from collector.schema.environment import Environment
from collector.schema.read_only import read_only
from collector.schema.records import EpisodeRecord, Part, to_datetime

#: The fields that an index needs of every part.
NUMBERS = np.dtype([("created", "<i8"), ("start", "<i8"), ("rows", "<i8"), ("last", "?")])
_NUMBERS = struct.Struct("<qqq?")
_OTHER_FIELDS = tuple(name for name in Part._fields[1:] if name not in (NUMBERS.names or ()))
#: `Part._make`, without a Python call for each of what may be millions.
_as_part: Any = functools.partial(tuple.__new__, Part)

_OF_WHOLE_EPISODES = {"start": 0, "last": True, "revision": 0}

Environments = Mapping[int | None, Environment | None]


class Parts(Sequence[Part]):
    """`rows` is their sum. Subclasses make the `Part` objects only when one is asked for."""

    __slots__ = ("_count", "_list", "rows")
    #: Whether ids are computed from the rows.
    lazy = False

    def __init__(self, parts: Sequence[Part]) -> None:
        self._list: Sequence[Part] | None = parts
        self._count, self.rows = len(parts), sum([part.rows for part in parts])

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> Part: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Part]: ...
    def __getitem__(self, index: int | slice) -> Part | Sequence[Part]:
        return (self._list or self._made())[index]

    def __iter__(self) -> Iterator[Part]:
        return iter(self._list or self._made())

    def field(self, name: str) -> Sequence[Any]:
        """One field of every part."""
        return [getattr(part, name) for part in self]

    def record(self, number: int) -> EpisodeRecord:
        return self[number].record()

    def numbers(self) -> bytes:
        """An array of the dtype `NUMBERS`, as bytes."""
        return b"".join([_NUMBERS.pack(p.created, p.start, p.rows, p.last) for p in self])

    def keys(self) -> bytes:
        """An int64 array of each handle's `hash`, as bytes."""
        return struct.pack(f"{self._count}q", *map(hash, self.handles()))

    def handles(self) -> Sequence[str]:
        """A text that stands for each episode in any process: its id, unless that is costly."""
        return self.field("id")

    def _made(self) -> Sequence[Part]:
        return ()


class LazyParts(Parts):
    """Whole episodes, for whose other fields `compute(name)` may have to read rows.

    They have one more field, `former_id`: the episode's id from before ids followed the content.
    """

    __slots__ = ("_compute", "_fields", "_handles")
    lazy = True

    def __init__(
        self,
        handles: Sequence[str],
        created: Sequence[int],
        rows: Sequence[int],
        compute: Callable[[str], Sequence[Any]],
    ) -> None:
        self._list, self._count, self.rows = None, len(rows), sum(rows)
        self._handles, self._compute = handles, compute
        self._fields: dict[str, Sequence[Any]] = {"created": created, "rows": rows}

    def field(self, name: str) -> Sequence[Any]:
        if name in _OF_WHOLE_EPISODES:
            return [_OF_WHOLE_EPISODES[name]] * self._count
        if name not in self._fields:
            self._fields[name] = self._compute(name)
        return self._fields[name]

    def numbers(self) -> bytes:
        return b"".join(map(_NUMBERS.pack, *map(self.field, NUMBERS.names or ())))

    def keys(self) -> bytes:
        return struct.pack(f"{self._count}q", *map(hash, self._handles))

    def handles(self) -> Sequence[str]:
        return self._handles

    def record(self, number: int) -> EpisodeRecord:
        record = object.__new__(_LazyRecord)
        object.__setattr__(record, "_place", (self, number))
        return record

    def _made(self) -> Sequence[Part]:
        self._list = list(map(_as_part, zip(*map(self.field, Part._fields), strict=True)))
        return self._list


class _LazyRecord(EpisodeRecord):
    """Works a field out when it is first used, so that a filter by length reads no file."""

    __slots__ = ("_place",)

    def __getattr__(self, name: str) -> Any:
        if name not in EpisodeRecord.__slots__:
            raise AttributeError(name)
        parts, number = self._place
        value = parts.field("rows" if name == "steps" else name)[number]
        convert: Any = {"steps": lambda n: n - 1, "created": to_datetime, "metadata": read_only}
        object.__setattr__(self, name, convert[name](value) if name in convert else value)
        return getattr(self, name)

    def __reduce__(self) -> tuple[type[EpisodeRecord], tuple[Any, ...]]:
        return EpisodeRecord, tuple(getattr(self, name) for name in EpisodeRecord.__slots__)

    def _whole(self) -> EpisodeRecord:
        return EpisodeRecord(*self.__reduce__()[1])

    def __eq__(self, other: object) -> bool:
        return self._whole() == (other._whole() if isinstance(other, _LazyRecord) else other)

    __hash__ = EpisodeRecord.__hash__

    def __repr__(self) -> str:
        return repr(self._whole())


def parts_from_table(table: JsonObject, environments: Environments) -> list[Part]:
    """Make the parts that the checked `episodes` of a manifest describe."""
    fields = [_decoded(name, table[name], environments) for name in Part._fields]
    return list(map(_as_part, zip(*fields, strict=True)))


def check_table(table: JsonObject, environments: Environments) -> None:
    """Raise what making the parts would raise, without making them."""
    if not environments.keys() >= set(table["environment"]):
        raise ValueError("an episode names an environment that is not listed")
    sum(map(float, table["total_reward"]))
    sum(map(int, [seed for seed in table["seed"] if seed is not None]))


def _decoded(name: str, values: list[Json], environments: Environments) -> list[Any]:
    if name == "environment":
        return [environments[value] for value in values]
    if name == "seed":
        return [None if seed is None else int(seed) for seed in values]
    return list(map(float, values)) if name == "total_reward" else values


class PackedParts(Parts):
    """Takes about 100 bytes a part, where objects take 600."""

    __slots__ = ("_environments", "_ids", "_numbers", "_others")

    def __init__(self, table: JsonObject, environments: Environments) -> None:
        """In `table`, a field that is the same in all parts may have just that one value."""
        self._list, self._count, self._environments = None, len(table["id"]), environments
        self._ids: str | list[str] = " ".join(table["id"])
        numbers = np.empty(self._count, NUMBERS)
        for name in NUMBERS.names or ():
            numbers[name] = np.fromiter(table[name], NUMBERS[name], len(table[name]))
        self._numbers, self.rows = numbers.tobytes(), int(numbers["rows"].sum())
        # orjson's result keeps spare capacity until it is copied.
        self._others = {name: bytearray(orjson.dumps(table[name])) for name in _OTHER_FIELDS}

    def field(self, name: str) -> Sequence[Any]:
        if name == "id":
            if isinstance(self._ids, str):
                self._ids = self._ids.split(" ")
            return self._ids
        if name not in self._others:
            return list(np.frombuffer(self._numbers, NUMBERS)[name].tolist())
        values = _decoded(name, orjson.loads(self._others[name]), self._environments)
        return values * (self._count // len(values))

    def numbers(self) -> bytes:
        return self._numbers

    def keys(self) -> bytes:
        ids = self._ids.split(" ") if isinstance(self._ids, str) else self._ids
        return np.fromiter(map(hash, ids), np.int64, self._count).tobytes()

    def _made(self) -> Sequence[Part]:
        self._list = list(map(_as_part, zip(*map(self.field, Part._fields), strict=True)))
        return self._list
