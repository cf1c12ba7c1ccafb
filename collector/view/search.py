"""The filter above the table. It runs here, where the whole of every record is.

Its language is that of `where=`. Since it changes nothing, it forgives more: it ignores a word
that cannot work, and takes a name or value that is nearly right where none is exactly so.
"""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from collector._types import Json
from collector.errors import UsageError
from collector.index.additions.conditions import (
    FIELDS,
    Condition,
    Subject,
    Vocabulary,
    field_of,
    split_words,
)
from collector.schema.records import Part
from collector.view.text import shortened

#: The tag that says whether an episode is bad or good.
VERDICT = "bad"
#: Whether the episode at a position passes.
Test = Callable[[int], bool]


class Search:
    """Finds episodes among `parts`. It keeps what it has gathered for the next keystroke."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._vocabulary = Vocabulary([part.metadata for part in parts], FIELDS | {"index": 0})
        self._columns: dict[Subject, Sequence[Json]] = {
            Subject("field", "index"): range(len(parts))
        }

    def find(self, text: str) -> tuple[list[int], str]:
        """Return the positions that pass, and a hint."""
        sides, hints = self._read(text)
        everything = range(len(self._parts))
        passed: set[int] = set()
        for side in list(filter(None, sides)) or [[]]:
            left: Sequence[int] = everything
            for _, test in side:
                left = list(filter(test, left))
            passed.update(left)
        if self._parts and not passed:
            tests = itertools.chain(*sides)
            vain = next((word for word, test in tests if not any(map(test, everything))), None)
            hints.append(f"No episode passes {vain or 'all of these words at once'}.")
            if vain and re.fullmatch(r"\w+", vain) and self.find(f'"{vain}" ')[0]:
                hints.append(f'"{vain}" in quotes also finds parts of words.')
        return sorted(passed), " ".join(hints)

    def _read(self, text: str) -> tuple[list[list[tuple[str, Test]]], list[str]]:
        """The words on each side of `or` with their tests, and a hint for each that is left out."""
        whole, certain = self._vocabulary.as_one_comparison(text)
        if whole and certain:
            return [[(shortened(text, 60), self._test(whole))]], []
        try:
            words = split_words(text)
        except UsageError as error:
            return [], [f"The filter is ignored: {error}"]
        sides: list[list[tuple[str, Test]]] = [[] for _ in words]
        hints = []
        for tests, side in zip(sides, words, strict=True):
            for word in side:
                typed = shortened(word[0], 60)
                try:
                    tests.append((typed, self._test(self._condition(word))))
                except UsageError as error:
                    hints.append(f"{typed} is ignored: {error}")
        return sides, hints

    def _condition(self, word: re.Match[str]) -> Condition:
        vocabulary = self._vocabulary
        condition = vocabulary.condition(word)
        if vocabulary.knows(condition.subject):
            return condition
        name = condition.subject.name
        if alike := vocabulary.keys_like(name):
            return replace(condition, subject=Subject("key", alike[0]))
        if name == VERDICT:  # Before the first verdict, `bad=true` passes none and `bad=none` all.
            return condition
        raise UsageError(f"no episode has {shortened(name, 60)!r}. {vocabulary.advice_on(name)}")

    def _test(self, condition: Condition) -> Test:
        subject, wanted = condition.subject, condition.wanted
        if subject not in self._columns:
            self._columns[subject] = [
                subject.value_in(part.metadata, functools.partial(field_of, part))
                for part in self._parts
            ]
        column = self._columns[subject]
        if condition.sign == "=" and not any(map(wanted.equals, column)):
            return lambda position: wanted.nearly_equals(column[position]) != condition.negated
        return lambda position: condition.accepts(column[position])
