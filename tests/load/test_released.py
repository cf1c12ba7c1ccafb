"""The batches and saved states of release a786a9e, which every later one must reproduce.

`released.json` was written by running this file as a script on that release. Never write it again.
"""

import base64
import hashlib
import json
import sys
import tempfile
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest

import collector
from collector import SequenceLoader
from collector.samplers import Draw, Episodes, Epoch, Prioritized, Recent, Stream, Uniform

RELEASED = Path(__file__).with_name("released.json")
SIZES = {"main": [30, 3, 17, 44, 9, 25], "other": [12, 21]}

pytestmark = pytest.mark.filterwarnings("ignore:Skipping . of . episodes")


class Backwards:
    """A user's sampler that names every row, adds an extra and keeps a state."""

    def sample(self, windows, count, rng, state):
        episode = rng.integers(len(windows), size=count)[:, None].repeat(windows.length, 1)
        row = windows.rows[episode] - 1 - np.arange(windows.length)
        return Draw(episode, row, {"number": np.full(count, state or 0)}, (state or 0) + 1)


def noise(batch, rng):
    return batch | {"noise": rng.integers(100, size=3)}


SAMPLERS = {
    **{name: name for name in ("uniform", "episodes", "recent", "prioritized", "epoch", "stream")},
    "uniform-ends": Uniform(end_weight=6),
    "episodes-ends": Episodes(end_weight=6),
    "recent-shares": Recent((0.2, 0.8), end_weight=2),
    "prioritized-annealed": Prioritized(alpha=1, beta=0.5, anneal_batches=4),
    "epoch-strided": Epoch(3, drop_last=True),
    "epoch-in-order": Epoch(5, shuffle=False),
    "stream-overlap": Stream(overlap=2, restart_every=3),
    "own": Backwards(),
}
OPTIONS = {
    "plain": {},
    "pad": {"pad": True},
    "before": {"pad": "before"},
    "after": {"pad": "after", "columns": ["observ", "text"]},
    "both": {"pad": "both", "capacity": 60},
    "capacity": {"capacity": 70, "indices": False},
    "rank": {"rank": 1, "world_size": 3, "transform": noise},
    "weights": {"weights": [2, 1]},
    "written": {},
}
CASES = [
    f"{sampler} {options}"
    for number, sampler in enumerate(SAMPLERS)
    for options in (OPTIONS if number < 6 else ("plain", "pad", "rank"))
    if (sampler, options) != ("epoch", "weights")
]
RESUMED = [case for case in CASES if case.split()[1] in ("plain", "both", "weights")]
RESUMED.append("stream written")


def write(root, format):
    """Episodes of 25 rows or more lie in several parts. Ids and ages are in different orders."""
    for first, (name, sizes) in zip((0, 10), SIZES.items(), strict=True):
        with collector.Writer(root / name, format, part_bytes=30_000, block_rows=4) as writer:
            for mark, rows in enumerate(sizes, first):
                row = np.arange(rows)
                pixels = (row[:, None] * 7 + np.arange(1200) * (mark + 1)) % 251
                episode = {
                    "image": pixels.astype(np.uint8).reshape(rows, 20, 20, 3),
                    "observ": np.stack([np.full(rows, mark), row], 1),
                    "text": np.array([f"{mark}:{at % 10}" for at in row]),
                    "action": row.astype(np.float32)[:, None].repeat(2, 1),
                    "reward": row.astype(np.float32) / 2,
                }
                created = datetime(2026, 1, 1, tzinfo=timezone.utc) + timedelta(mark * 5 % 4)
                writer.write(episode, id=f"e{mark}", created=created, terminated=mark % 2 == 0)
    return root


def make(root, case, seed=7):
    sampler, options = case.split()
    data = [root / "main", root / "other"] if options == "weights" else root / "main"
    arguments = {"sampler": SAMPLERS[sampler], "seed": seed, "indices": True, **OPTIONS[options]}
    return SequenceLoader(data, 6, 5, **arguments)


def train(loader, case, count):
    """Take batches as a trainer does, from one pass into the next, and return their hash."""
    digest = hashlib.sha256()
    for _ in range(count):
        batch = next(loader, None) or next(iter(loader))
        for name, values in batch.items():
            if name == "importance_weight":  # Powers may differ in the last bit between machines.
                values = values.round(3)
            text = values.dtype.kind == "U"
            digest.update(f"{name} {'text' if text else values.dtype} {values.shape}".encode())
            digest.update(repr(values.tolist()).encode() if text else values.tobytes())
        if "priority_key" in batch:
            loader.update_priorities(batch, batch["observ"][:, 0, 1] % 4)
        if case.endswith("written"):
            rows = {name: batch[name][:, 1:] for name in ("episode_id", "step")}
            loader.write_back(rows, {"latent": batch["action"][:, :-1].astype(np.float16)})
    return digest.hexdigest()[:16]


def with_bytes(value):
    return base64.b64decode(value["base64"]) if "base64" in value else value


@pytest.fixture(scope="module")
def released():
    return json.loads(RELEASED.read_text(), object_hook=with_bytes)


@pytest.fixture(scope="module", params=["npz", "hdf5", "parquet"])
def root(request, tmp_path_factory):
    return write(tmp_path_factory.mktemp("released"), request.param)


def test_a_seed_gives_the_batches_that_it_gave(root, released):
    found = {}
    for case in CASES:
        with make(root, case) as loader:
            found[case] = train(loader, case, 8)
    assert found == released["batches"]


def test_a_released_state_resumes(root, released):
    for case in RESUMED:
        with make(root, case, seed=None) as loader:
            loader.load_state_dict(released["states"][case]["state"])
            assert train(loader, case, 5) == released["states"][case]["then"], case


def record(root):
    made = {"batches": {}, "states": {}}
    for case in CASES:
        with make(root, case) as loader:
            made["batches"][case] = train(loader, case, 8)
            if case in RESUMED:
                made["states"][case] = {"state": loader.state_dict()}
                made["states"][case]["then"] = train(loader, case, 5)
    return made


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        made = record(write(Path(folder), "parquet"))
    json.dump(made, sys.stdout, default=lambda data: {"base64": base64.b64encode(data).decode()})
