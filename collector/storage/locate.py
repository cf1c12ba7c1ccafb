"""From what the user typed to a Folder."""

import os
import re

from collector._redaction import split_url
from collector._types import PathOrUrl, StorageOptions
from collector.errors import UsageError
from collector.storage.folder import Folder
from collector.storage.local import LocalFolder

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::.*://)")
#: What pathlib makes of a URL. Taking it for a local folder would put episodes in the wrong place.
_FLATTENED_URL = re.compile(r"(s3a?|gs|gcs|az|abfss?|https?|hf|memory):[/\\](?![/\\])")


def locate(location: PathOrUrl | Folder, storage_options: StorageOptions = None) -> Folder:
    """Return the folder at a path or an fsspec URL, without touching it."""
    if isinstance(location, Folder):
        return location
    path = local_path(_as_text(location))
    if not _URL.match(path):
        return LocalFolder(path)
    from collector.storage.hub_folder import HubFolder  # Importing fsspec is slow.
    from collector.storage.remote import RemoteFolder

    is_repository = path.startswith("hf://") and not path.startswith("hf://buckets/")
    return (HubFolder if is_repository else RemoteFolder)(path, storage_options)


def locate_file(location: PathOrUrl, storage_options: StorageOptions = None) -> tuple[Folder, str]:
    """Return the folder that a file is in, and the file's name."""
    path = local_path(_as_text(location))
    if not _URL.match(path):
        parent, name = os.path.split(os.path.abspath(os.path.expanduser(path)))
        return LocalFolder(parent), name
    shown, _, query = split_url(path)
    # In a chain such as zip://a/b.npz::s3://c/d.zip, the first link with a path names the file.
    found = re.match(r"(.*?://)(.*?)(::\w+(::|://).*)?$", path.removesuffix(query), re.DOTALL)
    start, inner, chain = found.group(1, 2, 3) if found else (path, "", "")
    parent, _, name = inner.rstrip("/").rpartition("/")
    if "@" in name and not shown.rstrip("/").endswith(name):
        raise UsageError(f"Expected the URL of a file, got {shown}.")
    return locate(f"{start}{parent}{chain or ''}{query}", storage_options), name


def local_path(text: str) -> str:
    """The path that a file:// URL stands for. Any other text is returned as it is."""
    if not text.startswith("file://"):
        return text
    from urllib.request import url2pathname  # Importing it is slow.

    written = re.sub(r"^localhost(?=/)", "", text.removeprefix("file://"))
    path = url2pathname(written)
    # "file://" + path is common too, so a % stays where a place of that very name exists.
    escaped = re.match(r".*%[^/]*", written)
    return written if escaped and os.path.lexists(escaped[0]) else path


def _as_text(location: PathOrUrl) -> str:
    if not isinstance(location, str | os.PathLike):
        raise UsageError(f"Expected a path or a URL, got a {type(location).__name__}.")
    path = os.fsdecode(location)
    if not path:
        raise UsageError("Expected a path or a URL, got an empty string.")
    if found := _FLATTENED_URL.match(path):
        raise UsageError(
            f"Expected {found[1]}:// with two slashes. Give a URL as a str: pathlib drops one."
        )
    return path
