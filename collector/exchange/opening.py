"""Opening a source with the importer that recognises it."""

import itertools
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from collector._types import StorageOptions
from collector.dataset.dataset import Dataset
from collector.errors import (
    ConversionError,
    CorruptShardError,
    NotFoundError,
    SchemaError,
    UsageError,
)
from collector.exchange import native
from collector.exchange.native import FAMILY, Native
from collector.formats.containers.arrays import PICKLE_ADVICE, left_out
from collector.formats.containers.path import SourcePath
from collector.formats.registry import format_of
from collector.index import marker
from collector.index.additions.files import LAYERS
from collector.sources import registry
from collector.sources.align import ALIGNMENTS
from collector.sources.diffusion_policy import is_store
from collector.sources.importer import Importer, Probe, why_unreadable
from collector.sources.lerobot.meta import SIGNS as LEROBOT_SIGNS
from collector.sources.opening import dataset_files, is_table
from collector.sources.restated import Restated, restated
from collector.sources.rlds import RLDS
from collector.sources.source import Options, Source
from collector.sources.table.mapping import patterns
from collector.sources.table.source import Table, passed_over


def importers() -> tuple[Importer, ...]:
    """Those of other libraries' formats and of our own, in the order in which they are asked."""
    return registry.importers(native.IMPORTERS)


def open_sources(
    source: Any,
    source_format: str | None = None,
    options: Options | None = None,
    storage_options: StorageOptions = None,
) -> list[Source]:
    """Open a path, a URL, a Dataset or an iterable of RLDS episodes.

    A folder of files that are each a dataset, such as D4RL's, gives one source for each.
    """
    options = options or Options()
    stated = None if source_format is None else registry.importer_named(source_format, importers())
    if isinstance(source, Dataset):
        return [Native(source, videos=options.videos)]
    if not isinstance(source, str | os.PathLike):
        if not isinstance(source, Iterable) or isinstance(source, bytes | dict):
            raise UsageError(
                "A source is a path, a URL, a Dataset or an iterable of RLDS episodes, not "
                f"{type(source).__name__}."
            )
        return [restated(RLDS(source, options), options)]
    return _open(SourcePath.to_read(source, storage_options, options.encoding), stated, options)


def _open(path: SourcePath, stated: Importer | None, options: Options) -> list[Source]:
    probe = Probe(path)
    if probe.is_folder and not path.is_folder():
        raise NotFoundError(f"{path} does not exist.")
    job = marker.read_marker(path.folder) if probe.is_folder else None
    if job is not None and not job.get("append"):
        raise marker.unfinished(path.folder)
    importer = stated or detect(probe)
    if (
        stated is None
        and options.alignment
        and importer.table_like
        and _is_table(probe, importer, options)
    ):
        importer = registry.importer_named("table", importers())
    if files := dataset_files(probe, importer):
        sources = [opened for file in files for opened in _open(file, stated, options)]
        sources[0].notes += passed_over(
            path, [*files, *(f for read in sources for f in read.beside)]
        )
        return sources
    if options.columns is not None and options.mapping:  # `columns` has the names after mapping.
        mapped = itertools.chain(*map(patterns, options.mapping.values()))
        options = replace(options, columns=(*options.columns, *mapped))
    try:
        source = importer.open(path, options)
        # Our own shards say what each row is, so there is no reading of them to override.
        if isinstance(source, Native) and importer.name not in FAMILY:
            return [source]
        changed = restated(source, options)
        if isinstance(source, Native) and isinstance(changed, Restated):
            layers = any(LAYERS in home.names for home in source.view.catalog.homes.all())
            why = "they belong to the rows as they are stored"
            changed.notes += left_out(["the layers"] * layers, why)
        return [changed]
    except CorruptShardError as error:
        if importer.name not in FAMILY or not isinstance(error.__cause__, SchemaError):
            raise
        if stated is None and options.alignment is None:
            raise ConversionError(
                f"{error.path} is not an episode of the {importer.name} format: {error.__cause__}. "
                f"Say how its rows line up with --alignment ({', '.join(ALIGNMENTS)}), or move it "
                "away."
            ) from error
    alignment, boundaries = options.alignment or "into", options.boundaries or "files"
    source = Table(path, replace(options, alignment=alignment, boundaries=boundaries))
    source.format = importer.name
    return [source]


def _is_table(probe: Probe, importer: Importer, options: Options) -> bool:
    """Whether arrays that have the names of a format are a table that has them by chance."""
    if is_table(probe, importer, options):
        return True
    # Each program of this family puts the time in its files' names.
    is_dated = probe.file is not None and re.search(r"\d{8}T\d{6}", probe.file.name)
    return importer.name in FAMILY and not is_dated


def detect(probe: Probe) -> Importer:
    """Return the importer of a source, or raise an error that says what the source is."""
    for importer in importers():
        if importer.detect(probe):
            return importer
    path = probe.path
    subfolders = path.folders() if probe.is_folder else []
    for entry in (path, *(path.files() if probe.is_folder else ()), *subfolders):
        if what := why_unreadable(entry):
            raise ConversionError(f"{entry} is {what}.")
    if (file := probe.file) is None:
        below = [str(found) for found in itertools.islice(_datasets_below(subfolders), 4)]
        hint = f" Subfolders are not searched; try {', '.join(below)}." if below else ""
        raise ConversionError(f"{path} holds no dataset of a known format.{hint}")
    head = file.head(128)
    if head.startswith(b"\x80") or (head.startswith(b"\x93NUMPY") and b"|O" in head):
        raise ConversionError(f"{file} is a pickle. {PICKLE_ADVICE}")
    raise ConversionError(
        f"{file} is not of a known format: expected npz, HDF5, Parquet, Arrow, CSV or JSON Lines."
    )


def _datasets_below(folders: list[SourcePath]) -> Iterable[SourcePath]:
    waiting = list(folders)
    for folder in itertools.islice(waiting, 200):
        if (
            any((folder / sign).is_file() for sign in LEROBOT_SIGNS)
            or (folder / "data/metadata.json").is_file()
            or is_store(folder)
            or (folder / "features.json").is_file()
            or any(format_of(file.name) for file in folder.files())
        ):
            yield folder
        else:
            if any(file.suffix == ".pt" for file in folder.files()) and folder.name.isdigit():
                raise ConversionError(f"{folder} holds PyTorch pickles. {PICKLE_ADVICE}")
            waiting += folder.folders()
