"""The table of episodes, which follows the folder and tells a page only what it lacks."""

import contextlib
import itertools
import os
import threading
import time
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from collector._types import JsonObject
from collector.dataset import summary
from collector.dataset.dataset import Dataset, view_of
from collector.errors import CollectorError, NotFoundError
from collector.index.additions.comparing import is_true
from collector.index.clips import cuts_of
from collector.index.index import Index
from collector.schema.records import Part
from collector.schema.values import spell
from collector.view.search import VERDICT, Search
from collector.view.text import as_text, for_page, shortened

#: The least time between two looks at the folder. A slow folder is looked at less often.
REFRESH_SECONDS = 0.5
_MAX_TAGS = 8
_MAX_VARYING = 12
_MAX_CELL = 200
_MAX_PROBLEMS = 20
_CHECKED_SHARDS = 256


class EpisodeList:
    """A page passes the `version` that it was last given, and gets the rows changed since."""

    def __init__(self, data: Dataset) -> None:
        self._view = view_of(data)
        self._lock = threading.Lock()
        self._due = time.monotonic() + REFRESH_SECONDS
        self._failure: list[str] = []
        self._has_grown, self._next_shard = False, 0
        #: By shard, what is to be said of one whose size has changed.
        self._cut: dict[str, str] = {}
        #: Tells the versions of this process from those of an earlier one on the same port.
        self._run = os.urandom(4).hex()
        self._version = 0
        self._shown: Index | None = None
        self._parts: list[Part] = []
        #: For each row, the version in which it last changed.
        self._changed = np.zeros(0, np.int64)
        self._tags: list[str] = []
        self._varying: list[str] = []
        self._summary: JsonObject = {}
        self._search = Search([])

    def catch_up(self) -> None:
        with self._lock:
            self._refresh()

    def look_again(self) -> None:
        """Let the next answer look at the folder, however recent the last look is."""
        with self._lock:
            self._due = 0

    def since(self, version: str, words: str = "") -> JsonObject:
        """`matching` and `hint` answer the filter `words`, unless the page has that answer."""
        with self._lock:
            self._refresh()
            self._update_rows()
            run, number, *_ = f"{version}-".split("-")
            known = int(number) if run == self._run and number.isdecimal() else -1
            current, found = f"{self._run}-{self._version}", {}
            if words:
                current += f"-{zlib.crc32(words.encode()):x}"
                if current != version:
                    found = dict(zip(("matching", "hint"), self._search.find(words), strict=True))
            positions = np.flatnonzero(self._changed > known).tolist()
            parts = [self._parts[position] for position in positions]
            skipped = self._cut | self._view.catalog.skipped
            problems = [*self._failure, *skipped.values()]
            return {
                "version": current,
                "count": len(self._parts),
                "problems": list(map(for_page, problems[:_MAX_PROBLEMS])),
                "problemCount": len(problems),
                "summary": self._summary,
                "positions": positions,
                "rows": _cells(parts),
                "tags": [[key, [_tag(part, key) for part in parts]] for key in self._tags],
                "varying": self._varying,
                **found,
            }

    def _refresh(self) -> None:
        began = time.monotonic()
        if began < self._due:
            return
        try:
            self._has_grown |= self._view.refresh() > 0
            self._look_for_cut_shards()
            self._failure = []
        except (CollectorError, OSError) as error:
            self._failure = [f"New episodes cannot be shown: {error}"]
        self._due = began + max(REFRESH_SECONDS, 5 * (time.monotonic() - began))

    def _look_for_cut_shards(self) -> None:
        """A listing does not show that a file has shrunk. Some are looked at each time, in turn."""
        shards = self._view.index.stored.shards
        for at in range(self._next_shard, self._next_shard + min(len(shards), _CHECKED_SHARDS)):
            shard = shards[at % len(shards)]
            if shard.folder.concurrency == 1 and not shard.parts.lazy:
                self._cut.pop(shard.where, None)
                with contextlib.suppress(NotFoundError):
                    if (size := shard.folder.tail(shard.name, 1)[1]) != shard.size:
                        self._cut[shard.where] = (
                            f"{shard.where} has {size:,} bytes, but had {shard.size:,} when it was "
                            f"opened. Restore it, or run `collector verify --quarantine`."
                        )
        self._next_shard += _CHECKED_SHARDS
        present = {shard.where for shard in shards} if self._cut else ()
        self._cut = {where: message for where, message in self._cut.items() if where in present}

    def _in_opening_order(self, index: Index) -> Index:
        """A refresh appends episodes, but their numbers must be those that a new Dataset gives."""
        if not self._has_grown:
            return index
        cuts = cuts_of(index)
        ages = cuts.source.by_age()
        place = cuts.position if ages is None else ages.argsort()[cuts.position]
        return index.subset(np.lexsort((cuts.stop, cuts.start, place)))

    def _update_rows(self) -> None:
        index = self._view.index
        if index is self._shown:
            return
        self._version += 1
        parts = list(self._in_opening_order(index).parts())
        kept = np.flatnonzero([old == new for old, new in zip(self._parts, parts, strict=False)])
        changed = np.full(len(parts), self._version)
        metadata = [part.metadata for part in parts]
        keys = list(dict.fromkeys(itertools.chain.from_iterable(metadata)))
        self._varying = _varying(keys, metadata)
        tags = list(dict.fromkeys([*keys[:_MAX_TAGS], *self._varying, *{VERDICT} & {*keys}]))
        if set(tags) <= set(self._tags):
            changed[kept] = self._changed[kept]
        self._tags, self._search = tags, Search(parts)
        # Sizing the columns would read every shard's table of blocks.
        found = summary.summarize(replace(index, columns={}))
        sources = [str(source) for source in self._view.catalog.sources]
        self._summary = {
            "name": ", ".join(os.path.basename(source.rstrip("/")) or source for source in sources),
            "where": ", ".join(sources),
            "layers": [layer.name for layer in index.additions.layers],
            "size": summary.human_bytes(found["bytes"]),
            **{key: found[key] for key in ("steps", "shards", "formats", "environments")},
        }
        self._shown, self._parts, self._changed = index, parts, changed


def is_bad(part: Part) -> bool | None:
    """None for an episode that was not judged."""
    value = part.metadata.get(VERDICT)
    return None if value is None else is_true(value)


def _varying(keys: list[str], metadata: Sequence[JsonObject]) -> list[str]:
    """The keys that tell episodes apart. Those that only some episodes have, as tags, are first."""
    counts = Counter(itertools.chain.from_iterable(metadata))
    ordered = sorted(keys, key=lambda key: counts[key] == len(metadata))
    differing = (
        k for k in ordered if any(other.get(k) != metadata[0].get(k) for other in metadata)
    )
    return list(itertools.islice(differing, _MAX_VARYING))


def _cells(parts: Sequence[Part]) -> dict[str, list[Any]]:
    return {
        "id": [part.id for part in parts],
        "steps": [part.start + part.rows - 1 for part in parts],
        "return": [spell(part.total_reward) for part in parts],
        "ending": [summary.ending(part) for part in parts],
        "created": [part.created // 1000 for part in parts],
        "seed": [None if part.seed is None else spell(part.seed) for part in parts],
        "group": [part.group and shortened(part.group, _MAX_CELL) for part in parts],
    }


def _tag(part: Part, key: str) -> Any:
    value = is_bad(part) if key == VERDICT else part.metadata.get(key)
    if value is None or (type(value) in (int, float) and abs(value) < 2**53):
        return value
    return shortened(as_text(value), _MAX_CELL)
