"""Batches that are made ahead of time. Dropping them changes no result."""

import math
import weakref
from collections import deque
from typing import Any, NamedTuple

from collector.load.batches import BatchReader, Draws, make_batch
from collector.load.drawing import Cursor, Drawer, same_draws, same_windows
from collector.read.helpers import SHARE_BYTES
from collector.storage.pool import Job
from collector.window.finishing import Finishing
from collector.window.rows import RowPlan

#: A batch of light columns below this size is made sooner than a thread could hand it over.
_CHEAP_BYTES = 2**20
_MAX_DEPTH = 8
#: One batch above this size keeps all threads busy, so more of them would only take memory.
_LARGE_BYTES = 2**26


def default_depth(
    plan: RowPlan, batch_size: int, concurrency: int, helpers: int, finished: bool
) -> int:
    """How many batches to make ahead when `prefetch` is not given.

    `finished` says whether they are transformed or sent to a device.
    """
    heavy = sum(column.heavy or column.text for column, _ in plan.counts)
    size = batch_size * plan.window_bytes
    if size > _LARGE_BYTES:
        return 1
    if concurrency > 1 and heavy:
        return min(max(2, math.ceil(2 * concurrency / (batch_size * heavy))), _MAX_DEPTH)
    if helpers and heavy:  # Each helper should find a second share waiting.
        return min(max(2, math.ceil(2 * helpers / max(1, size // SHARE_BYTES))), _MAX_DEPTH - 1)
    return 2 if heavy or finished or size > _CHEAP_BYTES else 0


class _Pending(NamedTuple):
    before: Cursor
    draws: Draws
    after: Cursor
    revision: int
    job: Job[Any]


class Prefetcher:
    """Draws on the caller's thread, in order; reads and transforms on the pool's."""

    def __init__(self) -> None:
        self._pending: deque[_Pending] = deque()
        self._revision = 0
        weakref.finalize(self, _cancel, self._pending).atexit = False

    def clear(self) -> None:
        _cancel(self._pending)

    def forget(self) -> None:
        """In a forked child: forget the parent's jobs, which no thread here will run."""
        self._pending.clear()

    def mark_stale(self) -> None:
        """Have each batch drawn again when its turn comes, and read again where its rows differ."""
        self._revision += 1

    def take(
        self,
        drawer: Drawer,
        reader: BatchReader,
        finishing: Finishing | None,
        cursor: Cursor,
        depth: int,
    ) -> tuple[Any, Cursor] | None:
        """Return the batch at `cursor` and the cursor after it; None at the end of a pass."""
        pending = self._pending
        if pending and pending[0].before[::2] != cursor[::2]:
            self.clear()  # The last call failed or was interrupted.
        while depth and len(pending) <= depth:
            before = pending[-1].after if pending else cursor
            drawn = drawer.draw(reader.offers, before)
            if drawn is None:
                break
            number, draws, after = drawn
            seed = drawer.transform_seed(number)
            try:
                job = reader.pool.submit(make_batch, reader, draws, finishing, seed)
            except RuntimeError:
                break  # The interpreter is exiting and starts no more work.
            pending.append(_Pending(before, draws, after, self._revision, job))
            if len(pending) == 1 and drawer.batch_size * reader.plan.window_bytes > _LARGE_BYTES:
                job.exception()  # The caller waits for this one, so it gets all threads.
        ahead = pending.popleft() if pending else None
        if ahead and ahead.revision == self._revision:
            return ahead.job.result(), ahead.after
        drawn = drawer.draw(reader.offers, cursor)
        if drawn is None:
            return None
        number, draws, after = drawn
        if ahead:
            if same_draws(draws, ahead.draws):
                return ahead.job.result(), after
            texts = reader.plan.layout.metadata or any(c.text for c, _ in reader.plan.counts)
            if not (finishing or texts or reader.device or reader.unlike) and same_windows(
                draws, ahead.draws
            ):
                return reader.amend(ahead.job.result(), ahead.draws, draws), after
            ahead.job.cancel()
        return make_batch(reader, draws, finishing, drawer.transform_seed(number)), after


def _cancel(pending: deque[_Pending]) -> None:
    while pending:
        pending.pop().job.cancel()
