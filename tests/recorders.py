"""One way to drive each of the recorders over counter environments."""

from pathlib import Path

import numpy as np
from gymnasium.vector import SyncVectorEnv
from toys import Counter

import collector

KINDS = ("single", "NextStep", "SameStep", "parallel")


class Pair:
    """Two counters with PettingZoo's parallel API."""

    def __init__(self):
        self.members = {"a": Counter(), "b": Counter()}
        self.observation_space = self.members["a"].observation_space
        self.action_space = self.members["a"].action_space

    def _by_agent(self, results):
        return tuple(dict(zip("ab", values, strict=True)) for values in zip(*results, strict=True))

    def reset(self, seed=None, options=None):
        return self._by_agent([env.reset() for env in self.members.values()])

    def step(self, actions):
        return self._by_agent([env.step(actions[a]) for a, env in self.members.items()])


class Player:
    """Plays episodes of 3 steps with the action 1, and counts those that it saw end."""

    def __init__(self, kind, path, *arguments, **options):
        self.kind, self.path, self.ended, self.over = kind, Path(path), 0, True
        self.width = 1 if kind == "single" else 2
        if kind == "single":
            recorder, inner, self.one = collector.CollectDataset, Counter(), 1
        elif kind == "parallel":
            recorder, inner, self.one = collector.CollectParallelDataset, Pair(), {"a": 1, "b": 1}
        else:
            inner = SyncVectorEnv([Counter, Counter], autoreset_mode=kind)
            recorder, self.one = collector.CollectVectorDataset, np.ones(2, int)
        self.env = recorder(inner, path, *arguments, **options)

    def folders(self):
        return sorted(self.path.iterdir()) if self.kind == "parallel" else [self.path]

    def play(self, steps, annotate=False):
        for _ in range(steps):
            if self.over:
                self.env.reset()
            terminated = self.env.step(self.one)[2]
            count = sum(terminated.values()) if self.kind == "parallel" else np.sum(terminated)
            self.ended += int(count)
            self.over = bool(count) and self.kind in ("single", "parallel")
            if annotate:
                self.env.annotate(value=self.one)

    @staticmethod
    def restart_all(players, steps):
        for player in players:
            player.over = True
            player.play(steps)
