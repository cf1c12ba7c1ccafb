"""Diffusion Policy's zarr, ManiSkill, ALOHA and RLDS in a TFDS folder."""

import io
import json
import shutil
import struct
import zlib

import fsspec
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import collector
from collector import ConversionError
from collector.exchange.opening import open_sources

zarr = pytest.importorskip("zarr")
crc32c = pytest.importorskip("google_crc32c")
pytest.importorskip("google.protobuf")


def imported(source, tmp_path, out="out", **options):
    report = collector.convert(source, tmp_path / out, "parquet", **options)
    return collector.Dataset(tmp_path / out), report


def walks(count=2, steps=4):
    """Episodes of T+1 states and T actions, in which each action is the change of the state."""
    rng = np.random.default_rng(0)
    actions = rng.normal(size=(count, steps, 2)).astype(np.float32)
    states = np.cumsum(np.concatenate([rng.normal(size=(count, 1, 2)), actions], 1), 1)
    return list(zip(states.astype(np.float32), actions, strict=True))


def encoded(frame, kind="JPEG"):
    Image.fromarray(frame).save(file := io.BytesIO(), kind, quality=95)
    return file.getvalue()


def red(level):
    return np.tile(np.uint8([level, 0, 0]), (16, 24, 1))


def save_zarr(path, arrays, format=2):
    root = zarr.open_group(path, mode="w", zarr_format=format)
    for name, values in arrays.items():
        root.create_array(name, data=np.asarray(values), chunks=(3, *np.shape(values)[1:]))
    return path


def zarr_store(folder, episodes, format=2):
    arrays = {
        "data/state": np.concatenate([states[:-1] for states, _ in episodes]),
        "data/action": np.concatenate([actions for _, actions in episodes]),
        "meta/episode_ends": np.cumsum([len(actions) for _, actions in episodes]),
    }
    return save_zarr(folder / "buffer.zarr", arrays, format)


def zarr_zip(folder, episodes, inside=None):
    store = zarr_store(folder, episodes)
    return shutil.make_archive(store, "zip", folder if inside else store, inside)


def maniskill(folder, episodes, observed=True):
    with h5py.File(folder / "trajectory.h5", "w") as file:
        for number, (states, actions) in enumerate(episodes):
            last = np.arange(len(actions)) == len(actions) - 1
            group = file.create_group(f"traj_{number}")
            group.update(actions=actions, rewards=actions[:, 0], success=last)
            group.update(terminated=last & (number == 0), truncated=last & (number > 0))
            group["env_states/actors/cube"] = 2 * states
            group.update({"obs/state": states} if observed else {})
    listed = [{"episode_id": n, "episode_seed": 7 + n} for n in range(len(episodes))]
    listed[0]["reset_kwargs"] = {"seed": 3}
    described = {"env_info": {"env_id": "Push-v1"}, "episodes": listed, "source_desc": "Planned."}
    (folder / "trajectory.json").write_text(json.dumps(described))
    return folder


def aloha(folder, episodes, camera=None, compress=False):
    for number, (states, actions) in enumerate(episodes):
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file.attrs.update(sim=False, compress=compress)
            file.update({"observations/qpos": states[:-1], "action": actions})
            if camera is not None:
                camera(file, [red(50 * step + number) for step in range(len(actions))])
    return folder


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def record(values):
    """A framed tf.train.Example, spelt out so that the reader is not checked against itself."""
    entries = b""
    for key, items in values.items():
        if isinstance(items[0], bytes):
            feature = field(1, b"".join(field(1, item) for item in items))
        elif np.asarray(items).dtype.kind == "f":
            feature = field(2, field(1, np.asarray(items, "<f4").tobytes()))
        else:
            feature = field(3, field(1, b"".join(varint(int(n) % 2**64) for n in np.ravel(items))))
        entries += field(1, field(1, key.encode()) + field(2, feature))

    def checked(data):
        crc = crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", len(field(1, entries)))) + checked(field(1, entries))


def leaf(dtype, *shape, kind="tensor", **more):
    return {kind: {"dtype": dtype, "shape": {"dimensions": list(map(str, shape))}, **more}}


def group(**features):
    return {"featuresDict": {"features": features}}


def tfds(folder, episodes, splits=("train",), more=None):
    """`more` has further observations: their description, and a function of the step."""
    more = more or {}
    observation = group(state=leaf("float32", 2), **{k: v[0] for k, v in more.items()})
    steps = group(observation=observation, action=leaf("float32", 2), is_last=leaf("bool"))
    steps["featuresDict"]["features"] |= {"language_instruction": {"text": {}}}
    features = group(
        steps={"sequence": {"feature": steps}}, episode_metadata=group(n=leaf("int32"))
    )
    (folder / "features.json").write_text(json.dumps(features))
    lengths = [str(len(episodes) - 1), "1"]
    described = {"name": "arm", "splits": [{"name": s, "shardLengths": lengths} for s in splits]}
    (folder / "dataset_info.json").write_text(json.dumps(described | {"citation": "Arm, 2020"}))
    records = [
        record(
            {
                "steps/observation/state": states,
                "steps/action": np.concatenate([actions, np.zeros((1, 2))]),
                "steps/is_last": np.arange(len(states)) == len(actions),
                "steps/language_instruction": ["pousse é".encode()] * len(states),
                "episode_metadata/n": [-number],
            }
            | {
                f"steps/observation/{k}": list(map(v[1], range(len(states))))
                for k, v in more.items()
            }
        )
        for number, (states, actions) in enumerate(episodes)
    ]
    for split in splits:
        (folder / f"arm-{split}.tfrecord-00000-of-00002").write_bytes(b"".join(records[:-1]))
        (folder / f"arm-{split}.tfrecord-00001-of-00002").write_bytes(records[-1])
    return folder


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    return tmp_path / "in"


FORMATS = {
    "zarr": ("diffusion_policy", zarr_store, "state", False),
    "zarr 3": ("diffusion_policy", lambda *args: zarr_store(*args, format=3), "state", False),
    "zip": ("diffusion_policy", zarr_zip, "state", False),
    "zip of a folder": ("diffusion_policy", lambda *a: zarr_zip(*a, "buffer.zarr"), "state", False),
    "maniskill": ("maniskill", maniskill, "state", True),
    "aloha": ("aloha", aloha, "qpos", False),
    "tfds": ("rlds", tfds, "state", True),
}


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("kind", FORMATS)
def test_format_is_detected_and_aligned(tmp_path, folder, kind, remote):
    (format, build, key, has_final), episodes = FORMATS[kind], walks(11)
    source = build(folder, episodes)
    if remote:
        fsspec.filesystem("memory").put(str(folder), str(folder), recursive=True)
    data, report = imported(f"memory://{source}" if remote else source, tmp_path)
    assert report.sources[0].format == format
    assert report.sources[0].shift == "actions and rewards moved one row later"
    for episode, (states, actions) in zip(data, episodes, strict=True):
        np.testing.assert_array_equal(episode[key][:-1], states[:-1], strict=True)
        np.testing.assert_array_equal(episode[key][-1], states[-1 if has_final else -2])
        np.testing.assert_array_equal(episode["action"], [[0, 0], *actions])


@pytest.mark.parametrize("kind", ["zip", "maniskill", "aloha", "tfds"])
def test_the_alignment_check_agrees_and_shares_give_the_same_episodes(
    tmp_path, folder, kind, threaded
):
    source = FORMATS[kind][1](folder, walks(8, 50))
    data, _ = imported(source, tmp_path)
    assert collector.verify(tmp_path / "out", alignment=True).alignment.verdict == "aligned"
    collector.convert(source, tmp_path / "whole", "hdf5")
    assert data.records == collector.Dataset(tmp_path / "whole").records


def test_umi_has_its_poses_for_actions(tmp_path, folder):
    values = np.arange(20, dtype=np.float32).reshape(4, 5)
    parts = {"eef_pos": values[:, :2], "eef_rot_axis_angle": values[:, 2:4]}
    arrays = {f"data/robot0_{k}": v for k, v in (parts | {"gripper_width": values[:, 4:]}).items()}
    arrays |= {"meta/episode_ends": [3], "meta/notes": [1, 2]}
    data, report = imported(save_zarr(folder / "umi.zarr", arrays), tmp_path)
    np.testing.assert_array_equal(data[0]["action"][1:], values[:3], strict=True)
    said = "\n".join(report.notes)
    assert "UMI's own loader" in said and "1 row after the last" in said and "meta/notes" in said


def test_zarr_pictures_without_their_chunks_are_not_taken_for_black(tmp_path, folder):
    arrays = {"data/img": [red(200)] * 6, "data/action": np.ones(6), "meta/episode_ends": [6]}
    store = save_zarr(folder / "buffer.zarr", arrays)
    (store / "data/img/1.0.0.0").unlink()
    with pytest.raises(ConversionError, match="3 of the 6 rows of 'data/img'.*--partial"):
        imported(store, tmp_path)
    data, _ = imported(store, tmp_path, partial=True)
    assert data[0]["img"][:, 0, 0, 0].tolist() == [200] * 3 + [0] * 4


def test_zarr_chunks_that_are_missing_are_counted_and_pickles_never_loaded(tmp_path, folder):
    store = zarr_store(folder, walks())
    (store / "data/state/1.0").unlink()
    shutil.copytree(store / "data/action", store / "data/objects")
    described = json.loads((store / "data/action/.zarray").read_text())
    (store / "data/objects/.zarray").write_text(
        json.dumps(described | {"compressor": {"id": "pickle"}})
    )
    said = "\n".join(imported(store, tmp_path)[1].notes)
    assert "3 of the 8 rows of 'data/state' have no chunk" in said
    assert "(pickled, so never loaded): data/objects" in said
    (store / "data/action/0.0").write_bytes(b"damaged")
    with pytest.raises(ConversionError, match="'data/action' of .*buffer.zarr"):
        imported(store, tmp_path, "damaged")
    (store / "data/action/.zarray").write_text(json.dumps(described | {"shape": [10**12, 2]}))
    with pytest.raises(ConversionError, match="'data/action' declares the shape"):
        imported(store, tmp_path, "huge")


@pytest.mark.parametrize("ends", [[3, 9], [3, 2], [1.5, 4]])
def test_zarr_ends_that_cannot_be_are_refused(tmp_path, folder, ends):
    arrays = {"data/state": [1, 2, 3, 4], "data/action": [1, 2, 3, 4], "meta/episode_ends": ends}
    with pytest.raises(ConversionError, match="episode_ends.*up to its 4 rows"):
        imported(save_zarr(folder / "bad.zarr", arrays), tmp_path)


def test_maniskill_keeps_endings_seeds_and_states(tmp_path, folder):
    episodes = walks()
    maniskill(folder, episodes)
    with h5py.File(folder / "trajectory.h5", "r+") as file:
        file["traj_1/terminated"][1] = True
    data, report = imported(folder, tmp_path)
    found = [(r.terminated, r.truncated, r.seed, r.metadata["env"]) for r in data.records]
    assert found == [(True, False, 3, "Push-v1"), (False, True, 8, "Push-v1")]
    assert data[1]["info/terminated"].tolist() == [False, False, True, False, False]
    assert data[0]["info/success"].tolist() == [False] * 4 + [True]
    assert data[0]["reward"].tolist() == [0, *episodes[0][1][:, 0]]
    np.testing.assert_array_equal(data[0]["info/env_states/actors/cube"], 2 * episodes[0][0])
    assert not any("trajectory.json" in note for note in report.notes)


def test_maniskill_without_observations_or_json(tmp_path, folder):
    (maniskill(folder, walks(), observed=False) / "trajectory.json").unlink()
    data, report = imported(folder / "trajectory.h5", tmp_path)
    np.testing.assert_array_equal(data[0]["env_states/actors/cube"], 2 * walks()[0][0])
    assert "seeds are unknown" in str(report) and data.records[0].seed is None


CAMERA = "observations/images/top"


def raw(file, frames):
    file[CAMERA] = frames


def padded(file, frames):
    """As ALOHA's recorder does it: OpenCV takes the RGB frames for BGR."""
    files = [np.frombuffer(encoded(frame[..., ::-1].copy()), np.uint8) for frame in frames]
    width = max(map(len, files)) + 9 * frames[0][0, 0, 0].item()
    file[CAMERA] = [np.pad(data, (0, width - len(data))) for data in files]
    file["compress_len"] = np.float32([list(map(len, files))])


def strings(file, frames):
    file[CAMERA] = np.array([encoded(frame, "PNG") for frame in frames])


def ragged(file, frames):
    rows = file.create_dataset(CAMERA, (len(frames),), h5py.vlen_dtype(np.uint8))
    for row, frame in enumerate(frames):
        rows[row] = np.frombuffer(encoded(frame), np.uint8)


@pytest.mark.parametrize("camera", [raw, padded, strings, ragged])
def test_aloha_cameras_arrive_as_rgb_frames(tmp_path, folder, camera):
    data, report = imported(aloha(folder, walks(), camera, camera is padded), tmp_path)
    assert data[1]["images/top"].shape == (5, 16, 24, 3)
    expected = [red(50 * step + 1) for step in (0, 1, 2, 3, 3)]
    np.testing.assert_allclose(data[1]["images/top"].astype(int), expected, atol=3)
    assert ("swapped back" in str(report)) == (camera is padded)
    assert "Not carried" not in str(report)


@pytest.mark.parametrize("options", [{}, {"alignment": "from", "boundaries": "files"}])
def test_keep_stores_the_jpeg_files_of_an_hdf5_file_without_padding(tmp_path, folder, options):
    imported(aloha(folder, walks(), padded, True), tmp_path, codecs="keep", **options)
    table = pq.read_table(tmp_path / "out")
    (name,) = [name for name in table.column_names if name.endswith("top")]
    assert table[name][1].as_py() == encoded(red(50)[..., ::-1].copy())


def test_numbers_that_begin_like_a_jpeg_file_stay_numbers(tmp_path, folder):
    with h5py.File(folder / "steps.h5", "w") as file:
        file.update(obs=np.uint8([[255, 216, 255, 7]] * 2), action=[1, 2], done=[0, 1])
    data, _ = imported(folder / "steps.h5", tmp_path, alignment="from")
    assert data[0]["observ"][0].tolist() == [255, 216, 255, 7]


def test_tfds_features_of_every_kind(tmp_path, folder):
    def depth(step):
        return np.full((4, 6, 1), step + 0.25, np.float32)

    more = {
        "image": (leaf("uint8", 16, 24, 3, kind="image"), lambda t: encoded(red(t), "PNG")),
        "depth": (
            leaf("float32", 4, 6, 1, kind="image"),
            lambda t: encoded(depth(t).view(np.uint8), "PNG"),
        ),
        "mm": (
            leaf("uint16", 4, 6, 1, kind="image"),
            lambda t: encoded(np.full((4, 6), 1000 * t, np.uint16), "PNG"),
        ),
        "exact": (
            leaf("float64", 2, encoding="zlib"),
            lambda t: zlib.compress(np.array([t, 0.1]).tobytes()),
        ),
        "small": (leaf("int8", 1), lambda t: [-t]),
        "points": (leaf("float32", -1), lambda t: [0.5]),
    }
    data, report = imported(tfds(folder, walks(), more=more), tmp_path, codecs={"image": "keep"})
    expected = {
        "image": red(3),
        "depth": depth(3),
        "mm": np.full((4, 6, 1), 3000, np.uint16),
        "exact": np.array([3, 0.1]),
        "small": np.int8([-3]),
    }
    for name, value in expected.items():
        np.testing.assert_array_equal(data[1][name][3], value, err_msg=name, strict=True)
    assert pq.read_table(tmp_path / "out")["image"][3].as_py() == encoded(red(3), "PNG")
    assert data[1]["info/language_instruction"].tolist() == ["pousse é"] * 5
    metadata = {"split": "train", "episode_metadata/n": -1, "task": "pousse é"}
    assert data.records[1].metadata == metadata
    assert "steps/observation/points" in str(report)


def test_tfds_splits_are_never_merged(tmp_path, folder):
    tfds(folder, walks(), ("train", "val"))
    for split, problem in ((None, "several splits"), ("test", "no split 'test'")):
        with pytest.raises(ConversionError, match=rf"{problem}.*--split.*val \(2 episodes\)"):
            imported(folder, tmp_path, split=split)
    data, report = imported(folder, tmp_path, split="val")
    assert len(data) == 2 and "Not carried (other splits): train (2 episodes)." in report.notes


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-9], "record 2 is damaged"),
        (lambda data: data[:40] + bytes([data[40] ^ 1]) + data[41:], "record 1 is damaged"),
        (lambda data: data * 2, "does not hold the 2 episodes"),
        (lambda data: b"", "does not hold the 2 episodes"),
        (None, "is missing"),
    ],
)
def test_tfrecords_that_are_damaged_are_named(tmp_path, folder, spoil, message):
    file = tfds(folder, walks(3)) / "arm-train.tfrecord-00000-of-00002"
    file.write_bytes(spoil(file.read_bytes())) if spoil else file.unlink()
    with pytest.raises(ConversionError, match=f"00000-of-00002.*{message}"):
        imported(folder, tmp_path)


def test_the_real_pusht_store(shared, tmp_path):
    source = shared / "samples/zarr/pusht_cchi_v7_replay.zarr"
    data, report = imported(source, tmp_path, columns=["state"])
    stock = zarr.open_group(source, mode="r")
    assert (report.episodes, report.steps) == (10, 1347)
    for name, rows in (("state", slice(-1)), ("action", slice(1, None))):
        found = np.concatenate([episode[name][rows] for episode in data])
        np.testing.assert_array_equal(found, stock[f"data/{name}"][:], strict=True)


def test_the_real_maniskill_file(shared, tmp_path):
    data, _ = imported(shared / "samples/maniskill", tmp_path)
    with h5py.File(shared / "samples/maniskill/trajectory.h5") as file:
        np.testing.assert_array_equal(data[1]["observ"], file["traj_1/obs"], strict=True)
        np.testing.assert_array_equal(data[1]["action"][1:], file["traj_1/actions"], strict=True)
    assert [(r.steps, r.truncated) for r in data.records] == [(50, True)] * 2


def test_the_real_bridge_folder(shared, tmp_path):
    source = shared / "samples/rlds/bridge_dataset"
    data, report = imported(source, tmp_path, split="val", codecs="keep")
    assert (report.episodes, report.steps, data[0]["image_3"].shape) == (25, 250, (11, 64, 64, 3))
    assert data[0]["state"].dtype == np.float32 and data[0]["action"].shape == (11, 7)


def test_what_a_source_says_of_itself_is_its_card(folder):
    (folder / "tfds").mkdir()
    assert open_sources(tfds(folder / "tfds", walks()))[0].card == {"citation": "Arm, 2020"}
    assert open_sources(maniskill(folder, walks()))[0].card == {"description": "Planned."}
