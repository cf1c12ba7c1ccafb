"""Workers on a Ray cluster."""

import contextlib
import os
import time
import warnings
from collections.abc import Mapping
from typing import Any

from collector.errors import CollectorWarning, WorkerError
from collector.workers.group import THREAD_VARIABLES, WorkerGroup
from collector.workers.protocol import State, serve
from collector.workers.ray_cluster import actor_class, cause_of_death, connected

#: With no worker running for so long, there is a warning and then an error. Autoscaling is slow.
_WARN_SECONDS, _GIVE_UP_SECONDS = 30.0, 600.0


class CollectorWorker:
    def __init__(self) -> None:
        self._state: State = {}
        for name in THREAD_VARIABLES:  # Ray sets the first to the actor's CPUs.
            os.environ.setdefault(name, os.environ.get(THREAD_VARIABLES[0], "1"))

    def serve(self, request: bytes) -> bytes:
        return serve(self._state, request)


class RayWorkers(WorkerGroup):
    """One actor of one CPU for each worker. Without a `size`, as many as the cluster has CPUs."""

    def __init__(self, address: str, size: int | None, options: Mapping[str, Any]) -> None:
        with contextlib.ExitStack() as cleanup:
            self._ray = ray = cleanup.enter_context(connected(address, size or 1))
            self._options = {"num_cpus": 1, **options}
            self._kind = actor_class(CollectorWorker, self._options)
            fitting = ray.cluster_resources().get("CPU", 1) // (self._options["num_cpus"] or 1)
            super().__init__(size or max(1, int(fitting)))
            self._cleanup = cleanup.pop_all()
        self._actors: dict[int, Any] = {}
        self._calls: dict[int, Any] = {}
        self._started: set[int] = set()
        self._waiting_since: float | None = None
        self._has_warned = False

    def _start(self, worker: int) -> None:
        self._actors[worker] = self._kind.remote()

    def _send(self, worker: int, request: bytes) -> None:
        self._calls[worker] = self._actors[worker].serve.remote(request)

    def _receive(self, timeout: float) -> dict[int, bytes | str]:
        ray, workers = self._ray, {call: worker for worker, call in self._calls.items()}
        if not workers:
            time.sleep(timeout)
            return {}
        replies: dict[int, bytes | str] = {}
        if ray.wait(list(workers), timeout=timeout)[0]:
            for call in ray.wait(list(workers), num_returns=len(workers), timeout=0)[0]:
                worker = workers[call]
                del self._calls[worker]
                try:
                    replies[worker] = ray.get(call)
                    self._started.add(worker)
                except ray.exceptions.RayError as error:
                    replies[worker] = cause_of_death(error)
        self._check_for_room()
        return replies

    def _check_for_room(self) -> None:
        if self._started:
            self._waiting_since = None
            return
        self._waiting_since = self._waiting_since or time.monotonic()
        waited = time.monotonic() - self._waiting_since
        message = (
            f"The Ray cluster has started no worker in {waited:.0f} s. Each needs "
            f"{self._options['num_cpus']} free CPU, and any other resource that was asked for: see "
            f"`ray status`."
        )
        if waited > _GIVE_UP_SECONDS:
            raise WorkerError(message)
        if waited > _WARN_SECONDS and not self._has_warned:
            self._has_warned = True
            warnings.warn(message, CollectorWarning, stacklevel=2)

    def _stop(self, worker: int, gently: bool) -> None:
        self._calls.pop(worker, None)
        self._started.discard(worker)
        actor = self._actors.pop(worker)
        if self._ray.is_initialized():  # Otherwise the call would start a cluster.
            self._ray.kill(actor)

    def close(self) -> None:
        with self._cleanup:
            for worker in list(self._actors):
                self.remove_worker(worker)
