"""Whatever has random access opens in place, and gives what its converted copy gives."""

import io
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import foreign_data
import h5py
import numpy as np
import pytest
from foreign_data import save_h5
from loading import assert_same_batches, send_batches, take
from PIL import Image
from tampering import flip

import collector
from collector import Dataset, SequenceLoader

LENGTHS = (5, 9, 4, 9)
ENDS = np.cumsum(LENGTHS)
pytestmark = pytest.mark.filterwarnings("ignore:Reading .* in place")


def arrays(seed=0):
    rng = np.random.default_rng(seed)
    return {
        "pixels": rng.integers(0, 255, (ENDS[-1], 24, 24, 3), np.uint8),
        "state": rng.normal(size=(ENDS[-1], 3)).astype(np.float32),
        "action": rng.normal(size=(ENDS[-1], 2)).astype(np.float32),
    }


def worldmodel_with_pixels(folder, seed=0):
    index = {"ep_len": LENGTHS, "ep_offset": ENDS - LENGTHS}
    words = np.array([f"word {row}" for row in range(ENDS[-1])], h5py.string_dtype())
    return save_h5(folder / "pixels.h5", arrays(seed) | index | {"instruction": words})


def equal_episodes(folder):
    ones = {name: np.ones((6, 2), np.float32) for name in ("observations", "actions")}
    flags = {"rewards": np.ones(6), "terminals": np.arange(6) % 2, "timeouts": np.zeros(6)}
    return save_h5(folder / "equal.hdf", ones | flags)


def zarr_store(folder, seed=0):
    root = pytest.importorskip("zarr").open_group(folder / "buffer.zarr", mode="w", zarr_format=2)
    root.create_array("meta/episode_ends", data=ENDS)
    for name, values in arrays(seed).items():
        root.create_array(f"data/{name}", data=values, chunks=(4, *values.shape[1:]))
    return folder / "buffer.zarr"


def zarr_zip(folder):
    return Path(shutil.make_archive(store := zarr_store(folder), "zip", store))


def aloha(folder):
    found = arrays()
    for number, rows in enumerate(np.split(np.arange(ENDS[-1]), ENDS[:-1])):
        files = [io.BytesIO() for _ in rows]
        for file, frame in zip(files, found["pixels"][rows], strict=True):
            Image.fromarray(frame).save(file, "JPEG")
        columns = {"observations/qpos": found["state"][rows], "action": found["action"][rows]}
        columns["observations/images/top"] = np.array([file.getvalue() for file in files])
        save_h5(folder / f"episode_{number}.hdf5", columns, {"/": {"compress": True}})
    return folder


def libero_suite(folder):
    """The third file repeats the first, so its episodes count once."""
    for name, scale in (("a", 1), ("b", 2), ("c", 1)):
        foreign_data.libero(folder, f"{name}_demo.hdf5", scale)
    return folder


def minari_with_padding(folder):
    return foreign_data.minari(folder, padded=True)


MAKERS = [
    *(foreign_data.d4rl, foreign_data.d4rl_with_next, equal_episodes),
    *(foreign_data.stable_worldmodel, worldmodel_with_pixels, foreign_data.d3rlpy_2),
    *(foreign_data.robomimic, foreign_data.isaac_lab, foreign_data.libero, libero_suite, aloha),
    *(foreign_data.minari, minari_with_padding, zarr_store, zarr_zip),
    *(foreign_data.lerobot_v2, foreign_data.lerobot_v3),
]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture(params=MAKERS, ids=lambda make: make.__name__)
def source(request, folder):
    return request.param(folder)


def converted(source, tmp_path, **options):
    collector.convert(source, tmp_path / "copy", "parquet", **options)
    return Dataset(tmp_path / "copy")


def batches(data, **options):
    with SequenceLoader(data, 4, 2, seed=3, **options) as loader:
        return [dict(sorted(batch.items())) for batch in take(loader, 4)]


def assert_like(data, copy, episodes=None):
    assert dict(data.schema) == dict(copy.schema)
    assert data.schema.observation_space == copy.schema.observation_space
    assert list(data.records) == list(copy.records)
    numbers = range(len(copy))[:episodes]
    assert_same_batches(*([dict(sorted(d[n].items())) for n in numbers] for d in (data, copy)))
    assert_same_batches(batches(data), batches(copy))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("cache_bytes", [0, 2**30])
def test_values_records_and_batches_are_those_of_the_converted_copy(source, tmp_path, cache_bytes):
    data, copy = Dataset(source, cache_bytes=cache_bytes), converted(source, tmp_path)
    assert_like(data, copy)
    assert_same_batches(batches(data, frame_skip=2), batches(copy, frame_skip=2))
    assert data.refresh() == 0
    assert len(Dataset([source, tmp_path / "copy"])) == len(copy)


@pytest.mark.filterwarnings("ignore:The state columns")
def test_light_columns_that_outgrow_the_cache_are_read_row_by_row(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("collector.storage.cache.SHARE_FLOOR", 0)
    monkeypatch.setattr("collector.read.resident.LIGHT_FLOOR", 0)
    monkeypatch.setattr("collector.sources.in_place._SHARD_BYTES", 3000)
    source = worldmodel_with_pixels(folder)
    data, copy = Dataset(source, cache_bytes=0), converted(source, tmp_path)
    assert_like(data, copy)
    assert_same_batches(batches(data, frame_skip=3), batches(copy, frame_skip=3))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_pickles_threads_and_forked_children_read_the_same(source):
    data = Dataset(source, cache_bytes=0)
    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(batches, [data] * 4)
    for found in (*others, batches(pickle.loads(pickle.dumps(data)))):
        assert_same_batches(found, first)
    if hasattr(os, "fork"):
        context = multiprocessing.get_context("fork")
        queue, loader = context.Queue(), SequenceLoader(data, 4, 2, seed=3)
        (child := context.Process(target=send_batches, args=(loader, 4, queue))).start()
        assert_same_batches([dict(sorted(b.items())) for b in queue.get(timeout=60)[1]], first)
        child.join()


def test_tags_and_layers_go_to_a_sidecar_and_the_source_never_changes(source, folder, tmp_path):
    before, sidecar = files_in(folder), tmp_path / "sidecar"
    key = Dataset(source).records[1].id
    with pytest.raises(collector.UsageError, match="never changed"):
        collector.tag(source, [key], bad=True)
    collector.tag(source, [key], bad=True, sidecar=sidecar)
    collector.add_layer(source, "twice", lambda e: {"twice": 2 * e["reward"]}, sidecar=sidecar)
    options = {"sidecar": sidecar, "layers": ["twice"]}
    for data in (Dataset(source, **options), converted(source, tmp_path, **options)):
        assert [record.id for record in data.records if record.metadata.get("bad")] == [key]
        np.testing.assert_array_equal(data[1]["twice"], 2 * data[1]["reward"])
    report = collector.verify(source, sidecar=sidecar)
    assert (report.problems, report.episodes >= len(data)) == ([], True)
    if source.is_dir():
        for change in (collector.compact, lambda path: collector.Writer(path).write(data[0])):
            with pytest.raises(collector.UsageError, match="only read and never changed"):
                change(source)
    assert files_in(folder) == before


def test_a_source_behind_a_url_opens_too(source, folder, tmp_path):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    memory.put(str(folder), f"/{tmp_path.name}", recursive=True)
    url = f"memory://{Path(tmp_path.name, source.relative_to(folder)).as_posix()}"
    try:
        assert_like(Dataset(url), converted(source, tmp_path))
    finally:
        memory.rm(f"/{tmp_path.name}", recursive=True)


@pytest.mark.parametrize("make", [worldmodel_with_pixels, zarr_store, foreign_data.lerobot_v3])
def test_an_importers_options_reach_it(make, folder, tmp_path):
    options = {
        "alignment": "into-no-reset",
        "mapping": {"info/command": "action", "action": "action"},
    }
    source = make(folder)
    data = Dataset(source, **options)
    assert_like(pickle.loads(pickle.dumps(data)), converted(source, tmp_path, **options))
    assert data.records[0].id != Dataset(source).records[0].id
    with pytest.raises(collector.UsageError, match="does not apply"):
        Dataset(source, terminals="end")
    with pytest.raises(collector.UsageError, match="alignment= is for another library"):
        Dataset(tmp_path / "copy", alignment="from")


def test_an_ambiguous_file_needs_its_option(folder, tmp_path):
    source = save_h5(folder / "maze.hdf5", foreign_data.FLAT | {"terminals": [0, 1, 1, 1, 0]})
    with pytest.raises(collector.CollectorError, match="--terminals ignore.*collector convert"):
        Dataset(source)
    assert_like(
        Dataset(source, terminals="ignore"), converted(source, tmp_path, terminals="ignore")
    )


def table(folder):
    (folder / "steps.csv").write_text("obs,action\n1,2\n")
    return folder / "steps.csv"


@pytest.mark.parametrize(
    "make", [foreign_data.ogbench, foreign_data.imitation_folder, foreign_data.dreamer_v3, table]
)
def test_what_has_no_random_access_says_how_to_convert(make, folder):
    with pytest.raises(collector.CollectorError, match="collector convert"):
        Dataset(make(folder))


def test_columns_that_are_left_out_are_named(folder):
    source = foreign_data.libero(folder)
    with h5py.File(source, "r+") as file:
        file["data/demo_0/short"] = [1.0]
    with pytest.warns(collector.CollectorWarning, match="not one value a step.*short"):
        data = Dataset(source)
    assert any("short" in note for note in data.card["import_notes"])


def test_a_damaged_file_is_named_and_can_be_skipped(folder):
    (aloha(folder) / "episode_1.hdf5").write_bytes(b"\x89HDF cut off")
    with pytest.raises(collector.CorruptShardError, match="episode_1.hdf5"):
        Dataset(folder)
    with pytest.warns(collector.CollectorWarning, match="episode_1.hdf5"):
        assert [r.steps for r in Dataset(folder, on_error="skip").records] == [5, 4, 9]


def test_verify_finds_a_chunk_that_does_not_decode(folder):
    source = worldmodel_with_pixels(folder)
    with h5py.File(source, "r+") as file:
        del file["pixels"]
        stored = file.create_dataset("pixels", data=arrays()["pixels"], compression="gzip")
        offset = stored.id.get_chunk_info(0).byte_offset
    flip(source, offset + 20)
    (problem,) = collector.verify(source).problems
    assert "pixels of" in problem.message
    with pytest.raises(collector.CorruptShardError, match="pixels of"):
        Dataset(source)[0]


@pytest.mark.parametrize("make", [worldmodel_with_pixels, zarr_store])
def test_a_source_that_is_written_anew_never_mixes_with_the_old_one(make, folder):
    data = Dataset(make(folder), cache_bytes=0)
    pickled = pickle.dumps(data)
    make(folder, seed=1)
    with pytest.raises(collector.NotFoundError, match="replaced"):
        data[0]
    with pytest.raises(collector.NotFoundError, match="replaced"):
        pickle.loads(pickled)
    data.refresh()
    np.testing.assert_array_equal(data[0]["pixels"][:4], arrays(1)["pixels"][:4])


def test_a_folder_of_shards_opens_without_the_importers(folder, tmp_path):
    converted(foreign_data.d4rl(folder), tmp_path)
    code = "import collector, sys; collector.Dataset(sys.argv[1])[0]; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code, tmp_path / "copy"], text=True)
    assert "collector.index.listing" in loaded
    assert "collector.sources" not in loaded


@pytest.mark.parametrize(
    "pattern",
    ["d4rl/**/*.hdf5", "minari/*/*/*", "robosuite/**/*.hdf5", "zarr/*", "maniskill/*.h5"],
)
def test_published_files_open_like_their_copies(shared, pattern, tmp_path):
    pytest.importorskip("zarr")
    source = min((shared / "samples").glob(pattern))
    assert_like(Dataset(source), converted(source, tmp_path), episodes=3)
