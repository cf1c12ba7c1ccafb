"""Reaching the members of Gymnasium's vector environments, and copying what they return."""

import copy
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

_NAME = "_collector_call"
_IMMUTABLE = (bool, int, float, str, np.number, np.bool_, type(None))


def copied(value: Any) -> Any:
    """Return a deep copy, several times faster than `deepcopy` for what environments return."""
    if type(value) is np.ndarray and value.dtype != object:
        return value.copy()
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return value if isinstance(value, _IMMUTABLE) else copy.deepcopy(value)


def copied_info(info: dict[str, Any]) -> dict[str, Any]:
    """Copy the arrays and dicts of an info. Other objects may be live handles, and are shared."""
    return {
        key: copied_info(value)
        if isinstance(value, dict)
        else (value.copy() if isinstance(value, np.ndarray) else value)
        for key, value in info.items()
    }


def call_on_members(envs: SyncVectorEnv | AsyncVectorEnv, function: Callable[[Any], Any]) -> Any:
    """The results in a list. `function` must pickle, and not raise: that would end a worker."""
    if isinstance(envs, SyncVectorEnv):
        return list(map(function, envs.envs))
    envs.set_attr(_NAME, functools.partial(_in_worker, function))
    return list(envs.call(_NAME))


def _in_worker(function: Callable[[Any], Any]) -> Any:
    """A worker calls attributes without their environment, which is a variable of its loop."""
    env = sys._getframe(1).f_locals.get("env")
    return None if env is None else function(env)
