"""Which episodes are held out for testing."""

import functools
import hashlib
import json
import numbers
import warnings
from collections import Counter
from collections.abc import Callable

from collector import _args
from collector.dataset.index_view import Predicate
from collector.errors import CollectorWarning, UsageError
from collector.index.index import Index
from collector.schema.records import EpisodeRecord


def sides(
    index: Index, where: str, fraction: float | None, seed: int, count: int | None, by: str | None
) -> tuple[Predicate, Predicate]:
    """Return the filters of the training and the test side; see `Dataset.split`."""
    if (fraction is None) == (count is None):
        raise UsageError("split takes either a fraction or count=, such as 0.1 or count=5.")
    if fraction is not None and not (isinstance(fraction, numbers.Real) and 0 <= fraction <= 1):
        raise UsageError(
            f"fraction must be between 0 and 1, got {fraction!r}. For a number of episodes, pass "
            f"count=."
        )
    if by is not None and not isinstance(by, str):
        raise UsageError(f'by must be a key of the episodes\' metadata, as in "task", got {by!r}.')
    seed = _args.whole_number("seed", seed, 0)
    count = _args.optional_whole_number("count", count, 0)
    keys = list(map(_key, index.ids, index.field("group")))
    held_out: Callable[[str], bool]
    if fraction is not None and by is None:
        held_out = functools.partial(below, fraction, seed)
    else:
        classes = _classes(index, where, by)
        wanted = _quotas(Counter(classes), where, fraction or 0, count)
        held_out = _choose(keys, classes, wanted, seed).__contains__
    if keys and (all(map(held_out, keys)) or not any(map(held_out, keys))):
        _warn(
            f"The {'training' if held_out(keys[0]) else 'test'} side of this split of {where} is "
            f"empty: the other has all of its {_args.counted(len(keys), 'episode')}. count= gives "
            f"the test side an exact number."
        )
    elif not keys:
        _warn(f"Both sides of this split are empty: {where} has no episodes.")
    return functools.partial(_on_side, False, held_out), functools.partial(_on_side, True, held_out)


def _on_side(test: bool, held_out: Callable[[str], bool], record: EpisodeRecord) -> bool:
    return held_out(_key(record.id, record.group)) == test


def is_side(predicate: Predicate) -> bool:
    """Whether a filter is one that `sides` made."""
    return getattr(predicate, "func", None) is _on_side


def _key(episode: str, group: str | None) -> str:
    return episode if group is None else group


def _hash(seed: int, key: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}:{key}".encode()).digest()[:8], "big")


def below(fraction: float, seed: int, key: str) -> bool:
    return bool(_hash(seed, key) < fraction * 2**64)


def _classes(index: Index, where: str, by: str | None) -> list[str]:
    """Each episode's value of `by`, as words for a message."""
    if by is None:
        return [""] * len(index)
    metadata = index.field("metadata").tolist()
    if lacking := [at for at, fields in enumerate(metadata) if by not in fields]:
        raise UsageError(
            f"by={by!r} is missing from the metadata of {len(lacking):,} of the {len(index):,} "
            f"episodes of {where}: {index.ids[lacking[0]]} has the keys "
            f"{sorted(metadata[lacking[0]])}. Name another key, or filter those episodes out."
        )
    values = (json.dumps(fields[by], sort_keys=True, ensure_ascii=False) for fields in metadata)
    return [f" with {by}={value}" for value in values]


def _quotas(sizes: Counter[str], where: str, fraction: float, count: int | None) -> Counter[str]:
    """How many episodes of each class go to the test side."""
    if count is None:
        spare = int(0 < fraction < 1)  # Both sides get some of every class that has two.
        shares = {name: max(spare, round(size * fraction)) for name, size in sizes.items()}
        return Counter({name: min(share, sizes[name] - spare) for name, share in shares.items()})
    name, size = min(sizes.items(), key=lambda item: item[1], default=("", 0))
    if size < count:
        raise UsageError(
            f"count={count} asks for more than the {_args.counted(size, 'episode')}{name} in "
            f"{where}. Lower count."
        )
    if name and size == count:
        _warn(f"count={count} leaves no episode{name} for training.")
    return Counter(dict.fromkeys(sizes, count))


def _choose(keys: list[str], classes: list[str], wanted: Counter[str], seed: int) -> frozenset[str]:
    """Take whole groups in the order of their hashes, while their classes have room."""
    members: dict[str, list[str]] = {}
    for key, name in zip(keys, classes, strict=True):
        members.setdefault(key, []).append(name)
    chosen, room = set(), wanted.copy()
    for key in sorted(members, key=functools.partial(_hash, seed)):
        if all(room[name] >= size for name, size in Counter(members[key]).items()):
            room.subtract(members[key])
            chosen.add(key)
    for name in list(+room)[:1]:
        _warn(
            f"The test side has {_args.counted(wanted[name] - room[name], 'episode')}{name}, not "
            f"{wanted[name]}, because the episodes of one group stay together."
        )
    return frozenset(chosen)


def _warn(message: str) -> None:
    warnings.warn(message, CollectorWarning, stacklevel=4)
