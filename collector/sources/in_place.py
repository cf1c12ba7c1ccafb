"""Opening another library's dataset where it lies: finding its importer, and listing its shards."""

import hashlib
import os
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, cast

from collector._types import Progress
from collector.errors import (
    CollectorError,
    ConversionError,
    CorruptShardError,
    MissingDependencyError,
    VersionError,
)
from collector.formats.containers.lazy import blocks
from collector.formats.containers.path import SourcePath
from collector.formats.scan import Findings, Mapper, Scan
from collector.formats.shard import Shard
from collector.schema.columns import FLAG_COLUMNS, Column, check_columns
from collector.schema.values import as_metadata
from collector.sources import opening
from collector.sources.importer import ARRAY_SUFFIXES, Importer, Probe, why_unreadable
from collector.sources.registry import added_importers, importer_named, importers
from collector.sources.restated import restated
from collector.sources.shard import Listed, SourceParts, SourceReader, SourceShard, corrupt
from collector.sources.source import Episode, Options, Source, describe
from collector.sources.table.source import passed_over
from collector.sources.videos.source import VIDEO_SUFFIXES
from collector.storage.folder import Folder
from collector.storage.local import LocalFolder

#: Those of an importer's options that `Dataset` has too.
OPTIONS = ("alignment", "mapping", "terminals", "boundaries")
#: Every built-in format that is a folder has one of these in it, or an array file.
_SIGNS = ("meta", "meta_data", "data", "metadata.json", "features.json", "state.json")
_SUFFIXES = (*ARRAY_SUFFIXES, *VIDEO_SUFFIXES)
#: A shard's light columns are read together, so it ends once they have this size.
_SHARD_BYTES = 2**23
#: The files of a folder stay open between reads, unless there are more than this.
_MOST_OPEN_FILES = 64
#: The notes that become a warning: most say that rows or columns are missing.
_LOSS = re.compile(
    r"Not carried(?! \((attributes|counters|not per step))|.* have no chunk|Key frames|Rates differ"
)

_Group = tuple[tuple[Column, ...], list[Listed]]


def format_of_folder(folder: Folder, names: Collection[str]) -> str | None:
    """The name of the importer that recognises a folder."""
    if not _is_worth_asking(folder, names):
        return None
    importer = _detect_quietly(Probe(_as_path(folder, None)))
    return None if importer is None or importer.loose_files else importer.name


def scan(
    folder: Folder,
    name: str | None,
    listing: Scan,
    known: Mapping[str, Shard],
    columns: tuple[str, ...] | None,
    stated: Mapping[str, Any],
) -> Scan | None:
    """The shards of a folder, or of its file `name`. None if it is no other library's dataset.

    `listing` is what the search for our own shards found, and `known` what an earlier scan gave.
    """
    parts = next((shard.parts for shard in known.values()), None)
    if isinstance(parts, SourceParts) and parts.is_current(listing.names):
        return parts.scan._replace(
            shards={n: known.get(n, s) for n, s in parts.scan.shards.items()}
        )
    source_format, videos = stated.get("source_format"), stated.get("videos", True)
    options = Options(**{key: stated[key] for key in stated.keys() - {"source_format"}})
    opening.check_options(options)
    probe = Probe(_as_path(folder, name))
    if source_format is not None:
        importer: Importer | None = importer_named(source_format, importers())
    elif probe.is_folder and not _is_worth_asking(folder, listing.names):
        return None
    elif probe.is_folder or listing.failures:
        importer = _detect_quietly(probe)
    elif (importer := _detect(probe)) is None:
        what = why_unreadable(probe.path) or "no shard. Import it with `collector convert`"
        raise ConversionError(f"{probe.path} is {what}.")
    if importer is None:
        return None
    folder.pin()  # Unlike shards, its files are replaced under their names.
    if importer.in_place and name is None and not stated.keys() & set(OPTIONS):
        return importer.in_place(probe.path, known, columns, videos)
    found = _scan_sources(folder.watched(), name, listing.names, source_format, options)
    # The reader of plain npz episodes has said more exactly why such a file is none.
    of_npz = {file: error for file, error in listing.failures.items() if file.endswith(".npz")}
    return found._replace(failures=of_npz) if of_npz and not found.shards else found


def _is_worth_asking(folder: Folder, names: Collection[str]) -> bool:
    """On a server each importer's question is a request, so the listing must leave a doubt."""
    is_doubtful = any(name in _SIGNS or name.lower().endswith(_SUFFIXES) for name in names)
    return folder.concurrency == 1 or is_doubtful or bool(added_importers())


def _as_path(folder: Folder, name: str | None) -> SourcePath:
    if name is not None:
        return SourcePath.within(folder, name)
    return SourcePath(folder, None, posixpath.basename(folder.path), folder.path)


def _detect(probe: Probe) -> Importer | None:
    """Bags and tables are never read in place, and any file of numbers may be a table."""
    asked = (importer for importer in importers() if importer.name not in ("bag", "table"))
    return next((importer for importer in asked if importer.detect(probe)), None)


def _detect_quietly(probe: Probe) -> Importer | None:
    """A file that does not open may be a damaged shard, or a run's own, and shows no format."""
    with suppress(ConversionError, CorruptShardError, VersionError):
        return _detect(probe)
    return None


def open_sources(path: SourcePath, source_format: str | None, options: Options) -> list[Source]:
    """The sources that `convert` finds at a path. Raises unless all have random access."""
    probe = Probe(path)
    importer = importer_named(source_format, importers()) if source_format else _detect(probe)
    if importer is None:
        raise ConversionError(f"{path} is not of a format that is read in place.")
    if importer.name == "table" or (
        not source_format
        and options.alignment
        and importer.table_like
        and opening.is_table(probe, importer, options)
    ):
        raise ConversionError(f"{path} is a table, which is not read in place.")
    if files := opening.dataset_files(probe, importer):
        sources = [
            source for file in files for source in open_sources(file, source_format, options)
        ]
        sources[0].notes += passed_over(path, [*files, *(f for s in sources for f in s.beside)])
        return sources
    source = restated(importer.open(path, options), options)
    if source.count is None or not source.random_access:
        source.close()
        raise ConversionError(
            f"{path} ({source.format}) is only decoded from its start, so it is not read in place."
        )
    return [source]


def _scan_sources(
    folder: Folder, name: str | None, names: set[str], source_format: str | None, options: Options
) -> Scan:
    path = _as_path(folder, name)
    advice = f"`collector convert {path} OUT` imports it, and has all options."
    try:
        sources = open_sources(path, source_format, options)
    except ConversionError as error:
        failure = CorruptShardError(f"{error} {advice}", path=str(path))
        return Scan({}, {}, {name or "": failure}, set(), frozenset(), {})
    opening.refuse_unused(options, sources)
    failures: dict[str, CollectorError] = {}
    groups, first = [], 0
    for source in sources:
        groups.append(list(_groups(source, first, failures)))
        first += source.count or 0
    state = _state(path, folder, (source_format, options))
    shards, readers = dict[str, Shard](), list[SourceReader]()
    for number, (source, found) in enumerate(zip(sources, groups, strict=True)):
        place = path / posixpath.basename(source.name) if len(sources) > 1 else path
        readers.append(SourceReader(source, place.folder, len(sources) <= _MOST_OPEN_FILES))
        for columns, listed in found:
            shard = SourceShard(readers[-1], columns, listed, f"{state}:{number}")
            shard.name += f" of {place.name}"  # Names differ among the files of a folder.
            shards[shard.name] = shard
    notes = list(dict.fromkeys(note for source in sources for note in source.notes))
    card = {k: v for k, v in sources[0].card.items() if all(s.card.get(k) == v for s in sources)}
    losses = " ".join(filter(_LOSS.match, notes))
    result = Scan(
        *(shards, {}, failures, set(), frozenset()),
        card=card | ({"import_notes": notes} if notes else {}),
        warning=f"Reading {path} in place. {losses}" if losses else None,
        check=partial(_check, readers),
        memos=[memo for reader in readers for memo in reader.memos],
    )
    for parts in (cast(SourceParts, shard.parts) for shard in shards.values()):
        parts.scan, parts.is_current = result, lambda now: now == names and not folder.has_changed()
    return result


def _state(path: SourcePath, folder: Folder, options: object) -> str:
    """Is the same in each process that opens the same files, unchanged, with the same options."""
    place = os.path.realpath(path.path) if isinstance(folder, LocalFolder) else path.path
    seen = folder.versions.seen if folder.versions else {}
    versions = sorted((key.removeprefix(folder.path), version) for key, version in seen.items())
    return hashlib.blake2b(repr((place, options, versions)).encode(), digest_size=12).hexdigest()


def _groups(source: Source, first: int, failures: dict[str, CollectorError]) -> Iterator[_Group]:
    """The columns and episodes of each shard. The episodes' notes are added to the source's."""
    columns: tuple[Column, ...] = ()
    listed: list[Listed] = []
    notes: dict[str, None] = {}
    size = 0
    for found in _listing(source, first, notes, failures):
        if listed and (found is None or found[0] != columns or size >= _SHARD_BYTES):
            yield columns, listed
            listed, size = [], 0
        if found is not None:
            if found[0] != columns:
                check_columns((*found[0], *FLAG_COLUMNS))
            columns = found[0]
            listed.append(found[1])
            size += found[1].rows * sum(c.row_bytes for c in columns if not c.heavy)
    if listed:
        yield columns, listed
    source.notes += notes


def _listing(
    source: Source, first: int, notes: dict[str, None], failures: dict[str, CollectorError]
) -> Iterator[tuple[tuple[Column, ...], Listed] | None]:
    """Each episode that has steps, or None for one that does not open."""
    start = 0
    while start < (source.count or 0):
        try:
            with closing(source.episodes(start)) as episodes:
                for episode in episodes:
                    start = episode.position + 1
                    if episode.steps:
                        notes |= dict.fromkeys(episode.notes)
                        yield describe(episode), _listed(episode, first)
            return
        except ConversionError as error:
            name = f"episode {start} of {posixpath.basename(source.name)}"
            failures[name], start = corrupt(error, source.name), start + 1
            yield None


def _listed(episode: Episode, first: int) -> Listed:
    rows, created = episode.steps + 1, episode.creation_time(first)
    metadata = as_metadata(episode.metadata)
    return Listed(episode.position, rows, created, *episode.ending, episode.seed, metadata)


def _check(readers: Sequence[SourceReader], apply: Mapper, progress: Progress | None) -> Findings:
    """Read every row. These formats have few checksums, so this finds what does not decode."""
    shards = [(reader, shard) for reader in readers for shard in reader.shards]
    tasks = [(reader.source, [e.position for e in shard.listed]) for reader, shard in shards]
    problems, episodes, steps = dict[str, str](), 0, 0
    results = zip(shards, apply(_unreadable, tasks), strict=True)
    for done, ((reader, shard), messages) in enumerate(results, 1):
        problems |= dict.fromkeys(messages.values(), reader.folder.path)
        sound = [episode for episode in shard.listed if episode.position not in messages]
        episodes, steps = episodes + len(sound), steps + sum(e.rows - 1 for e in sound)
        if progress is not None:
            progress(done, len(shards))
    return Findings([(path, message) for message, path in problems.items()], episodes, steps)


def _unreadable(task: tuple[Source, list[int]]) -> dict[int, str]:
    """By position, why an episode cannot be read."""
    (source, positions), messages = task, {}
    with closing(source.episodes(positions[0], positions[-1] + 1)) as episodes:
        for episode in episodes:
            try:
                for column in episode.columns.values():
                    for _ in blocks(column):
                        pass
            except MissingDependencyError:
                raise
            except CollectorError as error:
                messages[episode.position] = str(error)
    return messages
