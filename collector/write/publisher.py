"""The background thread that moves chunks from the queue to the store, and its callers' side."""

import math
import multiprocessing.util
import numbers
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from collector import _args, _exit, _fork, _sigterm
from collector._threads import Waiters, start_thread
from collector._types import PathOrUrl, StorageOptions
from collector.errors import UsageError
from collector.formats.base import BuildOptions
from collector.formats.frames.codec import Codecs, check_codecs, chosen_codecs
from collector.formats.registry import format_named
from collector.schema.columns import Column
from collector.storage.folder import Folder
from collector.storage.locate import locate
from collector.storage.pool import Pool, shard_threads
from collector.write import admission, queue
from collector.write.chunk import Chunk
from collector.write.store import OnPublished, ShardStore

DEFAULT_SHARD_BYTES = 2**26
DEFAULT_PART_BYTES = 2**26
DEFAULT_FLUSH_SECONDS = 2.0
QUEUE_BYTES = 2**26
#: With more than this in the queue, the thread counts as having fallen behind.
_BEHIND_BYTES = 2**23
_YIELD_SECONDS = 0.0004
_RETRY_SECONDS = 1.0
_IDLE_SECONDS = 1.0


def default_flush_seconds(folder: Folder) -> float:
    return max(DEFAULT_FLUSH_SECONDS, folder.commit_seconds)


class Publisher:
    """Publishes each chunk that it is given, once and in order.

    Whatever fails, a chunk stays in the queue or in the store until it is in the folder. One that
    cannot be encoded is set aside until the next `flush`. The thread does all the work, so that
    Ctrl-C in the caller never interrupts a step of it. A pickled or forked copy starts empty.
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
        self._start_in_this_process()

    def _start_in_this_process(self) -> None:
        self.format.container.builder  # noqa: B018  (imports the format's library now, not in mid-episode)
        self._admission = admission.Admission(self.folder)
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
        self._start_in_this_process()

    def _after_fork(self) -> None:
        _busy.discard(self)
        self._lock = threading.Lock()
        self._queue = queue.ChunkQueue(self.format)
        self._store = ShardStore(self.folder, self.format, self.options, self._lock)
        self._delay: float | None = None
        #: The number of the last chunk that is to be published without further waiting.
        self._last_wanted = 0
        #: The calls that the thread is to make, each with its `time.monotonic()`.
        self._timers: dict[Callable[[], object], float] = {}
        #: Whether the thread runs, and whether a second one is writing the sealed shard.
        self._running = self._writing = False
        self._waiting_callers, self._waiting_thread = Waiters(), Waiters()
        #: Why the thread makes no progress, and when it tries again. Those who wait raise it.
        self._failure: Exception | None = None
        self._retry_at = 0.0
        #: An error of the thread that the caller has not seen yet. `check` raises it.
        self._unseen_error: Exception | None = None
        #: Whether `check` has anything to do. A step reads this, which is quicker than the call.
        self.needs_check = True
        #: Whether SIGTERM saves this publisher. A forked copy is guarded from its first `check` on.
        self._guarded = False
        self._yield_at = 0.0

    # What writers call.

    @property
    def delay(self) -> float:
        """`flush_seconds`, or its default in this process."""
        if self._delay is None:
            self._delay = self._choose_delay()
        return self._delay

    def _choose_delay(self) -> float:
        """Workers end without running `atexit`, or are killed, so they cannot leave work behind."""
        worker = _fork.in_worker()
        if self._flush_seconds is None:
            return 0.0 if worker else default_flush_seconds(self.folder)
        if worker:
            multiprocessing.util.Finalize(None, flush_at_exit, exitpriority=0)
        return float(self._flush_seconds)

    def admit(self, columns: Sequence[Column]) -> tuple[Column, ...]:
        """Return the `columns` for a chunk, or raise if the folder holds others."""
        check_codecs(self.options.codecs, columns)
        return self._admission.admit(columns)

    def known_columns(self) -> dict[str, Column]:
        return self._admission.known_columns()

    def submit(self, chunk: Chunk) -> None:
        """Queue a chunk, and wait as `wait_for_room` does."""
        self.enqueue(chunk)
        self.wait_for_room()

    def enqueue(self, chunk: Chunk, *, since: float = math.inf) -> None:
        """Queue a chunk, unless it has been queued before; this never blocks or fails.

        It is due `delay` after now, or after the earlier `time.monotonic()` given as `since`.
        """
        due = min(since, time.monotonic()) + self.delay
        pieces = queue.split_to_fit(chunk, self.format, self.shard_bytes)
        with self._lock:
            if chunk.number:
                return
            for listener in self._queue.listeners:
                listener(chunk)
            # The thread is woken first, so that Ctrl-C cannot leave it asleep beside a chunk.
            nbytes = self._queue.nbytes + chunk.nbytes
            if not self._queue.chunks or nbytes >= self._bytes_worth_encoding():
                self._wake_thread()
            if nbytes > _BEHIND_BYTES:
                self.needs_check = True
            self._queue.append(chunk, pieces, due)

    def wait_for_room(self) -> None:
        """Wait for room in the queue, or with `flush_seconds=0` for the disk; raise any failure."""
        queued = self._queue
        if self._delay == 0:
            self.flush()
        elif queued.nbytes > self.queue_bytes:
            self._wait_until(lambda: queued.nbytes <= self.queue_bytes or len(queued.chunks) <= 1)
        if not self.format.many_episodes:
            self._admission.warn_of_many_files(added=queued.last_number)

    def check(self) -> None:
        """Raise a failure of the thread, and let it have the GIL if it has fallen behind.

        Beside busy Python code, it waits 5 ms whenever it wants the GIL back. The queue would fill,
        and one step would wait for a whole episode. After SIGTERM, this does not return.
        """
        if not self._guarded:
            self._guard()
        behind = self._queue.nbytes > _BEHIND_BYTES
        self.needs_check = behind or _sigterm.received
        _sigterm.hold()
        if (error := self._unseen_error) is not None:
            self._raise(error)
        if behind and time.monotonic() >= self._yield_at:
            time.sleep(0)
            self._yield_at = time.monotonic() + _YIELD_SECONDS

    def flush(self) -> None:
        """Publish everything that is queued, trying again if an earlier attempt failed."""
        with self._lock:
            self._queue.retry_set_aside()
            wanted = self._last_wanted = self._queue.last_number
            self._failure, self._retry_at = None, 0.0
        self._wait_until(lambda: self._store.last_published >= wanted)
        self._unseen_error = None
        for _, error in self._queue.set_aside[:1]:
            raise error

    def close(self) -> None:
        """Flush, and let the threads end. The publisher can still be used."""
        with self._lock:
            self._waiting_thread.wake()
            self._timers = dict.fromkeys(self._timers, 0.0)
        self.flush()
        self.options.pool.close()
        self.needs_check, self._guarded = True, False
        _sigterm.release(self)

    def call_at(self, moment: float, call: Callable[[], object]) -> None:
        """Have the thread make a call once: at that `time.monotonic()`, or at `close`."""
        with self._lock:
            self._wake_thread()
            self._timers[call] = moment

    def report_published(self, listener: OnPublished) -> None:
        """Have the thread call `listener` with the name and the parts of each later shard."""
        self._store.listeners.append(listener)

    def report_unpublished(
        self, on_chunk: Callable[[Chunk], object], on_published: OnPublished, later_chunks: bool
    ) -> bool:
        """Pass the queue's chunks to `on_chunk`, and later ones if asked; and `report_published`.

        Returns whether some unpublished rows were left out, because they are encoded already.
        """
        with self._lock:
            for chunk in self._queue.chunks:
                on_chunk(chunk)
            if later_chunks:
                self._queue.listeners.append(on_chunk)
            self.report_published(on_published)
            return self._store.last_encoded > self._store.last_published

    def _wait_until(self, done: Callable[[], bool]) -> None:
        while True:
            with self._lock:
                if done():
                    return
                if self._failure is not None:
                    self._raise(self._failure)
                progress = self._waiting_callers.add() if self._wake_thread() else None
            if progress is None:  # There is no thread, so the caller does its work.
                self._attempt(self._advance)
            else:
                progress.acquire(timeout=1.0)

    def _raise(self, error: Exception) -> None:
        self._unseen_error, self._store.may_recreate_folder = None, True
        raise error

    def _guard(self) -> None:
        _sigterm.guard(self, save=Publisher._finish_buffers, halt=Publisher._ask_for_check)
        self._guarded = True

    def _ask_for_check(self) -> None:
        self.needs_check = True

    def _finish_buffers(self) -> None:
        """After SIGTERM everything is due, so the thread publishes even if a callback hangs."""
        with self._lock:
            self._waiting_thread.wake()
        for buffer in list(self.buffers):
            _sigterm.attempt(buffer.finish)

    # The thread.

    def _wake_thread(self) -> bool:
        """Called under the lock. False if the interpreter is exiting, and starts no thread."""
        _busy.add(self)
        self._waiting_thread.wake()
        try:
            if not self._running:
                start_thread(self._run, "collector-writer")
        except RuntimeError:
            return False
        return True

    def _run(self) -> None:
        """Work whenever something is due, and end after a while with nothing to publish."""
        with self._lock:
            if self._running:
                return
            self._running = True
        store, slept_through = self._store, False
        while True:
            with self._lock:
                idle = not self._timers and store.last_published == self._queue.last_number
                if idle and not self._queue.set_aside:
                    _busy.discard(self)
                if idle and slept_through:
                    self._running = False
                    return
                job, seconds = (self._advance, _IDLE_SECONDS) if idle else self._next_job()
                woken = self._waiting_thread.add() if seconds > 0 else None
            if woken is None:
                self._attempt(job)
                slept_through = False
            else:
                slept_through = not woken.acquire(timeout=min(seconds, 3600.0))

    def _next_job(self) -> tuple[Callable[[], object], float]:
        """What to do next, and in how many seconds. A timer that is due comes first."""
        now = time.monotonic()
        for call, moment in self._timers.items():
            if moment <= now:
                del self._timers[call]
                return call, 0.0
        next_timer = min(self._timers.values(), default=math.inf)
        return self._advance, min(self._seconds_until_advance(now), next_timer - now)

    def _seconds_until_advance(self, now: float) -> float:
        queued, store, draft = self._queue, self._store, self._store.draft
        if now < self._retry_at:
            return self._retry_at - now
        if self._writing:  # Meanwhile, a long queue may fill up to half of the next shard.
            if self._is_flushing or queued.nbytes <= _BEHIND_BYTES:
                return math.inf
            if draft is None:
                return 0
            has_room = 2 * draft.size < self.shard_bytes and draft.accepts(queued.chunks[0])
            return 0 if has_room else math.inf
        due = min(store.due, queued.due)
        if (now >= due or _sigterm.received) and not self._is_flushing:
            self._last_wanted = queued.last_number
        if self._is_flushing or store.sealed is not None:
            return 0
        if draft is not None and draft.full(self.shard_bytes):
            return 0
        if queued.chunks and queued.nbytes >= min(self._bytes_worth_encoding(), self.queue_bytes):
            return 0
        return due - now

    @property
    def _is_flushing(self) -> bool:
        return self._last_wanted > self._store.last_published

    def _bytes_worth_encoding(self) -> int:
        """Chunks wait in the queue until they make a group, or fill the draft."""
        if not self.format.many_episodes:
            return 0
        return min(queue.GROUP_BYTES, self.shard_bytes - self._store.draft_bytes)

    def _attempt(self, job: Callable[[], object]) -> None:
        try:
            job()
        except Exception as error:
            with self._lock:
                self._unseen_error = self._failure = error
                self.needs_check = True
                self._retry_at = time.monotonic() + _RETRY_SECONDS
                self._waiting_callers.wake()

    def _advance(self) -> None:
        """Do one step of the store's work, at the latest stage that has any."""
        store = self._store
        if not self._writing:
            if store.sealed is not None:
                return self._write()
            if self._is_flushing and self._last_wanted <= store.last_staged:
                return self._commit()
        is_complete = self._fill_draft()
        if is_complete and not self._writing and store.sealed is None:
            store.seal()
            if not self._is_flushing and self._running and self.format.many_episodes:
                self._start_writing()

    def _fill_draft(self) -> bool:
        """Encode the next chunks, unless the draft is complete. Return whether it then is."""
        queued, store = self._queue, self._store
        with self._lock:
            if (draft := store.draft) is not None and (
                draft.full(self.shard_bytes)
                or (self._is_flushing and self._last_wanted <= store.last_encoded)
                or (queued.chunks and not draft.accepts(queued.chunks[0]))
                or _sigterm.is_late()
            ):
                return True
            if not queued.chunks:
                return False
            room = self.shard_bytes - store.draft_bytes
            groups = queued.next_groups(room, self.options.pool.threads)
        refused = store.encode(groups)
        with self._lock:
            queued.remove(groups)
            store.note_encoded(groups)
            if refused:
                queued.set_aside += refused
                self._unseen_error, self.needs_check = refused[-1][1], True
            if store.sealed is None:
                self._failure = None
            self._waiting_callers.wake()
        return store.draft is not None and store.draft.full(self.shard_bytes)

    def _start_writing(self) -> None:
        """Write a shard that filled up on a second thread, while the next one is encoded."""

        def write() -> None:
            self._attempt(self._write)
            with self._lock:
                self._writing = False
                self._waiting_thread.wake()

        self._writing = True
        try:
            start_thread(write, "collector-store")
        except RuntimeError:  # The interpreter is exiting.
            self._writing = False

    def _write(self) -> None:
        self._store.stage()
        if not self.folder.commit_seconds:
            self._commit()

    def _commit(self) -> None:
        self._store.commit()
        with self._lock:
            self._failure = None
            self._waiting_callers.wake()


#: Publishers with unpublished chunks. This keeps them alive until those are on disk.
_busy: set[Publisher] = set()


def flush_at_exit() -> None:
    for publisher in list(_busy):
        try:
            publisher.flush()
        except Exception as error:
            print(f"collector: episodes were not saved at exit: {error}", file=sys.stderr)


_exit.register(_exit.Stage.PUBLISH, flush_at_exit)
