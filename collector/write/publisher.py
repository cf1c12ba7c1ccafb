"""The queue and the background thread that turn chunks into published shards."""

import math
import multiprocessing.util
import numbers
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

from collector import _args, _exit, _fork, _sigterm
from collector._threads import Waiters, start_thread
from collector._types import PathOrUrl, StorageOptions
from collector.errors import StorageError, UsageError
from collector.formats.base import BuildOptions
from collector.formats.frames.codec import Codecs, check_codecs, chosen_codecs
from collector.formats.registry import format_named
from collector.schema.columns import Column
from collector.schema.records import Part
from collector.storage.folder import Buffer, Folder
from collector.storage.locate import locate
from collector.storage.pool import Pool, shard_threads
from collector.write import admission, grouping
from collector.write.draft import Chunk, Draft

DEFAULT_SHARD_BYTES = 2**26
DEFAULT_PART_BYTES = 2**26
DEFAULT_FLUSH_SECONDS = 2.0
QUEUE_BYTES = 2**26
_BEHIND_BYTES = 2**23
_YIELD_SECONDS = 0.0004
_RETRY_SECONDS = 1.0
_IDLE_SECONDS = 1.0


def default_flush_seconds(folder: Folder) -> float:
    return max(DEFAULT_FLUSH_SECONDS, folder.commit_seconds)


class _Sealed(NamedTuple):
    name: str
    data: list[Buffer]
    parts: list[Part]
    #: The number of its last chunk.
    number: int


class Publisher:
    """Takes chunks, and publishes each once and in order.

    Whatever fails, a chunk stays in the queue, in the draft or in the sealed shard until it is on
    disk; one that cannot be encoded is set aside until the next `flush`. The thread does all the
    work, so that Ctrl-C in the caller never interrupts a step of it. A pickled or forked
    copy starts empty.
    """

    def __init__(
        self,
        path: PathOrUrl | Folder,
        format: str | None = None,
        *,
        compression: str | None = None,
        codecs: Codecs = None,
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
        threads = shard_threads() if threads is None else threads
        pool = Pool(_args.whole_number("threads", threads, 1, _args.MAX_THREADS))
        chosen = chosen_codecs(codecs)
        self.folder = locate(path, storage_options)
        if format is not None:
            format_named(format).codec(compression)
        self.folder.create()
        self.format = (
            admission.existing_format(self.folder) if format is None else format_named(format)
        )
        self.options = BuildOptions(self.format.codec(compression), block_rows, pool, chosen)
        self._begin()

    def _begin(self) -> None:
        self.format.container.builder  # noqa: B018  (imports the format's library now, not in mid-episode)
        self._admission = admission.Admission(self.folder)
        self._hinted = self.format.many_episodes
        #: The buffers whose running episodes SIGTERM ends, by calling their `finish`.
        self.buffers = weakref.WeakSet[Any]()
        self._after_fork()
        _fork.watch(self)
        self._guard()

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
        #: Whether `check` has anything to do. A forked copy is guarded from its first use on.
        self.alert, self._guarded, self._yield_at = True, False, 0.0
        #: Called on the thread with the name and the parts of each shard that it has published.
        self.on_published: list[Callable[[str, list[Part]], object]] = []
        self._on_queued: list[Callable[[Chunk], object]] = []
        self._lock = threading.Lock()
        self._callers, self._sleeper = Waiters(), Waiters()
        self._running = False
        self._alarm: tuple[float, Callable[[], object]] | None = None
        self._set_aside: list[tuple[Chunk, Exception]] = []
        self._delay: float | None = None
        self._queue: deque[Chunk] = deque()
        self._queued_bytes = 0
        self._group_bytes = (
            min(grouping.GROUP_BYTES, self.shard_bytes) if self.format.many_episodes else 0
        )
        self._wake_bytes = self._group_bytes
        self._draft: Draft | None = None
        self._sealed: _Sealed | None = None
        #: Shards that the folder holds for its next commit, without their data.
        self._staged: list[_Sealed] = []
        self._storing = False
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
        check_codecs(self.options.codecs, columns)
        return self._admission.admit(columns)

    def submit(self, chunk: Chunk) -> None:
        """Queue a chunk, and wait as `wait_for_room` does."""
        self.enqueue(chunk)
        self.wait_for_room()

    def enqueue(self, chunk: Chunk, *, hold: bool = False, since: float | None = None) -> None:
        """Queue a chunk, unless it has been queued before; this never blocks or fails.

        With `hold` it stays in the queue, for `retract`, until `release` or until it is due.
        `since` is the `time.monotonic()` at which its first episode ended, if not just now.
        """
        due = (time.monotonic() if since is None else since) + self.delay
        pieces = grouping.cut(chunk, self.format, self.shard_bytes)
        with self._lock:
            if not chunk.number:
                for listener in self._on_queued:
                    listener(chunk)
                self._append(chunk, pieces, due, hold)

    def _append(self, chunk: Chunk, pieces: list[Chunk], due: float, hold: bool) -> None:
        number, size = self._numbered, self._queued_bytes
        for piece in pieces:
            number, size = number + 1, size + piece.nbytes
            piece.due, piece.held = due, hold
            if piece is not chunk:
                piece.number = number
        if not self._queue or size >= self._wake_bytes:
            self._wake()
        if size > _BEHIND_BYTES:
            self.alert = True
        # Python handles a signal only at a call or a jump, so these two lines are one step.
        chunk.number, self._numbered, self._queued_bytes = number, number, size
        self._queue += pieces

    def call_at(self, moment: float, call: Callable[[], object]) -> None:
        """Have the thread make one call at that `time.monotonic()`, in place of any earlier one."""
        with self._lock:
            self._wake()
            self._alarm = moment, call

    def cancel_call(self) -> None:
        with self._lock:
            self._sleeper.wake()
            self._alarm = None

    def report_to(
        self,
        on_queued: Callable[[Chunk], object],
        on_published: Callable[[str, list[Part]], object],
        later_chunks: bool,
    ) -> bool:
        """Name the chunks that are queued now or also later, and every shard that is published.

        Returns whether there are others, which only a `flush` brings to the folder.
        """
        with self._lock:
            for chunk in self._queue:
                on_queued(chunk)
            if later_chunks:
                self._on_queued.append(on_queued)
            self.on_published.append(on_published)
            return self._drafted > self._published

    def wait_for_room(self) -> None:
        """Wait for room in the queue, or with `flush_seconds=0` for the disk; raise any failure."""
        if self._delay == 0:
            self.flush()
        elif self._queued_bytes > self.queue_bytes:
            self._wait(lambda: self._queued_bytes <= self.queue_bytes or len(self._queue) <= 1)
        if not self._hinted and self._admission.files + self._numbered > admission.MANY_FILES:
            self._hinted = True
            admission.hint_at_other_formats(self.folder)

    def check(self) -> None:
        """Raise a failure of the thread, and let it have the GIL if it has fallen behind.

        Beside busy Python code, it waits 5 ms whenever it wants the GIL back. The queue would fill,
        and one step would wait for a whole episode. After SIGTERM, this does not return.
        """
        if not self._guarded:
            self._guard()
        behind = self._queued_bytes > _BEHIND_BYTES
        self.alert = behind or _sigterm.received
        _sigterm.hold()
        if (error := self.error) is not None:
            self._raise(error)
        if behind and time.monotonic() >= self._yield_at:
            time.sleep(0)
            self._yield_at = time.monotonic() + _YIELD_SECONDS

    def release(self, chunk: Chunk) -> None:
        chunk.held = False
        if self._queued_bytes >= self._wake_bytes:
            with self._lock:
                self._sleeper.wake()

    def retract(self, chunk: Chunk) -> bool:
        """Take back the newest chunk, unless it is already on its way. It can be queued again."""
        with self._lock:
            if not self._queue or self._queue[-1] is not chunk:
                return False
            if chunk.number <= max(self._taken, self._wanted):
                return False
            chunk.number, self._queued_bytes = 0, self._queued_bytes - chunk.nbytes
            del self._queue[-1]
            return True

    def flush(self) -> None:
        """Publish everything that is queued, trying again if an earlier attempt failed."""
        with self._lock:
            while self._set_aside:
                if not (chunk := self._set_aside[0][0]).number:
                    self._append(chunk, [chunk], 0.0, False)
                del self._set_aside[0]
            wanted = self._wanted = self._queue[-1].number if self._queue else self._drafted
            self._failure, self._retry_at = None, 0.0
        self._wait(lambda: self._published >= wanted)
        self.error = None
        for _, error in self._set_aside[:1]:
            raise error

    def close(self) -> None:
        """Flush, and let the threads end. The publisher can still be used."""
        self.flush()
        self.options.pool.close()
        self.alert, self._guarded = True, False
        _sigterm.release(self)

    def _guard(self) -> None:
        _sigterm.guard(self, Publisher._end_episodes, lambda own: setattr(own, "alert", True))
        self._guarded = True

    def _end_episodes(self) -> None:
        """After SIGTERM everything is due, so the thread publishes even if a callback hangs."""
        with self._lock:
            self._sleeper.wake()
        for buffer in list(self.buffers):
            _sigterm.attempt(buffer.finish)

    def _choose_delay(self) -> float:
        """Workers end without running `atexit`, or are killed, so they cannot leave work behind."""
        worker = _fork.in_worker()
        if self._flush_seconds is None:
            return 0.0 if worker else default_flush_seconds(self.folder)
        if worker:
            multiprocessing.util.Finalize(None, flush_at_exit, exitpriority=0)
        return float(self._flush_seconds)

    def _raise(self, error: Exception) -> None:
        self.error, self._reported = None, True
        raise error

    def _wake(self) -> bool:
        """Called under the lock. False if the interpreter is exiting, and starts no thread."""
        _busy.add(self)
        self._sleeper.wake()
        try:
            if not self._running:
                start_thread(self._run, "collector-writer")
        except RuntimeError:
            return False
        return True

    def _wait(self, done: Callable[[], bool]) -> None:
        while True:
            with self._lock:
                if done():
                    return
                if self._failure is not None:
                    self._raise(self._failure)
                changed = self._callers.add() if self._wake() else None
            if changed is None:
                self._attempt(self._advance)
            else:
                changed.acquire(timeout=1.0)

    def _run(self) -> None:
        with self._lock:
            if self._running:
                return
            self._running = True
        rested = False
        while True:
            with self._lock:
                call: Callable[[], object] = self._advance
                alarm, pause = self._alarm, self._pause()
                if alarm is not None and (left := alarm[0] - time.monotonic()) <= 0:
                    self._alarm, pause, call = None, 0, alarm[1]
                elif alarm is not None:
                    pause = min(pause, left)
                idle = not (alarm or self._queue or self._published < self._drafted)
                if idle and not self._set_aside:
                    _busy.discard(self)
                if idle and rested:
                    self._running = False
                    return
                woken = self._sleeper.add() if idle or pause > 0 else None
            if woken is None:
                self._attempt(call)
                rested = False
            else:
                rested = not woken.acquire(timeout=_IDLE_SECONDS if idle else min(pause, 3600.0))

    def _pause(self) -> float:
        """Seconds until there is something to do."""
        now, queue = time.monotonic(), self._queue
        if now < self._retry_at:
            return self._retry_at - now
        draft = self._draft
        if self._storing:
            has_room = draft is None or 2 * draft.size < self.shard_bytes
            behind = self._queued_bytes > _BEHIND_BYTES and not self._waits(queue[0])
            fits = behind and has_room and (draft is None or draft.accepts(queue[0]))
            return 0 if fits and self._wanted <= self._published else math.inf
        due = min(self._due, queue[0].due if queue else math.inf)
        if (now >= due or _sigterm.received) and self._wanted <= self._published:
            self._wanted = queue[-1].number if queue else self._drafted
        if self._sealed is not None or self._wanted > self._published:
            return 0
        if draft is not None and draft.full(self.shard_bytes):
            return 0
        enough = min(self._wake_bytes, self.queue_bytes)
        if queue and self._queued_bytes >= enough and not self._waits(queue[0]):
            return 0
        return due - now

    def _waits(self, chunk: Chunk) -> bool:
        return chunk.held and chunk is self._queue[-1] and chunk.number > self._wanted

    def _attempt(self, call: Callable[[], object]) -> None:
        try:
            call()
        except Exception as error:
            with self._lock:
                self.error = self._failure = error
                self.alert = True
                self._retry_at = time.monotonic() + _RETRY_SECONDS
                self._callers.wake()

    def _advance(self) -> None:
        """Publish the sealed shard, or add a group to the draft. Seal a draft that is complete."""
        if self._sealed is not None and not self._storing:
            return self._publish()
        if self._staged and not self._storing and self._is_all_staged():
            return self._commit()
        if self._add_group() or (draft := self._draft) is None:
            return
        if self._storing or self._sealed is not None:
            return
        self._sealed = _Sealed(*draft.finish(), draft.parts, self._drafted)
        self._draft, self._wake_bytes = None, self._group_bytes
        if not self.folder.commit_seconds:
            self._due = math.inf
        if self._wanted <= self._published and self._running and self.format.many_episodes:
            self._storing = True
            try:
                start_thread(self._publish_aside, "collector-store")
            except RuntimeError:  # The interpreter is exiting.
                self._storing = False

    def _publish_aside(self) -> None:
        """A shard that filled up is stored on a second thread, while the next one is encoded."""
        self._attempt(self._publish)
        with self._lock:
            self._storing = False
            self._sleeper.wake()

    def _add_group(self) -> bool:
        """Returns False if the draft is to be sealed."""
        with self._lock:
            draft = self._draft
            wanted = self._published < self._wanted <= self._drafted or _sigterm.is_late()
            if draft is not None and (wanted or draft.full(self.shard_bytes)):
                return False
            if not self._queue or self._waits(self._queue[0]):
                return True
            first = self._queue[0]
            if draft is not None and not draft.accepts(first):
                return False
            groups = grouping.next_groups(
                self._queue,
                self.shard_bytes - (draft.size if draft else 0),
                self.format,
                self.options.pool.threads,
                self._waits,
            )
            self._taken = groups[-1][-1].number
        self._encode(groups)
        with self._lock:
            size = sum(self._queue.popleft().nbytes for group in groups for _ in group)
            self._queued_bytes = self._queued_bytes - size if self._queue else 0
            self._drafted = self._taken
            if self._sealed is None:
                self._failure = None
            self._callers.wake()
            if (draft := self._draft) is None:
                if self._sealed is None and not self._staged:
                    self._published = self._drafted
                return True
            self._due = min(self._due, first.due)
            self._wake_bytes = min(self._wake_bytes, self.shard_bytes - draft.size)
        return not draft.full(self.shard_bytes)

    def _encode(self, groups: list[list[Chunk]]) -> None:
        """Add chunks to the draft. If that fails, find the parts at fault and set them aside."""
        try:
            draft = self._draft or Draft(self.format, groups[0][0].columns, self.options)
            draft.add(*groups)
            self._draft = draft
            return
        except Exception as error:
            chunks = [chunk for group in groups for chunk in group]
            if len(chunks) == 1 and len(chunks[0].parts) == 1:
                return self._put_aside(chunks[0], error)
        if len(chunks) == 1:
            chunks = list(chunks[0].take(len(chunks[0].parts) // 2))
        self._encode([chunks[: len(chunks) // 2]])
        self._encode([chunks[len(chunks) // 2 :]])

    def _put_aside(self, chunk: Chunk, cause: Exception) -> None:
        error = StorageError(
            f"Episode {chunk.parts[0].id} could not be encoded for {self.folder.path} "
            f"({type(cause).__name__}: {cause}). The others are stored without it. It stays in "
            f"memory, and flush() tries it again."
        )
        error.__cause__ = cause
        with self._lock:
            self._set_aside.append((Chunk(chunk.columns, chunk.arrays, chunk.parts), error))
            self.error, self.alert = error, True

    def _publish(self) -> None:
        sealed = cast(_Sealed, self._sealed)
        if self._reported:  # The caller knows of the failure, so a vanished folder may come back.
            self.folder.create()
        self.folder.stage(sealed.name, sealed.data)
        with self._lock:
            self._staged.append(sealed._replace(data=[]))
            self._sealed = None
        if not self.folder.commit_seconds:
            self._commit()

    def _is_all_staged(self) -> bool:
        """Whether chunks are wanted in the folder, and only a commit is missing for that."""
        reached = self._drafted if self._draft is None else self._staged[-1].number
        return self._published < self._wanted <= reached

    def _commit(self) -> None:
        self.folder.commit()
        with self._lock:
            for shard in self._staged:
                for listener in self.on_published:
                    listener(shard.name, shard.parts)
            self._published = self._drafted if self._draft is None else self._staged[-1].number
            self._staged = []
            if self._draft is None:
                self._due = math.inf
            self._failure, self._reported = None, False
            self._callers.wake()


#: Publishers with unpublished chunks. This keeps them alive until those are on disk.
_busy: set[Publisher] = set()


def flush_at_exit() -> None:
    for publisher in list(_busy):
        try:
            publisher.flush()
        except Exception as error:
            print(f"collector: episodes were not saved at exit: {error}", file=sys.stderr)


_exit.register(_exit.Stage.PUBLISH, flush_at_exit)
