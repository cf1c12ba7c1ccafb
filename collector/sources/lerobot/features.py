"""Which features of the data files become columns, and which are left out."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from collector._types import Array
from collector.errors import ConversionError
from collector.formats.containers.arrays import NamedArrays
from collector.formats.containers.arrow import UnevenError, open_arrow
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
        """A data file, without the features that are not wanted and do not open."""

        def opens(name: str) -> bool:
            with contextlib.suppress(ConversionError), open_arrow(file, [name]):
                return True
            return False

        with contextlib.ExitStack() as stack:
            try:
                arrays = stack.enter_context(open_arrow(file))
            except ConversionError:
                wanted = self._wanted(names := _fields_of(file))
                sound = [name for name in names if name in wanted or opens(name)]
                arrays = stack.enter_context(open_arrow(file, sound))
            # A file does not show the shape of a feature that is null in all of its rows.
            for name, rows in arrays.columns.items():
                like = self.like.get(name)
                if like and (like.shape or like.text) and _is_null(rows):
                    arrays.columns[name] = nulls(like, length(rows))
            yield arrays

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


def _fields_of(file: SourcePath) -> list[str]:
    with open_parquet(file) as reader:
        return list(reader.schema_arrow.names)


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
