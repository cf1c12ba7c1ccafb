"""Environments and policies that workers can import, and checks of what they collect."""

import os
import signal
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import collector

WALK = "collecting:Walk"


def first_time(marker):
    """True for exactly one caller, in any process."""
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


class Walk(gymnasium.Env):
    """A random walk that the actions steer. Its seed decides its length, unless one is given.

    `die=(call, n)` kills the process in its n-th "reset", "step" or "close", and `fail=(call, n)`
    raises there: in every process, or with `once` in the first to create that file.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, length=None, pause=0.0, die=None, fail=None, once=None):
        self.length, self.pause, self.die, self.fail, self.once = length, pause, die, fail, once
        self.calls = {"reset": 0, "step": 0, "close": 0}

    def _count(self, call):
        self.calls[call] += 1
        now = (call, self.calls[call])
        if now in (self.die, self.fail) and (self.once is None or first_time(self.once)):
            if now == self.fail:
                raise ZeroDivisionError("the walk is over")
            os.kill(os.getpid(), signal.SIGKILL)

    def reset(self, *, seed=None, options=None):
        self._count("reset")
        super().reset(seed=seed)
        self.left = self.length or int(self.np_random.integers(2, 9))
        self.position = self.np_random.normal(size=2)
        return self.position, {"pid": os.getpid()}

    def step(self, action):
        self._count("step")
        if self.pause:
            time.sleep(self.pause)
        self.position += action + self.np_random.normal(size=2)
        self.left -= 1
        return self.position, self.position[0], self.left == 0, False, {"pid": os.getpid()}

    def close(self):
        self._count("close")


def homeward(observation):
    return -np.tanh(observation)


def on_node(observation, annotate):
    import ray

    annotate(node=int(ray.get_runtime_context().get_node_id()[:8], 16))
    return [0, 0]


class Constant:
    def __init__(self, value=0.5):
        self.value = value

    def __call__(self, observation):
        return np.full(2, self.value)


def square(task):
    """Squares a number. For `(number, marker)`, the first process to try is killed."""
    if isinstance(task, tuple):
        task, marker = task
        if marker is None or first_time(marker):
            os.kill(os.getpid(), signal.SIGKILL)
    return task * task


def contents(path, **options):
    """Each seed's rows. No seed may occur twice."""
    data = collector.Dataset(path, **options)
    found = {
        record.seed: {name: rows.tobytes() for name, rows in episode.items() if "/" not in name}
        for record, episode in zip(data.records, data, strict=True)
    }
    assert len(found) == len(data)
    return found


def pids(path):
    return {int(episode["info/pid"][0]) for episode in collector.Dataset(path)}


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    status = Path(f"/proc/{pid}/status")
    return not status.exists() or "zombie" not in status.read_text()


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def assert_replays(path, env):
    """A plain loop with each record's seed and the stored actions sees what was stored."""
    data = collector.Dataset(path)
    assert len(data)
    for record, episode in zip(data.records, data, strict=True):
        observation, _ = env.reset(seed=record.seed)
        for row in range(record.steps + 1):
            if row:
                observation, reward, *ending, _ = env.step(episode["action"][row])
                assert np.float32(reward) == episode["reward"][row]
            seen = observation if isinstance(observation, dict) else {"observ": observation}
            for name, value in seen.items():
                np.testing.assert_array_equal(episode[name][row], value, err_msg=name)
        assert ending == [record.terminated, record.truncated]
