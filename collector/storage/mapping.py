"""Memory maps that keep no file open, and memory that is shared with other processes."""

import ctypes
import functools
import itertools
import mmap
import os
import weakref
from collections.abc import Callable
from typing import TypeAlias

from collector import _fork

#: Locks the pages at an address for a GPU's copies, and returns the call that unlocks them.
PageLock: TypeAlias = Callable[[int, int], Callable[[], object]]

_FAILED = ctypes.c_void_p(-1).value
_MAP_FIXED = 0x10
#: Past this many, the oldest buffers give their descriptors back. A process has 1,024 or more.
_MOST_SHARED = 128


@functools.cache
def _libc() -> ctypes.CDLL:
    libc, size, number = ctypes.CDLL(None), ctypes.c_size_t, ctypes.c_int
    libc.mmap.argtypes = [ctypes.c_void_p, size, number, number, number, ctypes.c_int64]
    libc.mmap.restype, libc.munmap.argtypes = ctypes.c_void_p, [ctypes.c_void_p, size]
    return libc


def map_file(owner: object, descriptor: int, size: int, writable: bool = False) -> int:
    """Return the address of a map that lasts as long as `owner`, or raise MemoryError.

    Python's own `mmap` would keep a descriptor for each map.
    """
    access = mmap.PROT_READ | mmap.PROT_WRITE * writable
    address: int = _libc().mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0)
    if address == _FAILED:
        raise MemoryError
    weakref.finalize(owner, _libc().munmap, address, size).atexit = False
    return address


class SharedBuffer:
    """Memory without a name, which a process that is sent `descriptor` can fill.

    It takes no room in /dev/shm, and goes with the last process that has it. `np.asarray` gives its
    bytes. Making one raises OSError or MemoryError where the system has no such memory.
    """

    _numbers = itertools.count()

    def __init__(self, size: int, page_lock: PageLock | None = None) -> None:
        if not hasattr(os, "memfd_create"):
            raise OSError("This system has no memfd_create.")
        self.size, self.number = size, next(self._numbers)
        #: Whether other processes may still write to it. Set it only under `_fork.LOCK`.
        self.is_being_filled = True
        self._is_locked = page_lock is not None
        with _fork.LOCK:
            for buffer in _open_buffers()[:-_MOST_SHARED]:
                buffer.make_private()
            self.descriptor = os.memfd_create("collector-batch")
            self._close = weakref.finalize(self, os.close, self.descriptor)
            self._close.atexit = False
            _shared[self.number] = self
        os.ftruncate(self.descriptor, size)
        self.address = map_file(self, self.descriptor, size, writable=True)
        described = {"data": (self.address, False), "shape": (size,), "typestr": "|u1"}
        self.__array_interface__ = described | {"version": 3}
        if page_lock is not None:  # The newest finalizer runs first, so before the unmapping.
            unlock = page_lock(self.address, size)
            weakref.finalize(self, _call_in_process, os.getpid(), unlock).atexit = False

    @property
    def is_shared(self) -> bool:
        return self._close.alive

    def make_private(self) -> None:
        """Once it is filled, make it ordinary memory: a forked child's writes then stay its own.

        Locked pages are left as they are, since only their copies reach the caller.
        """
        if not (self.is_being_filled or self._is_locked):
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
            _libc().mmap(self.address, self.size, access, flags, self.descriptor, 0)
            self._close()
            del _shared[self.number]


_shared: "weakref.WeakValueDictionary[int, SharedBuffer]" = weakref.WeakValueDictionary()


def _open_buffers() -> list[SharedBuffer]:
    return [buffer for ref in _shared.valuerefs() if (buffer := ref()) is not None]


def _call_in_process(process: int, call: Callable[[], object]) -> None:
    if os.getpid() == process:
        call()


def _make_all_private() -> None:
    for buffer in _open_buffers():
        buffer.make_private()


_fork.before(_make_all_private)
