"""From drawn rows to a batch. Nothing here refers to a loader, so threads keep none alive."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from collector._types import Arrays
from collector.dataset.catalog import unknown_column
from collector.dataset.rows import BatchMemory
from collector.errors import SchemaError, UsageError
from collector.load.source import View
from collector.load.windows import Draw
from collector.schema.columns import Column, merge_columns
from collector.storage.pool import Pool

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
    views: Sequence[View], places: Sequence[str], names: Sequence[str] | None
) -> list[Column]:
    """The columns to read. Datasets that are mixed must agree in them."""
    members = [(p, v.snapshot.columns.values()) for p, v in zip(places, views, strict=True)]
    columns = merge_columns(members, names, "Choose the columns that agree, with columns=.")
    for name in names or ():
        if name not in columns:
            raise unknown_column(places[0], name, views[0].snapshot.columns)
    return [columns[name] for name in (columns if names is None else names)]


class Reader(NamedTuple):
    """Reads the batches of one state of the datasets."""

    views: Sequence[View]
    columns: Sequence[Column]
    indices: bool
    pool: Pool
    memory: BatchMemory

    def read(self, draws: Draws) -> Arrays:
        if len(draws) == 1 and draws[0] is not None:
            return self._read(self.views[0], draws[0])
        parts = []
        for number, (view, draw) in enumerate(zip(self.views, draws, strict=True)):
            if draw is not None:
                parts.append(self._read(view, draw))
                if self.indices:
                    _add(parts[-1], {"dataset_index": np.full(len(draw.row), number)})
        if len(parts) == 1:
            return parts[0]
        return {name: self._join(name, [part[name] for part in parts]) for name in parts[0]}

    def amend(self, batch: Arrays, old: Draws, new: Draws) -> Arrays:
        """Turn the batch of `old` into that of `new`, reading only the windows that differ.

        Both must name windows by their first rows, and no column may be text.
        """
        at = 0
        for view, was, draw in zip(self.views, old, new, strict=True):
            if was is None or draw is None:
                continue
            changed = np.flatnonzero((was.episode != draw.episode) | (was.row != draw.row))
            if len(changed):
                read = self._read(view, Draw(draw.episode[changed], draw.row[changed]))
                for name, values in read.items():
                    batch[name][at + changed] = values
            for name, values in (draw.extras or {}).items():
                batch[name][at : at + len(values)] = values
            at += len(draw.row)
        return batch

    def _read(self, view: View, draw: Draw) -> Arrays:
        snapshot, windows = view.snapshot, view.windows
        episode, row, extras, _ = draw
        if row.ndim == 1:
            episode, row = episode[:, None], row[:, None] + np.arange(windows.length)
        real = None
        if windows.pad:
            real = (row >= windows.first.take(episode)) & (row < windows.rows.take(episode))
            addresses = snapshot.addresses(view.order.take(episode), row * real) * real
        else:
            addresses = snapshot.addresses(view.order.take(episode), row)
        batch = snapshot.space.gather(addresses, self.columns, self.pool, self.memory)
        if real is not None:
            batch["mask"] = real
        if self.indices:
            ids = np.broadcast_to(windows.cached("text", _text_ids).take(episode), row.shape)
            batch["episode_id"] = ids.copy() if real is None else np.where(real, ids, "")
            batch["step"] = row.copy() if real is None else np.where(real, row, -1)
        if extras:
            _add(batch, extras)
        return batch

    def _join(self, name: str, arrays: list[np.ndarray]) -> np.ndarray:
        first = arrays[0]
        if first.dtype.kind not in "biuf":
            return np.concatenate(arrays)
        out = self.memory.rows(Column(name, first.dtype, first.shape[1:]), sum(map(len, arrays)))
        return np.concatenate(arrays, out=out)


def _text_ids(windows: Any) -> np.ndarray:
    return windows.ids.astype(str)


def _add(batch: Arrays, extras: Mapping[str, np.ndarray]) -> None:
    for name, values in extras.items():
        if name in batch and name != "is_first":
            raise SchemaError(
                f"The loader adds {name!r} to each batch, but the dataset has a column of that "
                f"name. Leave it out with columns=."
            )
        batch[name] = values.copy()


def make_batch(
    reader: Reader, draws: Draws, transforms: Transforms | None, seed: Sequence[int]
) -> Any:
    batch = reader.read(draws)
    return transforms(batch, seed) if transforms else batch
