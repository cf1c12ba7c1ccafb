import pickle

import numpy as np
import pytest
from hub_server import REPO

import collector
from collector.exchange import opening
from collector.formats.containers.path import SourcePath

pytest.importorskip("av")
from robot_data import CAMERA, dataset, shown  # noqa: E402

pytest_plugins = ["hub_fixtures", "s3_fixtures"]
ROOT = f"hf://datasets/{REPO}"


@pytest.mark.parametrize("version", [2, 3])
def test_a_window_is_one_request_to_s3(tmp_path, s3, s3_url, s3_proxy, version):
    source = dataset(tmp_path / "in", version, (30, 20))
    s3.upload(source, s3_url)
    data = collector.Dataset(s3_url, cache_bytes=0, storage_options=s3_proxy.options)
    assert not [request for request in s3_proxy.requests if request.path.endswith(".mp4")]
    np.testing.assert_equal(list(data), list(collector.Dataset(source)))
    s3_proxy.reset()
    assert shown(data.read(1, 9, 11)[CAMERA]) == [39, 40] and len(s3_proxy.requests) == 1


def test_a_folder_of_ours_without_shards_is_only_listed(s3, s3_url, s3_proxy):
    s3.put(f"{s3_url}/notes.txt", b"none yet")
    assert not len(collector.Dataset(s3_url, storage_options=s3_proxy.options))
    assert ["list-type" in request.target for request in s3_proxy.requests] == [True, True]


def test_the_hub_serves_a_dataset(tmp_path, hub):
    hub.push(source := dataset(tmp_path / "in", 2))
    data = collector.Dataset(ROOT, storage_options=hub.options)
    np.testing.assert_equal(list(data), list(collector.Dataset(source)))


@pytest.mark.parametrize("place", ["", "/arm", "@main", "@v3.0/arm"])
def test_an_open_dataset_stays_on_its_commit(tmp_path, hub, place):
    first, second = dataset(tmp_path / "first"), dataset(tmp_path / "second", lengths=(4, 9))

    def push(source):
        hub.push(source, "arm/" * place.endswith("arm"))
        hub.tags["v3.0"] = hub.files

    push(first)
    data = collector.Dataset(ROOT + place, cache_bytes=0, storage_options=hub.options)
    ids, pickled = [record.id for record in data.records], pickle.dumps(data)
    push(second)
    data.refresh()
    for own in (data, pickle.loads(pickled)):
        np.testing.assert_equal(list(own), list(collector.Dataset(first)))
        assert [record.id for record in own.records] == ids
    anew = collector.Dataset(ROOT + place, storage_options=hub.options)
    np.testing.assert_equal(list(anew), list(collector.Dataset(second)))


@pytest.mark.parametrize("workers", [None, 2])
def test_an_import_reads_one_commit(tmp_path, hub, monkeypatch, workers):
    hub.push(first := dataset(tmp_path / "first"))
    second, detect = dataset(tmp_path / "second", lengths=(4, 9)), opening.detect
    monkeypatch.setattr(opening, "detect", lambda probe: hub.push(second) or detect(probe))
    collector.convert(ROOT, tmp_path / "out", workers=workers, storage_options=hub.options)
    collector.convert(first, tmp_path / "expected")
    found, expected = (list(collector.Dataset(tmp_path / name)) for name in ("out", "expected"))
    np.testing.assert_equal(found, expected)


def test_a_file_and_its_neighbours_come_from_one_commit(hub):
    hub.files = {"runs/a.h5": b"old", "runs/a.json": b"1"}
    file = SourcePath.to_read(f"{ROOT}/runs/a.h5", hub.options)
    hub.files = {"runs/a.h5": b"new", "runs/a.json": b"2"}
    assert (file.content(), (file.parent / "a.json").json()) == (b"old", 1)


def test_metadata_in_another_encoding_is_refused_until_it_is_named(tmp_path):
    source = dataset(tmp_path / "in", 2, encoding=None)
    tasks = source / "meta/tasks.jsonl"
    tasks.write_bytes(tasks.read_text().replace("pick up the cup", "拿起杯子").encode("gbk"))
    with pytest.raises(collector.CollectorError, match="tasks.jsonl, line 2 .*--encoding"):
        collector.Dataset(source)
    collector.convert(source, tmp_path / "out", encoding="gbk")
    assert collector.Dataset(tmp_path / "out")[0]["info/task"][0] == "拿起杯子"


@pytest.mark.parametrize("read_before", [False, True])
def test_a_video_that_is_replaced_in_s3_is_not_read_with_old_rows(
    tmp_path, s3, s3_url, read_before
):
    s3.upload(dataset(tmp_path / "in", 2, (7, 5)), s3_url)
    data = collector.Dataset(s3_url, cache_bytes=0, storage_options=s3.options)
    data.read(0, columns=None if read_before else ["action"])
    s3.upload(
        dataset(tmp_path / "other", 2, (7,), "mpeg4", lambda n, rows: rows.pop("index")), s3_url
    )
    with pytest.raises(collector.NotFoundError):
        data[0]
