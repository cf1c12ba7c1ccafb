"""One sensor of a recorder: what its values must be like, and those that rows still need."""

from typing import Any

import numpy as np

from collector._types import Array, Integers
from collector.errors import SchemaError
from collector.schema.columns import Column, check_columns, is_text, text_array
from collector.schema.values import as_array, fit
from collector.sources.sensors.columns import Values, check_rule
from collector.sources.sensors.sensor import Sensor
from collector.sources.sensors.settings import Settings
from collector.sources.sensors.stills import Stills


class Kind:
    """What a sensor gives, as its first value shows. It lasts from one take to the next."""

    def __init__(self, name: str, first: Any, dtype: np.dtype | None, settings: Settings) -> None:
        self.name, self._rounds = name, dtype is not None
        self.stills = Stills(name, bytes(first)) if _is_file(first) else None
        if self.stills is not None:
            self.shape, self.dtype = self.stills.shape, self.stills.dtype
        else:
            array = as_array(name, first)
            self.shape, self.dtype = array.shape, array.dtype if dtype is None else dtype
        self.is_text = self.dtype.kind in "UO"
        check_columns([Column(name, np.dtype(str) if self.is_text else self.dtype, self.shape)])
        check_rule(Sensor(name, settings), self.dtype, self.stills is not None)

    def checked(self, value: Any) -> Any:
        """A copy that the caller cannot change."""
        if _is_file(value) != (self.stills is not None):
            kinds = ("an array", "an image file")[:: 1 if self.stills else -1]
            raise SchemaError(f"{self.name} gave {kinds[0]} after {kinds[1]}. Keep to one of them.")
        if self.stills is not None:
            self.stills.check(data := bytes(value))
            return data
        array = as_array(self.name, value)
        if array.shape != self.shape:
            raise SchemaError(
                f"{self.name} gave a value of shape {array.shape} after {self.shape}. A sensor's "
                f"values must be alike: set it back, or use another name."
            )
        if array.dtype != self.dtype and not (self.is_text and is_text(array)):
            array = fit(self.name, array, self.dtype, rounding=self._rounds)
        return array.copy()

    def values(self, kept: dict[int, Any]) -> Values:
        if self.stills is not None:
            return self.stills.values(kept.__getitem__)

        def read(numbers: Integers) -> Array:
            listed = [kept[number] for number in numbers.tolist()]
            if self.is_text:
                return text_array(np.array([value.tolist() for value in listed], object))
            return np.array(listed, self.dtype)

        return Values(self.shape, np.dtype(str) if self.is_text else self.dtype, read)


def _is_file(value: Any) -> bool:
    return isinstance(value, bytes | bytearray | memoryview)


def size_of_value(value: Any) -> int:
    return len(value) if isinstance(value, bytes) else int(value.nbytes) + 100


class Channel:
    """A sensor within one take. Its values are kept by number until no later row needs them."""

    def __init__(self, name: str, settings: Settings, width: int | None) -> None:
        self.sensor = Sensor(name, settings)
        self.kind: Kind | None = None
        self.sensor.width = self.sensor.width or width
        self.kept: dict[int, Any] = {}

    def add(self, kind: Kind, stamps: list[int], values: list[Any], settings: Settings) -> None:
        self.sensor.max_age = settings.max_age(kind.name, is_text=kind.is_text)
        self.kind = kind
        self.kept.update(enumerate(values, self.sensor.count))
        self.sensor.add(np.array(stamps, np.int64))

    def forget_before(self, number: int) -> None:
        self.kept = {n: value for n, value in self.kept.items() if n >= number}
