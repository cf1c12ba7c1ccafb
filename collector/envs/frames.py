"""Wrappers that move frames between `render()` and the observation, or draw on them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs
from PIL import Image, ImageDraw, ImageFont

from collector import _args
from collector._types import Array
from collector.envs._common import Reset, Size, Step, join_spaces, leaves, map_leaves
from collector.errors import MissingDependencyError, UsageError


def image_dtype(dtype: Any) -> np.dtype:
    """Return `dtype` if images may have it: uint8, or a float for values in [0, 1]."""
    try:
        found = np.dtype(dtype)
    except TypeError:
        found = np.dtype(object)
    if found != np.uint8 and found.kind != "f":
        raise UsageError(f"dtype must be uint8 or a float type, got {dtype!r}.")
    return cast(np.dtype, found)


def image_box(shape: tuple[int, ...], dtype: np.dtype) -> spaces.Box:
    """Return the space of images of this shape and dtype."""
    return spaces.Box(0, 255 if dtype == np.uint8 else 1, shape, dtype.type)


def is_image(space: Any) -> bool:
    """Tell whether a space holds uint8 images: grey, in colour, or stacked."""
    if not isinstance(space, spaces.Box) or space.dtype != np.uint8 or len(space.shape) < 2:
        return False
    return bool(space.high.max() == 255)


def channels_last(shape: tuple[int, ...]) -> bool:
    """Tell whether the last axis of an image holds its channels."""
    return len(shape) >= 3 and shape[-1] <= 4


def as_dtype(image: Any, dtype: np.dtype) -> Array:
    """Convert between images of integers in 0..255 and images of floats in [0, 1]."""
    image = np.asarray(image)
    if image.dtype == dtype:
        return cast(Array, image)
    top = 1 if image.dtype.kind == "f" else 255
    if image.dtype != np.uint8 and not (image.min() >= 0 and image.max() <= top):
        raise UsageError(
            f"An image of {image.dtype} must lie in [0, {top}], got values from {image.min()} to "
            f"{image.max()}. Scale it first."
        )
    if dtype == np.uint8:
        return cast(
            Array, (np.rint(image * np.float32(255)) if top == 1 else image).astype(np.uint8)
        )
    return cast(Array, image.astype(dtype) / dtype.type(top))


def as_rgb(frame: Any) -> Array:
    """Return a grey, RGB or RGBA frame as height x width x 3 of uint8."""
    shape = np.shape(frame)
    if len(shape) != 2 and not (len(shape) == 3 and shape[2] in (1, 3, 4)):
        found = "None" if frame is None else f"shape {shape}"
        raise UsageError(
            f"Expected a frame of height x width (x 1, 3 or 4 channels), got {found}. Make the "
            "environment with render_mode='rgb_array', or give it frames with OverwriteRender."
        )
    image = np.atleast_3d(as_dtype(frame, np.dtype(np.uint8)))
    return np.repeat(image, 3, axis=2) if image.shape[2] == 1 else image[..., :3]


def rendered(env: Any) -> Array:
    """Return the current frame of an environment as height x width x 3 of uint8."""
    try:
        return as_rgb(env.render())
    except gymnasium.error.DependencyNotInstalled as error:
        advice = "Run: pip install pygame-ce" if "pygame" in str(error) else str(error)
        raise MissingDependencyError(f"Rendering needs a missing package. {advice}") from error


class PixelObservations(gymnasium.ObservationWrapper, RecordConstructorArgs):
    """Add the rendered frame, resized to `size`, to the observation under `key`.

    The frame is height x width x 3, of uint8 or of a float `dtype` in [0, 1]. An observation that
    is not a dict moves to the key "state". Unlike Gymnasium's `AddRenderObservation`, building the
    wrapper does not reset the environment.
    """

    def __init__(
        self, env: gymnasium.Env, size: Size = 64, dtype: Any = "uint8", key: str = "image"
    ) -> None:
        self._size, self._dtype, self._key = (
            _args.height_width("size", size),
            image_dtype(dtype),
            key,
        )
        RecordConstructorArgs.__init__(self, size=list(self._size), dtype=self._dtype.name, key=key)
        gymnasium.ObservationWrapper.__init__(self, env)
        if env.render_mode != "rgb_array":
            raise UsageError(
                f"Pixels need an environment made with render_mode='rgb_array', but {env} has "
                f"{env.render_mode!r}. Make it so, or give it frames with OverwriteRender."
            )
        self.metadata = {**env.metadata, "render_modes": ["rgb_array"]}
        inner = env.observation_space
        self._is_dict = isinstance(inner, spaces.Dict)
        parts = dict(inner.spaces) if isinstance(inner, spaces.Dict) else {"state": inner}
        if key in parts:
            raise UsageError(
                f"The observation already has the key {key!r}. Use PixelObservations(key=...) to "
                "add the frame under another name."
            )
        image = image_box((*self._size, 3), self._dtype)
        self.observation_space = join_spaces({**parts, key: image})

    def observation(self, observation: Any) -> dict[str, Any]:
        frame = rendered(self.env)
        height, width = self._size
        if frame.shape[:2] != self._size:
            shrinks = frame.shape[0] >= height and frame.shape[1] >= width
            method = Image.Resampling.BOX if shrinks else Image.Resampling.BILINEAR
            frame = np.asarray(Image.fromarray(frame).resize((width, height), method))
        parts = observation if self._is_dict else {"state": observation}
        return {**parts, self._key: as_dtype(frame.copy(), self._dtype)}


class _Renders(gymnasium.Wrapper):
    """A wrapper that makes frames of its own, whatever the environment's render mode."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        fps = env.metadata.get("render_fps", 30)
        self.metadata = {**env.metadata, "render_modes": ["rgb_array"], "render_fps": fps}

    @property
    def render_mode(self) -> str:  # type: ignore[override]
        return "rgb_array"


class ObservationToRender(_Renders, RecordConstructorArgs):
    """Make `render()` return the latest observed image, as RGB of uint8.

    The image is the entry `key` of a dict observation, or else the observation itself.
    """

    def __init__(self, env: gymnasium.Env, key: str = "image") -> None:
        RecordConstructorArgs.__init__(self, key=key)
        _Renders.__init__(self, env)
        space: Any = env.observation_space
        self._key = key if isinstance(space, spaces.Dict) else None
        image = space if self._key is None else space.spaces.get(key)
        shape: tuple[int, ...] = tuple(getattr(image, "shape", None) or [])
        if len(shape) != 2 and not (len(shape) == 3 and shape[2] in (1, 3, 4)):
            raise UsageError(
                f"ObservationToRender needs an image with its channels last, as the observation or "
                f"under {key!r}, but the observation is {space}."
            )
        self._image: Array | None = None

    def _keep(self, result: Any) -> Any:
        self._image = np.array(result[0] if self._key is None else result[0][self._key])
        return result

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        return cast(Reset, self._keep(self.env.reset(seed=seed, options=options)))

    def step(self, action: Any) -> Step:
        return cast(Step, self._keep(self.env.step(action)))

    def render(self) -> Any:
        if self._image is None:
            raise UsageError("There is no observation to render yet. Call reset() first.")
        return as_rgb(self._image).copy()


class OverwriteRender(_Renders, RecordConstructorArgs):
    """Make `render()` return `render(env)`, where `env` is the wrapped environment."""

    def __init__(self, env: gymnasium.Env, render: Callable[[Any], Array]) -> None:
        if not callable(render):
            raise UsageError(f"render must be a function of the environment, got {render!r}.")
        RecordConstructorArgs.__init__(self, render=render, _disable_deepcopy=True)
        _Renders.__init__(self, env)
        self._render = render

    def render(self) -> Any:
        return self._render(self.env)


@functools.lru_cache(maxsize=8)
def _font(size: int) -> Any:
    return ImageFont.load_default(size)


def _stamped(image: Any, number: int) -> Array:
    """Return a copy of the image with the number, white on black, in its top left corner."""
    result = np.array(image)
    planes = np.moveaxis(result[..., :3], -1, 0) if channels_last(result.shape) else result
    height, width = planes.shape[-2:]
    font = _font(max(10, height // 12))
    left, top, right, bottom = font.getbbox(str(number))
    label = Image.new("L", (int(right - left) + 2, int(bottom - top) + 2))
    ImageDraw.Draw(label).text((1 - left, 1 - top), str(number), fill=255, font=font)
    patch = as_dtype(np.asarray(label)[:height, :width], result.dtype)
    planes[..., : patch.shape[0], : patch.shape[1]] = patch
    return result


class NumberFrames(gymnasium.Wrapper, RecordConstructorArgs):
    """Stamp the step number on every image in the observation, and on rendered frames.

    The frame from `reset` is 0, so the number is the frame's row in a recorded episode. Images are
    Boxes of uint8 in 0..255, or of floats in [0, 1] with their channels last.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        RecordConstructorArgs.__init__(self)
        gymnasium.Wrapper.__init__(self, env)
        self._steps = 0
        self._images = {
            path
            for path, leaf in leaves(env.observation_space).items()
            if is_image(leaf) or _is_float_image(leaf)
        }
        if not self._images and env.render_mode != "rgb_array":
            raise UsageError(
                f"NumberFrames found no frames in {env}. Make it with pixels=True or "
                "render_mode='rgb_array'."
            )

    def _stamp(self, path: str, space: Any, value: Any) -> Any:
        return _stamped(value, self._steps) if path in self._images else value

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Reset:
        observation, info = self.env.reset(seed=seed, options=options)
        self._steps = 0
        return map_leaves(self._stamp, self.observation_space, observation), info

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        observation = map_leaves(self._stamp, self.observation_space, observation)
        return observation, reward, terminated, truncated, info

    def render(self) -> Any:
        frame = self.env.render()
        return _stamped(frame, self._steps) if isinstance(frame, np.ndarray) else frame


def _is_float_image(space: Any) -> bool:
    if not isinstance(space, spaces.Box) or space.low.dtype.kind != "f":
        return False
    return channels_last(space.shape) and space.low.min() == 0 and space.high.max() == 1
