"""Hands seeds and steps to workers, and keeps the count exact when they die.

A worker gets a little work with each call, and returns what it has not begun. It reports an episode
as saved only once that is in the folder. Of the others, after a death, only the folder can tell.
"""

import math
import pickle
import warnings
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from collector.errors import CollectorWarning, NotFoundError, UsageError
from collector.index.joining import StoredPart, stored_parts
from collector.run.loop import CollectionSettings, Loop, Totals, totals_of
from collector.run.seeds import open_new_shards
from collector.storage.local import LocalFolder
from collector.workers.group import Answer, WorkerGroup
from collector.workers.pool import gave_up
from collector.workers.protocol import State, pack

_POLL_SECONDS = 0.1
#: A dead worker's successor publishes its first episodes one by one, so that an environment which
#: crashes more often than shards are published still makes progress.
_EAGER_EPISODES = 16


class PackedPolicy(NamedTuple):
    version: int
    pickled: bytes


class _Report(NamedTuple):
    """A worker's counts since its start, and the seeds that this call left over or saw saved."""

    episodes: int
    steps: int
    running: int
    saved: Totals
    saved_seeds: list[int | None]
    unused_seeds: list[int]


def _build(state: State, pickled: bytes, policy: PackedPolicy, eager: int, remote: bool) -> None:
    job: CollectionSettings = pickle.loads(pickled)
    if remote and isinstance(job.folder, LocalFolder):
        try:
            job.folder.names()
        except NotFoundError:
            raise UsageError(
                f"A node of the Ray cluster does not see {job.folder.path}. Collect into a folder "
                f"that every node has mounted, or into a URL such as s3://bucket/run."
            ) from None
    loop = Loop(job, pickle.loads(policy.pickled), policy.version, job.episodes is not None)
    state["loop"], loop.eager = loop, eager


def _advance(
    state: State, seeds: list[int], limit: float, more: bool, policy: PackedPolicy | None
) -> _Report:
    loop: Loop = state["loop"]
    if policy is not None:
        loop.set_policy(pickle.loads(policy.pickled), policy.version)
    remaining = iter(seeds)
    loop.advance(remaining, limit, more)
    return _report(loop, list(remaining))


def _close(state: State) -> _Report:
    loop: Loop = state.pop("loop")
    loop.close()
    return _report(loop, [])


def _report(loop: Loop, unused: list[int]) -> _Report:
    saved_seeds = loop.pop_saved()
    return _Report(loop.episodes, loop.steps, loop.running, loop.saved, saved_seeds, unused)


@dataclass
class _WorkerState:
    """What the driver knows of one living worker."""

    phase: Literal["starting", "building", "playing", "closing"] = "starting"
    version: int = 0
    episodes: int = 0
    steps: int = 0
    running: int = 0
    saved: Totals = Totals()
    #: Seeds that the worker was given, and has neither returned nor reported as saved.
    unsaved: set[int] = field(default_factory=set)
    #: What the call in progress may use, and how many seeds the call before it used.
    assigned_seeds: int = 0
    assigned_steps: int = 0
    seeds_used: int = 0


class Dispatcher:
    """Call `advance` until it returns False. Only `policy` and `stopping` may be set meanwhile."""

    def __init__(
        self,
        job: CollectionSettings,
        policy: PackedPolicy,
        seeds: Iterator[int],
        old_shards: set[str],
        group: WorkerGroup,
        remote: bool,
    ) -> None:
        self._job, self._group, self._remote = job, group, remote
        self._pickled = pack(job, "The environment or one of its options")
        self._size = min(group.size, job.episodes or group.size, job.steps or group.size)
        self._seeds, self._old_shards = seeds, old_shards
        self._returned: deque[int] = deque()
        self._workers: dict[int, _WorkerState] = {}
        #: What the workers that have ended left in the folder.
        self._of_ended_workers = Totals()
        self._deaths_without_progress = self._steps_at_last_death = 0
        self._error: Exception | None = None
        self.policy, self.stopping, self.deaths = policy, False, 0
        #: Counts for other threads to read: what has been played, and what is in the folder.
        self.episodes = self.steps = 0
        self.saved = Totals()

    def advance(self) -> bool:
        """Give idle workers their next call, and take in answers. Raises once all have ended."""
        job, group = self._job, self._group
        ending = self.stopping or self.episodes == job.episodes or self.steps == job.steps
        while not ending and len(self._workers) < self._size:
            self._workers[group.add_worker()] = _WorkerState()
        free_seeds, free_steps = self._unassigned()
        for worker, state in list(self._workers.items()):
            if ending and state.phase in ("starting", "building"):
                self._stop_worker(worker)
            elif worker in group.busy:
                continue
            elif ending:
                state.phase = "closing"
                group.call(worker, _close)
            elif state.phase == "starting":
                state.phase, state.version = "building", (policy := self.policy).version
                eager = _EAGER_EPISODES if self.deaths else 0
                group.call(worker, _build, self._pickled, policy, eager, self._remote)
            else:
                self._assign(worker, state, free_seeds, free_steps)
                free_seeds -= state.assigned_seeds
                free_steps -= state.assigned_steps
        if not self._workers:
            if self._error is not None:
                raise self._error
            return False
        answers = group.wait(_POLL_SECONDS)
        for answer in answers:
            if answer.death is None:
                self._note_answer(answer)
        if dead := [answer for answer in answers if answer.death is not None]:
            self._handle_deaths(dead)
        self._count()
        return True

    def terminate_workers(self) -> None:
        """Have the workers save and end in mid-step. Any thread may call this."""
        self._group.terminate()

    def _count(self) -> None:
        states, saved = self._workers.values(), self._of_ended_workers
        self.episodes = saved.episodes + sum(state.episodes for state in states)
        self.steps = saved.steps + sum(state.steps for state in states)
        for state in states:
            saved = saved.plus(state.saved)
        self.saved = saved

    def _unassigned(self) -> tuple[float, float]:
        job, states = self._job, self._workers.values()
        seeds = self.episodes + sum(state.running + state.assigned_seeds for state in states)
        steps = self.steps + sum(state.assigned_steps for state in states)
        return (job.episodes or math.inf) - seeds, (job.steps or math.inf) - steps

    def _assign(
        self, worker: int, state: _WorkerState, free_seeds: float, free_steps: float
    ) -> None:
        """Assign enough seeds for one slice of time, but no more than a fair share of the rest."""
        job = self._job
        if job.episodes is not None:
            share = math.ceil((job.episodes - self.episodes) / self._size)
            free_seeds = max(0, min(free_seeds, share - state.running))
        count = int(min(free_seeds, max(1, job.envs - state.running, 2 * state.seeds_used)))
        if free_steps <= 0 or not (count or state.running):
            return
        limit = math.inf
        if job.steps is not None:
            state.assigned_steps = math.ceil(free_steps / self._size)
            limit = state.steps + state.assigned_steps
        seeds = [
            self._returned.popleft() if self._returned else next(self._seeds) for _ in range(count)
        ]
        state.unsaved.update(seeds)
        policy = self.policy
        changed = None if policy.version == state.version else policy
        state.assigned_seeds, state.version = count, policy.version
        self._group.call(worker, _advance, seeds, limit, count < free_seeds, changed)

    def _note_answer(self, answer: Answer) -> None:
        state = self._workers[answer.worker]
        if answer.error is not None:
            self._fail(answer.error)
        elif state.phase == "building":
            state.phase = "playing"
        elif state.phase != "starting":
            report: _Report = answer.value
            state.episodes, state.steps = report.episodes, report.steps
            state.running, state.saved = report.running, report.saved
            state.unsaved.difference_update(report.saved_seeds, report.unused_seeds)
            state.seeds_used = state.assigned_seeds - len(report.unused_seeds)
            state.assigned_seeds = state.assigned_steps = 0
            self._returned.extendleft(reversed(report.unused_seeds))
        if state.phase == "closing":
            self._stop_worker(answer.worker)

    def _fail(self, error: Exception) -> None:
        """The other workers first publish what they have."""
        self._error, self.stopping = self._error or error, True

    def _stop_worker(self, worker: int) -> None:
        self._group.remove_worker(worker)
        self._of_ended_workers = self._of_ended_workers.plus(self._workers.pop(worker).saved)

    def _handle_deaths(self, dead: list[Answer]) -> None:
        unsaved: set[int] = set()
        for answer in dead:
            state = self._workers.pop(answer.worker)
            self._of_ended_workers = self._of_ended_workers.plus(state.saved)
            unsaved |= state.unsaved
        if unsaved:
            self._recount(unsaved)
        self._count()
        if self.saved.steps > self._steps_at_last_death:
            self._deaths_without_progress, self._steps_at_last_death = 0, self.saved.steps
        self._deaths_without_progress += len(dead)
        self.deaths += len(dead)
        if self._deaths_without_progress >= 3 * self._size:
            self._fail(
                gave_up("with no episode saved in between", self._deaths_without_progress, dead[-1])
            )
        elif not self.stopping:
            message = f"A worker died ({dead[-1].death}). Another takes over what it had not saved."
            warnings.warn(message, CollectorWarning, stacklevel=2)

    def _recount(self, unsaved: set[int]) -> None:
        """Count what the folder holds of these seeds, and take back the others."""
        found: dict[int, list[StoredPart]] = defaultdict(list)
        for shard in open_new_shards(self._job.folder, set(self._old_shards)):
            for stored in stored_parts(shard):
                if stored.part.seed in unsaved:
                    found[stored.part.seed].append(stored)
        for seed, parts in found.items():
            parts.sort(key=lambda stored: stored.part.stop, reverse=True)
            latest = parts[0].part
            if latest.last or self._job.episodes is None:
                self._of_ended_workers = self._of_ended_workers.plus(totals_of(latest))
                unsaved.remove(seed)
                continue
            # It is played again from its start. Going backwards never leaves a gap.
            for _, shard, _, _ in parts:
                if any(part.id != latest.id for part in shard.parts):
                    break  # Housekeeping has joined it to others, so it stays, unfinished.
                shard.folder.remove(shard.name)
        self._returned.extendleft(sorted(unsaved, reverse=True))
