"""Reading version 0 shards: npz files that have no manifest and no blocks."""

import contextlib
import functools
import io
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import deflate
import numpy as np

from collector import _fork
from collector._types import Array
from collector.errors import CorruptShardError, SchemaError, StorageError
from collector.formats import locator, npy
from collector.formats.registry import FORMATS
from collector.formats.shard import Shard
from collector.schema import version0
from collector.schema.columns import FLAGS, Column, always_optional, storable_dtype
from collector.schema.records import flag_arrays
from collector.storage.blocks import damaged
from collector.storage.cache import BlockCache
from collector.storage.codecs import MAX_RATIO, crc32
from collector.storage.column_reader import (
    ArrayReader,
    Block,
    ColumnReader,
    StoredColumn,
    Wanted,
    copy_wanted,
)
from collector.storage.folder import Buffer, Folder

#: A larger member is decoded in segments of `SEGMENT_BYTES`, not whole.
WHOLE_BYTES = 2**26
SEGMENT_BYTES = 2**22
_READ_BYTES = 2**18
_ZIP_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, struct.error),
    *(ValueError, EOFError, OSError, RuntimeError, OverflowError),
)

_shared = functools.lru_cache(maxsize=256)(lambda columns: columns)


class _ZipMember(NamedTuple):
    column: Column
    header: npy.Header
    offset: int
    stored: int
    size: int
    crc: int
    deflated: bool

    def decode(self, where: str, block: Block, data: memoryview, wanted: Sequence[Wanted]) -> None:
        """A member that is not large is one block, and this is its `Coding`."""
        copy_wanted(self.all_rows(where, data), wanted)

    def all_rows(self, where: str, data: Buffer) -> Array:
        with self.decoding(where):
            if self.deflated:
                data = deflate.deflate_decompress(data, self.size)
            if len(data) != self.size or crc32(data) != self.crc:
                raise ValueError("its checksum is wrong")
            return self.as_rows(memoryview(data)[self.header.size :], self.header.shape[0])

    def as_rows(self, plain: Buffer, count: int) -> Array:
        header = self.header
        if header.dtype.kind == "U":
            bytes(plain).decode("utf-32-be" if header.dtype.byteorder == ">" else "utf-32-le")
        order: Any = "F" if header.fortran else "C"
        return np.ndarray((count, *header.shape[1:]), header.dtype, plain, order=order)

    @contextlib.contextmanager
    def decoding(self, where: str) -> Iterator[None]:
        try:
            yield
        except (deflate.DeflateError, zlib.error, ValueError, TypeError) as error:
            problem = f"column {self.column.name!r} cannot be decoded ({error})"
            raise damaged(where, problem) from error


class PlainShard(Shard):
    """Opening reads the members' headers, the actions and the rewards, and decodes no pixels."""

    version = 0

    def __init__(self, folder: Folder, name: str, size: int) -> None:
        self.folder, self.name = folder, name
        try:
            self._members = members = self._list_members(size)
            columns, part = version0.upgrade(
                name,
                {key: member.column for key, member in members.items()},
                {key: member.header.shape[0] for key, member in members.items()},
                {key: member.crc for key, member in members.items()},
                lambda key: _MemberReader(folder, name, members[key]).whole(),
            )
        except SchemaError as error:
            raise CorruptShardError(
                f"{self.where} is not an episode that opens in place: {str(error).rstrip('.')}. "
                f"Import it with `collector convert`, or move it out of the folder.",
                path=self.where,
            ) from error
        super().__init__(folder, name, FORMATS["npz"], size, _shared(columns), [part])

    def _list_members(self, size: int) -> dict[str, _ZipMember]:
        with self.folder.open(self.name) as file:
            try:
                archive = zipfile.ZipFile(file)
                if len(archive.comment) == locator.SIZE or locator.MAGIC in archive.comment:
                    raise ValueError("the locator of its manifest is wrong or out of place")
                members = [_member(file, info, size) for info in archive.infolist()]
                if _declared_members(file, size, archive.comment) not in (len(members), 0xFFFF):
                    raise ValueError("its zip directory is incomplete")
            except (SchemaError, StorageError):
                raise
            except _ZIP_ERRORS as error:
                raise damaged(self.where, f"it is cut off or no valid npz ({error})") from error
        return {member.column.name: member for member in members}

    def stored_bytes(self, name: str) -> int:
        return self._members[name].stored if name in self._members else 0

    def _open_column(self, index: int) -> ColumnReader:
        column = self.columns[index]
        if column.name in FLAGS:
            return ArrayReader(column, flag_arrays(self.parts)[column.name])
        return _MemberReader(self.folder, self.name, self._members[column.name])


def _declared_members(file: Any, size: int, comment: bytes) -> int:
    """zipfile stops silently at a directory entry whose lengths swallow the next one."""
    file.seek(size - len(comment) - 12)
    return int.from_bytes(file.read(2), "little")


def _member(file: Any, info: zipfile.ZipInfo, file_size: int) -> _ZipMember:
    name, deflated = info.filename.removesuffix(".npy"), info.compress_type == zipfile.ZIP_DEFLATED
    if not deflated and info.compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{name!r} has the zip method {info.compress_type}")
    file.seek(info.header_offset)
    magic, name_size, extra_size = struct.unpack("<4s22xHH", file.read(30))
    local_name = file.read(name_size).decode("utf-8" if info.flag_bits & 0x800 else "cp437")
    offset = info.header_offset + 30 + name_size + extra_size
    if magic != b"PK\x03\x04" or local_name != info.orig_filename:
        raise ValueError(f"{name!r} is not where the directory says")
    most = info.compress_size * (MAX_RATIO["deflate"] if deflated else 1)
    if offset + info.compress_size > file_size or info.file_size > most:
        raise ValueError(f"{name!r} claims more bytes than it can hold")
    file.seek(offset)
    head = file.read(min(info.compress_size, 4096))
    header = npy.read_header(_Inflating(head) if deflated else io.BytesIO(head))
    if header.dtype.hasobject:
        raise SchemaError(f"{name!r} holds pickled objects, which are never loaded")
    if not header.shape:
        raise SchemaError(f"{name!r} has no time axis")
    if header.size + header.shape[0] * header.row_bytes != info.file_size:
        raise ValueError(f"{name!r} has another size than its header says")
    dtype = storable_dtype(name, header.dtype)
    column = Column(name, dtype, header.shape[1:], always_optional(name))
    return _ZipMember(
        column, header, offset, info.compress_size, info.file_size, info.CRC, deflated
    )


class _Inflating:
    """Reads from the start of a deflate stream, and decodes no more than is asked for."""

    def __init__(self, data: bytes) -> None:
        self._data, self._inflater = data, zlib.decompressobj(-15)

    def read(self, size: int) -> bytes:
        plain = self._inflater.decompress(self._data, size) if size else b""
        self._data = self._inflater.unconsumed_tail
        return plain


class _Checkpoint(NamedTuple):
    """The state in which a segment of a large member starts, and the segment's checksum."""

    inflater: Any
    position: int
    crc: int


class _MemberReader(ColumnReader):
    """A member is one block, unless it is large.

    A large one is decoded once from end to end, which checks it and leaves a checkpoint for each
    segment, so that memory stays bounded and any segment can then be decoded alone.
    """

    def __init__(self, folder: Folder, name: str, member: _ZipMember) -> None:
        self._folder, self._name, self._member = folder, name, member
        rows, header = member.header.shape[0], member.header
        self._large = member.size > WHOLE_BYTES and not header.fortran
        step = max(1, SEGMENT_BYTES // header.row_bytes) if self._large else max(1, rows)
        super().__init__(member.column, [*range(0, rows, step), rows])
        self._checkpoints: list[_Checkpoint] = []
        if self._large:
            self._after_fork()
            _fork.watch(self)
        else:
            self.planned, self.stored = True, StoredColumn(folder, name, member)
            self.table = np.array(
                [[member.offset, member.stored, member.crc, rows, member.size, 0]]
            )

    def _after_fork(self) -> None:
        self._lock = threading.Lock()

    def whole(self) -> Array:
        if self._large:
            return np.concatenate([self._rows(block) for block in range(len(self.starts) - 1)])
        data = self._folder.read(self._name, self._member.offset, self._member.stored)
        return self._member.all_rows(self._folder.where(self._name), data)

    def fill(self, block: int, wanted: Sequence[Wanted], cache: BlockCache | None) -> None:
        rows = self._rows(block)
        copy_wanted(rows, wanted)
        if cache is not None and cache.wants(rows.nbytes, len(wanted[0][2]) == len(rows)):
            cache.keep(self.kept, block, rows)

    def _rows(self, block: int) -> Array:
        with self._member.decoding(self._folder.where(self._name)):
            count = self.starts[block + 1] - self.starts[block]
            return self._member.as_rows(self._segment(block), count)

    def _segment(self, index: int) -> bytes:
        with self._lock:
            if not self._checkpoints:
                self._checkpoints = list(self._scan())
        inflater, position, crc = self._checkpoints[index]
        data, _ = self._inflate(inflater.copy(), position, self._segment_bytes(index))
        if crc32(data) != crc:
            raise ValueError("its checksum is wrong")
        return data

    def _segment_bytes(self, index: int) -> int:
        return (self.starts[index + 1] - self.starts[index]) * self._member.header.row_bytes

    def _scan(self) -> Iterator[_Checkpoint]:
        inflater = zlib.decompressobj(-15)
        data, position = self._inflate(inflater, 0, self._member.header.size)
        total = crc32(data)
        for index in range(len(self.starts) - 1):
            before = (inflater.copy(), position)
            data, position = self._inflate(inflater, position, self._segment_bytes(index))
            total = crc32(data, total)
            yield _Checkpoint(*before, crc32(data))
        if total != self._member.crc:
            raise ValueError("its checksum is wrong")

    def _inflate(self, inflater: Any, position: int, size: int) -> tuple[bytes, int]:
        """Decode `size` bytes from a position in the stored member; return the new position too."""
        member, pieces = self._member, []
        while size:
            want = min(_READ_BYTES if member.deflated else size, member.stored - position)
            data = self._folder.read(self._name, member.offset + position, want) if want else b""
            piece = inflater.decompress(data, size) if member.deflated else data
            used = len(data) - len(inflater.unconsumed_tail)
            if not piece and (not used or inflater.eof):
                raise ValueError("it ends early")
            pieces.append(piece)
            position, size = position + used, size - len(piece)
        return b"".join(pieces), position
