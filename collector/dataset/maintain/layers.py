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
from collector.dataset.additions.files import layer_folder, layer_names
from collector.dataset.additions.overlay import positions_in
from collector.dataset.dataset import view_of
from collector.dataset.index import Index
from collector.dataset.listing import shard_names
from collector.dataset.maintain.layer_tasks import LayerFunction, LayerTask, compute, layer_index
from collector.dataset.maintain.rewriting import delete_from
from collector.dataset.maintain.target import Target, home_of, opened
from collector.errors import NotFoundError, UsageError
from collector.formats.frames.codec import Codecs
from collector.schema.columns import (
    DTYPES,
)
from collector.schema.values import chosen_dtypes
from collector.storage.folder import Folder
from collector.storage.local import LocalFolder
from collector.storage.locate import locate
from collector.workers.pool import open_pool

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
    workers: int | None = None,
    ray: str | None = None,
    progress: Progress | None = None,
    sidecar: PathOrUrl | None = None,
    storage_options: StorageOptions = None,
) -> LayerReport:
    """Store what `function` makes of each finished episode that lacks the layer `name`.

    Run it again after a crash, or as the dataset grows. `Dataset(path, layers=[name])` reads it.

    Args:
        path: A folder or URL, or a Dataset: the function then gets its episodes and columns.
        function: From a dict of arrays to a dict of as many rows, which may be tensors. Row 0 of a
            reward or an action is stored as zero, since no step leads into it.
        reads: The columns that it gets; all by default.
        rows: How many rows of an episode it gets at a time; all by default.
        format, compression, codecs, dtypes: As for Writer.
        workers, ray: Compute in this many processes, or on a Ray cluster, as for `collect`.
        progress: Called with the number of episodes done, and their total. By default, a bar.
        sidecar: The folder for the layer, if not the dataset's own.
    """
    if not callable(function):
        raise UsageError(f"function must take a dict of arrays and return one, got {function!r}.")
    data = opened(path, sidecar, storage_options)
    view, folder = view_of(data), layer_folder(home_of(data).folder, name)
    index = view.index
    columns = view.columns(reads) if len(index) else []
    options = {"format": format, "compression": compression, "codecs": codecs}
    casts = {"reward": DTYPES["float32"]} | chosen_dtypes(dtypes)
    rows = _args.optional_whole_number("rows", rows, 1)
    share = LayerTask(data, [], folder, function, columns, rows, casts, options)
    lacking = _lacking(index, folder)
    ids = index.take(lacking & index.table.finished).ids.tolist()
    folders = [folder, *(source.folder for source in view.catalog.sources)]
    with _counting(progress, name, len(ids)) as advance, open_pool(workers, ray, folders) as pool:
        if pool is None:
            compute(replace(share, ids=ids), advance)
        elif ids:
            # The first episode goes alone, so that all workers find the layer's columns.
            count = min(len(ids) - 1, pool.size * _SHARES_A_WORKER)
            cuts = [1 + (len(ids) - 1) * number // max(count, 1) for number in range(count + 1)]
            for listed in ([ids[:1]], [ids[a:b] for a, b in zip(cuts, cuts[1:], strict=False)]):
                for done in pool.map(compute, [replace(share, ids=own) for own in listed]):
                    advance(done)
    return LayerReport(
        name, len(ids), len(index) - int(lacking.sum()), int(lacking.sum()) - len(ids)
    )


def _lacking(index: Index, folder: Folder) -> Flags:
    """Also deletes what the layer holds of an earlier episode that had one of these ids."""
    layer, numbers = layer_index(folder), index.table.number
    lacking = positions_in(layer, index, int(numbers.max(initial=-1)) + 1).take(numbers) < 0
    begun = layer.find(ids := index.take(lacking & index.table.finished).ids.tolist())
    if stale := frozenset(np.array(ids, object)[begun >= 0]):
        own = index.take(index.find(stale))
        other = layer.take(layer.find(stale)).table
        differs = other.finished | (other.created != own.table.created) | (other.rows > own.rows)
        if differs.any():
            delete_from(folder, frozenset(own.take(differs).ids))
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
    """The names of a folder's layers."""
    home = locate(path if sidecar is None else sidecar, storage_options)
    if sidecar is None:
        home.names()  # A folder that does not exist is an error.
    return stored_layers(home)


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
