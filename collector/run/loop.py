"""The loop that plays and records episodes, the same in the caller's process and in a worker."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium

from collector._autoreset import is_batched
from collector.envs.factory import make
from collector.errors import UsageError
from collector.record.buffer import EpisodeBuffer
from collector.record.layout import RowLayout
from collector.record.meter import Meter, meter_for
from collector.run.policy import Actor, Policy, PolicyEpisode
from collector.schema.records import Part
from collector.storage.folder import Folder
from collector.write.chunk import Chunk
from collector.write.publisher import Publisher

#: `advance` returns this often, so that the caller can report, change the policy or stop.
SLICE_SECONDS = 0.25


@dataclass(frozen=True, repr=False)
class CollectionSettings:
    """Everything about a collection that all of its workers share."""

    env: str | Callable[..., gymnasium.Env]
    env_options: dict[str, Any]
    envs: int
    batched: bool
    noise: float
    tags: dict[str, Any]
    episodes: int | None
    steps: int | None
    folder: Folder
    part_bytes: int
    #: Keyword arguments of `RowLayout` and of `Publisher`.
    layout: dict[str, Any]
    publishing: dict[str, Any]


class Totals(NamedTuple):
    """Finished episodes with the sum of their finite returns, and the steps of all episodes."""

    episodes: int = 0
    steps: int = 0
    reward: float = 0.0
    #: The finished episodes whose return is NaN or infinite.
    not_finite: int = 0

    def plus(self, other: "Totals") -> "Totals":
        return Totals(*(a + b for a, b in zip(self, other, strict=True)))  # type: ignore[arg-type]


def totals_of(part: Part) -> Totals:
    """What an episode adds to a collection, given its latest part."""
    finished = bool(part.last and (part.terminated or part.truncated))
    if finished and not math.isfinite(part.total_reward):
        return Totals(1, part.stop - 1, not_finite=1)
    return Totals(int(finished), part.stop - 1, part.total_reward if finished else 0.0)


class _ReportingPublisher(Publisher):
    """Tells which episodes have reached the folder.

    With `isolate`, the early parts of a long episode share no shard with other episodes, so that
    they can be removed if their worker dies.
    """

    def __init__(self, job: CollectionSettings, isolate: bool) -> None:
        super().__init__(job.folder, threads=1, **job.publishing)
        self._isolate, self._seal = isolate, False
        self._saved: deque[Part] = deque()
        self.report_published(lambda _, parts: self._saved.extend(p for p in parts if p.last))

    def enqueue(self, chunk: Chunk, **options: Any) -> None:
        if self._isolate and not chunk.parts[0].last and not chunk.number:
            self.flush()
            self._seal = True
        super().enqueue(chunk, **options)

    def wait_for_room(self) -> None:
        if self._seal:
            self.flush()
            self._seal = False
        super().wait_for_room()

    def pop_saved(self) -> list[Part]:
        """The last parts that were published since the call before."""
        return [self._saved.popleft() for _ in range(len(self._saved))]


class _Slot(PolicyEpisode):
    """One environment, and the episode that it is in."""

    def __init__(self, env: gymnasium.Env, buffer: EpisodeBuffer, meter: Meter | None) -> None:
        super().__init__(env.action_space, buffer.annotate_action)
        self.env, self.buffer, self.step = env, buffer, (meter or env).step


class Loop:
    """Steps `job.envs` environments in turn. They share one policy and one stream of shards."""

    def __init__(
        self, job: CollectionSettings, policy: Policy, version: int = 0, isolate: bool = False
    ) -> None:
        self._job = job
        self._idle: list[_Slot] = []
        self._running: list[_Slot] = []
        #: What has been played, and what of it is in the folder.
        self.episodes = self.steps = 0
        self.saved = Totals()
        #: Set from a signal handler or another thread to end `advance` after the current step.
        self.stopping = False
        #: How many of the next episodes to publish as soon as they end.
        self.eager = 0
        with contextlib.ExitStack() as cleanup:
            envs = [cleanup.enter_context(_build(job)) for _ in range(job.envs)]
            self._spaces = envs[0].observation_space, envs[0].action_space
            layout = RowLayout(*self._spaces, **job.layout)
            self.set_policy(policy, version)
            self._outbox = _ReportingPublisher(job, isolate)
            cleanup.callback(self._outbox.close)
            for env in envs:
                environment = layout.describe(env)
                buffer = EpisodeBuffer(
                    layout,
                    self._outbox,
                    environment,
                    keep_partial=job.episodes is None or job.steps is not None,
                    part_bytes=job.part_bytes,
                    late_annotations=False,
                )
                cleanup.callback(buffer.finish)
                self._idle.append(_Slot(env, buffer, meter_for(env, environment, buffer.describe)))
            self._first_buffer = self._idle[0].buffer
            self._cleanup = cleanup.pop_all()

    def set_policy(self, policy: Policy, version: int) -> None:
        job = self._job
        self._actor = Actor(policy, *self._spaces, job.batched, job.noise)
        self._metadata: dict[str, Any] = {"policy": self._actor.name, "policy_version": version}
        self._metadata |= ({"noise": job.noise} if job.noise else {}) | job.tags
        for slot in self._running:
            slot.buffer.tag({"last_policy_version": version})

    @property
    def running(self) -> int:
        return len(self._running)

    def advance(self, seeds: Iterator[int], limit: float = math.inf, more: bool = False) -> None:
        """Play for one slice of time, or until the seeds run out or `self.steps` is `limit`.

        With `more`, return as soon as an environment lacks a seed, since the caller has others.
        """
        deadline = time.monotonic() + SLICE_SECONDS
        idle, running, outbox = self._idle, self._running, self._outbox
        while (room := limit - self.steps) > 0 and not self.stopping:
            outbox.check()
            while idle and len(running) < room and (seed := next(seeds, None)) is not None:
                self._begin(idle[-1], seed)
                running.append(idle.pop())
            if not running or (more and idle and len(running) < room):
                return
            slots = running[: int(min(room, len(running)))]
            for slot, action in zip(slots, self._actor.act(slots), strict=True):
                buffer = slot.buffer
                stored = buffer.encode_action(action)
                result = slot.step(action)
                buffer.step(stored, *result)
                slot.observation = result[0]
                self.steps += 1
                if not buffer.running:
                    buffer.finish()
                    self.episodes += 1
                    running.remove(slot)
                    idle.append(slot)
                    if self.eager:
                        self.eager -= 1
                        outbox.flush()
            if time.monotonic() >= deadline:
                return

    def _begin(self, slot: _Slot, seed: int) -> None:
        observation, info = slot.env.reset(seed=seed)
        slot.buffer.begin(observation, info, seed, metadata=self._metadata)
        slot.begin(seed, observation)

    def pop_saved(self) -> list[int | None]:
        """Bring `saved` up to date, and return the seeds of the episodes that it gained."""
        parts = self._outbox.pop_saved()
        for part in parts:
            self.saved = self.saved.plus(totals_of(part))
        return [part.seed for part in parts]

    def close(self) -> None:
        """End the running episodes, publish everything, and close the environments."""
        self._cleanup.close()
        self._first_buffer.warn_of_unseen_keys()


def _build(job: CollectionSettings) -> gymnasium.Env:
    if isinstance(job.env, str):
        return make(job.env, **job.env_options)
    env = job.env(**job.env_options)
    if not isinstance(env, gymnasium.Env) or is_batched(env):
        raise UsageError(
            f"env must return one gymnasium.Env, got {type(env).__name__}. Use envs= for several, "
            f"CollectVectorDataset for a batched simulator, "
            f"or an adapter from collector.envs for old Gym and dm_env."
        )
    return env
