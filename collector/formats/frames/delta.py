"""The lossless codec for depth: each line of a frame less the line above, byte planes, zstd."""

import math

import numpy as np
import zstandard

from collector._types import Array
from collector.storage import codecs
from collector.storage.folder import Buffer


def encode(frame: Array) -> Buffer:
    size = frame.dtype.itemsize
    values = np.ascontiguousarray(frame).view(f"i{size}")
    gaps = values.copy()
    gaps[1:] -= values[:-1]
    # Small negative gaps become small odd numbers, so that the high bytes are nearly all zero.
    folded = (gaps << 1) ^ (gaps >> (8 * size - 1))
    return codecs.compress("zstd", codecs.as_bytes(folded.view(np.uint8).reshape(-1, size).T))


def decode(packet: Buffer, out: Array) -> None:
    size = out.dtype.itemsize
    if zstandard.frame_content_size(packet) != out.nbytes:
        raise ValueError(f"a frame does not have {out.nbytes} bytes")
    planes = codecs.decode("zstd", packet, out.nbytes).reshape(size, *out.shape)
    values = out.view(f"u{size}")
    values[...] = planes[-1]
    for plane in planes[-2::-1]:
        values *= 256
        values += plane
    # The lowest bit is the sign. It is taken from its byte, which is the least to read.
    signs = np.negative((planes[0] & 1).view(np.int8))
    values >>= 1
    signed = values.view(f"i{size}")
    signed ^= signs
    _accumulate(values.reshape(len(values), -1))


def _accumulate(lines: Array) -> None:
    """As `cumsum` along the first axis, in place. That is several times slower than these steps."""
    band = math.isqrt(len(lines))
    for first in range(1, band):
        below = lines[first::band]
        below += lines[first - 1 :: band][: len(below)]
    for first in range(band, len(lines), band):
        lines[first : first + band] += lines[first - 1]
