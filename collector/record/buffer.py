"""The running episode of one environment, or of one agent."""

import contextlib
import operator
import struct
import threading
from collections.abc import Callable, Mapping
from typing import Any

from numpy import float64, int64, ndarray  # Looking these up in `np` on every step is measurable.

from collector import _args, _fork
from collector._threads import uninterrupted
from collector.dataset.live import Live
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
        tracks = self.tracks = TrackSet(layout.plan, publisher)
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
        self._register()
        self._forget()

    def limit(self, part_bytes: int) -> None:
        """Change `part_bytes`, from the next step on."""
        self._part_bytes, self._sized, self._plain_rows = part_bytes, False, 0

    def _register(self) -> None:
        #: Keeps a loader's thread out while rows move. Adding a row needs no lock.
        self._lock = threading.RLock()
        self._live: Live | None = None
        _fork.watch(self)
        finish_at_exit(self)

    def _forget(self) -> None:
        # The tracks hold the `_rows` rows after those of `_stored`, which is None before any part.
        # These go before the ending, or Ctrl-C could leave a finished episode looking cut short.
        self._rows = self._shown = 0
        self._stored: Stored | None = None
        #: The id and the time of an episode that a loader saw before any part was stored.
        self._origin: Stored | None = None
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
        self._lock, self._live, self._origin = threading.RLock(), None, None
        if self._stored or not self.running:
            self._forget()
        self._inherited_rows, self._spare_ids = self._rows, []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_plain_rows": 0, "_sent": None, "_lock": None, "_for_callback": []}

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
            for track in self._action:
                track.resize(1)
            self._reward.resize(1)
            if self._live is not None:
                self._origin = self._new_origin()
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
        self._plain_rows = self._part_rows if self._plain else 0
        if terminated or truncated:
            return self._end(terminated, truncated)
        self._sent, self._rows = None, self._rows + 1
        if full:
            self._wait_for_room()

    def _end(self, terminated: bool, truncated: bool) -> None:
        self._rows, self._ending, self.running = self._rows + 1, (terminated, truncated), False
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

        def put() -> None:
            for track, item in encoded.items():
                track.put(self._rows - 1, item)

        self._amend(put)

    def annotate_action(self, values: Mapping[str, Any]) -> None:
        """Add values to the row that the next step makes."""
        self._require_episode("annotate_action")
        self._plain_rows = 0
        self._next_row |= self.tracks.encode_annotations(flatten(values), of_action=True)

    def tag(self, values: Mapping[str, Any]) -> None:
        self._require_episode("tag")
        metadata = as_metadata({**self._metadata, **values})
        self._amend(lambda: setattr(self, "_metadata", metadata))

    def flush(self, partial: bool) -> None:
        """Queue what there is: with `partial`, the rows of the running episode too."""
        if self.running and partial and self._publisher and self._has_own_step():
            uninterrupted(lambda: self._send() if self._rows else None)
        if self._for_callback and not self.running:
            self._call_back()

    def finish(self) -> None:
        """End the current episode: one that is still running is cut short."""
        try:
            uninterrupted(self._hand_over)
            if self._for_callback and self._ending is not None:
                self._call_back()
        finally:
            with self._lock:
                uninterrupted(self._forget)

    def _hand_over(self) -> None:
        # Parts that are already stored cannot be dropped, so their episode is closed.
        keep = self._keep_partial or (self._stored and self._publisher)
        if self._ending is None and keep and self._has_own_step():
            with self._lock:
                self._reopen()
                self._ending, self.running = CUT_SHORT, False
        if self._ending is not None and self._rows:
            self._send()
        elif self._sent is not None and self._publisher:
            self._publisher.release(self._sent)
        elif self._live is not None and self._origin is not None:
            with self._lock:
                self._rows = 0
                self._live.drop(self._origin.id)

    def show_to(self, live: Live, publisher: Publisher) -> None:
        """Let a loader see the publisher's episodes and the running one."""
        with self._lock:
            if live.add(publisher):
                publisher.flush()
            self._live, self._shown = live, 0
        live.pulls.append(self._show)

    def _show(self) -> None:
        if self._shown >= self._rows:
            return
        with self._lock:
            rows, ending, low = self._rows, self._ending, self._shown
            columns, live, publisher = self._sized, self._live, self._publisher
            before = self._stored or self._origin
            if low >= rows or (rows < 2 and not self._stored) or not (live and publisher):
                return
            if before is None:
                before = self._origin = self._new_origin()
            columns = columns if isinstance(columns, tuple) else self._admit()
            pairs = zip(self._tracks, columns, strict=False)
            arrays = {track.name: track.copy_rows(column, low, rows) for track, column in pairs}
            part, _ = before.add(arrays["reward"], self._metadata, ending)
            live.put(publisher, Chunk(columns, arrays, [part._replace(start=part.start + low)]))
            self._shown = rows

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
                    if found := self.tracks.encode_info(f"info/{name}", leaf, stepping):
                        found[0].put(self._rows, found[1])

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

    def _new_origin(self) -> Stored:
        self._spare_ids = self._spare_ids or records.new_ids(64)
        return Stored(
            self._spare_ids.pop(), records.now(), self._seed, self._group, self._environment
        )

    def _send(self, hold: bool = False) -> None:
        """Hand over the buffered rows. Until they are queued, nothing is changed or lost."""
        with self._lock:
            columns, rows = self.tracks.columns or self._admit(), self._rows
            if self._live is not None:
                self._sized, self._shown = columns, min(self._shown, rows - 1)
                self._show()
            arrays = {}
            for track in self._tracks:
                arrays[track.name] = track.rows(rows)
            before = self._stored or self._origin or self._new_origin()
            part, after = before.add(arrays["reward"], self._metadata, self._ending)
            uninterrupted(self._commit, Chunk(columns, arrays, [part]), before, after, hold)

    def _commit(self, chunk: Chunk, before: Stored, after: Stored, hold: bool) -> None:
        if self._publisher is not None:
            self._publisher.enqueue(chunk, hold=hold)
        self._sent, self._before_sent, self._stored = chunk, before, after
        self._rows = self._shown = 0
        for track in self._tracks:
            track.clear()
        if self._on_episode and not self._called_back and chunk not in self._for_callback[-1:]:
            self._for_callback.append(chunk)

    def _amend(self, change: Callable[[], None]) -> None:
        """Change the newest row or the record; send the row again if its episode has ended."""

        def amend() -> None:
            with self._lock:
                self._reopen()
                change()
                if self._live is not None and (self._stored or self._rows > 1):
                    self._admit()
                self._shown = min(self._shown, self._rows - 1)
                if self._ending is not None:
                    self._send(hold=True)

        uninterrupted(amend)
        if self._ending is not None:
            self._wait_for_room()

    def _reopen(self) -> None:
        """Put the newest row back into the tracks, if it was handed over."""
        chunk, publisher = self._sent, self._publisher
        if self._rows or chunk is None or self._stored is None:
            return
        if publisher is None or not chunk.number or publisher.retract(chunk):
            rows, before = chunk.parts[0].rows, self._before_sent
        else:
            rows, before = 1, self._stored.without_last_row()
        for track in self._tracks:
            stored = chunk.arrays.get(track.name)
            track.restore(None if stored is None else stored[-rows:])
        self._sent, self._stored, self._rows, self._shown = None, before, rows, rows - 1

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
    array = _args.to_numpy(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise SchemaError(f"The step's {name!r} must be one bool, got {value!r}.")
    return bool(array.item())
