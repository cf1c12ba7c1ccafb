"""A zip writer for members that are already compressed, which `zipfile` cannot take."""

import struct
from collections.abc import Sequence

from collector.storage.folder import Buffer

#: Sizes and offsets from here on are spelled in zip64 fields.
ZIP64_FROM = 2**31
_SEE_ZIP64 = 0xFFFFFFFF
_UTF8_NAME, _DEFLATED, _JANUARY_1980 = 0x800, 8, 0x21
_UNIX, _PLAIN_FILE = 3 << 8, 0o100644 << 16


class ZipWriter:
    def __init__(self) -> None:
        self.pieces: list[Buffer] = []
        self.size = 0
        self._directory: list[bytes] = []

    def write(self, *pieces: Buffer) -> int:
        """Append bytes; return where they start."""
        start = self.size
        self.pieces += pieces
        self.size += sum(map(len, pieces))
        return start

    def add(
        self, name: str, pieces: Sequence[Buffer], size: int, crc: int, deflated: bool = True
    ) -> int:
        """Append a member whose stored bytes are `pieces`; return where those start."""
        offset, stored, encoded = self.size, sum(map(len, pieces)), name.encode()
        local_extra = central_extra = b""
        version = 20
        if max(offset, stored, size) >= ZIP64_FROM:
            local_extra = struct.pack("<HHQQ", 1, 16, size, stored)
            central_extra = struct.pack("<HHQQQ", 1, 24, size, stored, offset)
            version, offset, stored, size = 45, _SEE_ZIP64, _SEE_ZIP64, _SEE_ZIP64
        method = _DEFLATED if deflated else 0
        fields = (version, _UTF8_NAME, method, 0, _JANUARY_1980, crc, stored, size, len(encoded))
        common = struct.pack("<5H3IH", *fields)
        self.write(b"PK\x03\x04" + common + struct.pack("<H", len(local_extra)))
        self.write(encoded + local_extra)
        start = self.write(*pieces)
        self._directory.append(
            struct.pack("<4sH", b"PK\x01\x02", _UNIX | version)
            + common
            + struct.pack("<4H2I", len(central_extra), 0, 0, 0, _PLAIN_FILE, offset)
            + encoded
            + central_extra
        )
        return start

    def finish(self, comment_bytes: int) -> None:
        """Write all but the comment that closes the file."""
        offset, count = self.write(b"".join(self._directory)), len(self._directory)
        size = self.size - offset
        if offset + size >= ZIP64_FROM or count >= 0xFFFF:
            fields = b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, size, offset
            record = self.write(struct.pack("<4sQ2H2I4Q", *fields))
            self.write(struct.pack("<4sIQI", b"PK\x06\x07", 0, record, 1))
            count, size, offset = 0xFFFF, _SEE_ZIP64, _SEE_ZIP64
        self.write(
            struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, count, count, size, offset, comment_bytes)
        )
