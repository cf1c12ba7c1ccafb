"""Carrying out a plan: fetch each request, and decode its blocks into the arrays that are given.

Nothing here needs an index, a shard or a cache, so another process can do it as well as this one.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from collector._types import Array
from collector.read.plan import COLUMN, Plan
from collector.storage.column_reader import Block, Coding, Task, Wanted
from collector.storage.folder import Folder
from collector.storage.pool import SERIAL, Pool

#: Bounds the fetched bytes that a read without a pool holds before it has decoded them.
_MOST_REQUESTS = 12

#: Gets a block's coding, and then the arguments of `Coding.decode`, whose work it must do.
Decoder: TypeAlias = Callable[[Coding, str, Block, memoryview, Sequence[Wanted]], None]


@dataclass
class Times:
    """Seconds that reads have taken, summed over threads and helpers."""

    fetching: float = 0.0
    decoding: float = 0.0
    #: The CPU time of helpers, whatever they spent it on.
    helping: float = 0.0
    #: What a loader does with a batch afterwards.
    copying: float = 0.0
    transforming: float = 0.0

    # `total += call()` would lose what other threads add during the call.
    def add_fetching(self, seconds: float) -> None:
        self.fetching += seconds

    def add_decoding(self, seconds: float) -> None:
        self.decoding += seconds

    def add_copying(self, seconds: float) -> None:
        self.copying += seconds

    def add_transforming(self, seconds: float) -> None:
        self.transforming += seconds


def decode_on_host(
    coding: Coding, where: str, block: Block, data: memoryview, wanted: Sequence[Wanted]
) -> None:
    coding.decode(where, block, data, wanted)


def carry_out(
    plan: Plan,
    destinations: Sequence[Array],
    pool: Pool | None = None,
    decoder: Decoder = decode_on_host,
    other_tasks: Sequence[Task] = (),
    times: Times | None = None,
) -> None:
    """Fill rows of `destinations`, which are contiguous arrays of the shape `[rows, *row]`.

    Without `pool`, a disk is read on this thread and a server on a few new ones. `other_tasks`
    run on the same threads.
    """
    spent, core = times or Times(), (pool or SERIAL).core

    def fetch_and_decode(begin: int, length: int, first: int, stop: int) -> None:
        blocks, began = plan.blocks[first:stop].tolist(), time.perf_counter()
        folder, name, _ = plan.columns[blocks[0][COLUMN]]
        data = memoryview(folder.read(name, begin, length))
        spent.add_fetching(time.perf_counter() - began)
        with core():
            began = time.perf_counter()
            decode(blocks, folder.where(name), begin, data)
            spent.add_decoding(time.perf_counter() - began)

    def decode(blocks: list[list[int]], where: str, begin: int, data: memoryview) -> None:
        for fields in blocks:
            offset, size, crc, rows, decoded, skip, row, column, low, high, packet, end = fields
            wanted = [
                (start, step, destinations[destination][at : at + count])
                for start, step, count, destination, at in plan.pieces[low:high].tolist()
            ]
            block = Block(crc, rows, decoded, skip, row, plan.packets[packet:end] if end else None)
            stored = data[offset - begin : offset - begin + size]
            decoder(plan.columns[column].coding, where, block, stored, wanted)

    tasks = list(other_tasks)
    tasks += [partial(fetch_and_decode, *request) for request in plan.requests.tolist()]
    remote = {column.folder for column in plan.columns if column.folder.concurrency > 1}
    if not remote:
        (pool or SERIAL).map_on_cores(_call, tasks)
    elif pool is not None:
        _run_remotely(tasks, remote, pool)
    else:
        with contextlib.closing(Pool(_MOST_REQUESTS)) as pool:
            run_tasks(tasks, pool)


def run_tasks(tasks: Sequence[Task], pool: Pool | None) -> list[object]:
    return (pool or SERIAL).map(_call, tasks)


def _call(task: Task) -> object:
    return task()


def _run_remotely(tasks: list[Task], folders: set[Folder], pool: Pool) -> None:
    """Many threads help only while they wait for a server. Reading a cache, they halve speed."""

    def fetches() -> int:
        return sum(folder.fetches for folder in folders)

    def run_unless_fetching(task: Task) -> Task | None:
        """Return the task, and leave it undone, once any read has gone to the server."""
        if fetches() != before:
            return task
        task()
        return None

    before = fetches()
    if all(folder.last_read_cached for folder in folders):
        tasks = [task for task in pool.map_on_cores(run_unless_fetching, tasks) if task is not None]
    run_tasks(tasks, pool)
    for folder in folders:
        folder.last_read_cached = fetches() == before
