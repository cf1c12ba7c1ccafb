"""Values that the trainer writes back for rows. They live in memory, by episode id and row."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from collector import _args
from collector._types import Array, Arrays
from collector.errors import SchemaError, UsageError
from collector.schema.columns import FLAGS, NEVER_STORED, Column
from collector.window.rows import RowPlan
from collector.window.windows import Windows

_PAGE_ROWS = 64
#: How many pages a refresh checks on average. A loader over a writer refreshes on every step.
_PAGES_A_LOOK = 256
#: The values of those of `_PAGE_ROWS` rows that have been written, and which rows these are.
Page = tuple[Array, Array]
Place = tuple[str, int]


class Written:
    """Keeps rows in pages, each with room for just its written rows."""

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        self.columns: dict[str, Column] = {}
        self._pages: dict[str, dict[Place, Page]] = {}
        self._looks = 0
        for name, saved in (state or {}).items():
            column = Column(name, np.dtype(saved["dtype"]), tuple(saved["shape"]))
            self.columns[name] = column
            self._pages[name] = {
                (key, number): _loaded_page(column, values, known)
                for key, number, values, known in saved["pages"]
            }

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {
                "dtype": column.dtype.str,
                "shape": list(column.shape),
                "pages": [
                    [*place, values.tobytes(), known.tobytes()]
                    for place, (values, known) in self._pages[name].items()
                ],
            }
            for name, column in self.columns.items()
        }

    def write(
        self,
        batch: Mapping[str, Any],
        values: Mapping[str, Any],
        plan: RowPlan,
        offered: Sequence[Windows],
    ) -> None:
        """Padding and episodes that are no longer `offered` are passed over."""
        if not isinstance(batch, Mapping) or "episode_id" not in batch or "step" not in batch:
            raise UsageError(
                "write_back needs the batch's 'episode_id' and 'step'. Keep them through your "
                "transforms."
            )
        if not isinstance(values, Mapping):
            raise UsageError(
                f'write_back takes a dict such as {{"latent": array}}, got {type(values).__name__}.'
            )
        ids, steps = np.asarray(batch["episode_id"]), _args.as_numpy("step", batch["step"])
        if ids.shape != steps.shape or steps.dtype.kind not in "iu":
            raise UsageError(
                f"'episode_id' is {ids.shape} and 'step' is {steps.dtype} {steps.shape}, but they "
                f"must name the same rows. Slice both alike."
            )
        arrays = {name: _args.as_numpy(name, value) for name, value in values.items()}
        for name in arrays.keys() & plan.own_counts.keys():
            raise SchemaError(
                f"{name!r} has rows of its own in a batch, by offsets or frame_skip, so values for "
                f"the window's rows cannot replace it. Write them under another name."
            )
        known = {column.name: column for column in plan.columns} | self.columns
        columns = [_fitting(name, array, steps.shape, known) for name, array in arrays.items()]
        runs = list(_runs(ids, steps))
        keys = [place[0] for place, _, _ in runs]
        there = np.any([windows.find(keys) >= 0 for windows in offered], 0)
        runs = list(itertools.compress(runs, there))
        for column, array in zip(columns, arrays.values(), strict=True):
            pages = self._pages.setdefault(column.name, {})
            self.columns[column.name] = column
            flat = array.reshape(steps.size, *column.shape)
            for place, within, rows in runs:
                pages[place] = _with_rows(pages.get(place), within, flat[rows])

    def fill(self, batch: Arrays) -> None:
        """Add the columns to a batch, or lay them over stored ones of the same name."""
        shape = batch["step"].shape
        runs = list(_runs(batch["episode_id"], batch["step"]))
        for name, column in self.columns.items():
            if name not in batch:
                batch[name] = np.zeros((*shape, *column.shape), column.dtype)
            if not isinstance(batch[name], np.ndarray):  # It was gathered on a device.
                batch[name] = _args.to_numpy(batch[name]).copy()
            flat = batch[name].reshape(batch["step"].size, *column.shape)
            found = np.zeros(len(flat), bool)
            for place, within, rows in runs:
                if page := self._pages[name].get(place):
                    known = found[rows] = page[1][within]
                    first, count = (
                        np.count_nonzero(page[1][: within.start]),
                        np.count_nonzero(known),
                    )
                    chosen = slice(None) if count == len(known) else known
                    flat[rows][chosen] = page[0][first : first + count]
            batch[f"written/{name}"] = found.reshape(shape)

    def keep(self, offered: Sequence[Windows]) -> None:
        """Free the pages whose rows can no longer be drawn; the more there are, the less often."""
        self._looks += 1
        if self._looks * _PAGES_A_LOOK < sum(map(len, self._pages.values())):
            return
        self._looks = 0
        for pages in self._pages.values():
            for key, number in list(pages):
                firsts = [w.first[w.positions[key]] for w in offered if key in w.positions]
                if not firsts or (number + 1) * _PAGE_ROWS <= min(firsts):
                    del pages[key, number]


def _loaded_page(column: Column, values: bytes, known: bytes) -> Page:
    """A state of the first release has values for all rows of a page, written or not."""
    written = np.frombuffer(known, bool).copy()
    whole = len(values) == _PAGE_ROWS * column.row_bytes
    count = _PAGE_ROWS if whole else int(written.sum())
    rows = np.frombuffer(values, column.dtype).reshape(count, *column.shape)
    return rows[written] if whole else rows.copy(), written


def _with_rows(page: Page | None, within: slice, rows: Array) -> Page:
    values, known = page or (rows[:0], np.zeros(_PAGE_ROWS, bool))
    first, count = np.count_nonzero(known[: within.start]), np.count_nonzero(known[within])
    if count == len(rows):
        values[first : first + count] = rows
        return values, known
    known = known.copy()
    known[within] = True
    return np.concatenate([values[:first], rows, values[first + count :]]), known


def _runs(ids: Array, steps: Array) -> Iterator[tuple[Place, slice, slice]]:
    """Yield each run of real rows in one page: the page, its rows there and its rows here."""
    ids, steps = ids.ravel(), steps.ravel()
    if not len(steps):
        return
    breaks = (ids[1:] != ids[:-1]) | (np.diff(steps) != 1) | (steps[1:] % _PAGE_ROWS == 0)
    firsts = [0, *(np.flatnonzero(breaks) + 1).tolist()]
    heads = zip(ids[firsts].tolist(), steps[firsts].tolist(), strict=True)
    for (key, step), low, high in zip(heads, firsts, [*firsts[1:], len(steps)], strict=True):
        if step >= 0:
            number, row = divmod(step, _PAGE_ROWS)
            yield (key, number), slice(row, row + high - low), slice(low, high)


def _fitting(
    name: str, array: Array, shape: tuple[int, ...], known: Mapping[str, Column]
) -> Column:
    if not isinstance(name, str) or name in (*NEVER_STORED, *FLAGS) or name.startswith("written/"):
        raise SchemaError(f"{name!r} cannot be written back: the loader sets it. Use another name.")
    if array.shape[: len(shape)] != shape or array.dtype.kind not in "biuf":
        raise SchemaError(
            f"{name!r} is {array.dtype} {array.shape}, but write_back needs numbers in one of "
            f"NumPy's dtypes, with a shape that starts like that of the batch's 'step', {shape}."
        )
    column = Column(name, array.dtype, array.shape[len(shape) :])
    earlier = known.get(name, column)
    if (earlier.dtype, earlier.shape) != (column.dtype, column.shape):
        raise SchemaError(
            f"A row of {name!r} is {column}, but batches already hold it as {earlier}. Convert "
            f"it, or write it under another name."
        )
    return column
