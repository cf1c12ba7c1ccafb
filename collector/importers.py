"""What another package needs to add a format to `convert`. See docs/importers.md."""

from collector.formats.containers.lazy import Lazy
from collector.formats.containers.path import SourcePath
from collector.sources.align import SHIFTS, Steps, align
from collector.sources.importer import Importer, Probe
from collector.sources.source import Episode, Options, Source

__all__ = [
    "SHIFTS",
    "Episode",
    "Importer",
    "Lazy",
    "Options",
    "Probe",
    "Source",
    "SourcePath",
    "Steps",
    "align",
]
