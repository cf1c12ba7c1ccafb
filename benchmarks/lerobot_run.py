"""One side of lerobot_in_place.py, with Diffusion Policy's window. It prints JSON.

Both sides import PyTorch and give tensors. Memory is the proportional size of all processes.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BATCH = 64
RUN_UP = 4


def our_loader(data: Any, seed: int, **options: Any) -> Any:
    import collector

    observations = [name for name in data.schema if name.startswith("observation.")]
    offsets = dict.fromkeys(observations, (-1, 0)) | {"action": range(16)}
    return collector.SequenceLoader(data, BATCH, offsets=offsets, pad="edge", seed=seed, **options)


def ours(folder: str) -> Iterator[Any]:
    import av  # noqa: F401
    import pyarrow.parquet  # noqa: F401
    import torch

    import collector

    yield
    with our_loader(collector.Dataset(folder), 0) as loader:
        for batch in loader:
            yield {k: v if v.dtype.kind in "UO" else torch.from_numpy(v) for k, v in batch.items()}


def peer(folder: str) -> Iterator[Any]:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset
    from torch.utils.data import DataLoader

    yield
    info = json.loads(Path(folder, "meta/info.json").read_text())
    frames = {name: (-1, 0) for name in info["features"] if name.startswith("observation.")}
    seconds = {
        k: [n / info["fps"] for n in v] for k, v in (frames | {"action": range(-1, 15)}).items()
    }
    data = LeRobotDataset(
        "local/data",
        folder,
        delta_timestamps=seconds,
        video_backend="torchcodec",
        return_uint8=True,
    )
    yield from DataLoader(data, BATCH, shuffle=True, num_workers=len(os.sched_getaffinity(0)))


def processes() -> list[Path]:
    lists = Path("/proc/self/task").glob("*/children")
    children = [child for own in lists for child in own.read_text().split()]
    return [Path("/proc", name) for name in ("self", *children)]


def cpu_seconds() -> float:
    fields = [(own / "stat").read_text().rpartition(")")[2].split() for own in processes()]
    return sum(int(own[11]) + int(own[12]) for own in fields) / os.sysconf("SC_CLK_TCK")


def megabytes() -> float:
    """A batch on its way from a worker is a file in shared memory, which no process has mapped."""
    total, shared = 0, {}
    for process in processes():
        words = (process / "smaps_rollup").read_text().split()
        total += int(words[words.index("Pss:") + 1]) - int(words[words.index("Pss_Shmem:") + 1])
        for descriptor in (process / "fd").iterdir():
            with contextlib.suppress(OSError):
                if os.readlink(descriptor).startswith("/dev/shm/"):
                    status = descriptor.stat()
                    shared[status.st_ino] = status.st_blocks * 512
    return (total * 1024 + sum(shared.values())) / 1e6


def main() -> None:
    side, folder, seconds = sys.argv[1:]
    launched = time.perf_counter()
    batches = {"ours": ours, "peer": peer}[side](folder)
    next(batches)  # The imports.
    found = {"megabytes_after_imports": megabytes()}
    start = time.perf_counter()
    batch = next(batches)
    found["first"], found["first_with_imports"] = (
        time.perf_counter() - t for t in (start, launched)
    )
    for _ in range(RUN_UP):
        batch = next(batches)
    count, start, before = 0, time.perf_counter(), cpu_seconds()
    while not count or time.perf_counter() - start < float(seconds):
        batch, count = next(batches), count + BATCH
    elapsed, spent = time.perf_counter() - start, max(cpu_seconds() - before, 0.01)
    # As when a model is the slower side: it holds a batch, and the loader fills its queue.
    sizes = []
    while len(sizes) < 2 or cpu_seconds() - before > 0.05:
        sizes.append(megabytes())
        before = cpu_seconds()
        time.sleep(1)
    del batch
    found |= {"rate": count / elapsed, "cpu_rate": count / spent, "megabytes": max(sizes)}
    print(json.dumps(found))
    batches.close()


if __name__ == "__main__":
    main()
