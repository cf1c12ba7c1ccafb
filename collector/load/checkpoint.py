"""Whether a saved state fits the loader that it is given to."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from collector._types import JsonObject
from collector.errors import UsageError, VersionError
from collector.load.drawing import NAMED
from collector.window.layout import Layout
from collector.window.offer import WindowRules
from collector.window.windows import Sampler

VERSION = 1
_KEYS = {"arguments", "seed", "cursor", "skip", "ended", "episodes", "priorities", "written"}
#: The arguments that may differ from a state's.
_FREE = ("batch_size", "rank", "world_size")


def arguments(
    batch_size: int,
    sampler: Sampler,
    rules: WindowRules,
    weights: Sequence[float],
    layouts: Sequence[Layout],
) -> JsonObject:
    """The arguments that decide which rows are drawn, as plain data."""
    ours = type(sampler) in NAMED.values() and dataclasses.is_dataclass(sampler)
    layout = rules.layout
    optional = {
        "offsets": {name: list(offsets) for name, offsets in layout.offsets.items()},
        "frame_skip": layout.frame_skip,
        "goals": [f"{name}: {goals!r}" for name, goals in layout.goals.items()],
    }
    if any(each != layout for each in layouts):
        optional["shares"] = [f"{dict(each.offsets)} {each.frame_skip}" for each in layouts]
    return {name: value for name, value in optional.items() if value} | {
        "batch_size": batch_size,
        "length": layout.length,
        "sampler": repr(sampler) if ours else type(sampler).__name__,
        "pad": layout.pad,
        "capacity": rules.capacity,
        "weights": list(weights),
        "rank": rules.rank,
        "world_size": rules.world_size,
    }


def changed(state: Mapping[str, Any], arguments: Mapping[str, Any]) -> set[str]:
    """The arguments in which a state that fits differs from the loader."""
    return {name for name in _FREE if state["arguments"][name] != arguments[name]}


def check(state: Any, arguments: Mapping[str, Any]) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > VERSION:
        raise VersionError(
            f"The loader's state has version {version}, but this release reads up to {VERSION}. "
            f"Load it with the newer release of collector that saved it."
        )
    if version != VERSION or not state.keys() >= _KEYS:
        raise UsageError("load_state_dict takes what a SequenceLoader's state_dict() returned.")
    for name in (*arguments, *state["arguments"]):
        saved, value = state["arguments"].get(name), arguments.get(name)
        if saved != value and name not in _FREE:
            raise UsageError(
                f"The state was saved with {name}={saved}, but this loader has {name}={value}. "
                f"Build the loader as before, or start afresh without the state."
            )


def with_ids(state: Any, new: Mapping[str, str]) -> Any:
    """The state with other ids for some episodes, wherever it or a sampler's own state has them."""
    if not new:
        return state
    if isinstance(state, Mapping):
        return {new.get(key, key): with_ids(value, new) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(with_ids(item, new) for item in state)
    return new.get(state, state) if isinstance(state, str) else state
