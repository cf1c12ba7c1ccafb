"""Record, store and replay episodes for world models."""

import importlib
from typing import TYPE_CHECKING, Any

from collector._version import __version__
from collector.dataset.compact import compact
from collector.dataset.dataset import Dataset
from collector.dataset.prune import prune
from collector.dataset.verify import VerifyReport, verify
from collector.dataset.writer import Writer
from collector.errors import (
    CollectorError,
    CollectorWarning,
    ConversionError,
    CorruptShardError,
    MissingDependencyError,
    NotFoundError,
    OutOfRangeError,
    SchemaError,
    StorageError,
    TimedOutError,
    UsageError,
    VersionError,
    WorkerError,
)
from collector.load.loader import SequenceLoader
from collector.record.parallel import CollectParallelDataset
from collector.record.single import CollectDataset
from collector.record.vector import CollectVectorDataset
from collector.schema.columns import Column
from collector.schema.records import EpisodeRecord
from collector.schema.schema import Schema

if TYPE_CHECKING:
    from collector.exchange.convert import convert
    from collector.exchange.split import split
    from collector.run.collect import collect
    from collector.run.collection import Collection
    from collector.run.replay import ReplayReport, replay

__all__ = [
    "CollectDataset",
    "CollectParallelDataset",
    "CollectVectorDataset",
    "Collection",
    "CollectorError",
    "CollectorWarning",
    "Column",
    "ConversionError",
    "CorruptShardError",
    "Dataset",
    "EpisodeRecord",
    "MissingDependencyError",
    "NotFoundError",
    "OutOfRangeError",
    "ReplayReport",
    "Schema",
    "SchemaError",
    "SequenceLoader",
    "StorageError",
    "TimedOutError",
    "UsageError",
    "VerifyReport",
    "VersionError",
    "WorkerError",
    "Writer",
    "__version__",
    "collect",
    "compact",
    "convert",
    "prune",
    "split",
    "replay",
    "verify",
]

#: Imported when first used, by the module that holds each.
_LAZY = {
    "ReplayReport": "collector.run.replay",
    "replay": "collector.run.replay",
    "Collection": "collector.run.collection",
    "collect": "collector.run.collect",
    "convert": "collector.exchange.convert",
    "split": "collector.exchange.split",
}
_SUBMODULES = {"envs", "ray", "samplers", "torch", "transforms"}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"collector.{name}")
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'collector' has no attribute {name!r}")
