"""A folder on a local or mounted disk."""

import contextlib
import errno
import os
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from collector.errors import NotFoundError, StorageError
from collector.storage.folder import Buffer, Folder, as_pieces
from collector.storage.versions import Versions

_READ = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
TEMPORARY_SUFFIX = ".collector-tmp"
_ABANDONED_SECONDS = 3600


class LocalFolder(Folder):
    """Holds no file open between calls, so no dataset can run out of descriptors."""

    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self._prefix = os.path.join(self.path, "")

    def where(self, name: str) -> str:
        return self._prefix + name

    def names(self) -> list[str]:
        try:
            return os.listdir(self.path)
        except OSError as error:
            raise _failure("list", self.path, error) from error

    def subfolders(self) -> list[str]:
        return [name for name in self.names() if os.path.isdir(self._prefix + name)]

    def is_file(self, name: str) -> bool:
        return os.path.isfile(self._prefix + name)

    def tail(self, name: str, size: int) -> tuple[bytes, int]:
        try:
            descriptor = os.open(self._prefix + name, _READ)
            try:
                total = os.fstat(descriptor).st_size
                return _read(descriptor, max(0, total - size), min(size, total)), total
            finally:
                os.close(descriptor)
        except OSError as error:
            raise _failure("read", self._prefix + name, error) from error

    def read(self, name: str, offset: int, size: int) -> bytes:
        try:
            descriptor = os.open(self._prefix + name, _READ)
            try:
                return _read(descriptor, offset, size)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise _failure("read", self._prefix + name, error) from error

    def open(self, name: str) -> BinaryIO:
        try:
            return open(self._prefix + name, "rb")
        except OSError as error:
            raise _failure("read", self._prefix + name, error) from error

    def publish(self, name: str, data: Buffer | Iterable[Buffer]) -> None:
        temporary = f"{self._prefix}.{os.urandom(8).hex()}{TEMPORARY_SUFFIX}"
        try:
            with open(temporary, "xb") as file:
                file.writelines(as_pieces(data))
                file.flush()
                sync(file.fileno())
            os.replace(temporary, self._prefix + name)
            self._sync()
        except BaseException as error:
            with contextlib.suppress(OSError):
                os.remove(temporary)
            if isinstance(error, OSError) and not isinstance(error, StorageError):
                raise _failure("write", self._prefix + name, error) from error
            raise

    def remove(self, name: str) -> None:
        try:
            os.remove(self._prefix + name)
        except OSError as error:
            if not is_gone(error):
                raise _failure("delete", self._prefix + name, error) from error

    def move(self, name: str, target: Folder, target_name: str) -> None:
        if isinstance(target, LocalFolder):
            with contextlib.suppress(OSError):
                return os.replace(self._prefix + name, target.where(target_name))
        super().move(name, target, target_name)

    def create(self) -> None:
        try:
            os.makedirs(self.path, exist_ok=True)
        except OSError as error:
            raise _failure("create the folder", self.path, error) from error

    def child(self, name: str) -> "LocalFolder":
        return LocalFolder(self._prefix + name)

    def watched(self) -> "LocalFolder":
        return _WatchedFolder(self.path, Versions())

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        if sys.platform == "win32":
            yield
            return
        import fcntl

        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise _failure("open", self.path, error) from error
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StorageError(
                    f"Another process is tidying {self.path}. Try again when it has finished."
                ) from None
            except OSError:
                pass  # Some network file systems cannot lock a folder.
            yield
        finally:
            os.close(descriptor)

    def sweep(self) -> None:
        for name in self.names():
            if name.endswith(TEMPORARY_SUFFIX):
                with contextlib.suppress(OSError):
                    if os.path.getmtime(self.where(name)) < time.time() - _ABANDONED_SECONDS:
                        os.remove(self.where(name))

    def _sync(self) -> None:
        """Make the rename durable, where the system lets a folder be synced."""
        with contextlib.suppress(OSError):
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                sync(descriptor)
            finally:
                os.close(descriptor)


class _WatchedFolder(LocalFolder):
    versions: Versions

    def __init__(self, path: str, versions: Versions) -> None:
        super().__init__(path)
        self.versions = versions

    def child(self, name: str) -> LocalFolder:
        return _WatchedFolder(self._prefix + name, self.versions)

    def is_file(self, name: str) -> bool:
        if (version := _version(self._prefix + name)) is not None:
            self.versions.seen.setdefault(self._prefix + name, version)
        return version is not None

    def tail(self, name: str, size: int) -> tuple[bytes, int]:
        found = super().tail(name, size)
        self.check(name)
        return found

    def read(self, name: str, offset: int, size: int) -> bytes:
        found = super().read(name, offset, size)
        self.check(name)
        return found

    def check(self, name: str) -> None:
        self.versions.check(self._prefix + name, _version(self._prefix + name))

    def has_changed(self) -> bool:
        return any(_version(path) != first for path, first in list(self.versions.seen.items()))


def _version(path: str) -> str | None:
    """None for anything but a file."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return f"{found.st_size}:{found.st_mtime_ns}" if stat.S_ISREG(found.st_mode) else None


def sync(descriptor: int) -> None:
    """Have a file's bytes reach the disk. On macOS, `fsync` leaves them in the drive's cache."""
    if sys.platform == "darwin":
        import fcntl

        with contextlib.suppress(OSError):  # Network file systems have only fsync.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def is_gone(error: OSError) -> bool:
    """On NFS, a file that another machine has deleted gives ESTALE."""
    return isinstance(error, FileNotFoundError) or error.errno == errno.ESTALE


def _seek_and_read(descriptor: int, size: int, offset: int) -> bytes:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, size)


_pread = getattr(os, "pread", _seek_and_read)


def _read(descriptor: int, offset: int, size: int) -> bytes:
    data: bytes = _pread(descriptor, size, offset)
    while len(data) < size and (more := _pread(descriptor, size - len(data), offset + len(data))):
        data += more
    return data


_ADVICE = {
    errno.ENOENT: "Check the path.",
    errno.ENOSPC: "Free some space.",
    errno.EACCES: "Check its permissions.",
    errno.EEXIST: "A file has that name; give a folder.",
    errno.ENOTDIR: "Give a folder, or a shard that ends in .npz, .h5, .hdf5 or .parquet.",
}


def _failure(verb: str, path: str, error: OSError) -> StorageError:
    kind = NotFoundError if is_gone(error) else StorageError
    advice = _ADVICE.get(error.errno or 0, "")
    failure = kind(f"Cannot {verb} {path}: {error.strerror or error}. {advice}".rstrip())
    failure.errno = error.errno
    return failure
