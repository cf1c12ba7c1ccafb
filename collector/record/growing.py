"""A byte buffer for camera frames, which grows without being copied."""

import mmap
import sys
from typing import Any

#: From this size of a row on, the copy that a bytearray makes to grow can hold up a step.
_WIDE_ROW_BYTES = 2**17


def buffer_for(row_bytes: int) -> Any:
    """Only Linux moves a map's pages when it grows."""
    return (
        GrowingBytes() if row_bytes >= _WIDE_ROW_BYTES and sys.platform == "linux" else bytearray()
    )


class GrowingBytes(mmap.mmap):
    """Has what tracks use of a bytearray. As a buffer it may be longer than its `len`."""

    _used = 0

    def __new__(cls) -> "GrowingBytes":
        return super().__new__(cls, -1, mmap.PAGESIZE, mmap.MAP_PRIVATE)

    def __len__(self) -> int:
        return self._used

    def __iadd__(self, more: Any) -> "GrowingBytes":
        start, stop = self._used, self._used + len(more)
        if stop > super().__len__():
            self.resize(2 * stop)
        self[start:stop] = more
        self._used = stop
        return self

    def __getitem__(self, rows: Any) -> Any:
        return bytearray(super().__getitem__(slice(*rows.indices(self._used))))

    def __bytes__(self) -> bytes:
        return bytes(self[:])

    def __reduce__(self) -> tuple[type, tuple[bytes]]:
        return bytearray, (bytes(self),)
