"""The running episodes of many environments, logged a batch at a time."""

import contextlib
import functools
import math
import multiprocessing.util
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from collector import _args, _fork
from collector._types import Array, Arrays
from collector.errors import SchemaError, UsageError
from collector.record.base import storing
from collector.record.episode_end import OnEpisode, call_back, finish_at_exit, wants_record
from collector.record.tracks import BatchTrack, as_batch
from collector.record.trackset import TrackPlan, TrackSet
from collector.record.vector.cut import Cut, CutRules
from collector.record.vector.rows import Log, LogRows, Note, RowStore
from collector.schema.environment import Environment
from collector.schema.values import as_metadata, flatten
from collector.write.live import Live
from collector.write.publisher import Publisher

#: The log is cut when it has grown by this much.
_LOG_BYTES = 2**22
_LOG_ROWS = 2**15
_LOG_BATCHES = 2**10
_FEW_ROWS = 32
#: `LogRows._make`, without a Python call on every step.
_as_rows: Any = functools.partial(tuple.__new__, LogRows)


class VectorLog:
    """Takes rows in batches, and hands episodes to a publisher in bulk.

    A step only appends to the log. The log is cut when it is large, when `on_episode` is due, and
    on the publisher's thread when a finished episode has waited for half of `flush_seconds`.

    Each environment is running, `starting` (its next row begins an episode) or `idle` (its rows
    are not recorded). Those two masks are replaced, never changed; `idle` is None if none is.
    """

    #: Whether tagging a stream without a row is an error. A recorder's is just not being recorded.
    _NEEDS_ROWS_TO_TAG = False

    def __init__(
        self,
        count: int,
        plan: TrackPlan,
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
        self.tracks = TrackSet(plan, publisher, BatchTrack)
        self.everyone = np.arange(count, dtype=np.min_scalar_type(count))
        self.nobody = np.zeros(count, bool)
        self.starting = self.nobody
        self.idle: Array | None = ~self.nobody
        #: The environments whose newest row in the log is not their latest observation.
        self._stale = ~self.nobody
        self._rules = CutRules(environment, keep_partial, on_episode is not None)
        self._log, self._store = Log.empty(count), RowStore()
        self._growth = self._limit = _LOG_ROWS
        self._annotated = False
        self._start()
        self._register()

    def _start(self) -> None:
        self.lock = threading.RLock()
        #: When the oldest and the latest episode ended that are yet to be handed over.
        self._since = self._latest = math.inf
        self._scheduled = self._unsettled = self._owes_calls = self._finalized = False
        #: What a loader reads, and whether it lacks any change.
        self._live: Live | None = None
        self._unshown = False
        #: How many pieces of the log it has; None if it takes a cut to say what it lacks.
        self._told: int | None = None
        self._rules = self._rules._replace(watched=False)

    def _register(self) -> None:
        _fork.watch(self)
        finish_at_exit(self, self._publisher)

    def _after_fork(self) -> None:
        """The original stores what it has. A copy stores the episodes that it goes on with."""
        self._start()
        if self._log.rows or len(self._log.episodes):
            self._log = self._sorted().inherit()
            self._stale = self._log.newest < 0
            self.set_state(self.starting, self._stale & ~self.starting)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"lock": None}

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
            self._stale, self._unshown, self._told = self._stale | envs, True, None
            self.set_state(self.starting & ~envs, envs if self.idle is None else self.idle | envs)

    def append(
        self,
        envs: Array,
        first: Array,
        terminated: Array,
        truncated: Array,
        values: Arrays,
        seeds: Sequence[int | None] | None = None,
        repeat: Sequence[str] = (),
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
        if 1 in terminated.tobytes() or 1 in truncated.tobytes():
            self._ended()
        rows, self._unshown = self._log.rows, True
        stop = len(envs) + (rows[-1][0] if rows else 0)
        rows.append(
            _as_rows((stop, envs, first, terminated, truncated, values, seeds, repeat, None))
        )
        if self._stale is not self.nobody:
            self._observed(envs)

    def extend(
        self, pieces: Sequence[LogRows], envs: Array, last: Array, *, ended: bool, own: bool
    ) -> None:
        """Add rows of `envs`, of which those in `last` have then ended. The caller holds `lock`.

        Unless the values are our `own`, they are copied at once.
        """
        if ended:
            self._ended()
        self._unshown = True
        if own:
            self._log.rows.extend(pieces)
        else:
            self._log = self._sorted(pieces).rest()
        if ended or self.idle is not None:
            starting, idle = self.starting.copy(), None if self.idle is None else self.idle.copy()
            starting[envs] = last
            if idle is not None:
                idle[envs] = False
            self.set_state(starting, idle)
        if self._stale is not self.nobody:
            self._observed(envs)

    def _observed(self, envs: Array) -> None:
        stale = self._stale.copy()
        stale[envs] = False
        self._stale = stale if stale.any() else self.nobody

    def start(self, tracks: TrackSet, endings_known: bool) -> None:
        """Choose the columns, before the first row."""
        self.tracks, self._rules = tracks, self._rules._replace(endings_known=endings_known)

    def describe(self, environment: Environment) -> None:
        """Change what the episodes that are not handed over yet say of their environment."""
        with self.lock:
            self._rules = self._rules._replace(environment=environment)

    def admit(self) -> None:
        """Fix the columns, or raise if the folder holds others."""
        tracks = self.tracks
        stored, size = tracks.admit(), tracks.row_bytes
        rules = self._current_rules()._replace(stored=stored, row_bytes=size)
        self._growth = min(_LOG_ROWS, _LOG_BYTES // size, _LOG_BATCHES * len(self.everyone))
        if self._publisher:
            part_rows, buffer_rows = self._part_bytes // size, self._buffer_bytes // size
            rules = rules._replace(part_rows=part_rows, buffer_rows=buffer_rows)
            self._growth = min(self._growth, part_rows * len(self.everyone) // 2, buffer_rows // 4)
        self._rules, self._limit = rules, min(self._limit, self._log.earlier + self._growth)

    def after_change(self) -> None:
        """After a step or a reset: cut if it is time, wait for the publisher, and call back."""
        if self._owes_calls:
            self._cut(newest=not self._annotated, call_newest=not self._annotated)
        if not self._scheduled and self._since != math.inf:
            self._schedule()
        log = self._log
        if log.earlier + log.size >= self._limit:
            self._cut(newest=False)
        if self._unsettled:
            self._settle()

    def make_room(self) -> None:
        """Cut, and wait for the publisher. Its failures are left for the next `after_change`."""
        self._cut(newest=True)
        self._wait_quietly()

    def annotate(self, values: Mapping[str, Any], envs: Array) -> None:
        """Add a batch of values to the newest rows of `envs`."""
        with self.lock:
            rows = self._newest_rows("annotate")[envs]
            encoded = self.encode_annotations(values, len(envs), of_action=False)
            self._annotated = True
            if (missing := self._stale[envs]).any():
                rows, encoded = rows[~missing], {n: a[~missing] for n, a in encoded.items()}
            self._amend(Note(rows, encoded, {}))
        self.after_change()

    def encode_annotations(self, values: Mapping[str, Any], count: int, of_action: bool) -> Arrays:
        if self._stale.all():
            raise self._no_episode("annotate_action" if of_action else "annotate")
        batches = (
            (n, as_batch(n, value, count)) for n, value in flatten(values) if value is not None
        )
        encoded = self.tracks.encode_annotations(batches, of_action)
        if self.tracks.columns is None and self._rules.stored:
            self.admit()
        return {track.name: array for track, array in encoded.items()}

    def tag(self, values: Mapping[str, Any], which: Any) -> None:
        """`which` is None for all environments, or else an index, a list of them, or a mask."""
        if "env_index" in values:
            raise SchemaError("The recorder sets the tag 'env_index' itself. Choose another name.")
        try:
            envs = self.everyone if which is None else np.ravel(self.everyone[which])
        except IndexError:
            raise UsageError(
                f"tag() takes an index, indices or a mask of {len(self.everyone)} environments, "
                f"got {which!r}. Give the metadata as keywords."
            ) from None
        with self.lock:
            if self._NEEDS_ROWS_TO_TAG and which is not None and self._stale[envs].any():
                raise self._no_episode("tag")
            rows = self._newest_rows("tag")[envs[~self._stale[envs]]]
            self._amend(Note(rows, {}, as_metadata(values)))
        self.after_change()

    def show_to(self, live: Live) -> None:
        """Let a loader see every row, from the publisher's queue to the log."""
        publisher = storing(self._publisher)
        with self.lock:
            self._enqueue()
            encoded = live.add(publisher)
            self._live, self._unshown = live, True
            self._rules = self._rules._replace(watched=True)
            self._log.episodes.shown[:] = 0
        live.pulls.append(self._pull)
        if encoded:  # Without the lock, which the publisher's thread may want.
            publisher.flush()

    def _pull(self) -> None:
        if self._unshown:
            with self.lock:
                if not self._append_to_live():
                    cut = self._sorted()
                    cut.show()
                    self._log = cut.rest()
                    self._tell()
                self._unshown, self._told = False, len(self._log.rows)

    def _append_to_live(self) -> bool:
        """A few rows in the middle of their episodes reach the loader without a cut."""
        log, live, told, self._told = self._log, self._live, self._told, None
        if told is None or live is None or len(pieces := log.rows[told:]) > _FEW_ROWS:
            return False
        for piece in pieces:
            marks = b"".join([flags.tobytes() for flags in piece[2:5]])
            if len(piece.envs) > _FEW_ROWS or 1 in marks or piece.repeat or piece.when is not None:
                return False
            for row, env in enumerate(piece.envs.tolist()):
                key = log.episodes.id[at] if (at := log.newest.item(env)) >= 0 else None
                if not live.append(key, self._rules.stored, piece.values, row):
                    return False
        return True

    def _tell(self) -> None:
        news = self._log.news
        while news and self._live is not None and self._publisher is not None:
            if isinstance(news[0], str):
                self._live.drop(news[0])
            else:
                self._live.put(self._publisher, news[0])
            del news[0]

    def flush(self, partial: bool = False) -> None:
        """Queue every finished episode; with `partial`, the rows of running ones too."""
        self._cut(newest=True, call_newest=True, partial=partial and self._publisher is not None)
        self._call_back()

    def finish(self) -> None:
        """Queue everything, with running episodes cut short."""
        self.abandon(~self.nobody)
        self.flush()
        if self._publisher is not None:
            self._scheduled = False
            self._publisher.cancel_call()

    def _newest_rows(self, method: str) -> Array:
        """For each environment that is not stale, its newest row as a `Note` names it."""
        if self._stale.all():
            raise self._no_episode(method)
        newest = ~np.arange(len(self.everyone))
        for rows in reversed(self._log.rows):
            if rows.when is not None:  # The row beside it is of the same episode.
                continue
            np.maximum.at(newest, rows.envs, np.arange(rows.stop - len(rows.envs), rows.stop))
            if rows.envs is self.everyone or (self._stale | (newest >= 0)).all():
                break
        return newest

    def _no_episode(self, method: str) -> UsageError:
        return UsageError(f"{method}() needs an episode. Call it after reset().")

    def _amend(self, note: Note) -> None:
        if self._log.episodes.closed.any():
            self._ended()
        self._unshown, self._told = True, None
        self._log.notes.append(note)

    def _ended(self) -> None:
        self._latest = time.monotonic()
        if self._since == math.inf:
            self._since = self._latest
        self._owes_calls = self._on_episode is not None

    def _current_rules(self) -> CutRules:
        tracks = self.tracks
        of_action = [track.name for track in (*tracks.action, tracks.reward)]
        of_action += [name for name, belongs in tracks.of_action.items() if belongs]
        columns = [track.column for track in tracks.all if track.column]
        return self._rules._replace(columns=columns, of_action=frozenset(of_action))

    def _sorted(self, more: Sequence[LogRows] = ()) -> Cut:
        rules = self._rules if self.tracks.columns is self._rules.stored else self._current_rules()
        self._told = None
        return Cut(self._log, self._store, rules, self.running, more)

    def _cut(self, *, newest: bool, call_newest: bool = False, partial: bool = False) -> None:
        while self._cut_some(newest, call_newest, partial):
            self._wait_quietly()

    def _cut_some(self, newest: bool, call_newest: bool = False, partial: bool = False) -> bool:
        """Returns whether more is due."""
        with self.lock:
            cut, self._unsettled = self._sorted(), True
            if self._live is not None:
                cut.show()
            log = self._log = cut.take(newest=newest, call_newest=call_newest, partial=partial)
            self._enqueue()
            if not cut.unfinished:
                # A cut looks at every address, so its rows must be a share of those.
                self._limit = log.earlier + max(1, self._growth, len(log.owner) // 8)
                self._since = self._latest if cut.waiting and not newest else math.inf
                self._owes_calls &= cut.waiting and not call_newest
            return cut.unfinished

    def _enqueue(self) -> None:
        self._tell()
        outbox = self._log.outbox
        while outbox:
            if self._publisher:
                self._publisher.enqueue(outbox[0], since=min(self._since, time.monotonic()))
            del outbox[0]

    def _wait_quietly(self) -> None:
        if self._publisher:
            with contextlib.suppress(Exception):
                self._publisher.wait_for_room()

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
            if self._since != math.inf:
                self._publisher.call_at(self._since + delay / 2, lambda: self._when_due(delay))
                self._scheduled = True

    def _when_due(self, delay: float) -> None:
        with self.lock:
            self._scheduled = False
            if time.monotonic() - self._since >= delay / 4:
                # An episode that has only just ended is about to be annotated, and can wait.
                self._cut_some(newest=time.monotonic() - self._latest >= delay / 4)
            self._schedule()


def _hand_over(reference: "weakref.ref[VectorLog]") -> None:
    if (log := reference()) is not None:
        log.flush()
