"""Wrappers that change actions, or when an episode ends."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium import spaces as gym_spaces
from gymnasium.utils import RecordConstructorArgs
from gymnasium.wrappers import TimeLimit, TransformAction

from collector import _args
from collector._types import Array
from collector.envs._common import Reset, Step
from collector.errors import UsageError


class ActionRepeat(gymnasium.Wrapper, RecordConstructorArgs):
    """Send each action `amount` times, or until the episode ends, and sum the rewards.

    The observation and the info are those of the last inner step.
    """

    def __init__(self, env: gymnasium.Env, amount: int) -> None:
        self.amount = _args.whole_number("amount", amount)
        RecordConstructorArgs.__init__(self, amount=self.amount)
        gymnasium.Wrapper.__init__(self, env)
        if env.metadata.get("render_fps"):
            self.metadata = {**env.metadata, "render_fps": env.metadata["render_fps"] / amount}

    def step(self, action: Any) -> Step:
        total: Any = np.float64(0)
        for _ in range(self.amount):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total = total + reward
            if terminated or truncated:
                break
        return observation, total if total.ndim else float(total), terminated, truncated, info


class NormalizeActions(TransformAction):
    """Take actions in [-1, 1] and scale them to the environment's bounds.

    Values outside [-1, 1] are clipped. A dimension that lacks either bound is left as it is.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        RecordConstructorArgs.__init__(self)
        inner = env.action_space
        if not isinstance(inner, gym_spaces.Box) or inner.low.dtype.kind != "f":
            raise UsageError(f"NormalizeActions needs a Box of floats for actions, got {inner}.")
        self._inner = inner
        self._bounded = np.isfinite(inner.low) & np.isfinite(inner.high)
        low = np.where(self._bounded, inner.low, -1).astype(np.float64)
        high = np.where(self._bounded, inner.high, 1).astype(np.float64)
        self._centre, self._radius = low / 2 + high / 2, high / 2 - low / 2
        space = gym_spaces.Box(
            np.where(self._bounded, -1, inner.low),
            np.where(self._bounded, 1, inner.high),
            dtype=inner.low.dtype.type,
        )
        TransformAction.__init__(self, env, self._scale, space)

    def _scale(self, action: Any) -> Array:
        inner = self._inner
        action = _shaped(action, inner)
        scaled = np.clip(self._centre + self._radius * action, inner.low, inner.high)
        return cast(Array, np.where(self._bounded, scaled, action).astype(inner.dtype))


def _shaped(action: Any, space: gymnasium.Space[Any]) -> Array:
    array = np.asarray(action)
    if array.shape != space.shape:
        raise UsageError(f"Expected an action of shape {space.shape}, got {array.shape}.")
    return array


class PadActions(TransformAction):
    """Take actions of a space that covers all of `spaces`, so that tasks can share a dataset.

    Every task that is given the same `spaces` gets the same action space. Boxes are padded to the
    largest shape, with the widest bounds in each dimension; the environment gets its own leading
    dimensions, clipped to its own bounds. For Discrete spaces, an action that the environment lacks
    becomes its first action, which is the no-op in Atari.
    """

    def __init__(self, env: gymnasium.Env, spaces: Sequence[gymnasium.Space[Any]]) -> None:
        RecordConstructorArgs.__init__(self, spaces=list(spaces))
        every: list[Any] = [env.action_space, *spaces]
        self._inner = every[0]
        if all(isinstance(space, gym_spaces.Discrete) for space in every):
            start = min(int(space.start) for space in every)
            stop = max(int(space.start + space.n) for space in every)
            padded = gym_spaces.Discrete(stop - start, start=start)
            TransformAction.__init__(self, env, self._choose, padded)
        elif all(
            isinstance(space, gym_spaces.Box) and len(space.shape) == len(self._inner.shape)
            for space in every
        ):
            TransformAction.__init__(self, env, self._cut, _covering_box(every))
        else:
            raise UsageError(
                "PadActions needs action spaces that are all Discrete, or all Boxes with the same "
                f"number of axes, got {every}."
            )

    def _choose(self, action: Any) -> Any:
        start, space = self._inner.start, self.action_space
        if not space.contains(int(action)):
            raise UsageError(f"Expected an action in {space}, got {action!r}.")
        return action if start <= action < start + self._inner.n else start

    def _cut(self, action: Any) -> Array:
        inner = self._inner
        unpadded = _shaped(action, self.action_space)[tuple(map(slice, inner.shape))]
        return np.clip(unpadded, inner.low, inner.high).astype(inner.dtype)


def _covering_box(boxes: list[Any]) -> gym_spaces.Box:
    shape = tuple(max(sizes) for sizes in zip(*(box.shape for box in boxes), strict=True))
    dtype = np.result_type(*(box.dtype for box in boxes))
    low, high, seen = np.zeros(shape, dtype), np.zeros(shape, dtype), np.zeros(shape, bool)
    for box in boxes:
        part = tuple(map(slice, box.shape))
        low[part] = np.where(seen[part], np.minimum(low[part], box.low), box.low)
        high[part] = np.where(seen[part], np.maximum(high[part], box.high), box.high)
        seen[part] = True
    return gym_spaces.Box(low, high, dtype=dtype.type)


class MaximumDuration(TimeLimit):
    """Truncate episodes after `duration` steps of the environment that it wraps."""

    def __init__(self, env: gymnasium.Env, duration: int) -> None:
        duration = _args.whole_number("duration", duration)
        RecordConstructorArgs.__init__(self, duration=duration)
        TimeLimit.__init__(self, env, duration)

    # TimeLimit writes its limit into the spec, which puts it below any action repeat on rebuilding.
    spec = gymnasium.Wrapper.spec


class MinimumDuration(gymnasium.Wrapper, RecordConstructorArgs):
    """Hold back the end of an episode until it has `duration` steps, then report that ending.

    The environment is stepped past its end, as in PlaNet: a fallen walker stays in the scene.
    For one that cannot be, such as any dm_env, `hold=True` repeats the last observation and info
    with a reward of zero.
    """

    def __init__(self, env: gymnasium.Env, duration: int, hold: bool = False) -> None:
        self._duration = _args.whole_number("duration", duration)
        RecordConstructorArgs.__init__(self, duration=self._duration, hold=hold)
        gymnasium.Wrapper.__init__(self, env)
        self._hold = hold
        self._steps = 0
        self._ending: Step | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        self._steps, self._ending = 0, None
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Step:
        self._steps += 1
        if self._hold and self._ending is not None:
            observation, reward, terminated, truncated, info = copy.deepcopy(self._ending)
            reward = np.zeros_like(reward)[()]
        else:
            result = self.env.step(action)
            observation, reward, terminated, truncated, info = result
            if self._ending is None and (terminated or truncated):
                self._ending = copy.deepcopy(result) if self._hold else result
        if self._steps < self._duration:
            return observation, reward, False, False, info
        if self._ending is not None:
            terminated, truncated = terminated or self._ending[2], truncated or self._ending[3]
        return observation, reward, terminated, truncated, info
