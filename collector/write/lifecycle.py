"""What happens to a recorded episode, and when, whichever buffer holds its rows.

1. It runs. Its rows are in the buffer. If they grow large, a part is handed over early.
2. It has ended, and is still in the buffer. While it is the newest of its stream, a late
   annotation or tag changes it there.
3. It is handed over to the publisher: when the buffer has enough, when `flush_seconds` are over,
   or at `flush`. After that, an annotation or tag stores its last row again, as a newer revision.

A loader that watches is shown its rows from stage 1 on. `on_episode` gets it once, when it has
ended and no annotation is expected any more.
"""

import abc
import contextlib
import copy
import enum
import math
import multiprocessing.util
import sys
import threading
import time
import weakref
from collections.abc import Container
from typing import Any, NamedTuple

from collector import _exit, _fork, _sigterm
from collector.errors import StorageError
from collector.write.callbacks import Callbacks, OnEpisode
from collector.write.chunk import Chunk
from collector.write.intake import Intake
from collector.write.live import Live
from collector.write.publisher import Publisher


class Keep(enum.Enum):
    """Which of the episodes that have ended stay in the buffer, to be annotated there."""

    NOTHING = enum.auto()
    #: Those that the latest call to end any has ended.
    JUST_ENDED = enum.auto()
    #: The newest of each stream.
    NEWEST = enum.auto()


class Publish(NamedTuple):
    """Parts for the publisher and for `on_episode`."""

    chunk: Chunk


class Show(NamedTuple):
    """Rows for a loader that watches. They stay in the buffer too."""

    chunk: Chunk


class Drop(NamedTuple):
    """An episode that will not be stored, so that a loader and `on_episode` must forget it."""

    id: str


Delivery = Publish | Show | Drop


class EpisodeLifecycle(abc.ABC):
    """The base of both buffers. A buffer holds rows and makes chunks; this class does the rest.

    A buffer calls `_note_ending` or `_note_revision` as these happen, and `after_change` at the end
    of such a call. It never passes rows on itself: it puts them into `_outbox`, in the same step
    in which it marks them as gone. An entry leaves the outbox only after it has been delivered, and
    delivering it twice does no harm. So Ctrl-C at any moment neither loses nor doubles a row.

    With `late_annotations` false, an episode is handed over as soon as it ends.
    """

    def __init__(
        self, publisher: Publisher | None, on_episode: OnEpisode | None, late_annotations: bool
    ) -> None:
        self._publisher, self._late_annotations = publisher, late_annotations
        self._callbacks = None if on_episode is None else Callbacks(on_episode)
        #: Whether `annotate` is in use, so that `on_episode` must wait for the last annotation.
        self._annotated = False
        self.intake = Intake()
        self._start_empty()
        self._register()

    # What a buffer provides. All but the last two are called under the lock.

    @abc.abstractmethod
    def _cut(self, keep: Keep, partial: bool) -> tuple[Keep, bool]:
        """Put ended episodes into the outbox, and with `partial` the rows of running ones too.

        Returns the least `Keep` that covers the ended episodes which stay, and whether more is due
        than one cut takes.
        """

    @abc.abstractmethod
    def _amendable_ids(self) -> Container[str]:
        """The episodes that an annotation can still reach."""

    @abc.abstractmethod
    def _start_showing(self) -> None:
        """Count every row in the buffer as new to a loader."""

    @abc.abstractmethod
    def _show_new_rows(self) -> None:
        """Put the rows that a loader lacks into the outbox."""

    @abc.abstractmethod
    def _inherit(self) -> None:
        """In a forked or pickled copy, drop the episodes that only the original may store.

        Those are all that have ended, and all of which a part was handed over. The copy stores one
        of the others only if it adds a step to it, and under a new id.
        """

    @abc.abstractmethod
    def _has_new_rows(self) -> bool:
        """Whether `_show_new_rows` has anything to do."""

    @abc.abstractmethod
    def _cut_short(self) -> None:
        """End the running episodes where they are."""

    # Copies.

    def _start_empty(self) -> None:
        #: Keeps other threads out while rows move: a loader's, the publisher's and SIGTERM's.
        self.lock = threading.RLock()
        #: Whether this is a forked copy that lacks rows which the original had yet to take.
        self._missed_calls, self.intake = bool(self.intake.pending), Intake()
        self._outbox: list[Delivery] = []
        self._live: Live | None = None
        #: Since when the oldest episode in the buffer has been waiting, and when the latest ended.
        self._waiting_since = self._latest_ending = math.inf
        self._timer_is_set = self._flushes_at_worker_exit = False
        #: What `after_change` still has to do.
        self._callback_is_due = self._must_wait_for_room = False

    def _register(self) -> None:
        """Have `finish` called when the interpreter exits, and after SIGTERM."""
        _fork.watch(self)
        _buffers.add(self)
        if self._publisher is None:
            _sigterm.guard(self, type(self).finish)
        else:
            self._publisher.buffers.add(self)

    def _after_fork(self) -> None:
        self._start_empty()
        self._callbacks = copy.copy(self._callbacks)  # A copy is empty.
        self._inherit()

    def __getstate__(self) -> dict[str, Any]:
        self.intake.wait()
        return vars(self) | {"lock": None, "_outbox": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._after_fork()
        self._register()

    # From the buffer to the publisher.

    def _note_ending(self) -> None:
        """Called under the lock, just before an episode is marked as ended."""
        self._latest_ending = now = time.monotonic()
        if self._waiting_since == math.inf:
            self._waiting_since = now
        self._callback_is_due = self._callbacks is not None

    def _note_revision(self) -> None:
        """Called under the lock, when an ended episode may change after it was handed over."""
        self._waiting_since = min(self._waiting_since, time.monotonic())

    def after_change(self) -> None:
        """Do what a step, a reset or an annotation has made due. The caller holds no lock."""
        if self._callback_is_due:
            self._prepare_callbacks()
        if not self._timer_is_set and self._waiting_since != math.inf:
            self._hand_over_in_time()
        if self._must_wait_for_room:
            self._must_wait_for_room = False
            try:
                if self._publisher is not None:
                    self._publisher.wait_for_room()
            finally:
                self._call_back(wait_for_annotations=self._annotated)
        elif self._callback_is_due:
            self._call_back(wait_for_annotations=self._annotated)

    @property
    def may_take_later(self) -> bool:
        """Whether `intake` may add rows. Not where a call promises to store or to call back."""
        is_unhurried = self._publisher is not None and self._publisher.delay > 0
        return is_unhurried and not (
            self._callbacks is not None or _fork.in_worker() or self.intake.is_running_here
        )

    def flush(self, partial: bool = False) -> None:
        """Queue every episode that has ended; with `partial`, the rows of running ones too."""
        self.intake.wait()
        self._hand_over(Keep.NOTHING, partial and self._publisher is not None)
        self._call_back(wait_for_annotations=False)
        if isinstance(self.intake.error, StorageError):  # The publisher is about to try again.
            self.intake.error = None
        self.intake.check()

    def finish(self) -> None:
        """Queue everything, with the running episodes cut short."""
        _sigterm.hold()
        self.intake.close()
        self._cut_short()
        self.flush()

    def _hand_over(self, keep: Keep, partial: bool = False) -> None:
        while self._hand_over_some(keep, partial):
            self._wait_for_room_quietly()

    def _hand_over_some(self, keep: Keep, partial: bool = False) -> bool:
        """Make one cut and deliver it. Returns whether more is due."""
        with self.lock:
            kept, more_is_due = self._cut(keep, partial)
            self._deliver()
            if kept is Keep.NOTHING and not more_is_due:
                self._waiting_since = math.inf
            elif kept is Keep.JUST_ENDED and not more_is_due:
                self._waiting_since = self._latest_ending
            return more_is_due

    def _deliver(self) -> None:
        """Empty the outbox. Called under the lock."""
        outbox, publisher, live = self._outbox, self._publisher, self._live
        while outbox:
            entry = outbox[0]
            if isinstance(entry, Publish):
                self._must_wait_for_room = True
                if publisher is not None:
                    publisher.enqueue(entry.chunk, since=self._waiting_since)
                if self._callbacks is not None:
                    self._callbacks.keep(entry.chunk)
            elif isinstance(entry, Drop):
                if live is not None and publisher is not None:
                    live.drop(publisher, entry.id)
                if self._callbacks is not None:
                    self._callbacks.drop(entry.id)
            elif live is not None and publisher is not None:
                live.put(publisher, entry.chunk)
            del outbox[0]

    def _wait_for_room_quietly(self) -> None:
        """A failure of the publisher is left for the next `after_change`."""
        if self._publisher is not None:
            with contextlib.suppress(Exception):
                self._publisher.wait_for_room()

    def _hand_over_in_time(self) -> None:
        """See to it that the waiting episodes leave in time, even if the caller never returns."""
        if self._publisher is None:
            return
        if not (self._publisher.delay and self._late_annotations):
            return self._hand_over(Keep.NOTHING)
        with self.lock:
            if not self._flushes_at_worker_exit and _fork.in_worker():  # It runs no `atexit`.
                multiprocessing.util.Finalize(None, _flush, (weakref.ref(self),), exitpriority=1)
                self._flushes_at_worker_exit = True
            if self._waiting_since != math.inf:
                self._publisher.call_at(self._waiting_since + self._publisher.delay, self._on_timer)
                self._timer_is_set = True

    def _on_timer(self) -> None:
        """Runs on the publisher's thread, when a shard is due."""
        with self.lock:
            self._timer_is_set = False
            if self._waiting_since == math.inf or self._publisher is None:
                return
            now, delay = time.monotonic(), self._publisher.delay
            if now < self._waiting_since + delay:  # Those that the timer was set for have left.
                self._hand_over_some(Keep.NEWEST)
            elif now - self._latest_ending < delay / 4:  # Its annotation may be about to come.
                self._hand_over_some(Keep.JUST_ENDED)
            else:
                self._hand_over_some(Keep.NOTHING)
            self._hand_over_in_time()

    # To `on_episode`.

    def _prepare_callbacks(self) -> None:
        """Give `_callbacks` the episodes that have ended, unless they wait for an annotation."""
        self._hand_over(Keep.NEWEST if self._annotated else Keep.NOTHING)

    def _call_back(self, wait_for_annotations: bool) -> None:
        if (callbacks := self._callbacks) is None:
            return
        with self.lock:
            amendable = self._amendable_ids() if wait_for_annotations and callbacks.ended else ()
            ready = [key for key in callbacks.ended if key not in amendable]
        for key in ready:
            with self.lock:
                chunks = callbacks.pop(key)
            if chunks:  # Else an earlier `on_episode` has called `flush`, which passed it on.
                callbacks.call(chunks)
        with self.lock:
            any_left = bool(callbacks.ended) or self._waiting_since != math.inf
            self._callback_is_due = wait_for_annotations and any_left

    # To a loader.

    def show_to(self, live: Live, publisher: Publisher) -> None:
        """Let a loader see every row, from the publisher's folder to the running episodes."""
        self.intake.wait()
        with self.lock:
            self._start_showing()
            self._deliver()
            needs_flush = live.add(publisher)
            self._live = live
        live.updaters.append(self._update_live)
        if needs_flush:  # Without the lock, which the publisher's thread may want for the timer.
            publisher.flush()

    def _update_live(self) -> None:
        if self.intake.pending:
            self.intake.wait()
        if self._has_new_rows() or self._outbox:
            with self.lock:
                self._show_new_rows()
                self._deliver()


_buffers = weakref.WeakSet[EpisodeLifecycle]()


def _flush(reference: "weakref.ref[EpisodeLifecycle]") -> None:
    if (buffer := reference()) is not None:
        buffer.flush()


def _finish_all() -> None:
    for buffer in list(_buffers):
        try:
            buffer.finish()
        except Exception as error:  # One callback's failure must not cost the others' episodes.
            print(f"collector: finishing a recording at exit failed: {error!r}", file=sys.stderr)


_exit.register(_exit.Stage.FINISH_EPISODES, _finish_all)
