"""A folder of immutable files, on a local disk or in an object store."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from collector.errors import NotFoundError
from collector.storage.versions import Versions

Buffer = bytes | bytearray | memoryview

#: Stands for one state of a folder; see `Folder.pin`.
Pin = tuple[str, str]


def as_pieces(data: Buffer | Iterable[Buffer]) -> Iterable[Buffer]:
    return [data] if isinstance(data, bytes | bytearray | memoryview) else data


class Folder(ABC):
    """Knows only names and bytes. Failures are StorageError; a missing file is NotFoundError.

    Folders pickle, and are safe to use from many threads and after a fork.
    """

    #: The folder as messages name it: never with a key or a token.
    path: str
    #: How many requests are worth having in flight at once; 1 on a local disk.
    concurrency = 1
    #: How much of a file's end to fetch in the hope that it holds the whole manifest.
    tail_bytes = 2**13
    #: Whether the last batch that was read from here needed nothing from a server.
    last_read_cached = False
    #: Where changes are commits, of which only a few are allowed: how long to gather them. Else 0.
    commit_seconds = 0.0
    #: How many files the folder can hold.
    most_files = math.inf

    versions: Versions | None = None

    @property
    def identity(self) -> str:
        """Tells apart places that `path` shows alike. It may hold keys, so it is never shown."""
        return self.path

    @property
    def fetches(self) -> int:
        """A count that grows whenever a range is asked of a server."""
        return 0

    @abstractmethod
    def names(self) -> list[str]:
        """What is directly in the folder, in any order. Subfolders may be among them."""

    @abstractmethod
    def subfolders(self) -> list[str]: ...

    @abstractmethod
    def is_file(self, name: str) -> bool: ...

    @abstractmethod
    def tail(self, name: str, size: int) -> tuple[bytes, int]:
        """The last `size` bytes of a file, or all of a smaller one, and the file's size."""

    @abstractmethod
    def read(self, name: str, offset: int, size: int) -> bytes:
        """A range of a file; shorter than `size` only if the file ends first."""

    @abstractmethod
    def open(self, name: str) -> BinaryIO:
        """A seekable file for stock readers."""

    @abstractmethod
    def publish(self, name: str, data: Buffer | Iterable[Buffer]) -> None:
        """Store a file durably, or with its `batch`. It appears whole or not at all."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Delete a file, if it is there."""

    @abstractmethod
    def create(self) -> None:
        """Make the folder and its parents, if they are missing."""

    @abstractmethod
    def child(self, name: str) -> "Folder": ...

    def read_all(self, name: str) -> bytes:
        return self.tail(name, 2**62)[0]

    def copy(self, name: str, target: "Folder", target_name: str) -> None:
        with self.open(name) as file:
            target.publish(target_name, iter(lambda: file.read(2**24), b""))

    def move(self, name: str, target: "Folder", target_name: str) -> None:
        """Move a file. After a crash it is in one place or in both."""
        self.copy(name, target, target_name)
        self.remove(name)

    def stage(self, name: str, data: Buffer | Iterable[Buffer]) -> None:
        """As `publish`, but the file need not be there before `commit` has returned."""
        self.publish(name, data)

    def commit(self) -> None:  # noqa: B027
        """Publish the staged files. If that fails, they stay staged."""

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """Let the changes to this folder and its children share commits, where there are such.

        The first change is stored at once. A crash may undo later ones, but never one without all
        that came after it. This process reads what it has written.
        """
        yield

    def exclusive(self) -> contextlib.AbstractContextManager[None]:
        """A `batch` that keeps other housekeeping out, where locks end with their process."""
        return self.batch()

    def watched(self) -> "Folder":
        """The same folder, in which reading a file fails once it has been replaced.

        A file counts from when it is first found, listed or read. That holds for children too.
        """
        return self

    def version(self, name: str) -> str | None:
        """In a `watched` folder, stands for what a file held when it was first seen."""
        return None if self.versions is None else self.versions.seen.get(self.where(name))

    def check(self, name: str) -> None:  # noqa: B027
        """In a `watched` folder, raise if a file that was read by its path has been replaced."""

    def has_changed(self) -> bool:
        """In a `watched` folder, whether a file is known to have been replaced."""
        return self.versions is not None and self.versions.changed

    def pin(self, like: Pin | None = None) -> Pin | None:
        """Where the storage keeps its history, read from now on only what it holds now.

        That holds for children and pickles that are made afterwards too, and a second call changes
        nothing. `like` is what this returned for a folder nearby, whose state is to be shared.
        """
        return None

    def tag_version(self, name: str) -> None:  # noqa: B027
        """If the folder is a whole repository, give its state this name, once its `batch` ends."""

    def names_if_any(self) -> list[str]:
        """As `names`, but a folder that does not exist holds nothing."""
        try:
            return self.names()
        except NotFoundError:
            return []

    def sweep(self) -> None:  # noqa: B027
        """Delete the temporary files that killed writers left behind."""

    def where(self, name: str) -> str:
        """A file of this folder, as messages name it."""
        return f"{self.path}/{name}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.path!r})"
