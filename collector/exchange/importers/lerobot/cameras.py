"""A video feature: the layout of its frames, what depth codes mean, and each row's frame."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from collector._types import Array, Integers, JsonObject
from collector.errors import ConversionError
from collector.exchange.importers.lerobot.files import WITHOUT_VIDEOS
from collector.exchange.importers.lerobot.meta import Listed, Meta
from collector.formats.containers.lazy import LazyColumn, mapped
from collector.formats.containers.video import Video
from collector.formats.frames.codec import MAX_SIDE
from collector.schema.columns import DTYPES, Column

DRIFT = "The timestamp column does not count frames at the stated fps."
BY_COUNT = "The video has a frame for each row, so row n got frame n."
BY_TIME = "The video has more or fewer frames than rows, so each row got that of its timestamp."
_DEPTH_CODES = 2**12
#: LeRobot's, for a feature that states none. Lengths are in metres.
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}


class Camera(NamedTuple):
    column: Column
    #: For depth, the millimetres that each code stands for.
    millimetres: Array | None

    @classmethod
    def declared(cls, meta: Meta, key: str) -> "Camera":
        """As `info.json` describes it."""
        feature = meta.features[key]
        with (meta.folder / "meta/info.json").reading(f"the feature {key!r}"):
            info, shape = _info(feature), list(feature["shape"])
            if len(shape) == 3 and shape[0] in (1, 3) and shape[2] not in (1, 3):
                del shape[0]
            size = (
                int(info.get("video.height") or shape[0]),
                int(info.get("video.width") or shape[1]),
            )
            if not 0 < min(size) <= max(size) <= MAX_SIDE:
                raise ValueError(f"its size is {size}")
            pixels = info.get("video.pix_fmt") or ("gray12le" if _is_depth(info) else "")
        return cls._of(meta, key, size, str(pixels))

    @classmethod
    def found(cls, meta: Meta, key: str, video: Video) -> "Camera":
        """As one of its files has it."""
        return cls._of(meta, key, video.format.size, video.pixel_format())

    @classmethod
    def _of(cls, meta: Meta, key: str, size: tuple[int, int], pixels: str) -> "Camera":
        if not pixels.startswith("gray1"):
            return cls(Column(key, DTYPES["uint8"], (*size, 3)), None)
        with (meta.folder / "meta/info.json").reading(f"the feature {key!r}"):
            info = _info(meta.features[key])
            if not (_is_depth(info) and pixels.startswith("gray12")):
                return cls(Column(key, DTYPES["uint16"], size), None)
            levels = _millimetres(info)
        return cls(Column(key, levels.dtype, size), levels)

    def check(self, video: Video) -> None:
        if video.format.size != self.column.shape[:2]:
            raise ConversionError(
                f"{video.file} has frames of size {video.format.size}, but {self.column.name!r} "
                f"has the size {self.column.shape[:2]} elsewhere. If all of its videos are alike, "
                "correct the feature in meta/info.json."
            )

    def rows(self, video: Video, frames: Integers) -> LazyColumn:
        self.check(video)
        column = video.column(frames, self.column.shape, self.column.dtype)
        if self.millimetres is None:
            return column
        return mapped(column, partial(self.millimetres.take, mode="clip"))


def declared_codec(meta: Meta, key: str) -> str:
    return str(_info(meta.features[key]).get("video.codec") or "video")


def depth_unit(meta: Meta, key: str) -> str | None:
    """That of a feature's column here: "" if it is not known, and None if it is no depth."""
    info = _info(meta.features.get(key, {}))
    if not _is_depth(info):
        return None
    coded = key in meta.videos and str(info.get("video.pix_fmt", "gray12")).startswith("gray12")
    return "mm" if coded else str(info.get("depth_unit") or "")


def _info(feature: JsonObject) -> JsonObject:
    return {**(feature.get("video_info") or {}), **(feature.get("info") or {})}


def _is_depth(info: JsonObject) -> bool:
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


def _millimetres(info: JsonObject) -> Array:
    low, high, shift, is_log = (
        default if (given := info.get(f"video.{name}")) is None else given
        for name, default in _DEPTH_DEFAULTS.items()
    )
    if not 0 <= low < high < math.inf or (is_log and not low + shift > 0):
        raise ValueError(f"its depths go from {low} to {high}, with the shift {shift}")
    metres = np.linspace(low, high, _DEPTH_CODES)
    if is_log:
        metres = np.geomspace(low + shift, high + shift, _DEPTH_CODES) - shift
    # More than 65 m does not fit in 16 bits.
    return np.rint(metres * 1000).astype(np.uint16 if high <= 65.535 else np.uint32)


def drifts(times: Array, fps: float) -> bool:
    """Whether a row's timestamp is nearer to another row's place than to its own."""
    return not (np.abs(times - np.arange(len(times)) / fps) <= 0.5 / fps).all()


def frames_of_clip(video: Video, episode: Listed, key: str, fps: float) -> range:
    clip, first = episode.clips[key], video.times(0, 2)
    half = min([1 / fps, *np.diff(first)]) / 2
    return range(video.before(clip.start - half), video.before(clip.stop - half))


def frames_of_rows(
    video: Video, episode: Listed, key: str, fps: float, timestamps: Callable[[], Array]
) -> range | Integers:
    """Row n has frame n, if the clip has a frame for each row. Otherwise the timestamps choose."""
    own = frames_of_clip(video, episode, key, fps)
    if len(own) == episode.rows:
        return own
    times = timestamps()
    wanted, shown = episode.clips[key].start + times, video.times(own.start, own.stop)
    nearest = ((shown[1:] + shown[:-1]) / 2).searchsorted(wanted)
    near = np.abs(shown[nearest] - wanted) <= 0.5 / fps if own else np.zeros(len(times), bool)
    if near.all() and (np.diff(nearest) >= 0).all():
        return np.asarray(nearest + own.start)
    counts = f"{len(own)} frames for the {episode.rows} rows of episode {episode.number}"
    if drifts(times, fps):
        raise ConversionError(
            f"{video.file} has {counts}, and their timestamp does not follow the video's clock, so "
            f"the frame of each row is not known. Correct that column, or {WITHOUT_VIDEOS}."
        )
    raise ConversionError(
        f"{video.file} has no frame at {wanted[near.argmin()]:.3f} s, where there is a row: it has "
        f"{counts}. Download it again, or {WITHOUT_VIDEOS}."
    )
