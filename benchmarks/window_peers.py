"""Checks the manual's recipes against the libraries that they stand for. Run it where they import.

python benchmarks/window_peers.py lerobot DATASET      a LeRobot v3 folder
python benchmarks/window_peers.py swm                  stable-worldmodel, with HDF5 and Lance
python benchmarks/window_peers.py ogbench CHECKOUT     needs jax and flax
python benchmarks/window_peers.py diamond CHECKOUT
"""

import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
from common import report, scratch, write
from numpy.testing import assert_array_equal

import collector
from collector import SequenceLoader
from collector.samplers import Around, Epoch, Goals

DRAWS = 400_000


def in_order(data: object, **options: object) -> SequenceLoader:
    return SequenceLoader(data, 1, sampler=Epoch(shuffle=False), **options)


def compare(what: str, ours: np.ndarray, theirs: np.ndarray, again: np.ndarray) -> None:
    """Total variation between samples, beside that between two samples of the peer itself."""

    def distance(*samples: np.ndarray) -> float:
        one, other = (Counter(map(tuple, s.reshape(len(s), -1).tolist())) for s in samples)
        return 100 * (one - other).total() / one.total()

    noise = distance(theirs, again)
    report(f"{what} (against itself: {noise:.2f})", distance(ours, theirs), "% differ")


def lerobot(folder: Path, source: str) -> None:
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    ours, meta = collector.Dataset(source), LeRobotDataset("local/data", root=source).meta
    names = {
        key: next(name for name in ours.schema.columns if name.endswith(key.split(".")[-1]))
        for key in ["observation.state", *meta.camera_keys]
    }
    frames = dict.fromkeys(names, (-2, 0, 3)) | {"action": range(-1, 15)}
    seconds = {key: [at / meta.fps for at in own] for key, own in frames.items()}
    theirs = LeRobotDataset("local/data", root=source, delta_timestamps=seconds)
    offsets = {names[key]: frames[key] for key in names} | {"action": range(16)}
    count, worst = 0, 0.0
    batches = in_order(ours, offsets=offsets, pad="edge")
    for count, batch in enumerate((b for b in batches if b["has_observation"].all()), 1):
        item = theirs[count - 1]
        for key, name in (names | {"action": "action"}).items():
            assert_array_equal(~batch[f"mask/{name}"][0], item[f"{key}_is_pad"], key)
            if key in meta.camera_keys:
                pixels = (item[key].permute(0, 2, 3, 1) * 255).round().numpy()
                worst = max(worst, abs(pixels - batch[name][0]).max())
            else:
                assert_array_equal(batch[name][0], item[key], key)
    assert count == len(theirs)
    assert len(in_order(ours, offsets={"action": [1, 2]}, pad="edge")) == len(theirs)
    print(f"LeRobot: all {count} items of {offsets} are equal; pixels differ by {worst:g} at most")


def swm(folder: Path) -> None:
    from stable_worldmodel.data.formats import hdf5, lance

    rng, episodes = np.random.default_rng(0), []
    for rows in (41, 30, 21, 12):
        episodes.append({name: rng.random((rows, 3), np.float32) for name in ("state", "action")})
        episodes[-1]["action"][-1] = np.nan
    stores = {
        "data.h5": (hdf5.HDF5Writer, hdf5.HDF5Dataset),
        "data.lance": (lance.LanceWriter, lance.LanceDataset),
    }
    for name, (writer, reader) in stores.items():
        with writer(folder / name) as opened:
            opened.write_episodes([{k: list(v) for k, v in own.items()} for own in episodes])
        if name == "data.h5":
            collector.convert(folder / name, folder / "ours")
        for k, n in ((5, 4), (2, 3), (1, 1)):
            clips = reader(path=folder / name, frameskip=k, num_steps=n)
            whole = [c for at in range(len(clips)) if not (c := clips[at])["action"].isnan().any()]
            offsets = {"state": range(0, k * n, k), "action": range(1, k * n + 1)}
            for batch, clip in zip(in_order(folder / "ours", offsets=offsets), whole, strict=True):
                assert_array_equal(batch["state"][0], clip["state"])
                assert_array_equal(batch["action"].reshape(n, -1), clip["action"])
            print(
                f"stable-worldmodel, {name}, frameskip {k}: {len(whole)} clips are equal; its "
                f"other {len(clips) - len(whole)} end in NaN"
            )


def ogbench(folder: Path, checkout: str) -> None:
    sys.path.insert(0, f"{checkout}/impls/utils")
    import datasets

    rows = np.arange(3 * 201)
    ends = (rows % 201 == 200).astype(np.float32)
    arrays = {"observations": rows[:, None], "actions": np.ones((len(rows), 1)), "terminals": ends}
    np.savez(folder / "maze.npz", **arrays)
    collector.convert(folder / "maze.npz", folder / "ours")
    shares = {"value": (0.2, 0.5, 0.3, True), "actor": (0.0, 1.0, 0.0, False)}
    config = {"discount": 0.99, "gc_negative": True, "p_aug": None, "frame_stack": None}
    for name, own in shares.items():
        keys = ("p_curgoal", "p_trajgoal", "p_randomgoal", "geom_sample")
        config |= {f"{name}_{key}": value for key, value in zip(keys, own, strict=True)}
    peer = datasets.GCDataset(datasets.Dataset.create(**arrays, valids=1 - ends), config)
    goals = {
        "value": Goals(["observ"], current=0.2, future=0.5, random=0.3),
        "actor": Goals(["observ"], discount=None),
    }
    np.random.seed(0)
    batch = next(SequenceLoader(folder / "ours", 2 * DRAWS, 2, goals=goals, seed=0))
    kept = np.flatnonzero(batch["has_observation"][:, 1])[:DRAWS]
    samples = [peer.sample(DRAWS) for _ in range(2)]
    for name in goals:
        ours = (batch[f"{name}/observ"] - batch["observ"][:, 0])[kept]
        theirs = [sample[f"{name}_goals"] - sample["observations"] for sample in samples]
        compare(f"OGBench, rows to the {name} goal", ours, *theirs)


def diamond(folder: Path, checkout: str) -> None:
    sys.path.insert(0, f"{checkout}/src")
    sys.modules["utils"] = SimpleNamespace(StateDictMixin=type("Mixin", (), {}))  # Needs wandb.
    import torch

    from data import batch_sampler

    steps, length = np.array([60, 100, 140, 80, 120]), 19
    names = ("observ", "action", "reward")
    write(
        folder,
        [dict.fromkeys(names, np.arange(n + 1)) | {"n": np.full(n + 1, n)} for n in steps],
        "npz",
    )
    batch_sampler.Dataset = SimpleNamespace
    data = SimpleNamespace(num_episodes=len(steps), lengths=steps, num_steps=steps.sum())
    np.random.seed(0)
    for shares, beyond in ((None, False), ([0.1, 0.1, 0.1, 0.7], False), (None, True)):
        with mock.patch.object(torch.utils.data.Sampler, "__init__", lambda *_: None):
            peer = batch_sampler.BatchSampler(data, 0, 1, DRAWS, length, shares, beyond)
        theirs = [np.array([(steps[s.episode_id], s.start) for s in peer.sample()]) for _ in "ab"]
        options = {"sampler": Around(shares), "pad": "both" if beyond else "before", "seed": 0}
        batch = next(SequenceLoader(folder, DRAWS, length + 1, **options))
        at = np.arange(DRAWS), batch["mask"].argmax(1)
        ours = np.stack([batch["n"][at], batch["observ"][at] - at[1]], 1)
        compare(f"DIAMOND, shares {shares}, beyond {beyond}", ours, *theirs)
        ends = batch["is_last"].any(1).mean(), (theirs[0][:, 1] + length >= theirs[0][:, 0]).mean()
        print("  windows with an ending: {:.1%} here, {:.1%} there".format(*ends))


if __name__ == "__main__":
    with scratch() as root:
        {run.__name__: run for run in (lerobot, swm, ogbench, diamond)}[sys.argv[1]](
            root, *sys.argv[2:]
        )
