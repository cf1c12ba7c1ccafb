"""The lossless codec for depth: each line of a frame less the line above, byte planes, zstd."""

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
        values <<= 8
        values |= plane
    signs = -(values & 1)
    values >>= 1
    values ^= signs
    # A line at a time is several times faster than `cumsum` along the first axis.
    lines = list(values.reshape(len(values), -1))
    for above, line in zip(lines, lines[1:], strict=False):
        line += above
