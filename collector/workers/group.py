"""Workers that take one call at a time, whether they are local processes or Ray actors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from collector.workers.protocol import State, Warnings, pack_call, unpack_reply

#: OpenMP and Mesa's software renderer would each start a thread for every core, in every worker.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "LP_NUM_THREADS")


class Answer(NamedTuple):
    """What a call returned, or the `error` that it raised, or the cause of its worker's `death`."""

    worker: int
    value: Any = None
    error: Exception | None = None
    death: str | None = None


def _confirm_start(state: State) -> None:
    """The first call. Its answer shows that the worker has started."""


class WorkerGroup(ABC):
    """Workers by number. One that has died or was removed is forgotten."""

    #: How many workers the group is meant to have.
    size: int

    def __init__(self, size: int) -> None:
        self.size = size
        self.busy: set[int] = set()
        self._added = 0
        self._warned: Warnings = set()

    def add_worker(self) -> int:
        """Start a worker. It is busy until `wait` gives its first answer."""
        self._added += 1
        self._start(self._added)
        self.call(self._added, _confirm_start)
        return self._added

    def call(self, worker: int, function: Callable[..., Any], *args: Any) -> None:
        """Have an idle worker run `function(state, *args)`."""
        request = pack_call(function, args)
        self.busy.add(worker)
        self._send(worker, request)

    def wait(self, timeout: float) -> list[Answer]:
        """The answers of busy workers, as soon as there is one; none after `timeout` seconds."""
        answers = []
        for worker, reply in self._receive(timeout).items():
            self.busy.discard(worker)
            if isinstance(reply, str):
                self._stop(worker, gently=False)
                answers.append(Answer(worker, death=reply))
                continue
            answers.append(Answer(worker, *unpack_reply(reply, self._warned)))
        return answers

    def remove_worker(self, worker: int) -> None:
        """End a worker; a busy one is killed."""
        self._stop(worker, gently=worker not in self.busy)
        self.busy.discard(worker)

    def terminate(self) -> None:  # noqa: B027
        """Pass SIGTERM on to the workers that a signal can reach. Any thread may call this."""

    @abstractmethod
    def close(self) -> None:
        """End every worker. None outlives this."""

    @abstractmethod
    def _start(self, worker: int) -> None: ...

    @abstractmethod
    def _send(self, worker: int, request: bytes) -> None: ...

    @abstractmethod
    def _receive(self, timeout: float) -> dict[int, bytes | str]:
        """For busy workers that are done: the reply, or as text the cause of death."""

    @abstractmethod
    def _stop(self, worker: int, gently: bool) -> None: ...
