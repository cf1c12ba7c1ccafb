"""SIGTERM: keep what Ctrl-C keeps, and then die of the signal.

The signal is caught only while something is guarded. No exception is raised, so the program can
neither swallow the signal nor delay it. Its threads are stopped at points where the recordings are
whole, and threads of ours do the saving.
"""

import _thread
import contextlib
import functools
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from collector import _exit
from collector._sigterm_trap import Trap, die
from collector._threads import start_thread

Owner = TypeVar("Owner")

#: Docker kills a process 10 s after the signal.
DEADLINE_SECONDS = 9.0
#: How long a step that is under way may take to end.
STEP_SECONDS = 2.0
_WATCH_SECONDS, _POLL_SECONDS = 0.1, 0.005
#: A thread with a frame of these modules may be adding a row, or moving rows.
_RECORDING = ("collector.record.", "collector.write.lifecycle", "collector.run.loop")

#: Whether the signal has come.
received = False


class _State:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.guarded = weakref.WeakKeyDictionary[Any, tuple[Callable[[Any], object], ...]]()
        self.trap: Trap | None = None
        self.watcher: threading.Thread | None = None
        self.deadline = 0.0
        self.exiting = False
        #: The threads that save, and those that `hold` has stopped.
        self.saving: set[int] = set()
        self.held: set[int] = set()


_state = _State()


def guard(
    owner: Owner,
    save: Callable[[Owner], object],
    halt: Callable[[Owner], object] = lambda _: None,
) -> None:
    """Until `release` or the owner's end, have SIGTERM call `halt(owner)` and then `save(owner)`.

    `halt` may run inside a signal handler, so it must take no lock. Each `save` has a thread of its
    own, so that one which stalls costs the others nothing.
    """
    if sys.platform == "win32":  # There, no signal announces the end of a process.
        return
    state = _state
    with state.lock, contextlib.suppress(RuntimeError):  # An interpreter that exits starts none.
        state.guarded[owner] = save, halt
        trap = state.trap = state.trap or Trap(_on_main_thread)
        if state.watcher is None:
            trap.wait(0)  # What is in the pipe was for a handler of the program.
            state.watcher = start_thread(functools.partial(_watch, trap), "collector-sigterm")
        trap.set()


def release(owner: object) -> None:
    _state.guarded.pop(owner, None)


def hold() -> None:
    """Once the signal has come, stop the calling thread for good. It must hold no lock of ours."""
    if received and (thread := threading.get_ident()) not in _state.saving:
        try:
            _state.held.add(thread)
            time.sleep(max(0.0, _state.deadline - time.monotonic()))
            die()
        finally:
            _state.held.discard(thread)


def is_late() -> bool:
    """Whether the signal has come, and half of the time for saving is gone."""
    return received and _state.deadline - time.monotonic() < DEADLINE_SECONDS / 2


def attempt(call: Callable[[], object]) -> None:
    try:
        call()
    except Exception as error:
        print(f"collector: saving after SIGTERM failed: {error!r}", file=sys.stderr)


def _guarded() -> list[tuple[Any, tuple[Callable[[Any], object], ...]]]:
    guarded = _state.guarded
    owners = [owner for reference in guarded.keyrefs() if (owner := reference()) is not None]
    return [(owner, calls) for owner in owners if (calls := guarded.get(owner))]


def _receive() -> None:
    global received
    _state.deadline = _state.deadline or time.monotonic() + DEADLINE_SECONDS
    received = True
    for owner, (_, halt) in _guarded():
        halt(owner)


def _on_main_thread(frame: FrameType | None) -> None:
    _receive()
    if _state.watcher is None:
        die()
    if not _is_inside(frame, ("collector.",)):
        hold()


def _is_inside(frame: FrameType | None, modules: tuple[str, ...]) -> bool:
    frames = traceback.walk_stack(frame) if frame else ()
    return any(str(outer.f_globals.get("__name__")).startswith(modules) for outer, _ in frames)


def _watch(trap: Trap) -> None:
    state = _state
    while True:
        with state.lock:
            if state.watcher is not threading.current_thread():  # Ctrl-C cut `guard` short.
                return
            if received:
                break
            if state.guarded:
                trap.set()  # The program may have had a handler for a while, and restored SIG_DFL.
            else:
                trap.remove()
                state.watcher = None
                if not received:
                    return
                break
        if trap.wait(_WATCH_SECONDS):
            _receive()
    try:
        _save_all(trap)
    finally:
        die()


def _save_all(trap: Trap) -> None:
    state = _state

    def wait_until(done: Callable[[], bool], moment: float) -> None:
        while not done() and time.monotonic() < moment:
            if trap.has_handler:  # The main thread may have left our code, and can then be held.
                _thread.interrupt_main(signal.SIGTERM)
            time.sleep(_POLL_SECONDS)

    def run(calls: list[Callable[[], object]]) -> None:
        threads = []
        for call in calls:
            try:
                threads.append(start_thread(functools.partial(_save, call), "collector-sigterm"))
            except RuntimeError:  # The interpreter is exiting.
                _save(call)
        wait_until(lambda: not any(thread.is_alive() for thread in threads), state.deadline)

    if state.exiting:  # The exit handlers are saving, and `_after_exit` follows them.
        return wait_until(lambda: False, state.deadline)
    wait_until(_nobody_records, time.monotonic() + STEP_SECONDS)
    run([functools.partial(save, owner) for owner, (save, _) in _guarded()])
    run([functools.partial(_exit.run, _exit.Stage.PUBLISH)])


def _nobody_records() -> bool:
    frames = sys._current_frames()
    moving = frames.keys() - _state.held
    return not any(_is_inside(frames[thread], _RECORDING) for thread in moving)


def _save(call: Callable[[], object]) -> None:
    thread = threading.get_ident()
    _state.saving.add(thread)
    attempt(call)
    _state.saving.discard(thread)


def _before_exit() -> None:
    hold()
    _state.saving.add(threading.get_ident())
    _state.exiting = True


def _after_exit() -> None:
    _state.guarded.clear()
    if _state.trap is not None:
        _state.trap.remove()
    if received:
        die()


_exit.register(_exit.Stage.BEGIN, _before_exit)
_exit.register(_exit.Stage.END, _after_exit)

#: The threads that are forking. The signal waits until the child has dropped the parent's trap.
_forking: set[int] = set()


def _before_fork() -> None:
    if signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]):
        _forking.add(threading.get_ident())


def _after_fork() -> None:
    if (thread := threading.get_ident()) in _forking:
        _forking.discard(thread)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _in_child() -> None:
    global _state, received
    trap, _state, received = _state.trap, _State(), False
    try:
        if trap is not None:
            trap.close_in_child()
    finally:
        _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
