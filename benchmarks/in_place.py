"""Sampling flat HDF5 and zarr in place, beside a plain loop of slices with their own library.

    python benchmarks/in_place.py

Both sides run on one thread, and are timed by CPU time. The loop keeps its arrays open.
"""

import time
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import zarr
from common import rates, report, scratch

import collector

BATCH, LENGTH, EPISODE_ROWS = 32, 16, 200


def columns(episodes: int, pixels: bool) -> dict[str, np.ndarray]:
    rng, rows = np.random.default_rng(0), episodes * EPISODE_ROWS
    found = {
        "state": rng.normal(size=(rows, 17)).astype(np.float32),
        "action": rng.normal(size=(rows, 6)).astype(np.float32),
        "reward": rng.normal(size=rows).astype(np.float32),
    }
    if pixels:
        coarse = rng.integers(0, 255, (rows, 12, 12, 3), np.uint8)
        found["pixels"] = coarse.repeat(8, 1).repeat(8, 2)
    return found


def d4rl(path: Path) -> Mapping[str, Any]:
    found, file = columns(1000, pixels=False), h5py.File(path, "w")
    names = {"observations": "state", "actions": "action", "rewards": "reward"}
    with file:
        for name, column in names.items():
            file.create_dataset(name, data=found[column])
        file["timeouts"] = np.arange(len(found["reward"])) % EPISODE_ROWS == EPISODE_ROWS - 1
        file["terminals"] = np.zeros(len(found["reward"]), bool)
    file = h5py.File(path)
    return {name: file[name] for name in names}


def worldmodel(compression: str | None, path: Path) -> Mapping[str, Any]:
    found = columns(25, pixels=True)
    with h5py.File(path, "w") as file:
        for name, values in found.items():
            chunks = (8, *values.shape[1:]) if compression and name == "pixels" else None
            file.create_dataset(
                name, data=values, chunks=chunks, compression=chunks and compression
            )
        file["ep_len"], file["ep_offset"] = [EPISODE_ROWS] * 25, np.arange(25) * EPISODE_ROWS
    file = h5py.File(path)
    return {name: file[name] for name in found}


def replay_buffer(path: Path) -> Mapping[str, Any]:
    root = zarr.open_group(path, mode="w", zarr_format=2)
    root.create_array("meta/episode_ends", data=np.arange(1, 26) * EPISODE_ROWS)
    return {
        name: root.create_array(
            f"data/{name}",
            data=values,
            chunks=(16 if name == "pixels" else 1000, *values.shape[1:]),
        )
        for name, values in columns(25, pixels=True).items()
    }


def plain_loop(arrays: Mapping[str, Any]) -> Callable[[], object]:
    rng, rows = np.random.default_rng(0), next(iter(arrays.values())).shape[0]

    def batch() -> dict[str, np.ndarray]:
        starts = rng.integers(rows - LENGTH, size=BATCH).tolist()
        return {n: np.stack([a[at : at + LENGTH] for at in starts]) for n, a in arrays.items()}

    return batch


def main() -> None:
    warnings.simplefilter("ignore", collector.CollectorWarning)
    cases: dict[str, tuple[str, Callable[[Path], Mapping[str, Any]]]] = {
        "D4RL": ("d4rl.hdf5", d4rl),
        "stable-worldmodel, 96x96 uncompressed": ("plain.h5", partial(worldmodel, None)),
        "stable-worldmodel, 96x96 gzip": ("gzip.h5", partial(worldmodel, "gzip")),
        "zarr, 96x96": ("buffer.zarr", replay_buffer),
    }
    for title, (name, make) in cases.items():
        with scratch() as folder:
            candidates = {"loop": plain_loop(make(folder / name))}
            # The smaller cache holds a quarter of the pictures, so that each batch reads the file.
            for cache, size in (("cached", 2**30), ("larger than the cache", 2**25)):
                data = collector.Dataset(folder / name, cache_bytes=size)
                loader = collector.SequenceLoader(data, BATCH, LENGTH, threads=1, prefetch=0)
                candidates[cache] = partial(next, loader)
                for _ in range(10):
                    next(loader)
            found = rates(candidates, seconds=0.2, rounds=5, clock=time.process_time)
            for cache in list(candidates)[1:]:
                report(f"{title}, {cache}, over the loop", found[cache] / found["loop"], at_least=1)


if __name__ == "__main__":
    main()
