"""Sampling LeRobot datasets in place, beside LeRobotDataset under a DataLoader, and from S3.

    PATH="$(.ci/seaweedfs):$PATH" python benchmarks/lerobot_in_place.py --peer /path/to/python

`--peer` is an interpreter that has lerobot[dataset] and torchcodec. The samples are repeated to
1,000 episodes, which takes 4 GB of disk, and 4 GB more for the server. LeRobot reads only version
3, so both sides get an export of them; the version 2 layout is measured too. Linux only.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from common import CORPUS, report, scratch
from lerobot_run import BATCH, our_loader
from s3 import Link, s3_server

import collector

SAMPLES = CORPUS.parent / "samples"
#: The episodes of each sample that have their video.
USED = {"lerobot_v2": [2], "lerobot_v3": range(6)}
RUN = Path(__file__).with_name("lerobot_run.py")


def repeat(name: str, target: Path, episodes: int) -> None:
    """A dataset in the sample's layout. Its episodes share their videos, as hard links."""
    source = SAMPLES / name
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for folder in (target, *target.rglob("*/")):
        folder.chmod(0o755)
    table = pq.read_table(sorted(source.glob("data/*/*")), partitioning=None)
    own = [table.filter(pc.field("episode_index") == n) for n in USED[name]]
    tables = []
    for number in range(episodes):
        rows = own[number % len(own)]
        at = rows.schema.get_field_index("episode_index")
        tables.append(rows.set_column(at, "episode_index", [np.full(len(rows), number)]))
    if name == "lerobot_v3":
        listing = target / "meta/episodes/chunk-000/file-000.parquet"
        listed = pq.read_table(listing).take(np.arange(episodes) % len(own))
        pq.write_table(listed.set_column(0, "episode_index", [np.arange(episodes)]), listing)
        pq.write_table(pa.concat_tables(tables), target / "data/chunk-000/file-000.parquet")
        return
    (video,), lines = target.rglob("*.mp4"), []
    for number, rows in enumerate(tables):
        pq.write_table(rows, target / f"data/chunk-000/episode_{number:06d}.parquet")
        with contextlib.suppress(FileExistsError):
            os.link(video, video.with_name(f"episode_{number:06d}.mp4"))
        lines.append(json.dumps({"episode_index": number, "length": len(rows), "tasks": []}))
    (target / "meta/episodes.jsonl").write_text("\n".join(lines))


def run(python: str, side: str, folder: Path, seconds: float) -> dict[str, float]:
    """One side in a process of its own."""
    offline = {**os.environ, "HF_HOME": str(folder.parent / "hf"), "HF_HUB_OFFLINE": "1"}
    command = [python, RUN, side, folder, str(seconds)]
    done = subprocess.run(command, env=offline, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def beside_lerobot(name: str, folders: dict[str, Path], args: Any) -> None:
    sides = {layout: (sys.executable, "ours", folder) for layout, folder in folders.items()}
    sides["peer"] = args.peer, "peer", folders["v3"]
    run(*sides["peer"], 0)  # Its first run copies the tables into a cache.
    rounds = [{k: run(*own, args.seconds) for k, own in sides.items()} for _ in range(args.rounds)]
    found = {
        k: {m: statistics.median(r[k][m] for r in rounds) for m in rounds[0][k]} for k in sides
    }
    peer = found.pop("peer")
    for layout, ours in found.items():
        label = f"{name} as {layout} / LeRobot"
        ratio = {key: ours[key] / peer[key] for key in ours}
        report(f"{label}: samples a second", ratio["rate"], at_least=1.5)
        report(f"{label}: samples a CPU second", ratio["cpu_rate"], at_least=1.5)
        report(f"{label}: memory with a full queue", ratio["megabytes"], at_most=0.5)
        report(f"{label}: time to the first batch", ratio["first_with_imports"], at_most=1)
        report(f"{label}: the same after the imports", ratio["first"], at_most=1)
    for side, own in {**found, "LeRobot": peer}.items():
        print(f"    {side}: " + ", ".join(f"{key} {value:.4g}" for key, value in own.items()))


def from_s3(label: str, folder: Path, server: s3_server.Server, link: Link, args: Any) -> None:
    url = f"s3://{s3_server.BUCKET}/{folder.name}"
    server.upload(folder, url)
    sets = {"disk": collector.Dataset(folder)}
    sets["s3"] = collector.Dataset(url, storage_options=link.options)
    (camera,) = [name for name in sets["disk"].schema if name.startswith("observation.images")]
    episodes = len(sets["disk"])
    packet = sum(file.stat().st_size for file in folder.rglob("*.mp4")) / sets["disk"].steps

    def measure(side: str, seed: int, batches: int) -> np.ndarray:
        with link.counting() as spent, our_loader(sets[side], seed, prefetch=0) as loader:
            for _ in range(batches):
                next(loader)
        return spent / (batches * BATCH)

    def rate(side: str, seed: int, batches: int) -> tuple[float, np.ndarray]:
        with our_loader(sets[side], seed) as loader:
            next(loader)
            with link.counting() as spent:
                start = time.perf_counter()
                for _ in range(batches):
                    next(loader)
                elapsed = time.perf_counter() - start
        return batches * BATCH / elapsed, spent / (batches * BATCH)

    # Three samples an episode meet 95% of them, and so read their tables.
    cold = {side: rate(side, 0, 3 * episodes // BATCH + 1) for side in sets}
    rounds = [{s: rate(s, seed + 1, 20) for s in sets} for seed in range(args.rounds)]
    ratio = statistics.median(own["s3"][0] / own["disk"][0] for own in rounds)
    report(f"{label}: S3 / disk, the first 3 samples an episode", cold["s3"][0] / cold["disk"][0])
    report(f"{label}: S3 / disk, afterwards", ratio, at_least=0.7)
    exact = measure("s3", 99, 10)
    report(f"{label}: bytes fetched / the packets of 2 frames", exact[1] / (2 * packet), at_most=2)
    report(f"{label}: the same in the first 3 samples an episode", cold["s3"][1][1] / (2 * packet))
    report(f"{label}: requests a window", exact[0], "")
    proxy, store, client = np.mean([own["s3"][1][2:] for own in rounds], 0) * 1000
    disk = np.mean([own["disk"][1][4] for own in rounds]) * 1000
    print(
        f"    {camera}, CPU ms a window: {disk:.2f} from disk; from S3 {client:.2f} here, "
        f"{store:.2f} in the server and {proxy:.2f} in the proxy."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="without it, LeRobot is not measured")
    parser.add_argument("--no-s3", action="store_true")
    parser.add_argument("--samples", nargs="+", default=list(USED), choices=USED)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=15.0, help="the length of one round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder in which the datasets stay")
    args = parser.parse_args()
    if not args.no_s3 and not s3_server.installed():
        sys.exit(f"This benchmark {s3_server.MISSING}")
    os.environ.update(s3_server.isolating_environment())
    for name in args.samples:
        with scratch() as tmp:
            repeated, exported = ((args.keep or tmp) / f"{name}-{kind}" for kind in ("in", "out"))
            if not exported.exists():
                repeat(name, repeated, args.episodes)
                collector.convert(repeated, exported, "lerobot")
            folders = {"v3": exported} | ({"v2": repeated} if name == "lerobot_v2" else {})
            if args.peer:
                beside_lerobot(name, folders, args)
            if not args.no_s3:
                with s3_server.Server(tmp) as server, contextlib.closing(Link(server)) as link:
                    layout = name[-2:]
                    from_s3(f"{name} as {layout}", folders[layout], server, link, args)


if __name__ == "__main__":
    main()
