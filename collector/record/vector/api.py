"""What differs among vector environments: seeds, infos and final observations."""

import dataclasses
import operator
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from collector._args import to_numpy
from collector._members import call_on_members, copied, copied_info
from collector._types import Array
from collector.errors import SchemaError
from collector.record.layout import Tree
from collector.record.tracks import as_batch
from collector.record.trackset import is_absent
from collector.schema.columns import TEXT, Column, is_text
from collector.schema.values import as_array, fit

_BOOL, _OBJECT = np.dtype(bool), np.dtype(object)
_OF_MAKE_VEC = ("num_envs", "vectorization_mode", "vector_kwargs", "wrappers")


def made_from(envs: VectorEnv) -> Any:
    """Something with the `spec` and the recipe that say how one of the environments is made."""
    inner = envs.unwrapped
    if "recipe" in vars(inner):
        return envs
    spec = getattr(inner.envs[0] if isinstance(inner, SyncVectorEnv) else inner, "spec", None)
    if isinstance(spec, EnvSpec):
        kwargs = {key: value for key, value in spec.kwargs.items() if key not in _OF_MAKE_VEC}
        spec = dataclasses.replace(spec, kwargs=kwargs)
    return types.SimpleNamespace(spec=spec, envs=[envs])


def is_atari(envs: VectorEnv) -> bool:
    return any(base.__name__ == "AtariVectorEnv" for base in type(envs.unwrapped).__mro__)


def forgets_resets(envs: VectorEnv) -> bool:
    """Whether an ended environment resets itself in the next step although `reset` came between."""
    inner = envs.unwrapped
    release = tuple(int(number) for number in gymnasium.__version__.split(".")[:2])
    return isinstance(inner, AsyncVectorEnv) and not inner.shared_memory and release <= (1, 4)


def first_seeds(envs: VectorEnv) -> list[int | None]:
    """The seeds that the environments of `make_vector` take if their next reset has none."""
    inner = envs.unwrapped
    if (
        isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        and "seeds" in vars(inner)
        and all(inner.call("has_wrapper_attr", "_first_seed"))
    ):
        return list(inner.get_attr("_first_seed"))
    return [None] * envs.num_envs


def reset_seeds(envs: VectorEnv, seed: Any, mask: Array) -> list[int | None]:
    """The seed that `reset(seed=seed)` gives each environment, where it has one of its own."""
    count = len(mask)
    seeds: list[Any] = [None] * count
    whole = isinstance(seed, int | np.integer)
    if seed is None:
        pass
    elif is_atari(envs):  # It numbers only those that restart, and -1 means no seed.
        given = range(seed, seed + count) if whole else seed
        for env, own in zip(np.flatnonzero(mask), given, strict=False):
            seeds[env] = own if own >= 0 else None
    elif not whole:
        seeds = list(seed) if len(seed) == count else seeds
    elif count == 1 or isinstance(envs.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        seeds = list(range(seed, seed + count))
    return [None if own is None else operator.index(own) for own in seeds]


def as_flags(name: str, value: Any, count: int) -> Array:
    """Return a copy of a step's `terminated` or `truncated`, or of an info's mask."""
    if type(value) is np.ndarray and value.dtype is _BOOL and value.shape == (count,):
        return value.copy()
    array = as_array(name, value)
    if array.size != count or is_text(array):
        raise SchemaError(f"{name!r} must hold a bool for each of {count} environments: {value!r}.")
    return array.reshape(count).astype(bool)


def info_leaves(
    info: Mapping[str, Any], key: str, wanted: Array, prefix: str = "info/"
) -> Iterator[tuple[str, Array, Array]]:
    """Yield the column, the mask and the values of each leaf under `key` that a wanted row has."""
    name, value = f"{prefix}{key}", info[key]
    if f"_{key}" in info:
        wanted = wanted & as_flags(f"{prefix}_{key}", info[f"_{key}"], len(wanted))
    if isinstance(value, Mapping):
        for inner in value:
            if not (str(inner).startswith("_") and str(inner)[1:] in map(str, value)):
                yield from info_leaves(value, inner, wanted, f"{name}/")
    elif wanted.any():
        listed = isinstance(value, list | tuple) or getattr(value, "dtype", None) is _OBJECT
        if not listed or len(value) != len(wanted):
            yield name, wanted, as_batch(name, value, len(wanted))[wanted]
            return
        items = [value[row] if own else None for row, own in enumerate(wanted.tolist())]
        if any(isinstance(item, Mapping) for item in items):
            yield from info_leaves({key: _by_key(items)}, key, wanted, prefix)
            return
        wanted = np.array([not is_absent(item) for item in items])
        try:
            leaves = [(wanted, as_array(name, [items[row] for row in wanted.nonzero()[0]]))]
        except SchemaError:  # They are uneven, so each is kept or left out by itself.
            leaves = [
                (np.arange(len(items)) == row, _boxed(items[row])) for row in wanted.nonzero()[0]
            ]
        yield from ((name, rows, leaf) for rows, leaf in leaves if len(leaf))


def spread(value: Any, count: int) -> Any:
    """An info of a simulator, with each number that is of the whole batch given to every member."""
    if isinstance(value, Mapping):
        return {key: spread(own, count) for key, own in value.items()}
    single = isinstance(value, int | float) or getattr(value, "ndim", None) == 0
    return np.broadcast_to(to_numpy(value), count) if single else value


def _boxed(item: Any) -> Array:
    array = np.empty(1, object)
    array[0] = item
    return array


def _by_key(infos: Sequence[Any]) -> dict[str, list[Any]]:
    dicts = [info if isinstance(info, Mapping) else {} for info in infos]
    keys = dict.fromkeys(key for info in dicts for key in info)
    return {key: [info.get(key) for info in dicts] for key in keys}


def as_mapping(info: Any) -> Mapping[str, Any]:
    """An info, also after `DictInfoToList`, with a value for each environment under each key."""
    if type(info) is dict:
        return info
    if isinstance(info, list | tuple | np.ndarray):
        return _by_key(info)  # type: ignore[arg-type]
    return info if isinstance(info, Mapping) else {}


def final_observations(info: Mapping[str, Any]) -> Any:
    """None if there are none. ManiSkill has the name that Gymnasium had before 1.0."""
    return info["final_obs"] if "final_obs" in info else info.get("final_observation")


def may_lack_finals(envs: VectorEnv, stated: object) -> bool:
    """Otherwise their absence means a wrong mode, or a wrapper that dropped them."""
    inner = envs.unwrapped
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
        return False
    return stated is None or not isinstance(inner, VectorEnv)


def final_leaves(tree: Tree, finals: Any, rows: Array, batch: list[Array]) -> list[Array]:
    """The leaves of the final observations in `rows`, in the dtypes of those in `batch`."""
    if finals is None:
        raise _no_final()
    if not isinstance(finals, list) and getattr(finals, "dtype", None) is not _OBJECT:
        dense = zip(tree.columns, tree.leaves(finals, True), batch, strict=True)
        return [as_batch(column.name, leaf, len(like))[rows] for column, leaf, like in dense]
    singles = [finals[row] for row in rows.tolist()]
    if tree.is_leaf and type(singles[0]) is np.ndarray:
        try:
            stacked = np.array(singles)
            if stacked.dtype is batch[0].dtype and stacked.shape[1:] == batch[0].shape[1:]:
                return [stacked]
        except ValueError:
            pass
    if any(single is None for single in singles):
        raise _no_final()
    by_leaf = [singles] if tree.is_leaf else zip(*map(tree.leaves, singles), strict=True)
    return list(map(_stacked, tree.columns, by_leaf, batch))


def _stacked(column: Column, leaves: Sequence[Any], like: Array) -> Array:
    """The vector environment casts every other observation to the dtype of its batch."""
    dtype, shape = like.dtype, column.shape
    if column.text:
        # Padding comes as arrays without axes, and other text as `str`.
        leaves = [x.tolist() if type(x) is np.ndarray else x for x in leaves]
    if all(type(x) is np.ndarray and x.dtype == dtype and x.shape == shape for x in leaves):
        return np.array(leaves)
    return fit(
        column.name, as_array(column.name, leaves), TEXT if column.text else dtype, rounding=True
    )


def _no_final() -> SchemaError:
    return SchemaError(
        "An episode ended, but info['final_obs'] lacks its last observation, which same-step "
        "autoreset puts there. Check autoreset_mode, and the wrappers that change the info. If "
        "the environment has none, set its own attribute `autoreset_mode` in place of the argument."
    )


def protect_final_observations(envs: VectorEnv) -> None:
    """Gymnasium resets a member before it copies `final_obs`, whose arrays the reset may reuse."""
    if isinstance(inner := envs.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        call_on_members(inner, _copy_last_steps)


def _copy_last_steps(env: Any) -> None:
    if not isinstance(env.step, _CopyingStep):
        env.step = _CopyingStep(env)


class _CopyingStep:
    def __init__(self, env: Any) -> None:
        self._env, self._shadowed = env, vars(env).get("step")

    def __call__(self, action: Any) -> Any:
        env, shadowed = self._env, self._shadowed
        result = type(env).step(env, action) if shadowed is None else shadowed(action)
        if result[2] or result[3]:
            return copied(result[0]), *result[1:4], copied_info(result[4])
        return result
