"""What the viewer's page may ask. A request names an episode and a column, and never a file."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import orjson

from collector._types import JsonObject
from collector.dataset import summary
from collector.dataset.dataset import Dataset, view_of
from collector.dataset.index_view import StoredEpisode
from collector.dataset.pictures import MAX_PLANES, Levels, Picture, picture_of
from collector.dataset.ranges import checked_ranges
from collector.errors import NotFoundError, OutOfRangeError, UsageError
from collector.schema.columns import FLAGS, TASK, Column, is_action, is_observation
from collector.schema.values import spell
from collector.view import series, strips
from collector.view.table import EpisodeList, is_bad
from collector.view.tagging import Tagging
from collector.view.text import as_text

Query = Mapping[str, str]
_INSTRUCTIONS = ("task", "tasks")
_KEEP = "keep"
_VALUE_ROWS = 256
_MAX_STEP = 1000


class Response(NamedTuple):
    body: bytes
    type: str


def as_json(value: Any) -> Response:
    """NaN becomes null."""
    return Response(orjson.dumps(value), "application/json")


class Api:
    """Answers from any number of threads."""

    def __init__(self, data: Dataset, edit: bool = False) -> None:
        self._view = view_of(data)
        self._table = EpisodeList(data)
        self.tagging = Tagging(data, self._table) if edit else None
        # Remembered, so that a running episode keeps one brightness until it has doubled.
        self._levels = functools.lru_cache(256)(self._choose_levels)
        self.routes: dict[str, Callable[[Query], Response]] = {
            "/api/episodes": self._episodes,
            "/api/columns": self._columns,
            "/api/episode": self._describe,
            "/api/frames": self._frames,
            "/api/preview": self._preview,
            "/api/series": self._series,
            "/api/values": self._values,
        }

    def _episodes(self, query: Query) -> Response:
        found = self._table.since(query.get("version", "")[:40], query.get("filter", "").strip())
        home = self.tagging and self.tagging.home
        return as_json(found | {"editable": self.tagging is not None, "home": home})

    def _columns(self, query: Query) -> Response:
        return as_json(summary.as_tables(summary.summarize(self._view.index))[1])

    def _describe(self, query: Query) -> Response:
        episode = self._episode(query.get("id", ""))
        part, card = episode.part, self._view.card()
        columns = [
            column
            for column in self._view.index.columns.values()
            if column.name not in FLAGS and 0 not in column.shape and episode.stores(column)
        ]
        if isinstance(part.metadata.get("task"), str):  # It replaces each row's, as in a batch.
            columns = [column for column in columns if column.name != TASK]
        columns.sort(key=_rank)
        is_clipped = episode.index.additions.clipped is not None
        layers = {name: layer.name for name, layer in episode.index.additions.holders.items()}
        return as_json(
            {
                "id": part.id,
                "rows": episode.rows,
                "return": spell(part.total_reward),
                "ending": summary.ending(part),
                "created": part.created // 1000,
                "seed": None if part.seed is None else str(part.seed),
                "group": part.group,
                "metadata": [
                    [key, value if isinstance(value, str) else orjson.dumps(value).decode()]
                    for key, value in part.metadata.items()
                ],
                "instruction": next(
                    (as_text(part.metadata[k]) for k in _INSTRUCTIONS if part.metadata.get(k)), None
                ),
                "verdict": {None: None, True: "bad", False: "good"}[is_bad(part)],
                "ranges": None if is_clipped else _kept_ranges(episode),
                "trimmable": not is_clipped,
                "fps": next(filter(_is_rate, [card.get("fps"), part.metadata.get("fps")]), None),
                "columns": [_described(c, card) | {"layer": layers.get(c.name)} for c in columns],
            }
        )

    def _frames(self, query: Query) -> Response:
        """Consecutive frames, one below the other in a PNG."""
        episode, picture, start, levels = self._locate_picture(query)
        most = strips.exact_rows(picture)
        stop = start + _number(query, "rows", 1, most, default=most)
        frames = strips.read(episode, picture, levels, range(episode.rows)[start:stop])
        return Response(strips.as_png(frames), "image/png")

    def _preview(self, query: Query) -> Response:
        """Frames `step` rows apart, in a JPEG: fast enough to play cameras at their own rate."""
        episode, picture, start, levels = self._locate_picture(query)
        step = _number(query, "step", 1, _MAX_STEP, default=1)
        rows = range(start, episode.rows, step)[: strips.preview_rows(picture)]
        shrink = _number(query, "shrink", 1, min(picture.size), default=1)
        frames = strips.read(episode, picture, levels, rows)
        return Response(strips.as_jpeg(frames, shrink), "image/jpeg")

    def _series(self, query: Query) -> Response:
        episode, column, start = self._locate(query)
        if column.text:
            raise UsageError(f"Column {column.name!r} holds text, which cannot be plotted.")
        stop = _number(query, "stop", start + 1, episode.rows, default=episode.rows)
        return as_json(series.series(episode, column, start, stop, _components(query, column)))

    def _values(self, query: Query) -> Response:
        episode, column, start = self._locate(query)
        stop = min(episode.rows, start + _VALUE_ROWS)
        return as_json(series.values(episode, column, start, stop, _components(query, column)))

    def _episode(self, id: str) -> StoredEpisode:
        episode = StoredEpisode.find(self._view.catalog, id)
        if episode is None:
            raise NotFoundError(
                f"Episode {id[:64]} is not in the dataset. It may have been pruned."
            )
        return episode

    def _locate(self, query: Query) -> tuple[StoredEpisode, Column, int]:
        episode = self._episode(query.get("id", ""))
        (column,) = self._view.columns([query.get("column", "")])
        return episode, column, _number(query, "start", 0, episode.rows - 1)

    def _locate_picture(self, query: Query) -> tuple[StoredEpisode, Picture, int, Levels]:
        episode, column, start = self._locate(query)
        picture = picture_of(column)
        if picture is None:
            raise UsageError(f"Column {column.name!r} is {column}, which is no picture.")
        levels = self._levels(episode.part.id, episode.rows.bit_length(), picture)
        return episode, picture, start, levels

    def _choose_levels(self, id: str, doublings: int, picture: Picture) -> Levels:
        return picture.levels(self._episode(id))


def _kept_ranges(episode: StoredEpisode) -> list[list[int | str]] | None:
    """None if the episode lacks the tag, or uses it for something else."""
    try:
        ranges = checked_ranges(episode.part.metadata[_KEEP], episode.rows)
    except (KeyError, UsageError):
        return None
    return [[start, stop, name] if name else [start, stop] for start, stop, name in ranges]


def _number(query: Query, name: str, least: int, most: int, default: int = 0) -> int:
    text = query.get(name, str(default))
    if not (text.isdecimal() and len(text) < 19 and least <= int(text) <= most):
        raise OutOfRangeError(f"{name} must be a number from {least} to {most}, got {text[:20]!r}.")
    return int(text)


def _components(query: Query, column: Column) -> slice:
    first = _number(query, "first", 0, math.prod(column.shape) - 1)
    return slice(first, first + _number(query, "lines", 1, series.MAX_LINES, series.LINES))


def _is_rate(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value < 1e6


def _rank(column: Column) -> int:
    if column.name == "reward":
        return 0
    return 1 if is_action(column.name) else 2 if is_observation(column) else 3


def _described(column: Column, card: JsonObject) -> JsonObject:
    common = {"name": column.name, "dtype": column.dtype_name, "shape": column.shape}
    if picture := picture_of(column):
        height, width = picture.size
        return {
            **common,
            "kind": "picture",
            "height": height,
            "width": width,
            "chunk": strips.exact_rows(picture),
            "previewChunk": strips.preview_rows(picture) if strips.is_large(picture) else None,
            "planes": picture.planes,
            "shownPlanes": min(picture.planes, MAX_PLANES),
        }
    return {
        **common,
        "kind": "text" if column.text else "plot",
        "size": math.prod(column.shape),
        "lines": series.LINES,
        "maxLines": series.MAX_LINES,
        "chunk": _VALUE_ROWS,
        "names": _names(column, card),
    }


def _names(column: Column, card: JsonObject) -> list[str] | None:
    """The card names every component, or those along the last axis."""
    names, size = (card.get("names") or {}).get(column.name), math.prod(column.shape)
    if not names or len(names) not in (size, *column.shape[-1:]):
        return None
    if len(names) == size:
        return list(names)
    return [f"{name}[{number}]" for number in range(size // len(names)) for name in names]
