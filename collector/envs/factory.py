"""`make`: from a descriptor and a few options to an environment."""

from __future__ import annotations

import functools
import importlib
import inspect
import re
from collections.abc import Callable
from typing import Any, cast

import gymnasium
from gymnasium.envs.registration import EnvSpec

from collector import _args
from collector.envs import headless, plugins
from collector.envs._common import Size, suggest
from collector.envs.adapters import DmEnvWrapper, OldGymWrapper
from collector.envs.atari import make_atari
from collector.envs.control import ActionRepeat, MaximumDuration
from collector.envs.deepmind import DeepMindWrapper, require_dm_control
from collector.envs.frames import ObservationToRender, PixelObservations, channels_last, is_image
from collector.envs.mujoco_frames import MujocoFrames
from collector.envs.observations import SelectObservations
from collector.errors import CollectorError, MissingDependencyError, UsageError

_FORMS = "a Gymnasium id, 'dmc:domain-task', 'atari:Game' or 'module:callable'"


def make(
    descriptor: str,
    *,
    pixels: bool | None = None,
    size: Size | None = None,
    action_repeat: int | None = None,
    max_steps: int | None = None,
    camera: int | str | None = None,
    preset: str | None = None,
    **kwargs: Any,
) -> gymnasium.Env:
    """Build the environment that a descriptor names.

    A descriptor is a Gymnasium id, "dmc:domain-task", "atari:Game", or "module:callable" for a
    function that returns a Gymnasium, Gym or dm_env environment. An option that is None has its
    default, and other keyword arguments go to the environment.

    - `pixels` adds the frame under "image". It is on for dmc: and atari:, and off otherwise.
    - `size` is the frame's side, or its height and width: 64 unless a preset says otherwise.
    - `action_repeat` is 4 for atari:, and 1 otherwise.
    - `max_steps` truncates episodes after so many steps, each of which includes its repeats.
    - `camera` is a number or a name, for dm_control and Gymnasium's MuJoCo tasks.
    - `preset` is "diamond" or "deepmind", for atari:, which also takes `noops` and `training`.

    The result has the attribute `recipe`, {"descriptor": ..., "options": {...}}, from which
    `make(descriptor, **options)` builds it again. A wrapper put around it has no such attribute of
    its own, so `"recipe" in vars(env)` tells whether the recipe describes all of `env`.
    """
    if not isinstance(descriptor, str) or not descriptor:
        raise UsageError(f"The descriptor must be {_FORMS}, got {descriptor!r}.")
    options = {
        "pixels": None if pixels is None else _args.flag("pixels", pixels),
        "size": list(_args.height_width("size", size)) if isinstance(size, list | tuple) else size,
        "action_repeat": None
        if action_repeat is None
        else _args.whole_number("action_repeat", action_repeat),
        "max_steps": None if max_steps is None else _args.whole_number("max_steps", max_steps),
        "camera": camera,
        "preset": preset,
    }
    if size is not None and not isinstance(size, list | tuple):
        options["size"] = _args.whole_number("size", size, 1, _args.MAX_IMAGE_SIDE)
    options = {name: value for name, value in options.items() if value is not None}
    try:
        env = _build(descriptor, dict(options), dict(kwargs))
    except CollectorError:
        raise
    except gymnasium.error.DependencyNotInstalled as error:
        raise MissingDependencyError(f"{descriptor} needs a missing package: {error}") from error
    except ModuleNotFoundError as error:
        raise MissingDependencyError(
            f"{descriptor} needs the module {error.name!r}, which is not installed. Install the "
            "package that provides it."
        ) from error
    except TypeError as error:
        unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if unknown is None or unknown[1] not in (*kwargs, "render_mode"):
            raise
        ours = list(inspect.signature(make).parameters)[1:-1]
        advice = suggest(unknown[1], ours, f"The options of make are {', '.join(ours)}.")
        if unknown[1] == "render_mode":
            advice = "It must take render_mode='rgb_array' to give frames."
        raise UsageError(f"{descriptor} takes no option {unknown[1]!r}. {advice}") from error
    if max_steps is not None:
        env = MaximumDuration(env, max_steps)
    vars(env)["recipe"] = {"descriptor": descriptor, "options": {**options, **kwargs}}
    return env


def _build(descriptor: str, options: dict[str, Any], kwargs: dict[str, Any]) -> gymnasium.Env:
    kind, colon, name = descriptor.partition(":")
    kind = kind if colon else ""
    options.pop("max_steps", None)
    pixels = options.pop("pixels", kind in ("dmc", "atari"))
    if kind == "atari":
        if not pixels or "camera" in options:
            game = "".join(word[:1].upper() + word[1:] for word in name.split("_"))
            raise UsageError(
                f"{descriptor} always has pixels, and has no camera. For the console's memory, "
                f"make 'ALE/{game}-v5' with obs_type='ram'."
            )
        return make_atari(name, **options, **kwargs)
    if "preset" in options:
        raise UsageError(f"preset is an option of atari: descriptors, not of {descriptor!r}.")

    view: dict[str, Any] = {key: options[key] for key in ("size", "camera") if key in options}
    env: gymnasium.Env
    if kind == "dmc":
        if pixels:
            require_dm_control()
            headless.prepare_dm_control()
        kwargs = {"env": name, **view, **kwargs}
        env = DeepMindWrapper(**kwargs)
        env.spec = EnvSpec(descriptor, "collector.envs:DeepMindWrapper", kwargs=kwargs)
    elif "size" in view and not pixels:
        raise UsageError(f"size has no effect on {descriptor} without pixels. Add pixels=True.")
    elif colon and (constructor := find_callable(descriptor)) is not None:
        if pixels and _args.has_parameter(constructor, "render_mode"):
            kwargs.setdefault("render_mode", "rgb_array")
        env = from_callable(descriptor, view, **kwargs)
        if env.spec is None:
            _describe(env, descriptor, {"descriptor": descriptor, "view": view, **kwargs})
    else:
        env = _from_id(name if colon else descriptor, pixels, view, kwargs)

    if options.get("action_repeat", 1) > 1:
        env = ActionRepeat(env, options["action_repeat"])
    return _with_pixels(env, options.get("size", 64)) if pixels else env


def _with_pixels(env: gymnasium.Env, size: Size) -> gymnasium.Env:
    space = env.observation_space
    if is_image(space) and channels_last(space.shape or ()):
        # The observation is a picture already: shrink it, and do not keep it twice.
        return SelectObservations(PixelObservations(ObservationToRender(env), size), ["image"])
    return PixelObservations(env, size)


def _from_id(
    name: str, pixels: bool, view: dict[str, Any], kwargs: dict[str, Any]
) -> gymnasium.Env:
    spec = plugins.find_spec(name)
    is_mujoco = "mujoco" in str(spec.entry_point) or "gymnasium_robotics" in str(spec.entry_point)
    if pixels:
        kwargs.setdefault("render_mode", "rgb_array")
    offscreen = kwargs.get("render_mode") not in (None, "human")
    if offscreen:
        headless.quiet_pygame()
        if is_mujoco:
            headless.choose_opengl()
    if pixels and str(spec.entry_point).startswith("gymnasium.envs.mujoco"):
        height, width = _args.height_width("size", view.get("size", 64))
        kwargs = {"height": height, "width": width, **kwargs}
    env = gymnasium.make(spec.id, **kwargs)
    if offscreen and hasattr(env.unwrapped, "mujoco_renderer"):
        camera = view.get("camera", kwargs.get("camera_name", kwargs.get("camera_id")))
        return MujocoFrames(env, camera)
    if "camera" in view:
        env.close()
        raise UsageError(f"camera is an option of MuJoCo tasks with pixels, not of {name!r}.")
    return env


def find_callable(descriptor: str) -> Callable[..., Any] | None:
    """Return what "module:callable" names, or None for Gymnasium's "module:Id-v0"."""
    module_name, _, name = descriptor.partition(":")
    if not re.fullmatch(r"\w+(\.\w+)*", module_name):
        raise UsageError(f"The descriptor must be {_FORMS}, got {descriptor!r}.")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        advice = suggest(
            f"{module_name}:", ["dmc:", "atari:"], "Install it, or put its folder on PYTHONPATH."
        )
        raise UsageError(f"{descriptor!r}: there is no module {module_name!r}. {advice}") from error
    try:
        found: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError as error:
        if plugins.registered(name) or "-" in name:
            return None
        names = [key for key, value in vars(module).items() if callable(value)]
        advice = suggest(name, names, "Name a function or class that returns an environment.")
        raise UsageError(f"The module {module_name!r} has no {name!r}. {advice}") from error
    if not callable(found):
        raise UsageError(f"{descriptor} must be a function or a class, got {found!r}.")
    return cast(Callable[..., Any] | None, found)


def from_callable(descriptor: str, view: dict[str, Any], **kwargs: Any) -> gymnasium.Env:
    """Call "module:callable" and adapt what it returns. This is the entry point of its spec."""
    constructor = find_callable(descriptor)
    if constructor is None:
        raise UsageError(f"{descriptor!r} names no function or class.")
    if kwargs.get("render_mode") == "rgb_array":
        headless.quiet_pygame()
    env = constructor(**kwargs)
    if not isinstance(env, gymnasium.Env) and hasattr(env, "observation_spec"):
        if hasattr(env, "physics"):
            return DeepMindWrapper(env, **view)
        env = DmEnvWrapper(env)
    if "camera" in view:
        raise UsageError(f"camera is an option of MuJoCo tasks, not of {descriptor!r}.")
    if isinstance(env, gymnasium.Env):
        return env
    if hasattr(env, "num_envs") or hasattr(env, "possible_agents") or not hasattr(env, "step"):
        raise UsageError(
            f"{descriptor} must return one Gymnasium, Gym or dm_env environment for one agent, "
            f"got {type(env).__name__}."
        )
    return OldGymWrapper(env)


def _describe(env: gymnasium.Env, descriptor: str, kwargs: dict[str, Any]) -> None:
    name = re.sub(r"[^\w:.-]", "_", descriptor)
    env.unwrapped.spec = EnvSpec(name, f"{__name__}:from_callable", kwargs=kwargs)
