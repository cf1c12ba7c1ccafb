"""The golden shards open in this release, and in a reader that follows only the specification."""

import dataclasses
import json
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from tampering import manifest_of

import collector

GOLDEN = Path(__file__).parents[2] / "schema" / "golden"
EXPECTED = json.loads((GOLDEN / "expected.json").read_text(encoding="utf-8"))
VERSION_1 = ["v1/npz", "v1/hdf5-gzip", "v1/hdf5-zstd", "v1/parquet-zstd", "v1/parquet-lz4"]


def describe(name, array):
    found = {
        "dtype": "text" if array.dtype.kind == "U" else array.dtype.name,
        "shape": [*array.shape],
    }
    if name == "image":
        return found | {"crc32": zlib.crc32(array.tobytes())}
    return found | {"values": [x if x == x else "nan" for x in array.ravel().tolist()]}


@pytest.mark.parametrize("folder", ["v0", *VERSION_1])
def test_golden_shards_hold_their_known_values(folder):
    # Scenario 27
    data = collector.Dataset(GOLDEN / folder)
    for record, episode, expected in zip(data.records, data, EXPECTED[folder[:2]], strict=True):
        fields = dataclasses.asdict(record) | {"created": record.created.isoformat()}
        assert fields == expected["record"]
        assert {name: describe(name, rows) for name, rows in episode.items()} == expected["columns"]
    assert collector.verify(GOLDEN / folder).ok


def decompress(codec, data, size):
    if codec in ("deflate", "zlib"):
        return (
            zlib.decompress(data + b"\x03\x00", -15)
            if codec == "deflate"
            else zlib.decompress(data)
        )
    return pa.decompress(data, size, {"lz4": "lz4_raw"}.get(codec, codec), asbytes=True)


def elements(layout, dtype, data, count):
    encoding = layout["encoding"]
    if encoding in ("raw", "int32"):
        return np.frombuffer(data, dtype if encoding == "raw" else "<i4", count).tolist()
    if encoding == "bits":
        return [bool(data[index // 8] >> index % 8 & 1) for index in range(count)]
    values = []
    for _ in range(count):
        size = layout["width"] * (4 if encoding == "utf32" else 1)
        if encoding == "strings":
            size, data = int.from_bytes(data[:4], "little"), data[4:]
        values.append(
            data[:size].decode("utf-32-le" if encoding == "utf32" else "utf-8").rstrip("\0")
        )
        data = data[size:]
    return values


@pytest.mark.parametrize("folder", VERSION_1)
def test_the_specification_suffices_to_read_them(folder):
    cells = {}
    for file in (GOLDEN / folder).iterdir():
        data, manifest = file.read_bytes(), manifest_of(file)
        parts = manifest["episodes"]
        places = [
            (parts["id"][i], parts["start"][i] + row, parts["revision"][i])
            for i, rows in enumerate(parts["rows"])
            for row in range(rows)
        ]
        for column, layout in zip(manifest["columns"], manifest["layouts"], strict=True):
            values, per_row = [], int(np.prod(column["shape"]))
            for offset, size, crc, rows, decoded, skip in np.reshape(
                layout["blocks"], (-1, 6)
            ).tolist():
                assert zlib.crc32(data[offset : offset + size]) == crc
                plain = decompress(layout["codec"], data[offset : offset + size], decoded)
                values += elements(layout, column["dtype"], plain[skip:], rows * per_row)
            dtype = str if column["dtype"] == "text" else column["dtype"]
            shaped = np.array(values, dtype).reshape(-1, *column["shape"])
            for (key, row, revision), value in zip(places, shaped, strict=True):
                cells.setdefault((key, column["name"], row), {})[revision] = value
    for expected in EXPECTED["v1"]:
        key, rows = expected["record"]["id"], expected["record"]["steps"] + 1
        for name, column in expected["columns"].items():
            versions = [cells.get((key, name, row), {0: 0.0}) for row in range(rows)]
            assert describe(name, np.array([v[max(v)] for v in versions])) == column
