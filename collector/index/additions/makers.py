"""Which functions made a layer, so that the results of two are never taken for one."""

import functools
import hashlib
import inspect
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any

from collector.errors import SchemaError
from collector.formats.shard import Shard
from collector.schema.environment import Environment, environment_from_json
from collector.storage.folder import Folder

_MADE_BY = "made_by"
_PLAIN = (bool, int, float, str, bytes, type(None))


def maker_of(function: Any) -> str:
    """`PYTHON:DIGEST` of its code and its plain settings. Code differs from Python to Python."""
    digest = hashlib.sha256(repr(list(_described(function))).encode())
    return f"{sys.implementation.cache_tag}:{digest.hexdigest()[:32]}"


def _described(function: Any) -> Iterator[object]:
    if isinstance(function, functools.partial):
        yield from _described(function.func)
        yield _plain([*function.args, *function.keywords.values()])
    elif inspect.isfunction(function) or inspect.ismethod(function):
        yield from _code(function.__code__)
        outer = inspect.getclosurevars(function)
        yield _plain([*(function.__defaults__ or ()), *outer.nonlocals.values()])
        yield _plain(value for _, value in sorted(outer.globals.items()))
    else:
        yield type(function).__qualname__
        settings = getattr(function, "__dict__", {})
        yield _plain(settings[name] for name in sorted(settings))


def _code(code: CodeType) -> Iterator[object]:
    yield code.co_code, code.co_names, _plain(code.co_consts)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code(constant)


def _plain(values: Iterable[Any]) -> list[object]:
    """Other values have no text that is the same in every process."""
    return [
        _plain(value) if type(value) is tuple else value
        for value in values
        if type(value) in (*_PLAIN, tuple)
    ]


def noting(maker: str) -> Environment:
    """What a layer's parts have in place of an environment."""
    return environment_from_json({"noted": {_MADE_BY: maker}})


def makers_of(shards: Iterable[Shard]) -> set[str]:
    """The functions that made a layer's shards. Empty if they do not say."""
    environments = {env for shard in shards for env in shard.parts.field("environment") if env}
    return {str(maker) for env in environments if (maker := env.noted.get(_MADE_BY))}


def differ(ours: set[str], theirs: set[str]) -> bool:
    """Whether two sets of makers can be compared, and have none in common."""
    pythons = [{maker.partition(":")[0] for maker in makers} for makers in (ours, theirs)]
    return ours.isdisjoint(theirs) and not pythons[0].isdisjoint(pythons[1])


def check_makers(name: str, layers: Sequence[tuple[Folder, Iterable[Shard]]]) -> None:
    """Raise if two of these layers are known to have been made by different functions."""
    known = [(folder, makers_of(shards)) for folder, shards in layers]
    for (one, ours), (other, theirs) in itertools.combinations(known, 2):
        if differ(ours, theirs):
            raise mixed(name, one, other, "were made by different functions")


def mixed(name: str, one: Folder, other: Folder, how: str) -> SchemaError:
    return SchemaError(
        f"{one.path} and {other.path} are both the layer {name!r}, but {how}. Rename one of the "
        f"two folders, or remove one with `collector layers --remove`. If both functions give the "
        f"same values, run add_layer on both datasets with one of them, which notes that."
    )
