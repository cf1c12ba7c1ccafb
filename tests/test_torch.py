import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
from loading import assert_as_written, assert_same_batches, fill, starts, take

import collector
from collector import CollectorWarning, SequenceLoader, UsageError
from collector.samplers import Epoch

torch = pytest.importorskip("torch")
DataLoader = torch.utils.data.DataLoader
SequenceDataset, WindowDataset = collector.torch.SequenceDataset, collector.torch.WindowDataset

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
SIZES = [20, 31, 12]
WINDOWS = [(mark, start) for mark, rows in enumerate(SIZES) for start in range(rows - 3)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("torch"), SIZES, pixels=True)


def workers(dataset, count, method="fork", **options):
    context = method if count else None
    return DataLoader(dataset, None, num_workers=count, multiprocessing_context=context, **options)


def test_tensors_share_the_batchs_memory_and_keep_it(folder):
    arrays = []
    dataset = SequenceDataset(
        folder, 64, 4, indices=True, prefetch=0, transform=lambda b: arrays.append(b) or b
    )
    batch = next(iter(dataset))
    assert batch["episode_id"] is arrays[0].pop("episode_id")
    for name, array in arrays.pop().items():
        assert batch[name].data_ptr() == array.ctypes.data, name
    del array
    for _ in zip(range(8), dataset, strict=False):
        arrays.clear()
    assert_as_written([batch], SIZES)


def test_views_that_torch_cannot_share_are_copied(folder):
    def views(batch):
        return batch["observ"][:, ::-1], {"same": np.broadcast_to(1.0, (2, 2))}

    backwards, rest = next(iter(SequenceDataset(folder, 2, 4, transform=views)))
    assert (backwards[..., 1].diff() == -1).all() and rest["same"].sum() == 4


@pytest.mark.parametrize(
    ("sampler", "count", "method"),
    [
        ("uniform", 0, None),
        ("uniform", 3, "fork"),
        ("stream", 2, "fork"),
        ("epoch", 3, "fork"),
        ("stream", 2, "spawn"),
    ],
)
def test_any_number_of_workers_gives_the_loaders_batches(folder, sampler, count, method):
    options = {"sampler": sampler, "seed": 0, "transform": lambda b, rng: b | {"x": rng.random(1)}}
    found = take(workers(SequenceDataset(folder, 5, 4, **options), count, method), 20)
    assert_same_batches(found, take(SequenceLoader(folder, 5, 4, **options), 20))
    assert isinstance(found[0]["image"], torch.Tensor)


@pytest.mark.parametrize(("count", "persistent"), [(0, False), (2, False), (2, True)])
def test_each_pass_is_new_and_one_seed_repeats_them_all(folder, count, persistent):
    def passes(sampler, seed, limit):
        dataset = SequenceDataset(folder, 8, 4, sampler=sampler, seed=seed, columns="observ")
        loader = workers(dataset, count, persistent_workers=persistent)
        return [[tuple(starts([batch])) for batch in take(loader, limit)] for _ in range(3)]

    endless = passes("uniform", 0, 4)
    assert len(set(sum(endless, []))) == 12
    assert endless == passes("uniform", 0, 4)
    epochs = [sum(batches, ()) for batches in passes("epoch", None, 99)]
    assert len(set(epochs)) == 3
    assert [sorted(epoch) for epoch in epochs] == [WINDOWS] * 3


def test_an_epoch_has_a_length_and_begins_anew_after_a_break(folder):
    loader = workers(SequenceDataset(folder, 8, 4, sampler="epoch"), 0)
    take(loader, 2)
    assert len(loader) == 7
    assert sorted(starts(loader)) == WINDOWS


def test_an_epoch_is_shared_out_only_when_asked(folder, monkeypatch):
    def served(**options):
        return sorted(starts(SequenceDataset(folder, 8, 4, sampler="epoch", **options)))

    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    assert served(rank=1) == served(world_size=2) == WINDOWS[1::2]
    assert served(world_size=1) == WINDOWS
    with pytest.warns(CollectorWarning, match="Pass rank= and world_size="):
        assert served() == WINDOWS


@pytest.mark.parametrize("taken", [0, 1, 3])
def test_taken_leaves_out_the_batches_that_were_fetched_ahead(tmp_path, taken):
    dataset = SequenceDataset(fill(tmp_path, SIZES), 5, 4, sampler="epoch")
    fetched = take(dataset, taken + 2)
    if taken:
        fill(tmp_path, [9], first=3)
        dataset.loader.refresh()
    resumed = SequenceDataset(tmp_path, 7, 4, sampler="epoch")
    resumed.load_state_dict(dataset.state_dict(taken))
    assert sorted(starts(fetched[:taken]) + starts(resumed)) == WINDOWS


def test_stateful_dataloader_resumes_from_one_ranks_state(folder):
    stateful = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def job(ranks, count, state=None):
        options = {"sampler": "epoch", "seed": 0, "world_size": ranks, "columns": "observ"}
        datasets = [SequenceDataset(folder, 4, 4, rank=r, **options) for r in range(ranks)]
        loaders = [stateful(dataset, None, num_workers=count) for dataset in datasets]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        return loaders

    for count, ranks in [(0, 3), (2, 2)]:
        loaders = job(2, count)
        seen = [window for loader in loaders for window in starts(take(loader, 3))]
        state = loaders[0].state_dict()
        seen += [window for loader in job(ranks, count, state) for window in starts(loader)]
        assert sorted(seen) == WINDOWS
    with pytest.raises(UsageError, match="cannot resume with another world_size"):
        list(job(3, 2, state)[0])


@pytest.mark.parametrize("earlier_passes", [0, 1])
@pytest.mark.parametrize("sampler", ["epoch", "stream"])
def test_a_run_with_workers_resumes_with_another_number(folder, sampler, earlier_passes):
    dataset = SequenceDataset(folder, 5, 4, sampler=sampler, columns="observ")
    for _ in range(earlier_passes):
        take(workers(dataset, 2), 1)
    batches = iter(workers(dataset, 2))
    for _ in range(3):
        next(batches)
    with pytest.raises(UsageError, match="taken="):
        dataset.state_dict()
    state = dataset.state_dict(taken=3)
    expected = [{k: v.numpy() for k, v in next(batches).items()} for _ in range(6)]
    for count in (0, 3):
        resumed = SequenceDataset(folder, 5, 4, sampler=sampler, columns="observ")
        resumed.load_state_dict(state)
        assert_same_batches(take(workers(resumed, count), 6), expected)


def test_priorities_and_written_values_take_tensors_and_survive_torch_save(folder):
    def make(seed=None):
        return SequenceDataset(folder, 16, 4, sampler="prioritized", indices=True, seed=seed)

    dataset = make(seed=0)
    batch = next(iter(workers(dataset, 0)))
    loss = batch["reward"] * torch.ones(1, requires_grad=True)
    dataset.loader.update_priorities(batch, loss.mean(1))
    dataset.loader.write_back(batch, {"loss": loss})
    file = io.BytesIO()
    torch.save(dataset.state_dict(), file)
    resumed = make()
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    batches = take(dataset.loader, 3)
    assert_same_batches(take(resumed, 3), batches)
    assert batches[0]["written/loss"].any() and batches[0]["importance_weight"].min() < 1


@pytest.mark.parametrize(
    "options", [{"sampler": "prioritized"}, {"sampler": "stream", "follow": True}], ids=str
)
def test_what_workers_would_get_wrong_is_refused(folder, options):
    batches = iter(workers(SequenceDataset(folder, 2, 4, **options), 2))
    with pytest.raises(UsageError, match="num_workers=0"):
        next(batches)
    batches._shutdown_workers()


@pytest.mark.parametrize(("count", "method"), [(0, None), (2, "fork"), (1, "spawn")])
def test_window_dataset_has_every_window_once(folder, count, method):
    dataset = WindowDataset(folder, 4, indices=True, transform=lambda batch: batch)
    options = {"shuffle": True, "num_workers": count, "multiprocessing_context": method}
    batches = list(DataLoader(dataset, 8, **options))
    assert sorted(starts(batches)) == WINDOWS
    assert batches[0]["image"].shape == (8, 4, 20, 20, 3)
    assert_as_written(batches, SIZES)


def test_window_dataset_is_the_twin_of_an_ordered_epoch(folder):
    options = {"pad": True, "capacity": 50, "transform": collector.transforms.ChannelsFirst()}
    dataset = WindowDataset(folder, 16, stride=5, **options)
    expected = list(SequenceLoader(folder, 1, 16, sampler=Epoch(5, shuffle=False), **options))
    assert_same_batches([{k: v[None] for k, v in item.items()} for item in dataset], expected)
    assert torch.equal(dataset[-1]["image"], dataset[len(dataset) - 1]["image"])
    with pytest.raises(IndexError, match=f"there are {len(expected)}"):
        dataset[len(expected)]


def test_a_seed_ties_a_windows_noise_to_its_index(folder):
    dataset = WindowDataset(
        folder, 4, seed=0, transform=lambda batch, rng: {"x": rng.random((1, 1))}
    )
    assert dataset[3]["x"] == dataset[3]["x"] != dataset[4]["x"]


def test_a_windows_number_survives_growth_compaction_and_pruning(tmp_path):
    data = collector.Dataset(fill(tmp_path, [5, 5], pixels=True, apart=True), cache_bytes=0)
    dataset = WindowDataset(data, 4)
    fill(tmp_path, [9], first=2, pixels=True)
    collector.compact(tmp_path)
    assert [item["observ"][0].tolist() for item in dataset] == [[0, 0], [0, 1], [1, 0], [1, 1]]
    collector.prune(tmp_path, ids=["e0"])
    data.refresh()
    for copy in (dataset, pickle.loads(pickle.dumps(dataset))):
        assert (len(copy), copy[3]["observ"][0].tolist()) == (4, [1, 1])
        with pytest.raises(collector.NotFoundError, match="e0 is no longer"):
            copy[0]


def test_without_torch_the_error_says_what_to_install():
    script = "import sys, collector.samplers; sys.modules['torch'] = None; import collector.torch"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "MissingDependencyError: collector.torch needs torch" in done.stderr


def test_both_datasets_take_offsets_goals_and_metadata(tmp_path):
    with collector.Writer(tmp_path) as writer:
        note = np.array(["a"] * 99 + ["b" * 200_000], object)
        episode = {"observ": np.arange(100), "action": np.arange(100), "reward": np.zeros(100)}
        writer.write(episode | {"note": note}, metadata={"task": "lift", "level": 3})
    options = {
        "offsets": {"action": [1, 2]},
        "pad": "edge",
        "metadata": ["task", "level"],
        "seed": 0,
    }
    options["goals"] = {"goal": collector.samplers.Goals("observ")}
    windows = WindowDataset(tmp_path, **options)
    assert len(windows) == 99 and isinstance(windows[3]["goal/distance"], torch.Tensor)
    collated = next(iter(DataLoader(pickle.loads(pickle.dumps(windows)), batch_size=8)))
    assert collated["goal/observ"][3] == windows[3]["goal/observ"]
    whole = next(iter(DataLoader(SequenceDataset(tmp_path, 8, **options), None, num_workers=1)))
    for batch in (collated, whole):
        now = batch["observ"][:, 0]
        assert (batch["action"][:, 0] == now + 1).all() and batch["mask/action"].dtype == torch.bool
        assert (batch["goal/observ"] == now + batch["goal/distance"]).all()
        assert list(batch["metadata/task"]) == ["lift"] * 8 and (batch["metadata/level"] == 3).all()
    long = next(iter(DataLoader(WindowDataset(tmp_path, 99), batch_size=2)))
    assert [list(row) for row in long["note"]] == [list(note[at : at + 2]) for at in range(99)]


def test_windows_of_a_lerobot_folder_keep_their_ids_through_pickling(shared):
    data = collector.Dataset(shared / "samples" / "lerobot_v3", columns=["action"])
    windows = WindowDataset(data, offsets={"action": [1, 2]}, pad="edge", indices=True)
    item = pickle.loads(pickle.dumps(windows))[-1]
    assert len(windows) == data.steps and item["episode_id"] == [data.records[-1].id]
    assert item["mask/action"].tolist() == [True, False]
    assert (item["action"].numpy() == data[-1]["action"][-1]).all()
