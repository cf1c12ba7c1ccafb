"""Reading rows that the caller chooses, for trainers that have their own sampler."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from collector._types import Arrays, Integers
from collector.dataset.index_view import IndexView
from collector.errors import NotFoundError, OutOfRangeError, UsageError
from collector.read.batch_memory import BatchMemory
from collector.read.read import Runs, read
from collector.read.resources import ReadResources
from collector.schema.columns import TASK
from collector.storage.pool import SERIAL
from collector.window.metadata import episode_tasks, with_tasks


def gathered(view: IndexView, episodes: ArrayLike, rows: Mapping[str, ArrayLike]) -> Arrays:
    index, positions = view.index, _numbers("episodes", episodes)
    if positions.ndim != 1 or not isinstance(rows, Mapping):
        raise UsageError("gather takes a list of episodes, and a dict of rows by column.")
    if (is_outside := (positions < 0) | (positions >= len(index))).any():
        raise OutOfRangeError(
            f"No episode {positions[is_outside][0]}: {view.where} has {len(index)}."
        )
    runs = {name: _runs(index.rows, positions, name, own) for name, own in rows.items()}
    view.memory = view.memory or BatchMemory()
    resources = ReadResources(view.catalog.cache, SERIAL, view.memory, view.resident)
    while True:
        try:
            arrays = read(index, runs, view.columns(runs), resources)
            break
        except NotFoundError as error:
            if not view.recover(error, index) or len(view.index) != len(index):
                raise
            index = view.index
    if TASK in arrays:
        tasks = episode_tasks(index.subset(positions)).reshape(runs[TASK].episode.shape)
        arrays[TASK] = with_tasks(arrays[TASK], tasks)
    return arrays


def _runs(counts: Integers, positions: Integers, name: str, given: ArrayLike) -> Runs:
    rows = _numbers(f"rows[{name!r}]", given)
    if rows.shape[:1] != positions.shape:
        raise UsageError(
            f"rows[{name!r}] must have one entry for each of the {len(positions)} episodes, got "
            f"the shape {rows.shape}."
        )
    episode = positions.reshape(-1, *[1] * (rows.ndim - 1))
    if (is_outside := (rows < 0) | (rows >= counts.take(episode))).any():
        at = positions[is_outside.nonzero()[0][0]]
        raise OutOfRangeError(
            f"Episode {at} has {counts[at]} rows, but rows[{name!r}] asks for row "
            f"{rows[is_outside][0]}."
        )
    return Runs(episode, rows)


def _numbers(what: str, given: ArrayLike) -> Integers:
    values = np.asarray(given)
    if values.size and values.dtype.kind not in "iu":
        raise UsageError(f"{what} must hold whole numbers, got {values.dtype}.")
    return values.astype(np.int64, copy=False)
