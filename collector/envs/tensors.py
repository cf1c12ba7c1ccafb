"""`TorchEnv`: environments that give and take tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from collector._args import same_but_for_ones, to_numpy
from collector._optional import require
from collector.envs._common import ByKind, Reset, Step, map_leaves, map_space
from collector.envs.frames import channels_last, is_image
from collector.errors import UsageError


def _image_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    if channels_last(shape):
        return (*shape[:-3], shape[-1], *shape[-3:-1])
    return (1, *shape) if len(shape) == 2 else shape


def _tensor_space(path: str, space: Any) -> gymnasium.Space[Any]:
    if is_image(space):
        return spaces.Box(-1, 1, _image_shape(space.shape), np.float32)
    if isinstance(space, spaces.Box) and space.dtype == np.float64:
        with np.errstate(over="ignore"):
            return spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32))
    return cast(gymnasium.Space[Any], space)


class TorchEnv(ByKind):
    """Give and take tensors on `device`, around a vector environment or a single one.

    Images of uint8 become float32 in [-1, 1] with their channels first; a grey image gains a
    channel axis. Rewards and float64 observations become float32, and the flags bool tensors.
    `info["final_obs"]` is a whole batch, converted like the observation, that is zero except where
    `info["_final_obs"]` is true. The rest of the info is left as it is.
    """

    env: Any

    def __init__(self, env: gymnasium.Env | VectorEnv, device: Any = "cpu") -> None:
        super().__init__(env, device=str(device))
        torch = require("torch", purpose="TorchEnv")
        try:
            self.device = torch.device(device)
            torch.empty(0, device=self.device)
        except (RuntimeError, AssertionError, TypeError) as error:
            raise UsageError(f"PyTorch cannot use the device {device!r}: {error}") from error
        if isinstance(env, VectorEnv):
            self._source = env.single_observation_space
            self.single_observation_space = map_space(_tensor_space, self._source)
            self.observation_space = batch_space(self.single_observation_space, env.num_envs)
        else:
            self._source = env.observation_space
            self.observation_space = map_space(_tensor_space, self._source)
        self._images: dict[str, bool] = {}

    def _tensor(self, value: Any, dtype: Any = None) -> Any:
        import torch

        return torch.from_numpy(np.array(value, dtype, order="C")).to(self.device)

    def _leaf(self, path: str, space: Any, value: Any) -> Any:
        if isinstance(space, spaces.Text):
            return value
        if path not in self._images:
            self._images[path] = is_image(space)
        if not self._images[path]:
            return self._tensor(value, np.float32 if space.dtype == np.float64 else space.dtype)
        if channels_last(space.shape):
            value = np.moveaxis(value, -1, -3)
        elif len(space.shape) == 2:
            value = np.expand_dims(value, -3)
        # Bytes travel to the device, and become floats there.
        return self._tensor(value).float().div_(255).mul_(2).sub_(1)

    def _observation(self, observation: Any) -> Any:
        return map_leaves(self._leaf, self._source, observation)

    def _info(self, info: dict[str, Any], observation: Any, done: Any) -> dict[str, Any]:
        return info

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Reset:
        observation, info = self.env.reset(seed=seed, options=_without_tensors(options))
        return self._observation(observation), info

    def step(self, action: Any) -> Step:
        action = map_leaves(_action_leaf, self.env.action_space, action)
        observation, reward, terminated, truncated, info = self.env.step(action)
        return (
            self._observation(observation),
            self._tensor(reward, np.float32),
            self._tensor(terminated, bool),
            self._tensor(truncated, bool),
            self._info(info, observation, terminated | truncated),
        )


def _without_tensors(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_tensors(item) for key, item in value.items()}
    return to_numpy(value).copy() if hasattr(value, "detach") else value


def _action_leaf(path: str, space: Any, value: Any) -> Any:
    if not hasattr(value, "detach"):
        return value
    array = to_numpy(value)
    if not same_but_for_ones(array.shape, space.shape):
        raise UsageError(f"Expected an action of shape {space.shape}, got {array.shape}.")
    array = array.reshape(space.shape)
    cast = array.astype(space.dtype)
    if cast.dtype.kind != "f" and not np.array_equal(cast, array):
        raise UsageError(f"Expected actions that are whole numbers of {cast.dtype}, got {array}.")
    return cast[()] if isinstance(space, spaces.Discrete) else cast


class _SingleTorchEnv(TorchEnv, gymnasium.Wrapper):
    _wraps = gymnasium.Env


class _VectorTorchEnv(TorchEnv, VectorWrapper):
    _wraps = VectorEnv

    def _info(self, info: dict[str, Any], observation: Any, done: Any) -> dict[str, Any]:
        if "final_obs" not in info:
            return info
        mask = np.asarray(info.get("_final_obs", done))
        finals = info["final_obs"]

        def gather(path: str, space: Any, batch: Any) -> Any:
            rows = [_at(finals[index], self._source, path) for index in np.flatnonzero(mask)]
            if isinstance(space, spaces.Text):
                texts = iter(rows)
                return tuple(next(texts) if ended else "" for ended in mask)
            dense = np.zeros_like(batch)
            if rows:
                dense[mask] = rows
            tensor = self._leaf(path, space, dense)
            tensor[self._tensor(~mask)] = 0
            return tensor

        batch = map_leaves(gather, self._source, observation)
        return {**info, "final_obs": batch, "_final_obs": self._tensor(mask, bool)}


def _at(observation: Any, space: gymnasium.Space[Any], path: str) -> Any:
    found: dict[str, Any] = {}
    map_leaves(lambda name, _, value: found.setdefault(name, value), space, observation)
    return found[path]
