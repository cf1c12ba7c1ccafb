"""hf:// through the real HfFileSystem, against a Hub on loopback."""

import pickle

import numpy as np
import pytest
from hub_server import REPO, TOKEN

import collector
from collector.errors import NotFoundError
from collector.storage.locate import locate

pytest_plugins = ["hub_fixtures"]
URL = f"hf://datasets/{REPO}/walker"


def episode(seed, rows=200):
    image = np.random.default_rng(seed).integers(0, 256, (rows, 32, 32, 3), np.uint8)
    return {"image": image, "action": np.arange(rows), "reward": np.zeros(rows, np.float32)}


def upload(hub, tmp_path, shards):
    with collector.Writer(tmp_path / "local", "parquet", block_rows=8) as writer:
        for seed in range(shards):
            writer.write(episode(seed))
            writer.flush()
    hub.files |= {f"walker/{file.name}": file.read_bytes() for file in tmp_path.glob("local/*")}


def sample(data, batches=6):
    with collector.SequenceLoader(data, 4, 32, seed=0, prefetch=0) as loader:
        return np.stack([next(loader)["image"] for _ in range(batches)])


def test_api_calls_do_not_grow_with_the_shards_nor_resolving_with_the_windows(hub, tmp_path):
    upload(hub, tmp_path, 8)
    data = collector.Dataset(URL, cache_bytes=0, storage_options=hub.options)
    assert hub.calls == {"info": 1, "tree": 2, "resolve": 8, "storage": 8}
    hub.sent = 0
    windows = sample(data)
    np.testing.assert_array_equal(windows, sample(collector.Dataset(tmp_path / "local")))
    assert hub.sent < 2 * windows.nbytes
    assert (hub.calls["info"], hub.calls["tree"], hub.tokens_at_storage) == (1, 2, 0)
    hub.calls.clear()
    sample(data)
    assert hub.calls.keys() == {"storage"}
    hub.signature += 1  # Every address that was handed out has expired.
    np.testing.assert_array_equal(windows, sample(data))


def test_a_folder_of_shards_follows_the_branch(hub, tmp_path):
    upload(hub, tmp_path, 1)
    data = collector.Dataset(URL, storage_options=hub.options)
    copy = pickle.loads(pickle.dumps(data))
    upload(hub, tmp_path, 2)
    for own in (data, copy):
        own.refresh()
        assert len(own) == 3


def test_a_busy_reply_does_not_make_every_later_window_ask_the_hub(hub):
    hub.files["walker/file"] = b"abc"
    folder = locate(URL, hub.options)
    assert folder.is_file("file")
    hub.statuses += [429]
    assert folder.read("file", 0, 1) == b"a"
    hub.calls.clear()
    assert folder.read("file", 1, 1) == b"b" and hub.calls == {"storage": 1}


def test_the_disk_cache_serves_a_second_reader(hub, tmp_path):
    upload(hub, tmp_path, 2)
    options, found = {**hub.options, "disk_cache": tmp_path / "cache"}, []
    for _ in range(2):
        data = collector.Dataset(URL, cache_bytes=0, storage_options=options)
        hub.calls.clear()
        found.append(sample(data))
    assert not hub.calls
    np.testing.assert_array_equal(*found)


def test_a_shard_is_one_commit(hub, format):
    with collector.Writer(URL, format, storage_options=hub.options) as writer:
        writer.write(episode(1, rows=5))
    assert (hub.calls["commit"], len(hub.files)) == (1, 1)
    (stored,) = collector.Dataset(URL, storage_options=hub.options)
    np.testing.assert_array_equal(stored["image"], episode(1, rows=5)["image"])
    assert collector.verify(URL, storage_options=hub.options).ok


@pytest.mark.parametrize("content", [b"", b"abc", b"0123456789" * 3])
def test_a_file_that_changed_since_the_listing_is_read_as_it_is(hub, content):
    hub.files["walker/a b+é"] = b"x" * 15
    folder = locate(URL, hub.options)
    assert folder.names() == ["a b+é"]
    hub.files["walker/a b+é"] = content
    assert folder.tail("a b+é", 4) == (content[-4:], len(content))
    assert (folder.read_all("a b+é"), folder.read("a b+é", 2, 5)) == (content, content[2:7])
    assert folder.is_file("a b+é")
    folder.remove("a b+é")
    folder.remove("a b+é")
    assert not folder.is_file("a b+é")
    with pytest.raises(NotFoundError, match="it does not exist"):
        folder.read("a b+é", 0, 1)


def test_a_rate_limit_is_waited_out_and_never_taken_for_a_missing_file(hub):
    hub.files["walker/file"] = b"abc"
    folder = locate(URL, hub.options)
    for call in (lambda: folder.is_file("file"), lambda: folder.read_all("file")):
        hub.statuses += [429, 503]
        assert call() and not hub.statuses


def test_what_is_missing_is_named_without_the_token(hub):
    with pytest.raises(NotFoundError, match="walker: it does not exist"):
        collector.Dataset(URL, storage_options=hub.options)
    with pytest.raises(NotFoundError, match="lab/other.*private") as caught:
        collector.Writer("hf://datasets/lab/other", storage_options=hub.options)
    assert TOKEN not in str(caught.value)


@pytest.mark.parametrize("target", ["parquet", "minari"])
def test_a_conversion_to_the_hub_and_back(hub, tmp_path, target):
    with collector.Writer(tmp_path / "ours") as writer:
        writer.write(episode(1, rows=5), terminated=True)
    collector.convert(tmp_path / "ours", URL, target, storage_options=hub.options)
    assert not [name for name in hub.files if "/." in name or "UNFINISHED" in name]
    collector.convert(URL, tmp_path / "back", storage_options=hub.options)
    (stored,) = collector.Dataset(tmp_path / "back")
    np.testing.assert_array_equal(stored["image"], episode(1, rows=5)["image"])
