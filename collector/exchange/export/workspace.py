"""An export's threads and working files."""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from collector._types import JsonObject
from collector.errors import ConversionError, NotFoundError
from collector.storage.folder import Folder
from collector.storage.local import TEMPORARY_SUFFIX, LocalFolder, sync
from collector.storage.pool import Job, Pool, computing_threads

ADVICE = "Delete what it wrote, with the hidden .export-* files, or choose another target."
_QUEUED_BYTES = 32 << 20
_QUEUED_JOBS = 256


class Pipeline:
    """Runs jobs on all cores, and hands their results back in order, in the caller's thread."""

    def __init__(self) -> None:
        self._pool = Pool(computing_threads())
        self._queue: deque[tuple[Job[Any], int, Callable[[Any], object] | None]] = deque()
        self._bytes = 0

    def submit(
        self, job: Callable[[], Any], size: int, then: Callable[[Any], object] | None = None
    ) -> None:
        """Queue a job that holds `size` bytes, waiting while too many are held."""
        self._queue.append((self._pool.submit(job), size, then))
        self._bytes += size
        while len(self._queue) > (2 if self._bytes > _QUEUED_BYTES else _QUEUED_JOBS):
            self._collect()

    def drain(self) -> None:
        while self._queue:
            self._collect()

    def stop(self) -> None:
        self._pool.close()
        self._queue.clear()

    def _collect(self) -> None:
        job, size, then = self._queue.popleft()
        self._bytes -= size
        result = job.result()
        if then:
            then(result)


class Workspace:
    """Hidden files in the target: the progress so far, and local files that are being written.

    For a target that is not on a local disk, the latter are in the system's temporary folder.
    Exports with different labels can share a folder, and none touches a file of anyone else.
    """

    def __init__(self, folder: Folder, label: str) -> None:
        self.folder = folder
        self.prefix = f".export-{hashlib.blake2b(label.encode(), digest_size=4).hexdigest()}-"
        self._progress = self.prefix + "progress"
        folder.create()
        self._found = set(self.names())
        self._local = isinstance(folder, LocalFolder)
        self._scratch = folder if self._local else LocalFolder(tempfile.mkdtemp(prefix="collector"))

    def names(self) -> list[str]:
        return self.folder.names_if_any()

    def load(self) -> JsonObject | None:
        try:
            progress = json.loads(self.folder.read_all(self._progress))
        except NotFoundError:
            return None
        except ValueError:
            progress = None
        if not isinstance(progress, dict):
            raise ConversionError(
                f"{self.folder.where(self._progress)} is damaged, so the export cannot be resumed. "
                f"{ADVICE}"
            )
        return progress

    def save(self, progress: JsonObject) -> None:
        self.publish_bytes(json.dumps(progress).encode(), self._progress)

    def temporary(self) -> str:
        """Return a fresh local path, to be written and then published."""
        return self._scratch.where(f"{self.prefix}{os.urandom(8).hex()}{TEMPORARY_SUFFIX}")

    def publish(self, path: str, name: str) -> None:
        """Make the temporary file at `path` appear as `name`, which may be in a subfolder."""
        with open(path, "r+b") as file:
            sync(file.fileno())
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
            self.folder.remove(self._progress)
        for name in self.names():
            if name.startswith(self.prefix) and (finished or name.endswith(TEMPORARY_SUFFIX)):
                self.folder.remove(name)
        if not finished and {*self.names()} - self._found == {self._progress}:
            self.folder.remove(self._progress)  # There is nothing to resume.

    def _parent(self, name: str) -> tuple[Folder, str]:
        folder = self.folder
        *parents, name = name.split("/")
        for parent in parents:
            folder = folder.child(parent)
        if parents:
            folder.create()
        return folder, name
