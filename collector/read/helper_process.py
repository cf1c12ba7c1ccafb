"""What a helper process does: carry out shares of plans. It has no index and runs no user code."""

import contextlib
import mmap
import os
import pickle
import struct
import time
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from collector._types import Array
from collector.read.fetch import Times, carry_out
from collector.storage.local import LocalFolder
from collector.workers.crew import serve

#: The first and the stop of a share's requests. Its descriptors are the pipe for the answer, the
#: file with the plan, and then the buffers. That file ends with the offset of its pickle.
MESSAGE = struct.Struct("qq")
#: The same two, and the seconds of fetching, of decoding and of CPU time.
ANSWER = struct.Struct("qqddd")
#: An array: the position, number and size of its buffer, its offset there, its shape and dtype.
Destination: TypeAlias = tuple[int, int, int, int, tuple[int, ...], str]

#: A map keeps its memory alive, so one that the caller has stopped using must go soon.
_KEPT_SECONDS = 2.0
_MOST_MAPS = 256
#: Stands for an array that is not shared. Indexing it fails, and so does a share that needs it.
_NOT_SHARED = np.empty(())


class Fetched(LocalFolder):
    """Stands for a folder on a server. It has only the ranges that the caller has fetched."""

    descriptor = -1

    def __init__(self, places: Mapping[tuple[str, int], int]) -> None:
        super().__init__(os.devnull)
        self._places = places

    def read(self, name: str, offset: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, self._places[name, offset])


class _Helper:
    def __init__(self) -> None:
        #: By a buffer's number: when it was last used, and its map. The least recent comes first.
        self._maps: dict[int, tuple[float, mmap.mmap]] = {}

    def handle(self, message: bytes, descriptors: Sequence[int]) -> None:
        began, times = time.process_time(), Times()
        first, stop = MESSAGE.unpack(message)
        with contextlib.suppress(Exception):  # The caller repeats the share, and so has the error.
            pipe, payload, *buffers = descriptors
            end = os.fstat(payload).st_size - 8
            begin = int.from_bytes(os.pread(payload, 8, end), "little")
            plan, places = pickle.loads(os.pread(payload, end - begin, begin))
            Fetched.descriptor = payload
            arrays = [self._array(place, buffers) if place else _NOT_SHARED for place in places]
            carry_out(plan._replace(requests=plan.requests[first:stop]), arrays, times=times)
            busy = time.process_time() - began
            os.write(pipe, ANSWER.pack(first, stop, times.fetching, times.decoding, busy))

    def _array(self, place: Destination, descriptors: Sequence[int]) -> Array:
        position, number, size, offset, shape, dtype = place
        kept = self._maps.pop(number, None)
        memory = kept[1] if kept else mmap.mmap(descriptors[position], size)
        self._maps[number] = time.monotonic(), memory
        return np.ndarray(shape, dtype, memory, offset)

    def drop_old_maps(self) -> None:
        oldest_kept = time.monotonic() - _KEPT_SECONDS
        for number, (used, _) in list(self._maps.items()):
            if used > oldest_kept and len(self._maps) <= _MOST_MAPS:
                return
            del self._maps[number]


def main(descriptor: int) -> None:
    helper = _Helper()
    serve(descriptor, helper.handle, helper.drop_old_maps)
