"""From the rows of a data file to canonical columns, for an import and for reading in place."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache, cached_property, partial
from itertools import chain

import numpy as np

from collector._types import Array, JsonObject
from collector.errors import ConversionError
from collector.formats.containers.lazy import (
    Columns,
    Lazy,
    LazyColumn,
    length,
    mapped,
    meant,
    packets_of,
    reshaped,
    squeezed,
    whole,
    with_packets,
)
from collector.formats.containers.path import SourcePath
from collector.schema.columns import TASK, TASKS, TEXT, Typed, text_array
from collector.schema.meaning import DERIVED
from collector.schema.records import CUT_SHORT, UNKNOWN, Ending
from collector.sources import digests
from collector.sources.align import Steps, align
from collector.sources.lerobot.cameras import depth_unit
from collector.sources.lerobot.meta import Listed, Meta
from collector.sources.source import Episode

COUNTERS = ("frame_index", "episode_index", "index")
_SCALARS = ("timestamp", "next.done", "next.truncated", "next.terminated")
#: LeRobot takes a feature whose name begins so for an action.
_LIKE_ACTION = re.compile(r"actions?[._/](.+)")


def shaped(meta: Meta, file: SourcePath, table: Columns) -> Columns:
    """The table without its counters. Shape [1] is stored as a scalar, and gets its axis back."""

    def filled(name: str, values: Array) -> Array:
        if np.ma.is_masked(values) and name.startswith(("observation", "action", "next.")):
            raise ConversionError(f"{file}: {name!r} holds nulls. Fill them in.")
        return np.ma.getdata(values)

    found = {}
    for name, stored in table.items():
        if name in COUNTERS:
            continue
        column = with_packets(mapped(stored, partial(filled, name)), packets_of(stored))
        declared = tuple(meta.features.get(name, {}).get("shape") or ())
        is_vector = name.startswith(("observation", "action")) and column.dtype.kind == "f"
        if declared == (1,) and is_vector and not column.shape[1:]:
            column = reshaped(column, (1,))
        found[name] = squeezed(column) if name in _SCALARS else column
    return found


def may_vary(feature: JsonObject) -> bool:
    """Whether `info.json` leaves the size of its rows open."""
    shape, dtype = feature.get("shape"), feature.get("dtype")
    is_open = isinstance(shape, list) and any(size in (None, -1) for size in shape)
    return dtype == "binary" or (is_open and dtype != "video")


def roles(meta: Meta, names: Iterable[str]) -> dict[str, tuple[str, str]]:
    """For each feature, its field of `Steps` and its name there."""
    names, found = list(names), dict[str, tuple[str, str]]()
    reward = next((name for name in ("next.reward", "reward") if name in names), None)
    action = next((name for name in names if name in ("action", "actions")), None)
    has_actions = action or any(name.startswith(("action.", "action/")) for name in names)
    # One that is left out for its shape counts too, or the others' names would depend on columns=.
    unfixed = (key for key, feature in meta.features.items() if may_vary(feature))
    has_observations = any(n.startswith("observation") for n in chain(names, meta.cameras, unfixed))
    for name in names:
        if name == reward:
            found[name] = "reward", "reward"
        elif name == action:
            found[name] = "actions", "action"
        elif name.startswith(("action.", "action/")):
            found[name] = "actions", f"info/{name}" if action else f"action/{name[7:]}"
        elif not has_actions and (part := _LIKE_ACTION.fullmatch(name)):
            found[name] = "actions", f"action/{part[1]}"
        elif name.startswith("next."):
            found[name] = "outcomes", f"info/{name[5:]}"
        elif name.startswith("observation") or not (
            has_observations or name in ("timestamp", "task_index")
        ):
            found[name] = "observations", name
        else:
            found[name] = "infos", f"info/{name}"
    return found


def canonical(meta: Meta, found: Columns, videos: Columns, label: str, notes: list[str]) -> Columns:
    """`found` comes from `shaped`. The result lacks `task_column`."""
    steps = Steps(dict(videos), {})
    for name, (role, new) in roles(meta, found).items():
        if role == "reward":
            steps.reward = found[name]
        else:
            getattr(steps, role)[new] = found[name]
    if not steps.observations:
        raise ConversionError(f"{label} has no observations but its videos. Convert with them.")
    return align(steps, "from", label, notes)


def indexes_tasks(feature: str) -> bool:
    """Whether its integers are numbers in `meta/tasks`, as those of GR00T's annotations are."""
    return feature.startswith("annotation.") or bool(re.search(r"(^|[._])task_index$", feature))


def task_column(meta: Meta, found: Columns) -> LazyColumn | None:
    """The instruction of each row; the added last row repeats the one before."""
    if meta.tasks is None or "task_index" not in found:
        return None
    tasks, indices = meta.tasks, squeezed(found["task_index"])
    if indices.shape[1:] or indices.dtype.kind not in "iuf":
        return None
    numbers = cache(partial(whole, indices))

    def read(start: int, stop: int) -> Array:
        distinct, rows = np.unique(numbers().take(np.arange(start, stop), mode="clip"), False, True)
        return text_array(
            np.array([tasks.get(number, "") for number in distinct.tolist()], object)[rows]
        )

    return meant(Lazy((length(indices) + 1,), TEXT, read), DERIVED)


def unknown_tasks(meta: Meta, found: Columns) -> list[int]:
    """The values of `task_index` that have no text, where others do."""
    if meta.tasks is None or task_column(meta, found) is None:
        return []
    return [n for n in np.unique(whole(found["task_index"])).tolist() if n not in meta.tasks]


def timestamps(meta: Meta, found: Columns, rows: int) -> Array:
    if "timestamp" in found:
        return whole(found["timestamp"]).astype(np.float64)
    return np.arange(rows) / meta.fps


def label_of(file: SourcePath, listed: Listed) -> str:
    return f"{file}, episode {listed.number}"


class _Episode(Episode):
    #: Gives all of its columns, if some are left out.
    every: Callable[[], Columns] | None = None

    @cached_property
    def former_id(self) -> str:
        """Empty if a column cannot be read: the episode had no such id then."""
        try:
            columns = (self.every() if self.every else {}) | self.columns
            found = digests.former_id(columns, self.position, self.unhashed)
        except ConversionError:
            return ""
        self.columns |= {name: columns[name] for name in self.columns}  # They keep what was read.
        return found


def episode_of(
    meta: Meta,
    position: int,
    file: SourcePath,
    found: Columns,
    videos: Columns,
    notes: list[str],
    left_out: Collection[str] = (),
) -> Episode:
    """The features and cameras in `left_out` count only for its former id."""
    listed = meta.listed[position]
    label, kept = label_of(file, listed), {n: c for n, c in found.items() if n not in left_out}
    columns, unhashed = canonical(meta, kept, videos, label, notes), set(videos)
    for key in unhashed.intersection(left_out):
        columns.pop(key, None)
    if TASK not in columns and (tasks := task_column(meta, found)) is not None:
        columns[TASK] = tasks
        unhashed.add(TASK)
    metadata, ending = metadata_of(meta, listed), ending_of(found)
    episode = _Episode(columns, position, label, ending, notes, metadata)
    episode.unhashed = frozenset(unhashed)
    if len(kept) < len(found):
        episode.every = partial(canonical, meta, found, videos, label, [])
    return episode


def metadata_of(meta: Meta, listed: Listed) -> JsonObject:
    return {"episode_index": listed.number, "tasks": listed.tasks, "fps": meta.fps}


def card_of(meta: Meta, table: Mapping[str, Typed]) -> JsonObject:
    """Under "lerobot", it has what an export needs to give columns their features back."""
    columns = {key: new for key, (_, new) in roles(meta, [*table, *meta.cameras]).items()}
    made_anew = (*COUNTERS, "timestamp", "task_index", "task")
    origin = {
        "features": {
            n: k for k, n in columns.items() if n.startswith("info/") and k not in made_anew
        },
        "depth": {columns[k]: unit for k in columns if (unit := depth_unit(meta, k)) is not None},
    }
    origin = {key: value for key, value in origin.items() if value}
    indices = [columns[k] for k in table if indexes_tasks(k) and table[k].dtype.kind in "iu"]
    texts = meta.task_texts()
    tasks = {TASKS: {"columns": indices, "texts": texts}} if indices and texts else {}
    return meta.card(columns) | ({"lerobot": origin} if origin else {}) | tasks


def in_memory(found: Columns) -> Columns:
    """With the columns that are read more than once as arrays: a stream cannot go back cheaply."""
    return found | {n: whole(found[n]) for n in (*_SCALARS, "task_index") if n in found}


def ending_of(found: Columns) -> Ending:
    """`next.done` merges both endings, so it tells them apart only beside `next.truncated`."""
    done, terminated, truncated = (
        bool(whole(found[name])[-1:].any()) if name in found else None
        for name in ("next.done", "next.terminated", "next.truncated")
    )
    if truncated is None:
        return (True, False) if terminated else UNKNOWN
    if terminated is not None:
        return terminated, truncated
    if truncated:
        return False, True
    return UNKNOWN if done is None else (True, False) if done else CUT_SHORT


def unread_cameras(meta: Meta, rows: int) -> Columns:
    """Stand-ins for the videos, where they take part in an episode but are never read."""
    return dict.fromkeys(meta.cameras, np.zeros(rows, np.uint8))
