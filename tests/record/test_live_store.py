"""A live loader gives the batches that the files will, in memory that `capacity` bounds."""

import pickle
import threading
import time

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from loading import assert_same_batches, fill

import collector
from collector import Dataset, SequenceLoader, StepWriter
from collector.devices import host_copy
from collector.index.newest import newest_steps
from collector.record import step_writer
from collector.storage import paged
from collector.write import live_store


def steps(seed, streams, count, chance=0.15, alignment="into"):
    """Calls of `add`, whose `observ` is the stream and the time."""
    rng, last = np.random.default_rng(seed), np.ones(streams, bool)
    for t in range(count):
        first = last & (alignment == "into")
        last = (rng.random(streams) < chance) & ~first
        observ = np.stack([np.arange(streams), np.full(streams, t)], 1).astype(np.float32)
        rows = {"observ": observ, "action": ~first * (t + 1), "reward": ~first * np.float32(t)}
        rows |= {"next/observ": observ + 0.5} if alignment == "from" else {}
        yield rows | {"terminated": last & (t % 2 == 0), "truncated": last & (t % 2 == 1)}


def contents(data):
    return [
        (r.steps, r.total_reward, r.terminated, r.truncated, dict(r.metadata))
        + tuple(values.tolist() for _, values in sorted(data[at].items()))
        for at, r in sorted(enumerate(data.records), key=lambda pair: pair[1].created)
    ]


def store_of(writer):
    return writer._live.watched[0].store


@given(st.lists(st.tuples(st.integers(0, 9), st.booleans()), max_size=8), st.integers(0, 50))
def test_the_newest_steps_are_those_of_a_plain_loop(episodes, capacity):
    sizes, finished = np.array(episodes, np.int64).reshape(-1, 2).T
    expected, left = sizes.copy(), capacity
    running = range(max([n + 1 for n in np.flatnonzero(finished)], default=0), len(sizes))
    for done, at in enumerate(sorted(running, key=sizes.__getitem__)):
        if sizes[running.start :].sum() > capacity:
            expected[at] = min(sizes[at], left // (len(running) - done))
        left -= expected[at]
    for at in reversed(range(running.start)):
        expected[at] = min(sizes[at], left)
        left -= expected[at]
    assert newest_steps(sizes, finished > 0, capacity).tolist() == expected.tolist()


@given(
    seed=st.integers(0, 99),
    streams=st.sampled_from([1, 3, 40]),
    alignment=st.sampled_from(["into", "from", "into-no-reset"]),
    chance=st.sampled_from([0, 0.2]),
    capacity=st.sampled_from([None, 25, 200]),
    cache_bytes=st.sampled_from([0, 2**12, 2**30]),
    every=st.sampled_from([1, 7]),
)
def test_batches_are_those_of_the_same_rows_in_files(
    tmp_path_factory, seed, streams, alignment, chance, capacity, cache_bytes, every
):
    folder, rng = tmp_path_factory.mktemp("live"), np.random.default_rng(seed)
    options = {"alignment": alignment, "streams": streams, "cache_bytes": cache_bytes}
    with pytest.MonkeyPatch.context() as patch, StepWriter(folder, "parquet", **options) as writer:
        patch.setattr(live_store, "_LEAST_CUT_ROWS", 0)
        patch.setattr(paged, "_MOST_PAGE_ROWS", 2)
        drawing = {"capacity": capacity, "seed": seed, "pad": True, "indices": True, "prefetch": 0}
        loader = SequenceLoader(writer, 32, 3, **drawing)
        for t, rows in enumerate(steps(seed, streams, 50, chance, alignment)):
            writer.add(rows if streams > 1 else {name: v[0] for name, v in rows.items()})
            if t > 2 and t % every == 0:
                number, batch = loader._cursor.number, next(loader)
                if (roll := rng.random()) < 0.1 * every:
                    writer.flush(partial=True)
                    of_files = SequenceLoader(folder, 32, 3, **drawing)
                    of_files._cursor = of_files._cursor._replace(number=number)
                    expected = next(of_files)
                    assert_same_batches([{name: batch[name] for name in expected}], [expected])
                elif roll > 0.9:
                    writer.flush()
        shown = contents(writer.dataset)
        writer.flush(partial=True)
        assert shown == contents(writer.dataset) == contents(Dataset(folder))


@pytest.mark.parametrize("chance", [0, 0.05])
def test_capacity_bounds_the_rows_in_memory_and_the_episodes_looked_at(tmp_path, chance):
    with StepWriter(tmp_path, "parquet", alignment="into", streams=8) as writer:
        loader, sizes = SequenceLoader(writer, 4, 2, capacity=400), []
        calls = list(steps(0, 8, 1000, chance))
        for _ in range(12):
            writer.extend({name: np.stack([rows[name] for rows in calls]) for name in calls[0]})
            next(loader)
            writer.flush(partial=True)
            next(loader)
            sizes.append(store_of(writer).rows.used)
        assert sizes[-1] <= 1.1 * sizes[3] and writer.dataset.steps > 80_000
        assert len(collector.dataset.dataset.view_of(loader.dataset).newest(400)) < 60


def test_cache_bytes_bounds_the_published_rows_that_stay(tmp_path):
    with collector.Writer(tmp_path, "parquet", cache_bytes=2**20) as writer:
        loader = SequenceLoader(writer, 16, 2, seed=0)
        for mark in range(20):
            rows = {"action": np.zeros(50), "reward": np.zeros(50)}
            writer.write(rows | {"image": np.full((50, 64, 64), mark, np.uint8)})
            writer.flush()
        assert 2**19 < store_of(writer).rows.nbytes < 1.2 * 2**20
        assert_same_batches([next(loader)], [next(SequenceLoader(tmp_path, 16, 2, seed=0))])


def test_publishing_a_lossy_codec_changes_no_batch(tmp_path):
    pytest.importorskip("simplejpeg")
    image = np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), np.uint8)
    with collector.Writer(tmp_path, "parquet", codecs={"image": "jpeg"}) as writer:
        loader = SequenceLoader(writer, 1, 4)
        writer.write({"image": image, "action": np.zeros(4), "reward": np.zeros(4)})
        writer.flush()
        assert (next(loader)["image"] == image).all()


def test_a_dataset_opened_after_a_partial_flush_counts_each_reward_once(tmp_path):
    with StepWriter(tmp_path, "parquet", alignment="into") as writer:
        rows = np.minimum(np.arange(10.0), 1)
        writer.extend({"observ": rows, "action": rows, "reward": rows, "is_last": rows < 0}, 0)
        writer.flush(partial=True)
        assert writer.dataset.records[0].total_reward == 9
        writer.add({"observ": 1.0, "action": 1.0, "reward": 1.0, "is_last": True})
        assert writer.dataset.records[0].total_reward == 10


def test_a_live_loader_sees_what_others_add_and_prune(tmp_path, monkeypatch):
    monkeypatch.setattr("collector.index.listing.LISTING_SECONDS", 0)
    monkeypatch.setattr("collector.index.listing._LISTING_SHARE", 0)
    with collector.Writer(fill(tmp_path, [9, 9])) as writer:
        loader = SequenceLoader(writer, 256, 2, indices=True)
        ours = writer.write(loader.dataset[0]).id
        writer.flush()
        assert set(next(loader)["episode_id"].flat) == {"e0", "e1", ours}
        collector.prune(fill(tmp_path, [9], first=2), ids=["e0", ours])
        assert set(next(loader)["episode_id"].flat) == {"e1", "e2"}


def test_a_reader_beside_eviction_gets_right_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(paged, "_MOST_PAGE_ROWS", 2)
    options = {"alignment": "into", "streams": 4, "flush_seconds": 0.002, "cache_bytes": 2**11}
    with StepWriter(tmp_path, "parquet", **options) as writer:
        loader = SequenceLoader(writer, 64, 2, prefetch=2)

        def write():
            for rows in steps(0, 4, 400):
                writer.add(rows)
                time.sleep(0.0005)

        (thread := threading.Thread(target=write)).start()
        while thread.is_alive():
            batch = next(loader)
            assert (np.diff(batch["observ"], axis=1) == [0, 1]).all()
            assert (batch["action"][:, 1] == batch["observ"][:, 1, 1] + 1).all()


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_live_rows_are_gathered_on_the_device(tmp_path, library):
    module = pytest.importorskip(library)
    device = "cpu" if library == "torch" else module.devices("cpu")[0]
    with StepWriter(tmp_path, "parquet", alignment="into", streams=4) as writer:
        options = {"capacity": 60, "seed": 0, "pad": "both"}
        there = SequenceLoader(writer, 16, 2, device=device, device_bytes=2**20, **options)
        here = SequenceLoader(writer, 16, 2, **options)
        for t, rows in enumerate(steps(0, 4, 150)):
            writer.add(rows)
            if t % 20 == 19:
                writer.flush()
            if t % 3 == 2:
                found, expected = next(there), next(here)
                assert all((np.asarray(found[name]) == expected[name]).all() for name in expected)
        assert "observ" in there._machine._on_device[0].names()


def test_a_large_rollout_is_sorted_in_the_background_from_a_copy(tmp_path, monkeypatch):
    calls = list(steps(0, 5, 60, alignment="from"))
    for name, limit in (("later", 0), ("at once", 2**30)):
        monkeypatch.setattr(step_writer, "_COPIED_BYTES", limit)
        with StepWriter(tmp_path / name, "parquet", alignment="from", streams=5) as writer:
            for at in range(0, 60, 10):
                rollout = {k: np.stack([rows[k] for rows in calls[at : at + 10]]) for k in calls[0]}
                writer.extend(rollout)
                for values in rollout.values():
                    values[...] = 0
                if at == 30:
                    writer.tag(halfway=True)
                    assert writer.dataset.steps >= 195
            with pytest.raises(collector.SchemaError, match="only some calls"):
                writer.extend(rollout | {"other": rollout["reward"]})
            assert bool(writer._log.intake._pool._threads) == (name == "later")
    later, at_once = (contents(Dataset(tmp_path / name)) for name in ("later", "at once"))
    assert sorted(later, key=repr) == sorted(at_once, key=repr)


@pytest.fixture
def slow_gpu(monkeypatch):
    """Tensors pass for a GPU's, whose copies arrive only once the event that is returned is set."""
    torch, done, result = pytest.importorskip("torch"), threading.Event(), host_copy.HostCopy.result
    monkeypatch.setattr(host_copy, "is_on_gpu", lambda value: isinstance(value, torch.Tensor))
    monkeypatch.setattr(host_copy.HostCopy, "result", lambda self: done.wait(60) and result(self))
    return torch, done


def test_add_does_not_wait_for_the_gpu(tmp_path, slow_gpu):
    torch, done = slow_gpu
    for name, convert in (("gpu", torch.tensor), ("host", np.array)):
        with StepWriter(tmp_path / name, "parquet", alignment="from", streams=3) as writer:
            for rows in steps(0, 3, 30, alignment="from"):
                writer.add(given := {key: convert(values) for key, values in rows.items()})
                given["observ"][...] = -1
            assert len(writer._log.intake.pending) == (29 if name == "gpu" else 0)
            done.set()
    assert contents(Dataset(tmp_path / "gpu")) == contents(Dataset(tmp_path / "host"))


def test_rows_from_a_gpu_that_are_refused_later_leave_no_gap(tmp_path, slow_gpu):
    torch, done = slow_gpu
    done.set()
    with StepWriter(tmp_path, "parquet", alignment="into") as writer:
        for t, last in enumerate([0, 0, 0, 7]):
            row = {"observ": t, "action": t, "reward": 0.0, "is_last": last}
            writer.add({name: torch.tensor(value) for name, value in row.items()})
        with pytest.raises(collector.SchemaError, match="is_last"):
            writer.flush()
    assert [episode["observ"].tolist() for episode in Dataset(tmp_path)] == [[0, 1, 2]]


def test_a_recorded_simulator_does_not_wait_for_the_gpu(tmp_path, slow_gpu):
    torch, done = slow_gpu

    class Simulator:
        num_envs, metadata = 3, {}
        single_observation_space = single_action_space = gymnasium.spaces.Box(-99, 99, (1,))

        def reset(self, **_):
            self.t = torch.zeros(3, 1)
            return self.t, {}

        def step(self, actions):
            self.t += 1
            ended = self.t[:, 0] >= torch.tensor([3, 4, 50])
            info = {"final_obs": self.t.clone(), "_final_obs": ended, "cost": actions[:, 0] * 2}
            self.t[ended] = 0
            return self.t, actions[:, 0], ended, torch.zeros(3, dtype=bool), info

        def close(self):
            pass

    for name, seconds in (("later", 60), ("at once", 0)):
        options = {"info_keys": ["cost"], "flush_seconds": seconds}
        with collector.CollectVectorDataset(Simulator(), tmp_path / name, **options) as envs:
            envs.reset()
            for t in range(12):
                envs.step(torch.full((3, 1), float(t)))
            assert len(envs._log.intake.pending) == (11 if seconds else 0)
            done.set()
            envs.tag(last=True)
    assert contents(Dataset(tmp_path / "later")) == contents(Dataset(tmp_path / "at once"))
    assert pickle.loads(pickle.dumps(envs._log.intake)).error is None
