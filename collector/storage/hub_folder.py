"""A folder in a repository of the Hugging Face Hub, where every change is a commit.

The Hub allows a repository 128 commits an hour, so changes are gathered. Their bytes go up ahead of
the commit, which keeps memory bounded however much one commit holds.
"""

import contextlib
import math
import os
import posixpath
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

from collector import _fork
from collector._types import StorageOptions
from collector.errors import CollectorError, StorageError
from collector.storage.folder import Buffer, Pin, as_pieces
from collector.storage.hub import HubStore
from collector.storage.remote import RemoteFolder
from collector.storage.store import spooled

#: The Hub checks each file of a commit, and gives up on a commit after a minute.
FILES_IN_A_COMMIT = 250
#: Smaller files go up together, since each upload takes calls of the API.
UPLOAD_BYTES = 2**26


class _Staged:
    """The changes that wait for a commit. A pickled or forked copy starts empty."""

    def __init__(self) -> None:
        self._after_fork()
        _fork.watch(self)

    def _after_fork(self) -> None:
        self.lock = threading.RLock()
        #: How many `batch` blocks are open, and when their changes are next committed.
        self.batches, self.due = 0, -math.inf
        #: By path, the store's `addition`, or None for a deletion.
        self.changes: dict[str, Any] = {}
        #: The sizes of the additions that have not gone up.
        self.held: dict[str, int] = {}
        #: By path, the names that each folder will have after the commit.
        self.entries: dict[str, set[str]] = {}
        self.tags: list[tuple[HubFolder, str]] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Staged, ()


class HubFolder(RemoteFolder):
    """Shares its staged changes with its children."""

    commit_seconds = 300.0
    most_files = 10_000

    def __init__(self, url: str, options: StorageOptions = None) -> None:
        super().__init__(url, options)
        self._staged = _Staged()
        self._pin: Pin | None = None

    def pin(self, like: Pin | None = None) -> Pin | None:
        if self._pin is None:
            store, path = self._find("")
            self._pin = like or self._attempt("open", "", lambda: store.pin(path))
        return self._pin

    def _find(self, name: str) -> tuple[HubStore, str]:
        store, path = super()._find(name)
        if self._pin and f"{path}/".startswith(f"{self._pin[0]}/"):
            path = self._pin[1] + path.removeprefix(self._pin[0])
        return cast(HubStore, store), path

    def _find_to_read(self, name: str) -> tuple[HubStore, str]:
        store, path = self._find(name)
        if self._staged.batches:
            with self._staged.lock:
                if any(f"{changed}/".startswith(f"{path}/") for changed in self._staged.changes):
                    self._commit()
        return store, path

    def publish(self, name: str, data: Buffer | Iterable[Buffer]) -> None:
        if not self._staged.batches:
            return super().publish(name, data)
        self.stage(name, data)
        self.commit()

    def remove(self, name: str) -> None:
        if not self._staged.batches:
            return super().remove(name)
        with (staged := self._staged).lock:
            path = self._make_room(name)
            staged.changes[path] = None
            staged.held.pop(path, None)
            staged.entries.get(posixpath.dirname(path), set()).discard(name)
            self.commit()

    def stage(self, name: str, data: Buffer | Iterable[Buffer]) -> None:
        staged, store = self._staged, self._find(name)[0]
        with spooled(as_pieces(data)) as spool, staged.lock:
            path, size = self._make_room(name), os.path.getsize(spool)
            entries = self._entries_with_room_for(name)
            content = Path(spool).read_bytes() if size < UPLOAD_BYTES else spool
            addition = self._attempt("write", name, lambda: store.addition(path, content))
            before = dict(staged.changes), dict(staged.held)
            staged.changes[path], staged.held[path] = addition, size
            try:
                if sum(staged.held.values()) >= UPLOAD_BYTES:
                    self._upload()
            except BaseException:
                staged.changes, staged.held = before  # The spool is about to go.
                raise
            entries.add(name)

    def _make_room(self, name: str) -> str:
        """Prepare for a change to this file, and return its path."""
        self._writing = True
        self._versions.pop(name, None)
        if len(self._staged.changes) >= FILES_IN_A_COMMIT:
            self._commit()
        return self._find(name)[1]

    def _entries_with_room_for(self, name: str) -> set[str]:
        """The Hub would refuse the whole commit, and with it the files that do fit."""
        staged, (store, path) = self._staged, self._find("")
        if path not in staged.entries:
            staged.entries[path] = self._attempt("list", "", lambda: store.entries(path))
        if len(entries := staged.entries[path]) >= self.most_files and name not in entries:
            self._commit()
            raise StorageError(
                f"Cannot write {self.where(name)}: the Hub takes at most {self.most_files:,} files "
                f'in a folder. Go on in another folder; format="parquet" (--format parquet) puts '
                f"many episodes into a file."
            )
        return entries

    def _upload(self) -> None:
        staged, store = self._staged, self._find("")[0]
        additions = {path: staged.changes[path] for path in staged.held}
        for path in self._attempt("write to", "", lambda: store.upload(additions)):
            del staged.held[path]
        if sum(staged.held.values()) >= UPLOAD_BYTES:  # The Hub wants these inside the commit.
            self._commit()

    def commit(self) -> None:
        with self._staged.lock:
            if not self._staged.batches or time.monotonic() >= self._staged.due:
                self._commit()

    def _commit(self) -> None:
        if (staged := self._staged).changes:
            self._writing, store = True, self._find("")[0]
            self._attempt("write to", "", lambda: store.commit(staged.changes))
            staged.changes, staged.held, staged.entries = {}, {}, {}
            staged.due = time.monotonic() + self.commit_seconds

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        with self._staged.lock:
            if not self._staged.batches:
                self._staged.due = -math.inf
            self._staged.batches += 1
        try:
            yield
        except BaseException:
            with contextlib.suppress(CollectorError):  # Keep what is done; this error says more.
                self._end_batch()
            raise
        for folder, name in self._end_batch():
            folder.tag_version(name)

    def _end_batch(self) -> list[tuple["HubFolder", str]]:
        """Returns the tags that have waited for this."""
        with (staged := self._staged).lock:
            staged.batches -= 1
            if staged.batches:
                return []
            tags, staged.tags = staged.tags, []
            self._commit()
            return tags

    def tag_version(self, name: str) -> None:
        if self._staged.batches:
            return self._staged.tags.append((self, name))
        self._writing, (store, path) = True, self._find("")
        self._attempt(f"set the tag {name} on", "", lambda: store.tag(path, name))
