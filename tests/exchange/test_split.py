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
