"""The files in `_tags`. Each holds changes, and for one episode and key the latest change holds."""

import functools
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from collector._types import Json, JsonObject
from collector.errors import CorruptShardError, NotFoundError
from collector.index.additions.files import TAGS, invalid, json_names, read_object, write_object
from collector.schema import records
from collector.storage.folder import Folder
from collector.storage.pool import concurrently

#: By episode id, the value of each key; None for one that is removed.
Tags = dict[str, JsonObject]


class Change(NamedTuple):
    """`time` counts microseconds since 1970."""

    time: int
    ids: list[str]
    tags: JsonObject


def merged_changes(lists: Iterable[list[Change]]) -> list[Change]:
    """Each list is in order, and so is the result. Of equally old changes, a later list's holds."""
    filled = [changes for changes in lists if changes]
    if len(filled) == 1:
        return filled[0]
    return sorted(
        (change for changes in filled for change in changes), key=lambda change: change.time
    )


def tags_of(changes: Iterable[Change]) -> Tags:
    tags: Tags = {}
    for change in changes:
        for key in change.ids:
            tags.setdefault(key, {}).update(change.tags)
    return tags


def redirected(changes: list[Change], ids: Mapping[str, list[str]]) -> list[Change]:
    """The same changes, for other episodes in place of some."""
    if not ids:
        return changes
    return [c._replace(ids=[new for key in c.ids for new in ids.get(key, [key])]) for c in changes]


def holding(changes: Sequence[Change], wanted: Callable[[str, str, int], bool]) -> list[Change]:
    """The changes that no later one undoes, and for which `wanted(id, key, time)` is true."""
    seen: set[tuple[str, str]] = set()
    kept = []
    for time, ids, tags in reversed(changes):
        for name, value in tags.items():
            latest = [key for key in ids if (key, name) not in seen]
            seen.update((key, name) for key in latest)
            if latest := [key for key in latest if wanted(key, name, time)]:
                kept.append(Change(time, latest, {name: value}))
    return kept[::-1]


class TagFiles:
    """Reads each file once."""

    def __init__(self, home: Folder) -> None:
        self._home = home
        self._read: dict[str, list[Change]] = {}
        #: In the order in which they apply.
        self.changes: list[Change] = []
        #: The files that are not valid.
        self.failures: dict[str, CorruptShardError] = {}

    @functools.cached_property
    def _folder(self) -> Folder:
        return self._home.child(TAGS)

    def refresh(self) -> None:
        """`changes` stays the same object unless a file has come or gone."""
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
        read = {name: result for name, result in found.items() if isinstance(result, list)}
        self.failures = {
            n: result for n, result in found.items() if isinstance(result, CorruptShardError)
        }
        read |= {name: changes for name, changes in self._read.items() if name in before}
        if read.keys() != self._read.keys():
            self.changes, self._read = merged_changes(read[name] for name in sorted(read)), read

    def checked_changes(self) -> list[Change]:
        """Refresh, and raise if a file is not valid."""
        self.refresh()
        for error in self.failures.values():
            raise error
        return self.changes

    def publish(self, tags: Mapping[str, JsonObject], after: Sequence[Change] = ()) -> None:
        """Set tags by id. That follows all changes here and `after`, whatever the clock says."""
        times = [int(name[:16]) for name in self._names() if name[:16].isdecimal()]
        time = max(records.now(), max([*times, *(c.time for c in after[-1:])], default=0) + 1)
        changes: dict[int, Change] = {}
        for key in sorted(tags):  # Episodes that get the same object share a change.
            changes.setdefault(id(tags[key]), Change(time, [], tags[key])).ids.append(key)
        self._publish(list(changes.values()))

    def copy_changes(self, changes: Sequence[Change], ids: Container[str]) -> None:
        """Add those about `ids`, with their own times, unless a change here is at least as new."""
        present = self.checked_changes()
        times = {(key, name): c.time for c in present for key in c.ids for name in c.tags}
        self._publish(
            holding(changes, lambda key, name, at: key in ids and at > times.get((key, name), -1))
        )

    def join(self, without: Collection[str] = ()) -> None:
        """Replace all files by one that has only the changes that hold, and none of some ids."""
        self.refresh()
        if len(self._read) < 2 and tags_of(self.changes).keys().isdisjoint(without):
            return
        self._publish(holding(self.changes, lambda key, name, time: key not in without))
        for name in self._read:
            self._folder.remove(name)

    def _publish(self, changes: list[Change]) -> None:
        if changes:
            name = f"{max(change.time for change in changes):016d}-{records.new_id()[:16]}.json"
            write_object(self._folder, name, {"changes": [c._asdict() for c in changes]})

    def _names(self) -> set[str]:
        return json_names(self._folder)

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
        changes = (Change(item["time"], item["ids"], item["tags"]) for item in listed)
        return sorted(changes, key=lambda change: change.time)


def _is_change(item: Json) -> bool:
    return (
        isinstance(item, dict)
        and [type(item.get(field)) for field in Change._fields] == [int, list, dict]
        and all(type(key) is str for key in item["ids"])
    )
