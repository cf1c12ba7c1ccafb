"""What a conversion does with frames: copy their packets, encode them, or store them decoded."""

import math
from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from collector._types import Array
from collector.errors import UsageError
from collector.formats.containers.lazy import LazyColumn, length, packets_of, row_bytes
from collector.formats.frames import encode
from collector.formats.frames.codec import KEEP, LOSSY, Codec, chosen_codecs, suits
from collector.formats.frames.packets import Packets, join_rows
from collector.schema.columns import Column, size_of
from collector.sources.source import Episode
from collector.storage import codecs as compression
from collector.storage.pool import Pool

#: By column, a codec, "keep" or "lossless". The name "*" with "keep" stands for all other columns.
Choices: TypeAlias = Mapping[str, str | Codec]
_SAMPLED_ROWS = 32
_WORTH_A_NOTE = 5


def chosen(codecs: Choices | str | None) -> dict[str, str | Codec]:
    """Check the argument `codecs=` of `convert`."""
    given = {"*": KEEP} if codecs == KEEP else codecs or {}
    if not isinstance(given, Mapping):
        raise UsageError(f'codecs must be "keep", or name each column: {{"image": {given!r}}}.')
    return {**given, **to_encode(given)}


def to_encode(choices: Choices) -> dict[str, Codec]:
    return chosen_codecs({name: choice for name, choice in choices.items() if choice != KEEP})


def is_kept(choices: Choices, name: str) -> bool:
    """Whether `codecs=` asks to copy a source's frames of this name as they are."""
    return choices.get(name, choices.get("*")) == KEEP


class FrameReading:
    """Reads one episode's rows in the form in which they go to the writer."""

    def __init__(self, episode: Episode, choices: Choices, pool: Pool) -> None:
        self._episode, self._pool = episode, pool
        unnamed = KEEP if episode.keeps_packets else choices.get("*")
        kept = {n: c for n, c in episode.columns.items() if choices.get(n, unnamed) == KEEP}
        self._packets = {name: read for name, c in kept.items() if (read := packets_of(c))}
        #: Our own encoded columns stay encoded when they are resized.
        self._again = {
            name: Codec("h264" if codec == "hevc" else codec)
            for name, codec in episode.encoded.items()
            if name in kept.keys() - self._packets.keys()
            and (codec == "delta" or (codec in LOSSY and not _is_measured(episode, name)))
            and suits(codec, Column(name, kept[name].dtype, kept[name].shape[1:]))
        }
        codecs = [c for c in (*choices.values(), *self._again.values()) if isinstance(c, Codec)]
        self._group = math.lcm(*(codec.keyframes or 1 for codec in codecs))

    def part_rows(self, part_bytes: int) -> int:
        """Whole groups of pictures, since each part begins with a key frame."""
        columns = self._episode.columns
        size = sum(_decoded_bytes(c) for name, c in columns.items() if name not in self._packets)
        size += sum(_packet_bytes(columns[name]) for name in self._packets)
        rows = max(1, part_bytes // size)
        return rows - rows % self._group if rows > self._group else rows

    def read(self, start: int, stop: int) -> dict[str, Array | Packets]:
        return {name: self._read(name, start, stop) for name in self._episode.columns}

    def _read(self, name: str, start: int, stop: int) -> Array | Packets:
        if name in self._packets and (packets := self._packets[name](start, stop)):
            return packets
        rows = np.ascontiguousarray(self._episode.columns[name][start:stop])
        if (codec := self._again.get(name)) is None:
            return rows
        pieces = encode.pieces(codec, rows)
        return join_rows(self._pool.map(lambda piece: encode.encode(codec, piece), pieces))


def _is_measured(episode: Episode, name: str) -> bool:
    """A lossy codec would make up depths or classes."""
    return name in episode.meanings and episode.meanings[name].measured


def _decoded_bytes(column: LazyColumn) -> int:
    """What a row takes in memory. For text, only its values can tell."""
    if column.dtype.kind != "U" or length(column) <= 256:  # So few rows need no cutting.
        return row_bytes(column)
    return max(row_bytes(column), size_of(column[0:2]) // 2)


def _packet_bytes(column: LazyColumn) -> int:
    """What a row takes in its source, from the first few."""
    read, rows = packets_of(column), min(length(column), _SAMPLED_ROWS)
    packets = None if read is None else read(0, rows)
    return row_bytes(column) if packets is None else packets.nbytes // rows + 1


def notes(episode: Episode, choices: Choices) -> list[str]:
    """What the user should know of the frames of a source, judged by one of its episodes."""
    found = [
        f"{name} is stored as {choice.name}, which loses detail."
        for name, choice in choices.items()
        if isinstance(choice, Codec) and choice.name in LOSSY
    ]
    unnamed = {n: c for n, c in episode.columns.items() if n not in choices and packets_of(c)}
    if episode.keeps_packets:
        return found + [
            f"{name} is encoded again as {codec}, since it was changed."
            for name, codec in episode.encoded.items()
            if codec in LOSSY
            and name not in (*unnamed, *choices)
            and episode.columns[name].dtype == np.uint8
            and not _is_measured(episode, name)
        ]
    if not unnamed or "*" in choices:
        return found
    others = sum(row_bytes(c) for n, c in episode.columns.items() if n not in (*unnamed, *choices))
    before = sum(map(_packet_bytes, unnamed.values()))
    after = sum(
        len(compression.compress("zstd", compression.as_bytes(c[0:1]))) for c in unnamed.values()
    )
    if (growth := (after + others) / (before + others)) > _WORTH_A_NOTE:
        found.append(
            f"Decoding {', '.join(unnamed)} makes the data about {growth:.0f} times as large. "
            f'--codec keep (codecs="keep") stores the same pixels at the size that they have.'
        )
    return found
