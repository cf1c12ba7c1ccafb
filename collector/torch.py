"""PyTorch datasets. Importing this module imports torch, which the library does not install."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from collector import _args
from collector._optional import require
from collector.devices.libraries import Torch
from collector.errors import CollectorWarning, UsageError
from collector.load.drawing import Cursor, as_sampler
from collector.load.indexed import IndexedWindows
from collector.load.loader import Position, SequenceLoader
from collector.load.sources import Data
from collector.schema.columns import is_text
from collector.window.windows import Hooks

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", purpose="collector.torch")

__all__ = ["SequenceDataset", "WindowDataset"]

_MAX_WORKERS = 256
#: Pass p under workers begins at batch `p << _PASS_BITS`, which no earlier pass reaches.
_PASS_BITS = 40
#: The slot that says how the latest pass under workers began: 0 if there is none, 1 if from the
#: main process's position, else 1 more than its number.
_LATEST = 0
#: More batches than a worker makes ahead. Accelerate starts workers on ranks that take none.
_AHEAD = 8


class SequenceDataset(torch.utils.data.IterableDataset[Any]):
    """Takes `SequenceLoader`'s arguments, and yields its batches as tensors on the same memory.

    Use it with `DataLoader(dataset, batch_size=None)`. Workers take turns, so the batches are the
    same with any number of them, and each further pass gives new ones. Transforms get NumPy arrays,
    unless `device` is given, and text stays one.

    An epoch is whole unless `rank` or `world_size` asks for a share. Otherwise both default to
    those of `torch.distributed`.
    """

    def __init__(
        self,
        data: Data | Sequence[Data],
        batch_size: int,
        length: int | None = None,
        **options: Any,
    ) -> None:
        #: Whether this is a further rank that has the whole epoch without having asked for it.
        self._repeats_epoch = False
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            ends = Hooks.of(as_sampler(options.get("sampler", "uniform"))).count_batches
            if ends and not options.keys() & {"rank", "world_size"}:
                self._repeats_epoch = torch.distributed.get_rank() > 0
            elif options.setdefault("world_size", torch.distributed.get_world_size()) != 1:
                options.setdefault("rank", torch.distributed.get_rank())
        #: This process's loader, for `refresh`, `update_priorities`, `write_back` and `close`.
        self.loader = SequenceLoader(data, batch_size, length, **options)
        self._position = Position(self.loader)
        # Workers are new copies in every pass, so each keeps the number of its next pass here.
        self._passes = torch.zeros(_slot(0, _MAX_WORKERS + 1), dtype=torch.int32).share_memory_()
        self._loaded_in: int | str | None = None
        #: How many batches this process has served in its pass, and the cursors after none and one.
        self._served = 0
        self._first_cursors: list[Cursor] = []

    def __iter__(self) -> Iterator[Any]:
        worker = torch.utils.data.get_worker_info()
        if worker is not None:
            self._join(worker.id, worker.num_workers)
        else:
            self._passes[_LATEST] = 0
            if self._position.hooks.count_batches and self._loaded_in is None:
                self._restart_if_begun()
        self._loaded_in = None
        batches = iter(self.loader)
        self._served, self._first_cursors = 0, [self._position.cursor]
        return map(self._serve, batches)

    def __len__(self) -> int:
        """The number of batches in an epoch. Other samplers have no length."""
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def state_dict(self, taken: int | None = None) -> dict[str, Any]:
        """Return the loader's state.

        While workers iterate, or a wrapper such as Accelerate's fetches ahead, the dataset cannot
        see how far the trainer is: give `taken`, the number of batches trained on in this pass.
        """
        state = self.loader.state_dict()
        latest = int(self._passes[_LATEST])
        if taken is not None:
            taken = _args.whole_number("taken", taken, 0)
        if latest and torch.utils.data.get_worker_info() is None:
            if taken is None:
                raise UsageError(
                    "Workers iterate over this dataset, so state_dict needs taken=, the number of "
                    "batches taken from the DataLoader in this pass."
                )
            cursor = self._beginning(latest - 1)
        elif self._position.hooks.count_batches and taken is not None and taken < self._served:
            # The first batch fixes the epoch's windows, whatever has been refreshed since.
            cursor, taken = self._first_cursors[min(taken, 1)], max(taken - 1, 0)
        else:
            return state
        return state | {
            "cursor": self._position.saved(cursor),
            "skip": cursor.skip + taken,
            "ended": False,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from `state`. Call it before persistent workers are started."""
        self.loader.load_state_dict(state)
        worker = torch.utils.data.get_worker_info()
        self._loaded_in, self._served = "main" if worker is None else worker.id, 0
        if worker is None:
            self._passes.zero_()
        elif worker.num_workers > 1 and not self._position.hooks.independent_batches:
            # A worker's own state does not say how far the other workers were.
            changed = self._position.changed_arguments(state)
            if changed - ({"rank"} if self._position.hooks.count_batches else set()):
                raise UsageError(
                    f"The states of StatefulDataLoader's workers cannot resume with another "
                    f"{' or '.join(sorted(changed))}. Resume as they were saved. To change that "
                    f"later, use num_workers=0, or save the dataset's state_dict(taken=)."
                )

    def _serve(self, batch: Any) -> Any:
        self._served += 1
        if self._served == 1:
            self._first_cursors.append(self._position.cursor)
        if self._repeats_epoch and (
            self._served > _AHEAD or not torch.utils.data.get_worker_info()
        ):
            self._repeats_epoch = False
            warnings.warn(
                "Each rank of torch.distributed gets the whole epoch from this SequenceDataset. "
                "Pass rank= and world_size= for a share of it, or world_size=1 for all of it.",
                CollectorWarning,
                stacklevel=2,
            )
        return _as_tensors(batch)

    def _restart_if_begun(self) -> None:
        if self._position.cursor.states != (None,):
            self.loader.restart()

    def _beginning(self, number: int) -> Cursor:
        """Where pass `number` begins; 0 stands for going on from the loader's position."""
        cursor = self._position.cursor
        if not number and not self._position.has_ended:
            return cursor
        return Cursor(number << _PASS_BITS or cursor.number, (None,) * len(cursor.states))

    def _join(self, index: int, count: int) -> None:
        if count > _MAX_WORKERS:
            raise UsageError(f"num_workers may be at most {_MAX_WORKERS}, got {count}.")
        slot = _slot(index, count)
        if self._loaded_in == index:  # StatefulDataLoader gave this worker its own state.
            self._position.interleave(count, self._beginning(0))
        else:
            number = int(self._passes[slot])
            cursor = self._beginning(number)
            self._position.interleave(count, cursor._replace(skip=cursor.skip + index))
            self._passes[_LATEST] = number + 1
        self._passes[slot] = (self._position.cursor.number >> _PASS_BITS) + 1


class WindowDataset(IndexedWindows, torch.utils.data.Dataset[Any]):
    """Every `stride`-th window of each episode, by number: dicts of `[length, ...]` tensors.

    The other arguments are `SequenceLoader`'s. The windows are those there when it is made. A
    transform gets each as a batch of one; with `seed`, its `rng` depends on the index alone. Text
    comes as lists, which `DataLoader` can collate.
    """

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        return [
            {
                name: value.tolist() if _is_text(value) else _as_tensors(value)
                for name, value in item.items()
            }
            for item in self._items(indices)
        ]


def _slot(index: int, count: int) -> int:
    return 1 + count * (count - 1) // 2 + index


def _is_text(value: Any) -> bool:
    return isinstance(value, np.ndarray) and is_text(value)


def _as_tensors(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _as_tensors(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_as_tensors, value))
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
        return value
    return Torch().tensor(value)
