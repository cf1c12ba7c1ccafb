"""A replay buffer for Stable-Baselines3 whose steps are ordinary episodes in a folder."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces

from collector import SequenceLoader, StepWriter, UsageError
from collector._optional import require
from collector._types import Arrays, PathOrUrl

if TYPE_CHECKING:
    from stable_baselines3.common import buffers
else:
    buffers = require(
        "stable_baselines3.common.buffers",
        purpose="This replay buffer",
        package="stable-baselines3",
    )

__all__ = ["ReplayBuffer"]


class ReplayBuffer(buffers.ReplayBuffer):
    """Give it as `replay_buffer_class=`, with `replay_buffer_kwargs={"path": FOLDER}`.

    It draws from the newest `buffer_size` steps of the folder, so a new process goes on from there.
    Actions are stored as the trainer gives them, which for a `Box` is scaled to [-1, 1]. Further
    arguments go to `StepWriter`.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        path: PathOrUrl | None = None,
        format: str = "parquet",
        **options: Any,
    ) -> None:
        if path is None:
            raise UsageError('This replay buffer needs replay_buffer_kwargs={"path": FOLDER}.')
        per_env = max(buffer_size // n_envs, 1)
        buffers.BaseBuffer.__init__(self, per_env, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self._options = {"path": path, "format": format, **options}
        self._open()

    def _open(self) -> None:
        #: Close it, or call `close`, to end the running episodes and publish everything.
        self.writer = StepWriter(alignment="into", streams=self.n_envs, **self._options)
        self._loaders: dict[int, SequenceLoader] = {}
        #: The observations that the last call ended with, and which streams have no episode.
        self._latest: Arrays = {}
        self._ended = np.ones(self.n_envs, bool)

    def __getstate__(self) -> dict[str, Any]:
        """`save_replay_buffer` stores every step in the folder, and pickles only the settings."""
        self.writer.flush(partial=True)
        return {k: v for k, v in vars(self).items() if k not in ("writer", "_loaders", "_latest")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def close(self) -> None:
        self.writer.close()

    def size(self) -> int:
        return min(self.writer.dataset.steps // self.n_envs, self.buffer_size)

    def reset(self) -> None:
        raise UsageError("This replay buffer deletes no steps. Give a new one another path.")

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: Sequence[Mapping[str, Any]],
    ) -> None:
        before, after = self._columns(obs), self._columns(next_obs)
        action = np.reshape(action, (self.n_envs, *(self.action_space.shape or ())))
        action = action.astype(self._maybe_cast_dtype(self.action_space.dtype), copy=False)
        for stream in self._beginning(before):
            first = {name: values[stream] for name, values in before.items()}
            first |= {"action": np.zeros_like(action[0]), "reward": np.float32(0)}
            self.writer.add(first | {"is_first": True, "terminated": False}, stream)
        ended = np.array(done, bool)
        limited = [info.get("TimeLimit.truncated", False) for info in infos]
        cut = ended & limited if self.handle_timeout_termination else ended & False
        rows = after | {"action": action, "reward": np.asarray(reward, np.float32)}
        rows |= {"terminated": ended ^ cut, "truncated": cut}
        self.writer.extend({name: values[None] for name, values in rows.items()})
        self._latest, self._ended = after, ended

    def _columns(self, observations: Any) -> Arrays:
        space = self.observation_space
        if not isinstance(space, spaces.Dict):
            return {"observ": np.array(observations, space.dtype)}
        return {f"observ/{key}": np.array(observations[key], space[key].dtype) for key in space}

    def _beginning(self, observations: Arrays) -> list[int]:
        """The streams whose episode has ended, or which `learn` has reset in the middle of one."""
        begins = self._ended
        for name, latest in self._latest.items():
            if (now := observations[name]).tobytes() != latest.tobytes():
                begins = begins | [
                    a.tobytes() != b.tobytes() for a, b in zip(now, latest, strict=True)
                ]
        return list(begins.nonzero()[0].tolist())

    def sample(self, batch_size: int, env: Any = None) -> Any:
        if (loader := self._loaders.get(batch_size)) is None:
            seed = int(np.random.randint(2**31))  # The trainer seeds this generator.
            capacity = self.buffer_size * self.n_envs
            loader = SequenceLoader(self.writer, batch_size, 2, capacity=capacity, seed=seed)
            self._loaders[batch_size] = loader
        batch = next(loader)
        now, later = (self._observations(batch, row, env) for row in (0, 1))
        kind = "DictReplayBufferSamples" if isinstance(now, dict) else "ReplayBufferSamples"
        actions = self._tensor(batch["action"][:, 1].reshape(batch_size, -1))
        dones = self._tensor(batch["is_terminal"][:, 1:].astype(np.float32))
        rewards = self._tensor(self._normalize_reward(batch["reward"][:, 1:], env))
        return getattr(buffers, kind)(now, actions, later, dones, rewards)

    def _observations(self, batch: Arrays, row: int, env: Any) -> Any:
        shapes: Any = self.obs_shape
        if not isinstance(shapes, dict):
            return self._tensor(
                self._normalize_obs(batch["observ"][:, row].reshape(-1, *shapes), env)
            )
        found = {key: batch[f"observ/{key}"][:, row].reshape(-1, *shapes[key]) for key in shapes}
        normalized: Any = self._normalize_obs(found, env)
        return {key: self._tensor(values) for key, values in normalized.items()}

    def _tensor(self, values: Any) -> Any:
        return self.to_torch(np.ascontiguousarray(values), copy=False)
