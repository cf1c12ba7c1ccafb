"""Dataset: the episodes of a folder."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast, overload

import numpy as np
from numpy.typing import ArrayLike

from collector import _args
from collector._types import Arrays, JsonObject, PathOrUrl, StorageOptions
from collector.dataset import derived, saved, splitting, summary
from collector.dataset.gathering import gathered
from collector.dataset.index_view import IndexView, Predicate
from collector.dataset.opening import Writing, open_any
from collector.dataset.ranges import ClipBy
from collector.dataset.statistics import ColumnStatistics, Statistics, statistics_of
from collector.dataset.window_statistics import window_statistics
from collector.errors import OutOfRangeError, UsageError
from collector.formats.frames.resize import Sizes
from collector.index.catalog import CatalogOptions
from collector.index.column_changes import ColumnChanges
from collector.index.index import Index
from collector.index.listing import Sources
from collector.schema.columns import TASK, TASKS
from collector.schema.meaning import Roles
from collector.schema.records import EpisodeRecord
from collector.schema.schema import Schema
from collector.storage.locate import locate
from collector.window.finishing import Transform
from collector.window.layout import Offsets
from collector.window.metadata import episode_tasks, with_tasks

if TYPE_CHECKING:
    import pyarrow

    from collector.dataset.showing import Shown


class Dataset:
    """The episodes in a folder (not its subfolders), a shard, a URL, a Dataset, or a list.

    Episodes come in `(created, id)` order, each as a dict of arrays with one row more than steps.
    Opening reads only manifests. A dataset holds no open file, and survives fork and pickling.

    A Dataset that is made of others is a view, and copies no row. A list gives each episode once.
    A writer or a recorder gives its folder and every row that it has taken.

    Args:
        view: The name of a view that `save` has stored. The other arguments apply after its own.
        columns: Open only these columns, and `has_observation` where an observation needs it. The
            shards then need to agree in no others.
        layers: Also read these layers. A layer's column replaces a stored one of its name, and
            episodes that lack a layer are left out, with a warning.
        sidecar: A folder with layers, tags and a card, which add to the dataset's own.
        rename: New names by old name or group. It applies first, so other arguments use the new.
        resize: A `(height, width)` by column. Frames are scaled when read: colours are averaged,
            and depths and labels are picked.
        widen: A size for the last axis by column, reached by adding zeros.
        roles: By column, what it is, where the schema is wrong: "observation", "action", "reward",
            "other", "step" (row 0 is filler), "colours" or "measurements", or a list of these.
        dtypes: The dtype to give, by column. A float dtype may round.
        mixed_fps: Allow rates to differ among these folders, and from other datasets in a loader.
        cache_bytes: Bounds the decoded data that is kept, by default to 1 GiB or as in the Dataset
            that is given. 0 keeps no heavy block; a loader may still keep 64 MiB of light columns.
        on_error: "skip" warns of a damaged shard and goes on without it.
        storage_options: Passed to fsspec for a URL, and never stored.
        source_format, alignment, mapping, terminals, boundaries: As for `convert`, where the path
            is another library's dataset, which is read in place.
    """

    def __init__(
        self,
        path: "Sources | Dataset | Iterable[Any] | Writing | IndexView",
        *,
        view: str | None = None,
        columns: Iterable[str] | None = None,
        layers: Iterable[str] = (),
        sidecar: PathOrUrl | None = None,
        rename: Mapping[str, str] | None = None,
        resize: Sizes = None,
        widen: Mapping[str, int] | None = None,
        roles: Roles = None,
        dtypes: Mapping[str, Any] | None = None,
        mixed_fps: bool = False,
        cache_bytes: int | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        storage_options: StorageOptions = None,
        source_format: str | None = None,
        alignment: str | None = None,
        mapping: Mapping[str, str | Sequence[str]] | None = None,
        terminals: str | None = None,
        boundaries: str | None = None,
    ) -> None:
        if isinstance(path, IndexView):
            self._view = path
            return
        if on_error not in ("raise", "skip"):
            raise UsageError(f'on_error must be "raise" or "skip", got {on_error!r}.')
        options = CatalogOptions(
            only=None if columns is None else _args.names("columns", columns),
            cache_bytes=-1
            if cache_bytes is None
            else _args.whole_number("cache_bytes", cache_bytes, 0),
            skip=on_error == "skip",
            changes=ColumnChanges.chosen(rename, resize, widen, roles, dtypes),
            layers=_args.names("layers", layers or ()),
            sidecar=None if sidecar is None else locate(sidecar, storage_options),
            mixed_fps=_args.flag("mixed_fps", mixed_fps),
        )
        stated: dict[str, Any] = {"source_format": source_format, "alignment": alignment}
        stated |= {"mapping": mapping, "terminals": terminals, "boundaries": boundaries}
        stated = {name: value for name, value in stated.items() if value is not None}
        is_list = isinstance(path, Iterable) and not isinstance(path, str | bytes | Dataset)
        given = cast(Iterable[Any], path) if is_list else [path]
        listed = [each._view if isinstance(each, Dataset) else each for each in given]
        self._view = open_any(listed, options, view, stated, storage_options)

    def __len__(self) -> int:
        return len(self._view.index)

    @property
    def steps(self) -> int:
        """The number of actions in all episodes."""
        return self._view.index.steps

    @property
    def schema(self) -> Schema:
        index = self._view.index
        first = (
            index.part(0).environment
            if len(index) and not (index.stored.lazy or index.additions.clipped)
            else None
        )
        first = first or next(filter(None, index.field("environment")), None)
        return Schema(index.columns, self._view.environment(first))

    @property
    def card(self) -> JsonObject:
        """A copy of what `describe` stored, over what recorders and importers noted."""
        found = dict(self._view.card())
        if found.get(TASKS, {}).get("columns") == [f"{TASK}_index"]:  # `info/task` has the texts.
            del found[TASKS]
        return copy.deepcopy(found)

    @property
    def records(self) -> Sequence[EpisodeRecord]:
        return _Records(self._view.index)

    @property
    def saved_statistics(self) -> Statistics | None:
        """Those that `save` was given, for a Dataset that was opened with `view=`."""
        found = saved.saved_view_of(self._view)
        return Statistics.from_json(found.statistics) if found and found.statistics else None

    @overload
    def __getitem__(self, index: int | str) -> Arrays: ...
    @overload
    def __getitem__(self, index: slice) -> "Dataset": ...
    def __getitem__(self, index: int | str | slice) -> "Arrays | Dataset":
        """An episode by its number or its id. A slice gives a view of just those episodes."""
        if isinstance(index, slice):
            try:
                positions = np.arange(len(self))[index]
            except (TypeError, ValueError):
                raise UsageError(f"A slice of episodes takes whole numbers, got {index}.") from None
            return self._of(self._view.chosen(positions))
        episode = self._view.episode(index)
        return episode.read(self._view.columns(), 0, episode.rows)

    def __iter__(self) -> Iterator[Arrays]:
        return (arrays for _, _, arrays in self._view.stream(self._view.columns(), 2**62))

    def read(
        self,
        index: int | str,
        start: int = 0,
        stop: int | None = None,
        columns: Iterable[str] | None = None,
    ) -> Arrays:
        """Return rows `start` to `stop` of an episode. A range that it lacks is an error."""
        episode = self._view.episode(index)
        start = _args.whole_number("start", start, 0)
        stop = episode.rows if stop is None else _args.whole_number("stop", stop, 0)
        if not start <= stop <= episode.rows:
            raise OutOfRangeError(
                f"Episode {index} has {episode.rows} rows, so start={start} and stop={stop} must "
                f"satisfy start <= stop <= {episode.rows}."
            )
        arrays = episode.read(self._view.columns(columns), start, stop, self._view.catalog.cache)
        if TASK in arrays:
            tasks = episode_tasks(episode.index.subset(np.array([episode.position])))
            arrays[TASK] = with_tasks(arrays[TASK], tasks)
        return arrays

    def gather(self, episodes: ArrayLike, rows: Mapping[str, ArrayLike]) -> Arrays:
        """Return any rows of many episodes at once. It works on the calling thread alone.

        `episodes` has n numbers of episodes. `rows` names the columns, each with numbers of rows in
        an array of shape `[n, ...]`. A column comes with that shape before the shape of its rows.
        """
        return gathered(self._view, episodes, rows)

    def refresh(self) -> int:
        """Look at the folder again, opening only new shards; return the number of new episodes.

        They are appended and running ones grow, so indices stay valid. Only episodes that were
        deleted drop out, and move the later ones up. So do those whose new tags fail a filter.
        """
        return self._view.refresh()

    def filter(self, predicate: Predicate) -> "Dataset":
        """Return the episodes whose record passes, now and on the result's later refreshes."""
        if not callable(predicate):
            raise UsageError(f"filter takes a function of an episode's record, got {predicate!r}.")
        return self._of(self._view.filtered(predicate))

    def clip(self, by: ClipBy) -> "Dataset":
        """Return a view in which each range `[start, stop)` of rows is an episode.

        `by` is a tag that holds a list of ranges, a bool column whose runs of true rows are kept,
        or a function that gives such a list for a record. A range may have a name as its third
        item, which becomes the clip's `metadata["subtask"]`. An episode without the tag, or for
        which the function gives None, stays whole. An empty list drops it.

        A clip has an id of its own, and its episode's group or id as `group`. Its row 0 has the
        filler action and reward. It is cut short, unless it reaches its episode's last row.
        """
        if not isinstance(by, str) and not callable(by):
            raise UsageError(
                f"clip takes the name of a tag or a column, or a function of a record, got {by!r}."
            )
        return self._of(derived.cut_view(self._view, derived.Clip(by)))

    def save(self, name: str, *, statistics: Mapping[str, ColumnStatistics] | None = None) -> str:
        """Store this view's ids, ranges, layers and column changes, and return its fingerprint.

        They go beside the shards, or into the sidecar. `Dataset(path, view=name)` opens it, and
        `verify(path, view=name)` checks every value that it gives. No row is copied.
        """
        described = None if statistics is None else Statistics(statistics).to_json()
        home = self._view.catalog.home()
        fingerprint = saved.save_view(self._view, home.folder, name, described)
        self._view.catalog.read_additions(home)
        return fingerprint

    def show(self, index: int | str = 0, columns: Iterable[str] | None = None) -> "Shown":
        """In a notebook, play an episode above the curves of its other columns."""
        from collector.dataset.showing import shown  # It imports Pillow.

        episode, fps = self._view.episode(index), self._view.card().get("fps") or 30
        return shown(episode, self._view.columns(columns), fps)

    def split(
        self,
        fraction: float | None = None,
        seed: int = 0,
        *,
        count: int | None = None,
        by: str | None = None,
    ) -> tuple["Dataset", "Dataset"]:
        """Return `(train, test)`, with about `fraction` or exactly `count` episodes in `test`.

        A hash of each episode's group, or else its id, decides. So the agents of one game stay
        together. With a `fraction` alone, no episode changes sides as the dataset grows.

        `by` names a key of `record.metadata`: each of its values then gets that count or share.
        With `count` or `by`, episodes that a later refresh finds join `train`.
        """
        train, test = splitting.sides(self._view.index, self._view.where, fraction, seed, count, by)
        return self.filter(train), self.filter(test)

    def statistics(
        self,
        columns: Iterable[str] | None = None,
        *,
        quantiles: Iterable[float] = (),
        offsets: Offsets | None = None,
        transform: Transform | Sequence[Transform] | None = None,
    ) -> Statistics:
        """Return the mean, deviation and range of numeric columns, from one streaming pass.

        `quantiles` are numbers from 0 to 1; each result is within 0.5% of its level in rank.
        Made-up rows are left out: the filler in row 0 of an action, say, or a repeated observation.
        A result that is not finite comes with a warning.

        With `offsets` or `transform`, it measures the real rows of all windows that a loader with
        these and `pad="edge"` gives, such as relative actions.
        """
        if offsets or transform:
            return window_statistics(self._view, columns, quantiles, offsets, transform)
        return statistics_of(self._view, self._view.columns(columns), quantiles)

    def to_arrow(self) -> "pyarrow.Table":
        """Return the records as a table, with a column for each tag and key of the metadata.

        `seed` is text if one exceeds 64 bits.
        """
        return summary.episode_table(self._view.index)

    def __repr__(self) -> str:
        return f"Dataset({self._view.where!r}, episodes={len(self)}, steps={self.steps})"

    def _repr_html_(self) -> str:
        return summary.as_html(self._view.where, summary.summarize(self._view.index))

    def __getstate__(self) -> dict[str, Any]:
        return derived.packed(self._view)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._view = derived.unpacked(state)

    def _of(self, view: IndexView) -> "Dataset":
        other = object.__new__(type(self))  # A subclass may take other arguments.
        other._view = view
        return other


def view_of(data: Dataset) -> IndexView:
    """How the rest of the package reaches a dataset's index, columns and sources."""
    return data._view


class _Records(Sequence[EpisodeRecord]):
    """Makes records as they are asked for, and compares like a list."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def __len__(self) -> int:
        return len(self._index)

    @overload
    def __getitem__(self, index: int) -> EpisodeRecord: ...
    @overload
    def __getitem__(self, index: slice) -> list[EpisodeRecord]: ...
    def __getitem__(self, index: int | slice) -> EpisodeRecord | list[EpisodeRecord]:
        if isinstance(index, slice):
            return [self._index.record(at) for at in range(len(self))[index]]
        return self._index.record(range(len(self))[index])

    def __iter__(self) -> Iterator[EpisodeRecord]:
        return self._index.records()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __reduce__(self) -> tuple[type, tuple[list[EpisodeRecord]]]:
        return list, (list(self),)

    def __repr__(self) -> str:
        return repr(list(self)) if len(self) <= 10 else f"<{len(self)} episode records>"
