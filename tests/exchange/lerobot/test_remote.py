import numpy as np
import pytest
from hub_server import REPO, Hub
from robot_data import CAMERA, dataset, shown

import collector

pytest_plugins = ["s3_fixtures"]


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


def test_the_hub_serves_a_dataset(tmp_path, monkeypatch):
    pytest.importorskip("huggingface_hub")
    monkeypatch.setattr("collector.storage.hub._filesystems", {})
    source, hub = dataset(tmp_path / "in", 2), Hub()
    try:
        files = [file for file in source.rglob("*") if file.is_file()]
        hub.files |= {file.relative_to(source).as_posix(): file.read_bytes() for file in files}
        data = collector.Dataset(f"hf://datasets/{REPO}", storage_options=hub.options)
        np.testing.assert_equal(list(data), list(collector.Dataset(source)))
    finally:
        hub.close()
