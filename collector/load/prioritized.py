"""The sampler that follows the trainer's priorities."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from collector import _args
from collector.errors import UsageError
from collector.load.sumtree import UNSET, SumTree
from collector.load.windows import Draw, Windows

WEIGHT, KEY = "importance_weight", "priority_key"
_START, _COUNT, _KEY, _SLOT = range(4)


class Priorities:
    """A value for each window, under a key that is never used again.

    Windows are admitted in spans, each a run of one episode's windows with consecutive keys and
    consecutive slots in the tree. Spans are in the order of both. A running episode has many.
    """

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        state = state or {"ids": [], "spans": [], "values": [], "keys": 0, "highest": 0.0}
        self._ids: list[str] = list(state["ids"])
        self._spans = np.array(state["spans"], np.int64).reshape(4, -1)
        self._tree = SumTree(np.array(state["values"], float))
        self._slots, self._keys, self._highest = (
            len(state["values"]),
            state["keys"],
            state["highest"],
        )
        self._windows: Windows | None = None
        self._episode = np.zeros(0, np.int64)

    def state_dict(self) -> dict[str, Any]:
        return {
            "ids": list(self._ids),
            "spans": self._spans.tolist(),
            "values": self._tree.leaves[: self._slots].tolist(),
            "keys": self._keys,
            "highest": self._highest,
        }

    def draw(
        self, windows: Windows, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the episode, first row, key and value of `count` windows."""
        if windows is not self._windows:
            self._drop(windows)
            self._admit(windows)
            self._windows = windows
        unset = self._highest or 1.0
        slots = self._tree.draw(count, rng, unset, self._slots)
        span = self._spans[_SLOT].searchsorted(slots, "right") - 1
        start, _, key, slot = self._spans.take(span, 1)
        values = self._tree.leaves.take(slots)
        values[values == UNSET] = unset
        offset = slots - slot
        return self._episode.take(span), start + offset, key + offset, values

    def update(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Windows that have gone since they were drawn are passed over."""
        if not self._ids or not len(keys):
            return
        span = self._spans[_KEY].searchsorted(keys, "right") - 1
        _, count, key, slot = self._spans.take(span, 1)
        offset = keys - key
        there = (offset >= 0) & (offset < count)
        self._tree.set((slot + offset)[there], values[there])
        self._highest = max(self._highest, float(values.max()))

    def _drop(self, windows: Windows) -> None:
        """Cut the spans down to the windows that are still on offer."""
        episode = np.array([windows.positions.get(key, -1) for key in self._ids], np.int64)
        start, count, key, slot = self._spans
        low = windows.starts[episode]
        before = np.where(episode < 0, count, np.clip(low - start, 0, count))
        kept = np.clip(low + windows.counts[episode] - start, before, count) - before
        gone = [_ranges(slot, before), _ranges(slot + before + kept, count - before - kept)]
        self._tree.set(np.concatenate(gone), 0.0)
        spans = np.array([start + before, kept, key + before, slot + before])
        self._spans, self._episode = np.ascontiguousarray(spans[:, kept > 0]), episode[kept > 0]
        _, count, _, slot = self._spans
        if self._slots > 2 * count.sum():
            self._tree = SumTree(self._tree.leaves[_ranges(slot, count)])
            self._spans[_SLOT], self._slots = count.cumsum() - count, int(count.sum())

    def _admit(self, windows: Windows) -> None:
        """Add spans for the windows before and after those that each episode already has."""
        end = windows.starts + windows.counts
        low, high = end.copy(), windows.starts.copy()
        np.minimum.at(low, self._episode, self._spans[_START])
        np.maximum.at(high, self._episode, self._spans[_START] + self._spans[_COUNT])
        high = np.maximum(low, high)
        start = np.stack([windows.starts, high], 1).ravel()
        count = np.stack([low - windows.starts, end - high], 1).ravel()
        new = np.flatnonzero(count)
        start, count, total = start[new], count[new], int(count.sum())
        offset = count.cumsum() - count
        spans = np.array([start, count, self._keys + offset, self._slots + offset])
        self._spans = np.concatenate([self._spans, spans], 1)
        self._episode = np.concatenate([self._episode, new // 2])
        self._ids = windows.ids[self._episode].tolist()
        self._tree.set(np.arange(self._slots, self._slots + total), UNSET)
        self._keys, self._slots = self._keys + total, self._slots + total


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())


@dataclass(kw_only=True)
class Prioritized:
    """Draws windows in proportion to `(priority + epsilon) ** alpha`.

    A window that has no priority yet counts as the highest so far. Batches gain `priority_key`, for
    the loader's `update_priorities`, and `importance_weight`: `probability ** -beta`, scaled so
    that the batch's largest is 1. `beta` rises linearly to 1 over `anneal_batches`, if given.

    Each loader keeps priorities of its own, at about 12 bytes a window.
    """

    alpha: float = 0.6
    beta: float = 0.4
    epsilon: float = 1e-6
    anneal_batches: int | None = None
    _priorities: Priorities = field(
        default_factory=Priorities, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        self.alpha = _args.number("alpha", self.alpha, 2)
        self.beta = _args.number("beta", self.beta, 1)
        self.epsilon = _args.number("epsilon", self.epsilon, 1e30)
        if self.epsilon < 1e-30:
            raise UsageError(
                f"epsilon must be above 0, so that every window can be drawn, got {self.epsilon}."
            )
        if self.anneal_batches is not None:
            self.anneal_batches = _args.whole_number("anneal_batches", self.anneal_batches)

    def sample(self, windows: Windows, count: int, rng: np.random.Generator, state: Any) -> Draw:
        episode, row, keys, values = self._priorities.draw(windows, count, rng)
        batches, beta = state or 0, self.beta
        if self.anneal_batches:
            beta += (1 - beta) * min(1, batches / self.anneal_batches)
        weights = ((values.min() / values) ** beta).astype(np.float32)
        return Draw(episode, row, {WEIGHT: weights, KEY: keys}, batches + 1)

    def _update(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        self._priorities.update(keys, (priorities + self.epsilon) ** self.alpha)


def checked_update(batch: Any, priorities: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys and priorities that `update_priorities` was given, as flat arrays."""
    if hasattr(batch, "keys"):
        if KEY not in batch:
            raise UsageError(
                f"update_priorities needs the batch's {KEY!r}. Keep it through your transforms."
            )
        batch = batch[KEY]
    keys = _args.as_numpy(KEY, batch)
    values = _args.as_numpy("priorities", priorities)
    if keys.dtype.kind not in "iu":
        raise UsageError(f"{KEY} must hold the integers that the batch had, got {keys.dtype}.")
    if values.shape != keys.shape or values.dtype.kind not in "biuf":
        raise UsageError(
            f"priorities must be one number for each window, of shape {keys.shape}, got "
            f"{values.dtype} {values.shape}. Reduce per-row losses first, by their mean or maximum."
        )
    values = values.astype(float).ravel()
    for value in values.tolist():
        if not 0 <= value < 1e60:
            raise UsageError(f"priorities must be finite and not negative, got {value}.")
    return keys.astype(np.int64).ravel(), values
