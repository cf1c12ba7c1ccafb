"""Helper processes change no batch, whatever happens to them or to their caller."""

import contextlib
import gc
import os
import random
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
from loading import SAMPLERS, assert_same_batches, episode, fill, take
from robot_data import CAMERA, dataset
from tampering import block_offset, flip
from toys import make_episode

import collector
from collector import Dataset, SequenceLoader, _cores
from collector.read import helpers, shard_reads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="helpers need Linux")
pytest_plugins = ["s3_fixtures"]
SIZES = [40, 33, 60, 48]


def helper_ids(parent=None):
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, of = (folder / "stat").read_text().rpartition(")")[2].split()[:2]
            is_child = int(of) == (parent or os.getpid()) and state != "Z"
            if is_child and b"helper_process" in (folder / "cmdline").read_bytes():
                found.append(int(folder.name))
    return found


def wait_until(done):
    deadline = time.monotonic() + 60
    while not done():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def running(folder, count):
    """A loader whose helpers have started. Others with as many share them."""
    loader = SequenceLoader(Dataset(folder, cache_bytes=0), 8, 32, processes=count, prefetch=0)
    wait_until(lambda: next(loader) and loader._machine.stopwatch.times.helping)
    return loader


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("pixels"), SIZES, pixels=True)


@pytest.fixture(scope="module")
def crew(folder):
    with running(folder, 2):
        yield


@pytest.fixture(autouse=True)
def small_shares(monkeypatch):
    monkeypatch.setattr(helpers, "SHARE_BYTES", 2**15)


@pytest.fixture
def plans_here(monkeypatch):
    """The plans with frames that this process has carried out itself."""
    plans, carry_out = [], shard_reads.carry_out

    def noting(plan, destinations, *more, **options):
        if any(destinations[n].ndim == 4 for n in set(plan.pieces[:, 3].tolist())):
            plans.append(plan)
        carry_out(plan, destinations, *more, **options)

    monkeypatch.setattr(shard_reads, "carry_out", noting)
    return plans


def assert_helped(open_data, plans_here, size=8, length=32, step=lambda *_: None, **options):
    found = []
    for processes in (0, 2):
        plans_here.clear()
        batches = []
        with SequenceLoader(
            open_data(), size, length, seed=1, processes=processes, **options
        ) as it:
            for _ in range(4):
                batches.append(next(it))
                step(it, batches[-1])
        found.append(batches)
        # A few windows that are read again for new priorities are too small for helpers.
        assert any(len(plan.pieces) >= size for plan in plans_here) == (processes == 0)
    assert_same_batches(*found)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_every_sampler_gives_the_same_batches(crew, folder, plans_here, sampler):
    def step(loader, batch):
        if sampler == "prioritized":
            loader.update_priorities(batch, 1 + 1e-3 * batch["observ"][:, 0, 0])

    assert_helped(lambda: Dataset(folder, cache_bytes=0), plans_here, step=step, sampler=sampler)


@pytest.mark.parametrize("cache_bytes", [2**16, 2**30])
def test_blocks_that_helpers_decode_reach_the_cache(crew, folder, plans_here, cache_bytes):
    assert_helped(lambda: Dataset(folder, cache_bytes=cache_bytes), plans_here, pad="both")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_mixture_is_decoded_into_one_array_also_across_forks(crew, folder):
    data, parts = Dataset(folder, cache_bytes=0), []

    def fork(batch):
        parts.append(batch["image"])
        if len(parts) % 3 == 0:
            os.waitpid(os.fork() or os._exit(0), 0)
        return batch

    shares = [collector.Share(data[n : n + 1], transform=fork) for n in (0, 2)]
    loader = SequenceLoader(shares, 16, 32, seed=0, processes=2, prefetch=0, indices=True)
    for batch in take(loader, 6):
        rows = zip(batch["episode_id"][:, 0], batch["step"], strict=True)
        np.testing.assert_array_equal(batch["image"], [data[e]["image"][at] for e, at in rows])
    assert all(np.shares_memory(part, batch["image"]) for part in parts[-2:])


def test_layers_text_and_resized_frames(crew, tmp_path, plans_here):
    with collector.Writer(tmp_path, "parquet", codecs={"image": "delta"}) as writer:
        for mark in range(3):
            writer.write(make_episode(40, mark) | {"note": np.array([f"n{mark}"] * 40)})
    collector.add_layer(tmp_path, "dark", lambda rows: {"dark": rows["image"] // 2})
    options = {"cache_bytes": 0, "layers": ["dark"], "resize": {"image": (24, 24)}}
    assert_helped(lambda: Dataset(tmp_path, **options), plans_here)


def test_lerobot_videos_in_place(crew, tmp_path, plans_here):
    source = dataset(tmp_path / "robot", 3, (20, 15, 18))
    assert_helped(lambda: Dataset(source, cache_bytes=0), plans_here, 4, 8, columns=[CAMERA])


def test_an_object_store(crew, folder, s3, s3_url, plans_here):
    collector.convert(folder, s3_url, storage_options=s3.options)
    assert_helped(lambda: Dataset(s3_url, cache_bytes=0, storage_options=s3.options), plans_here)


def test_a_store_that_only_this_process_has(crew, folder, plans_here):
    collector.convert(folder, url := "memory://helped")
    assert_helped(lambda: Dataset(url, cache_bytes=0), plans_here)


def test_live_rows_beside_files(crew, tmp_path):
    found = []
    for processes in (0, 2):
        with collector.StepWriter(
            fill(tmp_path / str(processes), SIZES, pixels=True), alignment="into"
        ) as writer:
            loader = SequenceLoader(writer, 8, 32, seed=0, processes=processes)
            found.append([])
            for mark in range(4, 8):
                rows = episode(50, mark, pixels=True) | {"is_last": np.arange(50) == 49}
                writer.extend(rows, stream=0)
                found[-1].append(next(loader))
    assert_same_batches(*found)


def test_a_damaged_block_is_the_usual_error(crew, tmp_path):
    (file,) = fill(tmp_path, [40], pixels=True).glob("*.parquet")
    flip(file, block_offset(file, "image") + 20)
    messages = []
    for processes in (0, 2):
        with pytest.raises(collector.CorruptShardError) as raised:
            next(SequenceLoader(Dataset(tmp_path, cache_bytes=0), 8, 40, processes=processes))
        messages.append((str(raised.value), raised.value.path))
    assert messages[0] == messages[1]


def test_held_batches_keep_their_values_and_few_descriptors(crew, folder):
    data, before = Dataset(folder, cache_bytes=0), len(os.listdir("/proc/self/fd"))
    held = take(SequenceLoader(data, 8, 32, seed=0, processes=2), 300)
    assert len(os.listdir("/proc/self/fd")) < before + 160
    assert_same_batches(held, take(SequenceLoader(data, 8, 32, seed=0, processes=0), 300))


def test_a_forked_child_and_its_parent_each_keep_their_batch(crew, folder):
    loader = SequenceLoader(Dataset(folder, cache_bytes=0), 8, 32, seed=0, processes=2)
    changed, dropped = next(loader)["image"], next(loader)["image"]
    copies, (wait, go) = (changed.copy(), dropped.copy()), os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (child := os.fork()) == 0:
            os.read(wait, 1)
            intact = (changed == copies[0]).all() and (dropped == copies[1]).all()
            changed[:] = 1
            os._exit(0 if intact and next(loader)["image"].any() else 1)
    changed[:] = 7
    del dropped
    for _ in range(20):
        next(loader)
    os.write(go, b".")
    assert os.waitpid(child, 0)[1] == 0 and (changed == 7).all()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("prefetch", [0, 2])
def test_interrupts_at_random_moments_change_no_batch(crew, folder, prefetch):
    data, rng, found = Dataset(folder, cache_bytes=0), random.Random(0), {}
    loader = SequenceLoader(data, 8, 32, seed=0, processes=2, prefetch=prefetch)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        while len(found) < 100:
            with warnings.catch_warnings(), contextlib.suppress(KeyboardInterrupt):
                warnings.simplefilter("ignore")
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 0.004))
                batch = next(loader)
                signal.setitimer(signal.ITIMER_REAL, 0)
                found[loader._cursor.number - 1] = batch["image"].copy()
    finally:
        signal.signal(signal.SIGALRM, previous)
    expected = take(SequenceLoader(data, 8, 32, seed=0, processes=0), max(found) + 1)
    assert all((image == expected[number]["image"]).all() for number, image in found.items())


def test_killed_helpers_are_replaced_and_change_no_batch(folder):
    others, rng, data = set(helper_ids()), random.Random(0), Dataset(folder, cache_bytes=0)
    with running(folder, 3), SequenceLoader(data, 8, 32, seed=0, processes=3) as loader:
        first = set(helper_ids()) - others

        def kill():
            for helper in sorted(first):
                time.sleep(rng.uniform(0, 0.03))
                os.kill(helper, signal.SIGKILL)

        (killer := threading.Thread(target=kill)).start()
        plain = SequenceLoader(data, 8, 32, seed=0, processes=0)
        while killer.is_alive() or len(set(helper_ids()) - others - first) < 3:
            assert_same_batches(take(loader, 5), take(plain, 5))
    assert set(helper_ids()) == others


def test_dropping_the_loader_ends_its_helpers_and_frees_their_memory(folder):
    gc.collect()
    others, maps = helper_ids(), Path("/proc/self/maps").read_text().count("collector-batch")
    loader = running(folder, 1)
    assert len(helper_ids()) == len(others) + 1
    del loader
    gc.collect()
    assert helper_ids() == others
    assert Path("/proc/self/maps").read_text().count("collector-batch") <= maps


def test_a_script_needs_no_guard_and_its_helpers_end_when_it_is_killed(folder, tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import os, sys, time, collector\n"
        "data = collector.Dataset(sys.argv[1], cache_bytes=0)\n"
        "loader = collector.SequenceLoader(data, 8, 32, processes=1)\n"
        "while not loader._machine.stopwatch.times.helping: next(loader)\n"
        "if (child := os.fork()) == 0: time.sleep(100); os._exit(0)\n"
        "print(child, flush=True)\n"
        "while True: next(loader)\n"
    )
    shared_before = os.listdir("/dev/shm")
    with subprocess.Popen([sys.executable, script, folder], stdout=subprocess.PIPE) as caller:
        child = int(caller.stdout.readline())
        try:
            (helper,) = helper_ids(caller.pid)
            assert not any("collector" in n for n in set(os.listdir("/dev/shm")) - {*shared_before})
            caller.kill()

            def has_ended():
                try:
                    return not Path(f"/proc/{helper}/cmdline").read_bytes()
                except OSError:
                    return True

            wait_until(has_ended)
        finally:
            os.kill(child, signal.SIGKILL)


def test_threads_do_the_work_where_helpers_cannot_start(folder, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    data = Dataset(folder, cache_bytes=0)
    loader, plain = (SequenceLoader(data, 8, 32, seed=0, processes=n) for n in (5, 0))
    with pytest.warns(collector.CollectorWarning, match="processes=5 cannot start"):
        while not loader._machine._helpers.have_failed:
            assert_same_batches(take(loader, 2), take(plain, 2))
        next(loader)


def test_unasked_helpers_start_only_with_enough_cores_and_decoding(crew, folder, monkeypatch):
    assert SequenceLoader(folder, 8, 32, threads=1)._machine._helpers.count == 0
    monkeypatch.setattr(_cores, "usable_cores", lambda: 3)
    assert SequenceLoader(folder, 8, 32)._machine._helpers.count == 0
    monkeypatch.setattr(helpers, "_LEAST_CORES", 3)
    monkeypatch.setattr(helpers, "_START_SECONDS", 0.05)
    light = SequenceLoader(folder, 8, 32, columns=["observ"])
    heavy = SequenceLoader(Dataset(folder, cache_bytes=0), 8, 32)
    assert take(light, 200) and next(heavy) and not heavy.report().processes
    wait_until(lambda: next(heavy) and heavy.report().processes == 2)
    assert not light.report().processes
    monkeypatch.setattr(helpers, "_IDLE_SECONDS", 0)
    wait_until(lambda: next(heavy) and not heavy.report().processes)


def test_statistics_and_layers_are_the_same_with_helpers(crew, tmp_path, plans_here, monkeypatch):
    fill(tmp_path, [400, 300], pixels=True)
    expected = Dataset(tmp_path).statistics(["image"])["image"]
    monkeypatch.setattr("collector.read.resources.worthwhile_processes", lambda: 2)
    monkeypatch.setattr(helpers, "_START_SECONDS", 0)
    plans_here.clear()
    found = Dataset(tmp_path).statistics(["image"])["image"]
    collector.add_layer(tmp_path, "copy", lambda rows: {"copy": rows["image"]}, rows=None)
    assert not plans_here and (found.mean == expected.mean).all()
    assert all((e["copy"] == e["image"]).all() for e in Dataset(tmp_path, layers=["copy"]))


def test_large_jobs_get_processes_unasked(folder, tmp_path, monkeypatch):
    started, start = [], collector.workers.processes.start_process
    monkeypatch.setattr(_cores, "usable_cores", lambda: 2)
    monkeypatch.setattr("collector.workers.pool._LEAST_UNASKED", 2)
    for module in ("workers.pool", "exchange.job"):
        monkeypatch.setattr(f"collector.{module}.WORKER_BYTES", 1000)
    monkeypatch.setattr(
        "collector.workers.processes.start_process", lambda *a: started.append(a) or start(*a)
    )
    collector.convert(folder, tmp_path, "hdf5")
    assert len(started) == 2
    assert collector.verify(tmp_path).episodes == 4 and len(started) == 4
    assert_same_batches(list(Dataset(tmp_path)), list(Dataset(folder)))


@pytest.mark.parametrize(
    ("variables", "world_size", "cores"),
    [
        ({}, 1, 16),
        ({}, 4, 4),
        ({}, 64, 2),
        ({"LOCAL_WORLD_SIZE": "2", "SLURM_CPUS_PER_TASK": "16"}, 64, 8),
        ({"SLURM_CPUS_PER_TASK": "12"}, 8, 12),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 8, 8),
    ],
)
def test_ranks_share_the_cores_of_their_node(monkeypatch, variables, world_size, cores):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(_cores, "usable_cores", lambda: 16)
    assert _cores.cores_of_rank(world_size) == cores


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({"job/step/cpu.max": "max 100000\n", "job/cpu.max": "250000 100000\n"}, 2.5),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, float("inf")),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, files, quota):
    for name, text in {"membership": "0::/job/step\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert _cores._quota(tmp_path, tmp_path / "membership") == quota
