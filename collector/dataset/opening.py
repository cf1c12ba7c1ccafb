"""From the arguments of `Dataset` to its view: of folders, of other views, or a saved one."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from collector._types import StorageOptions
from collector.dataset.derived import derived, with_additions
from collector.dataset.index_view import IndexView
from collector.dataset.saved import open_view, read_view
from collector.errors import UsageError
from collector.index.catalog import Catalog, CatalogOptions
from collector.index.listing import find_sources
from collector.schema.columns import is_under
from collector.storage.cache import DEFAULT_CACHE_BYTES


class Writing(Protocol):
    """A writer or a recorder."""

    def live_view(self, cache_bytes: int | None = None) -> IndexView: ...


def open_any(
    given: Sequence[Any],
    options: CatalogOptions,
    name: str | None,
    stated: Mapping[str, Any],
    storage_options: StorageOptions,
) -> IndexView:
    """A negative `cache_bytes` stands for none that was given. `stated` is for importers."""
    of_folders = (
        options._replace(cache_bytes=DEFAULT_CACHE_BYTES) if options.cache_bytes < 0 else options
    )
    on_top = options._replace(layers=(), sidecar=None)
    changes_columns = options.only is not None or options.changes is not None
    if any(hasattr(each, "live_view") for each in given):
        if len(given) > 1 or changes_columns or name or stated or options.layers or options.sidecar:
            raise UsageError(
                "A writer's rows open alone, and with no argument but cache_bytes. To mix them "
                "with other data, give the loader weights=. Otherwise flush and open the folder."
            )
        view: IndexView = given[0].live_view(
            None if options.cache_bytes < 0 else options.cache_bytes
        )
        return view
    if not any(isinstance(each, IndexView) for each in given):
        if name is None:
            return _open_folders(given, of_folders, stated, storage_options)
        sources = find_sources(given, storage_options)
        saved = read_view(options.sidecar or sources[0].folder, name)
        view = open_view(saved, sources, of_folders)
        return derived([view], on_top._replace(cache_bytes=-1)) if changes_columns else view
    if name is not None:
        raise UsageError("view= opens a view that was saved in a folder. Give that folder's path.")
    members = []
    for is_open, run in itertools.groupby(given, lambda each: isinstance(each, IndexView)):
        if not is_open:  # Each path alone, since only the changes may make their columns agree.
            plain = of_folders._replace(only=None, changes=None)
            members += [_open_folders([path], plain, stated, storage_options) for path in run]
        elif options.layers or options.sidecar:
            members += [with_additions(each, options.layers, options.sidecar) for each in run]
        else:
            members += run
    if stated and all(isinstance(each, IndexView) for each in given):
        raise UsageError(f"{min(stated)}= says how to read a path. Give it where that is opened.")
    return derived(members, on_top)


def _open_folders(
    paths: Sequence[Any],
    options: CatalogOptions,
    stated: Mapping[str, Any],
    storage_options: StorageOptions,
) -> IndexView:
    rename, stored = options.changes.rename if options.changes else {}, options.only
    if (only := options.only) is not None:  # The names and groups under which they may be stored.
        stored = (
            *only,
            *(old for old, new in rename.items() if any(is_under(n, new) for n in only)),
        )
    found = find_sources(paths, storage_options)
    view = IndexView(Catalog([s._replace(columns=stored, options=stated) for s in found], options))
    view.refresh()
    if stated and not view.catalog.homes.foreign:
        raise UsageError(
            f"{min(stated)}= is for another library's dataset that is read in place, and "
            f"{view.where} is none. Leave it out, or give it to `convert`."
        )
    return view
