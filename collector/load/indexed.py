"""Windows by number, for map-style datasets."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import cloudpickle
import numpy as np

from collector import _args
from collector._types import Array, Arrays, Flags, StorageOptions
from collector.dataset.batch_memory import BatchMemory
from collector.dataset.dataset import Dataset, view_of
from collector.dataset.index import Index
from collector.dataset.listing import Sources
from collector.errors import CollectorError, NotFoundError, OutOfRangeError, UsageError
from collector.load.batches import (
    BatchReader,
    Transform,
    Transforms,
    check_batch_size,
    choose_columns,
)
from collector.load.offer import Offer, WindowRules
from collector.load.samplers.epoch import strided_counts
from collector.load.sources import LoaderDatasets, mixture
from collector.load.windows import Draw, Numbering, Pad, padding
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
        rules = WindowRules(
            _args.whole_number("length", length),
            padding(pad),
            _args.optional_whole_number("capacity", capacity, 1),
        )
        names = None if columns is None else _args.names("columns", columns)
        datasets = LoaderDatasets(mixture(data, None)[0], rules, names, False, 0, storage_options)
        (self._member,), (offer,) = datasets.members, datasets.offers()
        self._columns = choose_columns([offer], [self._member.where], names)
        check_batch_size(1, rules.length, self._columns)
        self._windows, self._memory = offer.windows, BatchMemory()
        self._numbering = Numbering(strided_counts(offer.windows, self._stride))
        #: The dataset's index, the offer in terms of it, and which of the episodes it lacks.
        self._current: tuple[Index, Offer, Flags] | None = (
            view_of(self._member.opened()).index,
            offer,
            np.zeros(len(offer.windows), bool),
        )
        #: The ids of the episodes that are left out because they are shorter than a window.
        self.skipped: list[str] = offer.skipped.ids.tolist()

    def __len__(self) -> int:
        return self._numbering.total

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_current": None, "_transforms": cloudpickle.dumps(self._transforms)}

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

    def _read(self, numbers: Array) -> Arrays:
        episode, offset = self._numbering.locate(numbers)
        draw = Draw(episode, self._windows.starts.take(episode) + offset * self._stride)
        while True:
            offer, gone = self._offer()
            if gone.take(episode).any():
                raise NotFoundError(
                    f"Episode {self._windows.ids[episode[gone.take(episode)][0]]} is no longer in "
                    f"{self._member.where}. Make a new dataset of the windows that are left."
                )
            resources = self._member.resources(SERIAL, self._memory)
            reader = BatchReader(
                [offer], [resources], self._columns, self._indices, SERIAL, self._memory
            )
            try:
                return reader.read([draw])
            except CollectorError as error:
                if not view_of(self._member.opened()).recover(error, offer.index):
                    raise

    def _offer(self) -> tuple[Offer, Flags]:
        """The original windows in the dataset as it is now, and which episodes have gone."""
        index = view_of(self._member.opened()).index
        if self._current is None or self._current[0] is not index:
            found = index.find(self._windows.ids.tolist())
            gone = np.append(index.rows, 0)[found] < self._windows.rows
            own = index.take(found) if len(index) else index
            self._current = index, Offer(own, self._windows, index.take(found[:0]), 0), gone
        return self._current[1:]
