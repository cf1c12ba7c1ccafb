"""What every importer yields: a source of canonical episodes, and what it could not carry."""

import fnmatch
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
from isal.isal_zlib import crc32

from collector._types import Array, JsonObject
from collector.formats.containers.arrays import left_out
from collector.formats.containers.lazy import (
    Columns,
    Lazy,
    join,
    length,
    packets_of,
    row_bytes,
    view,
    whole,
    with_packets,
)
from collector.formats.frames.codec import Codec
from collector.schema.columns import HAS_OBSERVATION, is_action, is_text, is_under
from collector.schema.meaning import Meaning
from collector.schema.records import UNKNOWN, Ending, Part

CHUNK_BYTES = 16 << 20
_HASHED_BYTES = 8 << 20  # part of every imported id: changing it changes them


@dataclass(frozen=True)
class Options:
    """What the user says about a source where its files do not. See `convert`."""

    alignment: str | None = None
    mapping: Mapping[str, str | Sequence[str]] | None = None
    terminals: str | None = None
    boundaries: str | None = None
    decimal: str | None = None
    videos: bool = True
    columns: tuple[str, ...] | None = None
    split: str | None = None
    #: Whether to take what is there of a source that was downloaded only in part.
    partial: bool = False
    #: The argument `codecs=`, with `"*"` for a plain "keep".
    codecs: Mapping[str, str | Codec] = field(default_factory=dict)

    def wants(self, name: str) -> bool:
        """Whether a column is selected. No episode can do without those that always are."""
        if self.columns is None or name in ("reward", HAS_OBSERVATION) or is_action(name):
            return True
        return any(matches(name, pattern) for pattern in self.columns)


def matches(name: str, pattern: str) -> bool:
    """Whether `pattern` is the column's name, a group that it is nested in, or a glob for it."""
    return is_under(name, pattern) or fnmatch.fnmatchcase(name, pattern)


@dataclass
class Episode:
    """An episode in canonical rows, without the flags. It is readable until the next is taken.

    `position` counts episodes in the source, and `label` finds it there in a message. `created`
    is None where the source has no dates. Columns in `unhashed` are too costly for the id.
    `stored` is the record of an episode that is already in one of our formats, and `encoded`
    has the codec of each column that it holds as encoded frames.
    """

    columns: Columns
    position: int
    label: str
    ending: Ending = UNKNOWN
    notes: list[str] = field(default_factory=list)
    metadata: JsonObject = field(default_factory=dict)
    seed: int | None = None
    group: str | None = None
    created: datetime | None = None
    optional: frozenset[str] = frozenset()
    unhashed: frozenset[str] = frozenset()
    stored: Part | None = None
    encoded: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        #: Of the columns whose name does not say what they are. `align` marks those that it moves.
        self.meanings: dict[str, Meaning] = {
            name: column.meaning
            for name, column in self.columns.items()
            if isinstance(column, Lazy) and column.meaning
        }

    @property
    def steps(self) -> int:
        return length(self.columns["reward"]) - 1

    @cached_property
    def total_reward(self) -> float:
        if self.stored is not None:
            return self.stored.total_reward
        self.columns["reward"] = rewards = whole(self.columns["reward"])
        return float(rewards.sum(dtype=np.float64))

    @cached_property
    def id(self) -> str:
        """A hash of the position, the shapes and the first 8 MiB of rows; never of a path."""
        if self.stored is not None:
            return self.stored.id
        names = sorted(self.columns.keys() - self.unhashed)
        rows = self.steps + 1
        head = min(rows, 1 + _HASHED_BYTES // sum(row_bytes(self.columns[n]) for n in names))
        digest = hashlib.blake2b(str(self.position).encode(), digest_size=16)
        for name in names:
            column = self.columns[name]
            values = column[0:head]
            # Keep what was read: some sources cannot go back cheaply.
            kept = Lazy(values.shape, column.dtype, partial(_rows_of, values))
            joined = kept if head == rows else join(kept, view(column, head, rows))
            self.columns[name] = with_packets(joined, packets_of(column))
            digest.update(repr((name, column.shape)).encode())
            if is_text(values):
                digest.update(repr(values.tolist()).encode())
            else:
                data = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
                digest.update(data if len(data) < 1 << 16 else crc32(data).to_bytes(4, "big"))
        return digest.hexdigest()

    def chunks(self, columns: Columns | None = None) -> Iterator[dict[str, Array]]:
        """Yield consecutive rows of the episode's columns, or of those given, in bounded chunks."""
        columns = self.columns if columns is None else columns
        rows = self.steps + 1
        step = max(2, CHUNK_BYTES // sum(map(row_bytes, columns.values())))
        for start in range(0, rows, step):
            yield {name: rows_[start : min(start + step, rows)] for name, rows_ in columns.items()}


def _rows_of(values: Array, start: int, stop: int) -> Array:
    return values[start:stop]


Episodes = Generator[Episode, None, None]


class Source(ABC):
    """A dataset to convert. Building one scans it, and raises if it cannot be read one way only.

    A source with a `count` holds no open file, pickles, and serves any range of its episodes to
    any thread or process. One without is read once, from start to end, where it was opened.
    """

    uses: ClassVar[tuple[str, ...]] = ()  # the options that mean something for this format

    def __init__(self, name: object, format: str, shift: str) -> None:
        self.name, self.format, self.shift = str(name), format, shift
        self.count: int | None = None
        self.notes: list[str] = []
        #: Columns that were not even opened, because the options do not want them.
        self.unselected: list[str] = []
        self.observation_space: Any = None
        self.action_space: Any = None
        self.env_spec: JsonObject | None = None
        #: What the source says of itself: `license`, `citation`, `fps`, `names` and so on.
        self.card: JsonObject = {}

    @abstractmethod
    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        """Yield the episodes from position `start` up to `stop`, in the source's order."""

    def close(self) -> None:  # noqa: B027
        """Release what a source without a `count` holds."""

    def _positions(self, start: int, stop: int | None) -> range:
        return range(self.count or 0)[start:stop]


def plain(value: Any) -> Any:
    """An attribute as strict JSON. Raises TypeError for what has no such form."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(type(value).__name__)


def metadata_of(attributes: Mapping[str, Any], notes: list[str]) -> JsonObject:
    """The attributes that suit an episode's record. The others are named in `notes`."""
    kept, dropped = {}, []
    for name, value in attributes.items():
        try:
            value = plain(value)
        except TypeError:
            dropped.append(name)
            continue
        if len(repr(value)) > 8192:
            dropped.append(name)
        else:
            kept[name] = value
    notes += left_out(dropped, "attributes over 8 KB or not JSON")
    return kept


def without_steps() -> Columns:
    """The one row of an episode that has no step, which a conversion counts and leaves out."""
    return {"reward": np.zeros(1, np.float32)}
