"""Which seeds a collection uses, and which of them a folder holds."""

import hashlib
import warnings
from collections.abc import Container, Iterator

from collector.errors import CollectorWarning, CorruptShardError, NotFoundError
from collector.formats.opening import try_open_all
from collector.formats.shard import Shard
from collector.index.listing import shard_names, stable_names
from collector.storage.folder import Folder

#: Some simulators take a seed as a signed 32-bit integer.
SEEDS = 2**31
_OPENED_AT_ONCE = 1024


def episode_seeds(seed: int, used: Container[int | None]) -> Iterator[int]:
    """Count on from a hash of `seed`, so that seeds 0 and 1 do not share their episodes."""
    first = int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:8], "big")
    candidates = ((first + index) % SEEDS for index in range(SEEDS))
    return (candidate for candidate in candidates if candidate not in used)


def open_new_shards(folder: Folder, seen: set[str]) -> Iterator[Shard]:
    """Yield the shards that `seen` does not name, and add their names to it."""
    while True:
        try:
            names = shard_names(stable_names(folder) - seen)
        except NotFoundError:
            return
        replaced = False
        for start in range(0, len(names), _OPENED_AT_ONCE):
            some = names[start : start + _OPENED_AT_ONCE]
            for name, result in zip(some, try_open_all(folder, some), strict=True):
                seen.add(name)
                if isinstance(result, Shard):
                    yield result
                elif isinstance(result, NotFoundError):
                    replaced = True
                elif isinstance(result, CorruptShardError):
                    message = f"The seeds of a damaged shard may be used again: {result}"
                    warnings.warn(message, CollectorWarning, stacklevel=2)
                elif result is not None:
                    raise result
        if not replaced:
            return
