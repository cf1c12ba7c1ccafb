"""Calling a recorder's `on_episode` once for each episode, with all of its rows."""

import contextlib
import threading
from collections.abc import Callable

import numpy as np

from collector import _args, _sigterm
from collector._types import Array, Arrays
from collector.errors import UsageError
from collector.schema import records
from collector.schema.columns import Column, concatenate_rows, filler
from collector.write.chunk import Chunk

OnEpisode = Callable[..., object]
#: After SIGTERM, recorders end on several threads. They may share one `on_episode`.
_one_at_a_time = threading.RLock()


def wants_record(on_episode: OnEpisode | None) -> bool:
    """Check the argument `on_episode`, and say whether it has a parameter named `record`."""
    if on_episode is None:
        return False
    if not callable(on_episode):
        raise UsageError(f"on_episode must be a function of an episode, got {on_episode!r}.")
    return _args.has_parameter(on_episode, "record")


class Callbacks:
    """Keeps the parts of each episode until `on_episode` gets it. A pickled copy is empty."""

    def __init__(self, on_episode: OnEpisode) -> None:
        self._on_episode, self._wants_record = on_episode, wants_record(on_episode)
        #: By id, a chunk for each part so far.
        self._parts: dict[str, list[Chunk]] = {}
        #: The ids of those whose last part has come, in that order. A dict is an ordered set.
        self.ended: dict[str, None] = {}
        self._last_called: str | None = None

    def __reduce__(self) -> tuple[type, tuple[OnEpisode]]:
        return Callbacks, (self._on_episode,)

    def keep(self, chunk: Chunk) -> None:
        """Note a chunk's parts, unless `on_episode` has had their episode. Repeats do no harm."""
        stop = 0
        for part in chunk.parts:
            start, stop = stop, stop + part.rows
            # An episode that has been called can come again: whole if it was passed on before it
            # left its buffer, and otherwise as a revision of its last row.
            if part.id == self._last_called or (part.start and part.id not in self._parts):
                continue
            arrays = {name: array[start:stop] for name, array in chunk.arrays.items()}
            self._parts.setdefault(part.id, []).append(Chunk(chunk.columns, arrays, [part]))
            if part.last:
                self.ended[part.id] = None

    def drop(self, key: str) -> None:
        self.ended.pop(key, None)
        self._parts.pop(key, None)

    def pop(self, key: str) -> list[Chunk]:
        """Remove an episode that is about to be called, and return its parts, if any."""
        chunks, self._last_called = self._parts.get(key, []), key
        self.drop(key)
        return chunks

    def call(self, chunks: list[Chunk]) -> None:
        """Give `on_episode` a copy of an episode. A later chunk replaces rows of earlier ones."""
        final = chunks[-1].parts[0]
        starts = [chunk.parts[0].start for chunk in chunks]
        counts = [
            max(0, min(starts[number + 1 :], default=final.stop) - start)
            for number, start in enumerate(starts)
        ]
        episode: Arrays = {c.name: _joined(c, chunks, counts) for c in chunks[-1].columns}
        episode |= records.flag_arrays([final._replace(start=0, rows=final.stop)])
        with _one_at_a_time if _sigterm.received else contextlib.nullcontext():
            self._on_episode(episode, **({"record": final.record()} if self._wants_record else {}))


def _joined(column: Column, chunks: list[Chunk], counts: list[int]) -> Array:
    """A copy of so many first rows of each chunk."""
    pieces = [
        chunk.arrays[column.name][:count] if column.name in chunk.arrays else filler(column, count)
        for chunk, count in zip(chunks, counts, strict=True)
    ]
    return concatenate_rows(pieces).copy() if column.text else np.concatenate(pieces)
