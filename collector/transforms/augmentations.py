"""Transforms that treat a whole window, and its goals, alike."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from collector import _args
from collector._batch_facts import batch_facts
from collector._types import Array
from collector.devices.libraries import dtype_of, library_of, take
from collector.errors import SchemaError, UsageError
from collector.transforms import _batch
from collector.transforms._batch import Batch, Columns


class RandomShift:
    """Move images by up to `pad` pixels along each axis, repeating their edges, as DrQ does.

    One draw serves all rows of a window, its goals, and all of `columns`. Images end in
    [height, width, channels] or are grey; with `channels_first` they end in [height, width].
    """

    def __init__(
        self, columns: Columns = "image", *, pad: int = 4, channels_first: bool = False
    ) -> None:
        self.columns = _batch.as_names(columns, "columns")
        self.pad = _args.whole_number("pad", pad, 0, 2**15)
        self.channels_first = _args.flag("channels_first", channels_first)

    def __call__(self, batch: Batch, rng: np.random.Generator | None = None) -> dict[str, Any]:
        """Transform a batch. The loader passes `rng`; without one the draw is unseeded."""
        result = dict(batch)
        for name, images, axis, chances in _images(self, batch, rng):
            corners = (chances * (2 * self.pad + 1)).astype(int) - self.pad
            result[name] = library_of(images).crop(
                images, axis, corners, images.shape[axis : axis + 2]
            )
        return result


class RandomCrop:
    """Cut `size` pixels, or `(height, width)`, out of images. `random=False` takes the centre.

    Draws and axes are as in `RandomShift`.
    """

    def __init__(
        self,
        columns: Columns = "image",
        *,
        size: int | tuple[int, int],
        random: bool = True,
        channels_first: bool = False,
    ) -> None:
        self.columns = _batch.as_names(columns, "columns")
        self.size = _args.height_width("size", size)
        self.random = _args.flag("random", random)
        self.channels_first = _args.flag("channels_first", channels_first)

    def __call__(self, batch: Batch, rng: np.random.Generator | None = None) -> dict[str, Any]:
        result = dict(batch)
        for name, images, axis, chances in _images(self, batch, rng):
            spare = np.subtract(images.shape[axis : axis + 2], self.size)
            if spare.min() < 0:
                raise SchemaError(
                    f"RandomCrop cannot cut {self.size} out of {name!r}, whose height and width "
                    f"are {images.shape[axis : axis + 2]}. Check size and channels_first."
                )
            corners = chances * (spare + 1) if self.random else np.zeros_like(chances) + spare // 2
            result[name] = library_of(images).crop(images, axis, corners.astype(int), self.size)
        return result


def _images(
    owner: RandomShift | RandomCrop, batch: Batch, rng: np.random.Generator | None
) -> Iterator[tuple[str, Any, int, Array]]:
    """Yield each column's name, images, axis of height, and two numbers in [0, 1) a window."""
    _batch.require_windows(owner, batch)
    chances = None
    for name, images in _batch.select_with_goals(owner, batch, owner.columns).items():
        axes = images.ndim - _batch.leading_axes(batch, name)
        axis = images.ndim - (2 if owner.channels_first or axes == 2 else 3)
        if axes < 2:
            raise SchemaError(
                f"{type(owner).__name__} needs [batch, length, height, width, channels], but "
                f"{name!r} has shape {images.shape}. Index a single image with [None, None]."
            )
        if axes > 2 and not owner.channels_first and images.shape[-1] > max(16, images.shape[-3]):
            raise SchemaError(
                f"{type(owner).__name__} would take the last axis of {name!r}, {images.shape}, "
                f"for channels. Pass channels_first=True if its images end in [height, width]."
            )
        if chances is None:
            chances = np.random.default_rng(rng).random((len(images), 2))
        yield name, images, axis, chances


class RelativeActions:
    """Subtract the window's first state from all of its actions, for policies that give targets.

    Padding and the filler of an episode's row 0 stay zero.

    Args:
        dims: The components of the action to change, such as all but a gripper's. By default all.
        state_dims: The components of the state that belong to them. By default `dims`.
        row: Which of the state's rows in the batch to use: with the offsets `[-1, 0]`, -1.
    """

    def __init__(
        self,
        state: str = "observ",
        *,
        column: str = "action",
        dims: Sequence[int] | None = None,
        state_dims: Sequence[int] | None = None,
        row: int = 0,
    ) -> None:
        if not isinstance(state, str) or not isinstance(column, str):
            raise UsageError(f"state and column each name one column, got {state!r}, {column!r}.")
        self.state, self.column = state, column
        self.dims = _components("dims", dims)
        self.state_dims = self.dims if state_dims is None else _components("state_dims", state_dims)
        self.row = _args.whole_number("row", row, -(2**31))

    def __call__(self, batch: Batch) -> dict[str, Any]:
        batch_facts().relative.add(self.column)
        return self._add(batch, -1)

    def inverse(self, batch: Batch) -> dict[str, Any]:
        """Turn relative or predicted actions into absolute ones. The batch needs the state."""
        batch_facts().relative.discard(self.column)
        return self._add(batch, 1)

    def _add(self, batch: Batch, sign: int) -> dict[str, Any]:
        _batch.require_windows(self, batch)
        found = _batch.select(self, batch, [self.column, self.state])
        if len(found) != 2 or any(dtype_of(v).kind != "f" or v.ndim < 3 for v in found.values()):
            shown = ", ".join(f"{name!r} as {v.dtype} {v.shape}" for name, v in found.items())
            raise SchemaError(
                f"RelativeActions needs one action and one state of floats, [batch, length, "
                f"components], but the batch has {shown}. Name them with column= and state=."
            )
        (name, actions), (_, states) = found.items()
        try:
            rows = np.full(len(states), range(states.shape[1])[self.row])
            if self.row == 0 and "mask" in batch:  # The window may begin with padding.
                rows = np.argmax(_batch.on_host(batch["mask"]), 1)
            # JAX would take the nearest component in place of one that is not there.
            state_dims = np.arange(states.shape[-1])[self.state_dims].tolist()
            dims = np.arange(actions.shape[-1])[self.dims].tolist()
            origin = take(states, np.arange(len(states)), rows)[..., state_dims]
            changed = actions[..., dims]
            if origin.shape[1:] != changed.shape[-1:]:
                raise IndexError(f"{changed.shape[-1]} components against {origin.shape[1:]}")
        except IndexError as error:
            raise SchemaError(
                f"RelativeActions cannot match {name!r}, {actions.shape}, with {self.state!r}, "
                f"{states.shape}: {error}. Check dims=, state_dims= and row=."
            ) from None
        origin = origin.reshape(len(origin), *[1] * (actions.ndim - 2), -1)
        result = library_of(actions).with_components(actions, dims, changed + sign * origin)
        return {**batch, name: _batch.clear_filler(result, batch, name)}


def _components(name: str, value: Sequence[int] | None) -> list[int] | slice:
    if value is None:
        return slice(None)
    if np.ndim(value) != 1 or not len(value):
        raise UsageError(f"{name} must be a list of numbers, such as range(6), got {value!r}.")
    return [_args.whole_number(f"Each of {name}", number, -(2**31)) for number in value]
