"""What another package needs to add a format to `convert`. See docs/importers.md."""

from collector.exchange.align import SHIFTS, Steps, align
from collector.exchange.importer import Importer, Probe
from collector.exchange.source import Episode, Options, Source
from collector.formats.containers.lazy import Lazy
from collector.formats.containers.path import SourcePath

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
