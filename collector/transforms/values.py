"""Transforms that recode the values of a column, row by row."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from collector import _args
from collector._batch_facts import batch_facts
from collector._types import Array
from collector.devices.libraries import NUMPY, as_array, dtype_of, library_of, like
from collector.errors import SchemaError, UsageError
from collector.schema.columns import is_under
from collector.transforms import _batch
from collector.transforms._batch import Batch, Columns

#: Quantiles coincide if they are nearer than this, both as such and as a share of the range.
_AT_REST = 1e-5
_KNEE = 20


class OneHotActions:
    """Turn discrete actions into float32 one-hot vectors. Rows without an action are all zeros.

    Those are each episode's row 0 (after `ShiftActions`, the rows where `has_action` is false) and
    padding. `space` is the number of actions or the action space. `Discrete` may have any `start`;
    the vectors of a `MultiDiscrete` are joined end to end; in a `Dict` or `Tuple` the discrete
    parts are encoded and the others left alone.
    """

    def __init__(self, space: int | spaces.Space[Any], *, column: str = "action") -> None:
        if not isinstance(space, spaces.Space):
            space = spaces.Discrete(
                _args.whole_number("space, if it is no Gymnasium space,", space)
            )
        self._ranges = _discrete_ranges(space, column)
        if not self._ranges:
            raise UsageError(
                f"OneHotActions needs a Discrete or MultiDiscrete space, got {space}. "
                "Continuous actions need no encoding."
            )

    def __call__(self, batch: Batch) -> dict[str, Any]:
        result = dict(batch)
        for name in _batch.select(self, batch, self._ranges):
            acted = self._acted(batch, name)
            given = _batch.select_rows(self, batch, [name], acted.shape[:2])[name]
            actions = _args.to_numpy(given)  # Their range is checked, which takes the host.
            rows = np.flatnonzero(acted)[:, None]
            if name not in self._ranges:
                raise SchemaError(
                    f"OneHotActions was given one space, but the batch has the nested column "
                    f"{name!r}. Pass the whole Dict or Tuple space, or column={name!r}."
                )
            start, count = self._ranges[name]
            if actions.dtype.kind not in "iu" or actions.shape[acted.ndim :] != count.shape:
                raise SchemaError(
                    f"OneHotActions needs integer rows of shape {count.shape}, but {name!r} has "
                    f"{actions.dtype} rows of shape {actions.shape[2:]}. Pass the space that the "
                    "data was recorded with, and apply the transform once."
                )
            index = actions[acted].astype(np.int64) - start
            outside = (index < 0) | (index >= count)
            if outside.any():
                raise SchemaError(
                    f"OneHotActions: {name!r} holds {actions[acted][outside][0]}, outside {start} "
                    f"to {start + count - 1}. Pass the space that the data was recorded with."
                )
            offsets = np.cumsum(count) - count.ravel()
            vectors = np.zeros((acted.size, count.sum()), np.float32)
            vectors[rows, index.reshape(-1, count.size) + offsets] = 1
            result[name] = like(vectors.reshape(*acted.shape, count.sum()), given)
        return result

    def _acted(self, batch: Batch, name: str) -> Array:
        if _batch.has_own_rows(batch, name):
            return _batch.on_host(batch[f"mask/{name}"])
        if "has_action" in batch:
            acted = _batch.flag(self, batch, "has_action")
        else:
            acted = ~_batch.flag(self, batch, "is_first")
        acted = acted & _batch.optional_flag(batch, "mask", acted.shape)
        filler = _batch.filler_rows(batch, name)
        return np.asarray(acted if filler is None else acted & ~filler)


def _discrete_ranges(space: spaces.Space[Any], name: str) -> dict[str, tuple[Array, Array]]:
    """Return the first value and the number of values of each discrete column in `space`."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return {name: (np.asarray(space.start, np.int64), np.asarray(count, np.int64))}
    parts: dict[Any, spaces.Space[Any]] = {}
    if isinstance(space, spaces.Dict):
        parts = dict(space.spaces)
    elif isinstance(space, spaces.Tuple):
        parts = dict(enumerate(space.spaces))
    ranges = {}
    for key, part in parts.items():
        ranges.update(_discrete_ranges(part, f"{name}/{key}"))
    return ranges


class Normalize:
    """Shift and scale columns to float32 by the result of `Dataset.statistics()`.

    `mode="standard"` gives mean 0 and standard deviation 1; `"range"` maps the minimum and maximum
    to -1 and 1, and `"quantile"` the lowest and highest of the statistics' quantiles. A constant
    feature is only shifted. `clip` bounds the result's absolute value. Padding and filler, such as
    the action of an episode's row 0, stay zero.

    With "quantile", a feature whose quantiles coincide is scaled by its range. Values that would
    lie beyond 20 grow only with their logarithm, so that rare ones stay of an ordinary size.

    Without `columns`, it takes each column of `statistics` that the batch has, except the flags
    and integer actions.
    """

    def __init__(
        self,
        statistics: Mapping[str, Any],
        columns: Columns | None = None,
        *,
        mode: Literal["standard", "range", "quantile"] = "standard",
        clip: float | None = None,
    ) -> None:
        if mode not in ("standard", "range", "quantile"):
            raise UsageError(f"mode must be 'standard', 'range' or 'quantile', got {mode!r}.")
        if clip is not None and not clip > 0:
            raise UsageError(f"clip must be positive or None, got {clip!r}.")
        if not isinstance(statistics, Mapping) or not statistics:
            raise UsageError(
                f"Normalize needs the result of Dataset.statistics(), got {statistics!r}."
            )
        self.clip = clip
        self._explicit = columns is not None
        names = [name for name in statistics if name not in _batch.FLAGS]
        if columns is not None:
            names = []
            for wanted in _batch.as_names(columns, "columns"):
                found = [name for name in statistics if is_under(name, wanted)]
                if not found:
                    raise UsageError(
                        f"There are no statistics for {wanted!r}, only for {list(statistics)}. "
                        "Include it in Dataset.statistics(columns=)."
                    )
                names += found
        self._affine = {name: _centre_and_scale(name, statistics[name], mode) for name in names}
        self._absolute = {n for n in names if getattr(statistics[n], "relative", None) is False}
        #: For a column whose own extremes lie past `_KNEE`, how far they do.
        self._far: dict[str, Array] = {}
        for name, (centre, scale) in self._affine.items() if mode == "quantile" else ():
            reach = np.maximum(statistics[name].max - centre, centre - statistics[name].min) / scale
            if (reach > _KNEE).any():
                self._far[name] = reach

    def __call__(self, batch: Batch) -> dict[str, Any]:
        select = _batch.select_with_goals if self._explicit else _batch.select_present
        return self._apply(batch, select(self, batch, self._affine), inverse=False)

    def inverse(self, batch: Batch) -> dict[str, Any]:
        """Return to the original units, as floats. Columns that the batch lacks are skipped."""
        return self._apply(batch, _batch.select_present(self, batch, self._affine), inverse=True)

    def _apply(self, batch: Batch, found: dict[str, Any], inverse: bool) -> dict[str, Any]:
        result = dict(batch)
        goals = _batch.goal_names(batch)
        for key, values in found.items():
            name = next((key.removeprefix(f"{g}/") for g in goals if is_under(key, g)), key)
            discrete = (
                "action" in (_batch.role_of(key), _batch.role_of(name))
                and dtype_of(values).kind != "f"
            )
            if name not in self._affine or (discrete and not self._explicit):
                continue
            if name in self._absolute and any(is_under(name, n) for n in batch_facts().relative):
                raise UsageError(
                    f"Normalize comes after RelativeActions, but has the statistics of the stored "
                    f"{name!r}. Measure the relative ones with Dataset.statistics(offsets=..., "
                    f"transform=RelativeActions(...)), or put Normalize first."
                )
            centre, scale = self._affine[name]
            sizes = zip(centre.shape[::-1], values.shape[::-1], strict=False)
            if values.ndim < centre.ndim or any(ours not in (1, theirs) for ours, theirs in sizes):
                raise SchemaError(
                    f"Normalize: {name!r} has shape {values.shape}, but its statistics have shape "
                    f"{centre.shape}. Put Normalize before transforms that move axes."
                )
            # Wide types are centred in float64: a large offset would swallow their variation.
            library, dtype = library_of(values), np.result_type(dtype_of(values), np.float32)
            centre, scale = (like(each.astype(dtype), values) for each in (centre, scale))
            if library is not NUMPY:  # NumPy widens them as it subtracts, without a copy.
                values = library.astype(values, dtype)
            if inverse:
                values = _expanded(values, self._far[name], dtype) if name in self._far else values
                out = values * scale + centre
            else:
                out = as_array(values - centre)
                out /= scale
                if name in self._far:
                    out = _compressed(out, self._far[name])
                if self.clip is not None:
                    out = as_array(out.clip(-self.clip, self.clip))
                out = library.astype(out, np.float32)
            result[key] = _batch.clear_filler(out, batch, key)
        return result


def _compressed(scaled: Any, reach: Array) -> Any:
    xp, beyond = library_of(scaled).xp, (abs(scaled) - _KNEE).clip(0, None)
    far = (beyond > 0) & like(np.asarray(reach > _KNEE), scaled)
    return xp.where(far, xp.copysign(_KNEE + xp.log1p(beyond), scaled), scaled)


def _expanded(scaled: Any, reach: Array, dtype: np.dtype) -> Any:
    """Undoes `_compressed`, but gives nothing past the data's extremes, whatever is predicted."""
    library, most = library_of(scaled), np.asarray(np.log1p(np.maximum(reach - _KNEE, 0)))
    xp = library.xp
    beyond = xp.minimum((abs(scaled) - _KNEE).clip(0, None), like(most, scaled))
    expanded = xp.where(beyond > 0, xp.copysign(_KNEE + xp.expm1(beyond), scaled), scaled)
    return library.astype(expanded, dtype)


def _centre_and_scale(name: str, statistics: Any, mode: str) -> tuple[Array, Array]:
    if mode == "standard":
        centre, scale = np.asarray(statistics.mean), np.asarray(statistics.std)
    else:
        ends = {0.0: statistics.min, 1.0: statistics.max}
        if mode == "quantile" and len(ends := getattr(statistics, "quantiles", {})) < 2:
            raise UsageError(
                f"mode='quantile' needs two quantiles of {name!r}, but it has {list(ends)}. Pass "
                "Dataset.statistics(quantiles=[0.01, 0.99])."
            )
        low, high = np.asarray(ends[min(ends)]) / 2, np.asarray(ends[max(ends)]) / 2
        least, most = np.asarray(statistics.min) / 2, np.asarray(statistics.max) / 2
        at_rest = high - low <= _AT_REST * np.minimum(most - least, 1)
        low, high = np.where(at_rest, least, low), np.where(at_rest, most, high)
        centre, scale = np.asarray(high + low), np.asarray(high - low)
    if not (np.isfinite(centre).all() and np.isfinite(scale).all()):
        raise UsageError(
            f"The statistics of {name!r} are not finite: it is empty, or holds NaN or infinity. "
            "Leave it out with columns=."
        )
    # The deviation of a constant feature is zero only up to the rounding of its mean.
    constant = (np.asarray(statistics.min) == statistics.max) | (scale == 0)
    return centre, np.where(constant, 1.0, scale)
