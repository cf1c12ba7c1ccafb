"""Tests whether actions are stored beside the observations that they caused.

An action and the change of state that it caused determine each other, so the states before and
after a step, taken together, give away its action. A policy also ties actions to states, but to
one state each. The score of a shift is therefore what the pair of states tells about the action
beyond what either tells alone. Asking only how well an action predicts the next state would
blame trained policies, whose next action betrays that state.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, Literal, cast

import numpy as np

from collector._args import whole_number
from collector._types import Array
from collector.errors import SchemaError
from collector.schema.columns import FLAGS, HAS_OBSERVATION, is_action, is_observation

if TYPE_CHECKING:
    from collector.dataset.dataset import Dataset

MAX_ROWS = 20_000

_SHIFTS = (-2, -1, 0, 1, 2)  # The outer two only keep their neighbours from winning by default.
_NOT_STATE = {"reward", "discount", "done", HAS_OBSERVATION, *FLAGS}
_NOT_STATE_PREFIXES = ("info/", "log_", "logprob")
_RUN_ROWS = 250
_MAX_VALUES = 512  # in one row of a state column
_MAX_FEATURES = 192
_MAX_CATEGORIES = 64
_MIN_STEPS = 200
_FOLDS = 5
_PENALTIES = (1e-7, 1e-5, 1e-3, 1e-2, 1e-1, 1.0)
_NOISE_FLOOR = 0.02  # A smaller share of the actions' variance is the fit's own error.
_MIN_SCORE = 0.25
_MIN_LEAD = 0.15
_MIN_RATIO = 2.0


@dataclass(frozen=True)
class Alignment:
    """The result of `check_alignment`.

    `shift` says where the action that caused observation t is stored: in row t + shift. It is 0
    if aligned, -1 if the actions are a row early, +1 if late, and None if the check cannot tell.
    `scores` maps each of those shifts to its evidence, from 0 (none) to 1, and is empty if
    there was nothing to test.
    """

    verdict: Literal["aligned", "shifted", "cannot tell"]
    shift: int | None
    reason: str
    scores: dict[int, float] = field(default_factory=dict)
    steps: int = 0
    columns: tuple[str, ...] = ()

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
            found = (n for n, a in episode.items() if _is_state(n, a.dtype, a.shape[1:]))
            states = list(found if columns is None else columns)
            if not actions or not states:
                return _unsure(f"there is no {'state' if actions else 'numeric action'} column")
        pieces.append(_take(episode, states + actions, max_rows, pieces[0] if pieces else None))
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

    action = _standardize(np.where(acted[:, None], action, 0.0), steps, jointly=False)
    state = _standardize(np.where(seen[:, None], state, 0.0), steps, jointly=False)
    if not action.size:
        return _unsure("the actions never change")
    targets = []
    for shift in _SHIFTS:
        at = np.clip(steps + shift, 0, len(action) - 1)
        targets.append(action[at] * (acted[at] & (ahead[steps] >= shift))[:, None])
    # An observation that repeats the previous action would answer the question by itself.
    likeness = np.abs(state[steps].T @ np.hstack(targets)) / len(steps)
    state = state[:, likeness.max(1) < 0.99]
    if not state.size:
        return _unsure("the states never change, or only repeat the actions")
    errors = _fit(state[steps - 1], state[steps], np.stack(targets, 1))
    return _judge(errors, len(steps), tuple(states))


def _is_state(name: str, dtype: np.dtype, shape: tuple[int, ...]) -> bool:
    if is_action(name) or name in _NOT_STATE or name.startswith(_NOT_STATE_PREFIXES):
        return False
    pixels = dtype == np.uint8 and len(shape) >= 2
    return dtype.kind in "biuf" and not pixels and 0 < prod(shape) <= _MAX_VALUES


def _unsure(reason: str) -> Alignment:
    return Alignment("cannot tell", None, reason)


def _take(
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


def _standardize(values: Array, rows: Array | slice, *, jointly: bool) -> Array:
    """Give `rows` zero mean and unit variance, dropping what is constant in them."""
    values = values[:, np.ptp(values[rows], axis=0) > 0]
    values = (values - values[rows].mean(0)) / np.maximum(values[rows].std(0), 1e-100)
    if jointly and values.size:
        variances, axes = np.linalg.eigh(values[rows].T @ values[rows] / len(values[rows]))
        values = values @ (axes / np.sqrt(np.maximum(variances, 0) + 1e-3))[:, -_MAX_FEATURES:]
    return cast(Array, values)


def _fit(before: Array, after: Array, targets: Array) -> list[Array]:
    """Return the `_errors` of guessing actions from the state before, the one after, and both."""
    steps = len(before)
    if before.shape[1] > _MAX_FEATURES:
        axes = np.linalg.eigh(after.T @ after)[1][:, -_MAX_FEATURES:]
        before, after = (state @ axes for state in (before, after))
    waves = min(256, steps // 6)

    def expand(values: Array) -> Array:
        """Add random Fourier features, with which a linear fit follows smooth curves."""
        rng, width = np.random.default_rng(0), values.shape[1]
        weights = rng.normal(size=(width, waves)) * rng.uniform(0.3, 1.5, waves) / np.sqrt(width)
        phases = (values @ weights + rng.uniform(0, 2 * np.pi, waves)).astype(np.float32)
        return np.hstack([np.ones((steps, 1)), values, np.cos(phases)])

    first = expand(before)
    gram = first.T @ first + 1e-4 * steps * np.eye(first.shape[1])
    change = after - before
    surprise = change - first @ np.linalg.solve(gram, first.T @ change)
    surprise = _standardize(surprise, slice(None), jointly=True)
    joint = expand(np.hstack([before, np.tanh(surprise)]))[:, -waves // 2 :]
    pair = np.hstack([first, surprise, joint])
    return [_errors(features, targets) for features in (first, expand(after), pair)]


def _errors(features: Array, targets: Array) -> Array:
    """Return [2, fold, shift]: the held-out error of ridge regression, at its best penalty.

    The second of the two is also told the actions just before and after the one that it guesses.
    Without that, an action that is held for several steps would score at every shift.
    """
    steps, shifts, _ = targets.shape
    flat = targets.reshape(steps, -1)
    folds = list(zip(np.array_split(features, _FOLDS), np.array_split(flat, _FOLDS), strict=True))
    grams, moments = [x.T @ x for x, _ in folds], [x.T @ y for x, y in folds]
    gram, moment, low, high = sum(grams), sum(moments), flat.min(0), flat.max(0)
    solvers = []
    for own_gram, own_moment in zip(grams, moments, strict=True):
        variances, axes = np.linalg.eigh(gram - own_gram)
        solvers.append((np.maximum(variances, 0)[:, None], axes, axes.T @ (moment - own_moment)))
    errors = np.empty((len(_PENALTIES), 2, _FOLDS, shifts))
    for index, penalty in enumerate(_PENALTIES):
        guesses = [
            x @ (axes @ (projected / (variances + penalty * steps)))
            for (x, _), (variances, axes, projected) in zip(folds, solvers, strict=True)
        ]
        misses = targets - np.clip(np.vstack(guesses), low, high).reshape(targets.shape)
        for shift in range(shifts):
            miss = misses[:, shift]
            near = np.hstack([misses[:, k] for k in (shift - 1, shift + 1) if 0 <= k < shifts])
            spread = near.T @ near + 1e-3 * steps * np.eye(near.shape[1])
            for told, rest in enumerate(
                (miss, miss - near @ np.linalg.solve(spread, near.T @ miss))
            ):
                errors[index, told, :, shift] = [p.mean() for p in np.array_split(rest**2, _FOLDS)]
    best = errors.mean(2, keepdims=True).argmin(0, keepdims=True)
    return cast(Array, np.take_along_axis(errors, best, 0)[0])


def _onset(before: Array, after: Array, pair: Array) -> int | None:
    """Return the index of the shift at which an unforeseeable action first leaves a trace.

    Strong motors overwrite the velocities within a step, and then the pair of states tells no
    more than the later one. That cannot be taken for a policy at work if nothing earlier foretells
    the action, the state does not determine it, and the next state has only a fading echo of it.
    """
    unforeseen = before.mean(1).min(0)
    before, after, pair = (errors[0].mean(0) for errors in (before, after, pair))
    for index in range(1, len(_SHIFTS)):
        sudden = unforeseen[index] > 0.93 and 0.1 < pair[index] < before[index] - _MIN_LEAD
        echo = after[index] < after[index - 1] < 0.98 and pair[index - 1] > before[index - 1] - 0.04
        if sudden and echo:
            return index
    return None


def _judge(errors: list[Array], steps: int, columns: tuple[str, ...]) -> Alignment:
    before, after, pair = errors
    alone = np.minimum(before, after)
    folds = ((alone - pair) / (alone + _NOISE_FLOOR)).min(0)
    onset = _onset(before, after, pair)
    if onset is not None:
        folds[:, onset] = (before - pair)[0, :, onset]
    means = np.clip(folds.mean(0), 0, 1)
    best, second = np.argsort(-means, kind="stable")[:2]
    shift = _SHIFTS[best]
    scores = {s: round(float(m), 3) for s, m in zip(_SHIFTS, means, strict=True) if abs(s) < 2}
    doubt = None
    if means[best] < _MIN_SCORE and best != onset:
        doubt = (
            "the state changes say little about the actions at any shift; the policy may be "
            "deterministic, or the states may not show what an action does"
        )
    elif means[best] < max(means[second] + _MIN_LEAD, means[second] * _MIN_RATIO):
        doubt = f"shifts of {shift} and {_SHIFTS[second]} fit about equally well"
    elif (folds.argmax(1) != best).any():
        doubt = "different parts of the data favour different shifts"
    elif shift not in scores:
        doubt = f"the actions fit best at a shift of {shift:+d}, and possibly further"
    if doubt:
        return Alignment("cannot tell", None, doubt, scores, steps, columns)
    reason = {
        -1: "actions are stored one row early: row t holds the action taken from observation t",
        0: "row t holds the action that caused observation t",
        1: "actions are stored one row late, or take effect before they are recorded",
    }[shift]
    return Alignment("shifted" if shift else "aligned", shift, reason, scores, steps, columns)
