"""Finding episodes by 64-bit keys, which are the same in every process.

Two handles may have one key, so a key only narrows the search: the handles decide.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from collector._types import Array, Integers
from collector.schema.parts import encoded, keys_of


class Keyed(NamedTuple):
    """The keys of some handles or ids, and a way to get the texts of just a few."""

    keys: Integers
    #: Given positions, returns the texts there as an array of bytes.
    texts: Callable[[Integers], Array]


def keyed(texts: Iterable[str]) -> Keyed:
    listed: Sequence[bytes] = encoded(texts)
    keys = np.frombuffer(keys_of(listed), np.int64)
    return Keyed(keys, lambda at: np.array([listed[n] for n in at.tolist()], bytes))


def match(held: Keyed, wanted: Keyed) -> Integers:
    """The position of each wanted text among those held, or -1."""
    found = match_integers(held.keys, wanted.keys)
    if not len(hits := np.flatnonzero(found >= 0)):
        return found
    collided = hits[held.texts(found[hits]) != wanted.texts(hits)]
    if len(collided):
        rivals = np.flatnonzero(np.isin(held.keys, wanted.keys[collided]))
        positions = dict(zip(held.texts(rivals).tolist(), rivals.tolist(), strict=True))
        found[collided] = [positions.get(text, -1) for text in wanted.texts(collided).tolist()]
    return found


def match_integers(held: Array, wanted: Array) -> Integers:
    """A position of each wanted integer among those held, or -1.

    A table of the wanted ones' low bits rules most others out, so that few need sorting.
    """
    found = np.full(len(wanted), -1)
    if not len(held) or not len(wanted):
        return found
    mask = (1 << min(len(wanted).bit_length() + 6, 22)) - 1
    possible = np.zeros(mask + 1, bool)
    possible[wanted & mask] = True
    candidates = np.flatnonzero(possible.take(held & mask))
    if not len(candidates):
        return found
    candidates = candidates[held[candidates].argsort()]
    order = wanted.argsort()  # Searching in order is several times faster for many.
    found[order] = candidates.take(held[candidates].searchsorted(wanted[order]), mode="clip")
    return np.where(held[found] == wanted, found, -1)
