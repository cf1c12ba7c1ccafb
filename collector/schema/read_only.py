"""JSON values that raise when they are changed, since a change would not be stored."""

from typing import Any, NoReturn

from collector._types import Json
from collector.errors import UsageError


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise UsageError(
        "A record's metadata is read-only: changing it would not change the dataset. Use "
        "collector.tag(path, ids, key=value) for stored episodes, or the recorder's tag() for the "
        "running one. dict(record.metadata) is a copy that you can change."
    )


class _ReadOnlyDict(dict[str, Json]):
    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies are plain."""
        return dict, (dict(self),)


class _ReadOnlyList(list[Json]):
    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def read_only(value: Json) -> Json:
    if isinstance(value, dict):
        return _ReadOnlyDict({key: read_only(item) for key, item in value.items()})
    return _ReadOnlyList(map(read_only, value)) if isinstance(value, list) else value


EMPTY = read_only({})
