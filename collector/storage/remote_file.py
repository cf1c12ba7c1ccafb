"""Files on a server, for readers that expect small reads to be cheap."""

import contextlib
import gc
import io
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from collector import _fork
from collector.errors import UsageError

Result = TypeVar("Result")

LEAST_REQUEST = 2**17
_MOST_AHEAD = 2**23
_KEPT_PIECES = 16
_KEPT_BYTES = 2**25
_MOST_UNCOLLECTED = 5000


class Piece(NamedTuple):
    """Bytes of a file from `offset` on. `version` changes when the file does, or is unknown."""

    data: bytes
    offset: int
    total: int | None
    version: str | None


class Pieces:
    """The parts of one file that were fetched last. Reading on from one fetches further ahead."""

    def __init__(self, fetch: Callable[[int, int], Piece], tail: Piece) -> None:
        self._fetch, self._kept = fetch, [tail]
        self.size = tail.total or 0

    def read(self, offset: int, size: int) -> bytes:
        end, found = min(self.size, offset + size), []
        while offset < end:
            piece = self._holding(offset, end)
            found.append(piece.data[offset - piece.offset : end - piece.offset])
            if not found[-1]:
                break
            offset += len(found[-1])
        return b"".join(found)

    def _holding(self, offset: int, end: int) -> Piece:
        kept, ahead = self._kept, LEAST_REQUEST
        for index, piece in enumerate(kept):
            if 0 <= offset - piece.offset < len(piece.data):
                kept.append(kept.pop(index))
                return piece
            if offset == piece.offset + len(piece.data):
                ahead = max(ahead, min(4 * len(piece.data), _MOST_AHEAD))
        stops = [piece.offset for piece in kept if piece.offset >= end]
        stop = min(max(end, offset + ahead), self.size, *stops)
        piece = self._fetch(offset, stop - offset)
        kept.append(piece)
        while len(kept) > _KEPT_PIECES or sum(len(each.data) for each in kept) > _KEPT_BYTES:
            del kept[0]
        return piece


class RemoteFile(io.BufferedIOBase):
    """Seekable and read-only. A failed request raises the folder's own StorageError."""

    def __init__(self, pieces: Pieces, name: str) -> None:
        self._pieces, self._position, self.name = pieces, 0, name
        garbage_guard.files.add(self)

    def close(self) -> None:
        garbage_guard.files.discard(self)
        super().close()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = (0, self._position, self._pieces.size)[whence] + offset
        if position < 0:
            raise OSError(f"Cannot seek to before the start of {self.name}.")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        if self.closed:
            raise UsageError(f"{self.name} is closed. Open it again.")
        wanted = self._pieces.size if size is None or size < 0 else size
        data = self._pieces.read(self._position, wanted)
        self._position += len(data)
        return data

    def read1(self, size: int = -1) -> bytes:
        return self.read(size)

    def __repr__(self) -> str:
        return f"RemoteFile({self.name!r})"


class _GarbageGuard:
    """While a remote file is open, keeps the garbage collector off the threads that serve requests.

    h5py holds its lock while it reads a file, and needs it to free its objects. Were fsspec's event
    loop to collect one of those, it would wait for the very read that waits for it.
    """

    def __init__(self) -> None:
        self.files: weakref.WeakSet[RemoteFile] = weakref.WeakSet()
        self._paused = False
        self._after_fork()
        _fork.watch(self)

    def _after_fork(self) -> None:
        if self._paused:
            gc.enable()
        self._lock, self._requests, self._paused = threading.Lock(), 0, False

    def run(self, request: Callable[[], Result]) -> Result:
        if not self.files:
            return request()
        with self._lock:
            self._requests += 1
            self._paused |= gc.isenabled()
            gc.disable()
        try:
            return request()
        finally:
            with self._lock:
                self._requests -= 1
                if self._paused and not self._requests:
                    self._paused = False
                    gc.enable()
            if self._paused and gc.get_count()[0] > _MOST_UNCOLLECTED:
                gc.collect(1)  # Requests may overlap without end; this thread can afford to wait.


garbage_guard = _GarbageGuard()


class _Opening(threading.local):
    files: dict[Any, Pieces] | None = None


opening = _Opening()


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Within this, what a thread has fetched of a remote file, from its tail on, serves it again.

    So the many small reads that open an npz without a manifest come to the file's two ends.
    """
    before, opening.files = opening.files, {}
    try:
        yield
    finally:
        opening.files = before
