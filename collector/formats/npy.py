"""The header of an npy member, through numpy's own functions. Nothing is ever unpickled."""

import functools
import io
import math
import os
import threading
from typing import NamedTuple, Protocol

import numpy as np
from numpy.lib import format as npy_format

from collector._types import Array

MAX_HEADER = 10_000 + 12

#: numpy parses headers with `ast`, which in Python 3.11 fails when two threads are in it.
_parsing = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_parsing.acquire, after_in_parent=_parsing.release, after_in_child=_parsing.release
    )


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Header(NamedTuple):
    """`size` is the header's own length in bytes."""

    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    size: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def write_header(array: Array) -> bytes:
    file = io.BytesIO()
    described = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    npy_format.write_array_header_1_0(file, described)
    return file.getvalue()


def read_header(file: Readable) -> Header:
    """Raises ValueError if the file does not start with a sound header."""
    head = file.read(10)
    if head[6:7] != b"\x01":
        head += file.read(2)
    length = int.from_bytes(head[8:], "little")
    if not head.startswith(npy_format.MAGIC_PREFIX) or length > MAX_HEADER:
        raise ValueError("a member is not an npy array")
    return _parse(head + file.read(length))


@functools.lru_cache(maxsize=1024)
def _parse(data: bytes) -> Header:
    file = io.BytesIO(data)
    first = npy_format.read_magic(file) == (1, 0)
    try:
        read = npy_format.read_array_header_1_0 if first else npy_format.read_array_header_2_0
        with _parsing:
            shape, fortran, dtype = read(file)
    except Exception as error:  # numpy lets the errors of Python's own parser through.
        raise ValueError(f"a member has a bad npy header ({type(error).__name__})") from error
    if any(not 0 <= n < 2**40 for n in shape):
        raise ValueError(f"a member has the shape {shape}")
    return Header(shape, fortran and len(shape) > 1, dtype, len(data))
