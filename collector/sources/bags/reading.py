"""One bag, read once: its mapped topics as sensors, and those as episodes."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from collector._types import Integers
from collector.errors import SchemaError, UsageError
from collector.formats.containers.lazy import Columns, Lazy, meant, whole
from collector.formats.containers.path import SourcePath, natural_key
from collector.formats.containers.spool import Spool
from collector.sources.bags import listing
from collector.sources.bags.files import CutOffError, Topic, messages
from collector.sources.bags.messages import FieldPath, decoder, parsed_path, stamp_reader
from collector.sources.bags.streams import Series, Stream
from collector.sources.sensors.columns import AGES, Values, check_rule, columns_of
from collector.sources.sensors.resampler import Resampler, Rows, gap_notes, joined
from collector.sources.sensors.sensor import MAX_DISORDER_NS, NEVER, Sensor
from collector.sources.sensors.settings import NANOSECONDS, Settings


class _Feed:
    """The messages of one topic: both of their times, and the streams that read them."""

    def __init__(self, name: str, paths: Mapping[str, FieldPath], first: Any, spool: Spool) -> None:
        self.name, self._read_stamp = name, stamp_reader(first)
        self.streams = {text: Stream(name, path, first, spool) for text, path in paths.items()}
        self._logged, self._stamped = array("q"), array("q")

    def add(self, time: int, message: Any) -> None:
        for stream in self.streams.values():
            stream.add(len(self._logged), message)
        self._logged.append(time)
        self._stamped.append(self._read_stamp(message) if self._read_stamp else 0)

    def stamps(self, clock: str | None, settings: Settings) -> Integers:
        """A header that is zero was never filled in, and then the time of logging stands for it."""
        logged, stamped = np.array(self._logged), np.array(self._stamped)
        is_unset = stamped == 0
        is_unset[0] &= len(stamped) < 2 or not 0 < stamped[1] < NANOSECONDS  # A simulation's start.
        stamped = np.where(is_unset, logged, stamped)
        apart = float(np.median(np.abs(logged - stamped)))
        if clock is None and apart > settings.row_ns:
            raise UsageError(
                f"the stamps in the headers of {self.name} lie {apart / NANOSECONDS:,.3f} s from "
                f"the times at which it was logged, which is more than a row. Say which to use "
                f"with --clock header or --clock log (clock=)."
            )
        stamps = logged if clock == "log" else stamped
        back = np.maximum.accumulate(stamps) - stamps
        if back.max() > MAX_DISORDER_NS or stamps.min() < 0 or stamps.max() >= NEVER:
            other = "Cut the bag there." if clock == "log" else "Try --clock log (clock=)."
            raise SchemaError(
                f"the clock of {self.name} jumps back by {back.max() / NANOSECONDS:,.3f} s at its "
                f"message {int((back > MAX_DISORDER_NS).argmax()) + 1:,}. {other}"
            )
        return stamps


class _Piece(NamedTuple):
    """A column is made of one or more of these, side by side."""

    sensor: Sensor
    values: Values
    names: list[str] | None


class Bag:
    """Raises UsageError where the arguments do not fit, and SchemaError where its values do not."""

    def __init__(
        self,
        files: Sequence[SourcePath],
        mapping: Mapping[str, Sequence[str]],
        settings: Settings,
        clock: str | None,
        spool: Spool,
    ) -> None:
        self._settings, self._spool, self.notes = settings, spool, list[str]()
        self._wanted = [text for texts in mapping.values() for text in texts]
        self._feeds: dict[str, _Feed] = {}
        for file in files:
            self._read(file)
        found = {text: feed for feed in self._feeds.values() for text in feed.streams}
        if lacking := [text for text in self._wanted if text not in found]:
            raise UsageError(f"it has no message for {lacking[0]!r}. {listing.described(files)}")
        stamps = {feed: feed.stamps(clock, settings) for feed in self._feeds.values()}
        self._pieces: dict[str, list[_Piece]] = {}
        #: By column, the names of its elements, and the order in which its pieces give them.
        self.names: dict[str, list[str]] = {}
        self._orders: dict[str, list[int]] = {}
        for column, texts in mapping.items():
            self._add_column(column, [(found[t].streams[t], stamps[found[t]]) for t in texts])

    def _read(self, file: SourcePath) -> None:
        by_topic: dict[Topic, Callable[[int, bytes], None] | None] = {}
        with file.reading():
            try:
                for topic, time, data in messages(file):
                    if topic not in by_topic:
                        by_topic[topic] = self._reader(topic)
                    if (read := by_topic[topic]) is not None:
                        read(time, data)
            except CutOffError:
                self.notes.append(f"{file} was cut off. It gives the messages before that.")

    def _reader(self, topic: Topic) -> Callable[[int, bytes], None] | None:
        name, paths = topic.name, {}
        for text in self._wanted:
            rest = text.lstrip("/").removeprefix(name.lstrip("/"))
            if len(rest) < len(text.lstrip("/")) and rest[:1] in ("", "."):
                paths[text] = parsed_path(rest)
        try:
            decode = decoder(topic) if paths else None
        except ValueError as error:
            raise UsageError(f"{name} cannot be decoded: {error}.") from error

        def read(time: int, data: bytes) -> None:
            message = decode(data) if decode else None
            if name not in self._feeds:
                self._feeds[name] = _Feed(name, paths, message, self._spool)
            self._feeds[name].add(time, message)

        return read if paths else None

    def _add_column(self, column: str, streams: Sequence[tuple[Stream, Integers]]) -> None:
        pieces, order, names = list[_Piece](), list[int](), list[str]()
        for stream, stamps in streams:
            own = [self._piece(column, series, stamps) for series in stream.series]
            if not own:
                raise SchemaError(f"{stream.label} has no value that can be used.")
            listed = [name for piece in own for name in _names_of(piece)]
            if len(set(listed)) < len(listed):
                raise SchemaError(f"{stream.label} has the same joint in unlike sets of joints.")
            places = list(range(len(listed)))
            if stream.is_of_joints:
                places.sort(key=lambda place: natural_key(listed[place]))
            order += [len(names) + place for place in places]
            pieces, names = pieces + own, names + listed
        if len(pieces) > 1 and any(
            p.sensor.rule == "all" or len(p.values.shape) > 1 or p.values.dtype.kind == "U"
            for p in pieces
        ):
            raise UsageError(
                f"{column!r} joins several topics or sets of joints, which takes numbers and "
                f"another rule than 'all'. Give each a column of its own."
            )
        self._pieces[column], self._orders[column] = pieces, order
        if len(pieces) > 1 or pieces[0].names:
            self.names[column] = [names[place] for place in order]

    def _piece(self, column: str, series: Series, stamps: Integers) -> _Piece:
        values = series.values()
        sensor = Sensor(
            column, self._settings, label=series.label, is_text=values.dtype.kind == "U"
        )
        check_rule(sensor, values.dtype, values.packets is not None)
        sensor.add(stamps[np.array(series.messages)])
        if series.pictures is not None and (count := series.pictures.unusable):
            self.notes.append(
                f"Not carried: {count:,} frames of {series.label} that are cut off, or that come "
                f"before the first key frame."
            )
        return _Piece(sensor, values, series.names)

    def sensors(self) -> list[Sensor]:
        return [piece.sensor for pieces in self._pieces.values() for piece in pieces]

    def episodes(self) -> list[tuple[Columns, Rows]]:
        resampler, runs = Resampler(self._settings, self.sensors()), list[list[Rows]]()
        for run in resampler.finish():
            runs += [[]] * run.begins
            runs[-1].append(run)
        if not runs:
            raise SchemaError(f"it gives no episode: {resampler.why_empty()}.")
        self.notes += gap_notes(resampler.gaps)
        return [(self._columns(rows), rows) for rows in map(joined, runs)]

    def _columns(self, rows: Rows) -> Columns:
        columns: Columns = {}
        for name, pieces in self._pieces.items():
            each = [columns_of(piece.sensor, rows, piece.values) for piece in pieces]
            if len(each) == 1:
                columns |= each[0]
                continue
            values = np.hstack([whole(own[name]).reshape(len(rows.times), -1) for own in each])
            columns[name], first = values[:, self._orders[name]], each[0][f"{AGES}/{name}"]
            ages = np.max([whole(own[f"{AGES}/{name}"]) for own in each], 0)
            meaning = first.meaning if isinstance(first, Lazy) else None
            columns[f"{AGES}/{name}"] = meant(ages, meaning) if meaning else ages
        return columns


def _names_of(piece: _Piece) -> list[str]:
    label, shape = piece.sensor.label, piece.values.shape
    if piece.names or len(shape) > 1:
        return piece.names or []
    return [f"{label}[{place}]" for place in range(shape[0])] if shape else [label]
