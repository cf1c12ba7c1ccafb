"""An episode as an mp4, a GIF or a PNG contact sheet."""

import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from collector import _args
from collector._files import replacing
from collector._types import Array, PathOrUrl, Progress
from collector.dataset.dataset import Dataset, view_of
from collector.dataset.index_view import StoredEpisode
from collector.dataset.pictures import Picture, picture_of
from collector.envs.encoders import GifEncoder, Mp4Encoder
from collector.errors import OutOfRangeError, StorageError, UsageError

SHEET_FRAMES = 40
#: Frames are enlarged by a whole factor until they are at least this high.
_LEAST_HEIGHT = {".mp4": 256, ".gif": 192, ".png": 128}
_MAX_SIDE = 8192
#: A GIF and a contact sheet are built in memory.
_MAX_HELD_PIXELS = 2**29
_GAP, _CAPTION = 4, 18
_BACKGROUND, _INK = (24, 26, 32), (220, 224, 232)


def write_video(
    data: Dataset,
    index: int,
    out: PathOrUrl,
    *,
    columns: Sequence[str] = (),
    start: int = 0,
    stop: int | None = None,
    every: int | None = None,
    fps: float = 30,
    scale: int | None = None,
    progress: Progress | None = None,
) -> int:
    """Write rows of an episode in the format that the name `out` ends in; return their number.

    The pictures in `columns`, by default all, stand side by side. Without `every`, a video has
    every row, and a contact sheet 40 from the first to the last. The file appears when complete.
    """
    if "://" in os.fspath(out):
        raise UsageError("--out must be a local file, got a URL. Write it here, then copy it.")
    path = Path(out).expanduser()
    kind = path.suffix.lower()
    if kind not in _LEAST_HEIGHT:
        raise UsageError(f"--out must end in .mp4, .gif or .png, got {path.name!r}.")
    if not 0.01 <= fps <= 1000:
        raise UsageError(f"--fps must be from 0.01 to 1000, got {fps}.")
    episode = view_of(data).episode(index)
    rows = _rows(episode, start, stop, every, kind)
    screen = _Screen(episode, _pictures(data, episode, columns), scale, kind)
    if kind != ".mp4" and len(rows) * screen.height * screen.width > _MAX_HELD_PIXELS:
        raise UsageError(
            f"{len(rows):,} frames of {screen.width}x{screen.height} are too many for a {kind} "
            f"file. Write an .mp4, or take fewer with --every, --stop or --scale."
        )
    frames = screen.frames(rows, progress)
    try:
        with replacing(path) as temporary:
            if kind == ".png":
                _sheet(frames, rows, screen).save(temporary, "PNG")
            else:
                encoder = (Mp4Encoder if kind == ".mp4" else GifEncoder)(
                    temporary, fps, screen.shape
                )
                for frame in frames:
                    encoder.add(frame)
                encoder.close()
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror or error}.") from error
    return len(rows)


def _rows(
    episode: StoredEpisode, start: int, stop: int | None, every: int | None, kind: str
) -> Sequence[int]:
    stop = episode.rows if stop is None else stop
    if not 0 <= start < stop <= episode.rows:
        raise OutOfRangeError(
            f"The episode has {episode.rows} rows, so --start {start} and --stop {stop} must "
            f"satisfy 0 <= start < stop <= {episode.rows}."
        )
    if every is None and kind == ".png" and stop - start > SHEET_FRAMES:
        return cast(
            Sequence[int], np.linspace(start, stop - 1, SHEET_FRAMES).round().astype(int).tolist()
        )
    return range(start, stop, _args.whole_number("--every", 1 if every is None else every))


def _pictures(data: Dataset, episode: StoredEpisode, names: Sequence[str]) -> list[Picture]:
    pictures = []
    for column in view_of(data).columns(names or None):
        picture = picture_of(column, asked_for=bool(names))
        if picture is None and names:
            raise UsageError(
                f"Column {column.name!r} is {column}, but a picture has numbers on two or more "
                f"axes. Leave out --column to take every picture."
            )
        if picture is not None and (names or episode.stores(column)):
            pictures.append(picture)
    if not pictures:
        raise UsageError(
            f"{view_of(data).where} has no frames; its columns are {', '.join(data.schema)}. Plot "
            f"these with `collector view`, or record frames with `collector collect --pixels`."
        )
    return pictures


class _Screen:
    """Pictures side by side, each enlarged by a whole factor to about the same height."""

    def __init__(
        self, episode: StoredEpisode, pictures: list[Picture], scale: int | None, kind: str
    ) -> None:
        self._episode, self._pictures = episode, pictures
        tallest = max(picture.size[0] for picture in pictures)
        widths = [picture.size[1] * (tallest // picture.size[0]) for picture in pictures]
        if scale is None:
            scale = max(1, min(math.ceil(_LEAST_HEIGHT[kind] / tallest), 2048 // sum(widths)))
        scale = _args.whole_number("--scale", scale)
        self._factors = [scale * (tallest // picture.size[0]) for picture in pictures]
        self.height = scale * tallest
        self.width = scale * sum(widths) + _GAP * (len(pictures) - 1)
        self.shape = (self.height, self.width, 3)
        if max(self.shape) > _MAX_SIDE:
            raise UsageError(
                f"A frame would be {self.width}x{self.height}, but a side may have {_MAX_SIDE} "
                f"pixels. Lower --scale, or choose pictures with --column."
            )

    def frames(self, rows: Sequence[int], progress: Progress | None) -> Iterator[Array]:
        levels = [picture.levels(self._episode) for picture in self._pictures]
        for done, values in enumerate(self._values(rows), 1):
            frame = np.full(self.shape, _BACKGROUND, np.uint8)
            left = 0
            for picture, picture_levels, n in zip(
                self._pictures, levels, self._factors, strict=True
            ):
                tile = (
                    picture.frames(values[picture.column.name], picture_levels)[0]
                    .repeat(n, 1)
                    .repeat(n, 0)
                )
                top = (self.height - len(tile)) // 2
                frame[top : top + len(tile), left : left + tile.shape[1]] = tile
                left += tile.shape[1] + _GAP
            yield frame
            if progress:
                progress(done, len(rows))

    def _values(self, rows: Sequence[int]) -> Iterator[dict[str, Array]]:
        """Yield each of `rows` alone. Rows that lie close together are read in one pass."""
        columns = [picture.column for picture in self._pictures]
        close = isinstance(rows, range) and rows.step <= 16
        for start, stop in [(rows[0], rows[-1] + 1)] if close else [(r, r + 1) for r in rows]:
            for first, arrays in self._episode.pieces(columns, start, stop):
                for i in range(len(arrays[columns[0].name])):
                    if first + i in rows:
                        yield {name: array[i : i + 1] for name, array in arrays.items()}


def _sheet(frames: Iterator[Array], rows: Sequence[int], screen: _Screen) -> Image.Image:
    height, width = screen.height + _CAPTION, screen.width + _GAP
    across = min(len(rows), math.ceil(math.sqrt(1.35 * len(rows) * height / width)))
    size = across * width + _GAP, math.ceil(len(rows) / across) * height + _GAP
    sheet = Image.new("RGB", size, _BACKGROUND)
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(11)
    for place, (row, frame) in enumerate(zip(rows, frames, strict=True)):
        left, top = _GAP + place % across * width, _GAP + place // across * height
        sheet.paste(Image.fromarray(frame), (left, top))
        pen.text((left + 1, top + screen.height + 1), f"{row:,}", _INK, font)
    return sheet
