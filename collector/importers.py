"""What another package needs to add a format to `convert`. See docs/reference/importers.md."""

from collector.formats.containers.lazy import Lazy
from collector.formats.containers.path import SourcePath
from collector.formats.containers.video import Video
from collector.formats.frames.packets import FrameFormat, Packets
from collector.sources.align import SHIFTS, Steps, align
from collector.sources.importer import Importer, Probe
from collector.sources.source import Episode, Options, Source

__all__ = [
    "SHIFTS",
    "Episode",
    "FrameFormat",
    "Importer",
    "Lazy",
    "Options",
    "Packets",
    "Probe",
    "Source",
    "SourcePath",
    "Steps",
    "Video",
    "align",
]
