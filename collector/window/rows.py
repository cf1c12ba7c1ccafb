"""From drawn windows to the rows of each column, and reading those."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from collector._batch_facts import hidden_filler, hidden_flag
from collector._types import Array, Arrays, Flags, Integers
from collector.devices.libraries import library_of
from collector.errors import SchemaError, UsageError
from collector.index.catalog import unknown_column
from collector.index.index import Index
from collector.read.read import Runs, read
from collector.read.resources import ReadResources
from collector.schema.columns import (
    FLAG_COLUMNS,
    HAS_OBSERVATION,
    TASK,
    TASK_COLUMN,
    Column,
    is_under,
    merge_columns,
    with_flag,
)
from collector.window import goals
from collector.window.layout import Layout, OwnRows
from collector.window.metadata import episode_tasks, with_tasks
from collector.window.offer import OBSERVED, Offer
from collector.window.windows import Draw, Numbering, Windows

MAX_BATCH_ROWS = 2**27
MAX_BATCH_BYTES = 2**37
#: The extra of a draw that holds a random number for each window and name of `goals`.
CHANCE = "goals/chance"


class _Group(NamedTuple):
    """The columns that have the same rows by `offsets`."""

    rows: OwnRows
    offsets: Integers
    #: The distance between the offsets, if they ascend evenly; else 0.
    step: int
    names: list[str]


class RowPlan:
    """A layout, applied to the columns of some datasets. Those that are mixed must agree in them.

    `for_transforms` adds `mask/<column>` to each column whose rows are not the window's, and what
    `collector._batch_facts` describes. `live` says that the episodes change with most batches.
    `masks` asks for those masks in any case.
    """

    def __init__(
        self,
        layout: Layout,
        offers: Sequence[Offer],
        places: Sequence[str],
        names: Sequence[str] | None,
        indices: bool,
        for_transforms: bool,
        live: bool = False,
        masks: bool = False,
    ) -> None:
        self.layout, self.indices, self._live = layout, indices, live
        self._stored = [offer.index.columns for offer in offers]
        self._masks = masks or for_transforms or layout.pad == "edge"
        self.columns = self._choose(places, names, flagged=True)
        self._tells = for_transforms
        self._has_tasks = any(column.name == TASK and column.text for column in self.columns)
        self._widened = [
            column
            for column in self.columns
            if any(column.name in _holder(o.index, column.name).stored.widths for o in offers)
        ]
        #: The flags that are read only to tell transforms.
        self._unasked = [c for c in FLAG_COLUMNS if for_transforms and c not in self.columns]
        present = [name for columns in self._stored for name in columns]
        self._goal_columns = {
            name: self._choose(places, _expanded(rule.columns, present))
            for name, rule in layout.goals.items()
        }
        for name in layout.offsets:
            if not any(is_under(column.name, name) for column in self.columns):
                raise SchemaError(
                    f"offsets names {name!r}, but the columns that are read of {places[0]} are: "
                    f"{', '.join(c.name for c in self.columns)}. Check the name, and columns=."
                )
        self._groups: dict[OwnRows, _Group] = {}
        for column in self.columns:
            if own := layout.own_rows(column):
                self._groups.setdefault(own, _group(own)).names.append(column.name)
        skipped = self.columns if layout.frame_skip else ()
        self._steps = [column.name for column in skipped if column.role in ("action", "reward")]
        self._rewards = [column.name for column in skipped if column.role == "reward"]
        #: For each column whose rows are not the window's, how many it has.
        self.own_counts = dict.fromkeys(self._steps, layout.length * layout.step) | {
            name: len(group.offsets) for group in self._groups.values() for name in group.names
        }
        #: Each column that is read, with its rows for one window.
        self.counts = [(c, self.own_counts.get(c.name, layout.length)) for c in self.columns]
        self.counts += [(c, 1) for columns in self._goal_columns.values() for c in columns]
        self.window_bytes = sum(column.row_bytes * count for column, count in self.counts)
        self._most_rows = max([layout.length, *self.own_counts.values()])

    def _choose(
        self, places: Sequence[str], names: Sequence[str] | None, flagged: bool = False
    ) -> list[Column]:
        members = [(p, own.values()) for p, own in zip(places, self._stored, strict=True)]
        columns = merge_columns(members, None if names is None else (*names, HAS_OBSERVATION))
        if TASK in (names or ()):  # It may come from the episodes' metadata.
            columns.setdefault(TASK, TASK_COLUMN)
        for name in names or ():
            if name not in columns:
                raise unknown_column(places[0], name, self._stored[0])
        if names is None:
            return list(columns.values())
        return [columns[name] for name in (with_flag(names, columns) if flagged else names)]

    def check_size(self, windows: int) -> None:
        size = windows * self.window_bytes
        if windows * self._most_rows > MAX_BATCH_ROWS or size > MAX_BATCH_BYTES:
            raise UsageError(
                f"A batch of {windows:,} windows of {self._most_rows:,} rows takes "
                f"{size / 2**30:,.1f} GiB, but a batch may have {MAX_BATCH_ROWS:,} rows and "
                f"{MAX_BATCH_BYTES >> 30} GiB. Lower batch_size or length."
            )

    def read(self, offer: Offer, draw: Draw, resources: ReadResources) -> Arrays:
        index, windows, layout = offer.index, offer.windows, self.layout
        episode, row = draw.episode, draw.row
        if offer.irregular and row.ndim == 1:
            row = _true_starts(offer, episode, row)
        window = Runs(episode, row, layout.length if row.ndim == 1 else None, layout.step)
        real = None
        if windows.pad or self.indices or self._steps or self._tells:
            each, rows = episode, row
            if row.ndim == 1:
                each, rows = (
                    episode[:, None],
                    row[:, None] + np.arange(0, windows.span, window.step),
                )
            if windows.pad:
                real = (rows >= windows.first.take(each)) & (rows < windows.rows.take(each))
                window = Runs(each, rows, real=real)
        columns = self.columns + self._unasked if self._unasked else self.columns
        #: For columns with rows of their own, those that hold filler.
        filler: Arrays = {}
        if self.own_counts:
            runs, masks = {column.name: window for column in columns}, {}
            if self._steps:
                own, mask = _skipped_steps(each, rows, real, layout.step)
                runs |= dict.fromkeys(self._steps, own)
                masks = {n: mask[..., -1] if n in self._rewards else mask for n in self._steps}
            for group in self._groups.values():
                own, mask = self._offset_rows(offer, group, episode, row, resources)
                runs |= dict.fromkeys(group.names, own)
                masks |= dict.fromkeys(group.names, mask)
            batch = read(index, runs, columns, resources)
            for name in self._rewards:
                batch[name] = _summed(batch[name])
            if self._tells:  # At an edge, a real row stands in for filler.
                filler = {name: ~mask & (layout.pad != "edge") for name, mask in masks.items()}
            if self._masks:
                add(batch, {f"mask/{name}": mask.copy() for name, mask in masks.items()})
        else:
            batch = read(index, window, columns, resources)
        if self._has_tasks:
            tasks = windows.cached("tasks", lambda _: episode_tasks(index)).take(episode)
            tasks = tasks[:, None] if episode.ndim == 1 else tasks
            batch[TASK] = with_tasks(
                batch[TASK], tasks if real is None else np.where(real, tasks, "")
            )
        for column in self._widened:
            add(batch, {f"present/{column.name}": _present(index, column, episode)})
        if self._tells:
            self._tell(batch, filler, index.ends(each, rows))
        if real is not None:
            batch["mask"] = real
        if self.indices:
            ids = np.broadcast_to((_some_ids if self._live else _ids)(windows, each), rows.shape)
            batch["episode_id"] = ids.copy() if real is None else np.where(real, ids, "")
            batch["step"] = rows.copy() if real is None else np.where(real, rows, -1)
        for name, values in offer.metadata.items():
            taken = values.take(episode if episode.ndim == 1 else episode[:, 0], 0)
            add(batch, {name: copy.deepcopy(taken) if taken.dtype == object else taken})
        if draw.extras:
            if layout.goals:
                self._add_goals(batch, offer, episode, row, draw.extras[CHANCE], resources)
            add(batch, {name: v.copy() for name, v in draw.extras.items() if name != CHANCE})
        return batch

    def _tell(self, batch: Arrays, filler: Arrays, ends: tuple[Flags, Flags]) -> None:
        for flag in FLAG_COLUMNS:
            if flag.name not in self.own_counts:
                take = batch.pop if flag in self._unasked else batch.__getitem__
                batch[hidden_flag(flag.name)] = take(flag.name)
        for column in self.columns:
            if column.meaning.has_zero_rows:
                own = filler.get(column.name)
                rows = ~column.meaning.is_real(*ends) if own is None else own
                batch[hidden_filler(column.name, column.role)] = rows

    def _offset_rows(
        self, offer: Offer, group: _Group, episode: Array, row: Array, resources: ReadResources
    ) -> tuple[Runs, Flags]:
        """The rows of a group of columns, and which are real if batches say so."""
        each, rows = episode[:, None], row[:, None] + group.offsets
        real = np.ones(rows.shape, bool)
        if self._masks:
            windows, meaning = offer.windows, group.rows.meaning
            first, last = windows.first.take(each), windows.rows.take(each) - 1
            low, high = meaning.real_range(last, windows.finished.take(each))
            nearest = np.minimum(np.maximum(rows, np.maximum(first, low)), high)
            real = (nearest == rows) & (rows >= low)
            if meaning.observed and offer.lacks_observations:
                on_host = resources._replace(on_device=None)
                seen = read(offer.index, Runs(each, nearest), [OBSERVED], on_host)[OBSERVED.name]
                real &= seen
                nearest -= ~seen & (nearest == last) & (last > first)
            if self.layout.pad == "edge":
                return Runs(each, nearest), real
        if group.step:
            return Runs(episode, rows[:, 0], len(group.offsets), group.step), real
        return Runs(each, rows), real

    def _add_goals(
        self,
        batch: Arrays,
        offer: Offer,
        episode: Array,
        row: Array,
        chances: Array,
        resources: ReadResources,
    ) -> None:
        windows, layout = offer.windows, self.layout

        def number_rows(windows: Windows) -> tuple[Numbering, Integers]:
            return Numbering(np.maximum(offer.last_seen - windows.first, 0) + 1), windows.first

        every = windows.cached("goals", number_rows)
        for (name, rule), chance in zip(layout.goals.items(), chances.T, strict=True):
            at = rule.anchor % layout.length
            if row.ndim == 1:
                own, anchor = episode, row + at * layout.step if at else row
            else:
                own, anchor = episode[:, at], row[:, at]
            if windows.pad:
                anchor = anchor.clip(windows.first.take(own), windows.rows.take(own) - 1)
            last = offer.last_seen.take(own)
            own, goal, distance = goals.place(rule, chance, own, anchor, last, every)
            found = read(offer.index, Runs(own, goal), self._goal_columns[name], resources)
            add(batch, {f"{name}/{column}": values for column, values in found.items()})
            add(batch, {f"{name}/distance": distance})
            for column in self._goal_columns[name] if self._tells else ():
                if column.meaning.has_zero_rows:
                    real = column.meaning.is_real(*offer.index.ends(own, goal))
                    batch[hidden_filler(f"{name}/{column.name}", column.role)] = ~real


def add(batch: Arrays, more: Mapping[str, Array]) -> None:
    for name, values in more.items():
        if name in batch and name != "is_first":
            raise SchemaError(
                f"The loader adds {name!r} to each batch, but the dataset has a column of that "
                f"name. Leave it out with columns=, or give it another with rename=."
            )
        batch[name] = values


def _holder(index: Index, name: str) -> Index:
    layer = index.additions.holders.get(name)
    return index if layer is None else layer.index


def _present(index: Index, column: Column, episode: Array) -> Flags:
    """`[windows, width]`: the elements of a widened column that a window's episodes all have."""
    holder, layer = _holder(index, column.name), index.additions.holders.get(column.name)
    elements = np.arange(column.shape[-1])
    if (widths := holder.stored.widths.get(column.name)) is None:
        return np.ones((len(episode), len(elements)), bool)
    there = episode if layer is None else index.in_layer(layer, episode)
    of_windows = widths.take(holder.table.shard.take(there))
    return np.asarray(elements < (of_windows.min(1) if episode.ndim > 1 else of_windows)[:, None])


def _expanded(names: Sequence[str], present: Sequence[str]) -> list[str]:
    """Put the columns of a group in place of its name."""
    found = ([column for column in present if is_under(column, name)] or [name] for name in names)
    return list(dict.fromkeys(column for columns in found for column in columns))


def _group(own: OwnRows) -> _Group:
    gaps = set(np.diff(own.offsets).tolist()) or {1}
    return _Group(own, np.array(own.offsets), max(0, *gaps) if len(gaps) == 1 else 0, [])


def _true_starts(offer: Offer, episode: Array, row: Array) -> Array:
    starts = row.copy()
    for at, own in enumerate(episode.tolist()):
        if (listed := offer.irregular.get(own)) is not None:
            starts[at] = listed.take(row[at] - offer.windows.starts[own], mode="clip")
    return starts


def _skipped_steps(
    episode: Array, rows: Array, real: Flags | None, skip: int
) -> tuple[Runs, Flags]:
    """The `skip` steps that lead into each row, and which of them the episode has."""
    steps = rows[..., None] + np.arange(1 - skip, 1)
    if real is not None:
        steps[~real] = -1
    return Runs(episode[..., None], steps, real=steps >= 0), steps > 0


def _summed(rewards: Any) -> Any:
    """Floats keep their dtype. Integers are widened, so that no sum wraps around."""
    library = library_of(rewards)
    if (dtype := library.dtype(rewards)).kind != "f":
        return rewards.sum(2)
    return library.astype(library.astype(rewards, np.float64).sum(2), dtype)


def _ids(windows: Windows, episode: Array) -> Array:
    return np.asarray(windows.cached("text", lambda own: own.ids.astype(str)).take(episode))


def _some_ids(windows: Windows, episode: Array) -> Array:
    used = np.unique(episode)
    return np.array([windows.id_of(at) for at in used.tolist()]).take(used.searchsorted(episode))
