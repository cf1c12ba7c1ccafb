"""What one entry of `mapping=` takes from each message of its topic."""

from array import array
from typing import Any

import numpy as np

from collector._types import Array
from collector.errors import SchemaError
from collector.formats.containers.path import natural_key
from collector.formats.containers.spool import Spool
from collector.schema.columns import text_array
from collector.schema.values import fit
from collector.sources.bags.messages import FieldPath, at, field_names, getter, leaves, spelt
from collector.sources.bags.pictures import Pictures, is_picture
from collector.sources.sensors.columns import Values

_JOINT_NAMES = ("name", "joint_names")


class Series:
    """Values that are alike, each with the number of its message in the topic."""

    def __init__(self, label: str, names: list[str] | None, pictures: Pictures | None) -> None:
        self.label, self.names, self.pictures = label, names, pictures
        self.messages = array("q")
        self._numbers, self._texts = bytearray(), list[str]()
        self._like: Array | None = None

    def add(self, number: int, value: Any) -> None:
        if self.pictures is not None:
            if not self.pictures.add(value):
                return
        elif isinstance(value, str):
            self._texts.append(value)
        else:
            like = self._like = value if self._like is None else self._like
            if value.shape != like.shape:
                raise SchemaError(
                    f"{self.label} has a value of shape {value.shape} after {like.shape}. A "
                    f"column's values must be alike: map a part of it, as in FIELD[0]."
                )
            if value.dtype != like.dtype:
                value = fit(self.label, value, like.dtype)
            self._numbers += value.tobytes()
        self.messages.append(number)

    def values(self) -> Values:
        if self.pictures is not None:
            return self.pictures.values()
        if self._like is None:
            texts = np.array(self._texts, object)
            return Values((), np.dtype(str), lambda numbers: text_array(texts[numbers]))
        rows = np.frombuffer(self._numbers, self._like.dtype).reshape(-1, *self._like.shape)
        return Values(rows.shape[1:], rows.dtype, rows.__getitem__)


class Stream:
    """Has one series, or for joints one for each set of names that its messages have."""

    def __init__(self, topic: str, path: FieldPath, first: Any, spool: Spool) -> None:
        self.label = topic + spelt(path)
        self._is_json = isinstance(first, dict)
        path = usual_path(self._found(first, path), path)
        value, parent = at(first, path), at(first, path[:-1])
        self._pictures = Pictures(self.label, value, spool) if is_picture(value) else None
        self._leaves = (
            None if self._pictures is not None or isinstance(value, str) else [*leaves(value)]
        )
        if self._leaves == []:
            raise SchemaError(f"{self.label} holds no numbers, text or picture. Map another field.")
        named = [name for name in _JOINT_NAMES if name in field_names(parent)]
        is_listed = self._leaves == [()] and np.ndim(value) == 1
        self._get_names = getter(first, (*path[:-1], named[0])) if named and is_listed else None
        self._paths = [(*path, *leaf) for leaf in self._leaves or [()]]
        self._get = getter(first, *self._paths)
        self._has_lists = any(np.ndim(at(value, leaf)) for leaf in self._leaves or ())
        #: By the names in a message: their series, and the order that sorts them.
        self._orders: dict[tuple[str, ...], tuple[Series, Array]] = {}
        self._series: dict[tuple[str, ...], Series] = {}

    @property
    def series(self) -> list[Series]:
        return [series for series in self._series.values() if series.messages]

    @property
    def is_of_joints(self) -> bool:
        return any(self._series)

    def _found(self, message: Any, path: FieldPath) -> Any:
        for depth in range(len(path)):
            try:
                at(message, path[: depth + 1])
            except (AttributeError, LookupError, TypeError):
                fields = ", ".join(field_names(at(message, path[:depth]))) or "none"
                raise SchemaError(
                    f"{self.label}: a message has no {spelt(path[depth : depth + 1])}. The fields "
                    f"there are: {fields}."
                ) from None
        return at(message, path)

    def add(self, number: int, message: Any) -> None:
        try:
            value = self._get(message)
        except (AttributeError, LookupError, TypeError):
            for path in self._paths:
                self._found(message, path)
            raise
        if self._leaves:
            is_nested = self._has_lists and len(self._paths) > 1
            value = np.concatenate([*map(np.ravel, value)]) if is_nested else np.asarray(value)
            # JSON spells the float 1.0 as 1.
            value = value.astype(float) if self._is_json and value.dtype.kind in "iu" else value
        names = tuple(self._get_names(message)) if self._get_names else ()
        if names and not len(value):  # A publisher may leave a field of its joints empty.
            return
        if names and len(names) != len(value):
            raise SchemaError(f"{self.label} has {len(value)} values for {len(names)} names.")
        series, order = self._orders.get(names) or self._new_order(names, message)
        series.add(number, value[order] if names else value)

    def _new_order(self, names: tuple[str, ...], message: Any) -> tuple[Series, Array]:
        order = sorted(range(len(names)), key=lambda place: natural_key(names[place]))
        key = tuple(names[place] for place in order)
        if key not in self._series:
            shown = list(key) or self._element_names(message)
            self._series[key] = Series(self.label, shown, self._pictures)
        self._orders[names] = found = self._series[key], np.array(order, np.intp)
        return found

    def _element_names(self, message: Any) -> list[str] | None:
        if len(self._paths) == 1:
            return None
        parts = [np.asarray(at(message, path)) for path in self._paths]
        return [
            spelt(leaf).lstrip(".") + (f"[{place}]" if part.ndim else "")
            for leaf, part in zip(self._leaves or (), parts, strict=True)
            for place in range(part.size)
        ]


def usual_path(value: Any, path: FieldPath) -> FieldPath:
    """A whole message stands for its `data`, or for the `position` of its joints."""
    names = field_names(value)
    if "position" in names and "name" in names:
        return (*path, "position")
    return (*path, "data") if "data" in names and not is_picture(value) else path
