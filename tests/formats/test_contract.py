"""What every format promises, in every compression."""

import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from tampering import manifest_of
from toys import FLAGS, assert_same, make_episode

import collector
from collector import Dataset, Writer
from collector.dataset.dataset import view_of
from collector.formats import zipwriter
from collector.formats.parquet import builder as parquet
from collector.schema.columns import DTYPES
from collector.storage import deflate_segment

KINDS = [("npz", None), ("hdf5", None), ("hdf5", "zstd"), ("parquet", None), ("parquet", "lz4")]
SCHEMA = Path(__file__).parents[2] / "schema" / "v1.schema.json"


@pytest.fixture(params=KINDS, ids=lambda kind: "-".join(filter(None, kind)))
def kind(request):
    return {"format": request.param[0], "compression": request.param[1], "flush_seconds": 60}


def mixed_episode(rows, mark):
    rng = np.random.default_rng(mark)
    return make_episode(rows, mark) | {
        "arm/half": np.array([np.nan, -np.inf, -0.0, 6e-8] * rows, np.float16).reshape(rows, 2, 2),
        "arm/on": rng.random((rows, 3)) < 0.5,
        "big": np.full(rows, 2**53 + 1),
        "huge": np.full(rows, 2**64 - 1, np.uint64),
        "small": rng.integers(-128, 128, rows, np.int8),
        "double": rng.random((rows, 1)),
        "mission": np.array([f"gehe zur Tür {'✓' * (row % 4 + mark)}" for row in range(rows)]),
    }


def write(path, episodes, **options):
    with Writer(path, **options) as writer:
        return [writer.write(episode, terminated=True) for episode in episodes]


@st.composite
def datasets(draw):
    shapes = st.sampled_from([(), (1,), (3,), (2, 3), (0,), (2, 0), (1100,), (2, 2, 2)])
    kinds = draw(st.lists(st.tuples(st.sampled_from(list(DTYPES)), shapes), min_size=1, max_size=4))
    texts = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=5)
    episodes = []
    for rows in draw(st.lists(st.integers(2, 40), min_size=1, max_size=3)):
        episode = {"action": np.arange(rows), "reward": np.arange(rows, dtype=np.float32)}
        for number, (dtype, shape) in enumerate(kinds):
            if dtype == "text":
                values = draw(
                    hnp.arrays(object, (rows, *[min(n, 3) for n in shape]), elements=texts)
                )
                episode[f"c/{number}"] = values.astype(str)
            else:
                episode[f"c/{number}"] = draw(hnp.arrays(dtype, (rows, *shape)))
        episodes.append(episode)
    return episodes


@given(
    episodes=datasets(),
    block_rows=st.sampled_from([None, 1, 7]),
    part_bytes=st.sampled_from([2**26, 9000]),
    cache_bytes=st.sampled_from([0, 2**20]),
    data=st.data(),
)
def test_any_episode_comes_back_bit_for_bit(
    tmp_path_factory, kind, episodes, block_rows, part_bytes, cache_bytes, data
):
    path = tmp_path_factory.mktemp("round")
    records = write(path, episodes, **kind, block_rows=block_rows, part_bytes=part_bytes)
    dataset = Dataset(path, cache_bytes=cache_bytes)
    assert list(dataset.records) == records
    for index, episode in enumerate(episodes):
        assert_same(dataset[index], episode)
        start = data.draw(st.integers(0, len(episode["reward"])))
        stop = data.draw(st.integers(start, len(episode["reward"])))
        window = dataset.read(index, start, stop)
        for name, column in episode.items():
            np.testing.assert_array_equal(window[name], column[start:stop])
    assert all("NaN or infinity" in p.message for p in collector.verify(path).problems)


def test_dtypes_and_values_survive(tmp_path, kind):
    episodes = [mixed_episode(70, 0), mixed_episode(2, 1), mixed_episode(5000, 2)]
    write(tmp_path, episodes, **kind)
    for found, episode in zip(Dataset(tmp_path), episodes, strict=True):
        assert_same(found, episode)


@pytest.mark.parametrize("shape", [(2, 64, 64), (64, 64), (4, 64, 64, 3)])
def test_a_shape_never_selects_a_codec(tmp_path, kind, shape):
    frames = np.random.default_rng(0).integers(0, 256, (40, *shape), np.uint8)
    episode = make_episode(40) | {"image": frames}
    write(tmp_path, [episode], **kind)
    assert_same(Dataset(tmp_path)[0], episode)


def test_strided_and_big_endian_input_is_stored_by_value(tmp_path, kind):
    episode = make_episode(9)
    odd = {"image": np.asfortranarray(episode["image"]), "observ": episode["observ"].astype(">i8")}
    write(tmp_path, [episode | odd], **kind)
    assert_same(Dataset(tmp_path)[0], episode)


def test_numpy_and_zipfile_read_npz(tmp_path):
    episode = mixed_episode(300, 0)
    episode["image"] //= 64
    (record,) = write(tmp_path, [episode], format="npz")
    (file,) = tmp_path.iterdir()
    assert file.name == f"{record.created:%Y%m%dT%H%M%S}-{record.id}-300.npz"
    assert zipfile.ZipFile(file).testzip() is None
    with np.load(file) as stock:
        assert set(stock) == {*episode, *FLAGS}
        assert_same(dict(stock), Dataset(tmp_path)[0])


@pytest.mark.parametrize("fallback", ["zip64", "zlib"])
def test_npz_fallbacks_read_the_same(tmp_path, monkeypatch, fallback):
    if fallback == "zip64":
        monkeypatch.setattr(zipwriter, "ZIP64_FROM", 100)
    else:
        monkeypatch.setattr(deflate_segment, "_zlib_library", lambda: None)
    episode = mixed_episode(300, 0)
    write(tmp_path, [episode], format="npz")
    assert_same(dict(np.load(next(tmp_path.iterdir()))), episode)
    assert_same(Dataset(tmp_path)[0], episode)


def test_h5py_reads_hdf5_without_plugins(tmp_path):
    episodes = [mixed_episode(70, 0), mixed_episode(300, 1)]
    write(tmp_path, episodes, format="hdf5", flush_seconds=60)
    script = """if True:
        import sys, h5py, numpy as np
        file, out = h5py.File(sys.argv[1]), {}
        for name in sys.argv[2:]:
            out[name] = file[name].asstr()[:].astype(str) if name == "mission" else file[name][:]
        np.savez(sys.stdout.buffer, **out)"""
    command = [sys.executable, "-c", script, next(tmp_path.iterdir()), *episodes[0]]
    stock = np.load(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout))
    assert_same(dict(stock), {k: np.concatenate([e[k] for e in episodes]) for k in episodes[0]})


def test_zstd_hdf5_needs_the_plugin_only_in_stock_readers(tmp_path):
    episode = mixed_episode(300, 0)
    write(tmp_path, [episode], format="hdf5", compression="zstd")
    script = "import sys; sys.modules['hdf5plugin'] = None; import collector; "
    script += "sys.exit(not collector.verify(sys.argv[1]).ok)"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    pytest.importorskip("hdf5plugin")
    with h5py.File(next(tmp_path.iterdir())) as file:
        np.testing.assert_array_equal(file["image"][:], episode["image"], strict=True)


@pytest.mark.parametrize("compression", ["zstd", "lz4"])
def test_pyarrow_and_duckdb_read_parquet(tmp_path, compression):
    duckdb = pytest.importorskip("duckdb")
    episodes = [mixed_episode(70, 0), mixed_episode(300, 1)]
    records = write(tmp_path, episodes, format="parquet", compression=compression, flush_seconds=60)
    (file,) = tmp_path.iterdir()
    query = duckdb.sql(f"select * from '{file}'")
    from_duckdb = dict(zip(query.columns, zip(*query.fetchall(), strict=True), strict=True))
    for stock in (pq.read_table(file).to_pydict(), from_duckdb):
        assert list(stock["episode_id"]) == [records[0].id] * 70 + [records[1].id] * 300
        assert list(stock["step"]) == [*range(70), *range(300)]
        for name in episodes[0]:
            expected = np.concatenate([episode[name] for episode in episodes])
            if name == "image":
                assert b"".join(stock[name]) == expected.tobytes()
            else:
                np.testing.assert_array_equal(np.array(stock[name], expected.dtype), expected)


def test_parquet_splits_a_large_episode_into_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 100_000)
    episode = make_episode(200)
    write(tmp_path, [episode], format="parquet")
    assert pq.ParquetFile(next(tmp_path.iterdir())).num_row_groups > 5
    assert_same(Dataset(tmp_path)[0], episode)


@pytest.mark.parametrize(("block_rows", "expected"), [(None, [32, 128]), (5, [5, 5])])
def test_each_heavy_column_gets_its_block_length(tmp_path, kind, block_rows, expected):
    episode = make_episode(300, side=64) | {"small": make_episode(300)["image"]}
    write(tmp_path, [episode], **kind, block_rows=block_rows)
    shard = view_of(Dataset(tmp_path)).index.shard(0)
    lengths = [set(np.diff(shard.reader(name).starts[:-1])) for name in ("image", "small")]
    assert lengths == [{rows} for rows in expected]


def test_manifests_follow_the_json_schema(tmp_path, kind):
    jsonschema = pytest.importorskip("jsonschema")
    env = collector.CollectDataset(collector.envs.make("Blackjack-v1"), tmp_path / "env", **kind)
    env.reset(seed=2**64 - 1)
    env.step(0)
    env.close()
    odd = mixed_episode(5, 0) | {"reward": np.array([0, np.nan, 0, 0, 0])}
    write(tmp_path / "arrays", [odd], **kind)
    for file in tmp_path.glob("*/*"):
        manifest = manifest_of(file)
        jsonschema.validate(manifest, json.loads(SCHEMA.read_text()))
        manifest["episodes"]["rows"] = [0]
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(manifest, json.loads(SCHEMA.read_text()))


def test_a_parquet_footer_longer_than_the_first_read_opens(tmp_path):
    episode = make_episode(3) | {f"sensor{i}": np.arange(3) for i in range(600)}
    write(tmp_path, [episode], format="parquet")
    assert_same(Dataset(tmp_path)[0], episode)
