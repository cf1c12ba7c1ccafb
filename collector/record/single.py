"""CollectDataset: records one Gymnasium environment."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from collector._autoreset import is_batched, resets_in_next_step
from collector._types import PathOrUrl, StorageOptions
from collector.errors import CollectorWarning, UsageError
from collector.formats.frames.codec import Codecs
from collector.record.base import Recorder, recording_threads, storing
from collector.record.buffer import EpisodeBuffer
from collector.record.layout import RowLayout
from collector.record.meter import meter_for
from collector.storage.folder import Folder
from collector.write.callbacks import OnEpisode
from collector.write.live import Live
from collector.write.publisher import DEFAULT_PART_BYTES, DEFAULT_SHARD_BYTES, Publisher


class CollectDataset(Recorder, gymnasium.Wrapper):
    """Stores every episode of `env` in a folder, and changes nothing that `env` returns.

    T steps make T+1 rows: row 0 holds the observation from `reset` with a zero action and reward,
    and row t the action that caused observation t, with its reward.

    Args:
        path: A folder or URL. None stores nothing, and only calls `on_episode`.
        info_keys: Keys of `info` to store as `info/<key>`; zeros in the rows that lack them.
        exclude: Columns of the observation or action to leave out, such as "arm/mesh".
        max_lengths: By name, the length to which a Sequence or Graph is padded.
        keep_partial: Whether to keep an episode that an early `reset` or `close` cuts short.
        on_episode: Called with each stored episode, and with `record=` if it has that parameter.
            For an episode that used `annotate`, the call waits for `reset`, `flush` or `close`.
        format, compression, codecs, dtypes, shard_bytes, flush_seconds, part_bytes, block_rows,
            storage_options: As for `Writer`.
    """

    _RECORDING = ("_buffer", "_publisher", "_promise", "_meter")

    def __init__(
        self,
        env: gymnasium.Env,
        path: PathOrUrl | Folder | None,
        format: str | None = None,
        *,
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
        block_rows: int | None = None,
        storage_options: StorageOptions = None,
    ) -> None:
        if not isinstance(env, gymnasium.Env):
            raise UsageError(
                f"CollectDataset wraps a gymnasium.Env, got {type(env).__name__}. Use "
                f"CollectVectorDataset for vector environments, CollectParallelDataset for several "
                f"agents, or an adapter from collector.envs for old Gym and dm_env."
            )
        if is_batched(env):
            raise UsageError(
                f"{type(env.unwrapped).__name__} steps a batch of environments (it has num_envs). "
                f"Record it with CollectVectorDataset."
            )
        super().__init__(env)
        spaces = env.observation_space, env.action_space
        layout = RowLayout(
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
                threads=recording_threads(codecs),
                storage_options=storage_options,
            )
        environment = layout.describe(env)
        self._buffer = EpisodeBuffer(
            layout,
            self._publisher,
            environment,
            on_episode=on_episode,
            keep_partial=keep_partial,
            part_bytes=part_bytes,
        )
        self._meter = meter_for(env, environment, self._buffer.describe)
        self._promise: Callable[[], Any] | None = None
        self._autoreset = resets_in_next_step(env)

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The wrapped environment's: making it again must not start a second recording."""
        return self.env.spec

    def reset(
        self,
        *,
        seed: int | None = None,
        options: dict[str, Any] | None = None,
        blocking: bool = True,
    ) -> Any:
        """Start an episode. `blocking=False` passes to an `Async` environment, as in `step`."""
        buffer, publisher = self._buffer, self._publisher
        env: Any = self.env
        if not self._records:
            return env.reset(
                seed=seed, options=options, **({} if blocking else {"blocking": False})
            )
        if self._promise is not None or (publisher is not None and publisher.needs_check):
            self._prepare()
        buffer.before_reset()
        if not blocking:
            promise = env.reset(seed=seed, options=options, blocking=False)
            return self._defer(promise, functools.partial(buffer.begin, seed=seed))
        result = env.reset(seed=seed, options=options)
        buffer.begin(result[0], result[1], seed)
        return result

    def step(self, action: Any, blocking: bool = True) -> Any:
        """Take and record a step. An action that cannot be stored is refused before it is taken."""
        buffer, publisher = self._buffer, self._publisher
        if self._promise is not None or (publisher is not None and publisher.needs_check):
            self._prepare()
        if not (self._records and buffer.running):
            return self._step_unrecorded(action, {} if blocking else {"blocking": False})
        try:
            if blocking:
                return buffer.step_env(self._meter or self.env, action)
            record = functools.partial(buffer.step, buffer.encode_action(action))
            env: Any = self.env
            return self._defer(env.step(action, blocking=False), record)
        except KeyboardInterrupt:  # The step may have been taken, so no row may follow this gap.
            buffer.finish()
            raise

    def annotate(self, **values: Any) -> None:
        """Store values beside the observation just returned, the first and last included."""
        if self._prepare():
            self._buffer.annotate(values)

    def annotate_action(self, **values: Any) -> None:
        """Store values beside the action that is about to be sent."""
        if self._prepare():
            self._buffer.annotate_action(values)

    def tag(self, **metadata: Any) -> None:
        """Add JSON metadata to the episode that the last `reset` began, even if it has ended."""
        if self._prepare():
            self._buffer.tag(metadata)

    def flush(self, partial: bool = False) -> None:
        """Publish every finished episode; with `partial`, the running one's rows so far too."""
        self._resolve()
        if self._records:
            self._buffer.flush(partial)
        if self._publisher:
            self._publisher.flush()

    def close(self) -> None:
        """Publish everything and close the environment. If writing fails, `flush` tries again."""
        if not self._records:
            return super().close()
        try:
            try:
                self._resolve()
            finally:
                self._buffer.finish()
        finally:
            try:
                if self._publisher:
                    self._publisher.close()
            finally:
                super().close()
        self._buffer.warn_of_unseen_keys()

    def _step_unrecorded(self, action: Any, kwargs: dict[str, Any]) -> Any:
        resets = self._autoreset is not None and self._autoreset.autoreset and not kwargs
        result = self.env.step(action, **kwargs)
        if not self._records:
            return result
        if resets:
            self._buffer.begin(result[0], result[4])
            return result
        warnings.warn(
            "This step is not recorded, because no episode is running: call reset() first. If the "
            "environment resets itself, put CollectDataset inside the wrapper that does so.",
            CollectorWarning,
            stacklevel=3,
        )
        return result

    def _defer(self, promise: Callable[[], Any], record: Callable[..., None]) -> Callable[[], Any]:
        """Return a promise that records its result once, whoever waits for it first."""

        def recorded() -> Any:
            first = self._promise is recorded
            try:
                result = promise()
            except Exception:
                if first:
                    self._promise = None
                raise
            if first:
                self._promise = None
                record(*result)
            return result

        self._promise = recorded
        return recorded

    def _resolve(self) -> None:
        if self._promise is not None:
            self._promise()

    def _prepare(self) -> bool:
        """Returns whether this is the recorder itself, and not a deep copy."""
        self._resolve()
        if self._publisher:
            self._publisher.check()
        return self._records

    def _attach(self, live: Live) -> None:
        self._buffer.show_to(live, storing(self._publisher))
