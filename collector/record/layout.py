"""How observations and actions are taken apart into columns."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np

from collector import _args
from collector.errors import SchemaError, UsageError
from collector.formats.frames.codec import Codecs, check_codecs, chosen_codecs
from collector.record.trackset import TrackPlan
from collector.schema import spaces
from collector.schema.columns import (
    FLAG_COLUMNS,
    FLAGS,
    RESERVED,
    Column,
    check_columns,
    concatenate_rows,
)
from collector.schema.environment import Environment, describe_environment
from collector.schema.padding import VARIABLE, Padded, nested_space
from collector.schema.values import chosen_dtypes

#: Observation keys that repeat what the recorder stores anyway, as Dreamer's environments do.
ECHOES = frozenset({"reward", *FLAGS})
FIRST_ROW = {"reward": 0, "is_first": 1, "is_last": 0, "is_terminal": 0}


class Tree:
    """The leaves of a space, and the way to them in a value. It works on batched values too."""

    def __init__(
        self,
        space: gymnasium.Space[Any],
        name: str,
        exclude: Collection[str],
        max_lengths: Mapping[str, int],
    ) -> None:
        self.name, self._exclude = name, exclude
        members = spaces.children(space) if name not in exclude else []
        self._is_dict = isinstance(space, gymnasium.spaces.Dict)
        self._keys = {key for key, _ in members or ()}
        self._members = [
            (key, Tree(member, spaces.child_name(name, key), exclude, max_lengths))
            for key, member in members or ()
            if spaces.child_name(name, key) not in exclude
        ]
        #: The space of each column, and the keys of `max_lengths` that they use.
        self.spaces: dict[str, gymnasium.Space[Any]]
        self.spaces = {n: s for _, member in self._members for n, s in member.spaces.items()}
        self.used: set[str] = {key for _, member in self._members for key in member.used}
        self.padded: bool = any(member.padded for _, member in self._members)
        self._padding = None
        if members is None and isinstance(space, VARIABLE):
            self._padding = padding = Padded(space, name, max_lengths)
            left_out = tuple(f"{excluded}/" for excluded in exclude)
            self.spaces = {
                n: s for n, s in padding.spaces.items() if not f"{n}/".startswith(left_out)
            }
            self.used, self.padded = padding.used, True
        elif members is None:
            self.spaces = {name: space}
        self.columns = [next(spaces.leaf_columns(s, n)) for n, s in self.spaces.items()]
        #: Whether the value itself is the only leaf.
        self.is_leaf = members is None and not self.padded

    def leaves(self, value: Any, batched: bool = False) -> list[Any]:
        """The values of `columns`, in their order."""
        if self.is_leaf:
            return [value]
        if self._padding is not None:
            if not batched:
                return list(map(self._padding.pad(value).__getitem__, self.spaces))
            each = list(map(self._padding.pad, value))
            return [concatenate_rows([own[name][None] for own in each]) for name in self.spaces]
        if not self._members:
            return []
        found = []
        try:
            if len(value) != len(self._keys) or self._is_dict != isinstance(value, Mapping):
                self._check_keys(value)
            for key, member in self._members:
                if member.is_leaf:
                    found.append(value[key])
                else:
                    found += member.leaves(value[key], batched)
        except (TypeError, LookupError):
            self._check_keys(value)
            raise
        return found

    def _check_keys(self, value: Any) -> None:
        where = repr(self.name) if self.name else "The observation"
        if not isinstance(value, Mapping if self._is_dict else Sequence | np.ndarray):
            kind = "dict" if self._is_dict else "tuple"
            raise SchemaError(
                f"{where} must be a {kind}, as its space says, got {type(value).__name__}."
            )
        keys = set(value) if self._is_dict else set(range(len(value)))
        for key, member in self._members:
            if key not in keys:
                raise SchemaError(f"Column {member.name!r} is in the space, but got no value.")
        for key in keys - self._keys:
            if (name := spaces.child_name(self.name, key)) not in self._exclude:
                raise SchemaError(
                    f"Column {name!r} got a value, but is not in the space. Add it there, or "
                    f"leave it out with exclude=[{name!r}]."
                )


def checked_lengths(max_lengths: Mapping[str, int] | None) -> dict[str, int]:
    if not isinstance(max_lengths, Mapping | None):
        raise UsageError(f"max_lengths must map names to lengths, got {max_lengths!r}.")
    return {
        name: _args.whole_number(f"max_lengths[{name!r}]", length)
        for name, length in (max_lengths or {}).items()
    }


class RowLayout:
    """What a recorder stores of each step. Building it refuses spaces that cannot be stored."""

    def __init__(
        self,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        *,
        info_keys: Iterable[str] = (),
        dtypes: Mapping[str, Any] | None = None,
        exclude: Iterable[str] = (),
        max_lengths: Mapping[str, int] | None = None,
        codecs: Codecs = None,
    ) -> None:
        lengths = checked_lengths(max_lengths)
        self._spaces = observation_space, action_space
        self.info_keys = _args.names("info_keys", info_keys)
        excluded = frozenset(_args.names("exclude", exclude))
        root = spaces.root_name(observation_space)
        #: Whether observations may hold any of the `ECHOES`.
        self.may_echo = not root
        self.excluded = excluded | ECHOES
        self._checked_echoes = ECHOES - excluded
        self.observation = Tree(observation_space, root, self.excluded, lengths)
        self.action = Tree(action_space, "action", excluded, lengths)
        observed = dict(spaces.children(observation_space) or ())
        if "action" in observed and not self.action.columns:  # Then the observation's is meant.
            self.action = Tree(action_space, "action", (), lengths)
        unused = lengths.keys() - self.observation.used - self.action.used
        columns = self.observation.columns, self.action.columns
        self.plan = TrackPlan(*columns, chosen_dtypes(dtypes), self.info_keys, unused)
        if not self.action.columns:
            raise SchemaError("No column of the action is left to store. Exclude less of it.")
        for column in self.observation.columns:
            if column.name.partition("/")[0].lower() in RESERVED:
                raise SchemaError(
                    f"The observation key {column.name!r} collides with a reserved column name. "
                    f"Rename it with collector.envs.ProcessObservation, or leave it out with "
                    f"exclude=[{column.name!r}]."
                )
        infos = [Column(f"info/{key}", np.dtype(bool), ()) for key in self.info_keys]
        check_columns([*self.observation.columns, *self.action.columns, *infos, *FLAG_COLUMNS])
        chosen = self.plan.dtypes
        stored = [replace(c, dtype=chosen.get(c.name, c.dtype)) for own in columns for c in own]
        check_codecs(chosen_codecs(codecs), stored)

    def describe(self, env: Any) -> Environment | None:
        """A space of varying size is described as the Dict of its padded columns."""
        observation, action = self._spaces
        if self.observation.padded:
            observation = nested_space(self.observation.spaces)
        if self.action.padded:
            action = nested_space(self.action.spaces)["action"]
        return describe_environment(observation, action, env, self.excluded)

    def check_echoes(self, observation: Any, **stored: Any) -> None:
        """Raise if an observation's own `reward` or flags differ from those `stored`."""
        for key in self._checked_echoes.intersection(observation):
            own, ours = _args.to_numpy(observation[key]), _args.to_numpy(stored[key])
            if key == "reward" and own.dtype.kind in "fiub":
                precision = np.float16 if own.dtype == np.float16 else np.float32
                own, ours = own.astype(precision), ours.astype(precision)
            same = (
                ours.size in (1, own.size)
                and (
                    (own.ravel() == ours.ravel()) | ((own != own).ravel() & (ours != ours).ravel())
                ).all()
            )
            if not same:
                raise SchemaError(
                    f"The observation's own {key!r} is {own}, but this step's is {ours}. Rename "
                    f"it with collector.envs.ProcessObservation, or use exclude=[{key!r}]."
                )
