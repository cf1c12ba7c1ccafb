"""Where the episodes of a table begin and end, and how they ended."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from collector._types import Array
from collector.errors import ConversionError
from collector.formats.containers.lazy import (
    LazyColumn,
    block_rows,
    blocks,
    length,
    squeezed,
    whole,
)
from collector.formats.containers.spool import rearranged
from collector.schema.columns import is_text
from collector.schema.records import CUT_SHORT, TERMINATED, UNKNOWN, Ending
from collector.sources.d4rl import check_following, jumps
from collector.sources.source import Options
from collector.sources.table.mapping import ColumnRoles

_ENDS = ("done", "terminated", "truncated")


class Boundaries:
    """Finds `starts` and `stops`, first putting the rows of `parts` in order if they are not.

    `files` has the first row of each file. No episode spans two of them, unless `spanning`.
    """

    def __init__(
        self, parts: ColumnRoles, options: Options, where: str, files: Sequence[int], spanning: bool
    ) -> None:
        self._parts, self._options, self._where = parts, options, where
        self._rows = rows = length(next(iter(parts.columns.values())))
        self._order: Array | None = None
        self.notes: list[str] = []
        columns = parts.columns
        self.has_next = options.alignment == "from" and self._check_next()
        named = bool(parts.keys) or bool(columns.keys() & {"is_first", "step"})
        flagged = bool(columns.keys() & set(_ENDS))
        if not (
            named or flagged or self.has_next or len(files) > 1 or options.boundaries == "files"
        ):
            raise ConversionError(
                f"{where} has no column that says where episodes end. Name one with --map "
                "episode=COLUMN (or done=, terminated=, truncated=, is_first=, step=), or pass "
                "--boundaries files if the whole file is one episode."
            )
        apart = not (spanning and (named or flagged)) or options.boundaries == "files"
        starts = np.array(files if apart else [0], np.int64)
        if parts.keys:
            starts = self._group(starts)
        self._flags = {
            name: self._set_rows(name) for name in (*_ENDS, "is_first") if name in columns
        }
        starts = np.union1d(starts, self._flags.get("is_first", starts))
        if "step" in columns:
            restarts, gaps = self._irregular_steps()
            starts = (
                starts
                if parts.keys and options.boundaries != "flags"
                else np.union1d(starts, restarts)
            )
        stated = bool(parts.keys) or "is_first" in columns
        if "step" in columns and stated and options.boundaries != "flags":
            self._refuse_steps(np.setdiff1d(restarts, starts), gaps[:0])
        starts = self._split_on_flags(starts, stated=stated)
        if "step" in columns:
            self._refuse_steps(np.setdiff1d(restarts, starts), np.setdiff1d(gaps, starts))
        if self.has_next:
            starts = self._split_on_jumps(starts, unasked=not (named or flagged))
        self.starts = starts[starts < rows]
        self.stops = np.append(self.starts[1:], rows)[: len(self.starts)]
        # With a closing row, the flag stands in that row or in the one before.
        reach = (1, 2) if options.alignment == "from-final" else (1,)
        self._ended = {
            name: np.any([np.isin(np.maximum(self.stops - n, self.starts), set_) for n in reach], 0)
            for name, set_ in self._flags.items()
        }

    def row_number(self, row: int) -> int:
        """Counted from 1, in the table as it was given."""
        return int(row if self._order is None else self._order[row]) + 1

    def ending(self, position: int) -> Ending:
        done, terminated, truncated = (
            bool(self._ended[name][position]) if name in self._ended else None for name in _ENDS
        )
        if terminated or truncated:
            return bool(terminated), bool(truncated)
        if done:
            if terminated is None:
                return UNKNOWN if truncated is None else TERMINATED
            return (False, True) if truncated is None else UNKNOWN
        return CUT_SHORT if done is False or terminated is truncated is False else UNKNOWN

    def _numbers(self, part: str) -> LazyColumn:
        column = squeezed(self._parts.columns[part])
        if column.dtype.kind == "U" or column.shape[1:]:
            raise ConversionError(
                f"{self._where}: {self._parts.sources[part][0]!r} is taken as {part!r}, so it must "
                f"hold one number or flag a row. Name another with --map {part}=COLUMN, or none "
                f"with --map {part}=."
            )
        return column

    def _set_rows(self, part: str) -> Array:
        found = [np.zeros(0, np.int64)]
        for start, block in blocks(self._numbers(part)):
            values = np.nan_to_num(np.ma.filled(block, 0))
            if len(odd := np.flatnonzero((values != 0) & (values != 1))):
                raise ConversionError(
                    f"{self._where}, row {self.row_number(start + odd[0])}: the flag "
                    f"{self._parts.sources[part][0]!r} is {values[odd[0]]}, but must be 0 or 1."
                )
            found.append(start + np.flatnonzero(values))
        return np.concatenate(found)

    def _group(self, files: Array) -> Array:
        """Bring the rows of each episode together, in the order of their steps."""
        starts, numbers = self._runs(files)
        sort = "step" in self._parts.columns and self._options.boundaries != "flags"
        if (np.diff(numbers) > 0).all() and not (
            sort and len(np.setdiff1d(self._irregular_steps()[0], starts))
        ):
            return starts
        each = np.repeat(numbers, np.diff(starts, append=self._rows))
        keys = (np.ma.getdata(whole(self._numbers("step"))), each) if sort else (each,)
        self._order = order = np.lexsort(keys)
        destinations = np.empty_like(order)
        destinations[order] = np.arange(self._rows)
        for name, column in self._parts.columns.items():
            self._parts.columns[name] = rearranged(column, destinations)
        self.notes.append(f"The rows were regrouped by episode{' and sorted by step' * sort}.")
        return np.flatnonzero(np.diff(each[order], prepend=-1))

    def _runs(self, files: Array) -> tuple[Array, Array]:
        """The first row of each run of one episode key, and the key's rank by first appearance."""
        keys = [squeezed(key) for key in self._parts.keys]
        seen: dict[tuple[Any, ...], int] = {}
        starts, numbers, last = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], None
        step = min(map(block_rows, keys))
        for start in range(0, self._rows, step):
            stop = min(start + step, self._rows)
            values = [key[start:stop] for key in keys]
            for name, block in zip(self._parts.sources["episode"], values, strict=True):
                empty = np.ma.getmaskarray(block) | (
                    block == "" if is_text(block) else block != block
                )
                if block.ndim > 1 or empty.any():
                    raise ConversionError(
                        f"{self._where}, row {start + int(np.argmax(empty)) + 1}: {name!r} does "
                        "not name one episode. Fill it in, or remove the row."
                    )
            values.append(np.searchsorted(files, np.arange(start, stop), "right"))
            changed = np.flatnonzero(np.any([block[1:] != block[:-1] for block in values], 0)) + 1
            rows = np.append(0, changed)
            found = zip(*(block[rows].tolist() for block in values), strict=True)
            ranks = np.array([seen.setdefault(key, len(seen)) for key in found])
            fresh, last = int(ranks[0] == last), ranks[-1]
            starts.append(start + rows[fresh:])
            numbers.append(ranks[fresh:])
        return np.concatenate(starts), np.concatenate(numbers)

    def _irregular_steps(self) -> tuple[Array, Array]:
        """The rows whose step is not above the one before, and those where it skips some."""
        restarts, gaps = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        last = -np.inf
        for start, block in blocks(self._numbers("step")):
            values = np.ma.filled(block.astype(np.float64), np.nan)
            change, last = np.diff(values, prepend=last), values[-1]
            restarts.append(start + np.flatnonzero(change <= 0))
            gaps.append(start + np.flatnonzero(~(change <= 0) & (change != 1)))
        return np.concatenate(restarts), np.concatenate(gaps)

    def _refuse_steps(self, repeats: Array, gaps: Array) -> None:
        name = self._parts.sources["step"][0]
        if len(repeats):
            raise ConversionError(
                f"{self._where}, row {self.row_number(repeats[0])} repeats a {name!r} of its "
                "episode. Remove the duplicate; or, if several environments number their episodes "
                "alike, name both columns, as in --map episode=env,episode."
            )
        if len(gaps):
            raise ConversionError(
                f"{self._where}, row {self.row_number(gaps[0])}: {name!r} does not follow on from "
                "the step before, so rows are missing. Restore them; or, if this column does not "
                "count an episode's steps, pass --map step=."
            )

    def _split_on_flags(self, starts: Array, *, stated: bool) -> Array:
        ends = [self._flags[name] for name in _ENDS if name in self._flags]
        after = np.unique(np.concatenate([starts[:0], *ends])) + 1
        known = np.append(starts, self._rows)
        inside = np.setdiff1d(after, known)
        if self._options.alignment == "from-final":
            inside = np.setdiff1d(inside, known - 1)
            if len(inside) and not stated and self._rows not in after:
                raise ConversionError(
                    f"{self._where}: an episode's flag may stand in its closing row or in the one "
                    "before. Name the episodes with --map episode=COLUMN or --map is_first=COLUMN."
                )
        if len(inside) and stated and self._options.boundaries != "flags":
            part = next(n for n in _ENDS if inside[0] - 1 in self._flags.get(n, ()))
            raise ConversionError(
                f"{self._where}, row {self.row_number(inside[0] - 1)}: "
                f"{self._parts.sources[part][0]!r} is set, but the episode goes on. Either the "
                f"flag ends it (--boundaries flags), or it does not (--map {part}=). Say which."
            )
        return np.union1d(starts, inside)

    def _check_next(self) -> bool:
        columns, names = self._parts.columns, self._parts.observations()
        if not names or not all(f"next/{name}" in columns for name in names):
            return False
        following = {name: columns[f"next/{name}"] for name in names}
        check_following({name: columns[name] for name in names}, following, self._where)
        return True

    def _split_on_jumps(self, starts: Array, *, unasked: bool) -> Array:
        columns, names = self._parts.columns, self._parts.observations()
        resets = jumps({n: columns[n] for n in names}, {n: columns[f"next/{n}"] for n in names}) + 1
        if not len(resets) and ((starts > 0) & (starts < self._rows)).any():
            self.has_next = False
            self.notes.append(
                "Where an episode ends, the next observation is the first of the following "
                "episode, not a final one."
            )
        inside, choice = np.setdiff1d(resets, starts), self._options.boundaries
        if not len(inside):
            return starts
        if choice == "observations" or (choice is None and unasked):
            return np.union1d(starts, inside)
        if choice is None:
            raise ConversionError(
                f"{self._where}, row {self.row_number(inside[0])}: the observation is not the next "
                "observation of the row before. Either an episode begins there (--boundaries "
                "observations), or the difference does not matter (--boundaries flags). Say which."
            )
        self.notes.append(
            f"Not carried: {len(inside)} next observations that differ from the following row's."
        )
        return starts
