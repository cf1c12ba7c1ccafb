"""The CSV or JSON Lines file beside a video: its columns, with one row for each frame."""

import re
from contextlib import closing
from typing import NamedTuple

import numpy as np

from collector._types import Array, Arrays
from collector.errors import ConversionError, UsageError
from collector.formats.containers.lazy import Lazy, length, whole
from collector.formats.containers.path import SourcePath
from collector.formats.containers.spool import Spool
from collector.formats.containers.video import Video
from collector.schema.columns import blank, is_step
from collector.schema.meaning import is_action
from collector.schema.records import UNKNOWN, Ending
from collector.sources.align import ALIGNMENTS, Steps, align
from collector.sources.sensors.sensor import Sensor
from collector.sources.sensors.settings import NANOSECONDS, Settings
from collector.sources.source import Options
from collector.sources.table.mapping import ROLES, ColumnRoles, fold
from collector.sources.table.source import without_empty_cells
from collector.sources.table.text import TextTable

#: The column of the frames.
IMAGE = "image"
_TIME = re.compile(
    r"(?:t|time|timestamp|time_stamp)(?:_?\W?(?P<unit>s|sec|secs|ms|us|ns)\W?)?|seconds"
)
_UNITS = {"ms": 10**6, "us": 10**3, "ns": 1}
_ENDINGS = ("terminated", "truncated", "done")
#: People round times to milliseconds, so one that is so near a frame's is that frame's.
_TOLERANCE_NS = 10**6


class Rows(NamedTuple):
    """An episode's canonical rows. `IMAGE` holds the number of each row's frame."""

    columns: dict[str, Lazy]
    ending: Ending
    notes: list[str]


def rows_beside(video: Video, file: SourcePath, options: Options) -> Rows:
    with closing(Spool()) as spool:
        text, notes = TextTable([file], spool, options.decimal, lambda name: False), list[str]()
        if not text.columns:
            raise ConversionError(f"{file} has no rows. Fill it, or remove it.")
        stated = dict(options.mapping or {})
        times = [name for name in text.columns if _TIME.fullmatch(fold(name))]
        stated = {"time": times[0], **stated} if times else stated
        if "step" not in stated and "frame" in map(fold, text.columns):
            stated["step"] = "frame"
        roles = ColumnRoles(text.columns, stated, str(file), needs_action=False, apart=("time",))
        for name in (name for names in roles.sources.values() for name in names):
            if name in text.problems:
                raise ConversionError(text.problems[name])
        table = {part: whole(rows) for part, rows in roles.columns.items()}
        _refuse_other_episodes(table, [*map(whole, roles.keys)], file)
    notes += text.notes + roles.notes
    if IMAGE in table:
        raise ConversionError(
            f"{file} has a column {IMAGE!r}, which is the frames' name. Rename it."
        )
    alignment = _alignment(table, file, options)
    ending, counter = _ending(table, file), table.get("step")
    others = {*ROLES, "next", "time"} - {"action", "reward"}
    columns = {part: rows for part, rows in table.items() if part.partition("/")[0] not in others}
    rows, frames = length(next(iter(table.values()))), np.arange(len(video))
    is_paired = rows == len(video) or (alignment == "from-final" and rows == len(video) - 1)
    if not is_paired and "time" in table:
        stamps = _stamps(table["time"], roles.sources["time"][0], video, file)
        frames, columns = _by_time(columns, stamps, video, alignment, file, notes)
        alignment = "into"
    elif not is_paired:
        final = " If the last frame has no row, pass --alignment from-final." * (
            rows == len(video) - 1
        )
        raise ConversionError(
            f"{file} has {rows:,} rows, but {video.file} has {len(video):,} frames. Give one row "
            f"for each frame, or a column 'time' with seconds from the video's start.{final}"
        )
    elif counter is not None and counter.dtype.kind != "U" and (np.diff(counter) != 1).any():
        raise ConversionError(f"{file}: its frame numbers skip or repeat. Give each frame one row.")
    elif "time" in table:
        columns["info/time"] = table["time"]
    return Rows(_aligned(frames, columns, alignment, str(file), notes), ending, notes)


def _aligned(
    frames: Array, columns: Arrays, alignment: str, where: str, notes: list[str]
) -> dict[str, Lazy]:
    steps = Steps({IMAGE: frames}, {}, columns.get("reward"), needs_actions=False)
    for name, values in columns.items():
        if name == "reward":
            continue
        beside = steps.infos if name.startswith("info/") else steps.observations
        (steps.actions if is_action(name) else beside)[name] = values
    if alignment == "from-final" and any(len(values) < len(frames) for values in columns.values()):
        # The table lacks the last frame's row, so all of its columns go with the step.
        others = {n: v for n, v in (steps.observations | steps.infos).items() if n != IMAGE}
        steps.before = {n if n.startswith("info/") else f"info/{n}": v for n, v in others.items()}
        steps.observations, steps.infos = {IMAGE: frames}, {}
    found = align(steps, alignment, where, notes)
    return {
        name: _in_memory(without_empty_cells(name, rows, where, name in steps.observations, notes))
        for name, rows in found.items()
    }


def _in_memory(column: Lazy) -> Lazy:
    values = whole(column)
    held = Lazy(column.shape, column.dtype, lambda start, stop: values[start:stop])
    held.meaning = column.meaning
    return held


def _alignment(table: Arrays, file: SourcePath, options: Options) -> str:
    if options.alignment is None and any(is_action(part) or part == "reward" for part in table):
        choices = "; ".join(f"{name} ({meaning})" for name, meaning in ALIGNMENTS.items())
        raise UsageError(
            f"{file} does not say how its actions line up with the frames. Say so with "
            f"--alignment (alignment=): {choices}."
        )
    if options.alignment and not any(is_action(part) or part == "reward" for part in table):
        raise UsageError(
            f"{file} has no column named 'action'. Name it with --map action=COLUMNS (mapping=), "
            f"or leave the alignment out. Its columns are: {', '.join(table)}."
        )
    return options.alignment or "into"


def _refuse_other_episodes(table: Arrays, keys: list[Array], file: SourcePath) -> None:
    """`keys` are the columns that name the episode."""
    ends = [("episode", key[1:] != key[:-1]) for key in keys]
    for part in filter(table.__contains__, ("is_first", *_ENDINGS)):
        is_set = np.ma.filled(table[part], 0) != 0
        ends.append((part, is_set[1:] if part == "is_first" else is_set[:-1]))
    for part, is_last in ends:
        if is_last.any():
            raise ConversionError(
                f"{file}: by {part!r}, an episode ends in row {is_last.nonzero()[0][0] + 1:,} of "
                f"{len(is_last) + 1:,}, but a video is one episode. Keep it as a column with "
                f"--map info/{part}=COLUMN, and cut there with Dataset.clip."
            )


def _ending(table: Arrays, file: SourcePath) -> Ending:
    """As in a table, `done` alone does not say how an episode ended."""
    flags = {part: np.ma.filled(table[part], 0) != 0 for part in _ENDINGS if part in table}
    terminated, truncated = (part in flags and bool(flags[part][-1]) for part in _ENDINGS[:2])
    is_known = terminated or truncated or flags.keys() >= set(_ENDINGS[:2])
    return (terminated, truncated) if is_known else UNKNOWN


def _stamps(times: Array, name: str, video: Video, file: SourcePath) -> Array:
    if times.dtype.kind not in "iuf" or times.ndim > 1 or np.ma.is_masked(times):
        raise ConversionError(f"{file}: {name!r} must hold a number in every row.")
    found = _TIME.fullmatch(fold(name))
    seconds = times * (_UNITS.get(found and found["unit"] or "", NANOSECONDS) / NANOSECONDS)
    duration = float(np.ptp(video.times(0, len(video))))
    slack = max(1.0, duration / 10)
    if not (-slack <= seconds.min() <= duration and seconds.max() <= duration + slack):
        raise ConversionError(
            f"{file}: {name!r} runs from {times.min():g} to {times.max():g}, but {video.file} "
            f"lasts {duration:g} s. Times must count from its first frame, in seconds or, for a "
            f"name such as time_ms, in that unit."
        )
    return np.asarray(np.rint(seconds * NANOSECONDS), np.int64)


def _by_time(
    columns: Arrays, stamps: Array, video: Video, alignment: str, file: SourcePath, notes: list[str]
) -> tuple[Array, Arrays]:
    """The frames that the table covers, and its rows for them in the alignment "into".

    A frame gets the newest row, and the sum of the rewards since the frame before.
    """
    times = video.times(0, len(video))
    times = np.rint((times - times[0]) * NANOSECONDS).astype(np.int64)
    leads = {"action": not alignment.startswith("into"), "reward": alignment.startswith("from")}
    settings = Settings.checked(max(video.fps, 1), None, None, None)
    covered, picked = np.ones(len(times), bool), {}
    for name, values in columns.items():
        is_early = leads.get(name.partition("/")[0], False)
        if name == "reward":
            order, edge = stamps.argsort(kind="stable"), _TOLERANCE_NS * (-1 if is_early else 1)
            totals = np.append(0, np.ma.filled(values, 0)[order].cumsum(dtype=np.float64))
            due = totals[stamps[order].searchsorted(times + edge, "right")]
            picked[name] = np.diff(due, prepend=due[0]).astype(np.float32)
            continue
        # Only a sensor named as an action is read strictly before a row.
        kind = "action" if is_early else "info/action" if is_action(name) else name
        sensor = Sensor(kind, settings, is_text=values.dtype.kind == "U")
        sensor.add(stamps)
        picks, fresh = sensor.pick(times - _TOLERANCE_NS, times + _TOLERANCE_NS)
        covered &= np.append(fresh[1:], True) if is_action(name) else fresh
        picked[name] = values[picks.numbers]
    frames = np.flatnonzero(covered)
    if len(frames) < 2 or (skips := np.flatnonzero(np.diff(frames) > 1)).size:
        at = times[frames[skips[0]]] / NANOSECONDS if len(frames) > 1 else 0
        raise ConversionError(
            f"{file} has no row near the frames after {at:.2f} s of {video.file}. Fill that gap; "
            f"or, if its values hold until they change, map them to info/NAME."
        )
    if len(frames) < len(times):
        notes.append("Not carried: the frames before or after the times that a table covers.")
    picked = {name: values[frames] for name, values in picked.items()}
    for name in filter(is_step, picked):
        picked[name][0] = blank(picked[name])
    return frames, picked
