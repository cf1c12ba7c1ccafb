"""What a recorder can tell of an environment by itself: package versions and its rate."""

import contextlib
import functools
import importlib.metadata
import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any

from collector._types import JsonObject
from collector._version import __version__

#: Attributes of Gymnasium's wrappers and ours that count the inner steps of one step.
_REPEATS = {
    "ActionRepeat": "amount",
    "AtariPreprocessing": "frame_skip",
    "MaxAndSkipObservation": "_skip",
}
#: Packages that do an environment's work, by a word in the name of a module of its classes.
_ENGINES = {"mujoco": ("mujoco",), "deepmind": ("dm_control", "mujoco"), "box2d": ("Box2D",)}
_MOST_WRAPPERS = 64
_ATARI_FPS = 60


def noted_of(env: Any) -> JsonObject:
    chain = _chain(env)
    modules = [kind.__module__ for own in chain for kind in type(own).__mro__]
    if isinstance(entry_point := getattr(getattr(env, "spec", None), "entry_point", None), str):
        modules.append(entry_point.partition(":")[0])
    packages = {module.partition(".")[0] for module in modules} - {"collector", "__main__"}
    packages.update(
        name for word in _ENGINES if word in " ".join(modules) for name in _ENGINES[word]
    )
    found = {name: _version(name) for name in sorted(packages - sys.stdlib_module_names)}
    versions = {"collector": __version__, **{name: own for name, own in found.items() if own}}
    fps = _fps(chain)
    return {"versions": versions} | ({} if fps is None else {"fps": fps})


def _chain(env: Any) -> list[Any]:
    """From the outermost wrapper inward; of a vector environment, into its first member."""
    chain: list[Any] = []
    while env is not None and len(chain) < _MOST_WRAPPERS:
        chain.append(env)
        own = getattr(env, "__dict__", {})
        members = own.get("envs")
        env = own.get("env", members[0] if isinstance(members, list) and members else None)
    return chain


@functools.cache
def _version(package: str) -> str | None:
    version = getattr(sys.modules.get(package), "__version__", None)
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return version if isinstance(version, str) else importlib.metadata.version(package)
    return None


def _fps(chain: Sequence[Any]) -> float | None:
    """`render_fps` is no guide: many environments give one that has nothing to do with time."""
    try:
        seconds = _seconds(chain[-1])
    except Exception:  # A property of the environment failed. That must not stop a recording.
        return None
    for wrapper in chain:
        if seconds and (repeats := _REPEATS.get(type(wrapper).__name__)):
            seconds *= vars(wrapper).get(repeats, 1)
    return round(1 / seconds, 6) if seconds and 1e-9 < seconds < 1e6 else None


def _seconds(env: Any) -> float | None:
    if type(env).__module__ == "collector.envs.deepmind":
        return float(1 / env.metadata["render_fps"])
    if type(env).__name__ == "AtariEnv" and isinstance(skip := vars(env).get("_frameskip"), int):
        return skip / _ATARI_FPS
    for name in ("dt", "tau", "step_dt", "control_timestep"):
        value = getattr(env, name, None)
        if isinstance(value, numbers.Real) and 0 < float(value) < math.inf:
            return float(value)
    return None
