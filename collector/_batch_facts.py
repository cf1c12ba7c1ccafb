"""What a loader tells its transforms of a batch, whatever `columns=` holds.

The loader puts it into the batch under keys that no column can have, so that it is joined and
sliced with the rows. Before the first transform it is taken out again, and from then on it is found
through `batch_facts()`. So a caller's function sees only what was asked for, and may call the
built-in transforms.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from collector._types import Arrays

#: No column's name has a backslash.
_HIDDEN = "\\"


class BatchFacts(NamedTuple):
    """A transform that moves rows brings these up to date."""

    #: `is_first` and the other flags of the window's rows.
    flags: Arrays
    #: For each key of the batch that has filler in some rows: true in those, which must stay zero.
    filler: Arrays
    #: The role of each key of `filler`, which has every action and every reward.
    roles: dict[str, str]
    #: The keys that `RelativeActions` has changed.
    relative: set[str]


CURRENT: ContextVar[BatchFacts | None] = ContextVar("batch_facts", default=None)


def batch_facts() -> BatchFacts:
    """Those of the batch that is being transformed. Outside a loader, they are empty."""
    return CURRENT.get() or BatchFacts({}, {}, {}, set())


def is_hidden(key: str) -> bool:
    return key.startswith(_HIDDEN)


def is_filler(key: str) -> bool:
    return is_hidden(key) and key.split(_HIDDEN)[1] not in ("flag", "relative")


def key_of(hidden: str) -> str:
    return hidden.split(_HIDDEN, 2)[2]


def hidden_flag(name: str) -> str:
    return f"{_HIDDEN}flag{_HIDDEN}{name}"


def hidden_filler(key: str, role: str) -> str:
    return f"{_HIDDEN}{role}{_HIDDEN}{key}"


def hidden_again(batch: Mapping[str, Any], facts: BatchFacts) -> dict[str, Any]:
    """Undoes `separated`, for a batch that further transforms will get."""
    count = len(next(iter(batch.values())))
    hidden = {hidden_flag(name): flags for name, flags in facts.flags.items()}
    for key, rows in facts.filler.items():
        hidden |= {hidden_filler(key, facts.roles.get(key, "other")): rows} if key in batch else {}
    relative = {hidden_filler(key, "relative"): np.ones(count, bool) for key in facts.relative}
    return {**batch, **hidden, **relative}


def separated(batch: Mapping[str, Any]) -> tuple[dict[str, Any], BatchFacts]:
    """The batch that the caller asked for, and what was hidden in it."""
    shown, found = {}, BatchFacts({}, {}, {}, set())
    for key, values in batch.items():
        if not is_hidden(key):
            shown[key] = values
            continue
        _, role, name = key.split(_HIDDEN, 2)
        if role == "flag":
            found.flags[name] = batch.get(name, values)  # A stream has its own `is_first`.
        elif role == "relative":
            found.relative.add(name)
        else:
            found.filler[name], found.roles[name] = values, role
    return shown, found
