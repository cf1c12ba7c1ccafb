"""add_layer: computes new columns for stored episodes. Also listing and removing layers."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from collector import _args
from collector._types import Flags, PathOrUrl, Progress, StorageOptions
from collector.curate.layer_tasks import (
    LayerFunction,
    LayerTask,
    compute,
    difference,
    layer_index,
)
from collector.curate.target import Target, home_of, opened
from collector.dataset.dataset import Dataset, view_of
from collector.dataset.derived import whole_episodes
from collector.dataset.index_view import IndexView
from collector.errors import NotFoundError, SchemaError, UsageError
from collector.formats.frames.codec import Codecs
from collector.index.additions.files import layer_folder, layer_names
from collector.index.additions.makers import differ, maker_of, makers_of
from collector.index.additions.overlay import places_in
from collector.index.index import Index
from collector.index.listing import shard_names
from collector.schema.columns import DTYPES
from collector.schema.meaning import Roles, chosen_roles
from collector.schema.values import chosen_dtypes
from collector.storage.folder import Folder
from collector.storage.local import LocalFolder
from collector.storage.locate import locate
from collector.workers.pool import WorkerPool, open_pool
from collector.write.rewriting import delete_from

_SHARES_A_WORKER = 4


@dataclass(frozen=True)
class LayerReport:
    """Counts of episodes: `computed` now, `present` before, and `unfinished` ones, which wait."""

    name: str
    computed: int
    present: int
    unfinished: int

    def __str__(self) -> str:
        waiting = f" {self.unfinished:,} are not finished yet." if self.unfinished else ""
        return (
            f"Computed the layer {self.name!r} for {_args.counted(self.computed, 'episode')}; "
            f"{self.present:,} had it already.{waiting}"
        )


def add_layer(
    path: Target,
    name: str,
    function: LayerFunction,
    *,
    reads: Iterable[str] | None = None,
    rows: int | None = None,
    format: str = "parquet",
    compression: str | None = None,
    codecs: Codecs = None,
    dtypes: Mapping[str, Any] | None = None,
    roles: Roles = None,
    force: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    progress: Progress | None = None,
    sidecar: PathOrUrl | None = None,
    storage_options: StorageOptions = None,
) -> LayerReport:
    """Store what `function` makes of each finished episode that lacks the layer `name`.

    Run it again after a crash, or as the dataset grows. `Dataset(path, layers=[name])` reads it.
    If the layer exists, `function` must give what is stored for one episode, within 0.1%.

    Args:
        path: A folder or URL, or a Dataset: the function then gets its episodes and columns. In
            place of clips, it gets the whole episodes that they come from.
        function: From a dict of arrays to a dict of as many rows, which may be tensors. Row 0 of a
            reward or an action is stored as zero, since no step leads into it. If it has a
            parameter `record`, that gets the episode's.
        reads: The columns that it gets; all by default.
        rows: How many rows of an episode it gets at a time; all by default.
        format, compression, codecs, dtypes: As for Writer.
        roles: As for Dataset. A new column has the role "other" unless this says "observation".
        force: Add to the layer without that comparison, as for a function that draws noise.
        workers, ray: Compute in this many processes, or on a Ray cluster, as for `collect`.
        progress: Called with the number of episodes done, and their total. By default, a bar.
        sidecar: The folder for the layer, if not the dataset's own.
    """
    if not callable(function):
        raise UsageError(f"function must take a dict of arrays and return one, got {function!r}.")
    data = opened(path, sidecar, storage_options)
    if not view_of(data).catalog.is_root and not isinstance(data, _OneDataset):
        return _add_to_each(
            data,
            name,
            function,
            reads=reads,
            rows=rows,
            format=format,
            compression=compression,
            codecs=codecs,
            dtypes=dtypes,
            roles=roles,
            force=force,
            workers=workers,
            ray=ray,
            progress=progress,
        )
    view, home = view_of(data), home_of(data)
    index, folder = view.index, layer_folder(home.folder, name)
    if name in view.catalog.options.layers and not view.catalog.index.complete().all():
        raise UsageError(
            f"This Dataset was opened with the layer {name!r}, so it leaves out the episodes that "
            f"lack it. Give add_layer one that is opened without it, or the path."
        )
    columns = view.columns(reads) if len(index) else []
    options = {"format": format, "compression": compression, "codecs": codecs}
    casts = {"reward": DTYPES["float32"]} | chosen_dtypes(dtypes)
    rows = _args.optional_whole_number("rows", rows, 1)
    given = casts, options, chosen_roles(roles), maker_of(function)
    share = LayerTask(data, [], folder, function, columns, rows, *given)
    places = [layer_folder(other_home.folder, name) for other_home in view.catalog.homes.all()]
    layer = layer_index(*places)
    lacking = _lacking(index, layer, folder)
    ids = index.subset(lacking & index.table.finished).ids.tolist()
    folders = [folder, *(source.folder for source in view.catalog.sources)]
    with _counting(progress, name, len(ids)) as advance, open_pool(workers, ray, folders) as pool:
        if len(layer) and not _args.flag("force", force):
            compared = _check_function(name, share, layer, places, pool)
            # Storing that episode again notes that both functions give the layer's values.
            if compared and not ids and differ({share.maker}, makers_of(layer.stored.shards)):
                list((pool.map if pool else map)(compute, [compared]))
        if pool is None:
            compute(replace(share, ids=ids), advance)
        elif ids:
            # The first episode goes alone, so that all workers find the layer's columns.
            each = 1 if folder.commit_seconds else _SHARES_A_WORKER  # A share takes a commit.
            count = min(len(ids) - 1, pool.size * each)
            cuts = [1 + (len(ids) - 1) * number // max(count, 1) for number in range(count + 1)]
            for listed in ([ids[:1]], [ids[a:b] for a, b in zip(cuts, cuts[1:], strict=False)]):
                for done in pool.map(
                    compute, [replace(share, ids=some_ids) for some_ids in listed]
                ):
                    advance(done)
    if data is path:
        view.catalog.read_additions(home)
    return LayerReport(
        name, len(ids), len(index) - int(lacking.sum()), int(lacking.sum()) - len(ids)
    )


class _OneDataset(Dataset):
    """A view of whole episodes that all get their layers in one folder."""


def _add_to_each(data: Dataset, name: str, function: LayerFunction, **options: Any) -> LayerReport:
    parts = whole_episodes(view_of(data))
    for part in parts:
        part.catalog.home()  # It refuses before anything is computed.
    reports = [add_layer(_OneDataset(part), name, function, **options) for part in parts]
    counts = np.sum([(r.computed, r.present, r.unfinished) for r in reports], 0)
    return LayerReport(name, *counts.tolist())


def _check_function(
    name: str, task: LayerTask, layer: Index, places: list[Folder], pool: WorkerPool | None
) -> LayerTask | None:
    """Raise unless the function is the layer's. Returns the task of the episode that showed it."""
    view, problem, compared = view_of(task.data), None, None
    # An episode outside the view will do, since the layer is the whole dataset's.
    for index in (view.index, view.catalog.index):
        at = places_in(layer, index)
        if len(having := np.flatnonzero((at >= 0) & index.complete())):
            one = IndexView(view.catalog, resident=view.resident)
            one.show([key := index.subset(having[:1]).handles()[0]])
            compared = replace(task, data=Dataset(one), ids=[key])
            job = compared, places, layer.ids[at[having[0]]]
            (problem,) = [difference(job)] if pool is None else pool.map(difference, [job])
            problem = problem and f"On episode {index.part(having[0]).id}: {problem}"
            break
    else:
        if differ({task.maker}, makers_of(layer.stored.shards)):
            problem = "Its code differs, and no episode here has the layer to compare values with."
    if problem:
        raise SchemaError(
            f"The layer {name!r} was made by another function. {problem} Use a new layer, or call "
            f"remove_layer first. If the difference does not matter, pass force=True."
        )
    return compared


def _lacking(index: Index, layer: Index, folder: Folder) -> Flags:
    """Also deletes what the layer holds of an earlier episode that had one of these ids."""
    lacking = places_in(layer, index) < 0
    layer = layer_index(folder) if lacking.any() else layer
    begun = layer.find(ids := index.subset(lacking & index.table.finished).ids.tolist())
    if stale := frozenset(np.array(ids, object)[begun >= 0]):
        stored = index.subset(index.find(stale))
        other = layer.subset(layer.find(stale)).table
        differs = (
            other.finished | (other.created != stored.table.created) | (other.rows > stored.rows)
        )
        if differs.any():
            delete_from(folder, frozenset(stored.subset(differs).ids))
    return lacking


@contextlib.contextmanager
def _counting(progress: Progress | None, name: str, total: int) -> Iterator[Callable[[int], None]]:
    from tqdm import tqdm

    # None hides the bar unless it goes to a terminal, which a notebook is not.
    hidden, done = True if progress else False if "ipykernel" in sys.modules else None, 0
    with tqdm(
        desc=name, total=total, unit=" episodes", disable=hidden, leave=False, delay=1
    ) as bar:

        def advance(count: int) -> None:
            nonlocal done
            done += count
            bar.update(count)
            if progress is not None:
                progress(done, total)

        yield advance


def list_layers(
    path: PathOrUrl, *, sidecar: PathOrUrl | None = None, storage_options: StorageOptions = None
) -> list[str]:
    """The names of a folder's layers, and of those in the sidecar."""
    homes = [
        locate(location, storage_options) for location in (path, sidecar) if location is not None
    ]
    if sidecar is None:
        homes[0].names()  # A folder that does not exist is an error.
    return sorted({name for home in homes for name in stored_layers(home)})


def stored_layers(home: Folder) -> list[str]:
    return [
        name for name in layer_names(home) if shard_names(layer_folder(home, name).names_if_any())
    ]


def remove_layer(
    path: PathOrUrl,
    name: str,
    *,
    sidecar: PathOrUrl | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Delete a layer. The episodes stay."""
    home = locate(path if sidecar is None else sidecar, storage_options)
    folder = layer_folder(home, name)
    if name not in layer_names(home):
        present = ", ".join(stored_layers(home)) or "none"
        raise NotFoundError(f"{home.path} has no layer {name!r}. It has: {present}.")
    with folder.exclusive():
        for file in set(folder.names()) - set(folder.subfolders()):
            folder.remove(file)
    if isinstance(folder, LocalFolder):
        with contextlib.suppress(OSError):
            os.rmdir(folder.path)
