"""From what the user typed to a Folder."""

import os
import re

from collector.errors import UsageError
from collector.storage.folder import Folder, Location, StorageOptions
from collector.storage.local import LocalFolder

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::.*://)")


def locate(location: Location | Folder, storage_options: StorageOptions = None) -> Folder:
    """Return the folder at a path or an fsspec URL, without touching it."""
    if isinstance(location, Folder):
        return location
    path = _as_text(location)
    if not _URL.match(path):
        return LocalFolder(path)
    if path.startswith("file://"):
        return LocalFolder(path.removeprefix("file://"))
    from collector.storage.remote import RemoteFolder

    return RemoteFolder(path, storage_options)


def locate_file(location: Location, storage_options: StorageOptions = None) -> tuple[Folder, str]:
    """Return the folder that a file is in, and the file's name."""
    path = _as_text(location)
    if _URL.match(path):
        parent, _, name = path.rpartition("/")
    else:
        parent, name = os.path.split(os.path.abspath(os.path.expanduser(path)))
    return locate(parent, storage_options), name


def _as_text(location: Location) -> str:
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise UsageError(f"Expected a path or a URL, got {location!r}.")
    return os.fsdecode(location)
