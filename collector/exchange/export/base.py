"""What all exporters share: checking episodes, saying what is lost, and resuming."""

import contextlib
import copy
import hashlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import gymnasium
import numpy as np

from collector._args import counted
from collector._types import Array, JsonObject
from collector.errors import CollectorError, ConversionError, SchemaError, StorageError
from collector.exchange.export.workspace import ADVICE, Pipeline, Workspace
from collector.formats.containers.arrays import left_out
from collector.formats.containers.lazy import Columns, Lazy, LazyColumn, mapped, row_bytes, views
from collector.schema.columns import (
    FLAGS,
    HAS_OBSERVATION,
    Column,
    column_of,
    filler,
    is_action,
    is_observation,
)
from collector.schema.content_ids import is_content_id
from collector.schema.records import CUT_SHORT
from collector.sources.source import Episode, describe
from collector.storage.folder import Folder

#: An unfinished export resumes only if its saved progress has this version.
_PROGRESS_VERSION = 1

#: How much is written between two points that an interrupted export can resume from.
PART_BYTES = 128 << 20
_EPISODE_BYTES = 16 << 10  # what an episode counts for beside its rows


@dataclass(frozen=True)
class ExportSchema:
    """What is known of all episodes before the first. `columns` defaults to the first one's."""

    columns: Mapping[str, Column] | None = None
    observation_space: gymnasium.Space[Any] | None = None
    action_space: gymnasium.Space[Any] | None = None
    env_spec: Mapping[str, Any] | None = None
    card: Mapping[str, Any] = field(default_factory=dict)


class Exporter(ABC):
    """Writes episodes to a folder in a foreign format. Use it in a `with` block.

    Leaving the block finishes the export, unless an exception does it. To resume, write the same
    episodes in the same order again: those that are stored are passed over. A dry run gives the
    same notes, touches no folder and reads no observation.
    """

    takes: ClassVar[tuple[str, ...]] = ()  # the names of the options
    shift: ClassVar[str]
    #: Whether an episode that has only its first observation can be stored.
    keeps_empty: ClassVar[bool] = True
    #: Whether `has_observation` is stored, and so can mark a first observation as made up.
    marks_first_row: ClassVar[bool] = True

    def __init__(
        self, format: str, folder: Folder, layout: ExportSchema, dry_run: bool, options: JsonObject
    ) -> None:
        self.format, self.episodes, self.steps = format, 0, 0
        self._folder, self._layout, self._dry_run = folder, layout, dry_run
        self._options = options
        self._columns: dict[str, Column] = {}
        self._remarks: list[str] = []
        self._counts: Counter[str] = Counter()
        self._digest = hashlib.blake2b(digest_size=16)
        self._cleanup = contextlib.ExitStack()
        self._done, self._done_digest, self._unsaved, self._finished = 0, "", 0, False
        #: JSON that a subclass finds again, as of the last `_seal`, when the export is resumed.
        self._state: JsonObject = {}
        self._check_options()

    @property
    def notes(self) -> list[str]:
        """What the episodes so far lose or gain in this format."""
        counts = [f"{text} ({counted(n, 'episode')})." for text, n in self._counts.items()]
        return self._remarks + counts

    def write(self, episode: Episode) -> None:
        if episode.steps and not _has_observation(episode, 0):
            episode = self._without_first_observation(episode)
        if not episode.steps and not self.keeps_empty:
            self._count("Not carried: episodes without a step")
            return
        if not self._columns:
            self._start(episode)
        columns = self._conform(episode)
        self._review(episode)
        self.episodes += 1
        self.steps += episode.steps
        if self._dry_run:
            return
        self._digest.update(f"{episode.id} {episode.steps}\n".encode())
        if self.episodes <= self._done:
            if self.episodes == self._done and self._digest.hexdigest() != self._done_digest:
                raise self._changed()
            return
        with self._writing():
            self._write(episode, columns)
            self._unsaved += (episode.steps + 1) * sum(map(row_bytes, columns.values()))
            self._unsaved += _EPISODE_BYTES
            if self._unsaved >= PART_BYTES:
                self._seal()
                self._save(self.episodes)

    def __enter__(self) -> "Exporter":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            with contextlib.suppress(OSError, RuntimeError):  # The first error says more.
                self._cleanup.close()
            return
        with self._writing(), self._cleanup:
            if not self.episodes:
                raise ConversionError(
                    f"There is no episode to export to {self._folder.path}. Check the source and "
                    f"the selection."
                )
            if self.episodes < self._done:
                raise self._changed()
            if not self._dry_run:
                self._finish()
                self._finished = True

    def _check_options(self) -> None:  # noqa: B027
        """Raise UsageError for a bad value in `_options`."""

    @abstractmethod
    def _plan(self, first: Episode) -> None:
        """Decide how `_columns` are stored, and add to `_remarks`."""

    @abstractmethod
    def _review(self, episode: Episode) -> None:
        """`_count` what this episode loses. Called in dry runs and for stored episodes too."""

    def _open(self, resumed: bool) -> None:  # noqa: B027
        """Prepare to write. `_workspace`, `_pipeline` and `_state` are ready."""

    @abstractmethod
    def _write(self, episode: Episode, columns: Columns) -> None:
        """Read the episode's rows, which are gone when this returns, and have them written."""

    @abstractmethod
    def _seal(self) -> None:
        """Publish everything written so far, and bring `_state` up to date."""

    @abstractmethod
    def _finish(self) -> None: ...

    def _start(self, first: Episode) -> None:
        described = {column.name: column for column in describe(first)}
        columns = {n: c for n, c in (self._layout.columns or described).items() if n not in FLAGS}
        self._observations = [name for name, column in columns.items() if is_observation(column)]
        self._actions = list(filter(is_action, columns))
        needed = {*self._observations, *self._actions, "reward", HAS_OBSERVATION}
        self._extras = [name for name in columns if name not in needed]
        if not (self._observations and self._actions and "reward" in columns):
            raise ConversionError(
                f"The {self.format} format needs an observation, an action and a reward, but the "
                f"columns are {', '.join(columns)}. Select them too. If the data has none, "
                f"convert it to parquet, hdf5 or npz."
            )
        self._columns = columns
        self._plan(first)
        if self._dry_run:
            return
        with self._writing():
            self._workspace = Workspace(self._folder, self._options.get("filename", ""))
            self._cleanup.callback(lambda: self._workspace.close(self._finished))
            self._pipeline = Pipeline()
            self._cleanup.callback(self._pipeline.stop)
            progress = self._workspace.load()
            if progress is not None:
                if progress.get("job") != self._job():
                    raise self._changed()
                self._done, self._done_digest = progress["episodes"], progress["digest"]
                self._state = progress["state"]
            self._open(progress is not None)
            if progress is None:
                self._save(0)

    def _without_first_observation(self, episode: Episode) -> Episode:
        """Its first step leads from a copy of the next observation, which never happened."""
        if self.marks_first_row:
            self._count(
                "The first observation only repeats the next one, and this format's loaders "
                "ignore has_observation"
            )
            return episode
        self._count("Not carried: the first step, since the source lacks the observation before it")
        shorter = copy.copy(episode)
        shorter.columns = views(episode.columns, 1, episode.steps + 1)
        return shorter

    def _job(self) -> list[Any]:
        columns = {name: str(column) for name, column in self._columns.items()}
        options = {key: str(value) for key, value in self._options.items()}
        return [_PROGRESS_VERSION, self.format, options, columns]

    def _save(self, episodes: int) -> None:
        done = {"episodes": episodes, "digest": self._digest.hexdigest()}
        self._workspace.save({"job": self._job(), **done, "state": self._state})
        self._unsaved = 0

    def _changed(self) -> ConversionError:
        return ConversionError(
            f"The unfinished export in {self._folder.path} was begun with other episodes or "
            f"options, so it cannot be resumed. {ADVICE}"
        )

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, CollectorError):
                raise
            raise StorageError(
                f"Cannot export to {self._folder.path}: {error}. Put that right and run the same "
                f"conversion again to resume it."
            ) from error

    def _conform(self, episode: Episode) -> Columns:
        """Return exactly `_columns` of the episode, with optional ones filled in."""
        columns: Columns = {}
        for name, expected in self._columns.items():
            rows = episode.columns.get(name)
            if rows is None and expected.optional:
                rows = _filled(expected, episode.steps + 1)
            found = None if rows is None else column_of(name, rows)  # type: ignore[arg-type]
            if rows is None or found is None or str(found) != str(expected):
                raise _mismatch(episode, name, found or "missing", expected)
            if not expected.text and rows.dtype != expected.dtype:
                rows = mapped(rows, _native, expected.dtype)
            columns[name] = rows
        for name in sorted(episode.columns.keys() - columns.keys() - set(FLAGS)):
            extra = column_of(name, episode.columns[name], name in episode.optional)  # type: ignore[arg-type]
            if not extra.optional:
                raise _mismatch(episode, name, extra, "missing")
            self._count(f"Not carried: the column {name}, which the first episode lacks")
        return columns

    def _count(self, text: str) -> None:
        self._counts[text] += 1

    def _lose(self, names: Sequence[str]) -> None:
        self._remarks += left_out(names, f"{self.format} has no place for them")

    def _lose_environment(self) -> None:
        layout = self._layout
        spaces = layout.observation_space is not None or layout.action_space is not None
        self._lose(["the spaces"] * spaces + ["the environment's spec"] * bool(layout.env_spec))

    def _lose_card(self) -> None:
        self._lose([f"the card's {key}" for key in self._layout.card])

    def _lose_record(self, episode: Episode, *fields: str) -> None:
        """Count the record's `fields` as lost, where they hold something."""
        for name in fields:
            # An import makes its group anew from the rows.
            if getattr(episode, name) not in (None, {}) and not (
                name == "group" and is_content_id(episode.id)
            ):
                self._count(f"Not carried: the record's {name}")

    def _review_ending(
        self, episode: Episode, *, unknown: str, cut: str = "", both: str = ""
    ) -> None:
        """Count an ending that the format cannot tell from another, given as what it becomes."""
        if None in episode.ending and not any(episode.ending):
            self._count(f"Unknown endings are stored as {unknown}")
        elif cut and episode.ending == CUT_SHORT:
            self._count(f"Episodes that were cut short are stored as {cut}")
        elif both and all(episode.ending):
            self._count(f"Episodes that both terminated and were truncated are stored as {both}")


def has_final_observation(episode: Episode) -> bool:
    return _has_observation(episode, episode.steps)


def _has_observation(episode: Episode, row: int) -> bool:
    seen = episode.columns.get(HAS_OBSERVATION)
    return seen is None or bool(seen[row : row + 1][0])


def last_only(rows: int, value: object, dtype: Any = bool) -> Array:
    """A column that is zero but for its last row."""
    column = np.zeros(rows, dtype)
    column[-1] = bool(value)
    return column


def _filled(column: Column, rows: int) -> LazyColumn:
    return Lazy((rows, *column.shape), column.dtype, lambda a, b: filler(column, b - a))


def _native(values: Array) -> Array:
    return values.astype(values.dtype.newbyteorder("="))


def _mismatch(episode: Episode, name: str, found: object, expected: object) -> SchemaError:
    return SchemaError(
        f"{episode.label}: column {name!r} is {found}, but in the episodes before it is "
        f"{expected}. Export them separately, or select only the columns that agree."
    )
