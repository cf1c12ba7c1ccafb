"""The contract of a remote folder, on S3 by both of its read paths and on other filesystems."""

import multiprocessing
import os
import pickle
import random
import uuid
import zipfile
from pathlib import Path

import pytest
from s3_server import BUCKET
from toys import assert_same, make_episode

import collector
from collector.errors import NotFoundError, StorageError, UsageError
from collector.storage import s3 as s3_module
from collector.storage.locate import locate, locate_file
from collector.storage.pool import Pool

pytest_plugins = ["s3_fixtures"]
DATA = random.Random(0).randbytes(700_000)


@pytest.fixture(params=["signed", "s3fs", "memory", "no store"])
def folder(request, tmp_path):
    if request.param == "memory":
        made = locate(f"memory://{uuid.uuid4().hex}")
    elif request.param == "no store":
        made = locate(f"local://{tmp_path}/a")
    else:
        options = request.getfixturevalue("s3").options
        if request.param == "s3fs":  # This takes a header, which rules signed URLs out.
            options = {**options, "requester_pays": True}
        made = locate(request.getfixturevalue("s3_url"), options)
    made.create()
    return made


def test_ranges_and_tails(folder):
    folder.publish("a b+é%20.bin", memoryview(DATA))
    name = folder.names()[0]
    assert name == "a b+é%20.bin"
    assert folder.read(name, 5, 1000) == DATA[5:1005]
    assert folder.read(name, len(DATA) - 3, 10) == DATA[-3:]
    assert folder.read(name, len(DATA) + 1, 10) == folder.read(name, 5, 0) == b""
    assert folder.tail(name, 10) == (DATA[-10:], len(DATA))
    assert folder.read_all(name) == DATA
    folder.publish("empty", b"")
    assert folder.tail("empty", 10) == (b"", 0)


def test_files_read_like_local_ones(folder):
    folder.publish("file", iter([DATA[:10], DATA[10:]]))
    draw = random.Random(1)
    with folder.open("file") as file:
        for _ in range(40):
            offset, size = draw.randrange(len(DATA) + 9), draw.choice([0, 7, 5000, 300_000])
            file.seek(offset)
            assert file.read(size) == DATA[offset : offset + size]
        assert file.seek(-4, os.SEEK_END) == len(DATA) - 4
        assert file.read() == DATA[-4:]


def test_children_moving_and_removing(folder):
    assert folder.names() == []
    child = folder.child("sub")
    child.create()
    folder.publish("one", b"1")
    folder.publish("two", b"2")
    folder.move("two", child, "moved")
    assert sorted(folder.names()) == ["one", "sub"]
    assert (folder.subfolders(), child.read_all("moved")) == (["sub"], b"2")
    assert [folder.is_file(name) for name in ("one", "two", "sub")] == [True, False, False]
    folder.remove("one")
    folder.remove("one")
    for read in (lambda: folder.tail("one", 9), lambda: folder.read("one", 0, 9)):
        with pytest.raises(NotFoundError, match="/one: it does not exist"):
            read()


def test_a_stream_that_fails_leaves_nothing_and_keeps_its_error(folder):
    def pieces():
        yield DATA
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        folder.publish("file", pieces())
    assert folder.names() == []


def test_long_streams_go_up_in_parts_and_appear_at_once(s3, s3_url, s3_proxy, monkeypatch):
    monkeypatch.setattr(s3_module, "PART_BYTES", 5 * 2**20)
    folder, seen = locate(s3_url, s3_proxy.options), []

    def pieces(fail):
        for _ in range(24):
            seen.extend(s3.keys(s3_url))
            yield DATA
        if fail:
            raise KeyError("mine")

    with pytest.raises(KeyError):
        folder.publish("file", pieces(True))
    assert not s3.client.list_multipart_uploads(Bucket=BUCKET).get("Uploads")
    # Starting works; a part is cut; then the reply that completes the upload is lost.
    left = s3_proxy.fail(None, None, "cut upload", None, None, "lose reply")
    folder.publish("file", pieces(False))
    assert (seen, left) == ([], [])
    assert s3.get(f"{s3_url}/file") == DATA * 24


def test_listing_past_1000_keys(s3, s3_url, s3_proxy):
    names = [f"{number:04}" for number in range(1005)]
    Pool(4).map(lambda name: s3.put(f"{s3_url}/{name}", b""), names)
    s3.put(f"{s3_url}-other/file", b"")
    s3_proxy.fail(None, 503)
    assert locate(s3_url, s3_proxy.options).names() == names
    assert len(s3_proxy.requests) == 3  # Only the page that failed is asked for again.


def _read_in_child(folder):
    folder.publish("child", b"yes")
    os._exit(int(folder.read("file", 3, 50_000) != DATA[3:50_003]))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_folder_works_after_fork_and_pickling(s3, s3_url):
    folder = locate(s3_url, s3.options)
    folder.publish("file", DATA)
    assert folder.read("file", 0, 9) == DATA[:9]
    children = [
        multiprocessing.get_context("fork").Process(target=_read_in_child, args=(folder,))
        for _ in range(2)
    ]
    for child in children:
        child.start()
    while any(child.is_alive() for child in children):
        assert folder.read("file", 9, 9) == DATA[9:18]
    assert [child.exitcode for child in children] == [0, 0]
    assert sorted(folder.names()) == ["child", "file"]
    assert pickle.loads(pickle.dumps(folder)).read_all("child") == b"yes"


def test_a_refused_signature_falls_back_to_s3fs(s3, s3_url, s3_proxy):
    s3.put(f"{s3_url}/file", DATA)
    folder = locate(s3_url, {**s3_proxy.options, "default_block_size": 2**22})
    s3_proxy.fault = lambda request: 403 if "Signature" in request.target else None
    assert [folder.read("file", n, 1) for n in range(3)] == [DATA[n : n + 1] for n in range(3)]
    assert len(s3_proxy.requests) == 4


def test_a_missing_bucket_is_an_error_and_is_not_made(s3):
    for call in (collector.Dataset, collector.Writer):
        with pytest.raises(NotFoundError, match="s3://no-such-bucket/a: its bucket does not exist"):
            call("s3://no-such-bucket/a", storage_options=s3.options)
    assert [bucket["Name"] for bucket in s3.client.list_buckets()["Buckets"]] == [BUCKET]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retry_seconds": -1}, "retry_seconds"),
        ({"concurrency": 0}, "concurrency"),
        ({"disk_cache": True}, "disk_cache must name a folder"),
        ({"disk_cache_bytes": 2**30}, "disk_cache must name a folder"),
        ({"disk_cache": "cache", "disk_cache_bytes": 5}, "disk_cache_bytes"),
        ({"endpoint": "misspelled"}, "endpoint.*storage_options"),
    ],
)
def test_bad_options(s3, s3_url, options, message):
    with pytest.raises(UsageError, match=message):
        collector.Dataset(s3_url, storage_options={**s3.options, **options})


def test_bad_urls():
    with pytest.raises(UsageError, match="two slashes"):
        locate(Path("s3://bucket/run"))
    with pytest.raises(UsageError, match="names no bucket"):
        locate("s3://")
    with pytest.raises(UsageError, match="nosuch://a.*Protocol not known"):
        locate("nosuch://a").names()


def test_other_filesystems_hold_datasets(tmp_path, format):
    url = f"memory://{uuid.uuid4().hex}/run"
    with pytest.raises(NotFoundError):
        collector.Dataset(url)
    for path in (url, tmp_path / "run"):
        with collector.Writer(path, format) as writer:
            writer.write(make_episode())
    (file,) = (tmp_path / "run").iterdir()
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(file, f"run/{file.name}")
    in_zip = f"zip://run/{file.name}::file://{tmp_path}/all.zip"
    assert locate_file(in_zip)[1] == file.name
    for path in (url, f"zip://run::file://{tmp_path}/all.zip", in_zip):
        assert_same(collector.Dataset(path)[0], make_episode())
        assert collector.verify(path).ok
    with pytest.raises(StorageError):
        locate(f"zip://run::file://{tmp_path}/all.zip").publish("new", b"")
