"""Gymnasium spaces as JSON and back, and their leaves as columns."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from collector._types import Array
from collector.errors import SchemaError
from collector.schema.columns import DTYPES, TEXT, Column, storable_dtype
from collector.schema.values import spell

_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Text)


def children(space: spaces.Space[Any]) -> list[tuple[Any, spaces.Space[Any]]] | None:
    """The members of a Dict or Tuple space by key; None for any other space."""
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return list(enumerate(space.spaces))
    return None


def root_name(observation_space: spaces.Space[Any]) -> str:
    """The column prefix of an observation: none for a dict, whose keys name its columns."""
    return "" if isinstance(observation_space, spaces.Dict) else "observ"


def child_name(parent: str, key: Any) -> str:
    return f"{parent}/{key}" if parent else str(key)


def leaf_columns(
    space: spaces.Space[Any], name: str, exclude: Collection[str] = ()
) -> Iterator[Column]:
    """Yield a column for each leaf of `space`. A leaf of varying shape is refused by name."""
    if name in exclude:
        return
    if (members := children(space)) is not None:
        for key, member in members:
            yield from leaf_columns(member, child_name(name, key), exclude)
    elif isinstance(space, spaces.Text):
        yield Column(name, TEXT, ())
    elif isinstance(space, _LEAVES):
        yield Column(name, storable_dtype(name, space.dtype), tuple(map(int, space.shape or ())))
    else:
        other = "" if name == "action" else f", or leave it out with exclude=[{name!r}]"
        raise SchemaError(
            f"{name!r} is a {type(space).__name__} space, which has no fixed shape and cannot be "
            f"stored. Pad it to a fixed shape{other}."
        )


def describe(space: spaces.Space[Any], name: str = "", exclude: Collection[str] = ()) -> Any:
    """Return `space` as JSON, less the members named in `exclude`."""
    if (members := children(space)) is not None:
        kept = [
            (str(key), describe(member, child_name(name, key), exclude))
            for key, member in members
            if child_name(name, key) not in exclude
        ]
        described = [member for _, member in kept]
        if isinstance(space, spaces.Tuple) and len(kept) == len(members):
            return {"type": "Tuple", "spaces": described}
        return {"type": "Dict", "keys": [key for key, _ in kept], "spaces": described}
    if isinstance(space, spaces.Text):
        return {
            "type": "Text",
            "min_length": space.min_length,
            "max_length": space.max_length,
            "characters": "".join(sorted(space.character_set)),
        }
    (column,) = leaf_columns(space, name or "space")
    common = {"dtype": column.dtype_name, "shape": list(column.shape)}
    if isinstance(space, spaces.Box):
        return {"type": "Box", **common, "low": _pack(space.low), "high": _pack(space.high)}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", **common, "n": _pack(space.n), "start": _pack(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        sizes = {"n": _pack(space.nvec), "start": _pack(space.start)}
        return {"type": "MultiDiscrete", **common, **sizes}
    return {"type": "MultiBinary", **common}


def rebuild(described: Any) -> spaces.Space[Any]:
    """The inverse of `describe`."""
    kind = described["type"]
    if kind == "Dict":
        members = map(rebuild, described["spaces"])
        return spaces.Dict(list(zip(described["keys"], members, strict=True)))
    if kind == "Tuple":
        return spaces.Tuple([rebuild(member) for member in described["spaces"]])
    if kind == "Text":
        return spaces.Text(
            described["max_length"],
            min_length=described["min_length"],
            charset=described["characters"],
        )
    dtype: Any = DTYPES[described["dtype"]]
    shape = tuple(described["shape"])
    if Column("", dtype, shape).row_bytes > 2**28:
        raise ValueError(f"a space of shape {shape} is too large")
    if kind == "MultiBinary":
        return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
    if kind == "Box":
        low, high = (_unpack(described[key], dtype, shape) for key in ("low", "high"))
        return spaces.Box(low, high, shape, dtype)
    n, start = (_unpack(described[key], dtype, shape) for key in ("n", "start"))
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(n, dtype, start=start)
    if kind == "Discrete":
        # Older Gymnasium releases have only int64, and no argument for it.
        options = {} if dtype == np.int64 else {"dtype": dtype}
        return spaces.Discrete(int(n), start=int(start), **options)
    raise ValueError(f"unknown space type {kind!r}")


def _pack(values: Any) -> Any:
    flat = np.ravel(values)
    if flat.size and (flat == flat[0]).all():
        return spell(flat[0].item())
    return [spell(value) for value in flat.tolist()]


def _unpack(packed: Any, dtype: np.dtype, shape: tuple[int, ...]) -> Array:
    parse = float if dtype.kind == "f" else int
    if isinstance(packed, list):
        return np.array([parse(value) for value in packed], dtype).reshape(shape)
    return np.full(shape, parse(packed), dtype)


def action_dtypes(space: spaces.Space[Any] | None) -> dict[str, np.dtype]:
    return {} if space is None else {c.name: c.dtype for c in leaf_columns(space, "action")}
