"""The argument `resize=`, and scaling frames: colours are averaged, measurements are picked."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from collector import _args
from collector._types import Array
from collector.errors import SchemaError, UsageError
from collector.formats.frames.codec import MAX_SIDE
from collector.schema.columns import Column

Sizes: TypeAlias = Mapping[str, int | Sequence[int]] | None
_MAX_CHANNELS = 16


def chosen_sizes(resize: Sizes) -> dict[str, tuple[int, int]]:
    if not isinstance(resize, Mapping | None):
        raise UsageError(
            f"resize must name each column, as in resize={{'image': (224, 224)}}, got {resize!r}."
        )
    sizes = {name: _args.height_width(f"resize[{name!r}]", s) for name, s in (resize or {}).items()}
    for name, size in sizes.items():
        _args.whole_number(f"A side of resize[{name!r}]", max(size), 1, MAX_SIDE)
    return sizes


def resized_column(column: Column, size: tuple[int, int]) -> Column:
    shape = column.shape
    if column.text or len(shape) not in (2, 3) or 0 in shape or sum(shape[2:]) > _MAX_CHANNELS:
        raise SchemaError(
            f"resize names {column.name!r}, which is {column}, but it takes numbers of shape "
            f"(H, W) or (H, W, C) with up to {_MAX_CHANNELS} channels."
        )
    return replace(column, shape=(*size, *shape[2:]))


def resize_rows(size: tuple[int, int], rows: Array, nearest: bool = False) -> Array:
    out = np.empty((len(rows), *size, *rows.shape[3:]), rows.dtype)
    for frame, target in zip(rows, out, strict=True):
        target[...] = resize_frame(frame, size, nearest)
    return out


def resize_frame(frame: Array, size: Sequence[int], nearest: bool = False) -> Array:
    """Bilinear, over all the pixels that a new one covers. Integers and bools are rounded.

    With `nearest`, a new pixel is a copy of the one under its centre, so no value is made up.
    """
    if nearest:
        for axis in (0, 1):
            centres = (2 * np.arange(size[axis]) + 1) * frame.shape[axis] // (2 * size[axis])
            frame = frame.take(centres, axis)
        return frame

    from PIL import Image

    def scaled(pixels: Array) -> Array:
        return np.asarray(
            Image.fromarray(pixels).resize((size[1], size[0]), Image.Resampling.BILINEAR)
        )

    if frame.dtype == np.uint8 and frame.shape[2:] in ((), (3,)):
        return scaled(frame)
    planes = frame.reshape(*frame.shape[:2], -1).astype(np.float32)
    channels = [scaled(planes[..., channel]) for channel in range(planes.shape[2])]
    values = np.stack(channels, -1).reshape(*size, *frame.shape[2:])
    return (values if frame.dtype.kind == "f" else np.rint(values)).astype(frame.dtype)
