"""Lets objects that hold locks or threads start afresh in a forked child."""

import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable
from typing import Protocol


class ForkAware(Protocol):
    def _after_fork(self) -> None: ...


_watched: "weakref.WeakValueDictionary[int, ForkAware]" = weakref.WeakValueDictionary()
_forked = False
_preparations: list[Callable[[], None]] = []
#: No thread forks while another holds this.
LOCK = threading.RLock()


def before(preparation: Callable[[], None]) -> None:
    """Call it under `LOCK` before every fork."""
    _preparations.append(preparation)


def watch(target: ForkAware) -> None:
    """Call `target._after_fork()` in every child that is forked while it lives."""
    _watched[id(target)] = target


def in_worker() -> bool:
    """Whether this process was forked or spawned, and so may end without running `atexit`."""
    return _forked or multiprocessing.parent_process() is not None


def _prepare() -> None:
    LOCK.acquire()
    for preparation in _preparations:
        preparation()


def _in_child() -> None:
    global _forked
    _forked = True
    LOCK.release()
    for target in list(_watched.values()):
        target._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare, after_in_parent=LOCK.release, after_in_child=_in_child)
