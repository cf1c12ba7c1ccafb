"""A collection from its start to its end, in the caller's thread or in the background."""

import atexit
import contextlib
import itertools
import math
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from collector import _sigterm
from collector._args import counted
from collector._types import Progress
from collector.errors import CollectorWarning, UsageError
from collector.run.dispatcher import Dispatcher, PackedPolicy
from collector.run.loop import CollectionSettings, Loop, Totals
from collector.run.policy import Policy, policy_name
from collector.run.seeds import episode_seeds, open_new_shards
from collector.workers.pool import check_shared, open_workers
from collector.workers.protocol import pack


class Collection:
    """What `collect` returns. Its counts are of what this collection has put in the folder so far.

    As a context manager it stops at the end of the block.
    """

    def __init__(self, job: CollectionSettings, seed: int, progress: Progress | None) -> None:
        #: The seed that the episodes' seeds follow from, also if it was drawn at random.
        self.seed = seed
        self._job, self._progress = job, progress
        self._source: Loop | Dispatcher | None = None
        self._cleanup = contextlib.ExitStack()
        self._ended = threading.Event()
        self._error: BaseException | None = None

    @property
    def episodes(self) -> int:
        """Finished episodes: those that the environment terminated or truncated."""
        return self._saved.episodes

    @property
    def steps(self) -> int:
        """The steps of all episodes, those that were cut short included."""
        return self._saved.steps

    @property
    def mean_return(self) -> float:
        """Over the finished episodes with a finite return; NaN while there is none."""
        saved = self._saved
        if saved.not_finite:
            warnings.warn(
                f"mean_return leaves out {counted(saved.not_finite, 'episode')} in "
                f"{self._job.folder.path} whose return is NaN or infinite. Check the rewards.",
                CollectorWarning,
                stacklevel=2,
            )
        count = saved.episodes - saved.not_finite
        return saved.reward / count if count else math.nan

    @property
    def worker_deaths(self) -> int:
        return self._source.deaths if isinstance(self._source, Dispatcher) else 0

    @property
    def running(self) -> bool:
        return not self._ended.is_set()

    def set_policy(self, policy: Policy) -> int:
        """Send the workers a copy of `policy` as it is now, and return its `policy_version`.

        They switch within about a quarter of a second, in mid-episode too. If the collection has
        failed, this raises its error; if it has ended, nothing happens.
        """
        self._raise_failure()
        if not isinstance(source := self._source, Dispatcher):
            raise UsageError("set_policy needs a collection with background=True.")
        source.policy = _packed(policy, source.policy.version + 1)
        return source.policy.version

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for the end, and raise any failure. False if `timeout` seconds pass first."""
        if not self._ended.wait(timeout):
            return False
        _sigterm.hold()
        atexit.unregister(self._stop_at_exit)
        self._cleanup.close()
        self._raise_failure()
        return True

    def stop(self) -> None:
        """End now, keeping every finished episode, and wait for the workers to exit."""
        self._ask_to_stop()
        self.wait()

    def __enter__(self) -> "Collection":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def __repr__(self) -> str:
        counts = f"episodes={self.episodes}, steps={self.steps}, running={self.running}"
        return f"Collection({self._job.folder.path!r}, {counts})"

    # What follows is for `collect`.

    @property
    def _saved(self) -> Totals:
        return Totals() if self._source is None else self._source.saved

    def _raise_failure(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _stop_at_exit(self, owner: int) -> None:
        if os.getpid() == owner:  # A forked child has neither the workers nor the thread.
            self.stop()

    def _ask_to_stop(self) -> None:
        if self._source is not None:
            self._source.stopping = True

    def _stop_after_sigterm(self) -> None:
        """The workers must be done first: a container's other processes end with its first."""
        if not self._ended.wait(_sigterm.STEP_SECONDS) and isinstance(self._source, Dispatcher):
            self._source.terminate_workers()
        self.stop()

    def _end(self) -> None:
        self._ended.set()
        _sigterm.release(self)

    def _unused_seeds(self, old_shards: set[str]) -> Iterator[int]:
        shards = open_new_shards(self._job.folder, old_shards)
        return episode_seeds(self.seed, {part.seed for shard in shards for part in shard.parts})

    def _show(self, source: Loop | Dispatcher) -> None:
        job = self._job
        if self._progress is not None and job.steps is not None:
            self._progress(source.steps, job.steps)
        elif self._progress is not None:
            self._progress(source.episodes, job.episodes)

    def _run_here(self, policy: Policy) -> None:
        job = self._job
        seeds = itertools.islice(self._unused_seeds(set()), job.episodes)
        self._source = loop = Loop(job, policy)
        with _interrupts_deferred(self._ask_to_stop), contextlib.closing(loop):
            while not (loop.stopping or loop.episodes == job.episodes or loop.steps == job.steps):
                loop.advance(seeds, job.steps or math.inf)
                loop.pop_saved()
                self._show(loop)
        loop.pop_saved()
        self._ended.set()

    def _run_on_workers(
        self,
        policy: Policy,
        workers: int | None,
        ray: str | None,
        ray_options: Mapping[str, Any] | None,
        background: bool,
    ) -> None:
        job, packed = self._job, _packed(policy, 0)
        check_shared(job.folder)
        old_shards: set[str] = set()
        seeds = self._unused_seeds(old_shards)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(_sigterm.hold)
            cleanup.callback(self._end)
            group = cleanup.enter_context(
                contextlib.closing(open_workers(workers, ray, ray_options))
            )
            if ray is not None:
                job.folder.create()  # A node that cannot see it then refuses to collect.
            self._source = source = Dispatcher(job, packed, seeds, old_shards, group, bool(ray))
            _sigterm.guard(self, Collection._stop_after_sigterm, Collection._ask_to_stop)
            if background:
                self._cleanup = cleanup.pop_all()
                atexit.register(self._stop_at_exit, os.getpid())
                threading.Thread(
                    target=self._run_in_background,
                    args=(source,),
                    name="collector-run",
                    daemon=True,
                ).start()
                return
            with _interrupts_deferred(self._ask_to_stop):
                self._drive(source)

    def _drive(self, source: Dispatcher) -> None:
        try:
            while source.advance():
                self._show(source)
        except Exception:  # From `progress`, say. The workers still publish what they have.
            source.stopping = True
            with contextlib.suppress(Exception):
                while source.advance():
                    pass
            raise

    def _run_in_background(self, source: Dispatcher) -> None:
        try:
            self._drive(source)
        except BaseException as error:
            self._error = error
        finally:
            self._end()


def start_collection(
    job: CollectionSettings,
    seed: int,
    progress: Progress | None,
    policy: Policy,
    workers: int | None,
    ray: str | None,
    ray_options: Mapping[str, Any] | None,
    background: bool,
) -> Collection:
    """Return once it has ended, unless it runs in the `background`."""
    collection = Collection(job, seed, progress)
    if workers is None and ray is None and not background and not ray_options:
        collection._run_here(policy)
    else:
        collection._run_on_workers(policy, workers, ray, ray_options, background)
    return collection


def _packed(policy: Policy, version: int) -> PackedPolicy:
    policy_name(policy)
    return PackedPolicy(version, pack(policy, "The policy"))


@contextlib.contextmanager
def _interrupts_deferred(stop: Callable[[], None]) -> Iterator[None]:
    """Turn the first Ctrl-C into a call of `stop`, and raise it when the block has ended.

    So with the `SystemExit` that the handler of `ray.init` makes of SIGTERM.
    """
    caught: list[int] = []
    deferred: dict[int, Any] = {}

    def handler(kind: int, frame: object) -> None:
        if caught:
            deferred[kind](kind, frame)
        caught.append(kind)
        stop()

    if threading.current_thread() is threading.main_thread():
        for kind in (signal.SIGINT, signal.SIGTERM):
            installed = signal.getsignal(kind)
            of_ray = str(getattr(installed, "__module__", "")).startswith("ray.")
            if installed is signal.default_int_handler or of_ray:
                deferred[kind] = signal.signal(kind, handler)
    try:
        yield
    finally:
        for number, before in deferred.items():
            signal.signal(number, before)
    if caught:
        deferred[caught[0]](caught[0], None)
