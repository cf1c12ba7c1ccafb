"""Cutting episodes out of a log in which the rows of many streams alternate.

A cut changes no row that the log has, so Ctrl-C in the middle of one loses nothing.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from collector._types import Array, Flags, Integers
from collector.record.vector.rows import Log, LogRows, RowStore
from collector.schema import records
from collector.schema.columns import HAS_OBSERVATION, Column, blank
from collector.schema.environment import Environment
from collector.schema.records import Part
from collector.write.draft import Chunk

#: One cut hands over about this much at most, so that memory does not double when all streams end.
CUT_BYTES = 2**24


class CutRules(NamedTuple):
    """How a recorder cuts. `stored` are the admitted ones of the log's `columns`."""

    environment: Environment | None
    keep_partial: bool
    calls_back: bool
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
    """Moves the log's rows into the store, and then episodes out of it.

    `running` says for each stream whether its newest episode may go on. `more` rows follow the
    log's; they may be the caller's memory.
    """

    def __init__(
        self, log: Log, store: RowStore, rules: CutRules, running: Flags, more: Sequence[LogRows]
    ) -> None:
        self._log, self._store, self._rules = log, store, rules
        self._outbox, self._calls = list(log.outbox), list(log.calls)
        self._news = list(log.news)
        self._newest, self._earlier = log.newest.copy(), log.earlier
        if pieces := [*log.rows, *more]:
            self._absorb(pieces)
        else:
            store.prepare(rules.columns, len(log.owner), 0, 0)
            self._episodes, self._owner = log.episodes.extended(0), log.owner.copy()
            self._amend_older_rows()
            self._apply_notes(log.owner[:0])
        e = self._episodes
        self._is_newest = self._newest.take(e.stream) == np.arange(len(e))
        self._ended = e.terminated | e.truncated
        self._over = self._ended | ~(self._is_newest & running.take(e.stream))
        self._real = (e.rows > 1) & (e.rows != e.inherited)
        #: Whether any episode is over and still in the buffer, and whether `take` left some due.
        self.waiting = self.unfinished = False

    def _absorb(self, pieces: Sequence[LogRows]) -> None:
        log, store, rules, count = self._log, self._store, self._rules, pieces[-1].stop
        marks: Sequence[Array] = pieces[0][1:5]
        if len(pieces) > 1:
            marks = tuple(map(np.concatenate, list(zip(*pieces, strict=True))[1:5]))
        envs, first, terminated, truncated = marks
        when, order = _stream_order(pieces, envs)
        addresses = self._allocate(count)

        # A stretch is what the log has of one episode.
        sorted_envs, begins = envs.take(order), first.take(order)
        begins[0] = True
        begins[1:] |= sorted_envs[1:] != sorted_envs[:-1]
        starts = begins.nonzero()[0]
        stops = np.empty_like(starts)
        stops[:-1], stops[-1] = starts[1:], count
        heads, tails, streams = order.take(starts), order.take(stops - 1), sorted_envs.take(starts)
        episode = log.newest.take(streams)
        new = (first.take(heads) | (episode < 0)).nonzero()[0]
        e = self._episodes = log.episodes.extended(len(new))
        self._amend_older_rows()
        if len(new):
            new = new[when[heads[new]].argsort()]
            episode[new] = np.arange(len(log.episodes), len(e))
            e.stream[len(log.episodes) :] = streams[new]
            np.maximum.at(self._newest, streams[new], episode[new])
            if rules.watched:
                self._name(episode[new])

        before, lengths, placed = e.rows.take(episode), stops - starts, addresses.take(order)
        older_tails = e.tail.take(episode)
        if e.sent.any():
            self._owner[older_tails[(e.sent.take(episode) == before) & (before > 0)]] = -1
        self._owner[placed] = episode.repeat(lengths)
        store.step[placed] = np.arange(count) + (before - starts).repeat(lengths)
        e.rows[episode], e.tail[episode] = before + lengths, addresses.take(tails)
        e.terminated[episode], e.truncated[episode] = terminated.take(tails), truncated.take(tails)
        e.moment[episode] = when.take(tails) + 2 * log.earlier
        self._earlier += count

        firsts = addresses[first] if len(new) else None
        for column in rules.columns:
            store.write(column, pieces, addresses)
            if firsts is not None and column.name in rules.of_action:
                store.arrays[column.name][firsts] = blank(column)
        previous = None
        for piece in [piece for piece in pieces if piece.seeds or piece.repeat]:
            own = slice(piece.stop - len(piece.envs), piece.stop)
            if piece.seeds:
                for at, seed in zip(self._owner[addresses[own]].tolist(), piece.seeds, strict=True):
                    e.seed[at] = e.seed[at] if seed is None else seed
            if piece.repeat:
                if previous is None:
                    previous = np.empty(count, np.intp)
                    previous[order[1:]], previous[heads] = placed[:-1], older_tails
                lacking = ~piece.values[HAS_OBSERVATION]
                for array in map(store.arrays.__getitem__, piece.repeat):
                    array[addresses[own][lacking]] = array[previous[own][lacking]]
        self._apply_notes(addresses)

    def _allocate(self, count: int) -> Integers:
        """The lowest free addresses, so that the store's memory is that of its fullest moment."""
        owner, rules = self._log.owner, self._rules
        addresses, used = (owner < 0).nonzero()[0][:count], len(owner)
        if (lacking := count - len(addresses)) > 0:
            addresses = np.concatenate([addresses, np.arange(used, used + lacking)])
        self._owner = np.empty(used + lacking, np.int64)
        self._owner[:used] = owner
        likely = 2 * (min(rules.buffer_rows, 2**28 // rules.row_bytes) + count)
        self._store.prepare(rules.columns, used, used + lacking, likely)
        return addresses

    def _amend_older_rows(self) -> None:
        if not self._log.notes:
            return
        rows, e = np.concatenate([note.rows for note in self._log.notes]), self._episodes
        amended = np.unique(self._log.newest[~rows[rows < 0]])
        self._revise(amended[e.sent[amended] == e.rows[amended]])
        e.shown_closed[amended] = False
        e.shown[amended] = np.minimum(e.shown[amended], e.rows[amended] - 1)

    def _apply_notes(self, addresses: Integers) -> None:
        log, e = self._log, self._episodes
        if not log.notes:
            return
        # A negative row counts from the end of this array.
        targets = np.concatenate([addresses, np.append(log.episodes.tail, 0)[log.newest[::-1]]])
        for note in log.notes:
            own = targets[note.rows]
            for name, values in note.values.items():
                self._store.arrays[name][own] = values
            if note.metadata:
                older = log.newest[~note.rows.clip(max=-1)]
                for at in np.where(note.rows < 0, older, self._owner[own]).tolist():
                    e.tags[at] = (e.tags[at] or {}) | note.metadata

    def _revise(self, chosen: Integers) -> None:
        """Take back the last row that was handed over."""
        e = self._episodes
        e.sent[chosen] -= 1
        e.revision[chosen] += 1
        e.counted[chosen], e.closed[chosen] = True, False

    def _name(self, chosen: Integers) -> None:
        """Give an id and a time, in this order, to those that have none."""
        e = self._episodes
        if count := len(unnamed := chosen[e.created[chosen] == 0]):
            e.id[unnamed] = records.new_ids(count)
            e.created[unnamed] = records.now(count) + np.arange(count)

    def _wanted(self) -> Flags:
        """Parts that are already stored cannot be dropped, so their episode is closed."""
        e = self._episodes
        wanted: Flags = self._real
        if not self._rules.keep_partial:
            wanted = wanted & (self._ended | (e.sent > 0) | (e.revision > 0))
        return wanted

    def show(self) -> None:
        """Add what a loader has yet to see to the log's `news`."""
        e, over = self._episodes, self._over
        due = (e.shown < e.rows) | (over & ~e.shown_closed)
        chosen = (due & self._real & ~e.closed).nonzero()[0]
        if not self._rules.keep_partial:
            unwanted = (over & ~self._wanted())[chosen]
            self._news += filter(None, e.id[chosen[unwanted]])
            chosen = chosen[~unwanted]
        if not len(chosen):
            return
        if not e.created.all():
            self._name(np.lexsort((np.where(over, e.moment, 0), ~over)))
        high, last = e.rows.take(chosen), over.take(chosen)
        low = np.minimum(np.maximum(e.shown, e.sent).take(chosen), high - 1)
        e.shown[chosen], e.shown_closed[chosen] = high, last
        self._news.append(self._chunk(chosen, low, high, last)[0])

    def take(self, *, newest: bool, partial: bool = False, call_newest: bool = False) -> Log:
        """Return the log that is left when the episodes that are over have moved to its outbox.

        A stream's newest episode can still be amended: it goes only with `newest`, and to
        `on_episode` only with `call_newest`. `partial` takes the rows of running episodes too.
        """
        e, is_newest = self._episodes, self._is_newest
        leaving, wanted = (self._over if newest else ~is_newest) & ~e.closed, self._wanted()
        ending = (leaving & wanted).nonzero()[0]
        ending = ending[e.moment[ending].argsort()]
        chosen = np.concatenate([ending, self._too_long(partial)])
        sizes = (e.rows - e.sent)[chosen].cumsum()
        room = int(sizes.searchsorted(CUT_BYTES // self._rules.row_bytes)) + 1
        self.unfinished = room < len(chosen)
        if len(chosen):
            self._send(chosen[:room], partial)
        if self._rules.calls_back:
            called = (e.closed & (call_newest | ~is_newest)).nonzero()[0]
            called = called[e.moment[called].argsort()]
            self._calls += [list(chunks) for chunks in e.chunks[called] if chunks]
            for at in called.tolist():
                e.chunks[at] = ()
        kept = ~((leaving & ~wanted) | (e.closed & ~is_newest))
        self.waiting = bool((self._over & kept).any())
        return self.rest(kept)

    def inherit(self) -> Log:
        """Return the log for a copy of the recorder.

        It has the running episodes of which the original has stored nothing.
        """
        e = self._episodes
        e.inherited[:], e.created[:], e.shown[:] = e.rows, 0, 0
        self._outbox, self._calls, self._news = [], [], []
        return self.rest(~self._over & (e.sent == 0) & (e.revision == 0))

    def rest(self, kept: Flags | None = None) -> Log:
        """The log after this cut, with these episodes."""
        e, newest, owner = self._episodes, self._newest, self._owner
        if kept is not None and not kept.all():
            renumbered = np.append(np.where(kept, kept.cumsum() - 1, -1), -1)
            e, newest, owner = e.take(kept.nonzero()[0]), renumbered[newest], renumbered.take(owner)
        return Log([], [], e, newest, owner, self._earlier, self._outbox, self._calls, self._news)

    def _too_long(self, partial: bool) -> Integers:
        """The running episodes of which a part is due: the longest, until the others fit."""
        e, rules = self._episodes, self._rules
        held = np.where(self._over | ~self._real, 0, e.rows - e.sent - (not partial))
        if partial:
            return held.nonzero()[0]
        excess = int(held.sum()) - rules.buffer_rows
        if excess <= 0 and held.max(initial=0) < rules.part_rows:
            return held[:0]
        order = (-held).argsort(kind="stable")
        sizes = held[order]
        due = (sizes >= rules.part_rows) | (sizes.cumsum() - sizes < excess)
        chosen: Integers = order[due & (sizes > 1)]
        return chosen

    def _send(self, chosen: Integers, partial: bool) -> None:
        """Hand over one part of each episode. The store keeps its newest row, to be amended."""
        e, last = self._episodes, self._over[chosen]
        self._revise(chosen[e.sent[chosen] == e.rows[chosen]])
        self._name(chosen)
        low, high = e.sent[chosen], e.rows[chosen] - ~(last | partial)
        chunk, addresses, totals = self._chunk(chosen, low, high, last)
        self._owner[addresses] = -1
        self._owner[e.tail[chosen]] = chosen
        e.sent[chosen], e.total[chosen] = high, totals
        e.closed[chosen], e.counted[chosen] = last, False
        self._outbox.append(chunk)
        row = 0
        for at, part in zip(chosen, chunk.parts, strict=True) if self._rules.calls_back else ():
            own = {name: array[row : row + part.rows] for name, array in chunk.arrays.items()}
            row += part.rows
            if e.chunks[at] != ():  # Else it has been called back, and this is an amendment.
                e.chunks[at] = (*(e.chunks[at] or ()), Chunk(chunk.columns, own, [part]))

    def _chunk(
        self, chosen: Integers, low: Integers, high: Integers, last: Flags
    ) -> tuple[Chunk, Integers, Array]:
        """Rows `low` to `high` of these episodes, with their addresses and the rewards so far."""
        e, rules, lengths = self._episodes, self._rules, high - low
        offsets = lengths.cumsum() - lengths
        addresses = self._addresses(chosen, low, high, offsets)
        arrays = self._store.read(rules.stored, addresses)
        rewards = arrays["reward"]
        if (counted := e.counted.take(chosen)).any():
            rewards = rewards.copy()
            rewards[offsets[counted]] = 0
        with np.errstate(all="ignore"):
            totals = np.add.reduceat(rewards, offsets, dtype=np.float64)
            totals = totals.reshape(len(chosen), -1).sum(1) if totals.ndim > 1 else totals
            totals += e.total.take(chosen)
        endings: list[Any] = [flags.take(chosen).tolist() for flags in (e.terminated, e.truncated)]
        if not rules.endings_known:
            endings = [[None if ended else False for ended in endings[1]]] * 2
        streams = zip(e.stream.take(chosen).tolist(), e.tags.take(chosen).tolist(), strict=True)
        fields = zip(
            *(e.id.take(chosen).tolist(), e.created.take(chosen).tolist()),
            *(low.tolist(), lengths.tolist(), last.tolist(), e.revision.take(chosen).tolist()),
            *(totals.tolist(), *endings, e.seed.take(chosen).tolist(), itertools.repeat(None)),
            [{"env_index": env, **tags} if tags else {"env_index": env} for env, tags in streams],
            itertools.repeat(rules.environment),
            strict=False,
        )
        parts = list(map(tuple.__new__, itertools.repeat(Part), fields))
        return Chunk(rules.stored, arrays, parts), addresses, totals

    def _addresses(
        self, chosen: Integers, low: Integers, high: Integers, offsets: Integers
    ) -> Integers:
        e = self._episodes
        count = int(offsets[-1] + high[-1] - low[-1])
        if count == len(chosen) and (high == e.rows.take(chosen)).all():
            tails: Integers = e.tail.take(chosen)
            return tails
        place = np.full(len(e) + 1, -1)
        place[chosen] = np.arange(len(chosen))
        held = (place >= 0).take(self._owner).nonzero()[0]
        at, step = place.take(self._owner.take(held)), self._store.step.take(held)
        if len(held) != count:
            inside = (step >= low.take(at)) & (step < high.take(at))
            held, at, step = held[inside], at[inside], step[inside]
        addresses = np.empty(count, np.int64)
        addresses[(offsets - low).take(at) + step] = held
        return addresses


def _stream_order(pieces: Sequence[LogRows], envs: Array) -> tuple[Integers, Integers]:
    """Twice the place of each row in time, and the rows by stream and then by time."""
    when = np.arange(0, 2 * len(envs), 2)
    if not (moved := [(p.stop, p.when) for p in pieces if p.when is not None]):
        return when, envs.argsort(kind="stable")
    for stop, own in moved:
        when[stop - len(own) : stop] = own
    by_time = when.argsort(kind="stable")
    return when, by_time.take(envs.take(by_time).argsort(kind="stable"))
