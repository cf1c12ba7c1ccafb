"""Which episodes and columns a conversion keeps, and under which names."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from collector._types import Array, Json
from collector.errors import SchemaError, UsageError
from collector.formats.containers.arrays import left_out
from collector.formats.containers.lazy import (
    Columns,
    Lazy,
    LazyColumn,
    block_rows,
    concatenate,
    length,
    mapped,
)
from collector.formats.frames.codec import LOSSY, Codec
from collector.formats.frames.resize import resize_rows, resized_column
from collector.index.additions.conditions import field_of, recorded_at
from collector.index.column_changes import renamed
from collector.index.recoding import Recoding
from collector.schema.changed_spaces import SpaceChanges
from collector.schema.columns import (
    FLAGS,
    HAS_OBSERVATION,
    Column,
    is_action,
)
from collector.schema.content_ids import is_content_id
from collector.schema.environment import Environment
from collector.schema.meaning import with_words
from collector.schema.records import ending_name, to_microseconds
from collector.schema.values import fit
from collector.sources.source import Episode, Options, describe, matches


@dataclass(frozen=True)
class Selection:
    """Bounds are inclusive. `columns` has the source's names, and the fields after it new ones."""

    min_return: float | None = None
    max_return: float | None = None
    min_steps: int | None = None
    max_steps: int | None = None
    ids: frozenset[str] | None = None
    where: tuple[str, ...] = ()
    columns: tuple[str, ...] | None = None
    rename: Mapping[str, str] = field(default_factory=dict)
    dtypes: Mapping[str, np.dtype] = field(default_factory=dict)
    resize: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    codecs: Mapping[str, str | Codec] = field(default_factory=dict)
    roles: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def filters(self) -> bool:
        """Whether it may leave episodes out."""
        bounds = self.min_return, self.max_return, self.min_steps, self.max_steps
        return bool(self.where) or any(bound is not None for bound in (*bounds, self.ids))

    @property
    def changes_values(self) -> bool:
        lossy = any(
            isinstance(codec, Codec) and codec.name in LOSSY for codec in self.codecs.values()
        )
        return bool(self.columns is not None or self.rename or self.dtypes or self.resize or lossy)

    def admits(self, episode: Episode) -> bool:
        """Whether it is within the bounds, which equal episodes all are or are not."""
        if not _within(episode.steps, self.min_steps, self.max_steps):
            return False
        if self.min_return is None and self.max_return is None:
            return True
        return _within(episode.total_reward, self.min_return, self.max_return)

    def name_of(self, episode: Episode) -> str | None:
        """Which of `ids` names an episode, if any. It may be a former one."""
        ids = self.ids or ()
        if episode.id in ids:
            return episode.id
        return episode.former_id if self._has_former_ids and episode.former_id in ids else None

    @cached_property
    def _has_former_ids(self) -> bool:
        return not all(map(is_content_id, self.ids or ()))

    def new_name(self, name: str) -> str | None:
        """What a column is called in the target; None if it is left out."""
        return renamed(name, self.rename) if Options(columns=self.columns).wants(name) else None

    def apply(self, episode: Episode) -> None:
        """Leave the episode with the chosen columns. Its id, if wanted, must be taken before."""
        if self.columns is None and not (self.rename or self.dtypes or self.resize or self.roles):
            return
        names = {name: self.new_name(name) for name in episode.columns}
        episode.notes += left_out([name for name in names if not names[name]], "not selected")
        columns: Columns = {}
        described, episode.meanings = {c.name: c for c in describe(episode)}, {}
        for old, new in names.items():
            if new in columns:
                raise SchemaError(f"Renaming gives two columns the name {new!r}. Choose another.")
            if new is not None:
                columns[new] = rows = episode.columns[old]
                meaning = with_words(described[old].renamed(new).meaning, self.roles.get(new, ()))
                episode.meanings[new] = meaning
                if (size := self.resize.get(new)) and size != rows.shape[1:3]:
                    columns[new] = rows = _resized(new, rows, size, meaning.measured)
                    episode.notes.append(f"{new} was resized to {size[0]}x{size[1]}.")
                if (dtype := self.dtypes.get(new, rows.dtype)) != rows.dtype:
                    columns[new] = mapped(rows, partial(_cast, new, dtype), dtype)
                    episode.notes.append(f"{new} was cast from {rows.dtype} to {dtype}.")
        optional = [n for n in names if n in episode.optional or n.startswith("info/")]
        episode.optional = frozenset(filter(None, map(names.get, optional)))
        episode.encoded = {new: c for old, c in episode.encoded.items() if (new := names[old])}
        episode.columns = columns

    def check(self, before: Collection[str], after: Collection[str]) -> None:
        """Raise if a name that the user gave is that of no column."""
        for what, given, present in (
            ("columns", self.columns or (), [*before, *FLAGS]),
            ("rename", self.rename, before),
            ("dtypes", self.dtypes, after),
            ("resize", self.resize, after),
            ("roles", self.roles, after),
            ("codecs", self.codecs.keys() - {"*"}, after),
        ):
            for pattern in given:
                exact = present is after
                if not any(n == pattern or (not exact and matches(n, pattern)) for n in present):
                    raise SchemaError(
                        f"{what} names {pattern!r}, but there is no such column. The columns are: "
                        f"{', '.join(present)}."
                    )
        for old, new in self.rename.items():
            if {old, new} & {"reward", HAS_OBSERVATION} or is_action(old) != is_action(new):
                raise UsageError(
                    f"Cannot rename {old!r} to {new!r}: that would change its meaning."
                )

    def environment(self, original: Environment | None) -> Environment | None:
        """The environment, with spaces that describe the chosen columns."""
        if original is None or (self.columns is None and not self.rename and not self.resize):
            return original
        return SpaceChanges(self.new_name, self._new_shape).environment(original)

    def space(self, space: Any, root: str | None = None) -> Any:
        return SpaceChanges(self.new_name, self._new_shape).space(space, root)

    def _new_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*self.resize[name], *shape[2:]) if name in self.resize else shape


def episode_field(episode: Episode, name: str) -> Json:
    """What `where` sees of an episode's record. An import computes only what is asked for."""
    if episode.stored is not None:
        return field_of(episode.stored, name)
    if name == "ending":
        return ending_name(True, *episode.ending)
    if name == "recorded":
        return episode.created and recorded_at(to_microseconds(episode.created))
    return episode.total_reward if name == "return" else getattr(episode, name)


def _resized(name: str, rows: LazyColumn, size: tuple[int, int], nearest: bool) -> LazyColumn:
    column = resized_column(Column(name, rows.dtype, rows.shape[1:]), size)
    step = block_rows(rows)  # Only so many are held at their old size.

    def read(start: int, stop: int) -> Array:
        blocks = (rows[low : min(low + step, stop)] for low in range(start, stop, step))
        return concatenate([resize_rows(size, block, nearest) for block in blocks])

    return Lazy((length(rows), *column.shape), rows.dtype, read)


def recode(episode: Episode, recodings: Mapping[str, Recoding]) -> None:
    """Make an episode that has the target's column names agree with the other sources."""
    for column in describe(episode) if recodings else ():
        if (recoding := recodings.get(column.name)) is not None:
            rows = episode.columns[column.name]
            read = partial(_recoded, recoding, column, rows)
            episode.columns = episode.columns | {column.name: Lazy(rows.shape, rows.dtype, read)}
            how = "numbers of tasks" if recoding.order is None else "order of elements"
            episode.notes.append(f"{column.name} got the {how} that the episodes before it have.")


def _recoded(recoding: Recoding, column: Column, rows: LazyColumn, start: int, stop: int) -> Array:
    row = np.arange(start, stop)
    return recoding.apply(
        rows[start:stop], column.meaning.is_real(row == 0, row == length(rows) - 1)
    )


def _cast(name: str, dtype: np.dtype, values: Array) -> Array:
    return fit(name, values, dtype, rounding=True)


def _within(value: float, low: float | None, high: float | None) -> bool:
    return (low is None or value >= low) and (high is None or value <= high)
