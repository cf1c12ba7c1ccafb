"""What a dataset remembers of the environment that an episode came from."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import gymnasium
import orjson

from collector._types import JsonObject
from collector.errors import SchemaError
from collector.schema import spaces
from collector.schema.noted import noted_of
from collector.schema.values import as_json


@dataclass(frozen=True, slots=True)
class Environment:
    """Spaces, Gymnasium spec and `collector.envs.make` recipe, each None where unknown.

    It is held as JSON text, so that it is immutable and cheap to compare.
    """

    json: bytes

    @property
    def observation_space(self) -> gymnasium.Space[Any] | None:
        return self._space("observation_space")

    @property
    def action_space(self) -> gymnasium.Space[Any] | None:
        return self._space("action_space")

    @property
    def spec(self) -> JsonObject | None:
        return self._object("spec")

    @property
    def recipe(self) -> JsonObject | None:
        return self._object("recipe")

    @property
    def noted(self) -> JsonObject:
        """The fields of a card that the recorder could tell: `versions`, and perhaps `fps`."""
        return self._object("noted") or {}

    def _object(self, key: str) -> JsonObject | None:
        value = orjson.loads(self.json).get(key)
        return value if isinstance(value, dict) else None

    def _space(self, key: str) -> gymnasium.Space[Any] | None:
        described = self._object(key)
        try:
            return None if described is None else spaces.rebuild(described)
        except (LookupError, TypeError, ValueError, OverflowError, AssertionError) as error:
            raise SchemaError(f"The stored {key} is not valid ({error!r}).") from error


_interned = functools.lru_cache(maxsize=256)(Environment)


def environment_from_json(described: Mapping[str, Any]) -> Environment:
    return _interned(orjson.dumps(described, option=orjson.OPT_SORT_KEYS))


def describe_environment(
    observation_space: gymnasium.Space[Any] | None,
    action_space: gymnasium.Space[Any] | None,
    env: Any = None,
    exclude: Collection[str] = (),
) -> Environment | None:
    """Describe the spaces and, as far as it is JSON, how `env` was made."""
    described: JsonObject = {}
    if (
        observation_space is not None
        and (root := spaces.root_name(observation_space)) not in exclude
    ):
        described["observation_space"] = spaces.describe(observation_space, root, exclude)
    if action_space is not None:
        described["action_space"] = spaces.describe(action_space, "action", exclude)
    if isinstance(spec := getattr(env, "spec", None), gymnasium.envs.registration.EnvSpec):
        described["spec"] = _describe_spec(spec)
    if (recipe := _describe_recipe(env)) is not None:
        described["recipe"] = recipe
    if env is not None:
        described["noted"] = noted_of(env)
    return environment_from_json(as_json("The environment", described)) if described else None


def _describe_spec(spec: Any) -> JsonObject:
    wrappers = [
        {"name": wrapper.name, "entry_point": wrapper.entry_point, **_arguments(wrapper.kwargs)}
        for wrapper in spec.additional_wrappers
    ]
    return {
        "id": spec.id,
        "entry_point": spec.entry_point if isinstance(spec.entry_point, str) else None,
        "max_episode_steps": spec.max_episode_steps,
        **_arguments(spec.kwargs),
        "wrappers": wrappers,
    }


def _describe_recipe(env: Any) -> JsonObject | None:
    wrappers: list[str] = []
    while env is not None:
        attributes = getattr(env, "__dict__", {})
        recipe = attributes.get("recipe")
        if isinstance(recipe, Mapping) and isinstance(recipe.get("descriptor"), str):
            options = _arguments(recipe.get("options", {}))
            return {"descriptor": recipe["descriptor"], **options, "wrappers": wrappers[::-1]}
        wrappers.append(type(env).__name__)
        env = attributes.get("env")
    return None


def _arguments(kwargs: Mapping[str, Any] | None) -> JsonObject:
    """Keep the arguments that are JSON, and list the names of the others."""
    if kwargs is None:
        return {"kwargs": None, "omitted": []}
    kept, omitted = {}, []
    for key, value in kwargs.items():
        try:
            if key == "storage_options":
                raise SchemaError("Credentials are never stored.")
            kept[key] = as_json(key, value, depth=8)
        except SchemaError:
            omitted.append(key)
    return {"kwargs": kept, "omitted": omitted}
