"""Conversion speed and memory: `python benchmarks/convert.py [speed] [memory] [--gigabytes N]`."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import common
import h5py
import numpy as np

import collector

# A process of its own, whose peak is read from /proc: `ru_maxrss` would include its parent's.
_MEASURED = """
import json, re, sys, time
import collector
convert = collector.convert
wall, cpu = time.perf_counter(), time.process_time()
convert(*sys.argv[1:])
wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(json.dumps([peak, wall, cpu]))
"""


def save_episodes(folder: Path, task: str, count: int) -> None:
    """`savez_compressed` files, of which the repeats are links."""
    folder.mkdir()
    saved: dict[int, Path] = {}
    for index, episode in enumerate(common.corpus(task, count)):
        path = folder / f"20250101T000000-{index:032x}.npz"
        if id(episode) in saved:
            path.hardlink_to(saved[id(episode)])
        else:
            np.savez_compressed(saved.setdefault(id(episode), path), **episode)


def save_flat(path: Path, count: int) -> None:
    """D4RL's layout, with frames as observations."""
    episodes = common.corpus("walker", count)
    rows = sum(len(episode["reward"]) - 1 for episode in episodes)
    with h5py.File(path, "w") as file:
        for name, key in (("observations", "image"), ("actions", "action"), ("rewards", "reward")):
            like, row = episodes[0][key], 0
            dataset = file.create_dataset(name, (rows, *like.shape[1:]), like.dtype)
            for episode in episodes:
                values = episode[key][:-1] if key == "image" else episode[key][1:]
                dataset[row : row + len(values)] = values
                row += len(values)
        ends = np.cumsum([len(episode["reward"]) - 1 for episode in episodes]) - 1
        file["terminals"] = np.isin(np.arange(rows), ends)


def timed(function: Callable[[], object]) -> tuple[float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    function()
    return time.perf_counter() - wall, time.process_time() - cpu


def speed(task: str, rounds: int = 3) -> None:
    with common.scratch() as root:
        save_episodes(root / "source", task, 100)

        def load() -> None:
            for path in (root / "source").iterdir():
                with np.load(path) as file:
                    dict(file)

        ratios, cpu_ratios, cores = [], [], []
        for _ in range(rounds):
            reading = timed(load)
            converting = timed(lambda: collector.convert(root / "source", root / "out", "parquet"))
            shutil.rmtree(root / "out")
            ratios.append(converting[0] / reading[0])
            cpu_ratios.append(converting[1] / reading[1])
            cores.append(converting[1] / converting[0])
    what = f"{task}: npz to Parquet"
    common.report(f"{what}, time over np.load's", statistics.median(ratios), at_most=1.5)
    common.report(f"{what}, CPU time over np.load's", statistics.median(cpu_ratios))
    common.report(f"{what}, cores in use", statistics.median(cores), "cores")


def memory(gigabytes: float) -> None:
    """Sizes are of decoded rows. Each source is also converted at a tenth of its size."""
    size = sum(column.nbytes for column in common.corpus("walker", 1)[0].values())
    count = max(10, round(gigabytes * 1e8 / size) * 10)
    cases: list[tuple[str, Callable[[Path, int], None], str]] = [
        ("npz episodes", lambda path, n: save_episodes(path, "walker", n), "parquet"),
        ("flat HDF5", save_flat, "parquet"),
        ("flat HDF5", save_flat, "hdf5"),
        ("flat HDF5", save_flat, "npz"),
    ]
    for name, save, format in cases:
        runs = []
        for episodes in (count // 10, count):
            with common.scratch() as root:
                save(root / "source", episodes)
                words = [sys.executable, "-c", _MEASURED, root / "source", root / "out", format]
                runs.append(json.loads(subprocess.check_output(words)))
        what = f"{count * size / 1e9:.1f} GB, {name} to {format}"
        common.report(f"{what}: peak memory", runs[1][0] / 1e6, "MB", at_most=500)
        common.report(f"{what}: CPU time over a tenth's", runs[1][2] / runs[0][2])
        common.report(f"{what}: cores in use", runs[1][2] / runs[1][1], "cores")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "memory"], help="speed, memory")
    parser.add_argument("--gigabytes", type=float, default=10, help="the source's size for memory")
    args = parser.parse_args()
    if "speed" in args.parts:
        for task in ("walker", "mspacman"):
            speed(task)
    if "memory" in args.parts:
        memory(args.gigabytes)


if __name__ == "__main__":
    main()
