"""Building an environment again from what a dataset stores, without letting it name code.

Stored text only ever selects from what this process has already: the registry, the suites behind
dmc: and atari:, and a fixed list of Gymnasium's wrappers. No entry point is loaded.
"""

import re
import reprlib
import shlex
from collections.abc import Mapping
from typing import Any, cast

import gymnasium
import numpy as np

from collector._types import JsonObject
from collector.envs import headless, plugins
from collector.envs.factory import find_callable, make
from collector.errors import CollectorError, SchemaError, UsageError
from collector.schema.environment import Environment
from collector.schema.values import as_json

_TRUSTED = re.compile(r"dmc:\w+-\w+|atari:\w+|([\w.-]+/)?[\w.-]+", re.ASCII)
_WORD = re.compile(r"[\w -]{0,64}", re.ASCII)
#: The arguments whose text only chooses among things that the environment has.
_CHOICES = {
    *("camera", "camera_name", "desc", "map_name", "obs_type", "preset", "render_mode"),
    "reward_type",
}
_SETTINGS = {"default_camera_config", "environment_kwargs"}
_LOADS = re.compile(r"file|path|folder|(^|_)dir|module|entry_point|plugin|(^|_)(url|port|fd)(_|$)")
#: What `gymnasium.make_vec` adds to the spec of one environment.
_VECTOR_ARGUMENTS = {"num_envs", "vectorization_mode", "vector_kwargs"}
_WRAPPERS = {
    *("AddRenderObservation", "AddWhiteNoise", "AtariPreprocessing", "ClipAction", "ClipReward"),
    *("DelayObservation", "DiscretizeAction", "DiscretizeObservation", "FilterObservation"),
    *("FlattenObservation", "FrameStackObservation", "GrayscaleObservation", "ObstructView"),
    *("MaxAndSkipObservation", "RepeatAction", "RescaleAction", "RescaleObservation"),
    *("ReshapeObservation", "ResizeObservation", "StickyAction", "TimeAwareObservation"),
}
#: Wrappers that change no observation, reward or ending, and are left out.
_BYSTANDERS = {
    *("Autoreset", "CollectDataset", "CollectVectorDataset", "DictInfoToList", "HumanRendering"),
    *("Member", "OrderEnforcing", "PassiveEnvChecker", "RecordEpisodeStatistics", "RecordVideo"),
    *("RenderCollection", "_GymnasiumVideo", "_SingleMonitor", "_VectorMonitor"),
}
_STATEFUL = {"NormalizeObservation", "NormalizeReward", "_SingleNormalize", "_VectorNormalize"}
_OWN_FUNCTION = "Write a function that builds it, and give it as --env MODULE:FUNCTION."


class EnvBuilder:
    """Builds environments as they were stored, or as the user describes them.

    Without `descriptor`, what cannot be trusted or rebuilt is a `UsageError`. If `descriptor` is
    the stored one, such things are left out instead, and `notes` says so. Any other descriptor
    is built from `options` alone.
    """

    def __init__(self, descriptor: str | None, options: Mapping[str, Any]) -> None:
        self._descriptor, self._options = descriptor, dict(options)
        self.notes: dict[str, None] = {}

    def build(self, stored: Environment | None) -> gymnasium.Env:
        recipe, spec = (stored.recipe, stored.spec or {}) if stored else (None, {})
        name = recipe.get("descriptor") if recipe else spec.get("id")
        if self._descriptor not in (None, name) and not self._imports(name):
            return make(str(self._descriptor), **self._options)
        if not isinstance(name, str):
            raise UsageError(
                "The dataset does not say which environment it came from. Name it with --env."
            )
        if self._descriptor is None and not _TRUSTED.fullmatch(name):
            raise UsageError(
                f"The dataset names the code {_shown(name)}, which is not run on its word. If you "
                f"trust that code, give --env {_quoted(name)}."
            )
        if recipe:
            env = make(name, **self._arguments(name, recipe, {}) | self._options)
            wrappers = _later_wrappers(recipe, spec)
        else:
            env = self._from_spec(name, spec)
            # Those that the registered entry point puts on by itself are there already.
            wrappers = spec.get("wrappers", [])[len(getattr(env.spec, "additional_wrappers", ())) :]
        try:
            for wrapper in wrappers:
                env = self._wrap(env, wrapper)
        except BaseException:
            env.close()
            raise
        return env

    def _imports(self, name: Any) -> bool:
        """Whether the user gave "module:Id" for the stored id, and that module registers it."""
        module, _, rest = str(self._descriptor).partition(":")
        if rest != name or ":" in rest or module in ("dmc", "atari"):
            return False
        return find_callable(str(self._descriptor)) is None

    def _from_spec(self, name: str, spec: JsonObject) -> gymnasium.Env:
        if ":" in name:
            stored = {
                key: value for key, value in (spec.get("kwargs") or {}).items() if key != "env"
            }
            arguments = self._arguments(name, {**spec, "kwargs": stored}, {})
            return make(name, **{**arguments, "pixels": False, **self._options})
        try:
            known = plugins.find_spec(name)
        except UsageError as error:
            raise UsageError(
                f"No environment {_shown(name)} is registered. Give --env MODULE:{name} with the "
                f"module that registers it, or --env MODULE:FUNCTION."
            ) from error
        entry_point = known.entry_point if isinstance(known.entry_point, str) else None
        if spec.get("entry_point") != entry_point:
            self._object(
                f"The dataset's {name} had the entry point {_shown(spec.get('entry_point'))}, but "
                f"the one registered here has {entry_point!r}.",
                f"To replay in this one, give --env {name}.",
            )
        arguments = self._arguments(name, spec, known.kwargs)
        arguments = {key: _tupled(value) for key, value in arguments.items()}
        arguments["max_episode_steps"] = spec.get("max_episode_steps") or -1
        arguments |= self._options
        if arguments.get("render_mode"):
            headless.quiet_pygame()
            if "mujoco" in str(entry_point):
                headless.choose_opengl()
        return gymnasium.make(known.id, **arguments)

    def _arguments(self, name: str, stored: JsonObject, defaults: Mapping[str, Any]) -> JsonObject:
        """Return the stored arguments that can name neither code nor a file."""
        settled = self._options.keys() | _VECTOR_ARGUMENTS
        for key in stored.get("omitted", []):
            if key not in settled and key not in defaults:
                self._object(
                    f"The argument {_shown(key)} of {name} was not JSON, so it was not stored.",
                    _OWN_FUNCTION,
                )
        kept = {}
        for key, value in (stored.get("kwargs") or {}).items():
            if key in settled or (key in defaults and _equals(defaults[key], value)):
                continue
            if key == "render_mode" and value == "human":
                continue
            if _is_harmless(key, value):
                kept[key] = value
            else:
                option = _quoted(f"{key}={value}") if isinstance(value, str) else "KEY=VALUE"
                self._object(
                    f"The stored argument {_shown(key)} of {name} is {_shown(value)}, which could "
                    f"make it load code or a file.",
                    f"If you trust it, give --env {_quoted(name)} --env-option {option}.",
                )
        return kept

    def _wrap(self, env: gymnasium.Env, stored: JsonObject) -> gymnasium.Env:
        name, arguments = stored["name"], stored.get("kwargs")
        of_gymnasium = str(stored.get("entry_point")).startswith("gymnasium.wrappers.")
        if name in _BYSTANDERS:
            return env
        if name == "TimeLimit" and arguments:
            return gymnasium.wrappers.TimeLimit(env, arguments["max_episode_steps"])
        if name in _STATEFUL:
            problem = "depends on the episodes before"
            advice = "Record inside it, or give --env with --column for the columns that it keeps."
        elif not (of_gymnasium and name in _WRAPPERS and hasattr(gymnasium.wrappers, name)):
            problem, advice = "is not one of Gymnasium's that can be rebuilt", _OWN_FUNCTION
        elif arguments is None or stored.get("omitted"):
            problem, advice = "has arguments that were not stored", _OWN_FUNCTION
        else:
            arguments = {key: _tupled(value) for key, value in arguments.items()}
            if name.startswith("Rescale"):
                space = env.action_space if name == "RescaleAction" else env.observation_space
                arguments = {
                    key: np.array(value, space.dtype) if isinstance(value, tuple) else value
                    for key, value in arguments.items()
                }
            return cast(gymnasium.Env, getattr(gymnasium.wrappers, name)(env, **arguments))
        self._object(f"The environment had the wrapper {_shown(name)}, which {problem}.", advice)
        return env

    def _object(self, problem: str, advice: str) -> None:
        if self._descriptor is None:
            raise UsageError(f"{problem} {advice}")
        self.notes[f"{problem} The replay went on without it."] = None


def _later_wrappers(recipe: JsonObject, spec: JsonObject) -> list[JsonObject]:
    """The wrappers put on after `make`, innermost first. The spec ends with their arguments."""
    described = list(spec.get("wrappers", []))
    wrappers = []
    for name in reversed(recipe.get("wrappers", [])):
        if name == "TimeLimit" and spec.get("max_episode_steps"):
            limit = {"max_episode_steps": spec["max_episode_steps"]}
            wrappers.append({"name": name, "kwargs": limit})
        elif described and described[-1]["name"] == name:
            wrappers.append(described.pop())
        else:
            wrappers.append({"name": name})
    return wrappers[::-1]


def _is_harmless(key: str, value: Any) -> bool:
    if value is None:
        return True
    if _LOADS.search(key.lower()):
        return False
    if isinstance(value, str):
        return key in _CHOICES and bool(_WORD.fullmatch(value))
    if isinstance(value, list):
        return all(_is_harmless(key, item) for item in value)
    if isinstance(value, dict):
        return key in _SETTINGS and all(_is_harmless(*item) for item in value.items())
    return True


def _equals(default: Any, stored: Any) -> bool:
    try:
        return bool(as_json("", default) == stored)
    except SchemaError:
        return False


def _tupled(value: Any) -> Any:
    """JSON made lists of the tuples that Gymnasium insists on."""
    return tuple(map(_tupled, value)) if isinstance(value, list) else value


def _shown(value: Any) -> str:
    return repr(value[:200]) if isinstance(value, str) else reprlib.repr(value)


def _quoted(text: str) -> str:
    """Stored text as a word that is safe to print and to paste into a shell."""
    return shlex.quote(text) if text.isprintable() and len(text) <= 200 else "..."


def describe_failure(error: Exception) -> str:
    """One line about an error that an environment raised."""
    text = str(error) if isinstance(error, CollectorError) else f"{type(error).__name__}: {error}"
    return "".join(c if c.isprintable() else " " for c in text[:1000])
