"""Interrupts, outages, and sizes out of proportion."""

import os
import pickle
import random
import signal
import time

import numpy as np
import pytest
from loading import SAMPLERS, assert_as_written, assert_same_batches, fill, marks, take

import collector
from collector import Dataset, SequenceLoader, UsageError
from collector.load import sources
from collector.samplers import Goals


def interrupted(call, seconds):
    """Return what `call` returns, or None if a signal after `seconds` came inside the library."""
    package, armed = os.path.dirname(collector.__file__), [True]

    def interrupt(number, frame):
        while frame and not frame.f_code.co_filename.startswith(package):
            frame = frame.f_back
        if frame and armed:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        return call()
    except KeyboardInterrupt:
        return None
    finally:
        armed.clear()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_ctrl_c_inside_next_changes_no_batch(tmp_path, sampler, prefetch):
    fill(tmp_path, [150, 90, 200], pixels=True, apart=True)
    options = {"sampler": sampler, "seed": 0, "goals": {"goal": Goals("observ")}}
    expected = take(SequenceLoader(tmp_path, 4, 3, **options), 60)
    rng, found, interrupts = random.Random(0), {}, 0
    data = Dataset(tmp_path, cache_bytes=20_000)
    with SequenceLoader(data, 4, 3, prefetch=prefetch, follow=0, **options) as loader:
        while (number := loader.state_dict()["cursor"][0]) < 60:
            batch = interrupted(loader.__next__, 10 ** rng.uniform(-5, -2))
            interrupts += batch is None
            found |= {} if batch is None else {number: batch}
    # A signal that comes as `next` returns loses that batch, as it does with any iterator.
    assert interrupts > 5 and len(found) > 50
    assert_same_batches(list(found.values()), [expected[number] for number in found])


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_leaves_new_episodes_priorities_and_written_values_whole(tmp_path):
    options = {"sampler": "prioritized", "follow": 0, "indices": True, "prefetch": 2}
    rng, loader = random.Random(0), SequenceLoader(fill(tmp_path, [9]), 32, 3, seed=0, **options)

    def train():
        batch = next(loader)
        loader.update_priorities(batch, 1.0 + batch["step"][:, 0])
        loader.write_back(batch, {"copy": batch["observ"]})
        return batch

    for mark in range(1, 25):
        fill(tmp_path, [9], first=mark)
        for _ in range(4):
            interrupted(train, 10 ** rng.uniform(-4.5, -2.3))
    batches = [train() for _ in range(30)]
    loader.close()
    assert marks(batches) == set(range(25))
    assert_as_written(batches, [9] * 25)
    assert all((b["copy"] == b["observ"])[b["written/copy"]].all() for b in batches[1:])


def test_one_slow_listing_does_not_pause_following(tmp_path, monkeypatch):
    now, delays, real = [time.monotonic()], [8.0], Dataset.refresh

    class Clock:
        monotonic = staticmethod(lambda: now[0])

    def refresh(data):
        now[0] += delays.pop() if delays else 0
        return real(data)

    loader = SequenceLoader(fill(tmp_path, [9]), 64, 4, follow=True, seed=0)
    monkeypatch.setattr(sources, "time", Clock)
    monkeypatch.setattr(Dataset, "refresh", refresh)
    loader.refresh()
    fill(tmp_path, [9], first=1)
    now[0] += 1.5
    assert not delays and marks([next(loader)]) == {0, 1}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_loader_that_does_not_follow_outlives_all_that_it_saw(tmp_path, sampler):
    fill(tmp_path, [20, 20], pixels=True)
    loader = SequenceLoader(Dataset(tmp_path, cache_bytes=0), 4, 8, sampler=sampler, prefetch=0)
    next(loader)
    fill(tmp_path, [20], first=2, pixels=True)
    collector.prune(tmp_path, ids=["e0", "e1"])
    next(loader, None)
    assert marks(take(loader, 3)) == {2}


def test_written_values_take_their_own_size(tmp_path):
    loader = SequenceLoader(fill(tmp_path, [5] * 40), 10, 5, sampler="epoch", indices=True)
    for batch in loader:
        loader.write_back(batch, {"latent": np.ones((10, 5, 256), np.float32)})
    assert 1 < len(pickle.dumps(loader.state_dict())) / (40 * 5 * 1024) < 1.1


@pytest.mark.parametrize(
    "sizes, options",
    [
        ((10**9, 4), {}),
        ((4, 10**9), {"pad": True}),
        ((4, 10**30), {}),
        ((4, 10**9), {"sampler": "stream"}),
        ((4, 10**9), {"pad": "both", "frame_skip": 2}),
        ((10**6,), {"offsets": {"action": range(1000)}, "pad": "edge"}),
        ((4, 4), {"world_size": 10**30, "sampler": "epoch"}),
        ((4, 4), {"capacity": 10**30}),
    ],
)
def test_sizes_that_can_never_fit_are_refused_at_once(tmp_path, sizes, options):
    with pytest.raises(UsageError, match="at most|a batch may have"):
        SequenceLoader(fill(tmp_path, [20]), *sizes, **options)


def test_one_long_text_costs_its_own_size(tmp_path):
    notes = np.array(["a"] * 99 + ["b" * 200_000], object)
    with collector.Writer(tmp_path) as writer:
        writer.write({"note": notes, "action": np.arange(100), "reward": np.zeros(100)})
    for options in ({}, {"pad": "after"}, {"weights": [1, 9]}):
        data = [tmp_path] * len(options.get("weights", "."))
        batch = next(SequenceLoader(data, 40, 50, seed=1, **options))
        assert batch["note"].nbytes < 2**24
        expected = np.where(batch.get("mask", True), notes[batch["action"]], "")
        assert batch["note"].tolist() == expected.tolist()
