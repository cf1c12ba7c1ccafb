"""What one look at a folder finds: its shards, and the files that do not open."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from collector._types import Json, Progress
from collector.errors import CollectorError
from collector.formats.shard import Shard
from collector.storage.memo import Memo

#: Applies a function to tasks, in any process, and gives the results in the tasks' order.
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]


class Findings(NamedTuple):
    """Each problem's file and message, and the size of what can be read."""

    problems: list[tuple[str, str]]
    episodes: int
    steps: int


class Scan(NamedTuple):
    """The shards of a source, those that other shards replace, and the files that do not open."""

    shards: dict[str, Shard]
    replaced: dict[str, Shard]
    failures: dict[str, CollectorError]
    names: set[str]
    #: The episodes that a pruning has begun to delete.
    pruned: frozenset[str]
    #: For another library's dataset, what its files say of it, in the keys of a card.
    card: Mapping[str, Json] | None = None
    #: What its user should know, such as that some episodes were not downloaded.
    warning: str | None = None
    #: How `verify` checks it.
    check: Callable[[Mapper, Progress | None], Findings] | None = None
    #: What its shards keep in memory, which is to count within `cache_bytes`.
    memos: Sequence[Memo] = ()

    def by_dataset(self) -> list[list[Shard]]:
        """The shards of each dataset. In another library's folder, each file may be one."""
        if self.card is None:
            return [list(self.shards.values())]
        groups = itertools.groupby(self.shards.values(), lambda shard: shard.folder.path)
        return [list(shards) for _, shards in groups]
