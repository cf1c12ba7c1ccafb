"""A folder behind an fsspec URL."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import fsspec

from collector.errors import NotFoundError, StorageError
from collector.storage.folder import Buffer, Folder, StorageOptions


class RemoteFolder(Folder):
    concurrency = 32
    tail_bytes = 2**17

    def __init__(self, url: str, options: StorageOptions) -> None:
        self.path = url.rstrip("/")
        self._options = dict(options or {})

    @contextlib.contextmanager
    def _access(self, verb: str, name: str = "") -> Iterator[tuple[Any, str]]:
        try:
            fs, root = fsspec.core.url_to_fs(self.path, **self._options)
            yield fs, f"{root}/{name}" if name else root
        except (OSError, ValueError) as error:
            kind = NotFoundError if isinstance(error, FileNotFoundError) else StorageError
            raise kind(f"Cannot {verb} {self.where(name)}: {error}") from error

    def _list(self, kind: str) -> list[str]:
        with self._access("list") as (fs, path):
            fs.invalidate_cache(path)
            listed = fs.ls(path, detail=True)
        return [item["name"].rpartition("/")[2] for item in listed if item["type"] == kind]

    def names(self) -> list[str]:
        return self._list("file")

    def subfolders(self) -> list[str]:
        return self._list("directory")

    def is_file(self, name: str) -> bool:
        with self._access("find", name) as (fs, path):
            return bool(fs.isfile(path))

    def tail(self, name: str, size: int) -> tuple[bytes, int]:
        with self._access("read", name) as (fs, path):
            total = fs.size(path)
            return fs.cat_file(path, max(0, total - size), total), total

    def read(self, name: str, offset: int, size: int) -> bytes:
        with self._access("read", name) as (fs, path):
            return bytes(fs.cat_file(path, offset, offset + size))

    def open(self, name: str) -> BinaryIO:
        with self._access("read", name) as (fs, path):
            return fs.open(path, "rb")

    def publish(self, name: str, data: Buffer | Iterable[Buffer]) -> None:
        whole = bytes(data) if isinstance(data, bytes | bytearray | memoryview) else b"".join(data)
        with self._access("write", name) as (fs, path):
            fs.pipe_file(path, whole)

    def remove(self, name: str) -> None:
        with contextlib.suppress(NotFoundError), self._access("delete", name) as (fs, path):
            fs.rm_file(path)

    def create(self) -> None:
        with self._access("create") as (fs, path):
            fs.makedirs(path, exist_ok=True)

    def child(self, name: str) -> "RemoteFolder":
        return RemoteFolder(self.where(name), self._options)
