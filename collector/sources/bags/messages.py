"""Decoding a topic's messages, and finding values in them, whatever their encoding."""

import base64
import dataclasses
import functools
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import orjson

from collector._optional import require
from collector.sources.bags.files import Topic

#: The steps from a message to one of its values: names of fields, and places in lists.
FieldPath = tuple[str | int, ...]
_STAMPS = ("header", "timestamp", "stamp", "layout")


@functools.lru_cache(256)
def decoder(topic: Topic) -> Callable[[bytes], Any]:
    """Raises ValueError for a topic that cannot be decoded."""
    if topic.encoding == "json":
        return orjson.loads
    if topic.encoding == "protobuf":
        return _protobuf_decoder(topic)
    if topic.encoding not in ("cdr", "ros1"):
        raise ValueError(f"its encoding is {topic.encoding!r}, not ROS's, protobuf or JSON")
    typesys = require("rosbags.typesys", purpose=f"Decoding {topic.name}")
    name = topic.type if "/msg/" in topic.type else topic.type.replace("/", "/msg/")
    text = topic.definition.decode()
    store = typesys.get_typestore(typesys.Stores.EMPTY if text else typesys.Stores.LATEST)
    if topic.language == "ros2idl":
        for piece in re.split(r"^=+\nIDL: .*\n", text, flags=re.MULTILINE):
            store.register(typesys.get_types_from_idl(piece) if piece.strip() else {})
    elif text:
        store.register(typesys.get_types_from_msg(text, name))
    elif name not in store.types:
        raise ValueError(
            f"the bag does not define its type {topic.type}; `ros2 bag convert` to MCAP adds that"
        )
    decode = store.deserialize_cdr if topic.encoding == "cdr" else store.deserialize_ros1
    return lambda data: decode(data, name)


def _protobuf_decoder(topic: Topic) -> Callable[[bytes], Any]:
    require("google.protobuf", purpose=f"Decoding {topic.name}", package="protobuf")
    from google.protobuf import descriptor_pb2, message_factory

    files = descriptor_pb2.FileDescriptorSet.FromString(topic.definition).file
    decode: Callable[[bytes], Any] = message_factory.GetMessages(list(files))[topic.type].FromString
    return decode


def field_names(value: Any) -> list[str]:
    """Empty for what is no message."""
    if isinstance(value, Mapping):
        return list(value)
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return [name for name in names if not (name.isupper() or name.startswith("__"))]
    return [field.name for field in value.DESCRIPTOR.fields] if hasattr(value, "DESCRIPTOR") else []


def at(value: Any, path: FieldPath) -> Any:
    for step in path:
        value = (
            value[step] if type(step) is int or type(value) is dict else getattr(value, str(step))
        )
    return value


def getter(first: Any, *paths: FieldPath) -> Callable[[Any], Any]:
    """As `at`, for messages that are like `first`. For several paths it gives a tuple."""
    if not isinstance(first, dict) and all(path and int not in map(type, path) for path in paths):
        return operator.attrgetter(*(spelt(path)[1:] for path in paths))
    if len(paths) == 1:
        return lambda message: at(message, paths[0])
    return lambda message: tuple(at(message, path) for path in paths)


def parsed_path(text: str) -> FieldPath:
    """From a text such as `.poses[0].position`."""
    return tuple(int(step) if step.isdecimal() else step for step in re.findall(r"[^.\[\]]+", text))


def spelt(path: FieldPath) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)


def leaves(value: Any, path: FieldPath = ()) -> Iterator[FieldPath]:
    """The paths of the numbers and of the lists of numbers in a value, without its stamp."""
    if names := field_names(value):
        for name in (name for name in names if name not in _STAMPS):
            yield from leaves(at(value, (name,)), (*path, name))
    elif isinstance(value, Sequence) and len(value) and field_names(value[0]):
        for number, item in enumerate(value):
            yield from leaves(item, (*path, number))
    elif not isinstance(value, str | bytes) and np.asarray(value).dtype.kind in "biuf":
        yield path


def stamp_reader(first: Any) -> Callable[[Any], int] | None:
    """Gives the nanoseconds in the header of each message that is like this one, if it has any."""
    for path in (("header", "stamp"), ("timestamp",), ("stamp",)):
        try:
            names = set(field_names(at(first, path)))
        except (AttributeError, LookupError, TypeError):
            continue
        for whole, part in (("sec", "nanosec"), ("sec", "nsec"), ("seconds", "nanos")):
            if names == {whole, part}:
                return functools.partial(_nanoseconds, getter(first, (*path, whole), (*path, part)))
    return None


def _nanoseconds(get: Callable[[Any], Any], message: Any) -> int:
    seconds, rest = get(message)
    return int(seconds) * 10**9 + int(rest)


def data_of(message: Any) -> bytes:
    """The field `data` of a picture. JSON spells bytes in base64."""
    data = at(message, ("data",))
    return base64.b64decode(data) if isinstance(data, str) else bytes(data)
