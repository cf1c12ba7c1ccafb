"""Image files give the pixels of their source's own reader, decoded, kept and exported."""

import io
import json
import struct
import zlib

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageOps
from tampering import forge, manifest_of

import collector
from collector import Dataset
from collector.cli.main import main

pytest.importorskip("simplejpeg")

NOISE = np.random.default_rng(0).integers(0, 256, (16, 24, 4), np.uint8)
RGB, ALPHA, GREY = NOISE[..., :3], NOISE[..., 3:], NOISE[..., :1]
WIDE = RGB * np.uint16(256) + ALPHA


def saved(pixels, kind="PNG", orientation=None, mode=None):
    image, exif = Image.fromarray(pixels.squeeze()), Image.Exif()
    exif.update({0x0112: orientation} if orientation else {})
    image.convert(mode or image.mode).save(file := io.BytesIO(), kind, exif=exif)
    return file.getvalue()


def as_lerobot_reads(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def assert_everywhere(source, name, expected, exports=True):
    """Return the manifest of the copy that kept the files, if it could."""
    for codecs in (None, "keep"):
        collector.convert(source, copy := source.with_name(str(codecs)), "parquet", codecs=codecs)
        np.testing.assert_array_equal(Dataset(copy)[0][name][0], expected, strict=True)
    for start in (source, copy) if exports else ():
        collector.convert(start, out := start.with_name(f"{start.name}-out"), "lerobot")
        table = pq.read_table(out / "data")
        (key,) = [key for key in table.column_names if key.startswith("observation.image")]
        np.testing.assert_array_equal(as_lerobot_reads(table[key][0].as_py()["bytes"]), expected)
    return manifest_of(next(copy.glob("*.parquet")))


def codecs_of(manifest):
    return {layout["codec"] for layout in manifest["layouts"]}


def lerobot(root, files):
    (root / "meta").mkdir(parents=True)
    features = {"observation.image": {"dtype": "image", "shape": [16, 24, 3]}}
    info = {"codebase_version": "v2.1", "fps": 10, "data_path": "0.parquet", "features": features}
    (root / "meta/info.json").write_text(json.dumps(info))
    (root / "meta/episodes.jsonl").write_text(f'{{"episode_index": 0, "length": {len(files)}}}')
    images = [{"bytes": file, "path": "frame"} for file in files]
    table = pa.table({"observation.image": images, "action": np.zeros(len(files), np.float32)})
    pq.write_table(table, root / "0.parquet")
    return root


@pytest.mark.parametrize(
    ("kind", "orientation"), [*(("JPEG", n) for n in range(1, 10)), ("PNG", 6), ("WEBP", 8)]
)
def test_lerobots_images_are_turned_as_their_exif_says(tmp_path, kind, orientation):
    source = lerobot(tmp_path / "in", [file := saved(RGB, kind, orientation)] * 2)
    expected = as_lerobot_reads(file)
    np.testing.assert_array_equal(Dataset(source)[0]["observation.image"][0], expected)
    manifest = assert_everywhere(source, "observation.image", expected)
    if kind != "WEBP":
        assert kind.lower() in codecs_of(manifest)
        assert manifest["version"] == (3 if 1 < orientation < 9 else 2)


def test_images_of_one_camera_may_differ_in_their_orientation(tmp_path):
    source = lerobot(tmp_path / "in", [saved(RGB), saved(RGB, orientation=3)])
    collector.convert(source, tmp_path / "out", codecs="keep")
    found = Dataset(tmp_path / "out")[0]["observation.image"]
    np.testing.assert_array_equal(found[:2], [RGB, RGB[::-1, ::-1]])


@pytest.mark.parametrize("fields", [{"orientation": 9}, {"orientation": 6.0}, {"bgr": "yes"}])
def test_a_manifest_with_an_impossible_way_to_show_frames_is_an_error(tmp_path, fields):
    source = lerobot(tmp_path / "in", [saved(RGB, orientation=6)] * 2)
    collector.convert(source, tmp_path / "out", "hdf5", codecs="keep")
    manifest = manifest_of(file := next((tmp_path / "out").glob("*.h5")))
    manifest["layouts"][0]["frames"] |= fields
    forge(file, manifest)
    with pytest.raises(collector.CorruptShardError, match="no valid description of its frames"):
        Dataset(tmp_path / "out")[0]


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_alohas_red_is_red_when_its_files_are_kept(tmp_path, kind):
    data = saved(np.tile(np.uint8([10, 90, 240]), (16, 24, 1)), kind)  # As OpenCV saves RGB.
    expected = as_lerobot_reads(data)[..., ::-1]
    (source := tmp_path / "in").mkdir()
    with h5py.File(source / "episode_0.hdf5", "w") as file:
        file.attrs["compress"] = True
        file["action"] = file["observations/qpos"] = np.ones((3, 2))
        file["observations/images/top"] = np.tile(np.frombuffer(data, np.uint8), (3, 1))
    manifest = assert_everywhere(source, "images/top", expected)
    assert manifest["version"] == 3  # Earlier releases would show red as blue.
    collector.convert(tmp_path / "keep", copy := tmp_path / "copy", "parquet")
    assert set(pq.read_table(copy)["images/top"].to_pylist()) == {data}
    for size in ((16, 24), (8, 12), (5, 7)):
        batch = next(collector.SequenceLoader(Dataset(copy, resize={"images/top": size}), 1, 2))
        assert np.abs(batch["images/top"] - expected[0, 0].astype(int)).max() <= 1
    assert main(["video", str(copy), "--out", str(tmp_path / "sheet.png")]) == 0
    assert Image.open(tmp_path / "sheet.png").getpixel((9, 9)) == tuple(expected[0, 0])


def tfds(root, files, dtype, channels):
    crc32c = pytest.importorskip("google_crc32c")
    pytest.importorskip("google.protobuf")

    def field(number, data):
        size = len(data)
        return bytes([number << 3 | 2, size & 127 | 128, size >> 7 & 127 | 128, size >> 14]) + data

    def checked(data):
        crc = crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    def group(**features):
        return {"featuresDict": {"features": features}}

    values = {
        b"steps/observation/image": field(1, b"".join(field(1, file) for file in files)),
        b"steps/action": field(2, field(1, bytes(4 * len(files)))),
    }
    record = field(1, b"".join(field(1, field(1, k) + field(2, v)) for k, v in values.items()))
    image = {"image": {"shape": {"dimensions": ["16", "24", str(channels)]}, "dtype": dtype}}
    step = group(observation=group(image=image), action={"tensor": {"dtype": "float32"}})
    root.mkdir()
    (root / "features.json").write_text(json.dumps(group(steps={"sequence": {"feature": step}})))
    info = {"name": "arm", "splits": [{"name": "train", "shardLengths": ["1"]}]}
    (root / "dataset_info.json").write_text(json.dumps(info))
    content = checked(struct.pack("<Q", len(record))) + checked(record)
    (root / "arm-train.tfrecord-00000-of-00001").write_bytes(content)
    return root


def wide_png(pixels):
    """Of three 16-bit channels, which Pillow does not write."""
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in pixels)
    chunks = (
        b"IHDR" + struct.pack(">IIBB3x", 24, 16, 16, 2),
        b"IDAT" + zlib.compress(lines),
        b"IEND",
    )
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


PRIMARIES = np.resize(np.eye(3, dtype=np.uint8) * np.uint8(255), (16, 24, 3))
#: A file, and what `tf.image.decode_image` makes of it for that many channels and that dtype.
TFDS = {
    "alpha is dropped": (saved(NOISE), RGB),
    "grey is repeated": (saved(GREY), GREY.repeat(3, 2)),
    "grey with alpha": (saved(NOISE[..., ::3]), GREY.repeat(3, 2)),
    "alpha is added": (saved(RGB), np.dstack([RGB, np.full_like(ALPHA, 255)])),
    "colours become grey": (saved(PRIMARIES), np.resize(np.uint8([76, 149, 29]), (16, 24, 1))),
    "a palette": (saved(PRIMARIES, mode="P"), PRIMARIES),
    "one bit": (saved(GREY > 127), (GREY > 127) * np.uint8(255)),
    "8 bits become 16": (saved(GREY), GREY * np.uint16(257)),
    "16 bits become 8": (saved(WIDE[..., 0]), GREY),
    "16 bits of three channels": (wide_png(WIDE), WIDE),
    "exif is ignored": (saved(RGB, orientation=6), RGB),
    "a bitmap": (saved(RGB, "BMP"), RGB),
}


@pytest.mark.parametrize("case", TFDS)
def test_tfds_images_have_the_declared_channels_and_dtype(tmp_path, case):
    file, expected = TFDS[case]
    if expected is WIDE:
        pytest.importorskip("av")
    source = tfds(tmp_path / "in", [file] * 3, expected.dtype.name, expected.shape[2])
    is_picture = (expected.dtype, expected.shape[2]) == (np.uint8, 3)
    manifest = assert_everywhere(source, "image", expected, exports=is_picture)
    assert ("png" in codecs_of(manifest)) == (case in ("a palette", "exif is ignored"))


def test_the_files_of_one_tfds_camera_may_differ_in_their_channels(tmp_path):
    source = tfds(tmp_path / "in", [saved(RGB), saved(NOISE), saved(GREY)], "uint8", 3)
    collector.convert(source, tmp_path / "out", codecs="keep")
    found = Dataset(tmp_path / "out")[0]["image"]
    np.testing.assert_array_equal(found[:3], [RGB, RGB, GREY.repeat(3, 2)])
