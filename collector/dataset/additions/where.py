"""The argument `where=`: choosing episodes by their metadata and tags."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from collector import _args
from collector._types import Json
from collector.errors import UsageError
from collector.schema.values import as_json

Where: TypeAlias = Mapping[str, Json] | str | Iterable[str] | None


class Condition(NamedTuple):
    """A key that an episode lacks has the value None."""

    key: str
    value: Json
    equal: bool = True

    def holds(self, metadata: Mapping[str, Json]) -> bool:
        found, value = metadata.get(self.key), self.value
        same = found == value and isinstance(found, bool) == isinstance(value, bool)
        return bool(same) == self.equal

    def __str__(self) -> str:
        return f"{self.key}{'=' if self.equal else '!='}{json.dumps(self.value)}"


def typed_value(text: str) -> Json:
    """JSON where the text is that, with `True` and `None` in any case too; else the text."""
    word = text.strip().lower().replace("none", "null")
    try:
        return json.loads(word if word in ("true", "false", "null") else text, parse_constant=str)
    except ValueError:
        return text.strip()


def conditions(where: Where) -> tuple[Condition, ...]:
    """From a dict of values, or from texts such as "bad=true" and "task!=stack"."""
    if isinstance(where, Mapping):
        return tuple(Condition(*item) for item in as_json("where", where).items())
    found = []
    for text in () if where is None else _args.names("where", where):
        if not (parts := re.fullmatch(r"\s*([^=!<>]*[^=!<>\s])\s*(!=|==?)(.*)", text, re.DOTALL)):
            raise UsageError(
                f"where (--where) takes KEY=VALUE or KEY!=VALUE, such as bad=true, got {text!r}."
            )
        found.append(Condition(parts[1], typed_value(parts[3]), parts[2] != "!="))
    return tuple(found)
