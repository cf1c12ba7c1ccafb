"""The running episodes of many environments, logged a batch at a time."""

import math
import multiprocessing.util
import threading
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from collector import _args, _fork
from collector._types import Array, Arrays
from collector.dataset.write.publisher import Publisher
from collector.errors import UsageError
from collector.record.episode_end import OnEpisode, call_back, finish_at_exit, wants_record
from collector.record.layout import RowLayout
from collector.record.tracks import BatchTrack, as_batch
from collector.record.trackset import TrackSet
from collector.record.vector.cut import Cut, CutRules, EpisodeState, Log, LogRows, Note
from collector.schema.environment import Environment
from collector.schema.values import as_metadata, flatten

#: The log is cut when it has grown by this much.
_LOG_BYTES = 2**22
_LOG_ROWS = 2**15
_LOG_BATCHES = 2**10


class VectorLog:
    """Takes rows in batches, and hands episodes to a publisher in bulk.

    A step only appends to the log. The log is cut when it is large, when `on_episode` is due, and
    by a timer when a finished episode has waited for half of `flush_seconds`.

    Each environment is running, `starting` (its next row begins an episode) or `idle` (its rows
    are not recorded). Those two masks are replaced, never changed; `idle` is None if none is.
    """

    def __init__(
        self,
        count: int,
        layout: RowLayout,
        publisher: Publisher | None,
        environment: Environment | None,
        *,
        on_episode: OnEpisode | None,
        keep_partial: bool,
        part_bytes: int,
        buffer_bytes: int,
    ) -> None:
        self._publisher, self._on_episode = publisher, on_episode
        self._wants_record = wants_record(on_episode)
        self._part_bytes = _args.whole_number("part_bytes", part_bytes)
        self._buffer_bytes = _args.whole_number("buffer_bytes", buffer_bytes)
        self.tracks = TrackSet(layout, publisher, BatchTrack)
        self.everyone = np.arange(count, dtype=np.min_scalar_type(count))
        self.nobody = np.zeros(count, bool)
        self.starting = self.nobody
        self.idle: Array | None = ~self.nobody
        #: The environments whose newest row in the log is not their latest observation.
        self._stale = ~self.nobody
        chunks = None if on_episode is None else ()
        blanks = [EpisodeState({"env_index": env}, chunks=chunks) for env in range(count)]
        self._rules = CutRules(blanks, environment, keep_partial)
        self._log = Log([], [], {}, [], [])
        self._growth = self._limit = _LOG_ROWS
        self._annotated = False
        self._start()
        self._register()

    def _start(self) -> None:
        self.lock = threading.RLock()
        #: When the oldest and the latest episode ended that are yet to be handed over.
        self._since = self._latest = math.inf
        self._timer: threading.Timer | None = None
        self._unsettled = self._owes_calls = self._finalized = False

    def _register(self) -> None:
        _fork.watch(self)
        finish_at_exit(self)

    def _after_fork(self) -> None:
        """The original stores what it has. A copy stores the episodes that it goes on with."""
        self._start()
        if self._log.rows:
            self._log, kept = self._sorted().inherit()
            self._stale = ~np.isin(self.everyone, kept)
            self.set_state(self.starting, self._stale & ~self.starting)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"lock": None, "_timer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._after_fork()
        self._register()

    @property
    def running(self) -> Array:
        return ~self.starting if self.idle is None else ~(self.starting | self.idle)

    def set_state(self, starting: Array, idle: Array | None) -> None:
        self.starting, self.idle = starting, idle if idle is not None and idle.any() else None

    def abandon(self, envs: Array) -> None:
        """Cut short the episodes of the environments in the mask, and record them no further."""
        with self.lock:
            if (self.running & envs).any():
                self._ended()
            self._stale = self._stale | envs
            self.set_state(self.starting & ~envs, envs if self.idle is None else self.idle | envs)

    def append(
        self,
        envs: Array,
        first: Array,
        terminated: Array,
        truncated: Array,
        values: Arrays,
        seeds: Sequence[int | None] | None = None,
    ) -> None:
        """Add a row for each of `envs`.

        The caller holds `lock` until it has also set the state that follows from these rows.
        """
        if self.idle is not None and (skipped := self.idle[envs] & ~first).any():
            self._stale = self._stale.copy()
            self._stale[envs[skipped]] = True
            kept = ~skipped
            envs, first = envs[kept], first[kept]
            terminated, truncated = terminated[kept], truncated[kept]
            values = {name: array[kept] for name, array in values.items()}
            seeds = seeds and [seed for seed, keep in zip(seeds, kept, strict=True) if keep]
            if not len(envs):
                return
        if self._stale is not self.nobody:
            stale = self._stale.copy()
            stale[envs] = False
            self._stale = stale if stale.any() else self.nobody
        if 1 in terminated.tobytes() or 1 in truncated.tobytes():
            self._ended()
        log = self._log
        log.rows.append(
            LogRows(log.size + len(envs), envs, first, terminated, truncated, values, seeds)
        )

    def admit(self) -> None:
        """Fix the columns, or raise if the folder holds others."""
        tracks = self.tracks
        stored, size = tracks.admit(), tracks.row_bytes
        rules = self._rules._replace(stored=stored, row_bytes=size)
        self._growth = min(_LOG_ROWS, _LOG_BYTES // size, _LOG_BATCHES * len(self.everyone))
        if self._publisher:
            part_rows, buffer_rows = self._part_bytes // size, self._buffer_bytes // size
            rules = rules._replace(part_rows=part_rows, buffer_rows=buffer_rows)
            self._growth = min(self._growth, part_rows * len(self.everyone) // 2, buffer_rows // 4)
        self._rules, self._limit = rules, min(self._limit, self._growth)

    def after_change(self) -> None:
        """After a step or a reset: cut if it is time, wait for the publisher, and call back."""
        if self._owes_calls:
            self._cut(newest=not self._annotated, call_newest=not self._annotated)
        if self._since != math.inf and self._timer is None:
            self._schedule()
        if self._log.size >= self._limit:
            self._cut(newest=False)
        if self._unsettled:
            self._settle()

    def annotate(self, values: Mapping[str, Any], envs: Array) -> None:
        """Add a batch of values to the newest rows of `envs`."""
        with self.lock:
            rows = self._newest_rows("annotate")[envs]
            encoded = self.encode_annotations(values, len(envs), of_action=False)
            self._annotated = True
            if (missing := rows < 0).any():
                rows, encoded = rows[~missing], {n: a[~missing] for n, a in encoded.items()}
            self._amend(Note(rows, encoded, {}))
        self.after_change()

    def encode_annotations(self, values: Mapping[str, Any], count: int, of_action: bool) -> Arrays:
        if self._stale.all():
            raise _needs_reset("annotate_action" if of_action else "annotate")
        batches = ((name, as_batch(name, value, count)) for name, value in flatten(values))
        encoded = self.tracks.encode_annotations(batches, of_action)
        if self.tracks.columns is None and self._rules.stored:
            self.admit()
        return {track.name: array for track, array in encoded.items()}

    def tag(self, values: Mapping[str, Any], envs: Array) -> None:
        with self.lock:
            rows = self._newest_rows("tag")[envs]
            self._amend(Note(rows[rows >= 0], {}, as_metadata(values)))
        self.after_change()

    def flush(self, partial: bool = False) -> None:
        """Queue every finished episode; with `partial`, the rows of running ones too."""
        self._cut(newest=True, call_newest=True, partial=partial and self._publisher is not None)
        self._call_back()

    def finish(self) -> None:
        """Queue everything, with running episodes cut short."""
        self.abandon(~self.nobody)
        self.flush()
        with self.lock:
            if self._timer is not None:
                self._timer.cancel()
                self._timer = None

    def _newest_rows(self, method: str) -> Array:
        """For each environment, the log's row with its latest observation, or -1."""
        if self._stale.all():
            raise _needs_reset(method)
        newest = np.full(len(self.everyone), -1)
        for rows in reversed(self._log.rows):
            np.maximum.at(newest, rows.envs, np.arange(rows.stop - len(rows.envs), rows.stop))
            if rows.envs is self.everyone or (self._stale | (newest >= 0)).all():
                break
        newest[self._stale] = -1
        return newest

    def _amend(self, note: Note) -> None:
        if any(head.ended for head in self._log.heads.values()):
            self._ended()
        self._log.notes.append(note)

    def _ended(self) -> None:
        self._latest = time.monotonic()
        if self._since == math.inf:
            self._since = self._latest
        self._owes_calls = self._on_episode is not None

    def _sorted(self) -> Cut:
        tracks = self.tracks
        of_action = [track.name for track in (*tracks.action, tracks.reward)]
        of_action += [name for name, belongs in tracks.of_action.items() if belongs]
        columns = [track.column for track in tracks.all if track.column]
        rules = self._rules._replace(columns=columns, of_action=frozenset(of_action))
        return Cut(self._log, rules, self.running)

    def _cut(self, *, newest: bool, call_newest: bool = False, partial: bool = False) -> None:
        with self.lock:
            if self._log.rows:
                cut = self._sorted()
                self._log = cut.take(newest=newest, call_newest=call_newest, partial=partial)
            self._limit = self._log.size + max(1, self._growth)
            outbox, self._unsettled = self._log.outbox, True
            for chunk in _consuming(outbox):
                if self._publisher:
                    self._publisher.enqueue(chunk, since=min(self._since, time.monotonic()))
            left = self._log.rows
            waiting = bool(left) and not self.running[left[0].envs].all()
            waiting = waiting or bool(left and (left[0].terminated | left[0].truncated).any())
            self._since = self._latest if waiting and not newest else math.inf
            self._owes_calls &= waiting and not call_newest

    def _settle(self) -> None:
        self._unsettled = False
        try:
            if self._publisher:
                self._publisher.wait_for_room()
        finally:
            self._call_back()

    def _call_back(self) -> None:
        while self._on_episode is not None and self._log.calls:
            with self.lock:
                chunks = self._log.calls.pop(0)
            call_back(self._on_episode, self._wants_record, chunks)

    def _schedule(self) -> None:
        """See to it that the finished episodes in the log are handed over in time."""
        if self._publisher is None:
            return
        if not (delay := self._publisher.delay):
            return self._cut(newest=True)
        with self.lock:
            if not self._finalized:  # Worker processes end without running `atexit`.
                self._finalized = True
                multiprocessing.util.Finalize(None, _hand_over, (weakref.ref(self),), None, 1)
            if self._timer is None and self._since != math.inf:
                wait = min(self._since + delay / 2 - time.monotonic(), threading.TIMEOUT_MAX)
                timer = threading.Timer(wait, self._on_timer, (delay,))
                timer.name, timer.daemon = "collector-timer", True
                timer.start()
                self._timer = timer

    def _on_timer(self, delay: float) -> None:
        with self.lock:
            self._timer = None
            if time.monotonic() - self._since >= delay / 4:
                # An episode that has only just ended is about to be annotated, and can wait.
                self._cut(newest=time.monotonic() - self._latest >= delay / 4)
            self._schedule()


def _hand_over(reference: "weakref.ref[VectorLog]") -> None:
    if (log := reference()) is not None:
        log.flush()


def _consuming(items: list[Any]) -> Iterator[Any]:
    """Yield items, and remove each once the caller has dealt with it."""
    while items:
        yield items[0]
        del items[0]


def _needs_reset(method: str) -> UsageError:
    return UsageError(f"{method}() needs an episode. Call it after reset().")
