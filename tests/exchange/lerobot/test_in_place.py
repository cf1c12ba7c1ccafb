import io
import pickle
import shutil

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from robot_data import (
    CAMERA,
    ENCODINGS,
    FPS,
    JOINTS,
    STATE,
    dataset,
    edit_episodes,
    edit_info,
    picture,
    shown,
    videos,
    with_depth,
    write_video,
)

import collector
from collector import CollectorWarning, CorruptShardError, Dataset, SequenceLoader, UsageError
from collector.cli.main import main
from collector.storage.local import LocalFolder


def assert_same(data, other):
    assert dict(data.schema.columns) == dict(other.schema.columns)
    assert data.records == other.records
    for own, theirs in zip(data, other, strict=True):
        assert list(own) == list(theirs)
        for name in own:
            np.testing.assert_array_equal(own[name], theirs[name], name, strict=True)


def converted(source, **options):
    collector.convert(source, source.with_name("copy"), **options)
    return Dataset(source.with_name("copy"))


def many_kinds(number, rows):
    count, files = len(rows[STATE]), []
    for row in range(count):
        Image.fromarray(picture(100 * number + row)).save(file := io.BytesIO(), "PNG")
        files.append({"bytes": file.getvalue(), "path": None})
    rows["observation.images.wrist"] = pa.array(files)
    rows["observation.words"] = [f"word {number} {row // 2}" for row in range(count)]
    rows["action.gripper"] = np.arange(count) + 1.0
    rows["next.success"] = np.ones(count, bool)
    rows["cloud"] = [np.full(300, number + row + 1, np.float32) for row in range(count)]
    rows["sometimes"] = pa.array([None] * count if number else range(count), pa.int64())


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("cache_bytes", [0, 2**30])
def test_episodes_and_batches_equal_those_of_a_conversion(tmp_path, version, cache_bytes):
    def change(number, rows):
        many_kinds(number, rows)
        del rows["sometimes"]

    source = dataset(tmp_path / "in", version, change=change)
    data, copy = Dataset(source, cache_bytes=cache_bytes), converted(source)
    assert_same(data, copy)
    assert data.card["lerobot"] == copy.card["lerobot"]
    assert data.card == {
        "lerobot": data.card["lerobot"],
        "fps": FPS,
        "robot_type": "arm",
        "names": {STATE: JOINTS, "action": JOINTS},
    }
    window = {"pad": "edge", "seed": 0}
    window["offsets"] = {CAMERA: [-2, 0], "info/cloud": [0, 2], "action": range(1, 5)}
    with SequenceLoader(data, 32, **window) as own, SequenceLoader(copy, 32, **window) as theirs:
        np.testing.assert_equal(next(own), next(theirs))


def test_a_column_that_is_null_for_a_whole_shard_keeps_its_type(tmp_path, monkeypatch):
    monkeypatch.setattr("collector.sources.lerobot.in_place._SHARD_ROWS", 1)
    source = dataset(tmp_path / "in", encoding=None, change=many_kinds, per_file=3)
    assert_same(Dataset(source), converted(source))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_any_window_has_the_pixels_of_a_conversion(tmp_path, encoding):
    source = dataset(tmp_path / "in", 3, (9, 11), encoding)
    data, copy = Dataset(source, cache_bytes=0), converted(source)
    for episode, whole in enumerate(copy):
        for row in range(len(whole[CAMERA]) - 1):
            found = data.read(episode, row, row + 2, [CAMERA])[CAMERA]
            np.testing.assert_array_equal(found, whole[CAMERA][row : row + 2])
    collector.convert(data, tmp_path / "again")
    assert_same(Dataset(tmp_path / "again"), copy)


def test_the_real_samples_open(shared):
    data = Dataset(shared / "samples/lerobot_v3", resize={"observation.images.wrist": (36, 64)})
    assert (len(data), data.steps, data.card["robot_type"]) == (6, 1782, "so101_follower")
    window = data.read(4, 89, 91)
    assert window["observation.images.wrist"].shape == (2, 36, 64, 3)
    assert window["info/task"].tolist() == ["pick and place"] * 2
    with pytest.warns(CollectorWarning, match="2 episodes of 3"):
        assert Dataset(shared / "samples/lerobot_v2").steps == 343


def test_depth_is_in_millimetres_at_any_size(tmp_path):
    source = with_depth(dataset(tmp_path / "in", 2, [4]), [397, 755, 1365, 2689])
    assert_same(Dataset(source), converted(source))
    small = Dataset(source, resize={CAMERA: (4, 8)}, rename={STATE: "state"})[0][CAMERA]
    np.testing.assert_allclose(small[:, 2, 2], [500, 1000, 2000, 5000, 5000], atol=1)


@pytest.fixture
def reads(monkeypatch):
    """The name and the size of each ranged read on a disk."""
    found, read, tail = [], LocalFolder.read, LocalFolder.tail
    monkeypatch.setattr(
        LocalFolder, "read", lambda f, n, a, b: found.append((n, b)) or read(f, n, a, b)
    )
    monkeypatch.setattr(LocalFolder, "tail", lambda f, n, b: found.append((n, b)) or tail(f, n, b))
    return found


def test_opening_touches_no_video_and_a_window_is_one_read(tmp_path, reads):
    data = Dataset(dataset(tmp_path / "in", 3, [40]), cache_bytes=0)
    assert data.schema[CAMERA].shape == (64, 128, 3) and data.card and data.records[0].steps == 40
    assert not [name for name, _ in reads if name.endswith(".mp4")]
    data.read(0, 0, 1)
    reads.clear()
    assert shown(data.read(0, 23, 25)[CAMERA]) == [23, 24]
    assert len(reads) == 1 and reads[0][1] < videos(tmp_path)[0].stat().st_size * 6 / 40


def test_no_id_is_computed_to_sample_or_to_pickle(tmp_path, monkeypatch):
    source = dataset(tmp_path / "in", 2)
    monkeypatch.setattr("collector.sources.lerobot.ids.Ids._read_tables", None)
    data = pickle.loads(pickle.dumps(Dataset(source)))
    with SequenceLoader(data, 4, 2, metadata=["episode_index"]) as loader:
        assert next(loader)[CAMERA].shape == (4, 2, 64, 128, 3)
    assert data.schema and main(["info", str(source)]) == 0


def test_a_subset_pickles_and_a_loader_resumes_after_the_folder_has_moved(tmp_path):
    source = dataset(tmp_path / "in", encoding=None)
    subset = Dataset(source).filter(lambda record: record.steps != 5)
    assert pickle.loads(pickle.dumps(subset)).records == subset.records and len(subset) == 2
    with SequenceLoader(source, 4, 2, seed=1, sampler="epoch") as loader:
        next(loader)
        state, following = loader.state_dict(), next(loader)
    with SequenceLoader(source.rename(tmp_path / "moved"), 4, 2, sampler="epoch") as loader:
        loader.load_state_dict(state)
        np.testing.assert_equal(next(loader), following)


def test_a_url_opens(tmp_path):
    source, url = dataset(tmp_path / "in"), f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").put(str(source), url, recursive=True)
    assert_same(Dataset(url), Dataset(source))
    assert collector.verify(url).ok


@pytest.mark.parametrize("version", [2, 3])
def test_a_partial_download_opens_and_grows(tmp_path, version):
    source = dataset(tmp_path / "in", version)
    whole, video = list(Dataset(source).records), videos(source)[-1]
    video.rename(tmp_path / "aside")
    with pytest.warns(CollectorWarning, match="Leaving out 1 episode of 3"):
        data = Dataset(source)
    assert data.records == whole[:2]
    without = Dataset(source, columns=[STATE]).records
    assert without[:2] == whole[:2] and without[2].group == whole[2].group
    (tmp_path / "aside").rename(video)
    assert data.refresh() == 1 and data.records == whole


def test_a_stale_file_index_does_not_matter(tmp_path):
    source = dataset(tmp_path / "in", encoding=None)
    copy = converted(source)
    edit_episodes(source, "data/file_index", [1, 4, 0])
    assert_same(Dataset(source), copy)


def test_a_damaged_video_is_named_or_skipped(tmp_path):
    source = dataset(tmp_path / "in", 2)
    videos(source)[1].write_bytes(b"")
    with pytest.raises(CorruptShardError, match="episode_000001.mp4.*empty"):
        Dataset(source)[1]
    loader = SequenceLoader(Dataset(source, on_error="skip"), 64, 1)
    with pytest.warns(CollectorWarning, match="episode_000001.mp4"), loader:
        assert set(next(loader)[STATE][:, 0, 0]) == {0, 2}


@pytest.mark.parametrize("feature", [{"shape": [32, 32, 3]}, {"info": {"is_depth_map": True}}])
def test_a_video_that_is_not_as_described_is_refused(tmp_path, feature):
    source = dataset(tmp_path / "in", 2, [3])
    edit_info(source, lambda info: info["features"][CAMERA].update(feature))
    with pytest.raises(CorruptShardError, match="meta/info.json"):
        Dataset(source)[0]


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def write(folder, **options):
    with collector.Writer(folder, **options) as writer:
        writer.write({"observ": np.zeros(2), "action": np.zeros(2), "reward": np.zeros(2)})


@pytest.mark.parametrize(
    "change",
    [
        write,
        lambda folder: write(folder, format="parquet"),
        collector.compact,
        lambda folder: collector.prune(folder, keep_steps=1),
        lambda folder: collector.verify(folder, quarantine=True),
        lambda folder: collector.tag(folder, [Dataset(folder).records[0].id], bad=True),
        lambda folder: collector.add_layer(folder, "copy", dict, reads=[STATE]),
        lambda folder: collector.describe(folder, license="MIT"),
        lambda folder: collector.convert(
            Dataset(folder.with_name("twin")), folder, "npz", append=True
        ),
    ],
)
def test_nothing_is_written_into_it(tmp_path, change):
    source = dataset(tmp_path / "in", encoding=None)
    shutil.copytree(source, tmp_path / "twin")
    before = listing(source)
    with pytest.raises(UsageError, match="never changed"):
        change(source)
    assert listing(source) == before


def test_tags_layers_and_a_fingerprint_go_to_a_sidecar(tmp_path):
    source, sidecar = dataset(tmp_path / "in"), tmp_path / "sidecar"
    copy = converted(source, codecs="keep")
    assert collector.freeze(source, sidecar=sidecar) == collector.freeze(copy)
    assert collector.verify(source, sidecar=sidecar).ok
    collector.tag(source, [copy.records[1].id], bad=True, sidecar=sidecar)

    def numbers(rows):
        return {"number": np.array(shown(rows[CAMERA]))}

    assert (
        collector.add_layer(source, "bars", numbers, reads=[CAMERA], sidecar=sidecar).computed == 3
    )
    data = Dataset(source, layers=["bars"], sidecar=sidecar)
    data = pickle.loads(pickle.dumps(data.filter(lambda record: "bad" in record.metadata)))
    assert len(data) == 1 and data[0]["number"].tolist() == [7, 8, 9, 10, 11, 11]


def test_the_commands_take_it(tmp_path, capsys):
    source = str(dataset(tmp_path / "in"))
    assert main(["info", source]) == 0 and "lerobot; version 3" in capsys.readouterr().out
    assert main(["verify", source]) == 0 and "3 episodes, 18 steps" in capsys.readouterr().out
    assert main(["video", source, "--episode", "1", "--out", str(tmp_path / "1.mp4")]) == 0
    collector.split(source, tmp_path / "train", tmp_path / "test", count=1)
    sides = Dataset([tmp_path / "train", tmp_path / "test"])
    assert_same(sides, Dataset(source))


def short_video(root):
    write_video(videos(root)[1], range(3))


def flipped_bytes(root):
    data = bytearray(videos(root)[1].read_bytes())
    at = data.index(b"mdat") + 4
    data[at : at + 8] = b"\xff" * 8
    videos(root)[1].write_bytes(data)


def edit_rows(change):
    def edit(root):
        path = sorted(root.glob("data/*/*"))[1]
        pq.write_table(change(pq.read_table(path)), path)

    return edit


def set_column(name, value):
    return edit_rows(lambda t: pa.table(t.to_pydict() | {name: value(t)}, t.schema))


def stray_rows(table):
    more = pa.table(table.to_pydict() | {"episode_index": [9] * len(table)}, table.schema)
    return pa.concat_tables([table, more])


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    ("damage", "said", "episodes"),
    [
        (short_video, "has 3 frames for the", 2),
        (lambda root: videos(root)[1].write_bytes(b""), "is empty", 2),
        (lambda root: videos(root)[1].unlink(), "mp4 is missing", 2),
        (flipped_bytes, "Cannot decode", 2),
        (set_column("timestamp", lambda t: np.arange(len(t)) / 20), "timestamp drifts", 3),
        (set_column("task_index", lambda t: [1] * len(t)), "no text for task_index 1", 3),
        (set_column("action", lambda t: [[np.nan, 0]] * len(t)), "'action' holds NaN", 3),
        (edit_rows(stray_rows), "rows of no episode", 3),
        (edit_rows(lambda table: table[1:]), "but the metadata says", 2),
        (lambda root: sorted(root.glob("data/*/*"))[1].write_bytes(b"PAR1"), "Cannot read", 2),
        (lambda root: edit_info(root, lambda i: i.update(total_episodes=4)), "3 are listed", 3),
        (lambda root: (root / "meta/info.json").write_text("{"), "info.json", 0),
    ],
)
def test_verify_names_each_fault_once(tmp_path, sound, version, damage, said, episodes):
    source = shutil.copytree(sound[version], tmp_path / "in")
    damage(source)
    report = collector.verify(source)
    assert [said in str(problem) for problem in report.problems] == [True], str(report)
    assert report.episodes == episodes


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return {version: dataset(tmp_path_factory.mktemp("sound"), version) for version in (2, 3)}


def test_a_refresh_reads_one_file_until_episodes_are_added(tmp_path, reads):
    source = dataset(tmp_path / "in", 3, (7, 5, 6))
    data = Dataset(source, rename={CAMERA: "top"})
    assert shown(data[2]["top"])[0] == 12
    reads.clear()
    assert data.refresh() == 0 and [name for name, _ in reads] == ["info.json"]
    dataset(source, 3, (7, 5, 6, 4), "av1")
    assert data.refresh() == 1 and [shown(e["top"])[0] for e in data] == [0, 7, 12, 18]
    assert pickle.loads(pickle.dumps(data)).records == data.records


def test_verify_runs_in_processes(tmp_path):
    source = dataset(tmp_path / "in", 2)
    short_video(source)
    assert str(collector.verify(source, workers=2)) == str(collector.verify(source))


def test_an_absurd_length_is_refused_at_once(tmp_path):
    source = dataset(tmp_path / "in", 2, [3], encoding=None)
    (source / "meta/episodes.jsonl").write_text('{"episode_index": 0, "length": 1000000000000}')
    with pytest.raises(CorruptShardError, match="at most 20,000,000 rows"):
        Dataset(source)
