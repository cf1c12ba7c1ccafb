"""convert: any dataset into any format, saying what was done and what could not be carried."""

import itertools
import json
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any, cast

from collector import _args
from collector._types import JsonObject, PathOrUrl, Progress, StorageOptions
from collector.dataset.dataset import Dataset, view_of
from collector.errors import ConversionError, NotFoundError, UsageError
from collector.exchange import cards, export
from collector.exchange.additions import Additions
from collector.exchange.destination import Destination, identity, refuse_overlap
from collector.exchange.job import Conversion
from collector.exchange.native import Native
from collector.exchange.opening import open_sources
from collector.exchange.report import ConversionReport, SourceReport, Tally
from collector.exchange.selection import Selection
from collector.exchange.tasks import Output
from collector.formats.containers.path import SourcePath
from collector.formats.frames.codec import KEEP
from collector.formats.frames.resize import Sizes, chosen_sizes
from collector.formats.registry import FORMATS
from collector.index.additions.where import Where, where_texts
from collector.index.column_changes import chosen_names
from collector.index.listing import find_sources
from collector.schema.meaning import Roles, chosen_roles
from collector.schema.values import chosen_dtypes
from collector.sources import frames
from collector.sources.opening import check_options, refuse_unused
from collector.sources.restated import refuse_beside_table
from collector.sources.source import Options, Source
from collector.storage.folder import Folder
from collector.storage.locate import locate_file
from collector.workers.pool import WorkerPool, open_pool
from collector.write.admission import default_format, existing_format
from collector.write.publisher import DEFAULT_PART_BYTES

#: Half a Writer's, since two shards may be in memory at once.
_SHARD_BYTES = 32 << 20
#: npz keeps an episode in one file where it can. The others join parts inside a shard.
_PART_BYTES = {"npz": DEFAULT_PART_BYTES, "hdf5": 8 << 20, "parquet": 8 << 20}
#: Left out of the marker otherwise, so that a conversion of an earlier release resumes.
_NOTED_IF_GIVEN = (
    "split",
    "partial",
    "resize",
    "codecs",
    "where",
    "layers",
    "roles",
    "encoding",
    "fps",
    "rules",
    "max_age",
    "max_lengths",
    "clock",
)
_LISTED_IDS = 100

_Path = PathOrUrl


def convert(
    source: _Path | Dataset | Iterable[Any],
    target: _Path,
    format: str | None = None,
    *,
    append: bool = False,
    dry_run: bool = False,
    mixed_fps: bool = False,
    source_format: str | None = None,
    alignment: str | None = None,
    mapping: Mapping[str, str | Sequence[str]] | None = None,
    terminals: str | None = None,
    boundaries: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    videos: bool = True,
    split: str | None = None,
    partial: bool = False,
    fps: float | None = None,
    rules: Mapping[str, str] | None = None,
    max_age: float | Mapping[str, float] | None = None,
    max_lengths: Mapping[str, int] | None = None,
    clock: str | None = None,
    min_return: float | None = None,
    max_return: float | None = None,
    min_steps: int | None = None,
    max_steps: int | None = None,
    ids: Iterable[str] | None = None,
    where: Where = None,
    layers: Iterable[str] = (),
    sidecar: _Path | None = None,
    columns: Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    dtypes: Mapping[str, Any] | None = None,
    resize: Sizes = None,
    roles: Roles = None,
    codecs: frames.Choices | str | None = None,
    compression: str | None = None,
    shard_bytes: int = _SHARD_BYTES,
    part_bytes: int | None = None,
    block_rows: int | None = None,
    workers: int | None = None,
    ray: str | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    target_storage_options: StorageOptions = None,
    **export_options: Any,
) -> ConversionReport:
    """Copy the episodes of `source` into the folder `target`, in bounded memory.

    The source is never changed. Where it can be read in two ways, a ConversionError names the
    argument that decides. Until the end the target is marked as unfinished, and the same call
    resumes it. Print the report: it says what was shifted, made up or left behind.

    Args:
        source: A path, a URL, a Dataset, a list of these (an id counts once), or an iterable of
            RLDS episodes.
        format: "npz", "hdf5", "parquet", or one to export to: "planet", "dreamer", "dreamerv3",
            "minari", "d4rl", "lerobot". By default that of the target's shards, else npz; on
            the Hub, else Parquet.
        append: Add to a target that is not empty.
        dry_run: Write nothing, and give the same report.
        mixed_fps: Allow the sources and the target to differ in their rates.
        source_format: Overrides detection.
        alignment: How the source's rows line up: "into", "into-no-reset", "from", "from-final" or
            "mixed". A table needs it, and for another format it overrides the usual one.
        mapping: The source's columns by the part they play, as in `{"observ": "obs_*"}`.
        terminals: For D4RL: whether that array means "terminated", "truncated" or just the "end",
            or is to be "ignore"d.
        boundaries: Where signs of an episode's end disagree: "flags", "observations" or "files".
        decimal: The decimal sign of a CSV file, where its numbers do not show it.
        encoding: That of the source's text files, if it is not UTF-8 and they have no byte order
            mark.
        videos: False leaves LeRobot's videos out.
        split: For RLDS in a TFDS folder: which split to read, such as "train".
        partial: Take the episodes that are there of a LeRobot download that lacks files, or
            read the pictures that a zarr store lacks as its fill value.
        fps: The rows a second that a bag is resampled to, or the rate of a LeRobot export.
        rules, max_age, max_lengths: For a bag, as for `SensorRecorder`.
        clock: For a bag: "header" or "log", where its messages' two times disagree.
        min_return, max_return, min_steps, max_steps, ids: Keep only these episodes (inclusive).
        where: Keep those with these metadata or tags: `{"bad": None}`, or texts like "bad!=true".
        layers, sidecar: As for Dataset. These layers become plain columns; others stay layers.
        columns: Keep only these names, groups or globs, beside the action and the reward.
        rename: New names by old name.
        dtypes: The dtype to store, by new name. A float dtype may round.
        resize: A `(height, width)` by new name.
        roles: As for Dataset, by new name.
        codecs: As for Writer, by new name; "lossless" decodes a column. "keep", for one column or
            in place of the dict, stores a source's video packets or image files as they are. Our
            own encoded columns are kept unasked.
        compression, shard_bytes, part_bytes, block_rows: As for Writer.
        workers, ray: Split each source among this many processes, or over a Ray cluster, as for
            `collect`. By default, threads. Tables, iterables and exports stay in this process.
        progress: Called with the number of episodes done, and their total if it is known.
        storage_options: Passed to fsspec for URLs, and never stored.
        target_storage_options: Used for the target instead.
        export_options: For exports: `task`, `dataset_id`, `one_hot`, `flatten`, `for_agent`.
    """
    names = None if columns is None else _args.names("columns", columns)
    choices = frames.chosen(codecs)
    stated = alignment, mapping, terminals, boundaries, decimal, videos, names
    options = Options(*stated, split, _args.flag("partial", partial), choices, encoding)
    options = replace(
        options, fps=fps, rules=rules, max_age=max_age, max_lengths=max_lengths, clock=clock
    )
    selection = Selection(
        min_return=_bound("min_return", min_return),
        max_return=_bound("max_return", max_return),
        min_steps=_bound("min_steps", min_steps),
        max_steps=_bound("max_steps", max_steps),
        ids=None if ids is None else frozenset(_args.names("ids", ids)),
        where=where_texts(where),
        columns=names,
        rename=chosen_names(rename),
        dtypes=chosen_dtypes(dtypes),
        resize=chosen_sizes(resize),
        codecs=choices,
        roles=chosen_roles(roles),
    )
    check_options(options)
    workers = None if workers is None else _args.whole_number("workers", workers)
    into = storage_options if target_storage_options is None else target_storage_options
    place = SourcePath.of(target, into)
    folder = place.folder
    extras = {key: value for key, value in export_options.items() if value is not None}
    extras = {"fps": fps, **extras} if format == "lerobot" and fps is not None else extras
    format = _checked_format(format, folder, place, compression, extras, append)
    if format not in FORMATS and set(choices.values()) - {KEEP}:
        raise UsageError(f"The {format} format has no choice of codecs. Leave them out.")
    given, layers = _listed(source), _args.names("layers", layers or ())
    has_additions = bool(layers) or sidecar is not None
    if has_additions and not all(isinstance(item, str | os.PathLike) for item in given):
        raise UsageError("layers and sidecar apply to paths. Give them to a Dataset itself.")
    places = [
        origin
        for item in given
        if isinstance(item, str | os.PathLike | Dataset)
        for origin in (
            view_of(item).catalog.sources
            if isinstance(item, Dataset)
            else find_sources(item, storage_options)
        )
    ]
    refuse_overlap(place, places)

    settings = asdict(options) | asdict(selection)
    settings |= {"ids": selection.ids and sorted(selection.ids), "export_options": extras}
    settings |= {"where": list(selection.where), "layers": layers}
    settings |= {"fps": None} if "fps" in extras else {}
    stated_settings = _given(settings)
    settings = {
        key: None if value is None else str(value)
        for key, value in settings.items()
        if value or key not in _NOTED_IF_GIVEN
    }
    shown = [f"{identity(origin.folder)}/{origin.name or ''}" for origin in places]
    described = {"sources": shown, "from": source_format, "format": format, **settings}
    destination = None
    if format == "d4rl" and place.suffix in (".h5", ".hdf5"):  # one file, which appears whole
        folder, extras["filename"] = locate_file(target, into)
        if place.is_file():
            raise ConversionError(f"{place} exists already. Choose another name.")
    elif place.is_file():
        raise ConversionError(f"The target {place} is a file, but must be a folder.")
    else:
        destination = Destination(folder, described, append)

    with ExitStack() as stack:
        sources: list[Source] = []
        for item in given:
            if has_additions:
                sources.append(
                    Native.with_additions(
                        item, source_format, options, layers, sidecar, storage_options
                    )
                )
                continue
            for opened in open_sources(item, source_format, options, storage_options):
                stack.callback(opened.close)
                sources.append(opened)
        refuse_unused(options, sources)
        if fps is not None and "fps" not in extras and not any("fps" in s.uses for s in sources):
            raise UsageError(
                f"The {format} format has no option 'fps', and {sources[0].name} is no bag. "
                "`collector describe --fps` notes a dataset's rate."
            )
        _refuse_too_many_files(folder, format, sources, selection)
        refuse_beside_table(sources)
        job = Conversion(sources, selection, progress, stack, to_shards=format in FORMATS)
        stack.enter_context(folder.batch())
        added, held = Additions(sources, selection), None
        if destination is not None and format in FORMATS:
            destination.read_shards()
            added.check(folder)
            if destination.catalog is not None:
                held = folder.path, destination.card, destination.catalog.index.columns
        every = [[*stored, *added.column_names(n)] for n, stored in enumerate(job.column_names)]
        mixed_fps = _args.flag("mixed_fps", mixed_fps) or "fps" in extras
        card, job.recodings = cards.agreed(sources, every, selection, held, mixed_fps)
        if destination is not None and format in FORMATS:
            part_bytes = _PART_BYTES[format] if part_bytes is None else part_bytes
            shards = {
                "compression": compression,
                "shard_bytes": shard_bytes,
                "block_rows": block_rows,
            }
            part_bytes = _args.whole_number("part_bytes", part_bytes)
            output = Output(folder, format, part_bytes, shards, choices)
            folders = [folder, *(origin.folder for origin in places)]
            pool = None if dry_run else stack.enter_context(open_pool(workers, ray, folders))
            if len(places) == len(given):  # Another process cannot open what is only in memory.
                job.folders = folders
            notes = _store(job, sources, destination, output, dry_run, append, pool)
            notes += added.notes(exported=False)
            if not dry_run:
                if any(tally.endings for tally in job.tallies):
                    others = bool(destination.records.keys() - job.met.keys())
                    cards.carry_card(sources, card, folder, stated_settings, others)
                    notes += added.carry(folder, job.former, job.recodings)
                destination.finish()
        else:
            layout = export_schema(job, sources[0], selection, card)
            notes = _export(job, layout, destination, folder, format, dry_run, extras)
            notes += added.notes(exported=True)
    if selection.ids and (absent := selection.ids - job.named):
        notes.append(f"No selected episode has the id {', '.join(sorted(absent)[:5])}.")
    return report_of(sources, job.tallies, str(place), format, notes, dry_run)


def _store(
    job: Conversion,
    sources: Sequence[Source],
    destination: Destination,
    output: Output,
    dry_run: bool,
    append: bool,
    pool: WorkerPool | None,
) -> list[str]:
    job.match_former_imports(destination.catalog, destination.resumed and not append)
    present, first = destination.records, destination.first or 0
    job.columns(destination.columns, destination.folder.path)
    if dry_run:
        for _ in job.episodes(first, present, identify=False):
            pass
        return []
    destination.begin()
    try:
        job.write(output, first, present, pool)
    except BaseException:
        destination.abandon()
        raise
    # The ids of imported episodes follow their content, so unknown_ids mean that it has changed.
    imports = not all(isinstance(source, Native) for source in sources)
    if imports and not append and (unknown_ids := present.keys() - job.met.keys()):
        raise ConversionError(
            f"{destination.folder.path} holds {_args.counted(len(unknown_ids), 'episode')} that "
            "the source no longer has: it changed after the conversion began. Delete the target "
            "and convert again."
        )
    return ["Resumed an unfinished conversion."] * destination.resumed


def export_schema(
    job: Conversion, first: Source, selection: Selection, card: JsonObject
) -> export.ExportSchema:
    spaces = selection.space(first.observation_space), selection.space(first.action_space, "action")
    return export.ExportSchema(job.columns() or None, *spaces, first.env_spec, card)


def _export(
    job: Conversion,
    layout: export.ExportSchema,
    destination: Destination | None,
    folder: Folder,
    format: str,
    dry_run: bool,
    options: Mapping[str, Any],
) -> list[str]:
    job.match_former_imports(None, resumed=False)
    exporter = export.open_exporter(format, folder, layout, dry_run=dry_run, **options)
    destination = None if dry_run else destination
    if destination is not None:
        destination.begin()
    elif not dry_run:
        folder.create()
    try:
        with exporter:
            for episode in job.episodes(0, {}, identify=not dry_run):
                exporter.write(episode)
    except BaseException:
        if destination is not None:
            destination.abandon()
        raise
    if destination is not None:
        destination.finish()
    return [f"Shift: {exporter.shift}", *exporter.notes]


def report_of(
    sources: Sequence[Source],
    tallies: Sequence[Tally],
    target: str,
    format: str,
    notes: list[str],
    dry_run: bool,
) -> ConversionReport:
    total, reports = Tally(), []
    for source, tally in zip(sources, tallies, strict=True):
        total.add(tally)
        remarks = list(dict.fromkeys([*source.notes, *tally.remarks()]))
        reports.append(SourceReport(source.name, source.format, source.shift, remarks))
    counts = (total.endings.total(), total.steps, dict(total.endings), total.passed["present"])
    return ConversionReport(reports, target, format, *counts, notes, dry_run)


def _given(settings: Mapping[str, Any]) -> JsonObject:
    """Those that differ from their defaults, as JSON for the target's card."""
    given = {key: value for key, value in settings.items() if value or type(value) in (int, float)}
    if given.pop("videos", False) is False:
        given["videos"] = False
    if len(given.get("ids", ())) > _LISTED_IDS:
        given["ids"] = len(given["ids"])
    return cast(JsonObject, json.loads(json.dumps(given, default=str), parse_constant=str))


def _listed(source: Any) -> list[Any]:
    """The sources, where `source` may be one, several, or itself the episodes of one."""
    if isinstance(source, str | bytes | Dataset | Mapping) or not isinstance(source, Iterable):
        return [source]
    items = iter(source)
    first = list(itertools.islice(items, 1))
    if not first:
        raise UsageError("Expected at least one source or episode, but the list is empty.")
    rest = itertools.chain(first, items)
    return [rest] if isinstance(first[0], Mapping) else list(rest)


def _bound(name: str, value: Any) -> Any:
    if value is not None and not (isinstance(value, numbers.Real) and value == value):
        raise UsageError(f"{name} must be a number, got {value!r}.")
    return value


def _refuse_too_many_files(
    folder: Folder, format: str, sources: Sequence[Source], selection: Selection
) -> None:
    """Where their number is known. Otherwise the folder refuses the first that does not fit."""
    one_each = format in ("npz", "planet", "dreamer") and not selection.filters
    count = max(source.count or 0 for source in sources)  # Sources may repeat each other.
    if one_each and count >= folder.most_files:
        raise ConversionError(
            f"{folder.path} takes at most {folder.most_files:,} files, and {format} makes one for "
            f'each of the {count:,} episodes. Use --format parquet (format="parquet"), or convert '
            "a selection into each of several folders."
        )


def _checked_format(
    format: str | None,
    folder: Folder,
    where: SourcePath,
    compression: str | None,
    export_options: Mapping[str, Any],
    append: bool,
) -> str:
    if format is None:
        try:
            format = "npz" if where.is_file() else existing_format(folder).name
        except NotFoundError:
            format = default_format(folder).name
    if format not in (*FORMATS, *export.FORMATS):
        every = ", ".join((*FORMATS, *export.FORMATS))
        raise UsageError(f"format must be one of {every}; got {format!r}.")
    if format in FORMATS:
        FORMATS[format].codec(compression)
        if export_options:
            raise UsageError(f"The {format} format has no option {min(export_options)!r}.")
    elif compression is not None:
        raise UsageError(f"The {format} format has no choice of compression. Leave it out.")
    elif append and format not in export.APPENDABLE:
        raise UsageError(f"Cannot append to a {format} dataset. Export all sources in one go.")
    return format
