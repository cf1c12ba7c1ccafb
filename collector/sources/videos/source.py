"""Video files as episodes. Opening one reads its table of frames, and decodes none."""

import functools
import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from collector._types import Integers
from collector.errors import ConversionError
from collector.formats.containers.lazy import Columns, Lazy, LazyColumn, whole
from collector.formats.containers.path import SourcePath
from collector.formats.containers.video import Video
from collector.formats.frames.packets import Packets
from collector.schema.meaning import Meaning
from collector.schema.records import UNKNOWN, Ending
from collector.sources.align import SHIFTS
from collector.sources.frames import is_kept
from collector.sources.importer import Importer, Probe
from collector.sources.source import Episode, EpisodeAt, OneFileSource, Options, without_steps
from collector.sources.table.source import passed_over
from collector.sources.table.text import text_suffix
from collector.sources.videos.tables import IMAGE, rows_beside
from collector.storage.pool import concurrently

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm")
#: With key frames further apart, sampling a short window is mostly decoding other frames.
_LONG_GROUP = 32


class _Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    meaning: Meaning | None = None


class _Listed(NamedTuple):
    """What is kept of a video between opening and reading it."""

    #: The frame of each row.
    frames: range | Integers
    types: dict[str, _Type]
    ending: Ending
    notes: list[str]
    fps: float
    codec: str
    is_kept: bool


class Videos(OneFileSource):
    uses: tuple[str, ...] = ("alignment", "mapping", "decimal")

    def __init__(self, path: SourcePath, options: Options) -> None:
        super().__init__(path, "videos", SHIFTS[options.alignment or "into"])
        self._options, self._files = options, _paired(path)
        if not self._files:
            raise ConversionError(f"{path} holds no file that ends in {', '.join(VIDEO_SUFFIXES)}.")
        self.count, tables = len(self._files), [t for _, t in self._files if t is not None]
        if bare := [video for video, table in self._files if tables and table is None]:
            raise ConversionError(
                f"{bare[0]} has no table, but {tables[0]} is one. Move the videos without tables "
                f'to a folder of their own, and mix the two in a loader with missing="zeros".'
            )
        if not tables:
            self.uses = ()
        if options.boundaries == "files":
            self.uses += ("boundaries",)
        if not path.is_file():
            self.notes += passed_over(path, [*(video for video, _ in self._files), *tables])
        self._listed = concurrently([path.holder], self._list, range(self.count))
        sound = [listed for listed in self._listed if isinstance(listed, _Listed)]
        #: A table has whole numbers in one file, and fractions in the next.
        self._dtypes: dict[str, np.dtype] = {}
        for name, dtype in {(n, t.dtype) for listed in sound for n, t in listed.types.items()}:
            known = self._dtypes.setdefault(name, dtype)
            if "U" not in (known.kind, dtype.kind):
                self._dtypes[name] = np.result_type(known, dtype)
        self.video_codecs = {IMAGE: sound[0].codec} if sound else {}
        rates = sorted({listed.fps for listed in sound if listed.fps})
        if rates and rates[-1] <= 1.01 * rates[0]:
            self.card["fps"] = rates[len(rates) // 2]
        elif rates:
            self.notes.append(
                f"Rates differ: the videos have {rates[0]:g} to {rates[-1]:g} frames a second, and "
                f'each frame is a row. Filter by metadata["fps"] to train on one rate.'
            )

    def _list(self, position: int) -> _Listed | ConversionError:
        file, table = self._files[position]
        try:
            video = Video(file)
            rows = None if table is None else rows_beside(video, table, self._options)
        except ConversionError as error:
            return error
        types = {IMAGE: _Type(video.shape, np.dtype(np.uint8))}
        frames: range | Integers = range(len(video))
        ending, notes = UNKNOWN, list[str]()
        if rows is not None:
            frames = whole(rows.columns.pop(IMAGE)) if IMAGE in rows.columns else range(0)
            types |= {n: _Type(c.shape[1:], c.dtype, c.meaning) for n, c in rows.columns.items()}
            ending, notes = rows.ending, rows.notes
        if video.frames_per_key > _LONG_GROUP:
            notes.append(
                f"Key frames are over {_LONG_GROUP} frames apart, so a window decodes many that it "
                f"does not show. `collector convert {self.name} OUT --codec {IMAGE}=h264` makes a "
                f"copy that is sampled faster."
            )
        asks_to_keep = is_kept(self._options.codecs, IMAGE)
        if asks_to_keep and video.why_not_kept:
            notes.append(
                f"A video cannot be kept as it is, since {video.why_not_kept}. It is stored "
                f"decoded, unless --codec {IMAGE}=h264 is given."
            )
        kept = not video.why_not_kept
        return _Listed(frames, types, ending, notes, video.fps, video.format.codec, kept)

    def _sound(self, position: int) -> _Listed:
        if isinstance(listed := self._listed[position], ConversionError):
            raise ConversionError(*listed.args)
        return listed

    def video(self, position: int, name: str) -> tuple[Video, Sequence[int] | Integers]:
        return Video(self._files[position][0]), self._sound(position).frames

    @contextmanager
    def opened(self) -> Iterator[EpisodeAt]:
        yield self._episode

    def _episode(self, position: int) -> Episode:
        (file, table), listed = self._files[position], self._sound(position)
        if (rows := len(listed.frames)) < 2:
            return Episode(without_steps(), position, str(file))
        video = functools.cache(lambda: Video(file))

        @functools.cache
        def read_table() -> dict[str, Lazy]:
            return rows_beside(video(), table, self._options).columns if table else {}

        columns: Columns = {IMAGE: _frames(video, listed)}
        for name, (shape, dtype, meaning) in listed.types.items():
            if name != IMAGE:
                dtype = dtype if dtype.kind == "U" else self._dtypes[name]
                read = functools.partial(_table_rows, read_table, name, dtype)
                columns[name] = column = Lazy((rows, *shape), dtype, read)
                column.meaning = meaning
        metadata = {"file": file.name, "fps": listed.fps}
        return Episode(columns, position, str(file), listed.ending, [*listed.notes], metadata)


def _table_rows(
    read_table: Callable[[], dict[str, Lazy]], name: str, dtype: np.dtype, start: int, stop: int
) -> np.ndarray:
    values = read_table()[name][start:stop]
    return values if dtype.kind == "U" else values.astype(dtype)


def _frames(video: Callable[[], Video], listed: _Listed) -> LazyColumn:
    """The file is opened only when rows are read."""
    opened = functools.cache(lambda: video().rows(np.asarray(listed.frames)))

    def packets(start: int, stop: int) -> Packets | None:
        return video().packets(np.asarray(listed.frames[start:stop]))

    shape = (len(listed.frames), *listed.types[IMAGE].shape)
    column = Lazy(shape, np.uint8, lambda a, b: opened()[a:b], packets if listed.is_kept else None)
    column.fingerprint = lambda: video().fingerprint(np.asarray(listed.frames))
    return column


def _stem(file: SourcePath) -> str:
    name = file.name.casefold()
    return (
        name.rpartition(suffix)[0] if (suffix := text_suffix(file)) else posixpath.splitext(name)[0]
    )


def _is_table(file: SourcePath) -> bool:
    """A .json or .txt file beside a video is usually a description."""
    return text_suffix(file) in (".csv", ".tsv", ".jsonl", ".ndjson")


def _paired(path: SourcePath) -> list[tuple[SourcePath, SourcePath | None]]:
    """Each video, with its table."""
    is_file = path.is_file()
    files = (path.parent if is_file else path).files()
    tables: dict[str, list[SourcePath]] = {}
    for file in filter(_is_table, files):
        tables.setdefault(_stem(file), []).append(file)
    found = []
    for video in [path] if is_file else [file for file in files if file.suffix in VIDEO_SUFFIXES]:
        if len(own := tables.get(_stem(video), [])) > 1:
            raise ConversionError(f"Both {own[0]} and {own[1]} go with {video}. Remove one.")
        found.append((video, own[0] if own else None))
    return found


def _detect(probe: Probe) -> bool:
    """Not where the videos only lie beside a table of steps, as recordings of it."""
    if not probe.is_folder:
        return probe.path.suffix in VIDEO_SUFFIXES
    files = probe.path.files()
    if probe.file is not None or not any(file.suffix in VIDEO_SUFFIXES for file in files):
        return False
    tables = set(map(_stem, filter(_is_table, files)))
    is_paired = any(_stem(file) in tables for file in files if file.suffix in VIDEO_SUFFIXES)
    return is_paired or not tables


IMPORTERS = (Importer("videos", _detect, Videos, aliases=("video", "mp4"), loose_files=True),)
