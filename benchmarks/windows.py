"""Sparse windows, goals, and state that outgrows the cache. Times are CPU time on one thread.

python benchmarks/windows.py [chunks] [skip] [goals] [mapped] [fall]
"""

import sys
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from common import CORPUS, Episode, rates, report, scratch, write
from PIL import Image

from collector import Dataset, SequenceLoader
from collector.samplers import Goals

ROWS = 1001


def costs(candidates: Mapping[str, Callable[[], object]], seconds: float = 0.2) -> dict[str, float]:
    """Milliseconds a call: the median of rounds in which the candidates take turns."""
    found = rates(candidates, seconds, clock=time.process_time)
    return {name: 1e3 / rate for name, rate in found.items()}


def compare(
    what: str, ours: Callable[[], object], other: Callable[[], object], most: float
) -> None:
    found = costs({"ours": ours, "other": other})
    what = f"{what}: {found['ours']:.3g} ms over {found['other']:.3g}"
    report(what, found["ours"] / found["other"], at_most=most)


def batches(data: Dataset, *sizes: int, **options: object) -> Callable[[], object]:
    return SequenceLoader(data, *sizes, seed=0, threads=1, prefetch=0, **options).__next__


def states(count: int, width: int = 29) -> list[Episode]:
    rng = np.random.default_rng(0)
    real = (np.arange(ROWS) > 0).astype(np.float32)
    return [
        {
            "observ": rng.standard_normal((ROWS, width), np.float32),
            "action": rng.random((ROWS, 8), np.float32) * real[:, None],
            "reward": real,
        }
        for _ in range(count)
    ]


def arm(folder: Path, codec: str | None) -> Dataset:
    """16 episodes of 300 frames of real footage, 224x224, uncached."""
    if not (path := folder / str(codec)).exists():
        files = sorted((CORPUS / "arm" / "rgb224").iterdir())
        frames = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files])
        episode = {name: values[: len(frames)] for name, values in states(1)[0].items()}
        write(
            path, [episode | {"image": frames}] * 16, "parquet", codecs=codec and {"image": codec}
        )
    return Dataset(path, cache_bytes=0)


def chunks(folder: Path) -> None:
    offsets = {"image": [-1, 0], "observ": [-1, 0], "action": range(1, 17)}
    for codec in (None, "jpeg", "h264"):
        data = arm(folder, codec)
        ours, dense = batches(data, 32, offsets=offsets, pad="edge"), batches(data, 32, 2)
        compare(f"2 frames, 16 actions / 2 rows, {codec or 'zstd'}", ours, dense, 1.2)


def skip(folder: Path) -> None:
    for codec in ("jpeg", "h264"):
        data = arm(folder, codec)
        ours, dense = batches(data, 16, 4, frame_skip=5), batches(data, 16, 16)
        compare(f"4 frames at skip 5 / 16 rows, {codec}", ours, dense, 0.5)


def flat(episodes: list[Episode]) -> Episode:
    return {name: np.concatenate([e[name] for e in episodes]) for name in episodes[0]}


def goals(folder: Path) -> None:
    """The two sets of goals of OGBench's agents, on a dataset of antmaze-large's size."""
    episodes = states(1000)
    write(folder / "goals", episodes, "parquet")
    arrays, rng = flat(episodes), np.random.default_rng(0)
    ends = np.arange(1, len(episodes) + 1) * ROWS - 1
    starts = np.delete(np.arange(ends[-1] + 1), ends)

    def plain() -> Episode:
        at = starts[rng.integers(len(starts), size=1024)]
        window, last = at[:, None] + np.arange(2), ends[ends.searchsorted(at)]
        batch = {name: values[window] for name, values in arrays.items()}
        kind, ahead = rng.random(1024), np.minimum(at + rng.geometric(0.01, 1024), last)
        anywhere = rng.integers(ends[-1] + 1, size=1024)
        value = np.where(kind < 0.2, at, np.where(kind < 0.7, ahead, anywhere))
        actor = at + 1 + (rng.random(1024) * (last - at)).astype(int)
        return batch | {
            "value/observ": arrays["observ"][value],
            "value/distance": np.where(kind < 0.7, value - at, -1),
            "actor/observ": arrays["observ"][actor],
            "actor/distance": actor - at,
        }

    rules = {
        "value": Goals(["observ"], current=0.2, future=0.5, random=0.3, discount=0.99),
        "actor": Goals(["observ"], discount=None),
    }
    ours = batches(Dataset(folder / "goals"), 1024, 2, goals=rules, columns=list(arrays))
    compare("1024x2 and two goals / NumPy", ours, plain, 1.2)


def mapped(folder: Path) -> None:
    """Light columns may always take 64 MiB, so the data is ten times that."""
    episodes, rng = states(2400, 61), np.random.default_rng(0)
    maps = {}
    for name, values in flat(episodes).items():
        np.save(folder / f"{name}.npy", values)
        maps[name] = np.load(folder / f"{name}.npy", mmap_mode="r")

    def plain() -> Episode:
        at = rng.integers(len(episodes), size=1024) * ROWS + rng.integers(ROWS - 1, size=1024)
        window = at[:, None] + np.arange(2)
        return {name: values[window] for name, values in maps.items()}

    for format in ("npz", "hdf5", "parquet"):
        with scratch() as own:
            write(own, episodes, format, compression="none")
            ours = batches(Dataset(own, cache_bytes=2**26), 1024, 2, columns=list(maps))
            for _ in range(300):  # Every block's checksum is checked once.
                ours(), plain()
            compare(f"1024x2, uncompressed {format} / memmap", ours, plain, 2)


def fall(folder: Path) -> None:
    episodes = states(2000, 61)
    write(folder / "fall", episodes, "parquet")
    size = sum(values.nbytes for episode in episodes for values in episode.values())
    warnings.simplefilter("ignore")
    for share in (1.05, 0.95, 0.8, 0.5, 0.25):
        ours = batches(Dataset(folder / "fall", cache_bytes=int(size * share)), 1024, 2)
        cost = costs({"ours": ours}, 0.1)["ours"]
        report(f"1024x2, zstd, cache_bytes {share:.0%} of the data", cost, "ms")


if __name__ == "__main__":
    with scratch() as root:
        for run in (chunks, skip, goals, mapped, fall):
            if run.__name__ in sys.argv or len(sys.argv) == 1:
                run(root)
