"""A tree of sums, to draw leaves by weight in logarithmic time."""

import numpy as np

#: A leaf with this value has whatever weight a draw names for it.
UNSET = -1.0
_FANOUT = 32
_MAX_DEPTH = 8


class SumTree:
    """Each node holds the sum of the set leaves below it, and the number of unset ones.

    Sums are always computed afresh from the children, so they never drift. A draw uses a random
    number of its own at each level. Changing a few leaves then changes few of the draws that the
    same generator gives, which is what keeps prefetched batches valid.
    """

    def __init__(self, leaves: np.ndarray) -> None:
        self._build(leaves, len(leaves))

    def _build(self, leaves: np.ndarray, room: int) -> None:
        self.leaves = np.zeros(_whole_nodes(room) * _FANOUT)
        self.leaves[: len(leaves)] = leaves
        self._levels: list[np.ndarray] = []
        nodes = len(self.leaves) // _FANOUT
        while nodes > 1:
            nodes = _whole_nodes(nodes)
            self._levels.append(np.zeros((2, nodes * _FANOUT)))
        self._sum(np.arange(len(self.leaves) // _FANOUT))

    def set(self, slots: np.ndarray, values: np.ndarray | float) -> None:
        """Set leaves, growing as needed."""
        if len(slots):
            if (needed := int(slots.max()) + 1) > len(self.leaves):
                self._build(self.leaves, needed * 3 // 2)
            self.leaves[slots] = values
            self._sum(np.unique(slots // _FANOUT))

    def draw(self, count: int, rng: np.random.Generator, unset: float) -> np.ndarray:
        """Return the slots of `count` leaves. How much room the tree has makes no difference."""
        chances = 1 - rng.random((_MAX_DEPTH, count, 1))
        nodes = np.zeros(count, np.int64)
        for depth in range(len(self._levels), -1, -1):
            if depth:
                sums, counts = self._levels[depth - 1].reshape(2, -1, _FANOUT).take(nodes, 1)
                weights = sums + counts * unset
            else:
                weights = self.leaves.reshape(-1, _FANOUT).take(nodes, 0)
                weights[weights == UNSET] = unset
            ends = weights.cumsum(1)
            nodes = nodes * _FANOUT + (ends >= chances[depth] * ends[:, -1:]).argmax(1)
        return nodes

    def _sum(self, nodes: np.ndarray) -> None:
        """Bring these parents of leaves, and everything above them, up to date."""
        leaves = self.leaves.reshape(-1, _FANOUT).take(nodes, 0)
        sums = np.array([np.maximum(leaves, 0).sum(1), (leaves == UNSET).sum(1)])
        for level in self._levels:
            level[:, nodes] = sums
            nodes = np.unique(nodes // _FANOUT)
            sums = level.reshape(2, -1, _FANOUT).take(nodes, 1).sum(2)


def _whole_nodes(children: int) -> int:
    return max(1, -(-children // _FANOUT))
