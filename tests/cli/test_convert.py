import h5py
import pytest
from toys import make_episode, marks

import collector
from collector.cli.main import main


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, numbers in (("a", (0, 1)), ("b", (2, 3))):
        with collector.Writer(name) as writer:
            for mark in numbers:
                writer.write(make_episode(5 + mark, mark), terminated=True)
    (tmp_path / "log.csv").write_text("run;x;y;u\n1;0,5;1;2\n1;1,5;2;3\n")


def test_merges_selects_and_says_what_it_did(capsys):
    words = "convert a b out --format hdf5 --compression zstd --min-steps 5 --max-return 10.5"
    assert main([*words.split(), "--columns", "observ"]) == 0
    assert marks(collector.Dataset("out")) == [1, 2]
    printed = capsys.readouterr().out
    assert "Format: npz" in printed and "Not carried (not selected): image." in printed
    assert printed.endswith("Converted 2 episodes and 11 steps (2 terminated).\n")


def test_a_dry_run_prints_the_same_account_and_writes_nothing(tmp_path, capsys):
    words = "convert log.csv out --alignment from --map episode=run --map action=u --map xy=x,y"
    words = [*words.split(), "--rename", "xy=position", "--dtype", "position=float32"]
    assert main([*words, "--dry-run"]) == 0
    assert not (tmp_path / "out").exists()
    dry = capsys.readouterr().out
    for fact in ("Format: table", "one row later", "no final observation", "no rewards"):
        assert fact in dry
    assert main(words) == 0
    assert capsys.readouterr().out == dry.replace("Would convert", "Converted")
    assert collector.Dataset("out")[0]["position"].tolist() == [[0.5, 1], [1.5, 2], [1.5, 2]]


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("log.csv out", "--alignment"),
        ("a b", "--append"),
        ("a a --append", "source"),
        ("absent out", "absent does not exist"),
        ("a log.csv", "must be a folder"),
        ("log.csv out --from d4rl", "log.csv"),
        ("a out --from lerobot", "meta/info.json"),
    ],
)
def test_a_refusal_is_one_line(capsys, words, hint):
    assert main(["convert", *words.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert hint in line


def test_a_d4rl_export_may_be_named_as_a_file(tmp_path):
    words = ["convert", "a", "set.hdf5", "--format", "d4rl", "--columns", "observ"]
    assert main(words) == 0
    with h5py.File("set.hdf5") as file:
        assert file["observations"].shape == (9, 2)
    assert {path.name for path in tmp_path.iterdir()} == {"a", "b", "log.csv", "set.hdf5"}
    assert main(words) == 1


def test_workers_write_shards_of_their_own(tmp_path):
    assert main(["convert", "a", "out", "--format", "parquet", "--workers", "2"]) == 0
    assert collector.Dataset("out").records == collector.Dataset("a").records
    assert len(list((tmp_path / "out").iterdir())) == 2
