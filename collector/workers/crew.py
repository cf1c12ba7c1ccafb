"""Processes that take messages from one socket, so that whichever is idle takes the next.

A message comes with descriptors, such as those of shared memory and of a pipe for the answer. When
a process dies, the system closes the ones that it held, which is how the sender learns of it.
"""

import array
import contextlib
import os
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Sequence

from collector import _exit, _fork
from collector.workers.processes import can_start_processes, end_process, start_process

#: Linux passes at most 253 with a message.
MOST_DESCRIPTORS = 250
_MESSAGE_BYTES = 2**12
_WAKE_SECONDS = 1
#: After this many deaths for each process with no finished work between, the crew ends for good.
_MOST_DEATHS = 3


class Crew:
    """`size` processes that run `main` of `module`. All who `join` with equal arguments share one.

    They start in the background. Where they cannot, `ended` becomes true.
    """

    def __init__(self, module: str, size: int) -> None:
        self.module, self.size, self.ended = module, size, False
        self._users: set[object] = set()
        self._deaths = self._announced = 0
        self._processes: list[subprocess.Popen[bytes]] = []
        self._sockets: tuple[socket.socket, ...] = ()
        _fork.watch(self)
        if sys.platform != "linux" or not can_start_processes():
            self.ended = True
            return
        try:
            self._sockets = socket.socketpair(type=socket.SOCK_SEQPACKET)
        except OSError:
            self.ended = True
        else:
            self._sockets[0].setblocking(False)

    @classmethod
    def join(cls, module: str, size: int, user: object) -> "Crew":
        with _fork.LOCK:
            if (crew := _crews.get((module, size))) is None or crew.ended:
                crew = _crews[module, size] = cls(module, size)
            crew._users.add(user)
        return crew

    def leave(self, user: object) -> None:
        """The processes end with their last user."""
        with _fork.LOCK:
            self._users.discard(user)
            if not self._users:
                self.end()

    @property
    def process_ids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def is_ready(self) -> bool:
        """Whether at least half of the processes have started."""
        if 2 * self._announced < self.size:
            self.replace_dead()
        return not self.ended and 2 * self._announced >= self.size

    def replace_dead(self) -> None:
        """Start processes until there are `size`, or end the crew if they keep dying."""
        with _fork.LOCK:
            if self.ended:
                return
            with contextlib.suppress(BlockingIOError):
                while self._sockets[0].recv(1):
                    self._announced += 1
            living = [process for process in self._processes if process.poll() is None]
            self._deaths += len(self._processes) - len(living)
            self._processes = living
            if self._deaths >= _MOST_DEATHS * self.size:
                return self.end()
            try:
                while len(self._processes) < self.size:
                    theirs = self._sockets[1].fileno()
                    self._processes.append(start_process(self.module, theirs, 1, quiet=True))
            except OSError:
                self.end()

    def note_success(self) -> None:
        self._deaths = 0

    def send(self, message: bytes, descriptors: Sequence[int]) -> None:
        """Call it under `_fork.LOCK`. A message that cannot be queued is dropped, unanswered."""
        if not self.ended:
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)
            with contextlib.suppress(OSError):
                self._sockets[0].sendmsg([message], [rights], socket.MSG_NOSIGNAL)

    def end(self) -> None:
        """Closing the sockets drops the queued messages, and their descriptors with them."""
        with _fork.LOCK:
            processes = self._processes
            self._forget()
            for process in processes:
                end_process(process, 0)

    def _forget(self) -> None:
        self.ended, self._processes = True, []
        for end in self._sockets:
            end.close()
        if _crews.get((self.module, self.size)) is self:
            del _crews[self.module, self.size]

    def _after_fork(self) -> None:
        for process in self._processes:
            process.returncode = 0  # They are not this process's to wait for.
        self._forget()


_crews: dict[tuple[str, int], Crew] = {}


def _end_all() -> None:
    for crew in list(_crews.values()):
        crew.end()


_exit.register(_exit.Stage.END, _end_all)


def serve(
    descriptor: int, handle: Callable[[bytes, Sequence[int]], None], tidy: Callable[[], None]
) -> None:
    """In a process of a crew, handle messages until the parent has gone.

    The descriptors of a message are closed afterwards. `tidy` is called at least once a second.
    """
    parent = os.getppid()
    with socket.socket(fileno=descriptor) as messages, contextlib.suppress(ConnectionError):
        # Python's own timeout would wake every process for each message.
        timeout = struct.pack("ll", _WAKE_SECONDS, 0)
        messages.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
        messages.send(b".")
        while os.getppid() == parent:
            with contextlib.suppress(BlockingIOError):
                message, passed, _, _ = socket.recv_fds(messages, _MESSAGE_BYTES, MOST_DESCRIPTORS)
                if not message:
                    return
                handle(message, passed)
                for each in passed:
                    os.close(each)
            tidy()
