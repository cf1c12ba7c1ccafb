"""The costs per episode, per shard and per request that docs/reference/scale.md builds on.

    PATH="$(.ci/seaweedfs):$PATH" python benchmarks/million.py

Opens and samples a million episodes of 20 steps, from a local disk and from S3 behind 20 ms of
latency. Each measurement runs in a new process, so that its memory is its own.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from common import BATCH, corpus, folder_bytes, report, scratch, write
from s3 import Link, s3_server, timed

import collector
from collector.schema.columns import Column
from collector.schema.records import Part, new_id
from collector.storage.locate import locate
from collector.write.chunk import Chunk
from collector.write.publisher import Publisher

ROWS, WINDOW = 21, 16
SHARD_EPISODES = 1000
SMALL_SHARDS = 1500


def write_short_episodes(path: Path, count: int) -> None:
    """CartPole's columns, a shard at a time. `observ` starts with the episode and the row."""
    rng, publisher = np.random.default_rng(0), Publisher(path, "parquet", flush_seconds=3600)
    rows = np.tile(np.arange(ROWS), SHARD_EPISODES)
    model = Part("", 0, 0, ROWS, True, 0, ROWS - 1.0, True, False, None, None, {}, None)
    for first in range(0, count, SHARD_EPISODES):
        numbers, now = range(first, first + SHARD_EPISODES), time.time_ns() // 1000
        observ = rng.normal(size=(len(rows), 4)).astype(np.float32)
        observ[:, 0], observ[:, 1] = np.repeat(numbers, ROWS), rows
        action = ((observ[:, 2] > 0) & (rows > 0)).astype(np.int64)
        arrays = {"observ": observ, "action": action, "reward": (rows > 0).astype(np.float32)}
        columns = [Column(name, values.dtype, values.shape[1:]) for name, values in arrays.items()]
        parts = [model._replace(id=new_id(), created=now + n - first, seed=n) for n in numbers]
        publisher.submit(Chunk(publisher.admit(columns), arrays, parts))
        publisher.flush()
    publisher.close()


class Meter:
    """Seconds, CPU seconds and bytes of peak memory that a block adds."""

    def __enter__(self) -> "Meter":
        self._before = self._now()
        return self

    def __exit__(self, *exception: object) -> None:
        self.seconds, self.cpu, self.memory = self._now() - self._before

    def _now(self) -> np.ndarray:
        status = Path("/proc/self/status")
        if status.exists():  # Linux's ru_maxrss starts at the parent's.
            peak = 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return np.array([time.perf_counter(), time.process_time(), peak])


def open_and_sample(path: Any, options: Any, cache_bytes: int, batches: int) -> dict[str, Any]:
    locate(path, options).is_file("connect")
    found: dict[str, Any] = {}
    with Meter() as found["open"]:
        data = collector.Dataset(path, cache_bytes=cache_bytes, storage_options=options)
    with Meter() as found["refresh"]:
        data.refresh()
    found["episodes"] = len(data)
    if not batches:
        return found
    with Meter() as found["first"]:
        loader = collector.SequenceLoader(data, BATCH, WINDOW, seed=0)
        next(loader)
    with Meter() as found["cold"]:
        for _ in range(batches):
            next(loader)
    with Meter() as found["warm"]:
        for _ in range(batches):
            observ = next(loader)["observ"]
    if np.ptp(observ[..., 0], axis=1).any() or (np.diff(observ[..., 1]) != 1).any():
        raise RuntimeError("A window is not consecutive rows of one episode.")
    loader.close()
    return found


def apart(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def short_episodes(server: s3_server.Server, link: Link, tmp: Path, count: int) -> None:
    folder, url = tmp / "short", f"s3://{s3_server.BUCKET}/short"
    write_short_episodes(folder, count)
    server.upload(folder, url)
    print(f"{count:,} episodes in {count // SHARD_EPISODES:,} shards")
    report("stored", folder_bytes(folder) / 1e6, "MB")
    for label, path, options, cache_bytes, batches in [
        ("disk", folder, None, 2**30, 1000),
        ("S3", url, link.options, 2**30, 1000),
        ("S3, light columns not resident", url, link.options, 0, 150),
    ]:
        with link.counting() as spent:
            found = apart(open_and_sample, path, options, cache_bytes, batches)
        if found["episodes"] != count:
            raise RuntimeError(f"Opened {found['episodes']} episodes of {count}.")
        if cache_bytes:
            report(f"{label}: opening", found["open"].seconds, "s")
            report(f"{label}: opening, CPU an episode", found["open"].cpu / count * 1e6, "us")
            report(f"{label}: opening, memory an episode", found["open"].memory / count, "bytes")
            report(f"{label}: refresh with nothing new", found["refresh"].seconds, "s")
            report(f"{label}: first batch", found["first"].seconds, "s")
            report(f"{label}: the next {batches} batches", found["cold"].seconds, "s")
        report(f"{label}: then", batches / found["warm"].seconds, "batches/s")
        report(f"{label}: then, CPU a batch", found["warm"].cpu / batches * 1e3, "ms")
        memory = sum(each.memory for each in found.values() if isinstance(each, Meter))
        report(f"{label}: memory in all", memory / 1e6, "MB")
        if options:
            report(f"{label}: requests in all", spent[0], "")


def small_shards(server: s3_server.Server, link: Link) -> None:
    url = f"s3://{s3_server.BUCKET}/small"
    episode = {name: column[:51] for name, column in corpus("walker", 1)[0].items()}
    with collector.Writer(url, "parquet", flush_seconds=0, storage_options=server.options) as out:
        out.write(episode)
        with Meter() as writing:
            for _ in range(SMALL_SHARDS - 1):
                out.write(episode)
    print(f"{SMALL_SHARDS:,} shards on S3, each with 50 steps of walker")
    report("writing, CPU a shard", writing.cpu / SMALL_SHARDS * 1e3, "ms")
    folder = locate(url, link.options)
    folder.names()
    _, seconds, spent = timed(link, folder.names)
    report("listing, 1,000 keys", seconds / SMALL_SHARDS * 1e6, "ms")
    report("listing, CPU for 1,000 keys", spent[4] / SMALL_SHARDS * 1e6, "ms")
    with link.counting() as spent:
        opened = apart(open_and_sample, url, link.options, 0, 0)["open"]
    report("opening, a shard", opened.seconds / SMALL_SHARDS * 1e3, "ms")
    report("opening, CPU a shard", opened.cpu / SMALL_SHARDS * 1e3, "ms")
    report("opening, requests a shard", spent[0] / SMALL_SHARDS, "")
    report("opening, memory a shard", apart(kept_by_opening, url, link.options) / 1e3, "kB")


def kept_by_opening(url: str, options: Any) -> float:
    """Traced, since at this size the buffers of the requests in flight would swamp a peak."""
    first = collector.Dataset(url, storage_options=options)
    tracemalloc.start()
    second = collector.Dataset(url, storage_options=options)
    return tracemalloc.get_traced_memory()[0] / min(len(first), len(second))


def full_shard(tmp: Path) -> None:
    write(tmp / "full", corpus("walker", 40), "parquet")
    steps = collector.Dataset(tmp / "full").steps
    print(f"One shard with {steps:,} steps of walker")
    report("stored, a step", folder_bytes(tmp / "full") / steps, "bytes")
    with Meter() as opening:
        for _ in range(50):
            collector.Dataset(tmp / "full")
    report("opening from disk, CPU", opening.cpu / 50 * 1e3, "ms")
    tracemalloc.start()
    data = collector.Dataset(tmp / "full", cache_bytes=0)
    data.read(0, 0, 1)
    report(
        "memory a step, once it has been read", tracemalloc.get_traced_memory()[0] / steps, "bytes"
    )
    tracemalloc.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--thousands", type=int, default=1000, help="of episodes")
    args = parser.parse_args()
    if not s3_server.installed():
        sys.exit(f"This benchmark {s3_server.MISSING}")
    os.environ.update(s3_server.isolating_environment())
    with scratch() as home, scratch() as tmp, s3_server.Server(home) as server:
        link = Link(server)
        small_shards(server, link)
        full_shard(tmp)
        short_episodes(server, link, tmp, args.thousands * SHARD_EPISODES)
        link.close()


if __name__ == "__main__":
    main()
