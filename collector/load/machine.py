"""What a loader uses of its machine: threads, helper processes, memory and a device."""

import os
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from collector import _args, _cores
from collector.dataset.dataset import view_of
from collector.devices.device import device_named
from collector.errors import CollectorWarning, UsageError
from collector.load.batches import BatchReader, Unlike
from collector.load.prefetch import default_depth
from collector.load.report import LoaderReport, Setup, Stopwatch
from collector.load.sources import LoaderDatasets
from collector.read.batch_memory import BatchMemory
from collector.read.device_columns import DeviceColumns
from collector.read.helpers import MAX_PROCESSES, Helpers, worthwhile_processes
from collector.read.resources import ReadResources
from collector.storage.cache import BlockCache
from collector.storage.pool import Pool, computing_threads
from collector.window.offer import Offer
from collector.window.rows import RowPlan

MAX_THREADS = MAX_PREFETCH = 1024


class MachineOptions(NamedTuple):
    """The loader's arguments of these names. None of them changes which rows a batch has."""

    threads: int | None
    prefetch: int | None
    processes: int | None
    device: Any
    device_bytes: int

    def checked(self) -> "MachineOptions":
        def optional(name: str, least: int, most: int) -> int | None:
            value = getattr(self, name)
            return None if value is None else _args.whole_number(name, value, least, most)

        device_bytes = _args.whole_number("device_bytes", self.device_bytes, 0)
        if device_bytes and self.device is None:
            raise UsageError('device_bytes keeps columns on a device. Name one, as device="cuda".')
        return MachineOptions(
            optional("threads", 1, MAX_THREADS),
            optional("prefetch", 0, MAX_PREFETCH),
            optional("processes", 0, MAX_PROCESSES),
            self.device,
            device_bytes,
        )


class Machine:
    """Making one starts no thread and no process."""

    def __init__(self, options: MachineOptions, datasets: LoaderDatasets, world_size: int) -> None:
        self._options, self._datasets, self._world_size = options, datasets, world_size
        self._is_remote = datasets.concurrency > 1
        self.stopwatch = Stopwatch()
        self.device = None if options.device is None else device_named(options.device)
        threads = datasets.concurrency if self._is_remote else computing_threads()
        self._pool = Pool(options.threads or threads)
        self._memory = BatchMemory(self.device.page_lock if self.device else None)
        if (count := options.processes) is None:
            count = worthwhile_processes(options.threads, world_size)
        asked_for = options.processes is not None
        self._helpers = Helpers(count, self.stopwatch.times, asked_for=asked_for)
        self._on_device: Sequence[DeviceColumns | None] = [None] * len(datasets.members)
        if self.device and options.device_bytes:
            budget = BlockCache(options.device_bytes)
            self._on_device = [DeviceColumns(self.device, budget) for _ in datasets.members]
        self._warns = asked_for

    def reader(self, offers: Sequence[Offer], plan: RowPlan, unlike: Unlike | None) -> BatchReader:
        helpers = self._helpers if self._helpers.count else None
        shared = ReadResources(None, self._pool, self._memory, None, helpers, self.stopwatch.times)
        resources = [
            member.resources(shared._replace(on_device=on_device))
            for member, on_device in zip(self._datasets.members, self._on_device, strict=True)
        ]
        device = self.device if self._options.device_bytes or unlike else None
        return BatchReader(offers, resources, plan, self._pool, self._memory, device, unlike)

    def depth(self, plan: RowPlan, batch_size: int, finished: bool) -> int:
        """How many batches to make ahead."""
        if self._options.prefetch is not None:
            return self._options.prefetch
        sizes = batch_size, self._datasets.concurrency, self._helpers.count
        return default_depth(plan, *sizes, finished)

    def count_batch(self, began: float) -> None:
        self.stopwatch.count(began)
        if self._warns and self._helpers.have_failed:
            self._warns = False
            warnings.warn(
                f"The helpers of processes={self._options.processes} cannot start or keep dying, "
                f"so threads do their work. Helpers need Linux, and about 60 MB of memory each.",
                CollectorWarning,
                stacklevel=3,
            )

    def leave_cores_to_workers(self) -> None:
        """In one of several copies that already use the cores, and work ahead."""
        if self.device is not None and not self.device.is_host:
            raise UsageError(
                "DataLoader workers cannot send batches to device=. Use num_workers=0: the loader "
                "has helper processes of its own."
            )
        if self._options.processes is None:
            self._helpers.close()
        if not self._is_remote:
            self._pool.threads = self._options.threads or 1
            self._options = self._options._replace(prefetch=self._options.prefetch or 0)

    def report(self, plan: RowPlan | None) -> LoaderReport:
        options = self._options
        caches = [view_of(m.dataset).catalog.cache for m in self._datasets.members if m.dataset]
        demands = [cache.demand for cache in caches if cache.demand > cache.limit]
        sizes = {c.name: c.row_bytes * count for c, count in plan.counts} if plan else {"": 0}
        return self.stopwatch.report(
            Setup(
                usable_cores=_cores.cores_of_rank(self._world_size),
                processes=len(self._helpers.process_ids),
                helpers_failed=self._helpers.have_failed,
                useful_processes=worthwhile_processes(None, self._world_size),
                remote=self._is_remote,
                has_device=self.device is not None,
                keeps_on_device=options.device_bytes > 0,
                never_ahead=options.prefetch == 0,
                fitting_cache_bytes=max(demands) if 0 < 2 * sum(demands) < _memory_size() else None,
                columns=sorted(sizes, key=sizes.__getitem__, reverse=True),
            )
        )

    def close(self) -> None:
        """Free all but the figures of `report`."""
        self._pool.close()
        self._helpers.close()
        self._memory, self._on_device = BatchMemory(), [None] * len(self._on_device)


def _memory_size() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 0
