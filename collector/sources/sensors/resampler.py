"""The resampler: which rows there are, what each gets of each sensor, and where episodes end."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from collector._types import Flags, Integers
from collector.sources.sensors.sensor import NEVER, Picks, Sensor
from collector.sources.sensors.settings import NANOSECONDS, Settings
from collector.storage.joining import true_runs

_BLOCK_ROWS = 2048
_LISTED_GAPS = 5


class Gap(NamedTuple):
    """`sensor` had no value from `start` to `stop`, in seconds after the first possible row."""

    sensor: str
    start: float
    stop: float


class Rows(NamedTuple):
    """Consecutive rows of one episode. `end` is "gap" or "end" if they are its last."""

    times: Integers
    picks: Mapping[Sensor, Picks]
    begins: bool
    end: str | None

    def rows(self, start: int, stop: int, begins: bool, end: str | None) -> "Rows":
        picks = {sensor: picks.rows(start, stop) for sensor, picks in self.picks.items()}
        return Rows(self.times[start:stop], picks, begins, end)


def joined(runs: Sequence[Rows]) -> Rows:
    """Consecutive runs as one. A later run may have more sensors."""
    picks = {}
    for sensor in runs[-1].picks:
        pieces = [run.picks.get(sensor) or sensor.nothing(len(run.times)) for run in runs]
        picks[sensor] = Picks(*map(np.concatenate, zip(*pieces, strict=True)))
    return Rows(np.concatenate([run.times for run in runs]), picks, runs[0].begins, runs[-1].end)


class Resampler:
    """Makes rows `1 / fps` apart, from the first moment at which every observation has a value.

    Stamps are added to the `sensors`, at once or as they come. A row is left out where an
    observation is too old, and the next one begins an episode. So does a row that no command led
    into. An episode of one row is left out.
    """

    def __init__(self, settings: Settings, sensors: Sequence[Sensor]) -> None:
        #: A sensor that is neither an observation nor an action may be appended at any time.
        self.sensors, self.gaps = list(sensors), list[Gap]()
        self._row_ns = settings.row_ns
        self._origin: int | None = None
        self._next = 0
        #: The newest row, of which it is not known yet whether it ends its episode.
        self._held: Rows | None = None
        #: For each sensor that the newest row lacked, the place of that gap in `gaps`.
        self._open_gaps: dict[Sensor, int] = {}

    def first_needed(self, sensor: Sensor) -> int:
        """No row that is still to come gets a value of the sensor with a lower number."""
        picks = self._held.picks.get(sensor) if self._held else None
        held = picks.numbers[picks.numbers >= 0].tolist() if picks else []
        return int(min([sensor.first_needed, *held]))

    def advance(self, until: int) -> Iterator[Rows]:
        """Yield the rows that are certain, given that all values up to `until` have come."""
        settled = min(sensor.settled(until) for sensor in self.sensors)
        return self._make(min(settled, self._end()))

    def finish(self) -> Iterator[Rows]:
        """Yield the remaining rows, up to the newest observation."""
        yield from self._make(self._end())
        held, self._held = self._held, None
        if held is not None and not held.begins:
            time = int(held.times[0])
            picks = {
                sensor: sensor.for_last_row(held.picks.get(sensor) or sensor.nothing(1), time)
                for sensor in self.sensors
            }
            yield held._replace(picks=picks, end="end")

    def _observations(self) -> list[Sensor]:
        return [sensor for sensor in self.sensors if sensor.role == "observation"]

    def _end(self) -> int:
        """Nothing is interpolated after a last value. That is no gap if all sensors end there."""
        end = max((sensor.newest for sensor in self._observations()), default=-NEVER)
        linear = [s for s in self.sensors if s.rule == "linear" and s.role != "other" and s.count]
        return min([end, *(s.newest for s in linear if end - s.newest <= s.max_age_ns)])

    def _make(self, until: int) -> Iterator[Rows]:
        if self._origin is None:
            origin = max((sensor.oldest for sensor in self._observations()), default=NEVER)
            if origin > until:
                return
            self._origin = origin
            self._skip_to(0)
        stop = self._rows_before(until + 1)
        while self._next < stop:
            yield from self._make_block(min(stop - self._next, _BLOCK_ROWS))
            stale = [sensor for sensor in self._open_gaps if sensor.role == "observation"]
            if stale:  # A gap may last for years, if a clock has jumped.
                last = int(self._times(self._next - 1, 1)[1][0])
                fresh = max(sensor.next_fresh(last) for sensor in stale)
                self._skip_to(min(max(self._rows_before(fresh) - 1, self._next), stop))

    def _rows_before(self, time: int) -> int:
        return math.ceil((time - (self._origin or 0)) / self._row_ns)

    def _times(self, first: int, count: int) -> tuple[Integers, Integers]:
        """Rounded down and up, since a stamp that is a row's time may be rounded either way."""
        above, below = self._row_ns.numerator, self._row_ns.denominator
        start, rest = divmod(first * above, below)
        whole, rests = np.divmod(rest + above * np.arange(count, dtype=np.int64), below)
        floor = whole + (start + (self._origin or 0))
        return floor, floor + (rests > 0)

    def _seconds(self, row: int) -> float:
        return float(row * self._row_ns / NANOSECONDS)

    def _skip_to(self, row: int) -> None:
        floor, ceiling = self._times(row - 1, 1)
        for sensor in self.sensors if row > self._next or not row else ():
            sensor.skip_to(int(floor[0]), int(ceiling[0]))
        for place in self._open_gaps.values():
            self.gaps[place] = self.gaps[place]._replace(stop=self._seconds(row))
        self._next = row

    def _make_block(self, count: int) -> Iterator[Rows]:
        floor, ceiling = self._times(self._next, count)
        observed, commanded, picks = np.ones(count, bool), np.ones(count, bool), {}
        for sensor in self.sensors:
            picks[sensor], fresh = sensor.pick(floor, ceiling)
            if sensor.role == "observation":
                observed &= fresh
            elif sensor.role == "action":
                fresh[0] |= not self._next  # Nothing led into the very first row.
                commanded &= fresh
            if sensor.role != "other":
                self._note_gaps(sensor, fresh)
        self._next += count
        block, held = Rows(ceiling, picks, True, None), self._held
        follows = observed & commanded & np.append(held is not None, observed[:-1])
        if held is not None:
            block = joined([held, block])
            observed, follows = np.append(True, observed), np.append(not held.begins, follows)
        last = len(follows) - 1
        self._held = block.rows(last, last + 1, not follows[-1], None) if observed[-1] else None
        # Each run of rows that follow the one before is an episode, with the row before it.
        for start, stop in true_runs(follows):
            first, end = max(start - 1, 0), "gap" if stop <= last else None
            if first < min(stop, last):
                yield block.rows(first, min(stop, last), start > 0, end)

    def _note_gaps(self, sensor: Sensor, fresh: Flags) -> None:
        earlier = self._open_gaps.pop(sensor, None)
        for start, stop in true_runs(~fresh):
            seconds = self._seconds(self._next + start), self._seconds(self._next + stop)
            if start or earlier is None:
                place = len(self.gaps)
                self.gaps.append(Gap(sensor.label, *seconds))
            else:
                place = earlier
                self.gaps[place] = self.gaps[place]._replace(stop=seconds[1])
            if stop == len(fresh):
                self._open_gaps[sensor] = place

    def why_empty(self) -> str:
        """Says why there is no episode."""
        if not self._observations():
            return "no observation has a value"
        if silent := [s.label for s in self.sensors if s.role != "other" and not s.count]:
            return f"no value came from {', '.join(silent)}"
        deciding = [sensor for sensor in self.sensors if sensor.role != "other"]
        first = min(self._observations(), key=lambda sensor: sensor.newest)
        last = max(deciding, key=lambda sensor: sensor.oldest)
        if (apart := (last.oldest - first.newest) / NANOSECONDS) > 0:
            return (
                f"{last.label} begins {apart:,.3f} s after the last value of {first.label}, so "
                "their stamps may be from different clocks"
            )
        return "no two rows after each other have a value of every sensor (see fps and max_age)"


def gap_notes(gaps: Sequence[Gap]) -> list[str]:
    """A sentence for each of the first gaps, and one for the rest."""
    ordered = sorted(gaps, key=lambda gap: gap.start)
    notes = [
        f"Gap: {gap.sensor} has no value, or one older than max_age, from {gap.start:,.2f} s to "
        f"{gap.stop:,.2f} s. The episode is cut there, and those rows are left out."
        for gap in ordered[:_LISTED_GAPS]
    ]
    if rest := ordered[_LISTED_GAPS:]:
        names = ", ".join(dict.fromkeys(gap.sensor for gap in rest))
        notes.append(f"Further gaps: {len(rest):,}, in {names}. A higher max_age bridges them.")
    return notes
