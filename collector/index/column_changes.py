"""The arguments `rename=`, `roles=`, `resize=`, `widen=` and `dtypes=`, and shards under them."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from collector import _args
from collector._types import Array
from collector.errors import SchemaError, UsageError
from collector.formats.frames.reader import FrameReader
from collector.formats.frames.resize import Sizes, chosen_sizes, resize_rows, resized_column
from collector.formats.shard import Shard
from collector.index.index import ShardSet
from collector.schema.changed_spaces import SpaceChanges
from collector.schema.columns import FLAGS, HAS_OBSERVATION, Column, check_columns, is_under
from collector.schema.environment import Environment
from collector.schema.meaning import Roles, chosen_roles, with_words
from collector.schema.values import chosen_dtypes, fit
from collector.storage.column_reader import ColumnReader
from collector.storage.converting_reader import ConvertingReader

_MAX_WIDTH = 2**20


def chosen_names(rename: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(rename, Mapping | None):
        raise UsageError(f"rename must map old names to new ones, got {rename!r}.")
    _args.names("rename", [*(rename or {}), *(rename or {}).values()])
    return dict(rename or {})


def renamed(name: str, rename: Mapping[str, str]) -> str:
    """A key of `rename` is a column, or a group that columns are nested in."""
    for old, new in rename.items():
        if is_under(name, old):
            return new + name[len(old) :]
    return name


class ColumnChanges(NamedTuple):
    """`rename` applies first, so the others have the new names."""

    rename: Mapping[str, str]
    resize: Mapping[str, tuple[int, int]]
    widen: Mapping[str, int]
    roles: Mapping[str, tuple[str, ...]]
    #: By their names, so that all of this is JSON.
    dtypes: Mapping[str, str] = {}

    @classmethod
    def chosen(
        cls,
        rename: Mapping[str, str] | None,
        resize: Sizes,
        widen: Mapping[str, int] | None,
        roles: Roles,
        dtypes: Mapping[str, Any] | None = None,
    ) -> "ColumnChanges | None":
        """Check the arguments. None if they change nothing."""
        if not isinstance(widen, Mapping | None):
            raise UsageError(f"widen must be a dict such as {{'action': 8}}, got {widen!r}.")
        widths = {
            name: _args.whole_number(f"widen[{name!r}]", width, 1, _MAX_WIDTH)
            for name, width in (widen or {}).items()
        }
        types = {name: dtype.name for name, dtype in chosen_dtypes(dtypes).items()}
        changes = cls(
            chosen_names(rename), chosen_sizes(resize), widths, chosen_roles(roles), types
        )
        named = {*changes.rename, *changes.rename.values(), *widths, *types}
        if fixed := named & {*FLAGS, HAS_OBSERVATION}:
            raise UsageError(f"The flag {min(fixed)!r} cannot be renamed or changed. Leave it out.")
        return changes if any(changes) else None

    def check(self, where: str, stored: Collection[str]) -> None:
        """Raise if an argument names none of the `stored` columns."""
        shown = [renamed(name, self.rename) for name in stored]
        groups = {name[:at] for name in stored for at, sign in enumerate(name) if sign == "/"}
        for what, given in zip(self._fields, self, strict=True):
            present = stored if what == "rename" else shown
            for name in given:
                if name not in present and not (what == "rename" and name in groups):
                    order = " rename applies first." if name in stored else ""
                    raise SchemaError(
                        f"{what} names {name!r}, but {where} has no such column. Its columns are: "
                        f"{', '.join(present)}.{order}"
                    )

    def of_only(self, stored: Collection[str]) -> "ColumnChanges | None":
        """Those that concern these columns."""
        rename = {k: v for k, v in self.rename.items() if any(is_under(n, k) for n in stored)}
        shown = {renamed(name, rename) for name in stored}
        others: list[Any] = [{k: v for k, v in given.items() if k in shown} for given in self[1:]]
        changes = ColumnChanges(rename, *others)
        return changes if any(changes) else None

    def column(self, stored: Column) -> Column:
        column = stored.renamed(renamed(stored.name, self.rename))
        if words := self.roles.get(column.name):
            column = replace(column, meaning=with_words(column.meaning, words))
        if size := self.resize.get(column.name):
            column = resized_column(column, size)
        if width := self.widen.get(column.name):
            if column.text or (column.shape or (1,))[-1] > width:
                raise SchemaError(
                    f"widen gives {column.name!r} a last axis of {width}, but it is {column}. It "
                    f"only adds zeros to numbers: choose a width that is large enough."
                )
            column = replace(column, shape=(*column.shape[:-1], width))
        if dtype := self.dtypes.get(column.name):
            if column.text or np.dtype(dtype).kind == "U":
                raise SchemaError(f"dtypes changes only numbers, and {column.name!r} is {column}.")
            column = replace(column, dtype=np.dtype(dtype))
        return column

    def environment(self, original: Environment | None) -> Environment | None:
        def new_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
            return (
                self._replace(rename={}, dtypes={})
                .column(Column(name, np.dtype(float), shape))
                .shape
            )

        changes = SpaceChanges(lambda name: renamed(name, self.rename), new_shape)
        return original and changes.environment(original)

    def reader(self, reader: ColumnReader, column: Column) -> ColumnReader:
        if (size := self.resize.get(column.name)) and size != reader.column.shape[:2]:
            resized, nearest = resized_column(reader.column, size), column.meaning.measured
            if isinstance(reader, FrameReader):
                reader = reader.resized(resized, nearest)
            else:
                scale = functools.partial(resize_rows, size, nearest=nearest)
                reader = ConvertingReader(reader, resized, scale)
        if reader.column.shape != column.shape:
            wide = replace(column, dtype=reader.column.dtype)
            reader = ConvertingReader(reader, wide, functools.partial(_widened, column.shape))
        if reader.column.dtype != column.dtype:
            convert = functools.partial(fit, column.name, dtype=column.dtype, rounding=True)
            reader = ConvertingReader(reader, column, convert)
        return reader


def _widened(shape: tuple[int, ...], rows: Array) -> Array:
    rows = rows.reshape(len(rows), *shape[:-1], -1)
    out = np.zeros((len(rows), *shape), rows.dtype)
    out[..., : rows.shape[-1]] = rows
    return out


class ChangedShards:
    """Makes each shard's changed form once, and lets those with equal columns share them."""

    def __init__(self, changes: ColumnChanges) -> None:
        self.changes = changes
        self._columns: dict[tuple[Column, ...], tuple[Column, ...]] = {}
        #: What `of_set` has made since `forget_unused`, and before that.
        self._made: dict[Any, Any] = {}
        self._earlier: dict[Any, Any] = {}

    def of_set(self, stored: ShardSet) -> ShardSet:
        for shard in stored.shards:
            if shard not in self._made:
                self._made[shard] = self._earlier.get(shard) or self.of(shard)
        shards = [self._made[shard] for shard in stored.shards]
        changed = self._earlier.get(stored) or ShardSet(shards, stored.shard_runs, stored.losses)
        return cast(ShardSet, self._made.setdefault(stored, changed))

    def forget_unused(self) -> None:
        self._made, self._earlier = {}, self._made

    def of(self, shard: Shard) -> Shard:
        if isinstance(shard, ChangedShard) and shard.changes is self.changes:
            return shard
        if (columns := self._columns.get(shard.columns)) is None:
            columns = tuple(map(self.changes.column, shard.columns))
            check_columns(columns)
            self._columns[shard.columns] = columns
        return ChangedShard(shard, columns, self.changes)

    def stored_names(self) -> list[str]:
        return list(dict.fromkeys(column.name for own in self._columns for column in own))


class ChangedShard(Shard):
    def __init__(self, stored: Shard, columns: tuple[Column, ...], changes: ColumnChanges) -> None:
        super().__init__(
            stored.folder, stored.name, stored.format, stored.size, columns, stored.parts
        )
        self._stored, self.changes = stored, changes
        if changes.widen or stored.widths:
            self.widths = {
                new.name: stored.widths.get(old.name) or (old.shape or (1,))[-1]
                for new, old in zip(columns, stored.columns, strict=True)
                if new.name in changes.widen or old.name in stored.widths
            }
        self.version, self.replaces = stored.version, stored.replaces

    def stored_bytes(self, name: str) -> int:
        pairs = zip(self.columns, self._stored.columns, strict=True)
        return sum(self._stored.stored_bytes(old.name) for new, old in pairs if new.name == name)

    def _open_column(self, index: int) -> ColumnReader | None:
        reader = self._stored.reader(self._stored.columns[index].name)
        return None if reader is None else self.changes.reader(reader, self.columns[index])
