"""`collect`: from an environment's name to a folder of episodes."""

import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gymnasium

from collector import _args
from collector._types import PathOrUrl, Progress, StorageOptions
from collector.errors import UsageError
from collector.formats.frames.codec import Codecs, chosen_codecs
from collector.formats.registry import format_named
from collector.record.layout import checked_lengths
from collector.run.collection import Collection, start_collection
from collector.run.loop import CollectionSettings
from collector.run.policy import Policy, policy_name
from collector.schema.columns import is_action
from collector.schema.values import as_metadata, chosen_dtypes
from collector.storage.folder import Folder
from collector.storage.locate import locate
from collector.write.publisher import (
    DEFAULT_PART_BYTES,
    DEFAULT_SHARD_BYTES,
    default_flush_seconds,
)


def collect(
    env: str | Callable[..., gymnasium.Env],
    path: PathOrUrl | Folder,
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
    workers: int | None = None,
    ray: str | None = None,
    ray_options: Mapping[str, Any] | None = None,
    background: bool = False,
    progress: Progress | None = None,
    tags: Mapping[str, Any] | None = None,
    info_keys: Iterable[str] = (),
    exclude: Iterable[str] = (),
    dtypes: Mapping[str, Any] | None = None,
    max_lengths: Mapping[str, int] | None = None,
    compression: str | None = None,
    codecs: Codecs = None,
    shard_bytes: int = DEFAULT_SHARD_BYTES,
    flush_seconds: float | None = None,
    part_bytes: int = DEFAULT_PART_BYTES,
    storage_options: StorageOptions = None,
) -> Collection:
    """Add episodes to a folder, each from a seed of its own that no episode there has.

    Ctrl-C, SIGTERM and errors keep every finished episode. A worker that dies is replaced.

    Args:
        env: A descriptor for `collector.envs.make`, or a function that returns an environment.
            Either gets `env_options` as keyword arguments.
        episodes: Add exactly so many finished episodes.
        steps: Add exactly so many steps, and cut short the episodes that are running then. With
            `episodes` too, the first to be reached counts.
        seed: Decides the episodes' seeds, whatever `envs` and `workers` are. None draws one.
        envs: The environments that each process steps in turn.
        policy: A function from an observation to an action, a class whose instance is one, or
            "module:callable" for either; None acts at random. It also gets those of `rng`,
            `memory`, `annotate` and `action_space` that it has a parameter for.
        batched: Call the policy once a step, with the observations of a process's `envs` stacked.
        noise: The deviation of Gaussian noise on continuous actions, which are then clipped to
            their bounds; for discrete ones, the probability of a random action.
        workers: The processes to collect in. None is this one, or with `ray` one for each CPU.
        ray: The address of a Ray cluster; "local" starts one. `ray_options` go to its actors.
        background: Return at once, and collect on workers until the limit, if any, or `stop()`.
        progress: Called with the episodes done and wanted, or the steps if `steps` is given.
        tags: JSON metadata for every episode.
        format, info_keys, exclude, dtypes, max_lengths, compression, codecs, shard_bytes,
            flush_seconds, part_bytes, storage_options: As for `CollectDataset`.
    """
    if not isinstance(env, str) and not callable(env):
        raise UsageError(
            f"env must be a descriptor such as 'CartPole-v1', or a function that returns an "
            f"environment, got {env!r}. To record an environment that you step, use CollectDataset."
        )
    if episodes is None and steps is None and not background:
        raise UsageError("Say how much to collect, with episodes or steps.")
    folder = locate(path, storage_options)
    flush_seconds = default_flush_seconds(folder) if flush_seconds is None else flush_seconds
    for name, number in (("noise", noise), ("flush_seconds", flush_seconds)):
        if not isinstance(number, numbers.Real) or not 0 <= number < math.inf:
            raise UsageError(f"{name} must be a number of 0 or more, got {number!r}.")
    mappings = {"env_options": env_options, "ray_options": ray_options, "tags": tags}
    for name, mapping in mappings.items():
        if not isinstance(mapping, Mapping | None):
            raise UsageError(f"{name} must be a dict, got {type(mapping).__name__}.")
    if any(map(is_action, chosen_dtypes(dtypes))):
        raise UsageError("dtypes cannot change the actions here: rounded ones would not replay.")
    if format is not None:
        format_named(format).codec(compression)
    policy_name(policy)
    job = CollectionSettings(
        env=env,
        env_options=dict(env_options or {}),
        envs=_args.whole_number("envs", envs, 1, _args.MAX_ENVS),
        batched=batched,
        noise=float(noise),
        tags=as_metadata(tags or {}),
        episodes=None if episodes is None else _args.whole_number("episodes", episodes),
        steps=None if steps is None else _args.whole_number("steps", steps),
        folder=folder,
        part_bytes=_args.whole_number("part_bytes", part_bytes),
        layout={
            "info_keys": _args.names("info_keys", info_keys),
            "exclude": _args.names("exclude", exclude),
            "dtypes": dtypes,
            "codecs": codecs,
            "max_lengths": checked_lengths(max_lengths),
        },
        publishing={
            "format": format,
            "compression": compression,
            "codecs": chosen_codecs(codecs),
            "shard_bytes": shard_bytes,
            "flush_seconds": flush_seconds,
        },
    )
    seed = int.from_bytes(os.urandom(4), "big") if seed is None else seed
    seed = _args.whole_number("seed", seed, 0)
    return start_collection(job, seed, progress, policy, workers, ray, ray_options, background)
