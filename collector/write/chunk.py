"""The unit in which rows travel from a writer to its shards."""

import math
from collections.abc import Callable
from typing import Any

from collector.formats.frames.packets import FrameFormat, Packets, rows_size
from collector.schema.columns import Column
from collector.schema.records import Part

#: About what one part costs in a manifest, and in memory beside its arrays.
PART_OVERHEAD = 160


class Chunk:
    """The rows of one or more parts, end to end and without flags. Its arrays never change.

    A column may be given as `Packets`, if its frames are encoded already.
    """

    __slots__ = ("arrays", "columns", "due", "formats", "name_taken", "nbytes", "number", "parts")

    def __init__(
        self, columns: tuple[Column, ...], arrays: dict[str, Any], parts: list[Part]
    ) -> None:
        self.columns, self.arrays, self.parts = columns, arrays, parts
        self.formats: dict[str, FrameFormat] = {}
        self.nbytes = PART_OVERHEAD * len(parts)
        for name, values in arrays.items():
            if type(values) is Packets:
                self.formats[name] = values.format
            self.nbytes += rows_size(values)
        #: The queue sets these: its number there, from 1, and when it must be published.
        self.number, self.due = 0, math.inf
        #: Says whether a file name is in use. It is set where the caller chose the episode's id,
        #: since another writer may then have stored a file under the same name.
        self.name_taken: Callable[[str], bool] | None = None

    def joins(self, other: "Chunk") -> bool:
        """Whether both can be added to a draft in one group."""
        return other.columns is self.columns and other.formats == self.formats

    def halves(self) -> tuple["Chunk", "Chunk"]:
        """Split a chunk of several parts into two, with half of the parts each."""
        count = len(self.parts) // 2
        rows = sum(part.rows for part in self.parts[:count])
        head = {name: array[:rows] for name, array in self.arrays.items()}
        tail = {name: array[rows:] for name, array in self.arrays.items()}
        return (
            Chunk(self.columns, head, self.parts[:count]),
            Chunk(self.columns, tail, self.parts[count:]),
        )
