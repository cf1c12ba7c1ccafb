"""Episode records, and the parts in which episodes are stored."""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

import numpy as np

from collector._types import Array, Arrays, JsonObject
from collector.schema.environment import Environment
from collector.schema.read_only import EMPTY, read_only

EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
MICROSECOND = timedelta(microseconds=1)
#: The last moment that a JSON number holds exactly, in the year 2255.
MAX_CREATED = 2**53 - 1
#: A `created` before this one, in 2001, is no date: a conversion counted it out.
UNDATED = 10**15
MAX_ROWS = 2**40
MAX_ID_LENGTH = 64
ID_PATTERN = re.compile(rf"[A-Za-z0-9_-]{{1,{MAX_ID_LENGTH}}}")

#: `(terminated, truncated)`; None where the source does not say.
Ending = tuple[bool | None, bool | None]
TERMINATED: Ending = (True, False)
TRUNCATED: Ending = (False, True)
UNKNOWN: Ending = (None, None)
CUT_SHORT: Ending = (False, False)
ENDING_NAMES = ("terminated", "truncated", "cut short", "unfinished", "unknown")


@dataclass(frozen=True, slots=True)
class EpisodeRecord:
    """What is known of an episode without reading it.

    `terminated` and `truncated` are both false for an episode that was cut short or is still
    running, and None where its source does not say. `group` is shared by the agents of one game.
    """

    id: str
    steps: int
    total_reward: float
    terminated: bool | None
    truncated: bool | None
    seed: int | None
    created: datetime
    group: str | None
    metadata: JsonObject

    def __hash__(self) -> int:
        return hash(self.id)


class Part(NamedTuple):
    """Rows `start` to `start + rows` of one episode, with its record as of the last of them.

    `created` counts microseconds since 1970. Where parts overlap, the higher `revision` holds.
    """

    id: str
    created: int
    start: int
    rows: int
    last: bool
    revision: int
    total_reward: float
    terminated: bool | None
    truncated: bool | None
    seed: int | None
    group: str | None
    metadata: JsonObject
    environment: Environment | None

    @property
    def stop(self) -> int:
        return self.start + self.rows

    def record(self) -> EpisodeRecord:
        return EpisodeRecord(
            self.id,
            self.start + self.rows - 1,
            self.total_reward,
            self.terminated,
            self.truncated,
            self.seed,
            to_datetime(self.created),
            self.group,
            read_only(self.metadata) if self.metadata else EMPTY,
        )


def ending_name(last: bool, terminated: bool | None, truncated: bool | None) -> str:
    """One of `ENDING_NAMES`. A termination outranks a time limit."""
    if not last:
        return "unfinished"
    if terminated:
        return "terminated"
    if truncated:
        return "truncated"
    return "unknown" if None in (terminated, truncated) else "cut short"


def tagged(metadata: JsonObject, tags: JsonObject) -> JsonObject:
    """A tag of None removes its key."""
    merged = {**metadata, **tags}
    return {key: value for key, value in merged.items() if value is not None or key not in tags}


def to_datetime(microseconds: int) -> datetime:
    return EPOCH + microseconds * MICROSECOND


def to_microseconds(moment: datetime) -> int:
    """A datetime without a time zone is taken as UTC."""
    return (moment.replace(tzinfo=moment.tzinfo or timezone.utc) - EPOCH) // MICROSECOND


def new_id() -> str:
    """A random id, drawn without touching any generator that the user may have seeded."""
    return os.urandom(16).hex()


def new_ids(count: int) -> list[str]:
    """As `new_id`, with one system call for all."""
    return os.urandom(16 * count).hex(" ", 16).split()


_latest = 0


def now(count: int = 1) -> int:
    """Reserve `count` consecutive `created` values, later than any before; return the first."""
    global _latest
    first = max(time.time_ns() // 1000, _latest + 1)
    _latest = first + count - 1
    return first


def sum_rewards(rewards: Array) -> float:
    """Sum in float64, over every component of a vector reward."""
    if rewards.size <= 128:
        return sum(rewards.ravel().tolist(), 0.0)
    with np.errstate(all="ignore"):
        return float(rewards.sum(dtype=np.float64))


def flag_arrays(parts: Sequence[Part]) -> Arrays:
    """The flag columns of these parts, laid end to end."""
    rows = np.array([part.rows for part in parts])
    stops = rows.cumsum()
    first, last, terminal = (np.zeros(stops[-1], bool) for _ in range(3))
    first[stops - rows] = [part.start == 0 for part in parts]
    last[stops - 1] = [part.last for part in parts]
    terminal[stops - 1] = [part.last and part.terminated is True for part in parts]
    return {"is_first": first, "is_last": last, "is_terminal": terminal}


SECOND = 10**6
