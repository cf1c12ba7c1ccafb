"""Segments of one deflate stream that each decode alone, as the blocks of an npz member do.

libdeflate is about twice as fast as zlib and writes fewer bytes, but makes only finished streams.
Such a stream becomes a segment once the "final" bit of its last block is cleared and an empty
stored block pads it to a byte. Only decoding finds that bit, and zlib's `inflate(Z_BLOCK)` reports
it, which Python does not expose; so it is called through ctypes. Without a loadable zlib, the
segments are made by Python's zlib. Ms. Pac-Man's frames are 32% smaller with libdeflate.
"""

import ctypes
import functools
import zlib

import deflate
import numpy as np

from collector._types import Array
from collector.storage.codecs import DEFLATE_LEVEL
from collector.storage.folder import Buffer

_Z_BLOCK, _RAW = 5, -15
_UNUSED_BITS, _IN_LAST_BLOCK, _AT_BOUNDARY = 63, 64, 128
_SCRATCH = 2**19


class _ZStream(ctypes.Structure):
    _fields_ = [
        ("next_in", ctypes.c_void_p),
        ("avail_in", ctypes.c_uint),
        ("total_in", ctypes.c_ulong),
        ("next_out", ctypes.c_void_p),
        ("avail_out", ctypes.c_uint),
        ("total_out", ctypes.c_ulong),
        ("internal", ctypes.c_void_p * 5),
        ("data_type", ctypes.c_int),
        ("adler", ctypes.c_ulong),
        ("reserved", ctypes.c_ulong),
    ]


def compress_segment(data: Array) -> Buffer:
    """Compress a uint8 array to a byte-aligned segment that refers to nothing before it."""
    library = _zlib_library()
    if library is not None and len(data) > 256:
        stream = bytearray(deflate.deflate_compress(data.data, DEFLATE_LEVEL))
        if _unfinish(library, stream):
            return stream
    compressor = zlib.compressobj(4, zlib.DEFLATED, _RAW)
    return compressor.compress(data.data) + compressor.flush(zlib.Z_FULL_FLUSH)


@functools.cache
def _zlib_library() -> ctypes.CDLL | None:
    for name in ("libz.so.1", "libz.1.dylib", "zlib1.dll"):
        try:
            library = ctypes.CDLL(name)
        except OSError:
            continue
        library.zlibVersion.restype = ctypes.c_char_p
        return library
    return None


def _unfinish(library: ctypes.CDLL, stream: bytearray) -> bool:
    """Turn a finished stream into a segment, in place. False if zlib could not walk it."""
    bounds = _last_block(library, bytes(stream))
    if bounds is None:
        return False
    header, end = bounds
    stream[header // 8] &= ~(1 << header % 8)
    del stream[(end + 7) // 8 :]
    if end % 8:
        stream[-1] &= (1 << end % 8) - 1
    if -end % 8 < 3:  # The empty stored block's header takes three zero bits.
        stream.append(0)
    stream += b"\x00\x00\xff\xff"
    return True


def _last_block(library: ctypes.CDLL, data: bytes) -> tuple[int, int] | None:
    """The bit positions at which the stream's last block starts and ends."""
    scratch = np.empty(_SCRATCH, np.uint8)
    state = _ZStream(next_in=np.frombuffer(data, np.uint8).ctypes.data, avail_in=len(data))
    pointer = ctypes.byref(state)
    if library.inflateInit2_(pointer, _RAW, library.zlibVersion(), ctypes.sizeof(state)) != 0:
        return None
    try:
        header = 0
        while True:
            state.next_out, state.avail_out = scratch.ctypes.data, _SCRATCH
            if library.inflate(pointer, _Z_BLOCK) != 0:
                return None
            if state.data_type & _AT_BOUNDARY:
                position = 8 * (len(data) - state.avail_in) - (state.data_type & _UNUSED_BITS)
                if state.data_type & _IN_LAST_BLOCK:
                    return header, position
                header = position
    finally:
        library.inflateEnd(pointer)
