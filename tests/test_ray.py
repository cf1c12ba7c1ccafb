"""Everything that runs on Ray, on one real cluster of two nodes that stays on loopback."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from collecting import (
    WALK,
    Constant,
    assert_replays,
    contents,
    is_alive,
    on_node,
    pids,
    square,
    until,
)
from gymnasium.utils.env_checker import data_equivalence
from toys import assert_same, make_episode

import collector
from collector import CollectorWarning, Dataset, UsageError, WorkerError, collect
from collector.cli.main import main
from collector.dataset.dataset import view_of
from collector.envs import make_vector
from collector.workers import ray_actors as actors
from collector.workers import ray_cluster
from collector.workers.pool import open_pool

ray = pytest.importorskip("ray")
pytest.importorskip("ray.data")
pytestmark = pytest.mark.filterwarnings("ignore:A worker died")

NODE = {"num_cpus": 1, "include_dashboard": False, "resources": ray_cluster.NO_TPUS}


@pytest.fixture(scope="module")
def cluster():
    from ray.cluster_utils import Cluster

    # A short path, since Ray keeps Unix sockets under it.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))
        patch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
        cluster = Cluster()
        try:
            with ray_cluster.loopback_only():
                cluster.add_node(**NODE, no_monitor=True)
                cluster.add_node(**NODE)
            with ray_cluster.connected(cluster.address):
                yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.fixture
def address(cluster):
    until(lambda: ray.available_resources().get("CPU") == 2)
    return cluster.address


def nodes_in(path):
    return {int(episode["node"][1]) for episode in Dataset(path)}


def test_a_killed_actor_changes_nothing(address, tmp_path):
    walk = {"length": 10, "die": ("step", 18), "once": tmp_path / "died"}
    common = {"episodes": 12, "seed": 0, "envs": 2, "part_bytes": 64}
    collect(WALK, tmp_path / "calm", env_options={"length": 10}, **common)
    done = collect(WALK, tmp_path / "run", "parquet", ray=address, env_options=walk, **common)
    assert (done.episodes, done.worker_deaths) == (12, 1)
    assert contents(tmp_path / "run") == contents(tmp_path / "calm")


def test_commands_take_the_flags_even_for_more_workers_than_cpus(address, tmp_path, capsys):
    run, copy, flags = str(tmp_path / "run"), str(tmp_path / "copy"), ["--ray", address]
    assert main(["collect", "CartPole-v1", run, "--episodes", "9", "--workers", "3", *flags]) == 0
    assert main(["convert", run, copy, "--format", "hdf5", *flags]) == 0
    assert main(["verify", copy, *flags]) == 0
    assert "9 episodes" in capsys.readouterr().out.splitlines()[-1]
    assert contents(copy) == contents(run)
    assert_replays(copy, gymnasium.make("CartPole-v1"))


def test_subprocess_environments_start_after_ray_has_run(address):
    make_vector("CartPole-v1", 1, ray=address).close()
    envs = make_vector("CartPole-v1", 2, seed=0, processes=True)
    assert envs.context == "spawn" and envs.reset()[0].shape == (2, 4)
    envs.close()


def test_map_repeats_the_task_of_a_dead_actor(address, tmp_path):
    with open_pool(None, address) as pool:
        assert pool.size == 2
        assert list(pool.map(square, [1, (2, tmp_path / "died"), 3])) == [1, 4, 9]
    assert (tmp_path / "died").exists()


def test_workers_that_never_fit_are_an_error(address, tmp_path, monkeypatch):
    monkeypatch.setattr(actors, "_WARN_SECONDS", 0.1)
    monkeypatch.setattr(actors, "_GIVE_UP_SECONDS", 1.0)
    with (
        pytest.warns(CollectorWarning, match="needs 64 free CPU"),
        pytest.raises(WorkerError, match="started no worker"),
    ):
        collect(WALK, tmp_path, episodes=1, ray=address, ray_options={"num_cpus": 64})


def test_a_second_cluster_is_refused(address):
    with pytest.raises(UsageError, match="is connected to the Ray cluster at"):
        make_vector("CartPole-v1", 1, ray="127.0.0.1:1")


@pytest.mark.parametrize("mode", ["next_step", "same_step", "disabled"])
def test_a_vector_environment_behaves_and_records_as_locally(address, tmp_path, mode):
    def play(name, **where):
        envs = make_vector("CartPole-v1", 2, seed=3, autoreset_mode=mode, max_steps=14, **where)
        assert (envs.seeds, envs.recipe["descriptor"]) == ([6, 7], "CartPole-v1")
        envs.set_attr("gravity", [9.8, 30.0])
        seen = [envs.get_attr("gravity"), envs.metadata["autoreset_mode"].value, envs.spec.id]
        with collector.CollectVectorDataset(envs, tmp_path / name) as recorded:
            outer = gymnasium.wrappers.vector.ClipReward(recorded, 0.0, 0.5)
            seen.append(outer.reset())
            for _ in range(60):
                seen.append(outer.step(envs.action_space.sample()))
                ended = seen[-1][2] | seen[-1][3]
                if mode == "disabled" and ended.any():
                    seen.append(outer.reset(options={"reset_mask": ended}))
            seen.append(outer.reset(seed=1))
        return seen

    assert data_equivalence(play("ray", ray=address), play("local"), exact=True)
    remote, local = Dataset(tmp_path / "ray"), Dataset(tmp_path / "local")
    assert {(r.terminated, r.truncated) for r in remote.records} >= {(True, False), (False, True)}
    for found, expected in zip(remote, local, strict=True):
        assert_same(found, expected)


def test_members_step_together_and_failures_are_errors(address, tmp_path):
    def meet(env):
        class Meeting(gymnasium.Wrapper):
            def step(self, action):  # Ends only once the other member is in its step too.
                (tmp_path / str(os.getpid())).touch()
                until(lambda: len(list(tmp_path.iterdir())) == 2, 30)
                return self.env.step(action)

        return Meeting(env)

    envs = make_vector(WALK, 2, ray=address, wrap=meet, length=9, fail=("step", 2))
    try:
        actions, members = np.zeros((2, 2), np.float32), envs.reset()[1]["pid"].tolist()
        envs.step(actions)
        with pytest.raises(WorkerError, match=r"(?s)the walk is over.*in _count"):
            envs.step(actions)
        with pytest.raises(UsageError, match="Call reset"):
            envs.step(actions)
        os.kill(members[1], 9)
        with pytest.raises(WorkerError, match="actor of environment 1 died"):
            envs.reset()
    finally:
        envs.close()
    until(lambda: not any(map(is_alive, members)))


@pytest.fixture
def episodes(tmp_path):
    """Five episodes in three formats, of which the last is in parts."""
    written = []
    for mark, rows in enumerate([5, 5, 9, 2, 12]):
        words = np.array(["é" * (mark + row) for row in range(rows)])
        written.append(make_episode(rows, mark, side=20) | {"word": words})
    with collector.Writer(tmp_path, "parquet") as writer:
        for episode in written[:3]:
            writer.write(episode)
    with collector.Writer(tmp_path, "npz") as writer:
        writer.write(written[3])
    with collector.Writer(tmp_path, "hdf5", part_bytes=5000, shard_bytes=5000) as writer:
        writer.write(written[4])
    assert len(view_of(Dataset(tmp_path)).index.shard_runs(4)) > 1
    return dict(zip([record.id for record in Dataset(tmp_path).records], written, strict=True))


def columns_of(row, names):
    return {name: np.array(list(row[name])) if name == "word" else row[name] for name in names}


def test_read_episodes_has_a_task_for_each_shard_and_exact_rows(address, tmp_path, episodes):
    data = collector.ray.read_episodes(tmp_path).materialize()
    assert data.num_blocks() == 3
    rows = list(data.iter_rows())
    assert sorted(row["episode_id"] for row in rows) == sorted(episodes)
    for row in rows:
        expected = episodes[row["episode_id"]]
        assert_same(columns_of(row, expected), expected)
        assert row["record/steps"] == len(expected["reward"]) - 1
        assert row["record/total_reward"] == expected["reward"].sum()


def test_a_clipped_and_renamed_view_is_read(address, tmp_path, episodes):
    view = Dataset(Dataset(tmp_path)[:3], rename={"observ": "state"}).clip(lambda record: [[1, 4]])
    rows = collector.ray.read_episodes(view, columns=["state"]).iter_rows()
    assert sorted(row["state"].tolist() for row in rows) == [e["state"].tolist() for e in view]


def test_read_sequences_gives_each_window_even_after_compaction(address, tmp_path, episodes):
    wanted = Dataset(tmp_path).filter(lambda record: record.steps != 8)
    data = collector.ray.read_sequences(wanted, 4, stride=2)
    before = set(tmp_path.iterdir())
    collector.compact(tmp_path)
    assert before - set(tmp_path.iterdir())
    (batch,) = data.iter_batches(batch_size=100)
    assert batch["image"].shape == (7, 4, 20, 20, 3)
    assert sorted(batch["step"]) == [0, 0, 0, 2, 4, 6, 8]
    for index, (key, start) in enumerate(zip(batch["episode_id"], batch["step"], strict=True)):
        expected = {name: rows[start : start + 4] for name, rows in episodes[key].items()}
        found = columns_of({name: batch[name][index] for name in expected}, expected)
        assert found.pop("word").tolist() == expected.pop("word").tolist()
        assert_same(found, expected)
    with pytest.raises(UsageError, match="the longest has 12"):
        collector.ray.read_sequences(tmp_path, 13)


def test_collecting_goes_on_when_a_node_is_lost(cluster, address, tmp_path):
    walk = {"length": 5, "pause": 0.01}
    options = {"env_options": walk, "info_keys": ["pid"], "flush_seconds": 0.3, "policy": on_node}
    with collect(WALK, tmp_path, "hdf5", ray=address, background=True, **options) as run:
        until(lambda: len(nodes_in(tmp_path)) == 2)
        (node,) = cluster.worker_nodes
        cluster.remove_node(node, allow_graceful=False)
        try:
            until(lambda: run.worker_deaths)
            run.set_policy(Constant(0.5))
            until(
                lambda: any(r.metadata["policy"] == "Constant" for r in Dataset(tmp_path).records)
            )
        finally:
            with ray_cluster.loopback_only():
                cluster.add_node(**NODE)
    assert run.steps == Dataset(tmp_path).steps
    assert len(contents(tmp_path)) == len(Dataset(tmp_path))
    until(lambda: not any(map(is_alive, pids(tmp_path))))


LOCAL = """
import ipaddress, sys
import collector, ray, psutil  # Ray brings psutil.
from collector.workers.ray_cluster import connected

def look(done, total):
    if not seen and done:
        seen.extend(psutil.Process().children(recursive=True))
        family = [psutil.Process(), *seen]
        sockets = [c for p in family if p.is_running() for c in p.net_connections()]
        for host, _ in [end for c in sockets for end in (c.laddr, c.raddr) if end]:
            assert ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback, host
        assert len(sockets) > 5
        # It is the API server that asks cloud metadata addresses.
        assert "dashboard" not in ray._private.worker._global_node.all_processes

try:
    with connected(sys.argv[2]):
        sys.exit("connected to nothing")
except collector.WorkerError as error:
    assert "Cannot use the Ray cluster" in str(error)
seen = []
collector.collect("CartPole-v1", sys.argv[1], episodes=4, workers=1, ray="local", progress=look)
assert seen and not ray.is_initialized()
print(*[process.pid for process in seen])
"""


def test_a_local_cluster_stays_on_loopback_and_ends_with_the_call(tmp_path):
    with socket.socket() as closed, tempfile.TemporaryDirectory() as folder:
        closed.bind(("127.0.0.1", 0))
        result = subprocess.run(
            [sys.executable, "-c", LOCAL, tmp_path, f"127.0.0.1:{closed.getsockname()[1]}"],
            env={**os.environ, "RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex(16)},
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert (result.returncode, result.stderr) == (0, "")
        until(lambda: not any(is_alive(int(pid)) for pid in result.stdout.split()))
    assert len(Dataset(tmp_path)) == 4
