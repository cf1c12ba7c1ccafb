"""Finding the shards of a folder while others write and tidy it."""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from collector._types import Json, PathOrUrl, Progress, StorageOptions
from collector.dataset import marker
from collector.errors import CollectorError, NotFoundError, StorageError, UsageError
from collector.formats.containers.path import SourcePath
from collector.formats.opening import open_shard
from collector.formats.registry import format_of
from collector.formats.shard import Shard
from collector.storage.folder import Folder
from collector.storage.locate import locate, locate_file
from collector.storage.pool import Item, Pool, Result
from collector.storage.remote_file import remembering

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


class InPlace(NamedTuple):
    """How `Dataset` opens another library's folder, which it knows by the file `sign` in it."""

    title: str
    sign: str
    #: Takes the folder, the shards that are open already, and the wanted columns if not all are.
    scan: Callable[[SourcePath, Mapping[str, Shard], Collection[str] | None], Scan]


#: Gives the importers' ways to read in place. They lie above this package, so `collector` sets it.
in_place_formats: Callable[[], Iterable[InPlace]] = tuple


def foreign_format(folder: Folder, names: Collection[str]) -> InPlace | None:
    """For a folder without shards. Asks a server only if `names`, its listing, leave a doubt."""
    if all(name[0] in "._" or name == marker.MARKER for name in names):
        return None
    for format in in_place_formats():
        if format.sign.split("/")[0] in names and (_as_path(folder) / format.sign).is_file():
            return format
    return None


def _as_path(folder: Folder) -> SourcePath:
    return SourcePath(folder, None, "", folder.path)


def refuse_foreign(folder: Folder, names: Collection[str]) -> None:
    """Raise if this folder, which has no shards, is another library's dataset."""
    if (format := foreign_format(folder, names)) is not None:
        raise UsageError(
            f"{folder.path} is a {format.title} dataset, which is only read and never changed. Use "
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
    """A folder of shards, or with `name` one shard in it."""

    folder: Folder
    name: str | None = None
    #: If given, no other column will be read.
    columns: tuple[str, ...] | None = None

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
        if self.name or found.shards or not (format := foreign_format(self.folder, found.names)):
            return found
        self.folder.pin()  # Unlike shards, its files are replaced under their names.
        return format.scan(_as_path(self.folder), known, self.columns)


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
        if isinstance(path, Folder) or not any(map(format_of, named)):
            return FolderSource(whole)
        folder, name = locate_file(path, storage_options)
        # In a bucket, a shard that is missing would otherwise pass for an empty folder.
        if format_of(name) and (
            folder.is_file(name) or whole.concurrency > 1 and not whole.names()
        ):
            return FolderSource(folder, name)
        return FolderSource(whole)

    found = concurrently(folders, identify, range(len(listed)))
    sources = {(source.folder.identity, source.name): source for source in found}
    if not sources:
        raise UsageError("Expected at least one folder or shard, got an empty list.")
    return list(sources.values())


def concurrently(
    folders: Iterable[Folder], function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Apply `function` on as many threads as suit these folders: locally, on this one alone."""
    threads = max((folder.concurrency for folder in folders), default=1)
    with contextlib.closing(Pool(threads)) as pool:
        return pool.map(function, items)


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


def try_open(folder: Folder, name: str) -> Shard | CollectorError | None:
    """Return the shard, or why it does not open; None if the name is that of a subfolder."""
    try:
        if folder.concurrency == 1:
            return open_shard(folder, name)
        with remembering():
            return open_shard(folder, name)
    except StorageError as error:
        if not isinstance(error, NotFoundError) and name in folder.subfolders():
            return None
        return error
    except CollectorError as error:
        return error


def try_open_all(folder: Folder, names: list[str]) -> list[Shard | CollectorError | None]:
    return concurrently([folder], lambda name: try_open(folder, name), names)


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
