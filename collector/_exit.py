"""What has to happen when the interpreter exits, in one order whatever was imported first."""

import atexit
import enum
import sys
from collections.abc import Callable


class Stage(enum.IntEnum):
    BEGIN = 0
    FINISH_EPISODES = 1
    PUBLISH = 2
    RELEASE = 3
    END = 4


_handlers: list[tuple[Stage, Callable[[], None]]] = []


def register(stage: Stage, handler: Callable[[], None]) -> None:
    _handlers.append((stage, handler))


def run(stage: Stage) -> None:
    for handler in [handler for handler_stage, handler in _handlers if handler_stage == stage]:
        try:
            handler()
        except Exception as error:
            print(f"collector: a step failed at exit: {error!r}", file=sys.stderr)


@atexit.register
def _run_stages() -> None:
    for stage in Stage:
        run(stage)
