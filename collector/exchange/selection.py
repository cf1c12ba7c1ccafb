"""Which episodes and columns a conversion keeps, and under which names."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import gymnasium
import numpy as np
import orjson

from collector._types import Array
from collector.errors import SchemaError, UsageError
from collector.exchange.source import Episode, Options, matches
from collector.formats.containers.arrays import left_out
from collector.formats.containers.lazy import Columns, mapped
from collector.schema import spaces
from collector.schema.columns import (
    FLAGS,
    HAS_OBSERVATION,
    Column,
    always_optional,
    is_action,
    storable_dtype,
)
from collector.schema.environment import Environment, environment_from_json
from collector.schema.values import fit


@dataclass(frozen=True)
class Selection:
    """Bounds are inclusive. `columns` has the source's names, and `dtypes` the new ones."""

    min_return: float | None = None
    max_return: float | None = None
    min_steps: int | None = None
    max_steps: int | None = None
    ids: frozenset[str] | None = None
    columns: tuple[str, ...] | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    dtypes: Mapping[str, np.dtype] = field(default_factory=dict)

    def keeps(self, episode: Episode) -> bool:
        """Reads no more of the episode than the bounds that are set need."""
        if not _within(episode.steps, self.min_steps, self.max_steps):
            return False
        if self.ids is not None and episode.id not in self.ids:
            return False
        if self.min_return is None and self.max_return is None:
            return True
        return _within(episode.total_reward, self.min_return, self.max_return)

    def new_name(self, name: str) -> str | None:
        """What a column is called in the target; None if it is left out."""
        if not Options(columns=self.columns).wants(name):
            return None
        for old, new in self.rename.items():
            if name == old or name.startswith(f"{old}/"):
                return new + name[len(old) :]
        return name

    def apply(self, episode: Episode) -> None:
        """Leave the episode with the chosen columns. Its id, if wanted, must be taken before."""
        if self.columns is None and not self.rename and not self.dtypes:
            return
        names = {name: self.new_name(name) for name in episode.columns}
        episode.notes += left_out([name for name in names if not names[name]], "not selected")
        columns: Columns = {}
        for old, new in names.items():
            if new in columns:
                raise SchemaError(f"Renaming gives two columns the name {new!r}. Choose another.")
            if new is not None:
                columns[new] = rows = episode.columns[old]
                if (dtype := self.dtypes.get(new, rows.dtype)) != rows.dtype:
                    columns[new] = mapped(rows, partial(_cast, new, dtype), dtype)
                    episode.notes.append(f"{new} was cast from {rows.dtype} to {dtype}.")
        optional = [n for n in names if n in episode.optional or n.startswith("info/")]
        episode.optional = frozenset(filter(None, map(names.get, optional)))
        episode.columns = columns

    def check(self, before: Collection[str], after: Collection[str]) -> None:
        """Raise if a name that the user gave is that of no column."""
        for what, given, present in (
            ("columns", self.columns or (), [*before, *FLAGS]),
            ("rename", self.rename, before),
            ("dtypes", self.dtypes, after),
        ):
            for pattern in given:
                exact = what == "dtypes"
                if not any(n == pattern or (not exact and matches(n, pattern)) for n in present):
                    raise SchemaError(
                        f"{what} names {pattern!r}, but there is no such column. The columns are: "
                        f"{', '.join(present)}."
                    )
        for old, new in self.rename.items():
            if {old, new} & {"reward", HAS_OBSERVATION} or is_action(old) != is_action(new):
                raise UsageError(
                    f"Cannot rename {old!r} to {new!r}: that would change its meaning."
                )

    def environment(self, original: Environment | None) -> Environment | None:
        """The environment, with spaces that describe the chosen columns."""
        if original is None or (self.columns is None and not self.rename):
            return original
        described = orjson.loads(original.json)
        for key, space, root in (
            ("observation_space", original.observation_space, None),
            ("action_space", original.action_space, "action"),
        ):
            if space is not None and (changed := self.space(space, root)) is not space:
                del described[key]
                if changed is not None:
                    described[key] = spaces.describe(changed, root or spaces.root_name(changed), ())
        return environment_from_json(described)

    def space(self, space: Any, root: str | None = None) -> Any:
        """The space itself if none of its columns changes; else one built from those left."""
        if space is None:
            return None
        leaves = dict(space_leaves(space, root or spaces.root_name(space)))
        kept = {self.new_name(name): leaf for name, leaf in leaves.items()}
        if list(kept) == list(leaves):
            return space
        tree: dict[str, Any] = {}
        for name, leaf in kept.items():
            if name is not None and not name.startswith("info/"):
                *groups, last = name.split("/")
                node = tree
                for group in groups:
                    node = node.setdefault(group, {})
                node[last] = leaf
        only = root or "observ"
        return _as_space(tree[only] if list(tree) == [only] else tree) if tree else None


def space_leaves(space: Any, name: str) -> list[tuple[str, Any]]:
    """The spaces without members, by the name of their column."""
    if not isinstance(space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple):
        return [] if space is None else [(name, space)]
    members = space.items() if isinstance(space, gymnasium.spaces.Dict) else enumerate(space)
    return [
        leaf
        for key, member in members
        for leaf in space_leaves(member, f"{name}/{key}" if name else str(key))
    ]


def describe(episode: Episode) -> tuple[Column, ...]:
    """The types of an episode's columns, read from no row."""
    return _columns(
        tuple((n, c.dtype, c.shape[1:], n in episode.optional) for n, c in episode.columns.items())
    )


@lru_cache(maxsize=64)
def _columns(types: tuple[tuple[str, np.dtype, tuple[int, ...], bool], ...]) -> tuple[Column, ...]:
    return tuple(
        Column(name, storable_dtype(name, dtype), shape, optional or always_optional(name))
        for name, dtype, shape, optional in types
    )


def _as_space(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    return gymnasium.spaces.Dict([(key, _as_space(item)) for key, item in node.items()])


def _cast(name: str, dtype: np.dtype, values: Array) -> Array:
    return fit(name, values, dtype, rounding=True)


def _within(value: float, low: float | None, high: float | None) -> bool:
    return (low is None or value >= low) and (high is None or value <= high)
