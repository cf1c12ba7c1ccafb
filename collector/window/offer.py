"""Which windows the episodes of an index offer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from collector import _args
from collector._types import Array, Arrays, Flags, Integers
from collector.index.index import Index, empty_index
from collector.index.newest import newest_steps
from collector.read.read import Runs, read
from collector.read.resources import ReadResources
from collector.schema.columns import DTYPES, HAS_OBSERVATION, Column
from collector.window.layout import Layout, OwnRows
from collector.window.metadata import metadata_arrays
from collector.window.windows import Windows

#: It is read also where `columns=` leaves it out.
OBSERVED = Column(HAS_OBSERVATION, DTYPES["bool"], (), optional=True)
_NO_EPISODES = empty_index()


class WindowRules(NamedTuple):
    """What decides the windows that a set of episodes offers."""

    layout: Layout
    capacity: int | None = None
    crosses_episodes: bool = False
    rank: int = 0
    world_size: int = 1


def checked_capacity(capacity: int | None) -> int | None:
    return None if capacity is None else _args.whole_number("capacity", capacity, 1, 2**63 - 1)


class Offer(NamedTuple):
    """`index` has the episodes of `windows`, in the same order, and so have the arrays."""

    index: Index  # type: ignore[assignment]
    windows: Windows
    #: The episodes that are shorter than a window.
    skipped: Index
    #: The most usable rows of any episode.
    longest: int
    #: Whether some shard has `has_observation`, where the layout depends on that.
    lacks_observations: bool
    #: The last row that has an observation. Empty if the layout does not depend on it.
    last_seen: Integers
    #: By episode, the first rows of its windows where these are not consecutive. That happens if
    #: the episode fits between two rows of a window. Samplers still see consecutive numbers.
    irregular: Mapping[int, Integers]
    metadata: Arrays


def make_offer(index: Index, rules: WindowRules, resources: ReadResources, where: str) -> Offer:
    """The episodes of `index` must be in the order of their age."""
    rows, finished, layout = index.table.rows, index.table.finished, rules.layout
    first, usable = np.zeros(len(rows), np.int64), rows
    if rules.capacity is not None:
        kept = newest_steps(rows - 1, finished, rules.capacity)
        first = np.where((kept > 0) | (rows == 1), rows - 1 - kept, rows)
        usable = rows - first
    pad, (low, high) = layout.zero_pad, layout.reach()
    before, after = high * (pad in ("before", "both")), high * (pad in ("after", "both"))
    starts = first - (before + low) if before + low else first
    counts = usable + (before + after + low - high)
    if pad or rules.crosses_episodes:
        counts = np.maximum(counts, 1) * (usable > 0)

    wanted = _wanted_rows(layout, index, before + after > 0)
    last_seen = rows - 1 if wanted or layout.goals else rows[:0]
    lacking = bool(layout.offsets or layout.goals) and _lacks_observations(index)
    if lacking and (layout.goals or _may_end_unseen(wanted, high)):
        ends = Runs(np.arange(len(rows)), last_seen)
        last_seen = last_seen - ~read(index, ends, [OBSERVED], resources)[HAS_OBSERVATION]
    irregular: dict[int, Integers] = {}
    if wanted:
        extent = first, rows, finished, last_seen
        starts, counts, irregular = _with_real_rows(wanted, starts, counts, *extent)

    skipped, longest = _NO_EPISODES, int(usable.max(initial=0))
    if counts.min(initial=1) < 1:
        used = counts > 0
        if 1 in (is_short := (usable > 0) & (counts + first < 1)).tobytes():
            skipped = index.subset(is_short & ~used)
        # Under `capacity` only the oldest episodes are left out, which takes no copy.
        oldest = (flags := used.tobytes()).find(1)
        chosen = slice(oldest, None) if oldest >= 0 and flags.find(0, oldest) < 0 else used
        index, first = index.subset(chosen), first[chosen]
        starts, counts = starts[chosen], counts[chosen]
        last_seen = last_seen[chosen] if len(last_seen) else last_seen
        if irregular:
            places = used.cumsum() - 1
            irregular = {places.item(at): listed for at, listed in irregular.items() if used[at]}
    arrays: list[Array] = [
        array.view() for array in (first, index.rows, index.table.finished, starts, counts)
    ]
    for array in arrays:
        array.setflags(write=False)
    first, rows, finished, starts, counts = arrays
    ids = cast(Array, index)  # `Windows.ids` makes them of the index when first asked.
    place = rules.rank, rules.world_size
    windows = Windows(
        layout.length, ids, first, rows, finished, starts, counts, pad, *place, layout.step
    )
    metadata = metadata_arrays(index, layout.metadata, where)
    return Offer(index, windows, skipped, longest, lacking, last_seen, irregular, metadata)


def _wanted_rows(layout: Layout, index: Index, overhangs: bool) -> Sequence[OwnRows]:
    """Sets of rows of a window. It is offered only if each set has a real row."""
    if layout.pad == "edge":
        return list({needed for c in index.columns.values() if (needed := layout.own_rows(c))})
    if overhangs and layout.step > 1:
        return [OwnRows(tuple(range(0, layout.length * layout.step, layout.step)))]
    return ()


def _lacks_observations(index: Index) -> bool:
    if HAS_OBSERVATION in index.columns:
        return True
    distinct = {id(shard.columns): shard.columns for shard in index.stored.shards}
    return any(c.name == HAS_OBSERVATION for columns in distinct.values() for c in columns)


def _may_end_unseen(wanted: Sequence[OwnRows], high: int) -> bool:
    """Whether a window's only row of some observation can be its episode's last."""
    # An observation at offset 0 or before is inside; a later row then keeps it off the last.
    needs_later_row = high > 0 or any(min(needed.offsets) > 0 for needed in wanted)
    return any(w.meaning.observed and not (0 in w.offsets and needs_later_row) for w in wanted)


def _with_real_rows(
    wanted: Sequence[OwnRows],
    starts: Integers,
    counts: Integers,
    first: Integers,
    rows: Integers,
    finished: Flags,
    last_seen: Integers,
) -> tuple[Integers, Integers, dict[int, Integers]]:
    """Narrow each episode's windows to those that have a real row of each of `wanted`."""
    stops, gapped, bounds = starts + counts, np.zeros(len(rows), bool), []
    for needed in wanted:
        offsets = np.unique(needed.offsets)
        lowest, high = needed.meaning.real_range(rows - 1, finished)
        low = np.maximum(first, lowest)
        high = np.minimum(high, last_seen) if needed.meaning.observed else high
        starts = np.maximum(starts, low - offsets[-1])
        stops = np.minimum(stops, np.where(high < low, starts, high - offsets[0] + 1))
        gapped |= high - low + 1 < np.diff(offsets).max(initial=0)
        bounds.append((offsets, low, high))
    counts, irregular = stops - starts, {}
    known: dict[tuple[int, ...], Integers] = {}
    for at in np.flatnonzero(gapped & (counts > 0)).tolist():
        shape = first.item(at), rows.item(at), finished.item(at), last_seen.item(at)
        if shape not in known:
            listed = np.arange(starts[at], stops[at])
            for offsets, low, high in bounds:
                earlier = offsets.searchsorted(low[at] - listed)
                listed = listed[offsets.searchsorted(high[at] - listed, "right") > earlier]
            known[shape] = listed
        if len(known[shape]) < counts[at]:
            irregular[at], counts[at] = known[shape], len(known[shape])
    return starts, counts, irregular
