"""The alignment check by replay: which shift of the actions gives the stored observations."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np

from collector._args import counted
from collector._types import Array, Arrays
from collector.check.alignment.by_statistics import MEANINGS, Alignment, check_dataset_alignment
from collector.dataset.dataset import Dataset, view_of
from collector.dataset.index_view import StoredEpisode
from collector.run.rebuild import EnvBuilder, describe_failure
from collector.run.replay import observation_leaves, stored_action
from collector.schema import spaces
from collector.schema.columns import HAS_OBSERVATION, Column, is_action, is_observation
from collector.schema.environment import Environment

_EPISODES = 24
#: Rendering makes a step a hundred times as slow.
_RENDERED_EPISODES = 6
_ENVIRONMENTS = 4
#: An episode is replayed for the least number of steps, and for these while several shifts fit.
_HORIZONS = (32, 256, 1024)
_MAX_BYTES = 2**26
#: As a share of the largest change in one step. It allows for rounded actions and other processors.
_TOLERANCE = 1e-3
_MAX_CHOICES = 64
_FITTING_ROUNDS = 12


def check_alignment(
    data: Dataset, env: str | None = None, env_options: Mapping[str, Any] | None = None
) -> Alignment:
    """Replay episodes that have a seed and name their environment, and test the rest by statistics.

    As in `replay`, a dataset cannot name code; the caller's descriptor `env` can.
    """
    index = view_of(data).index
    groups: dict[Environment | None, list[int]] = {}
    for position, part in enumerate(index.parts()):
        stored = part.environment
        if part.seed is not None and part.group is None:
            groups.setdefault(stored, []).append(position)
    named = [e for e in groups if env or (e and (e.spec or e.recipe))]
    named = sorted(named, key=lambda stored: -len(groups[stored]))[:_ENVIRONMENTS]
    found: list[Alignment] = []
    covered: list[int] = []
    failure = "no episode has a seed" if env else ""
    for stored in named:
        positions = groups[stored]
        drawn = np.random.default_rng(0).permutation(positions)[:_EPISODES].tolist()
        try:
            built = EnvBuilder(env, env_options or {}).build(stored)
        except Exception as error:
            if env:
                raise
            failure = describe_failure(error).rstrip(".")
            continue
        with contextlib.closing(built):
            result = _by_replay(built, [view_of(data).episode(position) for position in drawn])
        if result.shift is None:
            failure = result.reason
        else:
            found.append(result)
            covered += positions
    if not found:
        result = check_dataset_alignment(data)
        note = f". Replay could not decide: {failure}" if failure else ""
        return replace(result, reason=result.reason + note)
    if len(covered) < len(data) and not any(result.shift for result in found):
        ids = set(index.ids[covered])
        rest = check_dataset_alignment(data.filter(lambda record: record.id not in ids))
        others = f"the {counted(len(data) - len(covered), 'episode')} that cannot be replayed"
        if rest.shift:
            return replace(rest, reason=f"in {others}, {rest.reason}")
        if rest.shift is None:
            return replace(found[0], reason=f"{found[0].reason}. It says nothing of {others}")
    return next((result for result in found if result.shift), found[0])


def _by_replay(env: gymnasium.Env, episodes: Sequence[StoredEpisode]) -> Alignment:
    present = episodes[0].index.columns.values()
    observed = [c for c in present if is_observation(c) and not c.text and not c.optional]
    # Pictures differ between renderers, so they are compared only where there is nothing else.
    states = [c for c in observed if len(c.shape) < 2 or c.dtype != np.uint8]
    if states != observed:
        observed, episodes = states or observed, episodes[:_RENDERED_EPISODES]
    columns = [*observed, *(c for c in present if is_action(c.name) or c.name == HAS_OBSERVATION)]
    votes: Counter[int] = Counter()
    steps: Counter[int] = Counter()
    fitting = strays = 0
    for episode in episodes:
        shifts, length = _fitting_shifts(env, episode, columns, observed)
        fitting, strays = fitting + bool(shifts), strays + (not shifts)
        if len(shifts) == 1:
            votes[shifts[0]] += 1
            steps[shifts[0]] += length
        if strays > fitting + 2:
            break
    shown = [shift for shift, _ in steps.most_common() if steps[shift] >= _least_steps(env)]
    if strays > fitting or (strays and len(votes) > 1):
        return Alignment("cannot tell", None, "the environment gives other observations")
    shift = next((shift for shift in shown if shift), 0)
    if shift not in shown or (not shift and len(votes) > 1):
        return Alignment("cannot tell", None, "too few steps tell the shifts apart")
    tried = counted(fitting + strays, "episode")
    return Alignment(
        "shifted" if shift else "aligned",
        shift,
        f"{MEANINGS[shift]} (shown by replay, in {votes[shift]} of {tried} tried)",
        {one: round(votes[one] / (fitting + strays), 3) for one in MEANINGS},
        steps[shift],
        tuple(column.name for column in observed),
        "replay",
    )


def _least_steps(env: gymnasium.Env) -> int:
    """A few discrete steps can fit by chance. In many continuous ones, rounding errors grow."""
    return 4 if isinstance(env.action_space, gymnasium.spaces.Box) else 16


def _fitting_shifts(
    env: gymnasium.Env, episode: StoredEpisode, columns: list[Column], observed: list[Column]
) -> tuple[list[int], int]:
    """Return the shifts with which an episode replays, and for how many steps they were tried."""
    shifts, length = list(MEANINGS), 0
    most = max(2, _MAX_BYTES // max(1, sum(column.row_bytes for column in columns)))
    for horizon in (_least_steps(env), *_HORIZONS):
        # The last step is left out, since a shift by a row loses its action.
        longer = min(horizon, most, episode.rows - 2)
        if len(shifts) < 2 or longer <= length:
            break
        trial = _Trial(env, episode, episode.read(columns, 0, longer + 2), observed)
        shifts, length = trial.fitting(shifts), longer
    return shifts, length


class _Trial:
    """The first rows of one episode. The last of them only supplies an action."""

    def __init__(
        self, env: gymnasium.Env, episode: StoredEpisode, rows: Arrays, observed: list[Column]
    ) -> None:
        self._env, self._seed, self._rows = env, episode.part.seed, rows
        self._count = len(next(iter(rows.values()))) - 2
        self._tolerances = {column.name: _tolerance(rows[column.name]) for column in observed}

    def fitting(self, shifts: list[int]) -> list[int]:
        def actions(shift: int) -> list[Arrays]:
            return [self._action(row + shift) for row in range(1, self._count + 1)]

        found = [shift for shift in shifts if shift >= 0 and self._fits(actions(shift))]
        if -1 in shifts:
            # Row 0 holds no action, so data that is a row early has lost its first one.
            firsts = [self._action(1 + found[0])] if found else self._first_actions()
            if any(self._fits([first, *actions(-1)[1:]]) for first in firsts):
                found.append(-1)
        return found

    def _action(self, row: int) -> Arrays:
        return {name: column[row, ...] for name, column in self._rows.items() if is_action(name)}

    def _errors(self, actions: Sequence[Arrays]) -> Iterator[Array]:
        """Yield, for the reset and each step, how far each value is off, in its tolerances."""
        env, space = self._env, self._env.observation_space
        for row, action in enumerate([None, *actions]):
            if action is None:
                observation, done = env.reset(seed=self._seed)[0], False
            elif done:
                raise EOFError("The episode has ended.")
            else:
                observation, _, *ending, _ = env.step(
                    stored_action(env.action_space, "action", action)
                )
                done = any(ending)
            if HAS_OBSERVATION not in self._rows or self._rows[HAS_OBSERVATION][row]:
                values = dict(observation_leaves(space, spaces.root_name(space), observation))
                yield _difference(values, self._rows, row, self._tolerances)

    def _fits(self, actions: Sequence[Arrays]) -> bool:
        try:
            return all((np.abs(error) <= 1).all() for error in self._errors(actions))
        except Exception:  # An environment may refuse an action from the wrong row.
            return False

    def _first_actions(self) -> Iterator[Arrays]:
        """Yield actions that may have led to row 1."""
        yield self._action(0)
        space = self._env.action_space
        if not self._fits([]):
            return
        if isinstance(space, gymnasium.spaces.Discrete) and space.n <= _MAX_CHOICES:
            yield from ({"action": np.array(space.start + n)} for n in range(space.n))
        elif isinstance(space, gymnasium.spaces.Box) and space.low.size <= _MAX_CHOICES:
            for row in (1, 0):
                with contextlib.suppress(Exception):
                    yield {"action": self._solve(space, self._rows["action"][row])}

    def _solve(self, space: gymnasium.spaces.Box, start: Array) -> Array:
        """Find the action that leads to row 1, by Gauss-Newton steps within the space's bounds."""
        low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
        reach = np.where(np.isfinite(high - low), high - low, 1) * 1e-3

        def typed(values: Array) -> Array:
            return values.reshape(start.shape).astype(start.dtype)

        def miss(values: Array) -> Array:
            return list(self._errors([{"action": typed(values)}]))[1]

        best = np.clip(start.ravel().astype(float), low, high)
        error = miss(best)
        for _ in range(_FITTING_ROUNDS):
            nudges = np.where(best + reach > high, -reach, reach)
            slopes = np.array([miss(best + nudge) - error for nudge in np.diag(nudges)]).T / nudges
            step = np.linalg.lstsq(slopes, -error, rcond=None)[0]
            tries = (np.clip(best + share * step, low, high) for share in (1, 0.5, 0.1))
            better = ((x, e) for x in tries if (e := miss(x)) @ e < 0.99 * (error @ error))
            if (improved := next(better, None)) is None:
                break
            best, error = improved
            if np.abs(error).max() < 1e-3:
                break
        return typed(best)


def _tolerance(rows: Array) -> float:
    if rows.dtype.kind != "f":
        return 0.5
    with np.errstate(all="ignore"):
        values = np.nan_to_num(rows.astype(np.float64), posinf=0, neginf=0)
        rounding = float(np.finfo(rows.dtype).eps) * np.abs(values).max(initial=0)
        return float(_TOLERANCE * np.abs(np.diff(values, axis=0)).max(initial=1e-30) + rounding)


def _difference(
    values: Mapping[str, Any], rows: Arrays, row: int, tolerances: Mapping[str, float]
) -> Array:
    parts = []
    for name, tolerance in tolerances.items():
        stored = rows[name][row].astype(np.float64)
        found = np.asarray(values[name], np.float64).reshape(stored.shape)
        same = (found == stored) | (np.isnan(found) & np.isnan(stored))
        with np.errstate(all="ignore"):
            parts.append(np.where(same, 0, (found - stored) / tolerance).ravel())
    return np.concatenate(parts)
