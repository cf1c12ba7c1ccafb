"""The sampler that visits every window once.

A pass has one order for all ranks. Its state holds the windows (`plan`), the number of ranks that
began it (`world`), their `keys`, and how many places of the order all ranks together have `served`.
Places r, r + world, ... hold windows r, r + world, ..., shuffled by rank r's key. Any number of
ranks can go on from there, each with every `world_size`-th place. The ranks that began the pass
need only their own keys, so a state has just that one until it is carried over to other ranks.
"""

import functools
import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, cast

import numpy as np

from collector import _args
from collector._types import Array, JsonObject
from collector.errors import UsageError
from collector.window.windows import Draw, Numbering, Windows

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
    seeds, in equally many batches. For that the last two may be smaller, and the last is empty
    where a rank has fewer windows than batches. Episodes and rows that appear during a pass wait
    for the next one; those that go are passed over.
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
        rank, ranks = windows.rank, windows.world_size
        if state is None:
            plan = windows.cached(("plan", self.stride), self._plan)
            state = {"plan": plan, "world": ranks, "keys": [draw_key(rng)], "served": 0}
        plan, served = state["plan"], state["served"]
        # The plan is kept beside what is made from it, so that its id stays taken.
        _, numbering, starts, index = windows.cached(
            id(plan), functools.partial(_locate_plan, plan)
        )
        total = numbering.total
        if total - served < (count * ranks if self.drop_last else 1):
            return None
        episode = row = np.zeros(0, np.int64)
        while len(episode) < count and served < total:
            stop = min(served + (count - len(episode)) * ranks, total)
            if 0 < total - stop < ranks and count > 1 and not self.drop_last:
                stop = total - ranks  # Leave each rank a window for its last batch.
            numbers = self._numbers(state, total, rank, ranks, served, stop)
            planned, offset = numbering.locate(numbers)
            found, start = index.take(planned), starts.take(planned) + offset * self.stride
            there = (found >= 0) & (start >= windows.starts[found]) & (start < windows.rows[found])
            if windows.pad is not True:
                there &= start < windows.starts[found] + windows.counts[found]
            episode = np.concatenate([episode, found[there]])
            row = np.concatenate([row, start[there]])
            served = stop
            if ranks > 1:  # Replacing windows that have gone would put it ahead of the others.
                break
        if ranks == 1 and len(episode) < (count if self.drop_last else 1):
            return None
        return Draw(episode, row, None, {**state, "served": served})

    def check_loader(self, length: int, datasets: int) -> None:
        if datasets > 1:
            raise UsageError(
                "An epoch visits every window once, so it takes no weights. Pass a list of paths "
                "or Datasets without weights or shares, or use another sampler."
            )

    def count_batches(self, windows: Windows, count: int) -> int:
        """The number of batches in a pass that begins now."""
        total = int(strided_counts(windows, self.stride).sum())
        at_once = count * windows.world_size
        return total // at_once if self.drop_last else -(-total // at_once)

    def _numbers(
        self, state: JsonObject, total: int, rank: int, ranks: int, start: int, stop: int
    ) -> Array:
        """The windows at this rank's places of the order, from place `start` to `stop`."""
        low, high = -((rank - start) // ranks), -((rank - stop) // ranks)
        if not self.shuffle or low == high:
            return np.arange(low, high) * ranks + rank
        order = tuple(state["keys"]), state["world"], total
        first, last = low // _CHUNK, (high - 1) // _CHUNK
        chunks = [_chunk(*order, rank, ranks, index) for index in range(first, last + 1)]
        joined = np.concatenate(chunks) if first < last else chunks[0]
        return joined[low - first * _CHUNK : high - first * _CHUNK]

    def _plan(self, windows: Windows) -> dict[str, list[Any]]:
        return {
            "ids": windows.ids.tolist(),
            "starts": windows.starts.tolist(),
            "counts": strided_counts(windows, self.stride).tolist(),
        }


def draw_key(rng: np.random.Generator) -> int:
    """A rank's key for a pass, from the generator of the pass's first batch."""
    return int(rng.integers(2**53))


def upgraded(state: JsonObject, rank: int, ranks: int, count: int) -> JsonObject:
    """Earlier releases saved one rank's `key`, and how many of its own windows it had `done`."""
    if "done" not in state:
        return state
    total, done = sum(state["plan"]["counts"]), state["done"]
    ended = done % count and done == len(range(rank, total, ranks))
    served = total if ended else min(done * ranks, total)
    return {"plan": state["plan"], "world": ranks, "keys": [state["key"]], "served": served}


def _locate_plan(plan: dict[str, Any], windows: Windows) -> tuple[Any, Numbering, Array, Array]:
    index = np.array([windows.positions.get(key, -1) for key in plan["ids"]])
    return plan, Numbering(np.array(plan["counts"])), np.array(plan["starts"]), index


@functools.lru_cache(16)
def _chunk(
    keys: tuple[int, ...], world: int, total: int, rank: int, ranks: int, index: int
) -> Array:
    """The windows at some of a rank's places. The order is never held whole."""
    places = range(rank, total, ranks)[index * _CHUNK : (index + 1) * _CHUNK]
    numbers, period = np.empty(len(places), np.int64), world // math.gcd(world, ranks)
    for at, place in enumerate(places[:period]):
        (start, owner), stop = divmod(place, world), places[at::period][-1] // world + 1
        size = len(range(owner, total, world))
        order = _shuffled(keys[owner % len(keys)], size, start, stop, period * ranks // world)
        numbers[at::period] = order * world + owner
    return numbers


def _shuffled(key: int, size: int, start: int, stop: int, step: int = 1) -> Array:
    """A slice of a permutation of `range(size)`."""
    rng = np.random.default_rng(key)
    if size <= _CHUNK:
        return rng.permutation(size)[start:stop:step]
    # A Feistel network permutes a power of 4. Repeating it leads each value back below `size`.
    bits = np.uint64(((size - 1).bit_length() + 1) // 2)
    keys = rng.integers(2**64, size=_ROUNDS, dtype=np.uint64)
    values = np.arange(start, stop, step, dtype=np.uint64)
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
