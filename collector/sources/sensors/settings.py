"""The arguments that say how sensors become rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, TypeAlias

from collector import _args
from collector.errors import UsageError
from collector.schema.meaning import is_action

RULES = ("latest", "nearest", "linear", "all")
NANOSECONDS = 10**9
MIN_FPS, MAX_FPS = 0.001, 10_000
MAX_LENGTH = 2**16

#: In seconds: one number for all observations, or one for each column that is named.
MaxAge: TypeAlias = float | Mapping[str, float] | None


def role_of(column: str) -> str:
    """Observations decide which rows there are, and an action which of them follow each other."""
    if is_action(column):
        return "action"
    return "other" if column == "reward" or column.startswith("info/") else "observation"


@dataclass(frozen=True)
class Settings:
    """`fps`, `rules`, `max_age` and `max_lengths`, checked. The key "*" is for all observations."""

    fps: float
    rules: Mapping[str, str]
    max_ages: Mapping[str, float]
    max_lengths: Mapping[str, int]

    @classmethod
    def checked(cls, fps: Any, rules: Any, max_age: Any, max_lengths: Any) -> "Settings":
        if (rate := _args.number("fps", fps, MAX_FPS)) < MIN_FPS:
            raise UsageError(f"fps must be a number from {MIN_FPS} to {MAX_FPS}, got {fps!r}.")
        rules = _by_column("rules", rules, "'linear'")
        for name, rule in rules.items():
            if rule not in RULES or (name, rule) == ("reward", "all"):
                allowed = ", ".join(map(repr, RULES[:-1] if name == "reward" else RULES))
                raise UsageError(f"rules[{name!r}] must be one of {allowed}; got {rule!r}.")
        given = max_age if isinstance(max_age, Mapping | None) else {"*": max_age}
        ages = {
            name: _args.number("max_age" if name == "*" else f"max_age[{name!r}]", seconds)
            for name, seconds in _by_column("max_age", given, "0.5").items()
        }
        lengths = {}
        for name, length in _by_column("max_lengths", max_lengths, "64").items():
            if rules.get(name) != "all":
                raise UsageError(f"max_lengths names {name!r}, whose rule is not 'all'.")
            lengths[name] = _args.whole_number(f"max_lengths[{name!r}]", length, 1, MAX_LENGTH)
        return cls(int(rate) if rate.is_integer() else rate, rules, ages, lengths)

    @property
    def row_ns(self) -> Fraction:
        """The time between two rows. It is exact, so that rows do not drift."""
        return NANOSECONDS / Fraction(self.fps).limit_denominator(100_000)

    @property
    def named(self) -> dict[str, str]:
        """Each column that an argument names, with that argument."""
        ages = dict.fromkeys(self.max_ages.keys() - {"*"}, "max_age")
        return ages | dict.fromkeys(self.rules, "rules")

    def rule(self, column: str) -> str:
        return self.rules.get(column, "latest")

    def max_age(self, column: str, *, is_text: bool = False) -> float | None:
        """In seconds; None where it follows from the sensor's period."""
        if column in self.max_ages:
            return self.max_ages[column]
        is_observation = role_of(column) == "observation"
        # A command or an instruction is sent when it changes, and holds until the next.
        if is_text or not (is_observation or self.rule(column) in ("nearest", "linear")):
            return math.inf
        return self.max_ages.get("*") if is_observation else None


def _by_column(argument: str, given: Any, example: str) -> dict[str, Any]:
    if not isinstance(given, Mapping | None):
        raise UsageError(
            f"{argument} must name each column, as in {{'joints': {example}}}, got {given!r}."
        )
    _args.names(argument, list(given or ()))
    return dict(given or {})
