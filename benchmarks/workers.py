"""Two workers against one on dm_control pixels, and what the loop adds to a CartPole step.

    python benchmarks/workers.py [--episodes 8] [--max-steps 250] [--rounds 3] [--ray ADDRESS]

Without a GPU, Mesa draws each frame on all cores, so one worker already uses more than one. The
comparison is therefore made twice: with the whole machine, and with one core for each worker.
"""

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Iterator

import gymnasium
from common import report, scratch

import collector


@contextlib.contextmanager
def cores(count: int | None) -> Iterator[None]:
    """Confine this process, and so the workers that it starts, to `count` cores."""
    if count is None:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(before)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def walker(workers: int, args: argparse.Namespace) -> tuple[float, float, float]:
    """Steps a second, start-up included; the cores kept busy; CPU milliseconds a step."""
    with scratch() as folder:
        start, before = time.perf_counter(), sum(os.times()[:4])
        done = collector.collect(
            "dmc:walker-walk",
            folder,
            "parquet",
            episodes=args.episodes,
            seed=0,
            env_options={"max_steps": args.max_steps, "action_repeat": 2},
            workers=workers,
            ray=args.ray,
        )
        seconds, cpu = time.perf_counter() - start, sum(os.times()[:4]) - before
        if (stored := collector.Dataset(folder).steps) != args.episodes * args.max_steps:
            raise SystemExit(f"{workers} workers stored {stored} steps.")
    return done.steps / seconds, cpu / seconds, 1e3 * cpu / done.steps


def compare(title: str, confined: bool, args: argparse.Namespace) -> None:
    samples: dict[int, list[tuple[float, float, float]]] = {1: [], 2: []}
    for _ in range(args.rounds):
        for workers, own in samples.items():
            with cores(workers if confined else None):
                own.append(walker(workers, args))
    speeds = {}
    for workers, own in samples.items():
        speeds[workers], busy, cpu = map(statistics.median, zip(*own, strict=True))
        report(f"{title}: workers={workers}", speeds[workers], "steps/s")
        if args.ray is None:
            report(f"{title}: workers={workers}, cores kept busy", busy, "cores")
            report(f"{title}: workers={workers}, CPU time a step", cpu, "ms")
    report(f"{title}: two workers against one", speeds[2] / speeds[1], at_least=1.7)


def loop_cost(steps: int = 50_000) -> None:
    def plain() -> None:
        env, left = gymnasium.make("CartPole-v1"), steps
        while left > 0:
            env.reset(seed=left)
            left -= 1
            while not any(env.step(env.action_space.sample())[2:4]):
                left -= 1

    def collected() -> None:
        with scratch() as folder:
            collector.collect("CartPole-v1", folder, "parquet", steps=steps, seed=0)

    costs: dict[str, list[float]] = {"a plain loop that stores nothing": [], "collect": []}
    for _ in range(3):
        for own, run in zip(costs.values(), (plain, collected), strict=True):
            start = time.process_time()
            run()
            own.append(1e6 * (time.process_time() - start) / steps)
    for name, own in costs.items():
        report(f"CartPole, CPU time a step: {name}", statistics.median(own), "us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--episodes", type=int, default=8)
    parser.add_argument("--max-steps", type=int, default=250, help="at most 500")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ray", metavar="ADDRESS", help="a cluster that sees the temporary folder")
    args = parser.parse_args()
    loop_cost()
    compare("walker, whole machine", False, args)
    if args.ray is None and hasattr(os, "sched_setaffinity"):
        compare("walker, a core for each worker", True, args)


if __name__ == "__main__":
    main()
