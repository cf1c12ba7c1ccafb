"""Links, beside an export of the same view. LeRobot's own reader is in tests/integrations."""

import json
import pickle
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from linked_views import VIEWS, curated, linked_and_exported, robot
from loading import fill

import collector
from collector import Dataset, Link
from collector.cli.main import main


def meta(root, name):
    return json.loads((root / "meta" / name).read_text())


@pytest.mark.parametrize("make", VIEWS)
def test_a_link_has_the_frames_and_the_meta_of_an_export(tmp_path, make):
    root, export = linked_and_exported(make, tmp_path)
    assert [path.name for path in root.iterdir()] == ["meta"]
    info = meta(export, "info.json")
    assert meta(root, "info.json") == info | {"storage_format": "collector"}
    link = pickle.loads(pickle.dumps(Link(root)))
    frames, table = link.read(np.arange(len(link))), pq.read_table(export / "data")
    assert frames.keys() == info["features"].keys()
    for key, feature in info["features"].items():
        if feature["dtype"] not in ("video", "image"):
            assert frames[key].ravel().tolist() == np.ravel(table[key].to_pylist()).tolist(), key
        if feature["dtype"] != "string":
            found, expected = (meta(each, "stats.json")[key] for each in (root, export))
            sampled = feature["dtype"] in ("video", "image")
            for name in ("mean", "std") if sampled else expected:
                np.testing.assert_allclose(found[name], expected[name], atol=0.1 * sampled)
    tasks = [pq.read_table(each / "meta/tasks.parquet") for each in (root, export)]
    assert tasks[0] == tasks[1]


def test_offsets_repeat_the_ends_of_an_episode_and_say_so(tmp_path):
    collector.link(fill(tmp_path / "data", [4, 6]), tmp_path / "link")
    batch = Link(tmp_path / "link").read([2, 3], {"action": [-1, 0, 1], "index": [1]})
    assert batch["action"][..., 0].tolist() == [[2, 3, 3], [1, 1, 2]]
    assert batch["action_is_pad"].tolist() == [[False, False, True], [True, False, False]]
    assert batch["index"].tolist() == [[2], [4]]
    with pytest.raises(collector.OutOfRangeError, match="from 0 to 7"):
        Link(tmp_path / "link").read([8])


@pytest.mark.filterwarnings("error")
def test_a_link_outlives_compaction_and_a_move(tmp_path):
    collector.link(fill(tmp_path / "a/data", [4, 6], apart=True), tmp_path / "a/link")
    link = Link(tmp_path / "a/link")
    collector.compact(tmp_path / "a/data")
    expected = link.read([0, 5])["observation.state"].tolist()
    (tmp_path / "a").rename(tmp_path / "b")
    assert Link(tmp_path / "b/link").read([0, 5])["observation.state"].tolist() == expected
    (tmp_path / "b/link").rename(tmp_path / "link")
    with pytest.raises(collector.NotFoundError, match="which is not there"):
        Link(tmp_path / "link")


def relabel(folder):
    shutil.rmtree(folder / "_layers")
    collector.add_layer(folder, "labels", lambda rows: {"near": rows["observ"][:, 0] < 0})


@pytest.mark.parametrize(
    "change",
    [
        relabel,
        lambda folder: collector.prune(folder, ids=[Dataset(folder).records[2].id]),
        lambda folder: collector.tag(folder, [Dataset(folder).records[2].id], task="another"),
        lambda folder: collector.describe(folder, fps=20),
    ],
)
def test_a_link_whose_data_has_changed_says_so(tmp_path, change):
    collector.link(curated(tmp_path / "data")[0], tmp_path / "link")
    change(tmp_path / "data")
    with pytest.raises(collector.CollectorError, match=r"has changed\..*collector link"):
        Link(tmp_path / "link")


def test_new_episodes_are_a_warning_until_the_link_is_made_again(tmp_path):
    collector.link(data := fill(tmp_path / "data", [4]), tmp_path / "link")
    fill(data, [6], first=1)
    with pytest.warns(collector.CollectorWarning, match="other episodes or tags"):
        assert len(Link(tmp_path / "link")) == 3
    collector.link(data, tmp_path / "link")
    assert len(Link(tmp_path / "link")) == 8


def test_a_link_replaces_nothing_else_and_is_no_dataset(tmp_path):
    data = fill(tmp_path / "data", [4])
    collector.convert(data, tmp_path / "export", "lerobot")
    for target in (data, tmp_path / "export"):
        with pytest.raises(collector.UsageError, match="neither empty nor a link"):
            collector.link(data, target)
    collector.link(data, tmp_path / "link")
    with pytest.raises(collector.CollectorError, match="holds no rows"):
        Dataset(tmp_path / "link")


def test_the_command_mixes_filters_and_clips(tmp_path, capsys):
    one, _ = robot(tmp_path / "a", joints=2), robot(tmp_path / "b", seed=1)
    collector.tag(one, [one.records[0].id], keep=[[1, 5]])
    words = [
        "--widen",
        "observ=3",
        "--widen",
        "action=3",
        "--resize",
        "top=32x64",
        "--clip",
        "keep",
        "--where",
    ]
    paths = [str(tmp_path / name) for name in ("a", "b", "link")]
    assert main(["link", *paths, *words, 'task="task 0"']) == 0
    assert "lerobot-train" in capsys.readouterr().out
    link = Link(tmp_path / "link")
    assert np.diff(link.starts).tolist() == [3, 29, 20, 29]
    assert link.read([0])["observation.images.top"].shape == (1, 32, 64, 3)


def test_gather_reads_any_rows_and_refuses_others(tmp_path):
    data = Dataset(fill(tmp_path, [4, 6]))
    found = data.gather([1, 0], {"observ": [[5, 0, 5], [3, 2, 1]], "reward": [4, 1]})
    assert found["observ"].tolist() == [[[1, 5], [1, 0], [1, 5]], [[0, 3], [0, 2], [0, 1]]]
    assert found["reward"].tolist() == [2, 0.5]
    for episodes, rows in (([0], [4]), ([0], [-1]), ([2], [0]), ([0], [0.5]), ([0, 1], [0])):
        with pytest.raises(collector.UsageError):
            data.gather(episodes, {"observ": rows})
