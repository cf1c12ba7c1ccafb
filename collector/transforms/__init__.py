"""Transforms for `SequenceLoader(transform=)`: picklable callables from batch to batch.

A batch is a dict of [batch, length, ...] arrays. A transform returns a new dict and writes to none
of its input's arrays; columns that it does not touch, and entries that are not per row (such as
importance weights), are passed on as they are. A column name also selects the columns nested under
it, so `"action"` covers `action/move` and `action/jump`.
"""

from collector.transforms.augmentations import RandomCrop, RandomShift, RelativeActions
from collector.transforms.images import ChannelsFirst, PreprocessImages
from collector.transforms.indices import PackIndices
from collector.transforms.sequences import FrameStack, ShiftActions, Transitions
from collector.transforms.values import Normalize, OneHotActions

__all__ = [
    "ChannelsFirst",
    "FrameStack",
    "Normalize",
    "OneHotActions",
    "PackIndices",
    "PreprocessImages",
    "RandomCrop",
    "RandomShift",
    "RelativeActions",
    "ShiftActions",
    "Transitions",
]
