"""Link: the frames of a link, as arrays under LeRobot's names."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from collector._types import Array, Arrays, Integers, PathOrUrl, StorageOptions
from collector.dataset.dataset import Dataset, view_of
from collector.errors import NotFoundError, OutOfRangeError, UsageError
from collector.exchange.export.lerobot_features import STATE
from collector.exchange.link import pointer
from collector.index.additions.files import invalid, read_object
from collector.index.recoding import Recoding
from collector.storage.local import LocalFolder

_COUNTERS = ("timestamp", "frame_index", "episode_index", "index", "task_index")


class Link:
    """Opens what `link` wrote, and raises if its data has changed since. It pickles.

    Frame t of an episode has observation t and the step that was taken from it. The frames of all
    episodes are numbered end to end.
    """

    def __init__(self, path: PathOrUrl, *, storage_options: StorageOptions = None) -> None:
        root, meta = Path(path), LocalFolder(str(Path(path, "meta")))
        if not meta.is_file(pointer.FILE):
            raise NotFoundError(f"{root} is not a link. `collector link` makes one.")
        stored = read_object(meta, pointer.FILE)
        try:
            #: The view that it points to.
            self.dataset = Dataset(pointer.open_linked(root, stored, storage_options))
            self._positions = view_of(self.dataset).index.find(stored["ids"])
            self._first_rows = np.array(stored["first_rows"], np.int64)
            #: The number of each episode's first frame, and then that of all frames.
            self.starts: Integers = np.cumsum([0, *stored["steps"]])
            self._columns, self._joined = dict(stored["columns"]), list(stored["joined"])
            self._endings = {key: np.array(ends, bool) for key, ends in stored["endings"].items()}
            self._task_frames, self._tasks = np.array(stored["task_changes"], np.int64).T
            self._task_features, self._fps = stored["task_features"], float(stored["fps"])
            self._task_numbers = Recoding(numbers=np.array(stored["task_numbers"], np.int64))
        except KeyError as error:
            raise invalid(meta, pointer.FILE, f"it lacks the field {error}") from None
        self.features = [*[STATE] * bool(self._joined), *self._columns, *self._endings, *_COUNTERS]

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read(self, frames: ArrayLike, offsets: Mapping[str, Sequence[int]] | None = None) -> Arrays:
        """Return every feature of these frames.

        A feature in `offsets` gets an axis for the frames at those distances. Beyond its episode it
        repeats the nearest one, and `<feature>_is_pad` is true there.
        """
        index, offsets = np.asarray(frames, np.int64), offsets or {}
        if index.size and not 0 <= index.min() <= index.max() < len(self):
            raise OutOfRangeError(f"A frame's number must be from 0 to {len(self) - 1}.")
        if unknown := offsets.keys() - self.features:
            raise UsageError(f"No feature {min(unknown)!r}. There are: {', '.join(self.features)}.")
        episode = self.starts.searchsorted(index, "right") - 1
        found, rows = {}, {}
        for key in self.features:
            own, frame = episode, index - self.starts[episode]
            if key in offsets:
                own, wanted = episode[:, None], frame[:, None] + np.array(offsets[key], np.int64)
                frame = wanted.clip(0, self._last(own))
                found[f"{key}_is_pad"] = frame != wanted
            if key in self._columns:
                name, shift = self._columns[key]
                rows[name] = self._first_rows[own] + frame + shift
            elif key == STATE:
                found[key] = self._state(own, frame)
            else:
                found[key] = self._counted(key, own, frame)
        arrays = self.dataset.gather(self._positions[episode], rows)
        found |= {key: arrays[name] for key, (name, _) in self._columns.items()}
        for key in self._task_features:
            found[key] = self._task_numbers.apply(found[key], np.ones(len(index), bool))
        return found

    def _last(self, episode: Integers) -> Integers:
        last: Integers = self.starts[episode + 1] - self.starts[episode] - 1
        return last

    def _state(self, episode: Integers, frame: Integers) -> Array:
        rows = dict.fromkeys(self._joined, self._first_rows[episode] + frame)
        parts = self.dataset.gather(self._positions[episode].ravel(), rows).values()
        return np.concatenate([part.reshape(*frame.shape, -1) for part in parts], -1)

    def _counted(self, key: str, episode: Integers, frame: Integers) -> Array:
        """The features that no column holds."""
        index = self.starts[episode] + frame
        if key in self._endings:
            return np.asarray(self._endings[key][episode] & (frame == self._last(episode)))
        if key == "task_index":
            return np.asarray(self._tasks[self._task_frames.searchsorted(index, "right") - 1])
        counters = (frame / self._fps).astype(np.float32), frame, episode + 0 * frame, index
        return np.asarray(counters[_COUNTERS.index(key)])
