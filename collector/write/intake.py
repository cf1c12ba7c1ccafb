"""Calls that a recording makes later, in order, so that its caller need not wait for them."""

import threading
from collections import deque
from collections.abc import Callable

from collector.storage.pool import Pool

#: A call waits until the rows of those before it take less than this together with its own.
MOST_PENDING_BYTES = 48 * 2**20
_MOST_PENDING_CALLS = 256


class Intake:
    """A copy of it is empty. Call none of its methods under a lock that the calls need."""

    def __init__(self) -> None:
        #: For each call that may not have ended: a lock that is held until then, and its bytes.
        self.pending: deque[tuple[threading.Lock, int]] = deque()
        #: What a call raised, for `check`.
        self.error: Exception | None = None
        self._pool, self._thread = Pool(1), 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Intake, ()

    @property
    def is_running_here(self) -> bool:
        return self._thread == threading.get_ident()

    def make_room(self, nbytes: int) -> None:
        while (pending := list(self.pending)) and not self.is_running_here:
            size = nbytes + sum([size for _, size in pending])
            if size <= MOST_PENDING_BYTES and len(pending) < _MOST_PENDING_CALLS:
                return
            with pending[0][0]:
                pass

    def wait(self) -> None:
        """Return once every call has been made."""
        self.make_room(MOST_PENDING_BYTES + 1)

    def check(self) -> None:
        """Raise what a call has raised, once."""
        if (error := self.error) is not None:
            self.error = None
            raise error

    def submit(self, call: Callable[[], object], nbytes: int) -> None:
        entry, calls, queued = (threading.Lock(), nbytes), [call], threading.Lock()
        entry[0].acquire()

        def run() -> None:
            with queued:
                self._thread = threading.get_ident()
            try:
                calls.pop()()
            except Exception as error:
                self.error = self.error or error
            finally:
                self._thread = 0
                if entry in self.pending:
                    self.pending.remove(entry)
                entry[0].release()

        try:
            with queued:  # Ctrl-C may keep a call from being listed, but none is listed in vain.
                self._pool.submit(run)
                self.pending.append(entry)
        except RuntimeError:  # The interpreter is exiting.
            self.wait()
            run()

    def close(self) -> None:
        self.wait()
        if not self.is_running_here:
            self._pool.close()
