"""The filter above the table. It runs here, where the whole of every record is."""

import difflib
import functools
import itertools
import operator
import re
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any

from collector.dataset import summary
from collector.errors import UsageError
from collector.schema.records import Part
from collector.view.text import as_text, shortened

#: An import numbers undated episodes in seconds from 1970. No recording is older than this.
DATED_FROM = 946_684_800 * 10**6
MAX_WORDS = 32
_QUOTED = r""""[^"]*"?|“[^”]*”?|'[^']*'?"""
_SIGN = "[<>=!]*[<>=]"
_WORD = re.compile(
    rf"""(?P<negated>[-!](?=[^\s\d=]))?
    (?: (?P<name>"[^"]*"|(?!["'“])[^\s<>=!]*) \s* (?P<sign>{_SIGN}) \s* (?P<value>{_QUOTED}|\S*)
      | (?P<text>{_QUOTED}|\S+) )""",
    re.VERBOSE,
)
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_FIELDS: dict[str, Callable[[Part], Any]] = {
    "return": lambda part: part.total_reward,
    "steps": lambda part: part.stop - 1,
    "ending": summary.ending,
    "recorded": lambda part: part.created // 10**6 if part.created >= DATED_FROM else None,
    "created": lambda part: part.created // 1000,
    "seed": lambda part: part.seed,
    "group": lambda part: part.group,
    "id": lambda part: part.id,
}
_ALIASES = {"length": "steps", "total_reward": "return", "#": "index", "task": "tasks"}
Test = Callable[[int], bool]


class Search:
    """Finds episodes among `parts`. It keeps what it has gathered for the next keystroke."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._columns: dict[str, Sequence[Any]] = {"index": range(len(parts))}

    def find(self, words: str) -> tuple[list[int], str]:
        """Return the positions that pass, and a hint. A word that makes no sense is left out."""
        groups: list[list[tuple[str, Test]]] = [[]]
        found = list(itertools.islice(_WORD.finditer(words), MAX_WORDS + 1))
        hints = [f"Only the first {MAX_WORDS} words count."] if found[MAX_WORDS:] else []
        for word in found[:MAX_WORDS]:
            if word[0].lower() in ("or", "||"):
                groups.append([])
            elif word[0].lower() not in ("and", "&&"):
                try:
                    groups[-1].append((shortened(word[0], 60), self._test(word)))
                except UsageError as error:
                    hints.append(f"{shortened(word[0], 60)} is ignored: {error}")
        everything = range(len(self._parts))
        passed: set[int] = set()
        for group in list(filter(None, groups)) or [[]]:
            left: Sequence[int] = everything
            for _, test in group:
                left = list(filter(test, left))
            passed.update(left)
        if self._parts and not passed:
            tests = itertools.chain(*groups)
            vain = next((word for word, test in tests if not any(map(test, everything))), None)
            hints.append(f"No episode passes {vain or 'all of these words at once'}.")
        return sorted(passed), " ".join(hints)

    def _test(self, word: re.Match[str]) -> Test:
        if word["sign"]:
            test = self._comparison(_unquoted(word["name"]), word["sign"], word["value"])
        else:
            test = self._contains(_unquoted(word["text"]))
        return (lambda i: not test(i)) if word["negated"] else test

    def _contains(self, text: str) -> Test:
        parts, texts, lower = self._parts, self._texts, text.casefold()
        return lambda i: (
            lower in texts[i] or parts[i].id.startswith(text) or str(parts[i].seed) == text
        )

    @functools.cached_property
    def _texts(self) -> list[str]:
        """A key that is true stands for itself, so that `bad` finds `bad=true`."""

        def text(part: Part) -> str:
            items = part.metadata.items()
            values = (key if value is True else as_text(value) for key, value in items)
            return "\n".join([summary.ending(part), part.group or "", *values]).casefold()

        return list(map(text, self._parts))

    @functools.cached_property
    def _names(self) -> list[str]:
        keys = itertools.chain.from_iterable(part.metadata for part in self._parts)
        return list(dict.fromkeys([*_FIELDS, "index", *keys]))

    def _resolved(self, typed: str) -> str:
        by_case = {name.casefold(): name for name in reversed(self._names)}
        lower = typed.casefold()
        for name in (typed, by_case.get(lower), _ALIASES.get(lower)):
            if name in self._names:
                return name
        close = difflib.get_close_matches(lower, by_case, 1)
        listed = shortened(", ".join(name for name in self._names if name != "created"), 300)
        advice = f"Did you mean {by_case[close[0]]}?" if close else f"The names are {listed}."
        raise UsageError(f"no episode has {shortened(typed, 60)!r}. {advice}")

    def _comparison(self, typed: str, sign: str, value: str) -> Test:
        if sign not in (*_ORDERS, "=", "==", "!="):
            raise UsageError("compare with =, !=, <, <=, > or >=.")
        if not typed or not value:
            raise UsageError("a comparison has a name and a value, as in return>10.")
        name, wanted = self._resolved(typed), _unquoted(value)
        if name not in self._columns:
            get = _FIELDS.get(name, lambda part: part.metadata.get(name))
            self._columns[name] = list(map(get, self._parts))
        column, lower, number = self._columns[name], wanted.casefold(), _number(wanted)
        if value.lower() in ("none", "null") and sign not in _ORDERS:
            return lambda i: (column[i] is None or column[i] == wanted) != (sign == "!=")
        if name == "recorded":
            return _by_date(column, sign, wanted)
        kinds = set(map(type, column)) - {type(None)}
        if number is None and kinds and kinds <= {int, float}:
            raise UsageError(f"{name} is a number.")

        def equals(cell: Any) -> bool:
            if isinstance(cell, list) and any(map(equals, cell)):
                return True
            if type(cell) in (int, float):
                return number is not None and _reads_as(cell, number)
            return cell is not None and as_text(cell).casefold() == lower

        def ordered(cell: Any) -> bool:
            if type(cell) in (int, float):
                return number is not None and bool(_ORDERS[sign](cell, number))
            return cell is not None and bool(_ORDERS[sign](as_text(cell).casefold(), lower))

        if sign in _ORDERS:
            return lambda i: ordered(column[i])
        return lambda i: equals(column[i]) != (sign == "!=")


def _by_date(seconds: Sequence[int | None], sign: str, wanted: str) -> Test:
    """Compare in local time, and only as finely as the date was typed."""
    try:
        start = datetime.fromisoformat(wanted).timestamp()
    except (ValueError, OverflowError, OSError):
        raise UsageError("write a date as 2030-01-31 or 2030-01-31T23:59.") from None
    unit = {10: 86400, 13: 3600, 16: 60}.get(len(wanted), 1)
    compare = _ORDERS.get(sign, operator.ne if sign == "!=" else operator.eq)
    return lambda i: (at := seconds[i]) is not None and compare((at - start) // unit, 0)


def _unquoted(text: str) -> str:
    closing = {'"': '"', "'": "'", "“": "”"}.get(text[:1])
    return text[1:].removesuffix(closing) if closing else text


def _number(text: str) -> float | None:
    """Take a number as the table prints it, too. A whole one stays exact."""
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text).replace("∞", "inf").replace("−", "-")
    try:
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    except ValueError:
        return None


def _reads_as(cell: float, number: float) -> bool:
    """Whether a value is this number, or is printed as it in the table or beside the pictures."""
    if cell == number or isinstance(cell, int):
        return cell == number
    if cell != cell:
        return number != number
    printed = (f"{cell:.0f}" if abs(cell) >= 10 ** (n - 1) else f"{cell:.{n}g}" for n in (4, 6))
    return number in map(float, printed)
