"""Finds the shift at which a deterministic policy took each action from the state before it.

An action can also be read from the state that it led to: from an accelerometer, a fast servo or a
copy in the observation. Correct data then looks a row early. So a close fit is not enough, and the
tie between state and action must also be of a kind that an effect does not produce.
"""

import numpy as np

from collector._types import Array
from collector.check.alignment.fits import (
    FOLDS,
    Finding,
    scores_of,
    unexplained,
    with_waves,
)

_SHIFTS = range(-2, 3)
_MIN_STEPS = 200
_MAX_STEPS = 3_000
# These are logarithms of shares of variance, and of their ratios.
_DETERMINED = -3.5
_NEARLY_DETERMINED = -3.0
_MIN_CONTRAST = 0.6
_NOISE_FLOOR = 1e-9


def by_policy(state: Array, action: Array, steps: Array, partial: bool) -> Finding | None:
    """Test the rows `steps`, each of which has two actions and three states behind, and two ahead.

    With `partial`, the states may lack velocities. Returns None without a verdict.
    """
    if len(steps) < _MIN_STEPS:
        return None
    steps = steps[:: -(-len(steps) // _MAX_STEPS)]
    waves = min(300, len(steps) // 3)
    actions = np.stack([action[steps + shift] for shift in _SHIFTS], 1)
    errors = unexplained(with_waves(state[steps - 1], waves), actions.reshape(len(steps), -1))
    errors = errors.reshape(actions.shape).mean(2)
    spreads = _log(errors.mean(0))
    best = int(spreads.argmin())
    second = np.delete(spreads, best).min()
    contrast = second - spreads[best]
    if abs(_SHIFTS[best]) > 1 or spreads[best] > _DETERMINED or contrast < _MIN_CONTRAST:
        return None
    folds = _log(np.array([fold.mean(0) for fold in np.array_split(errors, FOLDS)]))
    if (folds[:, best] - folds.min(1) > contrast / 2).any():
        return None
    earlier, source, later = (state[steps + offset] for offset in (-2, -1, 0))
    taken = actions[:, best]
    if _follows_noise(earlier, source, taken, waves, contrast) or (
        not partial and second < _NEARLY_DETERMINED and _acts_next(earlier, source, later, taken)
    ):
        return Finding(_SHIFTS[best], "", scores_of(spreads.max() - spreads))
    return None


def _log(variances: Array) -> Array:
    logs: Array = np.log(variances + _NOISE_FLOOR)
    return logs


def _follows_noise(
    earlier: Array, source: Array, taken: Array, waves: int, contrast: float
) -> bool:
    """Whether the action follows from what is new in `source`, but determines no value of it.

    That is so if a policy reads many noisy sensors. An action that can be read from its effect
    either explains some value of the state about as well as the state explains the action, or is
    much easier to foresee than the state.
    """
    known = with_waves(earlier, waves)
    both = np.hstack([known, with_waves(taken, min(16, len(taken) // 20))])
    noise, surprise = (_log(unexplained(known, one).mean(0)) for one in (source, taken))
    gains = noise - _log(unexplained(both, source).mean(0))
    follows = contrast > 0.75 and surprise.mean() > np.median(noise) - 1.3
    return bool(follows and gains.max() < 0.35 * contrast)


def _acts_next(earlier: Array, source: Array, later: Array, taken: Array) -> bool:
    """Whether the action is a curved function of `source`, and shows linearly in the next state.

    Effects are nearly linear in the action. What a line through `source` leaves of the action is
    thus explained better by the state that the action led to than by the one before.
    """
    alone, with_earlier, with_later = (
        float(_log(unexplained(np.hstack(states), taken).mean(0)).mean())
        for states in ([source], [source, earlier], [source, later])
    )
    return alone > _NEARLY_DETERMINED and alone - with_later > 1.15 * (alone - with_earlier) + 0.02
