"""This checkout beside an earlier commit, on the same files and taking turns.

    python benchmarks/release.py [--commit a786a9e] [--only open sampling]

Each version runs in a process of its own, which uses only the public API. Speeds are by CPU time.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from common import BATCH, LENGTH, corpus, report, scratch, write

import collector

ROOT = Path(__file__).resolve().parents[1]
STORES = {
    "Parquet zstd": ("parquet", "zstd"),
    "Parquet lz4": ("parquet", "lz4"),
    "npz": ("npz", None),
    "HDF5 zstd": ("hdf5", "zstd"),
}


class NamedRows:
    """Names every `step`-th of `LENGTH` consecutive rows."""

    def __init__(self, step: int) -> None:
        self.step = step

    def sample(self, windows: Any, count: int, rng: Any, state: Any) -> Any:
        episode = rng.integers(len(windows), size=count)
        row = rng.integers(windows.rows[episode] - LENGTH)[:, None] + np.arange(
            0, LENGTH, self.step
        )
        return collector.samplers.Draw(np.broadcast_to(episode[:, None], row.shape), row)


def peak_memory() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def opening(path: str) -> list[float]:
    memory, began = peak_memory(), time.process_time()
    data = collector.Dataset(path)
    return [time.process_time() - began, peak_memory() - memory, len(data)]


_calls: dict[str, Callable[[], object]] = {}


def sampling(path: str, size: int, length: int, cache: int, step: int, sampler: str) -> float:
    """CPU seconds a batch."""
    key = repr((path, size, length, cache, step, sampler))
    if key not in _calls:
        data = collector.Dataset(path, cache_bytes=cache)
        options = {"sampler": NamedRows(step) if step else sampler, "threads": 1, "prefetch": 0}
        _calls[key] = collector.SequenceLoader(data, size, length, seed=0, **options).__next__
        for _ in range(200 if cache else 10):
            _calls[key]()
    count, began = 0, time.process_time()
    while (spent := time.process_time() - began) < 0.15:
        _calls[key]()
        count += 1
    return spent / count


def reading(path: str) -> float:
    """CPU seconds to read every episode."""
    began = time.process_time()
    sum(1 for _ in collector.Dataset(path, cache_bytes=0))
    return time.process_time() - began


class Version:
    """A process that has one version of the library, and calls this file's functions."""

    def __init__(self, root: Path) -> None:
        self._process = subprocess.Popen(
            [sys.executable, __file__, "--serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env={**os.environ, "PYTHONPATH": str(root)},
        )

    def __call__(self, *call: Any) -> Any:
        print(json.dumps(call, default=str), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def close(self) -> None:
        self._process.communicate()


def compare_opening(roots: list[Path], tmp: Path, episodes: int) -> None:
    from million import write_short_episodes

    write_short_episodes(tmp / "short", episodes)
    write(tmp / "files", [{"action": [0, 1], "reward": [0.0, 1.0]}] * 2000, "npz")
    for name, what in (("short", f"{episodes:,} episodes"), ("files", "2,000 npz files")):
        rounds = []
        for root in roots * 3:
            version = Version(root)
            rounds.append(version("opening", tmp / name))
            version.close()
        old, new = np.median(rounds[::2], 0), np.median(rounds[1::2], 0)
        many = name == "short"
        report(f"Opening {what}: speed", old[0] / new[0], at_least=4 if many else 0.95)
        if many:
            report(f"Opening {what}: memory", new[1] / old[1], at_most=1 / 3)
        print(
            f"    {old[0]:.2f} s and {old[1] / 1e6:.0f} MB; now {new[0]:.2f} and {new[1] / 1e6:.0f}"
        )


def compare_sampling(roots: list[Path], tmp: Path) -> None:
    versions = [Version(root) for root in roots]

    def compare(what: str, *call: Any) -> float:
        rounds = [[version(*call) for version in versions] for _ in range(7)]
        report(f"{what}: speed", statistics.median(a / b for a, b in rounds), at_least=0.95)
        return statistics.median(new for _, new in rounds)

    for name, (format, compression) in STORES.items():
        write(tmp / name, corpus("walker", 20), format, compression=compression)
        compare(f"{name}, no cache", "sampling", tmp / name, BATCH, LENGTH, 0, 0, "uniform")
    frames = tmp / "Parquet zstd"
    for sampler in ("uniform", "prioritized", "stream"):
        compare(f"In the cache, {sampler}", "sampling", frames, BATCH, LENGTH, 2**30, 0, sampler)
    compare("Reading every episode", "reading", frames)
    every = compare("Every row named", "sampling", frames, BATCH, LENGTH, 0, 1, "")
    second = compare("Every second row named", "sampling", frames, BATCH, LENGTH // 2, 0, 2, "")
    report("Every second row over every row: time", second / every, at_most=1)
    state = [
        {k: v for k, v in episode.items() if k != "image"} for episode in corpus("walker", 1000)
    ]
    write(tmp / "state", state, "parquet")
    for size, length in ((256, 2), (BATCH, LENGTH)):
        compare(
            f"State, {size}x{length}", "sampling", tmp / "state", size, length, 2**30, 0, "uniform"
        )
    compare("Reading every episode of state", "reading", tmp / "state")
    for version in versions:
        version.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="a786a9e")
    parser.add_argument("--only", nargs="+", default=["open", "sampling"])
    parser.add_argument("--thousands", type=int, default=1000, help="of episodes to open")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(globals()[name](*arguments)), flush=True)
        return
    with scratch() as tmp:
        archive = subprocess.check_output(["git", "archive", args.commit, "collector"], cwd=ROOT)
        with tarfile.open(fileobj=BytesIO(archive)) as files:
            files.extractall(tmp / "earlier", filter="data")
        roots = [tmp / "earlier", ROOT]
        if "open" in args.only:
            compare_opening(roots, tmp, args.thousands * 1000)
        if "sampling" in args.only:
            compare_sampling(roots, tmp)


if __name__ == "__main__":
    main()
