"""StepWriter: stores the steps of many streams as they come, and finds the episodes in them."""

import warnings
from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from collector import _args
from collector._threads import uninterrupted
from collector._types import Array, Arrays, Flags, PathOrUrl, StorageOptions
from collector.dataset.dataset import Dataset
from collector.devices import host_copy
from collector.errors import CollectorWarning, SchemaError, UsageError
from collector.formats.frames.codec import Codecs
from collector.read.batch_memory import BatchMemory
from collector.record.tracks import BatchTrack
from collector.record.trackset import TrackPlan, TrackSet
from collector.record.vector.cut import CUT_BYTES
from collector.record.vector.steps import ALIGNMENTS, FLAG_NAMES, Marks, StepLog, read_marks
from collector.schema import spaces
from collector.schema.columns import (
    DTYPES,
    Column,
    always_optional,
    column_of,
    is_action,
    is_step,
    is_text,
)
from collector.schema.schema import Schema, given_environment
from collector.schema.values import as_array, chosen_dtypes, flatten, lossless
from collector.storage.cache import DEFAULT_CACHE_BYTES
from collector.storage.folder import Folder
from collector.storage.pool import computing_threads
from collector.write.first_row import refuse_misnamed
from collector.write.live import Live, WatchableWriter
from collector.write.publisher import DEFAULT_PART_BYTES, Publisher
from collector.write.rewriting import delete_from

#: With these, the buffer and the two shards under way take less than 200 MB together.
_BUFFER_BYTES, _SHARD_BYTES = 112 * 2**20, 2**25
#: A smaller call is logged at once. A larger one is copied and then sorted into episodes in the
#: background, and past the second size it goes straight from the caller's arrays into the buffer.
_COPIED_BYTES, _BACKGROUND_BYTES = 2**22, 2**28


class StepWriter(WatchableWriter):
    """Takes rows of `streams` environments, and stores each episode as a recorder would.

    A `SequenceLoader` over it sees every row that it has taken. Each record has the number of its
    stream as `metadata["env_index"]`. A call that is refused changes nothing.

    Args:
        alignment: Where a row has its action and reward. With "from" they are those taken from its
            observation; `terminated` and `truncated` say how that step ended, and `next/<name>` is
            the final observation there. With "into" they led into it. With "mixed" the reward led
            into it and the action is taken from it. These two use `is_first`, `is_last` and
            `is_terminal`. "from-final" and "into-no-reset" are as for `convert`.
        optional: Columns that some calls may lack, as `info/...` always may. They are zero there.
        with_action: Optional columns that go into the row of their action, such as "log_prob".
        keep_partial: Whether to keep an episode that `is_first` or `close` cuts short.
        buffer_bytes: When the running episodes together outgrow this, the longest go in parts.
        shard_bytes: As for `Writer`, but 32 MiB by default.
        format, compression, codecs, dtypes, flush_seconds, part_bytes, block_rows, threads,
            observation_space, action_space, environment, cache_bytes, storage_options: As for
            `Writer`.
    """

    def __init__(
        self,
        path: PathOrUrl | Folder,
        format: str | None = None,
        *,
        alignment: str,
        streams: int = 1,
        optional: Iterable[str] = (),
        with_action: Iterable[str] = (),
        keep_partial: bool = True,
        compression: str | None = None,
        codecs: Codecs = None,
        dtypes: Mapping[str, Any] | None = None,
        shard_bytes: int = _SHARD_BYTES,
        flush_seconds: float | None = None,
        part_bytes: int = DEFAULT_PART_BYTES,
        buffer_bytes: int = _BUFFER_BYTES,
        block_rows: int | None = None,
        threads: int | None = None,
        observation_space: gymnasium.Space[Any] | None = None,
        action_space: gymnasium.Space[Any] | None = None,
        environment: Dataset | Schema | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        storage_options: StorageOptions = None,
    ) -> None:
        if alignment not in ALIGNMENTS:
            raise UsageError(
                f"alignment must be one of {', '.join(ALIGNMENTS)}; got {alignment!r}."
            )
        self.alignment = alignment
        self._cache_bytes = _args.whole_number("cache_bytes", cache_bytes, 0)
        self.streams = _args.whole_number("streams", streams, 1, _args.MAX_STREAMS)
        self._with_action = frozenset(_args.names("with_action", with_action))
        self._optional = self._with_action.union(_args.names("optional", optional))
        described, action_space = given_environment(observation_space, action_space, environment)
        self._dtypes = spaces.action_dtypes(action_space) | chosen_dtypes(dtypes)
        self._publisher = Publisher(
            path,
            format,
            compression=compression,
            codecs=codecs,
            shard_bytes=shard_bytes,
            flush_seconds=flush_seconds,
            block_rows=block_rows,
            threads=computing_threads() if threads is None else threads,
            storage_options=storage_options,
        )
        self._publisher.queue_bytes = CUT_BYTES
        self._log = StepLog(
            self.streams,
            TrackPlan([], [], {}),
            self._publisher,
            described,
            alignment=alignment,
            with_action=self._with_action,
            on_episode=None,
            keep_partial=_args.flag("keep_partial", keep_partial),
            part_bytes=part_bytes,
            buffer_bytes=buffer_bytes,
        )
        #: The tracks of the columns that every call has; empty until a call was taken.
        self._required: dict[str, Any] = {}
        self._closed = self._warned = False
        #: The `outline` of the last rows that came from a GPU and were found to fit.
        self._outline: Hashable = None
        self._memory = BatchMemory()

    @property
    def format(self) -> str:
        return self._publisher.format.name

    def extend(self, rows: Mapping[str, Any], stream: int | None = None) -> None:
        """Take `[time, streams, ...]` arrays, or with `stream` the `[time, ...]` of that one.

        They may be overwritten as soon as this returns.
        """
        self._add_rows(rows, stream, has_time_axis=True)

    def add(self, row: Mapping[str, Any], stream: int | None = None) -> None:
        """Take one row of `stream`. Of several streams, without it: `[streams, ...]` arrays."""
        self._add_rows(
            row, 0 if stream is None and self.streams == 1 else stream, has_time_axis=False
        )

    def tag(self, which: Any = None, /, **metadata: Any) -> None:
        """Add JSON metadata to the episodes of the newest rows: of all streams, or of `which`."""
        self._prepare()
        self._log.intake.wait()
        self._log.tag(metadata, which)

    def end(self, stream: int | None = None) -> None:
        """End the running episode of `stream`, or of every stream, after its newest row.

        It counts as cut short, and is kept whatever `keep_partial` says. The next row begins one.
        """
        self._prepare()
        self._log.end(self._chosen(stream))

    def discard(self, stream: int | None = None) -> None:
        """Forget the running episode of `stream`, or of all, and delete its stored parts."""
        self._prepare()
        if stored := self._log.discard(self._chosen(stream)):
            self._publisher.flush()
            delete_from(self._publisher.folder, frozenset(stored))
            if self._live is not None:
                self._live.look_again()

    def _chosen(self, stream: int | None) -> Flags:
        if stream is None:
            return ~self._log.nobody
        number = _args.whole_number("stream", stream, 0, self.streams - 1)
        return np.asarray(self._log.everyone == number)

    def flush(self, partial: bool = False) -> None:
        """Publish every finished episode; with `partial`, the running ones' rows so far too."""
        self._log.flush(partial)
        self._publisher.flush()

    def close(self) -> None:
        """Cut the running episodes short and publish everything. If that fails, call it again."""
        self._log.finish()
        self._publisher.close()
        self._closed = True
        self._log.tracks.warn_of_unseen_keys()

    def __enter__(self) -> "StepWriter":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        path = self._publisher.folder.path
        return f"StepWriter({path!r}, alignment={self.alignment!r}, streams={self.streams})"

    def _attach(self, live: Live) -> None:
        self._log.show_to(live, self._publisher)

    def _prepare(self) -> None:
        if self._closed:
            path = self._publisher.folder.path
            raise UsageError(f"The writer of {path} is closed. Open a new one.")
        if self._log.intake.error is not None:
            self._log.intake.check()
        if self._publisher.needs_check:
            self._publisher.check()

    def _add_rows(self, rows: Mapping[str, Any], stream: int | None, has_time_axis: bool) -> None:
        try:
            self._prepare()
            if type(rows) is dict and host_copy.is_on_gpu(
                rows["reward"] if "reward" in rows else next(iter(rows.values()), None)
            ):
                self._add_from_gpu(rows, stream, has_time_axis)
            else:
                self._check_and_add(rows, stream, has_time_axis)
        except KeyboardInterrupt:  # The rows may be missing, so none may follow this gap.
            uninterrupted(self._log.intake.wait)
            self._log.abandon(~self._log.nobody)
            raise

    def _add_from_gpu(self, rows: Mapping[str, Any], stream: int | None, timed: bool) -> None:
        """Rows that look like the last ones are taken once the GPU has them ready."""
        log, outline = self._log, (host_copy.outline(rows), stream, timed)
        if outline != self._outline or not log.may_take_later:
            self._check_and_add(rows, stream, timed)
            self._outline = outline
            return
        copy = host_copy.HostCopy(rows)
        log.intake.make_room(copy.nbytes)
        log.take_later(lambda: self._check_and_add(copy.result(), stream, timed), copy.nbytes)

    def _check_and_add(
        self, rows: Mapping[str, Any], stream: int | None, has_time_axis: bool
    ) -> None:
        log, envs = self._log, self._log.everyone
        if stream is not None:
            stream = _args.whole_number("stream", stream, 0, self.streams - 1)
            envs = envs[stream : stream + 1]
        given, next_values = _split(rows)
        axes: tuple[int, ...] = () if stream is not None else (self.streams,)
        if has_time_axis:
            name = "reward" if "reward" in given else next(iter(given))
            given[name] = timed = as_array(name, given[name])
            axes = (len(timed) if timed.ndim else 1, *axes)
        if "reward" not in given:
            given["reward"] = np.zeros(axes, np.float32)
        arrays = {name: _as_rows(name, value, axes) for name, value in given.items()}
        if not (times := len(arrays["reward"]) // len(envs)):
            return
        shape = times, len(envs)
        flags = {n: _as_flags(n, arrays.pop(n), shape) for n in FLAG_NAMES if n in arrays}
        if not flags:  # Then `end` says where episodes end.
            refuse_misnamed(arrays, "ending")
            flags = {
                "is_last" if self.alignment == "from-final" else "terminated": np.zeros(shape, bool)
            }
        marks = read_marks(flags, self.alignment)
        finals = self._finals(next_values, arrays, marks.last, axes)
        size = sum([array.nbytes for array in arrays.values()])
        is_later = (
            _COPIED_BYTES <= size < _BACKGROUND_BYTES and self._required and log.may_take_later
        )
        if log.intake.pending:
            log.intake.make_room(size if is_later else _BACKGROUND_BYTES)
        with log.lock:
            if not self._required:
                log.set_tracks(
                    self._make_tracks(arrays),
                    endings_known=flags.keys() - {"is_first"} != {"is_last"},
                )
            values, finals = self._encode(arrays, finals, copy=size < _COPIED_BYTES)
            if size < _COPIED_BYTES:
                log.add(envs, values, finals, marks, borrowed=False)
        if size < _COPIED_BYTES:
            return log.after_change()
        times = max(1, times * CUT_BYTES // size)
        if not is_later:
            return self._add_in_slices(envs, values, finals, marks, times)
        values = {name: self._copied(name, rows) for name, rows in values.items()}
        marks = Marks._make(None if flags is None else flags.copy() for flags in marks)
        log.take_later(partial(self._add_in_slices, envs, values, finals, marks, times), size)

    def _copied(self, name: str, rows: Array) -> Array:
        """In memory that is used again, since fresh memory would double the cost."""
        if is_text(rows):
            return rows.copy()
        copy = self._memory.rows(Column(name, rows.dtype, rows.shape[1:]), len(rows))
        copy[...] = rows
        return copy

    def _add_in_slices(
        self, envs: Array, values: Arrays, finals: Arrays, marks: Marks, times: int
    ) -> None:
        """A failure to publish is raised only after the last slice, so that no row is lost."""
        ends, log = np.append(0, marks.last.sum(1).cumsum()), self._log
        for low in range(0, len(marks.last), times):
            high = min(low + times, len(marks.last))
            some = {name: rows[low * len(envs) : high * len(envs)] for name, rows in values.items()}
            last = {name: rows[ends[low] : ends[high]] for name, rows in finals.items()}
            with log.lock:
                log.add(envs, some, last, marks.times(slice(low, high)), borrowed=True)
            log.make_room()
        log.after_change()

    def _finals(
        self, next_values: Mapping[str, Any], arrays: Arrays, last: Flags, axes: Any
    ) -> Arrays:
        """The rows of each `next/<name>` at which an episode ends."""
        if not next_values:
            return {}
        for name in next_values:
            stepwise = is_step(name) or name in self._with_action
            if (
                self.alignment != "from"
                or stepwise
                or not (name in arrays or self._is_optional(name))
            ):
                raise SchemaError(
                    f"'next/{name}' is not the final value of an observation column. That takes "
                    f"alignment='from' and an observation {name!r}. Leave it out, or rename it."
                )
        if 1 not in last.tobytes():
            return {}
        required = [n for n in arrays if not (self._is_optional(n) or is_step(n))]
        lacking = [name for name in required if name not in next_values]
        if lacking and not self._warned:
            self._warned = True
            warnings.warn(
                f"There is no 'next/{lacking[0]}', so last rows have has_observation false. Give "
                f"it, or name the column in optional= or with_action= if it is no observation.",
                CollectorWarning,
                stacklevel=5,
            )
        rows = last.ravel().nonzero()[0]
        return {
            n: _as_rows(f"next/{n}", value, axes).take(rows, 0) for n, value in next_values.items()
        }

    def _is_optional(self, name: str) -> bool:
        return always_optional(name) or name in self._optional

    def _make_tracks(self, arrays: Arrays) -> TrackSet:
        names = [name for name in arrays if name != "reward" and not self._is_optional(name)]
        columns = [column_of(name, arrays[name]) for name in names]
        actions = [column for column in columns if is_action(column.name)]
        refuse_misnamed(arrays, "action")
        plan = TrackPlan([c for c in columns if c not in actions], actions, self._dtypes)
        return TrackSet(plan, self._publisher, BatchTrack)

    def _encode(self, arrays: Arrays, finals: Arrays, copy: bool) -> tuple[Arrays, Arrays]:
        tracks = self._log.tracks
        required = self._required or {t.name: t for t in tracks.all if not t.optional}
        if arrays.keys() != required.keys():
            for name in arrays.keys() ^ required.keys():
                if not self._is_optional(name) or name in required:
                    raise SchemaError(
                        f"Column {name!r} is in only some calls. Give it in all, or name it in "
                        f"optional=."
                    )
        encoded: tuple[Arrays, Arrays] = {}, {}
        for source, target in zip((arrays, finals), encoded, strict=True):
            for name, array in source.items():
                if (track := required.get(name)) is not None:
                    target[name] = track.encode(array, True, copy)
                else:
                    target[name] = tracks.encode_optional(name, array, True)[1]
                    tracks.of_action[name] = name in self._with_action
                    if name in self._with_action or self.alignment == "into-no-reset":
                        tracks.lacks(name, "step")
                    elif self.alignment == "from" and name not in finals:
                        tracks.lacks(name, "lacks_last")
        if tracks.columns is None:
            self._log.admit()
        self._required = required
        return encoded


def _split(rows: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values by column, and those under `next/`. None counts as absent."""
    if not isinstance(rows, Mapping):
        raise SchemaError(f"The rows must be a dict of arrays, got {type(rows).__name__}.")
    given: dict[str, Any] = {}
    next_values: dict[str, Any] = {}
    for name, value in flatten(rows):
        target, key = (next_values, name[5:]) if name.startswith("next/") else (given, name)
        if key in target:
            raise SchemaError(f"Two columns are named {name!r}. Rename one of them.")
        if value is not None:
            target[key] = value
    if not given:
        raise SchemaError("The rows need at least one column, got none.")
    if "reward" not in given:
        refuse_misnamed(given, "reward")
    return given, next_values


def _as_rows(name: str, value: Any, axes: tuple[int, ...]) -> Array:
    """Join the leading `axes` into one."""
    array = as_array(name, value)
    if not axes:
        return array[None]
    if array.shape[: len(axes)] != axes:
        raise SchemaError(
            f"Column {name!r} has shape {array.shape}, but must begin with {axes}. extend takes "
            f"[time, streams, ...] and add takes [streams, ...]; stream= drops that axis."
        )
    return array.reshape(axes[0] * axes[1], *array.shape[2:]) if len(axes) == 2 else array


def _as_flags(name: str, array: Array, shape: tuple[int, int]) -> Flags:
    if array.size != len(array):
        raise SchemaError(f"Column {name!r} must hold one bool a row, got {array.shape[1:]}.")
    if (flags := lossless(array, DTYPES["bool"])) is None:
        raise SchemaError(f"Column {name!r} must hold only true and false, or 1 and 0.")
    return flags.reshape(shape)
