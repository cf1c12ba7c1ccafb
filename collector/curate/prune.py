"""prune: deletes old or named episodes."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from collector import _args
from collector._types import PathOrUrl, StorageOptions
from collector.dataset.saved import read_view, view_names
from collector.errors import NotFoundError, UsageError
from collector.formats.scan import Scan
from collector.index.additions.conditions import field_of
from collector.index.additions.files import LAYERS, TAGS, VIEWS, layer_folder, layer_names
from collector.index.additions.tag_files import TagFiles, tags_of
from collector.index.additions.where import Where, read_query, where_texts
from collector.index.joining import StoredPart, parts_by_id
from collector.schema.records import EpisodeRecord, Part, tagged
from collector.storage.folder import Folder
from collector.storage.locate import locate
from collector.write.rewriting import (
    delete_episodes,
    delete_from,
    delete_whole,
    housekeeping,
    scan_for_changing,
)


@dataclass(frozen=True)
class PruneReport:
    """The records of the episodes that were `deleted`, or would be, oldest first.

    `views` names the saved views that need some of them.
    """

    deleted: list[EpisodeRecord]
    kept_episodes: int
    kept_steps: int
    dry_run: bool
    views: tuple[str, ...] = ()

    def __str__(self) -> str:
        steps = _args.counted(sum(record.steps for record in self.deleted), "step")
        views = f" Saved views that need some of them: {', '.join(self.views)}." * bool(self.views)
        return (
            f"{'Would delete' if self.dry_run else 'Deleted'} "
            f"{_args.counted(len(self.deleted), 'episode')} ({steps}), keeping "
            f"{self.kept_episodes:,} ({_args.counted(self.kept_steps, 'step')}).{views}"
        )


def prune(
    path: PathOrUrl,
    *,
    keep_steps: int | None = None,
    ids: Iterable[str] | None = None,
    where: Where = None,
    shard: str | None = None,
    dry_run: bool = False,
    storage_options: StorageOptions = None,
) -> PruneReport:
    """Delete the episodes in `ids`, those that match `where`, or all but the newest `keep_steps`.

    `where` has values of metadata or tags, as `{"bad": True}` or texts in the language of the
    viewer's filter, like "task!=stack" or "return<0 or steps<10". An episode's layers and tags go
    with it.

    Whole episodes are kept until they have at least `keep_steps` steps. An unfinished episode may
    still be growing, so it is deleted only by id. An episode disappears whole, also after a crash.

    `shard` names one file, and deletes only what that holds of `ids`. It mends a folder that has
    two contents under one id.
    """
    wanted = where_texts(where)
    if (keep_steps is not None) + (ids is not None) + bool(wanted) != 1:
        raise UsageError(
            "Say what to prune: either keep_steps (--keep-steps), ids (--id) or where (--where)."
        )
    if shard is not None and ids is None:
        raise UsageError("shard (--shard) needs ids (--id): the episodes to delete from it.")
    named = frozenset(_args.names("ids", ids or ()))
    if keep_steps is not None:
        keep_steps = _args.whole_number("keep_steps", keep_steps, 0)
    folder = locate(path, storage_options)
    access = contextlib.nullcontext(scan_for_changing(folder)) if dry_run else housekeeping(folder)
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
        tag_files = TagFiles(folder)
        if tags := tags_of(tag_files.checked_changes() if TAGS in found.names else ()):
            heads = [h._replace(metadata=tagged(h.metadata, tags.get(h.id, {}))) for h in heads]
        deleting = named if keep_steps is None else _older_than(heads, keep_steps)
        if wanted:
            deleting = _matching(folder, heads, wanted)
        saved = view_names(folder) if deleting and VIEWS in found.names else []
        views = tuple(n for n in saved if not deleting.isdisjoint(read_view(folder, n).ids))
        if not dry_run:
            names = layer_names(folder) if deleting and LAYERS in found.names else []
            layers = [layer_folder(folder, name) for name in names]
            for layer in layers:
                scan_for_changing(layer)
            # Episodes go first, so that one which a failure leaves has its layers and tags still.
            delete_whole(folder, found, deleting)
            for layer in layers:
                delete_from(layer, deleting)
            if not deleting.isdisjoint(tags):
                tag_files.join(without=deleting)
    kept = [head.stop - 1 for head in heads if head.id not in deleting]
    deleted = [head.record() for head in heads if head.id in deleting]
    return PruneReport(deleted, len(kept), sum(kept), dry_run, views)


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
        in_shard = [stored for stored in pieces.get(key, ()) if stored.shard is shard]
        if not in_shard:
            raise NotFoundError(
                f"{folder.where(name)} is no shard with rows of episode {key!r}, so nothing was "
                f"deleted. `collector verify` names the shards that disagree."
            )
        deleted.append(_head(in_shard).record())
        pieces[key] = [stored for stored in pieces[key] if stored.shard is not shard]
    if shard is not None and not dry_run:
        delete_episodes([shard], ids)
    kept = [_head(remaining).stop - 1 for remaining in pieces.values() if remaining]
    return PruneReport(deleted, len(kept), sum(kept), dry_run)


def _matching(folder: Folder, heads: list[Part], texts: Sequence[str]) -> frozenset[str]:
    query = read_query(texts, [head.metadata for head in heads], (), folder.path)
    finished = (head for head in heads if head.last)
    return frozenset(h.id for h in finished if query.holds(h.metadata, partial(field_of, h)))


def _head(pieces: list[StoredPart]) -> Part:
    return max((stored.part for stored in pieces), key=lambda p: (p.stop, p.revision, p.last))


def _older_than(heads: list[Part], keep_steps: int) -> frozenset[str]:
    steps, deleting = 0, set()
    for head in reversed(heads):
        if steps >= keep_steps and head.last:
            deleting.add(head.id)
        steps += head.stop - 1
    return frozenset(deleting)
