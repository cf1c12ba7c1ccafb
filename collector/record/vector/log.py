"""The running episodes of many environments, logged a batch at a time."""

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from collector import _args
from collector._types import Array, Arrays
from collector.errors import SchemaError, UsageError
from collector.record.tracks import BatchTrack, as_batch
from collector.record.trackset import TrackPlan, TrackSet
from collector.record.vector.cut import Cut, CutRules
from collector.record.vector.rows import Log, LogRows, Note, RowStore
from collector.record.vector.showing import show_directly
from collector.schema.environment import Environment
from collector.schema.values import as_metadata, flatten
from collector.write.callbacks import OnEpisode
from collector.write.lifecycle import EpisodeLifecycle, Keep
from collector.write.publisher import Publisher

#: The log is cut when it has grown by this much.
_LOG_BYTES = 2**22
_LOG_ROWS = 2**15
_LOG_BATCHES = 2**10
#: So many pieces reach a loader more quickly one by one than by a cut.
_FEW_PIECES = 32
#: `LogRows._make`, without a Python call on every step.
_as_rows: Any = functools.partial(tuple.__new__, LogRows)


class VectorLog(EpisodeLifecycle):
    """The buffer of many streams. A step only appends its batch to a log.

    A `Cut` sorts the log into episodes, when it has grown large or when the lifecycle asks.

    Each environment is running, `starting` (its next row begins an episode) or `idle` (its rows
    are not recorded). Those two masks are replaced, never changed; `idle` is None if none is.
    """

    #: Whether it is an error to tag a stream that has no row. Otherwise that stream is skipped.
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
        self._part_bytes = _args.whole_number("part_bytes", part_bytes)
        self._buffer_bytes = _args.whole_number("buffer_bytes", buffer_bytes)
        self.tracks = TrackSet(plan, publisher, BatchTrack)
        #: The numbers of all environments, and a mask that has none.
        self.everyone = np.arange(count, dtype=np.min_scalar_type(count))
        self.nobody = np.zeros(count, bool)
        self.starting = self.nobody
        self.idle: Array | None = ~self.nobody
        #: The environments whose latest observation was not recorded, and so cannot be annotated.
        self._stale = ~self.nobody
        self._rules = CutRules(environment, keep_partial)
        self._log, self._store = Log.empty(count), RowStore()
        #: The log is next cut when so many rows have been logged in all.
        self._next_cut_at = self._rows_per_cut = _LOG_ROWS
        #: How many rows had been logged before the latest call that ended an episode.
        self._just_ended_from = 0
        #: Whether anything has changed that a loader has not seen.
        self._unshown = False
        #: How many pieces of the log a loader has seen, if later pieces are all that it lacks.
        #: None if other things may have changed too, which only a cut can show.
        self._pieces_shown: int | None = None
        #: Whether the loader's store knows which of its episodes is the newest of each stream.
        self._is_bound = False
        super().__init__(publisher, on_episode, late_annotations=True)

    def _inherit(self) -> None:
        self._rules, self._unshown = self._rules._replace(watched=False), False
        if self._missed_calls:
            self.abandon(~self.nobody)
        if self._log.rows or len(self._log.episodes):
            self._log = self._begin_cut().inherit()
            self._stale = self._log.newest < 0
            self.set_state(self.starting, self._stale & ~self.starting)

    @property
    def running(self) -> Array:
        return ~self.starting if self.idle is None else ~(self.starting | self.idle)

    def set_state(self, starting: Array, idle: Array | None) -> None:
        self.starting, self.idle = starting, idle if idle is not None and idle.any() else None

    def abandon(self, envs: Array) -> None:
        """Cut short the episodes of the environments in the mask, and record them no further."""
        with self.lock:
            if (self.running & envs).any():
                self._note_ending()
            self._stale, self._unshown, self._pieces_shown = self._stale | envs, True, None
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
        if 1 in terminated.tobytes() or 1 in truncated.tobytes():  # Much quicker than `any`.
            self._note_ending()
        rows, self._unshown = self._log.rows, True
        stop = len(envs) + (rows[-1][0] if rows else 0)
        rows.append(
            _as_rows((stop, envs, first, terminated, truncated, values, seeds, repeat, None))
        )
        if self._stale is not self.nobody:
            self._note_recorded(envs)

    def extend(
        self, pieces: Sequence[LogRows], envs: Array, last: Array, *, ended: bool, borrowed: bool
    ) -> None:
        """Add any number of rows for each of `envs`. The caller holds `lock`.

        `last` marks the environments whose episode has then ended, and `ended` says whether any
        episode ends in these rows. `borrowed` values are the user's arrays, and are copied at once.
        """
        if ended:
            self._note_ending()
        self._unshown = True
        if borrowed:
            self._log = self._begin_cut(pieces).new_log()
        else:
            self._log.rows.extend(pieces)
        if ended or self.idle is not None:
            starting, idle = self.starting.copy(), None if self.idle is None else self.idle.copy()
            starting[envs] = last
            if idle is not None:
                idle[envs] = False
            self.set_state(starting, idle)
        if self._stale is not self.nobody:
            self._note_recorded(envs)

    def _note_recorded(self, envs: Array) -> None:
        stale = self._stale.copy()
        stale[envs] = False
        self._stale = stale if stale.any() else self.nobody

    def set_tracks(self, tracks: TrackSet, endings_known: bool) -> None:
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
        rows = min(_LOG_ROWS, _LOG_BYTES // size, _LOG_BATCHES * len(self.everyone))
        if self._publisher:
            part_rows, buffer_rows = self._part_bytes // size, self._buffer_bytes // size
            rules = rules._replace(part_rows=part_rows, buffer_rows=buffer_rows)
            rows = min(rows, part_rows * len(self.everyone) // 2, buffer_rows // 4)
        self._rules, self._rows_per_cut = rules, rows
        self._next_cut_at = min(self._next_cut_at, self._log.earlier_rows + rows)

    def after_change(self) -> None:
        log = self._log
        if log.earlier_rows + log.size >= self._next_cut_at:
            self._hand_over(Keep.NEWEST)
        super().after_change()

    def make_room(self) -> None:
        """Cut, and wait for the publisher. Its failures are left for the next `after_change`."""
        self._hand_over(Keep.NOTHING)
        self._wait_for_room_quietly()

    def take_later(self, call: Callable[[], object], nbytes: int) -> None:
        """Have `intake` make a call that adds rows. If it refuses them, no row follows the gap."""

        def take() -> None:
            try:
                call()
            except (SchemaError, UsageError):
                self.abandon(~self.nobody)
                raise

        self.intake.submit(take, nbytes)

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

    def _newest_rows(self, method: str) -> Array:
        """For each environment that is not stale, its newest row as a `Note` names it."""
        if self._stale.all():
            raise self._no_episode(method)
        newest = ~np.arange(len(self.everyone))
        for rows in reversed(self._log.rows):
            if rows.time_keys is not None:  # An inserted row's neighbour is of the same episode.
                continue
            np.maximum.at(newest, rows.envs, np.arange(rows.stop - len(rows.envs), rows.stop))
            if rows.envs is self.everyone or (self._stale | (newest >= 0)).all():
                break
        return newest

    def _no_episode(self, method: str) -> UsageError:
        return UsageError(f"{method}() needs an episode. Call it after reset().")

    def _amend(self, note: Note) -> None:
        if self._log.episodes.end_sent.any():
            self._note_revision()
        self._unshown, self._pieces_shown = True, None
        self._log.notes.append(note)

    def _amendable_ids(self) -> Container[str]:
        newest = self._log.newest
        return set(self._log.episodes.id[newest[newest >= 0]].tolist())

    def _note_ending(self) -> None:
        super()._note_ending()
        self._just_ended_from = self._log.earlier_rows + self._log.size

    def _cut_short(self) -> None:
        self.abandon(~self.nobody)

    def _current_rules(self) -> CutRules:
        """The rules with the columns that the tracks have now, admitted or not."""
        tracks = self.tracks
        of_action = [track.name for track in (*tracks.action, tracks.reward)]
        of_action += [name for name, belongs in tracks.of_action.items() if belongs]
        columns = [track.column for track in tracks.all if track.column]
        return self._rules._replace(columns=columns, of_action=frozenset(of_action))

    def _begin_cut(self, more: Sequence[LogRows] = ()) -> Cut:
        rules = self._rules if self.tracks.columns is self._rules.stored else self._current_rules()
        self._pieces_shown = None
        return Cut(self._log, self._store, rules, self.running, more)

    def _cut(self, keep: Keep, partial: bool) -> tuple[Keep, bool]:
        is_shown = self._show_without_cut()
        cut = self._begin_cut()
        if self._live is not None:
            cut.show(is_shown)
            self._is_bound &= is_shown and not cut.deliveries
        log, kept, more_is_due = cut.send(keep, partial, self._just_ended_from)
        self._log, self._outbox = log, self._outbox + cut.deliveries
        self._pieces_shown = 0 if self._live is not None else None
        if not more_is_due:
            # A cut looks at every address, so the next waits for rows in proportion to those.
            rows = max(1, self._rows_per_cut, len(log.episode_at) // 8)
            self._next_cut_at = log.earlier_rows + rows
        return kept, more_is_due

    def _start_showing(self) -> None:
        self._rules = self._rules._replace(watched=True)
        self._unshown, self._pieces_shown = True, None
        self._log.episodes.rows_shown[:] = 0

    def _has_new_rows(self) -> bool:
        return self._unshown

    def _show_new_rows(self) -> None:
        if not self._show_without_cut():
            cut, self._is_bound = self._begin_cut(), False
            cut.show()
            self._log, self._outbox = cut.new_log(), self._outbox + cut.deliveries
        self._unshown, self._pieces_shown = False, len(self._log.rows)

    def _show_without_cut(self) -> bool:
        """Give the loader a few new pieces of the log. False if a cut must show them, or more."""
        log, live, shown, self._pieces_shown = self._log, self._live, self._pieces_shown, None
        if shown is None or live is None or self._publisher is None or self._outbox:
            return False
        if len(log.rows) > shown + _FEW_PIECES or self.tracks.columns is not self._rules.stored:
            return False
        with live.lock:
            store = live.store_of(self._publisher)
            if not self._is_bound:
                store.bind(np.append(log.episodes.id, np.array(None))[log.newest].tolist())
                self._is_bound = True
            return all(show_directly(log, piece, self._rules, store) for piece in log.rows[shown:])
