"""Finds the shift at which the actions fit the changes of state.

An action and the change of state that it caused determine each other, so the states before and
after a step, taken together, give away its action. A policy also ties actions to states, but to
one state each. The score of a shift is therefore what the pair of states tells about the action
beyond what either tells alone. Asking only how well an action predicts the next state would
blame trained policies, whose next action betrays that state.
"""

from typing import Literal, cast

import numpy as np

from collector._types import Array
from collector.check.alignment.fits import (
    FOLDS,
    MIXED,
    SHIFTS,
    Finding,
    residuals,
    scores_of,
    unexplained,
    with_waves,
)

Velocities = Literal["present", "unclear", "few values", "missing"]

#: A smaller share of the actions' variance is the fit's own error.
_NOISE_FLOOR = 1e-4
#: A verdict needs one of these: the least gain, and how many times that of any other shift.
#: States that may lack velocities favour a neighbouring shift, so more is asked of them.
_ENOUGH = {
    "present": ((0.015, 3.5), (0.15, 2.0), (0.8, 1.5)),
    "unclear": ((1.0, 2.5), (1.5, 1.7)),
    "few values": ((1.0, 2.5),),
    "missing": ((1.0, 2.5),),
}
#: The lead with which the most flexible fit decides alone.
_CURVED_LEAD = {"present": 2.5, "unclear": 10, "few values": 60}
_MAX_MEMORY = 0.1
#: How much better, in log variance, a state may foretell the action after the one taken from it.
_MAX_FORESIGHT = 0.4
#: How much better it may give away one action than both its neighbours, if the pair adds little.
_MAX_CONTRAST = 1.5
_MIN_DEVIATIONS = 8


def by_changes(before: Array, after: Array, actions: Array, velocities: Velocities) -> Finding:
    """Test `actions`, [step, shift, value], against the states around each step."""
    added, unforeseen = _gains(before, after, actions)
    gains = added.min(1)
    # The standard deviation of a gain that is only chance.
    chance = np.sqrt(2 * before.shape[1] / actions.shape[2]) / len(actions)
    by_fold, curved, forward = gains.mean(0)[0], gains[-1].mean(0), added[-1, 0, 1]
    doubt = _doubt(by_fold[0], gains.mean(0)[1, 0], velocities, chance)
    if doubt and velocities != "missing":
        lead = _lead(curved[0], chance)
        agreed = (gains[-1, :, 0].argmax(1) == curved[0].argmax()).all()
        if agreed and lead > _CURVED_LEAD[velocities] and _is_unopposed(curved[0], unforeseen):
            doubt, by_fold = "", curved
        elif velocities == "present" and _switches_show(
            before, actions, forward[0], by_fold[0], chance
        ):
            doubt, by_fold = "", forward
    best, gain = int(by_fold[0].argmax()), by_fold[0].max()
    shift = SHIFTS[best]
    if gain < max(_ENOUGH["present"][0][0], _MIN_DEVIATIONS * chance):
        doubt = (
            "the state changes say little about the actions at any shift; the policy may be "
            "deterministic, or the states may not show what an action does"
        )
    elif doubt:
        pass
    elif (by_fold.max(1) > by_fold[:, best] + max(gain / 2, 40 * chance)).any():
        doubt = MIXED
    elif abs(shift) > 1:
        doubt = f"the actions fit best at a shift of {shift:+d}, and possibly further"
    elif unforeseen[best + 1] < unforeseen[best] - _MAX_FORESIGHT:
        doubt = f"a shift of {shift} fits the changes, but the policy seems to act a row later"
    elif gain < 0.3 and unforeseen[[best - 1, best + 1]].min() > unforeseen[best] + _MAX_CONTRAST:
        doubt = "one state gives away each action, which may have led to it or been taken from it"
    return Finding(None if doubt else shift, doubt, scores_of(by_fold[0]))


def velocities_in(earlier: Array, before: Array, after: Array, narrow: bool) -> Velocities:
    """Guess whether the states hold velocities. They are `narrow` if they have few values.

    Without them, the state two rows back explains a share of every value's change that `before`
    does not. If only a linear fit finds that, it may come from curved physics.
    """
    change = after - before
    change = change[:, change.var(0) > 1e-10]

    def has_memory(known: Array) -> bool:
        gain = unexplained(known, change) - unexplained(np.hstack([known, earlier]), change)
        return bool(change.size and (gain.mean(0) / change.var(0)).min() > _MAX_MEMORY)

    if not has_memory(before):
        return "few values" if narrow else "present"
    curved = with_waves(before, min(64, len(before) // 12))
    return "missing" if narrow or has_memory(curved) else "unclear"


def _gains(before: Array, after: Array, actions: Array) -> tuple[Array, Array]:
    """Return [fit, side, told, 1 + fold, shift]: what one state of a pair adds to the other.

    A gain is the logarithm of the factor by which the actions' unexplained variance shrinks. Side 0
    adds the state after the step, and side 1 that before it. The first fit is linear, and finds
    simple physics under any policy. The other two are curved.
    Also returns, by shift, the log variance that the state before the step leaves unexplained.
    """
    steps, width = before.shape
    flat, gains, unforeseen = actions.reshape(steps, -1), [], []
    for waves in (0, min(64, steps // 12), min(256, steps // 5)):
        added = []
        for one, other in ((before, after), (after, before)):
            left, used = residuals(with_waves(one, waves), np.hstack([other, flat]))
            rest, more = residuals(left[:, :width], left[:, width:])
            alone = _spreads(left[:, width:], 1 - used / steps)
            if one is before:
                unforeseen.append(alone[0, 0])
            added.append(alone - _spreads(rest, 1 - (used + more - 1) / steps))
        gains.append(added)
    return np.array(gains), np.mean(unforeseen, 0)


def _spreads(errors: Array, freedom: float) -> Array:
    """Return [told, 1 + fold, shift]: the log variance of each shift's residuals, all rows first.

    With `told`, what the actions just before and after explain is taken out. An action that is
    held for several steps then scores at one shift only.
    """
    folds = np.array_split(errors, FOLDS)
    spreads = np.array([fold.T @ fold / len(fold) for fold in folds]) / freedom
    spreads = np.concatenate([spreads.mean(0, keepdims=True), spreads])
    spreads += _NOISE_FLOOR * np.eye(errors.shape[1])
    places = np.arange(errors.shape[1]).reshape(len(SHIFTS), -1)

    def volume(shifts: list[int]) -> Array:
        chosen = places[shifts].ravel()
        return cast(Array, np.linalg.slogdet(spreads[:, chosen[:, None], chosen])[1])

    volumes = []
    for at in range(len(SHIFTS)):
        near = [k for k in (at - 1, at + 1) if 0 <= k < len(SHIFTS)]
        volumes.append([volume([at]), volume([at, *near]) - volume(near)])
    return cast(Array, np.moveaxis(np.array(volumes), 0, -1) / places.shape[1])


def _lead(gains: Array, chance: float) -> float:
    """How many times the best gain is the second best."""
    second, best = np.sort(gains)[-2:]
    return float(best / (max(second, 0) + chance + 1e-3))


def _doubt(plain: Array, told: Array, velocities: Velocities, chance: float) -> str:
    """Say why the mean gains of the three fits favour no shift clearly, or return ""."""
    best, second = np.argsort(-plain, kind="stable")[:2]
    lead = plain[best] / max(plain[second], 1e-3)
    told_lead = told[best] / max(np.delete(told, best).max(), 1e-3)
    enough, partial = _ENOUGH[velocities], velocities != "present"
    clear = told_lead > 1.3 and any(plain[best] > least and lead > ratio for least, ratio in enough)
    held = told[best] > (1.0 if partial else 0.15) and told_lead > 8 and lead > 1.5
    if (clear or held) and plain[best] > _MIN_DEVIATIONS * chance:
        return ""
    if partial:
        return "the states may lack velocities, and then show an action over several rows"
    return f"shifts of {SHIFTS[best]} and {SHIFTS[second]} fit about equally well"


def _is_unopposed(gains: Array, unforeseen: Array) -> bool:
    """Whether no state gives away the action of another shift much better than that of the best.

    The errors of a curved fit to such a tie can pass for a gain.
    """
    return bool(unforeseen[gains.argmax()] - unforeseen[1:-1].min() < 0.6)


def _switches_show(
    before: Array, actions: Array, forward: Array, pair: Array, chance: float
) -> bool:
    """Whether actions are held, switch regardless of the state, and first show at one shift.

    Strong motors make the state before a step matter little, so the gain of the pair is small.
    `forward` is the gain from the state after the step alone. A policy could earn that too, but its
    switches would follow from the earlier state.
    """
    best = int(forward.argmax())
    if abs(SHIFTS[best]) > 1 or pair[best] < _MIN_DEVIATIONS * chance:
        return False
    action, previous = actions[:, best], actions[:, best - 1]
    if (action == previous).all(1).mean() < 0.5:
        return False
    blind, seeing = (
        unexplained(known, action).mean() + _NOISE_FLOOR
        for known in (previous, np.hstack([previous, before]))
    )
    later = max(forward[best + 1 :].max(), np.log(blind / seeing), 0) + chance
    return bool(forward[best] > max(0.1, 4 * later, 1.3 * forward[:best].max()))
