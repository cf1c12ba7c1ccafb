"""How calls, errors and deaths pass between a caller and any kind of worker."""

import contextlib
import os
import pickle
import signal
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import cloudpickle

from collector import _cores
from collector._redaction import redact
from collector.errors import CollectorError, CollectorWarning, UsageError, WorkerError

#: What a worker keeps between calls. Each function gets it as its first argument.
State = dict[str, Any]
#: The warnings of a call, each with whether it is a CollectorWarning.
Warnings = set[tuple[str, bool]]


def pack(value: object, what: str, advice: str = "") -> bytes:
    """Workers get bytes, so that no log of a call can show a key or a token."""
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise UsageError(
            f"{what} cannot be sent to a worker ({redact(str(error))}). Leave out what cannot be "
            f"pickled{advice}."
        ) from error


def pack_call(function: Callable[..., Any], args: tuple[Any, ...], advice: str = "") -> bytes:
    return pack((function, args), "An argument", advice)


def describe_failure(error: BaseException, subject: str) -> tuple[str, str]:
    """One line on an error that `subject` raised, and its traceback, both without keys."""
    trace = "".join(traceback.format_exception(error)).rstrip()
    return redact(f"{subject} raised {type(error).__name__}: {error}"), redact(trace)


def environment_failure(error: BaseException) -> str:
    return "\n\nIn its worker:\n".join(describe_failure(error, "The environment"))


def serve(state: State, request: bytes) -> bytes:
    """Run one call in the worker. `unpack_reply` reads the result."""
    _cores.note_worker()
    with warnings.catch_warnings(record=True) as caught:
        try:
            function, args = pickle.loads(request)
            outcome = cloudpickle.dumps((function(state, *args), None, None))
        except CollectorError as error:
            outcome = cloudpickle.dumps((None, error, None))
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{os.path.basename(frame.filename)}, line {frame.lineno}, in {frame.name}"
            message, trace = describe_failure(error, "A worker")
            outcome = pickle.dumps((None, WorkerError(f"{message} ({place})"), trace))
    notes = {(str(w.message), issubclass(w.category, CollectorWarning)) for w in caught}
    return pickle.dumps((outcome, notes))


def unpack_reply(reply: bytes, warned: Warnings) -> tuple[Any, Exception | None]:
    """Return a call's value and error, and repeat its warnings that are not in `warned` yet."""
    outcome, notes = pickle.loads(reply)
    for message, ours in notes - warned:
        warnings.warn(message, CollectorWarning if ours else UserWarning, stacklevel=3)
    warned |= notes
    value, error, trace = pickle.loads(outcome)
    if trace is not None:
        error.__cause__ = WorkerError(f"In the worker:\n{trace}")
    return value, error


def describe_exit(code: int) -> str:
    return f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"


def kill_group(leader: int) -> None:
    """End what a worker has started, on the systems that have process groups."""
    if hasattr(os, "killpg"):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(leader, signal.SIGKILL)
