"""Columns and shards beyond what 32-bit offsets reach."""

import shutil
import zipfile

import cloudpickle
import gymnasium
import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import zstandard
from gymnasium import spaces
from toys import Counter, play

import collector
from collector import CollectDataset, Dataset
from collector.formats.parquet import builder as parquet


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def record(path, format, steps, side, noise, **options):
    """Record one episode, and return the function that gives its frames."""
    frames = np.random.default_rng(0).integers(0, 256 if noise else 1, (7, side, side), np.uint8)

    def frame(t):
        result = frames[t % 7].copy()
        result[0, :8] = result[-1, -8:] = np.array([t]).view(np.uint8)
        return result

    inner = Counter(steps, space=spaces.Box(0, 255, (side, side), np.uint8), observe=frame)
    with CollectDataset(inner, path, format, **options) as env:
        env.reset()
        for _ in range(steps):
            env.step(1)
    return frame


def check_ends(path, steps, frame):
    data = Dataset(path, cache_bytes=0)
    assert (len(data), data.steps) == (1, steps)
    for start in (0, steps // 2, steps - 9):
        window = data.read(0, start, start + 10)
        assert window["observ"].tobytes() == b"".join(map(frame, range(start, start + 10)))
    assert window["is_last"].tolist() == [False] * 9 + [True]


def last_stock_frame(shard, side):
    if shard.suffix == ".parquet":
        file = pq.ParquetFile(shard)
        last = file.read_row_group(file.num_row_groups - 1, ["observ"])
        return last["observ"][-1].as_py()
    if shard.suffix != ".npz":
        with h5py.File(shard) as file:
            column = file["observ"]  # h5py finds the chunk, but has no zstd of its own.
            row = (len(column) - 1) % column.chunks[0]
            _, chunk = column.id.read_direct_chunk((len(column) - 1 - row, 0, 0))
        return zstandard.decompress(chunk)[row * side * side :][: side * side]
    with zipfile.ZipFile(shard) as file, file.open("observ.npy") as member:
        member.seek(-side * side, 2)
        return member.read()  # Reaching the end checks the member's CRC.


def test_an_image_column_is_split_below_arrows_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 2**15)
    frame = record(tmp_path, "parquet", 100, 64, noise=True)
    (shard,) = tmp_path.iterdir()
    assert pq.ParquetFile(shard).num_row_groups > 10
    check_ends(tmp_path, 100, frame)
    assert last_stock_frame(shard, 64) == frame(100).tobytes()
    assert collector.verify(tmp_path).ok


@pytest.mark.slow
def test_an_image_column_passes_arrows_limit(folder):
    steps = 2**31 // 512**2 + 100
    frame = record(folder, "parquet", steps, 512, noise=False, part_bytes=2**33)
    (shard,) = folder.iterdir()
    check_ends(folder, steps, frame)
    assert last_stock_frame(shard, 512) == frame(steps).tobytes()


@pytest.mark.slow
def test_a_column_and_its_shard_pass_4_gb(folder, format):
    """This takes up to 13 GB of memory, because a shard is built there."""
    steps = 2**32 // 512**2 + 100
    options = {"shard_bytes": 2**33, "flush_seconds": 10**6, "compression": "zstd"}
    options = {"part_bytes": 2**33} if format == "npz" else options
    frame = record(folder, format, steps, 512, noise=True, **options)
    (shard,) = folder.iterdir()
    assert shard.stat().st_size > 2**32
    check_ends(folder, steps, frame)
    assert last_stock_frame(shard, 512) == frame(steps).tobytes()


@pytest.mark.parametrize("nested", [False, True])
def test_camera_frames_survive_parts_late_annotations_and_pickling(tmp_path, nested):
    def frame(t):
        return np.full((256, 256, 3), t, np.uint8)

    camera = gymnasium.spaces.Box(0, 255, (256, 256, 3), np.uint8)
    space = gymnasium.spaces.Dict({"observ": camera}) if nested else camera
    inner = Counter(7, space=space, observe=lambda t: {"observ": frame(t)} if nested else frame(t))
    with collector.CollectDataset(inner, tmp_path, "parquet", part_bytes=600_000) as env:
        for length in (7, 1, 1, 7):
            inner.length = length
            play(env)
        env.annotate(last=1)
        env.reset()
        env.step(1)
        assert cloudpickle.dumps(env)
    expected = [np.stack([frame(t) for t in range(n + 1)]) for n in (7, 1, 1, 7, 1)]
    for episode, frames in zip(collector.Dataset(tmp_path), expected, strict=True):
        np.testing.assert_array_equal(episode["observ"], frames, strict=True)
