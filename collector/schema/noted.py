"""What a recorder can tell of an environment by itself: package versions and its rate."""

import contextlib
import functools
import importlib.metadata
import sys
from typing import Any

from collector._types import JsonObject
from collector._version import __version__
from collector.schema import rate

#: Packages that do an environment's work, by a word in the name of a module of its classes.
_ENGINES = {"mujoco": ("mujoco",), "deepmind": ("dm_control", "mujoco"), "box2d": ("Box2D",)}
_MOST_WRAPPERS = 64


def noted_of(env: Any) -> JsonObject:
    chain = _chain(env)
    modules = [kind.__module__ for wrapper in chain for kind in type(wrapper).__mro__]
    if isinstance(entry_point := getattr(getattr(env, "spec", None), "entry_point", None), str):
        modules.append(entry_point.partition(":")[0])
    packages = {module.partition(".")[0] for module in modules} - {"collector", "__main__"}
    packages.update(
        name for word in _ENGINES if word in " ".join(modules) for name in _ENGINES[word]
    )
    found = {name: _version(name) for name in sorted(packages - sys.stdlib_module_names)}
    versions = {
        "collector": __version__,
        **{name: version for name, version in found.items() if version},
    }
    fps = rate.as_fps(rate.step_seconds(env))
    return {"versions": versions} | ({} if fps is None else {"fps": fps})


def _chain(env: Any) -> list[Any]:
    """From the outermost wrapper inward; of a vector environment, into its first member."""
    chain: list[Any] = []
    while env is not None and len(chain) < _MOST_WRAPPERS:
        chain.append(env)
        env = next(iter(rate.inside(env)), None)
    return chain


@functools.cache
def _version(package: str) -> str | None:
    version = getattr(sys.modules.get(package), "__version__", None)
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return version if isinstance(version, str) else importlib.metadata.version(package)
    return None
