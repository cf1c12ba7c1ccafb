"""A loader's first `state_dict` on 50,000 LeRobot episodes, beside reading their tables once.

python benchmarks/lerobot_ids.py

It needs the ids of all episodes. Each has 100 rows of 14 joints. Videos are hard links to one
of drawn noise. The tables are read with pyarrow, on one thread as the ids are.
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from common import report, scratch

import collector

ROWS, FPS, PER_FILE = 100, 30, 1000


def table_of(first: int, count: int) -> pa.Table:
    rng, row = np.random.default_rng(first), np.arange(count * ROWS)
    vectors = {
        name: pa.FixedSizeListArray.from_arrays(rng.random(row.size * 14, np.float32), 14)
        for name in ("observation.state", "action")
    }
    counters = {"frame_index": row % ROWS, "episode_index": first + row // ROWS}
    counters |= {"index": first * ROWS + row, "task_index": row * 0}
    return pa.table(vectors | {"timestamp": np.float32(row % ROWS / FPS)} | counters)


def write_video(path: Path, frames: int) -> None:
    rng = np.random.default_rng(0)
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", FPS, {"g": "2", "preset": "ultrafast"})
        stream.width = stream.height = 16
        for _ in range(frames):
            pixels = rng.integers(0, rng.integers(8, 256), (16, 16, 3), np.uint8)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        file.mux(stream.encode())


def write(root: Path, episodes: int, version: int, cameras: int, group_rows: int) -> None:
    per_file, keys = 1 if version == 2 else PER_FILE, [f"camera{n}" for n in range(cameras)]
    for name in ("meta/episodes/0", "data", *keys):
        (root / name).mkdir(parents=True)
    for file in range(episodes // per_file):
        table = table_of(file * per_file, per_file)
        pq.write_table(table, root / f"data/{file}.parquet", row_group_size=group_rows)
        for key in keys:
            if file:
                os.link(root / f"{key}/0.mp4", root / f"{key}/{file}.mp4")
            else:
                write_video(root / f"{key}/0.mp4", per_file * ROWS)
    listed = [{"episode_index": n, "length": ROWS, "tasks": ["lift"]} for n in range(episodes)]
    for number, own in enumerate(listed if version == 3 else ()):
        for prefix in ("data", *(f"videos/{key}" for key in keys)):
            start = number % per_file * ROWS / FPS
            own |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": number // per_file}
            own |= {f"{prefix}/from_timestamp": start, f"{prefix}/to_timestamp": start + ROWS / FPS}
    pq.write_table(pa.Table.from_pylist(listed), root / "meta/episodes/0/0.parquet")
    (root / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, listed)))
    (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "lift"}')
    name = "{episode_index}" if version == 2 else "{file_index}"
    info = {"codebase_version": f"v{version}.0", "fps": FPS, "data_path": f"data/{name}.parquet"}
    info["video_path"] = f"{{video_key}}/{name}.mp4"
    info["features"] = {key: {"dtype": "video", "shape": [16, 16, 3]} for key in keys}
    (root / "meta/info.json").write_text(json.dumps(info))


def measure(root: Path) -> tuple[float, float]:
    start = time.process_time()
    for file in (root / "data").iterdir():
        pq.ParquetFile(file).read(use_threads=False)
    tables = time.process_time() - start
    with collector.SequenceLoader(root, 64, 2, columns=["action"]) as loader:
        start = time.process_time()
        loader.state_dict()
        return time.process_time() - start, tables


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=50_000)
    episodes = parser.parse_args().episodes
    layouts = {
        "v3, a row group an episode": (3, ROWS),
        "v3, a row group a file": (3, ROWS * PER_FILE),
        "v2": (2, ROWS),
    }
    for name, (version, group_rows) in layouts.items():
        for cameras in (0, 2):
            with scratch() as root:
                write(root, episodes, version, cameras, group_rows)
                runs = [measure(root) for _ in range(3)]
            what = f"{name}, {cameras} cameras"
            report(f"{what}: the first state_dict", statistics.median(a for a, _ in runs), "s")
            ratio = statistics.median(a / b for a, b in runs)
            report(f"{what}: over reading the tables", ratio, at_most=2)


if __name__ == "__main__":
    main()
