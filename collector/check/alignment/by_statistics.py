"""Tests by statistics whether actions are stored beside the observations that they caused.

This module chooses and prepares the rows. The tests are in `alignment_tables` (few states),
`alignment_changes` (what an action does) and `alignment_policy` (where it was taken from).
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np

from collector._args import whole_number
from collector._types import Array
from collector.check.alignment.changes import by_changes, velocities_in
from collector.check.alignment.fits import MIXED, SHIFTS, Finding
from collector.check.alignment.policy import by_policy
from collector.check.alignment.tables import by_tables
from collector.errors import SchemaError
from collector.schema.columns import FLAGS, HAS_OBSERVATION, is_action, is_observation

if TYPE_CHECKING:
    from collector.dataset.dataset import Dataset

MAX_ROWS = 20_000

MEANINGS = {
    -1: "actions are stored one row early: row t holds the action taken from observation t",
    0: "row t holds the action that caused observation t",
    1: "actions are stored one row late, or take effect before they are recorded",
}

_NOT_STATE = {"reward", "discount", "done", HAS_OBSERVATION, *FLAGS}
_NOT_STATE_PREFIXES = ("info/", "log_", "logprob")
_RUN_ROWS = 250
_MAX_VALUES = 512  # in one row of a state column
_MAX_FEATURES = 192
_MAX_CATEGORIES = 64
_MIN_STEPS = 200
_STRONG = 0.95  # a score


@dataclass(frozen=True)
class Alignment:
    """The result of `check_alignment`.

    `shift` says where the action that caused observation t is stored: in row t + shift. It is 0
    if aligned, -1 if the actions are a row early, +1 if late, and None if the check cannot tell.
    `scores` maps each of those shifts to its evidence, from 0 (none) to 1, and is empty if
    there was nothing to test. By replay, it is the share of the episodes tried that fit only it.
    """

    verdict: Literal["aligned", "shifted", "cannot tell"]
    shift: int | None
    reason: str
    scores: dict[int, float] = field(default_factory=dict)
    steps: int = 0
    columns: tuple[str, ...] = ()
    method: Literal["statistics", "replay"] = "statistics"

    def __str__(self) -> str:
        return f"{self.verdict}: {self.reason}"


def check_dataset_alignment(dataset: "Dataset", *, max_rows: int = MAX_ROWS) -> Alignment:
    """Run `check_alignment` on at most `max_rows` rows from all over a dataset.

    The states are its small numeric observations. Pixels, infos and annotations are not read.
    """
    max_rows = whole_number("max_rows", max_rows)
    if not len(dataset):
        return _unsure("there are no episodes")
    schema = dataset.schema
    states = [n for n, c in schema.items() if is_observation(c) and _is_state(n, c.dtype, c.shape)]
    if not states:
        return _unsure("there is no state column")
    names = [*states, *(n for n in schema if is_action(n) or n == HAS_OBSERVATION)]
    lengths = np.array([record.steps + 1 for record in dataset.records])
    counts = -(-lengths // _RUN_ROWS)
    indices = np.repeat(np.arange(len(lengths)), counts)
    starts = (np.arange(len(indices)) - np.repeat(counts.cumsum() - counts, counts)) * _RUN_ROWS
    sizes = np.minimum(lengths[indices] - starts, _RUN_ROWS)
    drawn = np.random.default_rng(0).permutation(len(indices))
    chosen = np.sort(drawn[: 1 + np.searchsorted(sizes[drawn].cumsum(), max_rows)])
    runs = (dataset.read(indices[i], starts[i], starts[i] + sizes[i], names) for i in chosen)
    return check_alignment(runs, columns=states, max_rows=max_rows)


def check_alignment(
    episodes: Iterable[Mapping[str, Array]],
    *,
    columns: Sequence[str] | None = None,
    max_rows: int = MAX_ROWS,
) -> Alignment:
    """Test whether the actions fit the state changes best at a shift of -1, 0 or +1 rows.

    An episode may be any run of consecutive rows. Only the first `max_rows` rows are taken, and
    no column but the actions, `has_observation` and the states is used. The states are `columns`,
    or else every small numeric column that is no reward, flag or info. Leave annotations out:
    a log-probability says which action was taken, not what it did. The result is deterministic.
    """
    max_rows = whole_number("max_rows", max_rows)
    states: list[str] = []
    actions: list[str] = []
    pieces: list[dict[str, Array]] = []
    for episode in episodes:
        if not pieces:
            actions = [n for n in episode if is_action(n) and episode[n].dtype.kind in "biuf"]
            small = (n for n, a in episode.items() if _is_state(n, a.dtype, a.shape[1:]))
            states = list(small if columns is None else columns)
            if not actions or not states:
                return _unsure(f"there is no {'state' if actions else 'numeric action'} column")
        pieces.append(
            _first_rows(episode, states + actions, max_rows, pieces[0] if pieces else None)
        )
        max_rows -= len(pieces[-1][HAS_OBSERVATION])
        if max_rows <= 0:
            break
    if not pieces:
        return _unsure("there are no episodes")

    rows = {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
    lengths = [len(piece[HAS_OBSERVATION]) for piece in pieces]
    behind = np.concatenate([np.arange(n) for n in lengths])
    ahead = np.repeat(lengths, lengths) - behind - 1
    state, action = _encode(rows, states), _encode(rows, actions)
    seen = rows[HAS_OBSERVATION] & np.isfinite(state).all(1)
    acted = np.isfinite(action).all(1) & (behind > 0)
    usable = seen & np.roll(seen, 1) & acted & np.roll(acted, 1) & np.roll(acted, -1)
    steps = np.flatnonzero(usable & (ahead > 0))
    if len(steps) < _MIN_STEPS:
        return _unsure(f"only {len(steps)} steps can be used, and the check needs {_MIN_STEPS}")

    action = _standardize(np.where(acted[:, None], action, 0.0), steps)
    state = _standardize(np.where(seen[:, None], state, 0.0), steps)
    if not action.size:
        return _unsure("the actions never change")
    # [step, shift]: whether the episode has an action that many rows from the step.
    known = acted[np.clip(steps[:, None] + SHIFTS, 0, len(action) - 1)]
    known &= (ahead[steps, None] >= SHIFTS) & (behind[steps, None] > np.negative(SHIFTS))
    discrete = all(_is_whole(rows[name][seen]) for name in states)
    found = by_tables(state, action, steps, known) if discrete and state.size else None
    # Regression can add to a table only by telling the values of a state apart.
    several = sum(rows[name][0].size for name in states) > 1
    if found is None or (found.shift is None and found.doubt != MIXED and several):
        # Among discrete states, a policy cannot be told from a state that records the action.
        inner = steps[known.all(1) & seen[steps - 2] & (not discrete)]
        actuators = sum(rows[name][0].size for name in actions)
        found = _by_regression(state, action, steps, known, inner, actuators)
    verdict: Any = {None: "cannot tell", 0: "aligned"}.get(found.shift, "shifted")
    reason = found.doubt if found.shift is None else MEANINGS[found.shift]
    return Alignment(verdict, found.shift, reason, found.scores, len(steps), tuple(states))


def _by_regression(
    state: Array, action: Array, steps: Array, known: Array, inner: Array, actuators: int
) -> Finding:
    """Ask the changes of state first, and then the policy, on the rows `inner`."""
    action = _narrowed(action, steps, _MAX_CATEGORIES)
    candidates = action[np.clip(steps[:, None] + SHIFTS, 0, len(action) - 1)] * known[:, :, None]
    # An observation that repeats the previous action would answer the question by itself.
    likeness = np.abs(np.tensordot(state[steps].T, candidates, 1)).max(2) / len(steps)
    repeats = likeness.max(1) >= 0.99
    state = state[:, ~repeats]
    if not state.size:
        return Finding(None, "the states never change, or only repeat the actions", {})
    kept = _narrowed(state, steps, min(_MAX_FEATURES, len(steps) // 5))
    earlier, before, after = (kept[steps - back] for back in (2, 1, 0))
    # A position and a velocity for each actuator take at least twice the action's values.
    narrow = (after != before).any(0).sum() <= 2 * actuators
    velocities = velocities_in(earlier, before, after, narrow)
    found = by_changes(before, after, candidates, velocities)
    plain = not narrow and not repeats.any()
    # Principal components would hide a value that shows the action.
    if found.shift is None and found.doubt != MIXED and kept is state and plain:
        return by_policy(state, action, inner, velocities != "present") or found
    # If the value left out was the effect of an action, the rest can favour the action before it.
    repeated = SHIFTS[likeness[repeats].argmax(1).max(initial=0)]
    if found.shift is not None and found.shift < repeated and found.scores[found.shift] < _STRONG:
        doubt = f"a shift of {found.shift} fits the changes, but a state repeats a later action"
        return Finding(None, doubt, found.scores)
    return found


def _is_state(name: str, dtype: np.dtype, shape: tuple[int, ...]) -> bool:
    if is_action(name) or name in _NOT_STATE or name.startswith(_NOT_STATE_PREFIXES):
        return False
    pixels = dtype == np.uint8 and len(shape) >= 2
    return dtype.kind in "biuf" and not pixels and 0 < prod(shape) <= _MAX_VALUES


def _is_whole(values: Array) -> bool:
    return values.dtype.kind != "f" or bool((values == values.round()).all())


def _unsure(reason: str) -> Alignment:
    return Alignment("cannot tell", None, reason)


def _first_rows(
    episode: Mapping[str, Array],
    names: list[str],
    limit: int,
    first: dict[str, Array] | None,
) -> dict[str, Array]:
    piece = {}
    for name in names:
        if name not in episode or episode[name].dtype.kind not in "biuf":
            raise SchemaError(
                f"The alignment check needs a numeric column {name!r} in every episode, and one "
                f"has none. Choose columns= from {sorted(episode)}."
            )
        column = episode[name]
        expected = (len(episode[names[0]]), *(first or episode)[name].shape[1:])
        if column.shape != expected:
            raise SchemaError(f"Column {name!r} has shape {column.shape}; expected {expected}.")
        piece[name] = np.array(column[:limit])
    everywhere = np.ones(len(piece[names[0]]), bool)
    piece[HAS_OBSERVATION] = np.array(episode.get(HAS_OBSERVATION, everywhere)[:limit], bool)
    return piece


def _encode(rows: dict[str, Array], names: list[str]) -> Array:
    """Return the columns side by side as floats, with small sets of integers made one-hot."""
    parts = []
    for name in names:
        column = rows[name].reshape(len(rows[name]), prod(rows[name].shape[1:]))
        if column.dtype.kind == "f" or column.shape[1] > 8:
            parts.append(column)
            continue
        for values in column.T:
            kinds = np.unique(values)
            few = 2 < len(kinds) <= _MAX_CATEGORIES
            parts.append(values[:, None] == kinds if few else values[:, None])
    joined = np.hstack(parts, dtype=np.float64)
    return np.where(np.abs(joined) < 1e100, joined, np.nan)


def _standardize(values: Array, rows: Array) -> Array:
    """Give `rows` zero mean and unit variance, dropping what is constant in them."""
    values = values[:, np.ptp(values[rows], axis=0) > 0]
    return cast(Array, (values - values[rows].mean(0)) / np.maximum(values[rows].std(0), 1e-100))


def _narrowed(values: Array, rows: Array, width: int) -> Array:
    """Keep at most `width` principal components."""
    if values.shape[1] <= width:
        return values
    kept = values @ np.linalg.eigh(values[rows].T @ values[rows])[1][:, -width:]
    return cast(Array, kept / kept[rows].std())
