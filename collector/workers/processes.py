"""Workers on this machine.

Each is a new interpreter: forking is unsafe beside threads and OpenGL, and `multiprocessing` would
run the caller's script again.
"""

import contextlib
import json
import multiprocessing.connection
import os
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

from collector import _cores
from collector.workers.group import THREAD_VARIABLES, WorkerGroup
from collector.workers.protocol import State, describe_exit, kill_group, serve

_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); "
    "import importlib; importlib.import_module(sys.argv.pop()).main(int(sys.argv.pop()))"
)
_EXIT_SECONDS = 5.0
#: How long a worker whose parent has died may take to publish what it has.
_ORPHAN_SECONDS = 30.0


class ProcessWorkers(WorkerGroup):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._workers: dict[int, tuple[subprocess.Popen[bytes], Connection]] = {}
        self._leaving: list[subprocess.Popen[bytes]] = []

    def _start(self, worker: int) -> None:
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            threads = max(1, _cores.usable_cores() // self.size)
            process = start_process(__name__, theirs.fileno(), threads)
        self._workers[worker] = process, ours

    def _send(self, worker: int, request: bytes) -> None:
        with contextlib.suppress(OSError):  # `_receive` reports a dead worker.
            self._workers[worker][1].send_bytes(request)

    def _receive(self, timeout: float) -> dict[int, bytes | str]:
        busy = {worker: self._workers[worker] for worker in self.busy}
        ready = multiprocessing.connection.wait([pipe for _, pipe in busy.values()], timeout)
        replies: dict[int, bytes | str] = {}
        for worker, (process, pipe) in busy.items():
            # A child that the worker forked may hold the pipe open after its death.
            if process.poll() is not None:
                replies[worker] = _cause_of_death(process)
            elif pipe in ready:
                try:
                    replies[worker] = pipe.recv_bytes()
                except (EOFError, OSError):
                    replies[worker] = _cause_of_death(process)
        return replies

    def _stop(self, worker: int, gently: bool) -> None:
        process, pipe = self._workers.pop(worker)
        if gently:
            with contextlib.suppress(OSError):
                pipe.send_bytes(b"")
            self._leaving.append(process)
        else:
            end_process(process, 0)
        pipe.close()

    def terminate(self) -> None:
        for process, _ in list(self._workers.values()):
            process.terminate()

    def close(self) -> None:
        for worker in list(self._workers):
            self.remove_worker(worker)
        deadline = time.monotonic() + _EXIT_SECONDS
        with contextlib.ExitStack() as ending:
            while self._leaving:
                process = self._leaving.pop()
                ending.callback(lambda p: end_process(p, deadline - time.monotonic()), process)


def can_start_processes() -> bool:
    """A frozen application's `sys.executable` is the application itself."""
    return bool(sys.executable) and not getattr(sys, "frozen", False)


def start_process(
    module: str, descriptor: int, threads: int, quiet: bool = False
) -> "subprocess.Popen[bytes]":
    """Start an interpreter that calls `main(descriptor)` of a module, with the caller's paths."""
    paths = json.dumps([os.fspath(path) for path in sys.path])
    output = subprocess.DEVNULL if quiet else None
    return subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP, str(descriptor), module, paths],
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        env={**dict.fromkeys(THREAD_VARIABLES, str(threads)), **os.environ},
        **_detached_with(descriptor),
    )


def _detached_with(pipe: int) -> dict[str, Any]:
    """Arguments of Popen for a child that inherits `pipe`, and leaves Ctrl-C to its parent."""
    if sys.platform == "win32":
        os.set_handle_inheritable(pipe, True)
        inherited = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [pipe]})
        return {"startupinfo": inherited, "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"pass_fds": [pipe], "start_new_session": True}


def _inherited(pipe: int) -> Connection:
    """The worker's end of its pipe, which its own children do not get."""
    if sys.platform == "win32":
        os.set_handle_inheritable(pipe, False)
        return multiprocessing.connection.PipeConnection(pipe)
    os.set_inheritable(pipe, False)
    return Connection(pipe)


def end_process(process: "subprocess.Popen[bytes]", patience: float) -> None:
    """End a worker, and whatever its environments started."""
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(0.0, patience))
    finally:
        kill_group(process.pid)
        process.kill()
        process.wait()


def _cause_of_death(process: "subprocess.Popen[bytes]") -> str:
    end_process(process, _EXIT_SECONDS)
    return describe_exit(process.returncode)


def main(descriptor: int) -> None:
    """Answer calls until the parent says to stop, or has gone."""
    threading.Thread(target=_exit_after_parent, args=(os.getppid(),), daemon=True).start()
    state: State = {}
    with _inherited(descriptor) as pipe, contextlib.suppress(EOFError, OSError):
        while request := pipe.recv_bytes():
            pipe.send_bytes(serve(state, request))
    for kept in state.values():
        kept.close()


def _exit_after_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1.0)
    time.sleep(_ORPHAN_SECONDS)
    kill_group(0)
