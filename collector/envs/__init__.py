"""Environments for world-model work: `make`, adapters for older APIs, and wrappers."""

from collector.envs.adapters import DmEnvWrapper, OldGymWrapper
from collector.envs.asynchronous import Async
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
from collector.envs.monitor import Monitor
from collector.envs.normalize import Normalize
from collector.envs.observations import (
    ConcatObservation,
    ConvertTo32Bit,
    ObservationDict,
    ProcessObservation,
    SelectObservations,
    StateAndImage,
)
from collector.envs.tensors import TorchEnv
from collector.envs.vector import make_vector
from collector.envs.video import RecordEpisodeVideo

__all__ = [
    "ActionRepeat",
    "Async",
    "ConcatObservation",
    "ConvertTo32Bit",
    "DeepMindWrapper",
    "DmEnvWrapper",
    "DoneOnLifeLoss",
    "MaximumDuration",
    "MinimumDuration",
    "Monitor",
    "Normalize",
    "NormalizeActions",
    "NumberFrames",
    "ObservationDict",
    "ObservationToRender",
    "OldGymWrapper",
    "OverwriteRender",
    "PadActions",
    "PixelObservations",
    "ProcessObservation",
    "RecordEpisodeVideo",
    "SelectObservations",
    "StateAndImage",
    "TorchEnv",
    "make",
    "make_vector",
]
