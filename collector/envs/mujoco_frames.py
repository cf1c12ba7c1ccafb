"""Frames of Gymnasium's MuJoCo tasks that depend on the state alone."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import RecordConstructorArgs

from collector.envs import headless
from collector.errors import UsageError


def _free(viewer: Any) -> None:
    """Free a viewer's textures in its own context. By default they go from the current one."""
    with contextlib.suppress(Exception):
        viewer.make_context_current()
        viewer.con.free()


class MujocoFrames(gymnasium.Wrapper, RecordConstructorArgs):
    """Render from `camera`, by default the one that follows the body, and repeatably.

    Gymnasium's renderer draws into whichever OpenGL context was used last, which garbles frames
    when a process has several environments, and aims its free camera by the first state it sees.
    """

    def __init__(self, env: gymnasium.Env, camera: int | str | None = None) -> None:
        RecordConstructorArgs.__init__(self, camera=camera)
        gymnasium.Wrapper.__init__(self, env)
        inner: Any = env.unwrapped
        names = [inner.model.camera(index).name for index in range(inner.model.ncam)]
        if camera not in (None, *names, *range(-1, len(names))):
            raise UsageError(
                f"camera must be a number from -1 to {len(names) - 1} or one of {names}, "
                f"got {camera!r}."
            )
        if camera is None and "track" in names:
            camera = "track"
        self._camera = names.index(camera) if isinstance(camera, str) else camera
        self._release: Any = None

    def render(self) -> Any:
        inner: Any = self.env.unwrapped
        renderer = inner.mujoco_renderer
        if self._camera is not None:
            renderer.camera_id = self._camera
        if renderer.viewer is None:
            self._open(inner.model, renderer)
        renderer.viewer.make_context_current()
        return self.env.render()

    def _open(self, model: Any, renderer: Any) -> None:
        import mujoco

        try:
            viewer = renderer._get_viewer(self.render_mode)
        except Exception as error:
            raise headless.unusable_backend(error) from error
        self._release = weakref.finalize(self, _free, viewer)
        self._release.atexit = False
        if "lookat" not in (renderer.default_cam_config or {}):
            rest = mujoco.MjData(model)
            mujoco.mj_kinematics(model, rest)
            viewer.cam.lookat[:] = np.median(rest.geom_xpos, axis=0)

    def close(self) -> None:
        if self._release is not None:
            self._release()
        self.env.close()
