"""The queue and the background thread that turn chunks into published shards."""

import math
import multiprocessing
import multiprocessing.util
import numbers
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from collector import _args, _exit, _fork
from collector._types import PathOrUrl, StorageOptions
from collector.dataset.write import admission
from collector.dataset.write.draft import Chunk, Draft
from collector.errors import UsageError
from collector.formats.base import BuildOptions
from collector.formats.registry import format_named
from collector.schema.columns import Column
from collector.storage.folder import Folder
from collector.storage.locate import locate
from collector.storage.pool import Pool

DEFAULT_SHARD_BYTES = 2**26
DEFAULT_PART_BYTES = 2**26
DEFAULT_FLUSH_SECONDS = 2.0
QUEUE_BYTES = 2**26
_BEHIND_BYTES = 2**23
_YIELD_SECONDS = 0.0004
#: Small episodes are encoded together, about this much at a time on each thread.
_GROUP_BYTES = 2**22
_GROUP_CHUNKS = 4096
_RETRY_SECONDS = 1.0
_IDLE_SECONDS = 1.0


class _Sealed(NamedTuple):
    name: str
    data: bytes


class Publisher:
    """Takes chunks, and publishes each once and in order.

    Whatever fails, a chunk stays in the queue, in the draft or in the sealed shard until it is on
    disk. The thread does all the work, so that Ctrl-C in the caller never interrupts a step of it.
    A pickled or forked copy starts empty.
    """

    def __init__(
        self,
        path: PathOrUrl | Folder,
        format: str | None = None,
        *,
        compression: str | None = None,
        shard_bytes: int = DEFAULT_SHARD_BYTES,
        flush_seconds: float | None = None,
        block_rows: int | None = None,
        threads: int | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if flush_seconds is not None and not (
            isinstance(flush_seconds, numbers.Real) and flush_seconds >= 0
        ):
            raise UsageError(f"flush_seconds must be 0 or more seconds, got {flush_seconds!r}.")
        self._flush_seconds = flush_seconds
        self.shard_bytes = _args.whole_number("shard_bytes", shard_bytes)
        self.queue_bytes = QUEUE_BYTES
        if block_rows is not None:
            block_rows = _args.whole_number("block_rows", block_rows)
        threads = min(4, _args.usable_cores()) if threads is None else threads
        pool = Pool(_args.whole_number("threads", threads))
        self.folder = locate(path, storage_options)
        if format is not None:
            format_named(format).codec(compression)
        self.folder.create()
        self.format = (
            admission.existing_format(self.folder) if format is None else format_named(format)
        )
        self.options = BuildOptions(self.format.codec(compression), block_rows, pool)
        self._begin()

    def _begin(self) -> None:
        self.format.container.builder  # noqa: B018  (imports the format's library now, not in mid-episode)
        self._admission = admission.Admission(self.folder)
        self._hinted = self.format.many_episodes
        self._after_fork()
        _fork.watch(self)

    def __getstate__(self) -> dict[str, Any]:
        kept = ("folder", "format", "options", "shard_bytes", "queue_bytes", "_flush_seconds")
        return {name: getattr(self, name) for name in kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._begin()

    def _after_fork(self) -> None:
        _busy.discard(self)
        #: A failure of the thread that the caller has not seen yet. `check` raises it.
        self.error: Exception | None = None
        #: Whether `check` has anything to do.
        self.alert, self._yield_at = False, 0.0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._delay: float | None = None
        self._queue: deque[Chunk] = deque()
        self._queued_bytes = 0
        self._wake_bytes = min(_GROUP_BYTES, self.shard_bytes) if self.format.many_episodes else 0
        self._draft: Draft | None = None
        self._sealed: _Sealed | None = None
        # Chunks are numbered from 1. These are the last numbers to have reached each stage.
        self._numbered = self._taken = self._drafted = self._published = self._wanted = 0
        self._due = math.inf
        self._failure: Exception | None = None
        self._retry_at = 0.0
        self._reported = False

    @property
    def delay(self) -> float:
        """`flush_seconds`, or its default in this process."""
        if self._delay is None:
            self._delay = self._choose_delay()
        return self._delay

    def admit(self, columns: Sequence[Column]) -> tuple[Column, ...]:
        """Return the `columns` for a chunk, or raise if the folder holds others."""
        return self._admission.admit(columns)

    def submit(self, chunk: Chunk) -> None:
        """Queue a chunk, and wait as `wait_for_room` does."""
        self.enqueue(chunk)
        self.wait_for_room()

    def enqueue(self, chunk: Chunk, *, hold: bool = False, since: float | None = None) -> None:
        """Queue a chunk; this never blocks or fails.

        With `hold` it stays in the queue, for `retract`, until `release` or until it is due.
        `since` is the `time.monotonic()` at which its first episode ended, if not just now.
        """
        due = (time.monotonic() if since is None else since) + self.delay
        pieces = [chunk] if len(chunk.parts) == 1 else self._cut(chunk)
        with self._changed:
            was_empty = not self._queue
            for piece in pieces:
                self._numbered += 1
                piece.number, piece.due, piece.held = self._numbered, due, hold
                self._queue.append(piece)
                self._queued_bytes += piece.nbytes
            _busy.add(self)
            if self._queued_bytes > _BEHIND_BYTES:
                self.alert = True
            if was_empty or self._queued_bytes >= self._wake_bytes:
                self._wake()

    def wait_for_room(self) -> None:
        """Wait for room in the queue, or with `flush_seconds=0` for the disk; raise any failure."""
        if self._delay == 0:
            self.flush()
        elif self._queued_bytes > self.queue_bytes:
            with self._changed:
                while self._queued_bytes > self.queue_bytes and len(self._queue) > 1:
                    if self._failure is not None:
                        self._raise(self._failure)
                    self._wait()
        if not self._hinted and self._admission.files + self._numbered > admission.MANY_FILES:
            self._hinted = True
            admission.hint_at_other_formats(self.folder)

    def check(self) -> None:
        """Raise a failure of the thread, and let it have the GIL if it has fallen behind.

        Beside busy Python code, it waits 5 ms whenever it wants the GIL back. The queue would fill,
        and one step would wait for a whole episode.
        """
        self.alert = behind = self._queued_bytes > _BEHIND_BYTES
        if (error := self.error) is not None:
            self._raise(error)
        if behind and time.monotonic() >= self._yield_at:
            time.sleep(0)
            self._yield_at = time.monotonic() + _YIELD_SECONDS

    def release(self, chunk: Chunk) -> None:
        chunk.held = False
        if self._queued_bytes >= self._wake_bytes:
            with self._changed:
                self._changed.notify_all()

    def retract(self, chunk: Chunk) -> bool:
        """Take back the newest chunk, unless it is already on its way."""
        with self._changed:
            if not self._queue or self._queue[-1] is not chunk:
                return False
            if chunk.number <= max(self._taken, self._wanted):
                return False
            self._queued_bytes -= self._queue.pop().nbytes
            return True

    def flush(self) -> None:
        """Publish everything that is queued, trying again if an earlier attempt failed."""
        with self._changed:
            wanted = self._wanted = self._queue[-1].number if self._queue else self._drafted
            self._failure, self._retry_at = None, 0.0
            while self._published < wanted:
                self._wait()
                if self._failure is not None:
                    self._raise(self._failure)
            self.error = None

    def close(self) -> None:
        """Flush, and let the threads end. The publisher can still be used."""
        self.flush()
        self.options.pool.close()

    def _choose_delay(self) -> float:
        """Workers end without running `atexit`, or are killed, so they cannot leave work behind."""
        worker = _fork.forked() or multiprocessing.parent_process() is not None
        if self._flush_seconds is None:
            return 0.0 if worker else DEFAULT_FLUSH_SECONDS
        if worker:
            multiprocessing.util.Finalize(None, flush_at_exit, exitpriority=0)
        return float(self._flush_seconds)

    def _cut(self, chunk: Chunk) -> list[Chunk]:
        """Halve a chunk of several parts until each piece can go into one shard."""
        most = _GROUP_CHUNKS * 4 if self.format.many_episodes else 1
        count = len(chunk.parts)
        if count == 1 or (count <= most and chunk.nbytes <= self.shard_bytes):
            return [chunk]
        return [piece for half in chunk.take(count // 2) for piece in self._cut(half)]

    def _raise(self, error: Exception) -> None:
        self.error, self._reported = None, True
        raise error

    def _wake(self) -> None:
        self._changed.notify_all()
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._run, name="collector-writer", daemon=True)
            try:
                self._thread.start()
            except RuntimeError:  # The interpreter is exiting; `_wait` does the work instead.
                self._thread = None

    def _wait(self) -> None:
        self._wake()
        if self._thread is None:
            self._advance()
        else:
            self._changed.wait(1.0)

    def _run(self) -> None:
        while True:
            with self._changed:
                while (pause := self._pause()) > 0:
                    if self._queue or self._published < self._drafted:
                        self._changed.wait(min(pause, 3600.0))
                        continue
                    _busy.discard(self)
                    if not self._changed.wait(_IDLE_SECONDS) and not self._queue:
                        self._thread = None
                        return
            self._advance()

    def _pause(self) -> float:
        """Seconds until there is something to do."""
        now, queue = time.monotonic(), self._queue
        if now < self._retry_at:
            return self._retry_at - now
        due = min(self._due, queue[0].due if queue else math.inf)
        if now >= due and self._wanted <= self._published:
            self._wanted = queue[-1].number if queue else self._drafted
        if self._sealed is not None or self._wanted > self._published:
            return 0
        if queue and self._queued_bytes >= self._wake_bytes and not self._waits(queue[0]):
            return 0
        return due - now

    def _waits(self, chunk: Chunk) -> bool:
        return chunk.held and chunk is self._queue[-1] and chunk.number > self._wanted

    def _advance(self) -> None:
        """Do one step: publish the sealed shard, or add a group to the draft, or seal it."""
        try:
            if self._sealed is not None:
                self._publish(self._sealed)
            elif not self._add_group() and self._draft is not None:
                self._sealed, self._draft = _Sealed(*self._draft.finish()), None
        except Exception as error:
            with self._changed:
                self.error = self._failure = error
                self.alert = True
                self._retry_at = time.monotonic() + _RETRY_SECONDS
                self._changed.notify_all()

    def _add_group(self) -> bool:
        """Returns False if the draft is to be sealed."""
        with self._changed:
            draft = self._draft
            if draft is not None and self._published < self._wanted <= self._drafted:
                return False
            if not self._queue or self._waits(self._queue[0]):
                return True
            first = self._queue[0]
            if draft is not None and (draft.full(self.shard_bytes) or not draft.accepts(first)):
                return False
            groups = self._next_groups(self.shard_bytes - (draft.size if draft else 0))
            self._taken = groups[-1][-1].number
        draft = draft or Draft(self.format, first.columns, self.options)
        draft.add(*groups)
        with self._changed:
            size = sum(self._queue.popleft().nbytes for group in groups for _ in group)
            self._queued_bytes = self._queued_bytes - size if self._queue else 0
            self._draft, self._drafted, self._due = draft, self._taken, min(self._due, first.due)
            self._wake_bytes = min(self._wake_bytes, self.shard_bytes - draft.size)
            self._failure = None
            self._changed.notify_all()
        return not draft.full(self.shard_bytes)

    def _next_groups(self, room: int) -> list[list[Chunk]]:
        """The first chunks of the queue, up to about `room` bytes, as `Draft.add` takes them."""
        most = self.options.pool.threads if self.format.container.builder.side_by_side else 1
        first = self._queue[0]
        groups, size, total = [[first]], first.nbytes, first.nbytes
        for chunk in islice(self._queue, 1, _GROUP_CHUNKS if self.format.many_episodes else 1):
            if total >= room or chunk.columns is not first.columns or self._waits(chunk):
                break
            if size >= _GROUP_BYTES:
                if len(groups) == most:
                    break
                groups, size = [*groups, []], 0
            groups[-1].append(chunk)
            size, total = size + chunk.nbytes, total + chunk.nbytes
        return groups

    def _publish(self, sealed: _Sealed) -> None:
        if self._reported:  # The caller knows of the failure, so a vanished folder may come back.
            self.folder.create()
        self.folder.publish(sealed.name, sealed.data)
        with self._changed:
            self._sealed, self._published, self._due = None, self._drafted, math.inf
            self._failure, self._reported = None, False
            if self.format.many_episodes:
                self._wake_bytes = min(_GROUP_BYTES, self.shard_bytes)
            self._changed.notify_all()


#: Publishers with unpublished chunks. This keeps them alive until those are on disk.
_busy: set[Publisher] = set()


def flush_at_exit() -> None:
    for publisher in list(_busy):
        try:
            publisher.flush()
        except Exception as error:
            print(f"collector: episodes were not saved at exit: {error}", file=sys.stderr)


_exit.register(_exit.Stage.PUBLISH, flush_at_exit)
