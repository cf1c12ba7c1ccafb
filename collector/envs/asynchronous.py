"""`Async`: an environment that steps in a thread or process of its own."""

from __future__ import annotations

import functools
import inspect
import multiprocessing.util
import sys
from collections.abc import Callable
from typing import Any, cast

import gymnasium

from collector.envs._common import process_context
from collector.errors import UsageError
from collector.schema import rate
from collector.workers.hosts import ProcessWorker, ThreadWorker, Worker, snapshot

_FIXED = ("observation_space", "action_space", "metadata", "render_mode", "spec")


def _build(constructor: Callable[[], Any]) -> gymnasium.Env:
    env = constructor()
    if not isinstance(env, gymnasium.Env):
        raise UsageError(
            f"The constructor must return a Gymnasium environment, got {type(env).__name__}. "
            "Adapt it with OldGymWrapper or DmEnvWrapper."
        )
    return env


def _describe(env: gymnasium.Env) -> dict[str, Any]:
    recipe = {"recipe": vars(env)["recipe"]} if "recipe" in vars(env) else {}
    seconds = {rate.REMOTE_SECONDS: rate.step_seconds(env)}
    return {name: getattr(env, name) for name in _FIXED} | recipe | seconds


def _look_up(env: gymnasium.Env, name: str) -> tuple[str, Any]:
    if not env.has_wrapper_attr(name):
        return "missing", None
    value = env.get_wrapper_attr(name)
    return ("method", None) if inspect.isroutine(value) else ("value", value)


def _call(env: gymnasium.Env, name: str, args: Any, kwargs: Any) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)


def _call_and_copy(env: gymnasium.Env, name: str, args: Any, kwargs: Any) -> Any:
    return snapshot(_call(env, name, args, kwargs))


def _set(env: gymnasium.Env, name: str, value: Any, force: bool) -> bool:
    if not force and not env.has_wrapper_attr(name):
        return False
    env.set_wrapper_attr(name, value)
    return True


def _generator(env: gymnasium.Env) -> Any:
    return env.unwrapped._np_random


class Async(gymnasium.Env):
    """Run `constructor()` in a "thread" or a "process", and use it like a local environment.

    The default is a thread, but on macOS a process: there only a main thread may open GLFW or SDL.

    With `blocking=False`, `step`, `reset` and `call` return a promise: a function without arguments
    that waits for the result, and gives the same one every time. Calls run in the order they were
    made, and their arguments and results are copies. Reading an attribute waits its turn too.

    An exception in the environment is raised here as a `WorkerError` with its traceback, and the
    environment stays usable. A process that dies fails every promise. `close` finishes what is
    queued, and kills a process that takes over `close_timeout` seconds; it also runs at exit.
    """

    def __init__(
        self,
        constructor: Callable[[], gymnasium.Env],
        strategy: str | None = None,
        *,
        start_method: str | None = None,
        close_timeout: float = 10.0,
    ) -> None:
        if not callable(constructor):
            raise UsageError(
                f"Async needs a function that builds the environment, got {constructor!r}. "
                "Write Async(lambda: make(...))."
            )
        if not isinstance(close_timeout, int | float) or not close_timeout > 0:
            raise UsageError(f"close_timeout must be a positive number, got {close_timeout!r}.")
        if strategy is None:
            strategy = "process" if sys.platform == "darwin" else "thread"
        build = functools.partial(_build, constructor)
        self._worker: Worker
        if strategy == "thread":
            self._worker = ThreadWorker(build, close_timeout)
        elif strategy == "process":
            self._worker = ProcessWorker(build, close_timeout, process_context(start_method))
        else:
            raise UsageError(f"strategy must be 'thread' or 'process', got {strategy!r}.")
        # A queued step may overwrite a reused buffer; between processes, pickling is the copy.
        self._invoke = _call_and_copy if strategy == "thread" else _call
        # Unlike atexit, this runs in multiprocessing workers, and before their children are joined.
        self._finalize = multiprocessing.util.Finalize(self, self._worker.close, exitpriority=10)
        try:
            self._worker.started.result()
            vars(self).update(self._worker.submit(_describe).result())
        except BaseException:
            self.close()
            raise

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            kind, value = self._worker.submit(_look_up, name).result()
            if kind != "missing":
                return functools.partial(self.call, name) if kind == "method" else value
        raise AttributeError(f"The environment inside Async has no attribute {name!r}")

    def __reduce__(self) -> Any:
        raise UsageError("An Async environment cannot be copied or pickled. Pass its constructor.")

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Set an attribute of the environment in the worker."""
        return cast(bool, self._worker.submit(_set, name, value, force).result())

    @property
    def _np_random(self) -> Any:  # type: ignore[override]
        return self._worker.submit(_generator).result()

    @property
    def np_random(self) -> Any:
        """The environment's generator; from a process, a copy of it."""
        return self.__getattr__("np_random")

    @np_random.setter
    def np_random(self, value: Any) -> None:
        self.set_wrapper_attr("np_random", value)

    @property
    def np_random_seed(self) -> int:
        return cast(int, self.__getattr__("np_random_seed"))

    def call(self, name: str, /, *args: Any, blocking: bool = True, **kwargs: Any) -> Any:
        """Call the method `name` of the environment, or of the first wrapper in it that has one."""
        future = self._worker.submit(self._invoke, name, args, kwargs)
        return future.result() if blocking else lambda: future.result()

    def reset(
        self,
        *,
        seed: int | None = None,
        options: dict[str, Any] | None = None,
        blocking: bool = True,
    ) -> Any:
        return self.call("reset", seed=seed, options=options, blocking=blocking)

    def step(self, action: Any, blocking: bool = True) -> Any:
        return self.call("step", action, blocking=blocking)

    def render(self) -> Any:
        return self.call("render")

    def close(self) -> None:
        self._finalize()
