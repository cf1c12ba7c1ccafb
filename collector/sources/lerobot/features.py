"""The one reader of data files, for an import and in place, and which features it leaves out."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from collector._types import Array
from collector.errors import ConversionError
from collector.formats.containers.arrays import NamedArrays
from collector.formats.containers.arrow import (
    STREAM_BUFFER_BYTES,
    UnevenError,
    arrays_of,
    open_arrow,
    parquet_arrays,
)
from collector.formats.containers.lazy import Lazy, LazyColumn, blocks, length, packets_of
from collector.formats.containers.path import SourcePath
from collector.schema.columns import DTYPES, Column, is_under
from collector.sources.lerobot import steps
from collector.sources.lerobot.files import Files, open_parquet
from collector.sources.lerobot.meta import Meta
from collector.sources.source import Options
from collector.storage.pool import concurrently

#: The shapes that a feature's rows have. None stands for several.
_Shapes = set[tuple[int, ...] | None]


class Features:
    """`like` has the features of the data file `first`, which stands for all."""

    def __init__(self, meta: Meta, files: Files, options: Options, first: SourcePath) -> None:
        self._meta, self._options, self.first = meta, options, first
        self.like: dict[str, Column] = {}
        with self.open(first) as arrays:
            self.like = {n: Column(n, c.dtype, c.shape[1:]) for n, c in arrays.columns.items()}
            pictures = {name for name, rows in arrays.columns.items() if packets_of(rows)}
        wanted = self._wanted([*self.like, *arrays.unreadable])
        uneven = self._uneven([n for n in wanted if n in self.like and n not in pictures], files)
        displaced = _displaced(meta, [name for name in self.like if name not in uneven])
        #: Features of which no array can be made, and others that become no column.
        self.unreadable, self.left_out = arrays.unreadable, {*uneven, *displaced}
        self.kept = {
            name: column for name, column in self.like.items() if name not in self.left_out
        }
        reasons = {
            "neither numbers nor text of one shape": self.unreadable,
            "their shape varies": uneven,
            "another feature has their column's name": displaced,
        }
        #: By the reason, those of both kinds that were wanted.
        self.missed = {
            why: missed
            for why, names in reasons.items()
            if (missed := [n for n in names if n in wanted])
        }

    @contextlib.contextmanager
    def open(self, file: SourcePath) -> Iterator[NamedArrays]:
        """All rows of a data file, as columns that are decoded in bounded pieces when sliced."""
        with open_parquet(file, buffer_size=STREAM_BUFFER_BYTES) as reader:
            yield self.read(file, reader)

    def read(
        self,
        file: SourcePath,
        reader: Any,
        fields: Sequence[str] | None = None,
        groups: range | None = None,
    ) -> NamedArrays:
        """The features in these `fields` of an open data file. Row `groups` are read at once.

        A feature that does not open raises only when it is sliced. In the first file, where its
        shape is not known, it is left out unless it is wanted.
        """

        def opened(names: Sequence[str] | None) -> NamedArrays:
            with file.reading(f"column {names[0]!r}" if names and len(names) == 1 else ""):
                if groups is None:
                    return parquet_arrays(file, reader, names)
                return arrays_of(file, reader.read_row_groups(groups, names, use_threads=False))

        try:
            return self.with_shaped_nulls(opened(fields))
        except ConversionError:
            fields = reader.schema_arrow.names if fields is None else fields
        footer, arrays = reader.metadata, NamedArrays()
        rows = sum(footer.row_group(g).num_rows for g in groups) if groups else footer.num_rows
        for field in fields:
            try:
                alone = opened([field])
            except ConversionError as error:
                if not self.like and field in self._wanted(fields):
                    raise
                broken = (c for name, c in self.like.items() if field_of(name, fields) == field)
                alone = NamedArrays({like.name: unreadable(like, rows, error) for like in broken})
            arrays.columns |= alone.columns
            arrays.unreadable += alone.unreadable
        return self.with_shaped_nulls(arrays)

    def with_shaped_nulls(self, arrays: NamedArrays) -> NamedArrays:
        """A file does not show the shape of a feature that is null in all rows that were read."""
        for name, rows in arrays.columns.items():
            like = self.like.get(name)
            if like and (like.shape or like.text) and _is_null(rows):
                arrays.columns[name] = nulls(like, length(rows))
        return arrays

    def _wanted(self, names: Sequence[str]) -> list[str]:
        options = self._options
        return [
            name
            for name, (_, column) in steps.roles(self._meta, names).items()
            if options.wants(column)
            or any(is_under(name_given, column) for name_given in options.columns or ())
        ]

    def _uneven(self, names: Sequence[str], files: Files) -> list[str]:
        """Those whose shape varies, where `info.json` does not say that it is fixed.

        One whose size it leaves open is followed through all files, until it varies. Of any other,
        only the first rows of the first and the last file are compared.
        """
        meta, roles = self._meta, steps.roles(self._meta, names)
        declared = {name: meta.features.get(name, {}) for name in names}
        shapes: dict[str, _Shapes] = {
            name: {self.like[name].shape}
            for name, feature in declared.items()
            if roles[name][1] not in ("action", "reward")
            and (
                steps.may_vary(feature)
                or (self.like[name].shape and str(feature.get("dtype")) not in DTYPES)
            )
        }
        if not shapes:
            return []
        binary = {name for name in shapes if declared[name].get("dtype") == "binary"}
        # Episodes of one task lie together, so the last file is the likeliest to differ.
        *others, last = files.holding_rows()
        waiting, batch = iter(others), list(dict.fromkeys([self.first, last]))
        open_ones = {name for name in shapes if steps.may_vary(declared[name])}
        asked, uneven = {name: name in open_ones for name in shapes}, set[str]()
        while batch and asked:
            tasks = [(file, asked) for file in batch]
            for found in concurrently([meta.folder.folder], _shapes_in, tasks):
                for name, seen in found.items():
                    shapes[name] |= seen
            uneven = {name for name, seen in shapes.items() if len(seen) > 1}
            # These are serialised objects then, also those whose lengths happen to agree.
            uneven |= binary if binary & uneven else set()
            asked = dict.fromkeys(open_ones - uneven, True)
            batch = list(islice(waiting, meta.folder.folder.concurrency))
        return [name for name in shapes if name in uneven]


def nulls(like: Column, rows: int) -> LazyColumn:
    def read(start: int, stop: int) -> Array:
        return np.ma.masked_array(np.zeros((stop - start, *like.shape), like.dtype), True)

    return Lazy((rows, *like.shape), like.dtype, read)


def field_of(name: str, fields: Sequence[str]) -> str:
    """The file's top-level column that holds a feature, which may be part of a struct."""
    return name if name in fields else name.split("/")[0]


def unreadable(like: Column, rows: int, error: ConversionError) -> LazyColumn:
    def read(start: int, stop: int) -> Array:
        raise ConversionError(*error.args) from error.__cause__

    return Lazy((rows, *like.shape), like.dtype, read)


def _is_null(rows: LazyColumn) -> bool:
    if rows.dtype != np.float64 or rows.shape[1:]:
        return False
    return all(np.ma.getmaskarray(block).all() for _, block in blocks(rows))


def _shapes_in(task: tuple[SourcePath, dict[str, bool]]) -> dict[str, _Shapes]:
    """For each feature, whether to read all of its rows. Damage is left for a read to report."""
    (file, asked), found = task, dict[str, _Shapes]()
    fields = [*asked, *(name.split("/")[0] for name in asked)]
    with contextlib.suppress(ConversionError), open_arrow(file, fields) as arrays:
        for name in asked.keys() & arrays.columns.keys():
            rows, seen = arrays.columns[name], found.setdefault(name, set())
            try:
                if not _is_null(rows):
                    read = islice(blocks(rows), None if asked[name] else 1)
                    seen |= {block.shape[1:] for _, block in read}
            except ConversionError as error:
                seen |= {None} if isinstance(error.__cause__, UnevenError) else set()
    return found


def _displaced(meta: Meta, names: Sequence[str]) -> list[str]:
    """Such as `success`, beside `next.success`."""
    roles = steps.roles(meta, names)
    taken = {column for role, column in roles.values() if role != "infos"}
    return [name for name, (role, column) in roles.items() if role == "infos" and column in taken]
