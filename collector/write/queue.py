"""The chunks that wait to be encoded."""

import math
from collections import deque
from collections.abc import Callable
from itertools import islice

from collector.formats.registry import Format
from collector.write.chunk import Chunk

#: Small episodes are encoded together, about this much at a time on each thread.
GROUP_BYTES = 2**22
_GROUP_CHUNKS = 4096


def split_to_fit(chunk: Chunk, format: Format, shard_bytes: int) -> list[Chunk]:
    """Halve a chunk of several parts until each piece can go into one shard."""
    most_parts = _GROUP_CHUNKS * 4 if format.many_episodes else 1
    count = len(chunk.parts)
    if count == 1 or (count <= most_parts and chunk.nbytes <= shard_bytes):
        return [chunk]
    return [piece for half in chunk.halves() for piece in split_to_fit(half, format, shard_bytes)]


class ChunkQueue:
    """Numbers chunks from 1, and keeps each until it has been encoded.

    The publisher holds its lock around every method.
    """

    def __init__(self, format: Format) -> None:
        self._format = format
        self.chunks: deque[Chunk] = deque()
        self.nbytes = 0
        self.last_number = 0
        #: The chunks that could not be encoded, each with its error. They wait for a flush.
        self.set_aside: list[tuple[Chunk, Exception]] = []
        #: Called with each chunk that a writer queues.
        self.listeners: list[Callable[[Chunk], object]] = []

    @property
    def due(self) -> float:
        """When the first chunk must be published."""
        return self.chunks[0].due if self.chunks else math.inf

    def append(self, chunk: Chunk, pieces: list[Chunk], due: float) -> None:
        """Add the `pieces` that `chunk` was split into, and mark it as queued with a number."""
        number, nbytes = self.last_number, self.nbytes
        for piece in pieces:
            number, nbytes, piece.due = number + 1, nbytes + piece.nbytes, due
            if piece is not chunk:
                piece.number = number
        # Python handles a signal only at a call or a jump, so Ctrl-C cannot part these two lines.
        chunk.number, self.last_number, self.nbytes = number, number, nbytes
        self.chunks += pieces

    def retry_set_aside(self) -> None:
        while self.set_aside:
            chunk, _ = self.set_aside[0]
            if not chunk.number:  # It has one if Ctrl-C came just before the `del`.
                self.append(chunk, [chunk], 0.0)
            del self.set_aside[0]

    def next_groups(self, room: int, threads: int) -> list[list[Chunk]]:
        """The first chunks, up to about `room` bytes, in groups for `Draft.add`. They stay here."""
        most_groups = threads if self._format.container.builder.side_by_side else 1
        first = self.chunks[0]
        groups, group_bytes, total_bytes = [[first]], first.nbytes, first.nbytes
        for chunk in islice(self.chunks, 1, _GROUP_CHUNKS if self._format.many_episodes else 1):
            if total_bytes >= room or not first.joins(chunk):
                break
            if group_bytes >= GROUP_BYTES:
                if len(groups) == most_groups:
                    break
                groups, group_bytes = [*groups, []], 0
            groups[-1].append(chunk)
            group_bytes, total_bytes = group_bytes + chunk.nbytes, total_bytes + chunk.nbytes
        return groups

    def remove(self, groups: list[list[Chunk]]) -> None:
        """Drop the chunks that `next_groups` returned."""
        self.nbytes -= sum(self.chunks.popleft().nbytes for group in groups for _ in group)
