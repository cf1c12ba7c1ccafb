"""Finds the shift of the actions by counting, where states and actions take few values.

Each shift is a model of the same rows: a table for the policy and a table for the transitions.
Its evidence is how much more probable the tables make the rows, in nats. Rows are predicted in
order from the counts before them, so a table gains nothing by its size.
"""

import numpy as np

from collector._types import Array
from collector.check.alignment.fits import FOLDS, MIXED, SHIFTS, Finding, scores_of

_SHIFTS = range(-2, 3)
#: How many rows the prior of a table counts as. The best of these is taken.
_PRIOR_ROWS = (0.5, 2, 8, 32)
#: Odds of about a thousand to one.
_MARGIN = 7
_STEPS_PER_STATE = 5


def by_tables(state: Array, action: Array, steps: Array, known: Array) -> Finding | None:
    """Test the rows `steps`, or return None if there are too many states or actions for a table.

    `known` is [step, shift]: whether the episode has an action, from 3 rows back to 3 ahead.
    """
    state, action = _numbered(state), _numbered(action)
    if max(state.max(), action.max()) >= len(steps) / _STEPS_PER_STATE:
        return None
    found = _test(state, action, steps, known)
    if found.shift is not None:
        for fold in np.array_split(np.arange(len(steps)), FOLDS):
            if _test(state, action, steps[fold], known[fold]).shift not in (None, found.shift):
                return Finding(None, MIXED, found.scores)
    return found


def _test(state: Array, action: Array, steps: Array, known: Array) -> Finding:
    before, after = state[steps - 1], state[steps]
    near = np.clip(steps[:, None] + np.array(SHIFTS), 0, len(action) - 1)
    actions = np.where(known, action[near], action.max() + 1).T
    effects = np.array([_gain(after, before, taken) for taken in actions[1:-1]])
    rows = effects + [_policy_gain(before, *actions[at : at + 2]) for at in range(len(_SHIFTS))]
    # What each state of the pair tells about the action beyond the other.
    pairs = np.minimum(effects.sum(1), [_gain(before, after, a).sum() for a in actions[1:-1]])
    pairs[(pairs < 1) | (effects.sum(1) < _MARGIN)] = 0
    if pairs[1:-1].any():
        best, doubt = _by_evidence(rows, pairs, np.flatnonzero(known[:, :-1].all(1)))
        gains = np.where(pairs > 0, effects.mean(1), 0)
    else:
        errors = np.array([_error(before, taken) for taken in actions[1:-1]])
        best, gains = int(errors.argmin()), np.log(errors.max() / errors)
        # An action that goes with a single state led to it or was taken from it. Only if that state
        # is two rows back do both readings say that the actions are late.
        late = _SHIFTS[best] == 1 and errors[best] < min(0.15, np.sort(errors)[1] / 2)
        doubt = "" if late else "the actions go with single states at most, as cause or as effect"
    situation = _joined(before, actions[best + 1])
    past = max(_gain(after, situation, one).sum() for one in (state[steps - 2], actions[best]))
    if past > _MARGIN and not doubt:
        doubt = "the next state also depends on earlier rows, so the states may lack velocities"
    return Finding(None if doubt else _SHIFTS[best], doubt, scores_of(gains))


def _by_evidence(rows: Array, pairs: Array, inner: Array) -> tuple[int, str]:
    """Return the place of the best shift in `rows`, [shift, step], and any doubt about it.

    The outer shifts have an action only in the `inner` steps.
    """
    best = 1 + int(np.where(pairs > 0, rows.sum(1), -np.inf)[1:-1].argmax())
    # A policy gives the next shift nearly the same evidence, but no gain from the pair of states.
    rivals = (pairs > 0) | (pairs[best] < _MARGIN)
    rivals[best] = False
    for at in np.flatnonzero(rivals):
        leads = rows[best] - rows[at]
        if abs(_SHIFTS[at]) > 1:
            if leads[inner].sum() < -_MARGIN:
                return best, f"the actions fit better at a shift of {_SHIFTS[at]:+d}"
        elif leads.sum() < _MARGIN:
            return best, f"shifts of {_SHIFTS[best]} and {_SHIFTS[at]} fit about equally well"
    return best, ""


def _error(before: Array, taken: Array) -> float:
    """Return the share of the actions that are not the most frequent one in their state."""
    pairs, most = _joined(before, taken), np.zeros(before.max() + 1)
    np.maximum.at(most, before, np.bincount(pairs)[pairs])
    return float(1 - most.sum() / (len(taken) + 1))


def _policy_gain(before: Array, previous: Array, taken: Array) -> Array:
    """Return what the state tells about each action beyond the action before it."""
    nothing = np.zeros_like(taken)
    instead = _gain(taken, nothing, before) - _gain(taken, nothing, previous)
    return max(_gain(taken, previous, before), instead, key=np.sum)


def _gain(outcome: Array, given: Array, added: Array) -> Array:
    """Return, by row, how much `added` raises the log probability of `outcome` beyond `given`."""
    pairs, cells = _joined(given, outcome), _joined(given, added)
    prior = np.bincount(pairs)[pairs] / np.bincount(given)[given]
    hits, tries = _times_before(_joined(cells, outcome)), _times_before(cells)
    gains = (np.log((hits / prior + rows) / (tries + rows)) for rows in _PRIOR_ROWS)
    best: Array = max(np.zeros(len(outcome)), *gains, key=np.sum)
    return best


def _numbered(values: Array) -> Array:
    """Number the distinct rows."""
    numbers: dict[bytes, int] = {}
    return np.array([numbers.setdefault(row.tobytes(), len(numbers)) for row in values])


def _joined(first: Array, second: Array) -> Array:
    """Number the pairs of values that occur."""
    return np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]


def _times_before(values: Array) -> Array:
    """Return how often each value has occurred in the rows before it."""
    order = np.argsort(values, kind="stable")
    counts = np.empty(len(values))
    counts[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return counts
