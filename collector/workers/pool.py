"""An ordered `map` over local processes or a Ray cluster."""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from collector import _args, _cores
from collector.errors import UsageError, WorkerError
from collector.workers.group import Answer, WorkerGroup
from collector.workers.processes import ProcessWorkers, can_start_processes
from collector.workers.protocol import State

if TYPE_CHECKING:
    from collector.storage.folder import Folder

Task = TypeVar("Task")
Result = TypeVar("Result")
#: For each worker, how many tasks may be started beyond the one whose result is awaited.
_LOOKAHEAD = 16
_POLL_SECONDS = 0.2
MOST_PROCESSES, MOST_ACTORS = 1024, 100_000
#: A process takes about as long to start as to convert or check this many decoded bytes.
WORKER_BYTES = 2**28
_LEAST_UNASKED, _MOST_UNASKED = 4, 32


def open_workers(
    workers: int | None, ray: str | None, ray_options: Mapping[str, Any] | None = None
) -> WorkerGroup:
    most = MOST_PROCESSES if ray is None else MOST_ACTORS
    workers = None if workers is None else _args.whole_number("workers", workers, maximum=most)
    if ray is not None:
        from collector.workers.ray_actors import RayWorkers

        return RayWorkers(ray, workers, ray_options or {})
    if ray_options:
        raise UsageError("Options for Ray's actors need a cluster. Name one with ray.")
    return ProcessWorkers(workers or 1)


def unasked_workers(size: int, folders: Iterable[Folder]) -> int | None:
    """How many processes pay for a job on `size` bytes in these folders; None if threads do.

    Threads stop gaining at about four cores. A server's limits are left to the user's choice.
    """
    count = min(_cores.cores_of_rank(), size // WORKER_BYTES, _MOST_UNASKED)
    is_local = all(folder.concurrency == 1 and "://" not in folder.path for folder in folders)
    return count if count >= _LEAST_UNASKED and is_local and can_start_processes() else None


def check_shared(folder: Folder) -> None:
    """Refuse a folder that each worker would have its own copy of."""
    if folder.path.startswith("memory://"):
        raise UsageError(
            f"{folder.path} exists only in this process, so workers cannot use it. Use a folder on "
            f"a disk or in an object store."
        )


class WorkerPool:
    """Workers start when there are tasks for them, and are kept from one `map` to the next."""

    def __init__(self, group: WorkerGroup, retries: int) -> None:
        self._group, self._retries = group, retries
        self._idle: list[int] = []
        self._failed_starts = 0
        #: The number of workers.
        self.size = group.size

    def map(self, function: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
        """Yield `function(task)` for each task, in order. One `map` runs at a time.

        A task whose worker dies is run again, so it must be safe to repeat. An error of the library
        is raised as it is, in its task's turn, and any other as a WorkerError.
        """
        group, numbered = self._group, enumerate(tasks)
        waiting: deque[tuple[int, Task]] = deque()
        running: dict[int, tuple[int, Task]] = {}
        done: dict[int, Answer] = {}
        deaths: Counter[int] = Counter()
        taken = given = 0
        try:
            while True:
                while len(waiting) < self.size and taken - given < _LOOKAHEAD * self.size:
                    if (item := next(numbered, None)) is None:
                        break
                    waiting.append(item)
                    taken += 1
                while waiting and self._idle:
                    group.call(self._idle[-1], _apply, function, waiting[0][1])
                    running[self._idle.pop()] = waiting.popleft()
                while waiting and len(group.busy) < min(self.size, len(running) + len(waiting)):
                    group.add_worker()
                if given == taken:
                    return
                for answer in group.wait(0 if given in done else _POLL_SECONDS):
                    item = running.pop(answer.worker, None)
                    self._note(answer, starting=item is None)
                    if item is not None and answer.death is None:
                        done[item[0]] = answer
                    elif item is not None:
                        deaths[item[0]] += 1
                        if deaths[item[0]] > self._retries:
                            raise gave_up(f"on task {item[0] + 1}", deaths[item[0]], answer)
                        waiting.appendleft(item)
                if given in done:
                    answer, given = done.pop(given), given + 1
                    if answer.error is not None:
                        raise answer.error
                    yield answer.value
        finally:
            for worker in running.keys() & group.busy:
                group.remove_worker(worker)

    def _note(self, answer: Answer, starting: bool) -> None:
        if answer.death is None:
            self._idle.append(answer.worker)
            self._failed_starts = 0
        elif starting:
            self._failed_starts += 1
            if self._failed_starts >= 3 * self.size:
                raise gave_up("while starting", self._failed_starts, answer)


def _apply(state: State, function: Callable[[Task], Result], task: Task) -> Result:
    return function(task)


def gave_up(when: str, count: int, last: Answer) -> WorkerError:
    return WorkerError(
        f"{_args.counted(count, 'worker')} died {when} ({last.death}). If memory ran out, use "
        f"fewer workers."
    )


@contextlib.contextmanager
def open_pool(
    workers: int | None, ray: str | None = None, folders: Iterable[Folder] = (), *, retries: int = 2
) -> Iterator[WorkerPool | None]:
    """Yield a pool of local processes or of Ray actors; None if both arguments are None.

    On Ray, `workers` defaults to the cluster's CPUs. They must be able to reach `folders`. A task
    may lose `retries` workers before that is a WorkerError. No worker outlives the block.
    """
    if workers is None and ray is None:
        yield None
        return
    for folder in folders:
        check_shared(folder)
    with contextlib.closing(open_workers(workers, ray)) as group:
        yield WorkerPool(group, retries)
