"""Lets objects that hold locks or threads start afresh in a forked child."""

import multiprocessing
import os
import weakref
from typing import Protocol


class ForkAware(Protocol):
    def _after_fork(self) -> None: ...


_watched: "weakref.WeakValueDictionary[int, ForkAware]" = weakref.WeakValueDictionary()
_forked = False


def watch(target: ForkAware) -> None:
    """Call `target._after_fork()` in every child that is forked while it lives."""
    _watched[id(target)] = target


def in_worker() -> bool:
    """Whether this process was forked or spawned, and so may end without running `atexit`."""
    return _forked or multiprocessing.parent_process() is not None


def _in_child() -> None:
    global _forked
    _forked = True
    for target in list(_watched.values()):
        target._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
