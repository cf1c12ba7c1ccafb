"""What the benchmarks share: the corpus, timing side by side, and the table of results."""

import contextlib
import functools
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import collector

CORPUS = Path(__file__).resolve().parents[2] / "shared" / "corpus"
BATCH, LENGTH = 16, 64
Episode = dict[str, np.ndarray]

_DESCRIPTORS = {
    "walker": ("dmc:walker-walk", {"action_repeat": 2}),
    "mspacman": ("atari:MsPacman", {}),
}


@functools.cache
def _distinct_episodes(task: str) -> list[Episode]:
    if files := sorted((CORPUS / task).glob("*.npz")):
        return [dict(np.load(file)) for file in files]
    print(f"No corpus at {CORPUS}; recording 4 episodes of {task}.")
    descriptor, options = _DESCRIPTORS[task]
    episodes: list[Episode] = []
    env = collector.envs.make(descriptor, **options)
    with collector.CollectDataset(env, None, on_episode=episodes.append) as env:
        for seed in range(4):
            env.reset(seed=seed)
            env.action_space.seed(seed)
            while not any(env.step(env.action_space.sample())[2:4]):
                pass
    return [{k: v for k, v in e.items() if not k.startswith("is_")} for e in episodes]


def corpus(task: str, count: int = 100) -> list[Episode]:
    """The episodes of "walker" or "mspacman", repeated to `count`. Repeats share their arrays."""
    return list(itertools.islice(itertools.cycle(_distinct_episodes(task)), count))


def write(path: Any, episodes: Iterable[Episode], format: str, **options: Any) -> None:
    with collector.Writer(path, format, **{"flush_seconds": 3600, **options}) as writer:
        for episode in episodes:
            writer.write(episode)


def folder_bytes(path: Path) -> int:
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="collector-benchmark-") as folder:
        yield Path(folder)


def run_parts(
    *parts: Callable[[Path], None], optional: Sequence[Callable[[Path], None]] = ()
) -> None:
    """Run the parts that the command line names, or else all that are not optional."""
    named = {part.__name__: part for part in (*parts, *optional)}
    with scratch() as folder:
        for part in [named[name] for name in sys.argv[1:]] or parts:
            part(folder)


def megabytes(field: str = "VmRSS") -> float:
    """The memory of this process now, or with "VmHWM" at its peak."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1000


def rates(
    candidates: Mapping[str, Callable[[], object]],
    seconds: float = 0.3,
    rounds: int = 7,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """Calls a second of each candidate: the median of rounds in which they take turns."""
    samples: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(rounds):
        for name, call in candidates.items():
            call()
            count, start = 0, clock()
            while (elapsed := clock() - start) < seconds:
                call()
                count += 1
            samples[name].append(count / elapsed)
    return {name: statistics.median(values) for name, values in samples.items()}


def report(
    what: str,
    value: float,
    unit: str = "x",
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    """Print one result, with its target and whether it holds."""
    line = f"{what:<66} {value:>10,.2f} {unit:<10}"
    if at_least is not None:
        line += f" target >= {at_least:<6g} {'ok' if value >= at_least else 'MISSED'}"
    if at_most is not None:
        line += f" target <= {at_most:<6g} {'ok' if value <= at_most else 'MISSED'}"
    print(line.rstrip(), flush=True)
