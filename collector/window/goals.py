"""Goals: a further row for each window."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import numpy as np

from collector import _args
from collector._types import Array, Integers
from collector.errors import UsageError
from collector.window.windows import Numbering


@dataclass(frozen=True)
class Goals:
    """How `SequenceLoader(goals={name: ...})` draws a goal, and which columns it reads there.

    The three shares add up to 1, and `future` is by default what the other two leave. A final row
    without an observation is never a future or a random goal.

    Args:
        current: The share of goals that are the anchor itself.
        future: The share that are a later row of the anchor's episode; from its last row, that row.
        random: The share that are any row of the window's dataset.
        discount: A future goal is n rows ahead with a probability in proportion to `discount ** n`,
            clipped to the last row. None makes all later rows equally likely.
        anchor: The row of the window from which goals and distances count; -1 is its last.
    """

    columns: Sequence[str]
    _: KW_ONLY
    current: float = 0.0
    future: float | None = None
    random: float = 0.0
    discount: float | None = 0.99
    anchor: int = 0

    def __post_init__(self) -> None:
        current = _args.number("current", self.current, 1)
        random = _args.number("random", self.random, 1)
        rest = max(0.0, 1 - current - random)
        future = rest if self.future is None else _args.number("future", self.future, 1)
        if abs(current + future + random - 1) > 1e-6:
            raise UsageError(
                f"current, future and random must add up to 1, got {current:g}, {future:g} and "
                f"{random:g}."
            )
        discount = None if self.discount is None else _args.number("discount", self.discount, 1)
        if discount == 1:
            raise UsageError("discount must be below 1. For uniform goals, pass discount=None.")
        columns = _args.names("the columns of Goals", self.columns)
        if not columns:
            raise UsageError('Goals needs at least one column, as in Goals(["observ"]).')
        anchor = _args.whole_number("anchor", self.anchor, -(2**31))
        vars(self).update(
            columns=columns,
            current=current,
            future=future,
            random=random,
            discount=discount,
            anchor=anchor,
        )


def place(
    goals: Goals,
    chance: Array,
    episode: Integers,
    row: Integers,
    last: Integers,
    every: tuple[Numbering, Integers],
) -> tuple[Integers, Integers, Integers]:
    """Return each goal's episode, row and distance, given its anchor and a number in [0, 1).

    `last` is the last row that may be a goal in each anchor's episode. `every` numbers all such
    rows of the dataset, and has each episode's first. The range of `chance` is shared out among
    future, current and random goals in this order, and its place within a share picks the row.
    """
    if future := goals.future:
        within, room = chance / future, np.maximum(last - row, 0)
        if goals.discount is None:
            ahead = within * room
        else:
            rate = math.log(goals.discount or 1e-300)
            ahead = np.log(np.maximum(within, 1e-300, out=within), out=within) / rate
        distance = np.minimum(ahead + 1, room).astype(np.int64)
        if future < 1:
            distance *= chance < future
    else:
        distance = np.zeros(len(row), np.int64)
    row = row + distance
    if goals.random:
        numbering, first = every
        chosen = (chance >= 1 - goals.random).nonzero()[0]
        numbers = (1 - chance.take(chosen)) * (numbering.total / goals.random)
        other, offset = numbering.locate(np.minimum(numbers.astype(np.int64), numbering.total - 1))
        episode = episode.copy()
        episode[chosen], row[chosen], distance[chosen] = other, offset + first.take(other), -1
    return episode, row, distance
