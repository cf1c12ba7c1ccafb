"""The peers of `frames.py`. That runs this file in each peer's own Python."""

import functools
import json
import resource
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import torch

BATCH = 16
torch.set_num_threads(1)
rng = np.random.default_rng(0)


def rate(call, frames, seconds, clock=time.process_time):
    call()
    count, began = 0, clock()
    while (spent := clock() - began) < seconds:
        call()
        count += 1
    return count * frames / spent


@functools.cache
def decoders(folder):
    from torchcodec.decoders import VideoDecoder

    options = {"seek_mode": "approximate", "num_ffmpeg_threads": 1, "dimension_order": "NHWC"}
    return [VideoDecoder(file, **options) for file in sorted(Path(folder).rglob("*.mp4"))]


def torchcodec(folder, count, stride, seconds):
    """Frames a second of CPU time, from decoders that stay open."""

    def window():
        decoder = opened[rng.integers(len(opened))]
        first = int(rng.integers(len(decoder) - count * stride))
        return decoder.get_frames_in_range(first, first + count * stride, stride)

    opened = decoders(folder)
    return rate(window, count, seconds)


def torchcodec_frames(folder, count, out):
    np.save(out, decoders(folder)[0].get_frames_in_range(0, count).data.numpy())


def lerobot(folder, count, stride, seconds):
    """Frames a second by the wall clock, under a DataLoader with a worker on each core."""
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    info = json.loads(Path(folder, "meta/info.json").read_text())
    (key,) = (name for name, feature in info["features"].items() if feature["dtype"] == "video")
    deltas = {key: [n * stride / info["fps"] for n in range(count)]}
    options = {"delta_timestamps": deltas, "video_backend": "torchcodec", "return_uint8": True}
    dataset = LeRobotDataset("local/frames", root=folder, tolerance_s=1e-3, **options)
    sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=2**31)
    batches = iter(torch.utils.data.DataLoader(dataset, BATCH, sampler=sampler, num_workers=2))
    for _ in range(6):
        next(batches)
    return rate(lambda: (next(batches), next(batches)), 2 * BATCH * count, seconds, time.monotonic)


def swm_write(source, repeats, folder):
    """Return the paths of its Lance table of JPEG frames and its folder of mp4 files."""
    from stable_worldmodel import data
    from stable_worldmodel.data.formats.video import VideoWriter

    frames = np.load(source)
    light = {"action": list(np.zeros((len(frames), 2), np.float32))}
    lance, videos = Path(folder, "lance/data.lance"), Path(folder, "mp4")
    with data.LanceWriter(lance) as writer:
        writer.write_episodes({"pixels": list(frames), **light} for _ in range(repeats))
    with VideoWriter(videos) as writer:
        writer.write_episode({"pixels": list(frames), **light})
        writer.write_episodes([{"pixels": list(frames[:, :16, :16]), **light}] * (repeats - 1))
    for number in range(1, repeats):  # Copies, so that the same frames are encoded only once.
        shutil.copy(videos / "pixels/ep_0.mp4", videos / f"pixels/ep_{number}.mp4")
    return str(lance), str(videos)


@functools.cache
def swm_dataset(path, count, stride):
    from stable_worldmodel import data
    from stable_worldmodel.data.formats.video import VideoDataset

    if path.endswith(".lance"):
        return data.LanceDataset(path=path, num_steps=count, frameskip=stride)
    return VideoDataset(path=path, video_keys=["pixels"], num_steps=count, frameskip=stride)


def swm(path, count, stride, seconds):
    """Frames a second of CPU time, a batch at a time."""
    dataset = swm_dataset(path, count, stride)
    sampler = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=2**31)
    batches = iter(torch.utils.data.DataLoader(dataset, BATCH, sampler=sampler))
    return rate(lambda: next(batches), BATCH * count, seconds)


def swm_frames(path, count, out):
    np.save(out, swm_dataset(path, count, 1)[0]["pixels"].permute(0, 2, 3, 1).numpy())


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(globals()[name](*arguments)), file=replies, flush=True)
