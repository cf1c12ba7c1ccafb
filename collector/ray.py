"""Datasets as Ray Data datasets. Each shard is one read task, and the driver reads no rows."""

import math
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from collector import _args
from collector._types import Arrays, StorageOptions
from collector.dataset.dataset import Dataset, view_of
from collector.dataset.index_view import StoredEpisode
from collector.errors import NotFoundError, SchemaError, UsageError
from collector.formats.shard import Shard
from collector.index.catalog import Catalog, CatalogOptions
from collector.index.listing import FolderSource, ShardSource, Sources
from collector.schema.columns import Column, concatenate_rows, is_text
from collector.schema.records import EpisodeRecord
from collector.storage.cache import BlockCache, stream_cache
from collector.workers.pool import check_shared
from collector.workers.ray_cluster import import_ray, keep_connected

if TYPE_CHECKING:
    import ray.data

__all__ = ["read_episodes", "read_sequences"]

_BLOCK_BYTES = 2**25
#: Each task of a view that is made of other views has to open all of its shards.
_MOST_TASKS_OF_A_VIEW = 64
_RECORD = ("steps", "total_reward", "terminated", "truncated", "seed", "group")


def read_episodes(
    path: Dataset | Sources,
    *,
    columns: Iterable[str] | None = None,
    storage_options: StorageOptions = None,
) -> "ray.data.Dataset":
    """Return a dataset with one row for each episode of a folder, or of a filtered `Dataset`.

    A row has the episode's columns, `episode_id`, and `record/steps`, `record/total_reward`,
    `record/terminated`, `record/truncated`, `record/seed` and `record/group`. It holds what the
    folder held at this call. Without a Ray connection, one is made to RAY_ADDRESS or a new cluster.
    """
    return _read(path, columns, storage_options, None)


def read_sequences(
    path: Dataset | Sources,
    length: int,
    *,
    stride: int | None = None,
    columns: Iterable[str] | None = None,
    storage_options: StorageOptions = None,
) -> "ray.data.Dataset":
    """Return a dataset with one row for each window of `length` rows, so batches are [B, length].

    Windows start every `stride` rows, by default `length`, and lie within one episode; rows that
    fill no window are left out. `episode_id` and `step` say where each window starts.
    """
    length = _args.whole_number("length", length)
    stride = length if stride is None else _args.whole_number("stride", stride)
    return _read(path, columns, storage_options, _WindowOptions(length, stride))


class _WindowOptions(NamedTuple):
    length: int
    stride: int

    def starts(self, rows: int) -> range:
        return range(0, rows - self.length + 1, self.stride)


class _ReadTaskInput(NamedTuple):
    """The episodes that begin in one shard: their ids and rows, and the shards that they span."""

    episodes: list[tuple[str, int]]
    shards: list[ShardSource]
    sources: list[ShardSource]
    options: CatalogOptions
    columns: list[Column]
    windows: _WindowOptions | None
    #: Whether any seed of the dataset is too large for the floats that batches use beside nulls.
    seeds_as_text: bool
    #: A view that is made of other views, pickled. It is opened in place of `shards`.
    derived: bytes | None


def _read(
    path: Dataset | Sources,
    names: Iterable[str] | None,
    storage_options: StorageOptions,
    windows: _WindowOptions | None,
) -> "ray.data.Dataset":
    ray_data = import_ray("ray.data")
    names = None if names is None else _args.names("columns", names)
    if not isinstance(data := path, Dataset):
        data = Dataset(data, columns=names, cache_bytes=0, storage_options=storage_options)
    view = view_of(data)
    columns, index, sources = view.columns(names), view.index, list(view.catalog.sources)
    options = view.catalog.options._replace(cache_bytes=0, unfinished_ok=True)
    for source in sources:
        check_shared(source.folder)
    if not len(index):
        raise UsageError(f"{view.where} holds no episode. Subfolders are not searched.")
    if windows is None:
        for name in {column.name for column in columns} & {f"record/{key}" for key in _RECORD}:
            raise SchemaError(f"Column {name!r} hides the record. Leave it out with columns=.")
    elif windows.length > (longest := int(index.rows.max())):
        raise UsageError(
            f"No episode has the {windows.length} rows that length asks for; the longest has "
            f"{longest}."
        )
    by_shard: dict[Shard, list[int]] = defaultdict(list)
    for episode in np.flatnonzero(index.rows >= (windows.length if windows else 0)).tolist():
        by_shard[index.shard_runs(episode)[0].shard].append(episode)
    as_text = any(abs(seed or 0) > 2**53 for seed in index.field("seed"))
    shares, tasks = list(by_shard.values()), []
    derived = None if view.catalog.is_root else pickle.dumps(data)
    if derived and (each := math.ceil(len(shares) / _MOST_TASKS_OF_A_VIEW)) > 1:
        shares = [sum(shares[at : at + each], []) for at in range(0, len(shares), each)]
    for positions in shares:
        chosen = index.subset(np.array(positions))
        shards: list[ShardSource] = [FolderSource(s.folder, s.name) for s in chosen.shards()]
        episodes = list(zip(chosen.ids.tolist(), chosen.rows.tolist(), strict=True))
        common = sources, options, columns, windows, as_text, derived
        tasks.append(_task(_ReadTaskInput(episodes, shards, *common)))

    class Episodes(ray_data.Datasource):  # type: ignore[name-defined, misc]
        def estimate_inmemory_data_size(self) -> int:
            return sum(task.metadata.size_bytes for task in tasks)

        def get_read_tasks(self, *args: Any, **kwargs: Any) -> list[Any]:
            return tasks

    keep_connected()
    return cast(
        "ray.data.Dataset", ray_data.read_datasource(Episodes(), override_num_blocks=len(tasks))
    )


def _task(share: _ReadTaskInput) -> Any:
    count, rows = len(share.episodes), sum(rows for _, rows in share.episodes)
    if share.windows is not None:
        count = sum(len(share.windows.starts(rows)) for _, rows in share.episodes)
        rows = count * share.windows.length
    metadata = import_ray("ray.data.block").BlockMetadata(
        num_rows=count,
        size_bytes=rows * sum(column.row_bytes for column in share.columns),
        input_files=[str(shard) for shard in share.shards],
        exec_stats=None,
    )
    # A closure, since Ray may print a task's function, and a partial would show its arguments.
    return import_ray("ray.data").ReadTask(lambda: _blocks(share), metadata)


class _ShareReader:
    """Reads a share's episodes, and looks them up again if housekeeping has replaced a shard."""

    def __init__(self, share: _ReadTaskInput, cache: BlockCache) -> None:
        self._share, self._cache = share, cache
        try:
            self._open(share.shards)
        except NotFoundError:
            self._open(share.sources)

    def _open(self, sources: list[ShardSource]) -> None:
        if self._share.derived is not None:
            self._catalog = view_of(pickle.loads(self._share.derived)).catalog
        else:
            self._catalog = Catalog(sources, self._share.options)
            self._catalog.refresh()

    def episode(self, key: str) -> StoredEpisode:
        if (episode := StoredEpisode.find(self._catalog, key)) is None:
            where = ", ".join(map(str, self._share.sources))
            raise NotFoundError(f"Episode {key} is no longer in {where}. Read the folder again.")
        return episode

    def read(self, key: str, start: int, stop: int) -> Arrays:
        try:
            return self.episode(key).read(self._share.columns, start, stop, self._cache)
        except NotFoundError:
            self._open(self._share.sources)
            return self.episode(key).read(self._share.columns, start, stop, self._cache)


def _blocks(share: _ReadTaskInput) -> Iterator[Any]:
    budget = max(1, _BLOCK_BYTES // max(1, sum(column.row_bytes for column in share.columns)))
    with stream_cache() as cache:
        reader = _ShareReader(share, cache)
        if share.windows is None:
            for episodes in _groups(_episodes(share, reader), budget):
                yield _episode_block(share, episodes)
        else:
            for windows in _groups(_windows(share, share.windows, reader, budget), budget):
                yield _window_block(windows)


def _groups(pieces: Iterable[tuple[Any, int]], budget: int) -> Iterator[list[Any]]:
    """Gather pieces, each given with its rows, until they have `budget` rows."""
    group, total = [], 0
    for piece, rows in pieces:
        group.append(piece)
        total += rows
        if total >= budget:
            yield group
            group, total = [], 0
    if group:
        yield group


def _episodes(share: _ReadTaskInput, reader: _ShareReader) -> Iterator[tuple[Any, int]]:
    for key, rows in share.episodes:
        yield (reader.read(key, 0, rows), reader.episode(key).part.record()), rows


def _windows(
    share: _ReadTaskInput, shape: _WindowOptions, reader: _ShareReader, budget: int
) -> Iterator[tuple[Arrays, int]]:
    at_once = max(1, budget // max(shape))
    for key, rows in share.episodes:
        starts = shape.starts(rows)
        for offset in range(0, len(starts), at_once):
            some = np.array(starts[offset : offset + at_once], np.int64)
            arrays = reader.read(key, int(some[0]), int(some[-1]) + shape.length)
            index = some[:, None] - some[0] + np.arange(shape.length)
            arrays = {n: a.astype(object) if is_text(a) else a for n, a in arrays.items()}
            windows = {name: array[index] for name, array in arrays.items()}
            yield windows | {"episode_id": np.full(len(some), key), "step": some}, index.size


def _window_block(group: list[Arrays]) -> Any:
    import pyarrow as pa

    tensors = import_ray("ray.data.extensions").ArrowTensorArray
    table = {}
    for name in group[0]:
        values = concatenate_rows([piece[name] for piece in group])
        plain = values.ndim == 1 or is_text(values)  # Ray's tensors have a fixed width.
        table[name] = pa.array(values.tolist()) if plain else tensors.from_numpy(values)
    return pa.table(table)


def _episode_block(share: _ReadTaskInput, group: list[tuple[Arrays, EpisodeRecord]]) -> Any:
    import pyarrow as pa

    tensors = import_ray("ray.data.extensions").ArrowVariableShapedTensorArray
    table = {}
    for column in share.columns:
        each = [arrays[column.name] for arrays, _ in group]
        table[column.name] = (
            pa.array([rows.tolist() for rows in each]) if column.text else tensors.from_numpy(each)
        )
    table["episode_id"] = pa.array([record.id for _, record in group])
    seed = pa.string() if share.seeds_as_text else pa.int64()
    kinds = pa.int64(), pa.float64(), pa.bool_(), pa.bool_(), seed, pa.string()
    for key, kind in zip(_RECORD, kinds, strict=True):
        values = [getattr(record, key) for _, record in group]
        if kind == pa.string():
            values = [None if value is None else str(value) for value in values]
        table[f"record/{key}"] = pa.array(values, kind)
    return pa.table(table)
