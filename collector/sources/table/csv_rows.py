"""The rows of a CSV file, told from its titles, comments and repeated headers."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator

from collector.errors import ConversionError
from collector.formats.containers.path import SourcePath
from collector.sources.table import cells, line_counts
from collector.sources.table.line_counts import COMMENTS, LineCounts

_HEAD_LINES = 200
#: A spreadsheet's error value in any language, such as #N/A, #DIV/0!, #NAME? or #NV, or the ####
#: of a column that is too narrow.
_ERROR_VALUE = re.compile(r"#(N/?[ABDV]|[^\s!?]+[!?]|#{2,})\s*")


class CsvRows:
    """`names` are the columns. Iterating gives each step's cells and its line."""

    def __init__(self, file: SourcePath, lines: Iterator[str], counts: LineCounts) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 1 << 28))
        self._file, self._counts = file, counts
        head = list(itertools.islice(lines, _HEAD_LINES))
        self._separator, above = _layout(file, head)
        self._lines = _Lines(itertools.chain(head, lines))
        self._reader = self._parse(self._lines)
        for row in itertools.islice(self._reader, above):
            line = self._lines.pop_lines()[0]
            if not _is_blank(row):
                counts.add(line_counts.TITLE, file, line)
        self._header = header = next(self._reader)
        self._lines.pop_lines()
        if header[0] == "#" and self._separator == " ":  # as np.savetxt writes it
            header = header[1:]
        elif header[0].startswith("#"):
            header = [header[0][1:], *header[1:]]
        self.names = [cells.composed(name) or f"Unnamed: {i}" for i, name in enumerate(header)]
        if twice := [name for name, count in Counter(self.names).items() if count > 1]:
            raise ConversionError(f"{file} has two columns named {twice[0]!r}. Rename one of them.")
        self._needed = max(i for i, name in enumerate(header) if name.strip()) + 1
        self._sample = head[self._lines.number :]
        self._numeric: list[int] | None = None

    def __iter__(self) -> Iterator[tuple[list[str], int]]:
        width, file = len(self.names), self._file
        while (row := next(self._reader, None)) is not None:
            unclosed = self._lines.ended
            line, texts = self._lines.pop_lines()
            is_marked = bool(row) and row[0].startswith(COMMENTS)
            if unclosed or (len(texts) > 1 and self._swallows_steps(row, texts)):
                if not is_marked or self._is_step(self._without_last_quote(texts[0])):
                    raise ConversionError(
                        f"{file}, line {line} opens a quote and does not close it, so the lines "
                        'below would become its text. Close it, or write it as "" inside quotes.'
                    )
            elif _is_blank(row):
                continue
            elif row == self._header:
                self._counts.add(line_counts.HEADER, file, line)
                continue
            elif not is_marked or self._is_step(row):
                if is_marked:
                    self._counts.add(line_counts.MARKED_STEP, file, line)
                if len(row) != width:
                    row = self._padded(row, line)
                yield row, line
                continue
            self._counts.add(line_counts.COMMENT, file, line)
            if not texts[0].startswith('"'):  # A quote inside a comment opens no cell.
                self._lines.put_back(texts[1:])
                self._reader = self._parse(self._lines)

    def _parse(self, lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self._separator, skipinitialspace=True)

    def _without_last_quote(self, text: str) -> list[str]:
        return next(self._parse(["".join(text.rsplit('"', 1))]), [])

    def _fits(self, row: list[str]) -> bool:
        return len(row) >= self._needed and _is_blank(row[len(self.names) :])

    def _padded(self, row: list[str], line: int) -> list[str]:
        width = len(self.names)
        if not self._fits(row):
            raise ConversionError(
                f"{self._file}, line {line} has {len(row)} fields, but there are {width} column "
                "names. Complete or remove that line."
            )
        return (row + [""] * width)[:width]

    def _numeric_columns(self) -> list[int]:
        """The columns that hold mostly numbers in the first rows."""
        if self._numeric is None:
            rows = [r for r in self._parse(self._sample) if self._fits(r) and _has_numbers(r)]
            rows = [row for row in rows if not row[0].startswith(COMMENTS)] or rows
            self._numeric = [
                index
                for index, column in enumerate(zip(*rows, strict=False))
                if sum(map(cells.is_number, column)) > sum(map(_is_name, column))
            ]
        return self._numeric

    def _is_step(self, row: list[str]) -> bool:
        """Whether the row has the table's width, and mostly numbers where other rows do."""
        if not self._fits(row) or _is_blank(row[1:]):
            return False
        numeric = self._numeric_columns()
        if 0 in numeric and _is_name(row[0]) and not _ERROR_VALUE.fullmatch(row[0]):
            return False
        found = [row[index] for index in numeric if 0 < index < len(row)]
        return sum(map(cells.is_number, found)) >= sum(map(_is_name, found))

    def _swallows_steps(self, row: list[str], texts: list[str]) -> bool:
        """Whether a cell of several lines is a stray quote, which a later one happens to close."""
        if any("\n" in cell and cells.is_number(cell) for cell in row):  # a printed array
            return False
        first = self._without_last_quote(texts[0])
        later = (next(self._parse([text]), []) for text in texts[1:])
        return self._is_step(first) and any(_has_numbers(r) and self._is_step(r) for r in later)


class _Lines:
    """Feeds a `csv.reader`, and remembers the lines of the record that it is reading."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines
        self._again: deque[str] = deque()
        self._record: list[str] = []
        #: The number of the last line that was taken.
        self.number = 0
        #: Whether the reader has asked for a line past the last.
        self.ended = False

    def __iter__(self) -> Iterator[str]:
        again = (self._again.popleft() for _ in range(len(self._again)))
        for line in itertools.chain(again, self._lines):
            self._record.append(line)
            yield line
        self.ended = True

    def pop_lines(self) -> tuple[int, list[str]]:
        """The number of the record's first line, and its lines."""
        first, record, self._record = self.number + 1, self._record, []
        self.number += len(record)
        return first, record

    def put_back(self, lines: list[str]) -> None:
        """Have the next iteration begin with these."""
        self._again.extendleft(reversed(lines))
        self.number, self.ended = self.number - len(lines), False


def _is_blank(row: list[str]) -> bool:
    return not any(map(str.strip, row))


def _is_name(cell: str) -> bool:
    return not (cells.is_empty(cell) or cells.is_number(cell))


def _has_numbers(row: list[str]) -> bool:
    return any(map(cells.is_number, row[:64]))


def _data_rows(rows: list[list[str]]) -> Iterator[int]:
    """The rows with numbers. One that starts like a comment needs names of its width above it."""
    widths = set()
    for index, row in enumerate(rows):
        if len(row) > 1:
            is_marked = row[0].startswith(COMMENTS)
            if _has_numbers(row):
                if not is_marked or len(row) in widths:
                    yield index
            elif not is_marked and 2 * sum(map(_is_name, row)) > len(row):
                widths.add(len(row))


def _one_column(head: list[str]) -> tuple[int, str, int] | None:
    """A name above single numbers, as the actions beside a video may be."""
    rows = [(at, row) for at, row in enumerate(csv.reader(head)) if not _is_blank(row)]
    first = next((place for place, (_, row) in enumerate(rows) if _has_numbers(row)), 0)
    if first and all(len(row) == 1 for _, row in rows[first - 1 :]):
        return 1, ",", rows[first - 1][0]
    return None


def _layout(file: SourcePath, head: list[str]) -> tuple[str, int]:
    """The separator, and how many records stand above the header."""
    stated = re.fullmatch(r'"?sep=(.)"?\s*', head[0], re.I) if head else None
    best = None
    for separator in stated[1] if stated else "\t;,| ":
        rows = list(csv.reader(head, delimiter=separator, skipinitialspace=True))
        data = list(_data_rows(rows))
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
    best = best or _one_column(head)
    if best is None:
        raise ConversionError(
            f"{file} has no table: it needs a row of column names, and below it a row for each "
            "step, separated by commas, semicolons or tabs."
        )
    return best[1:]
