"""A thread pool whose caller works too, so that it can be used from its own threads.

`concurrent.futures` waits on conditions, whose locks a KeyboardInterrupt can leave held. This pool
uses only plain locks and a `SimpleQueue`, whose operations an interrupt cannot split.
"""

import contextlib
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, Generic, TypeVar, cast

from collector import _cores, _exit, _fork
from collector._threads import start_thread
from collector.storage.folder import Folder

Item = TypeVar("Item")
Result = TypeVar("Result")
_FREE = contextlib.nullcontext()


def computing_threads() -> int:
    """How many threads are worth using for work that never waits."""
    return min(_cores.usable_cores(), 8)


def shard_threads() -> int:
    """How many threads encode or check shards. Each holds a part of one in memory."""
    return min(_cores.usable_cores(), 4)


class _Interest:
    """Ends when nobody will take the results of a pool, or of one call of `map`."""

    ended = False


class _Working(threading.local):
    #: Of the job that this thread runs, and of the jobs that wait for that one.
    interests: tuple[_Interest, ...] = ()


_working = _Working()


def is_abandoned() -> bool:
    """Whether this thread runs a job that nobody wants any more. A long wait should then end."""
    return any(interest.ended for interest in _working.interests)


class Job(Generic[Result]):
    """A call that runs once on a pool's thread, unless it is cancelled first."""

    def __init__(self, call: Callable[[], Result], interests: tuple[_Interest, ...]) -> None:
        self._call, self._interests = [call], interests
        self._outcome: tuple[Result | None, BaseException | None] | None = None
        self._running = threading.Lock()
        self._running.acquire()

    def cancel(self) -> bool:
        """False if the call has begun. A cancelled job must not be waited for."""
        try:
            self._call.pop()
        except IndexError:
            return False
        return True

    def exception(self) -> BaseException | None:
        while self._outcome is None:
            self._running.acquire()
        return self._outcome[1]

    def result(self) -> Result:
        if (error := self.exception()) is not None:
            raise error
        return cast(Result, self._outcome and self._outcome[0])

    def run(self, cancelled: bool) -> None:
        try:
            call = self._call.pop()
        except IndexError:
            return
        _working.interests = self._interests
        try:
            self._outcome = (None, CancelledError()) if cancelled else (call(), None)
        except BaseException as error:
            self._outcome = None, error
        self._running.release()


class _Threads:
    """The running threads of a pool. They do not refer to it, so dropping it stops them."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Job[Any] | None] = queue.SimpleQueue()
        self.started: list[threading.Thread] = []
        self.idle: list[None] = []
        self.interest = _Interest()
        _running.add(self)

    def work(self) -> None:
        while (job := self.jobs.get()) is not None:
            job.run(self.interest.ended)
            del job
            self.idle.append(None)
        self.jobs.put(None)

    def stop(self, wait: bool = False) -> None:
        self.interest.ended = True
        self.jobs.put(None)
        for thread in self.started if wait else ():
            if thread is not threading.current_thread():
                thread.join()


_running: "weakref.WeakSet[_Threads]" = weakref.WeakSet()
_exiting = False


def _stop_all() -> None:
    """A thread that is still inside a library when the interpreter ends can crash the process."""
    global _exiting
    _exiting = True
    for threads in list(_running):
        threads.stop(wait=True)


_exit.register(_exit.Stage.RELEASE, _stop_all)


class Pool:
    """Starts its threads when first needed, and afresh after a fork or `close`."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._after_fork()
        _fork.watch(self)

    def _after_fork(self) -> None:
        self._threads: _Threads | None = None
        self._narrow: Pool | None = None
        self._lock = threading.Lock()
        self._cores = [threading.Lock() for _ in range(computing_threads() * (self.threads > 1))]

    def core(self) -> contextlib.AbstractContextManager[object]:
        """Hold this while computing. Threads past `computing_threads()` only fight for the GIL."""
        if self.threads <= len(self._cores) or not self._cores:
            return _FREE
        free = next((lock for lock in self._cores if not lock.locked()), None)
        return free or self._cores[threading.get_native_id() % len(self._cores)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, (self.threads,)

    def submit(self, function: Callable[..., Result], *args: Any) -> Job[Result]:
        """Raises RuntimeError if the interpreter is exiting."""
        return self._submit(partial(function, *args), _working.interests)

    def _submit(self, call: Callable[[], Result], interests: tuple[_Interest, ...]) -> Job[Result]:
        if _exiting:
            raise RuntimeError("The interpreter is exiting.")
        with self._lock:
            if (threads := self._threads) is None:
                threads = _Threads()
                weakref.finalize(self, threads.stop).atexit = False
                self._threads = threads
            if threads.idle:
                threads.idle.pop()
            elif len(threads.started) < self.threads:
                threads.started.append(start_thread(threads.work, "collector"))
            job = Job(call, (*interests, threads.interest))
            threads.jobs.put(job)
        return job

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Apply `function` on this thread and on the idle ones; return once none is at it."""
        if self.threads == 1 or len(items) < 2:
            return [function(item) for item in items]
        results: list[Any] = [None] * len(items)
        todo = list(enumerate(items))[::-1]

        def work() -> None:
            try:
                while True:
                    try:
                        index, item = todo.pop()
                    except IndexError:
                        return
                    results[index] = function(item)
            finally:
                todo.clear()

        helpers, interest = [], _Interest()
        try:
            # An interpreter that is exiting starts no more work, so this thread then does it all.
            with contextlib.suppress(RuntimeError):
                for _ in range(min(self.threads, len(items)) - 1):
                    helpers.append(self._submit(work, (*_working.interests, interest)))
            work()
        except BaseException:
            interest.ended = True
            raise
        finally:
            todo.clear()
            failures = [helper.exception() for helper in helpers if not helper.cancel()]
        for failure in failures:
            if failure is not None:
                raise failure
        return results

    def map_on_cores(
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """As `map`, but all callers together keep at most `computing_threads()` busy."""
        if self.threads <= (cores := computing_threads()):
            return self.map(function, items)
        with self._lock:
            narrow = self._narrow = self._narrow or Pool(cores)
        try:
            job = narrow.submit(narrow.map, function, items)
        except RuntimeError:  # The interpreter is exiting.
            return narrow.map(function, items)
        return job.result()

    def close(self) -> None:
        with self._lock:
            threads, self._threads = self._threads, None
        if threads is not None:
            threads.stop(wait=True)
        if self._narrow is not None:
            self._narrow.close()


SERIAL = Pool(1)


def concurrently(
    folders: Iterable[Folder], function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Apply `function` on as many threads as suit these folders: locally, on this one alone."""
    threads = max((folder.concurrency for folder in folders), default=1)
    with contextlib.closing(Pool(threads)) as pool:
        return pool.map(function, items)
