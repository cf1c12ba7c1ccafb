"""StepWriter with a batched simulator's rollouts, and as a trainer's replay buffer.

    python benchmarks/steps.py [rollouts] [memory] [replay] [--dreamer PYTHON CHECKOUT]

Each measurement is a process of its own. `--dreamer` names a checkout of danijar/dreamerv3 and a
Python that has its requirements.
"""

import argparse
import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
TIMES, STREAMS, EPISODE = 32, 4096, 200
Rollout = dict[str, np.ndarray]


def rollouts(count: int, lockstep: bool = False) -> Iterator[Rollout]:
    """Episodes take 150 to 250 steps from a random start, or in lockstep exactly 200."""
    rng, shape = np.random.default_rng(0), (TIMES, STREAMS)
    sizes = {"observ": (48,), "action": (12,), "reward": ()}
    left = np.full(STREAMS, EPISODE) if lockstep else rng.integers(1, EPISODE + 1, STREAMS)
    for _ in range(count):
        ended = np.arange(1, TIMES + 1)[:, None] == left
        lengths = EPISODE if lockstep else rng.integers(150, 251, STREAMS)
        left += np.where(ended.any(0), lengths, 0) - TIMES
        rows = {name: rng.standard_normal(shape + size, np.float32) for name, size in sizes.items()}
        rows |= {"next/observ": rows["observ"], "truncated": np.zeros(shape, bool)}
        yield rows | {"terminated": ended}


def savez(folder: str, given: list[Rollout]) -> None:
    for number, rows in enumerate(given):
        with open(f"{folder}/{number}.npz", "wb") as file:
            np.savez(file, **{name: a for name, a in rows.items() if name != "next/observ"})
            file.flush()
            os.fsync(file.fileno())


def extend(folder: str, given: Any, format: str, compression: str) -> None:
    import collector

    options = {"streams": STREAMS, "alignment": "from", "compression": compression}
    with collector.StepWriter(folder, format, **options) as writer:
        for rows in given:
            writer.extend(rows)


def vector_recorder(folder: str, given: list[Rollout]) -> None:
    import gymnasium

    import collector

    steps = ((rows, t) for rows in given for t in range(TIMES))

    class Simulator(gymnasium.vector.VectorEnv):
        num_envs, autoreset_mode = STREAMS, "same_step"
        single_observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (48,))
        single_action_space = gymnasium.spaces.Box(-np.inf, np.inf, (12,))

        def reset(self, **_: Any) -> Any:
            return given[0]["observ"][0], {}

        def step(self, actions: Any) -> Any:
            rows, t = next(steps)
            names = "observ", "reward", "terminated", "truncated"
            return *(rows[name][t] for name in names), {"final_obs": rows["next/observ"][t]}

    with collector.CollectVectorDataset(Simulator(), folder, "parquet") as envs:
        envs.reset()
        for rows in given:
            for actions in rows["action"]:
                envs.step(actions)


def speed(folder: str, name: str, *arguments: str) -> list[float]:
    """Steps a second, by the wall clock and by CPU time."""
    for module in () if name == "savez" else ("collector", "pyarrow.parquet", "h5py"):
        importlib.import_module(module)
    given, wall, cpu = list(rollouts(24)), time.perf_counter(), time.process_time()
    globals()[name](folder, given, *arguments)
    steps = len(given) * TIMES * STREAMS
    return [steps / (time.perf_counter() - wall), steps / (time.process_time() - cpu)]


def peak(folder: str, count: int, lockstep: bool, compression: str) -> float:
    def tidied() -> Iterator[Rollout]:
        for rows in rollouts(count, lockstep):
            yield rows
            for file in sorted(Path(folder).glob("*.parquet"))[:-1]:
                file.unlink()

    extend(folder, tidied(), "parquet", compression)
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 976.5625


def replay(folder: str, checkout: str | None) -> list[float]:
    """CPU microseconds for an `add` and a 16x64 batch, at step 3,000 and at step 100,000."""
    add: Callable[..., object]
    if checkout is None:
        import collector

        writer = collector.StepWriter(folder, "parquet", streams=16, alignment="mixed")
        add, close = writer.add, writer.close

        def make() -> Callable[[], object]:
            sampler = collector.samplers.Online()
            return collector.SequenceLoader(writer, 16, 64, sampler=sampler).__next__

    else:
        core = sys.modules["core"] = types.ModuleType("core")
        core.__path__ = [f"{checkout}/embodied/core"]
        buffer = importlib.import_module("core.replay").Replay(64, 10**6, folder, online=True)
        add, make, close = buffer.add, lambda: lambda: buffer.sample(16), lambda: None
    observation, action = np.zeros(48, np.float32), np.zeros(12, np.float32)
    sample, began, results = None, 0.0, []
    for step in range(100_500):
        stream, t = step % 16, step // 16 % (EPISODE + step % 16)
        last = np.bool_(t == EPISODE + stream - 1)
        flags = {"is_first": np.bool_(t == 0), "is_last": last, "is_terminal": last}
        add({"observ": observation, "action": action, "reward": np.float32(t), **flags}, stream)
        if step == 1500:
            sample = make()
        # Between the two measurements, a batch on every 16th step keeps the run short.
        if sample and (step < 4500 or step > 97_000 or step % 16 == 0):
            sample()
        if step in (1600, 97_500):
            began = time.process_time()
        if step in (4499, 100_399):
            results.append((time.process_time() - began) / 2899 * 1e6)
    close()
    return results


def ask(*call: Any, python: str = sys.executable) -> Any:
    command, env = [python, __file__, "--call", json.dumps(call)], {"PYTHONPATH": str(ROOT)}
    return json.loads(subprocess.check_output(command, env=os.environ | env))


def main(args: argparse.Namespace) -> None:
    from common import report

    if "rollouts" in args.parts:
        cases = {
            "np.savez": ["savez"],
            "parquet none": ["extend", "parquet", "none"],
            "hdf5 none": ["extend", "hdf5", "none"],
            "parquet zstd": ["extend", "parquet", "zstd"],
            "recorder": ["vector_recorder"],
        }
        rounds = [[ask("speed", *call) for call in cases.values()] for _ in range(args.rounds)]
        rates = dict(zip(cases, np.median(rounds, 0), strict=True))
        for clock, unit in enumerate(("wall clock", "CPU time")):
            for name, rate in rates.items():
                report(f"{name}, {unit}", rate[clock] / 1e6, "M steps/s")
            for name, baseline, target in [
                ("parquet none", "np.savez", 0.5),
                ("hdf5 none", "np.savez", 0.5),
                ("parquet zstd", "recorder", None),
            ]:
                ratio = rates[name][clock] / rates[baseline][clock]
                report(
                    f"extend {name} / {baseline}, {unit}", ratio, at_least=None if clock else target
                )
    if "memory" in args.parts:
        for count, lockstep, compression in [
            (20, False, "none"),
            (100, False, "none"),
            (40, True, "zstd"),
        ]:
            what = f"peak memory, {count} rollouts{' in lockstep' * lockstep}, {compression}"
            report(what, ask("peak", count, lockstep, compression), "MB", at_most=500)
    if "replay" in args.parts:
        ours, theirs = [], []
        for _ in range(args.rounds):
            ours.append(ask("replay", None))
            if args.dreamer:
                theirs.append(ask("replay", args.dreamer[1], python=args.dreamer[0]))
        early, late = np.median(ours, 0)
        report("add and a batch, at step 3,000", early, "us")
        report("add and a batch, at step 100,000", late, "us")
        report("step 100,000 / step 3,000", late / early, at_most=1)
        for step, own, their in zip(
            ("3,000", "100,000"), (early, late), zip(*theirs, strict=True), strict=False
        ):
            report(f"DreamerV3's Replay at step {step}", statistics.median(their), "us")
            report(f"ours / DreamerV3's at step {step}", own / statistics.median(their), at_most=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=["rollouts", "memory", "replay"])
    parser.add_argument("--dreamer", nargs=2, metavar=("PYTHON", "CHECKOUT"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--call", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.call is None:
        main(args)
    else:
        with tempfile.TemporaryDirectory(prefix="collector-benchmark-") as path:
            print(json.dumps(globals()[args.call[0]](path, *args.call[1:])))
