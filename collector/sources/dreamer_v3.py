"""DreamerV3's replay chunks: slices of endless streams, one stream for each environment."""

import re
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, timedelta, timezone
from typing import NamedTuple

from collector.errors import ConversionError
from collector.formats.containers.arrays import OpenFiles, left_out
from collector.formats.containers.lazy import join, length, true_rows, view
from collector.formats.containers.npz import open_npz
from collector.formats.containers.path import SourcePath
from collector.schema.records import CUT_SHORT, TERMINATED, TRUNCATED, UNKNOWN, Ending
from collector.sources.align import SHIFTS, Steps, align
from collector.sources.importer import Importer, Probe
from collector.sources.source import Episode, Episodes, Options, Source
from collector.sources.table.mapping import patterns

_NAME = re.compile(r"(\d{8}T\d{6})(?:F(\d{1,6}))?-([0-9A-Za-z]+)-([0-9A-Za-z]+)-(\d+)\.npz", re.I)
_FLAGS = ("is_first", "is_last", "is_terminal")
_REPLAY_STATE = re.compile(r"stepid|id|reset|consec|deter|stoch|(dyn|enc|dec)/.*")
_MICROSECOND = timedelta(microseconds=1)


class _ReplayChunk(NamedTuple):
    file: SourcePath
    time: datetime
    id: str
    successor: str
    rows: int


class _Span(NamedTuple):
    """An episode, as (chunk, first row, end row) for each chunk that it lies in."""

    pieces: list[tuple[int, int, int]]
    ending: Ending


class DreamerV3(Source):
    random_access = False

    uses = ("mapping action",)  # Its keys stay apart, as in the action space.

    def __init__(self, location: SourcePath, options: Options) -> None:
        super().__init__(location, "dreamer_v3", SHIFTS["mixed"])
        files = location.files() if location.is_folder() else [location]
        self._chunks = _chunks([file for file in files if file.suffix == ".npz"])
        if not self._chunks:
            raise ConversionError(f"{location} holds no DreamerV3 chunk (TIME-ID-NEXT-N.npz).")
        self._sort_keys(options)
        self._outside = 0
        spans = [span for stream in self._streams() for span in self._cut(stream)]
        self._spans = sorted(spans, key=lambda span: span.pieces[0])
        self.count = len(spans)
        self._created: list[datetime] = []
        for span in self._spans:
            chunk, row, _ = span.pieces[0]
            time = self._chunks[chunk].time + row * _MICROSECOND
            self._created.append(max([time, *(t + _MICROSECOND for t in self._created[-1:])]))
        if self._outside:
            self.notes.append(
                f"Not carried: {self._outside} rows of episodes whose start is not in the folder."
            )
        if any(span.ending == CUT_SHORT for span in spans):
            self.notes.append(
                "Not carried: the last action of an unfinished episode, which has no outcome."
            )

    def _sort_keys(self, options: Options) -> None:
        with open_npz(self._chunks[0].file) as arrays:
            names = [name for name in arrays.columns if not _REPLAY_STATE.fullmatch(name)]
            state = [name for name in arrays.columns if name not in names]
            self.notes += arrays.notes() + left_out(state, "the replay's and the model's own state")
        stated = (options.mapping or {}).get("action")
        keys = patterns(stated or ())
        if unknown := [key for key in keys if key not in names]:
            raise ConversionError(
                f"{self.name} has no key {unknown[0]!r}, which the mapping gives for 'action'. The "
                f"keys are: {', '.join(names)}."
            )
        keys = keys or [name for name in names if name.partition("/")[0] == "action"]
        if not keys:
            raise ConversionError(
                f"{self.name} has no key 'action', and the chunks do not say which of "
                f"{', '.join(names)} are actions. Name them with --map action=KEY,KEY."
            )
        self._actions = {
            key: "action"
            if keys == [key] and "/" not in key
            else f"action/{key.removeprefix('action/')}"
            for key in keys
        }
        self._observations = [n for n in names if n not in (*keys, *_FLAGS, "reward")]
        self._has_reward = "reward" in names
        if stated is None and len(set(self._observations) - {"has_observation"}) > 1:
            self.notes.append(
                f"Read as observations: {', '.join(self._observations)}. If some are actions, "
                "name all of those with --map action=KEY,KEY."
            )

    def _streams(self) -> Iterator[list[int]]:
        """Follow each chunk to its successor. Parallel environments interleave by name."""
        by_id = {chunk.id: index for index, chunk in enumerate(self._chunks)}
        followers = {chunk.successor for chunk in self._chunks}
        heads = [index for index, chunk in enumerate(self._chunks) if chunk.id not in followers]
        for head in (*heads, *range(len(self._chunks))):
            stream, key = [], self._chunks[head].id
            while key in by_id:
                stream.append(by_id.pop(key))
                key = self._chunks[stream[-1]].successor
            yield stream

    def _cut(self, stream: list[int]) -> Iterator[_Span]:
        running: list[tuple[int, int, int]] | None = None
        for index in stream:
            chunk = self._chunks[index]
            firsts, lasts, terminals = self._flags(chunk)
            cuts = sorted({0, chunk.rows, *firsts, *(row + 1 for row in lasts)})
            for start, stop in zip(cuts, cuts[1:], strict=False):
                if start in firsts:
                    if running:
                        yield _Span(running, CUT_SHORT)
                    running = []
                if running is None:
                    self._outside += stop - start
                    continue
                running.append((index, start, stop))
                if stop - 1 in lasts:
                    ending = TERMINATED if stop - 1 in (terminals or ()) else TRUNCATED
                    yield _Span(running, UNKNOWN if terminals is None else ending)
                    running = None
        if running:
            yield _Span(running, CUT_SHORT)

    def _flags(self, chunk: _ReplayChunk) -> tuple[set[int], set[int], set[int] | None]:
        with open_npz(chunk.file) as arrays:
            for name in (*self._actions, *self._observations, "is_first", "is_last"):
                if name not in arrays.columns or length(arrays.columns[name]) < chunk.rows:
                    raise ConversionError(
                        f"{chunk.file} lacks the {chunk.rows} rows of {name!r} that its name and "
                        "the other chunks call for. Move it out of the folder."
                    )
            # Older code saves its arrays uncut: only the rows that the name counts are valid.
            found = {
                name: set(true_rows(view(arrays.columns[name], 0, chunk.rows)).tolist())
                for name in _FLAGS
                if name in arrays.columns
            }
        return found["is_first"], found["is_last"], found.get("is_terminal")

    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        logs = frozenset(n for n in self._observations if n.startswith(("log_", "log/", "info/")))
        names = [*self._actions, *self._observations, *["reward"] * self._has_reward]
        with closing(OpenFiles(open_npz)) as files:
            for position in self._positions(start, stop):
                span, notes = self._spans[position], list[str]()
                pieces = [(files.columns(self._chunks[i].file), a, b) for i, a, b in span.pieces]
                label = f"{self._chunks[span.pieces[0][0]].file}, from row {span.pieces[0][1]}"
                with self._chunks[span.pieces[0][0]].file.reading():
                    found = {n: join(*(view(c[n], a, b) for c, a, b in pieces)) for n in names}
                steps = Steps(
                    {name: found[name] for name in self._observations if name not in logs},
                    {name: found[key] for key, name in self._actions.items()},
                    found.get("reward"),
                    {name: found[name] for name in self._observations if name in logs},
                )
                columns, created = align(steps, "mixed", label, notes), self._created[position]
                yield Episode(
                    columns, position, label, span.ending, notes, created=created, optional=logs
                )


def _chunks(files: list[SourcePath]) -> list[_ReplayChunk]:
    """The chunks in the order of their names. Of one saved twice, the longer counts."""
    found: dict[str, _ReplayChunk] = {}
    for file in sorted(files, key=lambda file: file.name):
        if match := _NAME.fullmatch(file.name):
            stamp, microseconds, chunk_id, successor, rows = match.groups()
            with file.reading():
                time = datetime.strptime(stamp, "%Y%m%dT%H%M%S").replace(tzinfo=timezone.utc)
            chunk = _ReplayChunk(
                file, time + int(microseconds or 0) * _MICROSECOND, chunk_id, successor, int(rows)
            )
        elif len(files) == 1:
            with open_npz(file) as arrays:
                count = length(arrays.pop("is_first", file))
            chunk = _ReplayChunk(
                file, datetime.fromtimestamp(0, timezone.utc), "own", "none", count
            )
        else:
            raise ConversionError(
                f"{file} is not named TIME-ID-NEXT-N.npz, so its place among the DreamerV3 chunks "
                "is unknown. Give it its name back, or move it out of the folder."
            )
        if chunk.id not in found or found[chunk.id].rows <= chunk.rows:
            found[chunk.id] = chunk
    return list(found.values())


def _detect(probe: Probe) -> bool:
    names = probe.names
    return probe.container == "npz" and ("stepid" in names or {"id", "is_first"} <= names)


IMPORTERS = (Importer("dreamer_v3", _detect, DreamerV3),)
