"""SensorRecorder: episodes from sensors that have no common step."""

import operator
import threading
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from collector import _args, _exit, _fork
from collector._threads import start_thread
from collector._types import JsonObject, PathOrUrl, StorageOptions
from collector.errors import CollectorWarning, SchemaError, StorageError, UsageError
from collector.formats.frames.codec import KEEP, Codec
from collector.index.additions import card
from collector.index.additions.agreement import check_rates
from collector.index.additions.tag_files import TagFiles
from collector.record.base import recording_threads
from collector.record.sensors.channel import Kind, size_of_value
from collector.record.sensors.take import Put, Take, TakeReport
from collector.schema.records import CUT_SHORT, Ending
from collector.schema.values import as_metadata, chosen_dtypes
from collector.sources.sensors.columns import AGES
from collector.sources.sensors.sensor import MAX_DISORDER_NS, NEVER
from collector.sources.sensors.settings import NANOSECONDS, MaxAge, Settings, role_of
from collector.sources.sensors.stills import CutFrameError
from collector.write.publisher import Publisher
from collector.write.rewriting import delete_from

#: A stamp that is further from all others, beyond the time that has passed, is of another clock.
_MOST_APART_NS = 10 * NANOSECONDS
_MOST_WAITING_BYTES = 2**31
_LEAST_TICK = 0.1


class _Inbox:
    """What `put` knows of a take. It is used under the recorder's lock."""

    def __init__(self) -> None:
        self.puts: list[Put] = []
        self.nbytes = 0
        #: The first and newest stamp of all, when that came, and the newest of each sensor.
        self.first = self.newest = self.arrival = 0
        self.stamps: dict[str, int] = {}
        self.refused = Counter[str]()
        #: Once rows are made, the sensors that they have.
        self.fixed: frozenset[str] | None = None
        self.error: Exception | None = None
        #: The last three say how the take ends. Without an `ending`, no further row is stored.
        self.ended = threading.Event()
        self.ending: Ending | None = None
        self.tags: JsonObject = {}


class SensorRecorder:
    """Takes values from any thread, and stores each take as an episode with `fps` rows a second.

    Rows begin when every observation has a value. A sensor named `action` or `action/...` is an
    action, `reward` the reward, `info/...` is optional, and all others are observations. The age
    of each value, in seconds, is stored as `info/age/<name>`.

    A take goes to the folder as it runs, so a crash loses `flush_seconds` and one second more.
    Ctrl-C, SIGTERM and `close` keep a running take, as cut short.

    Args:
        rules: By sensor, which value a row gets: "latest" (the default), "nearest", "linear", or
            "all" since the row before. An action's latest is the one strictly before the row.
        max_age: In seconds, for all observations or by sensor. Where a value is older, the episode
            is cut. By default four of the sensor's periods, and at least 0.1.
        max_lengths: By sensor with the rule "all", the values that a row has room for. By default
            about twice as many as usually come.
        codecs: As for `Writer`. JPEG and PNG bytes are stored as they are, with "keep" or unasked.
        format, compression, dtypes, flush_seconds, storage_options: As for `Writer`.
    """

    def __init__(
        self,
        path: PathOrUrl,
        format: str | None = None,
        *,
        fps: float,
        rules: Mapping[str, str] | None = None,
        max_age: MaxAge = None,
        max_lengths: Mapping[str, int] | None = None,
        codecs: Mapping[str, str | Codec] | None = None,
        compression: str | None = None,
        dtypes: Mapping[str, Any] | None = None,
        flush_seconds: float | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._settings = Settings.checked(fps, rules, max_age, max_lengths)
        self._dtypes = chosen_dtypes(dtypes)
        encoded = codecs
        if isinstance(codecs, Mapping):
            encoded = {name: codec for name, codec in codecs.items() if codec != KEEP}
        self._publisher = publisher = Publisher(
            path,
            format,
            compression=compression,
            codecs=encoded,
            flush_seconds=flush_seconds,
            threads=recording_threads(encoded),
            storage_options=storage_options,
        )
        self._note_rate()
        #: The sensors that every take waits for, each with its width under the rule "all".
        self._widths: dict[str, int | None] = dict.fromkeys(
            [*self._settings.named, *(codecs or ()), *self._dtypes]
        )
        for name, column in publisher.known_columns().items():
            if name.startswith(f"{AGES}/"):
                self._widths[name.removeprefix(f"{AGES}/")] = (*column.shape, None)[0]
        self._kinds: dict[str, Kind] = {}
        #: The newest commands and texts from between two takes, which hold until they change.
        self._held: dict[str, Put] = {}
        self._closed = False
        self._after_fork()
        _fork.watch(self)
        publisher.buffers.add(self)
        _recorders.add(self)

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        #: That of the latest take. It does all the work, so that Ctrl-C interrupts none.
        self._thread: threading.Thread | None = None
        self._running: tuple[Take, _Inbox] | None = None
        self._epoch_ns = time.time_ns() - time.monotonic_ns()

    def _note_rate(self) -> None:
        folder, fps = self._publisher.folder, self._settings.fps
        stored = card.read_card(folder).get("fps")
        rates: Any = [(folder.path, [stored]), ("This recorder", [fps])]
        check_rates(rates, "Otherwise record into another folder.")
        if stored is None:
            card.update_card(folder, {"fps": fps})

    def start(self, **metadata: Any) -> None:
        """Begin a take, with this JSON metadata, such as `task="pick"`."""
        tags = as_metadata(metadata)
        self._publisher.check()
        with self._lock:
            if self._closed or self._running:
                state = "is closed" if self._closed else "has a take running. Stop or discard it"
                raise UsageError(f"{self!r} {state}.")
            widths = dict.fromkeys(self._kinds) | self._widths
            running = Take(self._publisher, self._settings, widths, tags), _Inbox()
            self._thread = start_thread(lambda: self._work(*running), "collector-sensors")
            self._running, self._epoch_ns = running, time.time_ns() - time.monotonic_ns()

    def put(self, name: str, value: Any, time_ns: int | None = None) -> None:
        """Give a sensor's value: an array, a number, a text, or the bytes of a JPEG or PNG file.

        It is copied, and the call never waits for the disk. `time_ns` is when it was measured, by
        one clock for all sensors; by default now, as `time.time_ns`. A value that is refused
        raises, and the take goes on. Between takes, values are only checked.
        """
        now = time.monotonic_ns()
        try:
            kind = self._kinds.get(name) or self._new_kind(name, value)
            put = Put(kind, self._stamp(name, time_ns, now), kind.checked(value))
            with self._lock:
                if self._running is not None:
                    self._add(self._running[1], put, now)
                elif kind.is_text or role_of(name) != "observation" and name != "reward":
                    self._held[name] = put
        except (SchemaError, UsageError) as error:
            if running := self._running:
                running[1].refused[name] += 1
            if not isinstance(error, CutFrameError):
                raise

    def _new_kind(self, name: str, value: Any) -> Kind:
        (name,) = _args.names("A sensor's name", [name])
        if self._closed:
            raise UsageError(f"{self!r} is closed.")
        kind = Kind(name, value, self._dtypes.get(name), self._settings)
        with self._lock:
            fixed = self._running and self._running[1].fixed
            if fixed and name not in fixed and not name.startswith("info/") and name != "reward":
                raise SchemaError(
                    f"{name} began after the take's first rows were stored without it. Name it in "
                    f"rules=, so that a take waits for it, or call it 'info/{name}'."
                )
            return self._kinds.setdefault(name, kind)

    def _stamp(self, name: str, time_ns: Any, now: int) -> int:
        if time_ns is None:
            return self._epoch_ns + now
        if not isinstance(time_ns, int | np.integer) or not 0 <= time_ns < NEVER:
            raise UsageError(
                f"time_ns of {name} must be a whole number of nanoseconds from 0, got {time_ns!r}."
            )
        return operator.index(time_ns)

    def _add(self, inbox: _Inbox, put: Put, now: int) -> None:
        name, stamp = put.kind.name, put.stamp
        if inbox.error is not None:
            raise StorageError(f"The take is not being stored: {inbox.error}")
        if inbox.nbytes > _MOST_WAITING_BYTES:
            raise StorageError(
                f"{self._publisher.folder.path} is over {_MOST_WAITING_BYTES >> 30} GiB behind the "
                f"sensors. Use a faster disk or codec, or put frames as JPEG bytes."
            )
        if not inbox.stamps:
            inbox.first = inbox.newest = stamp
            inbox.puts += [held for held in self._held.values() if held.stamp <= stamp]
            self._held = {}
        elif (back := inbox.stamps.get(name, stamp) - stamp) > MAX_DISORDER_NS:
            raise SchemaError(_jumped(name, back, "before its own earlier one"))
        elif abs(ahead := stamp - inbox.newest) > _MOST_APART_NS + now - inbox.arrival:
            side = "after" if ahead > 0 else "before"
            raise SchemaError(_jumped(name, abs(ahead), f"{side} the newest of all sensors"))
        inbox.stamps[name] = max(stamp, inbox.stamps.get(name, stamp))
        if stamp >= inbox.newest:
            inbox.newest, inbox.arrival = stamp, now
        inbox.puts.append(put)
        inbox.nbytes += size_of_value(put.value)

    def _work(self, take: Take, inbox: _Inbox) -> None:
        try:
            while not inbox.ended.wait(max(self._publisher.delay, _LEAST_TICK)):
                self._advance(take, inbox)
                try:
                    self._publisher.wait_for_room()
                except StorageError as error:  # The rows stay queued, and are tried again.
                    warnings.warn(str(error), CollectorWarning, stacklevel=1)
            if inbox.ending is not None:
                take.metadata = take.metadata | inbox.tags
                take.add(inbox.puts)
                take.finish(inbox.ending)
                widths = {name: channel.sensor.width for name, channel in take.channels.items()}
                self._widths |= widths if take.ids else {}
        except Exception as error:
            inbox.error = error

    def _advance(self, take: Take, inbox: _Inbox) -> None:
        with self._lock:
            puts, inbox.puts, inbox.nbytes = inbox.puts, [], 0
            span, known = (inbox.first, inbox.newest), frozenset(inbox.stamps)
            if is_due := take.is_due(*span):
                inbox.fixed = inbox.fixed or known.union(take.channels, self._kinds)
        take.add(puts)
        if is_due:
            take.advance(*span)

    def stop(
        self, *, terminated: bool | None = None, truncated: bool | None = None, **metadata: Any
    ) -> TakeReport:
        """End the take, and return once it is in the folder.

        `metadata`, such as `success=True`, is added to its episodes. Without `terminated` or
        `truncated`, its ending is unknown. A take that gives no episode raises, and says why.
        """
        tags, ending = as_metadata(metadata), _checked_ending(terminated, truncated)
        take, inbox = self._end(ending, tags) or _no_take("stop")
        if inbox.error is not None:
            raise inbox.error
        self._publisher.flush()
        if earlier := [r.id for r in take.records if not tags.items() <= r.metadata.items()]:
            TagFiles(self._publisher.folder).publish(dict.fromkeys(earlier, tags))
        if not take.ids:
            raise SchemaError(f"The take gives no episode: {take.why_empty()}.")
        report = take.report(inbox.refused)
        if report.gaps and len(report.episodes) > 1 or report.refused:
            warnings.warn(f"The take is not whole. {report}", CollectorWarning, stacklevel=2)
        return report

    def discard(self) -> None:
        """End the take, and delete all that was stored of it."""
        take, _ = self._end(None, {}) or _no_take("discard")
        self._publisher.flush()
        if take.ids:
            delete_from(self._publisher.folder, frozenset(take.ids))

    def _end(self, ending: Ending | None, tags: JsonObject) -> tuple[Take, _Inbox] | None:
        with self._lock:
            if (running := self._running) is not None:
                running[1].ending, running[1].tags = ending, tags
                running[1].ended.set()
                self._running = None
        if self._thread is not None:
            self._thread.join()
        return running

    def finish(self) -> None:
        """Queue the running take, if there is one, as cut short."""
        if (running := self._end(CUT_SHORT, {})) and running[1].error is not None:
            raise running[1].error

    def close(self) -> None:
        """Keep a running take as cut short, and publish everything."""
        try:
            self.finish()
        finally:
            self._publisher.close()
            self._closed = True

    def __enter__(self) -> "SensorRecorder":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"SensorRecorder({self._publisher.folder.path!r}, fps={self._settings.fps})"


def _no_take(method: str) -> NoReturn:
    raise UsageError(f"{method}() needs a running take. Call start() first.")


def _jumped(name: str, nanoseconds: int, how: str) -> str:
    return (
        f"A stamp of {name} lies {nanoseconds / NANOSECONDS:,.3f} s {how}, so its clock has jumped "
        f"or is another one. Give all sensors time_ns from one steady clock, or give it for none."
    )


def _checked_ending(terminated: Any, truncated: Any) -> Ending:
    if terminated is None and truncated is None:
        return None, None
    given = {"terminated": terminated, "truncated": truncated}
    first, second = (value is not None and _args.flag(n, value) for n, value in given.items())
    return first, second


_recorders = weakref.WeakSet[SensorRecorder]()


def _finish_all() -> None:
    for recorder in list(_recorders):
        recorder.finish()


_exit.register(_exit.Stage.FINISH_EPISODES, _finish_all)
