"""Facts that make rows comparable, checked wherever datasets meet.

Rates and units of depth must agree. Elements whose names stand in another order are reordered, and
numbers of tasks are changed to those of one table.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from collector._types import Integers, Json, JsonObject
from collector.errors import SchemaError
from collector.index.additions import card
from collector.index.recoding import Recoding
from collector.schema.columns import TASKS

#: Rates that differ by less, such as 29.97 and 30, count as the same.
_RATE_TOLERANCE = 0.01


class Agreement(NamedTuple):
    #: What holds for all members, once they are recoded.
    card: JsonObject
    #: For each member, by column.
    recodings: list[dict[str, Recoding]]


def agree(members: Sequence[tuple[str, Mapping[str, Json], Collection[str]]]) -> Agreement:
    """`members` are `(where, card, column names)`. The first to name elements sets their order."""
    cards = [dict(stated) for _, stated, _ in members]
    recodings: list[dict[str, Recoding]] = [{} for _ in members]
    if len(members) < 2:
        return Agreement(card.common(cards), recodings)
    _check_depth_units(members)
    seen: dict[str, list[tuple[str, list[str]]]] = {}
    for (where, _, columns), stated, recoded in zip(members, cards, recodings, strict=True):
        stated["names"] = names = dict(stated.get("names") or {})
        for name in [name for name in names if names[name] and name in columns]:
            names[name], order = _ordered(where, name, names[name], seen.setdefault(name, []))
            recoded |= {} if order is None else {name: Recoding(order=order)}
    tables = [stated.pop(TASKS, None) or {"columns": [], "texts": []} for stated in cards]
    indexing = list(dict.fromkeys(name for table in tables for name in table["columns"]))
    shared = {key: value for key, value in card.common(cards).items() if value or key != "names"}
    # A copy that was imported before cards had tables has numbers whose texts are not known.
    held = [{name for name in indexing if name in columns} for _, _, columns in members]
    if not indexing or any(has - {*t["columns"]} for has, t in zip(held, tables, strict=True)):
        return Agreement(shared, recodings)
    texts, numbers = list[str | None](), dict[str, int]()
    for table, own_names, recoded in zip(tables, held, recodings, strict=True):
        common = _joined(table["texts"], texts, numbers)
        if (common != np.arange(len(common))).any():
            recoded |= dict.fromkeys(own_names, Recoding(numbers=common))
    return Agreement(shared | {TASKS: {"columns": indexing, "texts": texts}}, recodings)


def _check_depth_units(members: Sequence[tuple[str, Mapping[str, Json], Collection[str]]]) -> None:
    seen: dict[str, tuple[str, str]] = {}
    for where, stated, columns in members:
        origin = stated.get("lerobot")
        units = origin.get("depth") if isinstance(origin, dict) else None
        for name, unit in units.items() if isinstance(units, dict) else ():
            if unit and name in columns:
                place, earlier = seen.setdefault(name, (where, unit))
                if unit != earlier:
                    raise SchemaError(
                        f"{where} has the depths of {name!r} in {unit}, but {place} has them in "
                        f"{earlier}. Use them apart, or take only other columns (columns=)."
                    )


def _ordered(
    where: str, column: str, names: list[str], seen: list[tuple[str, list[str]]]
) -> tuple[list[str], Integers | None]:
    """The names in the order of an earlier member that has the same ones, and that order."""
    folded = _folded(names)
    for place, earlier in seen:
        other = _folded(earlier)
        if folded == other:
            return earlier, None
        named = list(filter(None, folded))
        if sorted(folded) == sorted(other) and len(set(named)) == len(named):
            order = np.empty(len(folded), np.int64)
            order[np.argsort(other, kind="stable")] = np.argsort(folded, kind="stable")
            return earlier, order
        # A name is empty where a column was widened, which mixes unlike robots on purpose.
        moved = [n for n, o in zip(folded, other, strict=False) if n != o and n in other]
        if moved and len(folded) == len(other) and all(folded) and all(other):
            at = folded.index(moved[0])
            raise SchemaError(
                f"{where} has {names[at]!r} as element {at} of column {column!r}, but "
                f"{place} has it as element {other.index(moved[0])}, and their other names differ: "
                f"{names} and {earlier}. Give like elements the same names with `collector "
                f"describe --names`, and they are put in one order."
            )
    seen.append((where, names))
    return names, None


def _folded(names: Iterable[str]) -> list[str]:
    return [name.strip().casefold() for name in names]


def _joined(
    table: Sequence[str | None], texts: list[str | None], numbers: dict[str, int]
) -> Integers:
    """Add a table of tasks to `texts`, and return where each of its entries is there."""
    found, is_first = [], not texts
    for at, text in enumerate(table):
        if at < len(texts) and texts[at] == text:
            found.append(at)
        elif text in numbers and not is_first:
            found.append(numbers[text])
        else:
            found.append(len(texts))
            texts.append(text)
            if text is not None:
                numbers.setdefault(text, found[-1])
    return np.array(found, np.int64)


def check_rates(members: Iterable[tuple[str, Iterable[float | None]]], advice: str) -> None:
    """`members` are `(where, the rates of its episodes)`, with None for one that is not known."""
    known = [(where, rates) for where, noted in members if (rates := set(filter(None, noted)))]
    for where, rates in known[1:]:
        first, usual = known[0]
        ends = [min(rates), max(rates)], [min(usual), max(usual)]
        if not np.allclose(*ends, rtol=_RATE_TOLERANCE, atol=0):
            raise SchemaError(
                f"{where} has {_listed(rates)} steps a second (fps), but {first} has "
                f"{_listed(usual)}, so their rows are unequally far apart in time. If a rate is "
                f"wrong, correct it with `collector describe --fps`. {advice}"
            )


def _listed(rates: Iterable[float]) -> str:
    return " and ".join(f"{rate:g}" for rate in sorted(rates))
