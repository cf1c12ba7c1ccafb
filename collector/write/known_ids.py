"""What a folder holds under the ids that a writer's caller chooses."""

import math
import time
from collections.abc import Callable

import numpy as np

from collector._types import Array, Arrays
from collector.dataset.closeness import as_close_as
from collector.dataset.conflicts import same_values
from collector.dataset.index_view import StoredEpisode
from collector.errors import SchemaError
from collector.index.catalog import Catalog, CatalogOptions
from collector.index.keys import keyed
from collector.index.listing import FolderSource
from collector.schema.columns import FLAGS, Column, filler, merge_columns
from collector.schema.records import Part
from collector.schema.values import lossless
from collector.storage.folder import Folder
from collector.write.parts import Stored

#: Looking for other writers' shards takes at most one part in this many of the time.
_LISTING_SHARE = 20
_QUIETLY = CatalogOptions(only=(), skip=True, unfinished_ok=True, quiet=True, bare=True)


class KnownIds:
    """Opens the folder when the first id is asked for. A pickled copy starts afresh."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._catalog = Catalog([FolderSource(folder, options=None)], _QUIETLY)
        self._own: set[str] = set()
        self._due = -math.inf
        #: The hashes of the stored ids, in order.
        self._keys = np.zeros(0, np.int64)

    def __reduce__(self) -> tuple[type, tuple[Folder]]:
        return KnownIds, (self._folder,)

    def find(self, key: str, flush: Callable[[], None]) -> "Rewrite | None":
        """The stored episode with this id. `flush` is called if this writer may still hold it."""
        if key in self._own:
            flush()
            self._due = -math.inf
        self._own.add(key)
        if (began := time.monotonic()) >= self._due:
            self._catalog.refresh()
            self._keys = np.sort(self._catalog.index.table.key)
            self._due = began + (time.monotonic() - began) * _LISTING_SHARE
        if key in self._catalog.skipped:
            raise SchemaError(f"Episode {key} cannot be written: {self._catalog.skipped[key]}")
        (wanted,) = keyed([key]).keys
        at = int(self._keys.searchsorted(wanted))
        if at == len(self._keys) or self._keys[at] != wanted:
            return None
        stored = StoredEpisode.find(self._catalog, key)
        if stored is not None and not self._folder.is_file(
            stored.index.shard(stored.position).name
        ):
            self._catalog.refresh()  # It was pruned or compacted since.
            stored = StoredEpisode.find(self._catalog, key)
        return None if stored is None else Rewrite(stored, self._folder)


class Rewrite:
    """Compares an episode that is written again with the one that is stored."""

    def __init__(self, stored: StoredEpisode, folder: Folder) -> None:
        self._stored, self._folder, self.part = stored, folder, stored.part
        shards = {run.shard for run in stored.index.shard_runs(stored.position)}
        self._columns = merge_columns((shard.where, shard.columns) for shard in shards)
        self._rows = 0

    def check_rows(self, run: Arrays) -> None:
        """Take the next rows."""
        start, self._rows = self._rows, self._rows + len(run["reward"])
        stop = min(self._rows, self.part.stop)
        if start >= stop:
            return
        for name in sorted((run.keys() | self._columns.keys()) - set(FLAGS)):
            column = self._columns.get(name)
            if column is None or (name not in run and not column.optional):
                raise self._differs(f"columns ({name!r})")
            given = run[name][: stop - start] if name in run else filler(column, stop - start)
            converted = given if column.text else lossless(given, column.dtype)
            stored = self._stored.read_column(column, start, stop)
            if converted is None or not self._same(column, converted, stored):
                raise self._differs(f"values in column {name!r}")

    def _same(self, column: Column, given: Array, stored: Array) -> bool:
        """Frames that were stored with loss need only be about as close as those were."""
        psnr = self._stored.psnr(column)
        if psnr == math.inf or given.shape != stored.shape:
            return same_values(given, stored)
        return psnr is not None and as_close_as(psnr, given, stored)

    def check_origin(self, new: Stored) -> None:
        self._check(new, "created", "seed", "group")

    def check_end(self, new: Part) -> None:
        if new.stop < self.part.stop or (self.part.last and new.stop != self.part.stop):
            raise self._differs("length")
        if self.part.last:
            self._check(new, "terminated", "truncated", "metadata")

    def _check(self, new: Stored | Part, *fields: str) -> None:
        for field in fields:
            if getattr(new, field) != getattr(self.part, field):
                raise self._differs(field)

    def _differs(self, what: str) -> SchemaError:
        key = self.part.id
        return SchemaError(
            f"{self._folder.path} already has an episode {key}, which differs in its {what}. An id "
            f"names one episode: choose another, or delete that one with `collector prune --id "
            f"{key}`."
        )
