"""How much simulated time one step of an environment takes, where its classes tell.

`render_fps` is no guide: many environments give one that has nothing to do with time.
"""

import math
import numbers
import re
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from collector._members import call_on_members

ATARI_FPS = 60
#: The attribute in which an environment that lives in another thread or process notes its answer.
REMOTE_SECONDS = "_step_seconds"
#: Attributes of Gymnasium's wrappers and ours that count the inner steps of one step.
_REPEATS = {
    "ActionRepeat": "amount",
    "AtariFrames": "frame_skip",
    "AtariPreprocessing": "frame_skip",
    "MaxAndSkipObservation": "_skip",
    "RepeatAction": "num_repeats",
}
#: The other wrappers of these packages step once, unless their names say otherwise.
_KNOWN_PACKAGES = ("collector", "gymnasium", "gym")
_REPEATING = re.compile("skip|repeat|substep|decimation", re.IGNORECASE)
_MOST_WRAPPERS = 64


def inside(env: Any) -> list[Any]:
    """The environment that a wrapper steps, or the members of a vector environment."""
    attributes = getattr(env, "__dict__", {})
    for name in ("env", "_env", "_environment"):
        if hasattr(attributes.get(name), "step") and attributes[name] is not env:
            return [attributes[name]]
    return members if isinstance(members := attributes.get("envs"), list) else []


def innermost(env: Any) -> list[Any]:
    """What is simulated in the end: one environment, or one for each member."""
    found = [env]
    for _ in range(_MOST_WRAPPERS):
        if not any(map(inside, found)):
            return found
        found = [inner for outer in found for inner in inside(outer) or [outer]]
    return []


def step_seconds(env: Any) -> float | None:
    """None if a wrapper is not known, if members differ, or if there is no time step."""
    try:
        return _step_seconds(env)
    except Exception:  # A property of the environment failed. That must not stop a recording.
        return None


def as_fps(seconds: float | None) -> float | None:
    return round(1 / seconds, 6) if seconds and 1e-9 < seconds < 1e6 else None


def _step_seconds(env: Any) -> float | None:
    if members := inside(env):
        seconds, repeats = _agreed(list(map(_step_seconds, members))), _repeats(env)
        return seconds * repeats if seconds and repeats else None
    if REMOTE_SECONDS in vars(env):
        return _positive(vars(env)[REMOTE_SECONDS])
    if isinstance(env, AsyncVectorEnv):
        return _agreed(call_on_members(env, step_seconds)) if _repeats(env) else None
    return _time_step(env)


def _agreed(values: list[float | None]) -> float | None:
    return values[0] if len(set(values)) == 1 else None


def _steppers(env: Any) -> list[type]:
    """The classes of `env` that define `step` and do not leave it to others, the last one first."""
    return [
        kind
        for kind in type(env).__mro__
        if (step := vars(kind).get("step")) is not None
        and not getattr(step, "__isabstractmethod__", False)
        and "NotImplementedError" not in getattr(getattr(step, "__code__", 0), "co_names", ())[:1]
    ]


def _package(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _is_patched(env: Any) -> bool:
    return "step" in vars(env) and _package(type(vars(env)["step"])) != "collector"


def _repeats(wrapper: Any) -> int | None:
    if not hasattr(wrapper, "step"):  # It only holds a description.
        return 1
    kinds = _steppers(wrapper)
    if not kinds or _package(kinds[0]) not in _KNOWN_PACKAGES or _is_patched(wrapper):
        return None
    if name := _REPEATS.get(kinds[0].__name__):
        return int(getattr(wrapper, name))
    return None if _REPEATING.search(kinds[0].__name__) else 1


def _time_step(env: Any) -> float | None:
    kinds, attributes = _steppers(env), vars(env)
    if not kinds or len(set(map(_package, kinds))) > 1 or _is_patched(env):
        return None  # This `step` may call the simulator's several times.
    # Isaac Lab and mjlab have the first, and ManiSkill, robosuite and dm_control the second.
    for name in ("step_dt", "control_timestep"):
        if name in attributes or hasattr(type(env), name):
            value = getattr(env, name)
            return _positive(value() if callable(value) else value)
    if len(kinds) > 1:
        return None
    if kinds[0].__name__ == "AtariEnv":
        return _positive(attributes["_frameskip"] / ATARI_FPS)
    if kinds[0].__name__ == "AtariVectorEnv":  # It does not keep its arguments.
        return _positive(env.spec.kwargs["frameskip"] / ATARI_FPS)
    if kinds[0].__name__.startswith("CartPole") and "tau" in attributes:
        return _positive(env.tau)
    if isinstance(getattr(type(env), "dt", None), property):  # As MuJoCo's, with its `frame_skip`.
        return _positive(env.dt)
    # Beside a count of inner steps, `dt` may be the time of one of those.
    counts = [getattr(env, name) for name in dir(env) if _REPEATING.search(name)]
    if any(isinstance(count, numbers.Real) and float(count) > 1 for count in counts):
        return None
    return _positive(attributes.get("dt", getattr(type(env), "dt", None)))


def _positive(value: Any) -> float | None:
    return float(value) if isinstance(value, numbers.Real) and 0 < float(value) < math.inf else None
