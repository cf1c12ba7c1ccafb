"""Catching SIGTERM in a way that the program cannot tell from the default action.

`signal.getsignal` and `signal.signal` go on returning `SIG_DFL`. So a handler that the program sets
later replaces ours, and never calls it when it passes the signal on to the previous one.
"""

import _signal
import contextlib
import ctypes
import faulthandler
import os
import select
import signal
from collections.abc import Callable
from signal import SIGTERM
from types import FrameType
from typing import NoReturn

_get_action = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_action = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


class _Handler(int):
    """It is 0, which the `signal` module reports as `SIG_DFL`. `_signal` takes it as a function."""

    call: Callable[[FrameType | None], None]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.call(frame)


class Trap:
    """Calls `on_main_thread` as a handler where it can, and tells `wait` in any case.

    Python runs a handler only on the main thread and only outside native code, and lets no other
    thread set one. So the signal is also written to a pipe: as its number by Python's handler, or
    as a traceback by `faulthandler`, which any thread may set.
    """

    def __init__(self, on_main_thread: Callable[[FrameType | None], None]) -> None:
        self._handler = _Handler(0)
        self._handler.call = on_main_thread
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        self._poll = select.poll()
        self._poll.register(self._reader, select.POLLIN)
        #: The address of the native function that we made the signal's action.
        self._action: int | None = None
        self._by_faulthandler = False

    @property
    def _is_ours(self) -> bool:
        return self._action is not None and _get_action(SIGTERM) == self._action

    @property
    def has_handler(self) -> bool:
        return _signal.getsignal(SIGTERM) is self._handler and self._is_ours

    def set(self) -> None:
        """Catch the signal, unless the program handles or ignores it."""
        action = _get_action(SIGTERM)
        if action is not None and (action == self._action or not _is_of_sdl(action)):
            return
        if self._by_faulthandler:
            faulthandler.unregister(SIGTERM)
        try:
            _signal.signal(SIGTERM, self._handler)
        except ValueError:  # This is not the main thread.
            faulthandler.register(SIGTERM, self._writer, all_threads=False)
            self._by_faulthandler = True
        else:
            self._by_faulthandler = False
            if (other := signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)) != -1:
                signal.set_wakeup_fd(other, warn_on_full_buffer=other != self._writer)
        self._action = _get_action(SIGTERM)

    def remove(self) -> None:
        if self.has_handler or (self._by_faulthandler and self._is_ours):
            _set_action(SIGTERM, None)

    def wait(self, seconds: float) -> bool:
        """Whether we caught the signal since the call before, or do within `seconds`."""
        written = os.read(self._reader, 2**16) if self._poll.poll(seconds * 1000) else b""
        return b"Stack" in written or (SIGTERM in written and self.has_handler)

    def close_in_child(self) -> None:
        """After a fork, so that a signal to the child does not reach the parent by the pipe."""
        self.remove()
        if self._by_faulthandler and _get_action(SIGTERM) is None:
            faulthandler.unregister(SIGTERM)
        if (other := signal.set_wakeup_fd(-1)) != self._writer:
            with contextlib.suppress(OSError, ValueError):
                signal.set_wakeup_fd(other)
        os.close(self._reader)
        os.close(self._writer)


def _is_of_sdl(action: int) -> bool:
    """pygame's first frame makes SDL catch the signal, for a window that nobody watches."""
    found = (ctypes.c_char_p * 4)()  # A `Dl_info`, whose first field is the library's path.
    known = ctypes.pythonapi.dladdr(ctypes.c_void_p(action), found)
    return bool(known) and b"SDL" in os.path.basename(found[0] or b"")


def die() -> NoReturn:
    _set_action(SIGTERM, None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [SIGTERM])
    signal.raise_signal(SIGTERM)
    os._exit(128 + SIGTERM)  # The first process of a container cannot die of a signal.
