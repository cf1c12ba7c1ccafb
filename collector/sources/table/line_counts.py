"""Counting the lines of text tables that are no steps."""

from collections import Counter

from collector._args import counted

#: What a comment starts with. The last is the fence around a table that was pasted from Markdown.
COMMENTS = ("#", "//", "```")

COMMENT = "Not carried (comments)"
HEADER = "Not carried (the column names again)"
TITLE = "Not carried (above the column names)"
MARKED_STEP = "Read as steps, not as comments, since they fit the columns"


class LineCounts:
    """For each of the kinds above: how many lines, and where the first is."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, kind: str, file: object, line: int) -> None:
        self._counts[kind] += 1
        self._first.setdefault(kind, f"{file}, line {line}")

    def notes(self) -> list[str]:
        return [
            f"{kind}: {counted(count, 'line')}, the first at {self._first[kind]}."
            for kind, count in self._counts.items()
        ]
