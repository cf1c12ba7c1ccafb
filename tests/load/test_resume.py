import json
import multiprocessing
import pickle

import numpy as np
import pytest
from loading import (
    SAMPLERS,
    assert_as_written,
    assert_same_batches,
    fill,
    marks,
    send_batches,
    starts,
    take,
)
from toys import Counter

import collector
from collector import CollectorWarning, Dataset, SequenceLoader, UsageError
from collector.samplers import Stream

SIZES = [60, 90, 75]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("resume"), SIZES, pixels=True)


def train(loader, count):
    batches = []
    for _ in range(count):
        batches.append(batch := next(loader))
        if "priority_key" in batch:
            loader.update_priorities(batch, batch["reward"].sum(1))
    return batches


@pytest.mark.parametrize("before", [0, 4])
@pytest.mark.parametrize("sampler", [*SAMPLERS, Stream(overlap=2, restart_every=3)], ids=str)
def test_an_unseeded_loader_resumes_exactly_from_json(folder, sampler, before):
    options = {"sampler": sampler, "transform": lambda batch, rng: batch | {"x": rng.random(2)}}
    loader = SequenceLoader(folder, 6, 5, prefetch=3, **options)
    train(loader, before)
    state = json.loads(json.dumps(loader.state_dict()))
    copy = pickle.loads(pickle.dumps(loader))
    expected = train(loader, 8)
    resumed = SequenceLoader(folder, 6, 5, prefetch=1, seed=5, **options)
    train(resumed, 2)
    for other in (resumed, loader):
        other.load_state_dict(state)
    for other in (resumed, loader, copy):
        assert_same_batches(train(other, 8), expected)


def test_an_epoch_resumes_at_its_end_and_into_the_next(folder):
    loader = SequenceLoader(folder, 150, 5, sampler="epoch", columns="observ")
    take(loader, 2)
    resumed = SequenceLoader(folder, 150, 5, sampler="epoch", columns="observ")
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == list(loader) == []
    assert_same_batches(list(resumed), list(loader))


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_episodes_newer_than_the_state_wait_for_a_refresh(tmp_path, sampler):
    loader = SequenceLoader(fill(tmp_path, [50, 60], apart=True), 8, 4, sampler=sampler)
    train(loader, 2)
    state = loader.state_dict()
    fill(tmp_path, [55], first=2)
    collector.compact(tmp_path)
    data = Dataset(tmp_path)
    resumed = SequenceLoader(data, 8, 4, sampler=sampler)
    with pytest.warns(CollectorWarning, match="1 episodes that are newer"):
        resumed.load_state_dict(state)
    assert_same_batches(train(resumed, 3), train(loader, 3))
    data.refresh()
    loader.refresh()
    assert_same_batches(train(resumed, 3), train(loader, 3))
    resumed.restart()
    assert 2 in marks(take(resumed, 30))


def test_an_episode_that_has_grown_resumes_as_it_was(tmp_path):
    with collector.CollectDataset(Counter(30), tmp_path) as env:
        env.reset()
        for step in range(30):
            env.step(1)
            if step == 9:
                env.flush(partial=True)
                loader = SequenceLoader(tmp_path, 50, 4)
    resumed = SequenceLoader(tmp_path, 50, 4)
    resumed.load_state_dict(loader.state_dict())
    assert_same_batches(take(resumed, 2), take(loader, 2))


def test_loading_finds_episodes_that_the_loader_has_not_seen_and_warns_of_lost_ones(tmp_path):
    early = SequenceLoader(fill(tmp_path, [20]), 8, 4, sampler="prioritized")
    loader = SequenceLoader(fill(tmp_path, [20], first=1), 8, 4, sampler="prioritized")
    train(loader, 2)
    state = loader.state_dict()
    early.load_state_dict(state)
    assert_same_batches(train(early, 3), train(loader, 3))
    collector.prune(tmp_path, ids=["e0"])
    late = SequenceLoader(tmp_path, 8, 4, sampler="prioritized")
    with pytest.warns(CollectorWarning, match="no longer has 1 of the state's 2"):
        late.load_state_dict(state)
    assert marks(train(late, 3)) == {1}


def test_a_state_that_does_not_fit_is_refused(folder):
    state = SequenceLoader(folder, 2, 4).state_dict()
    with pytest.raises(UsageError, match="saved with length=4, but this loader has length=5"):
        SequenceLoader(folder, 2, 5).load_state_dict(state)
    with pytest.raises(UsageError, match="saved with sampler=Uniform"):
        SequenceLoader(folder, 2, 4, sampler="epoch").load_state_dict(state)
    with pytest.raises(UsageError, match="takes what"):
        SequenceLoader(folder, 2, 4).load_state_dict({"step": 3})
    with pytest.raises(collector.VersionError, match="newer release"):
        SequenceLoader(folder, 2, 4).load_state_dict(state | {"version": 2})


def in_workers(method, loader, count, shares):
    context = multiprocessing.get_context(method)
    queue = context.Queue()
    workers = [
        context.Process(target=send_batches, args=(loader, count, queue, share)) for share in shares
    ]
    for worker in workers:
        worker.start()
    results = dict(queue.get(timeout=120) for _ in workers)
    for worker in workers:
        worker.join()
    return [results[key] for key in sorted(results)]


def test_forked_workers_read_what_was_written_and_differ(tmp_path, format):
    fill(tmp_path, SIZES, pixels=True, format=format)
    shares = [(index, 4) for index in range(4)]
    with SequenceLoader(tmp_path, 20, 3, seed=0, threads=2) as loader:
        next(loader)
        runs = in_workers("fork", loader, 10, shares)
    assert_as_written(sum(runs, []), SIZES)
    assert len({tuple(starts([batch])) for run in runs for batch in run}) == 40
    for share, run in zip(shares, runs, strict=True):
        again = SequenceLoader(tmp_path, 20, 3, seed=0).for_worker(*share)
        assert_same_batches(take(again, 10), run)


@pytest.mark.parametrize(
    ("method", "sampler"), [("fork", "uniform"), ("fork", "stream"), ("spawn", "uniform")]
)
def test_copies_of_an_unseeded_loader_differ(folder, method, sampler):
    loader = SequenceLoader(folder, 20, 3, sampler=sampler)
    next(loader)
    runs = [*in_workers(method, loader, 1, [None] * 2), take(loader, 1)]
    assert len({tuple(starts(run)[:5]) for run in runs}) == 3


def test_a_copy_of_a_seeded_loader_warns_that_it_repeats(folder):
    loader, twin = (SequenceLoader(folder, 4, 3, seed=0) for _ in range(2))
    loader._after_fork()
    with pytest.warns(CollectorWarning, match="for_worker"):
        assert_same_batches(take(loader, 2), take(twin, 2))


def test_workers_of_ranks_divide_an_epoch(folder):
    found = []
    for rank, workers in enumerate([2, 3]):
        loader = SequenceLoader(folder, 7, 5, sampler="epoch", rank=rank, world_size=2)
        found += [w for index in range(workers) for w in starts(loader.for_worker(index, workers))]
    assert sorted(found) == [(m, s) for m, rows in enumerate(SIZES) for s in range(rows - 4)]


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_pickled_loader_holds_no_data_and_works_elsewhere(tmp_path, format, method):
    data = Dataset(fill(tmp_path, SIZES, pixels=True, format=format))
    loader = SequenceLoader(data, 20, 3, sampler="epoch", seed=0, transform=lambda batch: batch)
    take(loader, 3)
    assert len(pickle.dumps(loader)) < 5000
    (found,) = in_workers(method, loader, 2, [None])
    assert_same_batches(found, take(loader, 2))


def remember(loader, count, known):
    """Write a new value to all rows but the first, and check every batch against `known`."""
    batches = []
    for number in range(count):
        batches.append(batch := next(loader))
        rows = list(zip(batch["episode_id"].ravel(), batch["step"].ravel(), strict=True))
        if known:
            assert batch["latent"].dtype == np.float16
            assert batch["latent"][..., 2].ravel().tolist() == [known.get(r, 0) for r in rows]
            assert batch["written/latent"].ravel().tolist() == [r in known for r in rows]
        later = {name: batch[name][:, 1:] for name in ("episode_id", "step")}
        loader.write_back(later, {"latent": np.full((*later["step"].shape, 3), number + 1, "f2")})
        written = zip(later["episode_id"].ravel(), later["step"].ravel(), strict=True)
        known |= {row: number + 1 for row in written if row[1] >= 0}
    return batches


@pytest.mark.parametrize("options", [{"sampler": Stream(overlap=1)}, {"pad": "both"}], ids=str)
def test_written_values_come_back_at_once_and_are_in_the_state(folder, options):
    def make(prefetch):
        return SequenceLoader(
            folder, 4, 9, indices=True, seed=0, prefetch=prefetch, transform=dict, **options
        )

    before = {file: file.read_bytes() for file in folder.iterdir()}
    loader, known = make(3), {}
    assert_same_batches(remember(loader, 12, known), remember(make(0), 12, {}))
    resumed = make(2)
    resumed.load_state_dict(pickle.loads(pickle.dumps(loader.state_dict())))
    assert_same_batches(remember(resumed, 5, dict(known)), remember(loader, 5, known))
    assert before == {file: file.read_bytes() for file in folder.iterdir()}


def test_written_values_cover_a_stored_column_and_transforms_see_them(tmp_path):
    def doubled(batch):
        return batch | {"double": 2 * batch["reward"]}

    loader = SequenceLoader(fill(tmp_path, [4]), 1, 4, indices=True, transform=doubled)
    batch = {name: values[:, 1:3] for name, values in next(loader).items()}
    loader.write_back(batch, {"reward": np.array([[7, 8]], np.float32)})
    assert next(loader)["double"].tolist() == [[0, 14, 16, 3]]
    assert loader.dataset[0]["reward"].tolist() == [0, 0.5, 1, 1.5]


def test_written_values_follow_their_episode_and_go_with_it(tmp_path):
    loader = SequenceLoader(fill(tmp_path, [4, 4]), 50, 4, indices=True, seed=0)
    old = next(loader)
    loader.write_back(old, {"mark": old["observ"][..., 0] + 10})
    collector.prune(tmp_path, ids=["e0"])
    fill(tmp_path, [4], first=2)
    loader.refresh()
    batch = next(loader)
    np.testing.assert_array_equal(batch["mark"], np.where(batch["observ"][..., 0] == 1, 11, 0))
    loader.write_back(old, {"mark": old["observ"][..., 0] + 10})
    assert [page[0] for page in loader.state_dict()["written"]["mark"]["pages"]] == ["e1"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"latent": np.zeros((2, 3))}, "shape that starts like"),
        ({"reward": np.zeros((2, 4))}, "already hold it as float32"),
        ({"mask": np.zeros((2, 4), bool)}, "the loader sets it"),
        ({"latent": np.full((2, 4), "a")}, "needs numbers"),
        (np.zeros((2, 4)), "takes a dict"),
    ],
)
def test_values_that_do_not_fit_are_refused(folder, values, message):
    loader = SequenceLoader(folder, 2, 4, indices=True)
    with pytest.raises(collector.CollectorError, match=message):
        loader.write_back(next(loader), values)
    assert not any(name.startswith("written/") for name in next(loader))
