"""Cutting episodes out of a log in which the rows of many environments alternate.

A cut changes nothing that it is given, so Ctrl-C in the middle of one loses nothing.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from collector._types import Array, Arrays
from collector.dataset.write.draft import Chunk
from collector.dataset.write.parts import Stored
from collector.schema import records
from collector.schema.columns import Column, filler
from collector.schema.environment import Environment
from collector.schema.records import Part

#: A running episode with more than this in the log moves out of it, and is not sorted again.
_HOLD_ROWS = 128
_HOLD_BYTES = 2**14


class LogRows(NamedTuple):
    """Consecutive rows of the log, up to number `stop`. A column not in `values` is zeros.

    Row i belongs to environment `envs[i]`. Where `first` is true, it starts an episode.
    """

    stop: int
    envs: Array
    first: Array
    terminated: Array
    truncated: Array
    values: Arrays
    #: For each row, the seed of the episode that it starts.
    seeds: Sequence[int | None] | None = None


class Note(NamedTuple):
    """What was added afterwards to the log's rows `rows`, and to their episodes."""

    rows: Array
    values: Arrays
    metadata: dict[str, Any]


class EpisodeState(NamedTuple):
    """What is known of an episode besides its rows in the log.

    Its first `start` rows were handed over, `held` are the next ones, and the log has the rest.
    """

    metadata: dict[str, Any]
    seed: int | None = None
    stored: Stored | None = None
    #: 1 if the log's first row is the last that was handed over, kept in case it is amended.
    sent: int = 0
    held: tuple[Arrays, ...] = ()
    held_rows: int = 0
    ended: bool = False
    #: What `on_episode` is yet to get; None if it is not to be called.
    chunks: tuple[Chunk, ...] | None = None
    #: The rows that the episode had when the recorder was copied.
    inherited: int = 0

    @property
    def start(self) -> int:
        return self.stored.rows if self.stored else 0

    def revised(self) -> "EpisodeState":
        """Take back the last row that was handed over."""
        stored = self.stored and self.stored.without_last_row()
        return self._replace(stored=stored, sent=0, ended=False)


class Log(NamedTuple):
    """Appending to one of these lists, or replacing the whole log, is a single step.

    `heads` describes, by environment, the episode of its first row. The last two lists are what
    earlier cuts have left for the publisher and for `on_episode`.
    """

    rows: list[LogRows]
    notes: list[Note]
    heads: dict[int, EpisodeState]
    outbox: list[Chunk]
    calls: list[list[Chunk]]

    @property
    def size(self) -> int:
        return self.rows[-1].stop if self.rows else 0


class CutRules(NamedTuple):
    """How a recorder cuts. `stored` are the admitted ones of the log's `columns`."""

    blanks: Sequence[EpisodeState]
    environment: Environment | None
    keep_partial: bool
    columns: Sequence[Column] = ()
    stored: tuple[Column, ...] = ()
    #: The columns that are zero in an episode's first row.
    of_action: frozenset[str] = frozenset()
    row_bytes: int = 1
    part_rows: int = 2**62
    buffer_rows: int = 2**62


def scatter(column: Array, rows: Any, values: Array) -> Array:
    """Assign to rows of `column`, or of a wider copy if its text would be cut."""
    if column.dtype.kind == "U" and values.itemsize > column.itemsize:
        column = column.astype(values.dtype)
    column[rows] = values
    return column


class Cut:
    """The log, sorted into stretches: the rows that it has of one episode.

    `running` says for each environment whether its newest episode may go on.
    """

    def __init__(self, log: Log, rules: CutRules, running: Array) -> None:
        self._log, self._rules = log, rules
        _, envs, first, terminated, truncated, values, _ = zip(*log.rows, strict=True)
        self._envs, self._first = np.concatenate(envs), np.concatenate(first)
        self._flags = np.concatenate(terminated), np.concatenate(truncated)
        self._table = {c.name: self._join(c, values, envs) for c in rules.columns}
        self._order = self._envs.argsort(kind="stable")
        owners = self._envs[self._order]
        opening = np.ones(len(owners), bool)
        np.not_equal(owners[1:], owners[:-1], out=opening[1:])
        self._starts = np.flatnonzero(opening | self._first[self._order])
        self._stops = np.append(self._starts[1:], len(owners))
        self._lengths = self._stops - self._starts
        self._owners, opening = owners[self._starts], opening[self._starts]
        self._tails = self._order[self._stops - 1]
        self._terminated, self._truncated = (flags[self._tails] for flags in self._flags)
        self._newest = np.append(opening[1:], True)
        self._over = self._terminated | self._truncated | ~self._newest | ~running[self._owners]
        self._heads: dict[int, EpisodeState] = {}
        if log.heads:
            firsts = np.flatnonzero(opening)
            stretch_of = dict(zip(self._owners[firsts].tolist(), firsts.tolist(), strict=True))
            self._heads = {stretch_of[env]: head for env, head in log.heads.items()}
        self._apply_notes()
        #: How many of each stretch's last rows stay in the log.
        self._kept = np.where(self._newest, self._lengths, 0)
        self._outbox, self._calls = list(log.outbox), list(log.calls)

    def take(self, *, newest: bool, partial: bool = False, call_newest: bool = False) -> Log:
        """Return the log that is left when the episodes that are over have moved to its outbox.

        An environment's newest episode can still be amended: it goes only with `newest`, and to
        `on_episode` only with `call_newest`. `partial` takes the rows of running episodes too.
        """
        leaving = np.flatnonzero(self._over if newest else ~self._newest)
        leaving = leaving[self._tails[leaving].argsort()]
        created = records.now(len(leaving) or 1)
        # Episodes that nothing more is known of go in bulk, between those that need attention.
        apart = self._newest | (self._rules.blanks[0].chunks is not None)
        apart[list(self._heads)] = True
        done = 0
        for position in np.flatnonzero(apart[leaving]).tolist():
            self._end_many(leaving[done:position], created + done)
            self._end(int(leaving[position]), created + position, call_newest)
            done = position + 1
        self._end_many(leaving[done:], created + done)
        self._spill_long_episodes(partial)
        return self._rest()

    def inherit(self) -> tuple[Log, Array]:
        """Return the log for a copy of the recorder, and the environments that it has rows of.

        These are the running episodes of which the original has stored nothing.
        """
        self._kept[self._over] = 0
        for stretch in np.flatnonzero(self._kept).tolist():
            head = self._head(stretch)
            self._heads[stretch] = head._replace(inherited=self._rows_of(stretch, head))
            if head.stored:
                self._kept[stretch] = 0
        self._outbox, self._calls = [], []
        return self._rest(), self._owners[self._kept > 0]

    def _join(self, column: Column, values: Sequence[Arrays], envs: Sequence[Array]) -> Array:
        name = column.name
        pieces: list[Any] = [own.get(name) for own in values]
        blank = filler(column, len(self._rules.blanks))
        for number in [number for number, piece in enumerate(pieces) if piece is None]:
            count = len(envs[number])
            pieces[number] = blank[:count] if count <= len(blank) else filler(column, count)
        # A reset's values may have another dtype; the track has checked that they fit.
        joined = np.concatenate(
            pieces, dtype=None if column.text else column.dtype, casting="unsafe"
        )
        if name in self._rules.of_action:
            joined[self._first.nonzero()] = np.zeros((), joined.dtype)
        return joined

    def _head(self, stretch: int) -> EpisodeState:
        return self._heads.get(stretch) or self._rules.blanks[self._owners[stretch]]

    def _rows_of(self, stretch: int, head: EpisodeState) -> int:
        return head.start + head.held_rows + int(self._lengths[stretch]) - head.sent

    def _apply_notes(self) -> None:
        seeded = [rows for rows in self._log.rows if rows.seeds]
        if not seeded and not self._log.notes:
            return
        stretch_of = np.empty(len(self._order), np.intp)
        stretch_of[self._order] = np.arange(len(self._starts)).repeat(self._lengths)
        for rows in seeded:
            stretches = stretch_of[rows.stop - len(rows.envs) : rows.stop].tolist()
            for stretch, seed in zip(stretches, rows.seeds or (), strict=True):
                if seed is not None:
                    self._heads[stretch] = self._head(stretch)._replace(seed=seed)
        amended = np.zeros(len(self._order), bool)
        tagged: dict[int, dict[str, Any]] = {}
        for note in self._log.notes:
            amended[note.rows] = True
            for name, values in note.values.items():
                self._table[name] = scatter(self._table[name], note.rows, values)
            for stretch in stretch_of[note.rows].tolist() if note.metadata else ():
                tagged.setdefault(stretch, {}).update(note.metadata)
        for stretch, metadata in tagged.items():
            head = self._head(stretch)
            self._heads[stretch] = head._replace(metadata=head.metadata | metadata)
        for stretch, head in self._heads.items():
            if head.sent and amended[self._order[self._starts[stretch]]]:
                self._heads[stretch] = head.revised()

    def _last_rows(self, stretches: Array, counts: Array) -> Array:
        """The log's numbers of the last `counts` rows of these stretches, end to end."""
        ends = counts.cumsum()
        return cast(
            Array, self._order[np.arange(ends[-1]) + (self._stops[stretches] - ends).repeat(counts)]
        )

    def _gather(self, rows: Array, columns: Sequence[Column]) -> Arrays:
        return {column.name: self._table[column.name].take(rows, axis=0) for column in columns}

    def _end_many(self, stretches: Array, created: int) -> None:
        """Hand over whole episodes as one chunk."""
        if not len(stretches):
            return
        rules = self._rules
        ended = self._terminated[stretches] | self._truncated[stretches]
        stretches = stretches[(self._lengths[stretches] > 1) & (ended | rules.keep_partial)]
        if not (count := len(stretches)):
            return
        lengths = self._lengths[stretches]
        arrays = self._gather(self._last_rows(stretches, lengths), rules.stored)
        with np.errstate(all="ignore"):
            totals = np.add.reduceat(arrays["reward"], lengths.cumsum() - lengths, dtype=np.float64)
            totals = totals.reshape(count, -1).sum(1)
        same = itertools.repeat
        fields = zip(
            records.new_ids(count),
            *(itertools.count(created), same(0), lengths.tolist(), same(True), same(0)),
            totals.tolist(),
            *(self._terminated[stretches].tolist(), self._truncated[stretches].tolist()),
            *(same(None), same(None)),
            [rules.blanks[env].metadata for env in self._owners[stretches].tolist()],
            same(rules.environment),
            strict=False,
        )
        self._outbox.append(Chunk(rules.stored, arrays, list(map(Part._make, fields))))

    def _end(self, stretch: int, created: int, call_newest: bool) -> None:
        """Hand over what is missing of one episode that is over."""
        head, newest = self._head(stretch), bool(self._newest[stretch])
        ending = bool(self._terminated[stretch]), bool(self._truncated[stretch])
        if not head.ended:
            rows = self._rows_of(stretch, head)
            # Parts that are already stored cannot be dropped, so their episode is closed.
            wanted = self._rules.keep_partial or head.stored or any(ending)
            if not wanted or rows in (1, head.inherited):
                self._kept[stretch] = 0
                return
            if rows == head.start:
                head = head.revised()
            head = self._send(self._hold(stretch, head, 0), created, ending)
        if head.chunks and (call_newest or not newest):
            self._calls.append(list(head.chunks))
            head = head._replace(chunks=None)
        self._heads[stretch], self._kept[stretch] = head, newest

    def _spill_long_episodes(self, partial: bool) -> None:
        """Move long running episodes out of the log, and send parts of the longest."""
        rules = self._rules
        share = min(rules.part_rows, rules.buffer_rows // len(rules.blanks))
        most = max(1, min(_HOLD_ROWS, _HOLD_BYTES // rules.row_bytes, share // 4))
        for stretch in np.flatnonzero(~self._over & (partial or self._lengths > most)).tolist():
            head = self._head(stretch)
            if not partial:
                self._heads[stretch] = self._hold(stretch, head, 1)
            elif self._rows_of(stretch, head) not in (1, head.start, head.inherited):
                self._heads[stretch] = self._send(self._hold(stretch, head, 0), records.now())
        holding = [
            (head.held_rows, stretch)
            for stretch, head in self._heads.items()
            if head.held_rows > 1 and not self._over[stretch]
        ]
        total = sum(rows for rows, _ in holding)
        for rows, stretch in sorted(holding, reverse=True):
            if rows < rules.part_rows and total <= rules.buffer_rows:
                break
            self._heads[stretch] = self._send(self._heads[stretch], records.now())._replace(sent=0)
            total -= rows

    def _hold(self, stretch: int, head: EpisodeState, leave: int) -> EpisodeState:
        """Move all but `leave` rows of a stretch to its head. The log keeps the last either way."""
        rows = self._order[self._starts[stretch] + head.sent : self._stops[stretch] - leave]
        self._kept[stretch] = 1
        held = (*head.held, self._gather(rows, self._rules.stored)) if len(rows) else head.held
        return head._replace(held=held, held_rows=head.held_rows + len(rows), sent=0)

    def _send(
        self, head: EpisodeState, created: int, ending: tuple[bool, bool] | None = None
    ) -> EpisodeState:
        """Hand over the held rows as a part."""
        rules, arrays = self._rules, {}
        for column in rules.stored:
            name = column.name
            pieces = [
                piece[name] if name in piece else filler(column, len(piece["reward"]))
                for piece in head.held
            ]
            arrays[name] = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        before = head.stored or Stored(
            records.new_id(), created, head.seed, None, rules.environment
        )
        part, after = before.add(arrays["reward"], head.metadata, ending)
        chunk = Chunk(rules.stored, arrays, [part])
        self._outbox.append(chunk)
        return EpisodeState(
            head.metadata,
            head.seed,
            after,
            sent=1,
            ended=part.last,
            chunks=None if head.chunks is None else (*head.chunks, chunk),
        )

    def _rest(self) -> Log:
        stretches = np.flatnonzero(self._kept)
        left = []
        if len(stretches):
            rows = self._last_rows(stretches, self._kept[stretches])
            marks = self._envs[rows], self._first[rows], self._flags[0][rows], self._flags[1][rows]
            left.append(LogRows(len(rows), *marks, self._gather(rows, self._rules.columns)))
        owners, kept = self._owners.tolist(), self._kept.tolist()
        heads = {owners[stretch]: head for stretch, head in self._heads.items() if kept[stretch]}
        return Log(left, [], heads, self._outbox, self._calls)
