"""Dataset: the episodes of a folder."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

import cloudpickle

from collector import _args
from collector._types import Arrays, JsonObject, PathOrUrl, StorageOptions
from collector.dataset import splitting, summary
from collector.dataset.index_view import IndexView, Predicate
from collector.dataset.statistics import ColumnStatistics, statistics_of
from collector.errors import NotFoundError, OutOfRangeError, UsageError
from collector.formats.frames.resize import Sizes
from collector.index.catalog import Catalog, CatalogOptions
from collector.index.column_changes import ColumnChanges
from collector.index.index import Index
from collector.index.listing import Sources, find_sources
from collector.schema.columns import TASK, TASKS, is_under
from collector.schema.meaning import Roles
from collector.schema.records import EpisodeRecord
from collector.schema.schema import Schema
from collector.storage.cache import DEFAULT_CACHE_BYTES
from collector.storage.locate import locate

if TYPE_CHECKING:
    import pyarrow


class Dataset:
    """The episodes in a folder (not its subfolders), a shard, a URL, or a list of these.

    Episodes come in `(created, id)` order, each as a dict of arrays with one row more than steps.
    Opening reads only manifests. A dataset holds no open file, and survives fork and pickling.

    Args:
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
        mixed_fps: Allow rates to differ among these folders, and from other datasets in a loader.
        cache_bytes: Bounds the decoded data that is kept. 0 keeps no heavy block; a loader may
            still keep up to 64 MiB of light columns.
        on_error: "skip" warns of a damaged shard and goes on without it.
        storage_options: Passed to fsspec for a URL, and never stored.
        source_format, alignment, mapping, terminals, boundaries: As for `convert`, where the path
            is another library's dataset, which is read in place.
    """

    def __init__(
        self,
        path: Sources | IndexView,
        *,
        columns: Iterable[str] | None = None,
        layers: Iterable[str] = (),
        sidecar: PathOrUrl | None = None,
        rename: Mapping[str, str] | None = None,
        resize: Sizes = None,
        widen: Mapping[str, int] | None = None,
        roles: Roles = None,
        mixed_fps: bool = False,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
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
            cache_bytes=_args.whole_number("cache_bytes", cache_bytes, 0),
            skip=on_error == "skip",
            changes=ColumnChanges.chosen(rename, resize, widen, roles),
            layers=_args.names("layers", layers or ()),
            sidecar=None if sidecar is None else locate(sidecar, storage_options),
            mixed_fps=_args.flag("mixed_fps", mixed_fps),
        )
        stored = None if options.only is None else _stored_names(options.only, rename or {})
        stated: dict[str, Any] = {"source_format": source_format, "alignment": alignment}
        stated |= {"mapping": mapping, "terminals": terminals, "boundaries": boundaries}
        stated = {name: value for name, value in stated.items() if value is not None}
        found = find_sources(path, storage_options)
        sources = [source._replace(columns=stored, options=stated) for source in found]
        self._view = IndexView(Catalog(sources, options))
        self.refresh()
        if stated and not self._view.catalog.homes.foreign:
            raise UsageError(
                f"{min(stated)}= is for another library's dataset that is read in place, and "
                f"{self._view.where} is none. Leave it out, or give it to `convert`."
            )

    def __len__(self) -> int:
        return len(self._view.index)

    @property
    def steps(self) -> int:
        """The number of actions in all episodes."""
        return self._view.index.steps

    @property
    def schema(self) -> Schema:
        index = self._view.index
        first = index.part(0).environment if len(index) and not index.stored.lazy else None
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

    def __getitem__(self, index: int) -> Arrays:
        episode = self._view.episode(index)
        return episode.read(self._view.columns(), 0, episode.rows)

    def __iter__(self) -> Iterator[Arrays]:
        return (arrays for _, _, arrays in self._view.stream(self._view.columns(), 2**62))

    def read(
        self,
        index: int,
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
        return episode.read(self._view.columns(columns), start, stop, self._view.catalog.cache)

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
        subset = object.__new__(type(self))  # A subclass may take other arguments.
        subset._view = self._view.filtered(predicate)
        return subset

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
        self, columns: Iterable[str] | None = None, *, quantiles: Iterable[float] = ()
    ) -> dict[str, ColumnStatistics]:
        """Return the mean, deviation and range of numeric columns, from one streaming pass.

        `quantiles` are numbers from 0 to 1; each result is within 0.5% of its level in rank.
        Made-up rows are left out: the filler in row 0 of an action, say, or a repeated observation.
        A result that is not finite comes with a warning.
        """
        return statistics_of(self._view, self._view.columns(columns), quantiles)

    def to_arrow(self) -> "pyarrow.Table":
        """Return the records as a table, with `seed` as text if one exceeds 64 bits."""
        return summary.episode_table(self._view.index)

    def __repr__(self) -> str:
        return f"Dataset({self._view.where!r}, episodes={len(self)}, steps={self.steps})"

    def _repr_html_(self) -> str:
        return summary.as_html(self._view.where, summary.summarize(self._view.index))

    def __getstate__(self) -> dict[str, Any]:
        view, catalog = self._view, self._view.catalog
        with catalog.lock:
            return {
                "catalog": (catalog.sources, catalog.options),
                "shards": catalog.shard_names(),
                "ids": view.index.handles(),
                "predicates": cloudpickle.dumps(view.predicates),  # Lambdas, too.
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        catalog = Catalog(*state["catalog"])
        catalog.refresh(state["shards"])
        self._view = IndexView(catalog, cloudpickle.loads(state["predicates"]))
        self._view.show(state["ids"])
        if catalog.index.stored.lazy and len(self) < len(state["ids"]):
            raise NotFoundError(
                f"{catalog.where} has lost or replaced episodes since this Dataset was pickled. "
                f"Open it again."
            )


def _stored_names(only: Sequence[str], rename: Mapping[str, str]) -> tuple[str, ...]:
    """The names and groups under which these columns may be stored."""
    return (*only, *(old for old, new in rename.items() if any(is_under(n, new) for n in only)))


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
