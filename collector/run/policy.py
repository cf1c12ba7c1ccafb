"""From observations to the actions that are both sent and stored."""

import copy
import functools
import importlib
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from collector._args import same_but_for_ones, to_numpy
from collector.errors import UsageError

Policy = str | Callable[..., Any] | None
#: What a policy gets besides the observation, if it has a parameter of that name.
EXTRAS = ("rng", "memory", "annotate", "action_space")


def policy_name(policy: Policy) -> str:
    """What an episode's metadata calls the policy. Raises if it is not one."""
    if policy is None:
        return "random"
    if isinstance(policy, str) and re.fullmatch(r"random|\w+(\.\w+)*:\w+(\.\w+)*", policy):
        return policy
    if not callable(policy):
        raise UsageError(
            f"policy must be a function of an observation, 'module:callable' or 'random', got "
            f"{policy!r}."
        )
    return getattr(policy, "__name__", type(policy).__name__)


def _load(policy: str) -> Callable[..., Any]:
    module_name, _, name = policy.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(
            f"policy {policy!r}: there is no module {module_name!r}. Install it, or put its folder "
            f"on PYTHONPATH, on every machine that collects."
        ) from None
    try:
        found: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        found = None
    if not callable(found):
        raise UsageError(f"policy {policy!r}: {module_name!r} has no function or class {name!r}.")
    return cast(Callable[..., Any], found)


class PolicyEpisode:
    """What choosing actions needs to know of one running episode.

    Its random numbers follow from the episode's seed alone, and are not the environment's.
    """

    def __init__(
        self, action_space: Space[Any], annotate: Callable[[Mapping[str, Any]], None]
    ) -> None:
        self.space, self._annotate = copy.deepcopy(action_space), annotate

    def begin(self, seed: int, observation: Any) -> None:
        self.seed, self.observation = seed, observation
        self.memory: dict[str, Any] = {}
        self.space.seed(seed + 2**32)
        vars(self).pop("rng", None)
        vars(self).pop("noise_rng", None)

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, 2])

    @functools.cached_property
    def noise_rng(self) -> np.random.Generator:
        return np.random.default_rng([self.seed, 3])

    def annotate(self, **values: Any) -> None:
        self._annotate(values)


class Actor:
    """Calls a policy, and adds exploration noise."""

    def __init__(
        self,
        policy: Policy,
        observation_space: Space[Any],
        action_space: Space[Any],
        batched: bool,
        noise: float,
    ) -> None:
        self.name = policy_name(policy)
        if isinstance(policy, str):
            policy = None if policy == "random" else _load(policy)
        self._function = self._instantiate(policy) if isinstance(policy, type) else policy
        self._extras = self._wanted_extras()
        self._observation_space, self._action_space = observation_space, action_space
        self._batched, self._noise = batched, noise
        if noise > 1 and not _is_continuous(action_space):
            raise UsageError(
                f"For the discrete actions of {action_space}, noise is the probability of a random "
                f"action. It must be at most 1, got {noise}."
            )

    def _instantiate(self, kind: type) -> Callable[..., Any]:
        self._check_call(kind, "is a class, so it is built without arguments")
        policy = kind()
        if not callable(policy):
            raise UsageError(f"The policy {self.name} is a class that lacks __call__(observation).")
        return cast(Callable[..., Any], policy)

    def _wanted_extras(self) -> list[str]:
        if self._function is None:
            return []
        try:
            names = list(inspect.signature(self._function).parameters)[1:]
        except (TypeError, ValueError):
            return []
        extras = [name for name in EXTRAS if name in names]
        how = f"is called with an observation, and may also name {', '.join(EXTRAS)}"
        self._check_call(self._function, how, None, **dict.fromkeys(extras))
        return extras

    def _check_call(self, function: Callable[..., Any], how: str, *args: Any, **more: Any) -> None:
        try:
            inspect.signature(function).bind(*args, **more)
        except ValueError:
            return
        except TypeError as error:
            raise UsageError(f"The policy {self.name} {how}, but: {error}.") from None

    def act(self, episodes: Sequence[PolicyEpisode]) -> list[Any]:
        """One action for each episode, in exactly the dtype that will be stored."""
        if self._function is None:
            actions = [episode.space.sample() for episode in episodes]
        else:
            call = self._call_once if self._batched else self._call_each
            actions = [_conform(self._action_space, a) for a in call(self._function, episodes)]
        if self._noise:
            return [
                _perturb(episode.space, action, self._noise, episode.noise_rng)
                for episode, action in zip(episodes, actions, strict=True)
            ]
        return actions

    def _call_each(self, function: Callable[..., Any], episodes: Sequence[PolicyEpisode]) -> Any:
        for episode in episodes:
            extras = {
                name: getattr(episode, "space" if name == "action_space" else name)
                for name in self._extras
            }
            yield function(episode.observation, **extras)

    def _call_once(self, function: Callable[..., Any], episodes: Sequence[PolicyEpisode]) -> Any:
        def annotate(**values: Any) -> None:
            for episode, annotations in zip(
                episodes, _unstack(values, count, "annotations"), strict=True
            ):
                episode.annotate(**annotations)

        count, space = len(episodes), self._observation_space
        shared = {"annotate": annotate, "action_space": self._action_space}
        extras = {
            name: shared[name] if name in shared else [getattr(e, name) for e in episodes]
            for name in self._extras
        }
        observations = [episode.observation for episode in episodes]
        empty: Any = create_empty_array(space, count, np.empty)
        batch = concatenate(space, observations, empty)
        return _unstack(function(batch, **extras), count, "actions", self._action_space)


def _unstack(batch: Any, count: int, what: str, space: Space[Any] | None = None) -> list[Any]:
    if isinstance(batch, Mapping):
        inner = space.spaces if isinstance(space, spaces.Dict) else {}
        columns = {key: _unstack(v, count, what, inner.get(key)) for key, v in batch.items()}
        return [{key: rows[i] for key, rows in columns.items()} for i in range(count)]
    if isinstance(space, spaces.Tuple) and isinstance(batch, tuple) and len(batch) == len(space):
        items = [_unstack(v, count, what, s) for v, s in zip(batch, space.spaces, strict=True)]
        return list(zip(*items, strict=True))
    rows = batch if isinstance(batch, list | tuple) else to_numpy(batch)
    if getattr(rows, "ndim", 1) == 0 or len(rows) != count:
        raise UsageError(
            f"A batched policy must give {count} {what} for {count} observations, got "
            f"{_describe(batch)}. The batch shrinks as the collection ends."
        )
    return list(rows)


def _conform(space: Space[Any], action: Any, name: str = "action") -> Any:
    """Round an action before it is sent, so that the stored one is the one that was taken."""
    if isinstance(space, spaces.Discrete) and isinstance(action, int | np.integer):
        if 0 <= int(action) - int(space.start) < space.n:
            return np.dtype(space.dtype).type(action)
    elif isinstance(space, spaces.Dict):
        if isinstance(action, Mapping) and action.keys() == space.spaces.keys():
            return {key: _conform(s, action[key], f"{name}/{key}") for key, s in space.items()}
    elif isinstance(space, spaces.Tuple):
        if isinstance(action, tuple | list | np.ndarray) and len(action) == len(space):
            return tuple(_conform(s, action[i], f"{name}/{i}") for i, s in enumerate(space))
    elif isinstance(space, spaces.Text):
        if isinstance(action, str):
            return str(action)
    elif isinstance(space, spaces.OneOf):
        if isinstance(action, tuple) and len(action) == 2 and action[0] in range(len(space)):
            index = int(action[0])
            return np.int64(index), _conform(space.spaces[index], action[1], f"{name}/{index}")
    elif isinstance(space, spaces.Sequence | spaces.Graph):
        if space.contains(action):
            return action
    elif (exact := _conform_numbers(space, action)) is not None:
        return exact
    raise UsageError(
        f"The policy must return an {name} of the space {space}, got {_describe(action)}. "
        f"Return the action alone, for one observation unless the policy is batched."
    )


def _conform_numbers(space: Space[Any], action: Any) -> Any:
    try:
        given = to_numpy(action)
    except ValueError:
        return None
    shape = space.shape
    if shape is None or not same_but_for_ones(given.shape, shape) or given.dtype.kind not in "biuf":
        return None
    given = given.reshape(shape)
    with np.errstate(all="ignore"):
        exact = given.astype(space.dtype)
    if exact.dtype.kind == "f":
        return exact if np.isfinite(exact).all() else None
    if isinstance(space, spaces.Discrete):
        number = given.item()
        fits = number == exact.item() and space.start <= number < space.start + space.n
        return exact[()] if fits else None
    fits = (exact == given).all() and (isinstance(space, spaces.Box) or space.contains(exact))
    return exact if fits else None


def _describe(value: Any) -> str:
    if getattr(value, "ndim", 0) and np.prod(value.shape) > 8:
        return f"{value.dtype} values of shape {tuple(value.shape)}"
    text = repr(value)
    return text if len(text) <= 120 else f"{text[:120]}..."


def _is_continuous(space: Space[Any]) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.values() if isinstance(space, spaces.Dict) else space.spaces
        return all(map(_is_continuous, inner))
    return isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)


def _perturb(space: Space[Any], action: Any, noise: float, rng: np.random.Generator) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _perturb(inner, action[key], noise, rng) for key, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_perturb(inner, action[i], noise, rng) for i, inner in enumerate(space))
    if isinstance(space, spaces.Box) and _is_continuous(space):
        noisy = np.clip(action + rng.normal(0.0, noise, space.shape), space.low, space.high)
        return np.asarray(noisy, space.dtype)
    return space.sample() if rng.random() < noise else action
