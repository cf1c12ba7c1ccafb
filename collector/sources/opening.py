"""What `convert` and `Dataset` both do to open a source: check options, and find its files."""

from collections.abc import Mapping, Sequence

from collector import _args
from collector.errors import ConversionError, UsageError
from collector.formats.containers.path import SourcePath
from collector.formats.containers.text import encoding_named
from collector.sources.align import ALIGNMENTS
from collector.sources.d4rl import NAMES as D4RL_NAMES
from collector.sources.d4rl import TERMINALS
from collector.sources.importer import ARRAY_SUFFIXES, Importer, Probe
from collector.sources.remapping import BOUNDARIES, ENDINGS
from collector.sources.source import Options, Source
from collector.sources.table.mapping import ROLES, fold

CHOICES = {
    "alignment": tuple(ALIGNMENTS),
    "terminals": tuple(TERMINALS),
    "boundaries": ("flags", "observations", "files"),
    "decimal": (".", ","),
    "clock": ("header", "log"),
}
_FLAGS = {"mapping": "map", "rules": "rule", "max_lengths": "max-length"}


def check_options(options: Options) -> None:
    encoding_named(options.encoding)
    for name, choices in CHOICES.items():
        if (value := getattr(options, name)) not in (None, *choices):
            raise UsageError(
                f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}."
            )
    if not isinstance(options.mapping, Mapping | None):
        raise UsageError(f"mapping must be a dict of column names, got {options.mapping!r}.")
    for part, value in (options.mapping or {}).items():
        _args.names(f"mapping[{part!r}]", value)


def refuse_unused(options: Options, sources: Sequence[Source]) -> None:
    """An option that is passed over in silence would leave the user believing that it held."""
    for name in (*CHOICES, "mapping", "split", "partial", "rules", "max_age", "max_lengths"):
        if getattr(options, name) and not any(name in source.uses for source in sources):
            flag = _FLAGS.get(name, name.replace("_", "-"))
            raise UsageError(
                f"--{flag} ({name}=) does not apply to {sources[0].name}, whose format is "
                f"{sources[0].format}. Leave it out, or read the source with --from table."
            )


def dataset_files(probe: Probe, importer: Importer) -> list[SourcePath]:
    """The files of a folder in which each is a dataset; none if the source is one dataset."""
    path = probe.path
    if not (importer.one_file and probe.is_folder) or (path / "state.json").is_file():
        return []
    files = [file for file in path.files() if file.suffix in ARRAY_SUFFIXES]
    if not files:
        raise ConversionError(f"{path} holds no npz or HDF5 file.")
    return files


def is_table(probe: Probe, importer: Importer, options: Options) -> bool:
    """Whether arrays that have the names of a format are a table that has them by chance."""
    parts = {part.partition("/")[0] for part in options.mapping or ()}
    if options.boundaries == "files" or parts.intersection(BOUNDARIES):
        return True
    return importer.name in ("d4rl", "ogbench") and (
        bool(parts & {*ENDINGS, "next"}) or any(map(_plays_a_part, probe.names - D4RL_NAMES))
    )


def _plays_a_part(column: str) -> bool:
    name = fold(column)
    known = (names for part, names in ROLES.items() if part != "has_observation")
    return name.startswith("next_") or any(name in names for names in known)
