"""Our own formats, and the plain npz episodes of the PlaNet family, which open as version 0."""

from collections.abc import Collection
from contextlib import closing

import numpy as np

from collector.dataset.catalog import Catalog
from collector.dataset.dataset import Dataset
from collector.dataset.entries import Entry
from collector.dataset.listing import Source as Shards
from collector.dataset.listing import scan
from collector.dataset.reading import stream_cache
from collector.errors import NotFoundError, UsageError
from collector.exchange.align import SHIFTS
from collector.exchange.containers.arrays import OpenFiles
from collector.exchange.files import Location
from collector.exchange.importers import rewritten
from collector.exchange.rows import Lazy, Rows, blocks
from collector.exchange.source import Episode, Episodes, Options, Source, left_out
from collector.formats.opening import RewrittenShardError
from collector.schema.columns import FLAGS, Column, is_action
from collector.schema.records import sum_rewards, to_datetime
from collector.storage.cache import BlockCache

FAMILY = ("planet", "dreamer_v1", "dreamer_v2", "dreamerv3_torch", "drqv2", "crafter")


def writer_of(names: Collection[str], reward_axes: int) -> str:
    """Which program of the family wrote an episode with these members."""
    if "done" in names and any(name.startswith("achievement_") for name in names):
        return "crafter"
    if "is_first" in names:
        return "dreamerv3_torch" if "discount" in names else "dreamer_v2"
    if reward_axes == 2:
        return "drqv2"
    return "dreamer_v1" if "discount" in names else "planet"


class Native(Source):
    """The episodes that a dataset had when this was made, each with its id and whole record."""

    def __init__(self, data: Dataset, format: str | None = None) -> None:
        entries = data._snapshot.entries
        kinds = {e.shard.format.name if e.shard.version else "version 0" for e in entries}
        super().__init__(data._where, format or ", ".join(sorted(kinds)) or "empty", SHIFTS["into"])
        self._data, self.ids = data, list(data._snapshot.ids)
        self.count = len(self.ids)
        self._files: OpenFiles | None = None
        schema = data.schema
        if entries and not ("reward" in schema and any(map(is_action, schema))):
            raise UsageError(
                f"{self.name} was opened without its action or reward. Open all columns, and "
                "choose among them with convert's own columns=."
            )
        self.observation_space, self.action_space = schema.observation_space, schema.action_space
        self.env_spec = schema.env_spec
        if format in ("dreamer_v1", "dreamerv3_torch", "dreamer_v2"):
            lengths = {entry.rows for entry in entries if entry.part.terminated}
            if len(entries) > 1 and len(lengths) == 1 and all(e.part.terminated for e in entries):
                self.notes.append(
                    f"Every episode is marked as terminated after {lengths.pop() - 1} steps, and "
                    "is kept so. Dreamer marks a gym time limit in the same way."
                )

    @classmethod
    def open(
        cls, shards: Shards, folder: Location, options: Options, format: str | None, *, force: bool
    ) -> "Native":
        """Open a folder or shard, taking what another tool rewrote through its stock reader."""
        found = scan(shards)
        files = OpenFiles(rewritten.open_stock)
        names = [n for n, error in found.failures.items() if isinstance(error, RewrittenShardError)]
        names += [n for n, shard in found.shards.items() if rewritten.is_edited(shard, force=force)]
        like = {c.name: c for n, s in found.shards.items() if n not in names for c in s.columns}
        notes: list[str] = []
        with closing(files):
            stock = {
                name: rewritten.StockShard(shards.folder, folder / name, files, like, notes)
                for name in sorted(names)
            }
        known = found.shards | found.replaced | stock
        every = dict.fromkeys(c.name for shard in known.values() for c in shard.columns)
        only = tuple(name for name in every if options.wants(name) or name in FLAGS)
        catalog = Catalog([shards], None if options.columns is None else only, 0, False)
        catalog._known = [known]
        data = object.__new__(Dataset)
        data._start(catalog, ())
        data.refresh()
        source = cls(data, format)
        source.name = str(folder / shards.name if shards.name else folder)
        source.unselected = [name for name in every if name not in only]
        source.notes += notes + left_out(source.unselected, "not selected")
        if stock:
            source.count, source._files = None, files
            source.notes.append(
                f"Another tool rewrote {', '.join([*stock][:3])}{', ...' * (len(stock) > 3)}: "
                "read with the stock reader, without our checksums."
            )
        return source

    def close(self) -> None:
        if self._files is not None:
            self._files.close()

    def episodes(self, start: int = 0, stop: int | None = None) -> Episodes:
        columns = [column for column in self._data._columns(None) if column.name not in FLAGS]
        optional = frozenset(column.name for column in columns if column.optional)
        with stream_cache() as cache:
            for position in range(len(self.ids))[start:stop]:
                label = f"{self.name}, episode {self.ids[position]}"
                if (entry := self._data._catalog.entries.get(self.ids[position])) is None:
                    raise NotFoundError(f"{label} was deleted meanwhile. Convert again to go on.")
                found = {column.name: self._rows(entry, column, cache) for column in columns}
                part = entry.part
                if any(isinstance(s.shard, rewritten.StockShard) for s in entry.segments):
                    total = sum(sum_rewards(block) for _, block in blocks(found["reward"]))
                    part = part._replace(total_reward=total)
                yield Episode(
                    *(found, position, label, (part.terminated, part.truncated), []),
                    *(part.metadata, part.seed, part.group, to_datetime(part.created)),
                    optional=optional,
                    stored=part,
                )
                if not entry.shard.version:  # its members are decoded whole, and never met again
                    cache.clear()

    def _rows(self, entry: Entry, column: Column, cache: BlockCache) -> Rows:
        def read(start: int, stop: int) -> np.ndarray:
            whole = not entry.shard.version and stop - start == entry.rows
            return self._data._read(entry, [column], start, stop, None if whole else cache)[
                column.name
            ]

        return Lazy((entry.rows, *column.shape), column.dtype, read)
