"""stable-worldmodel on our folders, beside its own HDF5 files. Run by scripts/test-trainers."""

import subprocess
import sys

import numpy as np
import pytest
from loading import episode, fill

import collector

pytestmark = pytest.mark.slow
SIZES = [12, 5, 20]


@pytest.fixture
def swm(monkeypatch, tmp_path):
    monkeypatch.setenv("STABLEWM_HOME", str(tmp_path / "home"))
    module = pytest.importorskip("stable_worldmodel")
    import collector.integrations.stable_worldmodel  # noqa: F401

    return module


def write_theirs(swm, path):
    with swm.data.get_format("hdf5").open_writer(path) as writer:
        for mark, rows in enumerate(SIZES):
            ours = episode(rows, mark, pixels=True)
            action = np.vstack([ours["action"][1:], np.full((1, 2), np.nan, np.float32)])
            reward = np.append(np.float32("nan"), ours["reward"][1:])
            columns = {"pixels": ours["image"], "observ": ours["observ"]}
            writer.write_episode(columns | {"action": action, "reward": reward})
    return path


def assert_same_item(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_array_equal(np.asarray(found[key]), np.asarray(value), key, strict=True)


@pytest.mark.parametrize("frameskip", [1, 3])
def test_items_equal_those_of_its_own_file(tmp_path, swm, format, frameskip):
    options = {"frameskip": frameskip, "num_steps": 2, "keys_to_cache": ["action"]}
    options["keys_to_merge"] = {"both": ["observ", "action"]}
    paths = fill(tmp_path / "ours", SIZES, pixels=True, format=format), tmp_path / "theirs.h5"
    write_theirs(swm, paths[1])
    ours, theirs = (swm.data.load_dataset(path, **options) for path in paths)
    assert len(ours) == len(theirs) and set(ours.column_names) == set(theirs.column_names)
    for at, item in enumerate(ours.__getitems__(range(len(ours)))):
        assert_same_item(item, theirs[at])
    assert_same_item(ours[3], theirs[3])
    assert_same_item(ours.load_episode(1), theirs.load_episode(1))
    unmerged = (swm.data.load_dataset(path).get_row_data([0, 11, 12]) for path in paths)
    assert_same_item(*unmerged)
    np.testing.assert_array_equal(ours.get_col_data("action"), theirs.get_col_data("action"))
    assert [ours.get_dim(key) for key in ("action", "reward", "both")] == [2, 1, 4]


def test_its_own_file_reads_the_same_through_ours(tmp_path, swm):
    theirs = swm.data.load_dataset(write_theirs(swm, tmp_path / "theirs.h5"), num_steps=4)
    path = write_theirs(swm, tmp_path / "again.h5")  # HDF5 opens a file in one mode at a time.
    ours = swm.data.load_dataset(path, format="collector", num_steps=4)
    assert len(ours) == len(theirs)
    for at in range(len(ours)):
        assert_same_item(ours[at], theirs[at])


def test_a_view_is_chosen_by_arguments_and_goes_to_workers(tmp_path, swm):
    import torch

    collector.tag(fill(tmp_path / "ours", SIZES, pixels=True), {"e0": {"keep": [[4, 8]]}})
    options = {"clip": "keep", "rename": {"observ": "state"}, "num_steps": 4}
    data = swm.data.load_dataset(tmp_path / "ours", keys_to_load=["state", "step_idx"], **options)
    workers = {"num_workers": 1, "multiprocessing_context": "spawn"}
    batch = next(iter(torch.utils.data.DataLoader(data, 2, **workers)))
    assert batch["state"][:, 0].tolist() == [[0, 4], [1, 0]]
    assert batch["step_idx"].tolist() == [[0, 1, 2, 3]] * 2
    with pytest.raises(collector.SchemaError, match="no column 'proprio'"):
        swm.data.load_dataset(tmp_path / "ours", keys_to_load=["proprio"])


def test_a_script_that_knows_nothing_of_us_opens_a_folder(tmp_path, swm):
    script = "import sys, stable_worldmodel as swm; print(len(swm.data.load_dataset(sys.argv[1])))"
    (tmp_path / "train.py").write_text(script)
    runner = [sys.executable, "-m", "collector.integrations.stable_worldmodel"]
    words = [*runner, tmp_path / "train.py", fill(tmp_path / "ours", SIZES)]
    assert subprocess.check_output(words, text=True).split()[-1] == str(sum(SIZES))
