"""Columns: their types, their names, and when two sets of them agree."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from collector._types import Array
from collector.errors import SchemaError
from collector.schema.meaning import FLAGS as FLAGS
from collector.schema.meaning import HAS_OBSERVATION as HAS_OBSERVATION
from collector.schema.meaning import Meaning, Role, reserved_meaning, usual_meaning
from collector.schema.meaning import is_action as is_action

TEXT = np.dtype("U")
DTYPES: dict[str, np.dtype] = {
    name: np.dtype(name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64"),
    )
} | {"text": TEXT}

#: The instruction of each row.
TASK = "info/task"
MANIFEST_NAME = "collector_manifest"
#: Names that shards and batches use themselves, so that no stored column may have them.
NEVER_STORED = frozenset({"episode_id", "step", "mask", MANIFEST_NAME})
RESERVED = NEVER_STORED | {"action", "reward", "info", HAS_OBSERVATION, *FLAGS}

HEAVY_ROW_BYTES = 1024
MAX_ROW_BYTES = 2**29
MAX_AXES = 16
_PADDED_TEXT_BYTES = 2**24
#: In place of a meaning, gives a column the usual one for its name and type.
USUAL: Any = None


@dataclass(frozen=True, slots=True)
class Column:
    """The type of one column: `shape` is that of a row, and text has the dtype `U`.

    An optional column reads as zeros in the episodes that lack it. `meaning` says what the column
    is, and stays with it under another name.
    """

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    optional: bool = False
    meaning: Meaning = field(default=USUAL, repr=False)
    row_bytes: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "row_bytes", math.prod(self.shape) * self.dtype.itemsize)
        meaning = reserved_meaning(self.name) or self.meaning or self._usual_meaning()
        object.__setattr__(self, "meaning", meaning)

    def _usual_meaning(self) -> Meaning:
        return usual_meaning(self.name, self.dtype, self.shape, self.optional)

    @property
    def stated(self) -> bool:
        """Whether its meaning is another than its name and type suggest."""
        return self.meaning != self._usual_meaning()

    @property
    def role(self) -> Role:
        return self.meaning.role

    def renamed(self, name: str) -> "Column":
        """It keeps its meaning, unless the new name is one that the format reserves."""
        demoted = self.role == "observation" and name != self.name and name.startswith("info/")
        meaning = self.meaning._replace(role="other") if demoted else self.meaning
        return replace(self, name=name, meaning=meaning)

    @property
    def text(self) -> bool:
        return self.dtype.kind == "U"

    @property
    def heavy(self) -> bool:
        """Whether the column is read block by block, as images are."""
        return self.row_bytes >= HEAVY_ROW_BYTES

    @property
    def dtype_name(self) -> str:
        return "text" if self.text else self.dtype.name

    def __str__(self) -> str:
        return f"{self.dtype_name} {self.shape}"


TASK_COLUMN = Column(TASK, TEXT, (), optional=True)
FLAG_COLUMNS = tuple(Column(name, DTYPES["bool"], ()) for name in FLAGS)


def is_under(name: str, group: str) -> bool:
    """Whether `name` is `group` itself, or a column nested in it."""
    return name == group or name.startswith(group + "/")


def is_step(name: str) -> bool:
    """Whether this is the name of the reward or the action, for rows that have no schema yet."""
    return name == "reward" or is_action(name)


def is_observation(column: Column) -> bool:
    return column.role == "observation"


def with_flag(names: Sequence[str], columns: Mapping[str, Column]) -> list[str]:
    """The chosen `names`, and `has_observation` if it says which of their rows are made up."""
    needed = HAS_OBSERVATION in columns and any(columns[name].meaning.observed for name in names)
    return list(dict.fromkeys([*names, *[HAS_OBSERVATION] * needed]))


class Typed(Protocol):
    """An array, or a column of any kind."""

    @property
    def dtype(self) -> np.dtype: ...


def is_text(values: Typed) -> bool:
    """Whether a column, or an array that `as_array` or a reader gave, holds text."""
    return values.dtype.kind in "UO"


def blank(values: Typed) -> Any:
    """What stands for no value: empty text, or zero."""
    return "" if is_text(values) else 0


def always_optional(name: str) -> bool:
    return name.startswith("info/") or name == HAS_OBSERVATION


def filler(column: Column, rows: int) -> Array:
    """What an optional column reads as where it is absent: zeros, but `has_observation` is true."""
    make = np.ones if column.name == HAS_OBSERVATION else np.zeros
    return make((rows, *column.shape), column.dtype)


def empty_rows(column: Column, rows: int) -> Array:
    """An array to read into. Text is gathered as objects, since its width is not known yet."""
    return np.empty((rows, *column.shape), object if column.text else column.dtype)


def scatter_rows(array: Array, addresses: Array, values: Array) -> None:
    """Many short rows are copied in half the time when numpy sees each as a single item."""
    plain = values.dtype == array.dtype != object and values.flags.c_contiguous
    if len(values) > 256 and values.ndim > 1 and values.size and plain:
        item = np.dtype((np.void, values[0].nbytes))
        array, values = (rows.reshape(-1).view(item) for rows in (array, values))
    array[addresses] = values


def finished_rows(column: Column, values: Array) -> Array:
    """What the caller gets of a filled `empty_rows`."""
    return text_array(values) if column.text else values


def text_array(strings: Array) -> Array:
    """Return objects as a `U` array, unless padding all to the longest would waste much memory."""
    lengths = list(map(len, strings.flat))
    wasteful = is_wasteful(4 * max(lengths, default=0) * len(lengths), 4 * sum(lengths))
    return strings if wasteful else strings.astype(str)


def is_wasteful(padded: int, needed: int) -> bool:
    return padded > max(_PADDED_TEXT_BYTES, 8 * needed)


def concatenate_rows(pieces: Sequence[Array]) -> Array:
    """`np.concatenate`, but text becomes objects where padding it would waste much memory."""
    if len(pieces) == 1:
        return pieces[0]
    if not is_text(pieces[0]):
        return np.concatenate(pieces)
    padded = max(piece.itemsize for piece in pieces) * sum(piece.size for piece in pieces)
    if padded <= _PADDED_TEXT_BYTES and all(piece.dtype.kind == "U" for piece in pieces):
        return np.concatenate(pieces)
    return text_array(np.concatenate(pieces, dtype=object))


def size_of(values: Array) -> int:
    """The bytes that an array takes, with its strings if it holds them as objects."""
    return values.nbytes + (sum(map(len, values.flat)) if values.dtype.kind == "O" else 0)


def wider_dtype(one: np.dtype, other: np.dtype) -> np.dtype | None:
    """The dtype in which numbers of both are read, if there is one."""
    return None if "U" in (one.kind, other.kind) else DTYPES[np.promote_types(one, other).name]


def storable_dtype(name: str, dtype: Any) -> np.dtype:
    """Return `dtype` in native byte order, or raise if column `name` cannot be stored in it."""
    try:
        found = TEXT if isinstance(dtype, str) and dtype == "text" else np.dtype(dtype)
    except TypeError:
        found = None
    if found is not None and found.kind in "UT":
        return TEXT
    if found is None or found.name not in DTYPES:
        raise SchemaError(
            f"Column {name!r} has dtype {dtype}, but only bool, integers, float16 to float64 and "
            f"text can be stored. Convert it to one of these, or leave it out."
        )
    return DTYPES[found.name]


def column_of(name: str, array: Array, optional: bool = False, meaning: Meaning = USUAL) -> Column:
    """Describe an array whose first axis is time."""
    dtype = TEXT if array.dtype == object else storable_dtype(name, array.dtype)
    return Column(name, dtype, array.shape[1:], optional or always_optional(name), meaning)


def check_columns(columns: Collection[Column]) -> None:
    """Raise unless every format can store these columns side by side."""
    taken = {column.name for column in columns}
    if len(taken) != len(columns):
        twice = next(n for n in taken if sum(c.name == n for c in columns) > 1)
        raise SchemaError(f"Two columns are named {twice!r}. Rename one of them.")
    for column in columns:
        _check_name(column.name, taken)
        if len(column.shape) > MAX_AXES or column.row_bytes > MAX_ROW_BYTES:
            raise SchemaError(
                f"Column {column.name!r} is {column}, but a row may have at most {MAX_AXES} axes "
                f"and {MAX_ROW_BYTES >> 20} MiB. Split it into several columns."
            )
        if column.name == "reward" and column.text:
            raise SchemaError("Column 'reward' holds text. Give rewards as numbers.")
        if column.name == HAS_OBSERVATION and (column.dtype != bool or column.shape):
            raise SchemaError(f"Column {HAS_OBSERVATION!r} must be bool (), not {column}.")


def _check_name(name: str, taken: Collection[str]) -> None:
    steps = name.split("/")
    if not name.isprintable() or "\\" in name or len(name) > 255 or {"", ".", ".."} & set(steps):
        raise SchemaError(
            f"{name!r} cannot name a column: use up to 255 printable characters, no backslash, "
            f"and '/' only between nested names."
        )
    top, folded = steps[0], steps[0].lower()
    if folded in RESERVED:
        nested = len(steps) > 1
        misplaced = nested != (top == "info") and top != "action"
        if top != folded or top in NEVER_STORED or misplaced:
            raise SchemaError(
                f"The column name {name!r} is reserved, whatever its case. Rename it."
            )
    for depth in range(1, len(steps)):
        if (parent := "/".join(steps[:depth])) in taken:
            raise SchemaError(
                f"Column {name!r} is nested in column {parent!r}. Rename one of them."
            )


def merge_columns(
    sets: Iterable[tuple[str, Iterable[Column]]],
    only: Collection[str] | None = None,
    advice: str | None = None,
) -> dict[str, Column]:
    """Return the columns of a dataset, given `(where, columns)` for each of its members.

    A column is optional if any member says so. Numbers that are optional in all members take the
    widest of their dtypes. A stated meaning holds over a usual one, and a row that is made up in
    one member counts as such in all. `only` leaves all other names out of account.
    """
    merged: dict[str, Column] = {}
    origin: dict[str, str] = {}
    required: set[str] = set()
    stated: dict[str, Meaning] = {}
    members: list[tuple[str, dict[str, Column]]] = []
    for where, columns in sets:
        by_name = {c.name: c for c in columns if only is None or c.name in only}
        members.append((where, by_name))
        for name, column in by_name.items():
            known = merged.setdefault(name, column)
            origin.setdefault(name, where)
            if column.stated:
                stated[name] = _joined(where, column, stated.get(name, column.meaning), advice)
            if known.dtype != column.dtype and name not in required and column.optional:
                dtype = wider_dtype(known.dtype, column.dtype)
                if dtype is not None and known.shape == column.shape:
                    merged[name] = replace(known, dtype=dtype)
                    continue
            if not column.optional:
                required.add(name)
            if (known.dtype, known.shape) != (column.dtype, column.shape):
                raise SchemaError(
                    f"{where}: column {name!r} is {column}, but {origin[name]} holds {known}. "
                    f"{advice or _advice(known, column)}"
                )
            if column.optional and not known.optional:
                merged[name] = replace(known, optional=True)
    for where, by_name in members:
        for name, column in merged.items():
            if name not in by_name and not column.optional:
                raise SchemaError(
                    f"{where} has no column {name!r}, which {origin[name]} holds. "
                    f"{advice or _advice(column, None)}"
                )
    return {name: replace(c, meaning=stated.get(name, USUAL)) for name, c in merged.items()}


def _joined(where: str, column: Column, earlier: Meaning, advice: str | None) -> Meaning:
    if column.role != earlier.role:
        raise SchemaError(
            f"{where}: column {column.name!r} has the role {column.role!r}, but {earlier.role!r} "
            f"elsewhere. {advice or f'Give Dataset roles={{{column.name!r}: ...}} to choose one.'}"
        )
    return Meaning(earlier.role, *map(max, earlier[1:], column.meaning[1:]))


def _advice(one: Column, other: Column | None) -> str:
    """Name the argument of `Dataset` that would make two columns agree, if there is one."""
    way = ""
    if other is None:
        way = (
            f"Give Dataset rename={{OLD: {one.name!r}}} if it has another name there. A loader "
            f'over a list of datasets fills it with missing="zeros". Or else '
        )
    elif one.shape == other.shape and not (one.text or other.text):
        way = f"Give Dataset dtypes={{{one.name!r}: {one.dtype_name!r}}}; or "
    elif one.dtype == other.dtype and not one.text:
        if len(one.shape) == len(other.shape) in (2, 3) and one.shape[2:] == other.shape[2:]:
            way = f"Give Dataset resize={{{one.name!r}: {one.shape[:2]}}}; or "
        elif one.shape[:-1] == other.shape[:-1]:
            width = max(one.shape[-1:] + other.shape[-1:])
            way = f"Give Dataset widen={{{one.name!r}: {width}}}; or "
    rest = "keep them in separate folders, or open only the columns that agree (columns=)."
    return way + rest if way else rest.capitalize()


def row_ranges(
    start: int, stop: int, columns: Iterable[Column], max_bytes: int
) -> Iterator[tuple[int, int]]:
    """Cut rows into consecutive ranges that decode to at most `max_bytes`, or one row."""
    step = max(1, max_bytes // max(1, sum(column.row_bytes for column in columns)))
    return ((low, min(stop, low + step)) for low in range(start, stop, step))


#: The field with a table of tasks: its `texts`, and the `columns` that hold numbers of them.
TASKS = "task_table"
