"""The running episode of one environment, or of one agent."""

import contextlib
import operator
import struct
from collections.abc import Mapping
from typing import Any

from numpy import float64, int64, ndarray  # Looking these up in `np` on every step is measurable.

from collector import _args
from collector.errors import SchemaError, UsageError
from collector.record.episode import CurrentEpisode
from collector.record.layout import FIRST_ROW, RowLayout
from collector.record.short_episodes import SHORT_BYTES
from collector.record.trackset import TrackSet
from collector.schema.columns import DTYPES, HAS_OBSERVATION, Column
from collector.schema.environment import Environment
from collector.schema.values import as_metadata, flatten
from collector.write.callbacks import OnEpisode
from collector.write.lifecycle import Keep
from collector.write.publisher import DEFAULT_PART_BYTES, Publisher

#: For the running episodes of all environments or agents together.
DEFAULT_BUFFER_BYTES = 2**28
#: Stands for the observation of a last step that brought none.
UNOBSERVED = object()
_INT64 = DTYPES["int64"]
_pack_int64, _pack_float32 = struct.Struct("<q").pack, struct.Struct("<f").pack


class EpisodeBuffer(CurrentEpisode):
    """Checks the values of each step, and adds them to the tracks as a row."""

    def __init__(
        self,
        layout: RowLayout,
        publisher: Publisher | None,
        environment: Environment | None,
        *,
        on_episode: OnEpisode | None = None,
        keep_partial: bool = True,
        part_bytes: int = DEFAULT_PART_BYTES,
        late_annotations: bool = True,
    ) -> None:
        self._layout = layout
        self._part_bytes = _args.whole_number("part_bytes", part_bytes)
        tracks = TrackSet(layout.plan, publisher)
        self._observation, self._action, self._reward = (
            tracks.observation,
            tracks.action,
            tracks.reward,
        )
        self._part_rows = 2
        #: Whether a row is just one array, one action and a float32 reward.
        self._plain = False
        #: Below this row count, `step_env` may use `_fast_path`: what it needs for a plain row.
        self._plain_rows = 0
        self._fast_path: tuple[Any, ...] = ()
        super().__init__(tracks, publisher, environment, on_episode, keep_partial, late_annotations)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_plain_rows": 0}

    def limit(self, part_bytes: int) -> None:
        """Change `part_bytes`, from the next step on."""
        self._part_bytes, self._admitted, self._plain_rows = part_bytes, False, 0

    def begin(
        self,
        observation: Any,
        info: Mapping[str, Any],
        seed: int | None = None,
        group: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Start an episode with row 0, after finishing the one before."""
        if self.current:
            self.finish()
        self._seed = None if seed is None else operator.index(seed)
        self._group, self._metadata = group, dict(metadata) if metadata else {}
        layout = self._layout
        if self._plain_rows and self._live is None and type(observation) is ndarray:
            dtype, shape, _, observations, actions, rewards = self._fast_path
            is_small = type(observations.data) is bytearray
            if is_small and observation.dtype is dtype and observation.shape == shape:
                observations.data = bytearray(observation.tobytes())
                actions.data, rewards.data = bytearray(actions.stride), bytearray(4)
                self._rows, self.running, self.current = 1, True, True
                return
        try:
            self._put_observation(observation, False)
            if layout.may_echo:
                layout.check_echoes(observation, **FIRST_ROW)
            if layout.info_keys:
                self._put_infos(info, stepping=False)
            for track in self._action:
                track.resize(1)
            self._reward.resize(1)
            if self._live is not None:  # A loader orders episodes by their time, which begins now.
                self._before()
        except BaseException:
            self._forget()
            raise
        self._rows, self.running, self.current = 1, True, True

    def encode_action(self, action: Any) -> list[Any]:
        """Copy an action for `step`, before the environment can change it."""
        tree = self._layout.action
        if tree.is_leaf:
            return [self._action[0].encode(action)]
        return [t.encode(leaf) for t, leaf in zip(self._action, tree.leaves(action), strict=True)]

    def step_env(self, env: Any, action: Any) -> Any:
        """Return `env.step(action)` and add its row, as `step` does but faster for plain rows."""
        if self._rows >= self._plain_rows:
            copy, result = self.encode_action(action), env.step(action)
            self.step(copy, *_checked_result(result))
            return result
        dtype, shape, int_type, observations, actions, rewards = self._fast_path
        encoded = _pack_int64(action) if type(action) is int_type else actions.encode(action)
        observation, reward, terminated, truncated, info = result = env.step(action)
        if not (
            type(observation) is ndarray
            and observation.dtype is dtype
            and observation.shape == shape
            and (type(reward) is float or type(reward) is float64)
            and -3e38 < reward < 3e38
            and type(terminated) is bool is type(truncated)
            and self.running
        ):
            self.step([encoded], observation, reward, terminated, truncated, info)
            return result
        observations.data += observation.tobytes()
        actions.data += encoded
        rewards.data += _pack_float32(reward)
        if terminated or truncated:
            self._end(terminated, truncated)
        else:
            self._rows += 1
        return result

    def step(
        self,
        action: list[Any],
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any],
    ) -> None:
        """Add a row. If a value is refused, the episode is cut short before this step."""
        if not self.running:  # SIGTERM has ended the episode, while the environment was stepping.
            return
        full = self._rows >= self._part_rows
        if full:
            self._hand_over(Keep.NOTHING, partial=True)
        layout = self._layout
        try:
            if observation is UNOBSERVED:
                self._repeat_observation()
            else:
                self._put_observation(observation, True)
            if len(action) == 1:
                self._action[0].data += action[0]
            else:
                for track, encoded in zip(self._action, action, strict=True):
                    track.data += encoded
            encoded = self._reward.encode(reward)
            if not self._reward.data:
                self._reward.resize(self._rows)
            self._reward.data += encoded
            if type(terminated) is not bool or type(truncated) is not bool:
                terminated, truncated = (
                    _flag("terminated", terminated),
                    _flag("truncated", truncated),
                )
            if layout.may_echo and observation is not UNOBSERVED:
                ends = {"is_last": terminated or truncated, "is_terminal": terminated}
                layout.check_echoes(observation, reward=reward, is_first=0, **ends)
            if layout.info_keys:
                self._put_infos(info, stepping=True)
            if self._next_row:
                for track, encoded in self._next_row.items():
                    track.put(self._rows, encoded)
                self._next_row = {}
            if self.tracks.columns is not self._admitted:
                self._admit()
        except SchemaError:
            with contextlib.suppress(SchemaError):
                self.finish()
            raise
        self._plain_rows = self._part_rows if self._plain else 0
        if terminated or truncated:
            return self._end(terminated, truncated)
        self._last_chunk, self._rows = None, self._rows + 1
        if full:
            self.after_change()

    def annotate(self, values: Mapping[str, Any]) -> None:
        """Add values to the newest row."""
        self._require_episode("annotate")
        with self.lock:
            self._annotated, self._short_rows = True, 0
            encoded = self.tracks.encode_annotations(flatten(values), of_action=False)
        if self.tracks.columns is None:
            self._plain_rows = 0

        def put() -> None:
            for track, item in encoded.items():
                track.put(self._rows - 1, item)

        self._amend(put)

    def annotate_action(self, values: Mapping[str, Any]) -> None:
        """Add values to the row that the next step makes."""
        self._require_episode("annotate_action")
        with self.lock:
            self._plain_rows = self._short_rows = 0
            self._next_row |= self.tracks.encode_annotations(flatten(values), of_action=True)

    def tag(self, values: Mapping[str, Any]) -> None:
        self._require_episode("tag")
        metadata = as_metadata({**self._metadata, **values})
        self._amend(lambda: setattr(self, "_metadata", metadata))

    def warn_of_unseen_keys(self) -> None:
        self.tracks.warn_of_unseen_keys()

    def _require_episode(self, method: str) -> None:
        if not self.current:
            raise UsageError(f"{method}() needs an episode. Call it after reset().")

    def _put_observation(self, observation: Any, stepping: bool) -> None:
        tree = self._layout.observation
        if tree.is_leaf:
            track = self._observation[0]
            encoded = track.encode(observation, stepping)
            track.data += encoded
            return
        for track, leaf in zip(self._observation, tree.leaves(observation), strict=True):
            encoded = track.encode(leaf, stepping)
            track.data += encoded

    def _put_infos(self, info: Mapping[str, Any], stepping: bool) -> None:
        for key in self._layout.info_keys:
            if key in info:
                self.tracks.unseen.discard(key)
                value = info[key]
                items = flatten({key: value}) if isinstance(value, Mapping) else ((key, value),)
                for name, leaf in items:
                    if found := self.tracks.encode_info(f"info/{name}", leaf, stepping):
                        found[0].put(self._rows, found[1])

    def _repeat_observation(self) -> None:
        """Add the observation of the row before, and mark it as not observed."""
        for track in self._observation:
            if self._rows or self._last_chunk is None:
                track.data += track.data[len(track.data) - track.stride :]
            else:
                track.data += track.encode(self._last_chunk.arrays[track.name][-1])
        track, encoded = self.tracks.encode_optional(HAS_OBSERVATION, False, True)
        track.put(self._rows, encoded)

    def _admit(self) -> tuple[Column, ...]:
        columns = self._admitted = self.tracks.admit()
        self._part_rows = max(2, self._part_bytes // self.tracks.row_bytes)
        layout, reward = self._layout, self._reward
        self._plain = (
            layout.observation.is_leaf
            and layout.action.is_leaf
            and not layout.info_keys
            and not columns[0].text
            and reward.dtype is DTYPES["float32"]
            and reward.shape == ()
        )
        if self._plain:
            observations, actions = self._observation[0], self._action[0]
            int_type = int64 if actions.dtype is _INT64 and not actions.shape else None
            self._fast_path = (
                observations.dtype,
                observations.shape,
                int_type,
                observations,
                actions,
                reward,
            )
        publisher, self._short_rows = self._publisher, 0
        is_only_stored = self._callbacks is None and self._live is None
        shares_shards = publisher and publisher.format.many_episodes and publisher.delay
        if self._plain and len(columns) == 3 and is_only_stored and shares_shards:
            self._short_columns, self._short_rows = columns, SHORT_BYTES // self.tracks.row_bytes
        return columns


def _checked_result(result: Any) -> Any:
    if len(result) != 5:
        raise UsageError(
            f"step returned {len(result)} values, not Gymnasium's 5. Wrap an old Gym environment "
            f"in collector.envs.OldGymWrapper."
        )
    return result


def _flag(name: str, value: Any) -> bool:
    array = _args.to_numpy(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise SchemaError(f"The step's {name!r} must be one bool, got {value!r}.")
    return bool(array.item())
