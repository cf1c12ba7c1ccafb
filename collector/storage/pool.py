"""A thread pool whose caller works too, so that it can be used from its own threads."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from collector import _args, _fork

Item = TypeVar("Item")
Result = TypeVar("Result")


def computing_threads() -> int:
    """How many threads are worth using for work that never waits."""
    return min(_args.usable_cores(), 8)


class Pool:
    """Starts its threads when first needed, and afresh after a fork or `close`."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._after_fork()
        _fork.watch(self)

    def _after_fork(self) -> None:
        self._executor: ThreadPoolExecutor | None = None
        self._narrow: Pool | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pool, (self.threads,)

    def submit(self, function: Callable[..., Result], *args: Any) -> "Future[Result]":
        with self._lock:
            if self._executor is None:
                self._executor = ThreadPoolExecutor(self.threads, "collector")
            return self._executor.submit(function, *args)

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

        helpers = []
        try:
            for _ in range(min(self.threads, len(items)) - 1):
                helpers.append(self.submit(work))
        except RuntimeError:
            pass  # The interpreter is exiting and starts no more work, so this thread does it all.
        try:
            work()
        finally:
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
            future = narrow.submit(narrow.map, function, items)
        except RuntimeError:  # The interpreter is exiting.
            return narrow.map(function, items)
        return future.result()

    def close(self) -> None:
        with self._lock:
            executor, self._executor = self._executor, None
        if executor is not None:
            executor.shutdown(cancel_futures=True)
        if self._narrow is not None:
            self._narrow.close()


SERIAL = Pool(1)
