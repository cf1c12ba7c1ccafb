"""Converting among our own formats: exactness, merging, selection, resuming and resources."""

import os
import shutil
import signal
import subprocess
import sys

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces
from memory import peak_of
from toys import Counter, assert_same, make_episode, marks, play

import collector
from collector import ConversionError, Dataset, convert
from collector.dataset.dataset import view_of
from collector.index.marker import MARKER


def write(path, numbers=range(4), format="npz", rows=6, **options):
    with collector.Writer(path, format, flush_seconds=60, **options) as writer:
        for mark in numbers:
            episode = make_episode(rows + mark, mark)
            writer.write(episode, truncated=True, seed=mark, metadata={"mark": mark})
    return path


def same(one, other):
    one, other = Dataset(one), Dataset(other)
    assert len(one) and one.records == other.records
    assert dict(one.schema) == dict(other.schema)
    for found, expected in zip(one, other, strict=True):
        assert_same(found, expected)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def flat(path, episodes=8, rows=6, side=8, seed=0):
    frames = np.full((rows, side, side, 3), seed, np.uint8)
    with h5py.File(path, "w") as file:
        observations = file.create_dataset(
            "observations", (episodes * rows, *frames.shape[1:]), "u1"
        )
        for episode in range(episodes):
            observations[episode * rows : (episode + 1) * rows] = frames + episode % 200
        file["actions"] = file["rewards"] = np.arange(episodes * rows, dtype=np.float32)
        file["terminals"] = np.arange(episodes * rows) % rows == rows - 1
    return path


def test_every_bit_and_record_survives_a_tour_of_the_formats(tmp_path):
    rng = np.random.default_rng(0)
    space = spaces.Dict(scalar=spaces.Box(0, 1, ()), one=spaces.Box(0, 1, (1,), np.float16))
    options = {"observation_space": space, "action_space": spaces.Discrete(3, start=1)}
    with collector.Writer(tmp_path / "0", dtypes={"reward": "float64"}, **options) as writer:
        for index, ending in enumerate([(True, False), (True, True), (False, False), (None, None)]):
            episode = {
                "scalar": rng.integers(0, 2**32, 4, np.uint32).view(np.float32),
                "one": np.full((4, 1), np.nan, np.float16),
                "grid": np.full((4, 2, 3), 2**53 + 1),
                "words": np.array(["", "é", "a" * index, "b"]),
                "action": np.arange(4),
                "reward": np.array([0, 0.1, 0.2, 1e-300]),
            } | ({"value": np.ones(4)} if index else {})
            record = {"seed": 2**64 - 1, "group": "g", "metadata": {"a": [index]}}
            ended = dict(zip(("terminated", "truncated"), ending, strict=True))
            writer.write(episode, optional=["value"], **record, **ended)
    for step, format in enumerate(["parquet", "hdf5", "npz"], 1):
        convert(tmp_path / str(step - 1), tmp_path / str(step), format)
        same(tmp_path / str(step), tmp_path / "0")
        problems = collector.verify(tmp_path / str(step)).problems
        assert all("NaN or infinity" in problem.message for problem in problems)
    data = Dataset(tmp_path / "3")
    assert [data[0][name].shape for name in ("scalar", "one", "grid")] == [(4,), (4, 1), (4, 2, 3)]
    assert data.schema.observation_space == space


def test_real_dreamer_episodes_come_back_bit_for_bit(shared, tmp_path):
    source = first = shared / "samples/dreamer_v1/fetch-reach-v1/dreamer/1/episodes"
    for format in ("hdf5", "parquet", "npz"):
        convert(source, source := tmp_path / format, format)
    same(source, first)
    for file in first.iterdir():
        with np.load(source / file.name) as found, np.load(file) as expected:
            assert_same(dict(found), dict(expected))


def test_merging_counts_each_episode_once(tmp_path, format):
    for name in "abc":
        with collector.CollectDataset(Counter(), tmp_path / name, format=format) as env:
            play(env, seed=0)
    convert([tmp_path / "a", tmp_path / "b"], tmp_path / "ab", format)
    report = convert([tmp_path / name for name in ("ab", "c", "a")], tmp_path / "abc", format)
    data = Dataset(tmp_path / "abc")
    assert len({record.id for record in data.records}) == report.episodes == 3
    assert data.steps == report.steps == 9
    assert view_of(data).index.stored.rows == 12
    with pytest.raises(collector.SchemaError, match="'(observ|action)'"):
        convert([tmp_path / "a", write(tmp_path / "other")], tmp_path / "mixed")
    assert not (tmp_path / "mixed").exists()
    with pytest.raises(collector.SchemaError, match="'(observ|action)'"):
        convert(tmp_path / "other", tmp_path / "abc", append=True)
    assert collector.verify(tmp_path / "abc").ok


def test_one_id_with_two_records_is_refused(tmp_path):
    for name, seed in (("a", 1), ("b", 2)):
        with collector.Writer(tmp_path / name) as writer:
            writer.write(make_episode(), id="twin", seed=seed)
    with pytest.raises(ConversionError, match="twin has the id"):
        convert([tmp_path / "a", tmp_path / "b"], tmp_path / "out")


def test_imported_sources_follow_one_another_and_a_copy_counts_once(tmp_path, threaded):
    one, other = flat(tmp_path / "one.h5", 3), flat(tmp_path / "other.h5", 2, rows=4)
    copy = shutil.copy(one, tmp_path / "copy.h5")
    assert convert([one, other, copy], tmp_path / "out", "parquet").episodes == 5
    assert convert(other, tmp_path / "out", append=True).present == 2
    convert(flat(tmp_path / "third.h5", 1, rows=2), tmp_path / "out", append=True)
    assert [record.steps for record in Dataset(tmp_path / "out").records] == [6, 6, 6, 4, 4, 2]
    assert {file.suffix for file in (tmp_path / "out").iterdir()} == {".parquet"}


def test_an_episode_that_has_grown_is_completed_by_appending(tmp_path, format):
    with collector.CollectDataset(Counter(4), tmp_path / "live", format=format) as env:
        env.reset()
        env.step(1)
        env.flush(partial=True)
        convert(tmp_path / "live", tmp_path / "out", format)
        for action in (2, 3, 4):
            env.step(action)
    convert(tmp_path / "live", tmp_path / "out", append=True)
    same(tmp_path / "out", tmp_path / "live")


def test_the_source_is_untouched_and_an_occupied_target_is_refused(tmp_path, format):
    source = write(tmp_path / "source", format=format)
    before = contents(source)
    convert(source, tmp_path / "out")
    (tmp_path / "link").symlink_to(source)
    for target in (source, tmp_path / "link", source / ".." / "source"):
        with pytest.raises(ConversionError, match="source"):
            convert(source, target, append=True)
    with pytest.raises(ConversionError, match="source"):
        convert(Dataset(source), source, append=True)
    with pytest.raises(ConversionError, match="--append"):
        convert(source, tmp_path / "out")
    assert contents(source) == before


KILLED = """
import os, signal, sys, collector
folder = sys.argv[2]
def progress(done, total):
    while done == 6 and len([name for name in os.listdir(folder) if name[0] == "2"]) < 2:
        pass
    if done == 6:
        os.kill(os.getpid(), signal.SIGKILL)
collector.convert(*sys.argv[1:], shard_bytes=1, part_bytes=8000, progress=progress)
"""


def test_a_killed_conversion_is_unmistakable_and_resumes(tmp_path, format):
    source, target = write(tmp_path / "source", range(8), "parquet"), tmp_path / "out"
    killed = subprocess.run([sys.executable, "-c", KILLED, source, target, format], timeout=60)
    assert killed.returncode == -signal.SIGKILL
    for use in (Dataset, lambda path: convert(path, tmp_path / "next")):
        with pytest.raises(ConversionError, match="not finished"):
            use(target)
    assert not collector.verify(target).ok
    with pytest.raises(ConversionError, match="other settings .*min_steps"):
        convert(source, target, format, min_steps=2)
    kept = {name: data for name, data in contents(target).items() if name[0] == "2"}
    assert "Resumed" in str(convert(source, target, format))
    same(target, source)
    assert kept.items() <= contents(target).items() and collector.verify(target).ok
    assert view_of(Dataset(target)).index.stored.rows == Dataset(source).steps + 8


def interrupt(source, target, after, **options):
    def progress(done, total):
        if done > after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(source, target, "parquet", progress=progress, **options)


@pytest.mark.parametrize("threads", [1, 2])
def test_an_interrupted_import_resumes_to_the_same_dataset(tmp_path, threads, request):
    if threads == 2:
        request.getfixturevalue("threaded")
    source = flat(tmp_path / "flat.h5")
    convert(source, tmp_path / "whole", "parquet")
    interrupt(source, tmp_path / "out", 5)
    assert 0 < convert(source, tmp_path / "out", "parquet").present <= 5
    same(tmp_path / "out", tmp_path / "whole")


def test_a_source_that_changed_before_the_resume_is_noticed(tmp_path):
    interrupt(flat(tmp_path / "flat.h5"), tmp_path / "out", 3)
    with pytest.raises(ConversionError, match="3 episodes that the source no longer has"):
        convert(flat(tmp_path / "flat.h5", seed=1), tmp_path / "out", "parquet")
    assert (tmp_path / "out" / MARKER).exists()


def test_a_folder_that_is_being_appended_to_still_opens(tmp_path):
    write(tmp_path / "out", [9], "parquet")
    interrupt(write(tmp_path / "source"), tmp_path / "out", 2, append=True)
    with pytest.warns(collector.CollectorWarning, match="not finished"):
        assert marks(Dataset(tmp_path / "out")) == [9, 0, 1]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"min_return": 10.5, "max_return": 14}, [1, 2]),
        ({"min_steps": 7}, [2, 3]),
        ({"max_steps": 5}, [0]),
    ],
)
def test_episodes_are_selected_by_their_record(tmp_path, options, kept):
    report = convert(write(tmp_path / "source"), tmp_path / "out", **options)
    assert marks(Dataset(tmp_path / "out")) == kept
    assert any(note.startswith(f"Not selected: {4 - len(kept)}") for note in report.notes)


def test_episodes_are_selected_by_id_or_by_a_filtered_dataset(tmp_path):
    data = Dataset(write(tmp_path / "source"))
    convert(tmp_path / "source", tmp_path / "one", ids=[data.records[2].id])
    convert(data.filter(lambda record: record.seed % 2), tmp_path / "odd", workers=2)
    assert (marks(Dataset(tmp_path / "one")), marks(Dataset(tmp_path / "odd"))) == ([2], [1, 3])
    with pytest.raises(ConversionError, match="'absent'"):
        convert(data, tmp_path / "none", ids=["absent"])


def test_an_imported_id_does_not_depend_on_the_selection(tmp_path):
    source = flat(tmp_path / "flat.h5")
    convert(source, tmp_path / "all")
    convert(source, tmp_path / "some", min_return=200, rename={"observ": "image"})
    assert Dataset(tmp_path / "some").records == Dataset(tmp_path / "all").records[6:]


def test_columns_are_selected_and_renamed_with_their_spaces(tmp_path):
    box = spaces.Box(0, 99, (2,), np.int64)
    space = spaces.Dict(image=spaces.Box(0, 255, (32, 32, 3), np.uint8), observ=box)
    source = write(tmp_path / "source", observation_space=space)
    report = convert(source, tmp_path / "out", columns=["obs*"], rename={"observ": "arm/state"})
    data = Dataset(tmp_path / "out")
    assert {name for name in data.schema if name[:3] != "is_"} == {"arm/state", "action", "reward"}
    assert data.schema.observation_space == spaces.Dict(arm=spaces.Dict(state=box))
    assert data.records == Dataset(source).records
    assert report.notes == ["Not carried (not selected): image."]


def test_sources_need_to_agree_only_in_the_selected_columns(tmp_path):
    with collector.Writer(tmp_path / "small") as writer:
        writer.write(make_episode(mark=7, side=8))
    convert(
        [write(tmp_path / "large", [1]), tmp_path / "small"], tmp_path / "out", columns="observ"
    )
    assert marks(Dataset(tmp_path / "out")) == [7, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": ["imag"]}, "'imag'.*image"),
        ({"rename": {"x": "y"}}, "'x'"),
        ({"rename": {"image": "observ"}}, "two columns"),
        ({"rename": {"image": "step"}}, "reserved"),
        ({"rename": {"action": "a"}}, "meaning"),
        ({"dtypes": {"action": "int8", "nothing": "int8"}}, "'nothing'"),
        ({"format": "zarr"}, "parquet.*minari"),
        ({"format": "npz", "compression": "zstd"}, "zstd"),
        ({"source_format": "tape"}, "d4rl"),
        ({"min_return": "high"}, "min_return"),
        ({"alignment": "sideways"}, "from-final"),
        ({"fps": 3}, "fps"),
        ({"shard_bytes": 0}, "shard_bytes"),
    ],
)
def test_a_bad_argument_is_named_and_leaves_no_output(tmp_path, options, message):
    with pytest.raises(collector.CollectorError, match=message):
        convert(write(tmp_path / "source", [0]), tmp_path / "out", **options)
    assert not list((tmp_path / "out").glob("*"))


def test_a_cast_keeps_the_record_true_and_never_truncates(tmp_path):
    source = write(tmp_path / "source", rows=3000, numbers=[0])
    convert(source, tmp_path / "out", columns=[], dtypes={"reward": "float16"})
    assert collector.verify(tmp_path / "out").ok
    with pytest.raises(collector.SchemaError, match="observ"):
        convert(source, tmp_path / "narrow", columns=["observ"], dtypes={"observ": "int8"})


def test_a_rewritten_parquet_shard_is_read_by_its_stock_reader(tmp_path):
    source = write(tmp_path / "source", format="parquet", part_bytes=10_000)
    records = list(Dataset(source).records)
    (shard,) = source.iterdir()
    table = pq.read_table(shard)
    table = table.filter(pc.not_equal(table["episode_id"].cast(pa.string()), records[1].id))
    doubled = pc.multiply(table["reward"], pa.scalar(2, pa.float32()))
    table = table.set_column(table.schema.get_field_index("reward"), "reward", doubled)
    pq.write_table(table.replace_schema_metadata(pq.read_metadata(shard).metadata), shard)
    with pytest.raises(collector.CorruptShardError, match="convert"):
        Dataset(source)
    assert "rewrote" in str(convert(source, tmp_path / "out"))
    data = Dataset(tmp_path / "out")
    assert [(r.id, r.seed, r.total_reward / 2) for r in data.records] == [
        (r.id, r.seed, r.total_reward) for r in records if r.seed != 1
    ]
    expected = make_episode(8, 2)
    assert_same(data[1], expected | {"reward": 2 * expected["reward"]})
    assert collector.verify(tmp_path / "out").ok


@pytest.mark.parametrize("tool", ["pyarrow", "duckdb"])
def test_a_shard_that_another_tool_only_copied_keeps_its_episodes(tmp_path, tool):
    source = write(tmp_path / "source", [0, 1], "parquet")
    (shard,) = source.iterdir()
    write(source, [2], "parquet")
    before = list(Dataset(source))
    ids = [record.id for record in Dataset(source).records]
    if tool == "pyarrow":
        pq.write_table(pq.read_table(shard), shard)
    else:
        duckdb = pytest.importorskip("duckdb")
        duckdb.read_parquet(str(shard)).write_parquet(str(tmp_path / "copy.parquet"))
        (tmp_path / "copy.parquet").replace(shard)
    convert(source, tmp_path / "out")
    data = Dataset(tmp_path / "out")
    assert [record.id for record in data.records] == ids
    for found, expected in zip(data, before, strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("edit", ["in place", "grown", "without manifest"])
def test_an_edited_hdf5_shard_gives_the_edited_values(tmp_path, edit):
    source = write(tmp_path / "source", format="hdf5")
    records = Dataset(source).records
    with h5py.File(next(source.iterdir()), "r+") as file:
        file["reward"][:] = 0
        if edit != "in place":
            file["extra"] = np.arange(len(file["reward"]))
        if edit == "without manifest":
            del file["collector_manifest"]
    convert(source, tmp_path / "out")
    data = Dataset(tmp_path / "out")
    assert marks(data) == [0, 1, 2, 3] and not any(episode["reward"].any() for episode in data)
    assert ([r.id for r in data.records] == [r.id for r in records]) == (edit != "without manifest")
    assert ("extra" in data.schema) == (edit != "in place")
    assert collector.verify(tmp_path / "out").ok


def test_a_damaged_shard_never_gives_wrong_values(tmp_path, format):
    source = write(tmp_path / "source", [1], format)
    (shard,) = source.iterdir()
    sound, refused = shard.read_bytes(), 0
    for position in range(5, len(sound), len(sound) // 25):
        shard.write_bytes(sound[:position] + bytes([sound[position] ^ 4]) + sound[position + 1 :])
        try:
            convert(source, tmp_path / str(position))
        except collector.CollectorError as error:
            assert shard.name in str(error)
            refused += 1
        else:
            assert_same(Dataset(tmp_path / str(position))[0], make_episode(7, 1))
    assert refused > 10


def test_shares_run_in_other_processes(tmp_path):
    sources = [write(tmp_path / "ours", format="hdf5"), flat(tmp_path / "flat.h5")]
    for source in sources:
        seen = []
        options = {"workers": 2, "progress": lambda *counts, seen=seen: seen.append(counts)}
        report = convert(source, f"{source}-shared", "parquet", **options)
        convert(source, f"{source}-alone", "parquet")
        same(f"{source}-shared", f"{source}-alone")
        assert len(os.listdir(f"{source}-shared")) == 2
        assert seen[-1] == (report.episodes, report.episodes)
    assert collector.verify(f"{source}-shared", workers=2).episodes == report.episodes
    with pytest.raises(collector.UsageError, match="only in this process"):
        convert(source, f"memory://{tmp_path.name}", workers=2)


def test_urls_work_and_their_options_are_stored_nowhere(tmp_path):
    url, secret = f"memory://{tmp_path.name}", {"token": "hunter2-hunter2"}
    source = write(tmp_path / "source")
    convert(source, f"{url}/a", "hdf5", storage_options=secret)
    interrupt(f"{url}/a", tmp_path / "out", 2, storage_options=secret)
    assert not any(b"hunter2" in data for data in contents(tmp_path / "out").values())
    convert(f"{url}/a", tmp_path / "out", "parquet", storage_options=secret)
    same(tmp_path / "out", source)
    with pytest.raises(collector.NotFoundError) as error:
        convert(f"memory://me:hunter2@{tmp_path.name}/absent.csv", tmp_path / "x")
    assert "hunter2" not in str(error.value)


def test_memory_does_not_grow_with_the_source(tmp_path):
    peaks = []
    for name, episodes, rows in (("few", 5, 1000), ("many", 50, 1000), ("long", 1, 50_000)):
        source = flat(tmp_path / "flat.h5", episodes, rows, side=36)
        options = {"shard_bytes": 1 << 20, "workers": 1}
        peaks.append(peak_of(lambda: convert(source, tmp_path / name, "parquet", **options)))  # noqa: B023
    assert source.stat().st_size > 190e6
    assert max(peaks) < peaks[0] + 40e6


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts descriptors in /proc")
def test_many_files_take_few_descriptors(tmp_path):
    resource = pytest.importorskip("resource")
    (tmp_path / "tables").mkdir()
    for index in range(150):
        np.savez(tmp_path / f"tables/{index}.npz", obs=[index], action=[1])
    before, limits = len(os.listdir("/proc/self/fd")), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 32, limits[1]))
    try:
        convert(tmp_path / "tables", tmp_path / "shards", alignment="from")
        assert convert(tmp_path / "shards", tmp_path / "out", "parquet").episodes == 150
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(os.listdir("/proc/self/fd")) <= before
