"""How observations and actions are taken apart into columns."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from collector import _args
from collector.errors import SchemaError
from collector.schema import spaces
from collector.schema.columns import FLAG_COLUMNS, FLAGS, RESERVED, Column, check_columns
from collector.schema.values import chosen_dtypes

#: Observation keys that repeat what the recorder stores anyway, as Dreamer's environments do.
ECHOES = frozenset({"reward", *FLAGS})
FIRST_ROW = {"reward": 0, "is_first": 1, "is_last": 0, "is_terminal": 0}


class Tree:
    """The leaves of a space, and the way to them in a value. It works on batched values too."""

    def __init__(self, space: gymnasium.Space[Any], name: str, exclude: Collection[str]) -> None:
        self.name, self._exclude = name, exclude
        self.columns = list(spaces.leaf_columns(space, name, exclude))
        members = spaces.children(space) if name not in exclude else []
        #: Whether the value itself is the only leaf.
        self.is_leaf = members is None
        self._is_dict = isinstance(space, gymnasium.spaces.Dict)
        self._keys = {key for key, _ in members or ()}
        self._members = [
            (key, Tree(member, spaces.child_name(name, key), exclude))
            for key, member in members or ()
            if spaces.child_name(name, key) not in exclude
        ]

    def leaves(self, value: Any) -> list[Any]:
        """The values of `columns`, in their order."""
        if self.is_leaf:
            return [value]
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
                    found += member.leaves(value[key])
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
    ) -> None:
        self.info_keys = _args.names("info_keys", info_keys)
        self.dtypes = chosen_dtypes(dtypes)
        excluded = frozenset(_args.names("exclude", exclude))
        root = spaces.root_name(observation_space)
        #: Whether observations may hold any of the `ECHOES`.
        self.may_echo = not root
        self.excluded = excluded | ECHOES
        self._checked_echoes = ECHOES - excluded
        self.observation = Tree(observation_space, root, self.excluded)
        self.action = Tree(action_space, "action", excluded)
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

    def check_echoes(self, observation: Any, **stored: Any) -> None:
        """Raise if an observation's own `reward` or flags differ from those `stored`."""
        for key in self._checked_echoes.intersection(observation):
            own, ours = np.asarray(observation[key]), np.asarray(stored[key])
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
