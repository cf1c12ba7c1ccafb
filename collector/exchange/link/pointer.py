"""Where a link's data lies, and whether it has changed since the link was made."""

import hashlib
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

import orjson

from collector._types import JsonObject, StorageOptions
from collector.dataset.index_view import IndexView
from collector.dataset.saved import differences, open_view, read_view
from collector.errors import CollectorWarning, NotFoundError, SchemaError, VersionError
from collector.index.catalog import CatalogOptions
from collector.index.clips import cuts_of
from collector.index.listing import FolderSource
from collector.storage.cache import DEFAULT_CACHE_BYTES
from collector.storage.folder import Folder
from collector.storage.local import LocalFolder
from collector.storage.locate import locate

#: Both are in `meta/`: the pointer's file, and the name of the saved view.
FILE, VIEW = "link.json", "link"
_VERSION = 1
_AGAIN = "Run `collector link` again."


def described(view: IndexView, root: Path) -> JsonObject:
    sidecars = {
        (source.folder.identity, source.name): catalog.options.sidecar
        for catalog in view.catalog.roots()
        for source in catalog.sources
    }
    sources = []
    for source in view.catalog.sources:
        sidecar = sidecars[source.folder.identity, source.name]
        places = {"folder": _places(source.folder, root), "file": source.name}
        sources.append(places | {"sidecar": sidecar and _places(sidecar, root)})
    return {"version": _VERSION, "sources": sources, **_stamps(view)}


def _places(folder: Folder, root: Path) -> list[str]:
    """A local folder is looked for from the link first, so that the two can move together."""
    if not isinstance(folder, LocalFolder):
        return [folder.path]
    path = os.path.realpath(folder.path)
    return [os.path.relpath(path, root.resolve()), path]


def _found(places: list[str], root: Path, storage_options: StorageOptions) -> Folder:
    if len(places) == 1:
        return locate(places[0], storage_options)
    for place in places:
        if (path := (root.resolve() / place).resolve()).is_dir():
            return LocalFolder(str(path))
    raise NotFoundError(f"The link {root} points to {places[-1]}, which is not there. {_AGAIN}")


def _stamps(view: IndexView) -> JsonObject:
    """What is known without reading a row: the files and the card, and what a filter may see."""
    index, roots = cuts_of(view.index).source, view.catalog.roots()
    used = index.subset(cuts_of(view.index).position)
    layers = [layer.index for layer in index.additions.layers]
    shards = {(s.name, s.size) for each in (used, *layers) for s in each.shards()}
    values = [sorted(shards), view.card(), used.field("metadata").tolist()]
    episodes = [[len(root.index), root.index.additions.tags] for root in roots]
    return {"values": _hashed(values), "episodes": _hashed(episodes)}


def _hashed(value: Iterable[object]) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def open_linked(root: Path, stored: JsonObject, storage_options: StorageOptions) -> IndexView:
    """Rows are read only if a file has changed, as after `compact`, to see whether a value has."""
    if stored["version"] > _VERSION:
        raise VersionError(f"The link {root} was made by a newer release. Upgrade collector.")
    sources, sidecars = [], []
    for source in stored["sources"]:
        sources.append(
            FolderSource(_found(source["folder"], root, storage_options), source["file"])
        )
        sidecars.append(source["sidecar"] and _found(source["sidecar"], root, storage_options))
    saved = read_view(LocalFolder(str(root / "meta")), VIEW)
    try:
        view = open_view(saved, sources, CatalogOptions(cache_bytes=DEFAULT_CACHE_BYTES), sidecars)
    except (NotFoundError, SchemaError) as error:
        cause = str(error).partition(" Restore them")[0]
        raise type(error)(f"The data of the link {root} has changed. {cause} {_AGAIN}") from None
    now = _stamps(view)
    if now["values"] != stored["values"] and (found := differences(view, saved)):
        raise SchemaError(
            f"The data of the link {root} has changed. {' '.join(found[:3])} {_AGAIN}"
        )
    if now["episodes"] != stored["episodes"]:
        warnings.warn(
            f"{view.where} has other episodes or tags than when the link {root} was made. The link "
            f"keeps its episodes, ranges and tasks. To follow the changes: {_AGAIN}",
            CollectorWarning,
            stacklevel=3,
        )
    return view
