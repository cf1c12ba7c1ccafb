"""Reading a value that was typed, and comparing stored values with it."""

import contextlib
import functools
import json
import math
import re
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from typing import Any, NamedTuple

from collector._types import Json

_DATE = re.compile(
    r"(\d{4})[-/](\d\d?)[-/](\d\d?)"
    r"(?:[T _](\d\d?)(?:[:-](\d\d)(?:[:-](\d\d)(?:[.,](\d{1,6})\d*)?)?)?"
    r" ?(Z|[+-]\d\d:?\d\d)?)?"
)
_WORDS_FOR_NO = ("0", "0.0", "no", "n", "off", "false", "none", "null", "")


def typed_value(text: str) -> Json:
    """JSON where the text is that, with `True` and `None` in any case too; else the text."""
    word = text.strip().lower().replace("none", "null")
    try:
        return json.loads(word if word in ("true", "false", "null") else text, parse_constant=str)
    except (ValueError, RecursionError):
        return text.strip()


def exact_value(text: str) -> Json:
    """As `typed_value`, but text where a number would lose digits, as the version 1.10 would."""
    value, text = typed_value(text), text.strip()
    if isinstance(value, float):
        rounded = not math.isfinite(value) or (value and Decimal(text) != Decimal(repr(value)))
        return text if rounded or re.fullmatch(r"-?\d+\.\d+0", text) else value
    return text if type(value) is int and not -(2**63) <= value < 2**64 else value


def as_number(value: Json) -> float | None:
    """False and true are 0 and 1. Text may be padded, or printed as the viewer prints numbers."""
    if not isinstance(value, str):
        return value if isinstance(value, int | float) else None
    text = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", value).replace("∞", "inf").replace("−", "-")
    if (word := text.strip().lower()) in ("true", "false"):
        return word == "true"
    try:
        return None if "_" in text else int(text) if word.lstrip("+-").isdecimal() else float(text)
    except ValueError:
        return None


def is_true(value: Json) -> bool:
    """Whether a tag is set, and to something other than a way of saying no."""
    return value.strip().lower() not in _WORDS_FOR_NO if isinstance(value, str) else bool(value)


class _Date(NamedTuple):
    moment: datetime
    #: How many of year, month, day, hour, minute, second and microsecond were written.
    written: int


def _as_date(value: Json) -> _Date | None:
    if not (isinstance(value, str) and (found := _DATE.fullmatch(value.strip()))):
        return None
    *whole, fraction, zone = found.groups()
    numbers: list[Any] = [int(n) for n in (*whole, fraction and fraction.ljust(6, "0")) if n]
    try:
        moment = datetime(*numbers)
        if zone:
            minutes = 0 if zone == "Z" else int(zone[:3]) * 60 + int(zone[0] + zone[-2:])
            moment = moment.replace(tzinfo=timezone(timedelta(minutes=minutes)))
    except ValueError:
        return None
    return _Date(moment, len(numbers))


def _in_natural_order(text: str) -> list[Any]:
    """Digits count as numbers, so that "run9" comes before "run10"."""
    pieces = re.split(r"([0-9]{1,99})", text.casefold())
    return [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)]


def _printed(number: float) -> list[float]:
    """As the viewer rounds it in the table, and beside the pictures."""
    return [
        float(f"{number:.0f}" if 10 ** (n - 1) <= abs(number) < 1e7 else f"{number:.{n}g}")
        for n in (4, 6)
    ]


class Wanted:
    """The value on the right of a comparison. It is a number, a date or else what it is."""

    def __init__(self, value: Json) -> None:
        self.value, self._number, self._date = value, as_number(value), _as_date(value)

    @functools.cached_property
    def _spelt(self) -> Json:
        return exact_value(self.value) if isinstance(self.value, str) else self.value

    def equals(self, stored: Json) -> bool:
        """A list also equals each of its items, and a date every moment that it covers."""
        value = self.value
        if stored == value:
            return True
        if isinstance(stored, list):
            return value is not None and any(map(self.equals, stored))
        if isinstance(stored, str):
            if isinstance(value, str):
                return self._date is not None and self.order(stored) == 0
            padded = stored.isdecimal() and as_number(stored) == value
            return padded or bool(exact_value(stored) == value)
        if isinstance(stored, int | float):
            return stored == self._number or (stored != stored and self._number != self._number)
        return stored is not None and stored == self._spelt

    def nearly_equals(self, stored: Json) -> bool:
        """Whether it differs at most in capitals, or is printed as this number."""
        if isinstance(stored, list):
            return any(map(self.nearly_equals, stored))
        if isinstance(stored, str) and isinstance(self.value, str):
            return stored.strip().casefold() == self.value.strip().casefold()
        return isinstance(stored, float) and self._number in _printed(stored)

    def order(self, stored: Json) -> int | None:
        """-1, 0 or 1 for a stored value that is less, equal or greater; None for another kind."""
        if self._date is not None:
            if (date := _as_date(stored)) is None:
                return None
            moment, (wanted, written) = date.moment, self._date
            if moment.tzinfo and wanted.tzinfo:
                with contextlib.suppress(OverflowError):
                    moment = moment.astimezone(wanted.tzinfo)
            return _compare(
                *((*m.timetuple()[:6], m.microsecond)[:written] for m in (moment, wanted))
            )
        if self._number is not None:
            return None if (number := as_number(stored)) is None else _compare(number, self._number)
        is_text = isinstance(stored, str) and not _as_date(stored) and as_number(stored) is None
        if is_text and isinstance(self.value, str):
            return _compare(_in_natural_order(stored), _in_natural_order(self.value))
        return None


def _compare(first: Any, second: Any) -> int | None:
    """None for NaN."""
    return 0 if first == second else -1 if first < second else 1 if first > second else None


def describe_kind(stored: Json) -> str:
    """What a value can be compared with, for a message."""
    if as_number(stored) is not None:
        return "a number"
    if _as_date(stored):
        return "a date, such as 2030-01-31 or 2030-01-31T23:59"
    return "text" if isinstance(stored, str) else "a list or a dict, which has no order"
