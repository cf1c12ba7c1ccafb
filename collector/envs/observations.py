"""Wrappers that pick, join and convert observations."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs
from gymnasium.wrappers import TransformObservation

from collector._types import Array
from collector.envs._common import Reset, Step, join_spaces, leaves, map_leaves, map_space
from collector.envs.frames import as_dtype, image_box, image_dtype
from collector.errors import SchemaError, UsageError


def _chosen(env: gymnasium.Env, keys: Sequence[str] | None, wrapper: str) -> spaces.Dict:
    """Return the part of a dict observation space under `keys`, in their order."""
    space = env.observation_space
    if not isinstance(space, spaces.Dict):
        raise UsageError(
            f"{wrapper} needs a dict observation, got {space}. Put ObservationDict around it first."
        )
    keys = list(space) if keys is None else [keys] if isinstance(keys, str) else list(keys)
    if not keys or len(set(keys)) != len(keys) or not set(keys) <= set(space):
        raise UsageError(f"{wrapper} needs distinct keys out of {list(space)}, got {keys}.")
    return spaces.Dict([(key, space[key]) for key in keys])


def _vector_space(chosen: spaces.Dict, wrapper: str) -> spaces.Space[Any]:
    for path, leaf in leaves(chosen).items():
        if isinstance(leaf, spaces.Text) or not leaf.is_np_flattenable:
            raise UsageError(f"{wrapper} cannot put {path!r}, a {leaf}, in a vector. Leave it out.")
    return spaces.flatten_space(chosen)


class ObservationDict(TransformObservation):
    """Return the observation as a dict with the one entry `key`."""

    def __init__(self, env: gymnasium.Env, key: str = "observ") -> None:
        RecordConstructorArgs.__init__(self, key=key)
        self._key = key
        space = spaces.Dict({key: env.observation_space})
        TransformObservation.__init__(self, env, self._nest, space)

    def _nest(self, observation: Any) -> dict[str, Any]:
        return {self._key: observation}


class SelectObservations(TransformObservation):
    """Keep only `keys` of a dict observation, in that order."""

    def __init__(self, env: gymnasium.Env, keys: Sequence[str]) -> None:
        space = _chosen(env, keys, "SelectObservations")
        self._keys = list(space)
        RecordConstructorArgs.__init__(self, keys=self._keys)
        TransformObservation.__init__(self, env, self._select, space)

    def _select(self, observation: Any) -> dict[str, Any]:
        return {key: observation[key] for key in self._keys}


class ConcatObservation(TransformObservation):
    """Flatten `keys` of a dict observation (all by default), in that order, into one vector.

    The dtype is the one that numpy promotes the parts to. A Discrete part becomes one-hot.
    """

    def __init__(self, env: gymnasium.Env, keys: Sequence[str] | None = None) -> None:
        chosen = _chosen(env, keys, "ConcatObservation")
        RecordConstructorArgs.__init__(self, keys=list(chosen))
        space = _vector_space(chosen, "ConcatObservation")
        TransformObservation.__init__(self, env, functools.partial(spaces.flatten, chosen), space)


class StateAndImage(TransformObservation):
    """Return {"state": `keys` as one vector, "image": the entry `image_key`}.

    `keys` defaults to all others. The image is uint8, or a float `dtype` in [0, 1].
    """

    def __init__(
        self,
        env: gymnasium.Env,
        keys: Sequence[str] | None = None,
        image_key: str = "image",
        dtype: Any = "uint8",
    ) -> None:
        image = _chosen(env, [image_key], "StateAndImage")[image_key]
        if not isinstance(image, spaces.Box) or len(image.shape) < 2:
            raise UsageError(f"StateAndImage expected an image under {image_key!r}, got {image}.")
        if keys is None:
            keys = [key for key in _chosen(env, None, "StateAndImage") if key != image_key]
        self._state = _chosen(env, keys, "StateAndImage")
        self._image_key, self._dtype = image_key, image_dtype(dtype)
        RecordConstructorArgs.__init__(
            self, keys=list(self._state), image_key=image_key, dtype=self._dtype.name
        )
        parts = {
            "state": _vector_space(self._state, "StateAndImage"),
            "image": image_box(image.shape, self._dtype),
        }
        TransformObservation.__init__(self, env, self._split, join_spaces(parts))

    def _split(self, observation: Any) -> dict[str, Any]:
        image = as_dtype(observation[self._image_key], self._dtype)
        return {"state": spaces.flatten(self._state, observation), "image": image}


class ProcessObservation(TransformObservation):
    """Apply `func` to every observation, and to their space.

    `space` is the new space, or a function from the old one to it. Left out, it is worked out by
    applying `func` to the old bounds. That is right for a function that only rises or only falls;
    where a few samples show otherwise, the result is unbounded.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        func: Callable[[Any], Any],
        space: gymnasium.Space[Any] | Callable[[Any], gymnasium.Space[Any]] | None = None,
    ) -> None:
        RecordConstructorArgs.__init__(self, func=func, space=space, _disable_deepcopy=True)
        if space is None:
            space = _mapped_space(func, env.observation_space)
        elif not isinstance(space, gymnasium.Space):
            space = space(env.observation_space)
        TransformObservation.__init__(self, env, func, space)


def _bound(upper: bool, path: str, space: Any, _: Any) -> Any:
    if isinstance(space, spaces.Box):
        return (space.high if upper else space.low).copy()
    if isinstance(space, spaces.Discrete):
        return space.start + upper * (space.n - 1)
    if isinstance(space, spaces.MultiDiscrete):
        return space.start + upper * (space.nvec - 1)
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, upper, space.dtype)
    raise UsageError(f"it has no bounds for {space}")


def _mapped_space(func: Callable[[Any], Any], old: gymnasium.Space[Any]) -> gymnasium.Space[Any]:
    source = copy.deepcopy(old)
    source.seed(0)
    try:
        with np.errstate(all="ignore"):
            ends = [map_leaves(functools.partial(_bound, up), old, old) for up in (False, True)]
            inputs = [*ends, *(source.sample() for _ in range(16))]
            return _space_around([copy.deepcopy(func(value)) for value in inputs])
    except Exception as error:
        raise UsageError(
            f"ProcessObservation could not work out the new space ({error}). Pass it as space=."
        ) from error


def _space_around(values: list[Any]) -> gymnasium.Space[Any]:
    """Return the space between the first two values, unbounded if the others do not lie in it."""
    if isinstance(values[0], Mapping):
        return join_spaces({key: _space_around([v[key] for v in values]) for key in values[0]})
    if isinstance(values[0], tuple):
        return join_spaces([_space_around(list(part)) for part in zip(*values, strict=True)])
    stack = np.stack(values)
    dtype = stack.dtype
    low, high = np.asarray(stack[:2].min(axis=0)), np.asarray(stack[:2].max(axis=0))
    if dtype.kind == "b":
        return spaces.Box(0, 1, low.shape, dtype.type)
    if np.all((low <= stack) & (stack <= high)) and np.all((low < np.inf) & (high > -np.inf)):
        return spaces.Box(low, high, low.shape, dtype.type)
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, low.shape, dtype.type)
    return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, low.shape, dtype.type)


def _dtype32(dtype: np.dtype) -> np.dtype:
    if dtype.kind == "f" or (dtype.kind in "iu" and dtype.itemsize > 4):
        return np.dtype(f"{dtype.kind}4")
    return dtype


def _space32(path: str, space: Any) -> gymnasium.Space[Any]:
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec, _dtype32(space.nvec.dtype).type, start=space.start)
    if not isinstance(space, spaces.Box):
        return cast(gymnasium.Space[Any], space)
    dtype = _dtype32(space.low.dtype)
    low, high = space.low, space.high
    if dtype.kind in "iu":
        low, high = np.clip([low, high], np.iinfo(dtype).min, np.iinfo(dtype).max)
    with np.errstate(over="ignore"):
        return spaces.Box(np.array(low, dtype), np.array(high, dtype), space.shape, dtype.type)


def _narrowed(name: str, value: Any, dtype: np.dtype) -> Array:
    array = np.asarray(value)
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = array.astype(dtype)
    bad = ~np.isfinite(narrow) if dtype.kind == "f" else narrow != array
    if bad.any():
        raise SchemaError(
            f"{name} holds {array[bad].flat[0]}, which is not a finite {dtype}. "
            "The simulation may have diverged; check the actions that led here."
        )
    return narrow


def _leaf32(path: str, space: Any, value: Any) -> Any:
    name = f"The observation {path!r}" if path else "The observation"
    if isinstance(space, spaces.Discrete):
        return _narrowed(name, value, np.dtype(np.int32))[()]
    if isinstance(space, spaces.Box | spaces.MultiDiscrete):
        return _narrowed(name, value, np.dtype(space.dtype))
    return value


def _widened(path: str, space: Any, value: Any) -> Any:
    if isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
        return np.asarray(value, np.float32).astype(space.dtype)
    return value


class ConvertTo32Bit(gymnasium.Wrapper, RecordConstructorArgs):
    """Make floats float32 and narrow 64-bit integers, in observations, rewards and action spaces.

    Images and other narrow integers stay as they are. A NaN, an infinity or a value that does not
    fit is a `SchemaError` that names its key.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        RecordConstructorArgs.__init__(self)
        gymnasium.Wrapper.__init__(self, env)
        self.observation_space = map_space(_space32, env.observation_space)
        self.action_space = map_space(_space32, env.action_space)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        observation, info = self.env.reset(seed=seed, options=options)
        return map_leaves(_leaf32, self.observation_space, observation), info

    def step(self, action: Any) -> Step:
        action = map_leaves(_widened, self.env.action_space, action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation = map_leaves(_leaf32, self.observation_space, observation)
        reward = _narrowed("The reward", reward, np.dtype(np.float32))[()]
        return observation, reward, terminated, truncated, info
