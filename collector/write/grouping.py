"""How queued chunks are cut and grouped for encoding."""

from collections import deque
from collections.abc import Callable
from itertools import islice

from collector.formats.registry import Format
from collector.write.draft import Chunk

#: Small episodes are encoded together, about this much at a time on each thread.
GROUP_BYTES = 2**22
_GROUP_CHUNKS = 4096


def cut(chunk: Chunk, format: Format, shard_bytes: int) -> list[Chunk]:
    """Halve a chunk of several parts until each piece can go into one shard."""
    most = _GROUP_CHUNKS * 4 if format.many_episodes else 1
    count = len(chunk.parts)
    if count == 1 or (count <= most and chunk.nbytes <= shard_bytes):
        return [chunk]
    return [piece for half in chunk.take(count // 2) for piece in cut(half, format, shard_bytes)]


def next_groups(
    queue: deque[Chunk], room: int, format: Format, threads: int, waits: Callable[[Chunk], bool]
) -> list[list[Chunk]]:
    """The first chunks of the queue, up to about `room` bytes, as `Draft.add` takes them."""
    most = threads if format.container.builder.side_by_side else 1
    first = queue[0]
    groups, size, total = [[first]], first.nbytes, first.nbytes
    for chunk in islice(queue, 1, _GROUP_CHUNKS if format.many_episodes else 1):
        if total >= room or not first.joins(chunk) or waits(chunk):
            break
        if size >= GROUP_BYTES:
            if len(groups) == most:
                break
            groups, size = [*groups, []], 0
        groups[-1].append(chunk)
        size, total = size + chunk.nbytes, total + chunk.nbytes
    return groups
