"""dm_control as Gymnasium."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from collector import _args
from collector._optional import require
from collector.envs import headless
from collector.envs._common import Size, suggest
from collector.envs.adapters import DmEnvWrapper
from collector.errors import MissingDependencyError, UsageError

_UNLIMITED = 1e10  # MuJoCo's mjMAXVAL, the bound of an actuator that has none.
_CAMERAS = {"quadruped": 2}  # Camera 0 shows the whole arena, with the body a few pixels wide.


def require_dm_control(module: str = "dm_control") -> Any:
    """Import a module of dm_control, without GLFW's complaint that there is no screen."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="glfw")
        try:
            return require(module, purpose="A dmc: environment", package="dm-control")
        except MissingDependencyError:
            raise
        except Exception as error:
            if os.environ.get("MUJOCO_GL"):
                raise headless.unusable_backend(error) from error
            raise


def _is_for_the_user(record: logging.LogRecord) -> bool:
    """Drop MuJoCo's notes on deprecated attributes in the suite's own model files."""
    return "is deprecated" not in record.getMessage()


def _load(name: str, task_kwargs: dict[str, Any]) -> Any:
    suite = require_dm_control("dm_control.suite")
    tasks = {f"{domain}-{task}": (domain, task) for domain, task in suite.ALL_TASKS}
    name = f"ball_in_{name}" if name.startswith("cup-") else name
    if name not in tasks:
        domains = ", ".join(sorted({domain for domain, _ in tasks.values()}))
        advice = suggest(name, tasks, f"Write domain-task, with one of these domains: {domains}.")
        raise UsageError(f"dm_control has no task {name!r}. {advice}")
    if name == "quadruped-escape":
        headless.prepare_dm_control()  # Its reset uploads the terrain to OpenGL.
    visualize = task_kwargs.pop("visualize_reward", False)
    logging.getLogger("absl").addFilter(_is_for_the_user)
    try:
        # lqr draws its model while loading. With a fixed draw, only the seed of `reset` matters.
        env = suite.load(*tasks[name], {"random": 0, **task_kwargs}, visualize_reward=visualize)
    except TypeError as error:
        if "unexpected keyword" not in str(error):
            raise
        raise UsageError(f"dm_control's {name} does not take these options: {error}.") from error
    finally:
        logging.getLogger("absl").removeFilter(_is_for_the_user)
    if "random" not in task_kwargs:
        env.task.random.seed(None)
    return env


class DeepMindWrapper(DmEnvWrapper):
    """A dm_control environment as a Gymnasium environment that renders.

    `env` is an environment, or the name of a suite task such as "walker-walk", which is loaded with
    `task_kwargs`. Observations are the task's states; `render()` gives a frame of `size` from
    `camera`, a number or a name (-1 is the free camera). `reset(seed=s)` starts the episode that a
    task freshly loaded with `random=s` starts with. The first frame finds a renderer if need be.
    """

    def __init__(
        self,
        env: Any,
        size: Size = 64,
        camera: int | str | None = None,
        render_mode: str | None = "rgb_array",
        **task_kwargs: Any,
    ) -> None:
        self._size = _args.height_width("size", size)
        if render_mode not in ("rgb_array", None):
            raise UsageError(f"render_mode must be 'rgb_array' or None, got {render_mode!r}.")
        if isinstance(env, str):
            camera = _CAMERAS.get(env.partition("-")[0]) if camera is None else camera
            env = _load(env, task_kwargs)
        elif task_kwargs:
            raise UsageError(
                f"{sorted(task_kwargs)} are options for loading a task, but the environment is "
                "loaded already. Pass the task's name instead."
            )
        if not hasattr(env, "physics"):
            raise UsageError(
                f"DeepMindWrapper needs a dm_control environment, but {type(env).__name__} has no "
                "`physics`. Use DmEnvWrapper for other dm_env environments."
            )
        super().__init__(env)
        self._camera = self._checked(camera)
        self.render_mode = render_mode
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": 1 / env.control_timestep()}
        actions = self.action_space
        if isinstance(actions, spaces.Box) and actions.low.dtype.kind == "f":
            low = np.where(actions.low <= -_UNLIMITED, -np.inf, actions.low)
            high = np.where(actions.high >= _UNLIMITED, np.inf, actions.high)
            self.action_space = spaces.Box(low, high, dtype=actions.low.dtype.type)
        self._closed = False

    def _checked(self, camera: int | str | None) -> int | str:
        model = self.env.physics.model
        names = [model.id2name(index, "camera") for index in range(model.ncam)]
        if camera is None:
            return 0 if names else -1
        if camera not in (*names, *range(-1, len(names))):
            raise UsageError(
                f"camera must be a number from -1 to {len(names) - 1} or one of {names}, "
                f"got {camera!r}."
            )
        return camera

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        headless.prepare_dm_control()
        physics = self.env.physics
        height, width = self._size
        buffer = physics.model.vis.global_
        if height > buffer.offheight or width > buffer.offwidth:
            buffer.offheight = max(height, buffer.offheight)
            buffer.offwidth = max(width, buffer.offwidth)
            self._free_contexts()
        try:
            gl = physics.contexts.gl
        except Exception as error:
            raise headless.unusable_backend(error) from error
        with gl.make_current() as context:
            # dm_control assumes that its context stays current, but others share the thread.
            context.call(gl._platform_make_current)
        return np.ascontiguousarray(physics.render(height, width, camera_id=self._camera))

    def _free_contexts(self) -> None:
        # `physics.free()` would also delete the simulation, which callers read after `close`.
        physics = self.env.physics
        if getattr(physics, "_contexts", None) and not sys.is_finalizing():
            physics._free_rendering_contexts()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._free_contexts()
            super().close()
