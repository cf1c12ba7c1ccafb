"""The messages of a bag's file, in the order in which they were written, and still encoded."""

import bz2
import contextlib
import io
import os
import shutil
import sqlite3
import struct
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import cramjam
import zstandard

from collector._optional import require
from collector.formats.containers.path import SourcePath

SUFFIXES = (".mcap", ".db3", ".bag")
_ROS1_MAGIC, _ZSTD_MAGIC = b"#ROSBAG V2.0\n", b"\x28\xb5\x2f\xfd"
_MCAP_SCHEMA, _MCAP_CHANNEL, _MCAP_MESSAGE = 3, 4, 5
#: A record's kind and length; and a message's channel, number, time of logging and of sending.
_MCAP_RECORD, _MCAP_FIELDS = struct.Struct("<BQ"), struct.Struct("<HIQQ")
#: The kinds of a ROS 1 bag's records.
_MESSAGE, _HEADER, _CHUNK, _CONNECTION = (bytes([code]) for code in (2, 3, 5, 7))


class Topic(NamedTuple):
    """`encoding` is that of its messages, and `language` that of the `definition` of their type."""

    name: str
    type: str
    encoding: str
    language: str
    definition: bytes


#: A topic, the time at which the message was logged, and its bytes.
Message = tuple[Topic, int, bytes]


class CutOffError(Exception):
    """The file ends too early. It is raised after all whole messages."""


def messages(file: SourcePath) -> Iterator[Message]:
    readers: dict[str, Callable[[SourcePath], Iterator[Message]]] = {".db3": _sqlite, ".bag": _ros1}
    return readers.get(file.suffix, _mcap)(file)


def _mcap(file: SourcePath) -> Iterator[Message]:
    stream_reader = require("mcap.stream_reader", purpose=f"Reading {file}")
    from mcap import records

    schemas, topics = dict[int, records.Schema](), dict[int, Topic]()

    def note(record: object) -> None:
        if isinstance(record, records.Schema):
            schemas[record.id] = record
        elif isinstance(record, records.Channel):
            found = schemas.get(record.schema_id) or records.Schema(0, b"", "", "")
            encodings = record.message_encoding, found.encoding
            topics[record.id] = Topic(record.topic, found.name, *encodings, found.data)

    def of_chunk(chunk: records.Chunk) -> Iterator[Message]:
        """The library's own loop takes as long as decoding the messages does."""
        stream, size = stream_reader.get_chunk_data_stream(chunk, validate_crc=True)
        data, end = stream.read(size), 0
        while (at := end + _MCAP_RECORD.size) <= size:
            kind, length = _MCAP_RECORD.unpack_from(data, end)
            end = at + length
            if kind == _MCAP_MESSAGE:
                channel, _, time, _ = _MCAP_FIELDS.unpack_from(data, at)
                yield topics[channel], time, _unpacked(data[at + _MCAP_FIELDS.size : end])
            elif kind in (_MCAP_SCHEMA, _MCAP_CHANNEL):
                read = records.Schema.read if kind == _MCAP_SCHEMA else records.Channel.read
                note(read(type(stream)(io.BytesIO(data[at:end]))))

    with file.open() as handle:
        try:
            for record in stream_reader.StreamReader(handle, emit_chunks=True).records:
                if isinstance(record, records.Chunk):
                    yield from of_chunk(record)
                elif isinstance(record, records.Message):
                    yield topics[record.channel_id], record.log_time, _unpacked(record.data)
                note(record)
        except Exception:
            if topics and handle.tell() >= file.size():
                raise CutOffError from None
            raise


def _unpacked(data: bytes) -> bytes:
    """ROS 2 can compress each message by itself."""
    if not data.startswith(_ZSTD_MAGIC):
        return data
    return zstandard.ZstdDecompressor().decompressobj().decompress(data)


def _sqlite(file: SourcePath) -> Iterator[Message]:
    with contextlib.ExitStack() as stack:
        path = Path(file.path)
        # After a crash, the newest messages are in a second file, and reading that changes both.
        journal = file.parent / f"{file.name}-wal"
        page = int.from_bytes(file.head(18)[16:], "big")
        torn = file.size() % (page if page > 1 else 2**16)
        if not file.is_local or journal.is_file() or torn:
            path = Path(stack.enter_context(tempfile.TemporaryDirectory()), file.name)
            for each in filter(SourcePath.is_file, (file, journal)):
                with each.open() as source, path.with_name(each.name).open("wb") as copy:
                    shutil.copyfileobj(source, copy)
            os.truncate(path, file.size() - torn)  # SQLite would read zeros for what is missing.
        mode = "" if journal.is_file() else "?mode=ro&immutable=1"
        database = sqlite3.connect(path.as_uri() + mode, uri=True)
        stack.callback(database.close)
        database.execute("pragma writable_schema = on")  # Else a file that is cut does not open.
        definitions = {}
        with contextlib.suppress(sqlite3.OperationalError):  # Bags before Iron have none.
            query = (
                "select topic_type, encoding, encoded_message_definition from message_definitions"
            )
            definitions = {
                kind: (how, text.encode()) for kind, how, text in database.execute(query)
            }
        query = "select id, name, type, serialization_format from topics"
        topics = {
            number: Topic(name, kind, encoding, *definitions.get(kind, ("", b"")))
            for number, name, kind, encoding in database.execute(query)
        }
        try:
            for topic, time, data in database.execute(
                "select topic_id, timestamp, data from messages"
            ):
                yield topics[topic], time, _unpacked(data)
        except sqlite3.DatabaseError:
            raise CutOffError from None


def _ros1(file: SourcePath) -> Iterator[Message]:
    """The index is not used, since a bag whose recorder was killed has none."""
    topics, is_indexed = dict[bytes, Topic](), False
    with file.open() as handle:
        if handle.read(len(_ROS1_MAGIC)) != _ROS1_MAGIC:
            raise ValueError("it is no bag of ROS 1's version 2.0")
        for fields, data in _ros1_records(handle):
            if (kind := fields[b"op"]) == _MESSAGE:
                seconds, nanoseconds = struct.unpack("<II", fields[b"time"])
                yield topics[fields[b"conn"]], seconds * 10**9 + nanoseconds, data
            elif kind == _CONNECTION and fields[b"conn"] not in topics:
                about = _ros1_fields(data)
                names = fields[b"topic"].decode(), about[b"type"].decode()
                topics[fields[b"conn"]] = Topic(
                    *names, "ros1", "ros1msg", about[b"message_definition"]
                )
            elif kind == _HEADER:
                is_indexed = 0 < int.from_bytes(fields[b"index_pos"], "little") <= file.size()
    if not is_indexed:
        raise CutOffError


def _ros1_records(handle: BinaryIO) -> Iterator[tuple[dict[bytes, bytes], bytes]]:
    """With those inside chunks. A plain chunk's records simply follow its header."""

    def exactly(size: int) -> bytes:
        if len(data := handle.read(size)) < size:
            raise CutOffError
        return data

    while head := handle.read(4):
        fields = _ros1_fields(exactly(int.from_bytes(head, "little")))
        size = int.from_bytes(exactly(4), "little")
        if fields[b"op"] != _CHUNK:
            yield fields, exactly(size)
        elif (compression := fields[b"compression"]) != b"none":
            if not size:  # It was never closed.
                raise CutOffError
            decompress = bz2.decompress if compression == b"bz2" else cramjam.lz4.decompress
            yield from _ros1_records(io.BytesIO(bytes(decompress(exactly(size)))))


def _ros1_fields(data: bytes) -> dict[bytes, bytes]:
    fields, at = {}, 0
    while at < len(data):
        end = at + 4 + int.from_bytes(data[at : at + 4], "little")
        name, _, fields[name] = data[at + 4 : end].partition(b"=")
        at = end
    return fields
