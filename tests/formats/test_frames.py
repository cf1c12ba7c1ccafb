"""JPEG, video and depth columns, in every container and through everything that copies them."""

import io
import itertools
import json
import os
import pickle
import sys

import gymnasium
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tampering import block_offset, flip, forge, manifest_of

import collector
from collector.cli.main import main
from collector.formats.frames import delta
from collector.formats.frames.codec import chosen_codecs
from collector.formats.frames.encode import encode
from collector.formats.frames.reader import FrameReader
from collector.formats.frames.resize import resize_rows

av = pytest.importorskip("av")
pytest.importorskip("simplejpeg")

LOSSY = ["jpeg", "h264", "av1"]


def film(rows=11, shape=(48, 64, 3), mark=0):
    """Smooth waves that move so fast that no frame passes for its neighbour."""
    t, y, x, c = np.ogrid[:rows, : shape[0], : shape[1], : (*shape, 1)[2]]
    waves = 128 + 90 * np.sin(x / 13 + y / 17 + 0.9 * (t + 3.3 * mark) + c / 2)
    image = waves.astype(np.uint8).reshape(rows, *shape)
    return {"image": image, "action": np.arange(rows), "reward": np.zeros(rows, np.float32)}


def psnr(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    return 10 * np.log10(255**2 / np.square(found - expected.astype(float)).mean())


def write(folder, format, codec, episodes=None, **options):
    with collector.Writer(folder, format, codecs={"image": codec}, **options) as writer:
        for episode in episodes or [film(mark=mark) for mark in range(3)]:
            writer.write(episode)
    return [episode["image"] for episode in collector.Dataset(folder)]


def info(folder, capsys):
    capsys.readouterr()
    assert main(["info", str(folder), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def assert_frames(folder, expected):
    found = [episode["image"] for episode in collector.Dataset(folder)]
    np.testing.assert_array_equal(np.concatenate(found), np.concatenate(expected), strict=True)


@pytest.mark.parametrize("codec", LOSSY)
def test_frames_come_back_close_and_info_says_how_close(tmp_path, format, codec, capsys):
    stored = write(tmp_path, format, codec)
    measured = [psnr(frames, film(mark=mark)["image"]) for mark, frames in enumerate(stored)]
    assert min(measured) > 32 and collector.verify(tmp_path).ok
    found = info(tmp_path, capsys)
    assert found["versions"] == [2] and found["columns"]["image"]["codec"] == codec
    assert found["columns"]["image"]["psnr"] == pytest.approx(np.mean(measured), abs=2)


@pytest.mark.parametrize("codec", LOSSY)
@pytest.mark.parametrize("shape", [(33, 47, 3), (21, 30, 1), (9, 7), (1, 1, 3)])
def test_odd_and_grey_frames_keep_their_shape(tmp_path, codec, shape):
    (stored,) = write(tmp_path, "parquet", codec, [film(4, shape)])
    assert psnr(stored, film(4, shape)["image"]) > 28


@pytest.mark.parametrize(
    "codec", ["jpeg", collector.Codec("h264", 20, 5), collector.Codec("av1", 30, 4)]
)
def test_a_row_is_the_same_in_any_window_order_thread_count_or_cache(tmp_path, codec):
    stored = write(tmp_path, "hdf5", codec, part_bytes=70_000)
    for cache_bytes, threads in itertools.product((0, 2**30), (1, 3)):
        data = collector.Dataset(tmp_path, cache_bytes=cache_bytes)
        frames = {record.id: own for record, own in zip(data.records, stored, strict=True)}
        with collector.SequenceLoader(data, 6, 3, threads=threads, indices=True, seed=0) as loader:
            for batch in itertools.islice(loader, 4):
                rows = zip(batch["episode_id"].flat, batch["step"].flat, strict=True)
                expected = np.stack([frames[key][step] for key, step in rows])
                np.testing.assert_array_equal(batch["image"].reshape(expected.shape), expected)


def test_jpeg_holds_noise_of_over_a_byte_a_pixel(tmp_path):
    noise = np.random.default_rng(0).integers(0, 2, (2, 400, 400, 3), np.uint8) * np.uint8(255)
    (stored,) = write(tmp_path, "npz", collector.Codec("jpeg", 94), [film(2) | {"image": noise}])
    luma = [0.299, 0.587, 0.114]
    assert psnr(stored @ luma, noise @ luma) > 20
    assert next(tmp_path.iterdir()).stat().st_size > noise[..., 0].size


def test_quality_and_keyframes_change_the_size(tmp_path):
    still = film(12) | {"image": film(1)["image"].repeat(12, 0)}
    sizes = []
    for settings in ((10, 1), (30, 1), (30, 12)):
        write(
            folder := tmp_path / str(settings), "npz", collector.Codec("h264", *settings), [still]
        )
        sizes.append(np.load(*folder.iterdir())["image"].size)
    assert sizes[0] > 1.5 * sizes[1] > 3 * sizes[2]


def test_housekeeping_and_conversion_copy_packets(tmp_path, format):
    stored = write(tmp_path / "a", "parquet", collector.Codec("h264", keyframes=4), flush_seconds=0)
    assert collector.compact(tmp_path / "a").shards_after == 1
    collector.prune(tmp_path / "a", ids=[collector.Dataset(tmp_path / "a").records[0].id])
    collector.convert(tmp_path / "a", tmp_path / "b", format, part_bytes=350)  # In mid-group.
    collector.split(tmp_path / "b", tmp_path / "c", tmp_path / "d", count=1)
    assert_frames(tmp_path / "b", stored[1:])
    assert_frames([tmp_path / "c", tmp_path / "d"], stored[1:])
    assert collector.verify([tmp_path / "c", tmp_path / "d"]).ok
    layouts = [manifest_of(file)["layouts"][0] for file in (tmp_path / "b").iterdir()]
    assert {layout["codec"] for layout in layouts} == {"h264"}
    assert any(any(layout["blocks"][5::6]) for layout in layouts)


def test_shards_of_one_folder_may_differ_in_their_codec(tmp_path, capsys):
    for codec in ("jpeg", "h264", "lossless") * 2:
        stored = write(tmp_path, "parquet", codec, [film()])
    assert collector.compact(tmp_path).shards_after == 3
    assert_frames(tmp_path, stored)
    found = info(tmp_path, capsys)
    assert (found["versions"], found["columns"]["image"]["codec"]) == (
        [1, 2],
        "h264, jpeg, lossless",
    )


def test_convert_encodes_decodes_and_resizes_when_asked(tmp_path, capsys):
    (original,) = write(tmp_path / "a", "npz", "lossless", [film()])
    a, b, c, d = (str(tmp_path / name) for name in "abcd")
    assert main(["convert", a, b, "--codec", "image=av1,quality=20,keyframes=3"]) == 0
    assert "image is stored as av1, which loses detail" in capsys.readouterr().out
    encoded = collector.Dataset(b)[0]["image"]
    assert 35 < psnr(encoded, original) < 60
    collector.convert(b, c, codecs={"image": "lossless"})
    assert_frames(c, [encoded])
    assert info(c, capsys)["versions"] == [1]
    assert main(["convert", b, d, "--resize", "image=24x32"]) == 0
    assert "encoded again as av1" in capsys.readouterr().out
    small = original.reshape(11, 24, 2, 32, 2, 3).mean((2, 4)).astype(np.uint8)
    assert psnr(collector.Dataset(d)[0]["image"], small) > 30
    assert info(d, capsys)["columns"]["image"]["codec"] == "av1"


@pytest.mark.parametrize("codec", ["lossless", "delta", *LOSSY])
@pytest.mark.parametrize("shape", [(48, 64, 3), (48, 64, 1), (45, 63)])
def test_resize_averages_stripes_that_picking_pixels_would_keep(tmp_path, codec, shape):
    episode = film(3, shape)
    episode["image"][:] = 60
    episode["image"][:, :, ::2] = 200
    space = gymnasium.spaces.Dict({"image": gymnasium.spaces.Box(0, 255, shape, np.uint8)})
    write(tmp_path, "parquet", codec, [episode], observation_space=space)
    data = pickle.loads(pickle.dumps(collector.Dataset(tmp_path, resize={"image": (12, 16)})))
    small = data[0]["image"]
    assert small.shape[1:] == data.schema.observation_space["image"].shape == (12, 16, *shape[2:])
    assert np.abs(small - 130.0).max() < 12
    np.testing.assert_array_equal(next(collector.SequenceLoader(data, 1, 3))["image"][0], small)


@pytest.mark.parametrize("codec", LOSSY)
@pytest.mark.parametrize("stripe", [4, 8])
def test_resize_gives_each_new_pixel_a_colour_of_its_own(tmp_path, codec, stripe):
    image, is_red = np.zeros((2, 64, 128, 3), np.uint8), np.arange(128) // stripe % 2 == 0
    image[:, :, is_red, 0], image[:, :, ~is_red, 2] = 220, 220
    (stored,) = write(tmp_path, "npz", codec, [film(2) | {"image": image}])
    height, width = size = 64 // stripe, 128 // stripe
    means = stored.reshape(2, height, stripe, width, stripe, 3).mean((2, 4))
    small = collector.Dataset(tmp_path, resize={"image": size})[0]["image"]
    assert np.abs(small - means).mean() < 25  # Purple would be off by over 60.


@pytest.mark.parametrize(("codec", "decoder"), [("h264", "h264"), ("av1", "libdav1d")])
def test_packets_state_their_colour_matrix_and_range(tmp_path, codec, decoder):
    write(tmp_path, "parquet", codec, [film(2)])
    context = av.CodecContext.create(decoder, "r")
    packet = pq.read_table(tmp_path)["image"][0].as_py()
    (frame,) = context.decode(av.Packet(packet)) + context.decode(None)
    assert (frame.colorspace, frame.color_range) == (6, 1)  # BT.601, limited


@pytest.mark.parametrize("dtype", ["?", "u1", "u2", "i8", "f2", "f8"])
@pytest.mark.parametrize("channels", [(), (1,), (3,), (5,)])
def test_nearest_copies_the_pixel_under_each_centre_bit_for_bit(dtype, channels):
    bits = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 256, 4800, np.uint8)
    rows = bits.view(dtype)[: 120 * (*channels, 1)[0]].reshape(2, 6, 10, *channels)
    assert resize_rows((2, 5), rows, nearest=True).tobytes() == rows[:, 1::3, 1::2].tobytes()
    assert resize_rows((12, 10), rows, nearest=True).tobytes() == rows.repeat(2, 1).tobytes()


@pytest.mark.parametrize("codec", ["delta", *LOSSY])
@pytest.mark.parametrize("shape", [(48, 64, 3), (45, 63)])
def test_a_reader_that_picks_gives_pixels_of_the_decoded_frame(tmp_path, monkeypatch, codec, shape):
    (stored,) = write(tmp_path, "parquet", codec, [film(3, shape)])
    resized = FrameReader.resized
    monkeypatch.setattr(FrameReader, "resized", lambda *given, **_: resized(*given[:2], True))
    small = collector.Dataset(tmp_path, resize={"image": (12, 16)})[0]["image"]
    np.testing.assert_array_equal(small, resize_rows((12, 16), stored, nearest=True))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_keep_stores_the_image_files_of_a_table_as_they_are(tmp_path, kind):
    files = []
    for frame in film(6, (96, 128, 3))["image"]:
        Image.fromarray(frame).save(file := io.BytesIO(), kind, quality=40)
        files.append(file.getvalue())
    table = {"image": files, "action": range(6), "reward": [1.0] * 6, "episode": [0, 0, 0, 1, 1, 1]}
    pq.write_table(pa.table(table), source := tmp_path / "steps.parquet")
    decoded = collector.convert(source, tmp_path / "decoded", "parquet", alignment="from")
    kept = collector.convert(source, tmp_path / "kept", "parquet", alignment="from", codecs="keep")
    assert ("--codec keep" in str(decoded), "--codec keep" in str(kept)) == (kind == "JPEG", False)
    one, other = collector.Dataset(tmp_path / "decoded"), collector.Dataset(tmp_path / "kept")
    assert one.records == other.records
    assert_frames(tmp_path / "kept", [episode["image"] for episode in one])
    assert set(pq.read_table(tmp_path / "kept")["image"].to_pylist()) == set(files)


@given(
    st.sampled_from(["u1", "u2", "i4", "f2", "f4", "f8"]), st.integers(1, 30), st.integers(0, 99)
)
def test_delta_keeps_every_bit(dtype, height, seed):
    size = height * 3 * np.dtype(dtype).itemsize
    frame = np.frombuffer(np.random.default_rng(seed).bytes(size), dtype).reshape(height, 3)
    delta.decode(delta.encode(frame), out := np.empty_like(frame))
    assert out.tobytes() == frame.tobytes()


def test_delta_saves_over_a_fifth_of_real_depth(tmp_path, shared):
    files = sorted((shared / "corpus/arm/depth480").iterdir())[:3]
    episode = film(3) | {"image": np.stack([np.asarray(Image.open(file)) for file in files])}
    sizes = []
    for codec in ("delta", "lossless"):
        write(tmp_path / codec, "parquet", codec, [episode])
        assert_frames(tmp_path / codec, [episode["image"]])
        sizes.append(next((tmp_path / codec).iterdir()).stat().st_size)
    assert sizes[0] < 0.8 * sizes[1]


@pytest.mark.parametrize("codec", ["jpeg", "h264"])
def test_every_flipped_byte_of_a_block_is_an_error(tmp_path, format, codec):
    write(tmp_path, format, codec, [film(2, (16, 16, 3))])
    (file,) = tmp_path.iterdir()
    data, first = collector.Dataset(tmp_path, cache_bytes=0), block_offset(file, "image")
    for position in range(first, first + manifest_of(file)["layouts"][0]["blocks"][1], 7):
        flip(file, position)
        with pytest.raises(collector.CorruptShardError, match="column 'image'"):
            data[0]
        flip(file, position)


def test_quarantine_saves_the_packets_of_intact_episodes(tmp_path):
    stored = write(tmp_path, "hdf5", "h264")
    flip(file := next(tmp_path.iterdir()), block_offset(file, "image") + 9)
    assert len(collector.verify(tmp_path, quarantine=True).quarantined[0].lost) == 1
    assert_frames(tmp_path, stored[1:])


@pytest.mark.parametrize("codec", [*LOSSY, "delta"])
@pytest.mark.parametrize("side", [66, 200])
def test_a_packet_of_another_size_than_the_manifests_is_an_error(tmp_path, codec, side):
    write(tmp_path, "hdf5", codec, [film(2, (80, 80, 3))])
    manifest = manifest_of(file := next(tmp_path.iterdir()))
    manifest["columns"][0]["shape"][:2] = manifest["layouts"][0]["frames"]["size"] = [side, side]
    forge(file, manifest)
    with pytest.raises(collector.CorruptShardError, match="column 'image' has a bad block"):
        collector.Dataset(tmp_path)[0]


def test_a_shard_that_h5py_rewrote_still_gives_its_frames(tmp_path):
    stored = write(tmp_path / "a", "hdf5", "h264")
    with h5py.File(next((tmp_path / "a").iterdir()), "a") as file:
        file["reward"][1] = 5
    collector.convert(tmp_path / "a", tmp_path / "b")
    assert_frames(tmp_path / "b", stored)


def test_the_same_frames_under_a_stored_id_are_harmless_and_others_refused(tmp_path):
    with collector.Writer(tmp_path, codecs={"image": "h264"}) as writer:
        assert writer.write(film(), id="a") == writer.write(film(), id="a")
        with pytest.raises(collector.SchemaError, match="values in column 'image'"):
            writer.write(film(mark=1), id="a")


@pytest.mark.parametrize(
    ("codecs", "image", "message"),
    [
        ({"image": "h264"}, np.zeros((2, 8, 8), np.uint16), "'image' is uint16.*delta"),
        ({"image": "jpeg"}, np.zeros((2, 3, 8, 8), np.uint8), "channels last"),
        ({"imgae": "jpeg"}, np.zeros((2, 8, 8), np.uint8), "'imgae'.*columns are: image"),
        ({"image": "vp9"}, None, "one of 'jpeg'"),
        ({"image": "keep"}, None, "only to convert"),
        ("h264", None, "must name each column"),
    ],
)
def test_a_codec_that_cannot_apply_is_refused_by_name(tmp_path, codecs, image, message):
    with pytest.raises(collector.CollectorError, match=message):
        collector.Writer(tmp_path, codecs=codecs).write(film(2) | {"image": image})


@pytest.mark.parametrize(("codec", "package"), [("jpeg", "simplejpeg"), ("av1", "av")])
def test_a_missing_package_is_named_when_the_writer_is_built(tmp_path, monkeypatch, codec, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(collector.MissingDependencyError, match=f"pip install '{package}'"):
        collector.Writer(tmp_path, codecs={"image": codec})


def test_encoding_av1_leaves_no_thread_with_real_time_priority():
    """The encoder takes it only as root, which is how containers run."""
    pytest.importorskip("av")
    before = os.sched_getscheduler(0)
    encode(chosen_codecs({"image": "av1"})["image"], np.zeros((2, 64, 64, 3), np.uint8))
    assert os.sched_getscheduler(0) == before != os.SCHED_FIFO
