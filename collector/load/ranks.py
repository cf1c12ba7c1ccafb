"""How one rank's state resumes on other ranks, or with another batch size.

Ranks never talk to each other. One knows what the others have served of an epoch because all have
the same seed, and have taken equally many batches.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from collector._types import JsonObject
from collector.errors import UsageError
from collector.load.drawing import NAMED, Cursor, Drawer
from collector.load.samplers.epoch import Epoch, draw_key, upgraded
from collector.load.samplers.stream import Stream
from collector.load.sources import LoaderDatasets
from collector.window.windows import Sampler

#: The next seed for each kind of loader, far from the seeds that people choose.
_SEEDS: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2**52))


def common_seed(
    sampler: Sampler, given: int | None, places: Sequence[str], arguments: JsonObject
) -> int | None:
    """The given seed, or one on which the ranks of a shuffled epoch agree. None if any will do.

    All ranks run one program, so each counts the loaders like this one that it has made. A program
    that makes a new loader for each epoch thus gets a new order each time.
    """
    if given is None and arguments["world_size"] > 1 and _shuffles(sampler):
        return next(_SEEDS[repr((places, arguments))])
    return given


def has_common_seed(state: Mapping[str, Any], given: int | None) -> bool:
    """Whether all ranks had the state's seed. States of earlier releases do not say."""
    return bool(
        state.get("common_seed") or given == state["seed"] or state["arguments"]["world_size"] == 1
    )


def check_seed(
    sampler: Sampler, state: Mapping[str, Any], changed: set[str], given: int | None
) -> None:
    """Refuse to carry an epoch over to other ranks if it seems that each had a seed of its own."""
    if not _shuffles(sampler) or not changed - {"batch_size"} or state["ended"]:
        return
    saved, seed, (epoch,) = state["arguments"], state["seed"], state["cursor"][1]
    if not (epoch or state["skip"]) or (epoch or {}).get("world", saved["world_size"]) == 1:
        return
    if given not in (None, seed) or not has_common_seed(state, given):
        raise UsageError(
            f"Rank {saved['rank']} of {saved['world_size']} saved the state within an epoch, with "
            f"seed={seed}, but this loader has seed={given}. If all ranks had that seed, pass it "
            f"here too. If each had its own, the state cannot say what the others have served: "
            f"give each of {saved['world_size']} ranks the state that it saved."
        )


def doubts(sampler: Sampler, state: Mapping[str, Any], changed: set[str]) -> list[str]:
    """What to warn of: only its author knows whether a sampler's state suits another rank."""
    known = isinstance(sampler, tuple(NAMED.values()))
    if known or not changed or all(sampler_state is None for sampler_state in state["cursor"][1]):
        return []
    saved = ", ".join(f"{name}={state['arguments'][name]}" for name in sorted(changed))
    return [f"{type(sampler).__name__} goes on from the Draw.state that it made with {saved}."]


def carried_over(
    sampler: Sampler,
    state: Mapping[str, Any],
    changed: set[str],
    cursor: Cursor,
    datasets: LoaderDatasets,
) -> Cursor:
    """Turn the state's `cursor` into that of a loader whose `changed` arguments differ."""
    saved = state["arguments"]
    rank, ranks, count = saved["rank"], saved["world_size"], saved["batch_size"]
    is_epoch = isinstance(sampler, Epoch)
    if is_epoch and cursor.states[0]:
        cursor = cursor._replace(states=(upgraded(cursor.states[0], rank, ranks, count),))
    if not changed:
        return cursor
    rules = datasets.members[0].rules._replace(rank=rank, world_size=ranks)
    drawer = Drawer(sampler, count, saved["weights"], state["seed"], rules)
    # The batches that DataLoader workers took are only counted. Draw them as they were drawn then.
    if cursor.skip and not (is_epoch and changed == {"rank"}):
        offers = [
            offer._replace(windows=replace(offer.windows, rank=rank, world_size=ranks))
            for offer in datasets.offers()
        ]
        skip, cursor = cursor.skip, cursor._replace(skip=0)
        while skip and (drawn := drawer.draw(offers, cursor)):
            skip, cursor = skip - 1, drawn[2]
    if is_epoch and cursor.states[0]:
        return cursor._replace(states=(_with_all_keys(cursor, drawer, rank),))
    if isinstance(sampler, Stream) and changed != {"world_size"}:
        return cursor._replace(states=(None,) * len(cursor.states))
    return cursor


def _with_all_keys(cursor: Cursor, drawer: Drawer, rank: int) -> JsonObject:
    """An epoch's state with the key of every rank that began the pass."""
    epoch: JsonObject = cursor.states[0]
    world, keys = epoch["world"], epoch["keys"]
    if len(keys) == 1 < world:
        # The pass began this many batches ago, or fewer if an earlier release passed windows over.
        batches = -(-epoch["served"] // (world * drawer.batch_size))
        for number in range(cursor.number - batches, cursor.number):
            if draw_key(drawer.generator(rank, number)) == keys[0]:
                owners = range(min(world, sum(epoch["plan"]["counts"])))
                return epoch | {"keys": [draw_key(drawer.generator(r, number)) for r in owners]}
    return epoch


def _shuffles(sampler: Sampler) -> bool:
    return isinstance(sampler, Epoch) and sampler.shuffle
