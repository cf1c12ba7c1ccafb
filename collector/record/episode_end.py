"""The end of a recorded episode: calling `on_episode`, and ending running ones at exit."""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

import numpy as np

from collector import _args, _exit, _sigterm
from collector._types import Array, Arrays
from collector.errors import UsageError
from collector.schema import records
from collector.schema.columns import Column, concatenate_rows, filler
from collector.write.draft import Chunk
from collector.write.publisher import Publisher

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


def call_back(on_episode: OnEpisode, with_record: bool, chunks: list[Chunk]) -> None:
    """Give `on_episode` its own copy of an episode. A later chunk replaces rows of earlier ones."""
    final = chunks[-1].parts[0]
    starts = [chunk.parts[0].start for chunk in chunks]
    counts = [max(0, min(starts[i + 1 :], default=final.stop) - at) for i, at in enumerate(starts)]
    episode: Arrays = {
        column.name: _joined(
            column,
            [
                chunk.arrays[column.name][:count]
                if column.name in chunk.arrays
                else filler(column, count)
                for chunk, count in zip(chunks, counts, strict=True)
            ],
        )
        for column in chunks[-1].columns
    }
    episode |= records.flag_arrays([final._replace(start=0, rows=final.stop)])
    with _one_at_a_time if _sigterm.received else contextlib.nullcontext():
        on_episode(episode, **({"record": final.record()} if with_record else {}))


def _joined(column: Column, pieces: list[Array]) -> Array:
    return concatenate_rows(pieces).copy() if column.text else np.concatenate(pieces)


class _Finishing(Protocol):
    def finish(self) -> None: ...


_unfinished: "weakref.WeakSet[_Finishing]" = weakref.WeakSet()


def finish_at_exit(buffer: _Finishing, publisher: Publisher | None) -> None:
    """Have `buffer.finish()` called when the interpreter exits, and after SIGTERM."""
    _unfinished.add(buffer)
    if publisher is None:
        _sigterm.guard(buffer, lambda own: own.finish())
    else:
        publisher.buffers.add(buffer)


def _finish_all() -> None:
    for buffer in list(_unfinished):
        try:
            buffer.finish()
        except Exception as error:  # One callback's failure must not cost the others' episodes.
            print(f"collector: finishing a recording at exit failed: {error!r}", file=sys.stderr)


_exit.register(_exit.Stage.FINISH_EPISODES, _finish_all)
