"""Storing the episodes that are still running when the interpreter exits."""

import atexit
import sys
import weakref
from typing import Protocol

import collector.dataset.write.publisher  # noqa: F401  (its handler must be registered first)


class _Finishing(Protocol):
    def finish(self) -> None: ...


_unfinished: "weakref.WeakSet[_Finishing]" = weakref.WeakSet()


def finish_at_exit(buffer: _Finishing) -> None:
    _unfinished.add(buffer)


@atexit.register  # Handlers run in reverse, so the publishers flush after this.
def _finish_all() -> None:
    for buffer in list(_unfinished):
        try:
            buffer.finish()
        except Exception as error:  # One callback's failure must not cost the others' episodes.
            print(f"collector: finishing a recording at exit failed: {error!r}", file=sys.stderr)
