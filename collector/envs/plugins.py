"""Finding a Gymnasium id, by importing the installed packages that register environments."""

from __future__ import annotations

import importlib
import importlib.metadata
import importlib.util
import re

import gymnasium
from gymnasium.envs.registration import EnvSpec

from collector.envs._common import suggest
from collector.errors import MissingDependencyError, UsageError

# The module that registers the environments, what their ids look like, and what to install.
_PLUGINS = [
    ("ale_py", r"^ALE/|NoFrameskip|Deterministic-v", "ale-py"),
    ("pybullet_envs_gymnasium", r"Bullet", "pybullet-envs-gymnasium"),
    ("vizdoom.gymnasium_wrapper", r"(?i)^vizdoom", "vizdoom"),
    ("minigrid", r"^(MiniGrid|BabyAI)-", "minigrid"),
    ("gymnasium_robotics", r"^(Fetch|Hand|Adroit|PointMaze|AntMaze|Franka)", "gymnasium-robotics"),
]


def registered(name: str) -> EnvSpec | None:
    """Return the spec of an id, or of the newest version of an id that has none."""
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    versions = [s for s in gymnasium.registry.values() if s.id == f"{name}-v{s.version}"]
    return max(versions, key=lambda spec: spec.version or 0, default=None)


def find_spec(name: str) -> EnvSpec:
    """Return the spec of an id, importing plug-ins until one has registered it."""
    if spec := registered(name):
        return spec
    likely = [plugin for plugin in _PLUGINS if re.search(plugin[1], name)]
    modules = [module for module, _, _ in likely or _PLUGINS]
    modules += [entry.module for entry in importlib.metadata.entry_points(group="gymnasium.envs")]
    missing, broken = set(), ""
    for module in dict.fromkeys(modules):
        if importlib.util.find_spec(module.partition(".")[0]) is None:
            missing.add(module)
            continue
        try:
            importlib.import_module(module)
        except Exception as error:  # One broken package must not hide another's environments.
            broken += f" Importing {module} failed ({type(error).__name__}: {error})."
        if spec := registered(name):
            return spec
    for module, _, package in likely:
        if module in missing:
            raise MissingDependencyError(
                f"{name!r} looks like an environment of {package}, which is not installed. "
                f"Run: pip install '{package}'"
            )
    games = [f"atari:{s.name}" for s in gymnasium.registry.values() if s.namespace == "ALE"]
    forms = "Give a Gymnasium id, 'dmc:domain-task', 'atari:Game' or 'module:callable'."
    advice = suggest(name, [*gymnasium.registry, *games], forms)
    raise UsageError(f"There is no environment {name!r}. {advice}{broken}")
