"""Short episodes of one environment, gathered so that they are handed over as one chunk."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from collector import _fork
from collector.schema import records
from collector.schema.columns import Column
from collector.schema.environment import Environment
from collector.schema.records import Part
from collector.write.draft import Chunk
from collector.write.publisher import Publisher

#: A larger episode gains nothing from waiting.
SHORT_BYTES = 2**15
_MOST_EPISODES = 256


class Backlog:
    """Handing over an episode of CartPole by itself costs more than recording all its steps.

    The caller holds one lock around every method, and takes it in `when_due`.
    """

    def __init__(
        self,
        publisher: Publisher,
        environment: Environment | None,
        columns: tuple[Column, ...],
        when_due: Callable[[], None],
    ) -> None:
        self._publisher, self.environment, self.columns = publisher, environment, columns
        self._when_due = when_due
        #: For each episode the bytes of its three columns, its rows, time, ending, seed and tags.
        self.episodes: list[tuple[Any, ...]] = []
        #: When the oldest episode ended that may still be waiting.
        self.since: float | None = None
        self._chunk: Chunk | None = None

    @staticmethod
    def suits(publisher: Publisher) -> bool:
        """Worker processes end without running `atexit`, so nothing may wait there."""
        return publisher.format.many_episodes and publisher.delay > 0 and not _fork.in_worker()

    @property
    def full(self) -> bool:
        return len(self.episodes) >= _MOST_EPISODES

    def schedule(self) -> None:
        """Have `when_due` called in time for an episode that has just ended."""
        now = time.monotonic()
        self._publisher.call_at(now + self._publisher.delay / 2, self._when_due)
        self.since = now

    def hand_over(self) -> None:
        if self._chunk is None and self.episodes:
            self._chunk, self.episodes = self._joined(), []
        if self._chunk is not None:
            self._publisher.enqueue(self._chunk, since=self.since)
            self._chunk = None
            self.hand_over()

    def _joined(self) -> Chunk:
        *data, rows, created, endings, seeds, tags = zip(*self.episodes, strict=True)
        arrays = {
            column.name: np.ndarray((sum(rows), *column.shape), column.dtype, b"".join(own))
            for column, own in zip(self.columns, data, strict=True)
        }
        bounds = itertools.pairwise(itertools.accumulate(rows, initial=0))
        totals = [records.sum_rewards(arrays["reward"][low:high]) for low, high in bounds]
        same = itertools.repeat
        fields = zip(
            *(records.new_ids(len(rows)), created, same(0), rows, same(True), same(0), totals),
            *(*zip(*endings, strict=True), seeds, same(None), tags, same(self.environment)),
            strict=False,
        )
        return Chunk(self.columns, arrays, list(map(tuple.__new__, same(Part), fields)))
