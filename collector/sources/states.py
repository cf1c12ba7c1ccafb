"""Several observation columns as one vector, for formats whose users expect a single state."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from collector import _args
from collector.errors import UsageError
from collector.formats.containers.lazy import Columns, Lazy, LazyColumn, length
from collector.schema.columns import Column


def check_flatten(options: Mapping[str, Any]) -> None:
    _args.flag("flatten", options.get("flatten", False))


def is_state(column: Column) -> bool:
    # Dreamer stores these beside its observations, and a state with them would give the end away.
    if column.name in ("discount", "done", "logprob") or column.name.startswith("log_"):
        return False
    return not column.text and not (column.dtype == np.uint8 and len(column.shape) >= 2)


def plan_state(target: str, observations: Sequence[Column]) -> tuple[list[str], str]:
    """Return the columns that `flatten` joins, and the note that says where each one ends up."""
    states = list(filter(is_state, observations))
    if not states:
        raise UsageError(
            f"flatten found no state among {', '.join(c.name for c in observations)}; it leaves "
            f"pixels and text alone. Leave the option out."
        )
    places, start = [], 0
    for column in states:
        places.append(f"{column.name} {start}:{(start := start + math.prod(column.shape))}")
    dtype = np.result_type(*(column.dtype for column in states))
    return [c.name for c in states], f"Joined as {dtype} into {target}: {', '.join(places)}."


def joined(columns: Columns, names: Sequence[str]) -> LazyColumn:
    parts = [(columns[name], math.prod(columns[name].shape[1:])) for name in names]
    dtype = np.result_type(*(part.dtype for part, _ in parts))
    return Lazy(
        (length(parts[0][0]), sum(width for _, width in parts)),
        dtype,
        lambda a, b: np.hstack([p[a:b].reshape(b - a, width) for p, width in parts], dtype=dtype),
    )
