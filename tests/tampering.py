"""Ways to damage a real shard."""

import json
import zlib

import pytest


def flip(file, position, bits=0xFF):
    data = bytearray(file.read_bytes())
    data[position] ^= bits
    file.write_bytes(data)


def manifest_of(file):
    data = file.read_bytes()
    offset, size = (int(n, 16) for n in data.rpartition(b"COLLECTOR:")[2].split(b":")[:2])
    return json.loads(data[offset : offset + size], parse_constant=pytest.fail)


def forge(file, manifest):
    """Give a shard another manifest, under a right checksum. Stock readers may refuse it."""
    text = manifest if isinstance(manifest, bytes) else json.dumps(manifest).encode()
    data, ending = file.read_bytes(), b"PAR1" * (file.suffix == ".parquet")
    size = len(data) + len(text) + 70 + len(ending)
    fields = (len(data), len(text), zlib.crc32(text), size, 0)
    file.write_bytes(data + text + b"COLLECTOR:%016x:%08x:%08x:%016x:%08x" % fields + ending)


def block_offset(file, column, block=0):
    manifest = manifest_of(file)
    index = [item["name"] for item in manifest["columns"]].index(column)
    return manifest["layouts"][index]["blocks"][6 * block]
