"""From drawn rows to a batch. Nothing here refers to a loader, so threads keep none alive."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from collector._types import Array, Batch
from collector.dataset.batch_memory import BatchMemory
from collector.dataset.catalog import unknown_column
from collector.dataset.read import ReadResources, Runs, read
from collector.errors import SchemaError, UsageError
from collector.load.offer import Offer
from collector.load.windows import Draw, Windows
from collector.schema.columns import Column, merge_columns
from collector.storage.pool import Pool

MAX_BATCH_ROWS = 2**27
MAX_BATCH_BYTES = 2**37

Transform = Callable[..., Any]
#: What was drawn from each dataset; None where that was nothing.
Draws = Sequence[Draw | None]


class Transforms:
    """Applies one callable or a list of them. Those with an `rng` parameter share a generator."""

    def __init__(self, transform: Transform | Sequence[Transform] | None) -> None:
        listed: Sequence[Any] = transform if isinstance(transform, list | tuple) else [transform]
        steps = [step for step in listed if step is not None]
        for step in steps:
            if not callable(step) or isinstance(step, type) and "__call__" in vars(step):
                raise UsageError(
                    f"transform must be a function from batch to batch or a list of them, got "
                    f"{step!r}. For a class, pass an instance."
                )
        self._steps = [(step, _takes_rng(step)) for step in steps]
        self._random = any(takes_rng for _, takes_rng in self._steps)

    def __bool__(self) -> bool:
        return bool(self._steps)

    def __call__(self, batch: Any, seed: Sequence[int] | None) -> Any:
        rng = np.random.default_rng(seed) if self._random else None
        for step, takes_rng in self._steps:
            try:
                batch = step(batch, rng=rng) if takes_rng else step(batch)
            except StopIteration as error:  # It would pass for the end of an epoch.
                raise UsageError(f"The transform {step!r} raised StopIteration.") from error
            if batch is None:
                raise UsageError(f"The transform {step!r} returned None. Return the batch.")
        return batch


def _takes_rng(function: Transform) -> bool:
    try:
        return "rng" in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def choose_columns(
    offers: Sequence[Offer], places: Sequence[str], names: Sequence[str] | None
) -> list[Column]:
    """The columns to read. Datasets that are mixed must agree in them."""
    members = [(p, o.index.columns.values()) for p, o in zip(places, offers, strict=True)]
    columns = merge_columns(members, names, "Choose the columns that agree, with columns=.")
    for name in names or ():
        if name not in columns:
            raise unknown_column(places[0], name, offers[0].index.columns)
    return [columns[name] for name in (columns if names is None else names)]


def check_batch_size(windows: int, length: int, columns: Sequence[Column]) -> None:
    rows = windows * length
    size = rows * sum(column.row_bytes for column in columns)
    if rows > MAX_BATCH_ROWS or size > MAX_BATCH_BYTES:
        raise UsageError(
            f"A batch of {windows:,} windows of {length:,} rows takes {size / 2**30:,.1f} GiB, "
            f"but a batch may have {MAX_BATCH_ROWS:,} rows and {MAX_BATCH_BYTES >> 30} GiB. Lower "
            f"batch_size or length."
        )


class BatchReader(NamedTuple):
    """Reads the batches of one state of the datasets. `resources` has an item for each."""

    offers: Sequence[Offer]
    resources: Sequence[ReadResources]
    columns: Sequence[Column]
    indices: bool
    pool: Pool
    memory: BatchMemory

    def read(self, draws: Draws) -> Batch:
        if len(draws) == 1 and draws[0] is not None:
            return self._read(0, draws[0])
        parts = []
        for number, draw in enumerate(draws):
            if draw is not None:
                parts.append(self._read(number, draw))
                if self.indices:
                    _add(parts[-1], {"dataset_index": np.full(len(draw.row), number)})
        if len(parts) == 1:
            return parts[0]
        return {name: self._join(name, [part[name] for part in parts]) for name in parts[0]}

    def amend(self, batch: Batch, old: Draws, new: Draws) -> Batch:
        """Turn the batch of `old` into that of `new`, reading only the windows that differ.

        Both must name as many windows by their first rows, and no column may be text.
        """
        at = 0
        for number, (was, draw) in enumerate(zip(old, new, strict=True)):
            if was is None or draw is None:
                continue
            changed = np.flatnonzero((was.episode != draw.episode) | (was.row != draw.row))
            if len(changed):
                again = self._read(number, Draw(draw.episode[changed], draw.row[changed]))
                for name, values in again.items():
                    batch[name][at + changed] = values
            for name, values in (draw.extras or {}).items():
                batch[name][at : at + len(values)] = values
            at += len(draw.row)
        return batch

    def _read(self, number: int, draw: Draw) -> Batch:
        index, windows, _, _ = self.offers[number]
        episode, row, extras, _ = draw
        runs = Runs(episode, row, windows.length if row.ndim == 1 else None)
        if row.ndim == 1 and (windows.pad or self.indices):
            episode, row = episode[:, None], row[:, None] + np.arange(windows.length)
        real = None
        if windows.pad:
            real = (row >= windows.first.take(episode)) & (row < windows.rows.take(episode))
            runs = Runs(episode, row, real=real)
        batch = read(index, runs, self.columns, self.resources[number])
        if real is not None:
            batch["mask"] = real
        if self.indices:
            ids = np.broadcast_to(windows.cached("text", _text_ids).take(episode), row.shape)
            batch["episode_id"] = ids.copy() if real is None else np.where(real, ids, "")
            batch["step"] = row.copy() if real is None else np.where(real, row, -1)
        if extras:
            _add(batch, extras)
        return batch

    def _join(self, name: str, arrays: list[Array]) -> Array:
        first = arrays[0]
        if first.dtype.kind not in "biuf":
            return np.concatenate(arrays)
        out = self.memory.rows(Column(name, first.dtype, first.shape[1:]), sum(map(len, arrays)))
        return np.concatenate(arrays, out=out)


def _text_ids(windows: Windows) -> Array:
    return windows.ids.astype(str)


def _add(batch: Batch, extras: Mapping[str, Array]) -> None:
    for name, values in extras.items():
        if name in batch and name != "is_first":
            raise SchemaError(
                f"The loader adds {name!r} to each batch, but the dataset has a column of that "
                f"name. Leave it out with columns=."
            )
        batch[name] = values.copy()


def make_batch(
    reader: BatchReader, draws: Draws, transforms: Transforms | None, seed: Sequence[int]
) -> Any:
    batch = reader.read(draws)
    return transforms(batch, seed) if transforms else batch
