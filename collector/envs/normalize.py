"""`Normalize`: running normalisation of observations and rewards, with saved statistics."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.utils import RunningMeanStd

from collector._autoreset import find_mode, reset_mask
from collector._files import replacing
from collector._types import Array, PathOrUrl
from collector.envs._common import ByKind, Reset, Step, leaves, map_leaves, map_space
from collector.errors import NotFoundError, SchemaError, StorageError, UsageError

_EPSILON = 1e-8
_MOMENTS = ("mean", "var", "count")


class Normalize(ByKind):
    """Standardise observations and scale rewards by running statistics, as PPO does on MuJoCo.

    It goes around a single environment, or a vector environment in any autoreset mode (`final_obs`
    is converted too). Each Box of floats in the observation becomes float32 with mean 0 and
    variance 1; images of uint8 and other parts stay as they are. Rewards are divided by the
    standard deviation of the return discounted by `gamma`. Both are clipped to `clip`, unless it is
    None. While the attribute `frozen` is true, the statistics do not change.
    """

    env: Any

    def __init__(
        self,
        env: gymnasium.Env | VectorEnv,
        *,
        observations: bool = True,
        rewards: bool = True,
        gamma: float = 0.99,
        clip: float | None = 10.0,
    ) -> None:
        super().__init__(env, observations=observations, rewards=rewards, gamma=gamma, clip=clip)
        if not 0 <= gamma <= 1 or not (clip is None or clip > 0):
            raise UsageError(f"Expected 0 <= gamma <= 1 and clip > 0, got {gamma} and {clip}.")
        self.frozen = False
        self._rewards, self._gamma = bool(rewards), float(gamma)
        self._clip = np.inf if clip is None else float(clip)
        self._source = getattr(env, "single_observation_space", env.observation_space)
        self._moments = {
            path: RunningMeanStd(shape=leaf.shape)
            for path, leaf in leaves(self._source).items()
            if observations and isinstance(leaf, spaces.Box) and leaf.low.dtype.kind == "f"
        }
        if observations and not self._moments:
            raise UsageError(
                f"There are no floats to normalise in {self._source}. Pass observations=False."
            )
        self._return_moments = RunningMeanStd(shape=())
        space = map_space(self._leaf_space, self._source)
        if isinstance(env, VectorEnv):
            self._mode = find_mode(env)
            self._returns = np.zeros(env.num_envs)
            self._ended = np.zeros(env.num_envs, bool)
            self.single_observation_space = space
            self.observation_space = batch_space(space, env.num_envs)
        else:
            self._returns = np.zeros(1)
            self.observation_space = space

    def _leaf_space(self, path: str, space: Any) -> gymnasium.Space[Any]:
        if path not in self._moments:
            return cast(gymnasium.Space[Any], space)
        return spaces.Box(-self._clip, self._clip, space.shape, np.float32)

    def _learn(self, moments: RunningMeanStd, rows: Array, name: str) -> None:
        if self.frozen or not len(rows):
            return
        if not np.isfinite(rows).all():
            raise SchemaError(
                f"{name} is not finite, and would spoil the statistics for good. The simulation "
                "may have diverged; check the actions that led here."
            )
        moments.update(rows)

    def _observation(self, observation: Any, rows: Any) -> Any:
        """Normalise, after learning from `observation[rows]`. `np.newaxis` makes one a batch."""

        def leaf(path: str, space: Any, value: Any) -> Any:
            moments = self._moments.get(path)
            if moments is None:
                return value
            value = np.asarray(value, np.float64)
            self._learn(moments, value[rows], f"The observation {path}".rstrip())
            scaled = (value - moments.mean) / np.sqrt(moments.var + _EPSILON)
            return np.asarray(np.clip(scaled, -self._clip, self._clip), np.float32)

        return map_leaves(leaf, self._source, observation)

    def _reward(self, reward: Any, acted: Any, done: Any) -> Any:
        if not self._rewards:
            return reward
        reward = np.asarray(reward, np.float64)
        if reward.size != self._returns.size:
            raise UsageError(f"Rewards of shape {reward.shape} need Normalize(rewards=False).")
        returns = self._returns * self._gamma + reward
        self._learn(self._return_moments, returns[acted], "The reward")
        self._returns = np.where(done, 0.0, returns)
        scaled = reward / np.sqrt(self._return_moments.var + _EPSILON)
        return np.clip(scaled, -self._clip, self._clip)

    def _named_moments(self) -> dict[str, RunningMeanStd]:
        named = {f"observation/{path}".rstrip("/"): each for path, each in self._moments.items()}
        return {**named, "return": self._return_moments}

    def save(self, path: PathOrUrl) -> None:
        """Write the statistics and settings to an npz file, replacing it in one step."""
        arrays: dict[str, Any] = {
            "rewards": self._rewards,
            "gamma": self._gamma,
            "clip": self._clip,
        }
        for name, moments in self._named_moments().items():
            arrays |= {f"{name}/{field}": getattr(moments, field) for field in _MOMENTS}
        target = Path(path).expanduser()
        try:
            with replacing(target) as temporary, temporary.open("wb") as file:
                np.savez(file, **arrays)
        except OSError as error:
            raise StorageError(f"{target}: cannot save the statistics ({error}).") from error

    @staticmethod
    def load(
        env: gymnasium.Env | VectorEnv,
        path: PathOrUrl,
        *,
        frozen: bool = True,
        rewards: bool | None = None,
    ) -> Any:
        """Wrap `env` with saved statistics and settings, frozen unless training is to go on.

        `env` may be single where the saved one was a vector, or the other way round.
        `rewards=False` keeps the task's own rewards, for reporting scores.
        """
        path = Path(path).expanduser()
        try:
            with np.load(path, allow_pickle=False) as file:
                saved = dict(file)
            wrapper_settings: dict[str, Any] = {
                "observations": any(name.startswith("observation/") for name in saved),
                "rewards": bool(saved.pop("rewards")),
                "gamma": float(saved.pop("gamma")),
                "clip": float(saved.pop("clip")),
            }
        except FileNotFoundError as error:
            raise NotFoundError(f"{path}: no such file. Write it with Normalize.save.") from error
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise UsageError(f"{path} is not a file that Normalize.save wrote.") from error
        if rewards is not None:
            wrapper_settings["rewards"] = rewards
        wrapper = Normalize(env, **wrapper_settings)
        named = wrapper._named_moments()
        expected = {
            f"{name}/{field}": np.shape(getattr(moments, field))
            for name, moments in named.items()
            for field in _MOMENTS
        }
        found = {name: array.shape for name, array in saved.items()}
        if found != expected:
            raise SchemaError(
                f"{path} holds statistics of {_means(found)}, but this environment needs "
                f"{_means(expected)}. Load them into the task that they were taken from."
            )
        for name, moments in named.items():
            for field in _MOMENTS:
                setattr(moments, field, saved[f"{name}/{field}"][()])
        wrapper.frozen = frozen
        return wrapper


def _means(shapes: dict[str, Any]) -> dict[str, Any]:
    return {
        name.removesuffix("/mean"): shape
        for name, shape in shapes.items()
        if name.startswith("observation") and name.endswith("/mean")
    }


class _SingleNormalize(Normalize, gymnasium.Wrapper):
    _wraps = gymnasium.Env

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        observation, info = self.env.reset(seed=seed, options=options)
        self._returns[:] = 0
        return self._observation(observation, np.newaxis), info

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        observation = self._observation(observation, np.newaxis)
        reward = self._reward(reward, slice(None), terminated or truncated)
        return observation, reward, terminated, truncated, info


class _VectorNormalize(Normalize, VectorWrapper):
    _wraps = VectorEnv

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Reset:
        mask = reset_mask(options, self.num_envs)
        observation, info = self.env.reset(seed=seed, options=options)
        self._returns[mask], self._ended[mask] = 0, False
        return self._observation(observation, mask), info

    def step(self, actions: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(actions)
        done = terminated | truncated
        reward = self._reward(reward, ~self._ended, done)
        self._ended = done & (self._mode == AutoresetMode.NEXT_STEP)
        if "final_obs" in info and self._moments:
            finals = np.full(self.num_envs, None, object)
            for index in np.flatnonzero(done):
                finals[index] = self._observation(info["final_obs"][index], np.newaxis)
            info = {**info, "final_obs": finals, "_final_obs": done}
        return self._observation(observation, slice(None)), reward, terminated, truncated, info
