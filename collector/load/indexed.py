"""Windows by number, for map-style datasets."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import cloudpickle
import numpy as np

from collector import _args
from collector._types import Array, Arrays, Flags, StorageOptions
from collector.dataset.dataset import Dataset, view_of
from collector.errors import CollectorError, NotFoundError, OutOfRangeError, UsageError
from collector.index.index import Index, empty_index
from collector.index.listing import Sources
from collector.load.mixing import mixture
from collector.load.samplers.epoch import strided_counts
from collector.load.sources import LoaderDatasets
from collector.read.batch_memory import BatchMemory
from collector.read.resources import ReadResources
from collector.storage.pool import SERIAL
from collector.window.finishing import (
    Transform,
    Transforms,
)
from collector.window.goals import Goals
from collector.window.layout import Offsets, Padding, checked_layout
from collector.window.offer import Offer, WindowRules, checked_capacity
from collector.window.rows import CHANCE, RowPlan
from collector.window.windows import Draw, Numbering


class IndexedWindows:
    """The windows that a dataset offers now, in the order of an unshuffled epoch.

    A number names the same rows for good, whatever is refreshed or compacted later.
    """

    def __init__(
        self,
        data: Dataset | Sources,
        length: int | None = None,
        *,
        stride: int = 1,
        columns: Iterable[str] | None = None,
        transform: Transform | Sequence[Transform] | None = None,
        seed: int | None = None,
        pad: Padding = False,
        offsets: Offsets | None = None,
        frame_skip: int | None = None,
        goals: Mapping[str, Goals] | None = None,
        metadata: Iterable[str] | None = None,
        capacity: int | None = None,
        indices: bool = False,
        storage_options: StorageOptions = None,
    ) -> None:
        self._stride = _args.whole_number("stride", stride)
        self._seed = _args.optional_whole_number("seed", seed, 0)
        self._transforms = Transforms(transform)
        rules = WindowRules(
            checked_layout(length, pad, offsets, frame_skip, goals, metadata),
            checked_capacity(capacity),
        )
        names = None if columns is None else _args.names("columns", columns)
        datasets = LoaderDatasets(mixture(data, None), [rules], names, False, 0, storage_options)
        (self._member,), (offer,) = datasets.members, datasets.offers()
        options = names, bool(indices), bool(self._transforms)
        self._plan = RowPlan(rules.layout, [offer], [self._member.where], *options)
        self._plan.check_size(1)
        #: Its ids are the index's handles, for which no data is read.
        self._windows = replace(offer.windows, ids=np.array(offer.index.handles(), object))
        self._original = offer._replace(
            index=empty_index(), windows=self._windows, skipped=empty_index()
        )
        self._memory = BatchMemory()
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
        scalars = {name for name, values in batch.items() if values.ndim == 1}
        for at, number in enumerate(numbers):
            seed = None if self._seed is None else (number, self._seed)
            item = self._transforms({name: rows[at : at + 1] for name, rows in batch.items()}, seed)
            if any(np.shape(value)[:1] != (1,) for value in item.values()):
                raise UsageError(
                    "A transform gets each window as a batch of one here, and must return a batch "
                    "of one. For Transitions, pass flatten=False."
                )
            items.append({k: v[0, ...] if k in scalars else v[0] for k, v in item.items()})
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
        row = self._windows.starts.take(episode) + offset * self._stride
        draw, goals = Draw(episode, row), self._plan.layout.goals.values()
        if goals:
            seeds = [None if self._seed is None else (n, self._seed, 1) for n in numbers.tolist()]
            chances = [np.random.default_rng(seed).random(len(goals)) for seed in seeds]
            draw = Draw(episode, row, {CHANCE: np.reshape(chances, (-1, len(goals)))})
        while True:
            offer, gone = self._offer()
            # A random goal may be in any episode.
            needed = np.arange(len(gone)) if any(rule.random for rule in goals) else episode
            if len(lost := needed[gone.take(needed)]):
                raise NotFoundError(
                    f"Episode {self._windows.ids[lost[0]]} is no longer in "
                    f"{self._member.where}. Make a new dataset of the windows that are left."
                )
            resources = self._member.resources(ReadResources(pool=SERIAL, memory=self._memory))
            try:
                return self._plan.read(offer, draw, resources)
            except CollectorError as error:
                if not view_of(self._member.opened()).recover(error, offer.index):
                    raise

    def _offer(self) -> tuple[Offer, Flags]:
        """The original windows in the dataset as it is now, and which episodes have gone."""
        index = view_of(self._member.opened()).index
        if self._current is None or self._current[0] is not index:
            found = index.find(self._windows.ids.tolist())
            gone = np.append(index.rows, 0)[found] < self._windows.rows
            present = index.subset(found) if len(index) else index
            windows = replace(self._windows, ids=cast(Array, present))
            self._current = index, self._original._replace(index=present, windows=windows), gone
        return self._current[1:]
