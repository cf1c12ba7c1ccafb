"""Environments of older APIs as Gymnasium environments: Gym, and dm_env."""

from __future__ import annotations

import inspect
import string
import warnings
from collections.abc import Callable, Mapping
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium import spaces

from collector.envs._common import Reset, Step, join_spaces, map_leaves
from collector.errors import CollectorWarning, UsageError

_MAX_TEXT = 2**16  # dm_env states no limit, and Gymnasium's Text needs one.


def _forward(adapter: Any, name: str) -> Any:
    if name.startswith("_") or name == "env":
        raise AttributeError(f"{type(adapter).__name__} has no attribute {name!r}")
    return getattr(adapter.env, name)


def as_gymnasium_space(space: Any) -> spaces.Space[Any]:
    """A space of old Gym, or one of mjlab's, whose bounds may be single numbers or tuples."""
    if isinstance(space, spaces.Space):
        return space
    kinds = {base.__name__ for base in type(space).__mro__}
    if "Box" in kinds:
        bounds = space.low, space.high
        low, high = (
            np.full(space.shape, bound, space.dtype) if np.ndim(bound) else bound
            for bound in bounds
        )
        return spaces.Box(low, high, space.shape, space.dtype)
    if "Discrete" in kinds:
        return spaces.Discrete(int(space.n), start=int(getattr(space, "start", 0)))
    if "MultiDiscrete" in kinds:
        return spaces.MultiDiscrete(space.nvec, dtype=space.dtype)
    if "MultiBinary" in kinds:
        return spaces.MultiBinary(space.n)
    if "Text" in kinds:
        return spaces.Text(space.max_length, min_length=space.min_length, charset=space.characters)
    if "Tuple" in kinds:
        return spaces.Tuple([as_gymnasium_space(part) for part in space.spaces])
    if "Dict" in kinds:
        return join_spaces({key: as_gymnasium_space(part) for key, part in space.spaces.items()})
    raise UsageError(
        f"Cannot adapt the space {space!r}. Use Box, Discrete, MultiDiscrete, MultiBinary, "
        "Text, Tuple or Dict, or give the environment a Gymnasium space."
    )


class OldGymWrapper(gymnasium.Env):
    """An environment of the old `gym` package, of any version, as a Gymnasium environment.

    `done` is a truncation if `info["TimeLimit.truncated"]` is true, and a termination otherwise.
    The seed goes to `reset` where the environment takes one there, and else to `seed()`. The
    original is `env`, and its public attributes can be read from the adapter.
    """

    def __init__(self, env: Any, render_mode: str | None = "rgb_array") -> None:
        missing = [
            name
            for name in ("reset", "step", "observation_space", "action_space")
            if not hasattr(env, name)
        ]
        if missing:
            raise UsageError(f"Expected a Gym environment, but {env!r} lacks {', '.join(missing)}.")
        self.env = env
        self.observation_space = as_gymnasium_space(env.observation_space)
        self.action_space = as_gymnasium_space(env.action_space)
        inner = getattr(env, "unwrapped", env)
        self._reset_takes = set(inspect.signature(inner.reset).parameters)
        render = getattr(inner, "render", None)
        self._render_takes_mode = bool(render and "mode" in inspect.signature(render).parameters)
        self.render_mode = render_mode if self._render_takes_mode else None
        self.render_mode = getattr(env, "render_mode", None) or self.render_mode
        old = getattr(env, "metadata", None) or {}
        self.metadata = {
            "render_modes": [self.render_mode] if self.render_mode else [],
            "render_fps": old.get("render_fps") or old.get("video.frames_per_second") or 30,
        }

    def __getattr__(self, name: str) -> Any:
        return _forward(self, name)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        super().reset(seed=seed)
        kwargs: dict[str, Any] = {}
        if options:
            if "options" not in self._reset_takes:
                raise UsageError(f"{self.env} takes no reset options, got {options!r}.")
            kwargs["options"] = options
        if seed is not None:
            if "seed" in self._reset_takes:
                kwargs["seed"] = seed
            elif hasattr(self.env, "seed"):
                self.env.seed(seed)
            else:
                warnings.warn(
                    f"{self.env} has no seed() and its reset() takes none: the seed has no effect.",
                    CollectorWarning,
                    stacklevel=2,
                )
        if "return_info" in self._reset_takes:
            return cast(Reset, self.env.reset(return_info=True, **kwargs))
        result = self.env.reset(**kwargs)
        return result if self._has_info(result) else (result, {})

    def _has_info(self, result: Any) -> bool:
        """Tell Gym 0.26's (observation, info) from an observation that is itself such a pair."""
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        space = self.observation_space
        if isinstance(space, spaces.Tuple) and len(space) == 2:
            second = space[1]
            return not (isinstance(second, spaces.Dict) and set(second) == set(result[1]))
        return True

    def step(self, action: Any) -> Step:
        result = self.env.step(action)
        if len(result) == 5:
            observation, reward, terminated, truncated, info = result
            return observation, reward, bool(terminated), bool(truncated), info
        observation, reward, done, info = result
        truncated = bool(done) and bool(info.get("TimeLimit.truncated", False))
        return observation, reward, bool(done) and not truncated, truncated, info

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        if self._render_takes_mode:
            return self.env.render(mode=self.render_mode)
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def _from_spec(spec: Any) -> spaces.Space[Any]:
    if isinstance(spec, Mapping):
        return join_spaces({key: _from_spec(part) for key, part in spec.items()})
    if isinstance(spec, list | tuple):
        return spaces.Tuple([_from_spec(part) for part in spec])
    if hasattr(spec, "num_values"):
        return spaces.Discrete(int(spec.num_values))
    dtype = np.dtype(spec.dtype)
    if hasattr(spec, "string_type") and spec.shape == ():
        return spaces.Text(_MAX_TEXT, min_length=0, charset=string.printable)
    low: Any
    high: Any
    if dtype.kind == "f":
        low, high = -np.inf, np.inf
    elif dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif dtype.kind == "b":
        low, high = False, True
    else:
        raise UsageError(
            f"Cannot adapt the dm_env spec {spec!r}: expected numbers or a single string. "
            "Leave it out of the environment's spec."
        )
    low = np.full(spec.shape, getattr(spec, "minimum", low), dtype)
    high = np.full(spec.shape, getattr(spec, "maximum", high), dtype)
    return spaces.Box(low, high, spec.shape, dtype.type)


def _observation_leaf(path: str, space: spaces.Space[Any], value: Any) -> Any:
    if isinstance(space, spaces.Discrete):
        return np.int64(value)
    if isinstance(space, spaces.Text):
        text = np.asarray(value).item()
        return text.decode() if isinstance(text, bytes) else text
    return np.array(value)


def _action(spec: Any, value: Any) -> Any:
    """Return `value` in the structure, and with the dtypes, that `spec` validates."""
    if isinstance(spec, Mapping):
        return {key: _action(part, value[key]) for key, part in spec.items()}
    if isinstance(spec, list | tuple):
        parts = [_action(part, item) for part, item in zip(spec, value, strict=True)]
        return type(spec)(*parts) if hasattr(spec, "_fields") else type(spec)(parts)
    array = np.asarray(value)
    if array.shape != spec.shape:
        raise UsageError(f"Expected an action of shape {spec.shape}, got {array.shape}.")
    cast = array.astype(spec.dtype)
    if cast.dtype.kind in "iub" and not np.array_equal(cast, array):
        raise UsageError(f"Expected an action that fits {cast.dtype}, got {value!r}.")
    return cast[()] if cast.ndim == 0 else cast


class DmEnvWrapper(gymnasium.Env):
    """Any `dm_env.Environment` as a Gymnasium environment.

    A last step with discount 0 is a termination, and any other last step a truncation. The discount
    is `info["discount"]`, and 1 after `reset`. A step after the last is an error, where dm_env
    would restart without a word.

    dm_env has no way to seed. `reseed(env, seed)` supplies one: it seeds `env` in place, or returns
    a new environment to take its place. Without it, dm_control's generators are found and seeded;
    for other environments a seed has no effect, and a warning says so.
    """

    def __init__(self, env: Any, reseed: Callable[[Any, int], Any] | None = None) -> None:
        if not (hasattr(env, "observation_spec") and hasattr(env, "action_spec")):
            raise UsageError(f"Expected a dm_env.Environment, got {type(env).__name__}.")
        self.env = env
        self.metadata = {"render_modes": []}
        self._reseed = reseed
        self._action_spec = env.action_spec()
        self._running = False
        self.observation_space = _from_spec(env.observation_spec())
        self.action_space = _from_spec(self._action_spec)

    def __getattr__(self, name: str) -> Any:
        return _forward(self, name)

    def _seed(self, seed: int) -> None:
        if self._reseed is not None:
            fresh = self._reseed(self.env, seed)
            if hasattr(fresh, "observation_spec") and fresh is not self.env:
                self.env.close()
                self.env = fresh
            return
        suite_generator = getattr(getattr(self.env, "task", None), "random", None)
        for generator in (suite_generator, getattr(self.env, "random_state", None)):
            if isinstance(generator, np.random.RandomState):
                # Small seeds give the episode of dm_control's own `random=seed`.
                words = [(seed >> bit) & 0xFFFFFFFF for bit in range(0, seed.bit_length(), 32)]
                generator.seed(seed if seed < 2**32 else words)
                return
        warnings.warn(
            f"{type(self.env).__name__} cannot be seeded through dm_env, so the seed has no "
            "effect. Pass reseed= to DmEnvWrapper.",
            CollectorWarning,
            stacklevel=3,
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        super().reset(seed=seed)
        if seed is not None:
            self._seed(seed)
        first = self.env.reset()
        self._running = True
        observation = map_leaves(_observation_leaf, self.observation_space, first.observation)
        return observation, {"discount": 1.0}

    def step(self, action: Any) -> Step:
        if not self._running:
            raise UsageError("No episode is running. Call reset() before step().")
        step = self.env.step(_action(self._action_spec, action))
        last = bool(step.last())
        self._running = not last
        terminated = last and step.discount is not None and not np.any(step.discount)
        observation = map_leaves(_observation_leaf, self.observation_space, step.observation)
        info = {"discount": _number(step.discount, 1.0)}
        return observation, _number(step.reward, 0.0), terminated, last and not terminated, info

    def close(self) -> None:
        self.env.close()


def _number(value: Any, default: float) -> Any:
    if value is None:
        return default
    if isinstance(value, Mapping):
        return dict(value)
    return float(value) if np.ndim(value) == 0 else np.array(value)
