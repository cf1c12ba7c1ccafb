"""CollectVectorDataset: records a Gymnasium vector environment."""

import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from collector._autoreset import find_mode, reset_mask
from collector._types import Array, Arrays, PathOrUrl, StorageOptions
from collector.devices import host_copy
from collector.errors import CollectorWarning, UsageError
from collector.formats.frames.codec import Codecs
from collector.record.base import Recorder, storing
from collector.record.buffer import DEFAULT_BUFFER_BYTES
from collector.record.layout import ECHOES, FIRST_ROW, RowLayout
from collector.record.meter import meter_for
from collector.record.tracks import as_batch
from collector.record.vector import api
from collector.record.vector.batched import BatchedEnv, is_maniskill, is_simulator
from collector.record.vector.log import VectorLog
from collector.record.vector.rows import blank_like, scatter
from collector.schema.columns import HAS_OBSERVATION, blank
from collector.storage.folder import Folder
from collector.write.callbacks import OnEpisode
from collector.write.live import Live
from collector.write.publisher import DEFAULT_PART_BYTES, DEFAULT_SHARD_BYTES, Publisher


class CollectVectorDataset(Recorder, VectorWrapper):
    """Stores every episode of every sub-environment, and changes nothing that `envs` returns.

    In every autoreset mode an episode is stored as `CollectDataset` stores it: with its true final
    observation, and without the step that only resets. Its record has `metadata["env_index"]`, and
    a seed if a `reset` gave that sub-environment one of its own.

    `envs` may also be a simulator with `num_envs` and single spaces, as Isaac Lab's and mjlab's.
    If it resets within the step and gives no final observation, that row lacks `has_observation`.

    Args:
        autoreset_mode: "next_step", "same_step" or "disabled", if `envs` does not say.
        buffer_bytes: When the running episodes together outgrow this, the longest go in parts.
        on_episode: As for `CollectDataset`. Once `annotate` was used, calls come one step later.
        path, format, info_keys, exclude, dtypes, max_lengths, keep_partial, compression, codecs,
            shard_bytes, flush_seconds, part_bytes, block_rows, storage_options: As for
            `CollectDataset`.
    """

    _RECORDING = ("_log", "_publisher", "_meter")

    def __init__(
        self,
        envs: Any,
        path: PathOrUrl | Folder | None,
        format: str | None = None,
        *,
        autoreset_mode: AutoresetMode | str | None = None,
        info_keys: Iterable[str] = (),
        exclude: Iterable[str] = (),
        dtypes: Mapping[str, Any] | None = None,
        max_lengths: Mapping[str, int] | None = None,
        keep_partial: bool = True,
        on_episode: OnEpisode | None = None,
        compression: str | None = None,
        codecs: Codecs = None,
        shard_bytes: int = DEFAULT_SHARD_BYTES,
        flush_seconds: float | None = None,
        part_bytes: int = DEFAULT_PART_BYTES,
        buffer_bytes: int = DEFAULT_BUFFER_BYTES,
        block_rows: int | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if not isinstance(envs, VectorEnv) and is_simulator(envs):
            envs = BatchedEnv(envs, autoreset_mode)
        if not isinstance(envs, VectorEnv):
            raise UsageError(
                f"CollectVectorDataset wraps a gymnasium.vector.VectorEnv, or a batched simulator "
                f"with num_envs, single_observation_space and single_action_space; got "
                f"{type(envs).__name__}. If it is made of single environments, as "
                f"Stable-Baselines3's VecEnv is, wrap each in CollectDataset. Otherwise give its "
                f"steps to a StepWriter."
            )
        self.autoreset_mode = find_mode(envs, autoreset_mode)
        self._same_step = self.autoreset_mode is AutoresetMode.SAME_STEP
        self._disabled = self.autoreset_mode is AutoresetMode.DISABLED
        spaces = envs.single_observation_space, envs.single_action_space
        self._layout = RowLayout(
            *spaces,
            info_keys=info_keys,
            dtypes=dtypes,
            exclude=exclude,
            max_lengths=max_lengths,
            codecs=codecs,
        )
        self._publisher = None
        if path is not None:
            self._publisher = Publisher(
                path,
                format,
                compression=compression,
                codecs=codecs,
                shard_bytes=shard_bytes,
                flush_seconds=flush_seconds,
                block_rows=block_rows,
                storage_options=storage_options,
            )
        environment = self._layout.describe(api.made_from(envs))
        self._log = VectorLog(
            envs.num_envs,
            self._layout.plan,
            self._publisher,
            environment,
            on_episode=on_episode,
            keep_partial=keep_partial,
            part_bytes=part_bytes,
            buffer_bytes=buffer_bytes,
        )
        #: Rows in a batch. If fewer than environments, `info["env_id"]` says whose they are.
        self._count = envs.unwrapped.batch_size if api.is_atari(envs) else envs.num_envs  # type: ignore[attr-defined]
        self._in_turns = self._count < envs.num_envs
        #: The environments of the latest batch, and when they take turns, the actions of all.
        self._batch = self._log.everyone
        self._actions: Arrays = {}
        self._annotations: Arrays = {}
        #: The seeds of the episodes whose first rows have yet to come.
        self._seeds: dict[int, int | None] = {}
        self._never_reset = ~self._log.nobody
        #: The environments that are about to reset themselves, although `reset` just did.
        self._resetting: Array | None = None
        self._meter = meter_for(envs, environment, self._log.describe)
        self._of_simulator = not isinstance(envs.unwrapped, VectorEnv)
        self._of_maniskill = is_maniskill(envs.unwrapped)
        if self._same_step:
            api.protect_final_observations(envs)
        self._may_lack_finals = api.may_lack_finals(envs, autoreset_mode)
        #: Still true if the last step was interrupted, so that the log may lack it.
        self._stepping = False
        #: The `outline` of the last step's actions, if they were on a GPU.
        self._outline: Hashable = None
        # Last, or in Gymnasium 1.1 a wrapper that refuses its arguments would close `envs`.
        super().__init__(envs)

    def reset(
        self, *, seed: Any = None, options: dict[str, Any] | None = None, env_ids: Any = None
    ) -> Any:
        """Start new episodes, in all environments or in those of `options["reset_mask"]`.

        `env_ids` is for the simulators whose own `reset` takes it, as Isaac Lab's and mjlab's.
        """
        more = {} if env_ids is None else {"env_ids": env_ids}
        if not self._prepare():
            return self.env.reset(seed=seed, options=options, **more)
        log, mask = self._log, reset_mask({"env_idx": env_ids} if more else options, self.num_envs)
        seeds = api.reset_seeds(self.env, seed, mask)
        if (self._never_reset & mask).any():
            defaults = api.first_seeds(self.env)
            seeds = [
                given if given is not None else defaults[env] for env, given in enumerate(seeds)
            ]
        self._never_reset = self._never_reset & ~mask
        if api.forgets_resets(self.env) and log.starting.any():
            earlier = self._resetting
            self._resetting = log.starting if earlier is None else log.starting | earlier
        log.abandon(mask)
        observation, info = result = self.env.reset(seed=seed, options=options, **more)
        with log.lock:
            self._stepping = True
            batch = self._batch = self._envs_in_batch(info)
            self._seeds |= {env: seeds[env] for env in np.flatnonzero(mask).tolist()}
            if len(rows := np.flatnonzero(mask[batch])):
                self._begin(mask[batch], rows, self._leaves(observation), info)
            if self._layout.may_echo and mask.all():
                self._layout.check_echoes(observation, **FIRST_ROW)
            late = mask.copy()
            late[batch] = False
            log.set_state(log.starting | late, None if log.idle is None else log.idle & ~mask)
        for values in self._annotations.values():
            values[mask[batch]] = blank(values)
        self._stepping = False
        log.after_change()
        return result

    def step(self, actions: Any) -> Any:
        """Take and record a step. Actions that cannot be stored are refused before it is taken."""
        log, publisher = self._log, self._publisher
        if not self._records:
            return self.env.step(actions)
        if self._stepping or (publisher is not None and publisher.needs_check):
            self._prepare()
        outline = None
        if type(actions) is not np.ndarray and host_copy.is_on_gpu(actions):
            outline = host_copy.outline(actions)
            if outline == self._outline and log.may_take_later:
                return self._step_on_gpu(actions)
        if self._outline is not None:
            self._prepare()
        values = self._encoded_actions(actions)
        if self._annotations:
            values |= self._pop_annotations()
        self._stepping = True
        result = (self._meter or self.env).step(actions)
        self._take(values, result)
        self._outline = outline
        return result

    def _step_on_gpu(self, actions: Any) -> Any:
        """Take the step now, and record it once the GPU has done it."""
        log = self._log
        log.intake.check()
        sent, annotations = host_copy.HostCopy(actions), self._pop_annotations()
        self._stepping = True
        result = (self._meter or self.env).step(actions)
        info, keys = api.as_mapping(result[4]), self._layout.info_keys
        wanted = {
            k: v
            for k, v in info.items()
            if "final" in str(k) or str(k).lstrip("_") in keys or k in keys
        }
        got = host_copy.HostCopy((*result[:4], wanted))
        log.intake.make_room(size := sent.nbytes + got.nbytes)

        def take() -> None:
            self._take(self._encoded_actions(sent.result()) | annotations, got.result())

        log.take_later(take, size)
        self._stepping = False
        return result

    def _encoded_actions(self, actions: Any) -> Arrays:
        values = {}
        for track, leaf in zip(
            self._log.tracks.action, self._layout.action.leaves(actions, True), strict=True
        ):
            values[track.name] = track.encode(as_batch(track.name, leaf, self._count))
        return values

    def _pop_annotations(self) -> Arrays:
        annotations, self._annotations = self._annotations, {}
        return annotations

    def _take(self, values: Arrays, result: Any) -> None:
        log = self._log
        missed = log.idle is not None and log.idle[self._batch].any()
        with log.lock:
            self._record(values, *result)
        if not log.intake.is_running_here:
            self._stepping = False
        log.after_change()
        if missed:
            warnings.warn(
                "This step is not recorded for the environments that have no running episode. "
                "Call reset(), or wait for their next episodes.",
                CollectorWarning,
                stacklevel=3,
            )

    def annotate(self, **values: Any) -> None:
        """Store values, one for each environment, beside the observations just returned."""
        if self._prepare():
            self._log.annotate(values, self._batch)

    def annotate_action(self, **values: Any) -> None:
        """Store values, one for each environment, beside the actions that are about to be sent."""
        if not self._prepare():
            return
        with self._log.lock:
            self._annotations |= self._log.encode_annotations(values, self._count, of_action=True)

    def tag(self, which: Any = None, /, **metadata: Any) -> None:
        """Add JSON metadata to the episodes of the observations just returned.

        `which` narrows that to some environments: an index, a list of them, or a mask.
        """
        if self._prepare():
            self._log.tag(metadata, which)

    def flush(self, partial: bool = False) -> None:
        """Publish every finished episode; with `partial`, the running ones' rows so far too."""
        if self._records:
            self._log.flush(partial)
        if self._publisher:
            self._publisher.flush()

    def close(self, **kwargs: Any) -> None:
        """Publish everything and close the environments. If writing fails, `flush` tries again."""
        if not self._records:
            return super().close(**kwargs)
        try:
            self._log.finish()
        finally:
            try:
                if self._publisher:
                    self._publisher.close()
            finally:
                super().close(**kwargs)
        self._log.tracks.warn_of_unseen_keys()

    def __enter__(self) -> "CollectVectorDataset":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _attach(self, live: Live) -> None:
        self._log.show_to(live, storing(self._publisher))

    def _prepare(self) -> bool:
        """Returns whether this is the recorder itself, and not a deep copy."""
        if self._records:
            self._log.intake.wait()
            self._log.intake.check()
        if self._stepping and self._records:
            self._log.abandon(~self._log.nobody)
            self._stepping = False
        if self._publisher:
            self._publisher.check()
        return self._records

    def _envs_in_batch(self, info: Mapping[str, Any]) -> Array:
        return self._log.everyone[info["env_id"]] if self._in_turns else self._log.everyone

    def _leaves(self, observation: Any) -> list[Array]:
        tree = self._layout.observation
        if tree.is_leaf:
            return [as_batch(tree.name, observation, self._count)]
        return [
            as_batch(column.name, leaf, self._count)
            for column, leaf in zip(tree.columns, tree.leaves(observation, True), strict=True)
        ]

    def _record(
        self,
        values: Arrays,
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Any,
    ) -> None:
        log, layout, count = self._log, self._layout, self._count
        tracks, batch, first = log.tracks, self._batch, log.starting
        if self._in_turns:
            values, batch = self._actions_of_batch(values, info), self._batch
            first = first[batch]
        terminated = api.as_flags("terminated", terminated, count)
        truncated = api.as_flags("truncated", truncated, count)
        ended = terminated | truncated
        values["reward"] = tracks.reward.encode(as_batch("reward", reward, count))
        if self._resetting is not None:
            first, self._resetting = first | self._resetting, None
        leaves = self._leaves(observation)
        for track, leaf in zip(tracks.observation, leaves, strict=True):
            values[track.name] = track.encode(leaf)
        restarted = ended.nonzero()[0] if self._same_step and 1 in ended.tobytes() else None
        repeat: Sequence[str] = ()
        if restarted is not None:
            repeat = self._put_finals(values, leaves, api.as_mapping(info), ended, restarted)
        elif layout.info_keys:
            self._put_infos(values, info, np.ones(count, bool))
        if layout.may_echo:
            self._check_echoes(observation, values["reward"], first, terminated, ended)
        if tracks.columns is None:
            log.admit()
        seeds = self._pop_seeds(batch, first) if self._seeds else None
        log.append(batch, first, terminated, truncated, values, seeds, repeat)
        self._update_states(batch, first, ended)
        if restarted is not None:
            self._begin(ended, restarted, leaves, info)

    def _update_states(self, batch: Array, first: Array, ended: Array) -> None:
        """Note what the next step's row will mean for each environment in the batch."""
        log = self._log
        if log.idle is None and not self._in_turns and not self._disabled:
            log.starting = log.nobody if self._same_step else ended
            return
        starting, idle = log.starting.copy(), (log.nobody if log.idle is None else log.idle).copy()
        starting[batch] = ended & (not self._disabled and not self._same_step)
        idle[batch] = np.where(ended, self._disabled, idle[batch] & ~first)
        log.set_state(starting, idle)

    def _begin(self, mask: Array, rows: Array, leaves: list[Array], info: Any) -> None:
        """Log the batch's `rows`, which are those in `mask`, as the first of new episodes."""
        log, envs = self._log, self._batch[rows]
        values: Arrays = {}
        if self._layout.info_keys:
            self._put_infos(values, info, mask, stepping=False)
            values = {name: array[rows] for name, array in values.items()}
        for track, leaf in zip(log.tracks.observation, leaves, strict=True):
            values[track.name] = track.encode(leaf.take(rows, 0), stepping=False, copy=False)
        first, never = mask[rows], log.nobody[: len(rows)]
        seeds = self._pop_seeds(envs, first) if self._seeds else None
        log.append(envs, first, never, never, values, seeds)

    def _pop_seeds(self, envs: Array, first: Array) -> list[int | None]:
        return [
            self._seeds.pop(env, None) if begins else None
            for env, begins in zip(envs.tolist(), first.tolist(), strict=True)
        ]

    def _actions_of_batch(self, sent: Arrays, info: Mapping[str, Any]) -> Arrays:
        """Remember the actions of the last batch's environments, and return this batch's."""
        for name in self._actions.keys() - sent.keys():
            self._actions[name][self._batch] = blank(self._actions[name])
        for name, array in sent.items():
            if name not in self._actions:
                self._actions[name] = blank_like(array, self.num_envs)
            self._actions[name] = scatter(self._actions[name], self._batch, array)
        self._batch = self._envs_in_batch(info)
        return {name: array[self._batch] for name, array in self._actions.items()}

    def _put_finals(
        self,
        values: Arrays,
        leaves: list[Array],
        info: Any,
        ended: Array,
        rows: Array,
    ) -> list[str]:
        """Under same-step autoreset, put the old episodes' ends in place of the new starts.

        Returns the columns that must repeat the row before, for want of a final observation.
        """
        tree, tracks, finals = (
            self._layout.observation,
            self._log.tracks,
            api.final_observations(info),
        )
        if self._layout.info_keys and self._of_maniskill and "final_info" in info:
            # That has the step's infos of all environments, and `info` those of the partial reset.
            self._put_infos(values, info["final_info"], np.ones_like(ended))
        elif self._layout.info_keys:
            self._put_infos(values, info, ~ended)
            self._put_infos(values, info.get("final_info"), ended)
            for track in tracks.all if info.get("final_info") is None else ():
                if track.name.startswith("info/"):
                    tracks.lacks(track.name, "lacks_last")
        if finals is None and self._may_lack_finals:
            values[HAS_OBSERVATION] = tracks.encode_optional(HAS_OBSERVATION, ~ended, True)[1]
            return [track.name for track in tracks.observation]
        for track, final in zip(
            tracks.observation, api.final_leaves(tree, finals, rows, leaves), strict=True
        ):
            values[track.name] = scatter(values[track.name], rows, track.encode(final, copy=False))
        return []

    def _put_infos(self, values: Arrays, info: Any, mask: Array, stepping: bool = True) -> None:
        info, tracks = api.as_mapping(info), self._log.tracks
        for key in self._layout.info_keys:
            if key not in info:
                continue
            tracks.unseen.discard(key)
            if self._of_simulator:
                info = {**info, key: api.spread(info[key], len(mask))}
            for name, rows, leaf in api.info_leaves(info, key, mask):
                if (found := tracks.encode_info(name, leaf, stepping)) is None:
                    continue
                array = found[1]
                if len(array) < len(rows):
                    if name not in values:
                        values[name] = blank_like(array, len(rows))
                    array = scatter(values[name], rows, array)
                values[name] = array

    def _check_echoes(
        self,
        observation: Any,
        reward: Array,
        first: Array,
        terminated: Array,
        ended: Array,
    ) -> None:
        if ECHOES.isdisjoint(observation):
            return
        first = first | ended if self._same_step else first
        reward = reward.copy()
        reward[first] = 0
        flags = {"is_first": first, "is_last": ended & ~first, "is_terminal": terminated & ~first}
        self._layout.check_echoes(observation, reward=reward, **flags)
