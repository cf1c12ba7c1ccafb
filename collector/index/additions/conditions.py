"""The language of `where=` and of the viewer's filter: from text to conditions on episodes."""

import difflib
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from collector._types import Json
from collector.errors import UsageError
from collector.index.additions.comparing import (
    Wanted,
    as_number,
    describe_kind,
    exact_value,
    is_true,
)
from collector.schema.records import ENDING_NAMES, UNDATED, Part, ending_name, to_datetime

Metadata = Mapping[str, Json]
#: Gives one of `FIELDS` for an episode.
FieldGetter = Callable[[str], Json]

MAX_WORDS = 32
#: What every episode's record has, each with an example of its kind.
FIELDS: dict[str, Json] = {
    **{"return": 0.0, "steps": 0, "ending": "terminated", "recorded": "2030-01-31"},
    **{"seed": 0, "group": "group", "id": "id"},
}
_ALIASES = {"length": "steps", "total_reward": "return", "created": "recorded", "#": "index"}
_ORDERS = {"<": (-1,), "<=": (-1, 0), ">": (1,), ">=": (0, 1)}
_QUOTED = r""""(?:[^"\\]|\\.?)*"?|“[^”]*”?|'[^']*'?"""
_WORD = re.compile(
    rf"""(?P<negated>[-!](?=[^\s\d=]))?
    (?: (?P<name>"(?:[^"\\]|\\.)*"|(?!["'“])[^\s<>=!]*) \s* (?P<sign>[<>=!]*[<>=]) \s*
        (?P<value>{_QUOTED}|\S*)
      | (?P<text>{_QUOTED}|\S+) )""",
    re.VERBOSE | re.DOTALL,
)
_ONE_COMPARISON = re.compile(r"([^=!<>]*[^=!<>\s])\s*(!=|==?)(.*)", re.DOTALL)


def recorded_at(created: int) -> str | None:
    """In local time, from microseconds since 1970. None for an episode without a date."""
    return to_datetime(created).astimezone().isoformat() if created >= UNDATED else None


def field_of(part: Part, name: str) -> Json:
    if name == "ending":
        return ending_name(part.last, part.terminated, part.truncated)
    if name == "recorded":
        return recorded_at(part.created)
    return (
        part.stop - 1 if name == "steps" else getattr(part, name.replace("return", "total_reward"))
    )


class Subject(NamedTuple):
    """What a condition looks at: a `"key"` of the metadata, a `"field"`, or all the `"text"`."""

    kind: str
    name: str = ""

    def value_in(self, metadata: Metadata, field: FieldGetter) -> Json:
        """A key that an episode lacks has the value None."""
        if self.kind == "field":
            return field(self.name)
        if self.kind == "key":
            return self.value_in_metadata(metadata)
        values = [*map(field, ("id", "seed", "ending", "group")), *metadata.values()]
        texts = (
            value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for value in values
            if not isinstance(value, bool | None)
        )
        return "\n".join(texts).casefold()

    def value_in_metadata(self, metadata: Metadata) -> Json:
        return metadata.get(self.name, metadata.get("tasks") if self.name == "task" else None)


@dataclass(frozen=True)
class Condition:
    """`sign` is "=", one of the four orders, "true", "contains" or "word". `!=` is "=", negated."""

    subject: Subject
    sign: str
    value: Json = None
    negated: bool = False

    @functools.cached_property
    def wanted(self) -> Wanted:
        return Wanted(self.value)

    def holds(self, metadata: Metadata, field: FieldGetter) -> bool:
        return self.accepts(self.subject.value_in(metadata, field))

    def accepts(self, stored: Json) -> bool:
        if self.sign == "=":
            found = self.wanted.equals(stored)
        elif self.sign == "true":
            found = is_true(stored)
        elif self.sign in _ORDERS:
            found = self.wanted.order(stored) in _ORDERS[self.sign]
        else:
            found = self._occurs_in(stored)
        return found != self.negated

    def _occurs_in(self, text: str) -> bool:
        """The first line of `text` is the id. Only what no word is likely to be can begin one."""
        sought = self.value.casefold()
        if sought not in text:
            return False
        key, _, rest = text.partition("\n")
        like_an_id = len(sought) >= (6 if sought.isalpha() else 4)
        if key == sought or (like_an_id and key.startswith(sought)):
            return True
        if self.sign == "contains":
            return sought in rest
        return bool(re.search(rf"(?<![a-z0-9]){re.escape(sought)}(?![a-z0-9])", rest))

    def __str__(self) -> str:
        name, minus = spelt_name(self.subject.name), "-" * self.negated
        if self.sign == "=":
            return f"{name}{'!' * self.negated}={json.dumps(self.value)}"
        if self.sign == "true":
            return minus + name
        return minus + (name + self.sign) * (self.sign in _ORDERS) + json.dumps(self.value)


def spelt_name(name: str) -> str:
    """In quotes, if it could be misread without."""
    return name if re.fullmatch(r"\w[\w./:-]*", name) else json.dumps(name)


def split_words(text: str) -> list[list[re.Match[str]]]:
    """The words on each side of `or`. An episode must pass all the words of one side."""
    words = list(itertools.islice(_WORD.finditer(text), MAX_WORDS + 1))
    if words[MAX_WORDS:]:
        raise UsageError(f"it has more than {MAX_WORDS} words.")
    sides: list[list[re.Match[str]]] = [[]]
    for word in words:
        if word[0].lower() in ("or", "||"):
            sides.append([])
        elif word[0].lower() not in ("and", "&&"):
            sides[-1].append(word)
    return [side for side in sides if side]


class Vocabulary:
    """The names and values that some episodes have, which decide what a word means.

    A key goes before the field of its name, and `record.NAME` is always the field.
    """

    def __init__(self, metadata: Sequence[Metadata], fields: Mapping[str, Json] = FIELDS) -> None:
        self.metadata, self._fields = metadata, fields

    @functools.cached_property
    def keys(self) -> list[str]:
        keys = dict.fromkeys(itertools.chain.from_iterable(self.metadata))
        return list(keys | {"task": None} if "tasks" in keys else keys)

    def values(self, subject: Subject) -> Iterator[Json]:
        """Those that a key has, or the example of a field."""
        if subject.kind == "field":
            return iter([self._fields[subject.name]])
        found = map(subject.value_in_metadata, self.metadata)
        return (value for value in found if value is not None)

    def keys_like(self, name: str) -> list[str]:
        """Those that differ from it only in capitals."""
        return [key for key in self.keys if key != name and key.casefold() == name.casefold()]

    def knows(self, subject: Subject) -> bool:
        return subject.kind != "key" or subject.name in self.keys

    def advice_on(self, name: str) -> str:
        names = {known.casefold(): known for known in [*self._fields, *self.keys]}
        if close := difflib.get_close_matches(name.casefold(), names, 1):
            return f"Did you mean {names[close[0]]}?"
        return f"The names are {', '.join(names.values())[:300]}."

    def subject(self, name: str) -> Subject:
        field = name.casefold().removeprefix("record.")
        field = _ALIASES.get(field, field)
        is_field = field in self._fields and name not in self.keys and not self.keys_like(name)
        return Subject("field", field) if is_field else Subject("key", name)

    def condition(self, word: re.Match[str]) -> Condition:
        """Raises for a word that cannot work. Its key may be one that no episode has."""
        negated, sign = bool(word["negated"]), word["sign"]
        if not sign:
            return self._without_sign(word["text"], negated)
        if sign not in (*_ORDERS, "=", "==", "!="):
            raise UsageError("compare with =, !=, <, <=, > or >=.")
        if not word["name"] or not word["value"]:
            raise UsageError("a comparison has a name and a value, as in return>10.")
        subject, value = self.subject(_unquoted(word["name"])), _value(word["value"])
        if sign in _ORDERS:
            return self._checked(Condition(subject, sign, value, negated))
        return self._checked(Condition(subject, "=", value, negated != (sign == "!=")))

    def _without_sign(self, text: str, negated: bool) -> Condition:
        if _unquoted(text) != text:
            return Condition(Subject("text"), "contains", _unquoted(text), negated)
        if text in self.keys or self.keys_like(text):
            return Condition(Subject("key", text), "true", None, negated)
        if text.casefold() in ENDING_NAMES:
            return Condition(Subject("field", "ending"), "=", text.casefold(), negated)
        return Condition(Subject("text"), "word", text, negated)

    def _checked(self, condition: Condition) -> Condition:
        subject, value = condition.subject, condition.value
        if condition.sign == "=":
            if subject.name == "ending" and subject.kind == "field":
                if (ending := str(value).casefold()) not in ENDING_NAMES:
                    raise UsageError(f"an ending is one of: {', '.join(ENDING_NAMES)}.")
                return Condition(subject, "=", ending, condition.negated)
            if subject.kind == "key" or value is None or subject.name in ("id", "group"):
                return condition
            if (number := as_number(value)) != number and subject.name == "return":
                return condition  # NaN has no order, but a return may be that.
        example = next(self.values(subject), None)
        ordered = (condition.wanted.order(stored) is not None for stored in self.values(subject))
        if example is not None and not any(ordered):
            raise UsageError(f"{subject.name} is {describe_kind(example)}.")
        return condition

    def as_one_comparison(self, text: str) -> tuple[Condition | None, bool]:
        """Read all of `text` as one key and one value, which may have spaces without quotes.

        Also returns whether that is surely meant: the value is JSON or some episode has it.
        """
        if not (parts := _ONE_COMPARISON.fullmatch(text.strip())):
            return None, False
        name, value = parts[1], exact_value(parts[3])
        condition = Condition(Subject("key", name), "=", value, parts[2] == "!=")
        if name not in self.keys:
            return None, False
        is_json = value != parts[3].strip()
        return condition, is_json or self.has(condition)

    def has(self, condition: Condition) -> bool:
        """Whether some episode's key has the condition's value."""
        return any(map(condition.wanted.equals, self.values(condition.subject)))


def _unquoted(text: str) -> str:
    if text.startswith('"') and (value := exact_value(text)) != text.strip():
        return str(value)
    closing = {'"': '"', "'": "'", "“": "”"}.get(text[:1])
    return text[1:].removesuffix(closing) if closing else text


def _value(text: str) -> Any:
    return exact_value(text) if _unquoted(text) == text else _unquoted(text)


def passes(sides: Iterable[Iterable[Condition]], metadata: Metadata, field: FieldGetter) -> bool:
    return any(all(condition.holds(metadata, field) for condition in side) for side in sides)
