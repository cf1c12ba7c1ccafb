"""What a column is, and which of its rows are real."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from collector._types import Flags, Json, JsonObject
from collector.errors import UsageError

Role: TypeAlias = Literal["observation", "action", "reward", "flag", "other"]
#: The argument `roles=`: by column, one or several of the words in `_WORDS`.
Roles: TypeAlias = Mapping[str, str | Iterable[str]] | None

FLAGS = ("is_first", "is_last", "is_terminal")
HAS_OBSERVATION = "has_observation"


class Meaning(NamedTuple):
    """A column's role, the rows in which its value is made up, and what its pictures hold."""

    role: Role
    #: It belongs to the step into its row, so row 0 holds zeros that are filler.
    step: bool = False
    #: Its source has no value for a finished episode's last row, which holds zeros.
    lacks_last: bool = False
    #: It comes with the observation, so a row without `has_observation` is a made-up repeat.
    observed: bool = False
    #: Its pictures hold depths, labels or the like, which must not be averaged as colours are.
    measured: bool = False

    def is_real(self, first: Any, last: Any, seen: Any = True) -> Flags:
        """Which rows hold a value of the source.

        The arguments broadcast, and say of each row whether it is row 0, whether it is the last of
        a finished episode, and whether it has an observation.
        """
        made_up = (first & self.step) | (last & self.lacks_last)
        return np.asarray(~(made_up | (np.logical_not(seen) & self.observed)))

    def real_range(self, last: Any, finished: Any) -> tuple[int, Any]:
        """The first and last row outside which `is_real` is false, given an episode's last row."""
        return int(self.step), last - (finished & self.lacks_last)

    @property
    def has_zero_rows(self) -> bool:
        return self.step or self.lacks_last


OBSERVATION = Meaning("observation", observed=True)
ACTION, REWARD = Meaning("action", step=True), Meaning("reward", step=True)
FLAG, OTHER = Meaning("flag"), Meaning("other")
#: What is made of an episode's observations, such as a label, and is no input unless stated.
DERIVED = Meaning("other", observed=True)

_WORDS: dict[str, dict[str, Any]] = {
    "observation": {"role": "observation", "step": False, "observed": True},
    "action": {"role": "action", "step": True, "observed": False},
    "reward": {"role": "reward", "step": True, "observed": False},
    "other": {"role": "other"},
    "step": {"step": True, "observed": False},
    "colours": {"measured": False},
    "colors": {"measured": False},
    "measurements": {"measured": True},
}
_MEASUREMENT = re.compile(
    r"(?<![a-z])(depths?|disparity|seg|segm|segment\w*|semantics?|instances?|masks?|labels?|"
    r"class|classes|ids?|xyz|pointmap|normals?|flow)(?![a-z])"
)


def is_action(name: str) -> bool:
    """Whether this is the action that every episode has, or a part of it."""
    return name == "action" or name.startswith("action/")


@functools.lru_cache(maxsize=4096)
def reserved_meaning(name: str) -> Meaning | None:
    """That of a name which the format gives a meaning, whatever else is said of the column."""
    if name in FLAGS or name == HAS_OBSERVATION:
        return FLAG
    return ACTION if is_action(name) else REWARD if name == "reward" else None


@functools.lru_cache(maxsize=4096)
def usual_meaning(name: str, dtype: np.dtype, shape: tuple[int, ...], optional: bool) -> Meaning:
    """What a column is taken for if nothing is stated. A manifest states only what differs."""
    if reserved := reserved_meaning(name):
        return reserved
    meaning = OTHER if optional or name.startswith("info/") else OBSERVATION
    if len(shape) not in (2, 3) or dtype.kind == "U":
        return meaning
    colours = dtype == np.uint8 or (dtype.kind == "f" and shape[2:] in ((3,), (4,)))
    named = _MEASUREMENT.search(name.lower()) and not re.search("rgb|colou?r", name.lower())
    return meaning._replace(measured=not colours or bool(named))


def chosen_roles(roles: Roles) -> dict[str, tuple[str, ...]]:
    """Check the argument `roles=`."""
    if not isinstance(roles, Mapping | None):
        raise UsageError(f"roles must be a dict such as {{'mask': 'measurements'}}, got {roles!r}.")
    chosen = {}
    for name, given in (roles or {}).items():
        several = isinstance(given, Iterable) and not isinstance(given, str)
        chosen[name] = words = tuple(map(str, given if several else [given]))
        if not words or not _WORDS.keys() >= set(words):
            raise UsageError(
                f"roles[{name!r}] must be one or several of {', '.join(_WORDS)}; got {given!r}."
            )
        if reserved_meaning(name):
            raise UsageError(f"The name {name!r} decides its role. Leave it out of roles.")
    return chosen


def with_words(meaning: Meaning, words: Iterable[str]) -> Meaning:
    for word in words:
        meaning = meaning._replace(**_WORDS[word])
    return meaning


def to_json(meaning: Meaning) -> JsonObject:
    return {key: value for key, value in meaning._asdict().items() if value}


def from_json(described: Json) -> Meaning:
    """Raises ValueError for anything that `to_json` does not give. Unknown fields are ignored."""
    fields = described if isinstance(described, dict) else {}
    flags = [fields.get(name, False) for name in Meaning._fields[1:]]
    if fields.get("role") not in get_args(Role) or any(type(flag) is not bool for flag in flags):
        raise ValueError(f"{str(described)[:80]} is not the meaning of a column")
    return Meaning(fields["role"], *flags)
