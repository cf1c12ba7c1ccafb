import os
import subprocess
import sys
import textwrap

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces


def _counter_class():
    # Defined in a function so that cloudpickle sends it by value to spawned workers.
    class Counter(gymnasium.Env):
        """Observes t in one reused buffer, pays 10t, and terminates after `length` steps."""

        metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

        def __init__(self, length=3, actions=None, render_mode="rgb_array"):
            self.length, self.render_mode, self.t, self.actions = length, render_mode, 0, []
            self.observation_space = spaces.Dict({"t": spaces.Box(0, 1000, (1,), np.float64)})
            self.action_space = spaces.Discrete(4) if actions is None else actions
            self.buffer = {"t": np.zeros(1)}

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.t = self.buffer["t"][0] = 0
            return self.buffer, {}

        def step(self, action):
            self.actions.append(action)
            self.t += 1
            self.buffer["t"][0] = self.t
            return self.buffer, 10.0 * self.t, self.t == self.length, False, {"t": self.t}

        def render(self):
            return np.full((33, 47, 3), 40 * self.t % 256, np.uint8)

    return Counter


@pytest.fixture
def Counter():
    return _counter_class()


@pytest.fixture
def module(monkeypatch, Counter):
    """An importable module `toys` that holds Counter, for `module:callable` descriptors."""
    toys = type(sys)("toys")
    toys.Counter = Counter
    monkeypatch.setitem(sys.modules, "toys", toys)
    return toys


@pytest.fixture
def play():
    """Return everything that `steps` seeded steps show, as bytes."""

    def play(env, seed, steps=10):
        env.action_space.seed(seed)
        space = env.observation_space
        seen = [spaces.flatten(space, env.reset(seed=seed)[0]).tobytes()]
        for _ in range(steps):
            observation, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            seen.append((spaces.flatten(space, observation).tobytes(), reward, terminated))
            if terminated or truncated:
                break
        return seen

    return play


@pytest.fixture
def script(tmp_path):
    """Run code in a fresh interpreter, as on a machine without a screen."""

    def script(code, **environ):
        unset = ("MUJOCO_GL", "PYOPENGL_", "DISPLAY", "WAYLAND_DISPLAY", "SDL_", "PYGAME_")
        clean = {key: value for key, value in os.environ.items() if not key.startswith(unset)}
        path = tmp_path / "script.py"
        path.write_text(textwrap.dedent(code))
        return subprocess.run(
            [sys.executable, path], env=clean | environ, capture_output=True, text=True, timeout=200
        )

    return script
