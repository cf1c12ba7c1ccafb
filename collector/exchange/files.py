"""The one way in which importers reach files, on a local disk or behind an fsspec URL."""

import json
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from io import BytesIO
from typing import Any, BinaryIO

from collector.errors import (
    CollectorError,
    ConversionError,
    MissingDependencyError,
    NotFoundError,
    StorageError,
    UsageError,
)


def redact(text: str) -> str:
    """Return `text` without the user, password and query of any URL in it."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)


def natural_key(name: str) -> list[str | int]:
    """A sort key that puts `demo_2` before `demo_10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        for item in value.values():
            yield from _strings(item)
    elif isinstance(value, str) and len(value) >= 6:
        yield value


@dataclass(frozen=True)
class Location:
    """A file or folder. `str()` of it is safe to show: it holds no credentials."""

    fs: Any = field(repr=False, compare=False)
    path: str = field(repr=False)
    shown: str
    secrets: tuple[str, ...] = field(default=(), repr=False, compare=False)

    @classmethod
    def of(
        cls, url: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
    ) -> "Location":
        """Locate a path or URL. The options apply to URLs only."""
        import fsspec

        text = os.fspath(url)
        if "://" not in text:
            path = os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/")
            return cls(fsspec.filesystem("file"), path, text.rstrip("/") or text)
        try:
            fs, path = fsspec.core.url_to_fs(text, **(storage_options or {}))
        except ImportError as error:
            raise MissingDependencyError(f"{redact(text)}: {error}") from None
        except ValueError as error:
            raise UsageError(redact(f"Cannot open {text} ({error}).")) from None
        return cls(fs, path, redact(text).rstrip("/"), tuple(_strings(storage_options)))

    def __str__(self) -> str:
        return self.shown

    def __truediv__(self, name: str) -> "Location":
        if name.startswith("/") or ".." in name.replace("\\", "/").split("/"):
            raise ConversionError(f"{self}: the dataset names {name!r}, which lies outside it.")
        return replace(self, path=f"{self.path.rstrip('/')}/{name}", shown=f"{self.shown}/{name}")

    @property
    def parent(self) -> "Location":
        head, _, last = self.shown.rpartition("/")
        shown = f"{self.shown}/.." if last in (".", "..") else head or "."
        return replace(self, path=posixpath.dirname(self.path.rstrip("/")), shown=shown)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path.rstrip("/")).partition("?")[0]

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1].lower()

    @property
    def is_local(self) -> bool:
        return "file" in self.fs.protocol

    def is_file(self) -> bool:
        with self.reading():
            return bool(self.fs.isfile(self.path))

    def is_folder(self) -> bool:
        with self.reading():
            return bool(self.fs.isdir(self.path))

    def size(self) -> int:
        with self.reading():
            return int(self.fs.size(self.path) or 0)

    def files(self) -> list["Location"]:
        """The files in this folder, in natural order, without hidden ones."""
        return self._children(folders=False)

    def folders(self) -> list["Location"]:
        return self._children(folders=True)

    def _children(self, *, folders: bool) -> list["Location"]:
        with self.reading():
            self.fs.invalidate_cache(self.path)
            entries = self.fs.ls(self.path, detail=True)
        names = [
            posixpath.basename(entry["name"].rstrip("/"))
            for entry in entries
            if entry["name"].rstrip("/") != self.path.rstrip("/")
            and folders
            == (self.fs.isdir(entry["name"]) if entry.get("islink") else entry["type"] != "file")
        ]
        return [self / name for name in sorted(names, key=natural_key) if name[:1] != "."]

    def open(self) -> BinaryIO:
        """Open for reading, with a position of its own."""
        with self.reading():
            if self.is_local:
                return open(self.path, "rb")
            if "memory" in self.fs.protocol:  # hands the same file object to every caller
                return BytesIO(self.fs.cat_file(self.path))
            file: BinaryIO = self.fs.open(self.path, "rb", block_size=4 << 20)
            return file

    def head(self, size: int) -> bytes:
        with self.open() as file, self.reading():
            return file.read(size)

    def json(self) -> Any:
        with self.open() as file, self.reading():
            return json.load(file)

    @contextmanager
    def reading(self, what: str = "") -> Iterator[None]:
        """Turn whatever a third-party reader raises into an error that names this file."""
        try:
            yield
        except (CollectorError, MemoryError):
            raise
        except FileNotFoundError:
            raise NotFoundError(f"{self} does not exist.") from None
        except Exception as error:
            reason = redact(" ".join(str(error).split())) or type(error).__name__
            for secret in self.secrets:
                reason = reason.replace(secret, "***")
            cause = error if self.is_local else None  # a remote error may quote credentials
            if isinstance(error, PermissionError | ConnectionError | TimeoutError):
                raise StorageError(f"Cannot read {self}: {reason}") from cause
            if isinstance(error, KeyError):
                reason = f"it lacks {reason}"
            raise ConversionError(
                f"Cannot read {what and what + ' of '}{self}: {reason}. The file is damaged, or "
                "not of the format that it was taken for (--from names another)."
            ) from cause
