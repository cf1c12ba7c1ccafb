"""What has to happen when the interpreter exits, in one order whatever was imported first."""

import atexit
import enum
import sys
from collections.abc import Callable


class Stage(enum.IntEnum):
    FINISH_EPISODES = 0
    PUBLISH = 1
    RELEASE = 2


_handlers: list[tuple[Stage, Callable[[], None]]] = []


def register(stage: Stage, handler: Callable[[], None]) -> None:
    _handlers.append((stage, handler))


@atexit.register
def _run_handlers() -> None:
    for stage in Stage:
        for handler in [handler for own, handler in _handlers if own == stage]:
            try:
                handler()
            except Exception as error:
                print(f"collector: a step failed at exit: {error!r}", file=sys.stderr)
