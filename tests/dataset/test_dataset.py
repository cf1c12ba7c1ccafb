import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
from tampering import block_offset, flip
from toys import assert_same, make_episode, marks

import collector
from collector import CollectorWarning, Dataset, SchemaError, Writer


def fill(path, marks, format="parquet", rows=10, **options):
    with Writer(path, format, **options) as writer:
        return [writer.write(make_episode(rows, mark), seed=mark) for mark in marks]


def test_a_folder_a_shard_and_a_list_open(tmp_path, format, monkeypatch):
    fill(tmp_path / "a", [0], format)
    fill(tmp_path / "b", [1], "hdf5")
    fill(tmp_path / "a", [2], format)
    fill(tmp_path / "a" / "nested", [3])
    monkeypatch.setenv("HOME", str(tmp_path))
    assert marks(Dataset("~/a")) == marks(Dataset(f"file://{tmp_path}/a")) == [0, 2]
    assert marks(Dataset(next((tmp_path / "b").iterdir()))) == [1]
    data = Dataset([tmp_path / "b", tmp_path / "a", str(tmp_path / "a")])
    assert (marks(data), len(data), data.steps) == ([0, 1, 2], 3, 27)
    assert_same(data[-1], make_episode(mark=2))


def test_bad_requests_say_what_is_there(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        Dataset(tmp_path / "nowhere")
    fill(tmp_path, [0])
    data = Dataset(tmp_path)
    with pytest.raises(IndexError, match="has 1"):
        data[1]
    with pytest.raises(collector.OutOfRangeError, match="10 rows"):
        data.read(0, 5, 11)
    with pytest.raises(SchemaError, match="'imgae'.*image"):
        data.read(0, columns=["imgae"])
    with pytest.raises(SchemaError, match="'imgae'.*image"):
        Dataset(tmp_path, columns=["imgae"])


def test_columns_open_folders_that_agree_only_in_those(tmp_path):
    fill(tmp_path / "a", [0])
    with Writer(tmp_path / "b") as writer:
        writer.write(make_episode(mark=1, side=8))
    both = [tmp_path / "a", tmp_path / "b"]
    with pytest.raises(SchemaError, match="'image'"):
        Dataset(both)
    assert not collector.verify(both).ok
    data = Dataset(both, columns=["observ"])
    assert (marks(data), list(data[0])) == ([0, 1], ["observ"])


def test_what_is_read_belongs_to_the_caller(tmp_path, format):
    fill(tmp_path, [0], format)
    data = Dataset(tmp_path)
    for _ in range(2):
        for column in data.read(0).values():
            column[:] = 1
    dict(data.records[0].metadata)["x"] = 1
    assert_same(data[0], make_episode())
    assert data.records[0].metadata == {}


def test_refresh_appends_and_opens_only_new_shards(tmp_path, format):
    fill(tmp_path / "early", [0], format)
    fill(tmp_path / "run", [1], format)
    data = Dataset(tmp_path / "run")
    (old,) = (tmp_path / "run").iterdir()
    original = old.read_bytes()
    old.write_bytes(b"")
    shutil.copytree(tmp_path / "early", tmp_path / "run", dirs_exist_ok=True)
    assert (data.refresh(), data.refresh()) == (1, 0)
    old.write_bytes(original)
    assert (marks(data), marks(Dataset(tmp_path / "run"))) == ([1, 0], [0, 1])


def test_an_id_counts_once_and_names_one_episode(tmp_path, format):
    (record,) = fill(tmp_path / "a", [0], format)
    same = {"id": record.id, "created": record.created, "seed": 0}
    with Writer(tmp_path / "b", "parquet", part_bytes=10_000) as writer:
        writer.write(make_episode(), **same)
    (episode,) = Dataset([tmp_path / "a", tmp_path / "b"])
    assert_same(episode, make_episode())
    with Writer(tmp_path / "c") as writer:
        writer.write(make_episode(11), **same)
    with pytest.warns(CollectorWarning, match=record.id):
        assert len(Dataset([tmp_path / "a", tmp_path / "c"])) == 0
    assert not collector.verify([tmp_path / "a", tmp_path / "c"]).ok


def test_a_missing_part_is_reported(tmp_path):
    fill(tmp_path, [0], "npz", rows=9, part_bytes=10_000)
    sorted(tmp_path.iterdir())[1].unlink()
    with pytest.warns(CollectorWarning, match="rows from 3 on is missing"):
        data = Dataset(tmp_path)
    assert (data.steps, data[0]["is_last"].any()) == (2, False)
    assert "missing" in str(collector.verify(tmp_path))


def test_filters_and_splits_follow_a_growing_dataset(tmp_path):
    fill(tmp_path, range(100), rows=2)
    data = Dataset(tmp_path)
    even = data.filter(lambda record: record.seed % 2 == 0)
    train, test = data.split(0.25, seed=0)
    before = marks(test)
    assert sorted(before + marks(train)) == list(range(100))
    assert 5 < len(test) < 50 and before != marks(data.split(0.25, seed=1)[1])
    fill(tmp_path, range(100, 200), rows=2)
    assert (even.refresh(), len(data)) == (50, 100)
    test.refresh()
    assert marks(even) == list(range(0, 200, 2))
    assert marks(test) == marks(Dataset(tmp_path).split(0.25)[1])
    assert marks(test)[: len(before)] == before


def test_a_split_keeps_groups_together(tmp_path):
    with Writer(tmp_path, "parquet") as writer:
        for number in range(90):
            writer.write(make_episode(2), group=f"game{number // 3}")
    sides = [{record.group for record in side.records} for side in Dataset(tmp_path).split(0.5)]
    assert all(sides) and not sides[0] & sides[1]


def test_a_pickle_holds_no_data_and_shows_the_same_episodes(tmp_path, format):
    fill(tmp_path, range(4), format, rows=50)
    odd = Dataset(tmp_path).filter(lambda record: record.seed % 2)
    odd.read(0)
    pickled = pickle.dumps(odd)
    fill(tmp_path, range(4, 6), format)
    copy = pickle.loads(pickled)
    assert len(pickled) < 3000 and marks(copy) == [1, 3]
    copy.refresh()
    assert marks(copy) == [1, 3, 5]


def test_opening_and_counting_decode_no_pixels(tmp_path, format):
    fill(tmp_path, [0], format)
    (file,) = tmp_path.iterdir()
    flip(file, block_offset(file, "image") + 9)
    data = Dataset(tmp_path)
    assert (data.steps, data.read(0, columns=["reward"])["reward"].sum()) == (9, 22.5)


@pytest.mark.parametrize("cache_bytes", [0, 2**21])
def test_the_cache_stays_within_its_limit(tmp_path, format, cache_bytes):
    fill(tmp_path, range(8), format, rows=300)
    data = Dataset(tmp_path, cache_bytes=cache_bytes)
    data.read(0, 0, 1)
    tracemalloc.start()
    for index in range(80):
        data.read(index % 8, 100, 260, ["image"])
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert cache_bytes / 2 <= kept < cache_bytes + 2**17


def test_statistics_match_numpy(tmp_path, format):
    rng = np.random.default_rng(0)
    episodes = [
        make_episode(rows, rows) | {"far": 1e9 + rng.normal(size=(rows, 2)), "text": ["a"] * rows}
        for rows in (2, 900, 30)
    ]
    for episode in episodes:
        episode["planes"] = episode["image"].transpose(0, 3, 1, 2)
    with Writer(tmp_path, format) as writer:
        for episode in episodes:
            writer.write(episode)
    found = Dataset(tmp_path).statistics()
    assert "text" not in found
    cases = {
        "far": (0, 0),
        "image": (0, (0, 1, 2)),
        "planes": (0, (0, 2, 3)),
        "action": (1, 0),
        "reward": (1, 0),
    }
    for name, (first, axes) in cases.items():
        values = np.concatenate([episode[name][first:] for episode in episodes]).astype(float)
        assert found[name].count == len(values)
        for measure in ("mean", "std", "min", "max"):
            expected = getattr(values, measure)(axes, keepdims=True)
            np.testing.assert_allclose(getattr(found[name], measure) + 0 * expected, expected, 1e-6)
    assert found["image"].mean.shape == (3,) and found["planes"].mean.shape == (3, 1, 1)


def test_summaries_show_records_and_escape_names(tmp_path):
    with Writer(tmp_path) as writer:
        record = writer.write(
            make_episode() | {"<b>x": np.zeros(10)}, seed=2**63, metadata={"a": 1}
        )
    data = Dataset(tmp_path)
    (row,) = data.to_arrow().to_pylist()
    assert row.pop("a") == 1
    assert row == {name: getattr(record, name) for name in row} | {"metadata": '{"a":1}'}
    assert "&lt;b&gt;x" in data._repr_html_() and "22.5" in data._repr_html_()
    assert data.filter(lambda record: False).to_arrow().num_rows == 0
