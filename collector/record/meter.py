"""Measuring the time of a step, for an environment in wrappers that may repeat actions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import orjson

from collector import _args
from collector.schema import rate
from collector.schema.environment import Environment, environment_from_json

Describe = Callable[[Environment], object]


def with_fps(environment: Environment, fps: float | None) -> Environment:
    noted = {key: value for key, value in environment.noted.items() if key != "fps"}
    noted |= {} if fps is None else {"fps": fps}
    return environment_from_json(orjson.loads(environment.json) | {"noted": noted})


def meter_for(env: Any, environment: Environment | None, describe: Describe) -> "Meter | None":
    """None if `environment` has its rate already, or if there is nothing to measure it by."""
    if environment is None or "fps" in environment.noted:
        return None
    probes = [_Probe(inner) for inner in rate.innermost(env)]
    if not probes or not all(probe.works for probe in probes):
        return None
    return Meter(env, probes, environment, describe)


class _Probe:
    """Reads a simulator's own clock. Without one, it counts the calls of its `step`."""

    def __init__(self, env: Any) -> None:
        self._env, self._calls, self._start = env, 0, 0.0
        self._has_clock = _clock(env) is not None
        self._seconds = None if self._has_clock else rate.step_seconds(env)
        self.works = self._has_clock or self._seconds is not None

    def start(self) -> None:
        if self._has_clock:
            self._start = _clock(self._env) or 0.0
        elif (own := vars(self._env).get("step")) is not self:
            self._calls, self._step, self._shadowed = 0, self._env.step, own
            self._env.step = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        return self._step(*args, **kwargs)

    def stop(self) -> float:
        """The simulated seconds since `start`. The environment is again as it was."""
        if self._seconds is None:
            return (_clock(self._env) or 0.0) - self._start
        if vars(self._env).get("step") is self:
            del self._env.step
            if self._shadowed is not None:
                self._env.step = self._shadowed
        return self._calls * self._seconds


def _clock(env: Any) -> float | None:
    """The seconds that ale-py, MuJoCo or dm_control has simulated."""
    own = getattr(env, "__dict__", {})
    if type(own.get("ale")).__name__ == "ALEInterface":
        return float(own["ale"].getFrameNumber() / rate.ATARI_FPS)
    data = getattr(own["_physics"], "data", None) if "_physics" in own else own.get("data")
    return float(data.time) if data is not None and type(data).__name__ == "MjData" else None


class Meter:
    """Steps an environment, and calls `describe` when its rate is known or proves uneven.

    A step at an episode's end does not count, since it may be cut short or include a reset. Nor
    does the step after it, which may only reset.
    """

    def __init__(
        self, env: Any, probes: list[_Probe], environment: Environment, describe: Describe
    ) -> None:
        self._env, self._probes = env, probes
        self._environment, self._describe = environment, describe
        self._seconds: float | None = None
        self._ended = [False] * len(probes)

    def step(self, action: Any) -> Any:
        if not (probes := self._probes):
            return self._env.step(action)
        try:
            for probe in probes:
                probe.start()
            result = self._env.step(action)
        finally:
            elapsed = [probe.stop() for probe in probes]
        if len(result) == 5:
            before, self._ended = self._ended, self._endings(result[2], result[3])
            for seconds, was_over, is_over in zip(elapsed, before, self._ended, strict=True):
                if seconds != self._seconds and not (was_over or is_over) and self._probes:
                    self._note(seconds)
        return result

    def _endings(self, terminated: Any, truncated: Any) -> list[bool]:
        count = len(self._probes)
        if type(terminated) is bool is type(truncated):
            return [terminated or truncated] * count
        ended = np.ravel(np.logical_or(_args.to_numpy(terminated), _args.to_numpy(truncated)))
        return list(ended.tolist()) if len(ended) == count else [bool(ended.all())] * count

    def _note(self, seconds: float) -> None:
        if self._seconds is None and (fps := rate.as_fps(seconds)):
            self._seconds = seconds
            self._describe(with_fps(self._environment, fps))
        elif self._seconds is None or not math.isclose(seconds, self._seconds, rel_tol=1e-6):
            self._probes = []
            self._describe(self._environment)
