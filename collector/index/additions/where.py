"""The argument `where=`: choosing episodes by their metadata and tags."""

import difflib
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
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
        if isinstance(found, str) != isinstance(value, str):  # One may have been typed as text.
            found, value = (typed_value(v) if isinstance(v, str) else v for v in (found, value))
        same = found == value and isinstance(found, bool) == isinstance(value, bool)
        return bool(same) == self.equal

    def resembles(self, found: Json) -> bool:
        """Whether a value that is not this one's was probably meant to be."""
        if isinstance(self.value, bool):
            no = str(found).strip().lower() in ("0", "0.0", "no", "n", "off", "false", "")
            return not isinstance(found, bool | None) and no != self.value
        texts = isinstance(found, str) and isinstance(self.value, str)
        return texts and found.strip().casefold() == self.value.strip().casefold()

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


def check_conditions(
    wanted: Sequence[Condition],
    metadata: Sequence[Mapping[str, Json]],
    removed: Collection[str],
    where: str,
) -> None:
    """Raise if a condition would let episodes pass that it was probably meant to stop.

    `metadata` has each episode's, with its tags. `removed` are keys that some episodes once had.
    """
    keys = {key for fields in metadata for key in fields}.union(removed)
    passing = [
        fields for fields in metadata if all(condition.holds(fields) for condition in wanted)
    ]
    for condition in wanted if metadata else ():
        key, value = condition.key, condition.value
        alike = sorted(other for other in keys - {key} if other.casefold() == key.casefold())
        if key not in keys and (alike or condition.holds({})):
            raise UsageError(
                f"No episode of {where} has the key {key!r}, so {condition} would select "
                f"{'them all' if condition.holds({}) else 'none'}. The keys are: "
                f"{', '.join(alike or sorted(keys)) or 'none'}. Check its spelling, and give "
                f"sidecar= (--sidecar) if the tags are in one. If none is tagged yet, leave it out."
            )
        if condition.equal and value is not None:
            continue
        doubtful = [(k, fields[k]) for fields in passing for k in (key, *alike) if k in fields]
        doubtful = [
            (k, v) for k, v in doubtful if condition.resembles(v) or _stops(condition, k, v)
        ]
        stops_none = all(map(condition.holds, metadata))
        # If some episode has true, 1 is another value. If none has, 1 probably stands for true.
        doubtful = [(k, v) for k, v in doubtful if stops_none or type(v) not in (int, float)]
        if isinstance(value, str) and stops_none:
            texts = {fields[key] for fields in passing if isinstance(fields.get(key), str)}
            doubtful += [(key, text) for text in difflib.get_close_matches(value, texts, 1, 0.8)]
        for other in doubtful[:1]:
            raise UsageError(
                f"{condition} would select episodes of {where} that have {Condition(*other)}. If "
                f"those are meant too, add the condition {Condition(*other, equal=False)}. If not, "
                f"give them a tag that is less alike, or leave the condition out."
            )


def _stops(condition: Condition, key: str, value: Json) -> bool:
    """Whether the value would fail the condition, if its key were spelt as the condition's."""
    return key != condition.key and not condition.holds({condition.key: value})
