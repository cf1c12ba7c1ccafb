"""The pages of lists that we write ourselves, as other readers see them."""

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest
from toys import assert_same

import collector
from collector.schema.columns import DTYPES

SHAPES = [(1,), (3,), (48,), (2, 3), (1, 1), (2, 1, 3), (2, 2, 1, 3)]


@pytest.mark.parametrize("compression", ["none", "zstd", "lz4"])
def test_every_shape_and_dtype_reads_back_in_stock_readers(tmp_path, compression):
    rng, rows = np.random.default_rng(0), 1237
    kinds = [(shape, "float32") for shape in SHAPES]
    kinds += [((2, 3), name) for name, dtype in DTYPES.items() if dtype.kind in "iuf"]
    episode = {
        f"x{number}": rng.integers(-100, 100, (rows, *shape)).astype(dtype)
        for number, (shape, dtype) in enumerate(kinds)
    }
    names = list(episode)
    episode |= {"action": np.arange(rows), "reward": np.zeros(rows, np.float32)}
    with collector.Writer(tmp_path, "parquet", compression=compression) as writer:
        writer.write(episode)
    assert_same(collector.Dataset(tmp_path)[0], episode)
    assert collector.verify(tmp_path).ok
    (file,) = tmp_path.glob("*.parquet")
    table = pq.read_table(file)
    queried = duckdb.read_parquet(str(file)).select(*names).fetchall()
    for name, found in zip(names, zip(*queried, strict=True), strict=True):
        assert table[name].type.list_size == episode[name].shape[1]
        assert table[name].to_pylist() == list(found) == episode[name].tolist(), name


def test_noisy_pages_are_exact_and_later_regular_ones_still_shrink(tmp_path):
    rng, rows = np.random.default_rng(0), 40 * 341
    observ = rng.standard_normal((rows, 48), np.float32)
    observ[rows // 2 :] = rng.integers(0, 4, (rows // 2, 48))
    episode = {"observ": observ, "action": np.zeros(rows, "i1"), "reward": np.zeros(rows, "f")}
    with collector.Writer(tmp_path, "parquet", threads=1) as writer:
        writer.write(episode)
    (file,) = tmp_path.iterdir()
    assert_same(collector.Dataset(tmp_path)[0], episode)
    assert np.array_equal(pq.read_table(file)["observ"].to_pylist(), observ)
    assert 0.5 < file.stat().st_size / observ.nbytes < 0.72
