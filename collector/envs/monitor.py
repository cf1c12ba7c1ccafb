"""`Monitor`: a log of each episode's return and length."""

from __future__ import annotations

import collections
import logging
import os
import time
from pathlib import Path
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from collector import _args
from collector._autoreset import find_mode, reset_mask
from collector._types import Array, PathOrUrl
from collector.envs._common import ByKind, Reset, Step
from collector.errors import StorageError, UsageError

_log = logging.getLogger("collector.envs")
_HEADER = "env,episode,return,length,terminated,truncated,seconds\n"


class Monitor(ByKind):
    """Log the return and length of each finished episode, per environment.

    It goes around a single environment, or a vector environment in any autoreset mode, and changes
    nothing that passes through. Each episode becomes a dict in `episodes`, which holds the latest
    `keep`; an INFO message of the logger "collector.envs"; and, at once, a line of the CSV file
    `path`, which is added to if it exists. An episode cut short by `reset` is not logged.
    """

    env: Any

    def __init__(
        self,
        env: gymnasium.Env | VectorEnv,
        path: PathOrUrl | None = None,
        *,
        keep: int = 10_000,
    ) -> None:
        super().__init__(env, path=None if path is None else os.fspath(path), keep=keep)
        self.episodes: collections.deque[dict[str, Any]] = collections.deque(
            maxlen=_args.whole_number("keep", keep)
        )
        count = env.num_envs if isinstance(env, VectorEnv) else 1
        self._skips = isinstance(env, VectorEnv) and find_mode(env) == AutoresetMode.NEXT_STEP
        self._returns = np.zeros(count)
        self._lengths = np.zeros(count, np.int64)
        self._counts = np.zeros(count, np.int64)
        self._starts = np.zeros(count)
        self._acting = np.ones(count, bool)
        self._path = None if path is None else Path(path).expanduser().absolute()
        self._append("")

    def _append(self, lines: str) -> None:
        if self._path is None:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("a+", errors="replace") as file:
                file.seek(0)
                header = file.readline(len(_HEADER))
                if header not in ("", _HEADER):
                    raise UsageError(f"{self._path} is not a Monitor's log. Choose another file.")
                file.write(lines if header else _HEADER + lines)
        except OSError as error:
            raise StorageError(f"{self._path}: cannot write the log ({error}).") from error

    def _restart(self, which: Array) -> None:
        self._returns[which], self._lengths[which] = 0, 0
        self._starts[which] = time.perf_counter()

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Reset:
        mask = reset_mask(options, len(self._returns))
        result = self.env.reset(seed=seed, options=options)
        self._restart(mask)
        self._acting |= mask
        return cast(Reset, result)

    def step(self, action: Any) -> Step:
        result = self.env.step(action)
        _, reward, terminated, truncated, _ = result
        if np.size(reward) != len(self._returns):  # A vector reward counts as its sum.
            reward = np.reshape(reward, (len(self._returns), -1)).sum(axis=1)
        self._returns += np.where(self._acting, np.ravel(reward), 0)
        self._lengths += self._acting
        done = np.atleast_1d(np.logical_or(terminated, truncated))
        ended = done & self._acting
        self._acting = ~done if self._skips else self._acting
        if ended.any():
            self._finish(ended, np.atleast_1d(terminated), np.atleast_1d(truncated))
        return cast(Step, result)

    def _finish(self, ended: Array, terminated: Array, truncated: Array) -> None:
        lines = ""
        for index in np.flatnonzero(ended):
            episode = {
                "env": int(index),
                "episode": int(self._counts[index]),
                "return": float(self._returns[index]),
                "length": int(self._lengths[index]),
                "terminated": bool(terminated[index]),
                "truncated": bool(truncated[index]),
                "seconds": round(time.perf_counter() - float(self._starts[index]), 6),
            }
            self.episodes.append(episode)
            _log.info(
                "env %(env)d episode %(episode)d: return %(return)g, length %(length)d", episode
            )
            lines += ",".join(map(str, episode.values())) + "\n"
        self._counts += ended
        self._restart(ended)
        self._append(lines)


class _SingleMonitor(Monitor, gymnasium.Wrapper):
    _wraps = gymnasium.Env


class _VectorMonitor(Monitor, VectorWrapper):
    _wraps = VectorEnv
