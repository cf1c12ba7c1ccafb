"""Rendering on a machine without a screen: OpenGL for MuJoCo, SDL for pygame."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import subprocess
import sys
import threading

from collector.errors import MissingDependencyError

INSTALL_ADVICE = (
    "Install a software renderer (Debian and Ubuntu: apt-get install libosmesa6; Fedora: dnf "
    "install mesa-compat-libOSMesa) or your GPU's EGL driver, or go without pixels (pixels=False)."
)

_PROBE = """
import mujoco
gl = mujoco.GLContext(8, 8)
gl.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 100).free()
gl.free()
"""
_lock = threading.RLock()


def _has_screen() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))


def quiet_pygame() -> None:
    """Keep pygame from printing its banner, catching SIGTERM and probing absent devices."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")
    if not _has_screen():
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")


def _failure(backend: str) -> str | None:
    """Return why `backend` cannot render, or None if it can.

    The attempt runs in another process: PyOpenGL binds to one platform for good, and a broken
    driver may crash whoever loads it.
    """
    environ = {**os.environ, "MUJOCO_GL": backend, "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        done = subprocess.run(
            [sys.executable, "-c", _PROBE],
            env=environ,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=120,
        )
    except subprocess.TimeoutExpired:
        return "no answer"
    if done.returncode == 0:
        return None
    return (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1][:120]


def choose_opengl() -> None:
    """Set `MUJOCO_GL` to the first backend that renders here, unless it is set already.

    Child processes inherit the choice. macOS and Windows have one backend and need none.
    """
    with _lock:
        if os.environ.get("MUJOCO_GL") or sys.platform != "linux":
            return
        if importlib.util.find_spec("mujoco") is None:  # Importing it would settle on a backend.
            raise MissingDependencyError(
                "This task needs MuJoCo, which is not installed. "
                "Run: pip install 'gymnasium[mujoco]'"
            )
        failures = []
        for backend in ("egl", "glfw", "osmesa") if _has_screen() else ("egl", "osmesa"):
            failure = _failure(backend)
            if failure is None:
                os.environ["MUJOCO_GL"] = backend
                return
            failures.append(f"{backend}: {failure}")
    raise MissingDependencyError(
        f"MuJoCo found no working OpenGL renderer. {INSTALL_ADVICE} Tried {'; '.join(failures)}"
    )


def unusable_backend(error: Exception) -> MissingDependencyError:
    """Return the error for a backend that `MUJOCO_GL` names and that does not work."""
    return MissingDependencyError(
        f"MuJoCo cannot render with MUJOCO_GL={os.environ.get('MUJOCO_GL', '')} "
        f"({type(error).__name__}: {error}). Unset MUJOCO_GL to have a renderer chosen. "
        f"If none works: {INSTALL_ADVICE}"
    )


@functools.cache
def prepare_dm_control() -> None:
    """Give dm_control a working renderer, even if it was imported before one was chosen."""
    with _lock:
        loaded = sys.modules.get("dm_control._render")
        if loaded is None or not (
            loaded.BACKEND in ("egl", "osmesa") or (loaded.BACKEND == "glfw" and _has_screen())
        ):
            choose_opengl()
        try:
            render = importlib.import_module("dm_control._render")
            if (os.environ.get("MUJOCO_GL") or render.BACKEND) != render.BACKEND:
                # Left alone, dm_control settles on GLFW at import, with or without a screen.
                importlib.reload(render)
        except Exception as error:
            raise unusable_backend(error) from error
        if render.BACKEND == "egl":
            # MuJoCo's own renderer shuts the shared display at exit. Have it register that now, so
            # that it runs after dm_control's contexts are freed.
            with contextlib.suppress(Exception):
                importlib.import_module("mujoco.egl").GLContext(1, 1).free()
        if render.BACKEND == "osmesa":
            # By default OSMesa renders on a pool thread that Python stops before the context is
            # freed, which ends every run in tracebacks. EGL and GLFW use the caller's thread too.
            executor = importlib.import_module("dm_control._render.executor")
            vars(render)["Renderer"] = functools.partial(
                render.Renderer, render_executor_class=executor.PassthroughRenderExecutor
            )
