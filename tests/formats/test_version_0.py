import json
import shutil

import numpy as np
import pytest
from toys import assert_same, make_episode, marks

import collector
from collector import CorruptShardError, Dataset
from collector.formats import plain_npz

WALKER = "dreamer_v1/dmc_walker_walk/dreamer/1/episodes"
FETCH = "dreamer_v1/fetch-reach-v1/dreamer/1/episodes"
REAL = [f"samples/{WALKER}", f"samples/{FETCH}", "corpus/walker", "corpus/mspacman"]


@pytest.mark.parametrize("sample", [WALKER, FETCH])
def test_dreamer_episodes_open_in_place(shared, sample):
    expected = json.loads((shared / "samples/expected.json").read_text())["samples"][sample]
    records = Dataset(shared / "samples" / sample).records
    assert [record.steps for record in records] == expected["steps"]
    assert [record.total_reward for record in records] == pytest.approx(expected["returns"])
    assert [["truncated", "terminated"][r.terminated] for r in records] == expected["endings"]
    assert records[0].id == expected["first_episode"]["source"].split("-")[1]


@pytest.mark.parametrize("sample", REAL)
def test_real_episodes_sample_and_go_through_every_format_bit_for_bit(shared, tmp_path, sample):
    folders = [shared / sample]
    for format in ("hdf5", "parquet", "npz"):
        collector.convert(folders[-1], tmp_path / format, format=format)
        folders.append(tmp_path / format)
    originals = [dict(np.load(file)) for file in sorted(folders[0].iterdir())]
    batches = []
    for folder in folders:
        data = Dataset(folder)
        assert data.records == Dataset(folders[0]).records
        for found, original in zip(data, originals, strict=True):
            assert_same(found, original)
        with collector.SequenceLoader(data, 4, 50, seed=0, prefetch=0) as loader:
            batches.append(next(loader))
        assert_same(batches[-1], batches[0])
    assert batches[0]["image"].shape == (4, 50, 64, 64, 3)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("large", [False, True])
def test_any_way_of_saving_reads_back(tmp_path, monkeypatch, save, large):
    if large:
        monkeypatch.setattr(plain_npz, "WHOLE_BYTES", 1000)
        monkeypatch.setattr(plain_npz, "SEGMENT_BYTES", 20_000)
    episode = make_episode(200) | {
        "flat": np.zeros((200, 999)),
        "say": np.array(["é", "abc"] * 100),
    }
    episode["turned"] = episode["image"][..., 0].copy()
    odd = {
        "turned": np.asfortranarray(episode["turned"]),
        "observ": episode["observ"].astype(">i8"),
    }
    save(tmp_path / "episode.npz", **episode | odd)
    data = Dataset(tmp_path, cache_bytes=0)
    assert_same(data.read(0, 150, 170), {name: rows[150:170] for name, rows in episode.items()})
    assert_same(data[0], episode)
    assert (data.records[0].terminated, data.records[0].truncated) == (None, None)
    assert collector.verify(tmp_path).ok


def test_numbered_files_keep_their_order_and_their_ids_when_copied(tmp_path):
    (tmp_path / "a").mkdir()
    for mark in range(12):
        np.savez(tmp_path / "a" / f"episode_{mark}.npz", **make_episode(2, mark))
    shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy)
    assert marks(Dataset([tmp_path / "a", tmp_path / "b"])) == list(range(12))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"action": np.ones((10, 2))}, "row 0 of 'action'"),
        ({"action": np.zeros((9, 2))}, "9 rows"),
        ({"stepid": np.zeros((10, 20), np.uint8)}, "DreamerV3"),
        ({"is_first": np.arange(10) % 5 == 0}, "exactly one episode"),
        ({"infos": np.array([{}] * 10)}, "pickled"),
        ({"seed": 3}, "time axis"),
    ],
)
def test_other_layouts_are_never_opened_as_planets(tmp_path, change, reason):
    np.savez(tmp_path / "odd.npz", **make_episode() | change)
    with pytest.raises(CorruptShardError, match=f"odd.npz.*{reason}.*collector convert"):
        Dataset(tmp_path)


def test_real_dreamerv3_chunks_are_refused(shared):
    with pytest.raises(CorruptShardError, match="DreamerV3"):
        Dataset(shared / "samples/dreamer_v3/crafter_debug/replay")
