"""Replacing shards by one that holds some of their parts: the step that all housekeeping takes."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

from collector import _args
from collector.dataset import marker
from collector.dataset.entries import Entry, entries_of
from collector.dataset.listing import Scan, Source, scan
from collector.dataset.reading import row_ranges, stream_cache
from collector.dataset.write.draft import Chunk, Draft
from collector.formats.base import BuildOptions
from collector.formats.shard import BlockShard, Shard, empty_rows, finished_rows
from collector.schema.columns import FLAGS
from collector.storage.cache import BlockCache
from collector.storage.folder import Folder
from collector.storage.pool import Pool

_RUN_BYTES = 2**23


def codec_of(shard: Shard) -> str:
    return shard.layouts[0].codec if isinstance(shard, BlockShard) else shard.format.codec(None)


def replace(shards: Sequence[Shard], kept: Sequence[Entry]) -> None:
    """Publish the `kept` parts as one shard, then remove `shards`, which are all of one kind.

    The new shard names those that it replaces, so readers switch over at the moment it appears.
    """
    first = shards[0]
    if kept:
        columns = tuple(column for column in first.columns if column.name not in FLAGS)
        with (
            contextlib.closing(Pool(min(4, _args.usable_cores()))) as pool,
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
            first.folder.publish(*draft.finish([shard.name for shard in shards]))
    for shard in shards:
        shard.folder.remove(shard.name)


def _runs(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """Group parts that follow one another in a shard, so that they are read together."""
    for shard, own in itertools.groupby(entries, lambda entry: entry.shard):
        _, most = next(row_ranges(0, shard.rows, shard.columns, _RUN_BYTES))
        run: list[Entry] = []
        for entry in own:
            if run and (
                entry.row != run[-1].row + run[-1].part.rows or entry.row - run[0].row >= most
            ):
                yield run
                run = []
            run.append(entry)
        yield run


def _read(run: Sequence[Entry], cache: BlockCache) -> Chunk:
    shard, rows = run[0].shard, sum(entry.part.rows for entry in run)
    columns = tuple(column for column in shard.columns if column.name not in FLAGS)
    arrays = {}
    for column in columns:
        out = empty_rows(column, rows)
        shard.read_into(column, run[0].row, out, cache)
        arrays[column.name] = finished_rows(column, out)
    return Chunk(columns, arrays, [entry.part for entry in run])


def delete_episodes(shards: Iterable[Shard], ids: frozenset[str]) -> None:
    for shard in shards:
        kept = [entry for entry in entries_of(shard) if entry.part.id not in ids]
        if len(kept) < len(shard.parts):
            replace([shard], kept)


def sound_scan(folder: Folder) -> Scan:
    found = scan(Source(folder))
    for error in found.failures.values():
        raise error
    return found


@contextlib.contextmanager
def housekeeping(folder: Folder) -> Iterator[Scan]:
    """Hold the folder's lock, and first complete what a killed run left undone."""
    with folder.exclusive():
        found = sound_scan(folder)
        for name in found.replaced:
            folder.remove(name)
        if marker.PRUNING in found.names:
            delete_episodes(found.shards.values(), found.pruned)
            folder.remove(marker.PRUNING)
            found = sound_scan(folder)
        folder.sweep()
        yield found
