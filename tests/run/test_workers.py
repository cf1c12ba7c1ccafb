import os
import signal
import threading
import time

import pytest
from collecting import WALK, Constant, contents, homeward, is_alive, pids, square, until

import collector
from collector import CollectorWarning, Dataset, UsageError, WorkerError, collect
from collector.cli.main import main
from collector.workers.pool import open_pool


def test_workers_collect_what_one_process_does(tmp_path):
    options = {"episodes": 41, "seed": 5, "policy": homeward, "noise": 0.1, "info_keys": ["pid"]}
    collect(WALK, tmp_path / "one", **options)
    done = collect(WALK, tmp_path / "two", "parquet", workers=2, envs=3, **options)
    assert contents(tmp_path / "two") == contents(tmp_path / "one")
    assert (done.episodes, done.steps) == (41, Dataset(tmp_path / "two").steps)
    assert not any(map(is_alive, pids(tmp_path / "two")))


@pytest.mark.parametrize(
    ("die", "options"),
    [
        pytest.param(("step", 23), {"flush_seconds": 600}, id="before publishing"),
        pytest.param(("reset", 3), {"flush_seconds": 0}, id="between publishing and reporting"),
        pytest.param(("step", 18), {"part_bytes": 64, "envs": 2}, id="after a part was stored"),
        pytest.param(("close", 1), {"flush_seconds": 600}, id="while closing"),
    ],
)
@pytest.mark.filterwarnings("ignore:A worker died")
def test_a_killed_worker_changes_nothing(tmp_path, die, options):
    common = {"episodes": 12, "seed": 0, "format": "hdf5"}
    collect(WALK, tmp_path / "calm", env_options={"length": 10}, **common)
    walk = {"length": 10, "die": die, "once": tmp_path / "died"}
    done = collect(WALK, tmp_path / "run", workers=2, env_options=walk, **common, **options)
    assert (done.episodes, done.steps, done.worker_deaths) == (12, 120, 1)
    assert contents(tmp_path / "run") == contents(tmp_path / "calm")
    assert collector.verify(tmp_path / "run").ok


def test_steps_stay_exact_and_an_endless_episode_keeps_its_parts(tmp_path):
    walk = {"length": 10**9, "die": ("step", 30), "once": tmp_path / "died"}
    options = {"part_bytes": 256, "flush_seconds": 0, "env_options": walk}
    with pytest.warns(CollectorWarning, match=r"A worker died \(signal 9"):
        done = collect(WALK, tmp_path / "run", steps=100, workers=1, **options)
    data = Dataset(tmp_path / "run")
    assert (done.episodes, done.steps, data.steps, len(data)) == (0, 100, 100, 2)


@pytest.mark.filterwarnings("ignore:A worker died")
def test_an_environment_that_crashes_often_still_gets_there(tmp_path):
    # The first worker saves nothing, and the others three episodes each. Not so with npz, whose
    # files are published at once and race with the crash.
    options = {"env_options": {"die": ("reset", 4)}, "flush_seconds": 600}
    done = collect(WALK, tmp_path, "parquet", episodes=7, workers=1, **options)
    assert len(contents(tmp_path)) == 7
    assert done.worker_deaths == 3


@pytest.mark.filterwarnings("ignore:A worker died")
def test_an_environment_that_always_crashes_is_an_error(tmp_path):
    with pytest.raises(WorkerError, match=r"3 workers died .*signal 9"):
        collect(WALK, tmp_path, episodes=3, workers=1, env_options={"die": ("step", 1)})


def test_a_workers_error_arrives_with_its_traceback_and_costs_no_episode(tmp_path):
    walk = {"length": 5, "fail": ("step", 18)}
    with pytest.raises(WorkerError, match="ZeroDivisionError: the walk is over") as caught:
        collect(WALK, tmp_path, episodes=9, workers=1, env_options=walk, flush_seconds=600)
    assert "in _count" in str(caught.value.__cause__)
    assert len(Dataset(tmp_path)) == 3


def test_a_workers_error_shows_no_key(tmp_path):
    def build(url):
        raise RuntimeError(f"cannot load {url}")

    options = {"url": "s3://someone:hunter2@bucket/weights"}
    with pytest.raises(WorkerError, match="bucket/weights") as caught:
        collect(build, tmp_path, episodes=1, workers=1, env_options=options)
    assert "hunter2" not in f"{caught.value} {caught.value.__cause__}"


def test_what_cannot_be_pickled_is_named(tmp_path):
    with pytest.raises(UsageError, match="The policy cannot be sent"):
        collect(WALK, tmp_path, episodes=1, workers=1, policy=Constant(threading.Lock()))


@pytest.mark.filterwarnings("ignore:A worker died")
def test_the_policy_is_updated_while_workers_run(tmp_path):
    def newest():
        return Dataset(tmp_path).filter(lambda record: record.metadata["policy_version"] == 1)

    policy, walk = Constant(0.25), {"length": 5, "pause": 0.01}
    options = {"policy": policy, "env_options": walk, "flush_seconds": 0, "info_keys": ["pid"]}
    with collect(WALK, tmp_path, workers=2, background=True, **options) as run:
        until(lambda: len(pids(tmp_path)) == 2)
        policy.value = 0.5
        assert run.set_policy(policy) == 1
        policy.value = 1.0  # The workers have a copy.
        until(lambda: len(newest()))
        first_two = pids(tmp_path)
        os.kill(min(first_two), signal.SIGKILL)
        until(lambda: len({int(episode["info/pid"][0]) for episode in newest()} - first_two) > 0)
        assert run.running
        assert not run.wait(0)
    data = Dataset(tmp_path)
    assert (run.running, run.steps, run.worker_deaths) == (False, data.steps, 1)
    for record, episode in zip(data.records, data, strict=True):
        first = record.metadata["policy_version"]
        last = record.metadata.get("last_policy_version", first)
        assert set(episode["action"][1:, 0]) <= {[0.25, 0.5][v] for v in (first, last)}
        assert episode["action"][1, 0] == [0.25, 0.5][first]
    assert not any(map(is_alive, pids(tmp_path)))


def test_a_background_failure_is_raised_by_wait(tmp_path):
    run = collect("CartPol-v1", tmp_path, background=True)
    with pytest.raises(UsageError, match="CartPole-v1"):
        run.wait()


def test_verify_on_workers_finds_what_it_finds_alone(tmp_path, capsys):
    collect(WALK, tmp_path, episodes=5)
    shard = min(tmp_path.iterdir())
    shard.write_bytes(b"PX" + shard.read_bytes()[2:])
    assert main(["verify", str(tmp_path)]) == 1
    alone = capsys.readouterr()
    assert main(["verify", str(tmp_path), "--workers", "2"]) == 1
    assert capsys.readouterr() == alone
    assert shard.name in alone.out


def test_there_is_no_pool_without_workers():
    with open_pool(None, None) as pool:
        assert pool is None


def test_map_keeps_the_order_and_repeats_the_task_of_a_dead_worker(tmp_path):
    def nap(seconds):
        time.sleep(seconds)
        return seconds, os.getpid()

    with open_pool(2) as pool:
        tasks = ((n, tmp_path / "died") if n == 3 else n for n in range(99))
        assert list(pool.map(square, tasks)) == [n * n for n in range(99)]
        assert (tmp_path / "died").exists()
        assert list(pool.map(square, [])) == []
        abandoned = pool.map(nap, [0, 600])
        next(abandoned)
        abandoned.close()
        naps = list(pool.map(nap, [0.2, 0, 0.1, 0]))
    assert [seconds for seconds, _ in naps] == [0.2, 0, 0.1, 0]
    assert not any(is_alive(pid) for _, pid in naps)


def test_map_passes_on_errors_and_warnings():
    def check(task):
        import warnings

        warnings.warn("mind the gap", CollectorWarning, stacklevel=1)
        if task:
            raise collector.SchemaError("no such column")

    with open_pool(1, retries=1) as pool:
        results = pool.map(check, [False, True])
        with pytest.warns(CollectorWarning, match="mind the gap"):
            assert next(results) is None
        with pytest.raises(collector.SchemaError, match="no such column"):
            next(results)
        with pytest.raises(WorkerError, match="TypeError"):
            list(pool.map(square, ["text"]))
        with pytest.raises(WorkerError, match="2 workers died on task 2"):
            list(pool.map(square, [1, (2, None)]))
