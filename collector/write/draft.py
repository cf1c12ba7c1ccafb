"""The shard that is being assembled from chunks, in memory."""

import time
from collections.abc import Callable, Sequence

import numpy as np
import orjson

from collector._types import Array
from collector.formats.base import BuildOptions, ShardRows
from collector.formats.frames import encode
from collector.formats.frames.codec import Codec
from collector.formats.frames.packets import FrameFormat, Packets, join_rows
from collector.formats.registry import Format
from collector.schema.columns import FLAG_COLUMNS, Column, filler
from collector.schema.manifest import Manifest, encode_manifest
from collector.schema.records import Part, flag_arrays, new_id
from collector.storage.folder import Buffer
from collector.write.chunk import PART_OVERHEAD, Chunk

#: A shard closes well before its manifest nears the readers' limit.
_FULL_MANIFEST_BYTES = 2**24
#: About what one block costs in a manifest.
_BLOCK_OVERHEAD = 40


class Draft:
    """One shard in the making."""

    def __init__(self, format: Format, columns: tuple[Column, ...], options: BuildOptions) -> None:
        self._format, self._columns = format, columns
        self._builder = format.container.builder((*columns, *FLAG_COLUMNS), options)
        self._options = options
        self._formats: dict[str, FrameFormat] = {}
        self._blocks_per_row = sum(1 / options.rows_per_block(c.row_bytes) for c in columns)
        self._manifest_bytes = 0
        self.parts: list[Part] = []
        self._name_taken: Callable[[str], bool] | None = None

    @property
    def size(self) -> int:
        return self._builder.size + self._manifest_bytes

    def accepts(self, chunk: Chunk) -> bool:
        """Whether the shard has all of the chunk's columns, and its packets' formats."""
        if chunk.formats != self._formats:
            return False
        return chunk.columns is self._columns or set(chunk.columns) <= set(self._columns)

    def full(self, shard_bytes: int) -> bool:
        if not self._format.many_episodes or self._manifest_bytes >= _FULL_MANIFEST_BYTES:
            return True
        return self.size >= shard_bytes - shard_bytes // 16

    def add(self, *groups: Sequence[Chunk]) -> None:
        """Add groups of chunks: one, unless the format's builder works `side_by_side`."""
        joined = [self._join(chunks) for chunks in groups]
        self._builder.add(*joined)
        self._formats = groups[0][0].formats
        self._name_taken = None if self._format.many_episodes else groups[0][0].name_taken
        for arrays, parts in joined:
            self.parts += parts
            blocks = self._blocks_per_row * len(arrays["is_last"])
            blocks += sum(len(v.groups) for v in arrays.values() if isinstance(v, Packets))
            self._manifest_bytes += PART_OVERHEAD * len(parts) + int(_BLOCK_OVERHEAD * blocks)
            self._manifest_bytes += len(orjson.dumps([part.metadata for part in parts]))

    def _join(self, chunks: Sequence[Chunk]) -> ShardRows:
        """One array for each column, with the flags added and the frames encoded."""
        parts = [part for chunk in chunks for part in chunk.parts]
        arrays: dict[str, Array | Packets] = {**flag_arrays(parts)}
        jobs: list[tuple[str, Codec, Array]] = []
        for column in self._columns:
            name = column.name
            pieces = [
                chunk.arrays[name]
                if name in chunk.arrays
                else filler(column, sum(part.rows for part in chunk.parts))
                for chunk in chunks
            ]
            codec = self._options.codecs.get(name)
            if codec is None or name in chunks[0].formats:
                arrays[name] = join_rows(pieces)
                continue
            for chunk, rows in zip(chunks, pieces, strict=True):
                for frames in np.split(rows, np.cumsum([part.rows for part in chunk.parts])[:-1]):
                    jobs += [(name, codec, piece) for piece in encode.pieces(codec, frames)]
        encoded: dict[str, list[Packets]] = {}
        done = self._options.pool.map(lambda job: encode.encode(job[1], job[2]), jobs)
        for (name, _, _), packets in zip(jobs, done, strict=True):
            encoded.setdefault(name, []).append(packets)
        return arrays | {name: join_rows(packets) for name, packets in encoded.items()}, parts

    def finish(self, replaces: Sequence[str] = ()) -> tuple[str, list[Buffer]]:
        """Return the shard's file name and its bytes, in pieces."""
        columns = (*self._columns, *FLAG_COLUMNS)
        data = self._builder.finish(
            lambda layouts: encode_manifest(Manifest(columns, layouts, self.parts, replaces))
        )
        name = self._name(unique=bool(replaces))
        taken = self._name_taken is not None and self._name_taken(name)
        return self._name(unique=True) if taken else name, data

    def _name(self, unique: bool) -> str:
        """`<timestamp>-<id>-<rows>`: PlaNet's and Dreamer's loaders read the last field."""
        first = self.parts[0]
        stamp = time.strftime("%Y%m%dT%H%M%S", time.gmtime(first.created // 10**6))
        if self._format.many_episodes or unique:
            key = new_id()
        elif first.start or first.revision or not first.last:
            key = f"{first.id}-part{first.start:09d}.{new_id()[:8]}"
        else:
            key = first.id
        return f"{stamp}-{key}-{sum(part.rows for part in self.parts)}{self._format.suffixes[0]}"
