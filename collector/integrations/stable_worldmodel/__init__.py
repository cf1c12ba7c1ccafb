"""Our folders as a format of stable-worldmodel. Importing it registers the format "collector"."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import collector
from collector._optional import require

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", purpose="stable-worldmodel's reader")

__all__ = ["Reader"]

require("stable_worldmodel", purpose="This reader", package="stable-worldmodel")
try:
    from stable_worldmodel.data.dataset import Dataset
    from stable_worldmodel.data.format import FORMATS, Format, register_format
except ImportError as error:
    raise collector.MissingDependencyError(
        f"This stable-worldmodel lacks what collector's reader needs: {error}. It is tested with "
        f"0.1.1: pip install stable-worldmodel==0.1.1."
    ) from error

_COUNTERS = ("episode_idx", "step_idx")
_FLAGS = ("is_first", "is_last", "is_terminal", "has_observation")
_SHARD = re.compile(r"\d{8}T\d{6}-.+-\d+\.(npz|h5|parquet)")


class Reader(Dataset):  # type: ignore[misc]
    """Any view, in stable-worldmodel's rows: row t has the action taken from observation t.

    As in its own files, a value that does not exist is NaN: the action of a last row, and the
    reward of a first. A dataset's only camera is named `pixels`. Further arguments go to
    `collector.Dataset`, and `clip` to its method of that name.
    """

    def __init__(
        self,
        path: Any,
        frameskip: int = 1,
        num_steps: int = 1,
        transform: Callable[[dict[str, Any]], dict[str, Any]] | None = None,
        keys_to_load: Sequence[str] | None = None,
        keys_to_cache: Sequence[str] | None = None,
        keys_to_merge: Mapping[str, Sequence[str] | str] | None = None,
        clip: str | None = None,
        **options: Any,
    ) -> None:
        data = collector.Dataset(path, **options)
        data = data if clip is None else data.clip(clip)
        cameras = [n for n, c in data.schema.items() if c.dtype == np.uint8 and c.shape[2:] == (3,)]
        if len(cameras) == 1 and "pixels" not in data.schema:
            data = collector.Dataset(data, rename={cameras[0]: "pixels"})
        self._data, self._columns = data, dict(data.schema)
        self._keys = list(keys_to_load or [n for n in data.schema if n not in _FLAGS])
        self._merged: dict[str, tuple[list[str], int]] = {}
        #: Each episode's last row, and the first and last that have an observation.
        self._last = np.array([record.steps for record in data.records], np.int64)
        ends = np.stack([np.zeros_like(self._last), self._last], 1)
        if "has_observation" in data.schema:
            seen = data.gather(np.arange(len(data)), {"has_observation": ends})["has_observation"]
            ends += ~seen * np.array([1, -1])
        self._first, lengths = ends[:, 0], np.maximum(ends[:, 1] - ends[:, 0] + 1, 0)
        super().__init__(lengths, lengths.cumsum() - lengths, frameskip, num_steps, transform)
        for target, source in (keys_to_merge or {}).items():
            self.merge_col(source, target)
        if unknown := set(self._keys) - {*self._columns, *self._merged, *_COUNTERS}:
            raise collector.SchemaError(
                f"{data} has no column {min(unknown)!r}, but {', '.join(self._columns)}. Change "
                f"keys_to_load, or give a column that name with rename=."
            )

    @property
    def column_names(self) -> list[str]:
        return self._keys

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        episodes, starts = np.array([self.clip_indices[index] for index in indices]).T
        items = self._slices(episodes, starts, self.span)
        for item in items:
            if "action" in item:
                item["action"] = item["action"].reshape(self.num_steps, -1)
        return items

    def _load_slice(self, ep_idx: int, start: int, end: int) -> dict[str, Any]:
        return self._slices(np.array([ep_idx]), np.array([start]), int(end - start))[0]

    def _slices(self, episodes: np.ndarray, starts: np.ndarray, span: int) -> list[dict[str, Any]]:
        steps, columns = starts[:, None] + np.arange(span), {}
        for key in self._keys:
            values = self._read(
                key, episodes, steps[:, :: 1 if key == "action" else self.frameskip]
            )
            if values.dtype.kind in "UO":
                columns[key] = values[:, 0].tolist()
            else:
                # NumPy moves the channels three times as fast as a DataLoader's collation would.
                is_picture = values.ndim == 5 and values.shape[-1] in (1, 3)
                values = np.moveaxis(values, -1, 2).copy() if is_picture else values
                columns[key] = torch.from_numpy(values)
        items = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        return list(map(self.transform, items)) if self.transform else items

    def _read(self, key: str, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """`steps` is `[episodes, n]`."""
        if key in self._merged:
            names, axis = self._merged[key]
            parts = [self._read(name, episodes, steps) for name in names]
            return np.concatenate(parts, axis + 1 if axis >= 0 else axis)
        if key not in self._columns and key in _COUNTERS:
            return np.asarray(steps + 0 if key == "step_idx" else episodes[:, None] + 0 * steps)
        meaning, last = self._columns[key].meaning, self._last[episodes, None]
        rows = self._first[episodes, None] + steps + (meaning.role == "action")
        values = self._data.gather(episodes, {key: np.minimum(rows, last)})[key]
        if meaning.has_zero_rows and values.dtype.kind in "fiub":
            values = values if values.dtype.kind == "f" else values.astype(np.float32)
            values[(rows > last) | ~meaning.is_real(rows == 0, rows == last)] = np.nan
        return values

    def _rows(self, key: str, numbers: Any) -> np.ndarray:
        every = np.atleast_1d(numbers).astype(np.int64)
        episodes = self.offsets.searchsorted(every, "right") - 1
        values = self._read(key, episodes, (every - self.offsets[episodes])[:, None])[:, 0]
        return values if np.ndim(numbers) else np.asarray(values[0])

    def get_col_data(self, col: str) -> np.ndarray:
        return self._rows(col, np.arange(self.lengths.sum()))

    def get_row_data(self, row_idx: int | list[int]) -> dict[str, Any]:
        return {key: self._rows(key, row_idx) for key in self._keys}

    def get_dim(self, col: str) -> int:
        return int(self._rows(col, 0).size)

    def merge_col(self, source: Sequence[str] | str, target: str, dim: int = -1) -> None:
        if isinstance(pattern := source, str):
            source = [name for name in self._columns if re.match(pattern, name)]
        self._merged[target] = list(source), dim
        self._keys += [target] * (target not in self._keys)


@register_format
class _Format(Format):  # type: ignore[misc]
    name = "collector"

    @classmethod
    def detect(cls, path: Any) -> bool:
        return Path(path).is_dir() and any(_SHARD.fullmatch(f.name) for f in Path(path).iterdir())

    @classmethod
    def open_reader(cls, path: Any, **kwargs: Any) -> Reader:
        return Reader(path, **kwargs)


# Formats are asked in order, and its HDF5 format would claim a folder of our HDF5 shards.
for _name in list(FORMATS)[:-1]:
    FORMATS[_name] = FORMATS.pop(_name)
