"""The newest rows of one publisher, in memory: all that are unpublished, and those still drawn.

Each running episode has a lane of `PagedRows` to itself, which the next one takes over. So row r of
an episode has the place `base + r`, and adding a row to each of many streams is a few array
operations. Every method is called under the lock of `Live`. One that Ctrl-C stops can be repeated.
"""

from collections import deque
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from collector._types import Array, Arrays, Flags, Integers
from collector.index.newest import newest_steps
from collector.schema.columns import (
    FLAG_COLUMNS,
    HAS_OBSERVATION,
    Column,
    blank,
    filler,
    scatter_rows,
)
from collector.schema.records import Ending, Part, sum_rewards
from collector.storage.joining import numbered
from collector.storage.paged import LANE_SHIFT, PagedRows
from collector.write.chunk import Chunk

#: Fewer rows or bytes than this are not cut off an episode that stays.
_LEAST_CUT_ROWS, _LEAST_CUT_BYTES = 1024, 2**18
#: `published` of an episode whose end is in a file.
WHOLE = 2**62


class HeldEpisodes:
    """Arrays with room for more, of which the first `len(heads)` entries are used. These are slots.

    Eviction makes a new object, so a slot of one object always means the same episode.
    """

    def __init__(self, heads: list[Part], numbers: Integers, totals: Array) -> None:
        #: The records. Their rows and rewards are those of the arrays instead.
        self.heads = heads
        self.slots = {head.id: slot for slot, head in enumerate(heads)}
        self._use(numbers, totals)

    def _use(self, numbers: Integers, totals: Array) -> None:
        #: Rows `start` to `rows` are held, and the first `published` are in files.
        self.base, self.start, self.rows, self.published = numbers[:4]
        #: `gone` marks one that was dropped.
        self.finished, self.created, self.gone = numbers[4:]
        self._numbers, self.totals = numbers, totals

    @classmethod
    def empty(cls) -> "HeldEpisodes":
        return cls([], np.zeros((7, 0), np.int64), np.zeros(0))

    def add(self, head: Part, place: int) -> int:
        slot = len(self.heads)
        if slot == len(self.totals):
            more = slot + 16
            self._use(np.pad(self._numbers, ((0, 0), (0, more))), np.pad(self.totals, (0, more)))
        start = head.start
        self._numbers[:, slot] = place - start, start, start, start, 0, head.created, 0
        self.totals[slot] = 0
        self.heads.append(head)
        self.slots[head.id] = slot
        return slot

    def select(self, slots: Integers) -> "HeldEpisodes":
        heads = [self.heads[slot] for slot in slots.tolist()]
        return HeldEpisodes(heads, self._numbers.take(slots, 1), self.totals.take(slots))

    def part(self, slot: int) -> Part:
        head, rows, total = self.heads[slot], self.rows.item(slot), self.totals.item(slot)
        return Part._make((*head[:2], 0, rows, *head[4:6], total, *head[7:]))


class LiveStore:
    def __init__(self, where: str) -> None:
        self.rows, self.episodes = PagedRows(where), HeldEpisodes.empty()
        #: Counts the rows that were new. `is_rearranged` is set by any change but growth.
        self.taken, self.is_rearranged = 0, True
        self._columns: tuple[Column, ...] = ()
        self._fillers: Arrays = {}
        #: For each lane, the place at which its next episode begins, and the id of its running one.
        self._ends: list[int] = []
        self._owners: list[str | None] = []
        self._free_lanes: deque[int] = deque()
        #: For `append`: the slot of each stream's running episode, or -1.
        self._of_streams = np.zeros(0, np.int64)

    def put(self, chunk: Chunk) -> None:
        """Copy rows that follow or replace those so far.

        A part's `total_reward` is read only if its episode is not held.
        """
        self._fit(chunk.columns)
        episodes, parts = self.episodes, chunk.parts
        self.is_rearranged |= chunk.name_taken is not None  # The folder may have that id.
        slots = [self._slot_for(part) for part in parts]
        starts, counts = np.array([part[2:4] for part in parts]).T
        firsts, (of_part, number) = episodes.base.take(slots) + starts, numbered(counts)
        addresses = self.rows.allocate(firsts.take(of_part) + number, firsts)
        self._write(addresses, chunk.arrays)
        arrays, row = self.rows.arrays, 0
        for slot, part in zip(slots, parts, strict=True):
            held, end = episodes.rows.item(slot), row + part.rows
            total = part.total_reward
            if held > episodes.start.item(slot):
                new_rewards = chunk.arrays["reward"][row + held - part.start : end]
                total = episodes.totals.item(slot) + sum_rewards(new_rewards)
            arrays["is_first"][addresses[row]] = not part.start
            if part.stop >= held:
                arrays["is_last"][addresses[end - 1]] = part.last
                arrays["is_terminal"][addresses[end - 1]] = part.last and bool(part.terminated)
                if part.revision > episodes.heads[slot].revision:
                    episodes.published[slot] = min(episodes.published.item(slot), part.start)
                episodes.heads[slot], episodes.finished[slot] = part, part.last
                episodes.totals[slot], episodes.rows[slot] = total, part.stop
                self.taken += part.stop - held
            row = end
        self.rows.note_written(addresses)

    def bind(self, ids: Sequence[str | None]) -> None:
        """Say which episode is the newest of each stream."""
        episodes = self.episodes
        slots = np.array([episodes.slots.get(key or "", -1) for key in ids], np.int64)
        known = slots[slots >= 0]
        slots[slots >= 0] = np.where(episodes.finished[known] | episodes.gone[known], -1, known)
        self._of_streams = slots

    def follows(self, streams: Array, first: Flags) -> bool:
        """Whether `append` can take rows that begin an episode just where `first` is true."""
        return (self._of_streams.take(streams) < 0).tobytes() == first.tobytes()

    def append(
        self,
        columns: tuple[Column, ...],
        streams: Array,
        values: Arrays,
        begun: Sequence[tuple[int, Part]],
        ended: Sequence[tuple[int, Ending]],
        zero_at_first: Collection[str],
        repeat: Sequence[str],
    ) -> None:
        """Add a row to each of some streams. After Ctrl-C, `put` must bring the rows again.

        `begun` and `ended` have positions among the rows. A row without `has_observation` repeats
        the row before it in the columns `repeat`.
        """
        self._fit(columns)
        episodes, of_streams = self.episodes, self._of_streams
        for at, head in begun:
            of_streams[streams[at]] = self._slot_for(head)
        slots, opening = of_streams.take(streams), [at for at, _ in begun]
        rows = episodes.rows.take(slots)
        places = episodes.base.take(slots) + rows
        addresses = self.rows.allocate(places, places[opening] if begun else None)
        self._write(addresses, values)
        arrays = self.rows.arrays
        if begun:
            arrays["is_first"][first_rows := addresses[opening]] = True
            for column in self.rows.columns:
                if column.name in zero_at_first:
                    arrays[column.name][first_rows] = blank(column)
        if repeat:
            lacking = ~values[HAS_OBSERVATION]
            before = self.rows.addresses(places[lacking] - 1)
            for name in repeat:
                arrays[name][addresses[lacking]] = arrays[name][before]
        for at, ending in ended:
            arrays["is_last"][addresses[at]], arrays["is_terminal"][addresses[at]] = (
                1,
                bool(ending[0]),
            )
        self.rows.note_written(addresses)
        if (rewards := arrays["reward"].take(addresses, 0)).ndim > 1:
            rewards = rewards.reshape(len(rewards), -1).sum(1, np.float64)
        episodes.totals[slots], episodes.rows[slots] = episodes.totals[slots] + rewards, rows + 1
        self.taken += len(slots)
        for at, (terminated, truncated) in ended:
            head = episodes.heads[slot := slots.item(at)]
            episodes.heads[slot] = head._replace(
                last=True, terminated=terminated, truncated=truncated
            )
            episodes.finished[slot], of_streams[streams[at]] = True, -1
            self._release(slot, episodes.rows.item(slot))

    def drop(self, key: str) -> None:
        if (slot := self.episodes.slots.get(key)) is not None:
            self.is_rearranged, self.episodes.gone[slot] = True, True
            self._release(slot, self.episodes.rows.item(slot))
            del self.episodes.slots[key]

    def note_published(self, parts: Sequence[Part]) -> None:
        episodes, self.is_rearranged = self.episodes, True
        for part in parts:
            slot = episodes.slots.get(part.id)
            if slot is not None and part.revision >= episodes.heads[slot].revision:
                episodes.published[slot] = WHOLE if part.last else part.stop
                if part.last:
                    episodes.totals[slot] = part.total_reward

    def evict(self, steps: int) -> None:
        """Forget the published rows that are not among the newest `steps`."""
        old, count = self.episodes, len(self.episodes.heads)
        slots = np.flatnonzero(old.gone[:count] == 0)
        slots = slots[old.created[slots].argsort(kind="stable")]
        rows, published = old.rows[slots], old.published[slots]
        kept = newest_steps(np.maximum(rows - 1, 0), old.finished[slots] > 0, steps)
        start = np.minimum(rows - 1 - kept, published - 1)
        least = min(_LEAST_CUT_ROWS, _LEAST_CUT_BYTES // self.rows.row_bytes)
        is_cut = start - old.start[slots] > np.maximum(kept // 2, least)
        start = np.where(is_cut, start, old.start[slots])
        stays = np.flatnonzero((kept > 0) | (published < WHOLE) | (old.finished[slots] == 0))
        stays = stays[slots[stays].argsort()]
        new = old.select(slots[stays])
        new.start[:] = start[stays]
        renumbered = np.full(count + 1, -1)
        renumbered[slots[stays]] = np.arange(len(stays))
        self.episodes, self._of_streams = new, renumbered[self._of_streams]
        self.is_rearranged, needed = True, np.array(self._ends, np.int64)
        # `_ends` lags behind a running episode, whose own first row counts instead.
        needed[[owner is not None for owner in self._owners[: len(needed)]]] = WHOLE
        np.minimum.at(needed, (new.base + new.start) >> LANE_SHIFT, new.base + new.start)
        self.rows.free_before(needed)

    def _fit(self, columns: tuple[Column, ...]) -> None:
        if columns is not self._columns:
            before = self.rows.columns
            self.rows.fit((*columns, *FLAG_COLUMNS))
            self.is_rearranged |= self.rows.columns != before
            self._fillers = {column.name: filler(column, 1) for column in self.rows.columns}
            self._columns = columns

    def _write(self, addresses: Integers, values: dict[str, Any]) -> None:
        arrays = self.rows.arrays
        for column in self.rows.columns:
            if (given := values.get(column.name)) is not None:
                scatter_rows(arrays[column.name], addresses, given)
            else:
                arrays[column.name][addresses] = self._fillers[column.name]

    def _slot_for(self, part: Part) -> int:
        """That of the part's episode, with a lane that has room for its rows."""
        episodes = self.episodes
        if (slot := episodes.slots.get(part.id)) is not None:
            rows = episodes.rows.item(slot)
            can_grow = part.stop <= rows or not episodes.finished.item(slot)
            if not (episodes.start.item(slot) <= part.start <= rows and can_grow):
                self.drop(part.id)
                slot = None
        if slot is None:
            lane = self._free_lanes.popleft() if self._free_lanes else len(self._ends)
            self._owners[lane : lane + 1] = [None]
            if lane == len(self._ends):
                self._ends.append(lane << LANE_SHIFT)
            slot = episodes.add(part, self._ends[lane])
            self._owners[lane] = part.id
            self.is_rearranged |= part.start > 0
        if part.last:
            self._release(slot, part.stop)
        return slot

    def _release(self, slot: int, rows: int) -> None:
        """Let the next episode have this one's lane, after so many rows."""
        episodes = self.episodes
        lane = (episodes.base.item(slot) + episodes.start.item(slot)) >> LANE_SHIFT
        if self._owners[lane] == episodes.heads[slot].id:
            self._ends[lane], self._owners[lane] = episodes.base.item(slot) + rows, None
            self._free_lanes.append(lane)
