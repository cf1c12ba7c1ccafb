"""The parts that a shard holds, stored so that opening a million of them is quick and small."""

import binascii
import functools
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
import orjson
import xxhash

from collector._types import Array, Arrays, Json, JsonObject
from collector.schema.environment import Environment
from collector.schema.read_only import read_only
from collector.schema.records import EpisodeRecord, Part, to_datetime

#: The fields that an index needs of every part.
NUMBERS = np.dtype([("created", "<i8"), ("start", "<i8"), ("rows", "<i8"), ("last", "?")])
_NUMBERS = struct.Struct("<qqq?")
_HEXADECIMAL = b"0123456789abcdef"
#: `Part._make`, without a Python call for each of what may be millions.
as_part: Any = functools.partial(tuple.__new__, Part)

_OF_WHOLE_EPISODES = {"start": 0, "last": True, "revision": 0}

Environments = Mapping[int | None, Environment | None]


def encoded(texts: Iterable[str]) -> list[bytes]:
    """Anything that is given as an id, also what no episode can have."""
    return [str(text).encode("utf-8", "surrogatepass") for text in texts]


def keys_of(handles: Sequence[bytes]) -> bytes:
    """An int64 array of each handle's key, as bytes. It is the same in every process."""
    return b"".join(map(xxhash.xxh3_64_digest, handles))


class Parts(Sequence[Part]):
    """`rows` is their sum. Subclasses make the `Part` objects only when one is asked for."""

    __slots__ = ("_count", "_list", "rows")
    #: Whether ids are computed from the rows.
    lazy = False

    def __init__(self, parts: Sequence[Part], rows: int | None = None) -> None:
        self._list: Sequence[Part] | None = parts
        self._count = len(parts)
        self.rows = sum([part.rows for part in parts]) if rows is None else rows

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
        return b"".join(
            [_NUMBERS.pack(p.created, p.start, p.rows, p.last) for p in self._list or ()]
        )

    def keys(self) -> bytes:
        """`keys_of` the `keyed_handles`."""
        return keys_of([part.id.encode() for part in self._list or ()])

    def keyed_handles(self) -> Sequence[str]:
        """The handles by which an index knows these parts. No row is read for them."""
        return [part.id for part in self._list or ()]

    def keyed_handle(self, number: int) -> str:
        return self[number].id

    def handle_array(self) -> Array:
        """The `keyed_handles` as an array of bytes."""
        return np.array(encoded(self.keyed_handles()), bytes)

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
        return keys_of(encoded(self._handles))

    def keyed_handles(self) -> Sequence[str]:
        return self._handles

    def keyed_handle(self, number: int) -> str:
        return self._handles[number]

    def handles(self) -> Sequence[str]:
        return self._handles

    def record(self, number: int) -> EpisodeRecord:
        record = object.__new__(_LazyRecord)
        object.__setattr__(record, "_place", (self, number))
        return record

    def _made(self) -> Sequence[Part]:
        self._list = list(map(as_part, zip(*map(self.field, Part._fields), strict=True)))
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


def decoded(name: str, values: list[Json], environments: Environments) -> list[Any]:
    """One field of some parts, from its form in a manifest."""
    if name == "environment":
        return [environments[value] for value in values]
    if name == "seed":
        return [None if seed is None else int(seed) for seed in values]
    return list(map(float, values)) if name == "total_reward" else values


def _narrowed(values: Array) -> tuple[int, Array | None]:
    """The least value, and what each has above it in the smallest dtype; None if all are equal."""
    if len(values) == 1:
        return values.item(), None
    least = int(values.min())
    return least, (values - least).astype(np.min_scalar_type(int(values.max()) - least))


class PackedParts(Parts):
    """Takes about 30 bytes a part, where objects take 600."""

    __slots__ = ("_environments", "_id_list", "_ids", "_numbers", "_others")

    def __init__(
        self, ids: Array, numbers: Arrays, others: JsonObject, environments: Environments
    ) -> None:
        """`ids` holds bytes, `numbers` the fields of `NUMBERS`, and `others` the rest as JSON.

        A field that is the same in all parts may have just that one value.
        """
        self._list, self._count, self._environments = None, len(ids), environments
        self._id_list: list[str] | None = None
        #: Ids of 32 hexadecimal digits, as the library makes them, are kept as 16 bytes each.
        self._ids: bytes | Array = ids
        if ids.itemsize == 32 and not (digits := ids.tobytes()).translate(None, _HEXADECIMAL):
            self._ids = binascii.unhexlify(digits)
        self._numbers = {name: _narrowed(values) for name, values in numbers.items()}
        self.rows = int(numbers["rows"].sum()) * (self._count // len(numbers["rows"]))
        # orjson's result keeps spare capacity until it is copied.
        self._others = {name: bytearray(orjson.dumps(values)) for name, values in others.items()}

    def field(self, name: str) -> Sequence[Any]:
        if name == "id":
            self._id_list = self._id_list or self.keyed_handles()
            return self._id_list
        if name in self._numbers:
            return list(np.frombuffer(self.numbers(), NUMBERS)[name].tolist())
        values = decoded(name, orjson.loads(self._others[name]), self._environments)
        return values * (self._count // len(values))

    def numbers(self) -> bytes:
        numbers = np.empty(self._count, NUMBERS)
        for name, (least, excess) in self._numbers.items():
            numbers[name] = least if excess is None else excess.astype(np.int64) + least
        return numbers.tobytes()

    def keys(self) -> bytes:
        return keys_of(self.handle_array().tolist())

    def keyed_handles(self) -> list[str]:
        if isinstance(self._ids, bytes):
            return self._id_list or self._ids.hex(" ", 16).split()
        return self._id_list or list(map(bytes.decode, self._ids.tolist()))

    def keyed_handle(self, number: int) -> str:
        if isinstance(self._ids, bytes):
            return self._ids[16 * number : 16 * number + 16].hex()
        return str(self._ids.item(number), "ascii")

    def handle_array(self) -> Array:
        if isinstance(self._ids, bytes):
            return np.frombuffer(binascii.hexlify(self._ids), "S32")
        return self._ids

    def _made(self) -> Sequence[Part]:
        self._list = list(map(as_part, zip(*map(self.field, Part._fields), strict=True)))
        return self._list
