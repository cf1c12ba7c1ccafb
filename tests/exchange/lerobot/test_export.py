import io
import json
import os
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from robot_data import (
    CAMERA,
    FPS,
    JOINTS,
    STATE,
    TASKS,
    dataset,
    edit_info,
    picture,
    videos,
    with_depth,
)

import collector
from collector import Codec, Dataset
from collector.exchange.export import base


def exported(source, name="out", **options):
    target = (source[0] if isinstance(source, list) else source).with_name(name)
    return target, str(collector.convert(source, target, "lerobot", **options))


def meta(folder, name="info"):
    return json.loads((folder / f"meta/{name}.json").read_text())


def table(folder):
    return pq.read_table(sorted(folder.glob("data/*/*")), partitioning=None).to_pydict()


def assert_same_frames(one, other, name=CAMERA, other_name=CAMERA):
    for own, theirs in zip(Dataset(one), Dataset(other), strict=True):
        np.testing.assert_array_equal(own[name][:-1], theirs[other_name][:-1], strict=True)


def with_more(root, version=3, **options):
    def more(number, rows):
        count = len(rows[STATE])
        rows |= {"battery": np.arange(count) + 1.0, "action.gripper": np.arange(count) + 2.0}
        rows["next.success"] = np.arange(count) > 2

    return dataset(root, version, change=more, **options)


@pytest.mark.parametrize("through", [None, "keep"])
@pytest.mark.parametrize("encoding", ["h264", "av1", "bt709", "fragments"])
def test_lerobot_to_lerobot_keeps_every_feature_and_the_packets(tmp_path, encoding, through):
    source = middle = with_more(tmp_path / "in", encoding=encoding)
    if through:
        collector.convert(source, middle := tmp_path / "ours", codecs=through, part_bytes=500)
    out, report = exported(middle)
    before, after, info = table(source), table(out), meta(out)
    assert [list(TASKS)[::-1][index] for index in after.pop("task_index")] == before.pop(
        "task_index"
    )
    assert after == before
    assert_same_frames(source, out)
    assert Dataset(out)[0]["info/task"].tolist() == Dataset(source)[0]["info/task"].tolist()
    assert (info["fps"], info["robot_type"], info["features"]["action"]["names"]) == (
        FPS,
        "arm",
        JOINTS,
    )
    assert info["features"][CAMERA]["dtype"] == "video" and "could not be copied" not in report
    assert "first row" not in report and "metadata" not in report and collector.verify(out).ok
    assert sum(v.stat().st_size for v in videos(out)) < 1.1 * sum(
        v.stat().st_size for v in videos(source)
    )


def test_an_episode_that_begins_in_mid_group_is_copied_alone(tmp_path):
    source = dataset(tmp_path / "in")
    out, report = exported(source, max_steps=5)
    np.testing.assert_array_equal(Dataset(out)[0][CAMERA], Dataset(source)[1][CAMERA])
    assert "could not be copied" not in report and "numbered anew" in report


@pytest.mark.parametrize("columns", [None, [STATE]])
def test_a_done_flag_alone_does_not_become_a_termination(tmp_path, columns):
    source = dataset(tmp_path / "in", encoding=None, change=lambda _, r: r.pop("next.truncated"))
    out, _ = exported(source, columns=columns)
    assert table(out)["next.done"] == table(source)["next.done"]
    assert {(r.terminated, r.truncated) for r in Dataset(out).records} == {(None, None)}


def recorded(folder, codec, size=(64, 128), **columns):
    pytest.importorskip("simplejpeg" if codec == "jpeg" else "av")
    with collector.Writer(folder, codecs={"top": codec}) as writer:
        for first in (0, 10):
            frames = np.stack([picture(first + row)[: size[0], : size[1]] for row in range(6)])
            steps = {"action": np.arange(6.0)[:, None] * [1, 2], "reward": np.zeros(6)}
            writer.write({"top": frames, **steps, **columns})
    return folder


@pytest.mark.parametrize(
    ("codec", "size", "kind"),
    [
        ("h264", (64, 128), "video"),
        (Codec("av1", keyframes=4), (64, 128), "video"),
        ("h264", (63, 127), "image"),
        ("jpeg", (64, 128), "image"),
    ],
)
def test_our_own_encoded_frames_are_not_encoded_again(tmp_path, codec, size, kind):
    out, _ = exported(recorded(tmp_path / "ours", codec, size))
    assert_same_frames(tmp_path / "ours", out, "top")
    assert meta(out)["features"][CAMERA]["dtype"] == kind
    if codec == "jpeg":
        assert Image.open(io.BytesIO(table(out)[CAMERA][0]["bytes"])).format == "JPEG"


def test_a_merge_of_other_codecs_loses_no_pixel_and_says_what_differs(tmp_path):
    sources = [
        dataset(tmp_path / e, 3, (5 + n, 2 + n), e)
        for n, e in enumerate(("av1", "h264", "b-frames"))
    ]
    edit_info(sources[1], lambda info: info.update(robot_type="other"))
    edit_info(sources[2], lambda info: info["features"]["action"].update(names=["x", "y"]))
    out, report = exported(sources)
    merged = [episode for source in sources for episode in Dataset(source)]
    for own, theirs in zip(Dataset(out), merged, strict=True):
        np.testing.assert_array_equal(own[CAMERA], theirs[CAMERA])
    assert "RGB H.264 (2 episodes)" in report and "no robot_type" in report
    assert "elements of action are named by their numbers" in report
    assert meta(out)["features"][STATE]["names"] == JOINTS


def test_depth_goes_back_as_depth(tmp_path):
    source = with_depth(dataset(tmp_path / "in", 2, [4]), [397, 755, 1365, 2689])
    out, _ = exported(source)
    assert meta(out)["features"][CAMERA]["info"] == {"is_depth_map": True, "depth_unit": "mm"}
    assert_same_frames(source, out)
    np.testing.assert_allclose(meta(out, "stats")[CAMERA]["q50"], [[[1000]]], atol=1)


def test_names_and_fps_come_from_the_card(tmp_path):
    source = recorded(tmp_path / "ours", "jpeg", arm=np.ones((6, 2)), grip=np.ones(6))
    collector.describe(source, fps=12.5, names={"arm": JOINTS}, license="MIT")
    out, report = exported(source, flatten=True)
    features = meta(out)["features"]
    assert features[STATE]["names"] == [*JOINTS, "grip"] and meta(out)["fps"] == 12.5
    assert features["action"]["names"] == ["action_0", "action_1"] and "card's license" in report


def test_quantiles_cover_all_files_and_each_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "PART_BYTES", 100_000)
    values = np.random.default_rng(0).normal(size=(4, 3001, 2)) + np.arange(4)[:, None, None]
    with collector.Writer(tmp_path / "ours") as writer:
        for own in values:
            writer.write({"observ": own, "action": np.zeros(3001), "reward": np.zeros(3001)})
    out, _ = exported(tmp_path / "ours")
    episodes = pq.read_table(sorted(out.glob("meta/episodes/*/*")), partitioning=None).to_pydict()
    assert len(list(out.glob("data/*/*"))) > 1
    for name, level in {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}.items():
        below = (values[:, :-1] <= meta(out, "stats")[STATE][name]).mean((0, 1))
        np.testing.assert_allclose(below, level, atol=0.005)
        exact = np.quantile(values[:, :-1], level, axis=1, method="inverted_cdf")
        np.testing.assert_array_equal(episodes[f"stats/{STATE}/{name}"], exact)


def test_statistics_that_are_not_finite_are_reported(tmp_path):
    _, report = exported(recorded(tmp_path / "ours", "jpeg", arm=np.full((6, 2), np.inf)))
    assert "statistics of observation.arm are NaN or infinite" in report


def test_an_interrupted_export_of_videos_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "PART_BYTES", 30_000)
    source = dataset(tmp_path / "in", 3, (7, 5, 6, 4, 3))

    def stop(done, total):
        if done == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        exported(source, progress=stop)
    assert videos(tmp_path / "out")
    (out, _), (once, _) = exported(source), exported(source, "once")
    assert_same_frames(source, out)
    assert meta(out, "stats") == meta(once, "stats") and collector.verify(out).ok
    means = np.concatenate([e[CAMERA][:-1] for e in Dataset(source)]).mean((0, 1, 2)) / 255
    np.testing.assert_allclose(np.ravel(meta(out, "stats")[CAMERA]["mean"]), means, atol=0.05)


READ_WITH_LEROBOT = """
import sys
import numpy as np
from lerobot.datasets.aggregate import aggregate_datasets
from lerobot.datasets.dataset_tools import delete_episodes
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.utils.feature_utils import dataset_to_policy_features

for root in sys.argv[1:]:
    data = LeRobotDataset("local/test", root=root, return_uint8=True)
    (key,) = data.meta.camera_keys
    items = [data[row] for row in range(0, len(data), len(data) // 40 + 1)]
    dataset_to_policy_features(data.meta.features)
    fewer = delete_episodes(data, [0], output_dir=root + "-fewer", repo_id="local/fewer")
    if not root.endswith("mixed"):  # It joins only videos of one codec.
        aggregate_datasets(["a/a", "a/b"], "a/c", roots=[root, root], aggr_root=root + "-twice")
    np.savez(
        root + ".npz",
        **{name: np.array([item[name] for item in items]) for name in ("index", "task", "action")},
        frames=np.stack([item[key].permute(1, 2, 0) for item in items]),
        low=fewer.meta.stats["action"]["q01"],
    )
"""


@pytest.mark.slow
def test_lerobot_reads_and_edits_exports(tmp_path, shared):
    if not (python := os.environ.get("LEROBOT_PYTHON")):
        pytest.skip("set LEROBOT_PYTHON to an interpreter that has lerobot[dataset]")
    real = shared / "samples/lerobot_v3"
    collector.convert(real, tmp_path / "real", "lerobot", max_steps=380)
    codes = [397, 755, 1365, 2689]
    depths = [with_depth(dataset(tmp_path / f"d{n}", 2, [n]), codes[:n]) for n in (3, 4)]
    mixed = [
        dataset(tmp_path / e, 3, (5 + n, 2 + n), e) for n, e in enumerate(("h264", "b-frames"))
    ]
    sources = {"depth": depths, "mixed": mixed, "more": with_more(tmp_path / "in", encoding="av1")}
    sources |= {codec: recorded(tmp_path / f"our-{codec}", codec) for codec in ("av1", "jpeg")}
    sources["x264"] = recorded(tmp_path / "our-h264", "h264")
    roots = [tmp_path / "real", *(exported(own, name)[0] for name, own in sources.items())]
    offline = {**os.environ, "HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([python, "-c", READ_WITH_LEROBOT, *roots], env=offline, check=True)
    for root in roots:
        data = Dataset(root)
        (camera,) = [name for name in data.schema if name.startswith("observation.images")]
        places = [(e, row) for e, record in enumerate(data.records) for row in range(record.steps)]
        with np.load(f"{root}.npz") as read:
            for at, index in enumerate(read["index"]):
                episode, row = places[index]
                ours, frame = data.read(episode, row, row + 2), read["frames"][at].squeeze()
                frame = frame * 255 if root.name == "jpeg" and frame.dtype != np.uint8 else frame
                assert np.abs(frame - ours[camera][0].astype(float)).max() <= 3, root.name
                assert read["task"][at] == ours["info/task"][0]
                np.testing.assert_allclose(read["action"][at], ours["action"][1])
