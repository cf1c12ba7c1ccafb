"""The memory that one episode of 100,000 noise frames (1.2 GB) adds, in every format.

Each stage runs in a process of its own, and reports how far its peak resident memory rose above
what it had after its imports. It needs Linux and 2.5 GB of temporary disk.

Run: python benchmarks/long_episodes.py [FORMAT ...]
"""

import concurrent.futures
import multiprocessing
import re
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from common import BATCH, LENGTH, report, scratch

import collector

STEPS = 100_000
FORMATS = ("npz", "hdf5", "parquet")
#: The default of 1 GiB would keep most of the episode, as it is meant to.
CACHE_BYTES = 2**27
_NOISE = np.random.default_rng(0).integers(0, 256, (251, 64, 64, 3), np.uint8)


def frame(step: int) -> np.ndarray:
    """Repeats are further apart than any block is long, so nothing compresses."""
    return _NOISE[step % len(_NOISE)] + np.uint8(step // len(_NOISE) % 256)


class Noise(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(STEPS + 1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        return frame(0), {}

    def step(self, action: int) -> tuple:
        return frame(action), 1.0, action == STEPS, False, {}


def record(path: Path, format: str) -> None:
    with collector.CollectDataset(Noise(), path, format, flush_seconds=2) as env:
        env.reset()
        for step in range(1, STEPS + 1):
            env.step(step)


def record_vector(path: Path, format: str) -> None:
    inner = gymnasium.vector.SyncVectorEnv([Noise])
    with collector.CollectVectorDataset(inner, path, format, flush_seconds=2) as envs:
        envs.reset()
        for step in range(1, STEPS + 1):
            envs.step(np.array([step]))


def convert(source: Path, target: Path, format: str) -> None:
    collector.convert(source, target, format=format)


def sample(path: Path) -> None:
    data = collector.Dataset(path, cache_bytes=CACHE_BYTES)
    if (len(data), data.steps) != (1, STEPS):
        raise SystemExit(f"Expected one episode of {STEPS} steps, got {data}.")
    with collector.SequenceLoader(data, BATCH, LENGTH, seed=0) as loader:
        for _ in range(100):
            batch = next(loader)
            for step, image in zip(batch["action"][:, -1], batch["observ"][:, -1], strict=True):
                if not np.array_equal(image, frame(int(step))):
                    raise SystemExit(f"Frame {step} of {path} is wrong.")


def _megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+)", status)[0]) * 1024 / 1e6


def _measure(stage: Callable[..., None], *arguments: Any) -> float:
    import h5py  # noqa: F401
    import pyarrow.parquet  # noqa: F401

    before = _megabytes("VmRSS")
    stage(*arguments)
    return _megabytes("VmHWM") - before


def added(what: str, stage: Callable[..., None], *arguments: Any) -> None:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        report(what, pool.submit(_measure, stage, *arguments).result(), "MB", at_most=400)


def main() -> None:
    for format in sys.argv[1:] or FORMATS:
        other = FORMATS[FORMATS.index(format) - 1]
        with scratch() as folder:
            first, second = folder / "recorded", folder / "converted"
            added(f"{format}: record a vector environment", record_vector, first, format)
            shutil.rmtree(first)
            added(f"{format}: record", record, first, format)
            added(f"{format}: sample", sample, first)
            added(f"{format}: convert to {other}", convert, first, second, other)
            added(f"{format}: sample the conversion to {other}", sample, second)


if __name__ == "__main__":
    main()
