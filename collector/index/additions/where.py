"""The argument `where=`. It refuses what the viewer's filter would ignore or guess."""

import difflib
import itertools
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from collector import _args
from collector._types import Json
from collector.errors import UsageError
from collector.index.additions.comparing import is_true
from collector.index.additions.conditions import (
    FIELDS,
    Condition,
    FieldGetter,
    Metadata,
    Subject,
    Vocabulary,
    passes,
    spelt_name,
    split_words,
)
from collector.schema.values import as_json

Where: TypeAlias = Mapping[str, Json] | str | Iterable[str] | None
#: The conditions on each side of `or`.
_Sides: TypeAlias = list[list[Condition]]


@dataclass(frozen=True)
class Query:
    """What some texts mean for the episodes of one dataset. An episode must pass every text."""

    texts: Sequence[_Sides] = ()

    def holds(self, metadata: Metadata, field: FieldGetter) -> bool:
        return all(passes(sides, metadata, field) for sides in self.texts)

    @property
    def needs_identity(self) -> bool:
        """Whether it looks at ids or groups, which an import has to compute."""
        subjects = {c.subject for sides in self.texts for side in sides for c in side}
        return bool(subjects & {Subject("text"), Subject("field", "id"), Subject("field", "group")})


def where_texts(where: Where) -> tuple[str, ...]:
    """From a dict of values, or from texts such as "bad!=true" and "return>0 or steps<10"."""
    if isinstance(where, Mapping):
        values = as_json("where", where)
        return tuple(f"{spelt_name(key)}={json.dumps(value)}" for key, value in values.items())
    return () if where is None else tuple(_args.names("where", where))


def read_query(
    texts: Sequence[str], metadata: Sequence[Metadata], removed: Collection[str], place: str
) -> Query:
    """Raise if a word cannot work, or would let episodes pass that it was probably meant to stop.

    `metadata` has each episode's, with its tags. `removed` are keys that some episodes once had.
    """
    vocabulary = Vocabulary(metadata)
    vocabulary.keys.extend(key for key in removed if key not in vocabulary.keys + list(FIELDS))
    read = [_read(text, vocabulary) for text in texts]
    always = [condition for sides in read if len(sides) == 1 for condition in sides[0]]
    for side in itertools.chain.from_iterable(read) if metadata else ():
        on_keys = [c for c in (*side, *always) if c.subject.kind == "key"]
        for condition in side:
            _check_key(condition, vocabulary, place)
            if condition.subject.kind == "key" and condition.accepts(None):
                _check_passing(condition, on_keys, vocabulary, place)
    return Query(read)


def _read(text: str, vocabulary: Vocabulary) -> _Sides:
    whole, certain = vocabulary.as_one_comparison(text)
    if whole and certain:
        return [[whole]]
    try:
        words = split_words(text)
        if not words:
            raise UsageError("write a condition, such as bad=true or return>0.")
        alone = len(words) == len(words[0]) == 1
        return [[_condition(word, vocabulary, alone) for word in side] for side in words]
    except UsageError as error:
        # A value with spaces that no episode has, unless its first word is a value too.
        if whole and not re.search("[<>=]", whole.value):
            _, certain = vocabulary.as_one_comparison(_up_to_second_word(text))
            if not certain and not whole.value.startswith(("'", '"')):
                return [[whole]]
        raise UsageError(f"where (--where) cannot use {text!r}: {error}") from None


def _up_to_second_word(text: str) -> str:
    key, _, value = text.partition("=")
    return f"{key}={''.join(value.split()[:1])}"


def _condition(word: re.Match[str], vocabulary: Vocabulary, alone: bool) -> Condition:
    condition = vocabulary.condition(word)
    if not vocabulary.metadata:
        return condition
    if condition.sign == "word":
        raise UsageError(
            f"no episode has the key {condition.value!r}. {vocabulary.advice_on(condition.value)} "
            f"Put text to search for, and a value with spaces, in quotes."
        )
    # That nothing has been tagged `bad` yet is no fault of `bad=true`.
    if not vocabulary.knows(condition.subject) and not (alone and condition.sign == "="):
        name = condition.subject.name
        raise UsageError(f"no episode has the key {name!r}. {vocabulary.advice_on(name)}")
    return condition


def _check_key(condition: Condition, vocabulary: Vocabulary, place: str) -> None:
    if vocabulary.knows(condition.subject):
        return
    key, selects_all = condition.subject.name, condition.accepts(None)
    if (alike := vocabulary.keys_like(key)) or selects_all:
        raise UsageError(
            f"No episode of {place} has the key {key!r}, so {condition} would select "
            f"{'them all' if selects_all else 'none'}. The keys are: "
            f"{', '.join(sorted(alike or vocabulary.keys)) or 'none'}. Check its spelling, and "
            f"give sidecar= (--sidecar) if the tags are in one. If none is tagged yet, leave it "
            f"out."
        )


def _check_passing(
    condition: Condition, others: Sequence[Condition], vocabulary: Vocabulary, place: str
) -> None:
    """Raise if an episode that passes all of `others` has nearly the condition's key or value."""
    key, value = condition.subject.name, condition.value
    passing = [
        metadata
        for metadata in vocabulary.metadata
        if all(other.accepts(other.subject.value_in_metadata(metadata)) for other in others)
    ]
    keys = [key, *vocabulary.keys_like(key)]
    doubtful = [
        (name, metadata[name])
        for metadata in passing
        for name in keys
        if name in metadata
        and (_resembles(condition, metadata[name]) or not condition.accepts(metadata[name]))
    ]
    if condition.sign == "=" and isinstance(value, str) and not vocabulary.has(condition):
        texts = {metadata[key] for metadata in passing if isinstance(metadata.get(key), str)}
        doubtful += [(key, text) for text in difflib.get_close_matches(value, texts, 1, 0.8)]
        stored_values = list(vocabulary.values(condition.subject))
        if stored_values and all(isinstance(stored, bool) for stored in stored_values):
            raise UsageError(
                f"{condition} would select every episode of {place}: {key} is true or false."
            )
    for name, stored in doubtful[:1]:
        other = Condition(Subject("key", name), "=", stored)
        raise UsageError(
            f"{condition} would select episodes of {place} that have {other}. If those are meant "
            f"too, add the condition {replace(other, negated=True)}. If not, give them a tag that "
            f"is less alike, or leave the condition out."
        )


def _resembles(condition: Condition, stored: Json) -> bool:
    """Whether a stored value that is not the condition's was probably meant to be."""
    if condition.sign != "=":
        return False
    if isinstance(condition.value, bool):
        return stored is not None and is_true(stored) == condition.value
    return isinstance(stored, str) and condition.wanted.nearly_equals(stored)
