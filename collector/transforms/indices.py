"""The loader's `episode_id` and `step` as numbers, which can pass through a compiled model."""

import re
from typing import Any

import numpy as np

from collector import _args
from collector._types import Arrays
from collector.devices.libraries import like
from collector.errors import SchemaError
from collector.transforms import _batch
from collector.transforms._batch import Batch

_PACKED = np.dtype([("episode", "V16"), ("step", ">i4")])
_DIGITS = 32
_HEXADECIMAL = re.compile(f"[0-9a-f]{{{_DIGITS}}}")


class PackIndices:
    """Replace `episode_id` and `step` by 20 bytes a row, as DreamerV3's `stepid` has.

    The loader needs `indices=True`. `inverse` gives both back, for `write_back`. Ids must be 32
    hexadecimal digits, as all are that writers and recorders choose.
    """

    def __init__(self, column: str = "stepid") -> None:
        self.column = column

    def __call__(self, batch: Batch) -> dict[str, Any]:
        ids, steps = _batch.select(self, batch, ["episode_id", "step"]).values()
        flat, given, steps = ids.ravel(), steps, _args.to_numpy(steps)
        heads = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
        keys = [key or "0" * _DIGITS for key in flat[heads].tolist()]  # Padding has no id.
        for key in keys:
            if not _HEXADECIMAL.fullmatch(key):
                raise SchemaError(
                    f"PackIndices needs ids of {_DIGITS} hexadecimal digits, got {key!r}. Keep "
                    f"'episode_id' and 'step' outside the model instead."
                )
        if steps.max() > np.iinfo(np.int32).max:
            raise SchemaError(f"PackIndices holds steps below 2**31, got {steps.max()}.")
        packed = np.empty(flat.size, _PACKED)
        lengths = np.diff(heads, append=flat.size)
        packed["episode"] = np.frombuffer(bytes.fromhex("".join(keys)), "V16").repeat(lengths)
        packed["step"] = steps.ravel()
        kept = {name: v for name, v in batch.items() if name not in ("episode_id", "step")}
        return kept | {self.column: like(packed.view(np.uint8).reshape(*ids.shape, -1), given)}

    def inverse(self, batch: Batch) -> dict[str, Any]:
        """The column may have been sliced, and may be a PyTorch or JAX array."""
        _batch.select(self, dict.fromkeys(batch), [self.column])
        rows = _args.as_numpy(self.column, batch[self.column])
        if rows.dtype != np.uint8 or rows.shape[-1:] != (_PACKED.itemsize,):
            raise SchemaError(
                f"{self.column!r} is {rows.dtype} {rows.shape}, but PackIndices made it uint8 with "
                f"{_PACKED.itemsize} bytes a row. Pass it as the batch had it."
            )
        packed = np.ascontiguousarray(rows).view(_PACKED)[..., 0]
        text = packed["episode"].tobytes().hex().encode("utf-32-le")
        steps = packed["step"].astype(np.int64)
        ids = np.frombuffer(text, f"<U{_DIGITS}").reshape(steps.shape)
        found: Arrays = {"episode_id": np.where(steps < 0, "", ids), "step": steps}
        return {name: v for name, v in batch.items() if name != self.column} | found
