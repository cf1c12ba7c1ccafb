"""prune: deletes old or named episodes."""

import contextlib
import os
from collections.abc import Iterable
from dataclasses import dataclass

from collector import _args
from collector._types import PathOrUrl, StorageOptions
from collector.dataset import marker
from collector.dataset.joining import StoredPart, parts_by_id
from collector.dataset.listing import Scan
from collector.dataset.maintain.rewriting import delete_episodes, housekeeping, sound_scan
from collector.errors import NotFoundError, UsageError
from collector.schema.records import EpisodeRecord, Part
from collector.storage.folder import Folder
from collector.storage.locate import locate


@dataclass(frozen=True)
class PruneReport:
    """The records of the episodes that were `deleted`, or would be, oldest first."""

    deleted: list[EpisodeRecord]
    kept_episodes: int
    kept_steps: int
    dry_run: bool

    def __str__(self) -> str:
        steps = _args.counted(sum(record.steps for record in self.deleted), "step")
        return (
            f"{'Would delete' if self.dry_run else 'Deleted'} "
            f"{_args.counted(len(self.deleted), 'episode')} ({steps}), keeping "
            f"{self.kept_episodes:,} ({_args.counted(self.kept_steps, 'step')})."
        )


def prune(
    path: PathOrUrl,
    *,
    keep_steps: int | None = None,
    ids: Iterable[str] | None = None,
    shard: str | None = None,
    dry_run: bool = False,
    storage_options: StorageOptions = None,
) -> PruneReport:
    """Delete the episodes named in `ids`, or all but the newest that make up `keep_steps`.

    Whole episodes are kept until they have at least `keep_steps` steps. An unfinished episode may
    still be growing, so it is deleted only by id. An episode disappears whole, also after a crash.

    `shard` names one file, and deletes only what that holds of `ids`. It mends a folder that has
    two contents under one id.
    """
    if (keep_steps is None) == (ids is None):
        raise UsageError("Say what to prune with either keep_steps (--keep-steps) or ids (--id).")
    if shard is not None and ids is None:
        raise UsageError("shard (--shard) needs ids (--id): the episodes to delete from it.")
    named = frozenset(_args.names("ids", ids or ()))
    if keep_steps is not None:
        keep_steps = _args.whole_number("keep_steps", keep_steps, 0)
    folder = locate(path, storage_options)
    access = contextlib.nullcontext(sound_scan(folder)) if dry_run else housekeeping(folder)
    with access as found:
        pieces = parts_by_id(found.shards.values(), found.pruned)
        if shard is not None:
            return _prune_copies(folder, found, pieces, os.path.basename(shard), named, dry_run)
        heads = sorted(map(_head, pieces.values()), key=lambda part: (part.created, part.id))
        if unknown := sorted(named - pieces.keys()):
            raise NotFoundError(
                f"{folder.path} has no episode {unknown[0]!r}, so nothing was deleted. Give ids "
                f"in full, as Dataset.records has them."
            )
        deleting = named if keep_steps is None else _older_than(heads, keep_steps)
        if not dry_run:
            spread = any(len(pieces[key]) > 1 for key in deleting)
            if spread:
                marker.write_pruning(folder, deleting)
            # Oldest first, so that what is left after a crash is still the newest.
            shards = sorted(found.shards.values(), key=lambda shard: shard.parts[0].created)
            delete_episodes(shards, deleting)
            if spread:
                folder.remove(marker.PRUNING)
    kept = [head.stop - 1 for head in heads if head.id not in deleting]
    deleted = [head.record() for head in heads if head.id in deleting]
    return PruneReport(deleted, len(kept), sum(kept), dry_run)


def _prune_copies(
    folder: Folder,
    found: Scan,
    pieces: dict[str, list[StoredPart]],
    name: str,
    ids: frozenset[str],
    dry_run: bool,
) -> PruneReport:
    shard, deleted = found.shards.get(name), []
    for key in sorted(ids):
        own = [stored for stored in pieces.get(key, ()) if stored.shard is shard]
        if not own:
            raise NotFoundError(
                f"{folder.where(name)} is no shard with rows of episode {key!r}, so nothing was "
                f"deleted. `collector verify` names the shards that disagree."
            )
        deleted.append(_head(own).record())
        pieces[key] = [stored for stored in pieces[key] if stored.shard is not shard]
    if shard is not None and not dry_run:
        delete_episodes([shard], ids)
    kept = [_head(own).stop - 1 for own in pieces.values() if own]
    return PruneReport(deleted, len(kept), sum(kept), dry_run)


def _head(pieces: list[StoredPart]) -> Part:
    return max((stored.part for stored in pieces), key=lambda p: (p.stop, p.revision, p.last))


def _older_than(heads: list[Part], keep_steps: int) -> frozenset[str]:
    steps, deleting = 0, set()
    for head in reversed(heads):
        if steps >= keep_steps and head.last:
            deleting.add(head.id)
        steps += head.stop - 1
    return frozenset(deleting)
