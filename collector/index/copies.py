"""Episodes that are read in place from one source, and that another source has too."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from collector.formats.shard import Shard
from collector.schema.content_ids import is_content_id
from collector.schema.parts import NUMBERS
from collector.schema.records import UNDATED
from collector.storage.pool import concurrently


def copies_among(sources: Sequence[Sequence[Shard]]) -> frozenset[str]:
    """The handles of those to leave out, so that each episode counts once. Our own shards are kept.

    Ids are costly there, so they are worked out only for episodes that have the length and the
    group of one in another source. That reads tables, and video only for those episodes.
    """
    lazy = [shards for shards in sources if shards and shards[0].parts.lazy]
    if not lazy or len(sources) < 2:
        return frozenset()
    ours = [shard for shards in sources if shards and not shards[0].parts.lazy for shard in shards]
    ids = {key for shard in ours for key in shard.parts.field("id")}
    copies, candidates = set[str](), _sharing_lengths([ours, *lazy])
    if former := {key for shard in ours for key in _former_ids(shard)}:
        for shards in candidates[1:]:
            copies |= _handles_of(shards, "former_id", former)
    groups = [set(_field(shards, "group")) for shards in candidates]
    shared = {
        group
        for group, count in Counter(g for shards in groups for g in shards).items()
        if count > 1
    }
    for shards in candidates[1:]:
        alike = [shard for shard in shards if not shared.isdisjoint(shard.parts.field("group"))]
        copies |= _handles_of(alike, "id", ids)
        ids.update(_field(alike, "id"))
    return frozenset(copies)


def _former_ids(shard: Shard) -> list[str]:
    """Those that an import may have given before ids followed the content."""
    pairs = zip(shard.parts.field("id"), shard.parts.field("created"), strict=True)
    return [key for key, created in pairs if created < UNDATED and not is_content_id(key)]


def _sharing_lengths(sources: Sequence[Sequence[Shard]]) -> list[list[Shard]]:
    """Of each source, the shards with an episode that is as long as one of another source."""

    def lengths(shard: Shard) -> set[int]:
        numbers = np.frombuffer(shard.parts.numbers(), NUMBERS)
        return set((numbers["start"] + numbers["rows"]).tolist())

    found = [{shard: lengths(shard) for shard in source} for source in sources]
    counts = Counter(length for source in found for length in set().union(*source.values()))
    return [
        [s for s, rows in source.items() if any(counts[n] > 1 for n in rows)] for source in found
    ]


def _field(shards: Sequence[Shard], name: str) -> list[str]:
    lists = concurrently([s.folder for s in shards], lambda s: s.parts.field(name), shards)
    return [value for values in lists for value in values]


def _handles_of(shards: Sequence[Shard], name: str, values: set[str]) -> set[str]:
    """Of the episodes whose field `name` is one of `values`."""
    handles = [handle for shard in shards for handle in shard.parts.keyed_handles()]
    pairs = zip(handles, _field(shards, name), strict=True)
    return {handle for handle, value in pairs if value in values}
