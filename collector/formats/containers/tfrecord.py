"""TFRecord files of `tf.train.Example`, without TensorFlow."""

import functools
import io
import struct
from collections.abc import Generator
from typing import Any

import numpy as np

from collector._optional import require
from collector._types import Array
from collector.errors import ConversionError
from collector.formats.containers.path import SourcePath

#: A record is its length and that length's checksum, then its bytes and their checksum.
_HEAD, _FOOT = struct.Struct("<QI"), struct.Struct("<I")
_PURPOSE = "Reading TFRecords"
#: The kinds of a feature: the type of their values in protobuf's numbering, and in numpy.
_KINDS = {"bytes_list": (12, object), "float_list": (2, np.float32), "int64_list": (3, np.int64)}


def examples(file: SourcePath, skip: int = 0) -> Generator[dict[str, Array], None, None]:
    """The flat values of each example by feature, after the first `skip`, which are not read."""
    message = _example_class()
    with file.open() as handle:
        size, number = handle.seek(0, io.SEEK_END), 0
        handle.seek(0)
        while head := handle.read(_HEAD.size):
            number += 1
            length, checksum = _HEAD.unpack(head.ljust(_HEAD.size, b"\0"))
            if checksum != _checksum(head[:8]) or handle.tell() + length + _FOOT.size > size:
                raise _damaged(file, number)
            if number <= skip:
                handle.seek(length + _FOOT.size, io.SEEK_CUR)
                continue
            data = handle.read(length)
            if _FOOT.unpack(handle.read(_FOOT.size))[0] != _checksum(data):
                raise _damaged(file, number)
            with file.reading(f"record {number}"):
                found = _values(message.FromString(data))
            del data
            yield found


def _values(example: Any) -> dict[str, Array]:
    found = {}
    for entry in example.features.feature:
        kind = next((kind for kind in _KINDS if entry.value.HasField(kind)), "bytes_list")
        values = getattr(entry.value, kind).value
        found[entry.key] = np.fromiter(values, _KINDS[kind][1], len(values))
    return found


def _checksum(data: bytes) -> int:
    crc = require("google_crc32c", purpose=_PURPOSE, package="google-crc32c").value(data)
    return int(((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _damaged(file: SourcePath, number: int) -> ConversionError:
    return ConversionError(f"{file}: record {number} is damaged or cut off. Download it again.")


@functools.cache
def _example_class() -> Any:
    """The message, declared here because its definition ships only with TensorFlow."""
    descriptors, pools, factory = (
        require(f"google.protobuf.{name}", purpose=_PURPOSE, package="protobuf")
        for name in ("descriptor_pb2", "descriptor_pool", "message_factory")
    )
    file = descriptors.FileDescriptorProto(name="example.proto")
    one, many, text = 1, 3, 9

    def declare(name: str, **fields: tuple[int, int | str]) -> None:
        message = file.message_type.add(name=name)
        for number, (field, (label, kind)) in enumerate(fields.items(), 1):
            typed = {"type": kind} if isinstance(kind, int) else {"type_name": f".{kind}"}
            message.field.add(name=field, number=number, label=label, **typed)

    for kind, (number, _) in _KINDS.items():
        declare(kind, value=(many, number))
    declare("Feature", **{kind: (one, kind) for kind in _KINDS})
    declare("Entry", key=(one, text), value=(one, "Feature"))
    declare("Features", feature=(many, "Entry"))
    declare("Example", features=(one, "Features"))
    pool = pools.DescriptorPool()
    pool.Add(file)
    return factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
