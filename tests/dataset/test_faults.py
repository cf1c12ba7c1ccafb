"""Crashes, full disks, damaged and stray files, and several processes in one folder."""

import errno
import json
import multiprocessing
import os
import random
import resource
import shutil
import subprocess
import sys
import time
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from tampering import block_offset, flip, forge, manifest_of
from toys import assert_same, make_episode, marks

import collector
from collector import CollectorWarning, CorruptShardError, Dataset, StorageError, Writer

TESTS = {"PYTHONPATH": str(Path(__file__).parents[1])}


def three_shards(path, format, rows=10):
    with Writer(path, format, flush_seconds=0) as writer:
        files = []
        for mark in range(3):
            writer.write(make_episode(rows, mark))
            files += set(path.iterdir()) - set(files)
    return files


def start(script, *args):
    code = f"import sys, collector\nfrom toys import *\nif True:{script}"
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | TESTS)


def test_an_exception_in_the_with_block_keeps_the_episodes(tmp_path, format):
    with pytest.raises(KeyError), Writer(tmp_path, format) as writer:
        for mark in range(3):
            writer.write(make_episode(mark=mark))
        raise KeyError
    assert marks(Dataset(tmp_path)) == [0, 1, 2]


def test_kill_9_keeps_every_episode_that_was_reported(tmp_path, format):
    script = """
        writer = collector.Writer(sys.argv[1], sys.argv[2], flush_seconds=0)
        for mark in range(int(sys.argv[3]), 10**6):
            writer.write(make_episode(60, mark))
            print(mark, flush=True)"""
    reported, rng = [], random.Random(0)
    for attempt in range(3):
        with start(script, tmp_path, format, 1000 * attempt) as process:
            reported.append(int(process.stdout.readline()))
            time.sleep(rng.uniform(0, 0.05))
            process.kill()
            reported += map(int, process.stdout.read().split())
        assert collector.verify(tmp_path).ok
    data = Dataset(tmp_path)
    assert set(reported) <= set(marks(data))
    for episode in data:
        assert_same(episode, make_episode(60, int(episode["observ"][0, 0])))


def test_kill_9_keeps_every_video_that_was_reported(tmp_path, format):
    pytest.importorskip("av")
    script = """
        writer = collector.Writer(*sys.argv[1:3], flush_seconds=0, codecs={"image": "h264"})
        for mark in range(10**6):
            writer.write(make_episode(20, mark))
            print(mark, flush=True)"""
    with start(script, tmp_path, format) as process:
        reported = [int(process.stdout.readline()) for _ in range(3)]
        process.kill()
        reported += map(int, process.stdout.read().split())
    assert collector.verify(tmp_path).ok and set(reported) <= set(marks(Dataset(tmp_path)))


def test_a_normal_exit_publishes_without_close(tmp_path, format):
    script = """
        folder, format = sys.argv[1:]
        collector.Writer(folder + "/a", format, flush_seconds=999).write(make_episode(300))
        env = collector.CollectDataset(Counter(), folder + "/b", format, flush_seconds=999)
        play(env)"""
    with start(script, tmp_path, format) as process:
        assert process.wait() == 0
    assert (Dataset(tmp_path / "a").steps, Dataset(tmp_path / "b").steps) == (299, 3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("method", "flush_seconds"), [("fork", None), ("fork", 99), ("spawn", None)]
)
def test_a_worker_writes_its_own_episodes_only(tmp_path, format, method, flush_seconds):
    with Writer(tmp_path, format, flush_seconds=flush_seconds) as writer:
        writer.write(make_episode(mark=0))
        context = multiprocessing.get_context(method)
        worker = context.Process(target=writer.write, args=[make_episode(mark=1)], daemon=True)
        worker.start()
        worker.join()
    assert marks(Dataset(tmp_path)) == [0, 1]
    assert sum(len(manifest_of(file)["episodes"]["id"]) for file in tmp_path.iterdir()) == 2


def test_four_writers_and_a_reader_share_a_folder(tmp_path, format):
    script = """
        with collector.Writer(sys.argv[1], sys.argv[2], flush_seconds=0.01) as writer:
            for mark in range(int(sys.argv[3]), 80, 4):
                writer.write(make_episode(12, mark))"""
    writers = [start(script, tmp_path, format, number) for number in range(4)]
    data, running, batches = Dataset(tmp_path), True, 0
    while running:
        running = any(process.poll() is None for process in writers)
        if data.refresh():
            with collector.SequenceLoader(data, 4, 12, prefetch=0) as loader:
                batch = next(loader)
            for row, mark in enumerate(batch["observ"][:, 0, 0]):
                assert_same({k: v[row] for k, v in batch.items()}, make_episode(12, mark))
            batches += 1
        time.sleep(0.02)
    assert [process.communicate() and process.returncode for process in writers] == [0] * 4
    assert batches and sorted(marks(data)) == list(range(80))


def test_a_full_disk_raises_in_the_next_call_and_loses_nothing(tmp_path, format, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with Writer(tmp_path, format, flush_seconds=0.01) as writer:
        monkeypatch.setattr(os, "fsync", full)
        accepted = 0
        with pytest.raises(StorageError, match="No space left") as caught:
            while accepted < 1000:
                writer.write(make_episode(mark=accepted))
                accepted += 1
                time.sleep(0.02)
        assert caught.value.errno == errno.ENOSPC
        with pytest.raises(StorageError):
            writer.close()
        assert not len(Dataset(tmp_path))
        monkeypatch.undo()
    assert marks(Dataset(tmp_path)) == list(range(accepted))
    assert not list(tmp_path.glob(".*"))


def test_a_write_that_the_system_cuts_off_can_be_repeated(tmp_path, format):
    script = """
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        writer = collector.Writer(sys.argv[1], sys.argv[2])
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, -1))
        writer.write(make_episode())
        try:
            writer.flush()
        except collector.StorageError:
            print(len(collector.Dataset(sys.argv[1])))
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        writer.flush()"""
    assert start(script, tmp_path, format).communicate()[0] == "0\n"
    assert_same(Dataset(tmp_path)[0], make_episode())


@pytest.mark.parametrize("share", [0, 0.5, 0.999])
def test_a_cut_shard_is_named_and_can_be_skipped(tmp_path, format, share):
    file = three_shards(tmp_path, format)[1]
    os.truncate(file, int(file.stat().st_size * share))
    with pytest.raises(CorruptShardError, match=file.name):
        Dataset(tmp_path)
    assert [problem.path for problem in collector.verify(tmp_path).problems] == [str(file)]
    with pytest.warns(CollectorWarning, match=file.name):
        assert marks(Dataset(tmp_path, on_error="skip")) == [0, 2]


@pytest.mark.parametrize("format", ["npz", "hdf5", "parquet", "version 0"])
def test_a_flipped_byte_is_an_error_or_harmless(tmp_path, format):
    episode = make_episode(3, side=19) | {"text": np.array(["a", "bb", ""])}
    episode["image"] //= 128
    if format == "version 0":
        np.savez_compressed(tmp_path / f"20200101T000000-{'a' * 32}.npz", **episode)
    else:
        with Writer(tmp_path, format) as writer:
            writer.write(episode, truncated=True, seed=5)
    (file,) = tmp_path.iterdir()
    original, records, rng = file.read_bytes(), list(Dataset(tmp_path).records), random.Random(0)
    size = len(original)
    for position in [*rng.sample(range(size), 300), *range(size - 200, size)]:
        flip(file, position, rng.choice([1, 0x20, 0xFF]))
        try:
            data = Dataset(tmp_path)
            assert_same(data[0], episode)
            assert list(data.records) == records
        except CorruptShardError as error:
            assert file.name in str(error)
        if format != "version 0" and position % 5 == 0:
            assert not collector.verify(tmp_path).ok
        file.write_bytes(original)


def test_skip_also_passes_over_damage_that_only_reading_finds(tmp_path, format):
    file = three_shards(tmp_path, format)[1]
    flip(file, block_offset(file, "image") + 50)
    with pytest.raises(CorruptShardError, match="'image'"):
        list(Dataset(tmp_path))
    with pytest.raises(CorruptShardError, match=file.name):
        next(collector.SequenceLoader(tmp_path, 32, 5, seed=0))
    data = Dataset(tmp_path, on_error="skip")
    with pytest.warns(CollectorWarning, match=file.name):
        assert marks(data) == [0, 2]
    with pytest.warns(CollectorWarning, match=file.name):
        batch = next(collector.SequenceLoader(data, 32, 5, seed=0))
    assert set(batch["observ"][:, 0, 0]) == {0, 2}


@pytest.mark.parametrize("tool", ["h5py", "pyarrow", "zipfile"])
def test_a_shard_that_another_tool_rewrote_is_never_misread(tmp_path, tool):
    file = three_shards(tmp_path, {"h5py": "hdf5", "pyarrow": "parquet", "zipfile": "npz"}[tool])[0]
    if tool == "h5py":
        with h5py.File(file, "r+") as h5:
            h5["observ"][3] = 99
    elif tool == "pyarrow":
        pq.write_table(pq.read_table(file), file)
    else:
        with zipfile.ZipFile(file, "a") as archive, archive.open("more.npy", "w") as member:
            np.save(member, np.arange(10))
    with pytest.raises(CorruptShardError, match=f"{file.name}.*collector convert"):
        Dataset(tmp_path)
    assert not collector.verify(tmp_path).ok


def test_stray_files_are_ignored_and_odd_names_work(tmp_path, format):
    folder = tmp_path / "mes données [v2] *"
    folder.mkdir()
    files = three_shards(folder, format)
    files[0].rename(folder / f"Épisode [1]{files[0].suffix.upper()}")
    files[1].rename(folder / f"b{files[1].suffix.replace('.h5', '.hdf5')}")
    for name in (".DS_Store", "._x.npz", "notes.txt", "x.npz.tmp", ".ab12.collector-tmp", "npz"):
        (folder / name).write_text("stray")
    (folder / "nested.npz").mkdir()
    shutil.copy(files[2], folder / "nested.npz")
    assert marks(Dataset(folder)) == [0, 1, 2]
    assert collector.verify(folder).ok


def image_blocks(manifest):
    return manifest["layouts"][0]["blocks"]


FORGERIES = {
    "deep": lambda m: m.update(x=json.loads("[" * 70 + "]" * 70)),
    "deeper": lambda m: b"[" * 10**6,
    "not json": lambda m: b'{"version": NaN}',
    "no columns": lambda m: m.__delitem__("columns"),
    "decoded": lambda m: image_blocks(m).__setitem__(4, 2**30),
    "size": lambda m: image_blocks(m).__setitem__(1, 2**40),
    "negative": lambda m: image_blocks(m).__setitem__(5, -1),
    "shape": lambda m: m["columns"][0].update(shape=[2**14, 2**14]),
    "vast shape": lambda m: m["columns"][0].update(shape=[2**30] * 9),
    "dtype": lambda m: m["columns"][0].update(dtype="object"),
    "rows": lambda m: m["episodes"].update(rows=[10**11]),
    "more rows": lambda m: m["episodes"].update(rows=[10**5]),
    "id": lambda m: m["episodes"].update(id=["../up"]),
    "codec": lambda m: m["layouts"][0].update(codec=[]),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_a_manifest_past_the_limits_is_refused_before_memory_is_taken(tmp_path, format, forgery):
    with Writer(tmp_path, format) as writer:
        writer.write(make_episode())
    (file,) = tmp_path.iterdir()
    manifest = manifest_of(file)
    forge(file, FORGERIES[forgery](manifest) or manifest)
    tracemalloc.start()
    with pytest.raises(CorruptShardError, match=file.name):
        Dataset(tmp_path)[0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**23


def test_unknown_manifest_fields_are_ignored(tmp_path, format):
    file = three_shards(tmp_path, format)[0]
    manifest = manifest_of(file) | {"future": {"a": '[[["\\' * 99}}
    manifest["episodes"]["future"] = manifest["columns"][0]["future"] = 1
    forge(file, manifest)
    assert marks(Dataset(tmp_path)) == [0, 1, 2]


def test_a_newer_version_says_to_upgrade(tmp_path, format):
    forge(three_shards(tmp_path, format)[0], {"format": "collector", "version": 7})
    with pytest.raises(collector.VersionError, match="version 7.*0 to 3.*[Uu]pgrade"):
        Dataset(tmp_path)


def test_500_shards_need_few_descriptors(tmp_path, format):
    def descriptors():
        return len(os.listdir("/dev/fd"))

    limits, before = resource.getrlimit(resource.RLIMIT_NOFILE), descriptors()
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 32, limits[1]))
    try:
        with Writer(tmp_path / "a", format, shard_bytes=1) as writer:
            for mark in range(500):
                writer.write(make_episode(3, mark, side=2))
        with collector.SequenceLoader(tmp_path / "a", 500, 2) as loader:
            assert len(set(next(loader)["observ"][:, 0, 0])) > 250
        collector.convert(tmp_path / "a", tmp_path / "b", format="parquet")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert descriptors() <= before
    assert (len(os.listdir(tmp_path / "a")), len(Dataset(tmp_path / "b"))) == (500, 500)
