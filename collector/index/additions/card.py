"""A dataset's card: what its fields may hold, and how several cards become one."""

import math
import random
import time
from collections.abc import Callable, Mapping, Sequence

from collector._types import Json, JsonObject
from collector.errors import NotFoundError, StorageError, UsageError
from collector.index.additions.files import CARD, CHECKSUM, encoded, invalid, read_object
from collector.schema.columns import TASKS
from collector.storage.folder import Folder

MAX_CARD_BYTES = 2**26
_ATTEMPTS = 100
_LEAST_PAUSE = 0.05


def _is_names(value: Json) -> bool:
    lists = value.values() if isinstance(value, dict) else [0]
    return all(
        names is None or (isinstance(names, list) and all(isinstance(name, str) for name in names))
        for names in lists
    )


def _is_table(value: Json) -> bool:
    lists = [value.get(key) for key in ("columns", "texts")] if isinstance(value, dict) else [0]
    return all(
        isinstance(texts, list) and all(isinstance(text, str | None) for text in texts)
        for texts in lists
    )


_FIELDS: dict[str, tuple[str, Callable[[Json], bool]]] = {
    **dict.fromkeys(("license", "citation", "description"), ("text", lambda v: isinstance(v, str))),
    "fps": ("a positive number", lambda v: type(v) in (int, float) and 0 < v < math.inf),
    "names": ("a list of texts for each column, such as {'action': ['x', 'y']}", _is_names),
    "sources": ("a list", lambda v: isinstance(v, list)),
    TASKS: ("an object with lists of texts as 'columns' and 'texts'", _is_table),
    CHECKSUM: ("left out", lambda v: False),
}


def problem_with(card: Mapping[str, Json]) -> str | None:
    for key, (expected, holds) in _FIELDS.items():
        if card.get(key) is not None and not holds(card[key]):
            return f"{key} must be {expected}, got {str(card[key])[:60]!r}"
    return None


def read_card(home: Folder) -> JsonObject:
    try:
        card = read_object(home, CARD)
    except NotFoundError:
        return {}
    if problem := problem_with(card):
        raise invalid(home, CARD, problem)
    return card


def updated(card: Mapping[str, Json], fields: Mapping[str, Json]) -> JsonObject:
    """None removes a field. `names` is updated column by column."""
    merged = {**card, **fields}
    if fields.get("names"):
        names = {**(card.get("names") or {}), **fields["names"]}
        merged["names"] = {
            name: listed for name, listed in names.items() if listed is not None
        } or None
    return {key: value for key, value in merged.items() if value is not None}


def update_card(home: Folder, fields: Mapping[str, Json]) -> JsonObject:
    """Write until a read shows the fields, since another process may be writing too."""
    for _ in range(_ATTEMPTS):
        began, card = time.monotonic(), read_card(home)
        if (wanted := updated(card, fields)) == card:
            return card
        data = encoded(wanted, indented=True)
        if len(data) > MAX_CARD_BYTES:
            raise UsageError(f"A card may take {MAX_CARD_BYTES >> 20} MiB. Store less in it.")
        home.create()
        home.publish(CARD, data)
        # Give a process that read the card before this write the time to overwrite it.
        time.sleep(_LEAST_PAUSE + random.SystemRandom().uniform(1, 3) * (time.monotonic() - began))
    raise StorageError(f"Other processes keep changing {home.where(CARD)}. Try again.")


def common(cards: Sequence[Mapping[str, Json]]) -> JsonObject:
    """The fields that all cards have alike, and the names that none of them contradicts."""
    first, *others = cards or [{}]
    card = {key: value for key, value in first.items() if all(o.get(key) == value for o in others)}
    named = [card.get("names") or {} for card in cards]
    names = {
        column: listed
        for by_column in named
        for column, listed in by_column.items()
        if all(other.get(column, listed) == listed for other in named)
    }
    return card | ({"names": names} if names else {})


def with_names(
    card: Mapping[str, Json], new_name: Callable[[str], str | None], widths: Mapping[str, int]
) -> JsonObject:
    """The card of a dataset whose columns were renamed, left out or widened."""
    names = {
        new: listed + [""] * (widths.get(new, 0) - len(listed))
        for old, listed in (card.get("names") or {}).items()
        if listed is not None and (new := new_name(old))
    }
    table = card.get(TASKS)
    columns = list(filter(None, map(new_name, table["columns"]))) if table else []
    tasks = {**table, "columns": columns} if table and columns else None
    return updated({**card, "names": names or None, TASKS: tasks}, {})
