"""The argument `codecs=`, and which columns each codec can hold."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple, TypeAlias

import numpy as np

from collector import _args
from collector._optional import require
from collector.errors import SchemaError, UsageError
from collector.schema.columns import Column, is_step

LOSSLESS, KEEP = "lossless", "keep"
VIDEO = ("h264", "av1", "hevc")
LOSSY = ("jpeg", *VIDEO)
#: Every codec that a shard may hold. "png" and "hevc" come only from `codecs="keep"`.
STORED = (*LOSSY, "png", "delta")
MAX_SIDE = 16384
MAX_KEYFRAMES = 1000
#: FFmpeg's numbers for colour ranges, and for the matrix that it takes where none is stated.
LIMITED_RANGE, FULL_RANGE, BT601 = 1, 2, 6


class _Settings(NamedTuple):
    quality: int | None = None
    lowest: int = 0
    highest: int = 0
    keyframes: int | None = None


_SETTINGS = {
    "jpeg": _Settings(95, 1, 100),
    "h264": _Settings(24, 1, 51, 2),
    "av1": _Settings(30, 1, 63, 2),
    "delta": _Settings(),
}


@dataclass(frozen=True)
class Codec:
    """How one column's frames are encoded: "jpeg", "h264", "av1", or the lossless "delta".

    Args:
        quality: JPEG's quality (95 by default), or a video's crf (24 for H.264, 30 for AV1), where
            less is better.
        keyframes: The rows in a video's group of pictures, 2 by default. More make it smaller, and
            slower to sample.
    """

    name: str
    quality: int | None = None
    keyframes: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name not in _SETTINGS:
            raise UsageError(
                f"A codec must be one of {', '.join(map(repr, _SETTINGS))}, got {self.name!r}."
            )
        own = _SETTINGS[self.name]
        limits = {"quality": (own.lowest, own.highest), "keyframes": (1, MAX_KEYFRAMES)}
        for name, (low, high) in limits.items():
            given, value = getattr(self, name), getattr(own, name)
            if given is not None and value is None:
                raise UsageError(f"The codec {self.name!r} has no {name}. Leave it out.")
            if given is not None:
                value = _args.whole_number(f"{name} for {self.name}", given, low, high)
            object.__setattr__(self, name, value)


Codecs: TypeAlias = Mapping[str, str | Codec] | None


def chosen_codecs(codecs: Codecs) -> dict[str, Codec]:
    """Check the argument `codecs=`, and that the packages it needs are installed."""
    if not isinstance(codecs, Mapping | None):
        raise UsageError(
            f"codecs must name each column, as in codecs={{'image': 'h264'}}, got {codecs!r}."
        )
    chosen = {}
    for name, given in (codecs or {}).items():
        _args.names("codecs", [name])
        if given == KEEP:
            raise UsageError(f'codecs: "keep" applies only to convert. Give {name!r} a codec.')
        if given != LOSSLESS:
            codec = chosen[name] = given if isinstance(given, Codec) else Codec(given)
            if codec.name in LOSSY:
                library(codec.name)
    return chosen


def library(codec: str) -> ModuleType:
    """The optional package that encodes and decodes a lossy codec."""
    return require("simplejpeg" if codec == "jpeg" else "av", purpose=f"The codec {codec!r}")


def one_thread(av: ModuleType) -> dict[str, int]:
    """The options that keep PyAV's scaler on the calling thread, as it is by itself before 17."""
    return {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}


def suits(codec: str, column: Column) -> bool:
    shape = column.shape
    if column.text or len(shape) not in (2, 3) or 0 in shape or max(shape) > MAX_SIDE:
        return False
    if codec == "delta":
        return column.dtype != bool
    if codec == "png":
        return column.dtype.kind in "biu" and shape[2:] in ((), (1,), (2,), (3,), (4,))
    return column.dtype == np.uint8 and shape[2:] in ((), (1,), (3,))


def check_codecs(codecs: Mapping[str, Codec], columns: Iterable[Column]) -> None:
    """Raise if one of these columns has a codec that cannot hold it."""
    for column in columns if codecs else ():
        codec = codecs.get(column.name)
        if codec is None:
            continue
        if is_step(column.name):
            raise SchemaError(f"codecs names {column.name!r}, which is no frame. Leave it out.")
        if not suits(codec.name, column):
            takes = "uint8 of shape (H, W, 3), (H, W, 1) or (H, W)"
            advice = "Put the channels last, or leave it out of codecs= to store it losslessly"
            if codec.name == "delta":
                takes, advice = "numbers of shape (H, W) or (H, W, C)", "Leave it out of codecs="
            elif column.dtype != np.uint8 and suits("delta", column):
                advice = 'Store it losslessly: with no codec, or with "delta"'
            raise SchemaError(
                f"Column {column.name!r} is {column}, but the codec {codec.name!r} takes {takes}, "
                f"up to {MAX_SIDE:,} a side. {advice}."
            )
