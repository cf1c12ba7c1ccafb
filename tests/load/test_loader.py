import gc
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
from loading import SAMPLERS, assert_as_written, assert_same_batches, episode, fill, marks, take

import collector
from collector import Dataset, SequenceLoader, UsageError
from collector.dataset.dataset import view_of

SIZES = [9, 40, 17, 25]


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """The same episodes, stored in four ways."""
    root = tmp_path_factory.mktemp("layouts")
    return [
        fill(root / "whole", SIZES, pixels=True),
        fill(root / "npz", SIZES, pixels=True, format="npz", block_rows=3),
        fill(root / "apart", SIZES, pixels=True, format="hdf5", apart=True),
        fill(root / "parts", SIZES, pixels=True, apart=True, part_bytes=9000, block_rows=4),
    ]


def noise(batch, rng):
    return {**batch, "noise": rng.random(3)}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_batches_depend_on_no_format_cache_threads_or_prefetch(layouts, sampler):
    runs = []
    settings = [(0, 1, 0), (10**9, 2, 3), (20_000, 3, 0), (0, 1, None)]
    for folder, (cache, threads, prefetch) in zip(layouts, settings, strict=True):
        data = Dataset(folder, cache_bytes=cache)
        options = {"threads": threads, "prefetch": prefetch, "transform": noise, "indices": True}
        with SequenceLoader(data, 5, 8, sampler=sampler, seed=3, **options) as loader:
            runs.append(take(loader, 8))
    for run in runs[1:]:
        assert_same_batches(run, runs[0])
    assert_as_written(runs[0], SIZES)
    assert len({batch["noise"][0] for batch in runs[0]}) == 8
    for batch in runs[0]:
        np.testing.assert_array_equal(batch["step"], batch["observ"][..., 1])
        assert (batch["episode_id"] == np.char.add("e", batch["observ"][..., 0].astype(str))).all()


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_seeds_and_ranks_give_different_batches(layouts, sampler):
    settings = [{"seed": 0}, {"seed": 1}, {"seed": 2**70}, {"seed": 0, "rank": 1}, {}, {}]
    loaders = [
        SequenceLoader(layouts[0], 9, 4, sampler=sampler, world_size=2, transform=noise, **options)
        for options in settings
    ]
    batches = [next(loader) for loader in loaders]
    assert len({batch["observ"].tobytes() for batch in batches}) == len(settings)
    assert len({batch["noise"][0] for batch in batches}) == len(settings)


def test_batches_do_not_depend_on_the_order_in_which_episodes_were_found(tmp_path):
    fill(tmp_path / "early", [9, 12])
    data = Dataset(fill(tmp_path / "late", [15], first=2))
    for file in (tmp_path / "early").iterdir():
        file.rename(tmp_path / "late" / file.name)
    data.refresh()
    assert [record.id for record in data.records] == ["e2", "e0", "e1"]
    found, expected = (SequenceLoader(d, 8, 4, seed=0) for d in (data, tmp_path / "late"))
    assert_same_batches(take(found, 3), take(expected, 3))


def test_the_caller_owns_its_batches(layouts):
    loader, twin = (SequenceLoader(layouts[0], 32, 8, seed=0, indices=True) for _ in range(2))
    for _ in range(6):
        next(twin)
        for values in next(loader).values():
            assert values.flags.c_contiguous
            values[...] = np.zeros((), values.dtype)
    kept = take(loader, 8)
    assert_same_batches(kept, take(twin, 8))
    assert_as_written(kept, SIZES)


def test_columns_come_as_asked_and_text_is_read(tmp_path):
    with collector.Writer(tmp_path) as writer:
        writer.write({**episode(3, 0), "task": np.array(["a", "bb", "ccc"])})
    batch = next(SequenceLoader(tmp_path, 1, 4, pad=True, columns=["task", "reward"]))
    assert list(batch) == ["task", "reward", "mask"]
    assert batch["task"].tolist() == [["a", "bb", "ccc", ""]]
    with pytest.raises(collector.SchemaError, match="no column 'image'.*observ"):
        SequenceLoader(Dataset(tmp_path), 1, 2, columns=["image"])


def test_real_dreamer_episodes_give_planets_batches(shared):
    data = Dataset(shared / "corpus" / "walker")
    with SequenceLoader(data, 50, 50, sampler="episodes", indices=True) as loader:
        batch = next(loader)
    assert batch["image"].shape == (50, 50, 64, 64, 3)
    index = [record.id for record in data.records].index(batch["episode_id"][7, 0])
    np.testing.assert_array_equal(batch["image"][7], data[index]["image"][batch["step"][7]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be"),
        ({"length": 2.5}, "length must be"),
        ({"sampler": "random"}, "sampler must be one of 'uniform'"),
        ({"sampler": collector.samplers.Epoch}, "sampler must be"),
        ({"sampler": collector.samplers.Stream(overlap=4)}, "overlap must be below length=4"),
        ({"seed": -1}, "seed must be"),
        ({"pad": "left"}, "pad must be"),
        ({"capacity": 2}, "longest within capacity=2 has 3"),
        ({"rank": 2, "world_size": 2}, "rank must be below world_size=2"),
        ({"weights": [1, 2]}, "one number for each of the 1 datasets"),
        ({"threads": 0}, "threads must be"),
        ({"follow": "yes"}, "follow must be"),
        ({"timeout": -1}, "timeout must be"),
        ({"transform": "normalize"}, "transform must be"),
        ({"transform": collector.transforms.ShiftActions}, "pass an instance"),
    ],
)
def test_bad_arguments_are_refused_at_once(layouts, options, message):
    with pytest.raises(UsageError, match=message):
        SequenceLoader(layouts[0], **{"batch_size": 2, "length": 4, **options})


def test_calls_that_need_an_option_name_it(layouts):
    loader = SequenceLoader(layouts[0], 2, 4)
    batch = next(loader)
    with pytest.raises(UsageError, match='sampler="prioritized"'):
        loader.update_priorities(batch, [1, 1])
    with pytest.raises(UsageError, match="indices=True"):
        loader.write_back(batch, {"latent": batch["reward"]})
    with pytest.raises(TypeError, match="epoch"):
        len(loader)
    with pytest.raises(UsageError, match="takes no weights"):
        SequenceLoader(layouts[:2], 2, 4, weights=[1, 1], sampler="epoch")
    loader.close()
    with pytest.raises(UsageError, match="is closed"):
        next(loader)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_failed_transform_raises_in_next_and_loses_no_batch(layouts, prefetch):
    expected = take(SequenceLoader(layouts[0], 4, 4, seed=0), 3)
    failures = [KeyError("mine")]

    def fragile(batch):
        if np.array_equal(batch["observ"], expected[1]["observ"]) and failures:
            raise failures.pop()
        return batch

    loader = SequenceLoader(layouts[0], 4, 4, seed=0, prefetch=prefetch, transform=fragile)
    first = next(loader)
    with pytest.raises(KeyError, match="mine"):
        next(loader)
    assert_same_batches([first, *take(loader, 2)], expected)


def test_a_transform_cannot_end_the_loop_by_accident(layouts):
    with pytest.raises(UsageError, match="returned None"):
        next(SequenceLoader(layouts[0], 2, 4, transform=lambda batch: None))
    with pytest.raises(UsageError, match="raised StopIteration"):
        next(SequenceLoader(layouts[0], 2, 4, transform=lambda batch: next(iter([]))))


def test_prefetching_works_ahead_and_0_does_not(layouts):
    threads, made = [], threading.Semaphore(0)

    def note(batch):
        threads.append(threading.current_thread())
        made.release()
        return batch

    with SequenceLoader(layouts[0], 2, 4, prefetch=3, transform=note) as loader:
        next(loader)
        assert all(made.acquire(timeout=30) for _ in range(4))
    assert len(threads) == 4 and threading.current_thread() not in threads
    threads.clear()
    next(SequenceLoader(layouts[0], 2, 4, prefetch=0, transform=note))
    assert threads == [threading.current_thread()]


def test_cheap_batches_start_no_thread(tmp_path):
    loader = SequenceLoader(fill(tmp_path, [50]), 256, 2)
    next(loader)
    loader._machine._pool.close()
    before = set(threading.enumerate())
    take(loader, 5)
    assert set(threading.enumerate()) <= before


def test_an_object_store_gets_many_requests_at_once(layouts, tmp_path, monkeypatch):
    url = fill(f"memory://{tmp_path.name}", SIZES, pixels=True, apart=True)
    data = Dataset(url, cache_bytes=0)
    folder = view_of(data).catalog.sources[0].folder
    waiting, enough, real = [], threading.Event(), folder.read

    def held_back(*arguments):
        waiting.append(None)
        if len(waiting) >= 6:  # One batch makes a request for each of 4 shards at most.
            enough.set()
        assert enough.wait(30)
        return real(*arguments)

    monkeypatch.setattr(folder, "read", held_back)
    with SequenceLoader(data, 8, 8, columns="image", seed=0) as loader:
        local = SequenceLoader(layouts[0], 8, 8, columns="image", seed=0)
        assert_same_batches(take(loader, 3), take(local, 3))


def test_a_dropped_loader_is_freed_and_its_threads_end(layouts):
    before = set(threading.enumerate())
    loader = SequenceLoader(layouts[0], 8, 8, prefetch=4, threads=3)
    next(loader)
    started, reference = set(threading.enumerate()) - before, weakref.ref(loader)
    gc.disable()
    try:
        del loader
        assert reference() is None
        for thread in started:
            thread.join(30)
    finally:
        gc.enable()
    assert started and not any(thread.is_alive() for thread in started)


def test_an_open_loader_lets_the_program_end_quietly(layouts):
    script = (
        "import collector, sys, threading\n"
        "loader = collector.SequenceLoader(sys.argv[1], 8, 8, prefetch=8, threads=2)\n"
        "next(loader)\n"
        "def train():\n"
        "    threading.main_thread().join()\n"
        "    print(len([next(loader) for _ in range(20)]))\n"
        "threading.Thread(target=train).start()\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, layouts[0]], capture_output=True, timeout=99
    )
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, b"20", b"")


def test_threads_can_share_a_loader(layouts):
    loader, twin = (SequenceLoader(layouts[0], 4, 4, seed=0) for _ in range(2))
    found = []
    threads = [threading.Thread(target=lambda: found.extend(take(loader, 20))) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(b["observ"].tobytes() for b in found) == sorted(
        b["observ"].tobytes() for b in take(twin, 60)
    )


def test_a_damaged_shard_raises_or_is_skipped_by_choice(tmp_path, format):
    fill(tmp_path, [30], pixels=True, format=format)
    (bad,) = tmp_path.iterdir()
    fill(tmp_path, [30], first=1, pixels=True, format=format)
    content = bytearray(bad.read_bytes())
    content[len(content) // 2] ^= 1
    bad.write_bytes(content)
    with pytest.raises(collector.CorruptShardError, match=bad.name):
        take(SequenceLoader(tmp_path, 8, 30, seed=0), 3)
    with pytest.warns(collector.CollectorWarning, match=bad.name):
        batches = take(SequenceLoader(Dataset(tmp_path, on_error="skip"), 8, 30, seed=0), 3)
    assert marks(batches) == {1}


def test_jax_takes_batches_through_a_transform(layouts):
    pytest.importorskip("jax")
    # In a process of its own: JAX's threads would make every later fork unsafe.
    script = (
        "import collector, functools, jax, sys\n"
        "make = functools.partial(collector.SequenceLoader, sampler='prioritized', seed=0)\n"
        "plain = next(make(sys.argv[1], 64, 8))\n"
        "loader = make(sys.argv[1], 64, 8, transform=jax.device_put)\n"
        "first = next(loader)\n"
        "loader.update_priorities(first, jax.jit(lambda b: b['reward'].mean(1))(first))\n"
        "weights = [next(loader)['importance_weight'].min() for _ in range(8)]\n"
        "same = all((first[name] == plain[name]).all() for name in plain)\n"
        "print(isinstance(first['image'], jax.Array), same, max(weights) < 1)\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, layouts[0]], capture_output=True, text=True
    )
    assert done.stdout.split() == ["True"] * 3, done.stderr
