"""How the rows of one environment leave its tracks: the buffer's side of `EpisodeLifecycle`."""

import abc
import contextlib
from collections.abc import Callable, Container
from typing import Any

from collector._threads import uninterrupted
from collector.errors import SchemaError
from collector.record.short_episodes import MOST_SHORT_EPISODES, ShortEpisode, join_short_episodes
from collector.record.tracks import Track
from collector.record.trackset import TrackSet
from collector.schema import records
from collector.schema.columns import Column
from collector.schema.environment import Environment
from collector.schema.records import CUT_SHORT, Ending
from collector.write.callbacks import OnEpisode
from collector.write.chunk import Chunk
from collector.write.lifecycle import Drop, EpisodeLifecycle, Keep, Publish, Show
from collector.write.parts import Stored
from collector.write.publisher import Publisher


class CurrentEpisode(EpisodeLifecycle):
    """Makes chunks of the rows in its tracks. `EpisodeBuffer` puts them there.

    An episode is current from `begin` until the next `begin` or `finish`, so also after it has
    ended. Adding a row takes no lock, since other threads only copy the rows of a running episode.
    """

    def __init__(
        self,
        tracks: TrackSet,
        publisher: Publisher | None,
        environment: Environment | None,
        on_episode: OnEpisode | None,
        keep_partial: bool,
        late_annotations: bool,
    ) -> None:
        self.tracks, self._tracks = tracks, tracks.all
        self._environment, self._keep_partial = environment, keep_partial
        #: The columns as they were last admitted. It is False where they must be admitted again.
        self._admitted: object = False
        self._spare_ids: list[str] = []
        self._seed: int | None = None
        self._group: str | None = None
        self._metadata: dict[str, Any] = {}
        #: Earlier episodes that will leave in one chunk, and their columns.
        self._short_episodes: list[ShortEpisode] = []
        self._short_columns: tuple[Column, ...] = ()
        #: An episode of fewer rows may join them.
        self._short_rows = 0
        #: Whether `step` may be called, and whether the episode may be annotated and tagged.
        self.running = self.current = False
        self._forget()
        super().__init__(publisher, on_episode, late_annotations)

    @abc.abstractmethod
    def _admit(self) -> tuple[Column, ...]:
        """Fix the columns, or raise if the folder holds others."""

    def _forget(self) -> None:
        """Clear the current episode."""
        # The rows go before the ending, or Ctrl-C could leave a finished episode looking cut short.
        #: How many rows the tracks hold, and how many of those a loader has seen.
        self._rows = self._rows_shown = 0
        #: What was handed over before the rows in the tracks. None before the first part.
        self._stored: Stored | None = None
        #: The id and the time, if a loader or `on_episode` needed them before the first part.
        self._origin: Stored | None = None
        #: When it ended, which is its `created` unless it has an origin by then.
        self._ended_at = 0
        self.running = self._annotated = False
        self._ending: Ending | None = None
        #: The latest part, kept for its last row until another row follows.
        self._last_chunk: Chunk | None = None
        #: The annotations of the action that the next step takes.
        self._next_row: dict[Track, Any] = {}
        #: In a forked or pickled copy, the rows that the episode had then.
        self._inherited_rows = -1
        for track in self._tracks:
            if track.data:
                track.clear()
        self.current = False

    def _inherit(self) -> None:
        self._origin, self._short_episodes, self._short_rows = None, [], 0
        if self._stored or not self.running:
            self._forget()
        self._inherited_rows, self._spare_ids = self._rows, []

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_last_chunk": None, "_short_episodes": []}

    def describe(self, environment: Environment | None) -> None:
        """Change what the running episode and later ones say of their environment."""
        if environment is self._environment:
            return
        with self.lock:
            self._join_short_episodes()
            self._environment = environment
            self._origin = self._origin and self._origin._replace(environment=environment)
            self._stored = self._stored and self._stored._replace(environment=environment)

    # The end of an episode.

    def _end(self, terminated: bool, truncated: bool) -> None:
        """Count the row that was just added, as the episode's last."""
        with self.lock:
            self._note_ending()
            self._ended_at, ending = records.now(), (terminated, truncated)
            self._rows, self._ending, self.running = self._rows + 1, ending, False
        self.after_change()

    def before_reset(self) -> None:
        """As `finish`, but a short episode only joins `_short_episodes`, until there are enough."""
        with self.lock:
            rows, ending = self._rows, self._ending
            if ending and 0 < rows < self._short_rows and self._stored is None:
                observations, actions, rewards = self._tracks
                record = self._ended_at, ending, self._seed, self._metadata
                episode = observations.data, actions.data, rewards.data, rows, *record
                empty = bytearray(), bytearray(), bytearray()
                # Python handles a signal only at a call or a jump, so these lines are one step.
                self._short_episodes += (episode,)
                self._rows, self._ended_at, self._ending, self.current = 0, 0, None, False
                observations.data, actions.data, rewards.data = empty
                self._inherited_rows = -1
                if len(self._short_episodes) < MOST_SHORT_EPISODES:
                    return
        self.finish()
        self.after_change()

    def finish(self) -> None:
        """Queue everything, and leave the current episode. One that is running is cut short."""
        try:
            super().finish()
        finally:
            uninterrupted(self._leave_episode)

    def _leave_episode(self) -> None:
        with self.lock:
            # Anything is left only if Ctrl-C or a refused column has stopped `finish`.
            if self._rows or self.running or self._outbox:
                with contextlib.suppress(SchemaError):
                    self._cut_short()
                    self._hand_over_some(Keep.NOTHING)
            self._forget()

    def _cut_short(self) -> None:
        with self.lock:
            if self._ending is not None:
                return
            # Parts that are already stored cannot be dropped, so their episode is closed.
            is_wanted = self._keep_partial or (self._stored and self._publisher)
            if is_wanted and self._has_new_step():
                self._restore_last_row()
                self._ending, self.running = CUT_SHORT, False
                return
            if known := self._stored or self._origin:
                self._outbox.append(Drop(known.id))
            self._rows, self._stored, self.running = 0, None, False

    def _has_new_step(self) -> bool:
        """Whether the episode has a step, and in a copy, one that the original lacks."""
        rows = self._rows + (self._stored.rows if self._stored else 0)
        return rows > 1 and rows != self._inherited_rows

    # Making chunks.

    def _cut(self, keep: Keep, partial: bool) -> tuple[Keep, bool]:
        self._join_short_episodes()
        if self._rows and self._ending is not None:
            if keep is not Keep.NOTHING:
                return Keep.JUST_ENDED, False
            uninterrupted(self._cut_part)
        elif partial and self.running and self._has_new_step():
            uninterrupted(self._cut_part)
        return Keep.NOTHING, False

    def _join_short_episodes(self) -> None:
        if episodes := self._short_episodes:
            chunk = join_short_episodes(episodes, self._short_columns, self._environment)
            self._outbox, self._short_episodes = [*self._outbox, Publish(chunk)], []

    def _cut_part(self) -> None:
        """Move the rows of the tracks to the outbox, as the next part."""
        if not self._rows:
            return
        columns = self.tracks.columns or self._admit()
        if self._live is not None:  # The last row is shown again, with the record as it is now.
            self._admitted, self._rows_shown = columns, min(self._rows_shown, self._rows - 1)
            self._show_new_rows()
        uninterrupted(self._move_to_outbox, *self._next_part(columns))

    def _next_part(self, columns: tuple[Column, ...]) -> tuple[Chunk, Stored]:
        """The rows of the tracks as a chunk that shares their memory, and the state after it."""
        arrays = {track.name: track.rows(self._rows) for track in self._tracks}
        part, after = self._before().add(arrays["reward"], self._metadata, self._ending)
        return Chunk(columns, arrays, [part]), after

    def _move_to_outbox(self, chunk: Chunk, after: Stored) -> None:
        self._outbox.append(Publish(chunk))
        self._last_chunk, self._stored, self._rows, self._rows_shown = chunk, after, 0, 0
        for track in self._tracks:
            track.clear()

    def _before(self) -> Stored:
        """What comes before the rows in the tracks. The first call gives the episode its id."""
        if (before := self._stored or self._origin) is None:
            self._spare_ids = self._spare_ids or records.new_ids(64)
            created = self._ended_at or records.now()
            origin = self._spare_ids.pop(), created, self._seed, self._group, self._environment
            before = self._origin = tuple.__new__(Stored, (*origin, 0, 0, 0.0, False))
        return before

    # Late annotations and tags.

    def _amend(self, change: Callable[[], None]) -> None:
        """Make a change to the newest row or to the record, also after they were handed over."""

        def amend() -> None:
            with self.lock:
                if self._ending is not None:
                    self._note_revision()
                self._restore_last_row()
                change()
                if self._live is not None and (self._stored or self._rows > 1):
                    self._admit()
                self._rows_shown = min(self._rows_shown, self._rows - 1)

        uninterrupted(amend)
        if self._ending is not None:
            self.after_change()

    def _restore_last_row(self) -> None:
        """If every row was handed over, put the last one back, for a newer revision."""
        chunk = self._last_chunk
        if self._rows or chunk is None or self._stored is None:
            return
        for track in self._tracks:
            rows = chunk.arrays.get(track.name)
            track.restore(None if rows is None else rows[-1:])
        before = self._stored.without_last_row()
        self._last_chunk, self._stored, self._rows, self._rows_shown = None, before, 1, 0

    def _amendable_ids(self) -> Container[str]:
        known = self._stored or self._origin
        return [known.id] if known else []

    def _prepare_callbacks(self) -> None:
        """The episode also stays in the tracks, so that a tag after its end needs no revision."""
        with self.lock:
            if self._callbacks and self._rows and self._ending and not self._annotated:
                self._deliver()
                self._callbacks.keep(self._next_part(self.tracks.columns or self._admit())[0])

    # A loader that watches.

    def _start_showing(self) -> None:
        self._join_short_episodes()
        self._rows_shown = self._short_rows = 0

    def _has_new_rows(self) -> bool:
        return self._rows_shown < self._rows

    def _show_new_rows(self) -> None:
        start, stop, ending = self._rows_shown, self._rows, self._ending
        if start >= stop or (stop < 2 and not self._stored):
            return
        before = self._before()
        columns = self._admitted if isinstance(self._admitted, tuple) else self._admit()
        pairs = zip(self._tracks, columns, strict=False)  # A step may be adding a track.
        arrays = {track.name: track.copy_rows(column, start, stop) for track, column in pairs}
        part, _ = before.add(arrays["reward"], self._metadata, ending)
        self._outbox.append(Show(Chunk(columns, arrays, [part._replace(start=part.start + start)])))
        self._rows_shown = stop
