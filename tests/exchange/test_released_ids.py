"""What was stored before ids followed the content still matches. 5671923 wrote `released/`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from robot_data import STATE, videos, write_video

import collector
from collector import Dataset

RELEASED = Path(__file__).with_name("released")
EXPECTED = json.loads((RELEASED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    pytest.importorskip("av")
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))


def bad(data):
    return [record.metadata.get("bad") for record in data.records]


def ids(path):
    return [record.id for record in Dataset(path).records]


def test_a_sidecar_keeps_its_tags_layer_and_frozen_list():
    data = Dataset("robot", sidecar="sidecar", layers=["twice"])
    assert bad(data) == [None, True, True, None]
    assert all(np.array_equal(own["twice"], 2 * own[STATE]) for own in data)
    report = collector.verify("robot", sidecar="sidecar")
    assert report.ok and not report.new and report.fingerprint == EXPECTED["fingerprint"]
    again = collector.add_layer(
        "robot", "twice", lambda rows: {"twice": 2 * rows[STATE]}, sidecar="sidecar"
    )
    assert (again.computed, again.present) == (0, 4)


def test_a_new_tag_holds_over_an_old_one_under_either_id():
    collector.tag("robot", [EXPECTED["ids"][1], ids("robot")[3]], bad=False, sidecar="sidecar")
    assert bad(Dataset("robot", sidecar="sidecar")) == [None, False, True, False]


def test_a_copy_gets_all_that_an_old_sidecar_has():
    collector.convert("robot", "new", "parquet", sidecar="sidecar", codecs="keep")
    assert bad(Dataset("new", layers=["twice"])) == [None, True, True, None]
    report = collector.verify("new")
    assert report.ok and report.fingerprint and not report.new


@pytest.mark.parametrize("sampler", EXPECTED["loaders"])
@pytest.mark.filterwarnings("error")
def test_a_checkpoint_goes_on_with_the_same_batches(sampler):
    saved = EXPECTED["loaders"][sampler]
    with collector.SequenceLoader("robot", 3, 2, sampler=sampler, columns=[STATE]) as loader:
        loader.load_state_dict(saved["state"])
        assert [next(loader)[STATE].tolist() for _ in range(3)] == saved["next"]


def test_a_half_finished_import_is_finished_with_each_episode_once():
    marker = Path("half/UNFINISHED-CONVERSION.json")
    marker.write_text(marker.read_text().replace("ROOT", Path.cwd().resolve().as_posix()))
    report = collector.convert("robot", "half", "parquet", codecs="keep")
    assert (report.episodes, report.present) == (4, 2)
    assert ids("half") == [*EXPECTED["ids"][:2], *ids("robot")[2:]]
    np.testing.assert_equal(list(Dataset("half")), list(Dataset("robot")))


@pytest.mark.parametrize("source, copy", [("robot", "copy"), ("flat.npz", "flat-copy")])
def test_an_old_copy_and_its_source_count_once(source, copy):
    before = ids(copy)
    assert collector.convert(source, copy, append=True).present == len(before)
    assert ids(copy) == before
    for name, sources in (("one", [source, copy]), ("other", [copy, source])):
        assert collector.convert(sources, name).episodes == len(before)


def test_an_old_copy_gets_new_tags_and_is_not_listed_twice():
    assert len(Dataset(["robot", "copy"])) == 4
    collector.tag("robot", ids("robot")[:1], bad=True, sidecar="sidecar")
    collector.convert("robot", "copy", append=True, sidecar="sidecar")
    assert bad(Dataset("copy", layers=["twice"])) == [True, True, True, None]


def test_other_footage_of_the_same_actions_is_added_to_an_old_copy():
    write_video(videos(Path("robot"))[0], range(2**16 - 12, 2**16))
    assert collector.convert("robot", "copy", append=True).present == 2
    assert len(Dataset("copy")) == 6
