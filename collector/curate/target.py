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
    catalog = view_of(data).catalog
    homes = catalog.homes
    if homes.sidecar is not None:
        return homes.sidecar
    if homes.foreign or catalog.sources[0].name or len(catalog.sources) > 1:
        foreign = "another library's dataset, which is never changed"
        raise UsageError(
            f"{catalog.where} is {foreign if homes.foreign else 'not one folder'}. Name a folder "
            f"for what is added with sidecar= (--sidecar), and give the same when you open it."
        )
    return homes.of_source(0)
