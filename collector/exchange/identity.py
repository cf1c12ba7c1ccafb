"""Telling equal episodes of a source apart, and knowing those that an earlier release imported."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

import numpy as np
from xxhash import xxh3_64_intdigest

from collector.dataset.index_view import StoredEpisode
from collector.errors import ConversionError
from collector.index.catalog import Catalog
from collector.schema.content_ids import is_content_id
from collector.schema.meaning import is_action
from collector.schema.records import UNDATED, Part
from collector.sources.digests import as_hashed
from collector.sources.source import Episode, Source

_COMPARED_ROWS = 64
#: Of 255, on average. A lossy codec changes a frame by less.
_OTHER_PICTURE = 12


def equals_before(source: Source, cuts: Sequence[int]) -> list[Counter[str]]:
    """For each range between two `cuts`, the digests before it that may come again from there on.

    Only episodes whose first actions come again in a later range are read whole.
    """
    found = [Counter[str]() for _ in cuts[1:]]
    ranges, marks = np.searchsorted(cuts, np.arange(cuts[-1]), "right") - 1, {}
    with closing(source.episodes()) as episodes:
        for episode in episodes:
            if episode.stored is not None or episode.identity is not None:
                # It knows its own ids. What it has read for them now goes along to the workers.
                if episode.identity is not None:
                    episode.identity()
                return found
            marks[episode.position] = _mark(episode)
    last = {mark: ranges[position] for position, mark in marks.items()}
    again = {position for position, mark in marks.items() if ranges[position] < last[mark]}
    with closing(source.episodes(min(again, default=0), max(again, default=-1) + 1)) as episodes:
        for episode in episodes:
            if episode.position in again and episode.steps:
                digest, _ = episode.digest(lambda name: False)
                for later in found[ranges[episode.position] + 1 :]:
                    later[digest] += 1
    return found


def _mark(episode: Episode) -> int:
    rows = min(episode.steps + 1, _COMPARED_ROWS)
    actions = [
        column[0:rows] for name, column in sorted(episode.columns.items()) if is_action(name)
    ]
    return xxh3_64_intdigest(b"".join(map(as_hashed, actions)), episode.steps)


class FormerImports:
    """The episodes in some folders that may have been imported before ids followed the content."""

    def __init__(self, catalogs: Iterable[Catalog], *, dated: bool, resumed: bool) -> None:
        """`dated` says that some source has dates. A `resumed` import has the same sources."""
        self._catalogs: dict[str, Catalog] = {}
        self._resumed = resumed
        #: A folder with such episodes that have no date, as imports have none.
        self._imported_into = ""
        for catalog in catalogs:
            index = catalog.index
            if not index.stored.lazy and index.additions.clipped is None:
                undated = index.subset(index.table.created < UNDATED).ids
                if not all(map(is_content_id, undated.tolist())):
                    self._imported_into = ", ".join(map(str, catalog.sources))
                ids = index.ids if dated else undated
                self._catalogs |= {key: catalog for key in ids.tolist() if not is_content_id(key)}

    def __bool__(self) -> bool:
        return bool(self._catalogs)

    def find(self, episode: Episode, new_name: Callable[[str], str | None]) -> Part | None:
        """The record of the stored copy of an episode, if it has one under its former id."""
        key = episode.former_id
        stored = StoredEpisode.find(self._catalogs[key], key) if key in self._catalogs else None
        if stored is None and episode.read_anew and self._imported_into:
            advice = f"Convert all sources into a new folder. {episode.read_anew}"
            raise ConversionError(
                f"{self._imported_into} holds episodes that an earlier release imported, so adding "
                f"{episode.label} could store it twice, or mix two alignments. "
                + ("Delete that unfinished copy, and convert again." if self._resumed else advice)
            )
        if stored is None:
            return None
        for name in () if self._resumed else episode.unhashed & episode.columns.keys():
            if _has_other_pictures(episode, name, stored, new_name(name)):
                return None
        return stored.index.stored_part(stored.position)


def _has_other_pictures(
    episode: Episode, name: str, stored: StoredEpisode, new: str | None
) -> bool:
    """That id left the pictures out, so a recoloured copy has it too."""
    column, rows = stored.index.columns.get(new or ""), episode.columns[name]
    if column is None or column.shape != rows.shape[1:] or column.dtype != np.uint8:
        return False
    row = min(episode.steps, stored.rows) // 2
    ours = rows[row : row + 1].astype(np.float32)
    theirs = stored.read([column], row, row + 1)[column.name]
    # Kept ALOHA frames had red and blue swapped then.
    return bool(
        min(np.abs(frame - theirs).mean() for frame in (ours, ours[..., ::-1])) > _OTHER_PICTURE
    )
