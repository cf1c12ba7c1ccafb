import multiprocessing
import threading
import warnings

import pytest
from loading import (
    SAMPLERS,
    assert_as_written,
    assert_distribution,
    assert_same_batches,
    fill,
    marks,
    starts,
    take,
    write_slowly,
)
from toys import Counter

import collector
from collector import Dataset, SequenceLoader, UsageError
from collector.formats import opening
from collector.samplers import Stream, Uniform


def test_a_plain_loader_fails_at_once_where_there_is_nothing(tmp_path):
    with pytest.raises(UsageError, match="has no episodes.*timeout="):
        SequenceLoader(tmp_path, 2, 4)
    with pytest.raises(collector.NotFoundError, match="missing"):
        SequenceLoader(tmp_path / "missing", 2, 4)


def test_waiting_ends_with_the_reason_and_can_be_tried_again(tmp_path):
    folder = tmp_path / "later"
    loader = SequenceLoader(folder, 2, 4, timeout=0.05)
    with pytest.raises(collector.TimedOutError, match="timeout=0.05.*later does not exist"):
        next(loader)
    fill(folder, [3])
    with pytest.raises(TimeoutError, match="4 rows.*longest has 3"):
        next(loader)
    fill(folder, [4], first=1)
    with pytest.warns(collector.CollectorWarning, match="Skipping 1 of 2"):
        assert marks([next(loader)]) == {1}


def test_closing_ends_the_wait(tmp_path):
    loader = SequenceLoader(tmp_path, 2, 4, follow=True)
    threading.Timer(0.1, loader.close).start()
    with pytest.raises(UsageError, match="closed"):
        next(loader)


def test_a_loader_follows_a_folder_that_another_process_writes(tmp_path):
    folder = tmp_path / "new"
    writer = multiprocessing.get_context("spawn").Process(target=write_slowly, args=(folder, 6))
    with SequenceLoader(folder, 64, 4, follow=0.01, timeout=99) as loader:
        writer.start()
        batches = [next(loader)]
        writer.join()
        threading.Event().wait(0.02)
        batches += take(loader, 5)
    assert marks(batches) == set(range(6))
    assert_as_written(batches, [8] * 6)


def test_only_a_refresh_shows_new_episodes_and_it_opens_only_their_shards(tmp_path, monkeypatch):
    loader = SequenceLoader(fill(tmp_path, [9] * 3, apart=True), 64, 4, prefetch=3, seed=0)
    next(loader)
    old = {file.name for file in tmp_path.iterdir()}
    fill(tmp_path, [9], first=3)
    assert marks(take(loader, 5)) == {0, 1, 2}
    opened, real = [], opening.open_shard
    monkeypatch.setattr(opening, "open_shard", lambda f, name: opened.append(name) or real(f, name))
    assert loader.refresh() == 1
    assert opened == [file.name for file in tmp_path.iterdir() if file.name not in old]
    assert 3 in marks([next(loader)])


@pytest.mark.parametrize("how", ["loader", "dataset", "follow"])
def test_a_flushed_episode_is_in_the_very_next_batch_also_while_it_runs(tmp_path, format, how):
    with collector.CollectDataset(Counter(50), tmp_path, format=format, flush_seconds=60) as env:
        env.reset()
        env.step(1)
        env.flush(partial=True)
        data = Dataset(tmp_path)
        loader = SequenceLoader(data, 500, 2, prefetch=2, seed=0, follow=how == "follow" and 0)
        for steps in (1, 5, 20, 50):
            while env.unwrapped.t < steps:
                env.step(1)
            env.flush(partial=steps < 50)
            if how != "follow":
                (data if how == "dataset" else loader).refresh()
            batch = next(loader)
            assert set(batch["observ"][:, 1].tolist()) == set(range(1, steps + 1))
            assert (batch["reward"] == 10 * batch["observ"]).all()
            assert batch["is_last"].any() == (steps == 50)


def run(env, steps):
    for _ in range(steps):
        env.step(1)
    env.flush(partial=True)


def test_a_task_that_never_ends_is_streamed_and_prioritized_as_it_grows(tmp_path):
    with collector.CollectDataset(Counter(10**6), tmp_path, format="parquet") as env:
        env.reset()
        run(env, 3)
        data = Dataset(tmp_path)
        stream = SequenceLoader(data, 1, 1, sampler=Stream())
        ends = SequenceLoader(data, 4000, 2, sampler=Uniform(end_weight=9), seed=0)
        ranked = SequenceLoader(data, 4000, 2, sampler="prioritized", capacity=5, seed=0)
        while next(stream)["observ"] != 3:
            pass
        batch = next(ranked)
        ranked.update_priorities(batch, batch["observ"][:, 0] != 2)
        run(env, 3)
        data.refresh()
        batch = next(stream)
        assert (batch["observ"], batch["is_first"]) == (4, False)
        assert_distribution(next(ends)["observ"][:, 0].tolist(), dict.fromkeys(range(6), 1))
        firsts = [first for first in next(ranked)["observ"][:, 0].tolist() if first != 2]
        assert len(firsts) > 3990
        assert_distribution(firsts, dict.fromkeys([1, 3, 4, 5], 1))


def test_episodes_that_run_side_by_side_share_the_capacity(tmp_path):
    with collector.CollectDataset(Counter(10**6), tmp_path, format="parquet") as one:
        with collector.CollectDataset(Counter(10**6), tmp_path, format="parquet") as other:
            for env, steps in ((one, 100), (other, 50)):
                env.reset()
                run(env, steps)
            loader = SequenceLoader(tmp_path, 500, 2, capacity=6, seed=0)
        assert set(next(loader)["observ"][:, 0].tolist()) == {47, 48, 49, 97, 98, 99}


def test_short_episodes_are_reported_again_only_when_there_are_many_more(tmp_path):
    loader = SequenceLoader(fill(tmp_path, [9]), 2, 4, follow=0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for mark in range(1, 6):
            fill(tmp_path, [2], first=mark)
            next(loader)
    assert [str(warning.message).split()[1] for warning in caught] == ["1", "2", "4"]
    assert len(loader.skipped) == 5


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_compaction_changes_no_batch(tmp_path, sampler):
    sizes = [20, 30, 25, 12]
    fill(tmp_path, sizes, pixels=True, apart=True)
    options = {"sampler": sampler, "seed": 0}
    expected = take(SequenceLoader(tmp_path, 4, 4, **options), 12)
    loader = SequenceLoader(Dataset(tmp_path, cache_bytes=0), 4, 4, **options)
    found = take(loader, 3)
    collector.compact(tmp_path)
    assert len(list(tmp_path.glob("*.parquet"))) == 1
    assert_same_batches(found + take(loader, 9), expected)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_loader_outlives_pruning_without_a_refresh(tmp_path, format, sampler):
    sizes = [40, 30, 45]
    fill(tmp_path, sizes, pixels=True, apart=True, format=format)
    loader = SequenceLoader(Dataset(tmp_path, cache_bytes=0), 6, 4, sampler=sampler, seed=0)
    next(loader)
    collector.prune(tmp_path, ids=["e0"])
    batches = take(loader, 10)
    assert_as_written(batches, sizes)
    assert {mark for mark, _ in starts(batches[2:])} == {1, 2}
