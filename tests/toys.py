"""Small environments and episodes whose right values are obvious."""

import gymnasium
import numpy as np
from gymnasium import spaces

FLAGS = ("is_first", "is_last", "is_terminal")


class Counter(gymnasium.Env):
    """Observes t and pays 10t at step t. `observe` and `inform` map t to other values."""

    def __init__(self, length=3, ending=(True, False), space=None, observe=None, inform=None):
        self.observation_space = space or spaces.Box(0, 10**6, (), np.int64)
        self.action_space = spaces.Discrete(100)
        self.length, self.ending, self.observe, self.inform = length, ending, observe, inform
        self.t = 0

    def _look(self):
        observation = self.observe(self.t) if self.observe else np.array(self.t)
        return observation, self.inform(self.t) if self.inform else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._look()

    def step(self, action):
        self.t += 1
        observation, info = self._look()
        ending = self.ending if self.t == self.length else (False, False)
        return observation, 10.0 * self.t, *ending, info


def play(env, seed=None):
    """Run one episode with the actions 1, 2, 3 and so on."""
    env.reset(seed=seed)
    step = 1
    while not any(env.step(step % 100)[2:4]):
        step += 1


def make_episode(rows=10, mark=0, side=32):
    """Noise frames beside `observ`, whose rows are `(mark, row)`."""
    rng = np.random.default_rng(mark)
    return {
        "image": rng.integers(0, 256, (rows, side, side, 3), np.uint8),
        "observ": np.stack([np.full(rows, mark), np.arange(rows)], 1),
        "action": np.arange(rows, dtype=np.float32)[:, None].repeat(2, 1),
        "reward": np.arange(rows, dtype=np.float32) / 2,
    }


def assert_same(found, expected):
    """Every column of `expected` is in `found`, bit for bit, and only flags are there besides."""
    assert set(found) - set(FLAGS) == set(expected) - set(FLAGS)
    for name, column in expected.items():
        np.testing.assert_array_equal(found[name], column, err_msg=name, strict=True)
        assert found[name].tobytes() == column.tobytes(), name


def marks(data):
    return [int(episode["observ"][0, 0]) for episode in data]
