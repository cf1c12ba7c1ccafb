"""The ways in which sources place actions and rewards, and the shift that undoes each."""

import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from collector.errors import ConversionError
from collector.formats.containers.lazy import (
    Columns,
    Lazy,
    LazyColumn,
    join,
    length,
    mapped,
    meant,
    squeezed,
    view,
    zeros,
)
from collector.schema.columns import HAS_OBSERVATION, RESERVED
from collector.schema.meaning import is_action, usual_meaning
from collector.schema.values import holds_value
from collector.sources.source import without_steps

ALIGNMENTS = {
    "into": "a row holds the action and reward that led into its observation; row 0 is the reset",
    "into-no-reset": "as into, but the observation from the reset was not saved",
    "from": "a row holds the action taken from its observation and the reward that this earned",
    "from-final": "as from, and one more row holds the final observation",
    "mixed": "a row holds the reward that led into its observation and the action taken from it",
}
SHIFTS = {
    "into": "none",
    "into-no-reset": "none; a row was put in front of each episode",
    "from": "actions and rewards moved one row later",
    "from-final": "actions and rewards moved one row later",
    "mixed": "actions moved one row later; rewards left in place",
}
NO_FINAL = (
    "The source has no final observation: the last row keeps the last action and reward, "
    "repeats the previous observation, and has has_observation false."
)
#: One of `ALIGNMENTS`, or a function that tells which from an episode's steps.
Alignment = str | Callable[["Steps"], str]
#: Takes the place of `aligned` while a `Restated` source is being read.
OVERRIDE: ContextVar[Callable[["Steps", Alignment, str, list[str]], Columns]] = ContextVar("align")
_NO_RESET = (
    "The source has no observation from the reset: row 0 repeats the next observation, and has "
    "has_observation false."
)


@dataclass
class Steps:
    """One episode's columns as the source stores them, sorted by what they move with.

    `actions` may include `info/` columns that belong to the action, and `outcomes` are those that
    come with the reward. `infos` belong to the observation. `final` has a one-row column for each
    observation, where a source of T rows keeps the final ones apart. `before` has infos from just
    before each action, wherever the observations stand, and perhaps one more from after the last.
    """

    observations: Columns
    actions: Columns
    reward: LazyColumn | None = None
    infos: Columns = field(default_factory=dict)
    outcomes: Columns = field(default_factory=dict)
    final: Columns | None = None
    before: Columns = field(default_factory=dict)
    #: False for a source that may have none. Otherwise their lack is an error.
    needs_actions: bool = True

    def names(self) -> list[str]:
        """Of all columns."""
        named = self.observations | self.actions | self.infos | self.outcomes | self.before
        return [*named, *["reward"] * (self.reward is not None)]


def align(steps: Steps, alignment: Alignment, where: str, notes: list[str]) -> Columns:
    """Return the T+1 canonical rows of `steps`. What is made up or dropped goes into `notes`.

    In a conversion, the user's `alignment=` and `mapping=` override the arguments.
    """
    return OVERRIDE.get(aligned)(steps, alignment, where, notes)


def aligned(steps: Steps, alignment: Alignment, where: str, notes: list[str]) -> Columns:
    alignment = alignment if isinstance(alignment, str) else alignment(steps)
    rows = _common_length(steps, alignment, where)
    total = rows + (alignment in ("from", "into-no-reset"))
    if total < 2:
        return without_steps()
    columns = _observations(steps, alignment, rows, notes)

    def moved(column: LazyColumn, *, with_action: bool) -> LazyColumn:
        skip = int(alignment == "into" or (alignment == "mixed" and not with_action))
        return join(zeros(column), view(column, skip, skip + total - 1))

    for name, column in steps.actions.items():
        shifted = moved(column, with_action=True)
        columns[name] = (
            shifted if is_action(name) else _marked(name, shifted, **_beside_action(name))
        )
    for name, column in steps.outcomes.items():
        columns[name] = _marked(name, moved(column, with_action=False), role="other", step=True)
    if steps.reward is None:
        notes.append("The source has no rewards: they are stored as zeros.")
        columns["reward"] = np.zeros(total, np.float32)
    else:
        columns["reward"] = moved(_as_reward(steps.reward, where), with_action=False)
    for name, column in steps.before.items():
        skip = int(alignment == "into")
        columns[name] = view(join(column, zeros(column)), skip, skip + total)
        if length(column) < skip + total:
            columns[name] = _marked(name, columns[name], lacks_last=True)
            notes.append(f"Zero in the last row, which the source lacks: {name}.")
    if steps.final is not None and alignment != "from":
        notes.append(no_row_for_final(alignment))
    if alignment in ("into", "mixed"):
        checked = [steps.reward, *(steps.actions.values() if alignment == "into" else ())]
        if any(column is not None and holds_value(column[0:1]) for column in checked):
            notes.append(
                "Not carried: an action or reward in an episode's first row, which no step of the "
                "episode led into. (A table without reset rows needs --alignment into-no-reset.)"
            )
    return columns


def no_row_for_final(alignment: str) -> str:
    return f"Not carried: the final observations, for which the alignment {alignment} has no row."


def fills_last_row(steps: Steps, *, with_reward: bool = True) -> bool:
    """Whether the action or reward in the last row is anything but plain filler."""
    columns = [column for name, column in steps.actions.items() if is_action(name)]
    columns += [steps.reward] if with_reward and steps.reward is not None else []
    return any(holds_value(c[length(c) - 1 : length(c)]) for c in columns)


def last_step_note(steps: Steps, alignment: str) -> list[str]:
    """For a source with as many actions as observations, of which `alignment` drops the last."""
    with_reward = alignment == "from-final"
    if (with_reward or alignment == "mixed") and fills_last_row(steps, with_reward=with_reward):
        return [
            f"Not carried: an action{' or reward' * with_reward} in an episode's last row, which "
            f"is not zero, but is filler in the alignment {alignment}."
        ]
    return []


def _beside_action(name: str) -> dict[str, Any]:
    """A second action, unless it only tells how the policy came to choose the first."""
    about_policy = re.search(r"log_?prob|log_?std|logits|action_mean|_info", name)
    return {"role": "other" if about_policy else "action", "step": True}


def _marked(name: str, column: LazyColumn, **made_up: Any) -> LazyColumn:
    usual = usual_meaning(name, column.dtype, column.shape[1:], True)
    return meant(column, usual._replace(**made_up))


def _common_length(steps: Steps, alignment: str, where: str) -> int:
    if not steps.observations or (steps.needs_actions and not any(map(is_action, steps.actions))):
        lacking, part = ("actions", "action") if steps.observations else ("observations", "observ")
        raise ConversionError(
            f"{where} has no {lacking} that can be read. Name them with --map {part}=COLUMN "
            f"(mapping=). Its columns are: {', '.join(steps.names()) or 'none'}."
        )
    first, rows = next((name, length(column)) for name, column in steps.observations.items())
    stepwise = steps.actions | steps.outcomes
    if steps.reward is not None:
        stepwise["reward"] = steps.reward
    for name, column in (steps.observations | steps.infos | stepwise).items():
        expected = rows - 1 if alignment == "from-final" and name in stepwise else rows
        if length(column) not in (rows, expected):
            raise ConversionError(
                f"{where}: {name!r} has {length(column)} rows, but the {rows} rows of {first!r} "
                f"call for {expected}. The episode is incomplete; repair or remove it."
            )
    return rows


def _observations(steps: Steps, alignment: str, rows: int, notes: list[str]) -> Columns:
    columns: Columns = {}
    observations, infos = dict(steps.observations), dict(steps.infos)
    real = _real_rows(observations, infos, alignment, rows, steps.final is not None, notes)
    for name, column in observations.items():
        if alignment == "from":
            last = view(column, rows - 1, rows) if steps.final is None else steps.final[name]
            column = join(column, last)
        elif alignment == "into-no-reset":
            column = join(view(column, 0, 1), column)
        if name.partition("/")[0].lower() in RESERVED:
            notes.append(f"The observation {name!r} has a reserved name: it is 'obs_{name}' here.")
            name = f"obs_{name}"
        columns[name] = column
    for name, column in infos.items():
        if alignment == "from":
            column = _marked(name, join(column, zeros(column)), lacks_last=True)
        elif alignment == "into-no-reset":
            column = _marked(name, join(zeros(column), column), step=True)
        columns[name] = column
    if alignment == "from" and infos:
        notes.append(f"Zero in the last row, which the source lacks: {', '.join(infos)}.")
    return columns if real is None else columns | {HAS_OBSERVATION: real}


def _real_rows(
    observations: Columns,
    infos: Columns,
    alignment: str,
    rows: int,
    has_final: bool,
    notes: list[str],
) -> LazyColumn | None:
    """The column `has_observation`, if needed. One that an export left is taken from its group."""

    def pop_flags(columns: Columns, name: str) -> LazyColumn | None:
        if name not in columns or columns[name].shape[1:] or columns[name].dtype.kind == "U":
            return None
        return mapped(columns.pop(name), lambda values: values != 0, bool)

    given = (
        pop_flags(observations, HAS_OBSERVATION)
        or pop_flags(infos, HAS_OBSERVATION)
        or pop_flags(infos, f"info/{HAS_OBSERVATION}")
    )
    real = given or Lazy((rows,), bool, lambda a, b: np.ones(b - a, bool))
    if alignment == "into-no-reset":
        notes.append(_NO_RESET)
        return join(np.zeros(1, bool), real)
    if alignment != "from":
        return given
    if not has_final:
        notes.append(NO_FINAL)
        return join(real, np.zeros(1, bool))
    if following := pop_flags(infos, "info/has_next_observation"):
        return join(np.ones(1, bool), following)
    return given and join(given, np.ones(1, bool))


def _as_reward(column: LazyColumn, where: str) -> LazyColumn:
    """Rewards as floats that hold every value of the source."""
    if column.dtype.kind not in "biuf":
        raise ConversionError(f"{where}: the rewards are text, but must be numbers.")
    column = squeezed(column)
    if column.dtype.kind == "f":
        return column
    dtype = np.promote_types(column.dtype, np.float32)
    return mapped(column, lambda values: values.astype(dtype), dtype)
