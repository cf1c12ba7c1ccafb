"""Spaces that describe columns after those were renamed, reshaped or left out."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import orjson

from collector.schema import spaces
from collector.schema.environment import Environment, environment_from_json


class SpaceChanges(NamedTuple):
    #: None for a column that is left out.
    new_name: Callable[[str], str | None]
    #: Takes the new name and the old shape.
    new_shape: Callable[[str, tuple[int, ...]], tuple[int, ...]]

    def environment(self, original: Environment) -> Environment:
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
        leaves = space_leaves(space, root or spaces.root_name(space))
        named = [(self.new_name(name), leaf) for name, leaf in leaves.items()]
        kept = {name: self._reshaped(name, leaf) for name, leaf in named if name is not None}
        if list(kept) == list(leaves) and all(kept[name] is leaves[name] for name in kept):
            return space
        tree: dict[str, Any] = {}
        for name, leaf in kept.items():
            if leaf is not None and not name.startswith("info/"):
                *groups, last = name.split("/")
                node = tree
                for group in groups:
                    node = node.setdefault(group, {})
                node[last] = leaf
        only = root or "observ"
        return _as_space(tree[only] if list(tree) == [only] else tree) if tree else None

    def _reshaped(self, name: str, leaf: Any) -> Any:
        """A Box of another shape takes the widest bounds, and zero; other spaces have no form."""
        if leaf.shape is None or (shape := self.new_shape(name, leaf.shape)) == leaf.shape:
            return leaf
        if not isinstance(leaf, gymnasium.spaces.Box):
            return None
        low, high = leaf.low.min(initial=0), leaf.high.max(initial=0)
        return gymnasium.spaces.Box(np.full(shape, low), np.full(shape, high), shape, leaf.dtype)


def space_leaves(space: Any, name: str) -> dict[str, Any]:
    """The spaces without members, by the name of their column."""
    if (members := spaces.children(space)) is None:
        return {} if space is None else {name: space}
    nested = (space_leaves(member, spaces.child_name(name, key)) for key, member in members)
    return {column: leaf for leaves in nested for column, leaf in leaves.items()}


def _as_space(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    return gymnasium.spaces.Dict([(key, _as_space(item)) for key, item in node.items()])
