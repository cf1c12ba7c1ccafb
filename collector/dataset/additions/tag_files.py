"""The files in `_tags`. Each holds changes, and for one episode and key the latest change holds."""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import orjson

from collector._types import Json, JsonObject
from collector.dataset.additions.files import TAGS, invalid, read_object
from collector.dataset.listing import concurrently
from collector.errors import CorruptShardError, NotFoundError
from collector.schema import records
from collector.storage.folder import Folder

#: By episode id, the value of each key; None for one that is removed.
Tags = dict[str, JsonObject]


class Change(NamedTuple):
    """`time` counts microseconds since 1970."""

    time: int
    ids: list[str]
    tags: JsonObject


class TagFiles:
    """Reads each file once."""

    def __init__(self, home: Folder) -> None:
        self._home = home
        self._read: dict[str, list[Change]] = {}
        self.tags: Tags = {}
        #: The files that are not valid.
        self.failures: dict[str, CorruptShardError] = {}

    @functools.cached_property
    def _folder(self) -> Folder:
        return self._home.child(TAGS)

    def refresh(self) -> None:
        """`tags` stays the same object unless a file has come or gone."""
        names = self._names()
        while True:
            new = sorted(names - self._read.keys())
            found = dict(zip(new, concurrently([self._folder], self._try, new), strict=True))
            if names == self._read.keys():
                self.failures = {}
                return
            # Joining publishes a file and then removes others, and one listing can miss both.
            names, before = self._names(), names
            if names >= before and None not in found.values():
                break
        read = {name: own for name, own in found.items() if isinstance(own, list)}
        self.failures = {n: own for n, own in found.items() if isinstance(own, CorruptShardError)}
        read |= {name: changes for name, changes in self._read.items() if name in before}
        if read.keys() != self._read.keys():
            tags: Tags = {}
            for change in _in_order(read):
                for key in change.ids:
                    tags.setdefault(key, {}).update(change.tags)
            self.tags, self._read = tags, read

    def publish(self, changes: Iterable[tuple[Iterable[str], JsonObject]]) -> None:
        """They come after all changes that are there, also if this machine's clock is behind."""
        times = (int(name[:16]) for name in self._names() if name[:16].isdecimal())
        time = max(records.now(), max(times, default=0) + 1)
        self._publish([Change(time, sorted(ids), tags) for ids, tags in changes])

    def join(self, without: Collection[str] = ()) -> None:
        """Replace all files by one that has only the changes that hold, and none of some ids."""
        self.refresh()
        if len(self._read) < 2 and self.tags.keys().isdisjoint(without):
            return
        seen: set[tuple[str, str]] = set()
        kept = []
        for time, ids, tags in reversed(_in_order(self._read)):
            for name, value in tags.items():
                if own := [key for key in ids if (key, name) not in seen and key not in without]:
                    kept.append(Change(time, own, {name: value}))
                    seen.update((key, name) for key in own)
        self._publish(kept)
        for name in self._read:
            self._folder.remove(name)

    def _publish(self, changes: list[Change]) -> None:
        if changes:
            self._folder.create()
            name = f"{max(change.time for change in changes):016d}-{records.new_id()[:16]}.json"
            self._folder.publish(name, orjson.dumps({"changes": [c._asdict() for c in changes]}))

    def _names(self) -> set[str]:
        return {n for n in self._folder.names_if_any() if n.endswith(".json") and n[0] != "."}

    def _try(self, name: str) -> list[Change] | CorruptShardError | None:
        try:
            listed = read_object(self._folder, name).get("changes")
        except NotFoundError as error:
            gone = name not in self._names()
            return None if gone else invalid(self._folder, name, str(error).rstrip("."))
        except CorruptShardError as error:
            return error
        if not isinstance(listed, list) or not all(map(_is_change, listed)):
            return invalid(self._folder, name, "it has no list of changes")
        return [Change(item["time"], item["ids"], item["tags"]) for item in listed]


def _is_change(item: Json) -> bool:
    return (
        isinstance(item, dict)
        and [type(item.get(field)) for field in Change._fields] == [int, list, dict]
        and all(type(key) is str for key in item["ids"])
    )


def _in_order(files: Mapping[str, list[Change]]) -> list[Change]:
    return sorted((c for name in sorted(files) for c in files[name]), key=lambda c: c.time)
