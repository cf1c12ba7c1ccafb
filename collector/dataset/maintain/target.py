"""The dataset that something is added to, given as a path or as an open Dataset."""

from collector._types import PathOrUrl, StorageOptions
from collector.dataset.additions.overlay import Home
from collector.dataset.dataset import Dataset, view_of
from collector.errors import UsageError
from collector.storage.folder import Folder

Target = PathOrUrl | Folder | Dataset


def opened(path: Target, sidecar: PathOrUrl | None, storage_options: StorageOptions) -> Dataset:
    if not isinstance(path, Dataset):
        return Dataset(path, sidecar=sidecar, cache_bytes=0, storage_options=storage_options)
    if sidecar is not None:
        raise UsageError("The Dataset is open already. Give sidecar= to it, not here.")
    return path


def home_of(data: Dataset) -> Home:
    """Where additions to a dataset go."""
    catalog = view_of(data).catalog
    home = catalog.homes[0]
    if not home.is_sidecar and (home.foreign or home.source.name or len(catalog.homes) > 1):
        what = (
            "another library's dataset, which is never changed"
            if home.foreign
            else "not one folder"
        )
        raise UsageError(
            f"{catalog.where} is {what}. Name a folder for what is added with sidecar= "
            f"(--sidecar), and give the same when you open it."
        )
    return home
