"""Replacing shards by one that holds some of their parts: the step that all housekeeping takes."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence

from collector.errors import NotFoundError
from collector.formats.base import BuildOptions
from collector.formats.scan import Scan
from collector.formats.shard import BlockShard, Shard
from collector.index import marker
from collector.index.joining import StoredPart, stored_parts
from collector.index.listing import FolderSource, refuse_foreign
from collector.read.shard_reads import stored_rows
from collector.schema.columns import FLAGS, Column
from collector.schema.manifest import BLOCK_FIELDS
from collector.storage.blocks import BlockReader
from collector.storage.cache import BlockCache, stream_cache
from collector.storage.folder import Folder
from collector.storage.pool import Pool, shard_threads
from collector.write.chunk import Chunk
from collector.write.draft import Draft

_RUN_BYTES = 2**23


def codec_of(shard: Shard) -> str:
    """That of the last column, which is a flag."""
    return shard.layouts[-1].codec if isinstance(shard, BlockShard) else shard.format.codec(None)


def kind_of(shard: Shard) -> Hashable:
    """Shards of one kind can be joined without decoding a frame."""
    readers = {c.name: shard.frames(c.name) for c in shard.columns if shard.version > 1}
    formats = frozenset((name, reader.format) for name, reader in readers.items() if reader)
    return shard.format.name, codec_of(shard), frozenset(shard.columns), formats


def text_bytes(shard: Shard, column: Column) -> int:
    """The size of a column of text before compression; 0 for any other column."""
    reader = shard.reader(column.name) if column.text else None
    if not isinstance(reader, BlockReader):
        return 0
    return sum(reader.layout.blocks[BLOCK_FIELDS.index("decoded") :: len(BLOCK_FIELDS)])


def rows_at_once(shard: Shard, columns: Iterable[Column]) -> int:
    """How many rows of these columns to read together. A character is read as four bytes."""
    size = sum(c.row_bytes + 4 * text_bytes(shard, c) // shard.rows for c in columns)
    return max(1, _RUN_BYTES // max(1, size))


def replace(shards: Sequence[Shard], kept: Sequence[StoredPart]) -> None:
    """Publish the `kept` parts as one shard, then remove `shards`, which are all of one kind.

    The new shard names those that it replaces, so readers switch over at the moment it appears.
    """
    first = shards[0]
    if kept:
        columns = tuple(column for column in first.columns if column.name not in FLAGS)
        with (
            contextlib.closing(Pool(shard_threads())) as pool,
            stream_cache() as cache,
        ):
            draft = Draft(first.format, columns, BuildOptions(codec_of(first), None, pool))
            group: list[Chunk] = []
            size = 0
            for run in _runs(kept):
                group.append(_read(run, cache))
                size += group[-1].nbytes
                if size >= _RUN_BYTES:
                    draft.add(group)
                    group, size = [], 0
            if group:
                draft.add(group)
            finished = draft.finish([shard.name for shard in shards])
            _refuse_gone(shards)
            first.folder.publish(*finished)
    for shard in shards:
        shard.folder.remove(shard.name)


def _refuse_gone(shards: Sequence[Shard]) -> None:
    """An object store has no lock, and a copy of a shard that was pruned would undo the pruning."""
    folder, names = shards[0].folder, {shard.name for shard in shards}
    there = set(folder.names()) if len(names) > 1 else set(filter(folder.is_file, names))
    if gone := names - there:
        raise NotFoundError(
            f"{folder.where(min(gone))} was removed while it was being rewritten, probably by "
            "another compact or prune. Nothing is lost: run this one again."
        )


def _runs(parts: Iterable[StoredPart]) -> Iterator[list[StoredPart]]:
    """Group parts that follow one another in a shard, so that they are read together."""
    for shard, of_shard in itertools.groupby(parts, lambda stored: stored.shard):
        most = rows_at_once(shard, [c for c in shard.columns if not shard.frames(c.name)])
        run: list[StoredPart] = []
        for stored in of_shard:
            if run and (
                stored.row != run[-1].row + run[-1].part.rows or stored.row - run[0].row >= most
            ):
                yield run
                run = []
            run.append(stored)
        yield run


def _read(run: Sequence[StoredPart], cache: BlockCache) -> Chunk:
    shard, rows = run[0].shard, sum(stored.part.rows for stored in run)
    columns = tuple(column for column in shard.columns if column.name not in FLAGS)
    arrays = {c.name: stored_rows(shard, c, run[0].row, run[0].row + rows, cache) for c in columns}
    return Chunk(columns, arrays, [stored.part for stored in run])


def delete_episodes(shards: Iterable[Shard], ids: frozenset[str]) -> None:
    for shard in shards:
        kept = [stored for stored in stored_parts(shard) if stored.part.id not in ids]
        if len(kept) < len(shard.parts):
            replace([shard], kept)


def delete_whole(folder: Folder, found: Scan, ids: frozenset[str]) -> None:
    """Delete episodes so that each disappears at once, also from several shards."""
    holding = Counter(
        k for shard in found.shards.values() for k in shard.parts.field("id") if k in ids
    )
    spread = max(holding.values(), default=0) > 1
    if spread:
        marker.write_pruning(folder, ids)
    # Oldest first, so that what is left after a crash is still the newest.
    delete_episodes(sorted(found.shards.values(), key=lambda shard: shard.parts[0].created), ids)
    if spread:
        folder.remove(marker.PRUNING)


def delete_from(folder: Folder, ids: frozenset[str]) -> None:
    with housekeeping(folder) as found:
        delete_whole(folder, found, ids)


def scan_for_changing(folder: Folder) -> Scan:
    """The folder's shards. Raises if one does not open, or if it is another library's dataset."""
    found = FolderSource(folder).scan({})
    if found.card is not None:
        refuse_foreign(folder, folder.names())
    for error in found.failures.values():
        raise error
    return found


@contextlib.contextmanager
def housekeeping(folder: Folder) -> Iterator[Scan]:
    """Hold the folder's lock, and first complete what a killed run left undone."""
    with folder.exclusive():
        found = scan_for_changing(folder)
        for name in found.replaced:
            folder.remove(name)
        if marker.PRUNING in found.names:
            delete_episodes(found.shards.values(), found.pruned)
            folder.remove(marker.PRUNING)
            found = scan_for_changing(folder)
        folder.sweep()
        yield found
