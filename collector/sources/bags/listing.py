"""What a bag holds, and a mapping to start from."""

import contextlib
import json
import re
import shlex
from collections.abc import Sequence
from typing import Any

from collector.formats.containers.path import SourcePath
from collector.sources.bags.files import CutOffError, Topic, messages
from collector.sources.bags.messages import at, decoder, field_names, leaves, spelt
from collector.sources.bags.pictures import is_picture
from collector.sources.bags.streams import usual_path

_COMMAND = re.compile(r"cmd|command|action|teleop|target")
_BOOKKEEPING = re.compile(r"rosout|parameter_events|diagnostics|camera_info|^/?(tf|clock|events/)")


def described(files: Sequence[SourcePath]) -> str:
    seen: dict[str, list[Any]] = {}
    for file in files:
        with file.reading(), contextlib.suppress(CutOffError):
            for topic, time, data in messages(file):
                entry = seen.setdefault(topic.name, [topic, data, time, time, 0])
                entry[2:] = min(entry[2], time), max(entry[3], time), entry[4] + 1
    listed, mapping, rates = [], dict[str, str](), list[tuple[bool, float]]()
    for name, (topic, data, first, last, count) in sorted(seen.items()):
        rate = (count - 1) * 1e9 / (last - first) if last > first else 0
        listed.append(f"{name} ({topic.type or topic.encoding}, {count:,} at {rate:.3g} Hz)")
        if (
            rate
            and not _BOOKKEEPING.search(name)
            and (message := _decoded(topic, data)) is not None
        ):
            mapping[_column(name, message, mapping)] = name + spelt(usual_path(message, ()))
            rates += [] if _COMMAND.search(name) else [(not is_picture(message), rate)]
    fps = max(1, round(min(rates, default=(True, 10))[1]))
    flags = " ".join(f"--map {shlex.quote(f'{k}={v}')}" for k, v in mapping.items())
    start = f" To start from: --fps {fps} {flags} (fps={fps}, mapping={json.dumps(mapping)})."
    return f"Its topics are: {'; '.join(listed) or 'none'}.{start if mapping else ''}"


def _decoded(topic: Topic, data: bytes) -> Any:
    """None if it has nothing for a column."""
    with contextlib.suppress(ValueError):
        message = decoder(topic)(data)
        is_text = "data" in field_names(message) and isinstance(at(message, ("data",)), str)
        if is_text or is_picture(message) or any(True for _ in leaves(message)):
            return message
    return None


def _column(topic: str, message: Any, taken: dict[str, str]) -> str:
    words = re.findall(r"[a-z0-9]+", topic.lower())
    words = [word for word in words if word not in ("compressed", "raw")] or ["topic"]
    name = "_".join(words)
    if _COMMAND.search(topic) and not is_picture(message):
        name = f"action/{name}"
    return name if name not in taken else f"{name}_{len(taken)}"
