"""Waiting out a server that is busy or away, and saying so."""

import contextlib
import math
import random
import re
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

from collector import _fork
from collector._redaction import describe
from collector.errors import CollectorWarning
from collector.storage.pool import is_abandoned

Result = TypeVar("Result")

FIRST_PAUSE = 0.05
LONGEST_PAUSE = 5.0
#: The wait is first reported after this many seconds, and then at this interval.
REPORT_AFTER = 2.0
REPORT_EVERY = 30.0
_LEAST_ATTEMPTS = 3
_LOOK_UP_SECONDS = 0.25
MOST_REFUSALS = 6
_jitter = random.SystemRandom().uniform  # Forked workers must not retry at the same moment.


class TransientError(Exception):
    """A failure that a later attempt may not meet. `answered` if it came from the server.

    `wait` is the number of seconds after which the server has asked us to come back.
    """

    def __init__(self, reason: str, *, answered: bool = False, wait: float = 0.0) -> None:
        super().__init__(f"{reason}, and asked to wait {wait:,.0f} s" if wait else reason)
        self.answered, self.wait = answered, wait


class RefusalError(TransientError):
    """The server objects to the request itself. That may be chance, but waiting will not help."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, answered=True)


def asked_wait(headers: Mapping[str, str]) -> float:
    """The seconds that a reply's `Retry-After` names, or until its spent `RateLimit` is renewed."""
    found = {name.lower(): value.strip() for name, value in headers.items()}
    waits = [0.0]
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after := found.get("retry-after", "")):
        waits.append(float(after))
    elif moment := _moment(after):  # This machine's clock may differ from the server's.
        waits.append(moment - (_moment(found.get("date", "")) or time.time()))
    # The Hub states its limits in every reply, also those that are not the reason for this one.
    for limit in found.get("ratelimit", "").split(","):
        numbers = dict(re.findall(r";\s*([rt])\s*=\s*([0-9]+)", limit))
        if numbers.get("r") == "0":
            waits.append(float(numbers.get("t", 0)))
    return max(waits)


def _moment(date: str) -> float | None:
    try:
        return mktime_tz(parsed) if (parsed := parsedate_tz(date)) else None
    except (ValueError, OverflowError):
        return None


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
        self._announced_until = -math.inf

    def run(self, request: Callable[[], Result], patience: Callable[[bool], float]) -> Result:
        """Return the result, or raise the last TransientError once patience has run out.

        `patience(False)` is the seconds that an outage may last, and `patience(True)` the sum of
        the waits that the server may ask for. Those are no part of an outage.
        """
        since, attempts, pause = time.monotonic(), 0, FIRST_PAUSE
        refusals, asked = 0, 0.0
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
                if error.wait:
                    # Servers round down, and the threads must not all come back at once.
                    seconds = error.wait + _jitter(0.5, 1.0)
                    if asked + error.wait > patience(True):
                        raise
                    if (asked := asked + seconds) >= REPORT_AFTER:
                        self._report_wait(error)
                    since, self._away_since = now + seconds, None
                else:
                    self._failed_at = now
                    # Requests that start during an outage do not each wait the whole time anew.
                    since = self._away_since = min(since, self._away_since or since)
                    left = since + patience(False) - now
                    if left <= 0 and (attempts >= _LEAST_ATTEMPTS or not patience(False)):
                        raise
                    self.report(since, describe(error))
                    seconds = min(_jitter(pause / 2, pause), max(left, FIRST_PAUSE))
                    pause = min(2 * pause, LONGEST_PAUSE)
                if not _sleep(seconds):
                    raise
            else:
                self.answered, self._away_since = True, None
                if self._reported_at is not None and time.monotonic() - since >= REPORT_AFTER:
                    self._report_return(since)
                return result

    def report(self, since: float, reason: str) -> None:
        """Warn of a wait that began at `since`, unless it is short or was just reported."""
        now = time.monotonic()
        with self._lock:
            last = self._reported_at
            if now - since < REPORT_AFTER or (last is not None and now - last < REPORT_EVERY):
                return
            self._reported_at = now
        _warn(f"Waiting for {self._where} for {_span(since)}: {reason}. Still trying.")

    def _report_wait(self, error: TransientError) -> None:
        """Warn once for all the threads that are told to wait until about the same time."""
        now = time.monotonic()
        with self._lock:
            if now + error.wait < self._announced_until + REPORT_EVERY:
                return
            self._announced_until = now + error.wait
        _warn(f"Waiting for {self._where} from {time.strftime('%X')}: {describe(error)}.")

    def _report_return(self, since: float) -> None:
        with self._lock:
            reported, self._reported_at = self._reported_at, None
        if reported is not None:
            _warn(f"{self._where} answers again after {_span(since)}.")


def _sleep(seconds: float) -> bool:
    """Returns False, and early, once the result is not wanted, as when a loader is closed."""
    while seconds > 0 and not is_abandoned():
        time.sleep(min(seconds, _LOOK_UP_SECONDS))
        seconds -= _LOOK_UP_SECONDS
    return seconds <= 0


def _span(since: float) -> str:
    """The time of day also keeps Python from dropping a second outage's warning as a repeat."""
    seconds = time.monotonic() - since
    return f"{seconds:.0f} s, since {time.strftime('%X', time.localtime(time.time() - seconds))}"


def _warn(message: str) -> None:
    # Where warnings are errors, the report must not end the wait that it reports.
    with contextlib.suppress(CollectorWarning):
        warnings.warn(message, CollectorWarning, stacklevel=2)
