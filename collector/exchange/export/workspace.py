"""An export's threads and working files."""

import contextlib
import json
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from collector._checks import usable_cores
from collector.errors import ConversionError, NotFoundError
from collector.storage.folder import Folder
from collector.storage.local import TEMPORARY_SUFFIX, LocalFolder

PREFIX = ".export-"
_PROGRESS = PREFIX + "progress"
_QUEUED_BYTES = 64 << 20
_QUEUED_JOBS = 256


class Pipeline:
    """Runs jobs on all cores, and hands their results back in order, in the caller's thread."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(min(usable_cores(), 8), "collector-export")
        self._queue: deque[tuple[Future, int, Callable[[Any], object] | None]] = deque()
        self._bytes = 0

    def submit(
        self, job: Callable[[], Any], size: int, then: Callable[[Any], object] | None = None
    ) -> None:
        """Queue a job that holds `size` bytes, waiting while too many are held."""
        self._queue.append((self._pool.submit(job), size, then))
        self._bytes += size
        while self._bytes > _QUEUED_BYTES or len(self._queue) > _QUEUED_JOBS:
            self._collect()

    def drain(self) -> None:
        while self._queue:
            self._collect()

    def stop(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._queue.clear()

    def _collect(self) -> None:
        future, size, then = self._queue.popleft()
        self._bytes -= size
        result = future.result()
        if then:
            then(result)


class Workspace:
    """Hidden files in the target: the progress so far, and local files that are being written.

    For a target that is not on a local disk, the latter are in the system's temporary folder.
    """

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        folder.create()
        self._local = isinstance(folder, LocalFolder)
        self._scratch = folder if self._local else LocalFolder(tempfile.mkdtemp(prefix="collector"))

    def names(self) -> list[str]:
        try:
            return self.folder.names()
        except NotFoundError:  # An object store has no empty folders.
            return []

    def load(self) -> dict[str, Any] | None:
        try:
            progress = json.loads(self.folder.read_all(_PROGRESS))
        except NotFoundError:
            return None
        except ValueError:
            progress = None
        if not isinstance(progress, dict):
            raise ConversionError(
                f"{self.folder.where(_PROGRESS)} is damaged, so the export cannot be resumed. "
                f"Delete {self.folder.path} and convert again."
            )
        for name in self.names():
            if name.endswith(TEMPORARY_SUFFIX):
                self.folder.remove(name)
        return progress

    def save(self, progress: dict[str, Any]) -> None:
        self.folder.publish(_PROGRESS, json.dumps(progress).encode())

    def temporary(self) -> str:
        """Return a fresh local path, to be written and then published."""
        return self._scratch.where(f"{PREFIX}{os.urandom(8).hex()}{TEMPORARY_SUFFIX}")

    def publish(self, path: str, name: str) -> None:
        """Make the temporary file at `path` appear as `name`, which may be in a subfolder."""
        with open(path, "r+b") as file:
            os.fsync(file.fileno())
        folder, name = self._parent(name)
        self._scratch.move(os.path.basename(path), folder, name)

    def publish_bytes(self, data: bytes, name: str) -> None:
        path = self.temporary()
        with open(path, "wb") as file:
            file.write(data)
        self.publish(path, name)

    @contextlib.contextmanager
    def local_copy(self, name: str) -> Iterator[str]:
        if self._local:
            yield self.folder.where(name)
            return
        path = self.temporary()
        with self.folder.open(name) as source, open(path, "wb") as file:
            shutil.copyfileobj(source, file, 8 << 20)
        yield path
        os.remove(path)

    def close(self, finished: bool) -> None:
        if not self._local:
            shutil.rmtree(self._scratch.path, ignore_errors=True)
        if finished:
            # First, or a crash here would leave progress that counts on deleted parts.
            self.folder.remove(_PROGRESS)
        for name in self.names() if finished or self._local else ():
            if name.startswith(PREFIX) and (finished or name.endswith(TEMPORARY_SUFFIX)):
                self.folder.remove(name)

    def _parent(self, name: str) -> tuple[Folder, str]:
        folder = self.folder
        *parents, name = name.split("/")
        for parent in parents:
            folder = folder.child(parent)
        if parents:
            folder.create()
        return folder, name
