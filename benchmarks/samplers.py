"""Every sampler beside "uniform" on pixels, the cost of priorities, and the memory bound.

python benchmarks/samplers.py [--episodes 100] [--only speed priorities memory]
"""

import argparse
import functools
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from common import BATCH, LENGTH, corpus, rates, report, scratch, write

import collector

SAMPLERS = ("uniform", "episodes", "recent", "prioritized", "epoch", "stream")


def training_step(loader: collector.SequenceLoader) -> Callable[[], None]:
    """Take a batch and, as a trainer would, give each of its windows a new priority."""
    rng = np.random.default_rng(0)

    def step() -> None:
        batch = next(loader, None) or next(iter(loader))
        if "priority_key" in batch:
            loader.update_priorities(batch, rng.lognormal(size=len(batch["priority_key"])))

    return step


def speed(folder: Path, seconds: float) -> None:
    for label, cache_bytes in (("no cache", 0), ("in the cache", 2**33)):
        data = collector.Dataset(folder, cache_bytes=cache_bytes)
        for _ in collector.SequenceLoader(
            data, BATCH, LENGTH, sampler=collector.samplers.Epoch(32)
        ):
            pass
        for setting, options in (("one thread", {"threads": 1, "prefetch": 0}), ("defaults", {})):
            make = functools.partial(collector.SequenceLoader, data, BATCH, LENGTH, **options)
            loaders = {name: make(sampler=name, seed=0) for name in SAMPLERS}
            found = rates({name: training_step(each) for name, each in loaders.items()}, seconds)
            uniform = found.pop("uniform")
            report(f"{label}, {setting}: uniform", uniform * BATCH * LENGTH / 1000, "k steps/s")
            for name, rate in found.items():
                report(f"{label}, {setting}: {name} / uniform", rate / uniform, at_least=0.8)
            for loader in loaders.values():
                loader.close()


def priorities(root: Path, seconds: float) -> None:
    steps = {}
    for episodes in (10, 100, 1000):
        episode = {"observ": np.zeros(10_000, np.uint8), "action": np.zeros(10_000, np.uint8)}
        episode["reward"] = np.zeros(10_000, np.float32)
        write(root / str(episodes), [episode] * episodes, "parquet")
        loader = collector.SequenceLoader(
            root / str(episodes), BATCH, 2, sampler="prioritized", columns="observ", seed=0
        )
        steps[f"{episodes * 10_000:,}"] = training_step(loader)
    for rows, rate in rates(steps, seconds).items():
        report(f"prioritized, {rows} rows: one batch and its update", 1e6 / rate, "us")


def peak_bytes() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # Linux carries the parent's peak over into ru_maxrss.
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else 1024 * peak


def sample_in_fresh_process(folder: Path, cache_bytes: int, sampler: str) -> tuple[int, float]:
    """Return the process's peak memory, and how many times over it read the dataset."""
    data = collector.Dataset(folder, cache_bytes=cache_bytes)
    batches, deadline = 0, time.monotonic() + 120
    with collector.SequenceLoader(data, BATCH, LENGTH, sampler=sampler, seed=0) as loader:
        step = training_step(loader)
        # Misses enter the cache only now and then, so it takes several passes to fill and churn.
        while batches * BATCH * LENGTH < 8 * data.steps and time.monotonic() < deadline:
            step()
            batches += 1
    return peak_bytes(), batches * BATCH * LENGTH / data.steps


def memory(folder: Path) -> None:
    data = collector.Dataset(folder)
    decoded = sum(a.nbytes for a in data.read(0, 0, 1).values()) * (data.steps + len(data))
    cache_bytes = decoded // 10
    report("decoded dataset", decoded / 1e6, "MB")
    report("cache_bytes", cache_bytes / 1e6, "MB")
    for sampler in ("uniform", "prioritized", "stream"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak, passes = pool.submit(
                sample_in_fresh_process, folder, cache_bytes, sampler
            ).result()
        what = f"{sampler}, {passes:.0f} passes: whole process's peak - cache_bytes"
        report(what, (peak - cache_bytes) / 1e6, "MB", at_most=200)


def main() -> None:
    parts = ["speed", "priorities", "memory"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=0.5, help="the length of a round")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    with scratch() as root:
        write(root / "walker", corpus("walker", options.episodes), "parquet")
        if "speed" in options.only:
            speed(root / "walker", options.seconds)
        if "priorities" in options.only:
            priorities(root, options.seconds)
        if "memory" in options.only:
            memory(root / "walker")


if __name__ == "__main__":
    main()
