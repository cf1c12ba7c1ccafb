"""A file or folder to read, on a local disk or behind an fsspec URL."""

import json
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO

from collector import _redaction as redaction
from collector._types import PathOrUrl, StorageOptions
from collector.errors import (
    CollectorError,
    ConversionError,
    NotFoundError,
    StorageError,
    UsageError,
)
from collector.formats.containers.text import decoded
from collector.storage.folder import Folder
from collector.storage.local import LocalFolder, is_gone
from collector.storage.locate import local_path, locate, locate_file

_LFS_POINTER = b"version https://git-lfs"


def natural_key(name: str) -> list[str | int]:
    """A sort key that puts `demo_2` before `demo_10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


@dataclass(frozen=True)
class SourcePath:
    """A file or a folder. `str()` of it is safe to show: it holds no credentials.

    `folder` is the place itself, taken as a folder, and `home` the one that it is in, if known.
    `encoding` is that of the text files here and nearby, if it is not UTF-8.
    """

    folder: Folder = field(compare=False)
    home: Folder | None = field(compare=False)
    name: str
    shown: str
    encoding: str | None = field(default=None, compare=False)

    @classmethod
    def of(cls, url: PathOrUrl, storage_options: StorageOptions = None) -> "SourcePath":
        folder = locate(url, storage_options)
        shown = folder.path
        if isinstance(folder, LocalFolder):
            shown = os.path.normpath(local_path(os.fsdecode(url)))
        try:
            home, name = locate_file(url, storage_options)
        except UsageError:  # the root of a bucket
            return cls(folder, None, posixpath.basename(folder.path), shown)
        return cls(folder, None if home.path.endswith("://") else home, name, shown)

    @classmethod
    def to_read(
        cls, url: PathOrUrl, storage_options: StorageOptions = None, encoding: str | None = None
    ) -> "SourcePath":
        """As `of`, but on the Hub all that is read through it comes from one commit."""
        found = cls.of(url, storage_options)
        if (pin := found.folder.pin()) and found.home:
            found.home.pin(pin)
        return replace(found, encoding=encoding)

    @classmethod
    def within(cls, folder: Folder, name: str) -> "SourcePath":
        return cls(folder.child(name), folder, name, folder.where(name))

    def __str__(self) -> str:
        return self.shown

    def __truediv__(self, path: str) -> "SourcePath":
        if path.startswith("/") or ".." in path.replace("\\", "/").split("/"):
            raise ConversionError(f"{self}: the dataset names {path!r}, which lies outside it.")
        found = self
        for name in filter(None, path.split("/")):
            home = found.folder
            found = SourcePath(home.child(name), home, name, f"{found}/{name}", self.encoding)
        return found

    def watched(self) -> "SourcePath":
        """This folder, in which reading a file fails once it has been replaced."""
        return replace(self, folder=self.folder.watched())

    @property
    def holder(self) -> Folder:
        """The folder from which `name` is read."""
        return self.home or self.folder

    @property
    def parent(self) -> "SourcePath":
        home = self.holder
        shown = (os.path.dirname(self.shown) or ".") if self.is_local else home.path
        return SourcePath(home, None, posixpath.basename(home.path), shown, self.encoding)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1].lower()

    @property
    def is_local(self) -> bool:
        return isinstance(self.folder, LocalFolder)

    @property
    def path(self) -> str:
        """Absolute, where `str()` may be relative."""
        return self.folder.path

    def is_file(self) -> bool:
        return self.home is not None and self.home.is_file(self.name)

    def is_folder(self) -> bool:
        """In an object store, a folder exists only while it holds something."""
        if self.is_local:
            return os.path.isdir(self.path)
        try:
            return not self.is_file() and bool(self.folder.names())
        except NotFoundError:
            return False

    def size(self) -> int:
        return self.holder.tail(self.name, 1)[1]

    def files(self) -> list["SourcePath"]:
        """The files in this folder, in natural order, without hidden ones."""
        return self._children(set(self.folder.names()) - set(self.folder.subfolders()))

    def folders(self) -> list["SourcePath"]:
        return self._children(set(self.folder.subfolders()))

    def _children(self, names: set[str]) -> list["SourcePath"]:
        return [self / name for name in sorted(names, key=natural_key) if name[:1] != "."]

    def open(self) -> BinaryIO:
        return self.holder.open(self.name)

    def head(self, size: int) -> bytes:
        return self.holder.read(self.name, 0, size)

    def content(self) -> bytes:
        return self.holder.read_all(self.name)

    def text(self) -> str:
        return "".join(decoded([self.content()], self.encoding, self))

    def json(self) -> Any:
        with self.reading():
            return json.loads(self.text())

    def _is_pointer(self) -> bool:
        with suppress(CollectorError):
            return self.head(len(_LFS_POINTER)) == _LFS_POINTER
        return False

    @contextmanager
    def reading(self, what: str = "") -> Iterator[None]:
        """Turn whatever a third-party reader raises into an error that names this file."""
        try:
            yield
        except (CollectorError, MemoryError):
            raise
        except Exception as error:  # Folders raise our own errors, so this one quotes no key.
            if isinstance(error, OSError) and is_gone(error):
                raise NotFoundError(f"{self} does not exist.") from None
            reason = redaction.describe(error)
            if isinstance(error, PermissionError | BlockingIOError):
                raise StorageError(f"Cannot read {self}: {reason}.") from error
            if self._is_pointer():
                message = f"{self} is only a Git LFS pointer. Run: git lfs pull"
                raise ConversionError(message) from error
            if isinstance(error, KeyError):
                reason = f"it lacks {reason}"
            raise ConversionError(
                f"Cannot read {what and what + ' of '}{self}: {reason}. The file is damaged, or "
                "not of the format that it was taken for (--from names another)."
            ) from error
