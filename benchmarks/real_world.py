"""Live sensors, bags and folders of videos.

    python benchmarks/real_world.py [sensors] [bag] [videos] [opening]

The robot has two 640x480 JPEG cameras at 30 Hz, joints at 200 and force at 500. `sensors` runs it
in real time for MINUTES, by default 10. `bag` needs mcap-ros2-support, and `videos` torchcodec.
"""

import array
import functools
import io
import multiprocessing
import os
import statistics
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from common import folder_bytes, megabytes, rates, report, run_parts
from frames import footage
from PIL import Image

import collector

RATES = {"top": 30, "wrist": 30, "joints": 200, "force": 500}
MAPPING = {"top": "/top", "wrist": "/wrist", "joints": "/joints", "force": "/force.wrench"}
RULES = {"joints": "linear", "force": "all"}


def jpegs() -> list[bytes]:
    def encoded(frame: np.ndarray) -> bytes:
        Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=95)
        return file.getvalue()

    return list(map(encoded, footage("rgb480")))


def run_robot(put: Callable[[str, Any], object], seconds: float) -> tuple[float, np.ndarray, list]:
    """Return the cores in use, how long each `put` took, and the memory every five seconds."""
    frames, waits, memory = jpegs(), {name: array.array("f") for name in RATES}, []

    def sense(name: str) -> None:
        numbers = np.zeros(7, np.float32)
        for count in range(int(seconds * RATES[name])):
            time.sleep(max(0, began + count / RATES[name] - time.perf_counter()))
            value = bytearray(frames[count % len(frames)]) if RATES[name] == 30 else numbers
            before = time.perf_counter()
            put(name, value)
            waits[name].append(time.perf_counter() - before)

    began, cpu = time.perf_counter(), time.process_time()
    threads = [threading.Thread(target=sense, args=[name]) for name in RATES]
    for thread in threads:
        thread.start()
    while threads[-1].is_alive():
        threads[-1].join(5)
        memory.append(megabytes("VmRSS"))
    for thread in threads:
        thread.join()
    return (time.process_time() - cpu) / seconds, np.concatenate([*waits.values()]), memory


def sensors(folder: Path) -> None:
    seconds = 60 * float(os.environ.get("MINUTES", 10))
    with collector.SensorRecorder(folder / "live", "parquet", fps=30, rules=RULES) as robot:
        robot.start()
        cores, waits, memory = run_robot(robot.put, seconds)
        print(robot.stop())
    report("Cores in use, the sensors' own threads included", cores, "", at_most=0.15)
    report("The sensors' threads alone", run_robot(lambda name, value: None, 10)[0], "")
    report("put, at the 99.9th percentile", 1000 * np.quantile(waits, 0.999), "ms", at_most=2)
    tenth = max(1, len(memory) // 10)
    report("Memory in the second tenth of the take", max(memory[tenth : 2 * tenth]), "MB")
    report("Memory in the last tenth", max(memory[-tenth:]), "MB")


def write_bag(path: Path, size: float) -> None:
    from rosbags import rosbag2, typesys

    store, frames = typesys.get_typestore(typesys.Stores.ROS2_HUMBLE), jpegs()

    def make(kind: str, *fields: Any) -> Any:
        return store.types[kind.replace("/", "/msg/")](*fields)

    def message(name: str, count: int, stamp: int) -> Any:
        header = make("std_msgs/Header", make("builtin_interfaces/Time", *divmod(stamp, 10**9)), "")
        if name == "joints":
            return make("sensor_msgs/JointState", header, [*"abcdefg"], *np.full((3, 7), count / 9))
        if name == "force":
            wrench = make(
                "geometry_msgs/Wrench", *[make("geometry_msgs/Vector3", count / 7, 0, 1)] * 2
            )
            return make("geometry_msgs/WrenchStamped", header, wrench)
        data = np.frombuffer(frames[count % len(frames)], np.uint8)
        return make("sensor_msgs/CompressedImage", header, "jpeg", data)

    with rosbag2.Writer(path, version=9, storage_plugin=rosbag2.StoragePlugin.MCAP) as writer:
        kinds = {name: message(name, 0, 0).__msgtype__ for name in RATES}
        topics = {n: writer.add_connection(f"/{n}", k, typestore=store) for n, k in kinds.items()}
        for second in range(int(size / 60 / statistics.mean(map(len, frames)))):
            due = [(10**9 * n // hz, name, n) for name, hz in RATES.items() for n in range(hz)]
            for offset, name, n in sorted(due):
                stamp = (1_700_000_000 + second) * 10**9 + offset
                data = store.serialize_cdr(message(name, second * 30 + n, stamp), kinds[name])
                writer.write(topics[name], stamp, data)


def decode_with_mcap(path: Path) -> None:
    from mcap.reader import make_reader
    from mcap_ros2.decoder import DecoderFactory

    with next(path.glob("*.mcap")).open("rb") as file:
        for _ in make_reader(file, decoder_factories=[DecoderFactory()]).iter_decoded_messages():
            pass


def decode_with_rosbags(path: Path) -> None:
    from rosbags.highlevel import AnyReader

    with AnyReader([path]) as reader:
        for connection, _, data in reader.messages():
            reader.deserialize(data, connection.msgtype)


def import_bag(path: Path) -> None:
    collector.convert(
        path, f"{path}-{os.getpid()}", "parquet", fps=30, mapping=MAPPING, rules=RULES
    )


def measured(call: Callable[[Path], None], path: Path) -> tuple[float, float]:
    began = time.perf_counter()
    call(path)
    return time.perf_counter() - began, megabytes("VmHWM")


def bag(folder: Path) -> None:
    write_bag(path := folder / "bag", 1e9)
    os.sync()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        calls = import_bag, decode_with_mcap, decode_with_rosbags
        rounds = np.array([[pool.apply(measured, (c, path)) for c in calls] for _ in range(3)])
    seconds = rounds[..., 0]
    report(f"Importing {folder_bytes(path) / 1e9:.2f} GB", np.median(seconds[:, 0]), "s")
    for at, name in enumerate(("mcap", "rosbags"), 1):
        ratio = np.median(seconds[:, 0] / seconds[:, at])
        report(f"Over decoding every message with {name}", ratio, at_most=1.5)
    report("Peak memory", rounds[:, 0, 1].max(), "MB", at_most=500)


def write_videos(folder: Path, frames: np.ndarray, options: dict[str, str], count: int) -> Path:
    import av

    folder.mkdir()
    with av.open(str(first := folder / "0.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=30, options=options)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    for number in range(1, count):
        (folder / f"{number}.mp4").write_bytes(first.read_bytes())
    return folder


def videos(folder: Path) -> None:
    from torchcodec.decoders import VideoDecoder

    frames, rng = footage("rgb224"), np.random.default_rng(0)
    kinds = {"x264's defaults": {}, "a key frame in 8": {"g": "8", "bf": "0"}}
    for number, (kind, options) in enumerate(kinds.items()):
        path = write_videos(folder / f"videos{number}", frames, options, 50)
        decoders = [
            VideoDecoder(f, seek_mode="approximate", num_ffmpeg_threads=1) for f in path.iterdir()
        ]
        for length, skip in ((16, 1), (4, 5)):

            def theirs(decoders: list = decoders, length: int = length, skip: int = skip) -> None:
                for start in rng.integers(len(frames) - length * skip, size=8).tolist():
                    decoders[rng.integers(50)].get_frames_in_range(
                        start, start + length * skip, skip
                    )

            data, alone = collector.Dataset(path, cache_bytes=0), {"threads": 1, "prefetch": 0}
            loader = collector.SequenceLoader(
                data, 8, length, frame_skip=skip, processes=0, **alone
            )
            calls = {"ours": functools.partial(next, loader), "theirs": theirs}
            found = rates(calls, seconds=0.8, rounds=5, clock=time.process_time)
            title = f"{kind}, {length} frames at skip {skip}: over torchcodec"
            report(title, found["ours"] / found["theirs"], at_least=1)


def opening(folder: Path) -> None:
    from unittest import mock

    seconds, frames = {}, footage("rgb224")[:60, :64, :64].copy()
    for count in (1000, 10_000):
        path = write_videos(folder / f"many{count}", frames, {}, count)
        with mock.patch("collector.formats.frames.decode.VideoDecoder.frames") as decoding:
            began = time.process_time()
            collector.Dataset(path)
            seconds[count] = time.process_time() - began
    report("Opening 10,000 videos", seconds[10_000], "s")
    report("Over opening 1,000", seconds[10_000] / seconds[1000], at_most=11)
    report("Frames decoded", decoding.call_count, "", at_most=0)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*Key frames")
    run_parts(sensors, bag, videos, opening)
