"""An episode for a notebook: its pictures as an animation above its curves, with no script."""

import base64
import html
import io
import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from collector._types import Array
from collector.dataset.index_view import StoredEpisode
from collector.dataset.pictures import Picture, picture_of
from collector.schema.columns import FLAGS, HAS_OBSERVATION, Column

#: A longer episode shows every n-th row, and a wider column its first elements.
_MOST_FRAMES, _MOST_POINTS, _MOST_CURVES = 300, 1000, 16
_FRAME_HEIGHT, _WIDTH, _PLOT_HEIGHT = 224, 640, 64
_COLOURS = ("#3b6fd4", "#d9622b", "#2e9e6b", "#c4427a", "#8460c9", "#a08a1c", "#2699b0", "#777777")


class Shown(NamedTuple):
    """What `Dataset.show` returns. A notebook displays it, and `html` is a page of its own."""

    html: str

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return "<an episode, which a notebook displays>"


def shown(episode: StoredEpisode, columns: list[Column], fps: float) -> Shown:
    pictures = [picture for column in columns if (picture := picture_of(column))]
    seconds, part = episode.rows / fps, episode.part
    title = f"Episode {part.id}: {episode.rows - 1:,} steps, return {part.total_reward:.6g}"
    pieces = [f"<b>{html.escape(title)}</b>"]
    if isinstance(task := part.metadata.get("task"), str):
        pieces.append(html.escape(task))
    if pictures:
        pieces.append(_animation(episode, pictures, seconds))
    for column in columns:
        is_flag = column.name in (*FLAGS, HAS_OBSERVATION)
        if not (is_flag or column.text or picture_of(column) or not column.row_bytes):
            pieces.append(_plot(episode, column, seconds))
    return Shown("<div>" + "".join(f"<div>{piece}</div>" for piece in pieces) + "</div>")


def _every(episode: StoredEpisode, column: Column, step: int) -> list[Array]:
    pieces = episode.pieces([column], 0, episode.rows)
    return [arrays[column.name][-first % step :: step].copy() for first, arrays in pieces]


def _animation(episode: StoredEpisode, pictures: list[Picture], seconds: float) -> str:
    rows, strips = range(0, episode.rows, math.ceil(episode.rows / _MOST_FRAMES)), []
    for picture in pictures:
        levels, (height, width) = picture.levels(episode), picture.size
        size = max(1, round(width * _FRAME_HEIGHT / height)), _FRAME_HEIGHT
        scaling = Image.Resampling.NEAREST if height < _FRAME_HEIGHT else Image.Resampling.BOX
        frames = (
            picture.frames(episode.read_column(picture.column, r, r + 1), levels) for r in rows
        )
        strips.append([np.asarray(Image.fromarray(f[0]).resize(size, scaling)) for f in frames])
    first, *later = (Image.fromarray(np.hstack(row)) for row in zip(*strips, strict=True))
    file, duration = io.BytesIO(), max(11, round(1000 * seconds / len(rows)))
    first.save(file, "WEBP", save_all=True, append_images=later, duration=duration, method=0)
    names = html.escape(", ".join(picture.column.name for picture in pictures))
    encoded = base64.b64encode(file.getvalue()).decode()
    return f'<img alt="{names}" style="max-width:100%" src="data:image/webp;base64,{encoded}">'


def _plot(episode: StoredEpisode, column: Column, seconds: float) -> str:
    step = math.ceil(episode.rows / _MOST_POINTS)
    values = np.concatenate(_every(episode, column, step)).astype(float)
    values, rows = values.reshape(len(values), -1)[:, :_MOST_CURVES], np.arange(len(values)) * step
    real = column.meaning.is_real(*episode.index.ends(episode.position, rows))
    values[~real] = np.nan
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    x = rows / max(1, episode.rows - 1) * _WIDTH
    lines = []
    for number, curve in enumerate(values.T):
        y = 2 + (1 - (curve - low) / (high - low or 1)) * (_PLOT_HEIGHT - 4)
        points = " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(x, y, strict=True) if math.isfinite(b))
        colour = _COLOURS[number % len(_COLOURS)]
        lines.append(f'<polyline fill="none" stroke="{colour}" points="{points}"/>')
    moving = f'attributeName="x" from="0" to="{_WIDTH}" dur="{seconds}s" repeatCount="indefinite"'
    cursor = f'<rect width="1" height="{_PLOT_HEIGHT}" fill="#888"><animate {moving}/></rect>'
    label = html.escape(f"{column.name}: {low:.4g} to {high:.4g}")
    size = f'width="{_WIDTH}" height="{_PLOT_HEIGHT}" style="background:#8881"'
    return f"<small>{label}</small><br><svg {size}>{''.join(lines)}{cursor}</svg>"
