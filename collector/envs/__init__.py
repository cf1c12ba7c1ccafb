"""Environments for world-model work: `make`, adapters for older APIs, and wrappers."""

from collector.envs.adapters import DmEnvWrapper, OldGymWrapper
from collector.envs.atari import DoneOnLifeLoss
from collector.envs.control import (
    ActionRepeat,
    MaximumDuration,
    MinimumDuration,
    NormalizeActions,
    PadActions,
)
from collector.envs.deepmind import DeepMindWrapper
from collector.envs.factory import make
from collector.envs.frames import (
    NumberFrames,
    ObservationToRender,
    OverwriteRender,
    PixelObservations,
)
from collector.envs.observations import (
    ConcatObservation,
    ConvertTo32Bit,
    ObservationDict,
    ProcessObservation,
    SelectObservations,
    StateAndImage,
)
from collector.envs.vector import make_vector

__all__ = [
    "ActionRepeat",
    "ConcatObservation",
    "ConvertTo32Bit",
    "DeepMindWrapper",
    "DmEnvWrapper",
    "DoneOnLifeLoss",
    "MaximumDuration",
    "MinimumDuration",
    "NormalizeActions",
    "NumberFrames",
    "ObservationDict",
    "ObservationToRender",
    "OldGymWrapper",
    "OverwriteRender",
    "PadActions",
    "PixelObservations",
    "ProcessObservation",
    "SelectObservations",
    "StateAndImage",
    "make",
    "make_vector",
]
