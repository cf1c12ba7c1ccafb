"""Moving a damaged shard aside, and saving what is intact in it."""

from typing import NamedTuple

from collector import _args
from collector.errors import CorruptShardError
from collector.formats.opening import try_open
from collector.formats.shard import Shard
from collector.index.joining import StoredPart, stored_parts
from collector.read.shard_reads import read_shard
from collector.schema.columns import FLAGS, row_ranges
from collector.schema.records import new_id
from collector.storage.cache import BlockCache, stream_cache
from collector.storage.folder import Folder
from collector.write.rewriting import replace

FOLDER = "quarantine"
_READ_BYTES = 2**24


class Quarantined(NamedTuple):
    """The ids of the episodes that were `saved` and `lost`; both empty without a manifest."""

    path: str
    moved_to: str
    saved: list[str]
    lost: list[str]

    def __str__(self) -> str:
        if not self.saved and not self.lost:
            return (
                f"Moved {self.path} to {self.moved_to}. It does not open, so no episode was "
                f"saved; `collector convert` imports it if its own library still reads it."
            )
        lost = f"lost {len(self.lost):,}: {', '.join(self.lost)}" if self.lost else "lost none"
        saved = _args.counted(len(self.saved), "episode")
        return f"Moved {self.path} to {self.moved_to}. Saved {saved}, {lost}."


def quarantine_shard(folder: Folder, name: str) -> Quarantined:
    """The file is safe in the quarantine before anything in the folder changes."""
    aside = folder.child(FOLDER)
    with folder.exclusive():
        aside.create()
        target = f"{new_id()[:8]}-{name}" if aside.is_file(name) else name
        shard = try_open(folder, name)
        intact, lost = [], []
        if isinstance(shard, Shard):
            with stream_cache() as cache:
                for stored in stored_parts(shard):
                    if _is_intact(stored, cache):
                        intact.append(stored)
                    else:
                        lost.append(stored.part.id)
        if intact:
            folder.copy(name, aside, target)
            replace([intact[0].shard], intact)
        else:
            folder.move(name, aside, target)
    saved = [stored.part.id for stored in intact if stored.part.id not in lost]
    distinct = (list(dict.fromkeys(ids)) for ids in (saved, lost))
    return Quarantined(folder.where(name), aside.where(target), *distinct)


def _is_intact(stored: StoredPart, cache: BlockCache) -> bool:
    """The flags need not be: they are made again from the record."""
    shard, stop = stored.shard, stored.row + stored.part.rows
    try:
        for column in shard.columns:
            if column.name not in FLAGS:
                for low, high in row_ranges(stored.row, stop, [column], _READ_BYTES):
                    read_shard(shard, column, low, high, cache)
    except CorruptShardError:
        return False
    return True
