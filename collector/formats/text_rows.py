"""The rows of a text column, kept compressed until a shard's builder knows their greatest width."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from collector._types import Array
from collector.schema.columns import is_wasteful
from collector.storage import codecs
from collector.storage.folder import Buffer

#: UTF-8 never has this byte.
_BETWEEN = b"\xff"


class TextRows(NamedTuple):
    """Consecutive rows. `packed` has their values in UTF-8, with `_BETWEEN` between them."""

    packed: Buffer
    #: Before compression.
    size: int
    values: int
    #: The bytes of the longest value.
    width: int

    @classmethod
    def of(cls, rows: Array) -> "TextRows":
        encoded = [text.encode() for text in rows.ravel().tolist()]
        plain = np.frombuffer(_BETWEEN.join(encoded), np.uint8)
        width = max(map(len, encoded), default=0)
        return cls(codecs.compress("zstd", plain), len(plain), len(encoded), width)

    def unpacked(self) -> list[bytes]:
        plain = codecs.decode("zstd", self.packed, self.size).tobytes() if self.size else b""
        return plain.split(_BETWEEN)[: self.values]


def padded_width(pieces: Sequence[TextRows]) -> int | None:
    """The bytes to which each value is padded; None if that would waste too much."""
    width = max(1, *(piece.width for piece in pieces))
    values, size = sum(piece.values for piece in pieces), sum(piece.size for piece in pieces)
    # Readers hold four bytes for each character.
    return None if is_wasteful(4 * width * values, 4 * size) else width


def in_blocks(
    pieces: Sequence[TextRows], shape: tuple[int, ...], rows: int
) -> Iterator[list[bytes]]:
    """The values of so many rows at a time. A row has `shape`."""
    values = itertools.chain.from_iterable(piece.unpacked() for piece in pieces)
    while block := list(itertools.islice(values, rows * math.prod(shape))):
        yield block
