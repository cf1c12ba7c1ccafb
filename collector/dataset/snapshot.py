"""The episodes that a dataset shows at one moment."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from collector.dataset.entries import Entry
from collector.dataset.rows import RowSpace
from collector.schema.columns import Column


class _Addressing(NamedTuple):
    """With the episodes end to end, `position + shifts[segment]` is a row's address."""

    firsts: np.ndarray
    cuts: np.ndarray
    shifts: np.ndarray


class Snapshot:
    """Immutable, so that a batch can be read on one thread while another refreshes."""

    def __init__(
        self,
        entries: Sequence[Entry],
        space: RowSpace,
        columns: Mapping[str, Column],
        extends: "Snapshot | None" = None,
    ) -> None:
        """`extends` is a snapshot whose entries are the first of these; its tables are reused."""
        self.entries, self.space, self.columns = entries, space, columns
        new = entries[len(extends.entries) :] if extends else entries
        rows = np.array([entry.part.start + entry.part.rows for entry in new], np.int64)
        bases = np.array([space.bases[entry.shard] + entry.row for entry in new], np.int64)
        #: The number of rows of each episode.
        self.rows: np.ndarray = np.concatenate([extends.rows, rows]) if extends else rows
        self._bases: np.ndarray = np.concatenate([extends._bases, bases]) if extends else bases
        joined = [i for i, entry in enumerate(new, len(entries) - len(new)) if entry.joined]
        self._joined: list[int] = extends._joined + joined if extends else joined

    @functools.cached_property
    def ids(self) -> list[str]:
        return [entry.part.id for entry in self.entries]

    def addresses(self, episode: np.ndarray, row: np.ndarray) -> np.ndarray:
        """The addresses of rows of episodes, which must exist. The arguments broadcast."""
        if not self._joined:
            return self._bases.take(episode) + row
        firsts, cuts, shifts = self._addressing
        position = firsts.take(episode) + row
        return position + shifts.take(cuts.searchsorted(position, "right") - 1)

    @functools.cached_property
    def _addressing(self) -> _Addressing:
        firsts = self.rows.cumsum() - self.rows
        whole = np.ones(len(firsts), bool)
        whole[self._joined] = False
        extra = np.array(
            [
                (firsts[index] + segment.start, self.space.bases[segment.shard] + segment.row)
                for index in self._joined
                for segment in self.entries[index].segments
            ]
        )
        cuts = np.concatenate([firsts[whole], extra[:, 0]])
        bases = np.concatenate([self._bases[whole], extra[:, 1]])
        order = cuts.argsort(kind="stable")
        return _Addressing(firsts, cuts[order], (bases - cuts)[order])
