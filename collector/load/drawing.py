"""Which rows batch k holds. Drawing changes nothing, so it can be done ahead and done again."""

import copy
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from collector._types import Array
from collector.errors import UsageError
from collector.load.batches import Draws
from collector.load.samplers.epoch import Epoch
from collector.load.samplers.independent import Around, Episodes, Recent, Uniform
from collector.load.samplers.online import Online
from collector.load.samplers.prioritized import KEY, Prioritized
from collector.load.samplers.stream import Stream
from collector.window.offer import Offer, WindowRules
from collector.window.rows import CHANCE
from collector.window.windows import Draw, Hooks, Sampler, Windows

NAMED: dict[str, type] = {
    "uniform": Uniform,
    "episodes": Episodes,
    "recent": Recent,
    "around": Around,
    "prioritized": Prioritized,
    "online": Online,
    "epoch": Epoch,
    "stream": Stream,
}


class Cursor(NamedTuple):
    """Batch `number` comes next, once `skip` others have been drawn and left to other workers."""

    number: int
    states: tuple[Any, ...]
    skip: int = 0


def as_sampler(sampler: str | Sampler) -> Sampler:
    if isinstance(sampler, str) and sampler in NAMED:
        return cast(Sampler, NAMED[sampler]())
    if isinstance(sampler, str | type) or not callable(getattr(sampler, "sample", None)):
        raise UsageError(
            f"sampler must be one of {', '.join(map(repr, NAMED))}, or an object with a sample "
            f"method such as collector.samplers.Epoch(stride=8), got {sampler!r}."
        )
    return sampler


class Drawer:
    """Shares each batch out among the datasets, and asks the sampler for each share."""

    def __init__(
        self,
        sampler: Sampler,
        batch_size: int,
        weights: Sequence[float],
        seed: int,
        rules: WindowRules,
    ) -> None:
        hooks = Hooks.of(sampler)
        self.samplers = [hooks.for_dataset() if hooks.for_dataset else sampler for _ in weights]
        self.hooks = [Hooks.of(each) for each in self.samplers]
        self.seed, self._rank, self.batch_size = seed, rules.rank, batch_size
        self._layout = rules.layout
        #: Only every `every`-th batch is this process's.
        self.every = 1
        # A subclass may draw differently, so only the built-in classes themselves go unchecked.
        self._trusted = type(sampler) in NAMED.values()
        self._stateless = self._trusted and hooks.independent_batches
        ends = np.cumsum(weights)
        self._ends = ends / ends[-1] * batch_size
        self._fixed = None
        if len(weights) == 1 or hooks.crosses_episodes:
            self._fixed = self._counts(0.5)
            if any(w and not count for w, count in zip(weights, self._fixed, strict=True)):
                raise UsageError(
                    f"A stream keeps each batch row in one dataset, and {batch_size} rows are too "
                    f"few for weights={list(weights)}. Raise batch_size."
                )
        self._bits = np.random.PCG64(0)
        self._rng = np.random.Generator(self._bits)

    def draw(self, offers: Sequence[Offer], cursor: Cursor) -> tuple[int, Draws, Cursor] | None:
        """Return the next batch's number, its rows and the cursor after it; None at the end."""
        number, states, skip = cursor
        last = number + skip
        if self._stateless:
            number = last
        while True:
            self.generator(self._rank, number)
            if len(offers) == 1:
                draw = self._sample(0, offers[0].windows, self.batch_size, states[0])
                if draw is None:
                    return None
                draws: Draws = (draw,)
                states = (draw.state,)
            else:
                mixed = self._mix(offers, states)
                if mixed is None:
                    return None
                draws = mixed
                states = tuple(d.state if d else s for d, s in zip(draws, states, strict=True))
            if number == last:
                if self._layout.goals:
                    draws = [draw and self._with_chances(draw) for draw in draws]
                return number, draws, Cursor(number + 1, states, self.every - 1)
            number += 1

    def update_priorities(self, keys: Array, priorities: Array) -> None:
        """In a mixture, a key's remainder says which dataset it belongs to."""
        setters = [hooks.set_priorities for hooks in self.hooks if hooks.set_priorities]
        if len(setters) == 1:
            return setters[0](keys, priorities)
        keys, owners = np.divmod(keys, len(setters))
        for index, setter in enumerate(setters):
            setter(keys[owners == index], priorities[owners == index])

    def save_cursor(self, cursor: Cursor) -> list[Any]:
        """The batch's number and the samplers' states, as a copy in plain data."""
        pairs = zip(self.hooks, cursor.states, strict=True)
        states = [hooks.save_state(s) if hooks.save_state and s else s for hooks, s in pairs]
        return [cursor.number, copy.deepcopy(states)]

    def save_priorities(self) -> list[Any]:
        return [hooks.save_priorities() for hooks in self.hooks if hooks.save_priorities]

    def load_priorities(self, states: Sequence[Any]) -> None:
        loaders = [hooks.load_priorities for hooks in self.hooks if hooks.load_priorities]
        for load, state in zip(loaders, states, strict=True):
            load(state)

    def transform_seed(self, number: int) -> tuple[int, ...]:
        return self.seed % 2**32, self._rank, number % 2**32, number >> 32, self.seed >> 32

    def generator(self, rank: int, number: int) -> np.random.Generator:
        """Set the one generator to the beginning of a rank's batch, and return it."""
        # A hash sets the state, at a tenth of the cost of a new generator.
        digest = hashlib.blake2s(b"%d %d %d" % (self.seed, rank, number)).digest()
        state, step = int.from_bytes(digest[:16], "big"), int.from_bytes(digest[16:], "big")
        self._bits.state = {
            "bit_generator": "PCG64",
            "state": {"state": state, "inc": step | 1},
            "has_uint32": 0,
            "uinteger": 0,
        }
        return self._rng

    def _with_chances(self, draw: Draw) -> Draw:
        """They are drawn last, so that goals change no window."""
        chances = self._rng.random((len(self._layout.goals), len(draw.row))).T
        return Draw(draw.episode, draw.row, {**(draw.extras or {}), CHANCE: chances}, draw.state)

    def _counts(self, offset: float) -> list[int]:
        """Each share rounded up or down; on average over offsets from 0 to 1, exactly the share."""
        ends = np.minimum(self._ends + offset, self.batch_size).astype(np.int64)
        return cast(list[int], np.diff(ends, prepend=0).tolist())

    def _mix(self, offers: Sequence[Offer], states: Sequence[Any]) -> Draws | None:
        draws = []
        for index, count in enumerate(self._fixed or self._counts(self._rng.random())):
            draw = None
            if count:
                draw = self._sample(index, offers[index].windows, count, states[index])
                if draw is None:
                    return None
                if self.hooks[index].set_priorities and draw.extras and KEY in draw.extras:
                    keys = draw.extras[KEY] * len(offers) + index
                    draw = draw._replace(extras={**draw.extras, KEY: keys})
            draws.append(draw)
        return draws

    def _sample(self, index: int, windows: Windows, count: int, state: Any) -> Draw | None:
        sampler = self.samplers[index]
        draw = sampler.sample(windows, count, self._rng, state)
        if self._trusted or draw is None:
            return draw
        return _checked(sampler, draw, windows, count, bool(self._layout.offsets))


def same_draws(one: Draws, other: Draws) -> bool:
    def content(draws: Draws) -> list[bytes]:
        arrays = (a for d in draws if d for a in (d.episode, d.row, *(d.extras or {}).values()))
        return [array.tobytes() for array in arrays]

    return content(one) == content(other)


def same_windows(one: Draws, other: Draws) -> bool:
    """Whether both name equally many windows of each dataset, by their first rows."""
    shapes = [[draw and draw.row.shape for draw in draws] for draws in (one, other)]
    return shapes[0] == shapes[1] and all(shape is None or len(shape) == 1 for shape in shapes[0])


def _checked(sampler: Sampler, draw: Any, windows: Windows, count: int, offsets: bool) -> Draw:
    """A row outside its episode would otherwise be read from the episode stored next to it."""

    def wrong(problem: str) -> UsageError:
        return UsageError(f"{type(sampler).__name__}.sample returned {problem}.")

    if not isinstance(draw, Draw):
        raise wrong(f"a {type(draw).__name__}. Return a collector.samplers.Draw, or None to stop")
    episode, row = np.asarray(draw.episode), np.asarray(draw.row)
    size = len(row) if row.ndim else 0
    shaped = episode.shape == row.shape and row.shape[1:] in ((), (windows.length,))
    # One of several ranks may need an empty batch to have as many as the others.
    sized = row.ndim and int(windows.world_size == 1) <= size <= count
    if not shaped or not sized or {episode.dtype.kind, row.dtype.kind} - {"i", "u"}:
        raise wrong(
            f"episode as {episode.dtype} {episode.shape} and row as {row.dtype} {row.shape}. Both "
            f"must be integers of shape ({count},) or ({count}, {windows.length})"
        )
    episode, row = episode.astype(np.int64), row.astype(np.int64)
    if (outside := (episode < 0) | (episode >= len(windows))).any():
        raise wrong(f"episode {episode[outside][0]}, but {len(windows)} are on offer")
    if offsets:
        if row.ndim > 1:
            raise wrong("every row of its windows. With offsets, return each window's first row")
        low, counts = windows.starts[episode], windows.counts[episode]
        if len(bad := np.flatnonzero((row < low) | (row >= low + counts))):
            raise wrong(
                f"row {row[bad[0]]} of episode {windows.ids[episode[bad[0]]]}, whose windows "
                f"begin at {low[bad[0]]} to {(low + counts - 1)[bad[0]]} with these offsets"
            )
    last = row + (windows.span - 1) * (row.ndim == 1)
    outside = (row < windows.first[episode]) | (last >= windows.rows[episode])
    if outside.any() and not windows.pad:
        at = episode[outside][0]
        raise wrong(
            f"rows {row[outside][0]} to {last[outside][0]} of episode {windows.ids[at]}, which "
            f"offers {windows.first[at]} to {windows.rows[at] - 1}. Stay inside, or pass pad=True"
        )
    extras = {name: np.array(values) for name, values in (draw.extras or {}).items()}
    for name, values in extras.items():
        if values.shape[:1] != (size,):
            raise wrong(f"the extra {name!r} with shape {values.shape} for {size} windows")
    return Draw(episode, row, extras, draw.state)
