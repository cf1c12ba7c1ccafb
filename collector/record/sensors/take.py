"""One take: from the values that sensors have put to the parts of its episodes."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from collector._args import counted
from collector._types import JsonObject
from collector.errors import CollectorWarning
from collector.formats.containers.lazy import Columns, Lazy, packets_of, row_bytes
from collector.record.sensors.channel import Channel, Kind
from collector.schema import records
from collector.schema.columns import USUAL, Column, column_of
from collector.schema.records import CUT_SHORT, Ending, EpisodeRecord
from collector.sources.sensors.columns import columns_of
from collector.sources.sensors.resampler import Gap, Resampler, Rows, gap_notes, joined
from collector.sources.sensors.sensor import SensorReport
from collector.sources.sensors.settings import NANOSECONDS, Settings
from collector.write.chunk import Chunk
from collector.write.parts import Stored
from collector.write.publisher import DEFAULT_PART_BYTES, Publisher

#: A row is made once some sensor's stamps are this far past it. A slower value comes too late.
LATENCY_NS = NANOSECONDS
#: No row is made before the stamps span this much, so that every sensor has shown itself.
_FIRST_ROWS_NS = 2 * NANOSECONDS
_SILENCE_NS = 5 * NANOSECONDS


class Put(NamedTuple):
    kind: Kind
    stamp: int
    value: Any


@dataclass(frozen=True)
class TakeReport:
    """What a take has stored. It has several `episodes` if it was cut at `gaps`. Print it."""

    episodes: list[EpisodeRecord]
    sensors: dict[str, SensorReport]
    gaps: list[Gap]
    #: By sensor, how many values `put` has refused or found cut off.
    refused: dict[str, int]

    def __str__(self) -> str:
        steps = counted(sum(record.steps for record in self.episodes), "step")
        lines = [f"Stored {counted(len(self.episodes), 'episode')} with {steps}."]
        for name, report in self.sensors.items():
            refused = f", {self.refused[name]:,} refused" if name in self.refused else ""
            lines.append(f"{name}: {report}{refused}.")
        return "\n".join([*lines, *gap_notes(self.gaps)])


class Take:
    """One thread at a time works on it. `widths` has those of the sensors that are expected."""

    def __init__(
        self,
        publisher: Publisher,
        settings: Settings,
        widths: Mapping[str, int | None],
        metadata: JsonObject,
    ) -> None:
        self._publisher, self._settings, self.metadata = publisher, settings, metadata
        self.channels = {name: Channel(name, settings, width) for name, width in widths.items()}
        self._resampler = Resampler(settings, [c.sensor for c in self.channels.values()])
        #: The id of each episode that was begun, and the record of each that has ended.
        self.ids: list[str] = []
        self.records: list[EpisodeRecord] = []
        self._group, self._warned = records.new_id(), False
        self._stored: Stored | None = None

    def add(self, puts: Iterable[Put]) -> None:
        by_kind: dict[Kind, list[Put]] = {}
        for put in puts:
            by_kind.setdefault(put.kind, []).append(put)
        for kind, own in by_kind.items():
            if kind.name not in self.channels:
                self.channels[kind.name] = Channel(kind.name, self._settings, None)
                self._resampler.sensors.append(self.channels[kind.name].sensor)
            _, stamps, values = map(list, zip(*own, strict=True))
            self.channels[kind.name].add(kind, stamps, values, self._settings)

    def advance(self, first: int, newest: int) -> None:
        """Store the rows that are certain, given the first and the newest stamp of the take."""
        sensors, until = self._resampler.sensors, newest - LATENCY_NS
        if silent := [s.label for s in sensors if s.role == "observation" and not s.count]:
            for sensor in sensors:
                sensor.skip_to(until - _SILENCE_NS, until - _SILENCE_NS)
            if newest - first > _SILENCE_NS and not self._warned:
                self._warned = True
                message = f"Nothing is being recorded: no value has come from {', '.join(silent)}."
                warnings.warn(message, CollectorWarning, stacklevel=2)
        elif sensors:
            self._store(list(self._resampler.advance(until)), CUT_SHORT)
        for channel in self.channels.values():
            channel.forget_before(self._resampler.first_needed(channel.sensor))

    @staticmethod
    def is_due(first: int, newest: int) -> bool:
        """Whether it is time for `advance`, after which no further observation can join."""
        return newest - first >= _FIRST_ROWS_NS

    def finish(self, ending: Ending) -> None:
        self._store(list(self._resampler.finish()), ending)

    def why_empty(self) -> str:
        return self._resampler.why_empty()

    def report(self, refused: Mapping[str, int]) -> TakeReport:
        sensors = {name: channel.sensor.report() for name, channel in self.channels.items()}
        return TakeReport(self.records, sensors, self._resampler.gaps, dict(refused))

    def _store(self, runs: Sequence[Rows], ending: Ending) -> None:
        begins = [at for at, run in enumerate(runs) if run.begins or not at]
        for start, stop in zip(begins, [*begins[1:], len(runs)], strict=False):
            self._store_rows(joined(runs[start:stop]), ending)

    def _store_rows(self, rows: Rows, ending: Ending) -> None:
        count = len(rows.times)
        lazy: Columns = {"reward": np.zeros(count, np.float32)}
        for channel in self.channels.values():
            if channel.kind is not None:
                lazy |= columns_of(channel.sensor, rows, channel.kind.values(channel.kept))
        columns = self._publisher.admit([_column(name, values) for name, values in lazy.items()])
        if rows.begins or self._stored is None:
            self._stored = Stored(records.new_id(), records.now(), None, self._group, None)
            self.ids.append(self._stored.id)
        codecs = self._publisher.options.codecs
        packets = {n: read for n, c in lazy.items() if (read := packets_of(c)) and n not in codecs}
        size = sum(row_bytes(values) for name, values in lazy.items() if name not in packets)
        step = max(1, DEFAULT_PART_BYTES // size)
        for start in range(0, count, step):
            stop = min(start + step, count)
            arrays: dict[str, Any] = {name: read(start, stop) for name, read in packets.items()}
            arrays |= {name: lazy[name][start:stop] for name in lazy.keys() - packets.keys()}
            ends = {"end": ending, "gap": CUT_SHORT}.get(rows.end or "") if stop == count else None
            part, self._stored = self._stored.add(arrays["reward"], self.metadata, ends)
            self._publisher.enqueue(Chunk(columns, arrays, [part]), since=-np.inf)
            self.records += [part.record()] * part.last


def _column(name: str, rows: Any) -> Column:
    meaning = rows.meaning if isinstance(rows, Lazy) else None
    return column_of(name, rows, meaning=meaning or USUAL)
