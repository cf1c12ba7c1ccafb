"""The samplers that draw each window independently of all others."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from collector import _args
from collector._types import Array
from collector.window.windows import Draw, Numbering, Windows, below


@dataclass(frozen=True)
class Independent:
    """Gives each window a ticket, and the last window of a finished episode `end_weight`."""

    independent_batches: ClassVar[bool] = True

    _: KW_ONLY
    end_weight: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "end_weight", _args.whole_number("end_weight", self.end_weight))

    def _tickets(self, windows: Windows) -> Numbering:
        return windows.cached(("tickets", self.end_weight), self._count_tickets)

    def _count_tickets(self, windows: Windows) -> Numbering:
        more = self.end_weight - 1
        return Numbering(windows.counts + more * windows.finished if more else windows.counts)

    def _draw(self, windows: Windows, episode: Array, ticket: Array) -> Draw:
        if self.end_weight > 1:
            ticket = np.minimum(ticket, windows.counts.take(episode) - 1)
        return Draw(episode, ticket + windows.starts.take(episode))


@dataclass(frozen=True)
class Uniform(Independent):
    """Every window is equally likely, so long episodes come up more often.

    The last window of a finished episode counts `end_weight` times. DreamerV2's `prioritize_ends`
    is `end_weight=length + 1`.
    """

    def sample(self, windows: Windows, count: int, rng: np.random.Generator, state: Any) -> Draw:
        tickets = self._tickets(windows)
        return self._draw(windows, *tickets.locate(below(rng, tickets.total, count)))


@dataclass(frozen=True)
class Episodes(Independent):
    """Every episode is equally likely, and then every window in it, as in PlaNet and Dreamer.

    Within a finished episode, the last window counts `end_weight` times.
    """

    def sample(self, windows: Windows, count: int, rng: np.random.Generator, state: Any) -> Draw:
        tickets = self._tickets(windows)
        episode = below(rng, len(windows), count)
        sizes = tickets.ends.take(episode) - tickets.begins.take(episode)
        return self._draw(windows, episode, below(rng, sizes, count))


@dataclass(frozen=True)
class Recent(Independent):
    """Splits the episodes by age into equal groups, each with its share of the draws, oldest first.

    The remainder joins the newest group, and within a group the draw is as `Uniform`'s. While there
    are fewer episodes than shares, the last shares apply.
    """

    shares: Sequence[float] = (0.1, 0.1, 0.1, 0.7)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "shares", _args.shares("shares", self.shares))

    def sample(self, windows: Windows, count: int, rng: np.random.Generator, state: Any) -> Draw:
        shares, begins, sizes = windows.cached(self, self._groups)
        group = shares.searchsorted(rng.random(count) * shares[-1], "right")
        numbers = begins.take(group) + below(rng, sizes.take(group), count)
        return self._draw(windows, *self._tickets(windows).locate(numbers))

    def _groups(self, windows: Windows) -> tuple[Array, Array, Array]:
        tickets = self._tickets(windows)
        shares = np.array(self.shares[-len(windows) :])
        begins = tickets.begins[np.arange(len(shares)) * (len(windows) // len(shares))]
        sizes = np.diff(begins, append=tickets.total)
        return (shares if shares.any() else sizes).cumsum(), begins, sizes


@dataclass(frozen=True)
class Around:
    """Draws a step, and puts a window around it at random, as DIAMOND does.

    A window that would overhang further than `pad` allows is moved inside, so with `pad="before"`
    the last window of an episode comes `length / 2` times as often as the others.

    `shares` are DIAMOND's `sample_weights`: the episodes are split by age as `Recent` splits them,
    and those of one group are equally likely. Without `shares`, or while there are fewer episodes
    than shares, every step is equally likely.
    """

    independent_batches: ClassVar[bool] = True

    shares: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if self.shares is not None:
            object.__setattr__(self, "shares", _args.shares("shares", self.shares))

    def sample(self, windows: Windows, count: int, rng: np.random.Generator, state: Any) -> Draw:
        steps, ends = windows.cached(self, self._weights)
        episode = ends.searchsorted(rng.random(count) * ends[-1], "right")
        row = windows.first.take(episode) + below(rng, steps.take(episode), count)
        row -= below(rng, max(1, windows.span - 1), count)
        low = windows.starts.take(episode)
        return Draw(episode, row.clip(low, low + windows.counts.take(episode) - 1))

    def _weights(self, windows: Windows) -> tuple[Array, Array]:
        steps = np.maximum(windows.rows - windows.first - 1, 1)
        if self.shares is None or len(windows) < len(self.shares):
            return steps, steps.cumsum()
        sizes = np.full(len(self.shares), len(windows) // len(self.shares))
        sizes[-1] += len(windows) % len(self.shares)
        return steps, np.repeat(np.divide(self.shares, sizes), sizes).cumsum()
