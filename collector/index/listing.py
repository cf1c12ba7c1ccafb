"""Finding the shards of a folder while others write and tidy it."""

import contextlib
import math
import os
import re
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from collector._types import PathOrUrl, StorageOptions
from collector.errors import NotFoundError, UsageError
from collector.formats.containers.path import SourcePath
from collector.formats.opening import try_open_all
from collector.formats.registry import format_of
from collector.formats.scan import Scan
from collector.formats.shard import Shard
from collector.index import marker
from collector.storage.folder import Folder
from collector.storage.locate import locate, locate_file
from collector.storage.pool import concurrently

LISTING_SECONDS = 1.0
#: Listing takes at most one part in this many of the time.
_LISTING_SHARE = 50
#: The quickest of this many listings counts, so that an outage does not pause following.
_LISTINGS_KEPT = 4
_LONGEST_PAUSE = 60.0
#: Names that say nothing of data: hidden and added files, and a run's notes, logs and settings.
_NO_DATA = re.compile(
    r"[._].*|.*\.(md|log|out|err|ya?ml|toml|py|sh)|(licen[cs]e|readme|notes?|log)(\.txt)?", re.I
)
#: On a server, other names are not asked about, since most are folders.
_FILE_SUFFIXES = (".hdf", ".zip")
_DATA_FILE = re.compile(r".*\.(csv|tsv|(nd)?jsonl?|arrow|hdf|zip|gz|pkl|mp4)", re.I)


def _may_hold_data(names: Collection[str]) -> bool:
    return not all(_NO_DATA.fullmatch(name) or name == marker.MARKER for name in names)


def other_contents(folder: Folder, names: Collection[str]) -> str | None:
    """What to say of a folder without shards, if its listing shows what may be data."""
    if not names and _DATA_FILE.fullmatch(folder.path):  # In a bucket, a file lists as empty.
        return f"{folder.path} is no shard, and holds none. Import it with `collector convert`."
    others = sorted(name for name in names if not _NO_DATA.fullmatch(name))
    if not others:
        return None
    more = f" and {len(others) - 4:,} more" if len(others) > 4 else ""
    return (
        f"{folder.path} has no episodes: it holds no shard, but {', '.join(others[:4])}{more}. "
        "Subfolders are not searched: if these are datasets, open them by their own paths. If "
        "this is data in another format, import it with `collector convert`."
    )


def refuse_foreign(folder: Folder, names: Collection[str]) -> None:
    """Raise if this folder, in which no shard opens, is another library's dataset."""
    if not _may_hold_data(names):
        return
    from collector.sources import in_place  # It imports all importers.

    if (format := in_place.format_of_folder(folder, names)) is not None:
        raise UsageError(
            f"{folder.path} is a {format} dataset, which is only read and never changed. Use "
            "another folder; `collector convert` makes a copy that can be changed."
        )


class ShardSource(Protocol):
    """Where a catalog gets shards from. It pickles, and `str()` of it names it in messages."""

    @property
    def folder(self) -> Folder: ...

    @property
    def name(self) -> str | None:
        """The file, for a source that is one file of `folder`."""

    def scan(self, known: Mapping[str, Shard], names: Sequence[str] | None = None) -> Scan:
        """Open the shards that are there now, other than those `known` by name.

        `names` are those of an earlier scan. A source may open just these, if all are there.
        """


class FolderSource(NamedTuple):
    """A folder of shards, or with `name` one file in it; or another library's dataset."""

    folder: Folder
    name: str | None = None
    #: If given, no other column will be read.
    columns: tuple[str, ...] | None = None
    #: For another library's dataset, `source_format` and the importer's options, by name. With
    #: None, only shards are looked for.
    options: Mapping[str, Any] | None = {}
    #: Whether its scans have a `warning`, which is for a user who named the folder to read it.
    warns: bool = False

    def __str__(self) -> str:
        return self.folder.where(self.name) if self.name else self.folder.path

    def scan(self, known: Mapping[str, Shard], names: Sequence[str] | None = None) -> Scan:
        if names is not None:
            opened = try_open_all(self.folder, list(names))
            shards = {shard.name: shard for shard in opened if isinstance(shard, Shard)}
            if len(shards) == len(names):
                return Scan(shards, {}, {}, set(names), frozenset())
            known = {**known, **shards}
        found = _scan(self, known)
        if found.shards or self.options is None or not _may_hold_data(found.names):
            return found if found.shards or found.failures or self.name else self._empty(found)
        from collector.sources import in_place  # It imports all importers.

        foreign = in_place.scan(self.folder, self.name, found, known, self.columns, self.options)
        if foreign is None:
            return found if found.failures else self._empty(found)
        foreign = foreign._replace(names=found.names & {marker.MARKER})
        return foreign if self.warns else foreign._replace(warning=None)

    def _empty(self, found: Scan) -> Scan:
        return found._replace(
            warning=other_contents(self.folder, found.names) if self.warns else None
        )


Sources: TypeAlias = PathOrUrl | Folder | Iterable[PathOrUrl | Folder]


def find_sources(paths: Sources, storage_options: StorageOptions = None) -> list[FolderSource]:
    single = isinstance(paths, str | bytes | os.PathLike | Folder) or not isinstance(
        paths, Iterable
    )
    listed: list[Any] = [paths] if single else list(paths)  # type: ignore[arg-type]
    folders = [locate(path, storage_options) for path in listed]

    def identify(index: int) -> FolderSource:
        path, whole = listed[index], folders[index]
        named = os.path.basename(whole.path.partition("::")[0]), os.path.basename(whole.path)
        if isinstance(path, Folder):
            return FolderSource(whole)
        if not any(map(format_of, named)):
            file = SourcePath.of(path, storage_options) if "." in named[0] else None
            if (
                file is not None
                and (file.is_local or file.suffix in _FILE_SUFFIXES)
                and file.is_file()
            ):
                return FolderSource(file.holder, file.name)
            return FolderSource(whole)
        folder, name = locate_file(path, storage_options)
        # In a bucket, a shard that is missing would otherwise pass for an empty folder.
        if format_of(name) and (
            folder.is_file(name) or whole.concurrency > 1 and not whole.names()
        ):
            return FolderSource(folder, name)
        return FolderSource(whole)

    found = concurrently(folders, identify, range(len(listed)))
    sources = {
        (source.folder.identity, source.name): source._replace(warns=True) for source in found
    }
    if not sources:
        raise UsageError("Expected at least one folder or shard, got an empty list.")
    return list(sources.values())


def shard_names(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if format_of(name))


def stable_names(folder: Folder) -> set[str]:
    """List a folder until no shard has gone since the listing before.

    Housekeeping publishes a shard and then removes those that it replaces. A listing that overlaps
    both steps can miss both, but then the next one has the new shard.
    """
    before = set(folder.names())
    while True:
        names = set(folder.names())
        if not shard_names(before - names):
            return names
        before = names


def _scan(source: FolderSource, known: Mapping[str, Shard]) -> Scan:
    opened = dict(known)
    missing: set[str] = set()
    while True:
        names = {source.name} if source.name else stable_names(source.folder)
        opened = {name: shard for name, shard in opened.items() if name in names}
        new = shard_names(names - opened.keys())
        failures = {}
        for name, result in zip(new, try_open_all(source.folder, new), strict=True):
            if isinstance(result, Shard):
                opened[name] = result
            elif result is not None:
                failures[name] = result
        # A name that is listed twice and cannot be found either time is a broken link.
        gone = {name for name, error in failures.items() if isinstance(error, NotFoundError)}
        try:
            pruned = marker.read_pruning(source.folder) if marker.PRUNING in names else frozenset()
        except NotFoundError:
            pruned, gone = frozenset(), gone | {marker.PRUNING}
        if gone <= missing:
            break
        missing |= gone
    if gone and not source.name:  # In a bucket, a subfolder reads as a missing file.
        for name in gone.intersection(source.folder.subfolders()):
            del failures[name]
    obsolete = {old for shard in opened.values() for old in shard.replaces if old != shard.name}
    replaced = {name: opened.pop(name) for name in obsolete if name in opened}
    failures = {name: error for name, error in failures.items() if name not in obsolete}
    return Scan(opened, replaced, failures, names, pruned)


class ListingPace:
    """When to list a folder again: after a second, or so that listing takes little of the time."""

    def __init__(self, least_seconds: float = 0.0) -> None:
        self.due = -math.inf
        self._least = max(least_seconds, LISTING_SECONDS)
        self._durations = deque([0.0], _LISTINGS_KEPT)

    @contextlib.contextmanager
    def listing(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._durations.append((now := time.monotonic()) - began)
        self.due = now + max(
            self._least, min(min(self._durations) * _LISTING_SHARE, _LONGEST_PAUSE)
        )
