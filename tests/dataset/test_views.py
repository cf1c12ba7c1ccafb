"""Views of views, and saved views."""

import json
import pickle
import shutil

import numpy as np
import pytest
import robot_data
from hub_server import REPO
from loading import assert_same_batches, episode, fill, take
from toys import assert_same, marks

import collector
from collector import Dataset, SequenceLoader
from collector.cli.main import main
from collector.transforms import Normalize, RelativeActions

pytest_plugins = ["hub_fixtures", "s3_fixtures"]


def ids(data):
    return [record.id for record in data.records]


def assert_equal_views(found, expected):
    assert ids(found) == ids(expected)
    for one, other in zip(found, expected, strict=True):
        assert_same(one, other)


def label(path, sign=1, **options):
    collector.add_layer(path, "labels", lambda rows: {"label": sign * rows["reward"]}, **options)


def curated(path, **options):
    label(path)
    collector.tag(path, {"e0": {"keep": [[1, 5], [6, 9, "pour"]]}, "e1": {"bad": True}})
    data = Dataset(path, layers=["labels"], rename={"observ": "state"}, **options)
    return data.filter(lambda record: "bad" not in record.metadata).clip("keep")


def test_a_layer_that_is_added_to_a_view_shows_beside_its_chosen_columns(tmp_path):
    label(fill(tmp_path, [4, 5]))
    for view in (
        Dataset(tmp_path, columns=["action"]),
        Dataset(Dataset(tmp_path), columns=["action"]),
    ):
        assert list(Dataset(view, layers=["labels"]).schema) == ["action", "label"]
    hiding = Dataset(tmp_path, columns=["action"], layers=["labels"])
    assert list(Dataset(hiding, layers=["labels"]).schema) == ["action"]


def test_slices_and_lists_of_views_are_datasets(tmp_path):
    one, other = Dataset(fill(tmp_path / "a", [4] * 5)), Dataset(fill(tmp_path / "b", [5], first=7))
    assert marks(one[3:]) == [3, 4] and marks(one[::-2]) == [4, 2, 0]
    both = Dataset([one[:2], tmp_path / "b", one[1:3]], rename={"action": "command"})
    assert marks(both) == [0, 1, 7, 2] and "command" in both.schema
    assert_equal_views(pickle.loads(pickle.dumps(both)), both)
    epoch = SequenceLoader([one[:2], other], 3, 4, sampler="epoch")
    assert sorted(m for batch in epoch for m in batch["observ"][:, 0, 0]) == [0, 1, 7, 7]
    with pytest.raises(collector.OutOfRangeError, match="no episode with the id 'e4'"):
        both["e4"]


def test_dtypes_joins_wide_and_narrow_floats(tmp_path):
    fill(tmp_path / "real", [4])
    with collector.Writer(tmp_path / "sim", "npz") as writer:
        writer.write(episode(5, 1) | {"action": np.full((5, 2), 0.1) * np.arange(5)[:, None]})
    paths = [tmp_path / "real", tmp_path / "sim"]
    with pytest.raises(collector.SchemaError, match="dtypes="):
        Dataset(paths)
    for given in (paths, list(map(Dataset, paths))):
        action = Dataset(given, dtypes={"action": "float32"})[1]["action"]
        np.testing.assert_array_equal(action[1], np.float32([0.1, 0.1]), strict=True)
    with pytest.raises(collector.CollectorError, match="action"):
        Dataset(tmp_path / "sim", dtypes={"action": "int8"})[0]


def test_a_layer_is_added_over_a_view_of_two_folders(tmp_path):
    one, other = fill(tmp_path / "a", [4, 4]), fill(tmp_path / "b", [6], first=2)
    both = Dataset([Dataset(one)[1:], other], rename={"observ": "state"})
    collector.add_layer(both, "marks", lambda rows: {"mark": rows["state"][:, 0]})
    assert [e["mark"][0] for e in Dataset(both, layers=["marks"])] == [1, 2]
    assert Dataset(other, layers=["marks"])[0]["mark"].tolist() == [2] * 6


def test_a_saved_view_gives_the_same_after_tags_new_episodes_and_compaction(tmp_path):
    view = curated(fill(tmp_path, [10, 6, 7], apart=True))
    statistics = view.statistics(quantiles=[0.5])
    fingerprint = view.save("v1", statistics=statistics)
    batches = take(SequenceLoader(view, 4, 2, seed=1), 3)
    fill(tmp_path, [5], first=3)
    collector.tag(tmp_path, {"e0": {"keep": [[0, 3]]}, "e2": {"seen": True}})
    collector.compact(tmp_path)
    saved = Dataset(tmp_path, view="v1")
    assert ids(saved) == ids(view) and saved.records[1].metadata["subtask"] == "pour"
    assert_same_batches(take(SequenceLoader(saved, 4, 2, seed=1), 3), batches)
    assert saved.saved_statistics.to_json() == statistics.to_json()
    assert json.loads(json.dumps(statistics.to_json())) == statistics.to_json()
    report = collector.verify(tmp_path, view="v1")
    assert report.ok and report.fingerprint == fingerprint
    assert_equal_views(pickle.loads(pickle.dumps(saved)), saved)
    with pytest.raises(collector.UsageError, match="another view named 'v1'"):
        saved[:1].save("v1")
    with pytest.raises(collector.NotFoundError, match=r"no view 'v2'\. It has: v1"):
        Dataset(tmp_path, view="v2")


def test_verify_names_the_episodes_of_a_view_that_changed_or_went(tmp_path):
    curated(fill(tmp_path, [10, 6, 7], apart=True)).save("v1")
    shutil.rmtree(tmp_path / "_layers")
    label(tmp_path, -1)
    text = str(collector.verify(tmp_path, view="v1"))
    assert "Episode e0 has changed" in text and "Episode e2 has changed" in text
    collector.prune(tmp_path, ids=["e2"])
    assert "Episode e2 is missing" in str(collector.verify(tmp_path, view="v1"))
    with pytest.raises(collector.NotFoundError, match="lacks 1 episode of the view 'v1'.*e2"):
        Dataset(tmp_path, view="v1")
    with pytest.warns(collector.CollectorWarning, match="e2"):
        assert len(Dataset(tmp_path, view="v1", on_error="skip")) == 2


def test_the_fingerprint_covers_the_rate_and_the_names(tmp_path):
    data = Dataset(fill(tmp_path, [5]))
    collector.describe(data, fps=10, names={"action": ["x", "y"]})
    first = data.save("v1")
    collector.describe(data, names={"action": ["y", "x"]})
    assert data.save("v2") != first
    assert "The card's names" in str(collector.verify(tmp_path, view="v1"))


def check_travels(tmp_path, target, **options):
    view = curated(fill(tmp_path / "data", [10, 6, 7]))
    fingerprint = view.save("v1")
    collector.convert(tmp_path / "data", target, "hdf5", **options)
    assert_equal_views(Dataset(target, view="v1", **options), view)
    report = collector.verify(target, view="v1", **options)
    assert report.ok and report.fingerprint == fingerprint
    assert Dataset(target, view="v1", **options).save("again") == fingerprint


def test_a_saved_view_travels_with_convert(tmp_path):
    check_travels(tmp_path, tmp_path / "copy")


def test_a_saved_view_works_from_an_object_store(tmp_path, s3, s3_url):
    check_travels(tmp_path, s3_url, storage_options=s3.options)


def test_a_saved_view_works_from_the_hub(tmp_path, hub):
    check_travels(tmp_path, f"hf://datasets/{REPO}/arm", storage_options=hub.options)


def test_a_view_of_another_librarys_video_is_saved_in_a_sidecar(tmp_path, monkeypatch):
    root, side = robot_data.dataset(tmp_path / "theirs"), {"sidecar": tmp_path / "side"}
    collector.tag(root, [Dataset(root).records[0].id], keep=[[2, 6]], **side)
    view = Dataset(root, **side).clip("keep")
    view.save("v1")
    assert_equal_views(Dataset(root, view="v1", **side), view)
    assert collector.verify(root, view="v1", **side).ok
    robot_data.write_video(robot_data.videos(root)[1], range(50, 56))
    assert not collector.verify(root, view="v1", **side).ok


def test_the_command_line_takes_views_and_clips(tmp_path, capsys):
    view = curated(folder := fill(tmp_path / "data", [10, 6, 7]))
    view.save("v1")
    assert (
        main(["convert", str(folder), str(tmp_path / "a"), "--format", "npz", "--view", "v1"]) == 0
    )
    assert_equal_views(Dataset(tmp_path / "a"), view)
    assert (
        main(["convert", str(folder), str(tmp_path / "b"), "--format", "npz", "--clip", "keep"])
        == 0
    )
    assert [record.steps for record in Dataset(tmp_path / "b").records] == [3, 2, 5, 6]
    assert main(["verify", str(folder), "--view", "v1"]) == 0
    capsys.readouterr()
    assert main(["info", str(folder), "--view", "v1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 3


def test_a_view_is_exported(tmp_path):
    view = curated(fill(tmp_path / "data", [10, 6, 7]))
    collector.convert(
        Dataset(view, rename={"state": "observ"}), tmp_path / "out", "lerobot", fps=10
    )
    exported = Dataset(tmp_path / "out")
    assert [e["observation.state"][0].tolist() for e in exported] == [[0, 1], [0, 6], [2, 0]]


def write_moves(folder):
    rng = np.random.default_rng(0)
    with collector.Writer(folder, "npz") as writer:
        for rows in (6, 9):
            state = 100 + rng.normal(size=(rows, 2)).cumsum(0).astype(np.float32)
            action = np.vstack([np.zeros_like(state[:1]), state[1:] + 0.5])
            writer.write({"observ": state, "action": action, "reward": np.zeros(rows)})
    return Dataset(folder)


def test_statistics_measure_what_the_transforms_give(tmp_path):
    data, offsets = write_moves(tmp_path), {"observ": [0], "action": [1, 2, 3]}
    relative = RelativeActions("observ")
    expected = [
        e["action"][later] - e["observ"][row]
        for e in data
        for row in range(len(e["action"]) - 1)
        for later in range(row + 1, min(row + 4, len(e["action"])))
    ]
    found = data.statistics(["action"], offsets=offsets, transform=relative)
    np.testing.assert_allclose(found["action"].mean, np.mean(expected, 0), 1e-5)
    np.testing.assert_allclose(found["action"].std, np.std(expected, 0), 1e-5)
    window = {"offsets": offsets, "pad": "edge"}
    again = collector.Statistics.from_json(found.to_json())
    batch = next(SequenceLoader(data, 64, **window, transform=[relative, Normalize(again)]))
    assert abs(batch["action"][batch["mask/action"]].mean()) < 0.5
    absolute = Normalize(data.statistics(["action"]))
    with pytest.raises(collector.CollectorError, match="transform="):
        next(SequenceLoader(data, 4, **window, transform=[relative, absolute]))


def test_an_episode_is_shown_with_its_curves_and_its_text_stays_text(tmp_path):
    pytest.importorskip("PIL")
    data = Dataset(fill(tmp_path, [6], pixels=True))
    collector.tag(data, ["e0"], task="<script>alert(1)</script>")
    page = data.show(0)._repr_html_()
    assert "data:image/webp" in page and "action: 1 to 5" in page
    assert "<script>" not in page and "&lt;script&gt;" in page


def test_the_table_has_a_column_for_each_tag(tmp_path):
    data = Dataset(fill(tmp_path, [4, 4, 4]))
    collector.tag(data, {"e0": {"score": 0.5, "note": 1}, "e2": {"score": 2, "note": "odd"}})
    table = data.to_arrow().to_pydict()
    assert table["score"] == [0.5, None, 2.0] and table["note"][2].strip('"') == "odd"


@pytest.mark.parametrize("name", ["observ", "action"])
def test_verify_reports_values_that_are_not_finite(tmp_path, format, name):
    arrays = {"observ": np.zeros((5, 2)), "action": np.zeros((5, 2)), "reward": np.zeros(5)}
    arrays[name][3, 1] = np.inf if name == "action" else np.nan
    with collector.Writer(tmp_path, format) as writer:
        writer.write(arrays, id="odd")
    report = collector.verify(tmp_path, quarantine=True)
    assert not report.ok and f"'{name}'" in str(report) and "odd" in str(report)
    assert len(Dataset(tmp_path)) == 1


def test_prune_names_the_saved_views_that_need_what_it_deletes(tmp_path):
    data = Dataset(fill(tmp_path, [5, 6, 7]))
    data[:2].save("early"), data[2:].save("late")
    report = collector.prune(tmp_path, ids=["e1"], dry_run=True)
    assert report.views == ("early",) and "need some of them: early." in str(report)
