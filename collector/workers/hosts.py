"""The thread or process in which `Async` keeps its environment.

A request is a function and its arguments, to be called with the environment. Each gets one answer,
and answers come in the order of the requests.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import copy
import multiprocessing
import os
import pickle
import queue
import signal
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import cloudpickle

from collector.errors import CollectorWarning, UsageError, WorkerError
from collector.workers.protocol import (
    describe_exit,
    environment_failure,
    kill_group,
    pack,
    pack_call,
)

Request = tuple[Callable[..., Any], tuple[Any, ...]]
Outcome = tuple[bool, Any]
_POLL_SECONDS = 0.2
_ADVICE = ", or use strategy='thread'"


def _serve(
    build: Callable[[], Any],
    receive: Callable[[], Callable[[], Request] | None],
    answer: Callable[[Outcome], None],
) -> None:
    """Outcome for the constructor, for each request up to None, and for closing."""

    def attempt(func: Callable[[], Any]) -> None:
        try:
            answer((True, func()))
        except BaseException as error:
            answer((False, environment_failure(error)))

    def run(load: Callable[[], Request]) -> Any:
        func, args = load()
        return func(env, *args)

    try:
        env = build()
    except BaseException as error:
        answer((False, environment_failure(error)))
        return
    answer((True, None))
    while (request := receive()) is not None:
        attempt(lambda: run(request))
    attempt(env.close)


class Worker:
    """The caller's side: it pairs answers with the futures of their requests."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._owner = os.getpid()
        self._sending = threading.Lock()
        self._state = threading.Lock()
        self._ended: str | None = None
        self._closed = False
        self.started: Future[Any] = Future()
        self._pending = collections.deque([self.started])

    def _send(self, message: Any) -> None:
        raise NotImplementedError

    def _pack(self, request: Request) -> Any:
        raise NotImplementedError

    def _stop(self) -> bool:
        """Wait for the worker to end, and return whether it did so by itself."""
        raise NotImplementedError

    def _enqueue(self, message: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._sending:
            with self._state:
                if self._ended is not None:
                    raise WorkerError(self._ended)
                self._pending.append(future)
            self._send(message)
        return future

    def submit(self, func: Callable[..., Any], *args: Any) -> Future[Any]:
        """Queue `func(env, *args)`. The arguments are copied before this returns."""
        if self._closed:
            raise UsageError("This Async environment is closed. Build a new one.")
        if os.getpid() != self._owner:
            raise UsageError("This Async environment belongs to another process. Build one here.")
        return self._enqueue(self._pack((func, args)))

    def _resolve(self, answer: Outcome) -> None:
        with self._state:
            if self._pending:
                succeeded, value = answer
                if succeeded:
                    self._pending.popleft().set_result(value)
                else:
                    self._pending.popleft().set_exception(WorkerError(value))

    def _end(self, reason: str) -> None:
        with self._state:
            self._ended = self._ended or reason
            while self._pending:
                self._pending.popleft().set_exception(WorkerError(self._ended))

    def close(self) -> None:
        """Finish what is queued, close the environment, and end the worker."""
        if self._closed or os.getpid() != self._owner:
            return
        self._closed = True
        closing = None
        with contextlib.suppress(WorkerError):
            closing = self._enqueue(None)
        in_time = self._stop()
        if not in_time:
            message = f"The environment was still busy {self._timeout:g} s after close()"
            self._end(f"{message}.")
            warnings.warn(
                f"{message}, and was given up. Raise close_timeout if it needs longer.",
                CollectorWarning,
                stacklevel=4,
            )
        elif closing is not None and closing.done() and str(closing.exception()) != self._ended:
            closing.result()


class ThreadWorker(Worker):
    """Builds, runs and closes the environment on one thread, as OpenGL requires."""

    def __init__(self, constructor: Callable[[], Any], timeout: float) -> None:
        super().__init__(timeout)
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._answers = 0
        self._thread = threading.Thread(
            target=self._run, args=(constructor,), name="collector-env", daemon=True
        )
        self._thread.start()

    def _answer(self, answer: Outcome) -> None:
        # Exit handlers run newest first, and a renderer adds one with its first frame that would
        # free its context from the main thread. Ours is renewed, ever more rarely, to stay ahead
        # of it and close the environment on its own thread.
        self._answers += 1
        if self._answers <= 16 or self._answers.bit_count() == 1:
            atexit.unregister(self.close)
            atexit.register(self.close)
        self._resolve(answer)

    def _run(self, constructor: Callable[[], Any]) -> None:
        try:
            _serve(constructor, self._requests.get, self._answer)
        finally:
            atexit.unregister(self.close)
            self._end("The environment's thread has ended.")

    def _pack(self, request: Request) -> Any:
        func, args = request
        args = tuple(snapshot(arg) for arg in args)
        return lambda: (func, args)

    def _send(self, message: Any) -> None:
        self._requests.put(message)

    def _stop(self) -> bool:
        if threading.current_thread() is self._thread:  # The garbage collector may close from here.
            return True
        self._thread.join(self._timeout)
        return not self._thread.is_alive()


def snapshot(value: Any) -> Any:
    """Return a deep copy, or the value itself if it is a handle that cannot be copied."""
    try:
        return copy.deepcopy(value)
    except Exception:
        if isinstance(value, dict):
            return {key: snapshot(item) for key, item in value.items()}
        return tuple(map(snapshot, value)) if isinstance(value, tuple) else value


def _process_main(constructor: bytes, connection: Any, timeout: float) -> None:
    # Ctrl-C is for the parent, which then closes in good order. A group of its own also lets the
    # parent end whatever the environment starts.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
    parent, first_parent_id = multiprocessing.parent_process(), os.getppid()

    def listen() -> None:
        """Take requests as they come, so that a busy environment never blocks the parent."""
        with contextlib.suppress(EOFError, OSError):
            while parent is not None and parent.is_alive() and os.getppid() == first_parent_id:
                if connection.poll(_POLL_SECONDS):
                    data = connection.recv_bytes()
                    requests.put((lambda data=data: pickle.loads(data)) if data else None)
        requests.put(None)
        time.sleep(timeout)  # The parent is gone, so nobody else would end a stuck environment.
        kill_group(os.getpid())
        os._exit(1)

    def answer(result: Outcome) -> None:
        data = cloudpickle.dumps(result)
        with contextlib.suppress(OSError):
            connection.send_bytes(data)

    threading.Thread(target=listen, daemon=True).start()
    _serve(lambda: pickle.loads(constructor)(), requests.get, answer)


class ProcessWorker(Worker):
    """Keeps the environment in a child process. A thread here receives its answers."""

    def __init__(self, constructor: Callable[[], Any], timeout: float, context: Any) -> None:
        super().__init__(timeout)
        if multiprocessing.current_process().daemon:
            raise UsageError("A daemon process cannot start another. Use strategy='thread' here.")
        packed = pack(constructor, "The constructor", _ADVICE)
        self._connection, theirs = context.Pipe()
        self._process = context.Process(
            target=_process_main, args=(packed, theirs, timeout), name="collector-env"
        )
        self._process.start()
        theirs.close()
        self._thread = threading.Thread(target=self._receive, name="collector-env", daemon=True)
        self._thread.start()

    def _receive(self) -> None:
        # The process's own children may hold the pipe open, so its end is not left to EOF alone.
        with contextlib.suppress(EOFError, OSError):
            while True:
                if self._connection.poll(_POLL_SECONDS):
                    data = self._connection.recv_bytes()
                    try:
                        answer = pickle.loads(data)
                    except Exception as error:
                        answer = False, f"The environment's answer cannot be read here: {error!r}"
                    self._resolve(answer)
                elif not self._process.is_alive() and not self._connection.poll():
                    break
        while self._process.is_alive():
            time.sleep(0.005)
        kill_group(self._process.pid)
        how = describe_exit(self._process.exitcode or 0)
        advice = "Build a new one."
        if not self.started.done():
            advice = "If a script builds it, do so under `if __name__ == '__main__':`."
        self._end(f"The environment's process {self._process.pid} died ({how}). {advice}")

    def _pack(self, request: Request) -> bytes:
        return pack_call(*request, _ADVICE)

    def _send(self, message: bytes | None) -> None:
        with contextlib.suppress(OSError):  # The receiver reports a dead process.
            self._connection.send_bytes(message or b"")

    def _stop(self) -> bool:
        if threading.current_thread() is self._thread:  # The garbage collector may close from here.
            return True
        try:
            self._thread.join(self._timeout)
        finally:
            stuck = self._thread.is_alive()
            if stuck:
                self._process.kill()
                kill_group(self._process.pid)
                self._thread.join()
            self._connection.close()
        return not stuck
