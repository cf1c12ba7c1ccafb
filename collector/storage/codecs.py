"""Block codecs. They know only bytes, and release the GIL while they work."""

import threading
from typing import Any

import cramjam
import deflate
import numpy as np
import zstandard
from isal import isal_zlib

from collector._types import Array
from collector.storage.folder import Buffer

#: Checking fewer bytes is quicker than giving up the GIL and waiting for it again.
_QUICK_BYTES = 2**18
DEFLATE_LEVEL = 6
ZSTD_LEVEL = 3
#: An empty final block, which finishes a deflate stream that ended in a flush.
DEFLATE_ENDING = b"\x03\x00"

#: The most that each codec can expand its input by.
MAX_RATIO = {"deflate": 1032, "zlib": 1032, "zstd": 32768, "lz4": 255, "none": 1}
#: What the codecs raise on bad input.
DECODE_ERRORS = (deflate.DeflateError, zstandard.ZstdError, cramjam.DecompressionError, ValueError)


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=ZSTD_LEVEL)
        self.matches_only = zstandard.ZstdCompressor(level=-1)
        self.decompressor = zstandard.ZstdDecompressor()


_zstd = _Contexts()


def as_bytes(array: Array) -> Array:
    """A flat uint8 view of an array, or of a contiguous copy of it."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def compress(codec: str, data: Array) -> Buffer:
    """Compress to a finished "zlib" or "zstd" stream."""
    if codec == "zstd":
        # The result keeps the capacity of the worst case until it is copied.
        return bytearray(_zstd.compressor.compress(data.data))
    return deflate.zlib_compress(data.data, DEFLATE_LEVEL)


def compress_noise(data: Array) -> Buffer:
    """A "zstd" stream without entropy coding, which takes most of the time on noisy numbers."""
    return bytearray(_zstd.matches_only.compress(data.data))


def crc32(data: Any, before: int = 0) -> int:
    """Of the two libraries, only ISA-L releases the GIL."""
    library = deflate if memoryview(data).nbytes < _QUICK_BYTES else isal_zlib
    return int(library.crc32(data, before))


def decode(codec: str, data: Buffer, size: int) -> Array:
    """Return the `size` bytes that a block holds."""
    if codec == "none":
        decoded = data
    elif codec == "zlib":
        decoded = deflate.zlib_decompress(data, size)
    elif codec == "deflate":
        decoded = deflate.deflate_decompress(b"".join((data, DEFLATE_ENDING)), size)
    else:
        out = np.empty(size, np.uint8)
        decode_into(codec, data, size, 0, out)
        return out
    _check_size(len(decoded), size)
    return np.frombuffer(decoded, np.uint8)


def decode_into(codec: str, data: Buffer, size: int, skip: int, out: Array) -> None:
    """Fill the uint8 array `out` from a block of `size` bytes, after its first `skip`."""
    if codec == "zstd":
        reader = _zstd.decompressor.stream_reader(data)
        if skip:
            reader.seek(skip)
        _check_size(reader.readinto(out), len(out))
    elif codec == "lz4" and len(out) == size:
        _check_size(cramjam.lz4.decompress_block_into(data, out.data, output_len=size), size)
    else:
        out[:] = decode(codec, data, size)[skip : skip + len(out)]


def decode_range(codec: str, data: Buffer, size: int, start: int, stop: int) -> Array:
    """Return bytes `start` to `stop` of a block of `size` bytes."""
    if codec != "zstd":
        return decode(codec, data, size)[start:stop]
    out = np.empty(stop - start, np.uint8)
    decode_into(codec, data, size, start, out)
    return out


def _check_size(found: int, expected: int) -> None:
    if found != expected:
        raise ValueError(f"it yields {found} bytes, not {expected}")
