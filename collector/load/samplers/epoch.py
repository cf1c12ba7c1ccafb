"""The sampler that visits every window once."""

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

import numpy as np

from collector import _args
from collector._types import Array
from collector.errors import UsageError
from collector.load.windows import Draw, Numbering, Windows

_CHUNK = 4096
_ROUNDS = 6


def strided_counts(windows: Windows, stride: int) -> Array:
    """How many windows each episode has at a stride. `pad=True` adds one for rows left over."""
    counts = (windows.counts - 1) // stride + 1
    if windows.pad is True:
        last = windows.starts + (counts - 1) * stride
        counts += last + max(windows.length * windows.step, stride) < windows.rows
    return cast(Array, counts)


@dataclass(frozen=True)
class Epoch:
    """Every `stride`-th window of each episode exactly once; then the loader stops.

    The last batch may be smaller, unless `drop_last`. Ranks get disjoint windows, whatever their
    seeds, and with `drop_last` equally many batches. Episodes and rows that appear during a pass
    wait for the next one; those that go are passed over.
    """

    stride: int = 1
    _: KW_ONLY
    shuffle: bool = True
    drop_last: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "stride", _args.whole_number("stride", self.stride))

    def sample(
        self, windows: Windows, count: int, rng: np.random.Generator, state: Any
    ) -> Draw | None:
        if state is None:
            plan = windows.cached(("plan", self.stride), self._plan)
            state = {"plan": plan, "key": int(rng.integers(2**53)), "done": 0}
        plan, done = state["plan"], state["done"]
        # The plan is kept beside what is made from it, so that its id stays taken.
        _, numbering, starts, index = windows.cached(
            id(plan), functools.partial(_locate_plan, plan)
        )
        mine = len(range(windows.rank, numbering.total, windows.world_size))
        limit = self._limit(windows, numbering.total, count)
        episode = row = np.zeros(0, np.int64)
        while len(episode) < count and done < limit:
            stop = min(done + count - len(episode), limit)
            order = (
                _shuffled(state["key"], mine, done, stop) if self.shuffle else np.arange(done, stop)
            )
            planned, offset = numbering.locate(order * windows.world_size + windows.rank)
            found, start = index.take(planned), starts.take(planned) + offset * self.stride
            there = (found >= 0) & (start >= windows.starts[found]) & (start < windows.rows[found])
            if windows.pad is not True:
                there &= start < windows.starts[found] + windows.counts[found]
            episode = np.concatenate([episode, found[there]])
            row = np.concatenate([row, start[there]])
            done = stop
        if len(episode) < (count if self.drop_last else 1):
            return None
        return Draw(episode, row, None, {**state, "done": done})

    def check_loader(self, length: int, datasets: int) -> None:
        if datasets > 1:
            raise UsageError(
                "An epoch visits every window once, so it takes no weights. Pass a list of paths "
                "without weights, or use another sampler."
            )

    def count_batches(self, windows: Windows, count: int) -> int:
        """The number of batches in a pass that begins now."""
        total = int(strided_counts(windows, self.stride).sum())
        return -(-self._limit(windows, total, count) // count)

    def _limit(self, windows: Windows, total: int, count: int) -> int:
        if self.drop_last:
            return total // windows.world_size // count * count
        return len(range(windows.rank, total, windows.world_size))

    def _plan(self, windows: Windows) -> dict[str, list[Any]]:
        return {
            "ids": windows.ids.tolist(),
            "starts": windows.starts.tolist(),
            "counts": strided_counts(windows, self.stride).tolist(),
        }


def _locate_plan(plan: dict[str, Any], windows: Windows) -> tuple[Any, Numbering, Array, Array]:
    index = np.array([windows.positions.get(key, -1) for key in plan["ids"]])
    return plan, Numbering(np.array(plan["counts"])), np.array(plan["starts"]), index


def _shuffled(key: int, size: int, start: int, stop: int) -> Array:
    """Part of a permutation of `range(size)` that is never held whole."""
    first, last = start // _CHUNK, (stop - 1) // _CHUNK
    chunks = [_chunk(key, size, index) for index in range(first, last + 1)]
    joined = np.concatenate(chunks) if first < last else chunks[0]
    return joined[start - first * _CHUNK : stop - first * _CHUNK]


@functools.lru_cache(16)
def _chunk(key: int, size: int, index: int) -> Array:
    rng = np.random.default_rng(key)
    if size <= _CHUNK:
        return rng.permutation(size)
    # A Feistel network permutes a power of 4. Repeating it leads each value back below `size`.
    bits = np.uint64(((size - 1).bit_length() + 1) // 2)
    keys = rng.integers(2**64, size=_ROUNDS, dtype=np.uint64)
    values = np.arange(index * _CHUNK, min((index + 1) * _CHUNK, size), dtype=np.uint64)
    todo = np.arange(len(values))
    while len(todo):
        left, right = np.divmod(values[todo], np.uint64(1) << bits)
        for round_key in keys:
            mixed = (right + round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            left, right = right, left ^ (mixed >> (np.uint64(64) - bits))
        values[todo] = (left << bits) | right
        todo = todo[values[todo] >= size]
    return values.astype(np.int64)
