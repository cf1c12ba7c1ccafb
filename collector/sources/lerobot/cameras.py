"""A video feature: the layout of its frames, what depth codes mean, and each row's frame."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from collector._types import Array, Integers, JsonObject
from collector.errors import CollectorError, ConversionError
from collector.formats.containers.lazy import LazyColumn, mapped
from collector.formats.containers.video import Video
from collector.formats.frames.codec import MAX_SIDE
from collector.schema.columns import DTYPES, Column
from collector.sources.lerobot.files import WITHOUT_VIDEOS
from collector.sources.lerobot.meta import Listed, Meta

DRIFT = "The timestamp column does not count frames at the stated fps."
BY_COUNT = "The video has a frame for each row, so row n got frame n."
BY_TIME = "The video has more or fewer frames than rows, so each row got that of its timestamp."
#: LeRobot's, for a feature that states none. Lengths are in metres.
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
#: What the depth videos of BEHAVIOR-1K declare. libx265 cannot write that format.
_BEHAVIOR = {"video.codec": "libx265", "video.pix_fmt": "yuv420p16le"}


class _Codes(NamedTuple):
    """How a video holds measurements."""

    #: The grey format to which frames are converted; "" if they are taken as they are.
    grey: str
    #: How many codes span the range of depths; 0 if their meaning is not known.
    depths: int = 0


class Camera(NamedTuple):
    column: Column
    #: For depth, the millimetres that each code stands for.
    millimetres: Array | None = None
    grey: str = ""

    @classmethod
    def declared(cls, meta: Meta, key: str) -> "Camera":
        """As `info.json` describes it."""
        feature = meta.features[key]
        with (meta.folder / "meta/info.json").reading(f"the feature {key!r}"):
            info, shape = _info(feature), list(feature["shape"])
            if len(shape) == 3 and shape[0] in (1, 3) and shape[2] not in (1, 3):
                del shape[0]
            size: tuple[int, ...] = (
                int(info.get("video.height") or shape[0]),
                int(info.get("video.width") or shape[1]),
            )
            if not 0 < min(size) <= max(size) <= MAX_SIDE:
                raise ValueError(f"its size is {size}")
        # Either the videos are turned when shown, or the shape is wrong. Only they can tell.
        if size[0] != size[1] and tuple(shape[1::-1]) == size and meta.listed:
            with suppress(CollectorError):  # Reading a frame reports it.
                size = Video(meta.folder / meta.listed[0].clips[key].path).format.shown_size
        return cls._of(meta, key, size, _declared_codes(info))

    @classmethod
    def found(cls, meta: Meta, key: str, video: Video) -> "Camera":
        """As one of its files has it."""
        info, pixels = _info(meta.features[key]), video.measure()
        codes, declared = _codes(info, pixels), _declared_codes(info)
        if codes and declared and codes != declared:
            raise ConversionError(
                f"{video.file} has the pixel format {pixels}, but meta/info.json describes other "
                f"depth codes. Set the video.pix_fmt of {key!r} there to {pixels}."
            )
        return cls._of(meta, key, video.format.shown_size, codes)

    @classmethod
    def _of(cls, meta: Meta, key: str, size: tuple[int, ...], codes: _Codes | None) -> "Camera":
        if codes is None:
            return cls(Column(key, DTYPES["uint8"], (*size, 3)))
        if not codes.depths:
            return cls(Column(key, DTYPES["uint16"], size), None, codes.grey)
        with (meta.folder / "meta/info.json").reading(f"the feature {key!r}"):
            levels = _millimetres(_info(meta.features[key]), codes.depths)
        return cls(Column(key, levels.dtype, size), levels, codes.grey)

    def check(self, video: Video) -> None:
        if video.format.shown_size != self.column.shape[:2]:
            video.measure()
        if (size := video.format.shown_size) != self.column.shape[:2]:
            how = "" if size == video.format.size else ", once they are rotated as it says"
            raise ConversionError(
                f"{video.file} has frames of size {size}{how}, but {self.column.name!r} has the "
                f"size {self.column.shape[:2]} elsewhere. If all of its videos are alike, put that "
                "size in the feature's shape, video.height and video.width in meta/info.json, or "
                "import the dataset with `collector convert`."
            )

    def reading(self, video: Video) -> Video:
        """The video, set to give this camera's colours or codes."""
        return video.in_grey(self.grey) if self.grey else video

    def rows(self, video: Video, frames: Integers) -> LazyColumn:
        self.check(video)
        column = self.reading(video).column(frames, self.column.shape, self.column.dtype)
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
    codes = _declared_codes(info) if key in meta.videos else None
    return "mm" if codes and codes.depths else str(info.get("depth_unit") or "")


def _info(feature: JsonObject) -> JsonObject:
    return {**(feature.get("video_info") or {}), **(feature.get("info") or {})}


def _is_depth(info: JsonObject) -> bool:
    return bool(info.get("is_depth_map") or info.get("video.is_depth_map"))


def _is_behavior(info: JsonObject) -> bool:
    return all(info.get(name) == value for name, value in _BEHAVIOR.items())


def _declared_codes(info: JsonObject) -> _Codes | None:
    return _codes(info, str(info.get("video.pix_fmt") or "gray12le" * _is_depth(info)))


def _codes(info: JsonObject, pixels: str) -> _Codes | None:
    """None for colours. `pixels` is FFmpeg's name for the format of the frames."""
    wide = re.fullmatch(r"(gray|yuv\d+p)(1\d)([lb]e)?", pixels)
    if _is_depth(info):
        if (wide and wide[2] == "12") or info.get("video.depth_max") is not None:
            return _Codes("gray12le", 2**12)
        if _is_behavior(info):
            return _Codes("gray16le", 2**14)
        if wide and wide[1] != "gray":
            return _Codes("gray16le")
    return _Codes("") if wide and wide[1] == "gray" else None


def _millimetres(info: JsonObject, count: int) -> Array:
    defaults = _DEPTH_DEFAULTS | ({"depth_min": 0.0} if _is_behavior(info) else {})
    low, high, shift, is_log = (
        default if (given := info.get(f"video.{name}")) is None else given
        for name, default in defaults.items()
    )
    if not 0 <= low < high < math.inf or (is_log and not low + shift > 0):
        raise ValueError(f"its depths go from {low} to {high}, with the shift {shift}")
    metres = np.linspace(low, high, count)
    if is_log:
        metres = np.geomspace(low + shift, high + shift, count) - shift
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
    frames = frames_of_clip(video, episode, key, fps)
    if len(frames) == episode.rows:
        return frames
    times = timestamps()
    wanted, shown = episode.clips[key].start + times, video.times(frames.start, frames.stop)
    nearest = ((shown[1:] + shown[:-1]) / 2).searchsorted(wanted)
    near = np.abs(shown[nearest] - wanted) <= 0.5 / fps if frames else np.zeros(len(times), bool)
    if near.all() and (np.diff(nearest) >= 0).all():
        return np.asarray(nearest + frames.start)
    counts = f"{len(frames)} frames for the {episode.rows} rows of episode {episode.number}"
    if drifts(times, fps):
        raise ConversionError(
            f"{video.file} has {counts}, and their timestamp does not follow the video's clock, so "
            f"the frame of each row is not known. Correct that column, or {WITHOUT_VIDEOS}."
        )
    raise ConversionError(
        f"{video.file} has no frame at {wanted[near.argmin()]:.3f} s, where there is a row: it has "
        f"{counts}. Download it again, or {WITHOUT_VIDEOS}."
    )
