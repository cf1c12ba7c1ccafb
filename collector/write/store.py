"""The shards that are on their way into a folder."""

import math
import threading
from collections.abc import Callable
from typing import NamedTuple, cast

from collector.errors import StorageError
from collector.formats.base import BuildOptions
from collector.formats.registry import Format
from collector.schema.records import Part
from collector.storage.folder import Buffer, Folder
from collector.write.chunk import Chunk
from collector.write.draft import Draft

OnPublished = Callable[[str, list[Part]], object]


class _Sealed(NamedTuple):
    name: str
    data: list[Buffer]
    parts: list[Part]
    last_chunk: int


class ShardStore:
    """Moves rows through four stages. A step that fails changes nothing, and can be repeated.

    1. `encode` adds chunks to the draft.
    2. `seal` turns the draft into the bytes of a file.
    3. `stage` gives that file to the folder. On a disk or an object store, it is then there.
    4. `commit` counts the staged files as published. On the Hub, it also makes them appear.

    The publisher decides when. One thread may `stage` and `commit` while another does `encode`.
    `lock` is the publisher's, which reads the attributes under it.
    """

    def __init__(
        self, folder: Folder, format: Format, options: BuildOptions, lock: threading.Lock
    ) -> None:
        self._folder, self._format, self._options, self._lock = folder, format, options, lock
        self.draft: Draft | None = None
        #: The size of the draft after the latest `encode`.
        self.draft_bytes = 0
        self.sealed: _Sealed | None = None
        self._staged: list[_Sealed] = []
        #: The numbers of the last chunk that was encoded, and of the last that was published.
        self.last_encoded = self.last_published = 0
        #: When the oldest rows must be published that are waiting for a `seal` or a `commit`.
        self.due = math.inf
        #: Set once the caller has seen a failure. Only then is a vanished folder made again.
        self.may_recreate_folder = False
        #: Called with the name and the parts of each shard that is published.
        self.listeners: list[OnPublished] = []

    def encode(self, groups: list[list[Chunk]]) -> list[tuple[Chunk, Exception]]:
        """Add chunks to the draft. Return the parts that could not be encoded, with the errors.

        `note_encoded` must follow.
        """
        try:
            draft = self.draft or Draft(self._format, groups[0][0].columns, self._options)
            draft.add(*groups)
            self.draft, self.draft_bytes = draft, draft.size
            return []
        except Exception as error:
            chunks = [chunk for group in groups for chunk in group]
            if len(chunks) == 1 and len(chunks[0].parts) == 1:
                return [self._refused(chunks[0], error)]
        if len(chunks) == 1:
            chunks = list(chunks[0].halves())
        middle = len(chunks) // 2
        return self.encode([chunks[:middle]]) + self.encode([chunks[middle:]])

    def _refused(self, chunk: Chunk, cause: Exception) -> tuple[Chunk, Exception]:
        error = StorageError(
            f"Episode {chunk.parts[0].id} could not be encoded for {self._folder.path} "
            f"({type(cause).__name__}: {cause}). The others are stored without it. It stays in "
            f"memory, and flush() tries it again."
        )
        error.__cause__ = cause
        return Chunk(chunk.columns, chunk.arrays, chunk.parts), error

    def note_encoded(self, groups: list[list[Chunk]]) -> None:
        """Count these chunks as encoded. Called under the lock, as they leave the queue."""
        self.last_encoded = groups[-1][-1].number
        if self.draft is not None:
            self.due = min(self.due, groups[0][0].due)
        elif self.sealed is None and not self._staged:  # All were refused, and nothing else waits.
            self.last_published = self.last_encoded

    def seal(self) -> None:
        draft = cast(Draft, self.draft)
        sealed = _Sealed(*draft.finish(), draft.parts, self.last_encoded)
        with self._lock:
            self.sealed, self.draft, self.draft_bytes = sealed, None, 0
            if not self._folder.commit_seconds:  # A sealed shard is published at once.
                self.due = math.inf

    def stage(self) -> None:
        sealed = cast(_Sealed, self.sealed)
        if self.may_recreate_folder:
            self._folder.create()
        self._folder.stage(sealed.name, sealed.data)
        with self._lock:
            self._staged.append(sealed._replace(data=[]))
            self.sealed = None

    @property
    def last_staged(self) -> int:
        """The number of the last chunk that a `commit` would publish, if no shard is sealed."""
        if not self._staged:
            return self.last_published
        # Without a draft, any chunks after the last staged shard were refused.
        return self.last_encoded if self.draft is None else self._staged[-1].last_chunk

    def commit(self) -> None:
        self._folder.commit()
        with self._lock:
            for shard in self._staged:
                for listener in self.listeners:
                    listener(shard.name, shard.parts)
            self.last_published = self.last_staged
            self._staged, self.may_recreate_folder = [], False
            if self.draft is None:
                self.due = math.inf
