"""The target of a conversion: whether it may be written, what it holds, and its marker."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import orjson

from collector._types import JsonObject
from collector.dataset.index_view import noted_card
from collector.errors import ConversionError, NotFoundError
from collector.formats.containers.path import SourcePath
from collector.index import marker
from collector.index.additions import card
from collector.index.additions.files import CARD
from collector.index.catalog import Catalog, CatalogOptions
from collector.index.index import Index
from collector.index.listing import FolderSource, ShardSource, refuse_foreign, shard_names
from collector.schema.columns import FLAGS, Column
from collector.schema.records import UNDATED, Part
from collector.storage.folder import Folder
from collector.storage.local import TEMPORARY_SUFFIX, LocalFolder


def identity(folder: Folder) -> str:
    """The same text for every spelling of one place, without credentials."""
    return os.path.realpath(folder.path) if isinstance(folder, LocalFolder) else folder.path


def refuse_overlap(target: SourcePath, sources: Sequence[ShardSource]) -> None:
    if identity(target.folder) in (identity(source.folder) for source in sources):
        raise ConversionError(
            f"The target {target} is or holds the source, and a conversion never changes its "
            "source. Choose another folder."
        )


def held_names(folder: Folder) -> list[str]:
    """What occupies a folder: all but hidden and temporary files, and a new repository's README."""
    names = (name for name in folder.names_if_any() if name != "README.md")
    return [name for name in names if name[0] != "." and not name.endswith(TEMPORARY_SUFFIX)]


def stored_catalog(folder: Folder) -> Catalog:
    """The episodes in a folder, whether or not a conversion into it has finished."""
    catalog = Catalog([FolderSource(folder)], CatalogOptions(unfinished_ok=True, bare=True))
    catalog.refresh()
    return catalog


def stored_index(folder: Folder) -> Index:
    return stored_catalog(folder).index


class Destination:
    """Checked when it is made, and first touched by `begin`. `job` is what a resume must match."""

    def __init__(self, folder: Folder, job: Mapping[str, Any], append: bool) -> None:
        self.folder = folder
        self._job = orjson.loads(orjson.dumps({**job, "append": append}))
        try:
            self._names = folder.names()
        except NotFoundError:
            self._names = []
        found = marker.read_marker(folder) if marker.MARKER in self._names else None
        self.resumed = found is not None
        #: The second after 1970 at which undated episodes begin.
        self.first: int | None = None
        self.records: dict[str, Part] = {}
        self.columns: list[Column] = []
        #: If it has shards: what they hold, and its card over what recorders noted.
        self.catalog: Catalog | None = None
        self.card: JsonObject = {}
        if found is not None:
            self.first = found.pop("first", None)
            if found != self._job:
                keys = [key for key in self._job | found if found.get(key) != self._job.get(key)]
                raise ConversionError(
                    f"{folder.path} holds an unfinished conversion with other settings "
                    f"({', '.join(keys)}; see {marker.MARKER} there). Run that one again to "
                    "finish it, or choose another folder."
                )
        elif append and not shard_names(self._names):
            refuse_foreign(folder, self._names)
        elif not append and (held := held_names(folder)):
            raise ConversionError(
                f"{folder.path} is not empty (it holds {min(held)}). Choose another folder, or add "
                "to this one with --append (append=True)."
            )

    def read_shards(self) -> None:
        """Learn which episodes are there, so that none is written twice."""
        if shard_names(self._names):
            self.catalog = stored_catalog(self.folder)
            index = self.catalog.index
            stored = card.read_card(self.folder) if CARD in self._names else {}
            self.card = card.updated(noted_card(index), stored)
            self.records = {part.id: part for part in index.parts()}
            self.columns = [c for c in index.columns.values() if c.name not in FLAGS]
        if self.first is None:
            counted = (part.created for part in self.records.values() if part.created < UNDATED)
            self.first = max((created // 10**6 + 1 for created in counted), default=0)

    def begin(self) -> None:
        self.folder.create()
        if not self.resumed:
            marker.write_marker(self.folder, {**self._job, "first": self.first})
        if not self._job["append"]:  # else they may be a running writer's
            for name in self._names:
                if name.endswith(TEMPORARY_SUFFIX):
                    self.folder.remove(name)

    def finish(self) -> None:
        self.folder.remove(marker.MARKER)

    def abandon(self) -> None:
        """After a failure: if nothing was written, there is nothing to resume."""
        with suppress(OSError):
            if not self.resumed and set(self.folder.names()) <= {*self._names, marker.MARKER}:
                self.finish()
