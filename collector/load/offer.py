"""Which windows the episodes of an index offer."""

from typing import NamedTuple, cast

import numpy as np

from collector._types import Array, Flags, Integers
from collector.dataset.index import Index
from collector.load.windows import Pad, Windows


class WindowRules(NamedTuple):
    """What decides the windows that a set of episodes offers."""

    length: int
    pad: Pad = False
    capacity: int | None = None
    crosses_episodes: bool = False
    rank: int = 0
    world_size: int = 1


class Offer(NamedTuple):
    """`index` has the episodes of `windows`, in the same order."""

    index: Index  # type: ignore[assignment]
    windows: Windows
    #: The episodes that are shorter than a window.
    skipped: Index
    #: The most usable rows of any episode.
    longest: int


def make_offer(index: Index, rules: WindowRules) -> Offer:
    """The episodes of `index` must be in the order of their age."""
    rows, finished = index.table.rows, index.table.finished
    length, pad = rules.length, rules.pad
    first, usable = np.zeros(len(rows), np.int64), rows
    if rules.capacity is not None:
        kept = _newest_steps(rows - 1, finished, rules.capacity)
        first = np.where((kept > 0) | (rows == 1), rows - 1 - kept, rows)
        usable = rows - first
    before = (length - 1) * (pad in ("before", "both"))
    after = (length - 1) * (pad in ("after", "both"))
    starts = first - before if before else first
    counts = usable + (before + after - length + 1)
    if pad or rules.crosses_episodes:
        counts = np.maximum(counts, 1) * (usable > 0)
    skipped, longest = index.take(first[:0]), int(usable.max(initial=0))
    if counts.min(initial=1) < 1:
        used = counts > 0
        skipped = index.take(~used & (usable > 0) & (counts + first < 1))
        index, first, starts, counts = index.take(used), first[used], starts[used], counts[used]
    arrays: list[Array] = [
        array.view() for array in (first, index.rows, index.table.finished, starts, counts)
    ]
    for array in arrays:
        array.flags.writeable = False
    first, rows, finished, starts, counts = arrays
    ids = cast(Array, index)  # `Windows.ids` makes them of the index when first asked.
    windows = Windows(
        length, ids, first, rows, finished, starts, counts, pad, rules.rank, rules.world_size
    )
    return Offer(index, windows, skipped, longest)


def _newest_steps(steps: Integers, finished: Flags, capacity: int) -> Integers:
    """How many of each episode's last steps are among the newest `capacity`.

    Episodes that run on at the end of the dataset, as a vector env's do, count as equally new.
    """
    kept: Integers = np.clip(capacity - (steps[::-1].cumsum()[::-1] - steps), 0, steps)
    begin = int(np.flatnonzero(finished).max(initial=-1)) + 1
    if steps[begin:].sum() > capacity:
        order = begin + steps[begin:].argsort(kind="stable")
        for done, episode in enumerate(order.tolist()):
            kept[episode] = min(steps[episode], capacity // (len(order) - done))
            capacity -= int(kept[episode])
    return kept
