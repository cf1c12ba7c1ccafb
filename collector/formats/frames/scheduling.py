"""Undoing what the AV1 encoder does to the scheduling of threads."""

import contextlib
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def usual_scheduling() -> Iterator[None]:
    """Open an encoder within this.

    As root, which is usual in a container, SVT-AV1 gives real-time priority to the thread that
    opens it and to its own. That thread would keep it and pass it on to every thread and process
    that it starts, and those can then shut all others out of their cores.
    """
    if sys.platform != "linux":
        yield
        return
    policy, priority, before = os.sched_getscheduler(0), os.sched_getparam(0), _real_time_threads()
    try:
        yield
    finally:
        for thread in _real_time_threads() - before:
            with contextlib.suppress(OSError):
                os.sched_setscheduler(thread, policy, priority)


def _real_time_threads() -> set[int]:
    found = set()
    with contextlib.suppress(OSError):
        for thread in map(int, os.listdir("/proc/self/task")):
            with contextlib.suppress(ProcessLookupError):
                if os.sched_getscheduler(thread) == os.SCHED_FIFO:
                    found.add(thread)
    return found
