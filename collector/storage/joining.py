"""Joining ranges of bytes into requests. All that reads several ranges of a file asks here."""

import numpy as np
from numpy.typing import ArrayLike

from collector._types import Array, Integers

#: Ranges of one column share a request if they are this close.
MAX_GAP = 2**16
#: Between columns the gap is smaller, or light ones would bring the frames that lie among them.
MAX_COLUMN_GAP = 2**14
#: As a gap, it gives a range a request of its own, even if it overlaps the range before it.
NEVER_JOINED = -(2**62)
MAX_REQUEST = 2**22


def join_ranges(
    start: Integers, stop: Integers, gap: Integers | int, most: Integers | int
) -> tuple[Integers, Integers]:
    """The number of the first range of each request, and the byte at which each request stops.

    `start` must ascend. A range joins the request before it if at most `gap` bytes lie between
    them, and that request has at most `most` bytes so far. Both may have a value for each range.
    """
    reach = np.maximum.accumulate(stop)
    is_first = np.ones(len(start), bool)
    is_first[1:] = start[1:] - reach[:-1] > (gap if isinstance(gap, int) else gap[1:])
    firsts = is_first.nonzero()[0]
    stops = np.maximum.reduceat(stop, firsts)
    limit = start + most
    if len(too_large := (stops > limit[firsts]).nonzero()[0]):
        following = (reach.searchsorted(limit, "right") + 1).tolist()
        bounds = [*firsts.tolist(), len(start)]
        for request in too_large.tolist():
            at = bounds[request]
            while (at := max(following[at], at + 1)) < bounds[request + 1]:
                is_first[at] = True
        firsts = is_first.nonzero()[0]
        stops = np.maximum.reduceat(stop, firsts)
    return firsts, stops


def numbered(counts: Integers) -> tuple[Integers, Integers]:
    """For groups with `counts` items, the group of each item and its number within that group."""
    group = np.arange(len(counts)).repeat(counts)
    return group, np.arange(len(group)) - (counts.cumsum() - counts)[group]


def group_bounds(*keys: Array) -> Integers:
    """Where each group of neighbours with equal keys begins, and then where the last one ends."""
    differs = np.ones(len(keys[0]) + 1, bool)
    differs[1:-1] = keys[0][1:] != keys[0][:-1]
    for key in keys[1:]:
        differs[1:-1] |= key[1:] != key[:-1]
    return differs.nonzero()[0]


def true_runs(flags: ArrayLike) -> list[list[int]]:
    """The start and stop of each run of true values."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False))
    return list(edges.reshape(-1, 2).tolist())
