"""Transforms of image columns."""

from typing import Any

import numpy as np

from collector import _args
from collector.devices.libraries import dtype_of, library_of
from collector.errors import SchemaError, UsageError
from collector.transforms import _batch
from collector.transforms._batch import Batch, Columns


class PreprocessImages:
    """PlaNet's preprocessing: uint8 to float32 in [-0.5, 0.5), reduced to `bits` bits.

    Each value lands at a uniformly random point of its bin (in steps of 2**-16), drawn afresh for
    every value. With `noise=False`, for acting and evaluation, it lands at the bin's centre.
    Arrays may have any shape. Padding and filler stay zero.
    """

    def __init__(self, columns: Columns = "image", *, bits: int = 5, noise: bool = True) -> None:
        self.columns = _batch.as_names(columns, "columns")
        self.bits = _args.whole_number("bits", bits)
        self.noise = noise
        if self.bits > 8:
            raise UsageError(f"bits must be between 1 and 8, got {bits}.")

    def __call__(self, batch: Batch, rng: np.random.Generator | None = None) -> dict[str, Any]:
        """Transform a batch. The loader passes `rng`; without one the noise is unseeded."""
        noise = np.random.default_rng(rng) if self.noise else None
        result = dict(batch)
        for name, pixels in _batch.select_with_goals(self, batch, self.columns).items():
            if dtype_of(pixels) != np.uint8:
                raise SchemaError(
                    f"PreprocessImages needs uint8 pixels, but {name!r} is {pixels.dtype}. "
                    "Apply it once, and before other transforms that make floats."
                )
            result[name] = _batch.clear_filler(self._dequantize(pixels, noise), batch, name)
        return result

    def inverse(self, batch: Batch) -> dict[str, Any]:
        """Turn preprocessed or predicted images back into uint8, clipping those out of range.

        Gives exactly the original pixels with their low bits cleared, whatever the noise was.
        Columns that the batch lacks are skipped.
        """
        result = dict(batch)
        for name, values in _batch.select_present(self, batch, self.columns).items():
            library, is_float = library_of(values), dtype_of(values).kind == "f"
            if not is_float or library.xp.isnan(values).any():
                found = "holds NaN" if is_float else f"is {values.dtype}"
                raise SchemaError(
                    f"PreprocessImages.inverse needs floats around [-0.5, 0.5), but {name!r} "
                    f"{found}. Pass it preprocessed or predicted images."
                )
            levels = 2**self.bits
            bins = library.xp.floor(values.clip(-0.5, 0.5) * levels) + levels // 2
            pixels = library.astype(bins.clip(0, levels - 1), np.uint8) << (8 - self.bits)
            result[name] = _batch.clear_padding(pixels, batch, name)
        return result

    def _dequantize(self, pixels: Any, rng: np.random.Generator | None) -> Any:
        # Each value is built as a 16-bit fraction: the pixel's top bits, then random ones. That
        # is exact in float32, so no rounding carries a value into the next bin, and one draw of
        # 64 bits serves four values.
        library, low = library_of(pixels), 0xFFFF >> self.bits

        def fractions(some: Any) -> Any:
            fraction = library.astype(some, library.fraction_dtype)
            fraction <<= 8
            fraction &= 0xFFFF - low
            if rng is None:
                fraction |= low // 2 + 1
            else:
                noise = library.random_fractions(rng, some)
                noise &= low
                fraction |= noise
            return fraction

        return library.scaled(fractions, pixels, 2.0**-16, -0.5)


class ChannelsFirst:
    """Turn [batch, length, ..., height, width, channels] into [..., channels, height, width].

    Grey images stored as [batch, length, height, width] gain a channel axis of size 1. The result
    is contiguous. With `copy=False` it is a view, which costs nothing and has the memory layout
    that PyTorch calls `channels_last`.
    """

    def __init__(self, columns: Columns = "image", *, copy: bool = True) -> None:
        self.columns = _batch.as_names(columns, "columns")
        self.copy = copy

    def __call__(self, batch: Batch) -> dict[str, Any]:
        _batch.require_windows(self, batch)
        result = dict(batch)
        for name, images in _batch.select_with_goals(self, batch, self.columns).items():
            axes = images.ndim - _batch.leading_axes(batch, name)
            if axes < 2:
                raise SchemaError(
                    f"ChannelsFirst needs [batch, length, height, width, channels], but {name!r} "
                    f"has shape {images.shape}. Index a single image with [None, None]."
                )
            library = library_of(images)
            moved = images[..., None, :, :] if axes == 2 else library.xp.moveaxis(images, -1, -3)
            result[name] = library.contiguous(moved) if self.copy else moved
        return result
