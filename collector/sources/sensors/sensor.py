"""One sensor's stamps, and which of its values each row gets. The values are kept elsewhere."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from collector._args import counted
from collector._types import Array, Flags, Integers
from collector.errors import SchemaError
from collector.sources.sensors.settings import MAX_LENGTH, NANOSECONDS, Settings, role_of

#: A stamp may lie this far before an earlier one of its sensor. Beyond it, the clock has jumped.
MAX_DISORDER_NS = NANOSECONDS
#: By default a value is too old after so many periods, but never sooner than `_LEAST_AGE_NS`:
#: an operating system stalls a fast sensor's thread for many of its periods.
_PERIODS, _LEAST_AGE_NS = 4, NANOSECONDS // 10
_AGE_WITHOUT_PERIOD_NS = 2 * NANOSECONDS
_LAST_REWARD_NS = NANOSECONDS
_RECENT_STAMPS = 1024
#: Stamps stay below it, so that the difference of any two fits in 64 bits.
NEVER = 2**62 - 1


class Picks(NamedTuple):
    """What some rows get of a sensor. Its values are numbered from 0, in the order of arrival.

    `numbers` has one value a row; for "linear" the two around the row, and for "all" a padded
    list. -1 stands for none. `weights` is the share of the second of two.
    """

    numbers: Integers
    ages: Array
    weights: Array

    def rows(self, start: int, stop: int) -> "Picks":
        return Picks(*(array[start:stop] for array in self))


@dataclass(frozen=True)
class SensorReport:
    """How one sensor behaved.

    `rate` is in values a second, and `drops` counts the values that its usual period promised and
    that did not come. `skew` is how many seconds its newest value lay before a row, on average.
    `late` values came after their row was made, and `moved` ones did not fit in their row.
    """

    values: int
    rate: float
    drops: int
    skew: float
    late: int
    moved: int

    def __str__(self) -> str:
        text = f"{counted(self.values, 'value')} at {self.rate:.1f} Hz, {self.drops:,} dropped, "
        text += f"skew {1000 * self.skew:.1f} ms"
        text += f", {self.late:,} too late for their row" if self.late else ""
        moved = f", {self.moved:,} moved to a later row because theirs was full (max_lengths=)"
        return text + moved * bool(self.moved)


class Sensor:
    """A stream of stamps that feeds `column`, alone or with others. `label` is for messages."""

    def __init__(
        self, column: str, settings: Settings, *, label: str = "", is_text: bool = False
    ) -> None:
        self.column, self.label = column, label or column
        self.role, self.rule = role_of(column), settings.rule(column)
        #: How many values a row holds under "all". By default the first rows decide.
        self.width = settings.max_lengths.get(column)
        self.max_age, self._row_ns = settings.max_age(column, is_text=is_text), settings.row_ns
        #: A reward is for one step, so it is not held unless a rule is stated for it.
        self._counts_once = column == "reward" and column not in settings.rules
        #: The number of the newest value that a row has got.
        self._given = -1
        self.count, self.oldest, self.newest = 0, NEVER, -NEVER
        #: The values that a later row may need, by time and then by arrival.
        self._stamps = self._numbers = self._recent = np.zeros(0, np.int64)
        #: The time of the last row that was made, and the newest stamp that is no longer needed.
        self._made = self._passed = -NEVER
        self._period_ns = 0.0
        self._drops = self._late = self._moved = self._aged = 0
        self._age_sum = 0.0

    def add(self, stamps: Integers) -> None:
        """Note the next values, in the order of their arrival."""
        if not len(stamps):
            return
        numbers = np.append(self._numbers, np.arange(self.count, self.count + len(stamps)))
        joined = np.append(self._stamps, stamps)
        order = joined.argsort(kind="stable")
        self._stamps, self._numbers = joined[order], numbers[order]
        self._late += int(np.count_nonzero(stamps <= self._made))
        recent = np.sort(np.append(self._recent, stamps))
        self._period_ns = _period(recent)
        if self._period_ns:
            # A value that only came late leaves a long interval and a short one, which cancel.
            before = np.rint(np.diff(self._recent) / self._period_ns) - 1
            self._drops += int(
                (np.rint(np.diff(recent) / self._period_ns) - 1).sum() - before.sum()
            )
        self._recent = recent[-_RECENT_STAMPS:].copy()
        self.count += len(stamps)
        self.oldest, self.newest = min(self.oldest, int(recent[0])), int(recent[-1])

    @property
    def max_age_ns(self) -> int:
        if self.max_age is not None:
            return round(min(self.max_age * NANOSECONDS, NEVER))
        if self.count < 2:
            return _AGE_WITHOUT_PERIOD_NS
        return max(round(min(_PERIODS * self._period_ns, NEVER)), _LEAST_AGE_NS)

    @property
    def first_needed(self) -> int:
        """No later row gets a value with a lower number."""
        return int(self._numbers.min(initial=self.count))

    def settled(self, until: int) -> int:
        """The time up to which rows can be made, if all values up to `until` have come."""
        if self.rule in ("latest", "all"):
            return until
        known = self._stamps[: self._stamps.searchsorted(until, "right")]
        return max(int(known.max(initial=-NEVER)), until - self.max_age_ns)

    def next_fresh(self, time: int) -> int:
        """For a sensor that is too old at `time`, a time before which it stays so."""
        following = int(self._stamps[self._stamps > time].min(initial=NEVER))
        return following - (self.max_age_ns if self.rule == "nearest" else 0)

    def pick(self, floor: Integers, ceiling: Integers) -> tuple[Picks, Flags]:
        """For the next rows, whose times come rounded both ways; and which have a value."""
        is_strict = self.role == "action" and self.rule in ("latest", "all")
        last = floor - 1 if is_strict else ceiling
        stamps = np.concatenate([[self._passed], self._stamps, [NEVER]])
        numbers = np.concatenate([[-1], self._numbers, [-1]])
        before = self._stamps.searchsorted(last, "right")
        after = self._stamps.searchsorted(stamps[before + 1], "right")
        has_before, has_after = before > 0, before < len(self._stamps)
        ages, ahead = ceiling - stamps[before], stamps[before + 1] - ceiling
        picked, weights = numbers[before], np.zeros(len(last))
        if self.rule == "nearest":
            later = has_after & (~has_before | (ahead < ages))
            picked, ages = np.where(later, numbers[after], picked), np.where(later, -ahead, ages)
            fresh = (has_before | has_after) & (np.abs(ages) <= self.max_age_ns)
        elif self.rule == "linear":
            exact, span = stamps[before] >= floor, ages + ahead
            fresh = has_before & (exact | (has_after & (span <= self.max_age_ns)))
            picked = np.stack([picked, np.where(exact, picked, numbers[after])], 1)
            weights = np.where(exact, 0, ages / span)
        else:
            newest = np.maximum(stamps[before], self._passed)
            ages = ceiling - newest
            fresh = (newest > -NEVER) & (ages <= self.max_age_ns)
        self._aged += int(fresh.sum())
        self._age_sum += float(ages[fresh].sum(dtype=np.float64))
        self._made = int(last[-1])
        if self.rule == "all":
            return self._pick_all(before, ceiling), fresh
        self._forget(max(int(before[-1]) - 1, 0))
        picked[~fresh] = -1
        if self._counts_once:
            is_repeat = picked == np.append(self._given, picked[:-1])
            self._given, picked[is_repeat] = int(picked[-1]), -1
        return Picks(picked, _seconds(np.where(fresh, ages, math.inf)), weights), fresh

    def for_last_row(self, picks: Picks, time: int) -> Picks:
        """A reward that came just after the last row, as one for success does, goes to that row."""
        if self._counts_once:
            until = time + math.ceil(self._row_ns) + _LAST_REWARD_NS
            at = int(self._stamps.searchsorted(until, "right")) - 1
            if at >= 0 and self._stamps[at] > time:
                ages = _seconds(time - self._stamps[at : at + 1])
                return Picks(self._numbers[at : at + 1], ages, np.zeros(1))
        return picks

    def _pick_all(self, due: Integers, times: Integers) -> Picks:
        """Values that do not fit in their row go first into the next, with their true ages."""
        width = self.width = self.width or self._usual_width()
        room = width * np.arange(1, len(due) + 1)
        stops = np.minimum(np.minimum.accumulate(due - room), 0) + room
        starts = np.append(0, stops[:-1])
        waiting = times[stops < due] - self._stamps[stops[stops < due]]
        if waiting.max(initial=0) > max(NANOSECONDS, 2 * self._row_ns):
            raise SchemaError(
                f"{self.label} sends more than the {width} values that a row holds, for over a "
                f"second. Raise max_lengths={{{self.column!r}: ...}}, and use a new folder."
            )
        self._moved += int((np.minimum(np.append(0, due[:-1]), stops) - starts).sum())
        places = starts[:, None] + np.arange(width)
        filled = places < stops[:, None]
        numbers, ages = np.full(places.shape, -1, np.int32), np.zeros(places.shape, np.float32)
        numbers[filled] = self._numbers[: stops[-1]]
        ages[filled] = _seconds(times.repeat(stops - starts) - self._stamps[: stops[-1]])
        self._forget(int(stops[-1]))
        return Picks(numbers, ages, np.zeros(len(due)))

    def _usual_width(self) -> int:
        """A power of two with room for bursts, so that recordings of one robot get the same."""
        ends = self._stamps.searchsorted(self._stamps + math.ceil(self._row_ns))
        most = int((ends - np.arange(len(ends))).max(initial=1))
        # With a factor of exactly 2, round rates would lie on the edge between two widths.
        usual = 2.2 * self._row_ns / self._period_ns if self._period_ns else 1
        usual = min(usual, 4 * most)
        return min(1 << (math.ceil(max(most, usual, 2)) - 1).bit_length(), MAX_LENGTH)

    def skip_to(self, floor: int, ceiling: int) -> None:
        """The next row follows one at this time, which is not made."""
        passed = int(
            self._stamps.searchsorted(floor - 1 if self.role == "action" else ceiling, "right")
        )
        self._forget(passed if self.rule == "all" else max(passed - 1, 0))

    def _forget(self, count: int) -> None:
        if count and self.rule == "all":
            self._passed = max(self._passed, int(self._stamps[count - 1]))
        self._stamps, self._numbers = self._stamps[count:], self._numbers[count:]

    def nothing(self, rows: int) -> Picks:
        """For rows from before the sensor was known."""
        if self.rule == "all":
            shape = (rows, self.width or 1)
            return Picks(np.full(shape, -1, np.int32), np.zeros(shape, np.float32), np.zeros(rows))
        numbers = np.full((rows, 2) if self.rule == "linear" else rows, -1)
        return Picks(numbers, np.full(rows, math.inf, np.float32), np.zeros(rows))

    def report(self) -> SensorReport:
        span = (self.newest - self.oldest) / NANOSECONDS
        rate = (self.count - 1) / span if span > 0 else 0.0
        skew = self._age_sum / max(self._aged, 1) / NANOSECONDS
        # What is sent only when it changes has no period to miss.
        drops = 0 if self.max_age == math.inf else max(self._drops, 0)
        return SensorReport(self.count, rate, drops, skew, self._late, self._moved)


def _period(stamps: Integers) -> float:
    """The usual time between two values. Spans of several even out bursts; the median, gaps."""
    step = min(max(len(stamps) // 8, 1), 16)
    return float(np.median(stamps[step:] - stamps[:-step])) / step if len(stamps) > 1 else 0.0


def _seconds(nanoseconds: Array) -> Array:
    return (nanoseconds / NANOSECONDS).astype(np.float32)
