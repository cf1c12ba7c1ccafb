"""A bounded cache of remote bytes on a local disk, shared by processes without locks."""

import hashlib
import os
import random
import struct
import warnings
from collections.abc import Sequence
from typing import BinaryIO

from collector.errors import CollectorWarning
from collector.storage.codecs import crc32
from collector.storage.folder import Buffer

PAGE_BYTES = 2**16
FILE_NAME = "collector-pages-v1"
_WAYS = 16
#: A page's key, its length, and a CRC-32 of the key and the page.
_ENTRY = struct.Struct("<24sII")
_KEY_BYTES = 24
_INDEX_BYTES = 4096
SET_BYTES = _INDEX_BYTES + _WAYS * PAGE_BYTES
_pick = random.SystemRandom().randrange


class DiskCache:
    """One sparse file of fixed slots, so it cannot outgrow its limit and needs no tidying.

    A page's key picks a set of slots, in which it takes a free one or else a random one. Racing
    writers and crashes can tear a slot; its checksum then fails, and the page counts as missing.
    A cache that cannot be used is warned of once, and never fails a read.
    """

    def __init__(self, folder: str, limit: int) -> None:
        self.path = os.path.join(folder, FILE_NAME)
        self._sets = limit // SET_BYTES
        self._ready = self._warned = False

    def get(self, version: str, pages: Sequence[int]) -> list[bytes | None]:
        """The pages with these numbers of one version of one file; None for those missing."""
        try:
            with self._open() as file:
                return [_get(file, *self._place(version, page)) for page in pages]
        except OSError as error:
            self._warn(error)
            return [None] * len(pages)

    def put(self, version: str, pages: Sequence[tuple[int, Buffer]]) -> None:
        try:
            with self._open() as file:
                for page, data in pages:
                    _put(file, *self._place(version, page), data)
        except OSError as error:
            self._warn(error)

    def _place(self, version: str, page: int) -> tuple[bytes, int]:
        key = hashlib.blake2b(f"{page}:{version}".encode(), digest_size=_KEY_BYTES).digest()
        return key, int.from_bytes(key[:8], "little") % self._sets * SET_BYTES

    def _open(self) -> BinaryIO:
        if not self._ready:
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
        ready, self._ready = self._ready, False
        file = open(self.path, "r+b", buffering=0, opener=_create_private)  # noqa: SIM115
        if not ready and os.fstat(file.fileno()).st_size > self._sets * SET_BYTES:
            file.truncate(self._sets * SET_BYTES)
        self._ready = True
        return file

    def _warn(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"Cannot use the disk cache {self.path}: {error.strerror or error}. Reading from "
                f"the server instead; give disk_cache a writable folder with free space.",
                CollectorWarning,
                stacklevel=2,
            )


def _create_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def _index(file: BinaryIO, start: int) -> list[tuple[bytes, int, int]]:
    file.seek(start)
    size = _WAYS * _ENTRY.size
    return list(_ENTRY.iter_unpack(file.read(size).ljust(size, b"\0")))


def _get(file: BinaryIO, key: bytes, start: int) -> bytes | None:
    for way, (found, size, crc) in enumerate(_index(file, start)):
        if found == key and size <= PAGE_BYTES:
            file.seek(start + _INDEX_BYTES + way * PAGE_BYTES)
            data = file.read(size)
            if len(data) == size and crc32(data, crc32(key)) == crc:
                return data
    return None


def _put(file: BinaryIO, key: bytes, start: int, data: Buffer) -> None:
    index = _index(file, start)
    same_key = [way for way, entry in enumerate(index) if entry[0] == key]
    ways = same_key or [way for way, entry in enumerate(index) if not entry[1]]
    way = ways[0] if ways else _pick(_WAYS)
    # The entry goes first: it claims the slot, so that another writer takes the next one.
    file.seek(start + way * _ENTRY.size)
    file.write(_ENTRY.pack(key, len(data), crc32(data, crc32(key))))
    file.seek(start + _INDEX_BYTES + way * PAGE_BYTES)
    file.write(data)
