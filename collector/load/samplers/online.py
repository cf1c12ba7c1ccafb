"""The sampler that serves new rows first."""

import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from collector import _args
from collector._types import Array, Integers, JsonObject
from collector.load.samplers.independent import Uniform
from collector.window.windows import Draw, Numbering, Windows, below

_UNIFORM = Uniform()


class _Queue(NamedTuple):
    """For each episode, how far its queue has been served. The arrays are never changed."""

    windows: Windows
    #: Those that have been served, or left to other ranks.
    served: Integers
    #: Those that it had at the first batch.
    backlog: Integers


@dataclass(frozen=True, kw_only=True)
class Online:
    """DreamerV3's queue: a batch begins with windows not yet served, and the rest is uniform.

    Each episode is cut into windows of `length` rows from row 0 on. Each is served once, to one
    rank, as soon as its last row exists, older episodes first. Episodes that have not grown since
    the first batch come after the others. The rows that are left at an episode's end are served if
    `pad` lets a window overhang there, or with `crosses_episodes`.

    Args:
        crosses_episodes: A window that reaches an episode's last stored row goes on in a random
            episode, as in `Stream`. No episode is then too short, and every row is equally likely.
    """

    crosses_episodes: bool = False

    def __post_init__(self) -> None:
        _args.flag("crosses_episodes", self.crosses_episodes)

    def sample(self, windows: Windows, count: int, rng: np.random.Generator, state: Any) -> Draw:
        low, high = windows.cached(self, self._due_numbers)
        served, backlog = _counts(state, windows, high)
        if self.crosses_episodes:
            rows = windows.cached("rows", lambda offered: Numbering(offered.rows - offered.first))
            episode, row = rows.locate(below(rng, rows.total, count))
            row += windows.first.take(episode)
        else:
            episode, row, _, _ = _UNIFORM.sample(windows, count, rng, None)
        waiting = (served < high).nonzero()[0]
        if len(waiting):
            served, taken, ranks = served.copy(), 0, windows.world_size
            stale = high.take(waiting) <= backlog.take(waiting)
            for at in waiting.take(stale.argsort(kind="stable")):
                first = max(served.item(at), low.item(at))
                if ranks > 1:
                    first += (windows.rank - first - zlib.crc32(windows.id_of(at).encode())) % ranks
                due = range(first, high.item(at), ranks)
                chosen = due[: count - taken]
                places, taken = slice(taken, taken + len(chosen)), taken + len(chosen)
                episode[places] = at
                row[places] = [number * windows.length * windows.step for number in chosen]
                served[at] = high[at] if chosen == due else due[len(chosen)]
                if taken == count:
                    break
        state = _Queue(windows, served, backlog)
        if not self.crosses_episodes:
            return Draw(episode, row, None, state)
        episode, row, is_first = _continued(windows, episode, row, rng)
        return Draw(episode, row, {"is_first": is_first}, state)

    def save_state(self, state: _Queue | JsonObject) -> JsonObject:
        if not isinstance(state, _Queue):
            return state
        served, backlog = state.served.tolist(), state.backlog.tolist()
        return {"ids": state.windows.ids.tolist(), "served": served, "backlog": backlog}

    def _due_numbers(self, windows: Windows) -> tuple[Integers, Integers]:
        """The numbers of each episode's first window on offer, and of the one after its last."""
        size = windows.length * windows.step
        if self.crosses_episodes or windows.pad in (True, "after", "both"):
            last = windows.rows - np.where(windows.finished, 1, windows.span)
        else:
            last = windows.starts + windows.counts - 1
        return -(-np.maximum(windows.starts, windows.first) // size), last // size + 1


def _counts(state: Any, windows: Windows, present: Integers) -> tuple[Integers, Integers]:
    """`served` and `backlog` of a state, for the episodes of these windows."""
    if state is None:
        return np.zeros(len(windows), np.int64), present
    if isinstance(state, _Queue):
        if (places := windows.moved_from(state.windows)) is None:
            return state[1:]
        counts = np.array(state[1:])
    else:
        places, counts = windows.find(state["ids"]), np.array([state["served"], state["backlog"]])
    moved = np.zeros((2, len(windows)), np.int64)
    moved[:, places[places >= 0]] = counts[:, places >= 0]
    return moved[0], moved[1]


def _continued(
    windows: Windows, episode: Array, row: Array, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Every row of each window, going on in random episodes, and where it jumps."""
    steps = np.arange(0, windows.span, windows.step)
    episodes, rows = episode[:, None].repeat(windows.length, 1), row[:, None] + steps
    jumps = np.zeros(rows.shape, bool)
    jumps[:, 0] = True
    while len(over := (rows[:, -1] >= windows.rows.take(episodes[:, -1])).nonzero()[0]):
        for at, other in zip(over.tolist(), below(rng, len(windows), len(over)), strict=True):
            beyond = rows.item(at, -1) - windows.rows.item(episodes.item(at, -1))
            count = beyond // windows.step + 1
            episodes[at, -count:], jumps[at, -count] = other, True
            rows[at, -count:] = steps[:count] + windows.first[other]
    return episodes, rows, jumps
