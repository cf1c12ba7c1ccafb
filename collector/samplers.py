"""Samplers for `SequenceLoader(sampler=)`, and what it takes to write one.

A sampler chooses rows and reads none. One object can serve any number of loaders.
"""

from collector.load.samplers.epoch import Epoch
from collector.load.samplers.independent import Around, Episodes, Recent, Uniform
from collector.load.samplers.online import Online
from collector.load.samplers.prioritized import Prioritized
from collector.load.samplers.stream import Stream
from collector.window.goals import Goals
from collector.window.windows import Draw, Sampler, Windows

__all__ = [
    "Around",
    "Draw",
    "Episodes",
    "Epoch",
    "Goals",
    "Online",
    "Prioritized",
    "Recent",
    "Sampler",
    "Stream",
    "Uniform",
    "Windows",
]
