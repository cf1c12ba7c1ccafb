"""The records of a JSON Lines file, or of a JSON array."""

import json
import re
from collections.abc import Iterator
from typing import Any

from collector.errors import ConversionError
from collector.formats.containers.path import SourcePath
from collector.schema.values import flatten
from collector.sources.table import line_counts
from collector.sources.table.line_counts import COMMENTS, LineCounts

_COMMENT = re.compile(rf"(?:{'|'.join(COMMENTS)})[^\r\n]*")
_BETWEEN = re.compile(rf"(?:[\s,\[\]]+|{_COMMENT.pattern}[\r\n])*")


def json_rows(
    file: SourcePath, text: Iterator[str], counts: LineCounts
) -> Iterator[tuple[dict[str, Any], int, int]]:
    """Each record, flat, with its line and size: one a line, or the items of one array."""
    decoder = json.JSONDecoder()
    buffer, at, line, ended = "", 0, 1, False
    while True:
        start = match.end() if (match := _BETWEEN.match(buffer, at)) else at
        try:
            record, end = decoder.raw_decode(buffer, start)
        except json.JSONDecodeError as error:
            if not ended and (error.pos > len(buffer) - 4096 or "Unterminated" in error.msg):
                more = _read_at_least(text, len(buffer) - at)
                buffer, at, ended = buffer[at:] + (more or "\n"), 0, not more
                continue
            if start == len(buffer):
                _count_comments(buffer[at:], file, line, counts)
                return
            line += buffer.count("\n", at, min(error.pos, len(buffer.rstrip())))
            raise ConversionError(
                f"{file}, line {line} is not JSON ({error.msg}). Complete or remove that line."
            ) from None
        if start - at > 1:
            _count_comments(buffer[at:start], file, line, counts)
        line += buffer.count("\n", at, start)
        if not isinstance(record, dict):
            raise ConversionError(f"{file}, line {line}: each step must be a JSON object.")
        yield dict(flatten(record)), line, end - start
        line, at = line + buffer.count("\n", start, end), end


def _read_at_least(text: Iterator[str], least: int) -> str:
    """Over `least` characters if there are so many, so that a long record is parsed few times."""
    pieces: list[str] = []
    while least >= 0 and (piece := next(text, "")):
        pieces.append(piece)
        least -= len(piece)
    return "".join(pieces)


def _count_comments(between: str, file: SourcePath, line: int, counts: LineCounts) -> None:
    for number, text in enumerate(between.split("\n"), line):
        for _ in _COMMENT.finditer(text):
            counts.add(line_counts.COMMENT, file, number)
