"""A plan is plain data: another process carries it out with nothing but memory to fill."""

import itertools
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

from collector import Dataset, SequenceLoader, Writer, convert
from collector.errors import CorruptShardError
from collector.read import fetch, shard_reads
from collector.storage.joining import NEVER_JOINED, join_ranges

OTHER_PROCESS = """
import pickle, sys
import numpy as np
from collector.read.fetch import carry_out

shares, arrays = pickle.load(sys.stdin.buffer)
destinations = [np.memmap(path, dtype, "r+", shape=shape) for path, dtype, shape in arrays]
for share in reversed(shares):
    carry_out(share, destinations)
"""


def record(path, format="parquet", **options):
    rng = np.random.default_rng(0)
    for rows in (40, 25, 33):
        image = rng.integers(256, size=(rows, 8, 8, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
        steps = {"action": np.zeros((rows, 2), np.float32), "reward": np.zeros(rows, np.float32)}
        with Writer(path, format, **options) as writer:
            writer.write({"image": image, **steps})
    return path


def plan_of_batch(monkeypatch, data, column="image"):
    """The plan of a batch's frames, and the arrays that it filled."""
    carried = []

    def carry_out(plan, destinations, *args, **options):
        carried.append((plan, destinations))
        fetch.carry_out(plan, destinations, *args, **options)

    monkeypatch.setattr(shard_reads, "carry_out", carry_out)
    options = {"offsets": {column: [-3, 0, 1]}, "pad": "edge", "columns": [column]}
    batch = next(SequenceLoader(data, 12, seed=0, prefetch=0, **options))
    plan, (frames,) = carried[-1]
    np.testing.assert_array_equal(frames.reshape(batch[column].shape), batch[column])
    return plan, frames


def check_in_other_process(tmp_path, plan, frames):
    shared = np.memmap(tmp_path / "memory", frames.dtype, "w+", shape=frames.shape)
    bounds = plan.share_bounds(3)
    shares = [plan._replace(requests=plan.requests[a:b]) for a, b in itertools.pairwise(bounds)]
    assert 1 < len(shares) <= 3
    message = pickle.dumps((shares, [(shared.filename, frames.dtype, frames.shape)]))
    assert not any(word in message for word in (b"collector.index", b"Reader", b"Shard"))
    subprocess.run([sys.executable, "-c", OTHER_PROCESS], input=message, check=True, timeout=120)
    assert frames.any()
    np.testing.assert_array_equal(shared, frames)


@pytest.mark.parametrize(("codec", "library"), [("lossless", "numpy"), ("h264", "av")])
def test_another_process_carries_out_the_shares_of_a_plan(tmp_path, monkeypatch, codec, library):
    pytest.importorskip(library)
    pytest.importorskip("PIL")
    path = record(tmp_path / "data", codecs={"image": codec})
    data = Dataset(path, cache_bytes=0, resize={"image": (20, 24)})
    check_in_other_process(tmp_path, *plan_of_batch(monkeypatch, data))


def test_videos_in_place_are_read_through_a_plan(tmp_path, monkeypatch):
    pytest.importorskip("av")
    convert(record(tmp_path / "data", codecs={"image": "h264"}), tmp_path / "v", "lerobot", fps=30)
    (name,) = (name for name in Dataset(tmp_path / "v").schema if "image" in name)
    data = Dataset(tmp_path / "v", cache_bytes=0, resize={name: (20, 24)})
    plan, frames = plan_of_batch(monkeypatch, data, name)
    assert all(column.name.endswith(".mp4") for column in plan.columns)
    check_in_other_process(tmp_path, plan, frames)


def test_the_decoder_is_passed_in_and_gets_each_block_once(tmp_path, monkeypatch):
    plan, frames = plan_of_batch(monkeypatch, Dataset(record(tmp_path), cache_bytes=0))
    seen, out = [], np.zeros_like(frames)

    def decoder(coding, where, block, data, wanted):
        seen.append((where, block.row))
        for _, _, rows in wanted:
            rows += 1

    fetch.carry_out(plan, [out], decoder=decoder)
    assert len(seen) == len(set(seen)) == len(plan.blocks)
    assert (out == 1).all()


def test_a_pickled_plan_names_a_damaged_block(tmp_path, monkeypatch):
    plan, frames = plan_of_batch(monkeypatch, Dataset(record(tmp_path), cache_bytes=0))
    plan = pickle.loads(pickle.dumps(plan))
    folder, name, _ = plan.columns[0]
    os.truncate(folder.where(name), 0)
    with pytest.raises(CorruptShardError, match="'image' has a bad block at row .*checksum") as e:
        fetch.carry_out(plan, [frames])
    assert e.value.path == folder.where(name)


def test_rows_far_apart_are_read_without_the_blocks_between(tmp_path):
    data = Dataset(record(tmp_path, codecs={"image": "delta"}), cache_bytes=0)
    batch = next(SequenceLoader(data, 6, offsets={"image": [0, 24]}, indices=True, seed=0))
    images = {record.id: data[at]["image"] for at, record in enumerate(data.records)}
    for id, (step,), found in zip(*map(batch.get, ("episode_id", "step", "image")), strict=True):
        np.testing.assert_array_equal(found, images[id[0]][[step, step + 24]])


def test_ranges_are_joined_as_a_plain_loop_joins_them():
    rng = np.random.default_rng(0)
    for count in rng.integers(1, 40, 300):
        size, gap = rng.integers(1, 30, count), rng.choice([0, 5, 20, NEVER_JOINED], count)
        start = (size + rng.integers(0, 12, count)).cumsum() - size
        firsts, stops = [], []
        for at in range(count):
            if not at or start[at] - stops[-1] > gap[at] or stops[-1] - start[firsts[-1]] > 60:
                firsts.append(at)
                stops.append(0)
            stops[-1] = start[at] + size[at]
        found = join_ranges(start, start + size, gap, 60)
        assert [array.tolist() for array in found] == [firsts, stops]
