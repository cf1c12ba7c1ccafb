"""Rows in memory that grow at many ends at once, and are found by arithmetic.

A lane is an endless run of rows. The *place* of its row p is `lane << LANE_SHIFT | p`, and is never
used twice. A table turns a place into an *address* in the arrays, a page of rows at a time. Address
0 is a row of zeros.
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from collector._types import Array, Arrays, Integers
from collector.errors import NotFoundError
from collector.schema.columns import Column, blank, filler, merge_columns
from collector.storage.joining import numbered

LANE_SHIFT = 40
_ROW_MASK = (1 << LANE_SHIFT) - 1
_PAGE_BYTES, _MOST_PAGE_ROWS = 2**14, 64
_MOST_CHANGES = 4096


class _PageTable(NamedTuple):
    """For each lane a ring of `1 << width` pages: the first address of each, or 0."""

    addresses: Integers
    width: int


class Changes:
    """The addresses that were written since its owner last emptied it. None stands for all."""

    def __init__(self) -> None:
        self.addresses: list[Integers] | None = None


class PagedRows:
    """One thread at a time may change it. Others may read meanwhile, and then call `check`."""

    def __init__(self, where: str) -> None:
        self._where = where
        self.columns: tuple[Column, ...] = ()
        self.arrays: Arrays = {}
        self.row_bytes = 1
        #: How many addresses have ever been in use, and how often pages were freed.
        self.used = self.frees = 0
        self.watchers = weakref.WeakSet[Changes]()
        self._shift = self._room = 0
        self._table = _PageTable(np.zeros(1, np.int64), 0)
        #: For each lane, the number of its first page that has not been freed.
        self._first_pages = np.zeros(1, np.int64)
        self._free = np.zeros(0, np.int64)

    @property
    def nbytes(self) -> int:
        return (self.used - (len(self._free) << self._shift)) * self.row_bytes

    def fit(self, columns: Sequence[Column]) -> None:
        """Add or widen arrays so that they hold these columns too."""
        members = [(self._where, held) for held in (self.columns, columns) if held]
        merged = tuple(merge_columns(members).values())
        self.row_bytes = max(1, sum(column.row_bytes for column in merged))
        if not self.used:
            rows = min(max(1, _PAGE_BYTES // self.row_bytes), _MOST_PAGE_ROWS)
            self._shift = rows.bit_length() - 1
            self.used = self._room = 1 << self._shift
        self._reallocate(merged, self._room)

    def _reallocate(self, columns: tuple[Column, ...], room: int) -> None:
        """Readers go on with the old arrays. Spare room takes no memory until it is written."""
        arrays = {}
        for column in columns:
            old = arrays[column.name] = self.arrays.get(column.name)
            if old is None or len(old) < room or not (column.text or old.dtype == column.dtype):
                new = np.zeros((room, *column.shape), object if column.text else column.dtype)
                arrays[column.name] = new
                new[: self.used] = filler(column, 1) if old is None else old[: self.used]
                new[0] = blank(column)
        self.arrays, self.columns, self._room = arrays, columns, room  # type: ignore[assignment]

    def addresses(self, places: Integers) -> Integers:
        table = self._table
        found: Integers = table.addresses.take(self._entries(places, table.width))
        found += places & ((1 << self._shift) - 1)
        return found

    def _entries(self, places: Integers, width: int) -> Integers:
        entries: Integers = places >> self._shift
        entries &= (1 << width) - 1
        if len(self._first_pages) > 1:
            entries |= places >> LANE_SHIFT << width
        return entries

    def allocate(self, places: Integers, firsts: Integers | None = None) -> Integers:
        """Return the addresses of places that are about to be written.

        Each must follow a place that has an address, or be among `firsts`.
        """
        within = places & ((1 << self._shift) - 1)
        if firsts is not None or not within.all():
            opening = places[within == 0]
            self._open_pages(opening if firsts is None else np.concatenate([opening, firsts]))
        return self.addresses(places)

    def _open_pages(self, places: Integers) -> None:
        lanes = places >> LANE_SHIFT
        if (count := int(lanes.max()) + 1) > len(self._first_pages):
            self._resize(max(count, 2 * len(self._first_pages)), self._table.width)
        spans = ((places & _ROW_MASK) >> self._shift) - self._first_pages.take(lanes)
        if (width := int(spans.max()).bit_length()) > self._table.width:
            self._resize(len(self._first_pages), width)
        table = self._table
        entries = self._entries(places, table.width)
        if len(entries := entries[table.addresses.take(entries) == 0]) > 1:
            entries = np.unique(entries)
        pages, self._free = self._free[: len(entries)], self._free[len(entries) :]
        if lacking := len(entries) - len(pages):
            if (used := self.used + (lacking << self._shift)) > self._room:
                self._reallocate(self.columns, 4 * used)
            pages = np.concatenate([pages, np.arange(self.used, used, 1 << self._shift)])
            self.used = used
        table.addresses[entries] = pages

    def _resize(self, lanes: int, width: int) -> None:
        old, first_pages = self._table, np.zeros(lanes, np.int64)
        first_pages[: len(self._first_pages)] = self._first_pages
        entries = old.addresses.nonzero()[0]
        lane, first = entries >> old.width, first_pages[entries >> old.width]
        page = first + ((entries - first) & ((1 << old.width) - 1))
        addresses = np.zeros(lanes << width, np.int64)
        addresses[lane << width | page & ((1 << width) - 1)] = old.addresses[entries]
        self._table, self._first_pages = _PageTable(addresses, width), first_pages

    def note_written(self, addresses: Integers) -> None:
        for watcher in self.watchers if self.watchers else ():
            if (noted := watcher.addresses) is not None:
                noted.append(addresses)
                if len(noted) > _MOST_CHANGES:
                    watcher.addresses = None

    def free_before(self, places: Integers) -> None:
        """Free the pages before one place of each lane, in the order of the lanes."""
        table, old = self._table, self._first_pages
        new, count = old.copy(), min(len(old), len(places))
        new[:count] = np.maximum(old[:count], (places[:count] & _ROW_MASK) >> self._shift)
        lane, number = numbered(new - old)
        entries = lane << table.width | (old[lane] + number) & ((1 << table.width) - 1)
        pages = table.addresses[entries]
        self._first_pages, self.frees = new, self.frees + 1
        table.addresses[entries] = 0
        self._free = np.sort(np.concatenate([self._free, pages[pages > 0]]))

    def check(self, places: Array, frees: int) -> None:
        """After a read, raise if these places have been freed since `frees` had this value."""
        if frees != self.frees:
            pages = (places & _ROW_MASK) >> self._shift
            if (pages < self._first_pages.take(places >> LANE_SHIFT)).any():
                raise NotFoundError(f"Some rows of {self._where} have moved from memory to files.")
