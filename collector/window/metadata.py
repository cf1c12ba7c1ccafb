"""Episodes' metadata as arrays for batches."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from collector._types import Array, Arrays
from collector.errors import SchemaError
from collector.index.index import Index
from collector.schema.columns import TASK, text_array


def metadata_arrays(index: Index, keys: Sequence[str], where: str) -> Arrays:
    """For each key, `metadata/<key>` with one entry an episode."""
    if not keys:
        return {}
    every = index.field("metadata").tolist()
    for at, metadata in enumerate(every):
        for key in keys:
            if key not in metadata:
                raise SchemaError(
                    f"Episode {index.ids[at]} of {where} has no {key!r} in its metadata, whose "
                    f"keys are {sorted(metadata)}. Name another key in metadata=, or leave such "
                    f"episodes out with Dataset.filter."
                )
    return {f"metadata/{key}": _as_array([metadata[key] for metadata in every]) for key in keys}


def _as_array(values: list[Any]) -> Array:
    """Text, numbers or equally long lists of them get their dtype. All else stays objects."""
    objects = np.fromiter(values, object, len(values))
    with contextlib.suppress(ValueError, OverflowError):
        cells = np.array(values, object)
        types = set(map(type, cells.flat))
        if types == {str}:
            return text_array(cells)
        for allowed, dtype in (({bool}, np.bool_), ({int}, np.int64), ({int, float}, np.float64)):
            if types <= allowed:
                return cells.astype(dtype)
    return objects


def episode_tasks(index: Index) -> Array:
    """Each episode's instruction from its `task` tag or metadata, or "" where it has none."""
    tasks = np.full(len(index), "", object)
    stored = (column.name for shard in index.stored.shards for column in shard.columns)
    # Another library's records may have to be read, and its column has the same instructions.
    if index.lazy and TASK in stored and index.additions.clipped is None:
        tags = index.additions.tags
        found = zip(index.find(tags).tolist(), tags.values(), strict=True) if tags else ()
        has_none = [not any(c.name == TASK for c in s.columns) for s in index.stored.shards]
        others = np.flatnonzero(np.take(has_none, index.table.shard))
        pairs = [*found, *zip(others, index.subset(others).field("metadata"), strict=True)]
    else:
        pairs = list(enumerate(index.field("metadata").tolist()))
    for at, metadata in pairs:
        if at >= 0 and isinstance(task := metadata.get("task"), str):
            tasks[at] = task
    return tasks


def with_tasks(texts: Array, tasks: Array) -> Array:
    """Rows of `info/task`, in which an episode's own instruction holds. The two broadcast."""
    if not (is_given := tasks != "").any():
        return texts
    return text_array(np.where(is_given, tasks, texts.astype(object)))
