"""What every importer yields: a source of canonical episodes, and what it could not carry."""

import fnmatch
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import orjson

from collector._types import Array, Integers, JsonObject
from collector.errors import SchemaError
from collector.formats.containers.arrays import left_out
from collector.formats.containers.lazy import (
    Columns,
    Lazy,
    length,
    row_bytes,
    whole,
)
from collector.formats.containers.path import SourcePath
from collector.formats.containers.video import Video
from collector.formats.frames.codec import Codec
from collector.schema.columns import (
    HAS_OBSERVATION,
    Column,
    always_optional,
    is_action,
    is_under,
    storable_dtype,
)
from collector.schema.content_ids import content_id
from collector.schema.environment import Environment, describe_environment, environment_from_json
from collector.schema.meaning import Meaning
from collector.schema.records import SECOND, UNKNOWN, Ending, Part, to_microseconds
from collector.sources import digests

CHUNK_BYTES = 16 << 20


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
    encoding: str | None = None
    #: These five say how the sensors of a bag become rows.
    fps: float | None = None
    rules: Mapping[str, str] | None = None
    max_age: float | Mapping[str, float] | None = None
    max_lengths: Mapping[str, int] | None = None
    clock: str | None = None

    @property
    def maps_action(self) -> bool:
        return any(map(is_action, self.mapping or ()))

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
    is None where the source has no dates. `former_id` left the columns in `unhashed` out.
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
        if "reward" not in self.columns:
            self.columns["reward"] = np.zeros(max(map(length, self.columns.values())), np.float32)
        #: Whether its encoded frames are stored as they are, unless `codecs=` says otherwise.
        self.keeps_packets = self.stored is not None
        #: Of the columns whose name does not say what they are. `align` marks those that it moves.
        self.meanings: dict[str, Meaning] = {
            name: column.meaning
            for name, column in self.columns.items()
            if isinstance(column, Lazy) and column.meaning
        }
        #: Gives the id and the group, for a source that knows them without reading every row.
        self.identity: Callable[[], tuple[str, str]] | None = None
        #: Gives `former_id`, for a stored episode that had another one.
        self.former: Callable[[], str] | None = None
        #: Says how the release of `former_id` read it, if that gave other rows. An import then
        #: cannot tell whether a copy from that release has the episode.
        self.read_anew = ""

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
        """Follows the content. A conversion sets it, since it also tells equal episodes apart."""
        if self.stored is not None:
            return self.stored.id
        return self.identity()[0] if self.identity else content_id(self.digest()[0], 0)

    def identify(self, equals: Counter[str], wanted: Callable[[str], bool]) -> None:
        """Set its id and group. `equals` counts the digests of the episodes before it."""
        if self.identity is not None:
            self.id, group = self.identity()
        else:
            digest, group = self.digest(wanted)
            self.id = content_id(digest, equals[digest])
            equals[digest] += 1
        self.group = self.group or group

    def creation_time(self, first: int) -> int:
        """In microseconds. Without a date, it is `first` plus its position in seconds from 1970."""
        if self.created is None:
            return (first + self.position) * SECOND
        return max(0, to_microseconds(self.created))

    def digest(self, wanted: Callable[[str], bool] = bool) -> tuple[str, str]:
        """A hash of all values, the ending and the seed; and the group. Reads every row once.

        The `wanted` columns are kept, so that reading them again does not go back in the source.
        """
        actions, states = self._columns_of_group()
        found = digests.column_digests(self.columns, wanted)
        group = digests.group_of((found[n] for n in actions), (found[n] for n in states))
        return digests.episode_digest(found, (self.ending, self.seed)), group

    def find_group(self) -> str:
        """The group that `identify` would set. Reads no picture, if there is anything else."""
        if self.group or self.identity is not None:
            return self.group or self.identity()[1]  # type: ignore[misc]
        actions, states = self._columns_of_group()
        columns = {name: self.columns[name] for name in (*actions, *states)}
        found = digests.column_digests(columns, lambda name: False)
        return digests.group_of((found[n] for n in actions), (found[n] for n in states))

    def _columns_of_group(self) -> tuple[list[str], list[str]]:
        """The actions, and the observations that are no pictures; or, lacking both, those."""
        names = sorted(self.columns)
        pictures = {name for name in names if digests.is_picture(self.columns[name])}
        others = {"reward", HAS_OBSERVATION, *pictures, *self.optional}
        states = [n for n in names if not (n in others or is_action(n) or n.startswith("info/"))]
        actions = list(filter(is_action, names))
        return actions, states if actions or states else sorted(pictures)

    @cached_property
    def former_id(self) -> str:
        """Its id from before ids followed the content."""
        if self.stored is not None:
            return self.former() if self.former else self.stored.id
        return digests.former_id(self.columns, self.position, self.unhashed)

    def chunks(self, columns: Columns | None = None) -> Iterator[dict[str, Array]]:
        """Yield consecutive rows of the episode's columns, or of those given, in bounded chunks."""
        columns = self.columns if columns is None else columns
        rows = self.steps + 1
        step = max(2, CHUNK_BYTES // sum(map(row_bytes, columns.values())))
        for start in range(0, rows, step):
            yield {name: rows_[start : min(start + step, rows)] for name, rows_ in columns.items()}


Episodes = Generator[Episode, None, None]
#: Gives the episode at a position.
EpisodeAt = Callable[[int], Episode]


class Source(ABC):
    """A dataset to convert. Building one scans it, and raises if it cannot be read one way only.

    A source with a `count` holds no open file, pickles, and serves any range of its episodes to
    any thread or process. One without is read once, from start to end, where it was opened.
    """

    #: The options that it applies itself. "mapping PART" stands for one part of the mapping.
    uses: tuple[str, ...] = ()
    #: Whether any episode may have `has_observation`, though the first has none.
    may_lack_observations = False
    #: Whether a late episode is reached without decoding those before it. `Dataset` opens a source
    #: in place if this is true and it has a `count`.
    random_access = True
    #: The codec of each column whose rows are frames of the files that `video` gives.
    video_codecs: Mapping[str, str] = {}

    def __init__(self, name: object, format: str, shift: str) -> None:
        self.name, self.format, self.shift = str(name), format, shift
        self.count: int | None = None
        self.notes: list[str] = []
        #: Columns that were not even opened, because the options do not want them.
        self.unselected: list[str] = []
        #: For a source that is one file, the others in its folder that were read for it.
        self.beside: tuple[SourcePath, ...] = ()
        self.observation_space: Any = None
        self.action_space: Any = None
        self.env_spec: JsonObject | None = None
        #: What the source says of itself: `license`, `citation`, `fps`, `names` and so on.
        self.card: JsonObject = {}

    @abstractmethod
    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        """Yield the episodes from position `start` up to `stop`, in the source's order."""

    def opened(self) -> AbstractContextManager[EpisodeAt | None]:
        """Open the source once, and give a function that makes any of its episodes.

        Any thread may call it and read what it returns, until the context ends. With None, a
        `Dataset` calls `episodes` anew for each read.
        """
        return nullcontext()

    def video(self, position: int, name: str) -> tuple[Video, Sequence[int] | Integers]:
        """For a column of `video_codecs`: an episode's video, and the frame of each row."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Release what a source without a `count` holds."""

    def _positions(self, start: int, stop: int | None) -> range:
        return range(self.count or 0)[start:stop]


class OneFileSource(Source):
    """A source whose episodes are all read through one open file or store."""

    @abstractmethod
    def opened(self) -> AbstractContextManager[EpisodeAt]: ...

    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        with self.opened() as episode_at:
            yield from map(episode_at, self._positions(start, stop))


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


def describe(episode: Episode) -> tuple[Column, ...]:
    """The types of an episode's columns, read from no row."""
    return _columns(
        tuple(
            (name, rows.dtype, rows.shape[1:], name in episode.optional, episode.meanings.get(name))
            for name, rows in episode.columns.items()
        )
    )


@lru_cache(maxsize=64)
def _columns(
    types: tuple[tuple[str, np.dtype, tuple[int, ...], bool, Any], ...],
) -> tuple[Column, ...]:
    return tuple(
        Column(name, storable_dtype(name, dtype), shape, optional or always_optional(name), meaning)
        for name, dtype, shape, optional, meaning in types
    )


def environment_of(source: Source) -> Environment | None:
    """What an imported source says of its environment, in the form that a recorder gives it."""
    try:
        spaces = describe_environment(source.observation_space, source.action_space)
    except SchemaError:  # such as a key with a reserved name, whose column was renamed
        spaces = describe_environment(None, source.action_space)
    described = orjson.loads(spaces.json) if spaces else {}
    if spec := source.env_spec:
        described["spec"] = {
            **{key: spec.get(key) for key in ("id", "entry_point", "max_episode_steps", "kwargs")},
            "omitted": [],
            "wrappers": [
                {key: wrapper.get(key) for key in ("name", "entry_point", "kwargs")}
                | {"omitted": []}
                for wrapper in spec.get("additional_wrappers") or ()
            ],
        }
    return environment_from_json(described) if described else None
