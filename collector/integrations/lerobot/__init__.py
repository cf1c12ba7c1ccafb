"""LeRobot's reader for the folders that `collector link` makes. Importing it registers it.

It is a package because `--dataset.discover_packages_path` takes no plain module.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

import collector
from collector._optional import require

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", purpose="LeRobot's reader")

__all__ = ["Reader"]

_ADVICE = 'It is tested with LeRobot 0.7.1: pip install "lerobot[training]==0.7.1".'
require("lerobot", purpose="This reader", package="lerobot[training]")
try:
    from lerobot.datasets import feature_utils, storage, video_utils
    from lerobot.datasets.dataset_reader import BaseDatasetReader
    from lerobot.datasets.storage import register_dataset_reader
    from lerobot.datasets.utils import resolve_episode_indices
except ImportError as error:
    raise collector.MissingDependencyError(
        f"This LeRobot lacks what collector's reader needs: {error}. {_ADVICE}"
    ) from error

#: What `torch.tensor` makes of Python's numbers, as which LeRobot reads its tables.
_DTYPES = {"f": np.float32, "i": np.int64, "u": np.int64, "b": np.bool_}
_UNUSED = {"root", "revision", "token", "video_decoder_cache_size"}


class Reader(BaseDatasetReader):  # type: ignore[misc]
    """Gives the items that LeRobot's own reader gives on an export of the same view."""

    def __init__(
        self,
        meta: Any,
        episodes: list[int] | None,
        delta_timestamps: dict[str, list[float]] | None,
        image_transforms: Callable[[Any], Any] | None,
        tolerance_s: float,
        return_uint8: bool,
        depth_output_unit: str,
        storage_options: dict[str, Any] | None = None,
        **others: Any,
    ) -> None:
        if unknown := others.keys() - _UNUSED:
            raise collector.VersionError(f"This LeRobot gives readers {min(unknown)}=. {_ADVICE}")
        self._link = collector.Link(meta.root, storage_options=storage_options)
        self._features, self._texts = meta.features, list(meta.tasks.index)
        self._cameras, self._depths = meta.camera_keys, meta.depth_keys
        self._depth_units = video_utils.image_depth_units(meta), depth_output_unit
        self._return_uint8 = return_uint8
        self.set_image_transforms(image_transforms)
        feature_utils.check_delta_timestamps(delta_timestamps or {}, meta.fps, tolerance_s)
        self._offsets = feature_utils.get_delta_indices(delta_timestamps or {}, meta.fps)
        self.episodes = resolve_episode_indices(episodes, meta.total_episodes)
        lengths = np.diff(self._link.starts)
        chosen = np.isin(np.arange(len(lengths)), self.episodes or []) | (self.episodes is None)
        self._frames = np.flatnonzero(chosen.repeat(lengths))

    @property
    def num_frames(self) -> int:
        return len(self._frames)

    @property
    def num_episodes(self) -> int:
        return len(self._link.starts) - 1 if self.episodes is None else len(self.episodes)

    @property
    def absolute_to_relative_idx(self) -> Mapping[int, int] | None:
        if self.episodes is None:
            return None
        return {frame: at for at, frame in enumerate(self._frames.tolist())}

    def get_item(self, idx: int) -> dict[str, Any]:
        return self.get_items([idx])[0]

    def get_items(self, indices: list[int]) -> list[dict[str, Any]]:
        batch = self._link.read(self._frames[np.array(indices, np.int64)], self._offsets)
        columns = {key: self._as_lerobot(key, values) for key, values in batch.items()}
        columns["task"] = [self._texts[number] for number in batch["task_index"].tolist()]
        items = [
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        ]
        for item in items:
            transforms = self._image_transforms
            video_utils.apply_rgb_transforms(item, transforms, self._cameras, self._depths)
            video_utils.convert_image_depth_units(item, *self._depth_units)
        return items

    def _as_lerobot(self, key: str, values: np.ndarray) -> Any:
        if (feature := self._features.get(key)) is None:
            return torch.from_numpy(values)
        if feature["dtype"] == "string":
            return values.tolist()
        if key in self._depths:
            return torch.from_numpy(values.astype(np.float32)).unsqueeze(-3)
        if key in self._cameras:
            # NumPy moves the channels three times as fast as a DataLoader's collation would.
            pixels = torch.from_numpy(np.moveaxis(values, -1, -3).copy())
            is_video = feature["dtype"] == "video"
            pixels = pixels.squeeze(1) if is_video and key in self._offsets else pixels
            return pixels if is_video and self._return_uint8 else pixels / 255
        shape = () if tuple(feature["shape"]) == (1,) else feature["shape"]
        values = values.reshape(*values.shape[: 1 + (key in self._offsets)], *shape)
        return torch.from_numpy(values.astype(_DTYPES[values.dtype.kind], copy=False))


def localize_root(repo_id: str | None, root: Any, *args: Any, **kwargs: Any) -> Any:
    """LeRobot asks each reader about a URL."""
    raise FileNotFoundError("a link lies on a disk, and may point to a URL")


DATASET_READER = Reader
if inspect.isabstract(Reader) or not hasattr(storage, "make_dataset_reader"):
    raise collector.VersionError(f"This LeRobot asks more of a reader than ours has. {_ADVICE}")
register_dataset_reader("collector", __name__)
