"""The sampler that follows the trainer's priorities."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np

from collector import _args
from collector._types import Array, Integers, JsonObject
from collector.errors import UsageError
from collector.load.samplers.sumtree import UNSET, SumTree
from collector.window.windows import Draw, Windows

WEIGHT, KEY = "importance_weight", "priority_key"
_START, _COUNT, _KEY, _SLOT = range(4)


class _Spans(NamedTuple):
    """`table` has the rows `_START` to `_SLOT`; `episode` is each span's place in `windows`."""

    tree: SumTree
    table: Integers
    ids: Sequence[str]
    slots: int
    keys: int
    episode: Integers = np.zeros(0, np.int64)
    windows: Windows | None = None


class Priorities:
    """A value for each window, under a key that is never used again.

    Windows are admitted in spans, each a run of one episode's windows with consecutive keys and
    consecutive slots in the tree. Spans are in the order of both. A running episode has many.
    """

    def __init__(self, state: JsonObject | None = None) -> None:
        state = state or {"ids": [], "spans": [], "values": [], "keys": 0, "highest": 0.0}
        values, table = np.array(state["values"], float), np.array(state["spans"], np.int64)
        self._spans = _Spans(
            SumTree(values), table.reshape(4, -1), list(state["ids"]), len(values), state["keys"]
        )
        self._highest = state["highest"]
        #: True while the tree is being changed, and so after an interrupt of that.
        self._changing = False

    def state_dict(self) -> JsonObject:
        spans = self._sound()
        return {
            "ids": list(spans.ids),
            "spans": spans.table.tolist(),
            "values": spans.tree.leaves[: spans.slots].tolist(),
            "keys": spans.keys,
            "highest": self._highest,
        }

    def draw(
        self, windows: Windows, count: int, rng: np.random.Generator
    ) -> tuple[Array, Array, Array, Array]:
        """Return the episode, first row, key and value of `count` windows."""
        spans = self._sound()
        if windows is not spans.windows:
            self._changing = True
            spans = self._spans = _with_new_windows(_without_gone_windows(spans, windows), windows)
            self._changing = False
        unset = self._highest or 1.0
        slots = spans.tree.draw(count, rng, unset, spans.slots)
        span = spans.table[_SLOT].searchsorted(slots, "right") - 1
        start, _, key, slot = spans.table.take(span, 1)
        values = spans.tree.leaves.take(slots)
        values[values == UNSET] = unset
        offset = slots - slot
        return spans.episode.take(span), start + offset, key + offset, values

    def update(self, keys: Array, values: Array) -> None:
        """Windows that have gone since they were drawn are passed over."""
        spans = self._sound()
        if not spans.ids or not len(keys):
            return
        span = spans.table[_KEY].searchsorted(keys, "right") - 1
        _, count, key, slot = spans.table.take(span, 1)
        offset = keys - key
        there = (offset >= 0) & (offset < count)
        self._highest, self._changing = max(self._highest, float(values.max())), True
        spans.tree.set((slot + offset)[there], values[there])
        self._changing = False

    def _sound(self) -> _Spans:
        """After an interrupted change, build the tree again from the leaves that the spans use."""
        if self._changing:
            spans = self._spans
            used, leaves = _ranges(spans.table[_SLOT], spans.table[_COUNT]), np.zeros(spans.slots)
            leaves[used] = np.where(spans.tree.leaves[used] == 0, UNSET, spans.tree.leaves[used])
            self._spans, self._changing = spans._replace(tree=SumTree(leaves)), False
        return self._spans


def _without_gone_windows(spans: _Spans, windows: Windows) -> _Spans:
    episode = np.array([windows.positions.get(key, -1) for key in spans.ids], np.int64)
    start, count, key, slot = spans.table
    low = windows.starts[episode]
    before = np.where(episode < 0, count, np.clip(low - start, 0, count))
    kept = np.clip(low + windows.counts[episode] - start, before, count) - before
    gone = [_ranges(slot, before), _ranges(slot + before + kept, count - before - kept)]
    spans.tree.set(np.concatenate(gone), 0.0)
    table = np.array([start + before, kept, key + before, slot + before])
    spans = spans._replace(table=table[:, kept > 0].copy(), episode=episode[kept > 0])
    _, count, _, slot = spans.table
    if spans.slots > 2 * count.sum():
        tree = SumTree(spans.tree.leaves[_ranges(slot, count)])
        spans.table[_SLOT] = count.cumsum() - count
        return spans._replace(tree=tree, slots=int(count.sum()))
    return spans


def _with_new_windows(spans: _Spans, windows: Windows) -> _Spans:
    """Add spans for the windows before and after those that each episode already has."""
    end = windows.starts + windows.counts
    low, high = end.copy(), windows.starts.copy()
    np.minimum.at(low, spans.episode, spans.table[_START])
    np.maximum.at(high, spans.episode, spans.table[_START] + spans.table[_COUNT])
    high = np.maximum(low, high)
    start = np.stack([windows.starts, high], 1).ravel()
    count = np.stack([low - windows.starts, end - high], 1).ravel()
    new = np.flatnonzero(count)
    start, count, total = start[new], count[new], int(count.sum())
    offset = count.cumsum() - count
    added = np.array([start, count, spans.keys + offset, spans.slots + offset])
    table = np.concatenate([spans.table, added], 1)
    episode = np.concatenate([spans.episode, new // 2])
    spans.tree.set(np.arange(spans.slots, spans.slots + total), UNSET)
    ids, slots, keys = windows.ids[episode].tolist(), spans.slots + total, spans.keys + total
    return _Spans(spans.tree, table, ids, slots, keys, episode, windows)


def _ranges(starts: Array, counts: Array) -> Array:
    return cast(
        Array, np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
    )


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

    def for_dataset(self) -> "Prioritized":
        return replace(self)

    def save_priorities(self) -> JsonObject:
        return self._priorities.state_dict()

    def load_priorities(self, state: JsonObject) -> None:
        self._priorities = Priorities(state)

    def set_priorities(self, keys: Array, priorities: Array) -> None:
        self._priorities.update(keys, (priorities + self.epsilon) ** self.alpha)


def checked_update(batch: Any, priorities: Any) -> tuple[Array, Array]:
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
