"""One dataset as a loader sees it: which of its episodes and rows are on offer."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from collector._types import StorageOptions
from collector.dataset.dataset import Dataset
from collector.dataset.listing import Sources, find_sources
from collector.dataset.snapshot import Snapshot
from collector.errors import CollectorError, NotFoundError
from collector.load.windows import Pad, Windows


class Rules(NamedTuple):
    """What decides the windows that a set of episodes offers."""

    length: int
    pad: Pad = False
    capacity: int | None = None
    crosses_episodes: bool = False
    rank: int = 0
    world_size: int = 1


class View(NamedTuple):
    """`order` leads from the episodes of `windows` to those of `snapshot`."""

    snapshot: Snapshot
    windows: Windows
    order: np.ndarray
    #: The episodes that are shorter than a window, and how many of them have ended.
    skipped: list[str]
    skipped_finished: int
    longest: int


class _Episodes(NamedTuple):
    ids: np.ndarray
    created: np.ndarray
    finished: np.ndarray
    rows: np.ndarray


_NONE = _Episodes(*(np.zeros(0, dtype) for dtype in (object, np.int64, bool, np.int64)))


class Source:
    """`view` is set by `look`. `dataset` is None for as long as a folder is awaited."""

    def __init__(
        self,
        data: Dataset | Sources,
        rules: Rules,
        columns: Sequence[str] | None,
        storage_options: StorageOptions,
    ) -> None:
        self.rules, self._columns = rules, columns
        self.dataset = data if isinstance(data, Dataset) else None
        self.places = (
            data._catalog.sources
            if isinstance(data, Dataset)
            else find_sources(data, storage_options)
        )
        self._data, self._storage_options = data, storage_options
        self.view: View | None = None
        self._known: tuple[Snapshot | None, _Episodes] = (None, _NONE)
        #: The rows and ending of the only episodes to show, and the refresh that ends this.
        self._pinned: dict[str, tuple[int, bool]] | None = None
        self._pinned_at = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"view": None, "_known": (None, _NONE), "_pinned": None}

    @property
    def where(self) -> str:
        return ", ".join(map(str, self.places))

    def open(self, missing_ok: bool) -> None:
        if self.dataset is None:
            try:
                self.dataset = Dataset(
                    self._data,  # type: ignore[arg-type]
                    columns=self._columns,
                    storage_options=self._storage_options,
                )
            except NotFoundError:
                if not missing_ok:
                    raise

    def opened(self) -> Dataset:
        self.open(missing_ok=False)
        return cast(Dataset, self.dataset)

    def refresh(self) -> int:
        if self.dataset is not None:
            return self.dataset.refresh()
        self.open(missing_ok=True)
        return 0 if self.dataset is None else len(self.dataset)

    def outdated(self) -> bool:
        """Whether `look` would give another view."""
        dataset, view = self.dataset, self.view
        if dataset is None or view is None or view.snapshot is not dataset._snapshot:
            return True
        return self._pinned is not None and self._pinned_at != dataset._refreshes

    def look(self) -> View | None:
        """Bring `view` up to date with the dataset, without touching the folder."""
        if self.dataset is not None and self.outdated():
            if self._pinned_at != self.dataset._refreshes:
                self._pinned = None
            snapshot = self.dataset._snapshot
            self.view = _view(snapshot, *self._visible(snapshot), self.rules)
        return self.view

    def recover(self, error: CollectorError, view: View) -> bool:
        """Whether a read of `view` that failed is worth repeating after another `look`."""
        return self.dataset is not None and self.dataset._recover(error, view.snapshot)

    def shortage(self) -> str | None:
        """Why there is no window to draw, if that is so."""
        view, rules = self.look(), self.rules
        if view is None:
            return f"{self.where} does not exist."
        if len(view.windows):
            return None
        if not view.longest:
            return f"{self.where} has no episodes."
        within = f" within capacity={rules.capacity}" if rules.capacity else ""
        return (
            f"No episode of {self.where} has the {rules.length} rows that length asks for; the "
            f"longest{within} has {view.longest}. Lower length, or use pad=True or "
            f'sampler="stream".'
        )

    def state_dict(self) -> dict[str, list[Any]] | None:
        view = self.look()
        if view is None:
            return None
        episodes, _ = self._visible(view.snapshot)
        return {name: getattr(episodes, name).tolist() for name in ("ids", "rows", "finished")}

    def pin(self, state: dict[str, list[Any]] | None) -> tuple[int, int]:
        """Show only the episodes of `state_dict`, as they were, until the next refresh.

        Returns how many of them are gone or shorter now, and how many others are held back.
        """
        self._pinned = self.view = None
        if not state or not state["ids"]:
            return 0, 0
        wanted = dict(
            zip(state["ids"], zip(state["rows"], state["finished"], strict=True), strict=True)
        )
        if self._lacking(wanted):
            self.refresh()
        lacking = self._lacking(wanted)
        if self.dataset is None or lacking:
            return lacking, 0
        self._pinned, self._pinned_at = wanted, self.dataset._refreshes
        return 0, len(self.dataset) - len(wanted)

    def _lacking(self, wanted: dict[str, tuple[int, bool]]) -> int:
        if self.dataset is None:
            return len(wanted)
        snapshot = self.dataset._snapshot
        present = dict(zip(snapshot.ids, snapshot.rows.tolist(), strict=True))
        return sum(present.get(key, 0) < rows for key, (rows, _) in wanted.items())

    def _visible(self, snapshot: Snapshot) -> tuple[_Episodes, np.ndarray]:
        """The episodes by age, not in the order that refreshes found them, and their indices."""
        ids, created, finished, rows = self._all(snapshot)
        index = created.argsort(kind="stable")
        if not np.diff(created[index]).all():
            index = np.lexsort((ids.astype(bytes), created))
        if self._pinned is not None:
            pinned = [self._pinned.get(key, (0, False)) for key in ids.tolist()]
            limits, ended = np.array(pinned, np.int64).reshape(-1, 2).T
            rows, finished = np.minimum(rows, limits), finished & (ended > 0)
            index = index[rows[index] > 0]
        return _Episodes(ids[index], created[index], finished[index], rows[index]), index

    def _all(self, snapshot: Snapshot) -> _Episodes:
        """Within one row space a dataset only grows, so only what is new is looked at."""
        before, old = self._known
        if before is None or before.space is not snapshot.space:
            old = _NONE
        entries = snapshot.entries
        parts = [entry.part for entry in entries[len(old.ids) :]]
        finished = np.append(old.finished, np.array([part.last for part in parts], bool))
        for index in np.flatnonzero(~old.finished).tolist():
            finished[index] = entries[index].part.last
        episodes = _Episodes(
            np.append(old.ids, np.array([part.id for part in parts], object)),
            np.append(old.created, np.array([part.created for part in parts], np.int64)),
            finished,
            snapshot.rows,
        )
        self._known = snapshot, episodes
        return episodes


def _view(snapshot: Snapshot, episodes: _Episodes, index: np.ndarray, rules: Rules) -> View:
    ids, _, finished, rows = episodes
    length, pad = rules.length, rules.pad
    first = np.zeros_like(rows)
    if rules.capacity is not None:
        kept = _newest_steps(rows - 1, finished, rules.capacity)
        first = np.where((kept > 0) | (rows == 1), rows - 1 - kept, rows)
    usable = rows - first
    starts = first - (length - 1) * (pad in ("before", "both"))
    counts = rows - starts - (length - 1) * (pad not in ("after", "both"))
    if pad or rules.crosses_episodes:
        counts = np.maximum(counts, 1)
    used = (counts > 0) & (usable > 0)
    short = ~used & (usable > 0) & (rows < length)
    arrays = [array[used] for array in (ids, first, rows, finished, starts, counts)]
    for array in arrays:
        array.flags.writeable = False
    windows = Windows(length, *arrays, pad, rules.rank, rules.world_size)  # type: ignore[call-arg, arg-type]
    skipped, longest = ids[short].tolist(), int(usable.max(initial=0))
    return View(snapshot, windows, index[used], skipped, int(finished[short].sum()), longest)


def _newest_steps(steps: np.ndarray, finished: np.ndarray, capacity: int) -> np.ndarray:
    """How many of each episode's last steps are among the newest `capacity`.

    Episodes that run on at the end of the dataset, as a vector env's do, count as equally new.
    """
    kept = np.clip(capacity - (steps[::-1].cumsum()[::-1] - steps), 0, steps)
    begin = int(np.flatnonzero(finished).max(initial=-1)) + 1
    if steps[begin:].sum() > capacity:
        order = begin + steps[begin:].argsort(kind="stable")
        for done, episode in enumerate(order.tolist()):
            kept[episode] = min(steps[episode], capacity // (len(order) - done))
            capacity -= int(kept[episode])
    return kept
