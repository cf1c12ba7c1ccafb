"""npz shards: one episode, or one part of it, as `np.savez_compressed` would lay it out."""

import zipfile
from array import array
from typing import BinaryIO, cast

import numpy as np

from collector._types import Array
from collector.formats import locator, npy
from collector.formats.base import (
    Builder,
    Container,
    EncodeManifest,
    ShardRows,
    row_slices,
)
from collector.formats.containers.npz import open_npz
from collector.formats.frames.packets import Packets
from collector.formats.unbroken import unbroken
from collector.formats.zipwriter import ZipWriter
from collector.schema.columns import Column
from collector.schema.manifest import MAX_MANIFEST_BYTES, BlockTable
from collector.storage.codecs import DEFLATE_ENDING, as_bytes, crc32
from collector.storage.deflate_segment import compress_segment
from collector.storage.folder import Buffer


class NpzBuilder(Builder):
    def add(self, *runs: ShardRows) -> None:
        ((arrays, _),) = runs
        self._zip = ZipWriter()
        self._layouts = [self._add_member(column, arrays[column.name]) for column in self.columns]
        self.size = self._zip.size

    def _add_member(self, column: Column, values: Array | Packets) -> BlockTable:
        if (whole := unbroken(column, values, self.options)) is None:
            return self._add_deflated(column, cast(Array, values))
        header, data = npy.write_header(whole.values), as_bytes(whole.values).data
        size, crc = len(header) + len(data), crc32(data, crc32(header))
        offset = self._zip.add(f"{column.name}.npy", [header, data], size, crc, deflated=False)
        return whole.placed(offset + len(header))

    def _add_deflated(self, column: Column, values: Array) -> BlockTable:
        header = np.frombuffer(npy.write_header(values), np.uint8)
        step = self.options.rows_per_block(values[:1].nbytes)
        slices = row_slices(len(values), step) if values.size else []
        plain = [as_bytes(values[rows]) for rows in slices]
        opening, packed = compress_segment(header), self.options.pool.map(compress_segment, plain)
        crc = crc32(header)
        for block in plain:
            crc = crc32(block, crc)
        pieces = [opening, *packed, DEFLATE_ENDING]
        offset = self._zip.add(f"{column.name}.npy", pieces, len(header) + values.nbytes, crc)
        offset += len(opening)
        blocks = array("q")
        for rows, block, data in zip(slices, plain, packed, strict=True):
            blocks.extend((offset, len(data), crc32(data), rows.stop - rows.start, len(block), 0))
            offset += len(data)
        if column.text:
            return BlockTable("deflate", "utf32", blocks, values.dtype.itemsize // 4)
        return BlockTable("deflate", "raw", blocks)

    def finish(self, encode_manifest: EncodeManifest) -> list[Buffer]:
        manifest = encode_manifest(self._layouts)
        offset = self._zip.write(manifest)
        self._zip.finish(locator.SIZE)
        return locator.seal(self._zip.pieces, b"", manifest, offset)


def stored_manifest(file: BinaryIO) -> bytes | None:
    with zipfile.ZipFile(file) as archive:
        found = locator.find(archive.comment, locator.SIZE, at_end=True)
    if found is None or found.size > MAX_MANIFEST_BYTES:
        return None
    file.seek(found.offset)
    data = file.read(found.size)
    return data if crc32(data) == found.crc else None


FORMAT = Container(NpzBuilder, open_npz, stored_manifest)
