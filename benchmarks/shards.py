"""Opening and sampling 1,000 and 10,000 shards, with at most 256 open files."""

import json
import resource
import statistics
import subprocess
import sys
from pathlib import Path

from common import BATCH, LENGTH, corpus, rates, report, scratch, write

import collector

#: Opens a dataset in a new process, so that only the system's file cache carries over.
OPEN = """
import json, os, sys, time, collector
def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
before, start = resident(), time.perf_counter()
data = collector.Dataset(sys.argv[1])
print(json.dumps([time.perf_counter() - start, resident() - before]))
"""


def opening(folder: Path) -> tuple[float, float]:
    command = [sys.executable, "-c", OPEN, str(folder)]
    runs = [json.loads(subprocess.check_output(command)) for _ in range(6)][1:]
    return statistics.median(run[0] for run in runs), statistics.median(run[1] for run in runs)


def run(format: str) -> None:
    episodes = [{k: v[:80] for k, v in episode.items()} for episode in corpus("walker", 10_000)]
    with scratch() as folder:
        opened, loaders = {}, {}
        for count in (1000, 10_000):
            write(folder / str(count), episodes[:count], format, shard_bytes=1)
            opened[count] = opening(folder / str(count))
            data = collector.Dataset(folder / str(count), cache_bytes=0)
            loader = collector.SequenceLoader(data, BATCH, LENGTH, seed=0, threads=1, prefetch=0)
            loaders[str(count)] = loader.__next__
        speed = rates(loaders, seconds=0.5)
    report(f"{format}: second open of 10,000 shards", opened[10_000][0], "s", at_most=1)
    report(f"{format}: open time, 10,000 / 1,000 shards", opened[10_000][0] / opened[1000][0])
    report(f"{format}: memory, 10,000 / 1,000 shards", opened[10_000][1] / opened[1000][1])
    report(f"{format}: memory a shard", opened[10_000][1] / 10_000 / 1000, "kB")
    report(
        f"{format}: sampling, 10,000 / 1,000 shards", speed["10000"] / speed["1000"], at_least=0.7
    )


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    for name in sys.argv[1:] or ["parquet", "hdf5", "npz"]:
        run(name)
