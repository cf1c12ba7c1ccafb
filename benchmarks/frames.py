"""Camera frames: size, PSNR and sampling speed, beside torchcodec, LeRobot and stable-worldmodel.

    python benchmarks/frames.py [--lerobot PYTHON] [--swm PYTHON] [--only rgb224 keep ...]

Each PYTHON is that of an environment with the peer; without it, the peer is left out. The frames of
`../shared/corpus/arm` and of `../shared/samples/lerobot_v2` are repeated to outgrow the processor's
caches. Speeds are wanted frames a second, with no cache of ours; those of one core are by CPU time.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from common import CORPUS, folder_bytes, report, scratch, write
from PIL import Image

import collector
from collector.dataset.dataset import view_of
from collector.schema.columns import FLAGS
from collector.schema.records import new_id
from collector.write.chunk import Chunk
from collector.write.publisher import Publisher

BATCH = 16
#: Frames in a window, and their distance.
WINDOWS = [(1, 1), (4, 5), (16, 1)]
CODECS = {"h264": "h264", "jpeg": collector.Codec("jpeg", 95), "av1": "av1"}
SAMPLE = CORPUS.parent / "samples/lerobot_v2"
Rate = Callable[[int, int], float]


def footage(name: str) -> np.ndarray:
    return np.stack([np.asarray(Image.open(f)) for f in sorted((CORPUS / "arm" / name).iterdir())])


def episode_of(frames: np.ndarray) -> dict[str, np.ndarray]:
    rows = len(frames)
    return {"image": frames, "action": np.zeros((rows, 2), np.float32), "reward": np.zeros(rows)}


def psnr(found: np.ndarray, frames: np.ndarray) -> float:
    errors = [
        np.square(a - b.astype(np.float32)).mean() for a, b in zip(found, frames, strict=False)
    ]
    return 10 * np.log10(255**2 / np.mean(errors))


def repeat(source: Path, target: Path, times: int) -> Path:
    """Copies of a dataset's first episode, with its packets as they are."""
    view = view_of(collector.Dataset(source))
    episode, columns = view.episode(0), [c for c in view.columns() if c.name not in FLAGS]
    arrays = {
        c.name: episode.packets(c, 0, episode.rows) or episode.read_column(c, 0, episode.rows)
        for c in columns
    }
    with contextlib.closing(Publisher(target, "parquet", flush_seconds=3600)) as publisher:
        admitted, part = publisher.admit(columns), episode.part._replace(start=0, rows=episode.rows)
        for _ in range(times):
            publisher.submit(Chunk(admitted, arrays, [part._replace(id=new_id())]))
    return target


def ours(
    data: collector.Dataset, seconds: float, threads: int | None, count: int, stride: int
) -> float:
    """One thread is timed by its CPU time, and more by the wall clock."""
    (name,) = (name for name, column in data.schema.items() if len(column.shape) == 3)
    clock, prefetch = (time.process_time, 0) if threads == 1 else (time.monotonic, None)
    options = {"offsets": {name: range(0, count * stride, stride)}, "columns": [name, "action"]}
    with collector.SequenceLoader(
        data, BATCH, threads=threads, prefetch=prefetch, **options
    ) as loader:
        for _ in range(1 if threads == 1 else 10):
            next(loader)
        batches, began = 0, clock()
        while (spent := clock() - began) < seconds:
            next(loader)
            batches += 1
    return batches * BATCH * count / spent


def uncached(path: Path | str, **options: Any) -> collector.Dataset:
    return collector.Dataset(path, cache_bytes=0, **options)


@contextlib.contextmanager
def peer(python: str | None) -> Any:
    """Yield a function that calls one of `frames_peers.py`; None without a Python."""
    if python is None:
        yield None
        return
    command = [python, "-P", str(Path(__file__).with_name("frames_peers.py"))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, **pipes) as process:

        def call(*message: Any) -> Any:
            print(json.dumps(message, default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield call


def measure(candidates: dict[str, Rate], rounds: int) -> dict[str, np.ndarray]:
    """For each candidate, its speeds as [window, round]. They take turns."""
    found = {name: np.zeros((len(WINDOWS), rounds)) for name in candidates}
    for (at, window), turn in itertools.product(enumerate(WINDOWS), range(rounds)):
        for name, rate in candidates.items():
            found[name][at, turn] = rate(*window)
    return found


def show(speeds: dict[str, np.ndarray], facts: dict[str, tuple[float, float]]) -> None:
    print(f"{'':<28}{'bytes':>8}{'PSNR':>7}", *(f"{n:>4}x{k:<3}" for n, k in WINDOWS))
    for name, found in speeds.items():
        size, quality = facts.get(name, (np.nan, np.nan))
        print(f"{name:<28}{size:8,.0f}{quality:7.1f}", *(f"{x:8,.0f}" for x in np.median(found, 1)))


def compare(speeds: dict[str, np.ndarray], one: str, other: str, target: float) -> None:
    if other in speeds:
        for (count, stride), ratios in zip(WINDOWS, speeds[one] / speeds[other], strict=True):
            what = f"{one} over {other}, {count} at stride {stride}"
            report(what, statistics.median(ratios), at_least=target)


def sample_corpus(name: str, tmp: Path, args: Any, lerobot: Any, swm: Any) -> None:
    frames, seconds = footage(name), args.seconds
    print(f"\n{name}")
    facts, candidates, repeats = {}, {}, 0
    for label, codec in reversed(CODECS.items()):
        write(one := tmp / f"one-{label}", [episode_of(frames)], "parquet", codecs={"image": codec})
        repeats = repeats or args.megabytes * 10**6 // folder_bytes(one)
        data = uncached(repeat(one, tmp / label, repeats))
        facts[label] = (
            folder_bytes(tmp / label) / repeats / len(frames),
            psnr(data[0]["image"], frames),
        )
        candidates[label] = partial(ours, data, seconds, 1)
    two = partial(ours, uncached(tmp / "h264"), 3 * seconds, 2)
    candidates["h264, two threads"] = two
    resized = ["h264", "jpeg"] * (frames.shape[1] > 224)
    for label in resized:
        small = uncached(tmp / label, resize={"image": (224, 224)})
        candidates[f"{label}, resized"] = partial(ours, small, seconds, 1)
    np.save(source := tmp / "frames.npy", frames)
    if lerobot:
        # "av1" has LeRobot's default settings, and the export copies its packets.
        collector.convert(tmp / "av1", exported := tmp / "lerobot", "lerobot", fps=30)
        facts["torchcodec"] = (
            folder_bytes(exported / "videos") / repeats / len(frames),
            facts["av1"][1],
        )
        candidates["torchcodec"] = lambda *window: lerobot("torchcodec", exported, *window, seconds)
        candidates["LeRobot"] = lambda *window: lerobot("lerobot", exported, *window, 3 * seconds)
    if swm:
        for label, path in zip(
            ("Lance", "swm mp4"), swm("swm_write", source, repeats, tmp), strict=True
        ):
            swm("swm_frames", path, len(frames) - 1, out := tmp / "out.npy")
            facts[label] = (
                folder_bytes(Path(path)) / repeats / len(frames),
                psnr(np.load(out), frames),
            )
            candidates[label] = partial(
                lambda own, *window: swm("swm", own, *window, seconds), path
            )
    show(speeds := measure(candidates, args.rounds), facts)
    report("h264 over LeRobot's AV1: bytes", facts["h264"][0] / facts["av1"][0], at_most=1.2)
    report("h264 below LeRobot's AV1: PSNR", facts["av1"][1] - facts["h264"][1], "dB", at_most=1.5)
    compare(speeds, "h264", "torchcodec", 2)
    compare(speeds, "h264, two threads", "LeRobot", 3)
    compare(speeds, "h264, two threads", "h264", 1.7)
    compare(speeds, "jpeg", "Lance", 1.5)
    if swm:
        report("jpeg over Lance: bytes", facts["jpeg"][0] / facts["Lance"][0], at_most=1)
    for label in resized:
        compare(speeds, f"{label}, resized", label, 1)


def sample_kept(tmp: Path, args: Any, lerobot: Any) -> None:
    print("\nsamples/lerobot_v2")
    (video,) = SAMPLE.rglob("*.mp4")
    shutil.copytree(SAMPLE, source := tmp / "source")
    info = json.loads((source / "meta/info.json").read_text())
    features = info["features"].items()
    info["features"] = {
        k: f for k, f in features if f["dtype"] != "video" or k == video.parent.name
    }
    (source / "meta/info.json").write_text(json.dumps(info))
    for name, codecs in (("kept", "keep"), ("decoded", None)):
        collector.convert(source, tmp / name, "parquet", codecs=codecs, partial=True)
    kept, decoded = (uncached(tmp / name)[0][video.parent.name] for name in ("kept", "decoded"))
    report(
        "keep: pixels that differ from a decoding import", (kept != decoded).sum(), "", at_most=0
    )
    stored = view_of(uncached(tmp / "kept")).index.shard(0).stored_bytes(video.parent.name)
    report("keep over the mp4: bytes", stored / video.stat().st_size, at_most=1.05)
    repeats = args.megabytes * 10**6 // stored
    data = uncached(repeat(tmp / "kept", tmp / "keep", repeats))
    candidates = {"keep": partial(ours, data, args.seconds, 1)}
    if lerobot:
        (copies := tmp / "copies").mkdir()
        for number in range(repeats):
            shutil.copy(video, copies / f"{number}.mp4")
        lerobot("torchcodec_frames", copies, 50, out := tmp / "out.npy")
        gap = np.abs(np.load(out).astype(np.int16) - kept[:50]).max()
        report("keep: largest difference from torchcodec's pixels", gap, "", at_most=0)
        candidates["torchcodec"] = lambda *window: lerobot(
            "torchcodec", copies, *window, args.seconds
        )
    show(speeds := measure(candidates, args.rounds), {"keep": (stored / len(kept), np.nan)})
    compare(speeds, "keep", "torchcodec", 1.1)


def depth(tmp: Path, args: Any) -> None:
    frames, sizes, candidates = footage("depth480")[..., None], {}, {}
    for codec in ("lossless", "delta"):
        episode = episode_of(np.concatenate([frames] * 2))
        write(tmp / codec, [episode] * 16, "parquet", codecs={"image": codec})
        sizes[codec] = folder_bytes(tmp / codec) / 32 / len(frames), np.inf
        candidates[codec] = partial(ours, uncached(tmp / codec), args.seconds, 1)
    print("\ndepth480")
    show(speeds := measure(candidates, args.rounds), sizes)
    report("delta over zstd alone: bytes", sizes["delta"][0] / sizes["lossless"][0], at_most=0.8)
    report("delta over zstd alone: speed", np.median(speeds["delta"] / speeds["lossless"]))


class Cameras(gymnasium.Env):
    def __init__(self, frames: np.ndarray) -> None:
        camera = gymnasium.spaces.Box(0, 255, frames.shape[1:], np.uint8)
        self.observation_space = gymnasium.spaces.Dict({"top": camera, "wrist": camera})
        self.action_space, self._frames, self._step = gymnasium.spaces.Discrete(2), frames, 0

    def reset(self, **_: Any) -> Any:
        return self.step(0)[0], {}

    def step(self, action: int) -> Any:
        self._step += 1
        top, wrist = (self._frames[n % len(self._frames)] for n in (self._step, -self._step))
        return {"top": top, "wrist": wrist}, 0.0, False, False, {}


def record(tmp: Path, minutes: float) -> None:
    env, codecs = Cameras(footage("rgb480")), dict.fromkeys(("top", "wrist"), "h264")
    waits, memory, cpu = [], [], time.process_time()
    with collector.CollectDataset(env, tmp, "parquet", codecs=codecs) as env:
        env.reset()
        began = time.monotonic()
        for step in range(int(minutes * 60 * 30)):
            time.sleep(max(0, began + step / 30 - time.monotonic()))
            before = time.perf_counter()
            env.step(0)
            waits.append(time.perf_counter() - before)
            memory.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6)
    print(f"\nTwo 640x480 cameras at 30 frames a second, for {minutes:g} minutes")
    report("Longest step", 1e3 * max(waits), "ms", at_most=10)
    report("Steps over 10 ms", sum(wait > 0.01 for wait in waits), f"of {len(waits)}")
    report("Median step", 1e3 * statistics.median(waits), "ms")
    report("Cores in use", (time.process_time() - cpu) / (minutes * 60), "")
    print(
        "Peak memory in each fifth, MB:", *(f"{own.max():.0f}" for own in np.array_split(memory, 5))
    )


def from_s3(tmp: Path, args: Any) -> None:
    from s3 import Link, s3_server

    write(tmp / "one", [episode_of(footage("rgb224"))], "parquet", codecs={"image": "h264"})
    local = repeat(tmp / "one", tmp / "local", args.megabytes * 10**6 // folder_bytes(tmp / "one"))
    os.environ.update(s3_server.isolating_environment())
    (home := tmp / "server").mkdir()
    with s3_server.Server(home) as server, contextlib.closing(Link(server)) as link:
        url = f"s3://{s3_server.BUCKET}/frames"
        for file in local.iterdir():
            server.put(f"{url}/{file.name}", file.read_bytes())
        places = {"disk": uncached(local), "S3": uncached(url, storage_options=link.options)}
        candidates = {
            name: partial(ours, own, 4 * args.seconds, None) for name, own in places.items()
        }
        print("\nrgb224 as H.264, behind 20 ms a request")
        show(speeds := measure(candidates, args.rounds), {})
    compare(speeds, "S3", "disk", 0.7)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["rgb224", "rgb480", "keep", "depth", "record", "s3"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--lerobot", metavar="PYTHON")
    parser.add_argument("--swm", metavar="PYTHON")
    parser.add_argument("--megabytes", type=int, default=64, help="of video in each dataset")
    parser.add_argument("--seconds", type=float, default=0.5, help="of each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--minutes", type=float, default=10, help="of recording")
    args = parser.parse_args()
    for part in args.only:
        with scratch() as tmp:
            if part in parts[:3]:
                with peer(args.lerobot) as lerobot, peer(args.swm) as swm:
                    if part == "keep":
                        sample_kept(tmp, args, lerobot)
                    else:
                        sample_corpus(part, tmp, args, lerobot, swm)
            elif part == "record":
                record(tmp, args.minutes)
            else:
                {"depth": depth, "s3": from_s3}[part](tmp, args)


if __name__ == "__main__":
    main()
