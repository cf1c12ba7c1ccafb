"""Writer: stores episodes that are already arrays."""

import functools
import operator
import warnings
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, cast

import gymnasium
import numpy as np

from collector import _args
from collector._types import Arrays, JsonObject, PathOrUrl, StorageOptions
from collector.dataset.dataset import Dataset
from collector.errors import CollectorWarning, SchemaError, UsageError
from collector.formats.frames.codec import Codecs
from collector.schema import records, spaces
from collector.schema.columns import (
    DTYPES,
    FLAGS,
    USUAL,
    Column,
    always_optional,
    column_of,
    concatenate_rows,
    row_ranges,
    size_of,
)
from collector.schema.records import Ending, EpisodeRecord, Part
from collector.schema.schema import Schema, given_environment
from collector.schema.values import as_array, as_metadata, chosen_dtypes, fit, flatten
from collector.storage.cache import DEFAULT_CACHE_BYTES
from collector.storage.folder import Folder
from collector.write.chunk import Chunk
from collector.write.first_row import follows_action, refuse_misnamed, with_zero_row, without_none
from collector.write.known_ids import KnownIds, Rewrite
from collector.write.live import Live, WatchableWriter
from collector.write.parts import Stored
from collector.write.publisher import DEFAULT_PART_BYTES, DEFAULT_SHARD_BYTES, Publisher


class Writer(WatchableWriter):
    """Adds episodes to a folder, beside any number of other writers.

    Compression and I/O run in the background. Their errors surface in the next call, and the
    episodes stay queued, so that `flush` can try again. A `SequenceLoader` over it sees each
    episode as soon as `write` has returned.

    Args:
        format: "npz", "hdf5" or "parquet". By default that of the folder's shards, else npz; on
            the Hub, else Parquet.
        compression: "deflate" for npz; "gzip" or "zstd" for HDF5; "zstd" or "lz4" for Parquet.
            "none" is sampled through a memory map.
        codecs: By column, "jpeg", "h264", "av1", the lossless "delta", or a `Codec`.
        dtypes: The dtype to store, by column. A float dtype may round.
        shard_bytes: The size at which an HDF5 or Parquet shard is published. It is built in memory.
        flush_seconds: How long an episode may wait to be published. The default is 2, on the Hub
            300, and in worker processes 0, which publishes before `write` returns.
        part_bytes: An episode that is larger, decoded, is stored in parts.
        block_rows: The rows in a block of a heavy column. By default they take 200 to 400 KB.
        threads: How many threads compress npz and HDF5 blocks. By default up to 4.
        observation_space, action_space: Kept in the schema.
        environment: A Dataset or its schema, in place of those two. Its environment is taken over,
            so that episodes which are written with their `seed` still replay, and so are the
            meanings of its columns.
        cache_bytes: As for `Dataset`, for `dataset` and for loaders over this writer.
    """

    def __init__(
        self,
        path: PathOrUrl | Folder,
        format: str | None = None,
        *,
        compression: str | None = None,
        codecs: Codecs = None,
        dtypes: Mapping[str, Any] | None = None,
        shard_bytes: int = DEFAULT_SHARD_BYTES,
        flush_seconds: float | None = None,
        part_bytes: int = DEFAULT_PART_BYTES,
        block_rows: int | None = None,
        threads: int | None = None,
        observation_space: gymnasium.Space[Any] | None = None,
        action_space: gymnasium.Space[Any] | None = None,
        environment: Dataset | Schema | None = None,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        storage_options: StorageOptions = None,
    ) -> None:
        self._cache_bytes = _args.whole_number("cache_bytes", cache_bytes, 0)
        self._part_bytes = _args.whole_number("part_bytes", part_bytes)
        self._environment, action_space = given_environment(
            observation_space, action_space, environment
        )
        self._casts = {"reward": DTYPES["float32"]} | spaces.action_dtypes(action_space)
        self._casts |= chosen_dtypes(dtypes)
        self._unseen = set(dtypes or ())
        schema = environment.schema if isinstance(environment, Dataset) else environment
        self._meanings = {
            c.name: c.meaning for c in (schema.values() if schema else ()) if c.stated
        }
        self._used, self._action_space = False, action_space
        self._publisher = Publisher(
            path,
            format,
            compression=compression,
            codecs=codecs,
            shard_bytes=shard_bytes,
            flush_seconds=flush_seconds,
            block_rows=block_rows,
            threads=threads,
            storage_options=storage_options,
        )
        self._known: KnownIds | None = None
        self._closed = False

    @property
    def format(self) -> str:
        return self._publisher.format.name

    def write(
        self,
        episode: Mapping[str, Any],
        *,
        terminated: bool | None = None,
        truncated: bool | None = None,
        seed: int | None = None,
        group: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        optional: Iterable[str] = (),
        id: str | None = None,
        created: datetime | None = None,
    ) -> EpisodeRecord:
        """Store a copy of an episode of T steps, given as T+1 rows, and return its record.

        Row 0 holds the first observation, a zero action and a zero reward; these two may also be
        NaN, None or left out. An episode may lack actions, and without rewards they are zero. The
        flags are filled in; given ones must agree. Without `terminated`, `truncated` or
        `is_terminal`, the ending is unknown. `optional` names columns that other episodes may lack,
        as `info/...` always is. An `id` that the folder has must come with the same content, and
        then nothing is written.
        """
        return self.write_parts(
            [episode],
            terminated=terminated,
            truncated=truncated,
            seed=seed,
            group=group,
            metadata=metadata,
            optional=optional,
            id=id,
            created=created,
        )

    def write_parts(
        self,
        parts: Iterable[Mapping[str, Any]],
        *,
        terminated: bool | None = None,
        truncated: bool | None = None,
        seed: int | None = None,
        group: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        optional: Iterable[str] = (),
        id: str | None = None,
        created: datetime | None = None,
    ) -> EpisodeRecord:
        """As `write`, for an episode of any length that arrives as consecutive runs of rows.

        If a run is refused after more than `part_bytes`, the earlier rows stay, as unfinished.
        """
        if self._closed:
            raise UsageError(
                f"The writer of {self._publisher.folder.path} is closed. Open a new one."
            )
        self._publisher.check()
        origin = _checked_id(id), _checked_created(created), _checked_seed(seed)
        stored = Stored(*origin, _checked_group(group), self._environment)
        tags = as_metadata(metadata)
        rewrite = None
        if id is not None:
            self._known = self._known or KnownIds(self._publisher.folder)
            rewrite = self._known.find(id, self.flush)
        if rewrite is not None:
            stored = stored if created else stored._replace(created=rewrite.part.created)
            rewrite.check_origin(stored)
        submit = functools.partial(self._submit, named=id is not None, rewrite=rewrite)
        flags = _Flags()
        pending: list[Arrays] = []
        columns: tuple[Column, ...] = ()
        size = 0
        for columns, run in self._runs(parts, _args.names("optional", optional), flags):
            if rewrite is not None:
                rewrite.check_rows(run)
            nbytes = sum(map(size_of, run.values()))
            if pending and size + nbytes > self._part_bytes:
                _, stored = submit(stored, columns, pending, tags, None)
                size = 0
            pending.append({name: array.copy() for name, array in run.items()})
            size += nbytes
        if flags.rows < 2:
            raise SchemaError(
                f"An episode needs at least 2 rows, the first observation and one step; got "
                f"{flags.rows}."
            )
        ending = flags.ending(terminated, truncated)
        return submit(stored, columns, pending, tags, ending)[0].record()

    def flush(self) -> None:
        """Return once every episode is published."""
        self._publisher.flush()

    def close(self) -> None:
        """Flush, and accept no more episodes. If that fails, the writer stays open."""
        self._publisher.close()
        self._closed = True
        if self._used and self._unseen:
            names, self._unseen = ", ".join(map(repr, sorted(self._unseen))), set()
            message = f"dtypes names {names}, which no episode held."
            warnings.warn(message, CollectorWarning, stacklevel=2)

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Writer({self._publisher.folder.path!r}, format={self.format!r})"

    def _attach(self, live: Live) -> None:
        if live.add(self._publisher, whole_queue=True):
            self._publisher.flush()

    def _runs(
        self, parts: Iterable[Mapping[str, Any]], optional: tuple[str, ...], flags: "_Flags"
    ) -> Iterator[tuple[tuple[Column, ...], Arrays]]:
        """Check the caller's rows, and yield views of them that each fit in a part."""
        known: set[Column] = set()
        for part in parts:
            arrays = _as_arrays(part, first=not flags.rows)
            if not flags.rows:
                arrays = with_zero_row(arrays, self._action_space)
            if "reward" not in arrays:
                arrays["reward"] = np.zeros(max(map(len, arrays.values())), np.float32)
            rows = _common_rows(arrays)
            if not rows:
                continue
            self._unseen -= arrays.keys()
            self._used = True
            flags.add({name: arrays.pop(name) for name in FLAGS if name in arrays}, rows)
            for name in self._casts.keys() & arrays.keys():
                arrays[name] = fit(name, arrays[name], self._casts[name], rounding=True)
            columns = self._publisher.admit(
                [
                    column_of(n, a, n in optional, self._meanings.get(n, USUAL))
                    for n, a in arrays.items()
                ]
            )
            self._check_codec_names(arrays)
            if known and known != set(columns):
                name = min(column.name for column in known ^ set(columns))
                raise SchemaError(f"Column {name!r} is in only some runs of rows. Give it in all.")
            known = set(columns)
            for start, stop in row_ranges(0, rows, columns, self._part_bytes):
                yield columns, {name: array[start:stop] for name, array in arrays.items()}

    def _check_codec_names(self, arrays: Arrays) -> None:
        for name in self._publisher.options.codecs.keys() - arrays.keys():
            if not always_optional(name):
                raise SchemaError(
                    f"codecs names {name!r}, but the episode has no such column. Its columns are: "
                    f"{', '.join(arrays)}."
                )

    def _submit(
        self,
        stored: Stored,
        columns: tuple[Column, ...],
        runs: list[Arrays],
        metadata: JsonObject,
        ending: Ending | None,
        named: bool,
        rewrite: Rewrite | None,
    ) -> tuple[Part, Stored]:
        """Queue the rows after those of `stored` as the next part, and empty `runs`."""
        arrays = runs[0]
        if len(runs) > 1:
            arrays = {c.name: concatenate_rows([run.pop(c.name) for run in runs]) for c in columns}
        runs.clear()
        part, stored = stored.add(arrays["reward"], metadata, ending)
        if rewrite is not None and part.last:
            rewrite.check_end(part)
        if rewrite is None or not rewrite.part.last:
            chunk = Chunk(columns, arrays, [part])
            chunk.name_taken = self._publisher.folder.is_file if named else None
            self._publisher.submit(chunk)
        return part, stored


def _as_arrays(episode: Mapping[str, Any], first: bool) -> Arrays:
    if not isinstance(episode, Mapping):
        raise SchemaError(f"An episode must be a dict of arrays, got {type(episode).__name__}.")
    arrays: Arrays = {}
    for name, value in flatten(episode):
        if name in arrays:
            raise SchemaError(f"Two columns are named {name!r}. Rename one of them.")
        arrays[name] = as_array(
            name, without_none(value) if first and follows_action(name) else value
        )
        if not arrays[name].ndim:
            raise SchemaError(
                f"Column {name!r} is a single value. Give one a row, or use metadata=."
            )
    if not arrays:
        raise SchemaError("An episode needs at least one column, got none.")
    refuse_misnamed(arrays, "action", "reward")
    return arrays


def _common_rows(arrays: Arrays) -> int:
    rows = len(arrays["reward"])
    for name, array in arrays.items():
        if len(array) != rows:
            raise SchemaError(
                f"Column {name!r} has {len(array)} rows and 'reward' has {rows}. T steps make T+1 "
                f"rows in every column: put a zero action and a zero reward in row 0."
            )
    return rows


class _Flags:
    """Checks the flag columns that the caller gave against the episode's true ends."""

    def __init__(self) -> None:
        self.rows = 0
        self._latest: dict[str, bool] = {}

    def add(self, given: Arrays, rows: int) -> None:
        for name, array in given.items():
            values = fit(name, array, DTYPES["bool"])
            if values.shape != (rows,):
                raise SchemaError(
                    f"Column {name!r} must hold one bool a row, got {array.shape[1:]}."
                )
            if name == "is_first":
                sound = values[0] == (self.rows == 0) and not values[1:].any()
            else:
                sound = not values[:-1].any() and not self._latest.get(name)
            if not sound:
                raise self._misplaced(name)
            self._latest[name] = bool(values[-1])
        self.rows += rows

    def ending(self, terminated: Any, truncated: Any) -> tuple[bool | None, bool | None]:
        """One way of ending, if it is the only one given, rules out the other."""
        for name, value in (("terminated", terminated), ("truncated", truncated)):
            if not isinstance(value, bool | np.bool_ | None):
                raise UsageError(f"{name} must be True, False or None, got {value!r}.")
        if not self._latest.get("is_last", True):
            raise self._misplaced("is_last")
        stored = self._latest.get("is_terminal", terminated)
        if terminated is not None and stored != terminated:
            raise SchemaError(
                f"terminated={terminated} contradicts column 'is_terminal'. Give one."
            )
        if stored is None and truncated:
            stored = False
        if truncated is None and stored:
            truncated = False
        return None if stored is None else bool(stored), None if truncated is None else bool(
            truncated
        )

    @staticmethod
    def _misplaced(name: str) -> SchemaError:
        row = "first" if name == "is_first" else "last"
        return SchemaError(
            f"Column {name!r} must mark the episode's {row} row and no other. Write one episode "
            f"at a time, or leave the flags out."
        )


def _checked_id(key: str | None) -> str:
    if key is not None and not (isinstance(key, str) and records.ID_PATTERN.fullmatch(key)):
        raise UsageError(f"id must be 1 to 64 letters, digits, '_' or '-', got {key!r}.")
    return key or records.new_id()


def _checked_created(created: datetime | None) -> int:
    if created is None:
        return records.now()
    moment = records.to_microseconds(created) if isinstance(created, datetime) else -1
    if not 0 <= moment <= records.MAX_CREATED:
        raise UsageError(f"created must be a datetime between 1970 and 2255, got {created!r}.")
    return moment


def _checked_seed(seed: int | None) -> int | None:
    try:
        return None if seed is None else operator.index(seed)
    except TypeError:
        raise UsageError(f"seed must be an integer or None, got {seed!r}.") from None


def _checked_group(group: str | None) -> str | None:
    if not isinstance(group, str | None):
        raise UsageError(f"group must be text or None, got {group!r}.")
    return cast(str | None, as_metadata({"group": group})["group"])
