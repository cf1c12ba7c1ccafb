"""Sequence, Graph and OneOf spaces as columns of one shape, and the way back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from collector._args import same_but_for_ones
from collector._types import Array, Arrays
from collector.errors import SchemaError
from collector.schema.columns import MAX_ROW_BYTES, Column
from collector.schema.spaces import child_name, children, leaf_columns
from collector.schema.values import as_array, fit

Space = spaces.Space[Any]
VARIABLE = (spaces.Sequence, spaces.Graph, spaces.OneOf)


class Padded:
    """The columns that store one space. `spaces` has the space of each, by name."""

    def __init__(self, space: Space, name: str, max_lengths: Mapping[str, int]) -> None:
        self._space, self._name, self._max_lengths = space, name, max_lengths
        self.spaces: dict[str, Space] = {}
        #: The keys of `max_lengths` that apply here.
        self.used: set[str] = set()
        self._members: list[Padded] = []
        if isinstance(space, spaces.Sequence):
            self._add_list(space.feature_space, items_name(name), self._limit(name))
            self._add_length(name, self._limit(name))
        elif isinstance(space, spaces.Graph):
            nodes = self._limit(f"{name}/nodes", name)
            self._add_list(space.node_space, f"{name}/nodes", nodes)
            self._add_length(f"{name}/nodes", nodes)
            if space.edge_space is not None:
                edges = self._limit(f"{name}/edges", name)
                self._add_list(space.edge_space, f"{name}/edges", edges)
                self._add_list(spaces.Box(0, nodes, (2,), np.int32), f"{name}/edge_links", edges)
                self._add_length(f"{name}/edges", edges)
        elif isinstance(space, spaces.OneOf):
            self.spaces[f"{name}/index"] = spaces.Discrete(len(space.spaces))
            for number, member in enumerate(space.spaces):
                leaves = self._add(member, f"{name}/{number}")
                self.spaces |= {key: _with_zeros(key, leaf, ()) for key, leaf in leaves.items()}
        elif (members := children(space)) is not None:
            for key, member in members:
                self.spaces |= self._add(member, child_name(name, key))
        else:
            self.spaces[name] = space
        self.columns = [next(leaf_columns(leaf, key)) for key, leaf in self.spaces.items()]

    def _add(self, space: Space, name: str) -> dict[str, Space]:
        self._members.append(member := Padded(space, name, self._max_lengths))
        self.used |= member.used
        return member.spaces

    def _add_list(self, space: Space, name: str, limit: int) -> None:
        leaves = self._add(space, name)
        self.spaces |= {key: _with_zeros(key, leaf, (limit,)) for key, leaf in leaves.items()}

    def _add_length(self, name: str, limit: int) -> None:
        if length_name(name) in self.spaces:
            raise SchemaError(f"{name!r} is a Sequence of Sequences. Put the inner one in a Dict.")
        self.spaces[length_name(name)] = spaces.Discrete(limit + 1)

    def _limit(self, *names: str) -> int:
        for name in names:
            if name in self._max_lengths:
                self.used.add(name)
                return self._max_lengths[name]
        name = self._name
        other = "" if name == "action" else f", or leave it out with exclude=[{name!r}]"
        raise SchemaError(
            f"{name!r} is a {type(self._space).__name__} space, whose size varies. Say how far to "
            f"pad it with max_lengths={{{name!r}: 32}}{other}."
        )

    def pad(self, value: Any) -> Arrays:
        """The arrays of one value, in the order of `columns`."""
        try:
            found = self._pad(value)
        except (TypeError, LookupError, AttributeError) as error:
            raise SchemaError(
                f"{self._name!r} got a value that is not of its space {self._space} ({error!r})."
            ) from error
        return {
            c.name: found[c.name] if c.name in found else np.zeros(c.shape, c.dtype)
            for c in self.columns
        }

    def _pad(self, value: Any) -> Arrays:
        space, name, members = self._space, self._name, self._members
        if isinstance(space, spaces.Sequence):
            found, count = self._pad_list(members[0], value, space.stack)
            return found | {length_name(name): count}
        if isinstance(space, spaces.Graph):
            found, count = self._pad_list(members[0], value.nodes, True)
            found[f"{name}/nodes_length"] = count
            if len(members) > 1 and value.edges is not None:
                edges, count = self._pad_list(members[1], value.edges, True)
                found |= edges | self._pad_list(members[2], value.edge_links, True)[0]
                found[f"{name}/edges_length"] = count
            return found
        if isinstance(space, spaces.OneOf):
            index = fit(f"{name}/index", as_array(name, value[0]), np.dtype(np.int64))
            if index.size != 1 or not 0 <= index.item() < len(members):
                raise IndexError(f"there is no choice {value[0]}")
            return {f"{name}/index": index.reshape(())} | members[int(index.item())].pad(value[1])
        if (keyed := children(space)) is not None:
            pairs = zip(keyed, members, strict=True)
            return {n: a for (key, _), padded in pairs for n, a in padded.pad(value[key]).items()}
        return {name: _fitted(self.columns[0], as_array(name, value), ())}

    def _pad_list(self, member: "Padded", items: Any, stacked: bool) -> tuple[Arrays, Array]:
        rows: Arrays = {}
        if not len(items):
            pass
        elif not member._members:
            (column,) = member.columns
            array = as_array(column.name, items)
            rows[column.name] = _fitted(column, array, array.shape[:1])
        elif each := [
            member.pad(i) for i in (_unstacked(member._space, items) if stacked else items)
        ]:
            rows = {name: np.stack([item[name] for item in each]) for name in each[0]}
        count, padded = max(map(len, rows.values()), default=0), {}
        for name, array in rows.items():
            shape = self.spaces[name].shape or ()
            if count > shape[0]:
                raise SchemaError(
                    f"{member._name!r} got {count} items, but max_lengths allows {shape[0]}. "
                    f"Raise it, and record into a new folder."
                )
            padded[name] = np.zeros(shape, array.dtype)
            padded[name][:count] = array
        return padded, np.array(count, np.int64)

    def restore(self, stored: Mapping[str, Array]) -> Any:
        """The inverse of `pad`."""
        space, name, members = self._space, self._name, self._members
        if isinstance(space, spaces.Sequence):
            return _items(members[0], stored, stored[length_name(name)], space.stack)
        if isinstance(space, spaces.Graph):
            nodes = _items(members[0], stored, stored[f"{name}/nodes_length"], True)
            if not (count := stored.get(f"{name}/edges_length", 0)):
                return spaces.GraphInstance(nodes, None, None)
            return spaces.GraphInstance(
                nodes, *(_items(m, stored, count, True) for m in members[1:])
            )
        if isinstance(space, spaces.OneOf):
            index = stored[f"{name}/index"][()]
            return index, members[index].restore(stored)
        if (keyed := children(space)) is not None:
            parts = {
                key: padded.restore(stored) for (key, _), padded in zip(keyed, members, strict=True)
            }
            return parts if isinstance(space, spaces.Dict) else tuple(parts.values())
        if isinstance(space, spaces.Text):
            return str(stored[name])
        return stored[name][()] if isinstance(space, spaces.Discrete) else stored[name].copy()


def stored_lengths(row: Arrays) -> dict[str, int]:
    """The `max_lengths` that gave this row, among other entries."""
    lengths: dict[str, int] = {}
    for name, array in row.items():
        steps = name.split("/")
        for depth in range(1, len(steps) + 1) if array.ndim else ():
            lengths.setdefault("/".join(steps[:depth]), len(array))
    return lengths


def nested_space(leaves: Mapping[str, Space]) -> spaces.Dict:
    """The Dict space whose leaves have these column names."""
    groups: dict[str, dict[str, Space]] = {}
    for name, leaf in leaves.items():
        top, _, rest = name.partition("/")
        groups.setdefault(top, {})[rest] = leaf
    return spaces.Dict(
        [
            (top, members[""] if "" in members else nested_space(members))
            for top, members in groups.items()
        ]
    )


def items_name(name: str) -> str:
    """The column of a list's items. `action` cannot be one, since its length is nested in it."""
    return "action/items" if name == "action" else name


def length_name(name: str) -> str:
    """`action_length` would count as an observation."""
    return "action/length" if name == "action" else f"{name}_length"


def _with_zeros(name: str, space: Any, axes: tuple[int, ...]) -> Space:
    """The space of `axes` values of a leaf space, any of which may be padding."""
    (column,) = leaf_columns(space, name)
    if column.text and not axes:
        return spaces.Text(space.max_length, min_length=0, charset=space.character_set)
    if column.text or column.row_bytes * np.prod(axes, dtype=object) > MAX_ROW_BYTES:
        raise SchemaError(
            f"{name!r} cannot be padded: that takes numbers, and at most {MAX_ROW_BYTES >> 20} MiB "
            f"a row. Lower max_lengths, or change the space."
        )
    low, high = 0, 1
    if isinstance(space, spaces.Box):
        low, high = space.low, space.high  # type: ignore[assignment]
    elif not isinstance(space, spaces.MultiBinary):
        low = space.start
        high = low + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
    shape, dtype = (*axes, *column.shape), column.dtype
    low_, high_ = (np.full(shape, x, dtype) for x in (np.minimum(low, 0), np.maximum(high, 0)))
    return spaces.Box(low_, high_, shape, dtype.type)


def _fitted(column: Column, array: Array, axes: tuple[int, ...]) -> Array:
    if not same_but_for_ones(array.shape, shape := (*axes, *column.shape)):
        raise SchemaError(
            f"Column {column.name!r} needs a value of shape {shape}, got {array.shape}. Reshape "
            f"it, or correct the space."
        )
    return fit(column.name, array.reshape(shape), column.dtype, rounding=True)


def _unstacked(space: Space, batch: Any) -> list[Any]:
    if (members := children(space)) is None:
        return list(batch)
    rows = zip(*(_unstacked(member, batch[key]) for key, member in members), strict=True)
    return [dict(zip(dict(members), row, strict=True)) for row in rows]


def _items(member: Padded, stored: Mapping[str, Array], count: Any, stacked: bool) -> Any:
    rows = {name: stored[name][: int(count)] for name in member.spaces}
    if stacked:
        return member.restore(rows)
    return tuple(member.restore({n: a[i, ...] for n, a in rows.items()}) for i in range(int(count)))
