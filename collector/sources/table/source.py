"""Any table of steps: Parquet, Arrow, CSV, JSON Lines, or flat arrays in npz or HDF5."""

import fnmatch
import itertools
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, closing

import numpy as np

from collector._types import Array
from collector.errors import ConversionError
from collector.formats.containers.arrays import PICKLE_ADVICE, NamedArrays, OpenFiles, left_out
from collector.formats.containers.arrow import open_arrow
from collector.formats.containers.lazy import (
    Columns,
    Lazy,
    LazyColumn,
    join,
    length,
    packets_of,
    view,
    zeros,
)
from collector.formats.containers.path import SourcePath
from collector.formats.containers.spool import Spool
from collector.sources.align import ALIGNMENTS, SHIFTS, Steps, align
from collector.sources.flat import cut, open_flat
from collector.sources.imitation import is_datasets_folder
from collector.sources.importer import Importer, Probe
from collector.sources.source import Episode, Episodes, Options, Source
from collector.sources.table.boundaries import Boundaries
from collector.sources.table.mapping import ROLES, ColumnRoles, fold, patterns
from collector.sources.table.text import TextTable, text_suffix

_ARROW = (".parquet", ".pq", ".arrow", ".feather")
_FLAT = (".npz", ".h5", ".hdf5", ".hdf")
_STREAMS = {"env", "env_id", "env_idx", "env_index", "agent", "agent_id", "worker", "worker_id"}


def table_files(location: SourcePath) -> list[SourcePath]:
    """The file itself, or a folder's files of the kind that is likeliest to be the table."""
    if not location.is_folder():
        return [location]
    files = [file for file in location.files() if not file.name.startswith("_")]
    kinds = (_ARROW, _FLAT, (".csv", ".tsv"), (".jsonl", ".ndjson"))
    found = ([f for f in files if (text_suffix(f) or f.suffix) in kind] for kind in kinds)
    return next(filter(None, found), [])


def passed_over(folder: SourcePath, read: Sequence[SourcePath]) -> list[str]:
    """The notes for all else in a folder: one for each suffix, so that no kind hides another."""
    taken = {file.name for file in read}
    kinds: dict[str, list[str]] = {}
    for file in folder.files():
        if file.name not in taken:
            kinds.setdefault(file.suffix, []).append(file.name)
    notes = [n for names in kinds.values() for n in left_out(names, "files that were not read")]
    below = [subfolder.name for subfolder in folder.folders()]
    return notes + left_out(below, "subfolders, which are not searched")


def _open(file: SourcePath) -> AbstractContextManager[NamedArrays]:
    is_arrow = file.suffix in _ARROW or file.head(6).startswith((b"PAR1", b"ARROW1"))
    return open_arrow(file) if is_arrow else open_flat(file, cameras=True)


class Table(Source):
    uses = ("alignment", "mapping", "boundaries", "decimal")

    def __init__(self, location: SourcePath, options: Options) -> None:
        if options.alignment is None:
            choices = "; ".join(f"{name} ({meaning})" for name, meaning in ALIGNMENTS.items())
            raise ConversionError(
                f"{location} is a table of steps, which does not say how its actions line up "
                f"with its observations. Say so with --alignment (alignment=): {choices}."
            )
        super().__init__(location, "table", SHIFTS[options.alignment])
        self._alignment, self._options = options.alignment, options
        self._problems: dict[str, str] = {}
        self._pickled: list[str] = []
        with ExitStack() as self._stack:
            self._scan(location)
            self._stack = self._stack.pop_all()

    def close(self) -> None:
        self._stack.close()

    def _scan(self, location: SourcePath) -> None:
        files = table_files(location)
        if not files:
            raise ConversionError(
                f"{location} holds no Parquet, CSV, JSON Lines, npz or HDF5 file."
            )
        if files[0] != location:
            self.notes += passed_over(location, files)
        is_text = text_suffix(files[0]) is not None
        table, file_starts = self._read_text(files) if is_text else self._read_arrays(files)
        if not table:
            raise ConversionError(f"{location} has no rows.")
        try:
            self._parts = parts = ColumnRoles(table, self._options.mapping or {}, self.name)
            if not parts.observations():
                raise ConversionError(
                    f"{location} has no observation. Name its column with --map observ=COLUMN."
                )
        except ConversionError as error:
            if self._pickled:
                pickled = ", ".join(self._pickled)
                raise ConversionError(f"{error} Pickled: {pickled}. {PICKLE_ADVICE}") from None
            raise
        for name in itertools.chain(*parts.sources.values()):
            if name in self._problems:
                raise ConversionError(self._problems[name])
        spanning = files[0].suffix in _ARROW  # such a folder is one table, as in pyarrow
        self._bounds = Boundaries(parts, self._options, self.name, file_starts, spanning)
        self._check_streams(table)
        self.notes += parts.notes + self._bounds.notes
        if not self._bounds.has_next:
            following = [parts.sources[p][0] for p in parts.sources if p.startswith("next/")]
            self.notes += left_out(following, "next observations that give no final one")
        if is_text:  # these columns are cheap to read twice: find empty cells before writing
            for episode in self.episodes():
                for _ in episode.chunks():
                    pass

    def _read_text(self, files: list[SourcePath]) -> tuple[Columns, list[int]]:
        stated = (self._options.mapping or {}).get("episode")
        keys = ROLES["episode"] if stated is None else patterns(stated)
        text = TextTable(
            files,
            self._stack.enter_context(closing(Spool())),
            self._options.decimal,
            lambda name: any(fnmatch.fnmatchcase(fold(name), fold(key)) for key in keys),
        )
        self._problems = text.problems
        self.notes += text.notes
        return text.columns, text.file_starts

    def _read_arrays(self, files: list[SourcePath]) -> tuple[Columns, list[int]]:
        opened = self._stack.enter_context(closing(OpenFiles(_open)))
        pieces: list[Columns] = []
        for file in files:
            arrays = opened.arrays(file)
            self._pickled = self._pickled or arrays.pickled
            columns, uneven = self._even(opened.columns(file))
            notes = arrays.notes() + left_out([*arrays.scalars, *uneven], "not one value a step")
            self.notes += [note for note in notes if note not in self.notes]
            if not columns and arrays.pickled:
                raise ConversionError(f"{file} holds only pickled objects. {PICKLE_ADVICE}")
            if not any(map(length, columns.values())):
                continue
            first = pieces[0] if pieces else columns
            for name in first.keys() | columns.keys():
                one, other = (
                    c[name].shape[1:] if name in c else "missing" for c in (columns, first)
                )
                if one != other:
                    raise ConversionError(
                        f"{file}: column {name!r} is {one}, but {other} in {files[0]}. Convert "
                        "files with different columns separately."
                    )
            pieces.append(columns)
        if not pieces:
            return {}, []
        sizes = [length(next(iter(columns.values()))) for columns in pieces]
        table = {name: join(*(columns[name] for columns in pieces)) for name in pieces[0]}
        return table, [0, *itertools.accumulate(sizes)][:-1]

    def _even(self, columns: Columns) -> tuple[Columns, list[str]]:
        """The columns that have a value for each row, and the names of the others."""
        sizes = Counter(map(length, columns.values()))
        stated = patterns((self._options.mapping or {}).get("action", ROLES["action"]))
        actions = [length(column) for name, column in columns.items() if fold(name) in stated]
        rows = actions[0] if actions else max(sizes, key=lambda n: (sizes[n], n), default=0)
        if self._alignment == "from-final" and rows + 1 in sizes:
            # One episode with T+1 observations beside T actions: give the rest a closing row.
            short = {n: join(c, zeros(c)) for n, c in columns.items() if length(c) == rows}
            columns, rows = columns | short, rows + 1
        elif rows + 1 in sizes:
            name = next(name for name, column in columns.items() if length(column) == rows + 1)
            raise ConversionError(
                f"{self.name}: {name!r} has {rows + 1} rows beside {rows} actions, so it holds a "
                "final observation. Read it with --alignment from-final."
            )
        even = {name: column for name, column in columns.items() if length(column) == rows}
        return even, [name for name in columns if name not in even]

    def _check_streams(self, table: Columns) -> None:
        """Rows of parallel environments, taken as one stream, would make false transitions."""
        if "episode" in (self._options.mapping or {}):
            return
        for part, names in self._parts.sources.items():
            if fold(names[0]) in _STREAMS and len(table[names[0]].shape) == 1:
                for start, stop in zip(self._bounds.starts, self._bounds.stops, strict=True):
                    values = view(self._parts.columns[part], start, stop)[0:1000]
                    if values.dtype.kind != "f" and (values != values[0]).any():
                        key = ",".join([names[0], *self._parts.sources.get("episode", ())])
                        raise ConversionError(
                            f"{self.name}: {names[0]!r} changes within an episode. If it tells "
                            f"parallel environments apart, pass --map episode={key} --boundaries "
                            "flags; if not, state the episode column with --map episode=COLUMN."
                        )

    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        bounds, columns, names = self._bounds, self._parts.columns, self._parts.observations()
        steps = Steps(
            {name: columns[name] for name in names},
            {
                name: column
                for name, column in columns.items()
                if name.partition("/")[0] == "action"
            },
            columns.get("reward"),
            {name: column for name, column in columns.items() if name.startswith("info/")},
            final={name: columns[f"next/{name}"] for name in names} if bounds.has_next else None,
        )
        if "has_observation" in columns:
            steps.infos["has_observation"] = columns["has_observation"]
        for position, (first, end) in enumerate(zip(bounds.starts, bounds.stops, strict=True)):
            label = f"{self.name}, the episode from row {bounds.row_number(first)}"
            notes: list[str] = []
            aligned = align(cut(steps, int(first), int(end)), self._alignment, label, notes)
            filled: Columns = {
                name: without_empty_cells(name, rows, label, name in names, self.notes)
                for name, rows in aligned.items()
            }
            yield Episode(filled, position, label, bounds.ending(position), notes)


def without_empty_cells(
    name: str, column: LazyColumn, label: str, is_observation: bool, notes: list[str]
) -> Lazy:
    """Fillers are gone by now, so a cell that is still empty is a missing value."""

    def read(start: int, stop: int) -> Array:
        values = column[start:stop]
        if not np.ma.is_masked(values):
            return np.ma.getdata(values)
        if column.dtype.kind == "U":
            return np.ma.filled(values, "")
        if not (name.startswith("info/") or (is_observation and values.dtype.kind == "f")):
            row = start + int(np.argwhere(np.ma.getmaskarray(values))[0][0])
            raise ConversionError(
                f"{label}: {name!r} is empty in step {row} of {length(column) - 1}. Fill it "
                "in; if each episode's first or last row is empty there, --alignment is wrong."
            )
        note = f"Empty cells of {name!r} are stored as {'NaN' if is_observation else 'zero'}."
        notes.extend([note] * (note not in notes))
        return np.ma.filled(values, np.nan if is_observation else 0)

    filled = Lazy(column.shape, column.dtype, read, packets_of(column))
    filled.meaning = column.meaning if isinstance(column, Lazy) else None
    return filled


def _detect(probe: Probe) -> bool:
    if probe.file is None:
        return is_datasets_folder(probe) or bool(table_files(probe.path))
    return bool(text_suffix(probe.file) or probe.container)


IMPORTERS = (Importer("table", _detect, Table),)
