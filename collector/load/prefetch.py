"""Batches that are made ahead of time. They are guesses: dropping them changes no result."""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from collector.load.batches import Draws, Reader, Transforms, make_batch
from collector.load.drawing import Cursor, Drawer, same_draws
from collector.schema.columns import Column

#: A batch of light columns below this size is made sooner than a thread could hand it over.
_CHEAP_BYTES = 2**20
_MAX_DEPTH = 8


def default_depth(
    columns: Sequence[Column], batch_size: int, length: int, concurrency: int, transformed: bool
) -> int:
    """How many batches to make ahead when `prefetch` is not given."""
    heavy = sum(column.heavy or column.text for column in columns)
    size = batch_size * length * sum(column.row_bytes for column in columns)
    if concurrency > 1 and heavy:
        return min(max(2, math.ceil(2 * concurrency / (batch_size * heavy))), _MAX_DEPTH)
    return 2 if heavy or transformed or size > _CHEAP_BYTES else 0


class _Guess(NamedTuple):
    draws: Draws
    after: Cursor
    revision: int
    future: "Future[Any]"


class Prefetcher:
    """Draws on the caller's thread, in order; reads and transforms on the pool's."""

    def __init__(self) -> None:
        self._guesses: deque[_Guess] = deque()
        self._revision = 0
        weakref.finalize(self, _cancel, self._guesses).atexit = False

    def clear(self) -> None:
        _cancel(self._guesses)

    def abandon(self) -> None:
        """In a forked child: forget the parent's futures, whose locks may be held for ever."""
        self._guesses.clear()

    def doubt(self) -> None:
        """Have each batch drawn again when its turn comes, and mended if its rows differ."""
        self._revision += 1

    def take(
        self,
        drawer: Drawer,
        reader: Reader,
        transforms: Transforms | None,
        cursor: Cursor,
        depth: int,
    ) -> tuple[Any, Cursor] | None:
        """Return the batch at `cursor` and the cursor after it; None at the end of a pass."""
        guesses = self._guesses
        while depth and len(guesses) <= depth:
            drawn = drawer.draw(reader.views, guesses[-1].after if guesses else cursor)
            if drawn is None:
                break
            number, draws, after = drawn
            seed = drawer.transform_seed(number)
            try:
                future = reader.pool.submit(make_batch, reader, draws, transforms, seed)
            except RuntimeError:
                break  # The interpreter is exiting and starts no more work.
            guesses.append(_Guess(draws, after, self._revision, future))
        guess = guesses.popleft() if guesses else None
        if guess and guess.revision == self._revision:
            return guess.future.result(), guess.after
        drawn = drawer.draw(reader.views, cursor)
        if drawn is None:
            return None
        number, draws, after = drawn
        if guess:
            if same_draws(draws, guess.draws):
                return guess.future.result(), after
            if not transforms and not any(column.text for column in reader.columns):
                return reader.amend(guess.future.result(), guess.draws, draws), after
            guess.future.cancel()
        batch = reader.read(draws)
        return transforms(batch, drawer.transform_seed(number)) if transforms else batch, after


def _cancel(guesses: deque[_Guess]) -> None:
    while guesses:
        guesses.pop().future.cancel()
