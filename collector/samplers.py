"""Samplers for `SequenceLoader(sampler=)`, and what it takes to write one.

A sampler chooses rows and reads none. One object can serve any number of loaders.
"""

from collector.load.samplers.epoch import Epoch
from collector.load.samplers.independent import Episodes, Recent, Uniform
from collector.load.samplers.prioritized import Prioritized
from collector.load.samplers.stream import Stream
from collector.load.windows import Draw, Sampler, Windows

__all__ = [
    "Draw",
    "Episodes",
    "Epoch",
    "Prioritized",
    "Recent",
    "Sampler",
    "Stream",
    "Uniform",
    "Windows",
]
