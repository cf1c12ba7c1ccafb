"""The sampler whose batch rows go on from batch to batch."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from collector import _args
from collector.errors import UsageError
from collector.window.windows import Draw, Numbering, Windows, below

#: An episode's id, rows `start` to `stop` of it, and whether the first of them follows a jump.
#: With `frame_skip`, `stop` is the row that would come next.
Piece = tuple[str, int, int, bool]


@dataclass(frozen=True, kw_only=True)
class Stream:
    """Each batch row goes on where it stopped, so that a recurrent state can be carried.

    A row begins at a random step. After an episode's last stored row comes the first row of a
    random episode, so every step is equally likely and no episode is too short. `is_first` is true
    wherever a row does not follow from the one before, also at a beginning in mid-episode.

    Args:
        overlap: Each batch repeats this many of the last rows of the one before.
        restart_every: Begin anew at random steps after this many batches, as DreamerV3 does after
            `consec`. 1 gives independent windows that cross episodes.
    """

    crosses_episodes: ClassVar[bool] = True

    overlap: int = 0
    restart_every: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "overlap", _args.whole_number("overlap", self.overlap, 0))
        if self.restart_every is not None:
            every = _args.whole_number("restart_every", self.restart_every)
            object.__setattr__(self, "restart_every", every)

    def sample(self, windows: Windows, count: int, rng: np.random.Generator, state: Any) -> Draw:
        length, step = windows.length, windows.step
        self.check_loader(length, 1)
        if state is None or state["batches"] == self.restart_every:
            state = {"batches": 0, "tails": [[]] * count}
        steps, ids, first, rows = windows.cached("stream", _tables)
        positions = windows.positions
        pieces: list[Piece] = []
        tails = []
        for tail in state["tails"]:
            of_stream: list[Piece] = [tuple(piece) for piece in tail]
            if not of_stream or not all(
                (at := positions.get(key)) is not None
                and first[at] <= start
                and stop - step < rows[at]
                for key, start, stop, _ in of_stream
            ):
                episode, offset = steps.locate(below(rng, steps.total, 1))
                start = first[episode[0]] + int(offset[0])
                of_stream = [(ids[episode[0]], start, start, True)]
            key, start, _, jumped = of_stream.pop()
            missing = length * step - sum(piece[2] - piece[1] for piece in of_stream)
            at = positions[key]
            while True:
                stop = start + min(len(range(start, rows[at], step)) * step, missing)
                if stop > start:
                    of_stream.append((ids[at], start, stop, jumped))
                    missing -= stop - start
                if not missing:
                    break
                at = int(rng.random() * len(ids))
                start, jumped = first[at], True
            pieces += of_stream
            tails.append(_last_rows(of_stream, self.overlap * step))
        keys, starts, stops, jumps = zip(*pieces, strict=True)
        sizes = np.subtract(stops, starts) // step
        begins = sizes.cumsum() - sizes
        is_first = np.zeros(count * length, bool)
        is_first[begins] = jumps
        row = np.repeat(starts - begins * step, sizes) + np.arange(0, count * length * step, step)
        return Draw(
            np.repeat([positions[key] for key in keys], sizes).reshape(count, length),
            row.reshape(count, length),
            {"is_first": is_first.reshape(count, length)},
            {"batches": state["batches"] + 1, "tails": tails},
        )

    def check_loader(self, length: int, datasets: int) -> None:
        if self.overlap >= length:
            raise UsageError(f"overlap must be below length={length}, got {self.overlap}.")


def _tables(windows: Windows) -> tuple[Numbering, list[str], list[int], list[int]]:
    steps = Numbering(windows.rows - windows.first)
    return steps, windows.ids.tolist(), windows.first.tolist(), windows.rows.tolist()


def _last_rows(pieces: list[Piece], count: int) -> list[list[Any]]:
    """The pieces that hold the last `count` rows; for none, an empty piece at the end."""
    tail = []
    for key, start, stop, jumped in reversed(pieces):
        taken = min(count, stop - start)
        tail.append([key, stop - taken, stop, jumped and stop - taken == start])
        count -= taken
        if not count:
            break
    return tail[::-1]
