"""The dataset that something is added to, given as a path or as an open Dataset."""

from collector._types import PathOrUrl, StorageOptions
from collector.dataset.dataset import Dataset, view_of
from collector.errors import UsageError
from collector.index.additions.homes import Home
from collector.storage.folder import Folder

Target = PathOrUrl | Folder | Dataset


def opened(path: Target, sidecar: PathOrUrl | None, storage_options: StorageOptions) -> Dataset:
    if not isinstance(path, Dataset):
        return Dataset(
            path, sidecar=sidecar, mixed_fps=True, cache_bytes=0, storage_options=storage_options
        )
    if sidecar is not None:
        raise UsageError("The Dataset is open already. Give sidecar= to it, not here.")
    return path


def home_of(data: Dataset) -> Home:
    """Where additions to a dataset go."""
    return view_of(data).catalog.home()
