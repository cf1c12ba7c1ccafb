"""The golden shards open in this release, and in a reader that follows only the specification."""

import dataclasses
import json
import re
import shutil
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


FINGERPRINT = "27da80b7c3830329aff51ac7a79e55ad6ea246636104209085acd157e68e9cfb"


@pytest.mark.parametrize("format", ["npz", "hdf5", "parquet"])
def test_golden_shards_of_version_2_hold_their_known_values(format):
    pytest.importorskip("av"), pytest.importorskip("simplejpeg")
    jsonschema = pytest.importorskip("jsonschema")
    (episode,) = collector.Dataset(folder := GOLDEN / "v2" / format)
    for name, expected in np.load(GOLDEN / "expected-v2.npz").items():
        assert episode[name].dtype == expected.dtype
        # Decoders round differently on other processors.
        slack = 3 * (name in ("h264", "av1", "jpeg"))
        np.testing.assert_allclose(episode[name] * 1.0, expected * 1.0, 0, slack, err_msg=name)
    assert episode["say"][2].tolist() == ["é"] * 3 + ["x" * 40_000] + ["é"] * 17
    assert collector.verify(folder).ok

    manifest = manifest_of(next(folder.glob("2*")))
    schema = json.loads((GOLDEN.parent / "v2.schema.json").read_text())
    jsonschema.validate(manifest, schema)
    del manifest["layouts"][0]["frames"]
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(manifest, schema)


def test_the_golden_shard_of_version_3_is_turned_and_has_red_and_blue_swapped():
    (episode,) = collector.Dataset(folder := GOLDEN / "v3")
    stored = np.arange(36, dtype=np.uint8).reshape(2, 2, 3, 3)
    np.testing.assert_array_equal(episode["turned"], np.rot90(stored, -1, (1, 2)), strict=True)
    np.testing.assert_array_equal(episode["swapped"], stored[..., ::-1], strict=True)
    assert collector.verify(folder).ok
    manifest = manifest_of(next(folder.iterdir()))
    assert manifest["version"] == 3
    schema = json.loads((GOLDEN.parent / "v2.schema.json").read_text())
    pytest.importorskip("jsonschema").validate(manifest, schema)


def test_golden_additions_mean_what_they_meant():
    pytest.importorskip("av"), pytest.importorskip("simplejpeg")
    data = collector.Dataset(GOLDEN / "v2/parquet", layers=["double"])
    assert (data.records[0].total_reward, data.records[0].metadata) == (20, {"bad": True})
    assert data.card == {"license": "MIT", "fps": 9, "names": {"state": ["a", "b"]}}
    report = collector.verify(GOLDEN / "v2/parquet")
    assert report.ok and report.fingerprint == FINGERPRINT


def test_the_specifications_example_gets_a_frame(tmp_path, monkeypatch):
    pytest.importorskip("av")
    frames = np.load(GOLDEN / "expected-v2.npz")["png"][:, :14]
    with collector.Writer(tmp_path, "parquet", codecs={"image": "h264"}) as writer:
        writer.write({"image": frames, "action": range(5), "reward": np.zeros(5)})
    expected = collector.Dataset(tmp_path)[0]["image"]
    monkeypatch.chdir(tmp_path)
    shutil.move(*tmp_path.iterdir(), "shard.parquet")
    text = (GOLDEN.parent / "README.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], found := {})
    assert len(found["frames"]) == 5
    np.testing.assert_array_equal(found["first"], expected[0])
