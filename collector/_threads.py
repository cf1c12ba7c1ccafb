"""Starting threads and waiting for them, so that Ctrl-C at any moment leaves no lock held."""

import _thread
import threading
from collections.abc import Callable


def start_thread(target: Callable[[], object], name: str) -> threading.Thread:
    """Start a daemon thread. Raises RuntimeError if the interpreter starts no more.

    `Thread.start` waits on a condition, and an interrupt there can leave the new thread blocked for
    good. So it is called on a short-lived thread, which signals do not reach.
    """
    thread = threading.Thread(target=target, name=name, daemon=True)
    started, failures = threading.Lock(), list[BaseException]()

    def start() -> None:
        try:
            thread.start()
        except RuntimeError as error:
            failures.append(error)
        finally:
            started.release()

    started.acquire()
    _thread.start_new_thread(start, ())
    started.acquire()
    if failures:
        raise failures[0]
    return thread


def uninterrupted(call: Callable[..., object], *args: object) -> None:
    """Make a call that is harmless to repeat; if Ctrl-C stops it, make it again before raising."""
    try:
        call(*args)
    except (KeyboardInterrupt, SystemExit):
        call(*args)
        raise


class Waiters:
    """A condition variable of plain locks. `add` and `wake` are called under the owner's lock."""

    def __init__(self) -> None:
        self._locks: list[threading.Lock] = []

    def add(self) -> "threading.Lock":
        """Return a lock that can be acquired after the next `wake`."""
        lock = threading.Lock()
        lock.acquire()
        self._locks.append(lock)
        return lock

    def wake(self) -> None:
        for lock in self._locks:
            if lock.locked():
                lock.release()
        self._locks.clear()
