"""The locator: fixed-width text near a shard's end that says where its manifest is."""

import re
import struct
from binascii import unhexlify
from collections.abc import Sequence
from typing import NamedTuple

from collector.storage.codecs import crc32
from collector.storage.folder import Buffer

MAGIC = b"COLLECTOR:"
_TEMPLATE = MAGIC + b"%016x:%08x:%08x:%016x:%08x"
_PATTERN = re.compile(
    MAGIC + rb"([0-9a-f]{16}):([0-9a-f]{8}):([0-9a-f]{8}):([0-9a-f]{16}):([0-9a-f]{8})"
)
_FIELDS = struct.Struct(">QIIQI")
#: Holds the locator's place until the rest of the file is written.
PLACEHOLDER = _TEMPLATE % (0, 0, 0, 0, 0)
SIZE = len(PLACEHOLDER)


class Locator(NamedTuple):
    """`file_crc` covers every byte but the locator's own, which start at `position`."""

    offset: int
    size: int
    crc: int
    file_size: int
    file_crc: int
    position: int


def seal(before: Sequence[Buffer], after: bytes, manifest: bytes, offset: int) -> list[Buffer]:
    """Return the pieces of a file that has the manifest's locator between `before` and `after`."""
    size, file_crc = SIZE, 0
    for piece in (*before, after):
        size, file_crc = size + len(piece), crc32(piece, file_crc)
    return [*before, _TEMPLATE % (offset, len(manifest), crc32(manifest), size, file_crc), after]


def find(tail: bytes, file_size: int, *, at_end: bool) -> Locator | None:
    """Return the last locator in the end of a file; with `at_end`, only one that closes it."""
    at = len(tail) - SIZE if at_end else tail.rfind(MAGIC)
    match = _PATTERN.match(tail, at) if at >= 0 else None
    if match is None:
        return None
    offset, size, crc, expected, file_crc = _FIELDS.unpack(unhexlify(b"".join(match.groups())))
    return Locator(offset, size, crc, expected, file_crc, file_size - len(tail) + at)
