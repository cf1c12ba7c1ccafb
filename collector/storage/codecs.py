"""Block codecs. They know only bytes, and release the GIL while they work."""

import threading
from collections.abc import Callable

import deflate
import numpy as np
import zstandard
from isal import isal_zlib

from collector.storage.folder import Buffer

crc32: Callable[..., int] = isal_zlib.crc32

DEFLATE_LEVEL = 6
ZSTD_LEVEL = 3
#: An empty final block, which finishes a deflate stream that ended in a flush.
DEFLATE_ENDING = b"\x03\x00"

#: The most that each codec can expand its input by.
MAX_RATIO = {"deflate": 1032, "zlib": 1032, "zstd": 32768, "lz4": 255}
#: What the codecs raise on bad input. pyarrow raises OSError.
DECODE_ERRORS = (deflate.DeflateError, zstandard.ZstdError, ValueError, OSError)


class _Contexts(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=ZSTD_LEVEL)
        self.decompressor = zstandard.ZstdDecompressor()


_zstd = _Contexts()


def as_bytes(array: np.ndarray) -> np.ndarray:
    """A flat uint8 view of an array, or of a contiguous copy of it."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def compress(codec: str, data: np.ndarray) -> Buffer:
    """Compress to a finished "zlib" or "zstd" stream."""
    if codec == "zstd":
        # The result keeps the capacity of the worst case until it is copied.
        return bytearray(_zstd.compressor.compress(data.data))
    return deflate.zlib_compress(data.data, DEFLATE_LEVEL)


def decode(codec: str, data: Buffer, size: int) -> np.ndarray:
    """Return the `size` bytes that a block holds."""
    if codec == "zstd":
        out = np.empty(size, np.uint8)
        decode_into(codec, data, size, 0, out)
        return out
    if codec == "lz4":
        import pyarrow

        decoded = pyarrow.decompress(data, size, "lz4_raw")
    elif codec == "zlib":
        decoded = deflate.zlib_decompress(data, size)
    else:
        decoded = deflate.deflate_decompress(b"".join((data, DEFLATE_ENDING)), size)
    if len(decoded) != size:
        raise ValueError(f"it holds {len(decoded)} bytes, not {size}")
    return np.frombuffer(decoded, np.uint8)


def decode_into(codec: str, data: Buffer, size: int, skip: int, out: np.ndarray) -> None:
    """Fill the uint8 array `out` from a block of `size` bytes, after its first `skip`."""
    if codec != "zstd":
        out[:] = decode(codec, data, size)[skip : skip + len(out)]
        return
    reader = _zstd.decompressor.stream_reader(data)
    if skip:
        reader.seek(skip)
    if reader.readinto(out) != len(out):
        raise ValueError(f"it holds fewer than {size} bytes")
