"""PyTorch datasets. Importing this module imports torch, which the library does not install."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from collector import _args
from collector._optional import require
from collector.errors import UsageError
from collector.load.drawing import Cursor
from collector.load.indexed import IndexedWindows
from collector.load.loader import SequenceLoader
from collector.load.sources import Data
from collector.schema.columns import is_text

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


class SequenceDataset(torch.utils.data.IterableDataset[Any]):
    """Takes `SequenceLoader`'s arguments, and yields its batches as tensors on the same memory.

    Use it with `DataLoader(dataset, batch_size=None)`. Workers take turns, so the batches are the
    same with any number of them, and each further pass gives new ones. Transforms get NumPy arrays,
    and text stays one. `rank` and `world_size` default to those of `torch.distributed`.
    """

    def __init__(
        self,
        data: Data | Sequence[Data],
        batch_size: int,
        length: int | None = None,
        **options: Any,
    ) -> None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            options.setdefault("rank", torch.distributed.get_rank())
            options.setdefault("world_size", torch.distributed.get_world_size())
        #: This process's loader, for `refresh`, `update_priorities`, `write_back` and `close`.
        self.loader = SequenceLoader(data, batch_size, length, **options)
        # Workers are new copies in every pass, so each keeps the number of its next pass here.
        self._passes = torch.zeros(_slot(0, _MAX_WORKERS + 1), dtype=torch.int32).share_memory_()
        self._loaded_in: int | str | None = None

    def __iter__(self) -> Iterator[Any]:
        worker = torch.utils.data.get_worker_info()
        if worker is not None:
            self._join(worker.id, worker.num_workers)
        else:
            self._passes[_LATEST] = 0
            if self.loader._hooks.count_batches and self._loaded_in is None:
                self._restart_if_begun()
        self._loaded_in = None
        return map(_as_tensors, self.loader)

    def __len__(self) -> int:
        """The number of batches in an epoch. Other samplers have no length."""
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def state_dict(self, taken: int | None = None) -> dict[str, Any]:
        """Return the loader's state.

        While workers iterate, the main process cannot see how far the trainer is: give `taken`, the
        number of batches taken from the DataLoader in this pass.
        """
        state = self.loader.state_dict()
        latest = int(self._passes[_LATEST])
        if not latest or torch.utils.data.get_worker_info() is not None:
            return state
        if taken is None:
            raise UsageError(
                "Workers iterate over this dataset, so state_dict needs taken=, the number of "
                "batches taken from the DataLoader in this pass."
            )
        cursor = self._beginning(latest - 1)
        skip = cursor.skip + _args.whole_number("taken", taken, 0)
        return state | {
            "cursor": self.loader._drawer.save_cursor(cursor),
            "skip": skip,
            "ended": False,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from `state`. Call it before persistent workers are started."""
        self.loader.load_state_dict(state)
        worker = torch.utils.data.get_worker_info()
        self._loaded_in = "main" if worker is None else worker.id
        if worker is None:
            self._passes.zero_()

    def _restart_if_begun(self) -> None:
        if self.loader._cursor.states != (None,):
            self.loader.restart()

    def _beginning(self, number: int) -> Cursor:
        """Where pass `number` begins; 0 stands for going on from the loader's position."""
        cursor = self.loader._cursor
        if not number and not self.loader._ended:
            return cursor
        return Cursor(number << _PASS_BITS or cursor.number, (None,) * len(cursor.states))

    def _join(self, index: int, count: int) -> None:
        if count > _MAX_WORKERS:
            raise UsageError(f"num_workers may be at most {_MAX_WORKERS}, got {count}.")
        slot = _slot(index, count)
        if self._loaded_in == index:  # StatefulDataLoader gave this worker its own state.
            self.loader._interleave(count, self._beginning(0))
        else:
            number = int(self._passes[slot])
            cursor = self._beginning(number)
            self.loader._interleave(count, cursor._replace(skip=cursor.skip + index))
            self._passes[_LATEST] = number + 1
        self._passes[slot] = (self.loader._cursor.number >> _PASS_BITS) + 1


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
    shareable = value.flags.writeable and min(value.strides, default=0) >= 0
    return torch.from_numpy(value if shareable else value.copy())
