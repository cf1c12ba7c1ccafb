"""Version 0: the plain npz episodes of PlaNet and Dreamer, upgraded in memory."""

import hashlib
import re
from collections.abc import Callable, Mapping
from datetime import datetime

import numpy as np

from collector._types import Array
from collector.errors import SchemaError
from collector.schema.columns import FLAG_COLUMNS, FLAGS, Column, check_columns, is_action
from collector.schema.records import MAX_CREATED, Part, sum_rewards, to_microseconds

_UUID = re.compile(r"(?<![0-9a-f])[0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12}(?![0-9a-f])", re.I)
_TIME = re.compile(r"\d{8}T\d{6}")
_NUMBER = re.compile(r"\d+")

ReadColumn = Callable[[str], Array]


def upgrade(
    name: str,
    columns: Mapping[str, Column],
    lengths: Mapping[str, int],
    checksums: Mapping[str, int],
    read: ReadColumn,
) -> tuple[tuple[Column, ...], Part]:
    """Return the columns and the record of the file `name`, which has these members.

    Raises SchemaError, without the file's name, unless they are an episode in PlaNet's alignment.
    """
    actions = [key for key in columns if is_action(key)]
    if "stepid" in columns or {"id", "is_first"} <= columns.keys():
        raise SchemaError("it is a DreamerV3 replay chunk, whose actions lie one row earlier")
    if not actions or "reward" not in columns:
        raise SchemaError(
            f"it lacks 'action' or 'reward' (it has {', '.join(columns) or 'nothing'})"
        )
    rows = lengths["reward"]
    for key, length in lengths.items():
        if length != rows:
            raise SchemaError(f"{key!r} has {length} rows and 'reward' has {rows}")
    if rows < 1:
        raise SchemaError("it has no rows")
    upgraded = (*(c for key, c in columns.items() if key not in FLAGS), *FLAG_COLUMNS)
    check_columns(upgraded)
    reward = read("reward")
    for key in ("reward", *actions):
        first = (reward if key == "reward" else read(key))[:1]
        if (first != np.zeros((), first.dtype)).any():
            raise SchemaError(f"row 0 of {key!r} is not zero, so its alignment is not PlaNet's")
    terminated, truncated = _ending(columns, rows, read)
    episode_id, created = _identity(name, checksums)
    total = sum_rewards(reward)
    return upgraded, Part(
        episode_id, created, 0, rows, True, 0, total, terminated, truncated, None, None, {}, None
    )


def _ending(
    columns: Mapping[str, Column], rows: int, read: ReadColumn
) -> tuple[bool | None, bool | None]:
    flags = {}
    for key in FLAGS:
        if key in columns:
            values = read(key)
            if values.size != rows or columns[key].text:
                raise SchemaError(f"{key!r} is {columns[key]}, not one flag a row")
            flags[key] = values = values.ravel() != 0
            misplaced = (
                (values[1:].any() or not values[0]) if key == "is_first" else values[:-1].any()
            )
            if misplaced:
                raise SchemaError(f"{key!r} shows that it does not hold exactly one episode")
    if "is_terminal" in flags:
        terminated = bool(flags["is_terminal"][-1])
        ended = bool(flags["is_last"][-1]) if "is_last" in flags else True
        return terminated, ended and not terminated
    # DrQ-v2, known by its two-dimensional columns, never writes a discount of 0.
    if "discount" in columns and not columns["discount"].shape and not columns["discount"].text:
        terminated = bool(read("discount")[-1] == 0)
        return terminated, not terminated
    return None, None


def _identity(name: str, checksums: Mapping[str, int]) -> tuple[str, int]:
    """An id and a creation time that depend on nothing that copying the file changes."""
    rest, created = name.rpartition(".")[0], 0
    if stamp := _TIME.search(rest):
        try:
            created = to_microseconds(datetime.strptime(stamp.group(), "%Y%m%dT%H%M%S"))
            rest = rest.replace(stamp.group(), "", 1)
        except ValueError:
            pass
    if found := _UUID.search(rest):
        episode_id = found.group().replace("-", "").lower()
    else:
        listed = "".join(f"\n{key}:{crc:08x}" for key, crc in sorted(checksums.items()))
        episode_id = hashlib.sha256((name + listed).encode(errors="replace")).hexdigest()[:32]
        if counter := _NUMBER.search(rest):
            created += int(counter.group()) % (10**6 if created else 10**15)
    return episode_id, min(max(created, 0), MAX_CREATED)
