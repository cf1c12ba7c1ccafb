"""Finding the episodes that stored tags are about, where ids follow the content."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from collector import _args
from collector.index.additions import rosters
from collector.index.additions.homes import Homes
from collector.index.additions.rosters import Roster
from collector.index.additions.tag_files import Change, merged_changes, redirected, tags_of
from collector.index.index import Index
from collector.schema.content_ids import is_content_id


class Matched(NamedTuple):
    #: All changes of tags, in order, under the ids that the episodes have now.
    changes: list[Change]
    #: What each source in another library's format has now, by `rosters.name_for`.
    present: Mapping[str, Roster]
    #: By an id that has gone, those that have taken its tags over.
    followed: Mapping[str, list[str]]
    #: By an id that has gone, those that may or may not be the same episode.
    doubtful: Mapping[str, list[str]]
    #: Tagged ids of an earlier release that no episode has.
    lost: Sequence[str]


def matched(homes: Homes, index: Index) -> Matched:
    """Reads the ids of all episodes, if they are another library's."""
    changes = merged_changes(home.tag_files.changes for home in homes.all())
    if not index.stored.lazy or homes.sidecar is None:
        return Matched(changes, {}, {}, {}, ())
    ids, named = set(index.ids.tolist()), {key for change in changes for key in change.ids}
    former: dict[str, list[str]] = {}
    if earlier := {key for key in named - ids if not is_content_id(key)}:
        for old, new in zip(index.former_ids.tolist(), index.ids.tolist(), strict=True):
            if old in earlier:
                former.setdefault(old, []).append(new)
    changes = redirected(changes, former)
    present, tags = _rosters_of(index), tags_of(changes)
    followed: dict[str, list[str]] = {}
    doubtful: dict[str, list[str]] = {}
    for name, roster in present.items():
        found = rosters.successors(homes.sidecar.rosters, name, roster, ids, tags)
        followed |= found.certain
        doubtful |= found.doubtful
    lost = () if homes.sidecar.rosters or earlier <= former.keys() else sorted(earlier - {*former})
    return Matched(redirected(changes, followed), present, former | followed, doubtful, lost)


def _rosters_of(index: Index) -> dict[str, Roster]:
    shards = index.stored.shards
    names = {shard.folder: "" for shard in shards if shard.parts.lazy}
    names = {folder: rosters.name_for(folder) for folder in names}
    found: dict[str, dict[str, str]] = {name: {} for name in names.values()}
    fields = index.table.shard.tolist(), index.ids.tolist(), index.field("group").tolist()
    for shard, key, group in zip(*fields, strict=True):
        if shards[shard].parts.lazy:
            found[names[shards[shard].folder]][key] = group
    return dict(found)


def doubt(where: str, sidecar: str, doubtful: Mapping[str, list[str]]) -> str:
    key = min(doubtful)
    return (
        f"The sidecar {sidecar} knows {_args.counted(len(doubtful), 'episode')} that {where} does "
        f"not have, but it has others like them, as {doubtful[key][0]} is like {key}. If another "
        f"tool changed them, let the tags follow with `collector tag DIR --sidecar SIDECAR "
        f"--changed same` (match_tags(same=True)). If these are other episodes, use `--changed "
        f"other` (same=False)."
    )
