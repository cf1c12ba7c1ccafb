"""npz shards: one episode, or one part of it, as `np.savez_compressed` would lay it out."""

import zipfile
from array import array
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from collector.formats import locator, npy
from collector.formats.base import (
    STOCK_BYTES,
    Builder,
    EncodeManifest,
    Run,
    StockReader,
    row_slices,
)
from collector.formats.zipwriter import ZipWriter
from collector.schema.columns import Column
from collector.schema.manifest import MAX_MANIFEST_BYTES, Layout
from collector.storage.codecs import DEFLATE_ENDING, as_bytes, crc32
from collector.storage.deflate_stretch import compress_stretch


class ShardBuilder(Builder):
    def add(self, *runs: Run) -> None:
        ((arrays, _),) = runs
        self._zip = ZipWriter()
        self._layouts = [self._add_member(column, arrays[column.name]) for column in self.columns]
        self.size = self._zip.file.tell()

    def _add_member(self, column: Column, values: np.ndarray) -> Layout:
        header = np.frombuffer(npy.write_header(values), np.uint8)
        step = self.options.rows_per_block(values[:1].nbytes)
        slices = row_slices(len(values), step) if values.size else []
        plain = [as_bytes(values[rows]) for rows in slices]
        opening, packed = compress_stretch(header), self.options.pool.map(compress_stretch, plain)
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
            return Layout("deflate", "utf32", blocks, values.dtype.itemsize // 4)
        return Layout("deflate", "raw", blocks)

    def finish(self, encode_manifest: EncodeManifest) -> bytes:
        file, manifest = self._zip.file, encode_manifest(self._layouts)
        offset = file.tell()
        file.write(manifest)
        self._zip.finish(locator.PLACEHOLDER)
        return locator.seal(file, manifest, offset, file.tell() - locator.SIZE)


class Stock(StockReader):
    """Reads members as `np.load` does, but a piece at a time."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._zip = zipfile.ZipFile(file)

    def manifest(self) -> bytes | None:
        found = locator.find(self._zip.comment, locator.SIZE, at_end=True)
        if found is None or found.size > MAX_MANIFEST_BYTES:
            return None
        self._file.seek(found.offset)
        data = self._file.read(found.size)
        return data if crc32(data) == found.crc else None

    def names(self) -> list[str]:
        return [name.removesuffix(".npy") for name in self._zip.namelist()]

    def chunks(self, name: str, column: Column | None = None) -> Iterator[np.ndarray]:
        with self._zip.open(f"{name}.npy") as member:
            header = npy.read_header(member)
            if header.fortran or header.dtype.hasobject or not header.shape or not header.row_bytes:
                member.seek(0)
                yield np.load(member, allow_pickle=False)
                return
            for rows in row_slices(header.shape[0], max(1, STOCK_BYTES // header.row_bytes)):
                count = rows.stop - rows.start
                data = member.read(count * header.row_bytes)
                yield np.frombuffer(data, header.dtype).reshape(count, *header.shape[1:])

    def close(self) -> None:
        self._zip.close()
