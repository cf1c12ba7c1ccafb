"""CSV and JSON Lines as people save them, parsed once into spooled columns."""

import csv
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from collector._types import Array
from collector.errors import ConversionError
from collector.exchange.importers.table import cells
from collector.formats.containers.lazy import Lazy, LazyColumn, join
from collector.formats.containers.path import SourcePath
from collector.formats.containers.spool import Spool

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
_JSON = (".jsonl", ".ndjson", ".json")
_CSV = (".csv", ".tsv", ".txt")
#: Tried in this order, unless a byte order mark names the encoding.
_ENCODINGS = ("utf-8", "windows-1252")
_BATCH_CHARACTERS = 1 << 20
_COMMENTS = ("#", "//", "```")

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
        self.notes: list[str] = []
        self.file_starts: list[int] = []
        self._spool, self._is_key, self._rows = spool, is_key, 0
        self._columns: dict[str, _TextColumn] = {}
        for file in files:
            self.file_starts.append(self._rows)
            is_json = text_suffix(file) in _JSON
            sign = "." if is_json else decimal
            with _open(file, self.notes) as text, file.reading():
                for batch in _json(file, text) if is_json else _csv(file, text, self.notes):
                    sample = [cell for column in batch[0].values() for cell in column[:200]]
                    sign = sign or cells.decimal_sign(sample)
                    self._add(file, batch, sign)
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
def _open(file: SourcePath, notes: list[str]) -> Iterator[IO[str]]:
    from bs4 import UnicodeDammit
    from fsspec.compression import compr

    with ExitStack() as stack:
        with file.reading():
            raw = stack.enter_context(file.open())
            if file.suffix in _COMPRESSIONS:
                raw = stack.enter_context(compr[_COMPRESSIONS[file.suffix]](raw, mode="rb"))
            sample = next((block for block in _blocks(raw) if not block.isascii()), b"\n")
            encoding = UnicodeDammit(sample, user_encodings=_ENCODINGS).original_encoding
            raw.seek(0)
        if encoding == "windows-1252":
            notes.append(f"{file} is not UTF-8, so its text was read as Windows-1252.")
        text = io.TextIOWrapper(raw, encoding, newline="")
        if text.read(1) != "\N{BYTE ORDER MARK}":
            text.seek(0)
        yield text


def _blocks(raw: IO[bytes]) -> Iterator[bytes]:
    """Yield about a MiB at a time, without ending inside a character."""
    while block := bytearray(raw.read(1 << 20)):
        while block[-1] > 127 and (more := raw.read(4)):
            block += more
        yield bytes(block)


def _is_blank(row: list[str]) -> bool:
    return not any(map(str.strip, row))


def _layout(file: SourcePath, head: list[str]) -> tuple[str, int]:
    """The separator, and how many records stand above the header."""
    stated = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.I) if head else None
    best = None
    for separator in stated[1] if stated else "\t;,| ":
        rows = list(csv.reader(head, delimiter=separator, skipinitialspace=True))
        data = [i for i, row in enumerate(rows) if len(row) > 1 and _has_numbers(row)]
        if not data:
            continue
        width = Counter(len(rows[i]) for i in data).most_common(1)[0][0]
        # The header is the fullest row without numbers above the first full row that has some.
        full = [i for i in data if len(rows[i]) == width]
        most = max(sum(map(bool, rows[i])) for i in full)
        first = next(i for i in full if 2 * sum(map(bool, rows[i])) > most)
        above = [i for i in range(first) if abs(len(rows[i]) - width) <= 1]
        named = {i: len({c.strip() for c in rows[i] if c.strip()}) for i in above}
        named = {i: count for i, count in named.items() if count > 1}
        # Some names may be numbers, as pandas gives the columns of an array.
        pairs = zip(rows[first], rows[full[-1]], strict=True)
        if not named and any(_is_name(a) and cells.is_number(b) for a, b in pairs):
            named = {first: width}
        if named and (best is None or (width > best[0] and separator != " ")):
            best = width, separator, max(named, key=lambda i: (named[i], i))
    if best is None:
        raise ConversionError(
            f"{file} has no table: it needs a row of column names, and below it a row for each "
            "step, separated by commas, semicolons or tabs."
        )
    return best[1:]


def _is_name(cell: str) -> bool:
    return not (cells.is_empty(cell) or cells.is_number(cell))


def _has_numbers(row: list[str]) -> bool:
    return not row[0].startswith(_COMMENTS) and sum(map(cells.is_number, row[:64])) >= 1


def _csv(file: SourcePath, text: IO[str], notes: list[str]) -> Iterator[_Batch]:
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 28))
    head = list(itertools.islice(text, 200))
    separator, above = _layout(file, head)
    lines = (line.replace("\0", "") for line in itertools.chain(head, text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    if any(not _is_blank(row) for row in list(itertools.islice(reader, above))):
        notes.append(f"Not carried: the lines above the column names in {file}.")
    header = next(reader)
    if header[0].startswith("#"):  # as np.savetxt writes it
        header = (
            header[1:] if header[0] == "#" and separator == " " else [header[0][1:], *header[1:]]
        )
    names = [cells.composed(name) or f"Unnamed: {i}" for i, name in enumerate(header)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ConversionError(f"{file} has two columns named {twice[0]!r}. Rename one of them.")
    needed = max(i for i, name in enumerate(header) if name.strip()) + 1
    rows: list[list[str]] = []
    numbers: list[int] = []
    size = 0
    for row in reader:
        if _is_blank(row) or row == header or row[0].startswith(_COMMENTS):
            continue
        if len(row) != len(names):
            if len(row) < needed or not _is_blank(row[len(names) :]):
                raise ConversionError(
                    f"{file}, line {reader.line_num} has {len(row)} fields, but there are "
                    f"{len(names)} column names. Complete or remove that line."
                )
            row = (row + [""] * len(names))[: len(names)]
        rows.append(row)
        numbers.append(reader.line_num)
        size += sum(map(len, row)) + 4 * len(row)
        if size > _BATCH_CHARACTERS:
            yield dict(zip(names, zip(*rows, strict=True), strict=True)), numbers
            rows, numbers, size = [], [], 0
    if rows:
        yield dict(zip(names, zip(*rows, strict=True), strict=True)), numbers


def _records(file: SourcePath, text: IO[str]) -> Iterator[tuple[Any, int, int]]:
    """Each record with its line and size: one a line, or the items of one array."""
    decoder = json.JSONDecoder()
    between = re.compile(r"(?:[\s,\[\]]+|(?:#|//|```)[^\r\n]*[\r\n])*")
    buffer, at, line, ended = "", 0, 1, False
    while True:
        start = match.end() if (match := between.match(buffer, at)) else at
        try:
            record, end = decoder.raw_decode(buffer, start)
        except json.JSONDecodeError as error:
            if not ended and (error.pos > len(buffer) - 4096 or "Unterminated" in error.msg):
                more = text.read(max(_BATCH_CHARACTERS, len(buffer) - at))
                buffer, at, ended = buffer[at:] + (more or "\n"), 0, not more
                continue
            if start == len(buffer):
                return
            line += buffer.count("\n", at, min(error.pos, len(buffer.rstrip())))
            raise ConversionError(
                f"{file}, line {line} is not JSON ({error.msg}). Complete or remove that line."
            ) from None
        line += buffer.count("\n", at, start)
        if not isinstance(record, dict):
            raise ConversionError(f"{file}, line {line}: each step must be a JSON object.")
        yield record, line, end - start
        line, at = line + buffer.count("\n", start, end), end


def _flat(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def _json(file: SourcePath, text: IO[str]) -> Iterator[_Batch]:
    def batch() -> _Batch:
        names = dict.fromkeys(name for row in rows for name in row)
        return {name: [row.get(name) for row in rows] for name in names}, lines

    rows: list[dict[str, Any]] = []
    lines: list[int] = []
    size = 0
    for record, line, characters in _records(file, text):
        rows.append(dict(_flat(record)))
        lines.append(line)
        size += characters
        if size > _BATCH_CHARACTERS:
            yield batch()
            rows, lines, size = [], [], 0
    if rows:
        yield batch()
