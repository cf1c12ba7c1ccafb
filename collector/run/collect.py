"""`collect`: from an environment's name to a folder of episodes."""

import contextlib
import itertools
import math
import numbers
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import gymnasium

from collector import _checks
from collector.dataset.publisher import (
    DEFAULT_FLUSH_SECONDS,
    DEFAULT_PART_BYTES,
    DEFAULT_SHARD_BYTES,
)
from collector.errors import UsageError
from collector.run.loop import Job, Loop, Totals
from collector.run.policy import Policy, policy_name
from collector.run.seeds import episode_seeds, open_new_shards
from collector.schema.columns import is_action
from collector.schema.values import as_metadata
from collector.storage.folder import Folder, Location, StorageOptions
from collector.storage.locate import locate

Progress = Callable[[int, int | None], None]


def collect(
    env: str | Callable[..., gymnasium.Env],
    path: Location | Folder,
    format: str | None = None,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    env_options: Mapping[str, Any] | None = None,
    envs: int = 1,
    policy: Policy = None,
    batched: bool = False,
    noise: float = 0.0,
    progress: Progress | None = None,
    tags: Mapping[str, Any] | None = None,
    info_keys: Iterable[str] = (),
    exclude: Iterable[str] = (),
    dtypes: Mapping[str, Any] | None = None,
    compression: str | None = None,
    shard_bytes: int = DEFAULT_SHARD_BYTES,
    flush_seconds: float = DEFAULT_FLUSH_SECONDS,
    part_bytes: int = DEFAULT_PART_BYTES,
    storage_options: StorageOptions = None,
) -> Totals:
    """Add episodes to a folder, each from a seed that no episode there has."""
    if not isinstance(env, str) and not callable(env):
        raise UsageError(f"env must be a descriptor or a function, got {env!r}.")
    if episodes is None and steps is None:
        raise UsageError("Say how much to collect, with episodes or steps.")
    if not isinstance(noise, numbers.Real) or not 0 <= noise < math.inf:
        raise UsageError(f"noise must be a number of 0 or more, got {noise!r}.")
    if any(map(is_action, dtypes or ())):
        raise UsageError("dtypes cannot change the actions: rounded ones would not replay.")
    policy_name(policy)
    seed = int.from_bytes(os.urandom(4), "big") if seed is None else seed
    job = Job(
        env=env,
        env_options=dict(env_options or {}),
        envs=_checks.whole_number("envs", envs),
        batched=batched,
        noise=float(noise),
        tags=as_metadata(tags or {}),
        episodes=None if episodes is None else _checks.whole_number("episodes", episodes),
        steps=None if steps is None else _checks.whole_number("steps", steps),
        folder=locate(path, storage_options),
        part_bytes=part_bytes,
        layout={"info_keys": info_keys, "exclude": exclude, "dtypes": dtypes},
        publishing={
            "format": format,
            "compression": compression,
            "shard_bytes": shard_bytes,
            "flush_seconds": flush_seconds,
        },
    )
    used = {part.seed for shard in open_new_shards(job.folder, set()) for part in shard.parts}
    seeds = itertools.islice(
        episode_seeds(_checks.whole_number("seed", seed, 0), used), job.episodes
    )
    loop = Loop(job, policy)
    with _interrupts_deferred(lambda: setattr(loop, "stopping", True)), contextlib.closing(loop):
        while loop.episodes != job.episodes and loop.steps != job.steps and not loop.stopping:
            loop.advance(seeds, job.steps or math.inf)
            loop.take_saved()
            if progress:
                progress(*((loop.steps, job.steps) if job.steps else (loop.episodes, job.episodes)))
    loop.take_saved()
    return loop.saved


@contextlib.contextmanager
def _interrupts_deferred(stop: Callable[[], None]) -> Iterator[None]:
    """Turn the first Ctrl-C into a call of `stop`, and raise it when the block has ended."""
    caught = []

    def handler(*details: Any) -> None:
        if caught:
            raise KeyboardInterrupt
        caught.append(True)
        stop()

    kinds = [signal.SIGINT, signal.SIGTERM]
    ours = [kind for kind in kinds if signal.getsignal(kind) is signal.default_int_handler]
    if threading.current_thread() is not threading.main_thread():
        ours = []
    for kind in ours:
        signal.signal(kind, handler)
    try:
        yield
    finally:
        for kind in ours:
            signal.signal(kind, signal.default_int_handler)
    if caught:
        raise KeyboardInterrupt
