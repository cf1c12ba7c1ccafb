"""A tree of sums, to draw leaves by weight in logarithmic time."""

from typing import cast

import numpy as np

from collector._types import Array

#: A leaf with this value has whatever weight a draw names for it.
UNSET = -1.0
_FANOUT = 64


class SumTree:
    """Each node holds the sum of the set leaves below it, and the number of unset ones.

    Sums are always computed afresh from the children, so they never drift. At each level the
    children race, each with an exponential delay divided by its weight. Changing a few leaves then
    changes hardly any of the draws that the same generator gives, so prefetched batches stay valid.
    """

    def __init__(self, leaves: Array) -> None:
        self._build(leaves, len(leaves))

    def _build(self, leaves: Array, room: int) -> None:
        padding = np.zeros(_whole_nodes(room) * _FANOUT - len(leaves))
        self.leaves = np.concatenate([leaves, padding])
        self._levels: list[Array] = []
        nodes = len(self.leaves) // _FANOUT
        while nodes > 1:
            nodes = _whole_nodes(nodes)
            self._levels.append(np.zeros((2, nodes * _FANOUT)))
        self._sum(np.arange(len(self.leaves) // _FANOUT))

    def set(self, slots: Array, values: Array | float) -> None:
        """Set leaves, growing as needed."""
        if len(slots):
            if (needed := int(slots.max()) + 1) > len(self.leaves):
                self._build(self.leaves, needed * 3 // 2)
            self.leaves[slots] = values
            self._sum(slots // _FANOUT)

    def draw(self, count: int, rng: np.random.Generator, unset: float, used: int) -> Array:
        """Return the slots of `count` of the first `used` leaves, after which all must be 0."""
        depth = 0
        while _FANOUT ** (depth + 1) < used:
            depth += 1
        delays = rng.standard_exponential((depth + 1, count, _FANOUT))
        delays += 1e-100
        nodes = np.zeros(count, np.int64)
        for level, delay in zip(self._levels[:depth][::-1], delays, strict=False):
            sums, counts = level.reshape(2, -1, _FANOUT).take(nodes, 1)
            nodes = nodes * _FANOUT + ((sums + counts * unset) / delay).argmax(1)
        weights = self.leaves.reshape(-1, _FANOUT).take(nodes, 0)
        np.putmask(weights, weights == UNSET, unset)
        return cast(Array, nodes * _FANOUT + (weights / delays[-1]).argmax(1))

    def _sum(self, nodes: Array) -> None:
        """Bring these parents of leaves, and everything above them, up to date."""
        nodes = _without_many_repeats(nodes)
        leaves = self.leaves.reshape(-1, _FANOUT).take(nodes, 0)
        sums = np.array([np.maximum(leaves, 0).sum(1), (leaves == UNSET).sum(1)])
        for level in self._levels:
            level[:, nodes] = sums
            if level is self._levels[-1]:
                break
            nodes = _without_many_repeats(nodes // _FANOUT)
            sums = level.reshape(2, -1, _FANOUT).take(nodes, 1).sum(2)


def _without_many_repeats(nodes: Array) -> Array:
    """Summing a few nodes twice is cheaper than finding out which they are."""
    return nodes if len(nodes) <= 64 else nodes[np.diff(nodes, prepend=-1) != 0]


def _whole_nodes(children: int) -> int:
    return max(1, -(-children // _FANOUT))
