"""Which columns are pictures, and how their rows become RGB frames."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from collector._types import Array
from collector.dataset.index_view import StoredEpisode
from collector.schema.columns import Column, is_action

MAX_PLANES = 16
#: A frame with a longer side is thinned out.
MAX_SIDE = 2048
#: The colour of a pixel that is NaN or infinite.
NOT_FINITE = (255, 0, 255)
_SAMPLED_ROWS = 5
_OUTLIERS = 0.02
#: Bytes that all lie below this are a grid world or a segmentation, which would look black.
_LABELS = 16
_USUAL_RANGES = ((0, 1), (-0.5, 0.5), (-1, 1), (0, 255))
_RAMP = np.array([(20, 24, 82), (40, 96, 160), (38, 166, 154), (168, 214, 96), (255, 244, 176)])
_PALETTE = np.stack(
    [np.interp(np.linspace(0, 4, 256), range(5), channel) for channel in _RAMP.T], axis=1
).astype(np.uint8)


class Levels(NamedTuple):
    """The values that show darkest and brightest, and whether one channel gets false colours."""

    low: float
    high: float
    logarithmic: bool = False
    coloured: bool = False


@dataclass(frozen=True)
class Picture:
    """A column whose rows hold `planes` images of `channels` 1 or 3, which are shown as tiles."""

    column: Column
    planes: int
    height: int
    width: int
    channels: int
    channels_last: bool

    @property
    def grid(self) -> tuple[int, int]:
        """The number of tiles down and across."""
        shown = min(self.planes, MAX_PLANES)
        across = shown if shown <= 3 else math.ceil(math.sqrt(shown))
        return math.ceil(shown / across), across

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of a frame."""
        down, across = self.grid
        height, width = (math.ceil(side / self._stride) for side in (self.height, self.width))
        return down * height, across * width

    @property
    def _stride(self) -> int:
        down, across = self.grid
        return math.ceil(max(down * self.height, across * self.width) / MAX_SIDE)

    def levels(self, episode: StoredEpisode) -> Levels:
        """Choose one brightness scale for an episode, from a few rows spread over it."""
        rows = np.unique(np.linspace(0, episode.rows - 1, _SAMPLED_ROWS).astype(int)).tolist()
        samples = []
        for row in rows:
            samples.append(self._planes(episode.read_column(self.column, row, row + 1)))
            if self.column.dtype == np.uint8 and samples[-1].max() >= _LABELS:
                return Levels(0, 255)
        values = np.concatenate(samples)
        if values.dtype.kind == "f":
            values = values[np.isfinite(values)]
        low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
        dtype = self.column.dtype
        if dtype.kind == "b":
            return Levels(0, 1)
        if dtype == np.uint8:
            return Levels(0, high, coloured=True) if high else Levels(0, 255)
        if self.channels == 3 or "depth" not in self.column.name.lower():
            for usual in _USUAL_RANGES[: None if self.channels == 3 else -1]:
                if usual[0] <= low and high <= usual[1]:
                    return Levels(*usual)
        if self.channels == 1 and low > 0 and high > 20 * low:
            return Levels(low, _end_of_scene(values), logarithmic=True, coloured=True)
        return Levels(*_without_outliers(values, low, high), coloured=True)

    def frames(self, rows: Array, levels: Levels) -> Array:
        """Return rows of the column as uint8 of shape `(len(rows), *size, 3)`."""
        planes = self._planes(rows)
        shades = planes if rows.dtype == np.uint8 and levels.high == 255 else _shade(planes, levels)
        if self.channels == 3:
            rgb = shades
        else:
            rgb = _PALETTE[shades[..., 0]] if levels.coloured else shades.repeat(3, -1)
        if rows.dtype.kind == "f":
            rgb[~np.isfinite(planes).all(-1)] = NOT_FINITE
        down, across = self.grid
        if spare := down * across - rgb.shape[1]:
            rgb = np.pad(rgb, [(0, 0), (0, spare), (0, 0), (0, 0), (0, 0)])
        tiles = rgb.reshape(len(rows), down, across, *rgb.shape[2:])
        return tiles.swapaxes(2, 3).reshape(len(rows), *self.size, 3)

    def _planes(self, rows: Array) -> Array:
        """Rearrange rows as (row, plane, height, width, channel)."""
        if self.channels_last:
            rows = np.moveaxis(rows, -1, -3)
        planes = rows.reshape(len(rows), self.planes, self.channels, self.height, self.width)
        return np.moveaxis(planes, 2, -1)[:, :MAX_PLANES, :: self._stride, :: self._stride]


def _without_outliers(values: Array, low: float, high: float) -> tuple[float, float]:
    """A few saturated pixels would leave all others one shade."""
    if not values.size:
        return low, high
    inner = np.quantile(values, [_OUTLIERS, 1 - _OUTLIERS], method="nearest").astype(float)
    is_narrow = 0 < inner[1] / 2 - inner[0] / 2 < (high / 2 - low / 2) / 4
    return (inner[0].item(), inner[1].item()) if is_narrow else (low, high)


def _end_of_scene(depths: Array) -> float:
    """The greatest depth short of the far plane, which would leave the scene few shades."""
    distinct = np.unique(depths).astype(np.float64)
    gaps = np.diff(np.log(distinct))
    widest = int(gaps.argmax())
    apart = widest > 0 and gaps[widest] > gaps.sum() / 3
    return float(min(1.1 * distinct[widest], distinct[-1]) if apart else distinct[-1])


def _shade(values: Array, levels: Levels) -> Array:
    low, high = levels[:2]
    with np.errstate(all="ignore"):
        values = np.clip(values.astype(np.float64), low, high)
        if levels.logarithmic:
            values, low, high = np.log(values), math.log(low), math.log(high)
        share = (values / 2 - low / 2) / (high / 2 - low / 2 or 1)  # Halves cannot overflow.
        return np.rint(np.nan_to_num(share) * 255).astype(np.uint8)


def picture_of(column: Column, *, asked_for: bool = False) -> Picture | None:
    """Return how a column shows as frames, or None if it is better plotted.

    Of the last three axes, the channels are on the shorter end; any before them are a stack. A
    multiple of three channels is colour, and other counts are grey planes. A column that is
    `asked_for` by name need not look like an image.
    """
    shape = column.shape
    if column.text or len(shape) < 2 or 0 in shape:
        return None
    last = len(shape) > 2 and (shape[-1] in (1, 3) or shape[-1] < shape[-3])
    height, width = shape[-3:-1] if last else shape[-2:]
    depth = shape[-1] if last else (1, *shape)[-3]
    least = 16 if column.dtype.kind == "f" else 5
    if not asked_for and (min(height, width) < least or is_action(column.name)):
        return None
    channels = 1 if depth % 3 else 3
    planes = math.prod(shape) // (height * width * channels)
    return Picture(column, planes, height, width, channels, last)
