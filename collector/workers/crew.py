"""Workers that take one call at a time, whether they are local processes or Ray actors."""

import os
import pickle
import traceback
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

from collector.errors import CollectorError, CollectorWarning, UsageError, WorkerError
from collector.storage.redaction import redact

#: What a worker keeps between calls. Each function gets it as its first argument.
State = dict[str, Any]
#: OpenMP and Mesa's software renderer would each start a thread for every core, in every worker.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "LP_NUM_THREADS")


class Answer(NamedTuple):
    """What a call returned, or the `error` that it raised, or how its worker met its `death`."""

    worker: int
    value: Any = None
    error: Exception | None = None
    death: str | None = None


def pack(value: Any, what: str) -> bytes:
    """Workers get bytes, so that no log of a call can show a key or a token."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise UsageError(
            f"{what} cannot be sent to a worker ({error}). Leave out what cannot be pickled."
        ) from error


def serve(state: State, request: bytes) -> bytes:
    """Run one call, in the worker."""
    with warnings.catch_warnings(record=True) as caught:
        try:
            function, args = pickle.loads(request)
            outcome = cloudpickle.dumps((function(state, *args), None, None))
        except CollectorError as error:
            outcome = cloudpickle.dumps((None, error, None))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{os.path.basename(frame.filename)}, line {frame.lineno}, in {frame.name}"
            message = redact(f"A worker raised {type(error).__name__}: {error} ({place})")
            trace = redact("".join(traceback.format_exception(error)))
            outcome = pickle.dumps((None, WorkerError(message), trace))
    notes = {(str(w.message), issubclass(w.category, CollectorWarning)) for w in caught}
    return pickle.dumps((outcome, notes))


def _hello(state: State) -> None:
    """The first call. Its answer shows that the worker has started."""


class Crew(ABC):
    """Workers by number. One that has died or was dismissed is forgotten."""

    #: How many workers the crew is meant to have.
    size: int

    def __init__(self, size: int) -> None:
        self.size = size
        self.busy: set[int] = set()
        self._hired = 0
        self._warned: set[tuple[str, bool]] = set()

    def hire(self) -> int:
        """Start a worker. It is busy until `wait` gives its first answer."""
        self._hired += 1
        self._start(self._hired)
        self.call(self._hired, _hello)
        return self._hired

    def call(self, worker: int, function: Callable[..., Any], *args: Any) -> None:
        """Have an idle worker run `function(state, *args)`."""
        request = pack((function, args), "A function or one of its arguments")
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
            outcome, notes = pickle.loads(reply)
            for message, ours in notes - self._warned:
                warnings.warn(message, CollectorWarning if ours else UserWarning, stacklevel=2)
            self._warned |= notes
            value, error, trace = pickle.loads(outcome)
            if trace is not None:
                error.__cause__ = WorkerError(f"In the worker:\n{trace}")
            answers.append(Answer(worker, value, error))
        return answers

    def dismiss(self, worker: int) -> None:
        """End a worker; a busy one is killed."""
        self._stop(worker, gently=worker not in self.busy)
        self.busy.discard(worker)

    @abstractmethod
    def close(self) -> None:
        """Dismiss every worker. None outlives this."""

    @abstractmethod
    def _start(self, worker: int) -> None: ...

    @abstractmethod
    def _send(self, worker: int, request: bytes) -> None: ...

    @abstractmethod
    def _receive(self, timeout: float) -> dict[int, bytes | str]:
        """For busy workers that are done: the reply, or as text the cause of death."""

    @abstractmethod
    def _stop(self, worker: int, gently: bool) -> None: ...
