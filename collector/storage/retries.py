"""Waiting out a server that is busy or away, and saying so."""

import contextlib
import random
import threading
import time
import warnings
from collections.abc import Callable
from typing import TypeVar

from collector import _fork
from collector._redaction import describe
from collector.errors import CollectorWarning

Result = TypeVar("Result")

FIRST_PAUSE = 0.05
LONGEST_PAUSE = 5.0
#: The wait is first reported after this many seconds, and then at this interval.
REPORT_AFTER = 2.0
REPORT_EVERY = 30.0
_LEAST_ATTEMPTS = 3
MOST_REFUSALS = 6
_jitter = random.SystemRandom().uniform  # Forked workers must not retry at the same moment.


class TransientError(Exception):
    """A failure that a later attempt may not meet. `answered` if it came from the server."""

    def __init__(self, reason: str, *, answered: bool = False) -> None:
        super().__init__(reason)
        self.answered = answered


class RefusalError(TransientError):
    """The server objects to the request itself. That may be chance, but waiting will not help."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, answered=True)


class Retrier:
    """Repeats requests to one server. Its threads share one outage, and one report of it."""

    def __init__(self, where: str) -> None:
        self._where = where
        #: Whether the server has ever replied. If not, its address may just be wrong.
        self.answered = False
        self._after_fork()
        _fork.watch(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._away_since: float | None = None
        self._failed_at = 0.0
        self._reported_at: float | None = None

    def run(self, request: Callable[[], Result], patience: Callable[[], float]) -> Result:
        """Return the result, or raise the last TransientError after `patience()` seconds."""
        since, attempts, pause = time.monotonic(), 0, FIRST_PAUSE
        refusals = 0
        if self._away_since is not None and since - self._failed_at > 2 * LONGEST_PAUSE:
            self._away_since = None
        while True:
            try:
                result = request()
            except TransientError as error:
                attempts, now = attempts + 1, time.monotonic()
                self.answered |= error.answered
                if (refusals := refusals + isinstance(error, RefusalError)) >= MOST_REFUSALS:
                    raise
                self._failed_at = now
                # Requests that start during an outage do not each wait the whole time anew.
                since = self._away_since = min(since, self._away_since or since)
                left = since + patience() - now
                if left <= 0 and (attempts >= _LEAST_ATTEMPTS or not patience()):
                    raise
                self.report(since, describe(error))
            else:
                self.answered, self._away_since = True, None
                if self._reported_at is not None and time.monotonic() - since >= REPORT_AFTER:
                    self._report_return(since)
                return result
            time.sleep(min(_jitter(pause / 2, pause), max(left, FIRST_PAUSE)))
            pause = min(2 * pause, LONGEST_PAUSE)

    def report(self, since: float, reason: str) -> None:
        """Warn of a wait that began at `since`, unless it is short or was just reported."""
        now = time.monotonic()
        with self._lock:
            last = self._reported_at
            if now - since < REPORT_AFTER or (last is not None and now - last < REPORT_EVERY):
                return
            self._reported_at = now
        _warn(f"Waiting for {self._where} for {_span(since)}: {reason}. Still trying.")

    def _report_return(self, since: float) -> None:
        with self._lock:
            reported, self._reported_at = self._reported_at, None
        if reported is not None:
            _warn(f"{self._where} answers again after {_span(since)}.")


def _span(since: float) -> str:
    """The time of day also keeps Python from dropping a second outage's warning as a repeat."""
    seconds = time.monotonic() - since
    return f"{seconds:.0f} s, since {time.strftime('%X', time.localtime(time.time() - seconds))}"


def _warn(message: str) -> None:
    # Where warnings are errors, the report must not end the wait that it reports.
    with contextlib.suppress(CollectorWarning):
        warnings.warn(message, CollectorWarning, stacklevel=2)
