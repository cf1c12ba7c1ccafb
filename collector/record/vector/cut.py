"""Cutting episodes out of a log in which the rows of many streams alternate.

A cut works on copies of the log's arrays, and writes only to free addresses of the row store, or
values that it would write again. It takes effect when its caller swaps in the new log. So Ctrl-C
in the middle of one loses nothing.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from collector._types import Array, Flags, Integers
from collector.record.vector.rows import Log, LogRows, RowStore, time_key
from collector.schema import records
from collector.schema.columns import HAS_OBSERVATION, Column, blank
from collector.schema.environment import Environment
from collector.schema.records import Part
from collector.write.chunk import Chunk
from collector.write.lifecycle import Delivery, Drop, Keep, Publish, Show

#: One cut hands over about this much at most, so that memory does not double when all streams end.
CUT_BYTES = 2**24


class CutRules(NamedTuple):
    """How a recorder cuts. The log has `columns`, which the folder admitted as `stored`."""

    environment: Environment | None
    keep_partial: bool
    columns: Sequence[Column] = ()
    stored: tuple[Column, ...] = ()
    #: The columns that are zero in an episode's first row.
    of_action: frozenset[str] = frozenset()
    row_bytes: int = 1
    part_rows: int = 2**62
    buffer_rows: int = 2**62
    #: False if the flags say that an episode ended, but not how.
    endings_known: bool = True
    #: Whether a loader watches, so that an episode gets its id and its time when it begins.
    watched: bool = False


class Cut:
    """Moves the log's rows into the row store, and then episodes from there into `deliveries`.

    `running` says for each stream whether its newest episode may go on. `more` rows follow the
    log's; they may be the caller's memory. Throughout, `chosen` has positions in `Episodes`.
    """

    def __init__(
        self, log: Log, store: RowStore, rules: CutRules, running: Flags, more: Sequence[LogRows]
    ) -> None:
        self._log, self._store, self._rules = log, store, rules
        self._newest, self._earlier_rows = log.newest.copy(), log.earlier_rows
        self.deliveries: list[Delivery] = []
        if pieces := [*log.rows, *more]:
            addresses = self._allocate(pieces[-1].stop)
            self._store_rows(pieces, addresses)
        else:
            addresses = log.episode_at[:0]
            store.prepare(rules.columns, len(log.episode_at), 0, 0)
            self._episodes, self._episode_at = log.episodes.extended(0), log.episode_at.copy()
            self._reopen_noted_rows()
        self._apply_notes(addresses)
        episodes = self._episodes
        self._is_newest = self._newest.take(episodes.stream) == np.arange(len(episodes))
        #: An episode has `_ended` by its flags. It is also `_over` if it was cut short.
        self._ended = episodes.terminated | episodes.truncated
        self._over = self._ended | ~(self._is_newest & running.take(episodes.stream))
        self._has_new_step = (episodes.rows > 1) & (episodes.rows != episodes.inherited_rows)

    def _allocate(self, count: int) -> Integers:
        """The lowest free addresses, so that the store's memory is that of its fullest moment."""
        episode_at, rules = self._log.episode_at, self._rules
        addresses, used = (episode_at < 0).nonzero()[0][:count], len(episode_at)
        if (lacking := count - len(addresses)) > 0:
            addresses = np.concatenate([addresses, np.arange(used, used + lacking)])
        self._episode_at = np.empty(used + lacking, np.int64)
        self._episode_at[:used] = episode_at
        likely = 2 * (min(rules.buffer_rows, 2**28 // rules.row_bytes) + count)
        self._store.prepare(rules.columns, used, used + lacking, likely)
        return addresses

    def _store_rows(self, pieces: Sequence[LogRows], addresses: Integers) -> None:
        """Find the episode and the step of each new row, and copy it to its address."""
        log, store, rules, count = self._log, self._store, self._rules, len(addresses)
        marks: Sequence[Array] = pieces[0][1:5]
        if len(pieces) > 1:
            marks = tuple(map(np.concatenate, list(zip(*pieces, strict=True))[1:5]))
        envs, first, terminated, truncated = marks
        time_keys, order = _sort_by_stream(pieces, envs)

        # In that order, the new rows of each episode are neighbours, from `starts` to `stops`.
        sorted_envs, begins = envs.take(order), first.take(order)
        begins[0] = True
        begins[1:] |= sorted_envs[1:] != sorted_envs[:-1]
        starts = begins.nonzero()[0]
        stops = np.empty_like(starts)
        stops[:-1], stops[-1] = starts[1:], count
        first_rows, last_rows = order.take(starts), order.take(stops - 1)
        streams = sorted_envs.take(starts)

        # They either continue their stream's newest episode, or begin a new one.
        chosen = log.newest.take(streams)
        new = (first.take(first_rows) | (chosen < 0)).nonzero()[0]
        episodes = self._episodes = log.episodes.extended(len(new))
        self._reopen_noted_rows()
        if len(new):
            new = new[time_keys[first_rows[new]].argsort()]
            chosen[new] = np.arange(len(log.episodes), len(episodes))
            episodes.stream[len(log.episodes) :] = streams[new]
            np.maximum.at(self._newest, streams[new], chosen[new])

        rows_before, lengths = episodes.rows.take(chosen), stops - starts
        sorted_addresses, last_before = addresses.take(order), episodes.last_address.take(chosen)
        if episodes.rows_sent.any():  # Free the sent rows that were kept only to be annotated.
            all_sent = (episodes.rows_sent.take(chosen) == rows_before) & (rows_before > 0)
            self._episode_at[last_before[all_sent]] = -1
        self._episode_at[sorted_addresses] = chosen.repeat(lengths)
        store.step[sorted_addresses] = np.arange(count) + (rows_before - starts).repeat(lengths)
        episodes.rows[chosen] = rows_before + lengths
        episodes.last_address[chosen] = addresses.take(last_rows)
        episodes.last_time_key[chosen] = time_keys.take(last_rows) + time_key(log.earlier_rows)
        episodes.terminated[chosen] = terminated.take(last_rows)
        episodes.truncated[chosen] = truncated.take(last_rows)
        self._earlier_rows += count
        for names in log.names:
            named = self._episode_at[addresses[names.rows]]
            episodes.id[named], episodes.created[named] = names.ids, names.created
        if rules.watched and len(new):
            self._give_ids(chosen[new])

        opening = addresses[first] if len(new) else None
        for column in rules.columns:
            store.write(column, pieces, addresses)
            if opening is not None and column.name in rules.of_action:
                store.arrays[column.name][opening] = blank(column)
        self._note_seeds(pieces, addresses)
        if repeating := [piece for piece in pieces if piece.repeat]:
            previous = np.empty(count, np.intp)
            previous[order[1:]], previous[first_rows] = sorted_addresses[:-1], last_before
            self._repeat_observations(repeating, addresses, previous)

    def _note_seeds(self, pieces: Sequence[LogRows], addresses: Integers) -> None:
        for piece in [piece for piece in pieces if piece.seeds]:
            chosen = self._episode_at[addresses[piece.stop - len(piece.envs) : piece.stop]]
            for position, seed in zip(chosen.tolist(), piece.seeds or (), strict=True):
                if seed is not None:
                    self._episodes.seed[position] = seed

    def _repeat_observations(
        self, pieces: Sequence[LogRows], addresses: Integers, previous: Integers
    ) -> None:
        """Fill the rows that lack an observation from `previous`, the address of the row before."""
        for piece in pieces:
            rows = slice(piece.stop - len(piece.envs), piece.stop)
            lacking = ~piece.values[HAS_OBSERVATION]
            for array in map(self._store.arrays.__getitem__, piece.repeat):
                array[addresses[rows][lacking]] = array[previous[rows][lacking]]

    def _reopen_noted_rows(self) -> None:
        """A row from before this log that a note changes must be sent and shown again."""
        if not self._log.notes:
            return
        rows, episodes = np.concatenate([note.rows for note in self._log.notes]), self._episodes
        chosen = np.unique(self._log.newest[~rows[rows < 0]])
        self._revise_if_sent(chosen)
        episodes.end_shown[chosen] = False
        shown = np.minimum(episodes.rows_shown[chosen], episodes.rows[chosen] - 1)
        episodes.rows_shown[chosen] = shown

    def _apply_notes(self, addresses: Integers) -> None:
        log, episodes = self._log, self._episodes
        if not log.notes:
            return
        # With the streams appended in reverse, `~stream` indexes its newest row from the end.
        newest_addresses = np.append(log.episodes.last_address, 0)[log.newest[::-1]]
        address_of = np.concatenate([addresses, newest_addresses])
        for note in log.notes:
            noted = address_of[note.rows]
            for name, values in note.values.items():
                self._store.arrays[name][noted] = values
            if note.metadata:
                older = log.newest[~note.rows.clip(max=-1)]
                for position in np.where(note.rows < 0, older, self._episode_at[noted]).tolist():
                    episodes.tags[position] = (episodes.tags[position] or {}) | note.metadata

    def _revise_if_sent(self, chosen: Integers) -> None:
        """Where every row was handed over, the next part repeats the last, as a newer revision."""
        episodes = self._episodes
        chosen = chosen[episodes.rows_sent[chosen] == episodes.rows[chosen]]
        episodes.rows_sent[chosen] -= 1
        episodes.revision[chosen] += 1
        episodes.repeats_row[chosen], episodes.end_sent[chosen] = True, False

    def _give_ids(self, chosen: Integers) -> None:
        """Give an id and a time, in this order, to those that have none."""
        episodes = self._episodes
        if count := len(unnamed := chosen[episodes.created[chosen] == 0]):
            episodes.id[unnamed] = records.new_ids(count)
            episodes.created[unnamed] = records.now(count) + np.arange(count)

    def _wanted(self) -> Flags:
        """Which episodes are to be stored if they are over. Stored parts cannot be dropped."""
        episodes = self._episodes
        wanted: Flags = self._has_new_step
        if not self._rules.keep_partial:
            wanted = wanted & (self._ended | episodes.is_wanted | episodes.is_stored)
        return wanted

    def show(self, log_is_shown: bool = False) -> None:
        """Add what a loader has yet to see to `deliveries`. It may have all rows of the log."""
        episodes, over = self._episodes, self._over
        has_new_row = episodes.rows != episodes.inherited_rows
        if log_is_shown:
            episodes.rows_shown[has_new_row] = episodes.rows[has_new_row]
            episodes.end_shown |= self._ended & self._has_new_step
        due = (episodes.rows_shown < episodes.rows) | (over & ~episodes.end_shown)
        chosen = (due & has_new_row & ~episodes.end_sent).nonzero()[0]
        unwanted = (over & ~self._wanted())[chosen]
        self.deliveries += [Drop(key) for key in episodes.id[chosen[unwanted]] if key]
        if not len(chosen := chosen[~unwanted]) or not self._rules.stored:
            return
        if not episodes.created.all():  # First those that are over, in the order of their ends.
            self._give_ids(np.lexsort((np.where(over, episodes.last_time_key, 0), ~over)))
        stop, last = episodes.rows.take(chosen), over.take(chosen)
        known = np.maximum(episodes.rows_shown, episodes.rows_sent).take(chosen)
        episodes.rows_shown[chosen], episodes.end_shown[chosen] = stop, last
        self.deliveries.append(
            Show(self._chunk(chosen, np.minimum(known, stop - 1), stop, last)[0])
        )

    def send(self, keep: Keep, partial: bool, just_ended_from: int) -> tuple[Log, Keep, bool]:
        """Add the episodes that are over to `deliveries`, and the parts that are due.

        An episode has just ended if its last row was logged from row `just_ended_from` on. Returns
        the log that is left, and what `EpisodeLifecycle._cut` returns.
        """
        episodes, is_newest, wanted = self._episodes, self._is_newest, self._wanted()
        waiting = self._over & ~episodes.end_sent
        just_ended = is_newest & (episodes.last_time_key >= time_key(just_ended_from, -1))
        leaving = waiting
        if keep is not Keep.NOTHING:
            leaving = waiting & ~(is_newest if keep is Keep.NEWEST else just_ended)
        chosen = (leaving & wanted).nonzero()[0]
        chosen = chosen[episodes.last_time_key[chosen].argsort()]
        chosen = np.concatenate([chosen, self._too_long(partial)])
        sizes = (episodes.rows - episodes.rows_sent)[chosen].cumsum()
        room = int(sizes.searchsorted(CUT_BYTES // self._rules.row_bytes)) + 1
        if len(chosen):
            self._send_parts(chosen[:room], partial)
        kept = Keep.NOTHING
        if keep is not Keep.NOTHING and (staying := waiting & ~leaving).any():
            kept = Keep.NEWEST if (staying & ~just_ended).any() else Keep.JUST_ENDED
        done_with = (leaving & ~wanted) | (episodes.end_sent & ~is_newest)
        return self.new_log(~done_with), kept, room < len(chosen)

    def drop(self, streams: Flags) -> tuple[Log, list[str]]:
        """The log without the newest episodes of these streams, and those that have parts."""
        episodes = self._episodes
        dropped = self._is_newest & streams.take(episodes.stream)
        self.deliveries += [Drop(key) for key in episodes.id[dropped] if key]
        return self.new_log(~dropped), episodes.id[dropped & episodes.is_stored].tolist()

    def inherit(self) -> Log:
        """The log for a copy: the running episodes of which nothing was handed over."""
        episodes = self._episodes
        episodes.inherited_rows[:], episodes.created[:], episodes.rows_shown[:] = (
            episodes.rows,
            0,
            0,
        )
        return self.new_log(~self._over & (episodes.rows_sent == 0) & (episodes.revision == 0))

    def new_log(self, kept: Flags | None = None) -> Log:
        """The log after this cut, with the `kept` episodes or all."""
        episodes, newest, episode_at = self._episodes, self._newest, self._episode_at
        if kept is not None and not kept.all():
            renumbered = np.append(np.where(kept, kept.cumsum() - 1, -1), -1)
            episodes = episodes.select(kept.nonzero()[0])
            newest, episode_at = renumbered[newest], renumbered.take(episode_at)
        return Log([], [], [], episodes, newest, episode_at, self._earlier_rows)

    def _too_long(self, partial: bool) -> Integers:
        """The running episodes of which a part is due: the longest, until the others fit."""
        episodes, rules = self._episodes, self._rules
        unsent = episodes.rows - episodes.rows_sent - (not partial)
        unsent = np.where(self._over | ~self._has_new_step, 0, unsent)
        if partial:
            return unsent.nonzero()[0]
        excess = int(unsent.sum()) - rules.buffer_rows
        if excess <= 0 and unsent.max(initial=0) < rules.part_rows:
            return unsent[:0]
        order = (-unsent).argsort(kind="stable")
        sizes = unsent[order]
        due = (sizes >= rules.part_rows) | (sizes.cumsum() - sizes < excess)
        chosen: Integers = order[due & (sizes > 1)]
        return chosen

    def _send_parts(self, chosen: Integers, partial: bool) -> None:
        """Hand over one part of each episode. The store keeps its newest row, to be annotated."""
        episodes, last = self._episodes, self._over[chosen]
        self._revise_if_sent(chosen)
        self._give_ids(chosen)
        # A running episode's newest row goes only with `partial`, so that it needs no revision.
        start, stop = episodes.rows_sent[chosen], episodes.rows[chosen] - ~(last | partial)
        chunk, addresses, totals = self._chunk(chosen, start, stop, last)
        self._episode_at[addresses] = -1
        self._episode_at[episodes.last_address[chosen]] = chosen
        episodes.rows_sent[chosen], episodes.total_reward[chosen] = stop, totals
        episodes.end_sent[chosen], episodes.repeats_row[chosen] = last, False
        self.deliveries.append(Publish(chunk))

    def _chunk(
        self, chosen: Integers, start: Integers, stop: Integers, last: Flags
    ) -> tuple[Chunk, Integers, Array]:
        """Rows `start` to `stop` of these episodes, with their addresses and the rewards so far."""
        episodes, rules, lengths = self._episodes, self._rules, stop - start
        offsets = lengths.cumsum() - lengths
        addresses = self._addresses(chosen, start, stop, offsets)
        arrays = self._store.read(rules.stored, addresses)
        totals = self._total_rewards(chosen, start, arrays["reward"], offsets)

        def listed(*fields: Array) -> list[list[Any]]:
            return [field.take(chosen).tolist() for field in fields]

        ids, created, revisions = listed(episodes.id, episodes.created, episodes.revision)
        seeds, streams, tags = listed(episodes.seed, episodes.stream, episodes.tags)
        terminated, truncated = listed(episodes.terminated, episodes.truncated)
        if not rules.endings_known:
            terminated = truncated = [None if ended else False for ended in truncated]
        metadata = [
            {"env_index": stream, **added} if added else {"env_index": stream}
            for stream, added in zip(streams, tags, strict=True)
        ]
        group, environment = itertools.repeat(None), itertools.repeat(rules.environment)
        fields = zip(
            *(ids, created, start.tolist(), lengths.tolist(), last.tolist(), revisions),
            *(totals.tolist(), terminated, truncated, seeds, group, metadata, environment),
            strict=False,
        )
        # A NamedTuple's own constructor takes twice as long.
        parts = list(map(tuple.__new__, itertools.repeat(Part), fields))
        return Chunk(rules.stored, arrays, parts), addresses, totals

    def _total_rewards(
        self, chosen: Integers, start: Integers, rewards: Array, offsets: Integers
    ) -> Array:
        """What was handed over before, plus the `rewards` from each episode's offset on."""
        repeats_row = self._episodes.repeats_row.take(chosen)
        if (repeats_row := repeats_row | (start < self._episodes.rows_sent.take(chosen))).any():
            rewards = rewards.copy()
            rewards[offsets[repeats_row]] = 0
        with np.errstate(all="ignore"):
            totals: Array = np.add.reduceat(rewards, offsets, dtype=np.float64)
            totals = totals.reshape(len(chosen), -1).sum(1) if totals.ndim > 1 else totals
            totals += self._episodes.total_reward.take(chosen)
        return totals

    def _addresses(
        self, chosen: Integers, start: Integers, stop: Integers, offsets: Integers
    ) -> Integers:
        """The address of each row of a chunk in which these episodes begin at `offsets`."""
        episodes = self._episodes
        count = int(offsets[-1] + stop[-1] - start[-1])
        if count == len(chosen) and (stop == episodes.rows.take(chosen)).all():
            only_newest: Integers = episodes.last_address.take(chosen)
            return only_newest
        # For each episode its place in `chosen`, or -1. The extra entry is for free addresses.
        place_of = np.full(len(episodes) + 1, -1)
        place_of[chosen] = np.arange(len(chosen))
        found = (place_of >= 0).take(self._episode_at).nonzero()[0]
        place, step = place_of.take(self._episode_at.take(found)), self._store.step.take(found)
        if len(found) != count:
            inside = (step >= start.take(place)) & (step < stop.take(place))
            found, place, step = found[inside], place[inside], step[inside]
        addresses = np.empty(count, np.int64)
        addresses[(offsets - start).take(place) + step] = found
        return addresses


def _sort_by_stream(pieces: Sequence[LogRows], envs: Array) -> tuple[Integers, Integers]:
    """Each row's `time_key`, and the order of the rows by stream and then by time."""
    time_keys = np.arange(0, time_key(len(envs)), time_key(1))
    if not (inserted := [(p.stop, p.time_keys) for p in pieces if p.time_keys is not None]):
        return time_keys, envs.argsort(kind="stable")
    for stop, keys in inserted:
        time_keys[stop - len(keys) : stop] = keys
    by_time = time_keys.argsort(kind="stable")
    return time_keys, by_time.take(envs.take(by_time).argsort(kind="stable"))
