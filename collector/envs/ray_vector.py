"""A vector environment whose members live on Ray actors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from collector._autoreset import reset_mask
from collector._types import Array
from collector.errors import CollectorError, UsageError, WorkerError
from collector.schema import rate
from collector.workers.protocol import State, Warnings, environment_failure, pack_call, unpack_reply
from collector.workers.ray_actors import CollectorWorker
from collector.workers.ray_cluster import actor_class, cause_of_death, connected

_START_SECONDS, _CLOSE_SECONDS = 600.0, 30.0


def _call(state: State, method: str, *args: Any) -> Any:
    """Runs in the actor."""
    try:
        return getattr(state.setdefault("member", _RemoteMember()), method)(*args)
    except CollectorError:
        raise
    except Exception as error:
        raise WorkerError(environment_failure(error)) from None


class _RemoteMember:
    env: gymnasium.Env

    def build(self, builder: Callable[[], gymnasium.Env]) -> tuple[Any, ...]:
        self.env = env = builder()
        facts = (
            env.metadata,
            env.render_mode,
            env.spec,
            vars(env).get("recipe"),
            rate.step_seconds(env),
        )
        return env.observation_space, env.action_space, *facts

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, ...]:
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any, same_step: bool) -> tuple[Any, ...]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        final = None
        if same_step and (terminated or truncated):
            final = {"final_obs": observation, "final_info": info}
            observation, info = self.env.reset()
        return observation, reward, terminated, truncated, info, final

    def restart(self) -> tuple[Any, ...]:
        observation, info = self.env.reset()
        return observation, 0.0, False, False, info, None

    def call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        found = self.env.get_wrapper_attr(name)
        return found(*args, **kwargs) if callable(found) else found

    def set_attr(self, name: str, value: Any) -> None:
        self.env.set_wrapper_attr(name, value)

    def close(self) -> None:
        if hasattr(self, "env"):
            self.env.close()


class RayVectorEnv(VectorEnv):
    """Behaves as `SyncVectorEnv` does, but its members step at the same time.

    They reserve no CPU unless `options` say so, so that any number of them fits any cluster.
    """

    def __init__(
        self,
        builders: Sequence[Callable[[], gymnasium.Env]],
        address: str,
        autoreset_mode: AutoresetMode,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.num_envs, self.autoreset_mode = len(builders), autoreset_mode
        self._cleanup = contextlib.ExitStack()
        self._actors: list[Any] = []
        self._warned: Warnings = set()
        self._observations: list[Any] = [None] * self.num_envs
        self._ended = np.zeros(self.num_envs, bool)
        #: False until the first `reset`, and after a call that only some members completed.
        self._in_step = False
        try:
            self._ray = self._cleanup.enter_context(connected(address))
            kind = actor_class(CollectorWorker, {"num_cpus": 0, **(options or {})})
            self._actors += [kind.remote() for _ in builders]
            calls = {index: ("build", builder) for index, builder in enumerate(builders)}
            self._describe(self._ask(calls, _START_SECONDS))
        except BaseException:
            self._release()
            raise

    def _describe(self, members: list[tuple[Any, ...]]) -> None:
        observations, actions, metadata, self.render_mode, self.spec, recipe, seconds = members[0]
        for index, (own_observations, own_actions, *_) in enumerate(members):
            if (own_observations, own_actions) != (observations, actions):
                raise UsageError(
                    f"Environment {index} has the spaces {own_observations} and {own_actions}, "
                    f"but environment 0 has {observations} and {actions}. They must agree."
                )
        self.single_observation_space, self.single_action_space = observations, actions
        self.observation_space = batch_space(observations, self.num_envs)
        self.action_space = batch_space(actions, self.num_envs)
        self.metadata = {**metadata, "autoreset_mode": self.autoreset_mode}
        if all(member[-1] == seconds for member in members):
            vars(self)[rate.REMOTE_SECONDS] = seconds
        if recipe is not None:
            self.recipe = recipe

    def _ask(self, calls: Mapping[int, tuple[Any, ...]], timeout: float | None = None) -> list[Any]:
        """Send each member its `(method, *args)`, and only then wait for the answers."""
        if not self._actors or not self._ray.is_initialized():
            raise UsageError("This vector environment, or its Ray connection, is closed.")
        pending = {
            index: self._actors[index].serve.remote(pack_call(_call, call))
            for index, call in calls.items()
        }
        values = []
        for index, call in pending.items():
            try:
                value, error = unpack_reply(self._ray.get(call, timeout=timeout), self._warned)
            except self._ray.exceptions.GetTimeoutError:
                raise WorkerError(
                    f"Environment {index} did not answer in {timeout:g} s. See `ray status` for "
                    f"resources that the cluster lacks."
                ) from None
            except self._ray.exceptions.RayError as death:
                raise WorkerError(
                    f"The Ray actor of environment {index} died ({cause_of_death(death)}). Build "
                    f"a new vector environment."
                ) from death
            if error is not None:
                raise error
            values.append(value)
        return values

    def _batch(self) -> Any:
        space = self.single_observation_space
        empty: Any = create_empty_array(space, self.num_envs, np.empty)
        return concatenate(space, self._observations, empty)

    def reset(
        self, *, seed: int | list[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset all members, or those that `options["reset_mask"]` marks."""
        count = self.num_envs
        if isinstance(seed, int | np.integer):
            seed = [int(seed) + index for index in range(count)]
        seeds = [None] * count if seed is None else seed
        if len(seeds) != count:
            raise UsageError(f"Expected one seed or a list of {count}, got {len(seeds)}.")
        mask = reset_mask(options, count)
        if not mask.any():
            raise UsageError("reset_mask must be true for at least one environment.")
        options = options and {key: value for key, value in options.items() if key != "reset_mask"}
        if not self._in_step and not mask.all():
            raise UsageError("Reset all environments before resetting some of them.")
        calls = {i: ("reset", seeds[i], options) for i in range(count) if mask[i]}
        self._in_step = False
        infos: dict[str, Any] = {}
        for index, (observation, info) in zip(calls, self._ask(calls), strict=True):
            self._observations[index], self._ended[index] = observation, False
            infos = self._add_info(infos, info, index)
        self._in_step = True
        return self._batch(), infos

    def step(self, actions: Any) -> tuple[Any, Array, Array, Array, dict[str, Any]]:
        each, mode = list(iterate(self.action_space, actions)), self.autoreset_mode
        if len(each) != self.num_envs:
            raise UsageError(f"Expected {self.num_envs} actions, got {len(each)}.")
        if not self._in_step:
            raise UsageError("Call reset() before the first step, and after a step that failed.")
        if mode is AutoresetMode.DISABLED and self._ended.any():
            raise UsageError(
                f"The episodes of environments {np.flatnonzero(self._ended).tolist()} have ended, "
                f"and autoreset is disabled. Reset them with options={{'reset_mask': ...}}."
            )
        same_step = mode is AutoresetMode.SAME_STEP
        calls = {
            index: ("restart",) if self._ended[index] else ("step", action, same_step)
            for index, action in enumerate(each)
        }
        self._in_step = False
        rewards = np.zeros(self.num_envs)
        terminated, truncated = np.zeros(self.num_envs, bool), np.zeros(self.num_envs, bool)
        infos: dict[str, Any] = {}
        for i, result in enumerate(self._ask(calls)):
            self._observations[i], rewards[i], terminated[i], truncated[i], info, final = result
            if final is not None:
                infos = self._add_info(infos, final, i)
            infos = self._add_info(infos, info, i)
        if not same_step:
            self._ended = terminated | truncated
        self._in_step = True
        return self._batch(), rewards, terminated, truncated, infos

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every member, or get an attribute that is not one."""
        return tuple(self._ask(dict.fromkeys(range(self.num_envs), ("call", name, args, kwargs))))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Give each member its own value from a list or tuple, or else all the same."""
        values = values if isinstance(values, list | tuple) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise UsageError(f"Expected one value or a list of {self.num_envs}, got {len(values)}.")
        self._ask({index: ("set_attr", name, value) for index, value in enumerate(values)})

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    def close_extras(self, **kwargs: Any) -> None:
        """Close every member that lives, and raise the first error that one of them raised."""
        try:
            if self._actors and self._ray.is_initialized():
                request = pack_call(_call, ("close",))
                calls = [actor.serve.remote(request) for actor in self._actors]
                done, _ = self._ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_SECONDS)
                errors = []
                for call in done:
                    with contextlib.suppress(self._ray.exceptions.RayError):
                        errors.append(unpack_reply(self._ray.get(call), self._warned)[1])
                if error := next(filter(None, errors), None):
                    raise error
        finally:
            self._release()

    def _release(self) -> None:
        actors, self._actors, self.closed = self._actors, [], True
        with self._cleanup:
            if actors and self._ray.is_initialized():
                for actor in actors:
                    self._ray.kill(actor)
