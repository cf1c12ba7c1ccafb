"""Record, store and replay episodes for world models."""

import importlib
from typing import TYPE_CHECKING, Any

from collector._version import __version__
from collector.check.verify import VerifyReport, verify
from collector.curate.compact import CompactReport, compact
from collector.curate.freeze import freeze
from collector.curate.layers import LayerReport, add_layer, list_layers, remove_layer
from collector.curate.prune import PruneReport, prune
from collector.curate.tag import describe, match_tags, tag
from collector.dataset.dataset import Dataset
from collector.dataset.statistics import Statistics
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
from collector.formats.frames.codec import Codec
from collector.load.loader import SequenceLoader
from collector.load.mixing import Share
from collector.load.report import LoaderReport
from collector.record.parallel import CollectParallelDataset
from collector.record.single import CollectDataset
from collector.record.step_writer import StepWriter
from collector.record.vector.recorder import CollectVectorDataset
from collector.schema.columns import Column
from collector.schema.records import EpisodeRecord
from collector.schema.schema import Schema
from collector.write.writer import Writer

if TYPE_CHECKING:
    from collector.exchange.convert import convert
    from collector.exchange.link.reading import Link
    from collector.exchange.link.writing import link
    from collector.exchange.report import ConversionReport
    from collector.exchange.split import SplitReport, split
    from collector.record.sensors.recorder import SensorRecorder
    from collector.record.sensors.take import TakeReport
    from collector.run.collect import collect
    from collector.run.collection import Collection
    from collector.run.replay import ReplayReport, replay

__all__ = [
    "Codec",
    "CollectDataset",
    "CollectParallelDataset",
    "CollectVectorDataset",
    "Collection",
    "CollectorError",
    "CollectorWarning",
    "Column",
    "CompactReport",
    "ConversionError",
    "ConversionReport",
    "CorruptShardError",
    "Dataset",
    "EpisodeRecord",
    "LayerReport",
    "Link",
    "LoaderReport",
    "MissingDependencyError",
    "NotFoundError",
    "OutOfRangeError",
    "PruneReport",
    "ReplayReport",
    "Schema",
    "SchemaError",
    "SensorRecorder",
    "SequenceLoader",
    "Share",
    "SplitReport",
    "Statistics",
    "StepWriter",
    "StorageError",
    "TakeReport",
    "TimedOutError",
    "UsageError",
    "VerifyReport",
    "VersionError",
    "WorkerError",
    "Writer",
    "__version__",
    "add_layer",
    "collect",
    "compact",
    "convert",
    "describe",
    "freeze",
    "link",
    "list_layers",
    "prune",
    "remove_layer",
    "replay",
    "split",
    "match_tags",
    "tag",
    "verify",
]


#: Imported when first used, by the module that holds each.
_LAZY = {
    "ReplayReport": "collector.run.replay",
    "replay": "collector.run.replay",
    "Collection": "collector.run.collection",
    "collect": "collector.run.collect",
    "ConversionReport": "collector.exchange.report",
    "convert": "collector.exchange.convert",
    "Link": "collector.exchange.link.reading",
    "link": "collector.exchange.link.writing",
    "SensorRecorder": "collector.record.sensors.recorder",
    "TakeReport": "collector.record.sensors.take",
    "SplitReport": "collector.exchange.split",
    "split": "collector.exchange.split",
}
_SUBMODULES = {"envs", "importers", "integrations", "ray", "samplers", "torch", "transforms"}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"collector.{name}")
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'collector' has no attribute {name!r}")
