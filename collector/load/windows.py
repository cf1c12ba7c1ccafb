"""What a sampler is given, and what it answers with."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from collector.errors import UsageError

Pad = bool | Literal["before", "after", "both"]
Value = TypeVar("Value")


def padding(value: Any) -> Pad:
    if isinstance(value, bool) or (isinstance(value, str) and value in ("before", "after", "both")):
        return value  # type: ignore[return-value]
    raise UsageError(f'pad must be False, True, "before", "after" or "both", got {value!r}.')


@dataclass(frozen=True, eq=False)
class Windows:
    """The windows on offer. Each array has one entry per usable episode, oldest first.

    Episode `e` offers `counts[e]` windows, which begin at the rows from `starts[e]` on. A loader
    passes the same object until the visible episodes change.
    """

    length: int
    ids: np.ndarray
    #: The first row that may be used: 0, unless `capacity` cuts the episode.
    first: np.ndarray
    rows: np.ndarray
    #: False while more rows may come.
    finished: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    pad: Pad = False
    rank: int = 0
    world_size: int = 1
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        """The number of episodes."""
        return len(self.ids)

    @functools.cached_property
    def positions(self) -> Mapping[str, int]:
        """Each episode's index by its id. Indices change on a refresh; ids do not."""
        return {key: index for index, key in enumerate(self.ids.tolist())}

    def cached(self, key: Hashable, make: Callable[["Windows"], Value]) -> Value:
        """Return `make(self)`, computed once for each `key`."""
        try:
            return self._derived[key]
        except KeyError:
            return self._derived.setdefault(key, make(self))


class Draw(NamedTuple):
    """The rows of one batch.

    `episode` indexes the arrays of `Windows`. With the shape [count], `row` is each window's first
    row; with [count, length], both name every row. A row outside its episode is padding, which
    needs `pad=`. `extras` are arrays with `count` entries that join the batch. `state` comes back
    in the next call.
    """

    episode: np.ndarray
    row: np.ndarray
    extras: Mapping[str, np.ndarray] | None = None
    state: Any = None


class Sampler(Protocol):
    """Chooses rows, and reads none.

    A sampler with a true attribute `crosses_episodes` is also offered the episodes that are
    shorter than a window, and always the same `count`.
    """

    def sample(
        self, windows: Windows, count: int, rng: np.random.Generator, state: Any
    ) -> Draw | None:
        """Return `count` windows or fewer, or None to end the pass.

        The answer must depend on the arguments alone, since prefetching asks ahead of time and may
        ask again. Whatever has to be remembered goes into `Draw.state`: plain lists, dicts, numbers
        and strings that name episodes by id, and are never changed afterwards. It starts as None.
        """


class Runs:
    """Numbers the items of consecutive runs, and finds the run and the offset of a number."""

    def __init__(self, sizes: np.ndarray) -> None:
        self.ends = sizes.cumsum()
        self.begins = self.ends - sizes
        self.total = int(self.ends[-1]) if len(sizes) else 0
        # Episodes of one length are common, and dividing is several times faster than searching.
        self._size = int(sizes[0]) if self.total and (sizes == sizes[0]).all() else 0

    def locate(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        run = numbers // self._size if self._size else self.ends.searchsorted(numbers, "right")
        return run, numbers - self.begins.take(run)


def below(rng: np.random.Generator, limit: int | np.ndarray, count: int) -> np.ndarray:
    """Like `rng.integers(limit, size=count)`, at a third of its cost for a batch."""
    return (rng.random(count) * limit).astype(np.int64)
