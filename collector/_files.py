"""Writing one local file that is no shard."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path


def temporary_in(folder: Path) -> Path:
    """A hidden name in `folder`, which is made if it is missing."""
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f".{uuid.uuid4().hex}.tmp"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write. It takes the place of `path` in one step, unless the block fails."""
    temporary = temporary_in(path.parent)
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
