"""Several frames in one image file, one below the other."""

import io
import math

import numpy as np
from PIL import Image

from collector._types import Array
from collector.dataset.index_view import StoredEpisode
from collector.dataset.pictures import Levels, Picture

_MAX_ROWS = 32
_EXACT_PIXELS = 2**19
_PREVIEW_PIXELS = 2**21
_PREVIEW_ROWS = 16
#: PNG is too slow to play frames with more pixels than this.
_LARGE_PIXELS = 128 * 128


def is_large(picture: Picture) -> bool:
    return math.prod(picture.size) > _LARGE_PIXELS


def exact_rows(picture: Picture) -> int:
    return max(1, min(_MAX_ROWS, _EXACT_PIXELS // math.prod(picture.size)))


def preview_rows(picture: Picture) -> int:
    return max(1, min(_PREVIEW_ROWS, _PREVIEW_PIXELS // math.prod(picture.size)))


def read(episode: StoredEpisode, picture: Picture, levels: Levels, rows: range) -> Array:
    column = picture.column
    if rows.step == 1:
        return picture.frames(episode.read_column(column, rows.start, rows.stop), levels)
    values = np.concatenate([episode.read_column(column, row, row + 1) for row in rows])
    return picture.frames(values, levels)


def as_png(frames: Array) -> bytes:
    return _encoded(_image(frames), "PNG", compress_level=1)


def as_jpeg(frames: Array, shrink: int) -> bytes:
    """Each side is divided by `shrink`, and what is left over is cut off."""
    _, height, width, _ = frames.shape
    image = _image(frames[:, : height - height % shrink, : width - width % shrink])
    return _encoded(image.reduce(shrink) if shrink > 1 else image, "JPEG", quality=85)


def _image(frames: Array) -> Image.Image:
    return Image.fromarray(frames.reshape(-1, *frames.shape[2:]))


def _encoded(image: Image.Image, format: str, **options: int) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()
