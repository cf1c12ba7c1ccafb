"""What layers and tags cost.

python benchmarks/layers.py [--thousands 1000]
"""

import argparse
import statistics
import time
from pathlib import Path
from unittest import mock

import numpy as np
from common import BATCH, LENGTH, corpus, folder_bytes, rates, report, scratch, write
from million import write_short_episodes

import collector
from collector.storage.blocks import ValueCoding

SLOW_SECONDS = 0.1


def relabel(pixels: Path) -> None:
    before, decoded, decode = folder_bytes(pixels), set(), ValueCoding.decode

    def noting(coding: ValueCoding, *arguments: object) -> None:
        decoded.add(coding.column.name)
        decode(coding, *arguments)

    with mock.patch.object(ValueCoding, "decode", noting):
        collector.add_layer(
            pixels, "tall", lambda rows: {"reward": rows["height"]}, reads=["height"]
        )
    report(
        "A new reward over the dataset: bytes",
        100 * (folder_bytes(pixels) / before - 1),
        "%",
        at_most=1,
    )
    report("Columns of frames that it decodes", len(decoded - {"height"}), "", at_most=0)


def features(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    small = rows["image"][:, ::4, ::4].reshape(len(rows["image"]), -1)
    return {"feature": (small / 255).astype(np.float16), "code": small[:, :16].astype(np.float32)}


def sample(pixels: Path, tmp: Path) -> None:
    for compression in ("zstd", "none"):
        collector.add_layer(pixels, compression, features, reads=["image"], compression=compression)
        own = tmp / compression
        collector.convert(
            pixels,
            own,
            "parquet",
            layers=[compression],
            columns=["feature", "code"],
            compression=compression,
        )
        for column in ("feature", "code"):
            places = {
                "layer": collector.Dataset(pixels, layers=[compression], cache_bytes=0),
                "own": collector.Dataset(own, cache_bytes=0),
            }
            options = {"columns": [column], "threads": 1, "prefetch": 0}
            loaders = {
                k: collector.SequenceLoader(d, BATCH, LENGTH, **options) for k, d in places.items()
            }
            found = rates({name: loader.__next__ for name, loader in loaders.items()})
            what = f"Sampling a layer over a dataset of its own: {column}, {compression}"
            report(what, found["layer"] / found["own"], at_least=0.9)


def overhead(pixels: Path) -> None:
    spent = []

    def slow(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        began, result, matrix = time.perf_counter(), features(rows), np.ones((200, 200))
        while time.perf_counter() - began < SLOW_SECONDS:  # It keeps a core busy, as a model does.
            np.einsum("ij,jk", matrix, matrix)
        spent.append(time.perf_counter() - began)
        return result

    began = time.perf_counter()
    collector.add_layer(pixels, "slow", slow, reads=["image"])
    added = (time.perf_counter() - began) / sum(spent) - 1
    report(
        f"add_layer adds, to a function of {SLOW_SECONDS} s an episode",
        100 * added,
        "%",
        at_most=10,
    )


def tagging(folder: Path, episodes: int) -> None:
    write_short_episodes(folder, episodes)
    ids = [collector.Dataset(folder).records[at].id for at in (0, episodes // 2, -1)]
    for age, key in zip(("oldest", "middle", "newest"), ids, strict=True):
        ratios = []
        for _ in range(3):
            began = time.perf_counter()
            collector.Dataset(folder)
            opened = time.perf_counter()
            collector.tag(folder, [key], bad=True)
            ratios.append((time.perf_counter() - opened) / (opened - began))
        what = f"Tagging the {age} of {episodes:,} episodes over opening them: time"
        report(what, statistics.median(ratios), at_most=0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--thousands", type=int, default=1000, help="of episodes to tag one of")
    args = parser.parse_args()
    with scratch() as tmp:
        write(pixels := tmp / "pixels", corpus("walker", 100), "parquet")
        relabel(pixels)
        overhead(pixels)
        sample(pixels, tmp)
        tagging(tmp / "short", args.thousands * 1000)


if __name__ == "__main__":
    main()
