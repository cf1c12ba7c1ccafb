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
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np

from collector._args import whole_number
from collector._types import Array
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

_SHIFTS = range(-3, 4)  # The outer ones only keep their neighbours from winning by default.
_NOT_STATE = {"reward", "discount", "done", HAS_OBSERVATION, *FLAGS}
_NOT_STATE_PREFIXES = ("info/", "log_", "logprob")
_RUN_ROWS = 250
_MAX_VALUES = 512  # in one row of a state column
_MAX_FEATURES = 192
_MAX_CATEGORIES = 64
_MIN_STEPS = 200
_FOLDS = 5
#: A smaller share of the actions' variance is the fit's own error.
_NOISE_FLOOR = 1e-4
#: A verdict needs one of these: the least gain, and how many times that of any other shift.
_ENOUGH = ((0.015, 3.5), (0.15, 2.0), (0.8, 1.5))
#: States that may lack velocities favour a neighbouring shift, so more is asked of them.
_ENOUGH_WITHOUT_VELOCITIES = ((1.0, 2.5),)
_MAX_MEMORY = 0.1
#: How much better, in log variance, a state may foretell the action after the one taken from it.
_MAX_FORESIGHT = 0.4
_MIN_DEVIATIONS = 8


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

    action = _standardize(np.where(acted[:, None], action, 0.0), steps)
    state = _standardize(np.where(seen[:, None], state, 0.0), steps)
    if not action.size:
        return _unsure("the actions never change")
    action = _narrowed(action, steps, _MAX_CATEGORIES)
    targets = []
    for shift in _SHIFTS:
        at = np.clip(steps + shift, 0, len(action) - 1)
        targets.append(action[at] * (acted[at] & (ahead[steps] >= shift))[:, None])
    # An observation that repeats the previous action would answer the question by itself.
    likeness = np.abs(state[steps].T @ np.hstack(targets)) / len(steps)
    state = state[:, likeness.max(1) < 0.99]
    if not state.size:
        return _unsure("the states never change, or only repeat the actions")
    state = _narrowed(state, steps, min(_MAX_FEATURES, len(steps) // 5))
    candidates = np.stack(targets, 1)
    earlier, before, after = (state[steps - back] for back in (2, 1, 0))
    # A position and a velocity for each actuator take at least twice the action's values.
    narrow = state.shape[1] <= 2 * sum(rows[name][0].size for name in actions)
    partial = narrow or _memory(earlier, before, after - before) > _MAX_MEMORY
    # The standard deviation of a gain that is only chance.
    chance = np.sqrt(2 * state.shape[1] / action.shape[1]) / len(steps)
    best, reason, scores = _judge(*_gains(before, after, candidates), partial, chance)
    verdict: Any = {None: "cannot tell", 0: "aligned"}.get(best, "shifted")
    return Alignment(verdict, best, reason, scores, len(steps), tuple(states))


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


def _residuals(features: Array, targets: Array) -> tuple[Array, float]:
    """Return what a linear fit leaves of `targets`, and the degrees of freedom that it used."""
    features = np.hstack([np.ones((len(features), 1)), features])
    variances, axes = np.linalg.eigh(features.T @ features)
    variances = np.maximum(variances, 0)
    damped = 1 / (variances + 1e-8 * len(features))
    weights = (axes * damped) @ (axes.T @ (features.T @ targets))
    return targets - features @ weights, float(variances @ damped)


def _with_waves(values: Array, count: int) -> Array:
    """Add random Fourier features, with which a linear fit follows smooth curves."""
    rng, width = np.random.default_rng(0), values.shape[1]
    weights = rng.normal(size=(width, count)) * rng.uniform(0.3, 1.5, count) / np.sqrt(width)
    phases = (values @ weights + rng.uniform(0, 2 * np.pi, count)).astype(np.float32)
    return np.hstack([values, np.cos(phases)])


def _gains(before: Array, after: Array, actions: Array) -> tuple[Array, Array]:
    """Return [told, 1 + fold, shift]: what the pair of states tells beyond the better one alone.

    A gain is the logarithm of the factor by which the actions' unexplained variance shrinks. It is
    averaged over a linear fit, which finds simple physics under any policy, and two curved ones.
    Also returns, by shift, the log variance that the state before the step leaves unexplained.
    """
    steps, width = before.shape
    flat, gains, unforeseen = actions.reshape(steps, -1), [], []
    for waves in (0, min(64, steps // 12), min(256, steps // 5)):
        added = []
        for one, other in ((before, after), (after, before)):
            left, used = _residuals(_with_waves(one, waves), np.hstack([other, flat]))
            rest, more = _residuals(left[:, :width], left[:, width:])
            alone = _spreads(left[:, width:], 1 - used / steps)
            if one is before:
                unforeseen.append(alone[0, 0])
            added.append(alone - _spreads(rest, 1 - (used + more - 1) / steps))
        gains.append(np.minimum(*added))
    return np.mean(gains, 0), np.mean(unforeseen, 0)


def _spreads(residuals: Array, freedom: float) -> Array:
    """Return [told, 1 + fold, shift]: the log variance of each shift's residuals, all rows first.

    With `told`, what the actions just before and after explain is taken out. An action that is
    held for several steps then scores at one shift only.
    """
    folds = np.array_split(residuals, _FOLDS)
    spreads = np.array([fold.T @ fold / len(fold) for fold in folds]) / freedom
    spreads = np.concatenate([spreads.mean(0, keepdims=True), spreads])
    spreads += _NOISE_FLOOR * np.eye(residuals.shape[1])
    places = np.arange(residuals.shape[1]).reshape(len(_SHIFTS), -1)

    def volume(shifts: list[int]) -> Array:
        chosen = places[shifts].ravel()
        return cast(Array, np.linalg.slogdet(spreads[:, chosen[:, None], chosen])[1])

    volumes = []
    for at in range(len(_SHIFTS)):
        near = [k for k in (at - 1, at + 1) if 0 <= k < len(_SHIFTS)]
        volumes.append([volume([at]), volume([at, *near]) - volume(near)])
    return cast(Array, np.moveaxis(np.array(volumes), 0, -1) / places.shape[1])


def _memory(earlier: Array, before: Array, change: Array) -> float:
    """The least share of any value's change that only the state two rows back explains.

    It is large if every value moves on by a velocity that the states leave out.
    """
    change = change[:, change.var(0) > 1e-10]
    steps, width = earlier.shape
    left, used = _residuals(before, np.hstack([earlier, change]))
    rest, more = _residuals(left[:, :width], left[:, width:])
    if not change.size or used + more >= steps:
        return 0.0
    without = (left[:, width:] ** 2).sum(0) / (steps - used)
    return float(((without - (rest**2).sum(0) / (steps - used - more)) / change.var(0)).min())


def _judge(
    gains: Array, unforeseen: Array, partial: bool, chance: float
) -> tuple[int | None, str, dict[int, float]]:
    (plain, *folds), told = gains[0], gains[1, 0]
    best, second = np.argsort(-plain, kind="stable")[:2]
    shift, gain = _SHIFTS[best], plain[best]
    scores = {s: round(float(1 - np.exp(-max(0, plain[_SHIFTS.index(s)]))), 3) for s in MEANINGS}
    lead = gain / max(plain[second], 1e-3)
    told_lead = told[best] / max(np.delete(told, best).max(), 1e-3)
    enough = _ENOUGH_WITHOUT_VELOCITIES if partial else _ENOUGH
    clear = told_lead > 1.3 and any(gain > least and lead > ratio for least, ratio in enough)
    held = told[best] > (1.0 if partial else 0.15) and told_lead > 8 and lead > 1.5
    if gain < max(_ENOUGH[0][0], _MIN_DEVIATIONS * chance):
        doubt = (
            "the state changes say little about the actions at any shift; the policy may be "
            "deterministic, or the states may not show what an action does"
        )
    elif not (clear or held):
        doubt = f"shifts of {shift} and {_SHIFTS[second]} fit about equally well"
        if partial:
            doubt = "the states may lack velocities, and then show an action over several rows"
    elif any(fold.max() > fold[best] + max(gain / 2, 40 * chance) for fold in folds):
        doubt = "different parts of the data favour different shifts"
    elif shift not in MEANINGS:
        doubt = f"the actions fit best at a shift of {shift:+d}, and possibly further"
    elif unforeseen[best + 1] < unforeseen[best] - _MAX_FORESIGHT:
        doubt = f"a shift of {shift} fits the changes, but the policy seems to act a row later"
    else:
        return shift, MEANINGS[shift], scores
    return None, doubt, scores
