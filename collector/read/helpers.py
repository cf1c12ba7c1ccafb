"""Having helper processes carry out a plan, into memory that they share with the caller.

A helper only says which share of a plan it has finished. Whatever else happens to a share, from a
damaged block to a killed helper, the caller's threads do it again, and raise the usual error.
"""

import contextlib
import copyreg
import io
import os
import pickle
import select
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from collector import _cores, _fork
from collector._types import Array
from collector.read import helper_process
from collector.read.batch_memory import buffer_of
from collector.read.fetch import Times, run_tasks
from collector.read.helper_process import ANSWER, MESSAGE, Destination, Fetched
from collector.read.plan import COLUMN, Plan
from collector.storage.folder import Folder
from collector.storage.local import LocalFolder
from collector.storage.pool import Pool
from collector.workers.crew import MOST_DESCRIPTORS, Crew

MAX_PROCESSES = 256
#: With fewer cores, threads do as well as helpers.
_LEAST_CORES = 4
_MOST_UNASKED = 32
#: Unless they were asked for, helpers start after this much decoding, and end when idle for long.
_START_SECONDS, _IDLE_SECONDS = 1.0, 120.0
#: A share that fills fewer bytes would take longer to hand over than to decode.
SHARE_BYTES = 2**21
_POLL_MILLISECONDS = 100


def worthwhile_processes(threads: int | None = None, world_size: int = 1) -> int:
    """A helper for each core of this rank but one, within `threads`. 0 where threads do as well."""
    cores = min(_cores.cores_of_rank(world_size), threads or MAX_PROCESSES)
    return min(cores - 1, _MOST_UNASKED) if cores >= _LEAST_CORES else 0


class Helpers:
    """One user's hold on `count` helpers, which the users of one process share."""

    def __init__(self, count: int, times: Times, *, asked_for: bool = False) -> None:
        self.count, self._times, self._asked_for = count, times, asked_for
        self._crew: Crew | None = None
        self._leave: Callable[[], object] = int
        self._due = times.decoding + (0 if asked_for else _START_SECONDS)
        self._used = 0.0
        _fork.watch(self)

    def _after_fork(self) -> None:
        self._crew, self._leave = None, int
        self.count *= self._asked_for  # Processes that a user forks have the cores between them.

    @property
    def process_ids(self) -> list[int]:
        return self._crew.process_ids if self._crew else []

    @property
    def have_failed(self) -> bool:
        return self._crew is not None and self._crew.ended

    def are_ready(self) -> bool:
        """Whether they can take a plan now. This starts them once that pays."""
        if (crew := self._crew) is None:
            if not self.count or self._times.decoding < self._due:
                return False
            crew = self._join()
        elif not self._asked_for and time.monotonic() > self._used + _IDLE_SECONDS:
            self._due = self._times.decoding + _START_SECONDS
            self._release()
            return False
        return crew.is_ready()

    def _join(self) -> Crew:
        with _fork.LOCK:
            if self._crew is None:
                crew = Crew.join(helper_process.__name__, self.count, user := object())
                self._leave = finalizer = weakref.finalize(self, crew.leave, user)
                finalizer.atexit = False
                self._crew, self._used = crew, time.monotonic()
            return self._crew

    def _release(self) -> None:
        self._crew = None
        self._leave()

    def close(self) -> None:
        self.count = 0
        self._release()
        _forget_finished()

    def carry_out(
        self,
        plan: Plan,
        destinations: Sequence[Array],
        pool: Pool | None,
        beside: Callable[[], None],
    ) -> Plan:
        """Call `beside` while they work. Returns the plan of what is left undone.

        That is all of it for a destination that lies in no `SharedBuffer`.
        """
        self._used, crew = time.monotonic(), self._crew
        filled = sum(array.nbytes for array in destinations if buffer_of(array))
        bounds = plan.share_bounds(max(1, min(self.count, filled // SHARE_BYTES)))
        with _payload(plan, destinations, pool, self._times) as descriptors:
            answers = crew and descriptors and _send(crew, bounds, descriptors, destinations)
        beside()
        if not crew or not answers:
            return plan
        undone = np.ones(len(plan.requests), bool)
        for first, stop, fetching, decoding, busy in ANSWER.iter_unpack(_await(crew, answers)):
            undone[first:stop] = False
            self._times.fetching += fetching
            self._times.decoding += decoding
            self._times.helping += busy
        if undone.any():
            crew.replace_dead()
        else:
            crew.note_success()
        for folder, name, _ in plan.columns:
            if folder.versions is not None:
                folder.check(name)
        return plan._replace(requests=plan.requests[undone])


#: The pipe of each plan that helpers may still be at, with its arrays. They must outlive a caller
#: that is interrupted, or their memory would serve another batch while a helper writes to it.
_running: dict[io.FileIO, Sequence[Array]] = {}


def _send(
    crew: Crew, bounds: Sequence[int], descriptors: Sequence[int], arrays: Sequence[Array]
) -> io.FileIO | None:
    """Return the pipe that gets the answers. It hangs up once no helper holds a share."""
    with _fork.LOCK:  # A child that was forked here would keep the pipe from hanging up.
        _forget_finished()
        try:
            ends = os.pipe()
        except OSError:
            return None
        with _File(ends[1], "w") as theirs:
            _running[ours := _File(ends[0])] = arrays
            for first, stop in zip(bounds, bounds[1:], strict=False):
                crew.send(MESSAGE.pack(first, stop), [theirs.fileno(), *descriptors])
    return ours


def _forget_finished() -> None:
    for pipe in list(_running):
        if _has_hung_up(pipe, 0):
            _running.pop(pipe, None)


class _File(io.FileIO):
    """Closes when it is dropped, without a warning."""

    __del__ = io.FileIO.close  # Python code here could swallow Ctrl-C.


def _has_hung_up(pipe: io.FileIO, milliseconds: int) -> bool:
    poll = select.poll()
    poll.register(pipe, 0)
    return bool(poll.poll(milliseconds))


def _await(crew: Crew, pipe: io.FileIO) -> bytes:
    while not _has_hung_up(pipe, _POLL_MILLISECONDS):
        crew.replace_dead()
    _running.pop(pipe, None)
    return os.read(pipe.fileno(), ANSWER.size * MAX_PROCESSES)


@contextlib.contextmanager
def _payload(
    plan: Plan, destinations: Sequence[Array], pool: Pool | None, times: Times
) -> Iterator[list[int]]:
    """Yield the descriptors of a file with the plan and of the buffers; none if they are too many.

    What lies on a server is fetched here and put into that file, so helpers need no connection.
    """
    buffers, places = dict[int, int](), list[Destination | None]()
    for array in destinations:
        if (buffer := buffer_of(array)) is None:
            places.append(None)
            continue
        position = list(buffers).index(buffer.number) if buffer.number in buffers else len(buffers)
        buffers[buffer.number] = buffer.descriptor
        offset = array.ctypes.data - buffer.address
        places.append((position, buffer.number, buffer.size, offset, array.shape, array.dtype.str))
    try:
        file = _File(os.memfd_create("collector-plan"), "r+")
    except OSError:
        yield []
        return
    with file:
        folders = {column.folder for column in plan.columns}
        fetched, end = _fetch_into(file.fileno(), plan, folders, pool, times)

        def stand_in(folder: Folder) -> tuple[Any, ...]:
            if isinstance(folder, LocalFolder):
                return LocalFolder, (folder.path,)
            return Fetched, (fetched.get(folder, {}),)

        pickler = pickle.Pickler(pickled := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = copyreg.dispatch_table | {type(f): stand_in for f in folders}
        pickler.dump((plan, places))
        pickled.write(end.to_bytes(8, "little"))
        os.pwrite(file.fileno(), pickled.getbuffer(), end)
        yield [file.fileno(), *buffers.values()] if len(buffers) + 2 <= MOST_DESCRIPTORS else []


def _fetch_into(
    descriptor: int, plan: Plan, folders: set[Folder], pool: Pool | None, times: Times
) -> tuple[dict[Folder, dict[tuple[str, int], int]], int]:
    """Return where in the file each request to a server was put, and where the last one ends."""
    places: dict[Folder, dict[tuple[str, int], int]] = {
        folder: {} for folder in folders if not isinstance(folder, LocalFolder)
    }

    def fetch(folder: Folder, name: str, offset: int, size: int, at: int) -> None:
        began = time.perf_counter()
        if os.pwrite(descriptor, folder.read(name, offset, size), at) == size:
            places[folder][name, offset] = at
        times.add_fetching(time.perf_counter() - began)

    tasks, end = [], 0
    for offset, size, first, _ in plan.requests.tolist() if places else ():
        folder, name, _ = plan.columns[plan.blocks[first, COLUMN]]
        if folder in places:
            tasks.append(partial(fetch, folder, name, offset, size, end))
            end += size
    run_tasks(tasks, pool)
    return places, end
