"""Ranks in one process. `tests/test_distributed.py` has real ones.

`released_ranks.json` was written by running this file as a script on release 5671923. Never write
it again.
"""

import json
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from loading import assert_same_batches, fill, starts, take

import collector
from collector import CollectorWarning, Dataset, SequenceLoader, UsageError, transforms
from collector.samplers import Draw, Epoch, Goals

SIZES = [20, 14, 9, 30]


def every_window(sizes):
    return [(mark, row) for mark, rows in enumerate(sizes) for row in range(rows - 1)]


WINDOWS = every_window(SIZES)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return Dataset(fill(tmp_path_factory.mktemp("ranks"), SIZES))


def job(data, ranks, batch_size, state=None, **options):
    options = {"sampler": "epoch", "world_size": ranks, **options}
    loaders = [SequenceLoader(data, batch_size, 2, rank=rank, **options) for rank in range(ranks)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def steps(loaders, count=None):
    """The windows of each step and rank. All ranks must end together."""
    return list(zip(*([starts([b]) for b in take(own, count)] for own in loaders), strict=True))


def windows(steps):
    return [window for step in steps for batch in step for window in batch]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("total", [1, 3, 12, 13, 15, 25])
def test_ranks_get_equally_many_batches(tmp_path, total, drop_last):
    data = Dataset(fill(tmp_path, [total + 1]))
    for ranks, size in [(r, s) for r in (1, 2, 4) for s in (1, 2, 3, 7)]:
        loaders = job(data, ranks, size, sampler=Epoch(drop_last=drop_last))
        for _ in range(2):
            found = steps(loaders)
            assert {len(loader) for loader in loaders} == {len(found)}
            sizes = {len(batch) for step in found for batch in step}
            if drop_last:
                assert sizes <= {size}
                assert len(set(windows(found))) == total - total % (ranks * size)
            else:
                assert sorted(windows(found)) == every_window([total + 1])
                assert max(sizes) <= size
                assert (0 in sizes) == (total // ranks < len(found))


@pytest.mark.parametrize(
    "options",
    [
        {"pad": True, "indices": True, "metadata": ["task"]},
        {"frame_skip": 2, "goals": {"goal": Goals("observ")}},
        {"offsets": {"action": [1, 2]}, "pad": "edge", "transform": transforms.RandomShift()},
        {"transform": [transforms.PreprocessImages(), transforms.ChannelsFirst()]},
        {"transform": [transforms.ShiftActions(), transforms.FrameStack(frames=2)]},
        {"transform": transforms.Transitions()},
        {"transform": transforms.RandomCrop(size=8)},
        {"sampler": type("Subclass", (Epoch,), {})()},
    ],
)
def test_a_rank_without_a_window_gets_an_empty_batch(tmp_path, format, options):
    with collector.Writer(tmp_path, format) as writer:
        rows = {"observ": np.ones((5, 2)), "action": np.zeros((5, 2)), "reward": np.zeros(5)}
        more = {"image": np.ones((5, 20, 20, 3), np.uint8), "note": np.array(["a"] * 5)}
        writer.write(rows | more, metadata={"task": "lift"})
    options = {"sampler": "epoch", "world_size": 8, **options}
    (full,), (empty,) = (SequenceLoader(tmp_path, 4, 3, rank=r, **options) for r in (0, 7))
    assert {name: (v.shape, v.dtype.kind) for name, v in empty.items()} == {
        name: ((0, *v.shape[1:]), v.dtype.kind) for name, v in full.items()
    }


@given(
    jobs=st.lists(st.tuples(*(st.integers(1, n) for n in (6, 9, 6))), min_size=1, max_size=4),
    saver=st.integers(0, 5),
    seed=st.sampled_from([None, 0]),
    shuffle=st.booleans(),
    earlier_passes=st.integers(0, 1),
)
def test_an_epoch_goes_on_from_any_rank_on_any_ranks(
    data, jobs, saver, seed, shuffle, earlier_passes
):
    state, seen, options = None, [], {"seed": seed, "sampler": Epoch(shuffle=shuffle)}
    for ranks, size, count in jobs:
        loaders = job(data, ranks, size, state, **options)
        for _ in range(earlier_passes * (state is None)):
            steps(loaders)
        seen += windows(found := steps(loaders, count))
        state = loaders[saver % ranks].state_dict()
        if len(found) < count:
            break
    else:
        seen += windows(steps(loaders := job(data, 3, 4, state, **options)))
    assert sorted(seen) == WINDOWS
    assert sorted(windows(steps(loaders))) == WINDOWS


def test_a_large_epoch_goes_on_on_other_ranks(tmp_path):
    data, state, seen = Dataset(fill(tmp_path, [30_002])), None, []
    for ranks, size, count in [(6, 500, 2), (4, 999, 3), (1, 5000, 1), (9, 100, None)]:
        loaders = job(data, ranks, size, state, seed=0, columns="observ")
        seen += windows(steps(loaders, count))
        state = loaders[-1].state_dict()
    assert sorted(seen) == every_window([30_002])


@pytest.mark.parametrize("sampler", ["epoch", "uniform", "recent", "around"])
def test_on_the_same_ranks_one_state_gives_each_its_own_batches(data, sampler):
    options = {"sampler": sampler, "transform": lambda batch, rng: batch | {"x": rng.random(1)}}
    loaders = job(data, 3, 4, seed=0, **options)
    steps(loaders, 2)
    resumed = job(data, 3, 4, loaders[1].state_dict(), **options)
    for one, other in zip(resumed, loaders, strict=True):
        assert_same_batches(take(one, 4), take(other, 4))


def test_drop_last_drops_less_than_a_step_of_the_new_ranks(data):
    loaders = job(data, 2, 5, sampler=Epoch(drop_last=True))
    before = steps(loaders, 2)
    after = steps(job(data, 3, 4, loaders[1].state_dict(), sampler=Epoch(drop_last=True)))
    assert [len(batch) for step in after for batch in step] == [4] * 12
    assert len(set(windows(before + after))) == len(WINDOWS) - 1


def test_ranks_stay_in_step_while_episodes_go(tmp_path):
    loaders = job(fill(tmp_path, SIZES), 3, 2, seed=0)
    found = steps(loaders, 2)
    collector.prune(tmp_path, ids=["e0"])
    for loader in loaders:
        loader.refresh()
    found += steps(loaders, 4)
    found += steps(job(tmp_path, 2, 3, loaders[2].state_dict()))
    assert sorted(w for w in windows(found) if w[0]) == [w for w in WINDOWS if w[0]]


def test_unseeded_ranks_agree_on_a_seed_that_is_new_for_each_loader(data):
    first = job(data, 2, 6)
    pickle.loads(pickle.dumps(first[0]))
    SequenceLoader(data, 6, 2, sampler="epoch")  # Only rank 0 validates.
    second = job(data, 2, 6)
    assert first[0].seed == first[1].seed != second[0].seed == second[1].seed
    assert steps(job(data, 2, 6, seed=first[0].seed)) == steps(first) != steps(second)


def test_ranks_with_seeds_of_their_own_need_their_own_states(data):
    def make(rank, size):
        return SequenceLoader(data, size, 2, sampler="epoch", seed=rank, rank=rank, world_size=2)

    loaders, resumed = ([make(rank, size) for rank in range(2)] for size in (4, 7))
    before = steps(loaders, 3)
    with pytest.raises(UsageError, match="give each of 2 ranks the state that it saved"):
        resumed[1].load_state_dict(loaders[0].state_dict())
    for one, other in zip(resumed, loaders, strict=True):
        one.load_state_dict(other.state_dict())
    assert sorted(windows(before + steps(resumed))) == WINDOWS
    resumed[1].load_state_dict(resumed[0].state_dict())  # Between epochs, any state will do.


def test_the_state_of_an_unseeded_worker_is_its_own(data):
    worker = SequenceLoader(data, 4, 2, sampler="epoch").for_worker(0, 2)
    next(worker)
    with pytest.raises(UsageError, match="If each had its own"):
        job(data, 2, 4, worker.state_dict())


@pytest.mark.parametrize("size", [8, 12])
@pytest.mark.parametrize(
    "sampler", ["uniform", "episodes", "recent", "around", "prioritized", "online", "stream"]
)
def test_a_mixture_resumes_on_other_ranks_with_new_batches(data, sampler, size):
    options = {"sampler": sampler, "weights": [1, 3], "indices": True, "seed": 0}
    loaders = job([data, data], 2, 8, **options)
    before = [tuple(batch) for step in steps(loaders, 3) for batch in step]
    resumed = job([data, data], 3, size, loaders[1].state_dict(), **options)
    after = [batch for loader in resumed for batch in take(loader, 2)]
    assert {tuple(np.bincount(b["dataset_index"])) for b in after} == {(size // 4, size * 3 // 4)}
    assert len({*before, *(tuple(starts([batch])) for batch in after)}) == 12


def test_a_stream_goes_on_in_its_own_rank_and_begins_anew_in_others(tmp_path):
    loaders = job(fill(tmp_path, [5000]), 2, 4, sampler="stream", seed=0)
    steps(loaders, 2)
    state = loaders[1].state_dict()
    batches = [next(loader) for loader in job(tmp_path, 3, 4, state, sampler="stream")]
    assert [batch["is_first"][:, 0].sum() for batch in batches] == [4, 0, 4]
    assert_same_batches(batches[1:2], take(loaders[1], 1))
    assert next(job(tmp_path, 2, 5, state, sampler="stream")[1])["is_first"][:, 0].all()


def test_priorities_reach_every_rank(data):
    (loader,) = job(data, 1, 2000, sampler="prioritized", seed=0)
    batch = next(loader)
    loader.update_priorities(batch, 1e9 * (batch["observ"][:, 0, 0] == 2))
    resumed = job(data, 2, 9, loader.state_dict(), sampler="prioritized")
    assert {mark for mark, _ in windows(steps(resumed, 2))} == {2}


def test_new_ranks_divide_the_online_queue(tmp_path):
    loaders = job(fill(tmp_path, [48]), 2, 3, sampler="online", seed=0)
    steps(loaders, 4)
    resumed = job(tmp_path, 3, 2, loaders[0].state_dict(), sampler="online")
    fill(tmp_path, [24], first=1)
    for loader in resumed:
        loader.refresh()
    assert sorted(windows(steps(resumed, 2))) == [(1, row) for row in range(0, 24, 2)]


def test_a_sampler_of_ones_own_gets_its_state_with_a_warning(data):
    class Counting:
        def sample(self, windows, count, rng, state):
            return Draw(np.zeros(count, int), np.full(count, state or 0), None, (state or 0) + 1)

    (loader,) = job(data, 1, 2, sampler=Counting())
    take(loader, 3)
    with pytest.warns(CollectorWarning, match="that it made with batch_size=2"):
        resumed = job(data, 1, 1, loader.state_dict(), sampler=Counting())
    assert steps(resumed, 1) == [([(0, 3)],)]


#: Ranks, batch size, passes and batches before the state. With 17 a batch, rank 0 had one more.
RELEASED = [(1, 4, 0, 3), (2, 4, 1, 3), (2, 4, 0, 9), (4, 17, 0, 1)]


def record(folder):
    made = []
    for ranks, size, passes, count in RELEASED:
        loaders = job(folder, ranks, size, seed=3)
        for _ in range(passes):
            steps(loaders)
        seen = windows(steps(loaders, count))
        states = [loader.state_dict() for loader in loaders]
        made.append({"seen": seen, "states": states, "then": [starts(own) for own in loaders]})
    return made


@pytest.mark.parametrize("case", range(len(RELEASED)))
def test_released_states_resume_on_their_own_ranks_and_on_others(data, case):
    saved = json.loads(Path(__file__).with_name("released_ranks.json").read_text())[case]
    ranks, size, _, _ = RELEASED[case]
    loaders = job(data, ranks, size)
    for loader, state in zip(loaders, saved["states"], strict=True):
        loader.load_state_dict(state)
    found = steps(loaders)
    for rank, then in enumerate(saved["then"]):
        assert [list(window) for step in found for window in step[rank]] == then
    for state in saved["states"]:
        after = windows(steps(job(data, 3, 5, state, seed=3)))
        assert sorted([*map(tuple, saved["seen"]), *after]) == WINDOWS
    if ranks > 1 and found:  # They do not say whether all ranks had one seed.
        with pytest.raises(UsageError, match="seed=3.*pass it here too"):
            job(data, 3, 5, saved["states"][0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        json.dump(record(fill(folder, SIZES)), sys.stdout)
