"""SequenceLoader: batches of windows."""

import inspect
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import numpy as np

from collector import _checks, _fork
from collector.dataset.dataset import Dataset
from collector.dataset.listing import Sources
from collector.dataset.rows import BatchMemory
from collector.errors import CollectorError, CollectorWarning, UsageError
from collector.storage.folder import StorageOptions
from collector.storage.pool import Pool


class SequenceLoader:
    """An endless iterator of batches: dicts of `[batch_size, length, ...]` arrays."""

    def __init__(
        self,
        data: Dataset | Sources,
        batch_size: int,
        length: int,
        *,
        seed: int | None = None,
        columns: Iterable[str] | None = None,
        threads: int | None = None,
        prefetch: int = 2,
        transform: Any = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self.batch_size = _checks.whole_number("batch_size", batch_size)
        self.length = _checks.whole_number("length", length)
        self._prefetch = _checks.whole_number("prefetch", prefetch, 0)
        self._seed = int.from_bytes(os.urandom(8), "big") if seed is None else seed
        self._names = None if columns is None else _checks.names("columns", columns)
        if not isinstance(data, Dataset):
            data = Dataset(data, columns=self._names, storage_options=storage_options)
        self.dataset = data
        self._pool = Pool(threads or min(8, _checks.usable_cores()))
        self._memory = BatchMemory()
        steps = transform if isinstance(transform, list | tuple) else [transform] * bool(transform)
        self._transforms: list[tuple[Callable[..., Any], bool]] = [
            (step, "rng" in inspect.signature(step).parameters) for step in steps
        ]
        self._count = 0
        self.after_fork()
        _fork.watch(self)
        self._follow()

    def after_fork(self) -> None:
        self._ahead: deque[Future[Any]] = deque()

    def _follow(self) -> None:
        snapshot = self.dataset._snapshot
        windows = np.maximum(0, snapshot.rows - self.length + 1)
        if not windows.any():
            raise UsageError(
                f"No episode has the {self.length} rows that length asks for; the longest has "
                f"{snapshot.rows.max(initial=0)}."
            )
        if short := int((windows == 0).sum()):
            warnings.warn(f"Skipping {short} short episodes.", CollectorWarning, stacklevel=3)
        self._plan = (snapshot, windows, windows.cumsum(), self.dataset._columns(self._names))
        self._ahead.clear()

    def _make(self, plan: Any, number: int) -> Any:
        snapshot, windows, ends, columns = plan
        rng = np.random.default_rng([self._seed, number])
        drawn = rng.integers(ends[-1], size=self.batch_size)
        episode = ends.searchsorted(drawn, "right")
        start = drawn - ends[episode] + windows[episode]
        addresses = snapshot.addresses(episode[:, None], start[:, None] + np.arange(self.length))
        batch = snapshot.space.gather(addresses, columns, self._pool, self._memory)
        for step, takes_rng in self._transforms:
            batch = step(batch, rng=rng) if takes_rng else step(batch)
        return batch

    def __iter__(self) -> "SequenceLoader":
        return self

    def __next__(self) -> Any:
        while True:
            if self._plan[0] is not self.dataset._snapshot:
                self._follow()
            while self._prefetch and len(self._ahead) <= self._prefetch:
                number = self._count + len(self._ahead)
                self._ahead.append(self._pool.submit(self._make, self._plan, number))
            try:
                ahead = self._ahead
                batch = ahead.popleft().result() if ahead else self._make(self._plan, self._count)
            except CollectorError as error:
                self._ahead.clear()
                if self.dataset._recover(error, self._plan[0]):
                    continue
                raise
            self._count += 1
            return batch

    def refresh(self) -> int:
        return self.dataset.refresh()

    def close(self) -> None:
        self._ahead.clear()
        self._pool.close()

    def __enter__(self) -> "SequenceLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
