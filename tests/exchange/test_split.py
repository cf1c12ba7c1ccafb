import pickle
from collections import Counter

import pytest
from toys import make_episode

import collector
from collector.cli.main import main


def write(path, numbers):
    with collector.Writer(path, "hdf5") as writer:
        for mark in numbers:
            writer.write(make_episode(3, mark, side=2), id=f"e{mark}", group=f"game{mark // 2}")


def check(root, fraction=0.3):
    expected = collector.Dataset(root / "all").split(fraction)
    for name, side in zip(("train", "test"), expected, strict=True):
        assert len(side) and collector.Dataset(root / name).records == side.records
        assert {file.suffix for file in (root / name).iterdir()} == {".h5"}


@pytest.fixture
def folders(tmp_path):
    write(tmp_path / "all", range(20))
    return [tmp_path / name for name in ("all", "train", "test")]


def test_the_command_copies_each_side_and_later_what_was_added(tmp_path, folders, capsys):
    words = ["split", *map(str, folders), "--fraction", "0.3"]
    assert main([*words, "--dry-run"]) == 0 and not folders[1].exists()
    assert main(words) == 0
    check(tmp_path)
    assert f"Test: {len(collector.Dataset(folders[2]))} episodes" in capsys.readouterr().out
    write(folders[0], range(20, 30))
    assert main(words) == 0
    check(tmp_path)


@pytest.mark.parametrize("after", [3, 19])
def test_an_interrupted_split_resumes(tmp_path, folders, after):
    def progress(done, total):
        if done > after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        collector.split(*folders, 0.3, progress=progress)
    collector.split(*folders, 0.3)
    check(tmp_path)


def test_sides_are_never_mixed(tmp_path, folders):
    source, train, test = folders
    with pytest.raises(collector.ConversionError, match="own folder"):
        collector.split(source, train, train, 0.3)
    with pytest.raises(collector.ConversionError, match="source"):
        collector.split(source, train, source, 0.3)
    assert not train.exists()
    collector.split(*folders, 0.3)
    with pytest.raises(collector.ConversionError, match="other than this side"):
        collector.split(*folders, 0.3, seed=1)
    check(tmp_path)


def demonstrations(path, numbers):
    with collector.Writer(path, "parquet") as writer:
        for mark in numbers:
            metadata = {"task": ["lift", "push", ["a", "b"], 3, None][mark % 5]}
            writer.write(make_episode(2, mark, side=1), id=f"e{mark}", metadata=metadata)
    return collector.Dataset(path)


def tasks(data):
    return sorted(Counter(str(record.metadata["task"]) for record in data.records).values())


def test_count_and_by_give_exact_sides_that_stay(tmp_path):
    data = demonstrations(tmp_path, range(50))
    assert [len(side) for side in data.split(count=7)] == [43, 7]
    assert tasks(data.split(0.01, by="task")[1]) == [1] * 5
    assert tasks(data.split(0.3, by="task")[1]) == [3] * 5
    train, test = pickle.loads(pickle.dumps(data.split(count=2, by="task")))
    assert tasks(train) == [8] * 5 and tasks(test) == [2] * 5
    assert not set(train.records) & set(test.records)
    assert test.records != data.split(count=2, by="task", seed=1)[1].records
    demonstrations(tmp_path, range(50, 70))
    assert (train.refresh(), test.refresh()) == (20, 0)


def test_count_keeps_groups_together(folders):
    data = collector.Dataset(folders[0])
    with pytest.warns(collector.CollectorWarning, match="4 episodes, not 5"):
        test = data.split(count=5)[1]
    assert list(Counter(record.group for record in test.records).values()) == [2, 2]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({}, "either"),
        ({"fraction": 0.1, "count": 1}, "either"),
        ({"fraction": 5}, "count="),
        ({"count": 3, "by": "task"}, 'the 2 episodes with task="lift"'),
        ({"count": 1, "by": "tsak"}, r"keys \['task'\]"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(tmp_path, arguments, message):
    with pytest.raises(collector.UsageError, match=message):
        demonstrations(tmp_path, range(10)).split(**arguments)


def test_the_command_takes_count_and_warns_of_an_empty_side(tmp_path, capsys):
    demonstrations(tmp_path / "all", range(15))
    words = ["split", *(str(tmp_path / name) for name in ("all", "train", "test"))]
    assert main([*words, "--fraction", "1e-9", "--dry-run"]) == 0
    assert "warning: The test side" in capsys.readouterr().err
    assert main([*words, "--count", "1", "--by", "task"]) == 0
    assert tasks(collector.Dataset(tmp_path / "test")) == [1] * 5
    assert "warning" not in capsys.readouterr().err


def test_a_split_goes_by_tags_and_takes_layers_along(folders):
    source, train, test = folders
    collector.describe(source, license="MIT")
    for odd in (0, 1):
        collector.tag(source, [f"e{mark}" for mark in range(20) if mark // 2 % 2 == odd], odd=odd)
    collector.add_layer(
        source, "twice", lambda rows: {"twice": 2 * rows["reward"]}, reads=["reward"]
    )
    assert (
        main(["split", *map(str, folders), "--count", "2", "--by", "odd", "--layer", "twice"]) == 0
    )
    held = collector.Dataset(test)
    assert sorted(record.metadata["odd"] for record in held.records) == [0, 0, 1, 1]
    assert held[0]["twice"].tolist() == [0, 1, 2]
    assert held.card["split"] == {"side": "test", "count": 2, "by": "odd", "seed": 0}
