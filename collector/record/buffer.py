"""The running episode of one environment, or of one agent."""

import contextlib
import operator
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy import float64, int64, ndarray  # Looking these up in `np` on every step is measurable.

from collector import _args, _fork
from collector.dataset.write.draft import Chunk
from collector.dataset.write.parts import Stored
from collector.dataset.write.publisher import DEFAULT_PART_BYTES, Publisher
from collector.errors import SchemaError, UsageError
from collector.record.episode_end import OnEpisode, call_back, finish_at_exit, wants_record
from collector.record.layout import FIRST_ROW, RowLayout
from collector.record.tracks import Track
from collector.record.trackset import TrackSet
from collector.schema import records
from collector.schema.columns import DTYPES, HAS_OBSERVATION, Column
from collector.schema.environment import Environment
from collector.schema.records import Ending
from collector.schema.values import as_metadata, flatten

#: For the running episodes of all environments or agents together.
DEFAULT_BUFFER_BYTES = 2**28
#: Stands for the observation of a last step that brought none.
UNOBSERVED = object()
CUT_SHORT: Ending = (False, False)
_INT64 = DTYPES["int64"]
_pack_int64, _pack_float32 = struct.Struct("<q").pack, struct.Struct("<f").pack


class EpisodeBuffer:
    """Collects rows, and hands them to a publisher at the episode's end or when they grow large.

    An episode is current from `begin` to the next `begin`, so its last row can still be annotated
    after it was handed over. The buffer then takes it back, or else stores a revision of that row.
    """

    def __init__(
        self,
        layout: RowLayout,
        publisher: Publisher | None,
        environment: Environment | None,
        *,
        on_episode: OnEpisode | None = None,
        keep_partial: bool = True,
        part_bytes: int = DEFAULT_PART_BYTES,
    ) -> None:
        self._layout, self._publisher, self._environment = layout, publisher, environment
        self._on_episode, self._keep_partial = on_episode, keep_partial
        self._wants_record = wants_record(on_episode)
        self._part_bytes = _args.whole_number("part_bytes", part_bytes)
        tracks = self.tracks = TrackSet(layout, publisher)
        self._observation, self._action = tracks.observation, tracks.action
        self._reward, self._tracks = tracks.reward, tracks.all
        #: The columns that `_part_rows` was worked out for.
        self._sized: object = False
        self._part_rows = 2
        #: Whether a row is just one array, one action and a float32 reward.
        self._plain = False
        #: Below this row count, the fast path applies.
        self._plain_rows = 0
        self._fast_path: tuple[Any, ...] = ()
        self._spare_ids: list[str] = []
        #: Whether `step` may be called, and whether the episode may be annotated and tagged.
        self.running = self.current = False
        self._forget()
        self._register()

    def limit(self, part_bytes: int) -> None:
        """Change `part_bytes`, from the next step on."""
        self._part_bytes, self._sized, self._plain_rows = part_bytes, False, 0

    def _register(self) -> None:
        _fork.watch(self)
        finish_at_exit(self)

    def _forget(self) -> None:
        # The tracks hold the `_rows` rows after those of `_stored`, which is None before any part.
        # These go before the ending, or Ctrl-C could leave a finished episode looking cut short.
        self._rows = 0
        self._stored: Stored | None = None
        self.running = self.current = self._annotated = self._called_back = False
        self._ending: Ending | None = None
        self._sent: Chunk | None = None
        self._before_sent: Stored | None = None
        self._for_callback: list[Chunk] = []
        self._next_row: dict[Track, Any] = {}
        self._inherited_rows = -1
        for track in self._tracks:
            if track.data:
                track.clear()

    def _after_fork(self) -> None:
        """The original stores what it has. A copy stores the episode only if it goes on with it."""
        if self._stored or not self.running:
            self._forget()
        self._inherited_rows, self._spare_ids = self._rows, []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plain_rows": 0, "_sent": None, "_for_callback": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._after_fork()
        self._register()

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
        try:
            self._put_observation(observation, False)
            if layout.may_echo:
                layout.check_echoes(observation, **FIRST_ROW)
            if layout.info_keys:
                self._put_infos(info, stepping=False)
        except SchemaError:
            self._forget()
            raise
        for track in self._action:
            track.resize(1)
        self._reward.resize(1)
        self._rows = 1
        self.running = self.current = True

    def encode_action(self, action: Any) -> list[Any]:
        """Copy an action for `step`, before the environment can change it."""
        tree = self._layout.action
        if tree.is_leaf:
            return [self._action[0].encode(action)]
        return [t.encode(leaf) for t, leaf in zip(self._action, tree.leaves(action), strict=True)]

    def take(self, env: Any, action: Any) -> Any:
        """Return `env.step(action)` and add its row, as `step` does but faster for plain rows."""
        if self._rows >= self._plain_rows:
            copy, result = self.encode_action(action), env.step(action)
            self.step(copy, *_five(result))
            return result
        dtype, shape, integer, frames, actions, rewards = self._fast_path
        encoded = _pack_int64(action) if type(action) is integer else actions.encode(action)
        observation, reward, terminated, truncated, info = result = env.step(action)
        if not (
            type(observation) is ndarray
            and observation.dtype is dtype
            and observation.shape == shape
            and (type(reward) is float or type(reward) is float64)
            and -3e38 < reward < 3e38
            and type(terminated) is bool is type(truncated)
        ):
            self.step([encoded], observation, reward, terminated, truncated, info)
            return result
        frames.data += observation.tobytes()
        actions.data += encoded
        rewards.data += _pack_float32(reward)
        self._rows += 1
        if terminated or truncated:
            self._end(terminated, truncated)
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
        full = self._rows >= self._part_rows
        if full:
            self._send()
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
            if self.tracks.columns is not self._sized:
                self._admit()
        except SchemaError:
            with contextlib.suppress(SchemaError):
                self.finish()
            raise
        self._rows += 1
        self._sent, self._plain_rows = None, self._part_rows if self._plain else 0
        if terminated or truncated:
            self._end(terminated, truncated)
        elif full:
            self._wait_for_room()

    def _end(self, terminated: bool, truncated: bool) -> None:
        self._ending, self.running = (terminated, truncated), False
        self._send(True)
        if self._publisher is not None:
            self._publisher.wait_for_room()
        if self._for_callback and not self._annotated:
            self._call_back()

    def annotate(self, values: Mapping[str, Any]) -> None:
        """Add values to the newest row."""
        self._require_episode("annotate")
        encoded = self.tracks.encode_annotations(flatten(values), of_action=False)
        self._annotated = True
        if self.tracks.columns is None:
            self._plain_rows = 0
        with self._amending():
            for track, item in encoded.items():
                track.put(self._rows - 1, item)

    def annotate_action(self, values: Mapping[str, Any]) -> None:
        """Add values to the row that the next step makes."""
        self._require_episode("annotate_action")
        self._plain_rows = 0
        self._next_row |= self.tracks.encode_annotations(flatten(values), of_action=True)

    def tag(self, values: Mapping[str, Any]) -> None:
        self._require_episode("tag")
        metadata = as_metadata({**self._metadata, **values})
        with self._amending():
            self._metadata = metadata

    def flush(self, partial: bool) -> None:
        """Queue what there is: with `partial`, the rows of the running episode too."""
        if self.running and partial and self._publisher and self._rows and self._has_own_step():
            self._send()
        if self._for_callback and not self.running:
            self._call_back()

    def finish(self) -> None:
        """End the current episode: one that is still running is cut short."""
        try:
            # Parts that are already stored cannot be dropped, so their episode is closed.
            keep = self._keep_partial or (self._stored and self._publisher)
            if self._ending is None and keep and self._has_own_step():
                self._reopen()
                self._ending = CUT_SHORT
            if self._ending is not None and self._rows:
                self._send()
            elif self._sent is not None and self._publisher:
                self._publisher.release(self._sent)
            if self._for_callback and self._ending is not None:
                self._call_back()
        finally:
            self._forget()

    def warn_of_unseen_keys(self) -> None:
        self.tracks.warn_of_unseen_keys()

    def _has_own_step(self) -> bool:
        rows = self._rows + (self._stored.rows if self._stored else 0)
        return rows > 1 and rows != self._inherited_rows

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
                    track, encoded = self.tracks.encode_optional(f"info/{name}", leaf, stepping)
                    track.put(self._rows, encoded)

    def _repeat_observation(self) -> None:
        for track in self._observation:
            if self._rows or self._sent is None:
                track.data += track.data[len(track.data) - track.stride :]
            else:
                track.data += track.encode(self._sent.arrays[track.name][-1])
        track, encoded = self.tracks.encode_optional(HAS_OBSERVATION, False, True)
        track.put(self._rows, encoded)

    def _admit(self) -> tuple[Column, ...]:
        columns = self._sized = self.tracks.admit()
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
            frames, actions = self._observation[0], self._action[0]
            integer = int64 if actions.dtype is _INT64 and not actions.shape else None
            self._fast_path = (frames.dtype, frames.shape, integer, frames, actions, reward)
        return columns

    def _wait_for_room(self) -> None:
        if self._publisher:
            self._publisher.wait_for_room()

    def _send(self, hold: bool = False) -> None:
        """Hand over the buffered rows. Until they are queued, nothing is changed or lost."""
        columns, rows = self.tracks.columns or self._admit(), self._rows
        arrays = {}
        for track in self._tracks:
            arrays[track.name] = track.rows(rows)
        if (before := self._stored) is None:
            self._spare_ids = self._spare_ids or records.new_ids(64)
            origin = self._spare_ids.pop(), records.now(), self._seed, self._group
            before = self._stored = Stored(*origin, self._environment)
        part, after = before.add(arrays["reward"], self._metadata, self._ending)
        chunk = Chunk(columns, arrays, [part])
        if self._publisher is not None:
            self._publisher.enqueue(chunk, hold=hold)
        # One statement, so that Ctrl-C comes before it or after.
        self._sent, self._before_sent, self._stored, self._rows = chunk, before, after, 0
        for track in self._tracks:
            track.clear()
        if self._on_episode is not None and not self._called_back:
            self._for_callback.append(chunk)

    @contextlib.contextmanager
    def _amending(self) -> Iterator[None]:
        """Put the newest row back into the tracks; send it again if its episode has ended."""
        self._reopen()
        yield
        if self._ending is not None:
            self._send(hold=True)
            self._wait_for_room()

    def _reopen(self) -> None:
        chunk = self._sent
        if self._rows or chunk is None or self._stored is None:
            return
        try:
            if self._publisher is None or self._publisher.retract(chunk):
                rows, before = chunk.parts[0].rows, self._before_sent
            else:
                rows, before = 1, self._stored.without_last_row()
            for track in self._tracks:
                stored = chunk.arrays.get(track.name)
                track.restore(None if stored is None else stored[-rows:])
            self._sent, self._stored, self._rows = None, before, rows
        except BaseException:  # Ctrl-C must not cost the chunk. If it is stored twice, one counts.
            if self._publisher:
                self._publisher.enqueue(Chunk(chunk.columns, chunk.arrays, chunk.parts))
            for track in self._tracks:
                track.clear()
            raise

    def _call_back(self) -> None:
        chunks, self._for_callback, self._called_back = self._for_callback, [], True
        if self._on_episode is not None:
            call_back(self._on_episode, self._wants_record, chunks)


def _five(result: Any) -> Any:
    if len(result) != 5:
        raise UsageError(
            f"step returned {len(result)} values, not Gymnasium's 5. Wrap an old Gym environment "
            f"in collector.envs.OldGymWrapper."
        )
    return result


def _flag(name: str, value: Any) -> bool:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise SchemaError(f"The step's {name!r} must be one bool, got {value!r}.")
    return bool(array.item())
