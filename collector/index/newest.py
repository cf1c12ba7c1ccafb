"""Which steps are the newest, for `capacity`."""

import numpy as np

from collector._types import Flags, Integers
from collector.index.index import Index


def newest_steps(steps: Integers, finished: Flags, capacity: int) -> Integers:
    """How many of each episode's last steps are among the newest `capacity`, oldest first.

    Episodes that run on at the end of the dataset, as a vector env's do, count as equally new.
    """
    before = steps.cumsum()
    if not len(steps) or (excess := before.item(-1) - capacity) <= 0:
        return steps
    before -= excess
    kept: Integers = np.minimum(np.maximum(before, 0), steps)
    begin = finished.tobytes().rfind(1) + 1
    if (before.item(begin - 1) if begin else -excess) < 0:
        # From the shortest on, each gets all of its steps or an even share of what is left.
        order = begin + steps[begin:].argsort(kind="stable")
        sizes, others = steps[order], np.arange(len(order), 0, -1)
        left = capacity - (sizes.cumsum() - sizes)
        whole = int((sizes > left // others).argmax())
        share, extra = divmod(left.item(whole), others.item(whole))
        sizes[whole:] = share
        sizes[len(sizes) - extra :] += 1
        kept[order] = sizes
    return kept


def within_capacity(index: Index, capacity: int) -> Integers:
    """The episodes that can have one of the newest steps, however much this index grows."""
    order = index.by_age()
    order = np.arange(len(index)) if order is None else order
    rows, finished = index.rows[order], index.table.finished[order]
    newer = (rows - 1)[::-1].cumsum()[::-1]
    first = min(int(np.count_nonzero(newer >= capacity)) - 1, finished.tobytes().rfind(1))
    return np.sort(order[(np.arange(len(order)) >= first) | (rows == 1)])
