"""The few array operations in which NumPy, PyTorch and JAX differ, so that code is written once.

Values stay where they are. Flags, masks and indices are small, and are always NumPy arrays here.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from collector._args import to_numpy
from collector._types import Array, Flags, Integers
from collector.errors import SchemaError

_PIECE = 1 << 17  # Values per pass: the temporaries stay in the CPU's cache.


class Library:
    """NumPy's operations. `xp` is the module, for the functions that all three spell alike."""

    xp: Any = np
    #: Integers that hold 16 bits without a sign, and that the library can shift.
    fraction_dtype: type = np.uint16

    def dtype(self, values: Any) -> np.dtype:
        """Narrow floats that NumPy lacks count as float16."""
        return cast(np.dtype, values.dtype)

    def like(self, array: Array, values: Any) -> Any:
        """A NumPy array as one that lies where `values` do."""
        return array

    def astype(self, values: Any, dtype: Any) -> Any:
        """It may return `values` themselves."""
        return values.astype(dtype, copy=False)

    def contiguous(self, values: Any) -> Any:
        return np.ascontiguousarray(values)

    def take(self, values: Any, *indices: Integers) -> Any:
        """Index the leading axes."""
        return values[indices]

    def clear(self, values: Any, rows: Flags) -> Any:
        """Return `values` with zeros, or empty text, in these rows. It may change them in place."""
        if rows.any():
            values[rows] = "" if values.dtype == object else np.zeros((), values.dtype)
        return values

    def are_zero(self, values: Any, rows: Flags) -> Flags:
        """Which of these rows hold only zeros."""
        zero, flagged = np.zeros_like(rows), values[rows]
        zero[rows] = ~flagged.any(tuple(range(1, flagged.ndim)))
        return zero

    def with_components(self, values: Any, components: Any, new: Any) -> Any:
        """A copy with other values at some positions of the last axis."""
        result = values.copy()
        result[..., components] = new
        return result

    def crop(self, images: Any, axis: int, corners: Integers, size: Sequence[int]) -> Any:
        """Cut `size` pixels from each item's corner on. The nearest pixel stands for one outside.

        `axis` is that of the height.
        """
        result = np.empty((*images.shape[:axis], *size, *images.shape[axis + 2 :]), images.dtype)
        sources, targets = (np.moveaxis(a, (axis, axis + 1), (1, 2)) for a in (images, result))
        corners = np.clip(corners, np.subtract(1, size), np.subtract(sources.shape[1:3], 1))
        for source, target, (y, x) in zip(sources, targets, corners.tolist(), strict=True):
            inside = source[max(y, 0) : y + size[0], max(x, 0) : x + size[1]]
            top, left = max(-y, 0), max(-x, 0)
            bottom, right = top + inside.shape[0], left + inside.shape[1]
            target[top:bottom, left:right] = inside
            target[top:bottom, :left], target[top:bottom, right:] = inside[:, :1], inside[:, -1:]
            target[:top], target[bottom:] = target[top], target[bottom - 1]
        return result

    def random_fractions(self, rng: np.random.Generator, like: Any) -> Any:
        """16 random bits for each value of an array from `scaled`, as `fraction_dtype`."""
        return rng.integers(0, 2**64, (like.size + 3) // 4, np.uint64).view(np.uint16)[: like.size]

    def scaled(
        self, function: Callable[[Any], Any], values: Any, scale: float, shift: float
    ) -> Any:
        """`function(values) * scale + shift` as float32, for a function of single values."""
        source, result = values.reshape(-1), np.empty(values.size, np.float32)
        for start in range(0, source.size, _PIECE):
            out = result[start : start + _PIECE]
            out[:] = function(source[start : start + _PIECE])
            out *= scale
            out += shift
        return result.reshape(values.shape)


class _OnDevice(Library):
    """Operations of a fixed shape, which neither wait for the device nor loop over a batch."""

    fraction_dtype = np.int32

    def take(self, values: Any, *indices: Integers) -> Any:
        return values[tuple(self.like(np.asarray(index), values) for index in indices)]

    def clear(self, values: Any, rows: Flags) -> Any:
        if not rows.any():
            return values
        rows = rows.reshape(rows.shape + (1,) * (values.ndim - rows.ndim))
        return self.xp.where(self.like(rows, values), self.xp.zeros_like(values), values)

    def are_zero(self, values: Any, rows: Flags) -> Flags:
        if not rows.any():
            return rows
        return np.asarray(rows & ~to_numpy((values != 0).reshape(*rows.shape, -1).any(-1)))

    def crop(self, images: Any, axis: int, corners: Integers, size: Sequence[int]) -> Any:
        moved = self.xp.moveaxis(images, (axis, axis + 1), (1, 2))
        y, x = (
            (corners[:, side, None] + np.arange(size[side])).clip(0, moved.shape[1 + side] - 1)
            for side in (0, 1)
        )
        cut = self.take(moved, np.arange(len(y))[:, None, None], y[:, :, None], x[:, None, :])
        return self.contiguous(self.xp.moveaxis(cut, (1, 2), (axis, axis + 1)))

    def scaled(
        self, function: Callable[[Any], Any], values: Any, scale: float, shift: float
    ) -> Any:
        return self.astype(function(values), np.float32) * scale + shift


class Torch(_OnDevice):
    def __init__(self) -> None:
        self.xp = sys.modules["torch"]

    def dtype(self, values: Any) -> np.dtype:
        name = str(values.dtype).removeprefix("torch.")
        return np.dtype("float16" if name.startswith(("bfloat", "float8")) else name)

    def tensor(self, array: Array) -> Any:
        """A tensor on the array's own memory, where PyTorch can share that."""
        shareable = array.flags.writeable and min(array.strides, default=0) >= 0
        return self.xp.from_numpy(array if shareable else array.copy())

    def like(self, array: Array, values: Any) -> Any:
        return self.tensor(array).to(values.device, non_blocking=True)

    def astype(self, values: Any, dtype: Any) -> Any:
        return values.to(getattr(self.xp, np.dtype(dtype).name))

    def contiguous(self, values: Any) -> Any:
        return values.contiguous()

    def signed(self, values: Any) -> Any:
        """The same bits. PyTorch lacks most operations on unsigned integers past 8 bits."""
        dtype = self.dtype(values)
        is_limited = dtype.kind == "u" and dtype.itemsize > 1
        return values.view(getattr(self.xp, dtype.name[1:])) if is_limited else values

    def take(self, values: Any, *indices: Integers) -> Any:
        return _viewed(super().take(self.signed(values), *indices), values.dtype)

    def clear(self, values: Any, rows: Flags) -> Any:
        return _viewed(super().clear(self.signed(values), rows), values.dtype)

    def are_zero(self, values: Any, rows: Flags) -> Flags:
        return super().are_zero(self.signed(values), rows)

    def with_components(self, values: Any, components: Any, new: Any) -> Any:
        result = values.clone()
        result[..., components] = new.to(values.dtype)
        return result

    def random_fractions(self, rng: np.random.Generator, like: Any) -> Any:
        generator = self.xp.Generator(like.device).manual_seed(int(rng.integers(2**63)))
        return self.xp.empty_like(like, dtype=self.xp.int32).random_(2**16, generator=generator)


def _viewed(tensor: Any, dtype: Any) -> Any:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


class Jax(_OnDevice):
    """Unless `jax_enable_x64` is set, JAX has 32 bits where NumPy has 64."""

    def __init__(self) -> None:
        self.jax = sys.modules["jax"]
        self.xp = self.jax.numpy

    def dtype(self, values: Any) -> np.dtype:
        is_narrow = values.dtype.name.startswith(("bfloat", "float8"))
        return np.dtype("float16" if is_narrow else values.dtype)

    def narrowed(self, name: str, array: Array) -> Array:
        """In JAX's dtype. Floats are rounded, and an integer that would change is an error."""
        with np.errstate(over="ignore"):
            narrow = array.astype(self.jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
        if narrow is not array and array.dtype.kind in "iuf":
            lost = (
                np.isinf(narrow) > np.isinf(array) if array.dtype.kind == "f" else narrow != array
            )
            if lost.any():
                raise SchemaError(
                    f"{name!r} holds {array[lost][0]}, which does not fit JAX's {narrow.dtype}. "
                    f"Set jax_enable_x64, or leave it out with columns=."
                )
        return narrow

    def like(self, array: Array, values: Any) -> Any:
        return self.xp.asarray(array)  # JAX moves it to the other operand's devices.

    def astype(self, values: Any, dtype: Any) -> Any:
        return values.astype(self.jax.dtypes.canonicalize_dtype(dtype))

    def contiguous(self, values: Any) -> Any:
        return values

    def take(self, values: Any, *indices: Integers) -> Any:
        """Indexing would undo a sharding of the batch's axis."""
        taken = super().take(values, *indices)
        return self.jax.device_put(taken, values.sharding) if len(taken) == len(values) else taken

    def with_components(self, values: Any, components: Any, new: Any) -> Any:
        return values.at[..., components].set(new.astype(values.dtype))

    def random_fractions(self, rng: np.random.Generator, like: Any) -> Any:
        key = self.jax.random.key(int(rng.integers(2**31)))
        return self.jax.random.bits(key, like.shape, np.uint16).astype(np.int32)


NUMPY = Library()


def library_of(values: object) -> Library:
    """NumPy's for anything but a tensor of PyTorch or an array of JAX."""
    if type(values) is not np.ndarray:
        if isinstance(values, getattr(sys.modules.get("torch"), "Tensor", ())):
            return Torch()
        if isinstance(values, getattr(sys.modules.get("jax"), "Array", ())):
            return Jax()
    return NUMPY


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or library_of(value) is not NUMPY


def as_array(value: Any) -> Any:
    """An array of any of the three as it is, and anything else as one of NumPy."""
    return value if library_of(value) is not NUMPY else np.asarray(value)


def dtype_of(values: Any) -> np.dtype:
    return library_of(values).dtype(values)


def like(array: Array, values: Any) -> Any:
    return library_of(values).like(array, values)


def take(values: Any, *indices: Integers) -> Any:
    return library_of(values).take(values, *indices)


def clear(values: Any, rows: Flags) -> Any:
    return library_of(values).clear(values, rows)
