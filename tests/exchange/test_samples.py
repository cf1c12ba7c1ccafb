"""Real files from other people's tools, against the values that they must yield."""

import json
import shutil

import h5py
import numpy as np
import pytest

import collector

SAMPLES = [
    "dreamer_v1/dmc_walker_walk/dreamer/1/episodes",
    "dreamer_v1/fetch-reach-v1/dreamer/1/episodes",
    "dreamer_v3/crafter_debug/replay",
    "drqv2/201700_task=robosuite_lift/buffer",
    "robosuite/Lift/1668542246_5892777/demo.hdf5",
    "minari/D4RL/door/human-v2",
    "d3rlpy/cartpole/cartpole_v1.1.0.h5",
    "d4rl/datasets/PushBallToGoal-v0/expert/no_aug/5k.hdf5",
    "d4rl/d4rl/scripts/generation/maze2d-medium-v1-sparse.hdf5",
    "d4rl/generate/abstractsim/export_physical_trajectories/physical_data/traj.hdf5",
    "lerobot_v2",
    "imitation/cartpole_0/rollouts/final.npz",
    "stable_baselines/expert_pendulum.npz",
]
ENDINGS = {"terminated": (True, False), "truncated": (False, True), "unknown": (None, None)}


@pytest.mark.parametrize("name", SAMPLES)
def test_sample_yields_its_known_values(shared, tmp_path, name):
    every = json.loads((shared / "samples/expected.json").read_text())["samples"]
    assert list(every) == SAMPLES
    expected = every[name]
    report = collector.convert(shared / "samples" / name, tmp_path, "parquet", videos=False)
    assert report.sources[0].format == expected["format"]
    data = collector.Dataset(tmp_path)
    records = list(data.records)
    assert (report.episodes, report.steps) == (len(data), data.steps)
    if expected["trailing_fragment_rows"]:
        tail = records.pop()
        assert (tail.terminated, tail.truncated) == (False, False)
        assert (
            tail.steps == expected["trailing_fragment_rows"] - expected["final_observation_present"]
        )
    assert len(records) == expected["episodes"]
    if not records:
        return
    assert collector.verify(tmp_path).ok
    assert [record.steps for record in records] == expected["steps"]
    assert [(r.terminated, r.truncated) for r in records] == [
        ENDINGS[e] for e in expected["endings"]
    ]
    returns = expected["returns"] or [0] * len(records)
    np.testing.assert_allclose([r.total_reward for r in records], returns, 1e-6, 1e-6)
    assert (expected["returns"] is None) == any("no rewards" in note for note in report.notes)

    episode, first = data[0], expected["first_episode"]
    assert not episode["action"][0].any() and not episode["reward"][0].any()
    for row, end in ((1, "first"), (-1, "last")):
        assert episode["action"][row].tolist() == first[f"{end}_action"]
        assert episode["reward"][row].item() == (first[f"{end}_reward"] or 0)
    real = episode.get("has_observation", np.ones(len(episode["reward"]), bool))
    assert real[:-1].all() and real[-1] == expected["final_observation_present"]
    for row, end in ((0, "first"), (-1, "last")):
        for key, total in first[f"{end}_observation_sum"].items():
            column = episode["observ" if key in ("obs", "observations") else key]
            assert column[row].sum(dtype=np.float64) == pytest.approx(total, 1e-6, 1e-6)


def test_minari_keeps_seeds_spaces_and_infos(shared, tmp_path):
    collector.convert(shared / "samples/minari/D4RL/door/human-v2", tmp_path, "hdf5")
    data = collector.Dataset(tmp_path)
    assert data.records[1].seed == 12545766524678614138
    assert len(data.records[0].metadata["options/initial_state_dict/qpos"]) == 30
    assert data.schema.action_space.shape == (28,)
    assert data.schema.env_spec["id"] == "AdroitHandDoor-v1"
    assert data[0]["info/success"].shape == (301,)


JOINTS = ["joint_velocities", "gripper_actuations"]


@pytest.mark.parametrize(
    ("release", "parts", "mapped"),
    [
        ("v1", ["actions"], False),
        ("v1", ["joint_torques"], True),
        ("v0", JOINTS, False),
        ("v0", ["right_dpos", "right_dquat", "gripper_actuations"], True),
    ],
)
def test_robosuites_own_demonstrations(shared, tmp_path, release, parts, mapped):
    path = shared / f"more-samples/robosuite_lift/{release}/demo.hdf5"
    report = collector.convert(path, tmp_path, mapping={"action": parts} if mapped else None)
    assert report.sources[0].format == "robosuite"
    with h5py.File(path) as file:
        for episode, demo in zip(collector.Dataset(tmp_path), file["data"].values(), strict=True):
            np.testing.assert_array_equal(episode["states"][:-1], demo["states"])
            actions = np.hstack([demo[part] for part in parts])
            np.testing.assert_array_equal(episode["action"][1:], actions)


def test_a_missing_video_is_named_before_anything_is_written(shared, tmp_path):
    with pytest.raises(collector.ConversionError, match=r"episode_000000\.mp4.*videos=False"):
        collector.convert(shared / "samples/lerobot_v2", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_real_av1_video_is_decoded_frame_for_row(shared, tmp_path):
    av = pytest.importorskip("av")
    source = shutil.copytree(shared / "samples/lerobot_v2", tmp_path / "source")
    listing = source / "meta/episodes.jsonl"
    listing.chmod(0o644)
    listing.write_text(listing.read_text().splitlines()[2])
    collector.convert(source, tmp_path / "out", "parquet")
    data, key = collector.Dataset(tmp_path / "out", cache_bytes=0), "observation.images.cam_high"
    with av.open(str(next(source.rglob("*.mp4")))) as video:
        for row, frame in enumerate(video.decode(video=0)):
            if row in (0, 171, 342):
                found = data.read(0, row, row + 1, [key])[key][0]
                np.testing.assert_array_equal(found, frame.to_ndarray(format="rgb24"))
    assert row == 342 and data.steps == 343
