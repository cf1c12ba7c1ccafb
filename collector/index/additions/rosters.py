"""Which episodes another library's dataset had when it was tagged, and what became of them.

Its tools may change an episode, and so its id, as by encoding a video again. A roster tells such an
episode from one that was there all along, or that belongs to another dataset.
"""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Container, Mapping
from typing import NamedTuple, TypeAlias

from collector.index.additions.files import (
    ROSTERS,
    invalid,
    json_names,
    read_object,
    write_object,
)
from collector.index.additions.tag_files import Tags
from collector.schema.content_ids import ACTIONS, NO_STATES, STATES, content_of
from collector.storage.folder import Folder
from collector.storage.local import LocalFolder

#: The group of each episode, by its id.
Roster: TypeAlias = Mapping[str, str]
#: By `name_for` of the dataset.
Rosters: TypeAlias = Mapping[str, Roster]


def name_for(source: Folder) -> str:
    """A hash of a dataset's path, so that the path itself is not stored."""
    place = os.path.realpath(source.path) if isinstance(source, LocalFolder) else source.path
    return f"{hashlib.sha256(os.fsencode(place)).hexdigest()[:32]}.json"


def read_rosters(home: Folder) -> Rosters:
    folder, found = home.child(ROSTERS), {}
    for name in sorted(json_names(folder)):
        found[name] = listed = read_object(folder, name).get("episodes")
        if not isinstance(listed, dict) or not all(type(group) is str for group in listed.values()):
            raise invalid(folder, name, "it has no list of episodes")
    return found  # type: ignore[return-value]


def write_roster(home: Folder, name: str, roster: Roster) -> None:
    write_object(home.child(ROSTERS), name, {"episodes": dict(roster)})


class Successors(NamedTuple):
    """By the id of a tagged episode that has gone, the ids that it has or may have now."""

    certain: dict[str, list[str]]
    doubtful: dict[str, list[str]]


def successors(
    rosters: Rosters, name: str, present: Roster, elsewhere: Container[str], tags: Tags
) -> Successors:
    """`present` is what the dataset `name` has now, and `elsewhere` what is opened with it."""
    here = name in rosters
    listed = rosters[name] if here else {k: g for r in rosters.values() for k, g in r.items()}
    gone = {k: g for k, g in listed.items() if k not in present and k not in elsewhere}
    found = Successors({}, {})
    if not gone:
        return found
    new = {key: group for key, group in present.items() if key not in listed}
    waiting = {key for key in gone if _has_tags(tags, key)}
    # With a column edited, half of a group still matches. In another place, that says too little.
    for half in (slice(None), ACTIONS, STATES) if here else (slice(None),):
        candidates = _by({key: group[half] for key, group in new.items()})
        rivals = Counter(group[half] for group in (listed if half.stop else gone).values())
        for key in sorted(waiting):
            mark = gone[key][half]
            if mark != NO_STATES and (matches := candidates.get(mark)):
                sure = here and len(matches) == rivals[mark] == 1
                (found.certain if sure else found.doubtful)[key] = matches
                waiting.remove(key)
        taken = {key for matches in found.certain.values() for key in matches}
        new = {key: group for key, group in new.items() if key not in taken}
    # Equal episodes are told apart by their order alone, so which of them was deleted is not known.
    equals = _by({key: content_of(key) for key in present}) if here else {}
    for key in gone.keys() - found.certain.keys():
        left = equals.get(content_of(key), [])
        if any(tags.get(key, {}) != tags.get(other, {}) for other in left):
            found.doubtful[key] = left
    return found


def _has_tags(tags: Tags, key: str) -> bool:
    return any(value is not None for value in tags.get(key, {}).values())


def _by(marks: Mapping[str, str]) -> dict[str, list[str]]:
    """The ids that have each mark."""
    found = defaultdict(list)
    for key, mark in marks.items():
        found[mark].append(key)
    return found
