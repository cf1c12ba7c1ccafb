"""Starting a thread so that Ctrl-C at any moment leaves it either running or not started."""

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
