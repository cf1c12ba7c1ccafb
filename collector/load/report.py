"""Why training waits for a loader, and what to change."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from collector.read.fetch import Times

#: Below this share of the time, waiting is not worth a change.
_LITTLE = 0.05


@dataclass(frozen=True)
class LoaderReport:
    """What `SequenceLoader.report` returns. Print it.

    The four stages are seconds a batch, summed over the threads and helpers that worked on it.
    """

    batches: int
    #: The time that these figures cover, and the share of it that was spent inside `next`.
    seconds: float
    waiting: float
    #: How many cores this process and the helpers kept busy, and how many are this rank's.
    cores: float
    usable_cores: int
    #: The number of helper processes that are running.
    processes: int
    fetching: float
    decoding: float
    copying: float
    transforming: float
    #: The argument that is most likely to help, or None, and a sentence on it.
    argument: str | None
    advice: str

    def __str__(self) -> str:
        stages = ("fetching", "decoding", "copying", "transforming")
        times = ", ".join(f"{name} {1000 * getattr(self, name):.2f} ms" for name in stages)
        return (
            f"{self.batches:,} batches in {self.seconds:.1f} s, of which {self.waiting:.0%} was "
            f"spent waiting in next().\n"
            f"{self.cores:.1f} of {self.usable_cores} cores were in use, with {self.processes} "
            f"helper processes.\nA batch took: {times}.\n{self.advice}"
        )


class Setup(NamedTuple):
    """What the advice depends on, beside the times."""

    usable_cores: int
    #: The helpers that run, whether they could not be started, and how many would pay.
    processes: int
    helpers_failed: bool
    useful_processes: int
    remote: bool
    has_device: bool
    keeps_on_device: bool
    #: Whether batches are made inside `next` because the caller asked for that.
    never_ahead: bool
    #: The cache that would hold all data, if that is more than there is and the machine has room.
    fitting_cache_bytes: int | None
    #: The columns that are read, largest first.
    columns: Sequence[str]


class Stopwatch:
    """Counts from the end of the first batch, which has costs that no later one has."""

    def __init__(self) -> None:
        self.times = Times()
        self.batches, self.waiting = -1, 0.0
        self._start()

    def _start(self) -> None:
        self._began, self._cpu = time.perf_counter(), time.process_time()
        self._before = Times(**vars(self.times))

    def count(self, began: float) -> None:
        """Count a batch for which `next` was called at this `time.perf_counter()`."""
        self.batches += 1
        if self.batches:
            self.waiting += time.perf_counter() - began
        else:
            self._start()

    def report(self, setup: Setup) -> LoaderReport:
        """The next report covers the time from now on."""
        seconds, batches = max(time.perf_counter() - self._began, 1e-9), max(self.batches, 0)
        spent = {name: now - getattr(self._before, name) for name, now in vars(self.times).items()}
        cores = (time.process_time() - self._cpu + spent.pop("helping")) / seconds
        stages = {name: total / max(batches, 1) for name, total in spent.items()}
        waiting = self.waiting / seconds
        advice = _advice(setup, stages, self.waiting / batches) if batches else _NO_BATCHES
        if batches and waiting < _LITTLE:
            advice = None, "The loader keeps up. Nothing needs to change."
        if self.batches > 0:
            self.batches, self.waiting = 0, 0.0
            self._start()
        figures = batches, seconds, waiting, cores, setup.usable_cores, setup.processes
        return LoaderReport(*figures, **stages, argument=advice[0], advice=advice[1])


_NO_BATCHES = None, "Take some batches first: the very first one is not counted."


def _advice(setup: Setup, stages: dict[str, float], wait: float) -> tuple[str | None, str]:
    """`wait` is the seconds in `next` for each batch."""
    slowest = max(stages, key=stages.__getitem__)
    fewer = "columns", f"Read fewer columns with columns=. The largest is {setup.columns[0]!r}."
    if setup.never_ahead:
        return "prefetch", "Leave out prefetch=0, so that batches are made while the model trains."
    if (
        stages[slowest] < wait / 4
    ):  # The time goes to drawing windows, and to gathering from memory.
        slowest = "copying"
    if slowest == "transforming":
        if setup.has_device:
            return "transform", "The transforms take longest. Move some of them into the model."
        return "device", "The transforms take longest. With device=, they run on the GPU."
    if slowest == "copying":
        if setup.has_device and not setup.keeps_on_device:
            return "device_bytes", "Copying takes longest. device_bytes= keeps columns on the GPU."
        return fewer
    if slowest == "fetching" and setup.remote:
        return "storage_options", (
            'Fetching takes longest. Give storage_options={"disk_cache": FOLDER}, or a higher '
            '"concurrency" there.'
        )
    if slowest == "decoding" and setup.processes < setup.useful_processes:
        if setup.helpers_failed:
            return "threads", "Decoding takes longest, and no helper could start. Raise threads=."
        return "processes", f"Decoding takes longest. Try processes={setup.useful_processes}."
    if size := setup.fitting_cache_bytes:
        return "cache_bytes", (
            f"{slowest.capitalize()} takes longest. With Dataset(cache_bytes={size:_}), each "
            f"block is read only once."
        )
    if slowest == "fetching":
        return "threads", "Fetching takes longest. More threads= overlap a slow disk's reads."
    return "columns", f"Decoding takes longest, and no core is spare. {fewer[1]}"
