import itertools
import multiprocessing
import os
import shutil
import signal
import threading

import pytest
from tampering import block_offset, flip
from toys import Counter, assert_same, make_episode, marks, play

import collector
from collector import Dataset, Writer
from collector.cli.main import main
from collector.dataset.dataset import view_of
from collector.storage.local import LocalFolder

PACKED = pytest.mark.parametrize("format", ["hdf5", "parquet"])


def fill(path, format, marks=range(6), rows=10, every=1, **options):
    records = []
    with Writer(path, format, flush_seconds=999, **options) as writer:
        for mark in marks:
            records.append(writer.write(make_episode(rows, mark), terminated=True, seed=mark))
            if len(records) % every == 0:
                writer.flush()
    return records


def assert_holds(path, records):
    data = Dataset(path)
    assert list(data.records) == records
    for episode, record in zip(data, records, strict=True):
        assert_same(episode, make_episode(record.steps + 1, record.seed))


@PACKED
def test_compact_keeps_episodes_ids_and_order(tmp_path, format):
    records = fill(tmp_path, format) + fill(
        tmp_path, format, [6], 30, part_bytes=20_000, shard_bytes=1
    )
    first = next(tmp_path.iterdir())
    shutil.copy(first, tmp_path / f"copy{first.suffix}")
    data = Dataset(tmp_path, cache_bytes=0)
    with collector.SequenceLoader(tmp_path, 4, 5, seed=0) as loader:
        expected = [next(loader) for _ in range(6)]
    with collector.SequenceLoader(Dataset(tmp_path, cache_bytes=0), 4, 5, seed=0) as loader:
        next(loader)
        report = collector.compact(tmp_path)
        for batch in expected[1:]:
            assert_same(next(loader), batch)
    assert (report.shards_before, report.shards_after, len(os.listdir(tmp_path))) == (12, 1, 1)
    assert marks(data) == list(range(7))
    assert view_of(Dataset(tmp_path)).index.shard(0).rows == 90
    assert_holds(tmp_path, records)
    assert collector.verify(tmp_path).ok


@PACKED
def test_compact_respects_the_shard_size(tmp_path, format):
    records = fill(tmp_path, format, range(9))
    assert collector.compact(tmp_path, shard_bytes=100_000).shards_after == 3
    assert collector.compact(tmp_path, shard_bytes=100_000).shards_before == 3
    assert_holds(tmp_path, records)


def test_compact_tells_npz_users_to_convert(tmp_path):
    fill(tmp_path, "npz")
    with pytest.raises(collector.UsageError, match="convert"):
        collector.compact(tmp_path)


def test_prune_keeps_the_newest_steps(tmp_path, format):
    records = fill(tmp_path, format, every=4)
    data = Dataset(tmp_path)
    assert collector.prune(tmp_path, keep_steps=19, dry_run=True).deleted == records[:3]
    assert_holds(tmp_path, records)
    report = collector.prune(tmp_path, keep_steps=19)
    assert (report.deleted, report.kept_steps) == (records[:3], 27)
    assert_holds(tmp_path, records[3:])
    assert_same(data[3], make_episode(mark=3))
    with pytest.raises(collector.NotFoundError, match=records[0].id):
        data[0]
    data.refresh()
    assert marks(data) == [3, 4, 5]


def test_prune_spares_an_episode_that_is_still_running(tmp_path, format):
    with collector.CollectDataset(Counter(), tmp_path, format) as env:
        play(env)
        env.reset()
        env.step(1)
        env.flush(partial=True)
        assert len(collector.prune(tmp_path, keep_steps=0).deleted) == 1
        env.step(2)
    assert [episode["observ"].tolist() for episode in Dataset(tmp_path)] == [[0, 1, 2]]


def test_the_prune_command_says_what_it_deletes_and_needs_yes(tmp_path, format, capsys):
    records = fill(tmp_path, format, every=3)
    command = ["prune", str(tmp_path), "--id", records[1].id, "--id", records[4].id]
    assert main(command) == 1
    out, err = capsys.readouterr()
    assert records[1].id in out and "Would delete 2 episodes" in out and "--yes" in err
    assert main([*command, "--id", "typo", "--yes"]) == 1
    assert_holds(tmp_path, records)
    assert main([*command, "--yes"]) == 0
    assert marks(Dataset(tmp_path)) == [0, 2, 3, 5]


def test_only_one_tidies_a_folder_at_a_time(tmp_path):
    fill(tmp_path, "parquet")
    with (
        LocalFolder(str(tmp_path)).exclusive(),
        pytest.raises(collector.StorageError, match="Another"),
    ):
        collector.compact(tmp_path)


@PACKED
def test_quarantine_saves_the_intact_episodes(tmp_path, format, capsys):
    records = fill(tmp_path, format, range(3), every=3, block_rows=10)
    (flipped,) = tmp_path.iterdir()
    records += fill(tmp_path, format, [3])
    (cut,) = set(tmp_path.iterdir()) - {flipped}
    flip(flipped, block_offset(flipped, "image", 1) + 20)
    os.truncate(cut, 999)
    damaged = {file.name: file.read_bytes() for file in (flipped, cut)}
    assert main(["verify", str(tmp_path), "--quarantine"]) == 1
    assert f"Saved 2 episodes, lost 1: {records[1].id}" in capsys.readouterr().out
    assert {f.name: f.read_bytes() for f in (tmp_path / "quarantine").iterdir()} == damaged
    assert_holds(tmp_path, [records[0], records[2]])
    assert main(["verify", str(tmp_path)]) == 0


def die_at(step, job, path):
    """Run `job`, and kill this process before its `step`th change to the file system."""
    counter = itertools.count()

    def deadly(function):
        return lambda *args: (
            os.kill(os.getpid(), signal.SIGKILL) if next(counter) == step else function(*args)
        )

    for name in ("replace", "rename", "remove"):
        setattr(os, name, deadly(getattr(os, name)))
    job(path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error::collector.CollectorWarning")
@pytest.mark.parametrize("task", ["compact", "prune", "quarantine"])
def test_kill_9_at_any_step_loses_and_doubles_nothing(tmp_path, format, task):
    start = tmp_path / "start"
    records = fill(start, format, range(4), every=2, block_rows=10)
    if task == "quarantine":
        file = view_of(Dataset(start)).index.shard(0).name
        flip(start / file, block_offset(start / file, "image") + 20)
    records += fill(start, format, [4], part_bytes=12_000, shard_bytes=1)
    if task == "compact" and format == "npz":
        fill(start, "parquet", [5])
        records = list(Dataset(start).records) + fill(start, "parquet", [6])
    gone = {"compact": [], "prune": [records[1], records[4]], "quarantine": records[:1]}[task]
    kept = [record for record in records if record not in gone]

    def job(path):
        if task == "compact":
            collector.compact(path)
        elif task == "prune":
            present = Dataset(path).records
            collector.prune(path, ids=[record.id for record in gone if record in present])
        else:
            collector.verify(path, quarantine=True)

    for step in itertools.count():
        path = shutil.copytree(start, tmp_path / str(step))
        worker = multiprocessing.get_context("fork").Process(target=die_at, args=(step, job, path))
        worker.start()
        worker.join()
        assert list(Dataset(path).records) in (records, kept)
        job(path)
        assert_holds(path, kept)
        assert collector.verify(path).ok
        if worker.exitcode != -signal.SIGKILL:
            break
    assert worker.exitcode == 0 and step > 0


@PACKED
def test_readers_miss_nothing_beside_a_writer_and_compaction(tmp_path, format):
    fill(tmp_path, format, [0])

    def churn():
        for mark in range(1, 25):
            fill(tmp_path, format, [mark], rows=4)
            collector.compact(tmp_path)

    thread = threading.Thread(target=churn)
    thread.start()
    following, seen = Dataset(tmp_path, cache_bytes=0), 0
    while thread.is_alive():
        found = [record.seed for record in Dataset(tmp_path).records]
        assert found == list(range(len(found))) and len(found) >= seen
        seen = len(found)
        following.refresh()
        assert following[seen - 1]["observ"][0, 0] == seen - 1
    thread.join()
    assert len(Dataset(tmp_path)) == 25
