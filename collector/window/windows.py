"""What a sampler is given, and what it answers with."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, cast

import numpy as np

from collector._types import Array
from collector.index.index import Index
from collector.index.keys import match, match_integers

Pad = bool | Literal["before", "after", "both"]
Value = TypeVar("Value")


class _Ids:
    """The field `Windows.ids`. Given an index, it makes the ids when they are first asked for."""

    def __get__(self, windows: "Windows | None", owner: type) -> Array:
        if windows is None:
            raise AttributeError("ids")
        ids: Array | Index = vars(windows)["ids"]
        return ids.ids if isinstance(ids, Index) else ids

    def __set__(self, windows: "Windows", ids: Array | Index) -> None:
        vars(windows)["ids"] = ids


@dataclass(frozen=True, eq=False)
class Windows:
    """The windows on offer. Each array has one entry per usable episode, oldest first.

    Episode `e` offers `counts[e]` windows, which begin at the rows from `starts[e]` on. A loader
    passes the same object until the visible episodes change.
    """

    length: int
    ids: Array
    #: The first row that may be used: 0, unless `capacity` cuts the episode.
    first: Array
    rows: Array
    #: False while more rows may come.
    finished: Array
    starts: Array
    counts: Array
    pad: Pad = False
    rank: int = 0
    world_size: int = 1
    #: The distance between a window's rows: `frame_skip`, or 1.
    step: int = 1
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        """The number of episodes."""
        return len(self.rows)

    @property
    def span(self) -> int:
        """The number of rows from a window's first to its last."""
        return (self.length - 1) * self.step + 1

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"ids": self.ids}

    @functools.cached_property
    def positions(self) -> Mapping[str, int]:
        """Each episode's index by its id. Indices change on a refresh; ids do not."""
        return {key: index for index, key in enumerate(self.ids.tolist())}

    def moved_from(self, earlier: "Windows") -> Array | None:
        """The index here of each episode of the loader's `earlier` windows, or -1.

        None if both have the same episodes in the same order.
        """
        old, new = vars(earlier)["ids"], vars(self)["ids"]
        if not (isinstance(old, Index) and isinstance(new, Index)):
            return None if np.array_equal(earlier.ids, self.ids) else self.find(earlier.ids)
        before, now = old.table.number, new.table.number
        if before is now or before.tobytes() == now.tobytes():
            return None
        places = match_integers(now, before)
        # An episode that was gone for a while has come back under a new number.
        if len(lost := np.flatnonzero(places < 0)):
            places[lost] = match(new.keyed_handles(), old.subset(lost).keyed_handles())
        return places

    def find(self, ids: Iterable[str]) -> Array:
        """The index of each id, or -1. For a few ids this is cheaper than `positions`."""
        if isinstance(index := vars(self)["ids"], Index):
            return index.find(ids)
        return np.array([self.positions.get(key, -1) for key in ids], np.int64)

    def id_of(self, episode: int) -> str:
        """One of `ids`, without making the others."""
        ids = vars(self)["ids"]
        return ids.id_of(episode) if isinstance(ids, Index) else str(ids[episode])

    def cached(self, key: Hashable, make: Callable[["Windows"], Value]) -> Value:
        """Return `make(windows)`, called with this object, and only once for each `key`."""
        try:
            return cast(Value, self._derived[key])
        except KeyError:
            return cast(Value, self._derived.setdefault(key, make(self)))


Windows.ids = _Ids()  # type: ignore[assignment]


class Draw(NamedTuple):
    """The rows of one batch.

    `episode` indexes the arrays of `Windows`. With the shape [count], `row` is each window's first
    row; with [count, length], both name every row. A row outside its episode is padding, which
    needs `pad=`. `extras` are arrays with `count` entries that join the batch. `state` comes back
    in the next call.
    """

    episode: Array
    row: Array
    extras: Mapping[str, Array] | None = None
    state: Any = None


class Sampler(Protocol):
    """Chooses rows, and reads none.

    Only `sample` is required. `Hooks` lists what else a sampler may have.
    """

    def sample(
        self, windows: Windows, count: int, rng: np.random.Generator, state: Any
    ) -> Draw | None:
        """Return `count` windows or fewer, or None to end the pass.

        The answer must depend on the arguments alone, since prefetching asks ahead of time and may
        ask again. Whatever has to be remembered goes into `Draw.state`: plain lists, dicts, numbers
        and strings that name episodes by id, and are never changed afterwards. It starts as None.
        """


class Hooks(NamedTuple):
    """The optional attributes and methods of a sampler, with their defaults."""

    #: It is also offered the episodes that are shorter than a window, and always the same `count`.
    crosses_episodes: bool = False
    #: It has no state, so copies of it in several processes need not see the same episodes.
    independent_batches: bool = False
    #: `(length, datasets)`: raises if a new loader does not suit it.
    check_loader: Callable[[int, int], None] | None = None
    #: `(windows, count)`: the number of batches in a pass, for a sampler whose passes end.
    count_batches: Callable[[Windows, int], int] | None = None
    #: `()`: the sampler to use for one dataset of one loader, for one that keeps data of its own.
    for_dataset: Callable[[], Sampler] | None = None
    #: `(keys, priorities)`: takes `update_priorities` for the keys in its extra `priority_key`.
    set_priorities: Callable[[Array, Array], None] | None = None
    #: `()` and `(state)`: its own data as plain data, and back, for the loader's `state_dict`.
    save_priorities: Callable[[], Any] | None = None
    load_priorities: Callable[[Any], None] | None = None
    #: `(state)`: a `Draw.state` that is not plain data as such, in a form that `sample` takes too.
    save_state: Callable[[Any], Any] | None = None

    @classmethod
    def of(cls, sampler: Sampler) -> "Hooks":
        return cls._make(
            getattr(sampler, name, value) for name, value in cls._field_defaults.items()
        )


class Numbering:
    """Numbers the items of consecutive groups, and finds the group and the offset of a number."""

    def __init__(self, sizes: Array) -> None:
        self._sizes, self.total = sizes, int(sizes.sum())
        # Episodes of one length are common, and dividing is several times faster than searching.
        self._size = int(sizes[0]) if self.total and (sizes == sizes[0]).all() else 0

    @functools.cached_property
    def _bounds(self) -> Array:
        bounds = np.zeros(len(self._sizes) + 1, np.int64)
        self._sizes.cumsum(out=bounds[1:])
        return bounds

    @property
    def begins(self) -> Array:
        return self._bounds[:-1]

    @property
    def ends(self) -> Array:
        return self._bounds[1:]

    def locate(self, numbers: Array) -> tuple[Array, Array]:
        if self._size:
            group = numbers // self._size
            return group, numbers - group * self._size
        group = self.ends.searchsorted(numbers, "right")
        return group, numbers - self._bounds.take(group)


def below(rng: np.random.Generator, limit: int | np.ndarray, count: int) -> Array:
    """Like `rng.integers(limit, size=count)`, at a third of its cost for a batch."""
    return (rng.random(count) * limit).astype(np.int64)
