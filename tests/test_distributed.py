"""Real `torch.distributed` processes. Each job is started once, and the tests read its results."""

import json
import os
import subprocess
import sys
import warnings
from datetime import timedelta
from itertools import islice
from pathlib import Path

import pytest
from loading import fill, starts

import collector

torch = pytest.importorskip("torch")
DataLoader, distributed = torch.utils.data.DataLoader, torch.distributed
SequenceDataset, WindowDataset = collector.torch.SequenceDataset, collector.torch.WindowDataset

SIZES = [20, 31, 13]
WINDOWS = [[mark, row] for mark, rows in enumerate(SIZES) for row in range(rows - 1)]


def epoch(root, batch_size, **options):
    return SequenceDataset(root / "data", batch_size, 2, sampler="epoch", **options)


def share(root, batch_size, **options):
    place = {"rank": distributed.get_rank(), "world_size": distributed.get_world_size()}
    return epoch(root, batch_size, **place, **options)


def train(batches, count=None):
    """Every step has an all-reduce, which needs all ranks. Returns the windows."""
    model, seen = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)), []
    for batch in islice(batches, count):
        model(batch["observ"].float()).square().mean().backward()
        assert all(weight.grad.isfinite().all() for weight in model.parameters())
        seen += starts([batch])
    return seen


def workers(dataset, count):
    context = "fork" if count else None
    return DataLoader(dataset, None, num_workers=count, multiprocessing_context=context)


def saved(root, name):
    return torch.load(root / name, weights_only=True)


def first_job(root, rank):
    found = {
        f"whole {size} {count}": train(workers(share(root, size), count))
        for size, count in [(10, 0), (10, 2), (1, 0)]
    }
    if rank == 0:
        found["validated"] = starts(workers(epoch(root, 8), 0))
    windows = WindowDataset(root / "data", 2)
    sampler = torch.utils.data.DistributedSampler(windows)
    found["indexed"] = train(DataLoader(windows, 10, sampler=sampler))
    found["uniform"] = train(SequenceDataset(root / "data", 8, 2, seed=0), 1)
    dataset = share(root, 4)
    found["resumed"] = train(workers(dataset, 2), 3)
    if rank == 1:
        torch.save(dataset.state_dict(taken=3), root / "first")
    return found


def second_job(root, rank):
    dataset = share(root, 2)
    dataset.load_state_dict(saved(root, "first"))
    found = {"resumed": train(workers(dataset, 0), 2)}
    if rank == 0:
        torch.save(dataset.state_dict(), root / "second")
    return found


def accelerated_job(root, rank):
    from accelerate import Accelerator

    accelerator, found = Accelerator(cpu=True), {}
    for name, batches in {
        "plain": workers(epoch(root, 4), 0),
        "workers": workers(epoch(root, 4), 2),
        "indexed": DataLoader(WindowDataset(root / "data", 2), 4, shuffle=True),
    }.items():
        gathered = map(accelerator.gather_for_metrics, accelerator.prepare(batches))
        found[name] = starts(gathered)
    dataset = epoch(root, 4)
    found["resumed"] = train(accelerator.prepare(workers(dataset, 0)), 3)
    if accelerator.is_main_process:
        torch.save(dataset.state_dict(taken=3 * accelerator.num_processes), root / "accelerated")
    return found


def run(job, root, ranks):
    folder = Path(__file__).parent
    paths = os.pathsep.join([str(folder), str(folder.parent)])
    settings = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    settings |= {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
    settings |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(ranks))
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, job.__name__, root],
            env=os.environ | settings | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
        )
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()
    return [json.loads((root / f"{job.__name__}{rank}").read_text()) for rank in range(ranks)]


def together(results, name):
    return sorted(window for own in results for window in own[name])


def rest(root, name):
    dataset = epoch(root, 7)
    dataset.load_state_dict(saved(root, name))
    return [list(window) for window in starts(dataset)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("distributed") / "data", SIZES).parent


def test_ranks_train_in_step_and_resume_twice_in_one_epoch(root):
    first = run(first_job, root, 2)
    for name in ("whole 10 0", "whole 10 2", "whole 1 0"):
        assert together(first, name) == WINDOWS, name
    assert sorted(first[0]["validated"]) == WINDOWS
    assert first[0]["uniform"] != first[1]["uniform"]
    indexed = together(first, "indexed")  # DistributedSampler repeats one, to make them even.
    assert len(indexed) == len(WINDOWS) + 1 and all(window in indexed for window in WINDOWS)
    seen = together(first + run(second_job, root, 3), "resumed")
    assert len(seen) == 36 and sorted(seen + rest(root, "second")) == WINDOWS


def test_accelerate_serves_every_window_once_and_resumes(root):
    pytest.importorskip("accelerate")
    results = run(accelerated_job, root, 2)
    for name in ("plain", "workers", "indexed"):
        assert sorted(results[0][name]) == WINDOWS, name
    assert sorted(together(results, "resumed") + rest(root, "accelerated")) == WINDOWS


if __name__ == "__main__":
    warnings.simplefilter("error", collector.CollectorWarning)
    name, folder, number = sys.argv[1], Path(sys.argv[2]), int(os.environ["RANK"])
    distributed.init_process_group(
        "gloo",
        f"file://{folder}/{name}",
        timedelta(seconds=120),
        int(os.environ["WORLD_SIZE"]),
        number,
    )
    (folder / f"{name}{number}").write_text(json.dumps(globals()[name](folder, number)))
    distributed.barrier()
    distributed.destroy_process_group()
