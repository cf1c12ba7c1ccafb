"""CSV and JSON Lines as people save them, parsed once into spooled columns."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from collector._types import Array
from collector.formats.containers.lazy import Lazy, LazyColumn, join
from collector.formats.containers.path import SourcePath
from collector.formats.containers.spool import Spool
from collector.formats.containers.text import decoded, lines_of
from collector.sources.table import cells
from collector.sources.table.csv_rows import CsvRows
from collector.sources.table.json_rows import json_rows
from collector.sources.table.line_counts import LineCounts

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
_JSON = (".jsonl", ".ndjson", ".json")
_CSV = (".csv", ".tsv", ".txt")
_READ_BYTES = 1 << 18
_BATCH_CHARACTERS = 1 << 20

_Batch = tuple[dict[str, Sequence[Any]], list[int]]  # cells by column, and each row's line


def text_suffix(file: SourcePath) -> str | None:
    """`.csv` for `steps.csv` and `steps.csv.gz`; None for what is no text table."""
    name = file.name.lower()
    name = name.removesuffix(file.suffix) if file.suffix in _COMPRESSIONS else name
    return next((suffix for suffix in (*_JSON, *_CSV) if name.endswith(suffix)), None)


@dataclass
class _TextColumn:
    """`pieces` has a number for each run of empty cells. A `problem` matters only if it is read."""

    pieces: list[LazyColumn | int] = field(default_factory=list)
    is_text: bool | None = None
    shape: tuple[int, ...] | None = None
    problem: str | None = None


class TextTable:
    """The rows of one or more files. Columns for which `is_key` holds are kept as text."""

    def __init__(
        self,
        files: Sequence[SourcePath],
        spool: Spool,
        decimal: str | None,
        is_key: Callable[[str], bool],
    ) -> None:
        self.file_starts: list[int] = []
        self._spool, self._is_key, self._rows = spool, is_key, 0
        self._columns: dict[str, _TextColumn] = {}
        counts = LineCounts()
        for file in files:
            self.file_starts.append(self._rows)
            is_json = text_suffix(file) in _JSON
            sign = "." if is_json else decimal
            with _open(file) as text:
                for batch in (_json if is_json else _csv)(file, text, counts):
                    sample = [cell for column in batch[0].values() for cell in column[:200]]
                    sign = sign or cells.decimal_sign(sample)
                    self._add(file, batch, sign)
        self.notes = counts.notes()
        self.problems = {name: c.problem for name, c in self._columns.items() if c.problem}
        self.columns = {name: self._joined(column) for name, column in self._columns.items()}

    def _add(self, file: SourcePath, batch: _Batch, decimal: str | None) -> None:
        found, lines = batch
        for name in found:
            self._columns.setdefault(name, _TextColumn([self._rows]))
        for name, column in self._columns.items():
            values = None
            if name in found and not column.problem:
                try:
                    values = self._parse(name, column, found[name], decimal)
                except cells.CellError as error:
                    value = repr(found[name][error.index])
                    column.problem = (
                        f"{file}, line {lines[error.index]}, column {name!r}: "
                        f"{value if len(value) < 60 else value[:56] + '...'} {error}. Correct it, "
                        "or leave the column out by naming the others with --map."
                    )
            column.pieces.append(len(lines) if values is None else self._spool.keep(values))
        self._rows += len(lines)

    def _parse(
        self, name: str, column: _TextColumn, values: Sequence[Any], decimal: str | None
    ) -> Array | None:
        if column.is_text is None:
            filled = list(itertools.islice((v for v in values if not cells.is_empty(v)), 100))
            if not filled:
                return None
            numbers = sum(map(cells.is_number, filled))
            column.is_text = self._is_key(name) or 2 * numbers < len(filled)
        array = cells.as_text(values) if column.is_text else cells.as_numbers(values, decimal)
        if array is not None:
            column.shape = array.shape[1:] if column.shape is None else column.shape
            if array.shape[1:] != column.shape:
                raise cells.CellError(
                    0, f"does not have the shape {column.shape} of the rows above"
                )
        return array

    def _joined(self, column: _TextColumn) -> LazyColumn:
        like = next((piece for piece in column.pieces if not isinstance(piece, int)), None)
        if like is None:
            return _empty(self._rows, (), np.dtype(np.float64))
        shape, dtype = like.shape[1:], like.dtype
        return join(*(_empty(p, shape, dtype) if isinstance(p, int) else p for p in column.pieces))


def _empty(rows: int, shape: tuple[int, ...], dtype: np.dtype) -> LazyColumn:
    return Lazy(
        (rows, *shape),
        dtype,
        lambda a, b: np.ma.masked_array(np.zeros((b - a, *shape), dtype), True),
    )


@contextmanager
def _open(file: SourcePath) -> Iterator[Iterator[str]]:
    """Gives the file's text, in pieces."""
    from fsspec.compression import compr

    with file.reading(), ExitStack() as stack:
        raw = stack.enter_context(file.open())
        if file.suffix in _COMPRESSIONS:
            raw = stack.enter_context(compr[_COMPRESSIONS[file.suffix]](raw, mode="rb"))
        yield decoded(iter(lambda: raw.read(_READ_BYTES), b""), file.encoding, file)


def _csv(file: SourcePath, text: Iterator[str], counts: LineCounts) -> Iterator[_Batch]:
    table = CsvRows(file, lines_of(text), counts)
    sized = ((row, line, sum(map(len, row)) + 4 * len(row)) for row, line in table)
    for rows, lines in _batches(sized):
        yield dict(zip(table.names, zip(*rows, strict=True), strict=True)), lines


def _json(file: SourcePath, text: Iterator[str], counts: LineCounts) -> Iterator[_Batch]:
    for rows, lines in _batches(json_rows(file, text, counts)):
        names = dict.fromkeys(name for row in rows for name in row)
        yield {name: [row.get(name) for row in rows] for name in names}, lines


def _batches(sized: Iterator[tuple[Any, int, int]]) -> Iterator[tuple[list[Any], list[int]]]:
    """Group rows, each given with its line and its size."""
    rows, lines, total = [], [], 0
    for row, line, size in sized:
        rows.append(row)
        lines.append(line)
        total += size
        if total > _BATCH_CHARACTERS:
            yield rows, lines
            rows, lines, total = [], [], 0
    if rows:
        yield rows, lines
