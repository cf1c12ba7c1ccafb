"""Transforms that move values between rows. None moves one across an episode's border."""

from typing import Any, Literal

import numpy as np

from collector import _args
from collector._batch_facts import batch_facts
from collector._types import Array
from collector.devices.libraries import clear, dtype_of, library_of, take
from collector.errors import SchemaError, UsageError
from collector.transforms import _batch
from collector.transforms._batch import Batch, Columns


class ShiftActions:
    """Move each action to the row that it was chosen from, as DreamerV3's agent expects.

    Rewards stay in place. A new column `has_action` is false where the action is now zero filler:
    in an episode's last row, in padding, and in a window's last row, whose action lies beyond the
    window. `trim=True` drops that row from every column. "action" stands for every column with
    that role. Name annotations that belong to the action too, as in `["action", "log_prob"]`.
    """

    def __init__(self, columns: Columns = "action", *, trim: bool = False) -> None:
        self.columns = _batch.as_names(columns, "columns")
        self.trim = trim

    def __call__(self, batch: Batch) -> dict[str, Any]:
        _require_unshifted(self, batch)
        linked = _batch.links(self, batch)
        result, size, length = {**batch, "has_action": _batch.beside(linked, batch)}, *linked.shape
        later = np.arange(size)[:, None], (np.arange(length) + 1) % length
        names = _batch.with_role(batch, self.columns)
        for name, values in _batch.select_rows(self, batch, names, linked.shape).items():
            result[name] = clear(take(values, *later), ~linked)
            before = _batch.filler_rows(batch, name)
            batch_facts().filler[name] = (
                ~linked if before is None else ~linked | np.roll(before, -1, 1)
            )
        if not self.trim:
            return result
        _require_length(self, length, 2)
        return _batch.cut(result, linked.shape, slice(-1))


class FrameStack:
    """Give each row its last `frames` values, oldest first: [batch, length, frames, ...].

    Before an episode's start the stack repeats the first frame (`fill="first"`) or holds zeros
    (`fill="zeros"`), like Gymnasium's `FrameStackObservation`. A window that starts in the middle
    of an episode lacks the history of its first `frames - 1` rows: they are filled in the same
    way, and marked false in `mask`. `trim=True` instead drops the first `frames - 1` rows of
    every window, and adds no mask.

    Where a stream begins in mid-episode it sets `is_first`, which counts as an episode's start
    unless the loader has `indices=True`.
    """

    def __init__(
        self,
        columns: Columns = "image",
        *,
        frames: int = 4,
        fill: Literal["first", "zeros"] = "first",
        trim: bool = False,
    ) -> None:
        if fill not in ("first", "zeros"):
            raise UsageError(f"fill must be 'first' or 'zeros', got {fill!r}.")
        self.columns = _batch.as_names(columns, "columns")
        self.frames = _args.whole_number("frames", frames)
        self.fill = fill
        self.trim = trim

    def __call__(self, batch: Batch) -> dict[str, Any]:
        linked = _batch.links(self, batch)
        size, length = shape = linked.shape
        row, window = np.arange(length), np.arange(size)[:, None]
        # The first row of the unbroken run that each row is in. The last link is always false.
        start = np.maximum.accumulate(np.where(np.roll(linked, 1, axis=1), 0, row), axis=1)
        filler = dict(batch_facts().filler)
        if self.trim:
            _require_length(self, length, self.frames)
            kept = slice(self.frames - 1, None)
            result, row, start = _batch.cut(batch, shape, kept), row[kept], start[:, kept]
        else:
            from_reset = _batch.resets(self, batch)[window, start]
            known = from_reset | (row - start >= self.frames - 1)
            known &= _batch.optional_flag(batch, "mask", shape)
            result = {**batch, "mask": _batch.beside(known, batch)}
        wanted = row[:, None] + np.arange(1 - self.frames, 1)
        source = np.maximum(wanted, start[..., None])
        for name, values in _batch.select_rows(self, batch, self.columns, shape).items():
            stacked = take(values, window[..., None], source)
            result[name] = clear(stacked, source != wanted) if self.fill == "zeros" else stacked
            if name in filler and filler[name].shape[:2] == shape:
                batch_facts().filler[name] = filler[name][window[..., None], source]
        return result


class Transitions:
    """Cut windows into n-step transitions, for a target of `reward + discount * Q(next)`.

    The result has one entry per transition in each of:

    - `observation` and `next_observation`, `n` steps apart, or fewer at an episode's end. For a
      list of `observations`, or nested ones, they are `observation/<name>` and so on.
    - every action, and whatever else `actions` names: the one chosen from `observation`.
    - `reward`: the discounted sum over those steps. `steps`: how many there are.
    - `terminal`: the episode terminated at `next_observation`. A time limit does not count.
    - `discount`: `discount ** steps`, or 0 if `terminal`.
    - `window`: the batch row that it came from, to index per-window entries such as weights.
    - every other column but the flags, as it is in `observation`'s row.

    A transition is left out if its window ends before its `n` steps or its episode do, so their
    number varies. With `flatten=False` columns are [batch, length - 1, ...] instead, and those
    transitions are zeros, false in `mask`. A final row without an observation (`has_observation`)
    ends a transition only if it is terminal, where no value is taken from it.
    """

    def __init__(
        self,
        observations: Columns = "observ",
        *,
        n: int = 1,
        discount: float = 0.99,
        actions: Columns = "action",
        flatten: bool = True,
    ) -> None:
        if not isinstance(discount, int | float | np.floating) or not 0 <= discount <= 1:
            raise UsageError(f"discount must be between 0 and 1, got {discount!r}.")
        self.observations = _batch.as_names(observations, "observations")
        self.actions = _batch.as_names(actions, "actions")
        self.n = _args.whole_number("n", n)
        self.discount = float(discount)
        self.flatten = flatten
        self._single = isinstance(observations, str)

    def __call__(self, batch: Batch) -> dict[str, Any]:
        _require_unshifted(self, batch)
        is_terminal = _batch.flag(self, batch, "is_terminal")
        shape = is_terminal.shape
        _require_length(self, shape[1], self.n + 1)
        observations = _batch.select_rows(self, batch, self.observations, shape)
        actions = _batch.select_rows(self, batch, _batch.with_role(batch, self.actions), shape)
        rewards = _batch.select_rows(self, batch, _batch.with_role(batch, ["reward"]), shape)

        steps = self._steps(batch, is_terminal)[:, :-1]
        index: Any = np.nonzero(steps) if self.flatten else np.indices(steps.shape)
        window, row = index
        steps = steps[window, row]
        terminal = is_terminal[window, row + steps]
        made = {name: take(values, window, row + 1) for name, values in actions.items()}
        for name, values in observations.items():
            suffix = name.removeprefix(self.observations[0]) if self._single else f"/{name}"
            made[f"observation{suffix}"] = take(values, window, row)
            made[f"next_observation{suffix}"] = take(values, window, row + steps)
        for name, values in rewards.items():
            made[name] = self._returns(values, window, row, steps)
        discount = np.where(terminal, 0, self.discount**steps).astype(np.float32)
        added = {"terminal": terminal, "discount": discount, "steps": steps, "window": window}
        made |= {name: _batch.beside(values, batch) for name, values in added.items()}

        extras = {}
        for name, values in batch.items():
            if name in (*observations, *actions, *rewards, *_batch.FLAGS):
                continue
            if name in made:
                raise SchemaError(
                    f"Transitions makes a column {name!r}, but the batch already has one. "
                    "Leave it out with the loader's columns=."
                )
            if _batch.is_per_row(batch, name, shape):
                made[name] = take(values, window, row)
            else:
                extras[name] = values
        filler = batch_facts().filler
        for name, rows in list(filler.items()):
            if name in (*actions, *rewards):
                del filler[name]
            elif name in made and rows.shape[:2] == shape:
                filler[name] = rows[window, row]
        if not self.flatten:
            left_out = steps == 0
            for name in made.keys() - {"window"}:
                made[name] = clear(made[name], left_out)
            made["mask"] = _batch.beside(~left_out, batch)
        return {**made, **extras}

    def _steps(self, batch: Batch, is_terminal: Array) -> Array:
        """Return how many steps the transition from each row spans; 0 where there is none."""
        observed = _batch.optional_flag(batch, "has_observation", is_terminal.shape)
        linked = _batch.links(self, batch) & observed & np.roll(observed | is_terminal, -1, axis=1)
        length = linked.shape[1]
        row = np.arange(length)
        # The last row of the unbroken run that each row is in.
        end = np.minimum.accumulate(np.where(linked, length, row)[:, ::-1], axis=1)[:, ::-1]
        steps = np.minimum(end - row, self.n)
        goes_on = (end == length - 1) & ~_batch.flag(self, batch, "is_last")[:, -1:]
        return np.where(goes_on & (steps < self.n), 0, steps)

    def _returns(self, rewards: Any, window: Array, row: Array, steps: Array) -> Any:
        library, dtype = library_of(rewards), dtype_of(rewards)
        rewards = rewards if dtype.kind == "f" else library.astype(rewards, np.float64)
        total: Any = 0
        for step in range(self.n):
            later = take(rewards, window, np.minimum(row + step + 1, rewards.shape[1] - 1))
            total += library.astype(self.discount**step * clear(later, step >= steps), np.float64)
        return library.astype(total, np.result_type(dtype, np.float32))


def _require_unshifted(owner: object, batch: Batch) -> None:
    if "has_action" in batch:
        raise UsageError(
            f"{type(owner).__name__} needs actions as they are stored, but ShiftActions has "
            "already moved this batch's. Remove that ShiftActions."
        )


def _require_length(owner: object, length: int, needed: int) -> None:
    if length < needed:
        raise UsageError(
            f"{type(owner).__name__} needs windows of at least {needed} rows, got {length}. "
            "Raise the loader's length."
        )
