"""A live loader beside plain replay buffers, with 48 observation and 12 action floats.

    python benchmarks/replay.py [single] [streams] [long] [extend] [sac] [gpu]

Times are CPU time, background threads included, after 200,000 steps. `sac` trains on Pendulum for
some minutes, and `gpu` needs one.
"""

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from common import megabytes, rates, report, scratch
from steps import rollouts

import collector

STEPS, EPISODE = 200_000, 200
OBSERVATION, ACTION = (gymnasium.spaces.Box(-np.inf, np.inf, (n,)) for n in (48, 12))


def calls(streams: int) -> Iterator[dict[str, np.ndarray]]:
    """Rows for the alignment "from", in episodes that end at different times."""
    rng = np.random.default_rng(0)
    made = []
    for t in range(EPISODE):
        rows = {
            name: rng.standard_normal((streams, *shape), np.float32)
            for name, shape in {"observ": (48,), "action": (12,), "reward": ()}.items()
        }
        ended = (t + 1 + np.arange(streams)) % EPISODE == 0
        made.append(rows | {"next/observ": rows["observ"], "terminated": ended})
    while True:
        yield from made


class Ours:
    def __init__(self, folder: Path, streams: int, batch: int, **options: Any) -> None:
        self.writer = collector.StepWriter(folder, "parquet", alignment="from", streams=streams)
        self.loader = collector.SequenceLoader(self.writer, batch, 2, capacity=STEPS, **options)
        self._calls, self._streams = calls(streams), streams
        self._given = [next(self._calls) for _ in range(EPISODE)]
        self._rows = self._given
        if streams == 1:
            self._rows = [{name: v[0] for name, v in rows.items()} for rows in self._given]
        self._t = 0
        self.fill(STEPS)

    def fill(self, steps: int) -> None:
        order = self._given[self._t :] + self._given[: self._t]
        rollout = {name: np.stack([rows[name] for rows in order]) for name in order[0]}
        for _ in range(-(-steps // (EPISODE * self._streams))):
            self.writer.extend(rollout)
            if self._streams > 1:
                self.writer.flush()
        self.writer.flush()

    def __call__(self) -> object:
        self.writer.add(self._rows[self._t])
        self._t = (self._t + 1) % EPISODE
        return next(self.loader)

    def time(self, seconds: float = 2.5) -> float:
        """CPU seconds a step, over long enough to include publishing."""
        count, began = 0, time.process_time()
        while time.process_time() < began + seconds:
            self()
            count += 1
        self.writer.flush()
        return (time.process_time() - began) / count


def compare(what: str, ours: Ours, other: Callable[[], object], most: float) -> None:
    pairs = [(ours.time(), rates({"": other}, 0.3, 3, time.process_time)[""]) for _ in range(3)]
    seconds, rate = sorted(pairs, key=np.prod)[1]
    report(f"{what}: {seconds * 1e6:,.0f} us over {1e6 / rate:,.0f}", seconds * rate, at_most=most)


def single(folder: Path) -> None:
    from stable_baselines3.common.buffers import ReplayBuffer

    buffer, rows = ReplayBuffer(STEPS, OBSERVATION, ACTION, "cpu"), next(calls(1))
    step = [rows[name] for name in ("observ", "next/observ", "action", "reward", "terminated")]
    for _ in range(STEPS):
        buffer.add(*step, [{}])
    ours = Ours(folder, 1, 256)
    compare("1 step, 256x2; SB3", ours, lambda: (buffer.add(*step, [{}]), buffer.sample(256)), 1.5)
    ours.writer.close()


def streams(folder: Path) -> None:
    given, rng, at = calls(1024), np.random.default_rng(0), 0
    size = STEPS // 1024 * 1024
    ring = {name: np.ones((size, *v.shape[1:]), v.dtype) for name, v in next(given).items()}

    def plain() -> object:
        nonlocal at
        for name, values in next(given).items():
            ring[name][at : at + 1024] = values
        at, chosen = (at + 1024) % size, rng.integers(size, size=8192)
        return {name: values[chosen] for name, values in ring.items()}

    ours = Ours(folder, 1024, 8192)
    compare("1,024 steps, 8192x2; a ring", ours, plain, 2.5)
    ours.writer.close()


def long(folder: Path) -> None:
    """Each measurement itself adds about half a million steps."""
    ours, fixed = Ours(folder, 1024, 8192), np.ones(2**20)

    def measure() -> tuple[float, float]:
        """The time is over that of a fixed piece of work, since the host's speed drifts."""
        times = [ours.time(1.5) * rates({"": fixed.sum}, 0.05, 3)[""] for _ in range(3)]
        return float(np.median(times)), megabytes()

    early = measure()
    ours.fill(9 * ours.writer.dataset.steps)
    late = measure()
    report("After ten times the steps: time", late[0] / early[0], at_most=1.1)
    report(f"The same: memory, from {early[1]:.0f} MB", late[1] / early[1], at_most=1.1)
    ours.writer.close()


def extend(folder: Path) -> None:
    given = list(rollouts(12))
    target, ratios = {name: np.ones_like(values) for name, values in given[0].items()}, []
    del target["next/observ"]  # Only the rows that end an episode are stored of it.
    with collector.StepWriter(folder, "parquet", alignment="from", streams=4096) as writer:
        began = time.perf_counter()
        for rows in given:
            times = [time.thread_time()]
            writer.extend(rows)
            times.append(time.thread_time())
            for name, values in target.items():
                values[...] = rows[name]
            ratios.append((times[1] - times[0]) / (time.thread_time() - times[1]))
    report("extend: the caller's CPU time over one copy", np.median(ratios[2:]), at_most=2)
    report("extend", 12 * 32 * 4096 / (time.perf_counter() - began) / 1e6, "M steps/s")


def sac(folder: Path) -> None:
    import torch
    from stable_baselines3 import SAC
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(1)
    ours = {"replay_buffer_class": collector.integrations.sb3.ReplayBuffer}
    for seed, name in itertools.product(range(2), ("its own buffer", "ours")):
        ours["replay_buffer_kwargs"] = {"path": folder / str(seed)}
        options = ours if name == "ours" else {}
        small = {"policy_kwargs": {"net_arch": [64, 64]}, "learning_rate": 3e-3, "batch_size": 128}
        model = SAC("MlpPolicy", "Pendulum-v1", seed=seed, **small, **options).learn(12_000)
        model.env.seed(1)
        score = evaluate_policy(model, model.env, 20)[0]
        report(f"SAC's return on Pendulum, seed {seed}, {name}", score, "")
        if options:
            model.replay_buffer.close()


def gpu(folder: Path) -> None:
    import torch

    ours = Ours(folder, 128, 32768, device="cuda", device_bytes=2**31)
    ours._rows = [{n: torch.tensor(v).cuda() for n, v in rows.items()} for rows in ours._rows]
    rate = rates({"": lambda: (ours(), torch.cuda.synchronize())})[""]
    report("Add 128 rows, and draw 32,768x2 on the GPU", 1000 / rate, "ms", at_most=2)
    ours.writer.close()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (single, streams, long, extend, sac, gpu)}
    for name in sys.argv[1:] or list(parts)[:4]:
        with scratch() as folder:
            parts[name](folder)
