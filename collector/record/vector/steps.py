"""From rows as a trainer keeps them to rows as they are stored."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from collector._types import Array, Arrays, Flags, Integers
from collector.errors import CollectorWarning, SchemaError, UsageError
from collector.record.vector.log import VectorLog
from collector.record.vector.rows import LogRows, blank_like, scatter, time_key
from collector.schema.columns import HAS_OBSERVATION, is_action, is_text
from collector.schema.values import holds_value

ALIGNMENTS = ("from", "from-final", "into", "into-no-reset", "mixed")
FLAG_NAMES = ("is_first", "is_last", "is_terminal", "terminated", "truncated")


class Marks(NamedTuple):
    """The flags of one call, each `[time, streams]`. `last` marks the row that ends an episode."""

    first: Flags | None
    last: Flags
    terminated: Flags
    truncated: Flags

    def times(self, span: slice) -> "Marks":
        return Marks(*[None if flags is None else flags[span] for flags in self])  # type: ignore[arg-type]


def read_marks(given: Mapping[str, Flags], alignment: str) -> Marks:
    if alignment == "from-final" and "is_last" not in given:
        raise SchemaError(
            "The rows must say where episodes end. With alignment='from-final', give the closing "
            "row as is_last."
        )
    never = np.zeros(next(iter(given.values())).shape, bool)
    terminated, truncated = given.get("terminated", never), given.get("truncated", never)
    if "is_terminal" in given:
        terminated = (
            terminated | given["is_terminal"] if "terminated" in given else given["is_terminal"]
        )
    ended = terminated | truncated
    last = given.get("is_last", ended)
    if last is not ended and alignment != "from-final" and 1 in (ended > last).tobytes():
        raise SchemaError(
            "A row is terminal or truncated but not 'is_last', and only an episode's last row can "
            "be stored so. Set 'is_last' there, or keep such a flag under 'info/'."
        )
    return Marks(given.get("is_first"), last, terminated, truncated)


class StepLog(VectorLog):
    """`StepWriter`'s buffer, which first brings the rows into the stored alignment.

    An action that is given before the observation that it causes waits here for that row.
    """

    _NEEDS_ROWS_TO_TAG = True

    def __init__(
        self, count: int, *more: Any, alignment: str, with_action: Collection[str], **options: Any
    ) -> None:
        super().__init__(count, *more, **options)
        self._alignment, self._with_action = alignment, with_action
        #: By column, the values that each stream's next row takes.
        self._waiting: Arrays = {}
        #: For "from-final": `terminated` and `truncated` in each stream's newest row.
        self._early_flags = np.zeros((2, count), bool)
        #: Still true if the last call failed halfway, so that the waiting values may be wrong.
        self._adding = self._warned = False

    def add(
        self, envs: Array, values: Arrays, finals: Arrays, marks: Marks, borrowed: bool
    ) -> None:
        """Add `[time * streams, ...]` values. If they are `borrowed`, they are copied now.

        `finals` have a row for each of `marks.last`. The caller holds `lock`.
        """
        if self._adding:
            self.abandon(~self.nobody)
        self._adding = True
        alignment, (times, width), logged = self._alignment, marks.last.shape, self._log.size
        count, running = times * width, self.running.take(envs)
        goes_on = running[None] if times == 1 else np.concatenate([running[None], ~marks.last[:-1]])
        first = (~goes_on if marks.first is None else marks.first | ~goes_on).ravel()
        last, env_of = marks.last.ravel(), envs if times == 1 else np.tile(envs, times)
        terminated, truncated = self._endings(marks, envs, first)
        given, values = values, values | self._shift(values, envs)
        begins, ends = 1 in first.tobytes(), 1 in last.tobytes()
        never, pieces = np.zeros(count, bool), list[LogRows]()

        def insert(
            rows: Integers, side: int, flags: Sequence[Flags], inserted: Arrays, **more: Any
        ) -> None:
            """Add a row just before (-1) or after (1) each of these, with its three flags."""
            starts, terminates, truncates = (flag[rows] for flag in flags)
            stop, keys = pieces[-1].stop + len(rows), time_key(logged + rows, side)
            piece = LogRows(stop, env_of[rows], starts, terminates, truncates, inserted, **more)
            pieces.append(piece._replace(time_keys=keys))

        if alignment == "from":
            pieces.append(LogRows(logged + count, env_of, first, never, never, values))
            if ends:  # The step that ends an episode leads to one more row.
                rows = last.nonzero()[0]
                closing, repeat = self._closing(given, rows, finals)
                insert(rows, 1, (never, terminated, truncated), closing, repeat=repeat)
            if begins and len(rows := (first & goes_on.ravel()).nonzero()[0]):
                # So does the last step of an episode that `is_first` cuts short.
                closing, repeat = self._closing(values, rows, {})
                insert(rows, -1, (never, never, never), closing, repeat=repeat)
        elif alignment == "into-no-reset":
            pieces.append(LogRows(logged + count, env_of, never, terminated, truncated, values))
            if begins:  # Row 0 is missing, so it is made up from the first observation there is.
                rows = first.nonzero()[0]
                opening = {
                    track.name: values[track.name][rows] for track in self.tracks.observation
                }
                insert(rows, -1, (first, never, never), opening | self._unobserved(len(rows)))
        else:
            pieces.append(LogRows(logged + count, env_of, first, terminated, truncated, values))
            if begins and alignment != "from-final":
                self._check_first_rows(given, first)
        self.extend(pieces, envs, marks.last[-1], ended=ends or begins, borrowed=borrowed)
        self._adding = False

    def _cut_short(self) -> None:
        with self.lock:
            self._close_steps(self.running)
        super()._cut_short()

    def end(self, chosen: Flags) -> None:
        self.intake.wait()
        with self.lock:
            chosen = chosen & self.running
            self._close_steps(chosen)
            log = self._log = self._begin_cut().new_log()
            log.episodes.is_wanted[log.newest[chosen]] = True
            self._note_ending()
            self._unshown = True
            self.set_state(self.starting | chosen, self.idle)
        self.after_change()

    def discard(self, chosen: Flags) -> list[str]:
        """Return the ids of those episodes of which parts were handed over."""
        self.intake.wait()
        with self.lock:
            chosen, cut = chosen & self.running, self._begin_cut()
            self._log, stored = cut.drop(chosen)
            self._outbox, self._is_bound = self._outbox + cut.deliveries, False
            self._stale, self._unshown = self._stale | chosen, True
            self.set_state(self.starting | chosen, self.idle)
            self._deliver()
        return stored

    def _close_steps(self, chosen: Flags) -> None:
        """A step that is still waiting for its next observation is stored without one."""
        if self._alignment == "from" and not self._adding and chosen.any():
            self._adding = True
            log = self._log = self._begin_cut().new_log()
            continued = (log.episodes.rows != log.episodes.inherited_rows)[log.newest]
            if len(envs := self.everyone[chosen & continued]):
                closing, repeat = self._closing(self._waiting, envs, {})
                never = self.nobody[: len(envs)]
                rows = LogRows(len(envs), envs, never, never, never, closing, None, repeat)
                self.extend([rows], envs, ~never, ended=True, borrowed=False)
            self._adding = False

    def _no_episode(self, method: str) -> UsageError:
        return UsageError(
            f"{method}() belongs to the episode of a stream's newest row, and there is none. Call "
            f"it after add() or extend() has taken the episode's first row."
        )

    def _shift(self, values: Arrays, envs: Array) -> Arrays:
        """Move the columns that are given a row early. Their last row waits for the next call."""
        if self._alignment.startswith("into"):
            return {}
        width, count, shifted = len(envs), len(values["reward"]), {}
        for name in self._early_columns(values.keys() | self._waiting.keys()):
            rows, waiting = values.get(name), self._waiting.get(name)
            if waiting is None:
                waiting = blank_like(values[name], len(self.everyone))
            if rows is None:
                rows = blank_like(waiting, count)
            earlier = waiting.take(envs, 0)
            shifted[name] = earlier if count == width else np.concatenate([earlier, rows[:-width]])
            self._waiting[name] = scatter(waiting, envs, rows[-width:])
        return shifted

    def _early_columns(self, names: Collection[str]) -> list[str]:
        """Those of the columns that are given a row early."""
        reward = "reward" if self._alignment != "mixed" else None
        return [n for n in names if n == reward or is_action(n) or n in self._with_action]

    def _endings(self, marks: Marks, envs: Array, first: Flags) -> tuple[Flags, Flags]:
        terminated, truncated, last = marks.terminated, marks.truncated, marks.last
        if self._alignment == "from-final":  # The flag stands in the closing row, or before it.
            both = np.stack([terminated, truncated])
            early = np.concatenate([self._early_flags[:, None, envs], both[:, :-1]], 1)
            self._early_flags[:, envs] = both[:, -1]
            terminated, truncated = (both | (early & ~first.reshape(last.shape))) & last
        return terminated.flatten(), (truncated | (last > terminated)).ravel()

    def _closing(self, steps: Arrays, rows: Array, finals: Arrays) -> tuple[Arrays, list[str]]:
        """The row after each of these steps, and the observations that it has to repeat."""
        closing = {name: steps[name][rows] for name in self._early_columns(steps)} | finals
        repeat = [track.name for track in self.tracks.observation if track.name not in finals]
        if repeat or not self.tracks.observation:
            closing |= self._unobserved(len(rows))
        return closing, repeat

    def _unobserved(self, count: int) -> Arrays:
        _, flags = self.tracks.encode_optional(HAS_OBSERVATION, np.zeros(count, bool), True)
        if self.tracks.columns is None:
            self.admit()
        return {HAS_OBSERVATION: flags}

    def _check_first_rows(self, values: Arrays, first: Flags) -> None:
        for name in () if self._warned else values:
            if name == "reward" or (is_action(name) and self._alignment == "into"):
                rows = values[name][first]
                if not is_text(rows) and holds_value(rows):
                    self._warned = True
                    return warnings.warn(
                        f"Column {name!r} is not zero in an episode's first row, which no step led "
                        f"into, and is stored as zero. If the rows are shifted, choose another "
                        f"alignment than {self._alignment!r}.",
                        CollectorWarning,
                        stacklevel=6,
                    )
