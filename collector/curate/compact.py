"""compact: many small HDF5 or Parquet shards into few."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from collector import _args
from collector._types import PathOrUrl, Progress, StorageOptions
from collector.dataset.conflicts import value_conflict
from collector.errors import CollectorWarning, UsageError
from collector.formats.shard import BlockShard, Shard
from collector.index.additions.files import LAYERS, TAGS, layer_folder, layer_names
from collector.index.additions.tag_files import TagFiles
from collector.index.joining import conflict_message, contradiction, parts_by_id, stored_parts
from collector.storage.folder import Folder
from collector.storage.locate import locate
from collector.write.chunk import PART_OVERHEAD
from collector.write.publisher import DEFAULT_SHARD_BYTES
from collector.write.rewriting import housekeeping, kind_of, replace, text_bytes

_MANIFEST_BYTES = 2**25


@dataclass(frozen=True)
class CompactReport:
    shards_before: int
    shards_after: int

    def __str__(self) -> str:
        before = _args.counted(self.shards_before, "shard")
        if self.shards_after == self.shards_before:
            return f"Nothing to join: the folder has {before}."
        return f"Joined {before} into {self.shards_after:,}."


def compact(
    path: PathOrUrl,
    *,
    shard_bytes: int = DEFAULT_SHARD_BYTES,
    storage_options: StorageOptions = None,
    progress: Progress | None = None,
) -> CompactReport:
    """Join a folder's small shards into shards of up to about `shard_bytes`.

    Episodes, ids and order stay the same, also for loaders that are running and after a crash.
    Each shard keeps its format and compression. `progress` counts the new shards. The files
    of each layer, and those of the tags, are joined too.
    """
    shard_bytes = _args.whole_number("shard_bytes", shard_bytes)
    return _compact(locate(path, storage_options), shard_bytes, progress)


def _compact(folder: Folder, shard_bytes: int, progress: Progress | None) -> CompactReport:
    with housekeeping(folder) as found:
        if TAGS in found.names:
            TagFiles(folder).join()
        for name in layer_names(folder) if LAYERS in found.names else ():
            with contextlib.suppress(UsageError):  # A layer of npz files stays as it is.
                _compact(layer_folder(folder, name), shard_bytes, None)
        shards = sorted(found.shards.values(), key=lambda shard: shard.parts[0].created)
        if shards and not any(shard.format.many_episodes for shard in shards):
            raise UsageError(
                f"{folder.path} holds npz files, which take one episode each and cannot be "
                f"joined. Convert it with `collector convert --format parquet`."
            )
        apart = _conflicting(shards)
        joinable = [shard for shard in shards if shard not in apart]
        groups = [group for group in _groups(joinable, shard_bytes) if len(group) > 1]
        for done, group in enumerate(groups, 1):
            parts = (stored for shard in group for stored in stored_parts(shard))
            # Of parts that are equal in all but their place, one is enough.
            distinct = {repr(stored.part[:-1]): stored for stored in parts}
            replace(group, list(distinct.values()))
            if progress is not None:
                progress(done, len(groups))
    return CompactReport(len(shards), len(shards) - sum(len(group) - 1 for group in groups))


def _conflicting(shards: Iterable[Shard]) -> set[Shard]:
    """The shards that hold two contents under one id. Joining them would choose one."""
    found: set[Shard] = set()
    for parts in parts_by_id(shards, ()).values():
        if len(parts) > 1:
            records = contradiction(parts)
            if pair := records or value_conflict(parts):
                found.update(stored.shard for stored in parts)
                what, effect = "records" if records else "values", "These shards are not joined. "
                warnings.warn(conflict_message(*pair, what, effect), CollectorWarning, stacklevel=3)
    return found


def _groups(shards: Iterable[Shard], shard_bytes: int) -> Iterator[list[Shard]]:
    kinds = defaultdict(list)
    for shard in shards:
        if isinstance(shard, BlockShard) and shard.format.many_episodes:
            kinds[kind_of(shard)].append(shard)
    for members in kinds.values():
        group: list[Shard] = []
        size = manifest = 0
        for shard in members:
            # Most of a very small file is its container, which joining does away with.
            needed = sum(shard.stored_bytes(column.name) for column in shard.columns)
            if shard.format.name == "hdf5":  # It may have to store the joined text uncompressed.
                needed += sum(text_bytes(shard, column) for column in shard.columns)
            needed += min(shard.locator.size, PART_OVERHEAD * len(shard.parts))
            if needed > shard_bytes // 2:
                continue
            if size + needed > shard_bytes or manifest + shard.locator.size > _MANIFEST_BYTES:
                yield group
                group, size, manifest = [], 0, 0
            group.append(shard)
            size, manifest = size + needed, manifest + shard.locator.size
        yield group
