"""The arguments that say which rows of a window each column has, and what a batch has besides."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from collector import _args
from collector.errors import UsageError
from collector.schema.columns import Column, is_under
from collector.schema.meaning import OTHER, Meaning
from collector.schema.records import MAX_ROWS
from collector.window.goals import Goals
from collector.window.windows import Pad

MAX_OFFSETS = 2**16

Offsets = Mapping[str, Iterable[int]]
Padding = Pad | Literal["edge"]


class OwnRows(NamedTuple):
    """The rows of a column that `offsets` names, and which rows of an episode are real for it."""

    offsets: tuple[int, ...]
    meaning: Meaning = OTHER


class Layout(NamedTuple):
    """Checked arguments of a loader."""

    length: int
    pad: Padding
    offsets: Mapping[str, tuple[int, ...]]
    frame_skip: int | None
    goals: Mapping[str, Goals]
    metadata: tuple[str, ...]

    @property
    def step(self) -> int:
        return self.frame_skip or 1

    @property
    def zero_pad(self) -> Pad:
        """How windows may overhang their episode. With "edge", only offsets do."""
        return False if self.pad == "edge" else self.pad

    def reach(self) -> tuple[int, int]:
        """The first and last row, counted from a window's first, that lie inside without pad."""
        rows = [0, (self.length - 1) * self.step]
        if self.pad != "edge":
            rows += itertools.chain.from_iterable(self.offsets.values())
        return min(rows), max(rows)

    def own_rows(self, column: Column) -> OwnRows | None:
        """None for a column that `offsets` does not name. The longest name that covers it holds."""
        names = [name for name in self.offsets if is_under(column.name, name)]
        if not names:
            return None
        return OwnRows(
            self.offsets[max(names)], column.meaning._replace(role="other", measured=False)
        )

    def columns_to_open(self, names: Sequence[str] | None) -> Sequence[str] | None:
        """`columns=`, and the columns of goals that it leaves out."""
        if names is None:
            return None
        more = [name for goals in self.goals.values() for name in goals.columns]
        return [*names, *(name for name in more if not any(is_under(n, name) for n in names))]

    def describe(self) -> str:
        """What makes an episode too short, for messages."""
        if self.pad == "edge":
            return f"length={self.length} with a real row for each of offsets"
        low, high = self.reach()
        if self.offsets:
            return f"the {high - low + 1} rows that length and offsets span"
        if self.frame_skip:
            return f"the {high + 1} rows that length={self.length} and frame_skip={self.step} span"
        return f"length={self.length} rows"


def checked_layout(
    length: int | None,
    pad: Padding,
    offsets: Offsets | None,
    frame_skip: int | None,
    goals: Mapping[str, Goals] | None,
    metadata: Iterable[str] | None,
) -> Layout:
    if not isinstance(pad, bool | str) or pad not in (
        False,
        True,
        "before",
        "after",
        "both",
        "edge",
    ):
        raise UsageError(
            f'pad must be False, True, "before", "after", "both" or "edge", got {pad!r}.'
        )
    named = _by_name("offsets", offsets, '{"image": [-1, 0], "action": range(1, 17)}')
    by_column = {name: _offsets(name, value) for name, value in named.items()}
    if length is None and not by_column:
        raise UsageError("Give length, the number of rows in a window, or offsets=.")
    length = 1 if length is None else _args.whole_number("length", length, 1, MAX_ROWS)
    if frame_skip is not None:
        frame_skip = _args.whole_number("frame_skip", frame_skip, 1, MAX_ROWS // length)
        if pad in ("before", "after", "both") and length * frame_skip > MAX_OFFSETS:
            raise UsageError(
                f"With pad={pad!r}, length * frame_skip may be at most {MAX_OFFSETS:,}, got "
                f"{length * frame_skip:,}."
            )
        if by_column:
            raise UsageError(
                "frame_skip cannot go with offsets. Space the offsets out, as in range(0, 20, 5)."
            )
    if pad == "edge" and not by_column:
        raise UsageError(
            'pad="edge" repeats rows for the columns in offsets=. Name them there, or pad whole '
            "windows with zeros by pad=True."
        )
    if by_column and pad not in (False, "edge"):
        raise UsageError(f'pad={pad!r} cannot go with offsets. Use pad="edge", or no pad.')
    example = '{"goal": samplers.Goals(["observ"])}'
    goals = _by_name("goals", goals, example)
    for name, rule in goals.items():
        if not isinstance(rule, Goals):
            raise UsageError(f"goals must be a dict such as {example}, got {rule!r} for {name!r}.")
        if not -length <= rule.anchor < length:
            raise UsageError(
                f"The anchor of {name!r} must be a row of the window, from {-length} to "
                f"{length - 1}, got {rule.anchor}."
            )
    keys = () if metadata is None else _args.names("metadata", metadata)
    return Layout(length, pad, by_column, frame_skip, goals, keys)


def _by_name(argument: str, value: Any, example: str) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and key for key in value):
        raise UsageError(f"{argument} must be a dict such as {example}, got {value!r}.")
    return dict(value)


def _offsets(name: str, value: Any) -> tuple[int, ...]:
    several = isinstance(value, Iterable) and getattr(value, "ndim", 1) == 1
    listed = list(itertools.islice(value, MAX_OFFSETS + 1)) if several else []
    if not 0 < len(listed) <= MAX_OFFSETS:
        raise UsageError(
            f"offsets[{name!r}] must be a list of 1 to {MAX_OFFSETS:,} row numbers, such as "
            f"[-1, 0], got {value!r:.80}."
        )
    what = f"Each of offsets[{name!r}] counts rows, not seconds, and"
    return tuple(_args.whole_number(what, offset, -MAX_ROWS, MAX_ROWS) for offset in listed)
