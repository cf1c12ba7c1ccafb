"""Sampling speed, size and losslessness beside other libraries. Those not installed are skipped.

pip install torchrl granular stable-worldmodel hdf5plugin opencv-python-headless imageio
pip install 'minari[hdf5,create]'
python benchmarks/peers.py [--task walker] [--episodes 100]

Every candidate makes 16x64 windows of every column, on two cores, from files in the page cache.
Each peer runs in several of the ways that its documentation advises, and the fastest counts.
"""

import argparse
import contextlib
import functools
import io
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zstandard
from common import BATCH, LENGTH, Episode, corpus, folder_bytes, report, scratch, write

import collector

CORES = 2
RECORD_ROWS = 16
#: More batches than any candidate keeps ready, which are taken before its clock starts.
QUEUED = 10
Next = Callable[[], Any]


class Candidate(NamedTuple):
    """`frames` are the first window's images as read back; `ways` each return a batch."""

    name: str
    folder: Path
    compressed: bool
    frames: np.ndarray
    ways: dict[str, Next]
    #: False for a tuning that goes beyond the peer's documentation. It is shown, with no target.
    advised: bool = True


def ours(root: Path, episodes: list[Episode], stack: contextlib.ExitStack) -> Iterator[Candidate]:
    for codec, cache_bytes in (("zstd", 0), ("lz4", 0), ("zstd", 2**33)):
        folder = root / codec
        if not folder.exists():
            write(folder, episodes, "parquet", compression=codec)
        data = collector.Dataset(folder, cache_bytes=cache_bytes)
        if cache_bytes:
            every_row = collector.samplers.Epoch(LENGTH)
            for _ in collector.SequenceLoader(data, BATCH, LENGTH, sampler=every_row, pad=True):
                pass
        loader = stack.enter_context(collector.SequenceLoader(data, BATCH, LENGTH, threads=CORES))
        name = f"collector, {'in the cache' if cache_bytes else codec}"
        yield Candidate(name, folder, True, data[0]["image"][:LENGTH], {"threads": loader.__next__})


def torchrl(root: Path, episodes: list[Episode], _: contextlib.ExitStack) -> Iterator[Candidate]:
    import torch
    from tensordict import TensorDict
    from torchrl.data import LazyMemmapStorage, ReplayBuffer, SliceSampler

    def buffer(prefetch: int | None) -> Any:
        sampler = SliceSampler(
            slice_len=LENGTH, end_key="done", cache_values=True, truncated_key=None
        )
        size = BATCH * LENGTH
        return ReplayBuffer(storage=storage, sampler=sampler, batch_size=size, prefetch=prefetch)

    def sample(buffer: Any, threads: int) -> Any:
        torch.set_num_threads(threads)
        return buffer.sample().reshape(BATCH, LENGTH)

    storage = LazyMemmapStorage(sum(len(e["reward"]) for e in episodes), scratch_dir=root)
    plain = buffer(None)
    for episode in episodes:
        rows = len(episode["reward"])
        columns = {name: torch.from_numpy(values) for name, values in episode.items()}
        done = (torch.arange(rows) == rows - 1)[:, None]
        plain.extend(TensorDict({**columns, "done": done}, [rows]))
    ways = {
        "torch's threads": functools.partial(sample, plain, CORES),
        "prefetch": functools.partial(sample, buffer(CORES), 1),
    }
    yield Candidate("TorchRL, memmap", root, False, storage[:LENGTH]["image"].numpy(), ways)


def data_loaders(dataset: Any, stack: contextlib.ExitStack) -> dict[str, Next]:
    import torch

    ways = {}
    for workers in (0, CORES):
        sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=2**40)
        start = "spawn" if workers else None
        loader = torch.utils.data.DataLoader(
            dataset, BATCH, sampler=sampler, num_workers=workers, multiprocessing_context=start
        )
        batches = iter(loader)
        ways[f"{workers} workers"] = batches.__next__
        if workers:
            stack.callback(batches._shutdown_workers)
    return ways


class MinariWindows:
    """Minari reads whole episodes, so a window is cut from one."""

    def __init__(self, name: str, count: int) -> None:
        self.name, self.count = name, count

    @functools.cached_property
    def dataset(self) -> Any:
        import minari

        return minari.load_dataset(self.name)

    def __reduce__(self) -> Any:
        return MinariWindows, (self.name, self.count)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Episode:
        episode = self.dataset[index]
        start = np.random.default_rng().integers(len(episode) - LENGTH + 1)
        columns = {**episode.observations, "action": episode.actions, "reward": episode.rewards}
        return {name: values[start : start + LENGTH].copy() for name, values in columns.items()}


def minari(root: Path, episodes: list[Episode], stack: contextlib.ExitStack) -> Iterator[Candidate]:
    import gymnasium
    import minari
    from minari.data_collector import EpisodeBuffer

    def box(values: np.ndarray) -> gymnasium.Space:
        limits = (0, 255) if values.dtype.kind in "iu" else (-np.inf, np.inf)
        return gymnasium.spaces.Box(*limits, values.shape[1:], values.dtype)

    os.environ["MINARI_DATASETS_PATH"] = str(root)
    seen = [name for name in episodes[0] if name not in ("action", "reward")]
    buffers = []
    for episode in episodes:
        ends = np.arange(1, len(episode["reward"])) == len(episode["reward"]) - 1
        buffers.append(
            EpisodeBuffer(
                observations={name: episode[name] for name in seen},
                actions=episode["action"][1:],
                rewards=episode["reward"][1:],
                terminations=np.zeros_like(ends),
                truncations=ends,
            )
        )
    for name, jpeg in (("raw", False), ("JPEG", True)):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            dataset = minari.create_dataset_from_buffers(
                f"{name}-v0",
                buffers,
                observation_space=gymnasium.spaces.Dict({n: box(episodes[0][n]) for n in seen}),
                action_space=box(episodes[0]["action"]),
                jpeg_encoding=jpeg,
            )
        frames = dataset[0].observations["image"][:LENGTH]
        ways = data_loaders(MinariWindows(f"{name}-v0", len(episodes)), stack)
        if jpeg:
            del ways["0 workers"]  # Decoding keeps both workers busy, at seconds a batch.
        yield Candidate(f"Minari, HDF5 {name}", root / f"{name}-v0", jpeg, frames, ways)


def stable_worldmodel(
    root: Path, episodes: list[Episode], stack: contextlib.ExitStack
) -> Iterator[Candidate]:
    from stable_worldmodel import data

    renamed = [{"pixels" if k == "image" else k: list(v) for k, v in e.items()} for e in episodes]
    light = [name for name in renamed[0] if name != "pixels"]
    for name, path, writer, reader in (
        ("HDF5", root / "hdf5" / "data.h5", data.HDF5Writer, data.HDF5Dataset),
        ("Lance", root / "lance" / "data.lance", data.LanceWriter, data.LanceDataset),
    ):
        with writer(path) as opened:
            opened.write_episodes(renamed)
        dataset = reader(
            path=path, num_steps=LENGTH, keys_to_cache=light if name == "HDF5" else None
        )
        frames = dataset[0]["pixels"].permute(0, 2, 3, 1).numpy()
        ways = data_loaders(dataset, stack)
        yield Candidate(f"stable-worldmodel, {name}", path.parent, name == "Lance", frames, ways)


class GranularWindows:
    """Window number `step` of a dataset whose records hold 16 rows, with images in zstd."""

    def __init__(self, folder: Path, episodes: list[Episode]) -> None:
        self.folder = folder
        self.columns = {name: (v.dtype, v.shape[1:]) for name, v in episodes[0].items()}
        self.rows = np.array([len(episode["reward"]) for episode in episodes])
        records = -(-self.rows // RECORD_ROWS)
        self.firsts = records.cumsum() - records

    @functools.cached_property
    def reader(self) -> Any:
        import granular

        light = tuple(name for name in self.columns if name != "image")
        decoders = {"zstd": zstandard.decompress, "raw": None}
        return granular.DatasetReader(self.folder, decoders, cache_index=True, cache_keys=light)

    def read(self, episode: int, start: int, out: Episode | None = None) -> Episode:
        first, skip = divmod(int(self.firsts[episode]) * RECORD_ROWS + start, RECORD_ROWS)
        records = self.reader[range(first, first - (-(skip + LENGTH) // RECORD_ROWS))]
        window = {}
        for name, (dtype, shape) in self.columns.items():
            blocks = [np.frombuffer(data, dtype).reshape(-1, *shape) for data in records[name]]
            blocks[0] = blocks[0][skip:]
            blocks[-1] = blocks[-1][: LENGTH - sum(map(len, blocks[:-1]))]
            window[name] = np.concatenate(blocks, out=out and out[name])
        return window

    def __call__(self, step: int, out: Episode | None = None) -> Episode:
        rng = np.random.default_rng(step)
        episode = int(rng.integers(len(self.rows)))
        return self.read(episode, int(rng.integers(self.rows[episode] - LENGTH + 1)), out)


def granular(
    root: Path, episodes: list[Episode], stack: contextlib.ExitStack
) -> Iterator[Candidate]:
    import granular

    spec = {name: "zstd" if name == "image" else "raw" for name in episodes[0]}
    with granular.DatasetWriter(root, spec, {"zstd": zstandard.compress, "raw": None}) as writer:
        for episode in episodes:
            for start in range(0, len(episode["reward"]), RECORD_ROWS):
                record = {k: v[start : start + RECORD_ROWS].tobytes() for k, v in episode.items()}
                writer.append(record, flush=False)
    source = GranularWindows(root, episodes)
    stack.callback(source.reader.close)
    loader = granular.Loader(source, BATCH, prefetch=4, workers=CORES, recycle_after=2)
    stack.callback(loader.close)
    pool, rng = stack.enter_context(ThreadPoolExecutor(CORES)), np.random.default_rng(0)
    batch = {k: np.empty((BATCH, LENGTH, *shape), d) for k, (d, shape) in source.columns.items()}
    slots = [{name: values[at] for name, values in batch.items()} for at in range(BATCH)]
    own = [GranularWindows(root, episodes) for _ in range(CORES)]  # A reader serves one thread.
    for each in own:
        stack.callback(each.reader.close)

    def work(windows: GranularWindows, todo: Iterator[tuple[int, Episode]]) -> None:
        for step, slot in todo:
            windows(step, slot)

    def threaded() -> Episode:
        todo = iter(list(zip(rng.integers(2**31, size=BATCH).tolist(), slots, strict=True)))
        list(pool.map(work, own, [todo] * CORES))
        return batch

    frames, ways = source.read(0, 0)["image"], {"its loader": iter(loader).__next__}
    yield Candidate("granular, zstd over 16 rows", root, True, frames, ways)
    ways = {"threads that fill one buffer": threaded}
    yield Candidate("granular, custom loader", root, True, frames, ways, advised=False)


def sustained(call: Next, seconds: float) -> float:
    """Batches a second, without those that were ready beforehand."""
    for _ in range(QUEUED):
        began = time.perf_counter()
        call()
        if time.perf_counter() - began > 0.1:  # It was waited for, so none is left.
            break
    count, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds or count % CORES:
        call()
        count += 1
    time.sleep(min(QUEUED / 2 * elapsed / count, 10))  # Refilling must not slow the next one down.
    return count / elapsed


def compare(task: str, count: int, seconds: float, rounds: int, peers: list[Any]) -> None:
    episodes = corpus(task, count)
    steps = sum(len(episode["reward"]) - 1 for episode in episodes)
    with scratch() as root, contextlib.ExitStack() as stack:
        candidates: list[Candidate] = []
        for make in (ours, *peers):
            (root / make.__name__).mkdir()
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    candidates += make(root / make.__name__, episodes, stack)
            except ImportError as error:
                print(f"Skipping {make.__name__}: {error}")
        ways = {(c.name, way): call for c in candidates for way, call in c.ways.items()}
        for call in ways.values():
            call()
        samples: dict[tuple[str, str], list[float]] = {key: [] for key in ways}
        for _ in range(rounds):
            for key, call in ways.items():
                samples[key].append(sustained(call, seconds) * BATCH * LENGTH / 1000)

        print(f"\n{task:<30} {'k steps/s':>9} {'bytes/step':>10}  lossless  ways")
        speed, lossless = {}, {}
        for name, folder, _, frames, own, _ in candidates:
            found = {way: statistics.median(samples[name, way]) for way in own}
            speed[name] = max(found.values())
            lossless[name] = np.array_equal(frames, episodes[0]["image"][:LENGTH])
            print(
                f"{name:<30} {speed[name]:>9.1f} {folder_bytes(folder) / steps:>10,.0f} ",
                f"{'yes' if lossless[name] else 'no':<9}",
                "; ".join(f"{way} {rate:.1f}" for way, rate in found.items()),
            )
    others = [c for c in candidates if not c.name.startswith("collector")]
    packed = [c.name for c in others if c.compressed and lossless[c.name] and c.advised]
    for codec, target in (("zstd", 2), ("lz4", 3)):
        own_speed = speed[f"collector, {codec}"]
        if packed:
            best = max(packed, key=speed.__getitem__)
            report(f"{task}: {codec} / {best}", own_speed / speed[best], at_least=target)
        for name in (c.name for c in others if not c.compressed):
            report(f"{task}: {codec} / {name}", own_speed / speed[name], at_least=1)
        for name in (c.name for c in others if not c.advised):
            report(f"{task}: {codec} / {name}", own_speed / speed[name])
    if "TorchRL, memmap" in speed:
        ratio = speed["collector, in the cache"] / speed["TorchRL, memmap"]
        report(f"{task}: in the cache / TorchRL, memmap", ratio, at_least=3)


def main() -> None:
    peers = {peer.__name__: peer for peer in (torchrl, minari, stable_worldmodel, granular)}
    tasks = ["walker", "mspacman"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--peers", nargs="+", choices=peers, default=list(peers))
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of a round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    for task in options.task:
        chosen = [peers[name] for name in options.peers]
        compare(task, options.episodes, options.seconds, options.rounds, chosen)


if __name__ == "__main__":
    main()
