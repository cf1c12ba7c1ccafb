"""What opening and sampling ask of a server, with and without the disk cache."""

import multiprocessing
import os
import pickle
import random
import threading
import time

import numpy as np
import pytest
from toys import assert_same, make_episode, marks

import collector
from collector.errors import CollectorWarning, NotFoundError
from collector.read import resident as residents
from collector.storage import pool
from collector.storage.disk_cache import FILE_NAME, PAGE_BYTES, SET_BYTES, DiskCache
from collector.storage.locate import locate

pytest_plugins = ["s3_fixtures"]
DATA = random.Random(0).randbytes(600_000)


def write(path, format, episodes, **options):
    with collector.Writer(path, format, flush_seconds=99, **options) as writer:
        for episode in episodes:
            writer.write(episode)


def reads(proxy):
    return [request for request in proxy.requests if "list-type" not in request.target]


def batches(data, count, **options):
    with collector.SequenceLoader(data, 8, 64, seed=0, prefetch=0, **options) as loader:
        return [next(loader) for _ in range(count)]


@pytest.fixture
def twins(s3, s3_url, tmp_path, format):
    """The same shards of noise, on disk and on S3."""
    episodes = (make_episode(400, mark, side=20) for mark in range(4))
    write(tmp_path / "data", format, episodes, block_rows=32, shard_bytes=10**6)
    s3.upload(tmp_path / "data", s3_url)
    return tmp_path / "data", s3_url


def test_sampling_takes_one_request_a_window_and_little_more_than_its_bytes(twins, s3_proxy):
    data = collector.Dataset(twins[1], cache_bytes=0, storage_options=s3_proxy.options)
    batches(data, 3, columns=list(data.schema.columns))  # Loads the light columns.
    s3_proxy.reset()
    s3_proxy.delay = 0.1
    found = batches(data, 6)
    assert 6 * 4 <= len(s3_proxy.requests) <= 6 * 8  # Windows that overlap share one.
    assert s3_proxy.received <= 1.6 * sum(batch["image"].nbytes for batch in found)
    assert s3_proxy.most_in_flight >= 4
    for batch, expected in zip(found, batches(twins[0], 6), strict=True):
        assert_same(batch, expected)


@pytest.mark.parametrize("format", ["npz", "parquet"])
@pytest.mark.parametrize("resident", [True, False])
def test_light_columns_share_a_request(twins, s3_proxy, resident, monkeypatch):
    if not resident:
        monkeypatch.setattr(residents, "LIGHT_FLOOR", 0)
    light = ["observ", "action", "reward", "is_first"]
    data = collector.Dataset(twins[1], cache_bytes=0, storage_options=s3_proxy.options)
    s3_proxy.reset()
    found = batches(data, 2, columns=light)
    assert len(s3_proxy.requests) <= (4 if resident else 2 * 8)
    assert s3_proxy.received < 200_000  # No frames: one episode's take 480,000 bytes.
    for batch, expected in zip(found, batches(twins[0], 2, columns=light), strict=True):
        assert_same(batch, expected)


def test_padding_and_text_read_as_from_disk(s3, s3_url, tmp_path, format, monkeypatch):
    monkeypatch.setattr(residents, "LIGHT_FLOOR", 0)
    words = np.array([f"word {row}" for row in range(40)])
    write(tmp_path, format, [{**make_episode(40), "words": words}])
    s3.upload(tmp_path, s3_url)
    data = collector.Dataset(s3_url, cache_bytes=0, storage_options=s3.options)
    assert_same(batches(data, 1, pad=True)[0], batches(tmp_path, 1, pad=True)[0])


def test_opening_takes_at_most_two_requests_a_shard_at_once(s3, s3_url, s3_proxy, tmp_path, format):
    for size in (1, 1, 1, 200_000):  # The last manifest is longer than the tail that is fetched.
        with collector.Writer(tmp_path, format) as writer:
            writer.write(make_episode(), metadata={"note": "x" * size})
    s3.upload(tmp_path, s3_url)
    s3_proxy.delay = 0.2
    data = collector.Dataset(s3_url, storage_options=s3_proxy.options)
    assert (len(data), len(reads(s3_proxy))) == (4, 5)
    assert s3_proxy.most_in_flight >= 3
    s3_proxy.reset()
    s3_proxy.delay = 0
    assert (data.refresh(), reads(s3_proxy)) == (0, [])


@pytest.mark.parametrize("place", [0, 2, 4])
def test_version_0_opens_from_its_two_ends(s3, s3_url, s3_proxy, tmp_path, place):
    episode = make_episode(500)
    names = ["observ", "action", "reward"]
    names.insert(place, "image")
    np.savez_compressed(tmp_path / "episode.npz", **{name: episode[name] for name in names})
    s3.upload(tmp_path, s3_url)
    data = collector.Dataset(s3_url, storage_options=s3_proxy.options)
    assert len(reads(s3_proxy)) <= 2
    assert s3_proxy.received < episode["image"].nbytes / 5
    assert_same(data[0], episode)
    assert_same(batches(data, 1)[0], batches(tmp_path, 1)[0])


def test_a_learner_may_start_on_a_prefix_that_holds_nothing(s3, s3_url, format):
    data = collector.Dataset(s3_url + "/", storage_options=s3.options)
    assert len(data) == 0
    write(s3_url, format, [make_episode()], storage_options=s3.options)
    assert data.refresh() == 1
    assert marks(pickle.loads(pickle.dumps(data))) == [0]


def test_single_shards_and_folders_named_like_them(s3, s3_url):
    for mark in (0, 1):
        write(f"{s3_url}/run.parquet", "npz", [make_episode(mark=mark)], storage_options=s3.options)
    shards = [f"{s3_url}/{key}" for key in s3.keys(s3_url)]
    for path, expected in ((shards, [0, 1]), (f"{s3_url}/run.parquet", [0, 1]), (s3_url, [])):
        assert marks(collector.Dataset(path, storage_options=s3.options)) == expected
    with pytest.raises(NotFoundError, match=r"missing\.npz"):
        collector.Dataset(f"{s3_url}/missing.npz", storage_options=s3.options)


def test_the_disk_cache_serves_a_later_dataset(twins, s3_proxy, tmp_path):
    options = {**s3_proxy.options, "disk_cache": tmp_path / "cache"}
    for cached in (False, True):
        data = collector.Dataset(twins[1], cache_bytes=0, storage_options=options)
        s3_proxy.reset()
        for batch, expected in zip(batches(data, 3), batches(twins[0], 3), strict=True):
            assert_same(batch, expected)
        assert (not s3_proxy.requests) == cached


def test_a_warm_cache_is_read_on_few_threads_and_a_miss_fans_out_at_once(
    s3, s3_url, s3_proxy, tmp_path, monkeypatch
):
    # A file for each episode, so that a batch's windows cannot share a few requests.
    write(tmp_path / "data", "npz", (make_episode(64, mark, side=20) for mark in range(24)))
    s3.upload(tmp_path / "data", s3_url)

    def noting(*arguments):
        threads.add(threading.current_thread())
        time.sleep(0.002)  # Any other thread gets its chance.
        return get(*arguments)

    threads, get = set(), DiskCache.get
    monkeypatch.setattr(pool, "computing_threads", lambda: 2)
    options = {**s3_proxy.options, "disk_cache": tmp_path / "cache"}
    data = collector.Dataset(s3_url, cache_bytes=0, storage_options=options)
    expected = batches(tmp_path / "data", 4)
    for _ in range(2):
        batches(data, 4)
    monkeypatch.setattr(DiskCache, "get", noting)
    with collector.SequenceLoader(data, 8, 64, seed=0, prefetch=0) as loader:
        found = [next(loader) for _ in range(3)]
        assert 1 <= len(threads) <= 2
        (tmp_path / "cache" / FILE_NAME).write_bytes(b"")
        s3_proxy.reset()
        s3_proxy.delay = 0.3
        found.append(next(loader))
    assert s3_proxy.most_in_flight > 2
    assert not any(thread.is_alive() for thread in threads - {threading.current_thread()})
    for batch, twin in zip(found, expected, strict=True):
        assert_same(batch, twin)


def test_the_disk_cache_never_serves_a_replaced_or_damaged_page(s3, s3_url, tmp_path):
    def read():
        folder = locate(s3_url, {**s3.options, "disk_cache": tmp_path, "disk_cache_bytes": 2**22})
        folder.tail("file", 1)
        return folder.read("file", 70_000, 10**6), folder

    for data in (DATA, DATA[::-1]):
        s3.put(f"{s3_url}/file", data)
        assert read()[0] == read()[0] == data[70_000:]
    (file,) = tmp_path.iterdir()
    stored = file.read_bytes()
    assert data[100_000:100_050] in stored
    file.write_bytes(stored.replace(data[100_000:100_050], bytes(50)))
    found, folder = read()
    assert found == data[70_000:]
    s3.put(f"{s3_url}/file", DATA)  # Replaced while it is open: old and new pages do not mix.
    assert folder.read("file", 0, 10**6) == DATA
    s3.put(f"{s3_url}/file", data)
    assert read()[1].read("file", 0, 10**6) == data


def test_a_disk_cache_that_cannot_be_used_only_warns(s3, s3_url, tmp_path):
    (tmp_path / "taken").touch()
    write(s3_url, "npz", [make_episode()], storage_options=s3.options)
    options = {**s3.options, "disk_cache": tmp_path / "taken"}
    with pytest.warns(CollectorWarning, match="Cannot use the disk cache") as caught:
        assert_same(collector.Dataset(s3_url, storage_options=options)[0], make_episode())
    assert sum(each.category is CollectorWarning for each in caught) == 1


def _churn(folder, seed):
    cache, draw, hits = DiskCache(folder, 2 * SET_BYTES), random.Random(seed), 0
    for _ in range(1500):
        page = draw.randrange(64)
        expected = DATA[page * 99 :][: PAGE_BYTES - page]
        (found,) = cache.get("file", [page])
        if found is None:
            cache.put("file", [(page, expected)])
        elif found != expected:
            os._exit(1)
        hits += found is not None
    os._exit(0 if hits > 300 else 2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_processes_share_a_disk_cache_within_its_limit(tmp_path):
    DiskCache(str(tmp_path), 9 * SET_BYTES).put("old", [(n, b"x") for n in range(50)])
    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=_churn, args=(str(tmp_path), seed)) for seed in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 2 * SET_BYTES
