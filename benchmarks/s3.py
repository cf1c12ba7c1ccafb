"""Sampling from S3 behind 20 ms of latency, beside a local disk and h5py over s3fs.

    PATH="$(.ci/seaweedfs):$PATH" python benchmarks/s3.py

The server and the proxy run on this machine, and take their share of its cores.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import s3fs
from common import BATCH, LENGTH, Episode, corpus, folder_bytes, report, scratch, write

import collector
from collector.dataset.dataset import view_of

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
import s3_server  # noqa: E402
from s3_proxy import Proxy  # noqa: E402

DELAY = 0.02
RUN_UP = 10
PLAIN_BYTES = 2**28
H5PY_SETTINGS: dict[str, dict[str, Any]] = {
    "as it comes": {},
    "no read-ahead": {"cache_type": "none"},
    "read-ahead cut to a window": {"block_size": 2**18},
}
TASKS = {"walker": 60, "mspacman": 100}


def _serve(upstream: int, pipe: Any) -> None:
    proxy = Proxy(upstream, DELAY)
    pipe.send(proxy.options)
    while pipe.recv():
        pipe.send((len(proxy.requests), proxy.received, time.process_time()))


class Link:
    """The proxy, in a process of its own, and what has passed through it."""

    def __init__(self, server: s3_server.Server) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(server.port, theirs), daemon=True)
        self._process.start()
        self._server = server
        self.options = self._pipe.recv()

    def counters(self) -> np.ndarray:
        """Requests, bytes, and CPU seconds of the proxy, the server and this process."""
        self._pipe.send(True)
        stat = Path(f"/proc/{self._server.process.pid}/stat")
        ticks = stat.read_text().split()[13:15] if stat.exists() else ["nan"]
        server = sum(map(float, ticks)) / os.sysconf("SC_CLK_TCK")
        return np.array([*self._pipe.recv(), server, time.process_time()])

    @contextlib.contextmanager
    def counting(self) -> Iterator[np.ndarray]:
        spent = -self.counters()
        yield spent
        spent += self.counters()

    def close(self) -> None:
        self._pipe.send(False)
        self._process.join()


def batches_a_second(data: collector.Dataset, seconds: float, seed: int) -> tuple[float, int]:
    """The steady rate of a loader that is drained as fast as it fills, and its batches in all."""
    with collector.SequenceLoader(data, BATCH, LENGTH, seed=seed) as loader:
        for _ in range(RUN_UP):
            next(loader)
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            next(loader)
            count += 1
    return count / elapsed, count + RUN_UP


def write_plain_hdf5(path: Path, episodes: list[Episode]) -> None:
    """Gzip chunks of 16 frames, repeated until s3fs's read-ahead of 50 MiB cannot hold the file."""
    frames = np.concatenate([episode["image"] for episode in episodes])
    frames = frames[: len(frames) // 16 * 16]
    with h5py.File(path, "w") as file:
        shape = frames.shape[1:]
        layout = {"chunks": (16, *shape), "maxshape": (None, *shape), "compression": "gzip"}
        image = file.create_dataset("image", data=frames, **layout)
        chunks = [image.id.read_direct_chunk((row, 0, 0, 0))[1] for row in range(0, len(image), 16)]
        chunks *= PLAIN_BYTES // sum(map(len, chunks)) + 1
        image.resize(16 * len(chunks), 0)
        for index, chunk in enumerate(chunks):
            image.id.write_direct_chunk((16 * index, 0, 0, 0), chunk)


def h5py_rates(server: s3_server.Server, link: Link, task: str, tmp: Path) -> dict[str, float]:
    """Batches a second of frames alone, from a file that stays open."""
    write_plain_hdf5(tmp / "plain.h5", corpus(task, 2))
    url = f"s3://{s3_server.BUCKET}/plain.h5"
    server.put(url, (tmp / "plain.h5").read_bytes())
    fs, rng, rates = s3fs.S3FileSystem(**link.options), np.random.default_rng(0), {}
    for name, settings in H5PY_SETTINGS.items():
        with fs.open(url, **settings) as raw, h5py.File(raw) as file:
            image, count, start = file["image"], 0, time.perf_counter()
            while (elapsed := time.perf_counter() - start) < 5:
                first = rng.integers(len(image) - LENGTH)
                count += len(image[first : first + LENGTH])
            rates[name] = count / (BATCH * LENGTH) / elapsed
        report(f"{task}: h5py over s3fs, {name}", count / elapsed / 1000, "k steps/s")
    return rates


def timed(link: Link, call: Callable[[], Any]) -> tuple[Any, float, np.ndarray]:
    with link.counting() as spent:
        start = time.perf_counter()
        result = call()
        elapsed = time.perf_counter() - start
    return result, elapsed, spent


def measure(
    server: s3_server.Server,
    link: Link,
    task: str,
    format: str,
    baselines: dict[str, float],
    args: Any,
) -> None:
    url, label = f"s3://{s3_server.BUCKET}/{task}-{format}", f"{task}, {format}"
    with scratch() as tmp:
        write(tmp / "data", corpus(task, TASKS[task]), format)
        server.upload(tmp / "data", url)
        shards, size = len(list((tmp / "data").iterdir())), folder_bytes(tmp / "data")
        cached = {**link.options, "disk_cache": tmp / "cache", "disk_cache_bytes": 4 * size}
        sets = {"local": collector.Dataset(tmp / "data", cache_bytes=0)}
        sets["cached"] = collector.Dataset(url, cache_bytes=0, storage_options=cached)
        sets["remote"], _, opening = timed(
            link, lambda: collector.Dataset(url, cache_bytes=0, storage_options=link.options)
        )
        for name, data in sets.items():  # Loads the light columns, and fills the disk cache.
            batches_a_second(data, args.seconds, 0)
            if name == "cached":
                sum(1 for _ in data)
        rates: dict[str, list[float]] = {name: [] for name in sets}
        spent = {name: np.zeros(5) for name in sets}
        batches = dict.fromkeys(sets, 0)
        for seed in range(1, args.rounds + 1):
            for name, data in sets.items():
                with link.counting() as counted:
                    rate, count = batches_a_second(data, args.seconds, seed)
                rates[name].append(rate)
                spent[name] += counted
                batches[name] += count
        with (
            link.counting() as exact,
            collector.SequenceLoader(sets["remote"], BATCH, LENGTH, seed=9, prefetch=0) as loader,
        ):
            for _ in range(20):
                next(loader)
        index = view_of(sets["local"]).index
        row_bytes = sum(s.stored_bytes("image") for s in index.shards()) / index.rows.sum()
    local, remote, warm = (float(np.median(rates[name])) for name in ("local", "remote", "cached"))
    report(f"{label}: uncached S3 / local disk", remote / local, at_least=0.5)
    for name, rate in baselines.items():
        target = None if H5PY_SETTINGS[name] else 20
        report(f"{label}: uncached S3 / h5py, {name}", remote / rate, at_least=target)
    needed = 20 * BATCH * LENGTH * row_bytes
    report(f"{label}: bytes fetched / compressed windows", exact[1] / needed, at_most=1.6)
    report(f"{label}: requests a window", exact[0] / (20 * BATCH), "", at_most=1)
    report(f"{label}: requests a shard to open (and 2 listings)", (opening[0] - 2) / shards, "")
    report(f"{label}: S3 with a warm disk cache / local disk", warm / local)
    report(f"{label}: uncached S3", remote * BATCH * LENGTH / 1000, "k steps/s")
    proxy, store, client = spent["remote"][2:] / spent["remote"][0] * 1000
    decoding = spent["local"][4] / batches["local"] / BATCH * 1000
    print(
        f"    CPU ms a window: {decoding:.2f} from disk; from S3 {client:.2f} here, "
        f"{store:.2f} in the server and {proxy:.2f} in the proxy. That caps the first "
        f"ratio at {decoding / (client + store + proxy):.2f} on shared cores, and at "
        f"{decoding / client:.2f} with the server elsewhere."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--formats", nargs="+", default=["npz", "hdf5", "parquet"])
    parser.add_argument("--seconds", type=float, default=2.0, help="the length of one round")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if not s3_server.installed():
        sys.exit(f"This benchmark {s3_server.MISSING}")
    os.environ.update(s3_server.isolating_environment())
    with scratch() as home, s3_server.Server(home) as server:
        link = Link(server)
        for task in args.tasks:
            baselines = h5py_rates(server, link, task, home)
            for format in args.formats:
                measure(server, link, task, format, baselines, args)
        link.close()


if __name__ == "__main__":
    main()
