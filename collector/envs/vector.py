"""`make_vector`: several environments of one descriptor, stepped together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from collector import _args
from collector._autoreset import as_mode
from collector._members import copied, copied_info
from collector.envs._common import Reset, Step, leaves, process_context
from collector.envs.factory import make
from collector.errors import UsageError


class Member(gymnasium.Wrapper):
    """A sub-environment: it hands out copies, and its first reset has a seed.

    Gymnasium's vector environments reset before they copy `final_obs`, so an environment that
    reuses its buffers would lose its final observation.
    """

    def __init__(self, env: gymnasium.Env, seed: int | None) -> None:
        super().__init__(env)
        self._first_seed = seed
        self.metadata = dict(env.metadata)  # Some releases write the autoreset mode into it.
        if "recipe" in vars(env):
            self.recipe = vars(env)["recipe"]

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        seed, self._first_seed = self._first_seed if seed is None else seed, None
        observation, info = self.env.reset(seed=seed, options=options)
        return copied(observation), copied_info(info)

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return copied(observation), reward, terminated, truncated, copied_info(info)


def make_member(
    descriptor: str,
    options: dict[str, Any],
    seed: int | None,
    wrap: Callable[[gymnasium.Env], gymnasium.Env] | None = None,
) -> Member:
    """Build one sub-environment, in whichever process it is to live."""
    env = make(descriptor, **options)
    if wrap is not None:
        env = wrap(env)
        if not isinstance(env, gymnasium.Env):
            raise UsageError(f"wrap must return a Gymnasium environment, got {env!r}.")
    return Member(env, seed)


def make_vector(
    descriptor: str,
    n: int,
    seed: int | None = None,
    *,
    processes: bool = False,
    ray: str | None = None,
    ray_options: Mapping[str, Any] | None = None,
    autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
    wrap: Callable[[gymnasium.Env], gymnasium.Env] | None = None,
    start_method: str | None = None,
    **options: Any,
) -> VectorEnv:
    """Build `n` environments with `make(descriptor, **options)`, as a Gymnasium vector environment.

    They run in this process, or with `processes=True` each in its own. The first `reset()` seeds
    environment i with `seed * n + i`, so that two seeds share no environment; the attribute `seeds`
    lists these. A seed passed to `reset` wins, and means what it means in Gymnasium. `wrap` is
    applied to each environment, and without it the result has their `recipe`.

    With `ray`, the address of a cluster or "local" to start one, each lives on a Ray actor.
    `ray_options`, such as `num_gpus`, go to these actors.
    """
    n, mode = _args.whole_number("n", n, 1, _args.MAX_ENVS), as_mode(autoreset_mode)
    seed = None if seed is None else _args.whole_number("seed", seed, 0)
    seeds = [None if seed is None else seed * n + index for index in range(n)]
    builders: list[Callable[[], gymnasium.Env]] = [
        functools.partial(make_member, descriptor, options, each, wrap) for each in seeds
    ]
    envs: VectorEnv
    first: Any
    if ray is not None:
        if _args.flag("processes", processes) or start_method is not None:
            raise UsageError("With ray, environments live on actors. Leave out processes.")
        from collector.envs.ray_vector import RayVectorEnv

        first = envs = RayVectorEnv(builders, ray, mode, ray_options)
    elif ray_options:
        raise UsageError("Options for Ray's actors need a cluster. Name one with ray.")
    elif _args.flag("processes", processes):
        # A first copy shows mistakes here, and loads what decides whether forking is safe.
        with make_member(descriptor, options, None, wrap) as first:
            kinds = leaves(first.observation_space).values()
        fixed = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
        envs = AsyncVectorEnv(
            builders,
            shared_memory=all(isinstance(kind, fixed) for kind in kinds),
            context=process_context(start_method).get_start_method(),
            autoreset_mode=mode,
        )
    else:
        envs = SyncVectorEnv(builders, autoreset_mode=mode)
        first = envs.envs[0]
    envs.spec = first.spec
    vars(envs)["seeds"] = seeds
    if "recipe" in vars(first):
        vars(envs)["recipe"] = first.recipe
    if seed is not None:
        envs.action_space.seed(seed)
    return envs
