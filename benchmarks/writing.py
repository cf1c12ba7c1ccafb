"""Writing speed beside `savez_compressed`, and what recording costs a training loop."""

import gc
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import gymnasium
import numpy as np
from common import corpus, report, scratch, write

import collector

STORES = [
    ("parquet", "zstd", 5),
    ("hdf5", "zstd", 5),
    ("npz", "deflate", 1.5),
    ("hdf5", "gzip", 1.5),
    ("parquet", "lz4", None),
]


def writing(task: str) -> None:
    episodes, seconds = corpus(task), defaultdict(list)
    for _ in range(3):
        with scratch() as folder:
            start = time.perf_counter()
            for index, episode in enumerate(episodes):
                np.savez_compressed(folder / f"{index}.npz", **episode)
            seconds["baseline"].append(time.perf_counter() - start)
            for format, compression, _ in STORES:
                start, cpu = time.perf_counter(), time.process_time()
                write(folder / f"{format}-{compression}", episodes, format, compression=compression)
                seconds[format, compression].append(time.perf_counter() - start)
                seconds[format, compression, "cpu"].append(time.process_time() - cpu)
    median = {name: statistics.median(values) for name, values in seconds.items()}
    for format, compression, target in STORES:
        what = f"{task}: writing {format} {compression} / savez_compressed"
        report(what, median["baseline"] / median[format, compression], at_least=target)
        report(f"{what}, by CPU time", median["baseline"] / median[format, compression, "cpu"])


def cartpole_seconds(folder: Path | None, actions: np.ndarray) -> float:
    """The CPU time of all threads, from the first reset until everything is on disk."""
    env = gymnasium.make("CartPole-v1")
    if folder is not None:
        env = collector.CollectDataset(env, folder, "parquet")
    gc.collect()
    start = time.process_time()
    env.reset(seed=0)
    for action in actions:
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
    env.close()
    return time.process_time() - start


def cartpole() -> None:
    actions, bare, added = np.random.default_rng(0).integers(2, size=50_000), [], []
    for _ in range(21):
        with scratch() as folder:
            bare.append(cartpole_seconds(None, actions))
            added.append(cartpole_seconds(folder, actions) - bare[-1])
    own, cost = (statistics.median(seconds) / len(actions) * 1e6 for seconds in (bare, added))
    report("CartPole alone takes", own, "us a step")
    report("recording CartPole to Parquet adds", cost, "us a step", at_most=5)


class Frames(gymnasium.Env):
    """Plays real frames back at no cost."""

    observation_space = gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self) -> None:
        self._frames, self._step = corpus("walker", 1)[0]["image"], 0

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        self._step = 0
        return self._frames[0], {}

    def step(self, action: int) -> tuple:
        self._step += 1
        return self._frames[self._step], 1.0, False, self._step == len(self._frames) - 1, {}


def longest_wait(env: gymnasium.Env, steps: int = 20_000, rate: int = 2000) -> float:
    """How late a step ends at worst. The loop spins between steps, as busy Python code would."""
    env.reset()
    longest, due = 0.0, time.perf_counter()
    for _ in range(steps):
        while time.perf_counter() < due:
            pass
        if env.step(0)[3]:
            env.reset()
        now = time.perf_counter()
        longest, due = max(longest, now - due), max(now, due + 1 / rate)
    env.close()
    return longest * 1000


def latency() -> None:
    report("frames at 2,000 steps/s, not recorded: longest wait", longest_wait(Frames()), "ms")
    for format in ("npz", "hdf5", "parquet"):
        with scratch() as folder:
            wait = longest_wait(collector.CollectDataset(Frames(), folder, format))
        report(f"frames at 2,000 steps/s to {format}: longest wait", wait, "ms", at_most=10)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["walker", "mspacman", "cartpole", "latency"]:
        {"cartpole": cartpole, "latency": latency}.get(part, lambda task=part: writing(task))()
