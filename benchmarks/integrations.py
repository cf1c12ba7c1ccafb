"""Our readers beside LeRobot's and stable-worldmodel's own, each inside a DataLoader.

    .venv-trainers/bin/python benchmarks/integrations.py [lerobot] [worldmodel]

`scripts/test-trainers` makes that environment. Each side has a worker for each core, and no cache
of decoded frames.
"""

import statistics
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from common import report, run_parts, write
from frames import footage, repeat

from collector._cores import usable_cores

BATCH, SECONDS, ROUNDS, EPISODES = 32, 2.0, 3, 32


def rates(datasets: Mapping[str, Any]) -> list[dict[str, float]]:
    """Samples a second, in rounds that take turns. Starting the workers does not count."""

    def rate(data: Any) -> float:
        options = {
            "shuffle": True,
            "num_workers": usable_cores(),
            "multiprocessing_context": "fork",
        }
        batches = iter(torch.utils.data.DataLoader(data, BATCH, **options))
        for _ in range(6):
            next(batches)
        count, began = 0, time.perf_counter()
        while time.perf_counter() < began + SECONDS or count % usable_cores():
            if next(batches, None) is None:
                break
            count += 1
        return count * BATCH / (time.perf_counter() - began)

    return [{name: rate(data) for name, data in datasets.items()} for _ in range(ROUNDS)]


def ours(folder: Path, name: str, codec: str, copies: int = EPISODES) -> Path:
    frames = footage(name)
    state = np.random.default_rng(0).normal(size=(len(frames), 6)).astype(np.float32)
    episode = {"image": frames, "observ": state, "action": state - state[0]}
    write(one := folder / f"one-{name}-{codec}", [episode], "parquet", codecs={"image": codec})
    return repeat(one, folder / f"{name}-{codec}", copies)


def lerobot(folder: Path) -> None:
    from lerobot.datasets import LeRobotDataset

    import collector.integrations.lerobot

    observed = {"observation.images.image": [-1, 0], "observation.state": [-1, 0]}
    windows = {
        "ACT": {"action": range(100)},
        "Diffusion Policy": observed | {"action": range(-1, 15)},
    }
    for name, copies in (("rgb224", EPISODES), ("rgb480", 4 * EPISODES)):
        # Our AV1 has the settings of LeRobot's default, and an export copies its packets.
        roots = {"ours": folder / f"link-{name}", "theirs": folder / f"export-{name}"}
        collector.link(ours(folder, name, "h264", copies), roots["ours"], fps=10)
        collector.convert(ours(folder, name, "av1", copies), roots["theirs"], "lerobot", fps=10)
        for policy, offsets in windows.items():
            seconds = {key: [row / 10 for row in rows] for key, rows in offsets.items()}
            options = {
                "delta_timestamps": seconds,
                "return_uint8": True,
                "video_backend": "torchcodec",
            }
            with mock.patch("collector.exchange.link.pointer.DEFAULT_CACHE_BYTES", 0):
                found = rates({n: LeRobotDataset("a/b", r, **options) for n, r in roots.items()})
            ratio = statistics.median(each["ours"] / each["theirs"] for each in found)
            report(f"{name}, {policy}: H.264 over LeRobot's reader", ratio, at_least=2)


def worldmodel(folder: Path) -> None:
    import stable_worldmodel as swm

    import collector.integrations.stable_worldmodel  # noqa: F401

    options = {"frameskip": 5, "num_steps": 4, "keys_to_load": ["pixels", "action", "observ"]}
    datasets = {
        codec: swm.data.load_dataset(ours(folder / "w", "rgb224", codec), cache_bytes=0, **options)
        for codec in ("jpeg", "h264")
    }
    rows = collector.Dataset(folder / "w/rgb224-jpeg")[0]
    episode = {
        "pixels": [*footage("rgb224")],
        "action": [*rows["action"]],
        "observ": [*rows["observ"]],
    }
    with swm.data.get_format("lance").open_writer(folder / "arm.lance") as writer:
        writer.write_episodes([episode] * EPISODES)
    cached = {"keys_to_cache": ["action", "observ"]}
    found = rates(
        datasets | {"lance": swm.data.load_dataset(folder / "arm.lance", **options, **cached)}
    )
    for codec in datasets:
        ratio = statistics.median(each[codec] / each["lance"] for each in found)
        report(f"rgb224, 4 frames at skip 5: {codec} over Lance", ratio, at_least=1.5)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(lerobot, worldmodel)
