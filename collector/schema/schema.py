"""The schema of a dataset."""

from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

import gymnasium

from collector._types import JsonObject
from collector.errors import UsageError
from collector.schema.columns import Column
from collector.schema.environment import Environment, describe_environment


class Schema(Mapping[str, Column]):
    """A dataset's columns by name, and the spaces and spec of the environment behind it.

    Where episodes come from several environments, these are the first episode's that has any.
    """

    def __init__(self, columns: Mapping[str, Column], environment: Environment | None) -> None:
        self._columns = dict(columns)
        self._given = environment
        self._environment = environment or Environment(b"{}")

    @property
    def columns(self) -> Mapping[str, Column]:
        return MappingProxyType(self._columns)

    @property
    def observation_space(self) -> gymnasium.Space[Any] | None:
        return self._environment.observation_space

    @property
    def action_space(self) -> gymnasium.Space[Any] | None:
        return self._environment.action_space

    @property
    def env_spec(self) -> JsonObject | None:
        """The environment's Gymnasium spec, as far as it is JSON."""
        return self._environment.spec

    def __getitem__(self, name: str) -> Column:
        return self._columns[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __repr__(self) -> str:
        listed = (f"{name}: {c}{' optional' * c.optional}" for name, c in self._columns.items())
        return f"Schema({', '.join(listed)})"


def environment_of(schema: Schema) -> Environment | None:
    return schema._given


def given_environment(
    observation_space: gymnasium.Space[Any] | None,
    action_space: gymnasium.Space[Any] | None,
    environment: Any,
) -> tuple[Environment | None, gymnasium.Space[Any] | None]:
    """The environment that these arguments of a writer describe, and its action space."""
    described = describe_environment(observation_space, action_space)
    if environment is None:
        return described, action_space
    schema = getattr(environment, "schema", environment)
    if not isinstance(schema, Schema) or described is not None:
        raise UsageError(
            "environment takes a Dataset or its schema, in place of observation_space and "
            f"action_space, got {type(environment).__name__}."
        )
    return environment_of(schema), schema.action_space
