"""The ranges of rows that `clip` keeps: from a tag, a bool column or a function."""

import numbers
import reprlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np

from collector import _args
from collector._types import Array, Integers
from collector.errors import CollectorWarning, OutOfRangeError, SchemaError, UsageError
from collector.index.clips import Cuts, cuts_of
from collector.index.index import Index
from collector.read.read import Runs, read
from collector.schema.columns import Column
from collector.schema.records import EpisodeRecord
from collector.storage.joining import numbered, true_runs

ClipBy: TypeAlias = str | Callable[[EpisodeRecord], Any]
#: The first row, the row after the last, and the name or None.
Range: TypeAlias = tuple[int, int, str | None]

_PIECE_ROWS = 2**20


def clipped(index: Index, by: ClipBy, where: str, *, is_first_look: bool) -> Cuts:
    """Only the first look at a dataset refuses a tag that no episode has, and warns."""
    cuts = cuts_of(index)
    if callable(by):
        found = _of_lists(cuts, index, map(by, index.records()), cuts.start, "The function")
    elif (column := index.columns.get(by)) is not None:
        found = _of_column(cuts, index, column, where)
    else:
        stored = cuts.source.subset(cuts.position)
        listed = [metadata.get(by) for metadata in stored.field("metadata").tolist()]
        if is_first_look and len(index) and all(ranges is None for ranges in listed):
            raise UsageError(
                f"clip needs a tag of ranges or a bool column, but no episode of {where} has the "
                f"tag {by!r}, and its columns are: {', '.join(index.columns)}. Check the name, and "
                f"open a column's layer with layers=."
            )
        found = _of_lists(cuts, stored, listed, np.zeros_like(cuts.start), f"The tag {by!r}")
        found = found._replace(tags=tuple(dict.fromkeys([*cuts.tags, by])))
    is_short = (found.stop - found.start < 2) & ~found.is_whole
    if is_first_look and (short := int(is_short.sum())):
        warnings.warn(
            f"Leaving out {_args.counted(short, 'range')} of {where} with fewer than two rows: "
            f"an episode needs one step.",
            CollectorWarning,
            stacklevel=7,
        )
    return found.select(~is_short)


def _of_lists(cuts: Cuts, index: Index, listed: Any, origins: Integers, what: str) -> Cuts:
    """`listed` has ranges for each episode of `index`, whose row 0 is `origins` in the source."""
    fields: list[tuple[int, int, int, bool]] = []
    names: list[str | None] = []
    bounds = zip(*(a.tolist() for a in (index.rows, origins, cuts.start, cuts.stop)), strict=True)
    for at, (given, (rows, origin, low, high)) in enumerate(zip(listed, bounds, strict=True)):
        if given is None:
            fields.append((at, low, high, True))
            names.append(None)
            continue
        try:
            ranges = checked_ranges(given, rows)
        except UsageError as error:
            raise type(error)(f"{what} of episode {index.ids[at]} {error}") from None
        for start, stop, name in ranges:
            is_outside = origin + stop <= low or origin + start >= high
            if start == stop or not is_outside:  # A tag's range may lie in another clip.
                fields.append((at, max(origin + start, low), min(origin + stop, high), False))
                names.append(name)
    places, starts, stops, stays = np.array(fields, np.int64).reshape(-1, 4).T
    found, named = cuts.select(places), np.fromiter(names, object, len(names))
    named = np.where(np.equal(named, np.array(None)), found.names, named)
    is_whole = found.is_whole & (stays > 0)
    return found._replace(start=starts, stop=stops, is_whole=is_whole, names=named)


def checked_ranges(given: Any, rows: int) -> list[Range]:
    """An error's message goes on a sentence whose subject is the tag or the function."""
    given = given.tolist() if isinstance(given, np.ndarray) else given
    is_list = isinstance(given, list | tuple)
    if is_list and len(given) == rows and all(type(item) is bool for item in given):
        return [(start, stop, None) for start, stop in true_runs(given)]
    is_single = not is_list or (given and isinstance(given[0], numbers.Number))
    found: dict[tuple[int, int], Range] = {}
    for item in [given] if is_single else given:
        parts = list(item) if isinstance(item, list | tuple | np.ndarray) else []
        name = parts.pop() if len(parts) == 3 and isinstance(parts[2], str) else None
        if len(parts) != 2 or not all(map(_is_row, parts)):
            raise UsageError(
                f"is {reprlib.repr(given)}, but must be a list of ranges of rows, such as "
                f'[[12, 80], [95, 140, "pour"]]. A range has its first row, the row after its '
                f"last, and perhaps a name."
            )
        start, stop = map(int, parts)
        if not 0 <= start <= stop <= rows:
            raise OutOfRangeError(
                f"has the range [{start}, {stop}], but that episode has {rows} rows. A range must "
                f"satisfy 0 <= start <= stop <= {rows}."
            )
        found.setdefault((start, stop), (start, stop, name or None))
    return sorted(found.values(), key=lambda each: each[:2])


def _is_row(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _of_column(cuts: Cuts, index: Index, column: Column, where: str) -> Cuts:
    if column.dtype != bool or column.row_bytes != 1:
        raise SchemaError(
            f"clip needs a column with one bool a row, but {column.name!r} of {where} is {column}. "
            f"Make such a column with add_layer."
        )
    found = [np.zeros((3, 0), np.int64)]
    every = np.arange(len(index))
    for episode, row, values in _rows(index, column, every, np.zeros_like(every), index.rows):
        kept, goes_on = values.ravel(), np.append(row[1:] > 0, False)
        linked = kept & np.append(kept[1:], False) & goes_on
        begins, ends = kept & ~np.append(False, linked[:-1]), kept & ~linked
        found.append(np.array([episode[begins], row[begins], row[ends] + 1]))
    at, start, stop = np.concatenate(found, 1)
    chosen = cuts.select(at)
    is_whole = np.zeros(len(at), bool)
    return chosen._replace(start=chosen.start + start, stop=chosen.start + stop, is_whole=is_whole)


def _rows(
    index: Index, column: Column, episodes: Integers, starts: Integers, stops: Integers
) -> Iterator[tuple[Integers, Integers, Array]]:
    """Read ranges, many at a time. Yields each row's range, its number in that, and its value."""
    counts = stops - starts
    piece = (counts.cumsum() - counts) // _PIECE_ROWS
    for chosen in np.split(np.arange(len(counts)), np.flatnonzero(np.diff(piece)) + 1):
        if len(chosen):
            which, number = numbered(counts[chosen])
            runs = Runs(episodes[chosen][which], starts[chosen][which] + number)
            yield chosen[which], number, read(index, runs, [column])[column.name]


def returns_of(cuts: Cuts) -> Array:
    """The reward that led into a range's first row is not its own."""
    source, totals = cuts.source, np.zeros(len(cuts.position))
    layer = source.additions.rewards
    stored = (
        c for shard in (layer.index if layer else source).stored.shards for c in shard.columns
    )
    column = source.columns.get("reward") or next((c for c in stored if c.name == "reward"), None)
    pieces = _rows(source, column, cuts.position, cuts.start + 1, cuts.stop) if column else ()
    for which, _, rewards in pieces:
        with np.errstate(all="ignore"):
            summed = rewards.reshape(len(rewards), -1).sum(1, np.float64)
            totals += np.bincount(which, summed, len(totals))
    return totals
