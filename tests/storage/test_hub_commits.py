"""Writing to the Hub, which allows few commits and 10,000 files in a folder."""

import time

import numpy as np
import pytest
from hub_server import REPO

import collector
from collector.exchange.export import base
from collector.index.marker import MARKER
from collector.storage import hub_folder
from collector.storage.hub_folder import HubFolder
from collector.storage.locate import locate

pytest_plugins = ["hub_fixtures"]
ROOT = f"hf://datasets/{REPO}"
URL = f"{ROOT}/walker"


def episode(number):
    rows = np.float32([[number], [1], [2]])
    return {"observ": rows, "action": rows * [[0], [1], [1]], "reward": np.float32([0, 1, number])}


def write(writer, numbers):
    return [writer.write(episode(number), terminated=True).id for number in numbers]


def stored(hub, url=URL):
    data = collector.Dataset(url, storage_options=hub.options)
    return sorted(int(own["observ"][0, 0]) for own in data)


def suffixes(hub):
    return {name.rpartition(".")[2] for name in hub.files}


@pytest.fixture
def source(tmp_path):
    with collector.Writer(tmp_path / "source") as writer:
        write(writer, range(20))
    return tmp_path / "source"


def doubled(rows):
    return {"twice": 2 * rows["observ"]}


@pytest.mark.parametrize("format", [None, "npz", "hdf5", "parquet"])
def test_a_conversion_is_its_marker_and_one_more_commit(hub, source, format):
    collector.convert(source, URL, format, shard_bytes=2000, storage_options=hub.options)
    assert [list(hub.history[0]), len(hub.history)] == [[f"walker/{MARKER}"], 2]
    assert len(hub.files) > 1 and stored(hub) == list(range(20))
    assert suffixes(hub) == {{None: "parquet", "hdf5": "h5"}.get(format, format)}


def test_tags_layers_and_the_card_add_few_commits(hub, source):
    ids = [record.id for record in collector.Dataset(source).records]
    for number, key in enumerate(ids):
        collector.tag(source, [key], number=number)
    collector.describe(source, license="mit")
    collector.add_layer(source, "twice", doubled, format="npz")
    collector.convert(source, URL, "npz", storage_options=hub.options)
    assert len(hub.history) <= 4
    data = collector.Dataset(URL, layers=["twice"], storage_options=hub.options)
    assert [record.metadata["number"] for record in data.records] == list(range(20))
    assert [own["twice"][0, 0] for own in data] == list(range(0, 40, 2))


def test_workers_find_the_marker_and_commit_once_each(hub, source):
    collector.convert(source, URL, "npz", workers=2, storage_options=hub.options)
    assert [f"walker/{MARKER}" in files for files in hub.history] == [True, True, True, False]
    assert stored(hub) == list(range(20))


@pytest.mark.parametrize(("format", "suffix"), [(None, "parquet"), ("npz", "npz")])
def test_a_split_is_two_commits_a_side(hub, source, format, suffix):
    sides = f"{ROOT}/train", f"{ROOT}/test"
    collector.split(source, *sides, count=5, format=format, storage_options=hub.options)
    train, test = (stored(hub, side) for side in sides)
    assert (len(hub.history), suffixes(hub), len(test)) == (4, {suffix}, 5)
    assert sorted(train + test) == list(range(20))


@pytest.mark.parametrize("format", ["planet", "dreamer", "dreamerv3", "minari", "d4rl", "lerobot"])
def test_an_export_of_many_parts_takes_few_commits(hub, source, tmp_path, monkeypatch, format):
    monkeypatch.setattr(base, "PART_BYTES", 40_000)
    collector.convert(source, URL, format, storage_options=hub.options)
    assert len(hub.history) <= 4 and not hub.tags
    collector.convert(source, tmp_path / "local", format)
    local = [file for file in (tmp_path / "local").rglob("*") if file.is_file()]
    assert set(hub.files) == {f"walker/{file.relative_to(tmp_path / 'local')}" for file in local}
    assert collector.convert(URL, tmp_path / "back", storage_options=hub.options).steps == 40


@pytest.mark.parametrize("earlier", [{}, {"v3.0": {"old": b""}}])
def test_a_lerobot_export_at_the_root_gets_its_version_tag(hub, source, earlier):
    hub.files, hub.tags = {".gitattributes": b"", "README.md": b"# Runs"}, dict(earlier)
    collector.convert(source, ROOT, "lerobot", dry_run=True, storage_options=hub.options)
    assert (hub.tags, hub.history) == (earlier, [])
    collector.convert(source, ROOT, "lerobot", storage_options=hub.options)
    assert hub.tags == {"v3.0": hub.files} and MARKER not in hub.files
    assert len(collector.Dataset(f"{ROOT}@v3.0", storage_options=hub.options)) == 20


def test_an_interrupted_conversion_keeps_its_work_and_resumes(hub, source):
    def interrupt(done, total):
        if done == 12:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        collector.convert(source, URL, "npz", progress=interrupt, storage_options=hub.options)
    assert f"walker/{MARKER}" in hub.files and len(hub.files) == 12
    assert collector.convert(source, URL, "npz", storage_options=hub.options).episodes == 20
    assert stored(hub) == list(range(20))


def test_a_commit_is_bounded_and_its_bytes_go_ahead(hub, monkeypatch):
    monkeypatch.setattr(hub_folder, "FILES_IN_A_COMMIT", 8)
    monkeypatch.setattr(hub_folder, "UPLOAD_BYTES", 250)
    folder = locate(URL, hub.options)
    files = {f"{n}.npz": bytes([n]) * (300 if n == 4 else 100) for n in range(10)}
    for name, data in files.items():
        folder.stage(name, data)
        if name == "4.npz":
            assert len(hub.blobs) == 5 and not hub.history
    folder.stage("large.json", b"1" * 300)  # The Hub takes such a file only inside a commit.
    assert [len(own) for own in hub.history] == [8, 11]
    assert {name: folder.read_all(name) for name in files} == files


def test_a_batch_reads_what_it_wrote_and_survives_a_lost_reply(hub):
    hub.files = {"walker/old": b"0"}
    folder = locate(URL, hub.options)
    with folder.batch():
        folder.publish("first", b"1")
        folder.child("below").publish("second", b"2")
        folder.publish("brief", b"3")
        for name in ("brief", "old", "never"):
            folder.remove(name)
        assert len(hub.history) == 1
        hub.commit_statuses += ["lose reply"]
        assert sorted(folder.names()) == ["below", "first"]
    assert hub.files == {"walker/first": b"1", "walker/below/second": b"2"}


def test_a_long_batch_commits_as_it_goes(hub, monkeypatch):
    monkeypatch.setattr(HubFolder, "commit_seconds", 1e-9)
    with (folder := locate(URL, hub.options)).batch():
        for name in "abc":
            folder.publish(name, b"1")
        assert len(hub.files) == 3


@pytest.mark.parametrize("format", [None, "npz", "hdf5"])
def test_a_writer_commits_when_it_is_flushed(hub, monkeypatch, format):
    monkeypatch.setattr("collector.write.publisher.DEFAULT_FLUSH_SECONDS", 0)
    with collector.Writer(URL, format, shard_bytes=1000, storage_options=hub.options) as writer:
        write(writer, range(15))
        writer.flush()
        assert len(hub.history) == 1 and stored(hub) == list(range(15))
        write(writer, range(15, 30))
    assert len(hub.history) == 2 and stored(hub) == list(range(30))


def test_a_writer_commits_by_itself_when_that_is_due(hub, format):
    with collector.Writer(URL, format, flush_seconds=0.2, storage_options=hub.options) as writer:
        for number in range(2):
            write(writer, [number])
            deadline = time.monotonic() + 60
            while len(hub.history) <= number and time.monotonic() < deadline:
                time.sleep(0.01)
            assert stored(hub) == list(range(number + 1))


def test_a_refused_commit_loses_nothing(hub, format):
    with collector.Writer(URL, format, storage_options=hub.options) as writer:
        write(writer, range(5))
        hub.commit_statuses += [403] * 100
        with pytest.raises(collector.StorageError, match="Check the keys"):
            writer.flush()
        write(writer, [5])
        hub.commit_statuses.clear()
    assert stored(hub) == list(range(6))


def test_a_loader_sees_a_writers_episodes_before_and_after_their_commit(hub):
    writer = collector.Writer(URL, "npz", storage_options=hub.options)
    with writer, collector.SequenceLoader(writer, 64, 3, seed=0) as loader:
        for count in (2, 4):
            write(writer, range(count - 2, count))
            assert set(next(loader)["observ"][:, 0, 0]) == set(range(count))
            assert len(hub.history) == count // 2 - 1
            writer.flush()


def test_a_collection_is_one_commit(hub, monkeypatch):
    monkeypatch.setattr("collector.write.publisher.DEFAULT_FLUSH_SECONDS", 0)
    done = collector.collect("CartPole-v1", URL, "npz", episodes=8, storage_options=hub.options)
    assert (done.episodes, len(hub.history), len(hub.files)) == (8, 1, 8)


def test_layers_and_housekeeping_take_few_commits(hub, source, format):
    hub.push(source, "walker/")
    options = {"storage_options": hub.options}
    collector.add_layer(URL, "twice", doubled, format=format, **options)
    assert len(hub.history) == 1
    data = collector.Dataset(URL, layers=["twice"], **options)
    assert [own["twice"][0, 0] for own in data] == list(range(0, 40, 2))
    collector.prune(URL, ids=[record.id for record in data.records][:15], **options)
    assert len(hub.history) <= 5 and stored(hub) == list(range(15, 20))
    hub.history.clear()
    collector.remove_layer(URL, "twice", **options)
    assert len(hub.history) <= 2 and len(hub.files) == 5


@pytest.mark.parametrize("format", ["npz", "planet"])
def test_more_episodes_than_files_fit_are_refused_at_once(hub, source, monkeypatch, format):
    monkeypatch.setattr(HubFolder, "most_files", 10)
    with pytest.raises(collector.ConversionError, match="at most 10 files.*--format parquet"):
        collector.convert(source, URL, format, storage_options=hub.options)
    assert not hub.history
    collector.convert(source, f"{URL}-few", format, max_return=5, storage_options=hub.options)
    collector.convert(source, URL, "parquet", storage_options=hub.options)
    assert (stored(hub, f"{URL}-few"), stored(hub)) == (list(range(5)), list(range(20)))


def test_a_full_folder_keeps_what_fits_and_says_so(hub, monkeypatch):
    monkeypatch.setattr(HubFolder, "most_files", 4)
    hub.most_files, hub.files = 4, {"walker/README.md": b""}
    folder = locate(URL, hub.options)
    with pytest.raises(collector.StorageError, match="walker/d: .* 4 files.*another folder"):
        for name in "abcd":
            folder.stage(name, b"1")
    assert sorted(folder.names()) == ["README.md", "a", "b", "c"]
