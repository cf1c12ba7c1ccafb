"""Windows by number, for map-style datasets."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from collector import _args
from collector._types import Arrays, StorageOptions
from collector.dataset.dataset import Dataset
from collector.dataset.listing import Sources
from collector.dataset.rows import BatchMemory
from collector.errors import CollectorError, NotFoundError, OutOfRangeError, UsageError
from collector.load.batches import Reader, Transform, Transforms, choose_columns
from collector.load.epoch import strided_counts
from collector.load.feed import Feed, mixture
from collector.load.source import Rules, View
from collector.load.windows import Draw, Pad, Runs, padding
from collector.storage.pool import SERIAL


class IndexedWindows:
    """The windows that a dataset offers now, in the order of an unshuffled epoch.

    A number names the same rows for good, whatever is refreshed or compacted later.
    """

    def __init__(
        self,
        data: Dataset | Sources,
        length: int,
        *,
        stride: int = 1,
        columns: Iterable[str] | None = None,
        transform: Transform | Sequence[Transform] | None = None,
        seed: int | None = None,
        pad: Pad = False,
        capacity: int | None = None,
        indices: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        self._stride = _args.whole_number("stride", stride)
        self._seed = _args.optional_whole_number("seed", seed, 0)
        self._transforms, self._indices = Transforms(transform), bool(indices)
        rules = Rules(
            _args.whole_number("length", length),
            padding(pad),
            _args.optional_whole_number("capacity", capacity, 1),
        )
        names = None if columns is None else _args.names("columns", columns)
        feed = Feed(mixture(data, None)[0], rules, names, False, 0, storage_options)
        (self._source,), (view,) = feed.sources, feed.views()
        self._columns = choose_columns([view], [self._source.where], names)
        self._windows, self._memory = view.windows, BatchMemory()
        self._runs = Runs(strided_counts(view.windows, self._stride))
        self._view: View | None = view
        #: The ids of the episodes that are left out because they are shorter than a window.
        self.skipped = view.skipped

    def __len__(self) -> int:
        return self._runs.total

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_view": None, "_transforms": cloudpickle.dumps(self._transforms)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _transforms=cloudpickle.loads(state["_transforms"]))

    def _items(self, indices: Iterable[int]) -> list[dict[str, Any]]:
        numbers = [self._number(index) for index in indices]
        batch = self._read(np.array(numbers, np.int64))
        items = []
        for at, number in enumerate(numbers):
            seed = None if self._seed is None else (number, self._seed)
            item = self._transforms({name: rows[at : at + 1] for name, rows in batch.items()}, seed)
            if any(np.shape(value)[:1] != (1,) for value in item.values()):
                raise UsageError(
                    "A transform gets each window as a batch of one here, and must return a batch "
                    "of one. For Transitions, pass flatten=False."
                )
            items.append({name: value[0] for name, value in item.items()})
        return items

    def _number(self, index: int) -> int:
        try:
            return range(len(self))[operator.index(index)]
        except IndexError:
            raise OutOfRangeError(f"No window {index}: there are {len(self)}.") from None
        except TypeError:
            raise UsageError(f"A window's index must be an integer, got {index!r}.") from None

    def _read(self, numbers: np.ndarray) -> Arrays:
        episode, offset = self._runs.locate(numbers)
        draw = Draw(episode, self._windows.starts.take(episode) + offset * self._stride)
        while True:
            view = self._current()
            if (gone := view.order.take(episode) < 0).any():
                raise NotFoundError(
                    f"Episode {self._windows.ids[episode[gone][0]]} is no longer in "
                    f"{self._source.where}. Make a new dataset of the windows that are left."
                )
            try:
                return Reader([view], self._columns, self._indices, SERIAL, self._memory).read(
                    [draw]
                )
            except CollectorError as error:
                if not self._source.recover(error, view):
                    raise

    def _current(self) -> View:
        """The original windows, in the dataset as it is now."""
        snapshot = self._source.opened()._snapshot
        if self._view is None or self._view.snapshot is not snapshot:
            positions = {key: index for index, key in enumerate(snapshot.ids)}
            index = np.array([positions.get(key, -1) for key in self._windows.ids.tolist()])
            index[np.append(snapshot.rows, 0)[index] < self._windows.rows] = -1
            self._view = View(snapshot, self._windows, index, self.skipped, 0, 0)
        return self._view
