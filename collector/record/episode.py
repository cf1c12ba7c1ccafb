"""One episode on its way to the publisher, to `on_episode` and to a loader that watches."""

import threading
from collections.abc import Callable
from typing import Any

from collector import _fork, _sigterm
from collector._threads import uninterrupted
from collector.record.backlog import Backlog
from collector.record.episode_end import OnEpisode, call_back, finish_at_exit, wants_record
from collector.record.tracks import Track
from collector.record.trackset import TrackSet
from collector.schema import records
from collector.schema.columns import Column
from collector.schema.environment import Environment
from collector.schema.records import CUT_SHORT, Ending
from collector.write.draft import Chunk
from collector.write.live import Live
from collector.write.parts import Stored
from collector.write.publisher import Publisher


class CurrentEpisode:
    """Hands the rows in its tracks to a publisher. `EpisodeBuffer` puts them there.

    An episode is current from `begin` to the next `begin`, so its last row can still be annotated
    after it was handed over. It is then taken back, or else a revision of that row is stored.
    """

    def __init__(
        self,
        tracks: TrackSet,
        publisher: Publisher | None,
        environment: Environment | None,
        on_episode: OnEpisode | None,
        keep_partial: bool,
    ) -> None:
        self.tracks, self._tracks = tracks, tracks.all
        self._publisher, self._environment = publisher, environment
        self._on_episode, self._keep_partial = on_episode, keep_partial
        self._wants_record = wants_record(on_episode)
        #: The columns as they were last admitted.
        self._sized: object = False
        self._spare_ids: list[str] = []
        self._seed: int | None = None
        self._group: str | None = None
        self._metadata: dict[str, Any] = {}
        #: Whether `step` may be called, and whether the episode may be annotated and tagged.
        self.running = self.current = False
        self._register()
        self._forget()

    def _admit(self) -> tuple[Column, ...]:
        raise NotImplementedError

    def _register(self) -> None:
        #: Keeps other threads out while rows move. Adding a row needs no lock.
        self._lock = threading.RLock()
        self._live: Live | None = None
        self._backlog: Backlog | None = None
        #: An episode of fewer rows may wait for others.
        self._short_rows = 0
        _fork.watch(self)
        finish_at_exit(self, self._publisher)

    def _forget(self) -> None:
        # The tracks hold the `_rows` rows after those of `_stored`, which is None before any part.
        # These go before the ending, or Ctrl-C could leave a finished episode looking cut short.
        self._rows = self._shown = 0
        self._stored: Stored | None = None
        #: The id and the time of an episode that a loader saw before any part was stored.
        self._origin: Stored | None = None
        self._ended_at = 0
        self.running = self._annotated = self._called_back = False
        self._ending: Ending | None = None
        self._sent: Chunk | None = None
        self._before_sent: Stored | None = None
        self._for_callback: list[Chunk] = []
        self._next_row: dict[Track, Any] = {}
        self._inherited_rows = -1
        for track in self._tracks:
            if track.data:
                track.clear()
        self.current = False

    def _after_fork(self) -> None:
        """The original stores what it has. A copy stores the episode only if it goes on with it."""
        self._lock, self._live, self._origin = threading.RLock(), None, None
        self._backlog, self._short_rows = None, 0
        if self._stored or not self.running:
            self._forget()
        self._inherited_rows, self._spare_ids = self._rows, []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sent": None, "_lock": None, "_backlog": None, "_for_callback": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._after_fork()
        self._register()

    def describe(self, environment: Environment | None) -> None:
        """Change what the running episode and later ones say of their environment."""
        if environment is self._environment:
            return
        with self._lock:
            if self._backlog is not None:
                self._backlog.hand_over()
                self._backlog.environment = environment
            self._environment = environment
            self._origin = self._origin and self._origin._replace(environment=environment)
            self._stored = self._stored and self._stored._replace(environment=environment)

    def _end(self, terminated: bool, truncated: bool) -> None:
        backlog = self._backlog
        if self._rows < self._short_rows and backlog is not None and self._stored is None:
            with self._lock:
                if backlog.since is None:
                    backlog.schedule()
                self._ended_at, ending = records.now(), (terminated, truncated)
                self._rows, self._ending, self.running = self._rows + 1, ending, False
            return
        self._rows, self._ending, self.running = self._rows + 1, (terminated, truncated), False
        self._send(True)
        if self._publisher is not None:
            self._publisher.wait_for_room()
        if self._for_callback and not self._annotated:
            self._call_back()

    def flush(self, partial: bool) -> None:
        """Queue what there is: with `partial`, the rows of the running episode too."""
        self._send_ended()
        if self.running and partial and self._publisher and self._has_own_step():
            uninterrupted(self._send)
        if self._for_callback and not self.running:
            self._call_back()

    def make_way(self) -> None:
        """As `finish`, before a reset. A short episode may go on waiting for others."""
        with self._lock:
            backlog, rows = self._backlog, self._rows
            short = self._short_rows and type(self._tracks[0].data) is bytearray
            if backlog is not None and self._ending and self._ended_at and short:
                frames, actions, rewards = self._tracks
                ending = self._ended_at, self._ending, self._seed, self._metadata
                episode = frames.data, actions.data, rewards.data, rows, *ending
                empty = bytearray(), bytearray(), bytearray()
                # Python handles a signal only at a call or a jump, so these lines are one step.
                backlog.episodes += (episode,)
                self._rows, self._ended_at, self._ending, self.current = 0, 0, None, False
                frames.data, actions.data, rewards.data = empty
                if not backlog.full:
                    return
                backlog.hand_over()
        waits = self.running or not self.current
        self._finish()
        if waits:
            self._wait_for_room()

    def _send_ended(self) -> None:
        """Queue every episode that has ended. The publisher's thread calls this too."""
        with self._lock:
            if self._ending is not None:
                uninterrupted(self._send, True)
            if self._backlog is not None:
                self._backlog.hand_over()
                self._backlog.since = None

    def finish(self) -> None:
        """End the current episode: one that is still running is cut short."""
        _sigterm.hold()
        if self._backlog is not None and self._publisher is not None:
            with self._lock:
                uninterrupted(self._send_ended)
                self._publisher.cancel_call()
        self._finish()

    def _finish(self) -> None:
        try:
            uninterrupted(self._hand_over)
            if self._for_callback and self._ending is not None:
                self._call_back()
        finally:
            with self._lock:
                uninterrupted(self._forget)

    def _hand_over(self) -> None:
        # Parts that are already stored cannot be dropped, so their episode is closed.
        keep = self._keep_partial or (self._stored and self._publisher)
        if self._ending is None and keep and self._has_own_step():
            with self._lock:
                self._reopen()
                self._ending, self.running = CUT_SHORT, False
        if self._ending is not None and self._rows:
            self._send()
        elif self._sent is not None and self._publisher:
            self._publisher.release(self._sent)
        elif self._live is not None and self._origin is not None:
            with self._lock:
                self._rows = 0
                self._live.drop(self._origin.id)

    def show_to(self, live: Live, publisher: Publisher) -> None:
        """Let a loader see the publisher's episodes and the running one."""
        with self._lock:
            self._send_ended()
            encoded = live.add(publisher)
            self._live, self._shown, self._short_rows = live, 0, 0
        if encoded:  # Without the lock, which the publisher's thread may want.
            publisher.flush()
        live.pulls.append(self._show)

    def _show(self) -> None:
        if self._shown >= self._rows:
            return
        with self._lock:
            rows, ending, low = self._rows, self._ending, self._shown
            columns, live, publisher = self._sized, self._live, self._publisher
            before = self._stored or self._origin
            if low >= rows or (rows < 2 and not self._stored) or not (live and publisher):
                return
            if before is None:
                before = self._origin = self._new_origin()
            columns = columns if isinstance(columns, tuple) else self._admit()
            pairs = zip(self._tracks, columns, strict=False)
            arrays = {track.name: track.copy_rows(column, low, rows) for track, column in pairs}
            part, _ = before.add(arrays["reward"], self._metadata, ending)
            live.put(publisher, Chunk(columns, arrays, [part._replace(start=part.start + low)]))
            self._shown = rows

    def _has_own_step(self) -> bool:
        rows = self._rows + (self._stored.rows if self._stored else 0)
        return rows > 1 and rows != self._inherited_rows

    def _wait_for_room(self) -> None:
        if self._publisher:
            self._publisher.wait_for_room()

    def _new_origin(self) -> Stored:
        self._spare_ids = self._spare_ids or records.new_ids(64)
        created = self._ended_at or records.now()
        origin = self._spare_ids.pop(), created, self._seed, self._group, self._environment
        return tuple.__new__(Stored, (*origin, 0, 0, 0.0, 0))

    def _send(self, hold: bool = False) -> None:
        """Hand over the buffered rows. Until they are queued, nothing is changed or lost."""
        with self._lock:
            if not self._rows:
                return
            if self._backlog is not None:
                self._backlog.hand_over()
            columns, rows = self.tracks.columns or self._admit(), self._rows
            if self._live is not None:
                self._sized, self._shown = columns, min(self._shown, rows - 1)
                self._show()
            arrays = {}
            for track in self._tracks:
                arrays[track.name] = track.rows(rows)
            before = self._stored or self._origin or self._new_origin()
            part, after = before.add(arrays["reward"], self._metadata, self._ending)
            uninterrupted(self._commit, Chunk(columns, arrays, [part]), before, after, hold)

    def _commit(self, chunk: Chunk, before: Stored, after: Stored, hold: bool) -> None:
        if self._publisher is not None:
            since = self._backlog.since if self._backlog else None
            self._publisher.enqueue(chunk, hold=hold, since=since)
        self._sent, self._before_sent, self._stored = chunk, before, after
        self._rows = self._shown = self._ended_at = 0
        for track in self._tracks:
            track.clear()
        if self._on_episode and not self._called_back and chunk not in self._for_callback[-1:]:
            self._for_callback.append(chunk)

    def _amend(self, change: Callable[[], None]) -> None:
        """Change the newest row or the record; send the row again if its episode has ended."""

        def amend() -> None:
            with self._lock:
                self._reopen()
                change()
                if self._live is not None and (self._stored or self._rows > 1):
                    self._admit()
                self._shown = min(self._shown, self._rows - 1)
                if self._ending is not None:
                    self._send(hold=True)

        uninterrupted(amend)
        if self._ending is not None:
            self._wait_for_room()

    def _reopen(self) -> None:
        """Put the newest row back into the tracks, if it was handed over."""
        chunk, publisher = self._sent, self._publisher
        if self._rows or chunk is None or self._stored is None:
            return
        if publisher is None or not chunk.number or publisher.retract(chunk):
            rows, before = chunk.parts[0].rows, self._before_sent
        else:
            rows, before = 1, self._stored.without_last_row()
        for track in self._tracks:
            stored = chunk.arrays.get(track.name)
            track.restore(None if stored is None else stored[-rows:])
        self._sent, self._stored, self._rows, self._shown = None, before, rows, rows - 1

    def _call_back(self) -> None:
        chunks, self._for_callback, self._called_back = self._for_callback, [], True
        if self._on_episode is not None:
            call_back(self._on_episode, self._wants_record, chunks)
