"""Pages of fixed-size lists of numbers.

pyarrow works out the levels of each value in turn, which takes ten times as long as copying it.
Here every page of equally many rows has the same levels, so they are made once.
"""

import functools
import math
from array import array

import cramjam
import numpy as np
import pyarrow as pa

from collector._types import Array
from collector.formats.base import UNCOMPRESSED
from collector.formats.parquet.join import ColumnChunk
from collector.formats.parquet.thrift import I32, I64, STRUCT, Struct, encode_struct, write_varint
from collector.schema.columns import Column
from collector.storage import codecs
from collector.storage.folder import Buffer

LZ4_LEVEL = 9
#: After a page that zstd shrinks by less than a tenth, the next ones skip its entropy coding.
_NOISY_RATIO, _PROBE_PAGES = 0.9, 16
# Field numbers and values of parquet.thrift.
_KEPT_FIELDS, _VALUES, _DECODED, _SIZE, _DATA_OFFSET = (1, 2, 3, 4), 5, 6, 7, 9
_DATA_PAGE, _PLAIN, _RLE = 0, 0, 3


def suits(column: Column) -> bool:
    numbers = column.dtype.kind in "iuf" and not column.heavy
    return numbers and bool(column.shape) and 0 not in column.shape


def empty_lists(column: Column, rows: int) -> pa.Array:
    """What pyarrow writes in the column's place. Parquet describes both types alike."""
    kind = pa.from_numpy_dtype(column.dtype)
    for _ in column.shape:
        inner, kind = kind, pa.list_(pa.field("element", kind, False))
    buffers = [None, pa.py_buffer(np.zeros(rows + 1, np.int32))]
    return pa.Array.from_buffers(kind, rows, buffers, children=[pa.nulls(0, inner)])


def column_chunk(
    column: Column, rows: Array, codec: str, block_rows: int, like: Struct
) -> tuple[ColumnChunk, "array[int]"]:
    """Return the chunk and its blocks.

    `like` is the metadata that pyarrow wrote for `empty_lists`. An uncompressed chunk is one page,
    whose blocks are ranges of its values.
    """
    if column.dtype.kind != "f" and column.dtype.itemsize < 4:
        rows = rows.astype(np.int32)
    pieces: list[Buffer] = []
    blocks, offset, decoded = array("q"), 0, 0
    page_rows = len(rows) if codec == UNCOMPRESSED else block_rows
    noisy = False
    for start in range(0, len(rows), page_rows):
        page = rows[start : start + page_rows]
        levels, values = _levels(column.shape, len(page)), codecs.as_bytes(page).data
        size = len(levels) + len(values)
        body: list[Buffer] = [levels, values]
        probe = start // page_rows % _PROBE_PAGES == 0
        if codec != UNCOMPRESSED:
            body = [_compress(codec, b"".join(body), noisy and not probe)]
        stored = sum(map(len, body))
        if probe:
            noisy = stored > _NOISY_RATIO * len(values)
        header = _header(page.size, size, stored)
        pieces += [header, *body]
        offset, decoded = offset + len(header), decoded + len(header) + size
        if codec == UNCOMPRESSED:
            row_bytes = len(values) // len(page)
            for low in range(0, len(values), block_rows * row_bytes):
                block = values[low : low + block_rows * row_bytes]
                place = offset + len(levels) + low, len(block), codecs.crc32(block)
                blocks.extend((*place, len(block) // row_bytes, len(block), 0))
        else:
            blocks.extend((offset, stored, codecs.crc32(body[0]), len(page), size, len(levels)))
        offset += stored
    counts = {_VALUES: rows.size, _DECODED: decoded, _SIZE: offset, _DATA_OFFSET: 0}
    described = {number: like[number] for number in _KEPT_FIELDS}
    described |= {number: (I64, count) for number, count in counts.items()}
    return ColumnChunk(described, 0, pieces), blocks


def _compress(codec: str, data: bytes, noisy: bool) -> Buffer:
    if codec == "lz4":
        options = {"mode": "high_compression", "compression": LZ4_LEVEL, "store_size": False}
        return bytes(cramjam.lz4.compress_block(data, **options))  # type: ignore[arg-type]
    plain = np.frombuffer(data, np.uint8)
    return codecs.compress_noise(plain) if noisy else codecs.compress(codec, plain)


@functools.lru_cache(maxsize=1024)
def _header(values: int, decoded: int, size: int) -> bytes:
    details = {1: (I32, values), 2: (I32, _PLAIN), 3: (I32, _RLE), 4: (I32, _RLE)}
    fields = {1: (I32, _DATA_PAGE), 2: (I32, decoded), 3: (I32, size), 5: (STRUCT, details)}
    return bytes(encode_struct(fields))


@functools.lru_cache(maxsize=32)
def _levels(shape: tuple[int, ...], rows: int) -> bytes:
    """The repetition levels as one run of packed bits, and the definition levels as one run."""
    count, width = rows * math.prod(shape), len(shape).bit_length()
    groups, period = -(-count // 8), _eight_rows(shape)
    packed = (period * -(-rows // 8))[: groups * width]
    repetition, definition = bytearray(), bytearray()
    write_varint(repetition, groups << 1 | 1)
    repetition += packed
    write_varint(definition, count << 1)
    definition.append(len(shape))
    return b"".join(len(run).to_bytes(4, "little") + run for run in (repetition, definition))


@functools.lru_cache(maxsize=256)
def _eight_rows(shape: tuple[int, ...]) -> bytes:
    """A value's level is the number of the innermost axis on which it is not the first."""
    levels = np.zeros((8, *shape), np.uint8)
    for axis in range(1, len(shape) + 1):
        np.moveaxis(levels, axis, 0)[1:] = axis
    bits = np.unpackbits(levels.reshape(-1, 1), 1, len(shape).bit_length(), "little")
    return np.packbits(bits, bitorder="little").tobytes()
