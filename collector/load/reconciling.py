"""Giving the parts of a batch the same keys and shapes, where its datasets differ in them.

Nothing is made up without a flag: `present/<column>` and `mask/<column>` say what is real.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from collector import _batch_facts
from collector._types import Array
from collector.devices.libraries import dtype_of, library_of, like
from collector.errors import SchemaError
from collector.schema.columns import HAS_OBSERVATION

_PRESENT, _MASK = "present/", "mask/"


class Reconciler:
    """Learns from one window of each dataset what all parts of a batch must look like."""

    def __init__(
        self,
        samples: Sequence[Mapping[str, Any]],
        places: Sequence[str],
        optional: Collection[str],
        fills_missing: bool,
    ) -> None:
        #: For each key, the shape of one window and the dtype.
        self._types: dict[str, tuple[tuple[int, ...], np.dtype]] = {}
        keys = list(dict.fromkeys(key for sample in samples for key in sample))
        for key in keys:
            having = [(p, s[key]) for p, s in zip(places, samples, strict=True) if key in s]
            masks = [s[_MASK + key] for s in samples if _MASK + key in s]
            free = masks[0].ndim - 1 if masks else having[0][1].ndim * _is_flag(key)
            self._types[key] = _common_type(key, having, free, key in optional)
            if len(having) == len(samples) or _is_flag(key):
                continue
            if not fills_missing and key not in optional:
                lacking = next(p for p, s in zip(places, samples, strict=True) if key not in s)
                raise SchemaError(
                    f"{lacking} has no column {key!r}, which {having[0][0]} holds. Pass "
                    f'missing="zeros", give Dataset rename= if it has another name there, or read '
                    f"only the columns that agree (columns=)."
                )
            if fills_missing and _PRESENT + key not in keys:
                self._types[_PRESENT + key] = (), np.dtype(bool)

    def reconciled(self, part: Mapping[str, Any]) -> dict[str, Any]:
        count, result = len(next(iter(part.values()))), {}
        for key, (shape, dtype) in self._types.items():
            column = _column_of(key)
            is_filler = _batch_facts.is_filler(key)
            if (values := part.get(key)) is None:
                is_true = key == HAS_OBSERVATION or (column in part) != is_filler and column != key
                own = part[column].shape[1 : 1 + len(shape)] if column in part else shape
                own = shape if key.startswith(_PRESENT) else own
                values = (np.ones if is_true else np.zeros)((count, *own), dtype)
            result[key] = _padded(values, shape, is_filler)
        return result


def _is_flag(key: str) -> bool:
    return (
        key.startswith((_PRESENT, _MASK)) or key == HAS_OBSERVATION or _batch_facts.is_hidden(key)
    )


def _column_of(key: str) -> str:
    """The column that a flag is about, or else the key itself."""
    if _batch_facts.is_filler(key):
        return _batch_facts.key_of(key)
    return key.removeprefix(_PRESENT) if key.startswith(_PRESENT) else key.removeprefix(_MASK)


def _common_type(
    key: str, having: Sequence[tuple[str, Any]], free: int, is_optional: bool
) -> tuple[tuple[int, ...], np.dtype]:
    """The first `free` axes of a window may differ, since a mask covers them."""
    place, first = having[0]
    is_loose = is_optional or key.startswith("metadata/") or dtype_of(first).kind in "UO"
    for other_place, other in having[1:]:
        is_same = dtype_of(first) == dtype_of(other)
        is_shaped = first.ndim == other.ndim and first.shape[1 + free :] == other.shape[1 + free :]
        if not (is_shaped and (is_same or is_loose)) and not key.startswith("metadata/"):
            advice = "dtypes=" if is_shaped else "resize= or widen="
            raise SchemaError(
                f"{other_place} gives {key!r} as {dtype_of(other)} {tuple(other.shape[1:])}, but "
                f"{place} as {dtype_of(first)} {tuple(first.shape[1:])}. Make them agree with "
                f"Dataset's {advice}, or with each Share's offsets, frame_skip and transform."
            )
    shapes = [values.shape[1:] for _, values in having if values.ndim == first.ndim]
    return tuple(map(max, zip(*shapes, strict=True))), dtype_of(first)


def _padded(values: Any, shape: tuple[int, ...], with_ones: bool) -> Any:
    if values.shape[1:] == shape or values.ndim != 1 + len(shape):
        return values
    for axis, size in enumerate(shape, 1):
        if lacking := size - values.shape[axis]:
            more = (*values.shape[:axis], lacking, *values.shape[axis + 1 :])
            filling: Array = (np.ones if with_ones else np.zeros)(more, dtype_of(values))
            values = library_of(values).xp.concatenate([values, like(filling, values)], axis)
    return values
