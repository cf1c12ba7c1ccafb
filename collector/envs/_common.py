"""Helpers that the wrappers share."""

from __future__ import annotations

import difflib
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs

from collector.errors import UsageError
from collector.workers.ray_cluster import was_connected

Size = int | Sequence[int]
Step = tuple[Any, Any, Any, Any, dict[str, Any]]
Reset = tuple[Any, dict[str, Any]]


def suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    """Return a sentence that offers the names nearest to `name`, or `otherwise` if none is near."""
    by_case = {candidate.lower(): candidate for candidate in known}
    near = difflib.get_close_matches(name.lower(), by_case, n=3, cutoff=0.7)
    near = near or [key for key in by_case if name and key.startswith(name.lower())][:5]
    return f"Did you mean {' or '.join(repr(by_case[key]) for key in near)}?" if near else otherwise


def map_leaves(
    func: Callable[[str, Any, Any], Any], space: spaces.Space[Any], value: Any, path: str = ""
) -> Any:
    """Rebuild `value` from `func(path, leaf_space, leaf)`. Paths are joined with "/"."""
    prefix = f"{path}/" if path else ""
    if isinstance(space, spaces.Dict):
        return {k: map_leaves(func, s, value[k], f"{prefix}{k}") for k, s in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map_leaves(func, s, value[i], f"{prefix}{i}") for i, s in enumerate(space))
    return func(path, space, value)


def map_space(
    func: Callable[[str, Any], spaces.Space[Any]], space: spaces.Space[Any]
) -> spaces.Space[Any]:
    """Rebuild a nested space from `func(path, leaf_space)`."""
    return join_spaces(map_leaves(lambda path, leaf, _: func(path, leaf), space, space))


def join_spaces(tree: Any) -> spaces.Space[Any]:
    """Turn nested dicts and tuples of spaces into one space, keeping the order of keys."""
    if isinstance(tree, spaces.Space):
        return tree
    if isinstance(tree, Mapping):
        return spaces.Dict([(key, join_spaces(value)) for key, value in tree.items()])
    return spaces.Tuple([join_spaces(value) for value in tree])


def leaves(space: spaces.Space[Any]) -> dict[str, Any]:
    """Return the leaves of a nested space by path. A space that is not nested has the path ""."""
    found: dict[str, Any] = {}
    map_leaves(lambda path, leaf, _: found.setdefault(path, leaf), space, space)
    return found


def process_context(method: str | None) -> Any:
    """Return the multiprocessing context for workers.

    The default is the platform's, except that a process which has loaded OpenGL or run Ray is never
    forked: the child would wait forever for the driver's threads, or crash in Ray's core.
    """
    if method is None and ("OpenGL" in sys.modules or was_connected()):
        method = "spawn"
    known = multiprocessing.get_all_start_methods()
    if method is not None and method not in known:
        raise UsageError(f"start_method must be one of {known}, got {method!r}.")
    return multiprocessing.get_context(method)


class ByKind(RecordConstructorArgs):
    """One name for a wrapper that goes around several kinds of environment.

    Calling the public class builds the subclass whose `_wraps` the environment is an instance of,
    so the result is a real `gymnasium.Wrapper` or a real `VectorWrapper`.
    """

    _wraps: ClassVar[type | None] = None

    def __init__(self, env: Any, **kwargs: Any) -> None:
        RecordConstructorArgs.__init__(self, **kwargs)
        super(RecordConstructorArgs, self).__init__(env)  # type: ignore[call-arg]

    def __new__(cls, env: Any = None, *args: Any, **kwargs: Any) -> Any:
        if cls._wraps is not None:
            return super().__new__(cls)
        for kind in cls.__subclasses__():
            if kind._wraps is not None and isinstance(env, kind._wraps):
                return super().__new__(kind)
        raise UsageError(
            f"{cls.__name__} goes around a Gymnasium environment or vector environment, got "
            f"{type(env).__name__}. Adapt it first, with OldGymWrapper or DmEnvWrapper."
        )
