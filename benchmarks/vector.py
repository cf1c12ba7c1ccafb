"""What recording 64 CartPoles adds to an environment step, background work included.

Run: python benchmarks/vector.py
"""

import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from common import report, scratch

import collector

ENVS, ROUNDS = 64, 7
CASES: dict[str, tuple[int, dict[str, Any]]] = {
    "native": (30_000, {"vectorization_mode": "vector_entry_point"}),
    "sync, next-step": (6000, {"vectorization_mode": "sync"}),
    "sync, same-step": (
        6000,
        {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": "SameStep"}},
    ),
}


class Replay(gymnasium.vector.VectorWrapper):
    """Returns what an environment returned before, so that its own time and noise stay out."""

    def __init__(self, envs: gymnasium.vector.VectorEnv, actions: np.ndarray) -> None:
        super().__init__(envs)
        self._first = envs.reset(seed=0)
        self._results = [envs.step(batch) for batch in actions]

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self._upcoming = iter(self._results)
        return self._first

    def step(self, actions: Any) -> Any:
        return next(self._upcoming)

    def close(self, **kwargs: Any) -> None:
        pass


def cost(envs: Any, actions: np.ndarray, path: Path | None, format: str) -> np.ndarray:
    """Microseconds for each environment step, up to the end of `close`: wall clock, and CPU."""
    if path is not None:
        envs = collector.CollectVectorDataset(envs, path, format)
    start = np.array([time.perf_counter(), time.process_time()])
    envs.reset(seed=0)
    for batch in actions:
        envs.step(batch)
    envs.close()
    return ([time.perf_counter(), time.process_time()] - start) / actions.size * 1e6


def added(make: Any, actions: np.ndarray, format: str) -> tuple[np.ndarray, np.ndarray]:
    """The medians of the bare cost, and of what recording adds, over rounds in turn."""
    bare, extra = [], []
    for _ in range(ROUNDS):
        with scratch() as path:
            bare.append(cost(make(), actions, None, format))
            extra.append(cost(make(), actions, path, format) - bare[-1])
            if collector.Dataset(path).steps < 0.9 * actions.size:
                raise SystemExit("The recording is incomplete.")
    return np.median(bare, 0), np.median(extra, 0)


def main() -> None:
    for name, (steps, options) in CASES.items():
        actions = np.random.default_rng(0).integers(0, 2, (steps, ENVS))

        def make(options: dict[str, Any] = options) -> Any:
            return gymnasium.make_vec("CartPole-v1", ENVS, **options)

        if name != "native":  # These take ten times the target, and vary by more than it.
            replay = Replay(make(), actions)
            make, name = lambda replay=replay: replay, f"{name}, replayed"  # noqa: E731
        for format in ("parquet", "hdf5"):
            bare, extra = added(make, actions, format)
            what = f"{name} ({bare[0]:.2f} us bare): {format} adds"
            report(f"{what}, wall clock", extra[0], "us/step", at_most=1)
            report(f"{what}, CPU", extra[1], "us/step", at_most=1)


if __name__ == "__main__":
    main()
