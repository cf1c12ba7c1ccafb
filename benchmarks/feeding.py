"""How much of the machine a loader uses, and how well it keeps a GPU fed.

    python benchmarks/feeding.py [ceiling] [helpers] [threads] [planning] [training] [state]

Batches are uncached: 128 Diffusion Policy windows of two frames, or 16x64 rows of walker. The
ceiling is as many separate one-thread loaders as there are cores. `training` and `state` need a
GPU, and `training` needs torchvision.
"""

import functools
import multiprocessing
import os
import pickle
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import corpus, rates, report, run_parts, write
from frames import episode_of, footage, repeat
from windows import states

import collector
from collector import Dataset, SequenceLoader
from collector._cores import usable_cores
from collector.read import shard_reads

CAMERAS = {
    "H.264, 224x224": ("rgb224", "h264"),
    "H.264, 640x480": ("rgb480", "h264"),
    "JPEG, 224x224": ("rgb224", "jpeg"),
}
KINDS = [*CAMERAS, "walker"]
CHUNKS = {"offsets": {"image": [-1, 0], "action": range(1, 17)}, "pad": "edge"}
SECONDS, ROUNDS = float(os.environ.get("SECONDS_A_ROUND", 1)), 3


def loader(folder: Path, kind: str, **options: Any) -> SequenceLoader:
    if not (path := folder / kind).exists():
        if kind == "walker":
            write(path, corpus("walker"), "parquet")
        else:
            name, codec = CAMERAS[kind]
            one = folder / f"one of {kind}"
            write(one, [episode_of(footage(name))], "parquet", codecs={"image": codec})
            repeat(one, path, 64)
    data = Dataset(path, cache_bytes=0)
    if kind == "walker":
        return SequenceLoader(data, 16, 64, **options)
    return SequenceLoader(data, 128, **CHUNKS, **options)


def rate(batches: SequenceLoader) -> float:
    """Batches a second. Those that were made ahead while it was idle do not count."""
    for _ in range(9 if batches.report().processes else 3):
        next(batches)
    count, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < SECONDS or count < 3:
        next(batches)
        count += 1
    return count / elapsed


def warmed(batches: SequenceLoader) -> SequenceLoader:
    """It has had the time to start its helpers, if it wants any."""
    began = time.perf_counter()
    while time.perf_counter() < began + 2 + usable_cores() / 4:
        next(batches)
    return batches


def _separate(folder: Path, kind: str, start: Any, results: Any) -> None:
    batches = loader(folder, kind, threads=1, prefetch=0, processes=0)
    while True:
        start.wait()
        results.put(rate(batches))


def over_separate(folder: Path, kind: str, ours: SequenceLoader, count: int) -> float:
    context = multiprocessing.get_context("spawn")
    start, results = context.Barrier(count + 1), context.Queue()
    arguments = folder, kind, start, results
    workers = [context.Process(target=_separate, args=arguments, daemon=True) for _ in range(count)]
    for worker in workers:
        worker.start()
    ratios = []
    for _ in range(ROUNDS):
        start.wait()
        ceiling = sum(results.get() for _ in workers)
        ratios.append(rate(ours) / ceiling)
        time.sleep(0.5)  # It goes on making batches ahead.
    for worker in workers:
        worker.kill()
    return statistics.median(ratios)


def ceiling(folder: Path) -> None:
    cores = usable_cores()
    for kind in KINDS:
        with warmed(loader(folder, kind)) as ours:
            ratio = over_separate(folder, kind, ours, cores)
        report(f"{kind}: the defaults over the ceiling of {cores} cores", ratio, at_least=0.8)


def cpu_a_batch(batches: SequenceLoader) -> float:
    count, began, cpu = 0, time.perf_counter(), time.process_time()
    while time.perf_counter() < began + SECONDS:
        next(batches)
        count += 1
    return (time.process_time() - cpu) / count


def helper_megabytes() -> float:
    """The most that a child process has resident, beside the shared batches."""
    sizes = [0.0]
    for file in Path("/proc").glob("[0-9]*/status"):
        fields = dict(line.split(":", 1) for line in file.read_text().splitlines())
        if int(fields["PPid"]) == os.getpid() and int(fields.get("RssShmem", "0 kB").split()[0]):
            sizes.append(sum(int(fields[n].split()[0]) for n in ("RssAnon", "RssFile")) / 1000)
    return max(sizes)


def helpers(folder: Path) -> None:
    for kind in ("H.264, 224x224", "JPEG, 224x224", "walker"):
        alone = loader(folder, kind, threads=1, prefetch=0, processes=0)
        with warmed(loader(folder, kind, processes=2)) as ours:
            shares = []
            for _ in range(ROUNDS):
                caller = cpu_a_batch(ours)
                time.sleep(0.3)
                shares.append(caller / cpu_a_batch(alone))
            what = "the caller's CPU time over all the work, in %"
            report(f"{kind}: {what}", 100 * statistics.median(shares), "%", at_most=5)
            next(ours)
            report(f"{kind}: memory of a helper", helper_megabytes(), "MB", at_most=100)
            ratio = over_separate(folder, kind, ours, 2)
            report(f"{kind}: processes=2 over two separate loaders", ratio, at_least=0.9)


def threads(folder: Path) -> None:
    for kind in ("H.264, 224x224", "walker"):
        found = {n: loader(folder, kind, threads=n, processes=0) for n in (1, 2, 4, 8, 16)}
        rounds = [{n: rate(batches) for n, batches in found.items()} for _ in range(ROUNDS)]
        for n in list(found)[1:]:
            report(f"{kind}: {n} threads over one", statistics.median(r[n] / r[1] for r in rounds))


def planning(folder: Path) -> None:
    """Everything but carrying out the plan counts as planning, and so does pickling it."""
    batches = loader(folder, "H.264, 224x224", threads=1, prefetch=0, processes=0)
    carry_out = shard_reads.carry_out

    def with_call(call: Callable[..., object]) -> None:
        shard_reads.carry_out = call
        next(batches)

    with_call(carry_out)
    calls = {"all": carry_out, "planning": lambda plan, *_, **__: pickle.dumps(plan)}
    timed = {name: functools.partial(with_call, call) for name, call in calls.items()}
    found = rates(timed, clock=time.process_time, rounds=5)
    shard_reads.carry_out = carry_out
    share = 100 / (found["planning"] / found["all"] - 1)
    report("H.264, 224x224: planning over decoding", share, "%", at_most=3)


def training(folder: Path) -> None:
    import torch
    import torchvision

    model = torchvision.models.resnet18().cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    shift = collector.transforms.RandomShift()
    batches = warmed(loader(folder, "H.264, 224x224", device="cuda", transform=shift))

    def train(get: Callable[[], Any]) -> None:
        for _ in range(20):
            images = get()["image"].flatten(0, 1).permute(0, 3, 1, 2) / 255
            with torch.autocast("cuda", torch.bfloat16):
                model(images).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()

    fixed = next(batches)
    found = rates({"fed": lambda: train(batches.__next__), "fixed": lambda: train(lambda: fixed)})
    report("ResNet-18 over the same on a fixed batch", found["fed"] / found["fixed"], at_least=0.95)
    print(batches.report())


def state(folder: Path) -> None:
    import torch

    write(folder / "state", states(1000, 48), "parquet")
    batches = SequenceLoader(folder / "state", 32768, 2, device="cuda", device_bytes=2**31)
    found = rates({"batch": lambda: (next(batches), torch.cuda.synchronize())})
    report("32768x2 of state, on the GPU", 1000 / found["batch"], "ms", at_most=1)


if __name__ == "__main__":
    run_parts(ceiling, helpers, threads, planning, optional=(training, state))
