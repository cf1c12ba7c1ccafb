"""Sampling speed and bytes on disk, beside PlaNet's files, h5py and arrays in RAM."""

import contextlib
import functools
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import zstandard
from common import BATCH, LENGTH, Episode, corpus, folder_bytes, rates, report, scratch, write

import collector

#: Format, compression, and the targets over reloading and over h5py.
STORES = {
    "parquet zstd": ("parquet", "zstd", 20, 3.5),
    "hdf5 zstd": ("hdf5", "zstd", 20, 3.5),
    "parquet lz4": ("parquet", "lz4", 30, 6),
    "npz": ("npz", "deflate", 12, 2.2),
    "hdf5 gzip": ("hdf5", "gzip", 12, 2.2),
}


def stacker(lengths: list[int], episode_at: Callable) -> Callable[[], Episode]:
    """The usual loader: for each window, fetch an episode and slice every column; then stack."""
    rng = np.random.default_rng(0)

    def sample() -> Episode:
        windows = []
        for index in rng.integers(len(lengths), size=BATCH):
            start = rng.integers(lengths[index] - LENGTH + 1)
            windows.append({k: v[start : start + LENGTH] for k, v in episode_at(index).items()})
        return {name: np.stack([window[name] for window in windows]) for name in windows[0]}

    return sample


def baselines(folder: Path, episodes: list[Episode], stack: contextlib.ExitStack) -> dict:
    (folder / "planet").mkdir()
    file = stack.enter_context(h5py.File(folder / "h5py.h5", "w", rdcc_nbytes=0))
    opened = []
    for index, episode in enumerate(episodes):
        np.savez_compressed(folder / "planet" / f"{index}.npz", **episode)
        options = {
            k: {"chunks": (16, *v.shape[1:]), "compression": "gzip"} for k, v in episode.items()
        }
        opened.append(
            {
                k: file.create_dataset(f"{index}/{k}", data=v, **options[k])
                for k, v in episode.items()
            }
        )
    file.flush()
    in_ram = [{name: column.copy() for name, column in episode.items()} for episode in episodes]
    lengths = [len(episode["reward"]) for episode in episodes]
    return {
        "reload": stacker(lengths, lambda index: dict(np.load(folder / "planet" / f"{index}.npz"))),
        "h5py": stacker(lengths, opened.__getitem__),
        "RAM": stacker(lengths, in_ram.__getitem__),
    }


def decoder(episode: Episode, threads: int, stack: contextlib.ExitStack) -> Callable[[], object]:
    """zstd alone on a batch's worth of blocks, to show what the machine gains from a thread."""
    frames = episode["image"]
    blocks = [zstandard.compress(frames[row : row + 32].tobytes()) for row in range(0, 256, 32)]
    pool = stack.enter_context(ThreadPoolExecutor(threads))

    def decode(_: int) -> None:
        context, out = zstandard.ZstdDecompressor(), bytearray(frames[:32].nbytes)
        for block in blocks * (6 // threads):
            context.stream_reader(block).readinto(out)

    return lambda: list(pool.map(decode, range(threads)))


def pixels(task: str) -> None:
    episodes = corpus(task)
    with scratch() as folder, contextlib.ExitStack() as stack:

        def loader(name: str, threads: int = 1, cache_bytes: int = 0) -> Callable:
            data = collector.Dataset(folder / name, cache_bytes=cache_bytes)
            made = collector.SequenceLoader(
                data, BATCH, LENGTH, seed=0, threads=threads, prefetch=0
            )
            for _ in range(600 if cache_bytes else 30):
                next(made)
            return functools.partial(next, stack.enter_context(made))

        candidates = baselines(folder, episodes, stack)
        for name, (format, compression, _, _) in STORES.items():
            write(folder / name, episodes, format, compression=compression)
            candidates[name] = loader(name)
        candidates["two threads"] = loader("parquet zstd", threads=2)
        candidates["cached"] = loader("parquet zstd", cache_bytes=2**31)
        candidates["small cache"] = loader("parquet zstd", cache_bytes=2**26)
        speed = rates(candidates | {f"{n}": decoder(episodes[0], n, stack) for n in (1, 2)})
        ceiling = speed.pop("2") / speed.pop("1")
        for name, value in speed.items():
            report(f"{task}: {name}", value * BATCH * LENGTH / 1000, "k steps/s")
        planet = folder_bytes(folder / "planet")
        for name, (_, compression, over_reload, over_h5py) in STORES.items():
            report(f"{task}: {name} / reload", speed[name] / speed["reload"], at_least=over_reload)
            report(f"{task}: {name} / h5py", speed[name] / speed["h5py"], at_least=over_h5py)
            limit = 1.1 if task == "walker" else 1.0 if compression == "zstd" else None
            report(
                f"{task}: {name} bytes / savez_compressed",
                folder_bytes(folder / name) / planet,
                at_most=limit,
            )
        gain = speed["two threads"] / speed["parquet zstd"]
        report(f"{task}: two threads / one", gain, at_least=1.6 if task == "walker" else None)
        report(f"{task}: two threads / one, zstd alone", ceiling)
        report(f"{task}: cached / RAM", speed["cached"] / speed["RAM"], at_least=0.9)
        report(f"{task}: a cache of 64 MiB / none", speed["small cache"] / speed["parquet zstd"])


def state_only() -> None:
    episodes = [{k: v for k, v in e.items() if k != "image"} for e in corpus("walker", 2000)]
    with scratch() as folder:
        write(folder, episodes, "parquet")
        data = collector.Dataset(folder)
        read = list(data)
        arrays = {name: np.concatenate([episode[name] for episode in read]) for name in read[0]}
        rng, rows = np.random.default_rng(0), len(arrays["reward"])

        def fancy(batch: int, length: int) -> Episode:
            index = rng.integers(rows - length, size=batch)[:, None] + np.arange(length)
            return {name: array[index] for name, array in arrays.items()}

        for shape in ((256, 2), (BATCH, LENGTH)):
            with collector.SequenceLoader(data, *shape, seed=0) as loader:
                speed = rates({"ours": loader.__next__, "numpy": functools.partial(fancy, *shape)})
            what = f"state only, {rows:,} rows, {shape[0]}x{shape[1]} / fancy index"
            report(what, speed["ours"] / speed["numpy"], at_least=0.5)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["walker", "mspacman", "state"]:
        state_only() if part == "state" else pixels(part)
