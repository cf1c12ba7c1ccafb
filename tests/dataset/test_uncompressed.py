"""`compression="none"`, its memory maps, and text that padding would make far larger."""

import os
import tracemalloc

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from tampering import block_offset, flip, manifest_of
from toys import assert_same

import collector


def state(rows, mark):
    rng = np.random.default_rng(mark)
    return {
        "observ": rng.random((rows, 30), np.float32),
        "feature": rng.random((rows, 2, 300)).astype(np.float16),
        "small": rng.integers(0, 99, (rows, 3), np.int8),
        "flags": rng.random((rows, 3)) < 0.5,
        "say": np.array([f"{mark}é{row}" for row in range(rows)]),
        "nothing": np.zeros((rows, 0)),
        "action": np.arange(rows),
        "reward": np.arange(rows, dtype=np.float32),
    }


def write(folder, format, compression="none"):
    with collector.Writer(folder, format, compression=compression, part_bytes=900_000) as writer:
        for mark, rows in enumerate((700, 3, 1300, 20)):
            writer.write(state(rows, mark), id=f"e{mark}")
            if mark == 1:
                writer.flush()


@pytest.mark.parametrize("options", [{}, {"pad": "both"}, {"sampler": "stream"}])
def test_batches_equal_those_of_compressed_shards(tmp_path, format, options):
    loaders = []
    for compression in ("none", None):
        write(folder := tmp_path / str(compression), format, compression)
        loaders.append(collector.SequenceLoader(folder, 64, 3, seed=0, **options))
    for _ in range(5):
        assert_same(*map(next, loaders))
    assert collector.verify(tmp_path / "none").ok
    assert {manifest_of(file)["version"] for file in (tmp_path / "none").iterdir()} == {2}


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="needs Linux's /proc")
def test_sampling_maps_the_files_and_keeps_none_open(tmp_path, format):
    def mapped():
        with open("/proc/self/maps") as maps:
            return str(tmp_path) in maps.read()

    write(tmp_path, format)
    before = len(os.listdir("/proc/self/fd"))
    with collector.SequenceLoader(tmp_path, 8, 2, columns=["observ"]) as loader:
        next(loader)
        assert mapped() and len(os.listdir("/proc/self/fd")) == before


def test_a_flipped_byte_is_found_when_its_block_is_first_drawn(tmp_path, format):
    with collector.Writer(tmp_path, format, compression="none") as writer:
        writer.write(state(1200, 0))
    flip(file := next(tmp_path.iterdir()), block_offset(file, "observ", 1) + 5)
    epoch = collector.samplers.Epoch(shuffle=False)
    loader = collector.SequenceLoader(
        tmp_path, 500, 1, sampler=epoch, columns=["observ"], prefetch=0
    )
    np.testing.assert_array_equal(next(loader)["observ"][:, 0], state(1200, 0)["observ"][:500])
    with pytest.raises(collector.CorruptShardError, match="'observ' has a bad block at row 546"):
        next(loader)


def test_a_running_loader_outlives_compaction_which_stays_uncompressed(tmp_path):
    write(tmp_path, "hdf5")
    one, other = (collector.SequenceLoader(tmp_path, 16, 2, seed=0) for _ in range(2))
    first = next(one)
    collector.compact(tmp_path)
    assert_same(next(other), first)
    assert_same(next(one), next(other))
    with h5py.File(next(tmp_path.iterdir())) as file:
        assert file["observ"].compression is None and len(file["observ"]) == 2023


def test_one_long_text_costs_its_own_size(tmp_path, format):
    say = np.array(["a"] * 3000, object)
    say[7] = "é" * 200_000
    episode = {"say": say, "action": np.arange(3000), "reward": np.zeros(3000)}
    tracemalloc.start()
    with collector.Writer(tmp_path / "a", format, flush_seconds=60) as writer:
        writer.write(episode)
        writer.write({name: rows[:9] for name, rows in episode.items()})
        writer.write(episode | {"say": ["b"] * 3000})
    collector.convert(tmp_path / "a", tmp_path / "b", "parquet")
    assert collector.verify([tmp_path / "a"]).ok
    assert collector.Dataset(tmp_path / "b")[0]["say"].tolist() == say.tolist()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # Padded, the first episode alone takes 2.4 GB.
    assert pq.read_table(tmp_path / "b")["say"].to_pylist().count(say[7]) == 2
