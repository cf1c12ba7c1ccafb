"""Spaces and environment specs as Minari spells them."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from collector._types import JsonObject
from collector.schema.columns import Column
from collector.schema.padding import nested_space
from collector.schema.spaces import child_name, children

Paths = dict[str, str]


def fitting_space(
    declared: spaces.Space[Any] | None, columns: Mapping[str, Column], root: str
) -> tuple[spaces.Space[Any], Paths, list[str]]:
    """Return a space that holds these columns, and the path of each below its HDF5 group.

    The declared space is kept as far as it describes them. Third come the columns it does not.
    """
    prefix = "" if root == "observ" and isinstance(declared, spaces.Dict) else root
    known = {} if declared is None else _leaves(declared, prefix, "")
    fitting = {
        n: leaf for n, (leaf, _) in known.items() if n in columns and _fits(leaf, columns[n])
    }
    if declared is not None and known.keys() == fitting.keys() == columns.keys():
        return declared, {name: path for name, (_, path) in known.items()}, []
    made_up = [name for name in columns if name not in fitting]
    leaves = {name: fitting.get(name) or _widest(column) for name, column in columns.items()}
    if list(columns) == [root]:
        return leaves[root], {root: ""}, made_up
    strip = "action/" if root == "action" else ""
    nested = nested_space({name.removeprefix(strip): leaf for name, leaf in leaves.items()})
    return nested, {name: "/" + name.removeprefix(strip) for name in columns}, made_up


def _leaves(
    space: spaces.Space[Any], name: str, path: str
) -> dict[str, tuple[spaces.Space[Any], str]]:
    members = children(space)
    # Minari cannot read an empty container or a key with a slash back, so these fit no column.
    if not members or any("/" in str(key) for key, _ in members):
        return {name: (space, path)}
    found: dict[str, tuple[spaces.Space[Any], str]] = {}
    for key, member in members:
        step = f"_index_{key}" if isinstance(space, spaces.Tuple) else key
        found |= _leaves(member, child_name(name, key), f"{path}/{step}")
    return found


def _fits(space: spaces.Space[Any], column: Column) -> bool:
    if isinstance(space, spaces.Text):
        return column.text and not column.shape
    if isinstance(space, spaces.Box):
        return space.shape == column.shape and space.dtype.kind == column.dtype.kind
    discrete = isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
    return discrete and space.shape == column.shape and column.dtype.kind in "biu"


def _widest(column: Column) -> spaces.Space[Any]:
    dtype: Any = column.dtype
    if column.text:
        return spaces.Text(1 << 20, min_length=0, charset="".join(map(chr, range(32, 127))))
    if dtype.kind in "iu":
        return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, column.shape, dtype)
    low, high = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return spaces.Box(low, high, column.shape, dtype)


def describe(space: Any) -> JsonObject:
    if isinstance(space, spaces.Dict):
        members = {str(key): describe(member) for key, member in space.spaces.items()}
        return {"type": "Dict", "subspaces": members}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "subspaces": list(map(describe, space.spaces))}
    if isinstance(space, spaces.Text):
        lengths = {"max_length": space.max_length, "min_length": space.min_length}
        return {"type": "Text", **lengths, "charset": "".join(sorted(space.character_set))}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "dtype": "int64", "start": int(space.start), "n": int(space.n)}
    if isinstance(space, spaces.MultiDiscrete):
        sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", "dtype": str(space.dtype), **sizes}
    bounds = {"low": space.low.tolist(), "high": space.high.tolist()}
    return {"type": "Box", "dtype": str(space.dtype), "shape": list(space.shape), **bounds}


def spec_json(spec: Mapping[str, Any]) -> str | None:
    """Return Gymnasium's JSON for a spec, or None if it could not rebuild the environment."""
    wrappers = spec.get("wrappers", spec.get("additional_wrappers")) or []
    for layer in (spec, *wrappers):
        if not layer.get("entry_point") or layer.get("kwargs") is None or layer.get("omitted"):
            return None
    if not spec.get("id"):
        return None
    described = {key: spec.get(key) for key in ("id", "entry_point", "max_episode_steps", "kwargs")}
    described["additional_wrappers"] = [
        {key: wrapper.get(key) for key in ("name", "entry_point", "kwargs")} for wrapper in wrappers
    ]
    return json.dumps(described)
